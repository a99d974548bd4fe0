"""The kernels' own source, built for the CPU. Memory is sequentially consistent here; tests/models covers ordering."""
