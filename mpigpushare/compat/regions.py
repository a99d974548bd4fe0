"""A part of a call's buffer, or of scratch memory, as an array for a Group."""

from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import Key, View


class Region:
    """A Group maps it or not as it would the array in which it lies."""

    __slots__ = ("array", "key", "view")

    def __init__(self, view: View, spec: Any, key: Key | None = None) -> None:
        """`spec` is the array, or a specification with it. A caller that keeps the view's key saves working it out."""
        self.view, self.key, self.array = view, key, spec[0] if isinstance(spec, (list, tuple)) else spec

    @property
    def nbytes(self) -> int:
        return self.view.nbytes


class _Regions(Library):
    def key(self, array: Region) -> Key | None:
        return array.key or array.view.key() if array.view.keep is None else None  # a kept call would keep that too

    def read(self, array: Region, stream: int) -> View:
        return array.view

    def root(self, array: Region) -> object | None:
        return LIBRARIES[type(array.array)].root(array.array)

    def memory(self, array: Region) -> object:
        return LIBRARIES[type(array.array)].memory(array.array)

    def can_lose_memory(self, array: Region) -> bool:
        return LIBRARIES[type(array.array)].can_lose_memory(array.array)


LIBRARIES[Region] = _Regions()
