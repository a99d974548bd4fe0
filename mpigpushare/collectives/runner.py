"""The steps of a collective: propose an algorithm, post a record, compare all ranks', and carry the call out.

Nothing is written before the records agree. A rank sets up all that it can alone before it posts, and the ranks confirm
the rest to each other. So a failure to set up raises on all, and leaves the Group usable.

Each rank proposes the most direct algorithm that suits its own arrays. If the proposals differ, or memory has to be
mapped first, they see to that and post again.
"""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from ..algorithms.moves import OUT
from ..algorithms.schedule import ON_GPU
from ..calls.worker import Worker
from ..errors import Error, MismatchError, agreed, summarize
from ..node import callers
from ..node.membership import Membership
from . import agreement, pauses, ragged
from .across_nodes import AcrossNodes
from .agreement import (
    ALGORITHM_BITS,
    FIELDS,
    KEY,
    MARK,
    NEWS,
    NO_PLACES,
    PLACES,
    RECORD,
    SET_UP,
    SIGNATURE_BITS,
    UNSIZED,
    Board,
    Description,
)
from .call import Call
from .pauses import ForMarks, Meeting, Steps
from .reader import Reader, wrong_shape
from .selection import Selector

_MOST_POSTS = range(16)  # of one call, which needs a few at most

_Result = TypeVar("_Result")


class Runner:
    def __init__(
        self, membership: Membership, worker: Worker, board: Board, reader: Reader, selector: Selector
    ) -> None:
        self._membership, self._worker, self._control, self._board = membership, worker, membership.control, board
        self._counters, self._mappings, self._reader, self._selector = (
            worker.counters,
            worker.mappings,
            reader,
            selector,
        )
        self._rank, self._size = membership.world.rank, membership.world.size
        self._unpack = struct.Struct(f"{FIELDS * self._size}q").unpack
        self._meeting = Meeting(membership.control, board.meet)
        self._is_in_call = False
        if board is membership.control:
            worker.mappings.queued_work = self._queued_work

    def steps(self, call: Call) -> Steps[None]:
        self._is_in_call = True
        try:
            for _ in _MOST_POSTS:
                if (call.has_pinned or not call.may_wait) and call.user_stream is not None:
                    yield self._for_input(call)
                key = self._post(call)
                yield self._meeting
                fields = self._unpack(self._board.records())
                is_final = fields[KEY::FIELDS].count(key) == self._size and not call.needs
                if not is_final and not _are_one_call(call, fields[KEY::FIELDS]):
                    yield from self._raise_on_all(call)
                if call.is_ragged and not call.counts and not (fields := self._settle_counts(call, fields, is_final)):
                    yield from self._raise_on_all(call)
                if is_final:
                    break
                yield from self._reconcile(call, fields[KEY::FIELDS])
            else:
                raise agreed(Error(f"the ranks could not settle where the arrays of {call.name} lie; this is a bug"))
            if not call.may_wait and call.user_stream is not None:
                marks = *fields[MARK::FIELDS], call.after, self._counters.last_collective
                yield ForMarks(self._counters, marks, is_optional=True)
            if rest := call.algorithm.run(call, fields):
                yield from rest
            if self._worker.statistics:
                self.count(call, call.name, call.algorithm.route(call, fields))
        finally:
            self._is_in_call = False
            if callers.ahead:
                callers.ahead.discard(call)
            self._mappings.end_call()

    def confer(self, own: Description) -> list[Description]:
        """Exchange descriptions, and raise unless they agree."""
        descriptions: list[Description] = self._board.gather(own)
        agreement.judge(descriptions, self._membership.world.labels)
        return descriptions

    def refuse(self, error: Exception) -> NoReturn:
        """Take this rank's part in `confer`, to tell the others why it cannot make the call."""
        try:
            self._board.gather(Description(problem=summarize(error)))
            raise agreed(error)
        finally:
            del error  # else a cycle through the traceback would keep the arrays

    def count(self, call: Call, name: str, route: str) -> None:
        """Count a call, with this rank's bytes of x or else of out, and why it took no faster route."""
        assert self._worker.statistics
        reason = self._selector.gpus.fallback if self._selector.gpus and call.memories & ON_GPU else None
        if not reason and call.memories & ON_GPU and route.startswith("the CPUs"):
            reason = "host and GPU arrays meet in one call"
        if not reason and "staged" in route:
            reason = call.reason or "another rank's array is not mapped; its table says why"
        nbytes = sum(each.nbytes for each in call.xs or call.outs)
        self._worker.statistics.count(name, route, reason or "", nbytes)

    def _for_input(self, call: Call) -> ForMarks:
        """Return the wait for the work before a call whose arrays the CPU is to read, or whose stream may not wait."""
        counters, marks = self._counters, [call.after, self._counters.last_collective]
        if call.has_pinned and call.may_wait:
            marks = [counters.enter(call.stream).mark(call.stream, marks)]
        return ForMarks(counters, marks, is_optional=not call.has_pinned)

    def _post(self, call: Call) -> int:
        """Propose the most direct algorithm that suits this rank's side of a call, and return the key of its record."""
        try:
            if not call.problem:
                if call.snapshots:
                    self._fill_snapshots(call)
                for algorithm in self._selector.by_memories[call.memories]:
                    if algorithm.number <= call.most_direct and algorithm.suits(call):
                        call.algorithm = algorithm
                        if (call.is_ragged and self._attach_counts(call)) or algorithm.propose(call):
                            break
                if self._mappings.unannounced:
                    call.needs |= NEWS
                key = call.signature | call.needs | call.algorithm.number
                self._board.post(RECORD.pack(key, call.remarks, call.mark, *call.places))
                return key
        except Exception as error:
            call.problem = error
        self._worker.health.check()
        self._board.post(agreement.NO_RECORD)
        return -1

    def _attach_counts(self, call: Call) -> bool:
        """Say whether the call can be proposed only once all lengths are known."""
        if call.counts:
            return False
        room = call.exact.balance(self._rank) if call.exact else call.room
        call.attachment = ragged.attachment(call.own_counts, self._size, call.own_rows, room)
        self._board.attach(call.attachment)
        if call.is_list:  # its places would be attached too
            call.needs = UNSIZED * call.algorithm.needs_places
        elif call.needs_counts or (not call.outs and call.has_result and call.algorithm.is_written_by_peers(call)):
            call.needs = UNSIZED
        return call.needs == UNSIZED

    def _fill_snapshots(self, call: Call) -> None:
        counters, snapshots, call.snapshots = self._counters, call.snapshots, ()
        for each in snapshots:
            if each.on_gpu:
                counters.enter_collective(call.stream, call.after)
            counters.last_collective = each.fill(counters, call.stream) or counters.last_collective

    def _reconcile(self, call: Call, keys: Sequence[int]) -> Steps[None]:
        """See to whatever the records of one call ask for, so that it can be posted again."""
        needs, proposed = functools.reduce(operator.or_, keys), {key & ALGORITHM_BITS for key in keys}
        call.needs, call.remarks, call.mark, call.places = 0, 0, 0, NO_PLACES
        if needs & NEWS:
            gpus = self._selector.gpus
            mapped, executes = gpus.mapped_ranks if gpus else (), bool(gpus and gpus.executes)
            yield from self._section(lambda: self._mappings.update(mapped, executes))
        if len(proposed) > 1:
            call.most_direct = agreement.ROUNDS if min(proposed) == agreement.INLINE else min(proposed)
        elif needs & SET_UP:
            yield from self._section(call.algorithm.set_up)

    def _raise_on_all(self, call: Call) -> Steps[None]:
        def confer() -> None:
            try:
                if call.problem:
                    self.refuse(call.problem)
            finally:
                call.problem = None
            self.confer(call.description())
            raise agreed(MismatchError(f"the ranks' calls of {call.name} differ. Nothing was written"))

        return self._section(confer)

    def _settle_counts(self, call: Call, fields: tuple[int, ...], is_final: bool) -> tuple[int, ...]:
        """Work out a ragged call's lengths, and check or make its out. Return the records with that, or none."""
        board, rank, scatters, is_exact = self._board, self._rank, call.kind.pattern.scatters, bool(call.exact)
        if scatters and isinstance(board, AcrossNodes):
            neighbours = self._membership.ranks
            lengths = ragged.settle_own(call.attachment, neighbours, board.alltoall, board.allgather, is_exact)
        else:
            lengths = ragged.settle(board.attachments(), rank, self._size, scatters, is_exact)
        call.counts, rows, own_start, wrong = lengths
        call.rows = rows[rank]
        if call.received is not None or wrong:
            call.received = ragged.received(call.counts, rank, scatters, scatters and isinstance(board, AcrossNodes))
        if wrong:
            call.problem = _misfit(call) if rank in wrong else None
            return ()
        try:
            if not call.outs and call.has_result:
                self._reader.make_results(call, rows[rank])
                at = FIELDS * rank + PLACES + 2 * OUT + 1  # no peer needs this address, which has only now come to be
                return *fields[:at], call.outs[0].ptr, *fields[at + 1 :]
            if call.needs_counts:
                call.needs_counts = False
                self._reader.separate(call, 0, own_start)
        except Exception as error:
            if is_final:
                raise
            call.problem = error
        return fields

    def _section(self, action: Callable[[], _Result]) -> Steps[_Result]:
        return pauses.section(action, self._worker.setting_up)

    def _queued_work(self) -> Callable[[], bool] | None:
        """A peer can have left a call only once all have come to its last meeting."""
        if self._is_in_call and self._control.have_all_posted():
            return None
        return functools.partial(self._counters.have_passed, self._counters.latest())


def _are_one_call(call: Call, keys: Sequence[int]) -> bool:
    return not call.problem and {key & SIGNATURE_BITS for key in keys} == {call.signature}


def _misfit(call: Call) -> ValueError | None:
    """Return why a ragged call's out does not suit its rows. With ExactCounts the fault may be another rank's."""
    if not call.exact:
        shape = call.outs[0].shape
        return wrong_shape(call.kind, (call.rows, *shape[1:]), shape, call.room < 0)
    if call.has_result and call.received != (expected := list(call.exact.received)):
        return ValueError(f"the ranks send this one {call.received} elements, but it expects {expected}")
    return None
