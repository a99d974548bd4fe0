"""A kernel of your own over every rank's array: the elementwise range, which no collective computes.

    mpiexec -n 4 python examples/own_kernel.py

It needs CuPy and a GPU, and one node.
"""

import cupy
import numpy as np

import mpigpushare as mgs

LENGTH, THREADS = 100_000, 256
SOURCE = r"""
extern "C" __global__ void spread(const float* const* arrays, int ranks, float* out, int length) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= length) return;
  float low = arrays[0][i], high = low;
  for (int rank = 1; rank < ranks; ++rank) {
    low = fminf(low, arrays[rank][i]);
    high = fmaxf(high, arrays[rank][i]);
  }
  out[i] = high - low;
}
"""

with mgs.Group() as group:
    if not group.device:
        raise SystemExit("this example needs a GPU")
    group.device.use()
    everyones = np.random.default_rng(0).random((group.size, LENGTH), np.float32)
    x, out = cupy.asarray(everyones[group.rank]), cupy.empty(LENGTH, "float32")
    spread = cupy.RawKernel(SOURCE, "spread")

    with group.share(x) as table:
        pointers = cupy.from_dlpack(table.pointers())  # each rank's address, as this rank's kernels see it
        group.fence()  # every x is written before any kernel reads it
        spread((-(-LENGTH // THREADS),), (THREADS,), (pointers, np.int32(group.size), out, np.int32(LENGTH)))
        group.fence()  # every kernel has read x before anyone changes it
        x.fill(0)

    assert np.array_equal(out.get(), np.ptp(everyones, axis=0))
    print(f"rank {group.rank}: the range over {group.size} ranks is right")
