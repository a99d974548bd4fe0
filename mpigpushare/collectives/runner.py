"""The steps of a collective: offer its arrays, post a record, compare all ranks', and carry the call out.

Nothing is written before the records agree. A rank sets up all that it can alone before it posts, and the ranks confirm
the rest to each other. So a failure to set up raises on all, and leaves the Group usable.

Each rank offers the most direct way that suits its own arrays. If the ways differ, or memory has to be mapped first,
they see to that and post again.
"""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from ..algorithms.moves import OUT
from ..algorithms.schedule import ON_GPU, ON_HOST
from ..calls.worker import Worker
from ..errors import Error, MismatchError, agreed, summarize
from ..node import callers
from ..node.membership import Membership
from ..transport.gpus import Gpus
from ..transport.staging import Staging
from . import agreement, pauses, ragged
from .access import Access
from .across_nodes import AcrossNodes
from .agreement import FIELDS, MARK, PLACES, RECORD, SIGNATURE, WAY, WAY_BITS, Description, Link
from .call import Call
from .in_rounds import InRounds
from .inline import Inline
from .on_gpus import OnGpus
from .pauses import ForMarks, Pause, Steps
from .reader import Reader, wrong_shape

_MOST_POSTS = 16  # of one call, which needs a few at most
_NO_PLACES = 0, 0, 0, 0
_Result = TypeVar("_Result")
#: Each array's two words, and the mark from which they are ready.
_Offer = tuple[Sequence[int], int]


class Runner:
    def __init__(self, membership: Membership, worker: Worker, link: Link, reader: Reader, rounds: InRounds) -> None:
        self._membership, self._worker, self._control, self._link = membership, worker, membership.control, link
        self._counters, self._mappings, self._reader, self._rounds = worker.counters, worker.mappings, reader, rounds
        self._rank, self._size, self._is_on_node = (
            membership.world.rank,
            membership.world.size,
            link is membership.control,
        )
        self._access = Access(membership, worker.mappings, None)
        self._inline = Inline(membership.control, rounds.cpu)
        self.gpus: Gpus | None = None
        self.on_gpus: OnGpus | None = None
        self._heads = struct.Struct(agreement.HEAD * self._size).unpack
        self._places_in = operator.itemgetter(*(FIELDS * r + PLACES + at for r in range(self._size) for at in range(4)))
        self._unpack = struct.Struct(f"{FIELDS * self._size}q").unpack
        self._meeting = Pause(self._control, self._control.have_all_posted, self._control.late)
        self._is_in_call = False
        if self._is_on_node:
            worker.mappings.queued_work = self._queued_work

    def steps(self, call: Call) -> Steps[None]:
        self._is_in_call = True
        try:
            for _ in range(_MOST_POSTS):
                if (call.has_pinned or not call.may_wait) and call.home is not None:
                    yield from self._await_input(call)
                if self._is_on_node:
                    self._control.post(self._record(call))
                    yield self._meeting
                    records = self._control.records()
                else:
                    records = self._link.exchange(self._record(call))
                fields: Sequence[int] | None = self._unpack(records)
                if call.way & agreement.IRREGULAR or len({*self._heads(records)}) > 1:
                    fields = yield from self._reconcile(call, self._unpack(records))
                if fields:
                    yield from self._carry_out(call, fields)
                    return
            raise agreed(Error(f"the ranks could not settle where the arrays of {call.name} lie; this is a bug"))
        finally:
            self._is_in_call = False
            callers.ahead.discard(call)
            self._mappings.end_call()

    def confer(self, own: Description) -> list[Description]:
        """Exchange descriptions, and raise unless they agree."""
        descriptions: list[Description] = self._link.gather(own)
        agreement.judge(descriptions, self._membership.world.labels)
        return descriptions

    def refuse(self, error: Exception) -> NoReturn:
        """Take this rank's part in `confer`, to tell the others why it cannot make the call."""
        try:
            self._link.gather(Description(problem=summarize(error)))
            raise agreed(error)
        finally:
            del error  # else a cycle through the traceback would keep the arrays

    def set_up_gpus(self) -> Gpus:
        """Try the node's routes, and decide who executes. Collective, the first time."""
        if not self.gpus:
            self.gpus = self._access.gpus = gpus = Gpus(self._membership)
            if gpus.placement:
                self.on_gpus = OnGpus(self._membership, self._worker, gpus, self._access)
                self._reader.is_written_by_peers = self.on_gpus.is_written_by_peers
        return self.gpus

    def _await_input(self, call: Call) -> Steps[None]:
        """Wait for the work before a call, if the CPU is to read its arrays, or its stream may not wait."""
        counters, marks = self._counters, [call.after, self._counters.last_collective]
        if call.has_pinned and call.may_wait:
            marks = [counters.enter(call.stream).mark(call.stream, marks)]
        yield ForMarks(counters, marks, is_optional=not call.has_pinned)

    def _record(self, call: Call) -> bytes:
        if not call.problem:
            try:
                places, mark = self._offer(call)
                if call.is_list:
                    call.attachment, places = struct.pack(f"{len(places)}q", *places), _NO_PLACES
                elif call.is_ragged and not call.counts:
                    self._attach_counts(call)
                if call.attachment:
                    self._link.attach(call.attachment)
                if self._mappings.unannounced:
                    call.way |= agreement.NEWS
                return RECORD.pack(call.signature, call.way, *places, mark)
            except Exception as error:
                call.problem = error
        self._worker.health.check()
        call.way = agreement.REFUSED
        return agreement.NO_RECORD

    def _attach_counts(self, call: Call) -> None:
        out_rows = call.outs[0].shape[0] if call.outs else -1
        call.attachment = ragged.attachment(call.own_counts, self._size, call.likes[0].shape[0], out_rows)
        call.way |= agreement.COUNTS

    def _offer(self, call: Call) -> _Offer:
        """Choose this rank's way, and make its arrays ready for that."""
        if not call.likes:
            call.way, counters = agreement.ORDERING, self._counters
            after = call.after, counters.last_collective
            return _NO_PLACES, 0 if call.home is None else counters.enter(call.stream).mark(call.stream, after)
        if call.needs_counts:
            call.way = agreement.UNSIZED
            return _NO_PLACES, 0
        if call.snapshots:
            self._fill_snapshots(call)
        if call.memories == ON_GPU:
            if self.on_gpus and (found := self.on_gpus.offer(call)):
                return found
            if not self.gpus and self._is_on_node and call.most_direct != agreement.ROUNDS:
                call.way = agreement.SET_UP
                return _NO_PLACES * len(call.likes), 0
        elif call.memories == ON_HOST and self._offer_inline(call):
            return _NO_PLACES, 0
        call.way = agreement.ROUNDS
        on_host = self._rounds.cpu.executors if self._is_on_node else None
        on_gpu = self.on_gpus.executors(call.kind) if self.on_gpus else None
        return self._access.for_rounds(call, on_host, on_gpu), 0

    def _offer_inline(self, call: Call) -> bool:
        if call.is_list or call.most_direct or not self._is_on_node or not self._inline.send(call):
            return False
        call.way = agreement.INLINE
        return True

    def _fill_snapshots(self, call: Call) -> None:
        counters, snapshots, call.snapshots = self._counters, call.snapshots, ()
        for each in snapshots:
            if each.on_gpu:
                counters.enter_collective(call.stream, call.after)
            counters.last_collective = each.fill(counters, call.stream) or counters.last_collective

    def _reconcile(self, call: Call, fields: Sequence[int]) -> Steps[Sequence[int] | None]:
        """See to whatever the records ask for. Return them, or None if the call has to be posted again."""
        if call.problem or fields[SIGNATURE::FIELDS].count(call.signature) != self._size:
            yield from self._section(lambda: self._raise_on_all(call))
        flags, ways = (
            functools.reduce(operator.or_, fields[WAY::FIELDS]),
            {way & WAY_BITS for way in fields[WAY::FIELDS]},
        )
        is_final = len(ways) == 1 and not flags & (agreement.IRREGULAR & ~agreement.COUNTS)
        if flags & agreement.COUNTS:
            fields = yield from self._settle_counts(call, fields, is_final)
        if is_final:
            return fields
        if flags & agreement.NEWS:
            mapped = self.gpus.mapped_ranks if self.gpus else ()
            executes = bool(self.gpus and self.gpus.executes)
            yield from self._section(lambda: self._mappings.update(mapped, executes))
        if flags & agreement.UNSIZED:
            return None
        if ways == {0}:
            yield from self._section(self.set_up_gpus)
        elif len(ways) > 1:
            call.most_direct = agreement.SLICED if min(ways) > agreement.ROUNDS else agreement.ROUNDS
        return None

    def _raise_on_all(self, call: Call) -> None:
        try:
            if call.problem:
                self.refuse(call.problem)
        finally:
            call.problem = None
        self.confer(call.description())
        raise agreed(MismatchError(f"the ranks' calls of {call.name} differ. Nothing was written"))

    def _settle_counts(self, call: Call, fields: Sequence[int], is_final: bool) -> Steps[Sequence[int]]:
        """Work out a ragged call's lengths, check or make its out, and return the records with that."""
        link, rank, scatters = self._link, self._rank, call.kind.pattern.scatters
        if scatters and isinstance(link, AcrossNodes):
            lengths = ragged.settle_own(call.attachment, self._membership.ranks, link.alltoall, link.allgather)
        else:
            lengths = ragged.settle(link.attachments(), rank, self._size, scatters)
        if lengths.wrong:
            if rank in lengths.wrong:
                shape = call.outs[0].shape
                call.problem = wrong_shape(call.kind, (lengths.rows[rank], *shape[1:]), shape)
            yield from self._section(lambda: self._raise_on_all(call))
        call.counts, call.attachment = lengths.counts, b""
        try:
            if not call.outs:
                self._reader.make_results(call, lengths.rows[rank])
                at = FIELDS * rank + PLACES + 2 * OUT + 1  # no peer needs this address, which has only now come to be
                fields = *fields[:at], call.outs[0].ptr, *fields[at + 1 :]
            elif call.needs_counts:
                call.needs_counts = False
                self._reader.separate(call, 0, lengths.own_start)
        except Exception as error:
            if is_final:
                raise
            call.problem = error
        return fields

    def _carry_out(self, call: Call, fields: Sequence[int]) -> Steps[None]:
        way, route = call.way & WAY_BITS, "nothing to move"
        table = ragged.numbers(self._link.attachments()) if call.is_list and call.likes else self._places_in(fields)
        if way > agreement.ROUNDS and self.on_gpus:
            yield from self.on_gpus.run(call, fields, table)
        elif way == agreement.INLINE:
            self._inline.receive(call)
            route = "the CPUs, inline"
        elif way == agreement.ROUNDS:
            route = yield from self._section(lambda: self._rounds.run(call, table, self._set_up_rounds))
        elif call.name == "fence" and self._is_on_node:
            yield from self._fence(call, fields[MARK::FIELDS])
        if self._worker.statistics:
            if way > agreement.ROUNDS and self.on_gpus:
                route = self.on_gpus.route(call, fields[WAY::FIELDS])
            self.count(call, call.name, route)

    def count(self, call: Call, name: str, route: str) -> None:
        """Count a call, with this rank's bytes of x or else of out, and why it took no faster route."""
        assert self._worker.statistics
        reason = self.gpus.fallback if self.gpus and call.memories & ON_GPU else None
        if not reason and call.memories & ON_GPU and route.startswith("the CPUs"):
            reason = "host and GPU arrays meet in one call"
        if not reason and "staged" in route:
            reason = call.reason or "another rank's array is not mapped; its table says why"
        nbytes = sum(each.nbytes for each in call.xs or call.outs)
        self._worker.statistics.count(name, route, reason or "", nbytes)

    def _set_up_rounds(self) -> tuple[Gpus, Staging | None]:
        return self.set_up_gpus(), self.on_gpus.staging if self.on_gpus else None

    def _fence(self, call: Call, marks: Sequence[int]) -> Steps[None]:
        counters = self._counters
        if call.home is None or not call.may_wait:
            yield ForMarks(counters, marks, is_optional=call.home is not None)
        if call.home is not None:
            counters.last_collective = counters.enter(call.stream).mark(call.stream, marks)

    def _section(self, action: Callable[[], _Result]) -> Steps[_Result]:
        def in_context() -> _Result:
            with self._worker.context():
                return action()

        return pauses.section(in_context)

    def _queued_work(self) -> Callable[[], bool] | None:
        """A peer can have left a call only once all have come to its last meeting."""
        if self._is_in_call and self._control.have_all_posted():
            return None
        return functools.partial(self._counters.have_passed, self._counters.latest())
