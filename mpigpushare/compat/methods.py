"""The table of mpi4py's methods that take buffers: which they read and write, and on which ranks."""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpi4py import MPI

from .specs import Form, Use

Arguments = dict[str, Any]


class Mode(enum.Enum):
    BLOCKING = enum.auto()
    NONBLOCKING = enum.auto()
    PERSISTENT = enum.auto()
    EPOCH = enum.auto()  # until the window is synchronized
    BEGIN = enum.auto()  # of a file's split collective
    END = enum.auto()


class Fill(enum.Enum):
    """How much of its receive buffer a call writes."""

    ALL = enum.auto()
    COUNTED = enum.auto()  # its status says
    UNKNOWN = enum.auto()  # so the staged copy starts out with the buffer's values


def _one(comm: Any) -> int:
    return 1


def _members(comm: MPI.Comm) -> int:
    return comm.Get_size()


def _peers(comm: Any) -> int:
    return int(comm.Get_remote_size() if comm.Is_inter() else comm.Get_size())


def _sources(comm: MPI.Topocomm) -> int:
    return comm.indegree


def _destinations(comm: MPI.Topocomm) -> int:
    return comm.outdegree


def _unused(comm: Any, side: "Side") -> tuple[int, ...]:
    """Return the blocks of null neighbours."""
    if side.blocks not in (_sources, _destinations):
        return ()
    edges = comm.inedges if side.blocks is _sources else comm.outedges
    return tuple(index for index, rank in enumerate(edges) if rank == MPI.PROC_NULL)


def _always(comm: Any, arguments: Arguments) -> bool:
    return True


def _has_dest(comm: Any, arguments: Arguments) -> bool:
    return bool(arguments.get("dest") != MPI.PROC_NULL)


def _has_source(comm: Any, arguments: Arguments) -> bool:
    return bool(arguments.get("source") != MPI.PROC_NULL)


def _is_root(comm: MPI.Comm, arguments: Arguments) -> bool:
    return bool(arguments.get("root", 0) == (MPI.ROOT if comm.Is_inter() else comm.Get_rank()))


def _takes_part(comm: MPI.Comm, arguments: Arguments) -> bool:
    """Every rank does, but on an intercommunicator only the root's remote group."""
    return not comm.Is_inter() or arguments.get("root", 0) not in (MPI.ROOT, MPI.PROC_NULL)


def _is_leaf(comm: MPI.Comm, arguments: Arguments) -> bool:
    return _takes_part(comm, arguments) and not _is_root(comm, arguments)


class Side(NamedTuple):
    parameter: str
    blocks: Callable[[Any], int] = _one
    form: Form = Form.SIMPLE
    matters: Callable[[Any, Arguments], bool] = _always


class Method(NamedTuple):
    send: Side | None
    receive: Side | None
    fill: Fill = Fill.UNKNOWN
    mode: Mode = Mode.BLOCKING
    #: Whether it is point-to-point, where only the order of the bytes counts.
    is_message: bool = False
    #: Whether libraries that take device pointers take them here. Several crash in reductions, and in collectives
    #: that do not block.
    takes_pointers: bool = False
    #: A second buffer that it reads.
    also: str | None = None

    @property
    def parameters(self) -> tuple[str, ...]:
        return _parameters(self.send and self.send.parameter, self.also, self.receive and self.receive.parameter)

    def uses(self, owner: Any, arguments: Arguments) -> dict[str, Use]:
        """Return, by parameter, the buffers that matter on this rank."""
        send, receive, uses = self.send, self.receive, {}
        sends = send is not None and send.matters(owner, arguments)
        if send and sends and not is_in_place(arguments.get(send.parameter)):
            uses[send.parameter] = Use(send.form, send.blocks(owner), True, False, _unused(owner, send))
        if receive and receive.matters(owner, arguments) and not is_in_place(arguments.get(receive.parameter)):
            blocks, in_place = receive.blocks(owner), sends and not uses
            if send and in_place and send.blocks is _members:  # the receive buffer holds every rank's block
                blocks = _members(owner)
            reads = receive.parameter in uses or (in_place and self.fill is Fill.ALL) or self.fill is Fill.UNKNOWN
            uses[receive.parameter] = Use(receive.form, blocks, reads, True, _unused(owner, receive))
        if self.also:
            uses[self.also] = Use(Form.SIMPLE, 1, True, False, ())
        return uses


@functools.cache
def _parameters(*names: str | None) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(names) if name)


def is_in_place(spec: Any) -> bool:
    return spec is None or spec is MPI.IN_PLACE


def _in_all_modes(methods: dict[str, Method]) -> Iterator[tuple[str, Method]]:
    for name, method in methods.items():
        yield name, method
        method = method._replace(takes_pointers=method.is_message)
        yield f"I{name.lower()}", method._replace(mode=Mode.NONBLOCKING)
        yield f"{name}_init", method._replace(mode=Mode.PERSISTENT)


def _copying(send: Side | None, receive: Side | None) -> Method:
    return Method(send, receive, takes_pointers=True)


def _message(send: Side | None, receive: Side | None) -> Method:
    return Method(send, receive, Fill.COUNTED if receive else Fill.UNKNOWN, is_message=True, takes_pointers=True)


def _exchange(send: Callable[[Any], int], receive: Callable[[Any], int], form: Form) -> Method:
    """An all-to-all, or with one block to send an allgather."""
    return _copying(Side("sendbuf", send, Form.SIMPLE if send is _one else form), Side("recvbuf", receive, form))


def _gather(form: Form) -> Method:
    return _copying(Side("sendbuf", matters=_takes_part), Side("recvbuf", _peers, form, _is_root))


def _scatter(form: Form) -> Method:
    return _copying(Side("sendbuf", _peers, form, _is_root), Side("recvbuf", matters=_takes_part))


_OUTGOING, _INCOMING = Side("buf", matters=_has_dest), Side("buf", matters=_has_source)
_SENDRECV = _message(_OUTGOING._replace(parameter="sendbuf"), _INCOMING._replace(parameter="recvbuf"))
_REPLACE = _message(_OUTGOING, _INCOMING)
_RECEIVE = _message(None, _INCOMING)
_REDUCTION = Method(Side("sendbuf"), Side("recvbuf"), Fill.ALL)
_PACKING = Method(Side("inbuf", form=Form.BARE), Side("outbuf", form=Form.BARE))

_OF_EVERY_COMMUNICATOR = {
    **dict.fromkeys(("Send", "Bsend", "Ssend", "Rsend"), _message(_OUTGOING, None)),
    "Recv": _RECEIVE,
    "Bcast": _copying(Side("buf", matters=_is_root), Side("buf", matters=_is_leaf)),
    "Gather": _gather(Form.SIMPLE),
    "Gatherv": _gather(Form.VECTOR),
    "Scatter": _scatter(Form.SIMPLE),
    "Scatterv": _scatter(Form.VECTOR),
    "Allgather": _exchange(_one, _peers, Form.SIMPLE),
    "Allgatherv": _exchange(_one, _peers, Form.VECTOR),
    "Alltoall": _exchange(_peers, _peers, Form.SIMPLE),
    "Alltoallv": _exchange(_peers, _peers, Form.VECTOR),
    "Alltoallw": _exchange(_peers, _peers, Form.GENERAL),
    "Reduce": Method(Side("sendbuf", matters=_takes_part), Side("recvbuf", matters=_is_root), Fill.ALL),
    "Allreduce": _REDUCTION,
    "Reduce_scatter": _REDUCTION,
    "Reduce_scatter_block": _REDUCTION._replace(send=Side("sendbuf", _members)),
}
_OF_TOPOLOGIES = {
    "Neighbor_allgather": _exchange(_one, _sources, Form.SIMPLE),
    "Neighbor_allgatherv": _exchange(_one, _sources, Form.VECTOR),
    "Neighbor_alltoall": _exchange(_destinations, _sources, Form.SIMPLE),
    "Neighbor_alltoallv": _exchange(_destinations, _sources, Form.VECTOR),
    "Neighbor_alltoallw": _exchange(_destinations, _sources, Form.GENERAL),
}

_ORIGIN, _RESULT = Side("origin"), Side("result")
_ACCESSES = {
    "Put": _copying(_ORIGIN, None),
    "Get": _copying(None, _ORIGIN),
    "Accumulate": Method(_ORIGIN, None),
    "Get_accumulate": Method(_ORIGIN, _RESULT),
}
_OF_WINDOWS = {
    **{name: method._replace(mode=Mode.EPOCH) for name, method in _ACCESSES.items()},
    **{f"R{name.lower()}": method._replace(mode=Mode.NONBLOCKING) for name, method in _ACCESSES.items()},
    "Fetch_and_op": Method(_ORIGIN, _RESULT, mode=Mode.EPOCH),
    "Compare_and_swap": Method(_ORIGIN, _RESULT, mode=Mode.EPOCH, also="compare"),
}


def _of_file(name: str) -> Method:
    """Not every MPI says how much it has read before the end of a file, so a read starts with the buffer's values."""
    method = _copying(Side("buf"), None) if "write" in name.lower() else _copying(None, Side("buf"))
    mode = {"begin": Mode.BEGIN, "end": Mode.END}.get(name.rpartition("_")[2], Mode.BLOCKING)
    return method._replace(mode=Mode.NONBLOCKING if name.startswith("I") else mode)


#: The methods that can be staged, by the class that defines them.
STAGED: dict[type, dict[str, Method]] = {
    MPI.Comm: {
        **dict(_in_all_modes(_OF_EVERY_COMMUNICATOR)),
        "Sendrecv": _SENDRECV,
        "Sendrecv_replace": _REPLACE,
        # MPICH leaves the status of these two empty.
        "Isendrecv": _SENDRECV._replace(fill=Fill.UNKNOWN, mode=Mode.NONBLOCKING),
        "Isendrecv_replace": _REPLACE._replace(fill=Fill.UNKNOWN, mode=Mode.NONBLOCKING),
    },
    MPI.Intracomm: dict(_in_all_modes({"Scan": _REDUCTION, "Exscan": _REDUCTION._replace(fill=Fill.UNKNOWN)})),
    MPI.Topocomm: dict(_in_all_modes(_OF_TOPOLOGIES)),
    MPI.Message: {"Recv": _RECEIVE, "Irecv": _RECEIVE._replace(mode=Mode.NONBLOCKING)},
    MPI.Op: {"Reduce_local": Method(Side("inbuf"), Side("inoutbuf"))},
    MPI.Datatype: dict.fromkeys(("Pack", "Unpack", "Pack_external", "Unpack_external"), _PACKING),
    MPI.Win: _OF_WINDOWS,
    MPI.File: {
        name: _of_file(name) for name in vars(MPI.File) if name.startswith(("Read", "Write", "Iread", "Iwrite"))
    },
}

#: How a window is given its memory, which only an MPI that takes device pointers can expose.
EXPOSING = _copying(Side("memory", form=Form.BARE), None)

#: The methods that refuse GPU memory, with the remedy.
REFUSED: dict[type, dict[str, str]] = {
    MPI.Comm: {
        **dict.fromkeys(("Psend_init", "Precv_init"), "use one Send_init or Recv_init for each partition"),
        **dict.fromkeys(("recv", "irecv", "sendrecv"), "pickles are received in host memory, so leave the buffer out"),
        "Attach_buffer": "attach host memory, which serves GPU arrays too",
    },
    MPI.Session: {"Attach_buffer": "attach host memory, which serves GPU arrays too"},
    MPI.Win: dict.fromkeys(("Create", "Attach"), "use a host copy, or share the array with Group.share"),
}
