"""Group: the ranks of a communicator, with their shared memory and collectives. It only wires the floors below."""

import functools
import operator
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from .calls.request import Request
from .collectives import offers, plan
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
    """The ranks of `comm`, by default COMM_WORLD. Making and closing one are collective.

    `device` is "auto", a GPU's ordinal, or None for no GPU. `timeout` bounds every wait, in seconds.
    `strict` makes a fallback to a slower route an error. `wait` says where ranks wait for each other's GPUs.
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
        """Make a Group of the `size` processes of this user and node that give the same name. It needs no MPI."""
        return cls(
            rendezvous.connect(name, rank, size, timeout), device=device, timeout=timeout, strict=strict, wait=wait
        )

    @functools.cached_property
    def gpu(self) -> "Group":
        """The Group of the ranks on this rank's GPU, or of the node's that have none. It is closed with this one."""
        if self.node is not self:
            return self.node.gpu
        ranks = [rank for rank, member in enumerate(self._membership.members) if member.device == self.device]
        return self if len(ranks) == self.size else _GpuGroup(self, ranks)

    def _wire(self, engine: Engine, life: Life, node: "Group") -> None:
        self._engine, self._life = engine, life
        self._membership = membership = engine.membership
        self._messages, self._calls = life.messages, Front(engine, life.engine, life.messages, life.requests)
        self._owns_life, self._plans = False, 0
        self.rank: int = membership.world.rank
        self.size: int = membership.world.size
        #: The Group of the ranks on this node. It is closed with this one.
        self.node: Group = node
        self.device: Device | None = membership.gpu.device if membership.gpu else None
        self.topology = Topology(membership.members, membership.verdicts)

    def allreduce(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Fold x over the ranks, in rank order, and give every rank the result. x may be a list of arrays."""
        return self._calls.collective("allreduce", x, out, op, None, stream)

    def reduce(self, x: Any, *, out: Any = None, op: Any = "sum", root: int = 0, stream: Any = None) -> Any:
        """Fold x, an array or a list of them, over the ranks onto the root. Return None elsewhere."""
        return self._calls.collective("reduce", x, out, op, root, stream)

    def reduce_scatter(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Fold x over the ranks, and give rank r entry r of its leading axis."""
        return self._calls.collective("reduce_scatter", x, out, op, None, stream)

    def scan(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Give rank r the fold of x over ranks 0 to r."""
        return self._calls.collective("scan", x, out, op, None, stream)

    def exscan(self, x: Any, *, out: Any = None, op: Any = "sum", stream: Any = None) -> Any:
        """Give rank r the fold of x over ranks 0 to r - 1. Return None on rank 0."""
        return self._calls.collective("exscan", x, out, op, None, stream)

    def allgather(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Stack every rank's x along a new leading axis."""
        return self._calls.collective("allgather", x, out, None, None, stream)

    def allgatherv(self, x: Any, *, out: Any = None, stream: Any = None, return_counts: bool = False) -> Any:
        """Join every rank's x, of any length, along axis 0. For lists, `out` and `return_counts`, see `alltoallv`."""
        counts = ReturnCounts(None) if return_counts else None
        return self._calls.collective("allgatherv", x, out, None, None, stream, counts)

    def gather(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Stack every rank's x on the root. Return None elsewhere."""
        return self._calls.collective("gather", x, out, None, root, stream)

    def gatherv(
        self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None, return_counts: bool = False
    ) -> Any:
        """Like `allgatherv`, but only the root gets the rows. Elsewhere they are None."""
        counts = ReturnCounts(None) if return_counts else None
        return self._calls.collective("gatherv", x, out, None, root, stream, counts)

    def scatter(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Give rank r entry r of the root's x. Elsewhere x is only a template."""
        return self._calls.collective("scatter", x, out, None, root, stream)

    def scatterv(
        self, x: Any, counts: Iterable[int] | None, *, out: Any = None, root: int = 0, stream: Any = None
    ) -> Any:
        """Give each rank r the next counts[r] rows of the root's x. Elsewhere x is a template, and counts unused."""
        return self._calls.collective("scatterv", x, out, None, root, stream, counts)

    def bcast(self, x: Any, *, out: Any = None, root: int = 0, stream: Any = None) -> Any:
        """Give every rank the root's x, an array or a list of them. Elsewhere x is only a template."""
        return self._calls.collective("bcast", x, out, None, root, stream)

    def alltoall(self, x: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Transpose x's leading axis with the ranks."""
        return self._calls.collective("alltoall", x, out, None, None, stream)

    def alltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, stream: Any = None, return_counts: bool = False
    ) -> Any:
        """Send the next counts[r] rows of x to each rank r. Return the rows received, in rank order.

        x may be a list of arrays with equally many rows. If `out` has rows to spare, the result is a view of those
        filled. With `return_counts` it comes in a pair with a list of the rows from each rank.
        """
        given = ReturnCounts(counts) if return_counts else counts
        return self._calls.collective("alltoallv", x, out, None, None, stream, given)

    def plan(self, collective: str, x: Any, *, out: Any = None, op: Any = "sum", root: int = 0) -> Plan:
        """Agree on a collective over these arrays once, so that calling the plan only queues it."""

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
        """Start a collective, a barrier or a fence, and wait for no rank. The last two are for the ragged calls."""
        return self._calls.start(
            collective, x, out, op, root, stream, ReturnCounts(counts) if return_counts else counts
        )

    def send(self, x: Any, dest: int, *, tag: int = 0, stream: Any = None) -> None:
        """Send x to a rank. This waits for the receiver only when the buffer is full."""
        self._calls.exchange("send", ((x, dest, tag),), (), stream)

    def recv(self, out: Any, source: int | None, *, tag: int = 0, stream: Any = None, like: Any = None) -> Any:
        """Receive into out from a rank, or with None from any. Return out.

        With None for out, return a new array of the library, dtype and place of `like`, shaped as it was sent.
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
        """Send x to one rank and receive from another. Return out, or a new array like x."""
        return self._calls.sendrecv(x, out, dest, source, tag, stream)

    def exchange(self, sends: Iterable[Entry], receives: Iterable[Entry], *, stream: Any = None) -> list[Any]:
        """Send and receive at once. Each is (array, rank) or (array, rank, tag). Return the arrays received."""
        sends, receives = entries.checked(sends, "sends"), entries.checked(receives, "receives")
        return self._calls.exchange("exchange", sends, receives, stream) or [entry[0] for entry in receives]

    def isend(self, x: Any, dest: int, *, tag: int = 0, stream: Any = None) -> Request:
        """Start to send x, which must not change until the request is complete."""
        return self._calls.message(self._messages.isend, (x, dest, tag), stream)

    def irecv(self, out: Any, source: int | None, *, tag: int = 0, stream: Any = None) -> Request:
        """Start to receive into out."""
        return self._calls.message(self._messages.irecv, (out, source, tag), stream)

    def plan_exchange(self, sends: Iterable[Entry], receives: Iterable[Entry]) -> Plan:
        """Match an exchange over these arrays once, so that calling the plan only queues it. Collective."""
        with self._engine.session():
            self._plans += 1
            peers = Peers(self._calls.peers.ranks, self._calls.peers.context + 2 * self._plans)
            made, arrays = exchange_plan.make(self._engine, self._messages, peers, sends, receives)
            return self._calls.ordered(self._life.keep(made), arrays)

    def barrier(self) -> None:
        """Wait on the CPU for every rank."""
        self._calls.collective("barrier", None, None, None, None, None)

    def fence(self, stream: Any = None) -> None:
        """Put every rank's queued work before whatever any rank queues next."""
        self._calls.collective("fence", None, None, None, None, stream)

    def notify(self, rank: int, stream: Any = None) -> None:
        """Let a rank of this node go past its matching `wait` once the stream has got here."""
        self._signal(self._messages.signals.notify, rank, stream)

    def wait(self, rank: int, stream: Any = None) -> None:
        """Hold the stream until a rank of this node has got to its matching `notify`."""
        self._signal(self._messages.signals.wait, rank, stream)

    def empty(self, shape: int | Iterable[int], dtype: Any, *, memory: str | None = None) -> SharedArray:
        """Allocate shareable memory: "device", "vmm" or "host". Not collective."""
        self._membership.control.health.check()
        return array.empty(self._membership, shape, dtype, memory)

    def share(self, x: Any) -> Table:
        """Build the table of every rank's x, without copying: an array, a list or dict of them, or None."""
        with self._engine.session():
            table = offers.share(self._engine, x)
            self._life.watch(table)
            return table

    def export(self, x: Any) -> Handle:
        """Return a picklable handle to an array, or a list or dict of them, for this node. Not collective."""
        self._membership.control.health.check()
        deferred.collect()
        offer = offers.make(self._engine, x)
        for ticket in offer.tickets:
            self._life.remember(ticket)
        return Handle(offer)

    def event(self) -> Event:
        """Return a picklable interprocess event. Not collective."""
        self._membership.control.health.check()
        made, ticket = event.create(self._membership.need_gpu())
        self._life.remember(ticket)
        return made

    def split(self, color: int | None, key: int = 0) -> "Group | None":
        """Return the Group of the ranks with this color, ordered by key; None for a color of None."""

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
        """Let go of cached mappings, staging and pooled memory. Collective."""
        with self._engine.session():
            self._engine.meet(lambda: Description("trim"))
            self._life.trim()

    def close(self) -> None:
        """Finish this rank's GPU work, and wait for the node's ranks so that all memory can be freed.

        After a failure it waits for no other rank, and raises the failure if no call has yet.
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
