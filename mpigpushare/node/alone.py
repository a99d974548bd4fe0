"""What stands for a Membership where memory is allocated, exported or opened without a Group."""

from typing import NamedTuple

from ..cuda import device as cuda_device
from ..cuda import driver
from ..cuda.device import Device, Gpu
from ..errors import CudaError
from . import process
from .membership import Membership


class Alone(NamedTuple):
    gpu: Gpu | None

    @property
    def name(self) -> str:
        return "this process"

    def need_gpu(self) -> Gpu:
        if not self.gpu:
            raise CudaError(f"this process on {process.me.host} has no GPU: {driver.absence()}")
        return self.gpu

    def gpu_in_use(self) -> Gpu | None:
        return self.gpu if self.gpu and self.gpu.in_use() else None


MemorySite = Membership | Alone


def gpu_for_new_memory() -> Gpu | None:
    """Return the current GPU, else the newest Group's, else the only one in use, else the first. This starts CUDA."""
    driver.refuse_if_forked()
    return cuda_device.current() or process.gpu or cuda_device.already_used() or next(iter(cuda_device.visible()), None)


def gpu_for(owner: Device | None) -> Gpu | None:
    """Return the GPU on which to use another process's memory. For host memory this does not start CUDA."""
    if process.gpu:
        return process.gpu
    if not owner:
        return cuda_device.already_used() if process.world_rank is None and driver.is_initialized() else None
    driver.refuse_if_forked()
    gpus = cuda_device.visible()
    return cuda_device.already_used() or (gpus[owner.ordinal or 0] if gpus else None)
