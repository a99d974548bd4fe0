"""SharedArray: memory that other processes can map, or that was mapped from one."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..arrays import dlpack, dtypes
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import MAX_DIMENSIONS, Shape, View, contiguous_view
from ..cuda import driver
from ..cuda.device import Device, Gpu, current, visible
from ..errors import CudaError, TimeoutError
from ..node import alone, process, waiting
from ..node.alone import Alone, MemorySite
from . import deferred, host, ledger, legacy, vmm
from .memory import DEVICE, HOST, VMM, Holder, Memory

_RELEASE_SECONDS = 1.0  # for which an allocation that does not fit waits for other processes to let go
_NOT_FOR_NUMPY = "this SharedArray is in GPU memory; wrap it with CuPy, PyTorch or Numba"


class SharedArray:
    """A typed view of shareable memory, from `empty`, `Group.empty`, a `Table` or a `Handle`.

    Wrap it with CuPy, PyTorch, Numba or NumPy to compute on it. That neither copies nor synchronizes. It keeps its
    memory alive, and so does every array made from it. `multiprocessing` can send it, but plain `pickle` refuses.

    Example:
        >>> import cupy
        >>> shared = group.empty(4, "float32")
        >>> cupy.from_dlpack(shared)[...] = 1
        >>> shared.nbytes, shared.owner == group.device
        (16, True)
    """

    def __init__(self, view: View, memory: Memory | None, keep: object, gpu: Gpu | None) -> None:
        self._view, self._memory, self._keep, self._gpu = view, memory, keep, gpu

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The elements' type, as a NumPy dtype."""
        return self._view.dtype.numpy

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self._view.nbytes

    @property
    def ptr(self) -> int:
        """The first element's address in this process; for host memory, the CPU's."""
        return self._view.ptr

    @property
    def owner(self) -> Device | None:
        """The GPU on which the memory really lies, or None for host memory."""
        if self._memory:
            return self._memory.owner
        return self._gpu.device if self._gpu and self._view.on_gpu else None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._view.on_gpu:
            raise AttributeError(_NOT_FOR_NUMPY)
        return self._interface(self._view.ndarray().__array_interface__["data"][0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """NumPy comes here only for GPU memory, which it would otherwise wrap in an array of one object."""
        if self._view.on_gpu:
            raise TypeError(_NOT_FOR_NUMPY)
        return np.array(self, dtype) if copy else np.asarray(self, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._view.on_gpu:
            driver.refuse_if_forked()
        elif process.world_rank is None:  # the program may have begun to use a GPU, or have been forked
            self._gpu = self._gpu if self._gpu and not driver.absence() else alone.gpu_for(None)
        if not self._view.on_gpu and not (self._gpu and self._gpu.in_use()):
            raise AttributeError("this SharedArray is in host memory, and this process is using no GPU")
        if self._memory and self._gpu and not self._view.on_gpu and not host.pin(self._memory, self._gpu):
            raise AttributeError(f"this SharedArray serves only the CPU: {self._memory.refusal}")
        if self._would_be_copied():
            raise AttributeError("this interface would put the SharedArray on the wrong GPU; use from_dlpack")
        return {**self._interface(self._kernel_address()), "stream": None}

    @property
    def __cupy_get_ndarray__(self) -> Callable[[], Any]:
        """CuPy comes here where there is no CUDA array interface."""
        if not self._view.on_gpu and process.world_rank is None:
            return self._pinned_for_cupy
        if not self._would_be_copied():
            raise AttributeError("CuPy needs no other way to this SharedArray")
        return self._for_cupy

    def __dlpack_device__(self) -> tuple[int, int]:
        """The GPU that can use the address, which for a peer's memory is not its owner."""
        if self._view.on_gpu:
            driver.refuse_if_forked()
        return (dlpack.CUDA, self._gpu.ordinal) if self._gpu and self._view.on_gpu else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a SharedArray is exported in place, never as a copy or on another device")
        return dlpack.write(self._view, self, device, max_version)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a SharedArray can be pickled only by multiprocessing, and never copied; send mpigpushare.export(array) "
            "or group.export(array) instead"
        )

    def __repr__(self) -> str:
        return f"<SharedArray {self._view.dtype.name}{list(self.shape)} in {self.owner or 'host memory'}>"

    def _would_be_copied(self) -> bool:
        """The CUDA array interface names no GPU, so CuPy and PyTorch ask the driver, and copy from any but their own.

        For a peer's VMM memory the driver names the owner, although only this rank's GPU can use the address.
        Numba asks nothing, and has no other way in.
        """
        memory, gpu, has_cupy = self._memory, self._gpu, "cupy" in sys.modules
        if not memory or not gpu or not self.nbytes or not gpu.in_use():
            return False
        if memory.kind == VMM and memory.owner != gpu.device and (has_cupy or "torch" in sys.modules):
            return True
        return has_cupy and gpu is not (current() or visible()[0])

    def _for_cupy(self) -> Any:
        assert self._gpu
        if self._gpu is not (present := current() or visible()[0]):
            raise ValueError(
                f"CuPy would copy this SharedArray of GPU {self._gpu.ordinal} to GPU {present.ordinal}, which is "
                "current, and writes to it would be lost; call group.device.use() first, or wrap it with from_dlpack"
            )
        return sys.modules["cupy"].from_dlpack(self)

    def _pinned_for_cupy(self) -> Any:
        """Begin to use a GPU, where no Group has chosen one. CuPy would otherwise copy host memory."""
        self._gpu = Alone(alone.gpu_for_new_memory()).need_gpu()
        with self._gpu.current():
            self._kernel_address()  # which raises if it cannot be pinned
        return sys.modules["cupy"].asarray(self)

    def _kernel_address(self) -> int:
        if not self._memory or not self.nbytes:
            return 0
        if self._gpu and not self._view.on_gpu:
            host.pin(self._memory, self._gpu)
        return self._memory.kernel_address() + self.ptr - self._memory.ptr

    def _interface(self, address: int) -> dict[str, Any]:
        view = self._view
        strides = None if view.contiguous else view.strides
        data = address, view.readonly
        return {
            "version": 3,
            "data": data,
            "shape": view.shape,
            "strides": strides,
            "typestr": f"|V{view.dtype.itemsize}" if view.dtype.is_of_ml_dtypes else self.dtype.str,
            **({"descr": self.dtype.descr} if self.dtype.names else {}),
        }


class SharedArrays(Library):
    is_known, orders_streams = True, False
    frees_in_order = True  # its memory is released only after the GPU's work

    def read(self, array: SharedArray, stream: int) -> View:
        return array._view

    def current_stream(self, array: Any, gpu: Gpu) -> None:
        return None

    def root(self, array: SharedArray) -> object:
        return array

    def memory(self, array: SharedArray) -> object:
        return array._keep

    def has_views(self, array: SharedArray) -> bool:
        return True

    def first_rows(self, array: SharedArray, rows: int) -> SharedArray:
        view = array._view._replace(shape=(rows, *array.shape[1:]))
        return SharedArray(view, array._memory, array._keep, array._gpu)


LIBRARIES[SharedArray] = SharedArrays()


class SharedLayout(NamedTuple):
    """An array's place in an allocation, in terms that hold in every process."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: dtypes.DType
    on_gpu: bool
    readonly: bool

    @classmethod
    def of(cls, view: View, offset: int) -> "SharedLayout":
        return cls(offset, view.shape, view.strides, view.dtype, view.on_gpu, view.readonly)

    def over(self, memory: Memory | None, keep: object, gpu: Gpu | None) -> SharedArray:
        if memory and memory.kind == HOST and gpu and gpu.in_use():
            host.pin(memory, gpu)
        ptr = memory.ptr + self.offset if memory else 0
        view = View(ptr, self.shape, self.strides, self.dtype, self.on_gpu and gpu is not None, self.readonly)
        return SharedArray(view, memory, keep, memory.gpu if memory and self.on_gpu else gpu)


def allocate(site: MemorySite, kind: str, nbytes: int) -> Holder:
    if kind == HOST:
        memory = host.allocate(nbytes)
        if gpu := site.gpu_in_use():
            host.pin(memory, gpu)
        return Holder(memory)
    return Holder(vmm.allocate(site.need_gpu(), nbytes) if kind == VMM else legacy.allocate(site.need_gpu(), nbytes))


def _allocate_after_freeing(site: MemorySite, kind: str, nbytes: int) -> Holder:
    deferred.collect()
    if deferred.is_behind():  # it gave up on a busy GPU, which is right only while there is room
        with contextlib.suppress(CudaError, MemoryError):
            return allocate(site, kind, nbytes)
        deferred.collect(surely=True)
    while isinstance(site, Alone) and ledger.awaits_peers():
        with contextlib.suppress(CudaError, MemoryError):
            return allocate(site, kind, nbytes)
        try:
            waiting.until(lambda: ledger.can_retire() or not ledger.awaits_peers(), _RELEASE_SECONDS)
        except TimeoutError:
            break
        deferred.collect(surely=True)
    return allocate(site, kind, nbytes)


def empty(site: MemorySite, shape: Any, dtype: Any, kind: str | None) -> SharedArray:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if min(lengths, default=0) < 0 or len(lengths) > MAX_DIMENSIONS:
        raise ValueError(f"shape must be at most {MAX_DIMENSIONS} lengths, none negative, not {shape!r}")
    if kind not in (None, DEVICE, VMM, HOST):
        raise ValueError(f"memory must be 'device', 'vmm' or 'host', not {kind!r}")
    kind = kind or (DEVICE if site.gpu else HOST)
    view = contiguous_view(0, lengths, dtypes.of(dtype), kind != HOST)
    if view.nbytes >> 62:
        raise ValueError(f"an array of shape {lengths} is too large for any memory on {process.me.host}")
    try:
        holder = _allocate_after_freeing(site, kind, view.nbytes)
    except CudaError as error:
        if not site.gpu:
            raise
        remedy = (
            "other processes may hold arrays" if isinstance(site, Alone) else "group.trim() gives back what is cached"
        )
        remedy = remedy if "OUT_OF_MEMORY" in str(error) else "try another kind"
        what = f"{view.nbytes:,} bytes of {kind} memory"
        raise CudaError(f"{site.name} cannot allocate {what}: {error}; {remedy}") from None
    return SharedArray(view._replace(ptr=holder.memory.ptr), holder.memory, holder, site.gpu)


def part(array: SharedArray, start: int, shape: Shape) -> SharedArray:
    """Return a view of consecutive elements of a contiguous array, which has at least so many."""
    whole = array._view
    view = contiguous_view(whole.ptr + start * whole.dtype.itemsize, shape, whole.dtype, whole.on_gpu)
    return SharedArray(view, array._memory, array._keep, array._gpu)
