"""The shortcut past describing a call: one that is like an earlier call is known by its arrays' keys.

The same arrays get the same Call, with its programs. Other contiguous arrays in the same memory, of any shape and a
similar size, get it resized. Either way `_still_holds` says whether what it rests on is still true.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

from ..algorithms.schedule import ON_GPU, ON_HOST
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..arrays.view import Key
from ..cuda import pointers
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing import registrations
from ..sharing.peers import PeerMappings
from ..transport.stream_order import StreamOrder
from .call import Arguments, Call, Flat, without_arrays
from .describe import Describer, MakeOut
from .ragged import Lengths
from .results import Room
from .table import COLLECTIVES, op_name, root_number

MOST_KEPT = 2048  # calls, counting a list by its arrays, and a long program by its weight
_MOST_PROGRAMS = 8  # of one call


class Repeats:
    def __init__(
        self, membership: Membership, order: StreamOrder, describer: Describer, mappings: PeerMappings
    ) -> None:
        self._membership, self._order, self._describer, self._mappings = membership, order, describer, mappings
        self.calls: dict[Hashable, Call] = {}  # by the arrays' keys, and those that resize also by their memory
        self._makers: dict[Hashable, tuple[Callable[[], int] | None, MakeOut]] = {}  # for the calls that have no out
        self._seen: set[int] = set()  # resized calls, by the hash of their keys: most never come again
        self._weight = 0

    def find(
        self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any, known: Lengths | None
    ) -> tuple[Call, int, Any]:
        """Return the call, the stream's handle, and out, which is made if need be. This is the hot path."""
        if x is None and name not in COLLECTIVES:
            return self._without_arrays(name, stream)
        if op is not None and type(op) is not str:
            op = op_name(op)
        if root is not None and type(root) is not int:
            root = root_number(root)
        order, x_key, handle, room = self._order, LIBRARIES[type(x)].key(x), None, None
        if stream is not None:
            handle = stream_handle(stream)
        if made := out is None:
            out, handle = self._make_out(name, x, x_key, op, root, handle, known)
            room = out if type(out) is Room else None
        out_key = x_key if out is x or out is None else room.key if room else LIBRARIES[type(out)].key(out)
        key = name, op, root, counts, x_key, out_key
        call, likeness = None if known else self.calls.get(key), None
        if call and _still_holds(call, x, out):
            call.has_repeated = True
        elif x_key and out_key and not known:
            call, likeness = self._resized(key, x, out, x_key, out_key, room)
        else:
            call = None
        if call:
            if (source := call.source) and source is not order.current:
                order.see(source)
            if handle is None:
                handle = order.current() if call.uses_stream else 0
            if handle > 1 and call.uses_stream and not made:
                order.admit(handle)
            return call, handle, out

        source = order.source(x, None if room else out)
        if handle is None:
            handle = (source or order.current)()
        if not made:
            order.admit(handle)
        call = self._describer.describe(Arguments(name, x, out, op, root, counts), handle, self._mappings, known)
        if call.repeats and x_key and out_key:
            call.source = source
            self._weigh(len(call.items))
            if not room:
                self.calls[key] = call
            if likeness and call.resizes and call.starts_at(x_key[0], out_key[0]):
                self.calls[likeness] = call.without_room()
        elif call.loans:
            call.after.append(functools.partial(order.end_loans, call.loans, call.uses_stream))
        elif call.uses_stream:
            call.after.append(functools.partial(order.hold, (x, out, call.items)))
        return call, handle, out

    def keep(self, call: Call, records: bytes, program: Step, weight: int, early: Step | None) -> None:
        """Keep a repeated call's program for the next time that all ranks post these records."""
        if weight <= MOST_KEPT // 4:
            if len(call.programs) >= _MOST_PROGRAMS:
                call.programs.clear()
            call.programs[records], call.early = program, early
            self._weigh(weight)

    def forget(self) -> None:
        self.calls.clear()
        self._makers.clear()
        self._weight = 0

    def _weigh(self, weight: int) -> None:
        self._weight += weight
        if self._weight > MOST_KEPT:
            self.forget()

    def _resized(
        self, key: tuple[Any, ...], x: Any, out: Any, x_key: Key, out_key: Key, room: Room | None
    ) -> tuple[Call | None, Hashable]:
        """Return an earlier call resized, if there is one like this; and what such calls are known by, if anything."""
        ptr, shape, strides, dtype, rest = x_key
        if strides is not None or not (nbytes := math.prod(shape) * (itemsize := dtype.itemsize)):
            return None, None
        if ptr % (alignment := math.gcd(itemsize, 16)):
            return None, None
        own: Flat = ptr, shape, nbytes
        theirs, memory = own, None if LIBRARIES[type(x)].is_on_heap(x) else registrations.find(ptr) or ptr
        out_likeness: Hashable = out is None
        if out_key is not x_key:
            out_ptr, out_shape, strides, out_dtype, out_rest = out_key
            theirs = out_ptr, out_shape, math.prod(out_shape) * itemsize
            overlap = not room and -theirs[2] < out_ptr - ptr < nbytes
            if strides is not None or not theirs[2] or out_ptr % alignment or (overlap and theirs != own):
                return None, None
            on_heap = not out_ptr or LIBRARIES[type(out)].is_on_heap(out)
            out_likeness = None if on_heap else registrations.find(out_ptr) or out_ptr, out_dtype, out_rest, overlap
        likeness = key[:3], memory, dtype, rest, (nbytes - 1).bit_length(), out_likeness
        if not (call := self.calls.get(likeness)):
            return None, likeness
        call = call.resized(own, None if out is None else theirs, key[3], room)
        if not call or not _still_holds(call, x, out):
            return None, likeness
        if (seen := hash(key)) not in self._seen:
            if len(self._seen) >= 2 * MOST_KEPT:
                self._seen.clear()
            self._seen.add(seen)
        elif not room:
            self._weigh(1)
            self.calls[key], call.has_repeated = call, True
        return call, likeness

    def _make_out(
        self, name: str, x: Any, x_key: Key | None, op: Any, root: Any, handle: int | None, known: Lengths | None
    ) -> tuple[Any, int]:
        """Return a new out, or the room for one, or None if this rank has no result; and the stream's handle."""
        order = self._order
        likeness: Any = None
        if x_key:
            ptr, shape, strides, dtype, rest = x_key
            memory = None if LIBRARIES[type(x)].is_on_heap(x) else ptr
            likeness = (
                name,
                op,
                root,
                type(x),
                memory,
                strides,
                dtype,
                rest,
                math.prod(shape).bit_length(),
                handle is None,
            )
        if not (found := self._makers.get(likeness)):
            source = order.source(x)
            stream = (source or order.current)() if handle is None else handle
            make, shape = self._describer.maker(Arguments(name, x, None, op, root), stream, handle is not None)
            found = source, make
            if likeness:
                self._weigh(1)
                self._makers[likeness] = found
        if handle is None:
            handle = (found[0] or order.current)()
        if handle > 1:
            order.admit(handle)  # before anything is allocated
        return found[1](shape, handle, known), handle

    def _without_arrays(self, name: str, stream: Any) -> tuple[Call, int, None]:
        on_gpu = name == "fence" and self._membership.gpu_in_use() is not None
        handle = self._order.resolve(stream) if name == "fence" else 0
        if on_gpu:
            self._order.admit(handle)
            self._order.prepare()
        if not (call := self.calls.get((name, on_gpu))):
            call = self.calls[name, on_gpu] = without_arrays(name, ON_GPU if on_gpu else ON_HOST)
            call.has_repeated = True
        return call, handle, None


def _still_holds(call: Call, x: Any, out: Any) -> bool:
    for registration in call.registrations:
        if not registration.use():
            return False
    for address in call.pageable:
        if not pointers.is_pageable(address):
            return False
    for holds in call.checks:  # noqa: SIM110 (a generator takes three times as long)
        if not holds(x, out):
            return False
    return True
