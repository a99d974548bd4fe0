"""The small call on host arrays: each x comes along with its record, and each rank works out its own result."""

import collections
import ctypes
import functools

import numpy as np

from ..algorithms.moves import OUT, Counts, Kind, moves_of
from ..algorithms.schedule import Copy
from ..algorithms.tasks import Offsets, TaskWords
from ..arrays.view import View, flat_at
from ..cuda.steps import Step
from ..node.control import Control
from . import packing
from .fold import Action, Folder, quietly
from .parts import NOTHING, Extent, Part

MOST_BYTES = 32 << 10
_MOST_FOLDED_BYTES = 128 << 10  # that one rank reads
_run_all = collections.deque[object](maxlen=0).extend


def suits(kind: Kind, size: int, nbytes: int) -> bool:
    """Say whether an x is small enough."""
    return nbytes <= MOST_BYTES and not (kind.fold and size * nbytes > _MOST_FOLDED_BYTES)


def sender(control: Control, x: View, nbytes: int) -> Step:
    """Return the step that puts any x in the next record's mailbox."""
    if x.contiguous:
        return functools.partial(send, control, x.ptr, nbytes)
    packs = [packing.host_copies(x, Copy(0, nbytes, boxes[control.rank]), False) for boxes in control.inline_addresses]
    return lambda stream: _run_all(pack() for pack in packs[~control.steps & 1])


def send(control: Control, address: int, nbytes: int, stream: int) -> None:
    ctypes.memmove(control.inline_addresses[~control.steps & 1][control.rank], address, nbytes)


class Receiver:
    def __init__(self, control: Control, kind: Kind, part: Part, counts: Counts | None, folder: Folder) -> None:
        rank, size, out, storage = control.rank, control.size, part.views[OUT], kind.element.storage
        self._control, self._kind, self._folder, self._storage = control, kind, folder, storage
        moves = [
            move._replace(sources=move.sources[: rank + 1 if kind.pattern.prefix else None], targets=(rank,))
            for move in moves_of(kind, size, size if kind.pattern.scatters else 1, None, (rank,))
            if rank in move.targets
        ]
        self._unpack: list[Action] = []
        target = 0, True
        if out and not out.plain:
            self._spare = np.empty(out.nbytes, np.uint8)
            target = self._spare.ctypes.data, False
            self._unpack = packing.host_copies(out, Copy(0, out.nbytes, target[0]), True)
        self._target, self._out_at, self._index = target, size + rank, rank * kind.pattern.scatters
        if kind.fold:
            sources = moves[0].sources if moves else ()
            self._terms = [
                [flat_at(boxes[r], MOST_BYTES, storage) for r in sources] for boxes in control.inline_addresses
            ]
        else:
            self._tasks = [
                TaskWords(kind, moves, [*((box, False) for box in boxes), *[target] * size], counts)
                for boxes in control.inline_addresses
            ]

    def bind(self, offsets: Offsets, extent: Extent, counts: Counts | None, repeats: bool) -> Step:
        if not extent[2]:
            return NOTHING.run
        control, unpack, prepare = self._control, self._unpack, self._fold if self._kind.fold else self._copies
        by_parity: list[Action | None] = [None, None]

        def run(stream: int) -> None:
            parity = control.steps & 1
            if not (action := by_parity[parity]):
                action = by_parity[parity] = prepare(parity, offsets, extent, counts)
            action()
            for each in unpack:
                each()

        return quietly(self._kind, run)

    def _fold(self, parity: int, offsets: Offsets, extent: Extent, counts: Counts | None) -> Action:
        base, is_out = self._target
        target = flat_at(offsets[self._out_at] if is_out else base, extent[2], self._storage)
        segment = slice(start := self._index * len(target), start + len(target))
        return self._folder.prepare([terms[segment] for terms in self._terms[parity]], [target])

    def _copies(self, parity: int, offsets: Offsets, extent: Extent, counts: Counts | None) -> Action:
        words, _ = self._tasks[parity].words(offsets, extent[0], counts)
        targets, sources, lengths = words[2::3], words[1::3], words[::3]
        return lambda: _run_all(map(ctypes.memmove, targets, sources, lengths))
