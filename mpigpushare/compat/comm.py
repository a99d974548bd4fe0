"""Comm and the communicators derived from it. Importing this runs `_build`, which makes their methods.

Each comes from a row in methods.py and a function of serving.py, which direct/methods.py may wrap.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

from mpi4py import MPI

from . import comm_group, deferred_access, kept_groups, objects, request_methods, serving, stuck
from .buffers import is_on_gpu
from .direct import communicators
from .direct import methods as direct_methods
from .kept_groups import untidy
from .methods import REFUSED, STAGED, Method, Mode
from .original import Function, Original, assign
from .translation import FORMS

_barrier = stuck.watched(_BARRIER := Original(MPI.Comm, "Barrier"), _BARRIER.function)
_REPLACED = ("COMM_WORLD", "COMM_SELF")
#: The methods that return a communicator of some of their own one's ranks. It is direct if that is.
_INHERITING = (
    *("Dup", "Dup_with_info", "Clone", "Idup", "Idup_with_info", "Split", "Split_type", "Create", "Create_group"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent", "Sub"),
)
#: Of the methods without buffers that are served.
_BLOCKING = ("recv", "sendrecv", "Probe", "probe", "Mprobe", "mprobe")
#: All that return a communicator.
_DERIVING = (
    *(*_INHERITING, "Create_from_group", "Shrink", "Ishrink"),
    *("Create_intercomm", "Create_from_groups", "Merge", "Spawn", "Spawn_multiple", "Accept", "Connect", "Join"),
    *("f2py", "fromhandle", "fromint"),
)


def _repr(comm: MPI.Comm) -> str:
    """Some bindings of C++ libraries know a communicator by how this begins."""
    stock = next(base for base in type(comm).__mro__ if base.__module__ == MPI.__name__)
    return f"<mpi4py.MPI.{stock.__name__} object at {id(comm):#x}, as mpigpushare.Comm>"


class Comm(MPI.Intracomm):
    """An mpi4py communicator whose methods take GPU arrays, on any MPI. All of its ranks must use it.

    Making one is not collective, but for the first with `direct`. Its methods are mpi4py's.

    Args:
        comm: The communicator to wrap. The result has the same handle, and is no duplicate.
        direct: Keep messages and nonblocking calls on a node's GPUs too. Every rank must give it. Every call on the
            communicator, and on those derived from it, must then go through a Comm.

    Raises:
        MismatchError: Only some ranks gave `direct`.

    Example:
        >>> import cupy
        >>> from mpi4py import MPI
        >>> comm, x = mgs.Comm(MPI.COMM_WORLD), cupy.ones(4)
        >>> comm.Allreduce(MPI.IN_PLACE, x)  # complete on return
        >>> float(x[0])
        2.0
    """

    __repr__ = _repr

    def __new__(cls, comm: MPI.Comm | None = None, *, direct: bool = False) -> Self:
        kind: Any = _SUBCLASSES.get(_stock_class(comm), cls) if cls is Comm else cls
        self: Self = MPI.Intracomm.__new__(kind if issubclass(kind, cls) else cls, comm)
        if direct and self:
            communicators.open_on(self)
        return self

    @functools.cached_property
    def _comm_group(self) -> comm_group.CommGroup:
        return comm_group.of(self)

    def Free(self) -> None:
        """Free the communicator. It waits for no other rank."""
        self._disband()
        super().Free()
        if untidy:
            kept_groups.tidy()

    def free(self) -> None:
        """Call `Free` if not null or predefined."""
        if not comm_group.is_predefined(self) and not MPI.Is_finalized():
            self.Free()
        elif all(self is not getattr(MPI, name) for name in _REPLACED):  # a copy of one, as in mpi4py
            assign(self, MPI.COMM_NULL)

    def Disconnect(self) -> None:
        """Disconnect from the communicator."""
        self._disband()
        super().Disconnect()

    def Barrier(self) -> None:
        """Wait for all ranks."""
        _barrier(self)
        if untidy:  # peers have now let go of what they mapped for communicators that they freed before
            kept_groups.tidy()

    def barrier(self) -> None:
        """Wait for all ranks."""
        Comm.Barrier(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        for name in _REPLACED:
            if self == getattr(MPI, name):
                return _predefined, (name,)
        return super().__reduce__()

    def _disband(self) -> None:
        """Leave the Group to other communicators now, since MPI may put off deleting attributes."""
        if not comm_group.is_predefined(self):
            vars(self).pop("_comm_group", None)
            communicators.forget(self)
            if found := comm_group.find(self):
                found.close()


class Cartcomm(Comm, MPI.Cartcomm):
    pass


class Graphcomm(Comm, MPI.Graphcomm):
    pass


class Distgraphcomm(Comm, MPI.Distgraphcomm):
    pass


class Intercomm(MPI.Intercomm):
    """Every call on one is staged."""

    __repr__ = _repr


_SUBCLASSES: dict[type | None, type] = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Intracomm: Comm,
    MPI.Intercomm: Intercomm,
}


def take_over(direct: bool = False) -> None:
    """Put Comm in place of COMM_WORLD and COMM_SELF.

    Communicators that a program gets in other ways, as from `MPI.Comm.f2py`, are served as those are.
    """
    for name in _REPLACED:
        setattr(MPI, name, _predefined(name))
    for owner in (MPI.Comm, MPI.Intracomm, MPI.Topocomm):
        _serve(owner, into=owner)
    objects.amend(MPI.Comm)
    for owner in (MPI.Comm, MPI.Intracomm, MPI.Cartcomm):
        for name in vars(owner).keys() & _INHERITING:
            original = Original(owner, name)
            original.put(_inheriting(original), owner)
    for name in ("Free", "Disconnect"):
        original = Original(MPI.Comm, name)
        original.put(_forgetting(original), MPI.Comm)
    original = Original(MPI.Comm, "__reduce__")
    original.put(_reducing(original), MPI.Comm)
    if direct:
        serving.note_direct_flag()
    if direct and MPI.Is_initialized():
        communicators.open_on(MPI.COMM_WORLD)
    elif direct:
        for name in ("Init", "Init_thread"):
            setattr(MPI, name, _making_direct(getattr(MPI, name)))


def _making_direct(initialize: Function) -> Function:
    @functools.wraps(initialize)
    def function(*args: Any, **kwargs: Any) -> Any:
        result = initialize(*args, **kwargs)
        communicators.open_on(MPI.COMM_WORLD)
        return result

    return function


def _reducing(original: Original) -> Function:
    """mpi4py pickles its own COMM_WORLD and COMM_SELF by their names, which now mean other objects."""

    def method(comm: MPI.Comm) -> Any:
        reduced = original.function(comm)
        return (_predefined, (reduced,)) if reduced in _REPLACED else reduced

    return method


def _predefined(name: str) -> Comm:
    comm = getattr(MPI, name)
    if isinstance(comm, Comm):
        return comm
    assign(ours := Comm(), comm)  # Comm(comm) calls MPI, which the program may not have initialised yet
    return ours


def _stock_class(comm: object) -> type | None:
    return next((base for base in type(comm).__mro__ if base in _SUBCLASSES), None)


def _deriving(original: Original) -> Function:
    def wrapped(result: Any) -> Any:
        if isinstance(result, tuple):
            return wrapped(result[0]), *result[1:]
        kind = _SUBCLASSES.get(_stock_class(result))
        return kind(result) if kind and result and not isinstance(result, kind) else result

    derive = _inheriting(original) if original.name in _INHERITING else original.function

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapped(derive(owner, *args, **kwargs))

    return method


def _inheriting(original: Original) -> Function:
    def method(comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
        result = original.function(comm, *args, **kwargs)
        communicators.inherit(comm, result, original.name)
        return result

    return method


def _forgetting(original: Original) -> Function:
    """The result of Idup cannot be given an attribute at once, so MPI may not tell its DirectComm of the end."""

    def method(comm: MPI.Comm) -> Any:
        if not comm_group.is_predefined(comm):
            communicators.forget(comm)
        return original.function(comm)

    return method


def _serve(owner: type, into: type) -> None:
    for name, method in STAGED.get(owner, {}).items():
        original = Original(owner, name)
        serve: Callable[[Original, Method], Function] = serving.staged
        if name in FORMS and issubclass(into, MPI.Comm) and into is not Intercomm:
            serve = serving.grouped if issubclass(into, Comm) else serving.grouped_if_intra
        _put(owner, original, serve(original, method), into, method.mode is Mode.BLOCKING)
    for name, remedy in REFUSED.get(owner, {}).items():
        _put(owner, original := Original(owner, name), serving.refused(original, remedy), into, name in _BLOCKING)
    for name in direct_methods.OTHERS.get(owner, ()):
        _put(owner, original := Original(owner, name), original.function, into, name in _BLOCKING)


def _put(owner: type, original: Original, function: Function, into: type, may_block: bool) -> None:
    function = direct_methods.served(owner, original, function)
    is_watched = may_block and issubclass(owner, MPI.Comm | MPI.Message)
    original.put(stuck.watched(original, function) if is_watched else function, into)


def _guard_attach_buffer() -> None:
    attach = MPI.Attach_buffer

    @functools.wraps(attach)
    def guarded(buf: Any) -> None:
        if is_on_gpu(buf):
            raise serving.refusal("MPI.Attach_buffer", REFUSED[MPI.Comm]["Attach_buffer"])
        attach(buf)

    MPI.Attach_buffer = guarded


def _build() -> None:
    for subclass in _SUBCLASSES.values():
        inherited = Comm.__mro__ if subclass is not Comm and issubclass(subclass, Comm) else ()
        for owner in subclass.__mro__[1:]:
            if owner not in inherited:
                _serve(owner, into=subclass)
                for name in vars(owner).keys() & _DERIVING:
                    original = Original(owner, name)
                    original.put(_deriving(original), subclass)
    for owner in STAGED.keys() | REFUSED.keys():
        if not issubclass(owner, MPI.Comm):
            _serve(owner, into=owner)
    objects.amend(Comm)
    objects.amend(Intercomm)
    _guard_attach_buffer()
    request_methods.amend()
    deferred_access.amend()


_build()
