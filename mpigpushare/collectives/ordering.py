"""The calls that move nothing: a barrier, a fence, and a collective on an empty list."""

from collections.abc import Sequence

from ..transport.counters import Counters
from .agreement import FIELDS, MARK, ORDERING
from .algorithm import Algorithm
from .call import Call
from .pauses import ForMarks, Steps


class Ordering(Algorithm):
    number = ORDERING

    def __init__(self, counters: Counters, is_on_node: bool) -> None:
        self._counters, self._is_on_node = counters, is_on_node

    def propose(self, call: Call) -> bool:
        if call.user_stream is not None:
            counters = self._counters
            call.mark = counters.enter(call.stream).mark(call.stream, (call.after, counters.last_collective))
        return True

    def run(self, call: Call, fields: Sequence[int]) -> Steps[None] | None:
        if call.name != "fence" or not self._is_on_node:
            return None
        if call.user_stream is None:
            return self._wait_on_cpu(fields[MARK::FIELDS])
        self._counters.last_collective = self._counters.enter(call.stream).mark(call.stream, fields[MARK::FIELDS])
        return None

    def route(self, call: Call, fields: Sequence[int]) -> str:
        return "nothing to move"

    def _wait_on_cpu(self, marks: Sequence[int]) -> Steps[None]:
        yield ForMarks(self._counters, marks, is_optional=False)
