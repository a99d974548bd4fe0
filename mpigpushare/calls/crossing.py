"""Calls whose arrays are at work on several streams: those of two libraries, or of a context of the program's own.

Such a call runs on one stream. That is put behind the others before the call, and they behind it afterwards.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..cuda import contexts, streams
from ..cuda.device import Gpu


class Crossing(NamedTuple):
    """The streams and the foreign contexts that a call has to be ordered with."""

    gpu: Gpu
    default: Callable[[], int]  # gives the call's stream, if it is given none
    others: Sequence[Callable[[], int]]
    foreign: set[int]

    @contextlib.contextmanager
    def around(self, stream: Any) -> Iterator[Any]:
        """Give the `stream` argument for the call, in place of the program's."""
        gpu, handle = self.gpu, self.default() if stream is None else stream_handle(stream)
        if self.foreign:
            stream = handle = contexts.primary_stream(gpu, handle)
        if streams.is_capturing(gpu, handle):  # a graph can be ordered with nothing outside it
            yield stream
            return
        for context in self.foreign:
            contexts.follow(gpu, context, handle)
        for source in self.others:
            streams.order(gpu, source(), handle)
        try:
            yield stream
        finally:
            for context in self.foreign:
                contexts.precede(gpu, handle, context)
            for source in self.others:
                streams.order(gpu, handle, source())


def find(gpu: Gpu | None, arrays: Sequence[Any], stream: Any, default: Callable[[], int]) -> Crossing | None:
    """Return what a call on some arrays has to be ordered with; None if only with its own stream, as is usual.

    `default` gives the call's stream if its arrays name none.
    """
    if not gpu:
        return None
    kinds = set(map(type, arrays))
    if len(kinds) == 1 and LIBRARIES[kinds.pop()].is_known and not contexts.current_foreign(gpu):
        return None
    off_heap = [each for each in arrays if not LIBRARIES[type(each)].is_on_heap(each)]
    if arrays and not off_heap:
        return None
    foreign = {contexts.current_foreign(gpu), *(_owner(gpu, each) for each in off_heap)} - {0}
    sources: dict[type, Callable[[], int]] = {}
    for each in off_heap:
        if type(each) not in sources and (source := LIBRARIES[type(each)].current_stream(each, gpu)):
            sources[type(each)] = source
    others = list(sources.values()) if stream is None and len(sources) > 1 else []
    return Crossing(gpu, next(iter(sources.values()), default), others, foreign) if others or foreign else None


def distinct(gpu: Gpu | None, arrays: Sequence[Any]) -> list[Any]:
    """Return as few of some arrays as `find` needs to see."""
    found: dict[tuple[type, bool, int], Any] = {}
    for each in arrays if gpu else ():
        assert gpu
        has_stream = bool(LIBRARIES[type(each)].current_stream(each, gpu))
        found.setdefault((type(each), has_stream, _owner(gpu, each)), each)
    return list(found.values())


def _owner(gpu: Gpu, array: Any) -> int:
    address = LIBRARIES[type(array)].foreign_address(array)
    return address and contexts.foreign_owner(gpu, address)
