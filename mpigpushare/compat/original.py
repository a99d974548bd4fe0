"""mpi4py's own methods: reading their arguments, and putting others in their place."""

import ctypes
import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mpi4py import MPI

Function = Callable[..., Any]

_originals: dict[tuple[type, str], Any] = {}


class Original:
    """A method as mpi4py defines it, whatever has replaced it since."""

    def __init__(self, owner: type, name: str) -> None:
        owner = next(base for base in owner.__mro__ if name in vars(base))
        found = _originals.setdefault((owner, name), getattr(owner, name))
        self._of_class = inspect.ismethod(found)
        self.name, self.title = name, f"{owner.__name__}.{name}"
        #: Takes the instance or the class first.
        self.function: Function = found.__func__ if self._of_class else found

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]

    def places(self, parameters: Iterable[str]) -> list[tuple[int, str]]:
        return [(self.parameters.index(name), name) for name in parameters]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name, without defaults."""
        arguments = dict(zip(self.parameters, args), **kwargs)  # noqa: B905, a keyword makes zip slow
        if len(arguments) != len(args) + len(kwargs) or (kwargs and kwargs.keys() - self.parameters):
            inspect.signature(self.function).bind(None, *args, **kwargs)  # raises
        return arguments

    def bind_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Like `bind`, for a call that mpi4py will not see, and so cannot check for missing arguments."""
        arguments = self.bind(args, kwargs)
        if not arguments.keys() >= self._required:
            inspect.signature(self.function).bind(None, *args, **kwargs)  # raises
        return arguments

    @functools.cached_property
    def _required(self) -> set[str]:
        parameters = inspect.signature(self.function).parameters
        return {name for name in self.parameters if parameters[name].default is inspect.Parameter.empty}

    def put(self, replacement: Function, into: type) -> None:
        """Make a function this method of a subclass, or of mpi4py's class itself."""
        functools.update_wrapper(replacement, self.function)
        method = classmethod(replacement) if self._of_class else replacement
        try:
            setattr(into, self.name, method)
        except TypeError:
            # An extension type refuses setattr. A subclass cannot serve instead where programs name the
            # class, as in MPI.Request.Waitall(requests), or where mpi4py makes the objects.
            (namespace,) = gc.get_referents(vars(into))
            namespace[self.name] = method
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(into))


def assign(target: MPI.Comm | MPI.Request | MPI.Status, source: MPI.Comm | MPI.Request | MPI.Status) -> None:
    """Give an object another's handle or content, without calling MPI."""
    ctypes.memmove(MPI._addressof(target), MPI._addressof(source), MPI._sizeof(source))


def pass_on(statuses: list[MPI.Status], given: Sequence[MPI.Status]) -> None:
    """Fill the user's statuses as mpi4py does: only a list grows."""
    for target, status in zip(given, statuses, strict=False):
        if not isinstance(target, MPI.Status):
            raise TypeError(f"expected an MPI.Status, not {target!r}")
        assign(target, status)
    if isinstance(given, list):
        given += statuses[len(given) :]
