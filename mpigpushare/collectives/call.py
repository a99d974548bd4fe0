"""Call: one rank's side of a collective."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..algorithms.moves import Counts, Kind
from ..algorithms.schedule import ON_GPU, ON_HOST
from ..arrays.frameworks import LIBRARIES
from ..arrays.operand import Operand
from ..calls.operands import Snapshot
from ..calls.operation import Operation
from ..calls.results import PoolState
from ..cuda import streams
from ..errors import is_agreed
from .agreement import NO_PLACES, PACKETS, Description
from .kinds import COLLECTIVES
from .pauses import Pause, Steps
from .ragged import ANY_ROWS, ExactCounts

if TYPE_CHECKING:
    from .algorithm import Algorithm
    from .started import Queue


class Call(Operation):
    # A call begins with these.
    #: The arrays given as x; the same if this rank reads them, or copies; and their outs, once it has any.
    inputs: Sequence[Operand] = ()
    xs: Sequence[Operand] = ()
    outs: Sequence[Operand] = ()
    #: The bytes of each x, or in a ragged call of one row.
    units: Sequence[int] = ()
    #: The kind of its first array; and those of all, if they differ.
    kind: Kind
    mixed_kinds: Sequence[Kind] = ()
    is_list = is_ragged = is_planned = has_result = False
    given: Any = None  # the program's out
    signature = 0  # a digest of all that must be equal on every rank
    memories = 0  # ON_HOST and ON_GPU, if it has such arrays
    nbytes = 0  # of its xs; in a list each is rounded up, as in the staging
    has_pinned = needs_hand_back = False
    snapshots: Sequence[Snapshot] = ()
    #: Why this rank cannot make it.
    problem: Exception | None = None
    #: Why this rank's arrays are not used where they lie.
    reason = ""
    #: Of a ragged call: the rows for each rank, as the program gave them; and all ranks' rows, once they are known.
    own_counts: tuple[int, ...] | None = None
    counts: Counts | None = None
    #: The rows that it sends; its room (see ragged.py); and the rows of its result, once they are known.
    own_rows, room, rows = 0, ANY_ROWS, 0
    #: If the program has asked for them, the rows from each rank.
    received: list[int] | None = None
    #: The rows to and from each rank, if a front end has given them.
    exact: ExactCounts | None = None
    #: Whether it takes all ranks' counts to say if x is its own segment of out.
    needs_counts = False
    #: Whether `user_stream` is the current stream, which a library's allocator follows.
    is_stream_current = True

    # How it is being carried out.
    steps: Steps[None]
    pause: Pause | None = None
    queue: "Queue | None" = None  # if it has been started
    after = 0  # the mark of its start
    pool_state: PoolState | None = None  # of its start, if its result is made later
    stream = 0  # for the work that it queues next
    may_wait = True  # whether that may wait for work that has not finished
    algorithm: "Algorithm"
    most_direct = PACKETS  # of the algorithms that it may take
    # Its record: see agreement.py.
    needs = remarks = mark = 0
    places: Sequence[int] = NO_PLACES
    attachment: Sequence[int] = ()

    def __init__(self, name: str) -> None:
        self.name = name

    def add(self, arrays: Sequence[Operand]) -> None:
        """Note arrays that it reads or writes."""
        for each in arrays:
            self.memories |= ON_GPU if each.on_gpu else ON_HOST
            if each.place:
                self.needs_hand_back |= each.needs_hand_back
                self.has_pinned |= each.is_pinned

    def kinds(self) -> Sequence[Kind]:
        return self.mixed_kinds or [self.kind for _ in self.inputs]

    def arrays(self) -> list[Operand]:
        """Return those that it uses, or that need handing back."""
        inputs = [each for each in self.inputs if self.xs or each.needs_hand_back]
        return list(dict.fromkeys((*self.outs, *self.xs, *inputs)))

    def description(self) -> Description:
        if self.name not in COLLECTIVES:
            return Description(self.name)
        terms: list[tuple[str, object]] = [("x", f"a list of {len(self.inputs)}" if self.is_list else "one array")]
        for index, like in enumerate(self.inputs):
            of = f" of x[{index}]" if self.is_list else ""
            shape = (f"a row's shape{of}", like.shape[1:]) if self.is_ragged else (f"shape{of}", like.shape)
            terms += (f"dtype{of}", like.dtype.name), shape
        if self.inputs:
            terms += ("op", self.kind.op), ("root", self.kind.root)
        return Description(self.name, tuple(terms))

    def release(self, is_user_stream: bool) -> Sequence[Operand]:
        if self.is_captured:
            return ()
        if not is_user_stream:
            return self.arrays()
        return [each for each in self.arrays() if each.needs_hand_back] if self.needs_hand_back else ()

    def wait(self, stream: int | None) -> None:
        assert self.queue
        if not self.is_captured:
            self.queue.wait(self, stream)
        elif self.user_stream and stream is not None and streams.is_capturing(self.queue.gpu(), self.user_stream):
            streams.order(self.queue.gpu(), self.user_stream, stream)

    def hurry(self) -> None:
        assert self.queue
        self.queue.hurry(self)

    def outcome(self, stream: int | None) -> Any:
        queue = self.queue
        assert queue
        try:
            if self.error:
                queue.health.raised |= not is_agreed(self.error)
                raise self.error
            for array in [each.array for each in self.outs] if self.pool_state and self.user_stream is not None else ():
                LIBRARIES[type(array)].record_stream(array, self.source() if stream is None else stream, queue.gpu())
            return self.ragged_result(stream) if self.is_ragged else self.result(stream)
        finally:  # its request may outlive the arrays
            self.inputs, self.xs, self.outs, self.given = (), (), (), None

    def result(self, stream: int | None) -> Any:
        if not self.has_result:
            return None
        if (given := self.given) is not None:
            return list(given) if self.is_list and type(given) is not list else given
        if not self.is_list:
            like = self.inputs[0].array
            return LIBRARIES[type(like)].adopt(self.outs[0].array, like, stream or 0)
        made = zip(self.outs, self.inputs, strict=True)
        return [LIBRARIES[type(like.array)].adopt(out.array, like.array, stream or 0) for out, like in made]

    def ragged_result(self, stream: int | None) -> Any:
        """Like `result`, with only the rows that are filled, and with the counts if the program has asked for them."""
        result = self.result(stream)
        if self.given is not None and self.has_result and self.rows < ~self.room:
            result = LIBRARIES[type(result)].first_rows(result, self.rows)
        return result if self.received is None else (result, self.received)

    def __str__(self) -> str:
        return f"start({self.name!r})"
