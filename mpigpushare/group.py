"""Group: the ranks of a communicator, with their shared memory and collectives. It only wires the floors below."""

import functools
import operator
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from .calls.request import Request
from .collectives import plan, sharing
from .collectives.agreement import Description
from .collectives.engine import Engine
from .collectives.plan import Plan
from .collectives.ragged import ReturnCounts
from .cuda.device import Device
from .errors import Error, UnreachableError, agreed
from .front import Front
from .lifecycle import Life
from .messages import entries
from .messages import plan as exchange_plan
from .messages.entries import Entry
from .messages.transfer import Peers
from .node import membership as memberships
from .node import rendezvous, shutdown
from .node.topology import Topology
from .sharing import array, deferred, event
from .sharing.array import SharedArray
from .sharing.event import Event
from .sharing.handle import Handle
from .sharing.table import Table

if TYPE_CHECKING:
    from mpi4py import MPI

    from .node.bootstrap import Bootstrap


class Group:
    """The ranks of a communicator, with their collectives, messages and shared memory.

    Making a Group and closing it are collective; `with` closes it. Groups that have ranks in common must be called in
    the same order on every rank. One thread at a time may be in a call on a Group.

    Args:
        comm: An intracommunicator, by default `COMM_WORLD`. The Group keeps a private duplicate.
        device: A GPU's ordinal, None for no GPU, or "auto": the GPU that the process already uses, or else an even
            spread of the node's ranks over the GPUs that they see.
        timeout: The deadline of every wait, in seconds, or None for none.
        strict: Raise `UnreachableError` instead of falling back to a slower route. Equal on all ranks.
        wait: Where ranks wait for each other's GPU work: "kernel", "stream" or "auto". Equal on all ranks.
            "kernel" can deadlock a correct program on a shared GPU.

    Raises:
        LaunchError: The launcher does not belong to mpi4py's MPI, or a node's ranks cannot reach each other.
        MismatchError: Arguments that must be equal differ between ranks.

    Example:
        As in the methods' examples, two ranks run this, and the output is rank 0's.

        >>> import numpy, mpigpushare as mgs
        >>> with mgs.Group() as group:
        ...     group.allreduce(numpy.ones(3))
        array([2., 2., 2.])
    """

    def __init__(
        self,
        comm: "MPI.Intracomm | Bootstrap | None" = None,
        *,
        device: Literal["auto"] | int | None = "auto",
        timeout: float | None = 1800.0,
        strict: bool = False,
        wait: Literal["auto", "kernel", "stream"] = "auto",
    ) -> None:
        membership = memberships.join(comm, memberships.Options(device, timeout, strict, wait))
        try:
            life = Life(membership)
        except BaseException as error:  # the other ranks have their Group already
            membership.control.health.abandon(error)
            membership.control.health.stop("the Group could not be made")
            raise
        engine = life.engine
        node = self if engine.node is engine else object.__new__(Group)
        node._wire(engine.node, life, node)
        self._wire(engine, life, node)
        self._owns_life = True

    @classmethod
    def connect(
        cls,
        name: str,
        rank: int,
        size: int,
        *,
        device: Literal["auto"] | int | None = "auto",
        timeout: float | None = 1800.0,
        strict: bool = False,
        wait: Literal["auto", "kernel", "stream"] = "auto",
    ) -> "Group":
        """Make a Group of processes of this user and node, without MPI. It waits until all have called.

        Close the Group, as `with` does: `multiprocessing` may end a process without running its exit handlers, which
        the other ranks take for a death. The keywords are those of `Group`.

        Args:
            name: Any string, the same in all the processes. It is free again once they have met.
            rank: This process's rank, from 0 to `size - 1`.
            size: The number of processes.

        Raises:
            MismatchError: Sizes differ, or a rank is given twice. The processes that have come so far raise it.
            TimeoutError: A rank is missing at the first deadline. The message names it.
            LaunchError: Another user's process is waiting under that name.

        Example:
            >>> with mgs.Group.connect(name, rank, 2) as workers:
            ...     workers.allreduce(1)
            2
        """
        return cls(
            rendezvous.connect(name, rank, size, timeout), device=device, timeout=timeout, strict=strict, wait=wait
        )

    @functools.cached_property
    def gpu(self) -> "Group":
        """The Group of the ranks on this rank's GPU, or of the node's that have none. It is closed with this one.

        Where a node's ranks use several GPUs, the first call on it waits for all of its ranks, even if that is a `send`
        or a `start`. Its attributes, `empty`, `export` and `event` never wait.
        """
        if self.node is not self:
            return self.node.gpu
        ranks = [rank for rank, member in enumerate(self._membership.members) if member.device == self.device]
        return self if len(ranks) == self.size else _GpuGroup(self, ranks)

    def _wire(self, engine: Engine, life: Life, node: "Group") -> None:
        self._engine, self._life = engine, life
        self._membership = membership = engine.membership
        self._messages, self._calls = life.messages, Front(engine, life.engine, life.messages, life.requests)
        self._owns_life, self._plans = False, 0
        #: This process's rank, as in the communicator.
        self.rank: int = membership.world.rank
        #: The number of ranks.
        self.size: int = membership.world.size
        #: The Group of the ranks on this node: itself on one node. It is closed with this one, so never close it.
        self.node: Group = node
        #: This rank's GPU, or None. A Group that sees only host arrays makes no CUDA context on it.
        self.device: Device | None = membership.gpu.device if membership.gpu else None
        #: A `Topology`, to print.
        self.topology = Topology(membership.members, membership.verdicts)

    def allreduce(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Reduce x over the ranks, in rank order, and give every rank the result.

        The call waits until every rank has called, and queues its GPU work on a stream. Later work on that stream sees
        the result, and may overwrite x.

        Args:
            x: An array on the Group's GPU or on the host, of the same shape and dtype on every rank. Or a Python
                number, of the same type on every rank. Or a list or tuple of arrays of any shapes and dtypes, which
                makes one call.
            out: Where to write the result: an array of its shape and dtype, or a list of them. It may be x, or overlap
                it. By default a new array of x's library.
            op: One of these names, or the matching `MPI.Op`:

                - "sum", "prod": integers wrap, and for bool they are *or* and *and*.
                - "min", "max": not for complex. A NaN propagates.
                - "avg": the sum divided by the number of terms, for floats and complex.
                - "band", "bor", "bxor": for integers and bool.
                - "land", "lor": not for complex. The result is 0 or 1 in x's dtype.
            stream: A stream of CuPy, PyTorch, Numba or cuda.core, or an integer handle. By default the current stream
                of x's library.

        Returns:
            `out` or the new array; a list for a list, and a number for a number.

        Raises:
            TypeError, ValueError: An argument is bad. Nothing was written, and the Group still works.
            MismatchError: The ranks made different calls. Nothing was written, and the Group still works.
            PeerFailedError: Another rank passed a bad argument, raised, left or died.
            TimeoutError: A rank did not come within the Group's timeout.

        Example:
            >>> x = numpy.array([1.0, group.rank])  # on 2 ranks
            >>> group.allreduce(x)
            array([2., 1.])
            >>> group.allreduce([x], out=[x], op="avg")  # a list, in place
            [array([1. , 0.5])]
            >>> group.allreduce(0.25 + group.rank, op="min")
            0.25
        """
        return self._calls.collective("allreduce", x, out, op, None, stream)

    def reduce(self, x: Any, *, out: Any = None, op: Any = "sum", root: int = 0, stream: Any = None) -> Any:
        """Reduce x over the ranks, and return the result on the rank `root`. Return None elsewhere.

        `x`, `out`, `op`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> group.reduce(numpy.ones(3), root=0)
            array([2., 2., 2.])
        """
        return self._calls.collective("reduce", x, out, op, root, stream)

    def reduce_scatter(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Reduce x, of shape `(size, ...)`, over the ranks, and return entry `rank` of the result.

        `out`, `op`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> group.reduce_scatter(numpy.array([[1, 2], [3, 4]]))
            array([2, 4])
        """
        return self._calls.collective("reduce_scatter", x, out, op, None, stream)

    def scan(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Return the reduction of x, an array or a Python number, over ranks 0 to `rank`.

        `out`, `op`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> assert group.scan(10) == 10 * (group.rank + 1)
        """
        return self._calls.collective("scan", x, out, op, None, stream)

    def exscan(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Return the reduction of x, an array or a Python number, over ranks 0 to `rank - 1`; None on rank 0.

        `out`, `op`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> first_row = group.exscan(10) or 0
            >>> assert first_row == 10 * group.rank
        """
        return self._calls.collective("exscan", x, out, op, None, stream)

    def allgather(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Return every rank's x, stacked in an array of shape `(size, *x.shape)`.

        `out`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> group.allgather(numpy.full(2, group.rank))
            array([[0, 0],
                   [1, 1]])
        """
        return self._calls.collective("allgather", x, out, None, None, stream)

    def allgatherv(self, x: Any, *, out: Any = None, stream: Any = None, return_counts: bool = False) -> Any:
        """Return every rank's x, which may have any number of rows, joined along axis 0.

        Lists, `out`, `return_counts`, `stream` and the errors are as for `alltoallv`.

        Example:
            >>> group.allgatherv(numpy.full(group.rank + 1, group.rank), return_counts=True)
            (array([0, 1, 1]), [1, 2])
        """
        counts = ReturnCounts(None) if return_counts else None
        return self._calls.collective("allgatherv", x, out, None, None, stream, counts)

    def gather(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Like `allgather`, but only the rank `root` gets the result. Return None elsewhere.

        `out`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> group.gather(numpy.array(group.rank), root=0)
            array([0, 1])
        """
        return self._calls.collective("gather", x, out, None, root, stream)

    def gatherv(
        self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None, return_counts: bool = False
    ) -> Any:
        """Like `allgatherv`, but only the rank `root` gets the rows. Elsewhere they are None.

        Lists, `out`, `return_counts`, `stream` and the errors are as for `alltoallv`.

        Example:
            >>> group.gatherv(numpy.full(group.rank + 1, group.rank), root=0)
            array([0, 1, 1])
        """
        counts = ReturnCounts(None) if return_counts else None
        return self._calls.collective("gatherv", x, out, None, root, stream, counts)

    def scatter(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Return entry `rank` of the x of the rank `root`, whose shape is `(size, ...)`.

        Elsewhere x is a template, which only gives that shape and dtype. `out`, `stream` and the errors are as for
        `allreduce`.

        Example:
            >>> group.scatter(numpy.array([[1, 2], [3, 4]]), root=0)
            array([1, 2])
        """
        return self._calls.collective("scatter", x, out, None, root, stream)

    def scatterv(
        self, x: Any, counts: Iterable[int] | None, *, out: Any = None, root: int = 0, stream: Any = None
    ) -> Any:
        """Give each rank r the next `counts[r]` rows of the x of the rank `root`, and return this rank's.

        Elsewhere x is a template of any length, and `counts` may be None. Lists, `out`, `stream` and the errors are as
        for `alltoallv`.

        Example:
            >>> group.scatterv(numpy.arange(3), [2, 1], root=0)
            array([0, 1])
        """
        return self._calls.collective("scatterv", x, out, None, root, stream, counts)

    def bcast(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Return the x of the rank `root`: an array, or a list of them.

        Elsewhere x is a template, which only gives the shape and dtype. Unlike MPI's buffer it is not written: to
        broadcast in place, pass `out=x`. `out`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> x = numpy.full(3, group.rank)
            >>> group.bcast(x, out=x, root=1)
            array([1, 1, 1])
        """
        return self._calls.collective("bcast", x, out, None, root, stream)

    def alltoall(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Send entry r of x, whose shape is `(size, ...)`, to rank r. Entry r of the result comes from rank r.

        `out`, `stream` and the errors are as for `allreduce`.

        Example:
            >>> group.alltoall(numpy.array([0, 1]) + 10 * group.rank)
            array([ 0, 10])
        """
        return self._calls.collective("alltoall", x, out, None, None, stream)

    def alltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, stream: Any = None, return_counts: bool = False
    ) -> Any:
        """Send the next `counts[r]` rows of x to each rank r.

        `stream` and the errors are as for `allreduce`.

        Args:
            x: An array, or a list of arrays with equally many rows.
            counts: The number of rows for each rank. A GPU array is fetched, which waits for its stream.
            out: Where to write the result; for a list, arrays with equally many rows. It may have rows to spare. Those
                are left alone, and the result is a view of the rows filled.
            return_counts: Return a pair: the result, and a list of the number of rows from each rank.

        Returns:
            The rows received, in rank order; a list for a list.

        Example:
            >>> ids = numpy.arange(3) + 10 * group.rank
            >>> group.alltoallv(ids, [2, 1], return_counts=True)
            (array([ 0,  1, 10, 11]), [2, 2])
        """
        given = ReturnCounts(counts) if return_counts else counts
        return self._calls.collective("alltoallv", x, out, None, None, stream, given)

    def plan(self, collective: str, x: Any, *, out: Any = None, op: Any = "sum", root: int = 0) -> Plan:
        """Agree on a collective over these arrays once, and return a `Plan`, whose call only queues it. Collective.

        `x`, `out`, `op`, `root` and the errors are the collective's. `op` and `root` are ignored if it has none.

        Args:
            collective: The name of any collective but the four that end in "v".

        Example:
            >>> x = numpy.zeros(2)
            >>> with group.plan("allreduce", x) as total:
            ...     x[:] = 3
            ...     total()
            array([6., 6.])
        """

        def make(x: Any, out: Any) -> Plan:
            return self._life.keep(plan.make(self._engine, collective, x, out, op, root))

        with self._engine.session():
            return self._calls.plan(make, collective, x, out, op)

    def start(
        self,
        collective: str,
        x: Any = None,
        out: Any = None,
        op: Any = "sum",
        root: int = 0,
        stream: Any = None,
        *,
        counts: Iterable[int] | None = None,
        return_counts: bool = False,
    ) -> Request:
        """Start a collective, and return a `Request`. This waits for no rank.

        It matches a blocking call on other ranks. Ranks must start collectives in the same order, and may wait in any.
        The other arguments are the collective's, and its errors come from `Request.wait`.

        Args:
            collective: The name of any collective, or "barrier" or "fence".

        Raises:
            ValueError: There is no such collective.

        Example:
            >>> request = group.start("allreduce", numpy.ones(2))
            >>> request.wait()
            array([2., 2.])
        """
        return self._calls.start(
            collective, x, out, op, root, stream, ReturnCounts(counts) if return_counts else counts
        )

    def send(self, x: Any, dest: int, *, tag: int = 0, stream: Any = None) -> None:
        """Send x to a rank. This waits for the receiver only when the eager buffer is full.

        Args:
            x: Any array that a collective takes. Later work on the stream may overwrite it.
            dest: Any rank, this one included. With `MPI.PROC_NULL` the call does nothing.
            tag: From 0 to 2**63 - 1. Messages match by source and tag, in the order sent.
            stream: As for `allreduce`.

        Raises:
            TypeError, ValueError: An argument is bad. Nothing was sent.
            MismatchError: A receiver has refused this message, or an earlier one.
            PeerFailedError, TimeoutError: As for `allreduce`.

        Example:
            >>> group.send(numpy.arange(3), 1 - group.rank, tag=7)
            >>> group.recv(numpy.empty(3, int), 1 - group.rank, tag=7)
            array([0, 1, 2])
        """
        self._calls.exchange("send", ((x, dest, tag),), (), stream)

    def recv(self, out: Any, source: int | None, *, tag: int = 0, stream: Any = None, like: Any = None) -> Any:
        """Receive a message. This waits for the sender's call, but on one node not for its GPU.

        `tag`, `stream` and the other errors are as for `send`.

        Args:
            out: An array with the dtype and the number of elements that were sent, which go in C order. Its shape,
                strides, library and place may differ from the sender's. Or None, with `like`.
            source: A rank; None or `MPI.ANY_SOURCE` for any. With `MPI.PROC_NULL` the call does nothing.
            like: Receive into a new array of this one's library, dtype and place, shaped as it was sent.

        Returns:
            `out`, or the new array; in its place None for `MPI.PROC_NULL`.

        Raises:
            MismatchError: The message has another dtype or size. Nothing was written, and it is dropped.

        Example:
            >>> group.send(numpy.ones(group.rank + 1), 1 - group.rank)
            >>> group.recv(None, 1 - group.rank, like=numpy.empty(0))
            array([1., 1.])
        """
        if like is not None:
            if out is not None:
                raise agreed(ValueError("recv takes an out, or None and `like`, but not both"))
            return self._calls.recv_new(like, source, tag, stream)
        self._calls.exchange("recv", (), ((out, source, tag),), stream)
        return out

    def sendrecv(
        self, x: Any, dest: int, *, source: int | None, out: Any = None, tag: int = 0, stream: Any = None
    ) -> Any:
        """Send x to `dest` and receive from `source`, as `exchange` does. Return `out`, or a new array like x.

        The arguments and the errors are as for `send` and `recv`.

        Example:
            >>> right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
            >>> group.sendrecv(numpy.full(2, group.rank), right, source=left)
            array([1, 1])
        """
        return self._calls.sendrecv(x, out, dest, source, tag, stream)

    def exchange(self, sends: Iterable[Entry], receives: Iterable[Entry], *, stream: Any = None) -> list[Any]:
        """Send and receive several messages at once. It never deadlocks against its counterparts, whatever the sizes.

        It reads all that it sends before it writes anything. `stream` and the errors are as for `send` and `recv`.

        Args:
            sends: Entries `(array, rank)` or `(array, rank, tag)`.
            receives: Entries of the same form. No two of their arrays may share an element.

        Returns:
            The list of the arrays received.

        Example:
            >>> u, other = numpy.full(4, group.rank), 1 - group.rank
            >>> group.exchange([(u[2:3], other)], [(u[:1], other)])
            [array([1])]
        """
        sends, receives = entries.checked(sends, "sends"), entries.checked(receives, "receives")
        return self._calls.exchange("exchange", sends, receives, stream) or [entry[0] for entry in receives]

    def isend(self, x: Any, dest: int, *, tag: int = 0, stream: Any = None) -> Request:
        """Start a `send`, and return a `Request`. x must not change until that is complete.

        Example:
            >>> request = group.isend(numpy.arange(3), 1 - group.rank)
            >>> group.recv(numpy.empty(3, int), 1 - group.rank)
            array([0, 1, 2])
            >>> request.wait()
        """
        return self._calls.message(self._messages.isend, (x, dest, tag), stream)

    def irecv(self, out: Any, source: int | None, *, tag: int = 0, stream: Any = None) -> Request:
        """Start a `recv` into `out`, and return a `Request`, whose `wait` returns `out`.

        Example:
            >>> request = group.irecv(numpy.empty(3, int), None)
            >>> group.send(numpy.arange(3), 1 - group.rank)
            >>> request.wait(), request.source
            (array([0, 1, 2]), 1)
        """
        return self._calls.message(self._messages.irecv, (out, source, tag), stream)

    def plan_exchange(self, sends: Iterable[Entry], receives: Iterable[Entry]) -> Plan:
        """Match an `exchange` over these arrays once, and return a `Plan`, whose call only queues it.

        It is collective: a rank with no messages passes empty lists. Its messages match none outside the plan. A call
        of the plan returns the arrays received. It involves only this rank's neighbours, their neighbours and so on,
        and may wait for any of those.

        Raises:
            MismatchError: On every rank, if the ranks' sends and receives do not pair up.
            ValueError: A receive is from any rank.

        Example:
            >>> u, other = numpy.full(4, group.rank), 1 - group.rank
            >>> with group.plan_exchange([(u[2:3], other)], [(u[:1], other)]) as halo:
            ...     halo()
            [array([1])]
        """
        with self._engine.session():
            self._plans += 1
            peers = Peers(self._calls.peers.ranks, self._calls.peers.context + 2 * self._plans)
            made, arrays = exchange_plan.make(self._engine, self._messages, peers, sends, receives)
            return self._calls.ordered(self._life.keep(made), arrays)

    def barrier(self) -> None:
        """Wait on the CPU until every rank has called. It orders no stream. The errors are as for `allreduce`."""
        self._calls.collective("barrier", None, None, None, None, None)

    def fence(self, stream: Any = None) -> None:
        """Put the work on every rank's stream before whatever any rank queues next. With no GPU in use, a `barrier`.

        The CPU waits for every rank's call, but not for the GPU. The errors are as for `allreduce`.

        Args:
            stream: By default the current stream of the array library that the Group last saw, or else the legacy
                default stream. A `SharedArray` belongs to no library.
        """
        self._calls.collective("fence", None, None, None, None, stream)

    def notify(self, rank: int, stream: Any = None) -> None:
        """Let a rank go past its matching `wait` once the stream has got here. The n-th notify matches the n-th wait.

        Args:
            rank: A rank of this node. Negative ones wrap.
            stream: As for `fence`.

        Raises:
            ValueError: There is no such rank.
            UnreachableError: It is on another node.

        Example:
            >>> group.notify(1 - group.rank)  # first, or two neighbours would wait for each other
            >>> group.wait(1 - group.rank)
        """
        self._signal(self._messages.signals.notify, rank, stream)

    def wait(self, rank: int, stream: Any = None) -> None:
        """Hold the stream until a rank's has got to the matching `notify`. The CPU waits for that rank's call.

        The arguments and the errors are as for `notify`.
        """
        self._signal(self._messages.signals.wait, rank, stream)

    def empty(self, shape: int | Iterable[int], dtype: Any, *, memory: str | None = None) -> SharedArray:
        """Allocate a `SharedArray`, whose memory other ranks can map. Not collective.

        Args:
            shape: A length, or a sequence of them.
            dtype: Any dtype of a fixed size.
            memory: "device", "vmm" or "host". By default "device" if the Group has a GPU, else "host".

        Raises:
            MemoryError, CudaError: There is not enough memory.

        Example:
            >>> numpy.asarray(group.empty((2, 3), "float32", memory="host")).shape
            (2, 3)
        """
        self._membership.control.health.check()
        return array.empty(self._membership, shape, dtype, memory)

    def share(self, x: Any) -> Table:
        """Return the `Table` of every rank's x, without copying. Collective.

        Args:
            x: An array of any dtype of a fixed size; a list, tuple or dict of arrays, nested too; or None to offer
                nothing. Shapes, dtypes, strides and kinds of memory may differ between ranks.

        Raises:
            NotShareableError: x is in memory that cannot be shared. Allocate it with `empty`.
            PeerFailedError, TimeoutError: As for `allreduce`.

        Example:
            >>> mine = group.empty(2, "int64", memory="host")
            >>> numpy.asarray(mine)[:] = group.rank
            >>> table = group.share(mine)
            >>> group.fence()
            >>> numpy.asarray(table[1])
            array([1, 1])
        """
        with self._engine.session():
            table = sharing.share(self._engine, x)
            self._life.watch(table)
            return table

    def export(self, x: Any) -> Handle:
        """Return a picklable `Handle` to x: an array, or a list or dict of them. Not collective.

        The offer lasts until `Handle.release`, or until the Group closes.

        Raises:
            NotShareableError: x is in memory that cannot be shared. Allocate it with `empty`.

        Example:
            >>> handle = group.export(group.empty(4, "int8"))
            >>> handle.open().shape  # here, or in any process to which it is sent
            (4,)
            >>> handle.release()
        """
        self._membership.control.health.check()
        deferred.collect()
        offer = sharing.make(self._engine, x)
        for ticket in offer.tickets:
            self._life.remember(ticket)
        return Handle(offer)

    def event(self) -> Event:
        """Return a picklable `Event`. Not collective. It lasts until the Group closes, so reuse it."""
        self._membership.control.health.check()
        made, ticket = event.create(self._membership.need_gpu())
        self._life.remember(ticket)
        return made

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """Divide the ranks into new Groups, which inherit the GPU, `timeout`, `strict` and `wait`. Collective.

        Args:
            color: Ranks with the same integer form a Group. None or `MPI.UNDEFINED` joins none.
            key: Orders the ranks within it.

        Returns:
            This rank's new Group, which is yours to close; or None.

        Example:
            >>> with group.split(group.rank % 2) as half:
            ...     half.size
            1
        """

        def describe() -> Description:
            if not all(hasattr(each, "__index__") for each in (color or 0, key)):
                raise TypeError(f"color must be an integer or None, and key an integer, not {color!r} and {key!r}")
            return Description("split", extra=(color if color is None else operator.index(color), operator.index(key)))

        membership = self._membership
        with self._engine.session():
            colors, keys = zip(*(each.extra for each in self._engine.meet(describe)), strict=True)
            part = membership.world.split(colors, keys)
        if not part:
            return None
        _, timeout, strict, wait = membership.options
        options: dict[str, Any] = {"timeout": timeout, "strict": strict, "wait": wait}
        try:
            return Group(part, device=membership.gpu.ordinal if membership.gpu else None, **options)
        except Error:
            membership.control.health.check()  # a rank that gave up on the split has failed this Group, and says why
            raise

    def trim(self) -> None:
        """Release cached mappings, staging, eager buffers, pooled results and `cupy_allocator`'s idle blocks.

        It is collective, and waits for this rank's GPU work.
        """
        with self._engine.session():
            self._engine.meet(lambda: Description("trim"))
            self._life.trim()

    def close(self) -> None:
        """Finish this rank's GPU work, wait for the node's ranks, and free everything. Collective.

        Closing twice does nothing, and views of shared memory stay valid. After a failure it waits for no other rank.

        Raises:
            MismatchError: A message was never received.
            Error: A request was dropped or is still open; or the Group has failed, and no call has raised that yet.
        """
        if self._owns_life:
            self._life.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._owns_life:
            self._life.close(error)

    def __repr__(self) -> str:
        return f"<Group rank {self.rank} of {self.size} on {self.device or 'the CPU'}>"

    def _signal(self, action: Any, rank: int, stream: Any) -> None:
        if not -self.size <= operator.index(rank) < self.size:
            raise ValueError(f"there is no rank {rank} in a Group of {self.size}")
        if rank % self.size not in self._membership.ranks:
            raise UnreachableError(f"rank {rank} is on another node; notify and wait work within one")
        peer = self._membership.ranks.index(rank % self.size)
        self._calls.on_stream(functools.partial(self._messages.signal, action, peer), (), stream)


class _GpuGroup(Group):
    """The ranks of one of a node's GPUs. They meet at the first call that needs it, so most Groups pay nothing."""

    def __init__(self, node: Group, ranks: list[int]) -> None:
        self._parent, self._ranks, self._owns_life = node, ranks, False
        self.rank, self.size, self.device = ranks.index(node.rank), len(ranks), node.device
        self.node = self.gpu = self
        self.topology = Topology([node._membership.members[rank] for rank in ranks], node._membership.verdicts)

    def __getattr__(self, name: str) -> Any:
        """Join the other ranks, when a method first asks for something that `_wire` gives."""
        if name not in ("_engine", "_life", "_membership", "_messages", "_calls", "_plans"):
            raise AttributeError(f"'Group' object has no attribute {name!r}")
        node = self._parent._membership
        node.control.health.check()
        ranks, (_, timeout, strict, wait) = rendezvous.of_gpu(node, self._ranks), node.options
        options: dict[str, Any] = {"timeout": timeout, "strict": strict, "wait": wait}
        try:
            super().__init__(ranks, device=node.gpu.ordinal if node.gpu else None, **options)
        finally:
            shutdown.install(type(node.world))  # which still ends the job
        self._owns_life, self._parent._life.close_part = False, self._life.close
        return getattr(self, name)

    def empty(self, shape: int | Iterable[int], dtype: Any, *, memory: str | None = None) -> SharedArray:
        return self._parent.empty(shape, dtype, memory=memory)

    def export(self, x: Any) -> Handle:
        return self._parent.export(x)

    def event(self) -> Event:
        return self._parent.event()
