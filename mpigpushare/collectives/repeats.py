"""The one shortcut for a repeated call: it is known by its arrays' addresses and layouts, and not described again."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from ..algorithms.schedule import ON_GPU, ON_HOST
from ..arrays.frameworks import LIBRARIES
from ..arrays.library import stream_handle
from ..cuda.steps import Step
from ..node.membership import Membership
from ..sharing.peers import PeerMappings
from ..transport.stream_order import StreamOrder
from .call import Arguments, Call, without_arrays
from .describe import Describer
from .ragged import Lengths
from .results import Maker
from .table import COLLECTIVES, op_name, root_number

MOST_KEPT = 2048  # calls, counting a list by its arrays, and a long program by its weight
_MOST_PROGRAMS = 8  # of one call


class Repeats:
    def __init__(
        self, membership: Membership, order: StreamOrder, describer: Describer, mappings: PeerMappings
    ) -> None:
        self._membership, self._order, self._describer, self._mappings = membership, order, describer, mappings
        self.calls: dict[Hashable, Call] = {}
        self._makers: dict[Hashable, tuple[Callable[[], int] | None, Maker]] = {}  # for the calls that have no out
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
        order, x_key, handle = self._order, LIBRARIES[type(x)].key(x), None
        if stream is not None:
            handle = stream_handle(stream)
        if made := out is None and (known is not None or not COLLECTIVES[name].pattern.ragged):
            key: Hashable = name, op, root, x_key, stream is None
            source, make = self._makers.get(key) or self._maker(
                key, x_key, Arguments(name, x, None, op, root), handle, known
            )
            if handle is None:
                handle = (source or order.current)()
            order.admit(handle)  # before anything is allocated
            out = make(handle)
        out_key = x_key if out is x else () if out is None else LIBRARIES[type(out)].key(out)
        key = name, op, root, counts, x_key, out_key
        if (call := self.calls.get(key)) and not known and self._still_holds(call, x, out):
            if (source := call.source) and source is not order.current:
                order.see(source)
            if handle is None:
                handle = order.current() if call.uses_stream else 0
            if handle > 1 and call.uses_stream and not made:
                order.admit(handle)
            call.has_repeated = True
            return call, handle, out

        source = order.source(x, out)
        if handle is None:
            handle = (source or order.current)()
        if handle > 1 and not made:
            order.admit(handle)
        call = self._describer.describe(Arguments(name, x, out, op, root, counts), handle, self._mappings, known)
        if call.repeats and x_key is not None and out_key is not None:
            call.source, self.calls[key] = source, call
            self._weigh(len(call.items))
        elif call.uses_stream and (not call.room or x_key is None or call.before):
            call.after.append(functools.partial(order.hold, (x, out, call.items)))
        return call, handle, out

    def keep(self, call: Call, records: bytes, program: Step, weight: int) -> None:
        """Keep a program for the next time that all ranks post these records, if the call has come twice."""
        if call.has_repeated and weight <= MOST_KEPT // 4:
            if len(call.programs) >= _MOST_PROGRAMS:
                call.programs.clear()
            call.programs[records] = program
            self._weigh(weight)

    def forget(self) -> None:
        self.calls.clear()
        self._makers.clear()
        self._weight = 0

    def _weigh(self, weight: int) -> None:
        self._weight += weight
        if self._weight > MOST_KEPT:
            self.forget()

    @staticmethod
    def _still_holds(call: Call, x: Any, out: Any) -> bool:
        for registration in call.registrations:
            if not registration.use():
                return False
        for holds in call.checks:  # noqa: SIM110 (a generator takes three times as long)
            if not holds(x, out):
                return False
        return True

    def _maker(
        self, key: Hashable, x_key: Hashable, arguments: Arguments, handle: int | None, known: Lengths | None
    ) -> tuple[Callable[[], int] | None, Maker]:
        source = self._order.source(arguments.x)
        stream = (source or self._order.current)() if handle is None else handle
        found = source, self._describer.maker(arguments, stream, handle is not None, known)
        if x_key is not None and not known:
            self._weigh(1)
            self._makers[key] = found
        return found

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
