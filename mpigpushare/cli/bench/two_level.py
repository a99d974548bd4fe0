"""An allreduce across nodes as a user could write it, from `group.node` and mpi4py."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from .cases import Case, numpy_type
from .rig import Rig, Trial, UnavailableError


class TwoLevel:
    """A node reduces and scatters, each rank takes its slice through pinned memory and MPI, and the node gathers."""

    def __init__(self, rig: Rig, case: Case, stack: contextlib.ExitStack) -> None:
        self._node, self._wait, ranks = rig.group.node, rig.quick_wait, Counter(rig.node_of)
        if not rig.gpu or len(ranks) == 1 or len(set(ranks.values())) > 1:
            raise UnavailableError("it needs GPU arrays, on several nodes of equally many ranks")
        if (case.collective, case.dtype, case.op) != ("allreduce", "float32", "sum") or case.count % self._node.size:
            raise UnavailableError("it only sums float32 arrays whose length a node's ranks divide")
        self._across = rig.comm.Split(self._node.rank)
        stack.callback(self._across.Free)
        self._slice = rig.library.empty((case.count // self._node.size,), numpy_type(case.dtype))
        on_gpu, nbytes = rig.library.address(self._slice), case.nbytes // self._node.size
        on_host = stack.enter_context(rig.host_buffer(nbytes))[1]
        self._buffer = [MPI.buffer.fromaddress(on_host, nbytes), MPI.FLOAT]
        self._download, self._upload = rig.copier(on_host, on_gpu, nbytes), rig.copier(on_gpu, on_host, nbytes)
        self._rows: tuple[Any, ...] = ()

    def allreduce(self, x: Any, *, out: Any) -> Any:
        """Every call must have the same arrays."""
        rows, out_rows = self._rows = self._rows or (x.reshape(self._node.size, -1), out.reshape(self._node.size, -1))
        self._node.reduce_scatter(rows, out=self._slice)
        self._download()
        self._wait()
        self._across.Allreduce(MPI.IN_PLACE, self._buffer)
        self._upload()
        self._node.allgather(self._slice, out=out_rows)
        return out


@contextlib.contextmanager
def trial(rig: Rig, case: Case) -> Iterator[Trial]:
    with contextlib.ExitStack() as stack:
        peer, (x, y) = TwoLevel(rig, case, stack), rig.arrays(case)
        call = functools.partial(peer.allreduce, x, out=y)
        yield Trial(call, rig.library.address(x), rig.library.address(y), blocking=True)
