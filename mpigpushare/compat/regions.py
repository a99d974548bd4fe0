"""A part of a call's buffer, or of scratch memory, as an array for a Group."""

from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import Library
from ..arrays.view import View


class Region:
    """A Group maps it or not as it would the array in which it lies."""

    __slots__ = ("array", "view")

    def __init__(self, view: View, spec: Any) -> None:
        """`spec` is the array, or a specification with it."""
        self.view, self.array = view, spec[0] if isinstance(spec, (list, tuple)) else spec

    @property
    def nbytes(self) -> int:
        return self.view.nbytes


class _Regions(Library):
    frees_in_order = True  # the calls that make one wait for their work

    def read(self, array: Region, stream: int) -> View:
        return array.view

    def root(self, array: Region) -> object | None:
        return LIBRARIES[type(array.array)].root(array.array)

    def memory(self, array: Region) -> object:
        return LIBRARIES[type(array.array)].memory(array.array)

    def bytes_held(self, array: Region) -> int:
        return LIBRARIES[type(array.array)].bytes_held(array.array)

    def can_lose_memory(self, array: Region) -> bool:
        return LIBRARIES[type(array.array)].can_lose_memory(array.array)


LIBRARIES[Region] = _Regions()
