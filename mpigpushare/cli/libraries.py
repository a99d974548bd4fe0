"""NumPy, CuPy and PyTorch behind the few operations that the commands need."""

import importlib.util
from typing import Any

import numpy as np

from ..cuda.device import Device


class ArrayModule:
    """NumPy. A library on a GPU makes that GPU and a non-blocking stream of its own current."""

    name = "numpy"
    device: Device | None = None
    stream = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def wrap(self, shared: Any) -> Any:
        return np.asarray(shared)

    def copy(self, array: Any) -> Any:
        return array.copy()

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        return array

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def synchronize(self) -> None:
        pass


class _CuPy(ArrayModule):
    name = "cupy"

    def __init__(self, device: Device) -> None:
        import cupy

        device.use()
        self._cupy, self._stream = cupy, cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self.device, self.stream = device, int(self._stream.ptr)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._cupy.empty(shape, dtype)

    def wrap(self, shared: Any) -> Any:
        return self._cupy.from_dlpack(shared)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        return self._cupy.asarray(array)

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self._stream.synchronize()


class _PyTorch(ArrayModule):
    name = "torch"

    def __init__(self, device: Device | None) -> None:
        import torch

        self._torch, self._where, self.device = torch, "cpu", device
        if device:
            device.use()
            torch.cuda.set_device(device.ordinal)
            self._where, self._stream = "cuda", torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)
            self.stream = int(self._stream.cuda_stream)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._torch.empty(shape, dtype=getattr(self._torch, dtype.name), device=self._where)

    def wrap(self, shared: Any) -> Any:
        return self._torch.from_dlpack(shared)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        return self._torch.from_numpy(array).to(self._where)

    def download(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.cpu().numpy())

    def synchronize(self) -> None:
        if self.device:
            self._stream.synchronize()


def load(name: str, device: Device | None) -> ArrayModule:
    """Return a library by name. "auto" is CuPy or else PyTorch where they can use the GPU, else NumPy."""
    if device and (name == "cupy" or (name == "auto" and importlib.util.find_spec("cupy"))):
        return _CuPy(device)
    if name == "torch":
        return _PyTorch(device if device and _torch_has_gpu() else None)
    if device and name == "auto" and _torch_has_gpu():
        return _PyTorch(device)
    return ArrayModule()


def _torch_has_gpu() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())
