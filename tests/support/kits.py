"""One interface over NumPy, CuPy and PyTorch, so that a test is written once.

Every kit works on the current GPU and the library's current stream.
"""

import contextlib
import functools
import gc
import os
import time

import ml_dtypes
import numpy as np

_CYCLES_PER_SECOND = 1.7e9
_SPIN = """extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


class NumpyKit:
    name, on_gpu, xp, array_type = "numpy", False, np, np.ndarray
    allocators = ("default",)

    def put(self, array):
        """Return a C-contiguous copy in this library."""
        return np.array(array, order="C")

    def get(self, array):
        """Return a NumPy copy, after the current stream's work."""
        return np.array(array)

    def wrap(self, shared):
        """Return a view of a SharedArray."""
        return np.asarray(shared)

    def address(self, array):
        return array.ctypes.data

    def write(self, array, value):
        """Queue a write of a number, or of an array of this library."""
        array[...] = value

    def delay(self, seconds):
        """Queue a slow kernel."""
        time.sleep(seconds)

    def new_stream(self):
        """Return a stream that does not wait for the default one."""
        return None

    def use(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, stream=None):
        """Wait for a stream, by default the current one."""

    def allocator(self, name):
        """Return a context in which new arrays come from one of `allocators`."""
        assert name in self.allocators
        return contextlib.nullcontext()

    def release(self):
        """Really free what no array uses."""
        gc.collect()


class _OnGpu:
    on_gpu = True

    def memory_in_use(self):
        """Return bytes: on a real GPU of all processes, on a simulated one of this process."""
        from mpigpushare.cuda import driver

        free, total = driver.call("cuMemGetInfo")
        return total - free


class CupyKit(_OnGpu, NumpyKit):
    name = "cupy"
    allocators = ("default", "unpooled", "managed", "async")

    def __init__(self):
        import cupy

        self.xp, self.array_type, self._cuda = cupy, cupy.ndarray, cupy.cuda
        self._simulated = "simulated" in cupy.__version__
        if not self._simulated:
            self._spin = cupy.RawKernel(_SPIN, "spin")
            self.delay(0)  # loading a kernel later could block behind a collective

    def put(self, array):
        array = np.array(array, order="C")
        result = self.xp.empty(array.shape, array.dtype)
        if array.size:
            result.set(array)
        return result

    def get(self, array):
        return self.xp.asnumpy(array)

    def wrap(self, shared):
        on_host = shared.__dlpack_device__()[0] in (1, 3)
        return self.xp.asarray(shared) if on_host else self.xp.from_dlpack(shared)

    def address(self, array):
        return array.data.ptr

    def delay(self, seconds):
        if self._simulated:
            from tests.simnode import control

            control.delay(seconds, self.current_stream())
        else:
            self._spin((1,), (1,), (np.int64(seconds * _CYCLES_PER_SECOND),))

    def new_stream(self):
        return self._cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def current_stream(self):
        """Return the handle of the current stream."""
        return self._cuda.get_current_stream().ptr

    def is_idle(self, stream=None):
        return (stream or self._cuda.get_current_stream()).done

    def synchronize(self, stream=None):
        (stream or self._cuda.get_current_stream()).synchronize()

    def capture(self, queue):
        """Capture what a function queues. Return a function that replays it on the current stream."""
        self.synchronize()
        gc.collect()  # or an earlier test's graph could be destroyed within the capture
        with self.new_stream() as stream:
            stream.begin_capture(self._cuda.runtime.streamCaptureModeGlobal)  # as strict as PyTorch
            try:
                queue()
            finally:
                graph = stream.end_capture()
        return lambda: graph.launch(self._cuda.get_current_stream())

    def allocator(self, name):
        if name == "default":
            return contextlib.nullcontext()
        choices = {"unpooled": None, "managed": self._cuda.malloc_managed, "async": self._cuda.malloc_async}
        return self._cuda.using_allocator(choices[name])

    def release(self):
        gc.collect()
        self.free_cache()

    def free_cache(self):
        self.xp.get_default_memory_pool().free_all_blocks()


class TorchCpuKit(NumpyKit):
    name, _device = "torch_cpu", "cpu"

    def __init__(self):
        import torch

        self.xp, self.array_type = torch, torch.Tensor

    def put(self, array):
        array = np.array(array, order="C")
        if array.dtype == ml_dtypes.bfloat16:
            return self.put(array.view(np.int16)).view(self.xp.bfloat16)
        return self.xp.from_numpy(array).to(self._device, copy=True)

    def get(self, array):
        if array.dtype == self.xp.bfloat16:
            return self.get(array.view(self.xp.int16)).view(ml_dtypes.bfloat16)
        return array.detach().cpu().numpy().copy()

    def wrap(self, shared):
        return self.xp.from_dlpack(shared)

    def address(self, array):
        return array.data_ptr()


class TorchKit(_OnGpu, TorchCpuKit):
    name, _device = "torch", "cuda"
    allocators = ("default", "expandable")

    def __init__(self):
        super().__init__()
        self._cuda = self.xp.cuda
        self.delay(0)

    def delay(self, seconds):
        self._cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def new_stream(self):
        return self._cuda.Stream()

    def use(self, stream):
        return self._cuda.stream(stream)

    def current_stream(self):
        return self._cuda.current_stream().cuda_stream

    def is_idle(self, stream=None):
        return (stream or self._cuda.current_stream()).query()

    def synchronize(self, stream=None):
        (stream or self._cuda.current_stream()).synchronize()

    def capture(self, queue):
        graph = self._cuda.CUDAGraph()
        gc.collect()  # or an earlier test's graph could be destroyed within the capture
        with self._cuda.graph(graph):
            queue()
        return graph.replay

    @contextlib.contextmanager
    def allocator(self, name):
        assert name in self.allocators
        self.release()  # or a cached block of the other kind would serve
        self._cuda.memory._set_allocator_settings(f"expandable_segments:{name == 'expandable'}")
        try:
            yield
        finally:
            self._cuda.memory._set_allocator_settings("expandable_segments:False")

    def release(self):
        gc.collect()
        self.free_cache()

    def free_cache(self):
        self._cuda.empty_cache()


@functools.cache
def by_name(name):
    return {kit.name: kit for kit in (NumpyKit, CupyKit, TorchCpuKit, TorchKit)}[name]()


def jax_for(device):
    """Import JAX, with only a rank's own GPU and without its reserving most of that; or skip the test."""
    import pytest

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    jax.config.update("jax_cuda_visible_devices", str(device.ordinal))
    return jax
