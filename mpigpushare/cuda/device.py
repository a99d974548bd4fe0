"""GPUs: their identity across processes, and their primary context in this one."""

import contextlib
import ctypes
import functools
import os
import sys
import uuid
from dataclasses import dataclass, field
from typing import Any

from ..errors import CudaError, UnreachableError
from . import driver

#: Compute modes: no process can use the GPU, or only one, which may be an MPS server.
PROHIBITED, EXCLUSIVE = "prohibited", "exclusive"
FOR_EXCLUSIVE = "give each rank a GPU of its own, or run under MPS, as `mpigpushare mps` does"


@dataclass(frozen=True)
class Device:
    """A GPU, with its `uuid`, `pci_bus_id` and `name`. Two Devices are equal when their UUIDs are."""

    uuid: str
    pci_bus_id: str = field(compare=False)
    name: str = field(compare=False)

    @property
    def ordinal(self) -> int | None:
        """The GPU's number in this process, or None when it is hidden from it."""
        return next((gpu.ordinal for gpu in visible() if gpu.device == self), None)

    def use(self) -> None:
        """Make this the calling thread's current GPU, for CuPy, PyTorch and Numba. No other call of ours does.

        Raises:
            UnreachableError: The GPU is hidden from this process.
        """
        if self.ordinal is None:
            raise UnreachableError(f"{self} is hidden from this process; check CUDA_VISIBLE_DEVICES")
        gpu = visible()[self.ordinal]
        context = gpu.context
        if current() is not gpu:  # else the context may be one of the program's own, which stays
            driver.call("cuCtxSetCurrent", context)
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.set_device(gpu.ordinal)  # it may have noted a GPU of its own, without making that current

    def __str__(self) -> str:
        return f"{self.name} at {self.pci_bus_id} ({self.uuid[:12]})"


class Gpu:
    """A GPU that this process sees. Its context is made at first use and kept until exit."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = driver.call("cuDeviceGet", ordinal)
        self.device = Device(f"GPU-{self._uuid()}", self._text("cuDeviceGetPCIBusId"), self._text("cuDeviceGetName"))
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")
        self.architecture = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR")
        self.architecture += self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.compute_mode = {2: PROHIBITED, 3: EXCLUSIVE}.get(self.attribute("COMPUTE_MODE"), "default")
        #: The primary context, once this package has used it.
        self.retained = 0
        #: Whether a kernel's argument can pass 4 KiB.
        self.takes_long_arguments: bool = driver.call("cuDriverGetVersion") >= 12010

    def attribute(self, name: str) -> int:
        """Return a device attribute; 0 if the driver is too old to know it."""
        key = getattr(driver.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        try:
            return int(driver.call("cuDeviceGetAttribute", key, self.handle))
        except CudaError:
            return 0

    def has_atomics_to(self, peer: Device) -> bool:
        """Say whether flags in the peer's memory are inside CUDA's guarantee of atomicity."""
        if peer == self.device:
            return True
        if peer.ordinal is None:
            return False
        key = driver.bindings().CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        try:
            return bool(driver.call("cuDeviceGetP2PAttribute", key, self.handle, visible()[peer.ordinal].handle))
        except CudaError:
            return False

    @property
    def is_retained(self) -> bool:
        """Whether this package has used the primary context."""
        return bool(self.retained)

    def in_use(self) -> bool:
        """Say whether anyone in this process has made the primary context."""
        return self.is_retained or bool(driver.call("cuDevicePrimaryCtxGetState", self.handle)[1])

    def was_reset(self) -> bool:
        """Say whether the program has destroyed the primary context, and with it all that we had made there."""
        if not self.is_retained:
            return False
        try:
            is_active = driver.call("cuDevicePrimaryCtxGetState", self.handle)[1]
            return not is_active or int(driver.call("cuCtxGetId", self.context)) != self._context_id
        except CudaError:  # that must not keep anything from being freed
            return False

    @functools.cached_property
    def context(self) -> int:
        try:
            context = int(driver.call("cuDevicePrimaryCtxRetain", self.handle))
            self._context_id = int(driver.call("cuCtxGetId", context))
            self.retained = context
            return context
        except CudaError as error:
            if self.compute_mode == EXCLUSIVE and "DEVICE_UNAVAILABLE" in str(error):
                reason = f"is in the exclusive compute mode, and another process has it ({error}); {FOR_EXCLUSIVE}"
            elif self.compute_mode == PROHIBITED:
                reason = f"is in the prohibited compute mode ({error}); use another, or ask the administrator"
            else:
                raise
            raise CudaError(f"{self.device} {reason}") from None

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make the primary context current, and put the caller's back afterwards."""
        return driver.pushed(self.context)

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the driver in the primary context."""
        with self.current():
            return driver.call(name, *arguments)

    def release(self, name: str, *arguments: Any) -> None:
        """Have the driver free or destroy something, unless that has ended with its context."""
        try:
            if not self.was_reset():
                self.call(name, *arguments)
        except CudaError:
            if not self.was_reset():  # as another thread may have done meanwhile
                raise

    def _uuid(self) -> uuid.UUID:
        content = ctypes.create_string_buffer(16)
        if status := driver.entry_point("cuDeviceGetUuid")(ctypes.addressof(content), int(self.handle)):
            raise driver.failure("cuDeviceGetUuid", status)
        return uuid.UUID(bytes=content.raw)

    def _text(self, name: str) -> str:
        return bytes(driver.call(name, 128, self.handle)).split(b"\0")[0].decode()


_gpus: dict[int, Gpu] = {}  # two threads may run a cached function at once, and must get the same objects


@functools.cache
def visible() -> tuple[Gpu, ...]:
    """Return this process's GPUs by ordinal; none if there is no driver."""
    if driver.absence():
        return ()
    return tuple(_gpus.setdefault(ordinal, Gpu(ordinal)) for ordinal in range(driver.call("cuDeviceGetCount")))


os.register_at_fork(after_in_child=visible.cache_clear)


def current() -> Gpu | None:
    """Return the GPU of the calling thread's current context."""
    if not visible() or not int(driver.call("cuCtxGetCurrent")):
        return None
    handle = int(driver.call("cuCtxGetDevice"))
    return next(gpu for gpu in visible() if int(gpu.handle) == handle)


def any_known() -> bool:
    """Say whether this package has found a GPU in this process. This does not start the driver."""
    return bool(_gpus and visible())


def already_used() -> Gpu | None:
    """Return the GPU of the current context, else the only one that has a primary context."""
    if found := current():
        return found
    used = [gpu for gpu in visible() if gpu.in_use()]
    return used[0] if len(used) == 1 else None
