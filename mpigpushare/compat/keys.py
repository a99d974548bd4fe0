"""Knowing a repeated call at a glance: arguments as something hashable that holds no array."""

import functools
import itertools
from collections.abc import Callable, Hashable
from operator import index
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays.frameworks import LIBRARIES
from ..cuda import driver, pointers
from ..sharing import memory as memories
from . import buffers, typemaps

_MOST_COUNTS = 4096
_GENERAL = {"Alltoallw", "Neighbor_alltoallw"}
_get_attribute = MPI.Datatype.Get_attr
_keyvals = functools.cache(lambda: itertools.repeat(typemaps.keyval()))
_CONSTANTS = {id(value): name for name, value in vars(MPI).items() if isinstance(value, MPI.Datatype | MPI.Op)}


class _NoKeyError(Exception):
    pass


def of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """Return something that is equal only for calls that translate alike, or None.

    Derived datatypes that were made alike count as equal, so what is kept by a key must not hold one.
    """
    try:
        if name in _GENERAL and not kwargs:
            return name, *map(_of_general, args)
        # The None keeps a buffer after `root=0` from being read as an integer too.
        return name, _of_sequence(args), (*kwargs, _of_sequence([None, *kwargs.values()])) if kwargs else None
    except _NoKeyError:
        return None


def of_message(spec: Any) -> Hashable | None:
    """Return something that is equal only for specifications of the same message, or None."""
    try:
        return _KEYS[type(spec)](spec)
    except _NoKeyError:
        return None


def is_sound(arguments: dict[str, Any], parameters: list[str]) -> bool:
    """Say whether only the buffers of a call that has a key are arrays known by address, not by their values."""
    values = [value for name, value in arguments.items() if name not in parameters]
    values += [spec[1:] for spec in map(arguments.get, parameters) if isinstance(spec, list | tuple)]
    return is_plain(values)


def is_plain(value: Any) -> bool:
    """Say whether the key of an argument that has one is its value."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | str | np.integer | np.ndarray | MPI.Datatype | MPI.Op)


def _of_sequence(values: Any) -> tuple[Any, ...]:
    if values and type(values[0]) is int:
        try:
            return type(values), *map(index, values)
        except TypeError:
            pass
    return type(values), *[_KEYS[type(value)](value) for value in values]


def _of_general(spec: Any) -> Hashable:
    """Return the key of a specification with a datatype for each block, without a loop in Python."""
    match spec:
        case [array, [counts, offsets], datatypes] | [array, counts, offsets, datatypes]:
            try:
                if all(datatypes):
                    if None in (found := tuple(map(_get_attribute, datatypes, _keyvals()))):
                        found = tuple(map(_of_handle, datatypes))
                    return _KEYS[type(array)](array), *map(index, counts), found, *map(index, offsets)
            except TypeError:
                pass
    return _KEYS[type(spec)](spec)


def _of_handle(value: MPI.Datatype | MPI.Op) -> Hashable:
    if (key := _CONSTANTS.get(id(value))) is not None:
        return key
    if value.is_predefined:
        return type(value).__name__, value.handle
    if isinstance(value, MPI.Op):  # its handle may come to mean another
        raise _NoKeyError
    return typemaps.of(value)


def _of_pointer(value: MPI.buffer) -> Hashable:
    """Its GPU and its bounds are those of the allocation that is now at its address."""
    if not driver.is_initialized():
        raise _NoKeyError
    found = memories.find(address := value.address)
    allocation = (found[0].kind, found[0].identity, found[0].ptr) if found else pointers.inspect(address)
    return address, value.nbytes, value.readonly, allocation


def _of_counts(value: np.ndarray[Any, Any]) -> Hashable:
    if value.dtype.kind not in "iu" or value.size > _MOST_COUNTS or not buffers.owns_host_memory(value):
        raise _NoKeyError
    return value.dtype, value.shape, value.tobytes()


class _Keys(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, kind: type) -> Callable[[Any], Hashable]:
        key_of = LIBRARIES[kind].key

        def of_array(value: Any) -> Hashable:
            if (key := key_of(value)) is None:
                raise _NoKeyError
            return key

        if issubclass(kind, np.integer):
            return self.setdefault(kind, int)
        return self.setdefault(kind, _of_counts if issubclass(kind, np.ndarray) else of_array)


_KEYS = _Keys()
_KEYS[list] = _KEYS[tuple] = _of_sequence
_KEYS[MPI.Datatype] = _KEYS[MPI.Op] = _of_handle
_KEYS[type(None)] = _KEYS[type(MPI.IN_PLACE)] = _KEYS[str] = repr
_KEYS[int] = int
_KEYS[MPI.buffer] = _of_pointer
