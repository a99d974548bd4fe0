"""The lower-case methods, which send the large GPU arrays in an object beside its pickle.

Each makes mpi4py's own call, with a Pickle in place of an object that holds such arrays. If no rank gave one, that is
all. Otherwise each array follows in a buffer call, or by a ticket in a message.

In `gather` and `reduce` a rank without arrays has returned by then. So the root tells each rank that gave a Pickle how
to go on, on the duplicate that mpi4py keeps for its reductions. They make buffer calls only if all are still there.
"""

import array
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ..node import waiting
from . import pickles, stuck
from .direct import out_of_band
from .once import once
from .original import Function, Original
from .pickles import PLAIN, SMALLEST_BYTES, OnUnpickling, Outline, Pickle, pack

_bcast, _gather, _allgather, _reduce, _allreduce, _send, _recv = (
    Original(MPI.Comm, name).function
    for name in ("bcast", "gather", "allgather", "reduce", "allreduce", "send", "recv")
)
_ibarrier, _host_allreduce = (Original(MPI.Comm, name).function for name in ("Ibarrier", "Allreduce"))
_test = Original(MPI.Request, "Test").function
_keyval = once(MPI.Comm.Create_keyval)

#: The types that every MPI adds as the libraries do.
_SUMMED = ("int32", "int64", "float32", "float64", "complex64", "complex128")
# What a root can tell the others, besides the owner of each array to gather.
_PICKLE, _SUM, _AGAIN = "send the pickle", "sum the buffers", "make mpi4py's call"
# One rank takes all operands of any other reduction. Beyond these limits mpi4py's tree is quicker or needs less memory.
_MOST_OPERANDS, _MOST_OPERAND_BYTES = 32, 2 << 30
_RANKS_PER_SMALLEST = 8


class _State:
    """What a communicator carries. It is equal on all ranks."""

    def __init__(self, comm: MPI.Comm) -> None:
        #: Processes of another job may be plain mpi4py.
        self.is_one_job = _is_within_world(comm)
        self.sends_arrays = self.is_one_job and comm.Is_intra()
        self.rank = comm.Get_rank()
        #: A gather takes a call for each array, and each call takes longer with more ranks.
        self.smallest_gathered = SMALLEST_BYTES * math.ceil(comm.Get_size() / _RANKS_PER_SMALLEST)
        self.duplicate: MPI.Comm | None = None


class _Deferred(NamedTuple):
    """A step of a reduction that needs the arrays of a Pickle. So mpi4py chooses the order of the steps."""

    left: Any
    right: Any


_INCOMPLETE = (Pickle, _Deferred)
_NO_ARRAYS: list[Any] = []


def amend(into: type[MPI.Comm]) -> None:
    """Put the methods into a class of communicator, whose buffer methods take GPU arrays."""
    for method in (bcast, gather, allgather, reduce, allreduce):
        original = Original(into, method.__name__)
        original.put(stuck.watched(original, method), into)
    for name in ("send", "ssend", "isend", "issend"):
        original, sending = Original(into, name), _sending(getattr(into, name))
        original.put(sending if name.startswith("i") else stuck.watched(original, sending), into)
    Original(into, "sendrecv").put(_exchanging(into.sendrecv), into)
    if not issubclass(into, MPI.Intercomm):
        for original in (Original(MPI.Intracomm, "scan"), Original(MPI.Intracomm, "exscan")):
            original.put(_scanning(original.function), MPI.Intracomm if into is MPI.Comm else into)


def bcast(comm: MPI.Comm, obj: Any, root: int = 0) -> Any:
    sent, arrays = obj, _NO_ARRAYS
    if type(obj) not in PLAIN and (state := _state(comm)).sends_arrays and state.rank == root:
        sent, arrays = pack(obj, root)
    result = _bcast(comm, sent, root)
    if type(result) is not Pickle:
        return result
    opened = _spread(comm, [result], arrays)
    return opened[0] if opened else _bcast(comm, obj, root)


def allgather(comm: MPI.Comm, sendobj: Any) -> Any:
    sent, arrays = sendobj, _NO_ARRAYS
    if type(sendobj) not in PLAIN and (state := _state(comm)).sends_arrays:
        sent, arrays = pack(sendobj, state.rank, state.smallest_gathered)
    results = _allgather(comm, sent)
    if Pickle not in map(type, results):
        return results
    return _spread(comm, results, arrays) or _allgather(comm, sendobj)


def gather(comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    if not (state := _state(comm)).sends_arrays:
        return _gather(comm, sendobj, root)
    if state.duplicate is None:
        _duplicate(comm, state)
    sent, arrays = pack(sendobj, state.rank, state.smallest_gathered)
    results = _gather(comm, sent, root)
    if results is not None and Pickle in map(type, results):
        return list(_collect(comm, results, sendobj, arrays))
    if arrays:
        _hand_over(comm, sendobj, arrays, root)
    return results


def reduce(comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
    if (state := _state(comm)).duplicate is None:
        _duplicate(comm, state)
    if not state.sends_arrays:
        return _reduce(comm, sendobj, op, root)
    sent, arrays = pack(sendobj, state.rank)
    result = _reduce(comm, sent, functools.partial(_apply, op), root)
    if state.rank != root:
        if arrays and _hand_over(comm, sendobj, arrays, root) == _AGAIN:
            _reduce(comm, sendobj, op, root)
        return None
    if type(result) not in _INCOMPLETE:
        return result
    if outline := _summand(result, op):
        total = outline.empty()
        _tell(comm, _leaves(result), _SUM)
        comm.Reduce(sendobj, total, MPI.SUM, root)
        return outline.finish(total)
    if _are_all_pickles(operands := _leaves(result), comm, root) and not _are_few(operands):
        _tell(comm, operands, _AGAIN)
        return _reduce(comm, sendobj, op, root)
    result = _evaluate(comm, result, op, sendobj, arrays)
    return _copy(result) if root else result  # mpi4py reduces on rank 0, and sends a pickle from there


def allreduce(comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM) -> Any:
    if (state := _state(comm)).duplicate is None:
        _duplicate(comm, state)
    if not state.sends_arrays:
        return _allreduce(comm, sendobj, op)
    sent, arrays = pack(sendobj, state.rank)
    result = _allreduce(comm, sent, functools.partial(_apply, op))
    if type(result) not in _INCOMPLETE:
        return result
    if outline := _summand(result, op):
        total = outline.empty()
        comm.Allreduce(sendobj, total, MPI.SUM)
        return outline.finish(total)
    if not _are_all_pickles(operands := _leaves(result), comm, 0) or not _are_few(operands):
        return _allreduce(comm, sendobj, op)
    if state.rank == 0:
        return bcast(comm, _evaluate(comm, result, op, sendobj, arrays))
    _hand_over(comm, sendobj, arrays, 0)
    return bcast(comm, None)


def _scanning(scan: Function) -> Function:
    def method(comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM) -> Any:
        if (state := _state(comm)).duplicate is None:
            _duplicate(comm, state)
        return scan(comm, sendobj, op)

    return method


def _sending(send: Function) -> Function:
    def method(comm: MPI.Comm, obj: Any, dest: int, tag: int = 0) -> Any:
        return send(comm, obj if type(obj) in PLAIN else _with_tickets(comm, obj, dest), dest, tag)

    return method


def _exchanging(sendrecv: Function) -> Function:
    def method(comm: MPI.Comm, sendobj: Any, dest: int, *args: Any, **kwargs: Any) -> Any:
        sent = sendobj if type(sendobj) in PLAIN else _with_tickets(comm, sendobj, dest)
        return sendrecv(comm, sent, dest, *args, **kwargs)

    return method


def _with_tickets(comm: MPI.Comm, obj: Any, dest: int) -> Any:
    """Copy an object's arrays out of band, and return something that is unpickled as the object."""
    if not out_of_band.reaches(comm, dest):
        return obj
    pickled, arrays = pack(obj, comm.Get_rank())
    if not arrays:
        return pickled
    tickets = [out_of_band.send(comm, each, dest) for each in arrays]
    kept = [each if ticket is None else None for each, ticket in zip(arrays, tickets, strict=True)]
    return OnUnpickling(_redeem, pickled, tickets, kept)


def _redeem(pickled: Pickle, tickets: list[Any], arrays: list[Any]) -> Any:
    """Open a message's Pickle. The arrays that have no ticket were pickled."""
    awaited = [(i, outline) for i, outline in enumerate(pickled.outlines) if tickets[i] is not None]
    try:
        for i, outline in awaited:
            arrays[i] = outline.empty()
    except Exception:
        for i, outline in awaited:  # so that the sender gets its room back
            out_of_band.receive(tickets[i], np.empty(outline.nbytes, np.uint8))
        raise
    for i, _ in awaited:
        out_of_band.receive(tickets[i], arrays[i])
    return pickled.open(arrays)


def _spread(comm: MPI.Comm, items: list[Any], own: list[Any]) -> list[Any] | None:
    """Collective. Open the Pickles among some items on every rank, or on none if one cannot hold their arrays."""
    rank, places = comm.Get_rank(), _make_room(items, comm.Get_rank(), own)
    all_can = array.array("i", [places is not None])
    _host_allreduce(comm, MPI.IN_PLACE, all_can, MPI.MIN)
    if places is None or not all_can[0]:
        return None
    for owner, arrays in places.items():
        for each in own if owner == rank else arrays:
            comm.Bcast(_bytes(each), owner)
    return [item.open(places[item.owner]) if type(item) is Pickle else item for item in items]


def _collect(comm: MPI.Comm, items: list[Any], obj: Any, own: list[Any]) -> Iterator[Any]:
    """On the root, open the Pickles among some items. Their owners are in `_hand_over`."""
    root, size = comm.Get_rank(), comm.Get_size()
    places = _make_room(items, root, own) if _are_all_pickles(items, comm, root) else None
    if places is None:
        _tell(comm, items, _PICKLE)
        return (_unpickled(comm, item.owner, obj) if type(item) is Pickle else item for item in items)
    moves = [(owner, each) for owner, arrays in places.items() if owner != root for each in arrays]
    _tell(comm, items, [owner for owner, _ in moves])
    for owner, each in moves:
        counts = [each.nbytes if rank == owner else 0 for rank in range(size)]
        comm.Gatherv(MPI.IN_PLACE, [each, counts, [0] * size, MPI.BYTE], root)
    return (item.open(places.pop(item.owner)) if type(item) is Pickle else item for item in items)


def _unpickled(comm: MPI.Comm, owner: int, own: Any) -> Any:
    state = _state(comm)
    return _copy(own) if owner == state.rank else _recv(state.duplicate, None, owner, 0)


def _are_all_pickles(items: list[Any], comm: MPI.Comm, root: int) -> bool:
    """Say whether every rank gave one, with or without the root."""
    return sum(type(item) is Pickle and item.owner != root for item in items) == comm.Get_size() - 1


def _are_few(operands: list[Any]) -> bool:
    nbytes = sum(outline.nbytes for each in operands if type(each) is Pickle for outline in each.outlines)
    return len(operands) <= _MOST_OPERANDS and nbytes <= _MOST_OPERAND_BYTES


def _tell(comm: MPI.Comm, items: list[Any], answer: str | list[int]) -> None:
    state = _state(comm)
    for item in items:
        if type(item) is Pickle and item.owner != state.rank:
            _send(state.duplicate, answer, item.owner, 0)


def _hand_over(comm: MPI.Comm, obj: Any, arrays: list[Any], root: int) -> object:
    """Give the root the arrays of this rank's Pickle, in the way that it asks for. Return its answer."""
    state = _state(comm)
    answer = _recv(state.duplicate, None, root, 0)
    if answer == _PICKLE:
        _send(state.duplicate, obj, root, 0)
    elif answer == _SUM:
        comm.Reduce(obj, None, MPI.SUM, root)
    elif answer != _AGAIN:
        unsent = iter(arrays)
        for owner in answer:
            comm.Gatherv(_bytes(next(unsent)) if owner == state.rank else [arrays[0], 0, MPI.BYTE], None, root)
    return answer


def _make_room(items: list[Any], rank: int, own: list[Any]) -> dict[int, list[Any]] | None:
    """Return, by owner, an array for each outline in some Pickles. This rank's own are copies already.

    Return None if it has no GPU, library or memory for them, or unpickles in its own way. What then becomes of their
    pickles is mpi4py's affair.
    """
    if not pickles.has_standard_pickle():
        return None
    places = {}
    try:
        for item in items:
            if type(item) is Pickle:
                is_own = item.owner == rank
                places[item.owner] = _copies(item, own) if is_own else [each.empty() for each in item.outlines]
    except Exception:
        return None
    return places


def _copies(pickled: Pickle, arrays: list[Any]) -> list[Any]:
    return [outline.copy(each) for outline, each in zip(pickled.outlines, arrays, strict=True)]


def _copy(obj: Any) -> Any:
    """Return what pickling and unpickling would."""
    pickled, arrays = pack(obj, 0)
    return pickled.open(_copies(pickled, arrays)) if arrays else MPI.pickle.loads(MPI.pickle.dumps(pickled))


def _apply(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    return _Deferred(left, right) if type(left) in _INCOMPLETE or type(right) in _INCOMPLETE else op(left, right)


def _leaves(step: Any) -> list[Any]:
    return _leaves(step.left) + _leaves(step.right) if type(step) is _Deferred else [step]


def _evaluate(comm: MPI.Comm, last: Any, op: Callable[[Any, Any], Any], obj: Any, own: list[Any]) -> Any:
    """On the root, take the deferred steps of a reduction."""
    return _value(last, op, _collect(comm, _leaves(last), obj, own))


def _value(step: Any, op: Callable[[Any, Any], Any], operands: Iterator[Any]) -> Any:
    if type(step) is not _Deferred:
        return next(operands)
    return op(_value(step.left, op, operands), _value(step.right, op, operands))


def _summand(last: Any, op: Any) -> Outline | None:
    """Return the outline of every rank's object, if the reduction is one that the buffer calls can make."""
    if type(last) is not _Deferred or not isinstance(op, MPI.Op) or op != MPI.SUM:
        return None
    outline, *different = {leaf.whole if type(leaf) is Pickle else None for leaf in _leaves(last)}
    return outline if outline and not different and outline.dtype in _SUMMED else None


def _bytes(gpu_array: Any) -> list[Any]:
    return [gpu_array, gpu_array.nbytes, MPI.BYTE]


def _state(comm: MPI.Comm) -> _State:
    """Not collective."""
    state: Any = comm.Get_attr(_keyval())
    if state is None:
        comm.Set_attr(_keyval(), state := _State(comm))
    return state  # type: ignore[no-any-return]


def _duplicate(comm: MPI.Comm, state: _State) -> None:
    """Collective. Have mpi4py make its duplicate once every rank is here, since it holds the GIL while it waits."""
    if not state.is_one_job:
        return
    is_inter = comm.Is_inter()
    for _ in range(2 if is_inter else 1):  # there, a barrier shows only that the remote group has arrived
        waiting.until(functools.partial(_test, _ibarrier(comm)), None, _awaited)
    make = "_commctx_inter" if is_inter else "_commctx_intra"
    state.duplicate = getattr(MPI, make)(MPI.Intercomm(comm) if is_inter else MPI.Intracomm(comm))[0]


def _awaited() -> str:
    return (
        "this rank is waiting for the others in a gather or reduction of objects. Each must make it under "
        "`mpigpushare run` or through mpigpushare.Comm"
    )


def _is_within_world(comm: Any) -> bool:
    if not MPI.Is_initialized():  # a program may use sessions only
        return False
    world = MPI.COMM_WORLD.Get_group()
    groups = [comm.Get_group(), *([MPI.Intercomm(comm).Get_remote_group()] if comm.Is_inter() else [])]
    try:
        return not any(MPI.UNDEFINED in group.Translate_ranks(None, world) for group in groups)
    finally:
        for group in (world, *groups):
            group.free()
