"""What every measurement works with: the ranks, their arrays and their stream."""

import argparse
import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from ...cuda import device, driver, memory, steps, streams
from ...errors import Error
from ...group import Group
from ...kernels import copies
from ..libraries import ArrayModule
from .cases import Case, numpy_type

TimedCall = Callable[[], Any]
_Result = TypeVar("_Result")

_WORDS = 32  # that the small kernel copies


def nothing() -> None:
    pass


class UnavailableError(Exception):
    """A variant or peer cannot take a case. Every rank raises this alike, with the reason."""


class FailedElsewhereError(Exception):
    """Another rank has raised, and says why."""


@dataclass
class Trial:
    """One way to run one case, ready to be called again and again."""

    call: TimedCall
    source: int  # address of the input
    target: int | None  # address of the result; None if the call returns a new array
    blocking: bool = False


class Rig:
    def __init__(self, group: Group, library: ArrayModule, arguments: argparse.Namespace) -> None:
        self.comm, self.group, self.library, self.arguments = MPI.COMM_WORLD, group, library, arguments
        self.rank = self.comm.rank
        self.cleanup = contextlib.ExitStack()  # for what lasts as long as the run
        ordinal = library.device.ordinal if library.device else None
        self.gpu = None if ordinal is None else device.visible()[ordinal]
        self.ranks_on_gpu = self.comm.allgather(library.device).count(library.device)
        self.node_of = self._find_nodes()
        self.new_group = functools.partial(Group, device=ordinal, timeout=arguments.timeout, wait=arguments.wait)
        self.quick_wait: TimedCall = nothing  # `wait` at the least cost: it leaves errors to the next real one
        if self.gpu:
            cuda = driver.bindings()
            self.quick_wait = functools.partial(cuda.cuStreamSynchronize, cuda.CUstream(library.stream))

    def _find_nodes(self) -> list[int]:
        """Return each rank's node, known by its first rank."""
        if self.group.node.size == self.group.size:
            return [0] * self.group.size
        return self.comm.allgather(int(self.group.node.bcast(np.array([self.rank]))[0]))

    def together(self, action: Callable[[], _Result]) -> _Result:
        """Run an action on every rank, and raise on all if it raised on any, so that they stay in step."""
        try:
            result = action()
        except Exception:
            self.comm.allreduce(1)
            raise
        if self.comm.allreduce(0):
            raise FailedElsewhereError
        return result

    def reset(self) -> None:
        """Leave nothing mapped for the next measurement, and replace the Group if it has failed."""
        try:
            self.together(self.group.trim)
        except (Error, FailedElsewhereError):
            with contextlib.suppress(Error):
                self.group.close()
            self.group = self.cleanup.enter_context(self.new_group())

    def wait(self) -> None:
        if self.gpu:
            streams.synchronize(self.gpu, self.library.stream)

    def slowest(self, seconds: float) -> float:
        return float(self.comm.allreduce(seconds, MPI.MAX))

    def arrays(self, case: Case, *, shared: bool = False) -> tuple[Any, Any]:
        """Return an input and an output array of the library."""
        allocate = self.shared_array if shared else self.library.empty
        x = allocate(case.shapes[0], numpy_type(case.dtype))
        return x, x if case.in_place else allocate(case.shapes[1], numpy_type(case.dtype))

    def shared_array(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.library.wrap(self.group.empty(shape, dtype, memory="device" if self.gpu else "host"))

    def copier(self, target: int, source: int, nbytes: int) -> TimedCall:
        """Return a call that queues a copy between the library's memory and its own or the host's."""
        if self.gpu:
            return functools.partial(steps.copy(target, source, nbytes), self.library.stream)
        return functools.partial(ctypes.memmove, target, source, nbytes)

    @contextlib.contextmanager
    def host_buffer(self, nbytes: int, *, pinned: bool = True) -> Iterator[tuple[mmap.mmap, int]]:
        """Lend host memory and its address. It can be pinned only if there is a GPU."""
        pages = mmap.mmap(-1, nbytes + -nbytes % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy does for its own arrays
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        with contextlib.ExitStack() as stack:
            if self.gpu and pinned:
                memory.register(self.gpu, address, len(pages))
                stack.callback(memory.unregister, self.gpu, address)
                stack.callback(self.wait)
            yield pages, address

    @functools.cached_property
    def small_kernel(self) -> TimedCall:
        """A call that launches one block, standing for a rank's own work between collectives."""
        assert self.gpu
        self._scratch = self.library.empty((2, _WORDS), numpy_type("float32"))
        start = self.library.address(self._scratch)
        launch = copies.copier(self.gpu).step([copies.task(4 * _WORDS, start, start + 4 * _WORDS)])
        return functools.partial(launch, self.library.stream)
