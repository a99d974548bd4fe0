"""A Group's calls: describe, agree, launch.

Nothing that cannot be cancelled is queued before the ranks' records agree. Whatever else a call needs, such as a
mapping, staging or a kernel, follows from the records alone. So all ranks set it up at the same call, and confirm
to each other that it worked.
"""

import collections
import contextlib
import functools
import logging
import operator
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..algorithms.choice import bound_of
from ..algorithms.moves import largest_array
from ..arrays.frameworks import LIBRARIES
from ..cuda import steps
from ..cuda.steps import Step
from ..errors import Error, MismatchError, agreed, summarize
from ..node.control import MAILBOX_BYTES
from ..node.membership import Membership
from ..settings import log
from ..sharing import allocator, deferred, peers, registrations
from ..sharing.array import SharedArray
from ..sharing.peers import PeerMappings
from ..transport.cpu import CpuTransport
from ..transport.gpu import GpuTransport
from ..transport.gpus import Gpus
from ..transport.internode import InternodeTransport
from ..transport.parts import NOTHING, Program
from ..transport.stream_order import StreamOrder, calling, let_others_queue
from . import dispatch, operands, ragged
from .across_nodes import AcrossNodes
from .agreement import (
    FIELDS,
    KIND,
    NO_RECORD,
    OUT_ACCESS,
    OUT_OFFSET,
    SHAPE,
    X_ACCESS,
    X_OFFSET,
    ZERO,
    Description,
    Link,
    judge,
)
from .call import Call
from .describe import Describer
from .ragged import Lengths
from .repeats import Repeats
from .statistics import Statistics
from .table import OPERATIONS, OwnOperation

_TIDY_EVERY = 256
_MOST_POSTS = 64  # of one call, which needs a few at most
_MOST_LAUNCHERS = 32  # of one call


def acquire(lock: "threading.RLock") -> None:
    """Take a Group's lock, or raise. Another thread may hold it for a moment only to tidy up."""
    with deferred.visiting:
        if not lock.acquire(False):
            raise Error(
                "another thread is in a call on this Group; use it from one thread at a time, or give each its own"
            )


class Engine:
    """The engine of a Group on several nodes has that of its `node` beneath it, and shares its lock."""

    def __init__(self, membership: Membership) -> None:
        self.membership, self._control, self._health = membership, membership.control, membership.control.health
        self._rank, self._size = membership.world.rank, membership.world.size
        on_node = membership.on_node()
        self.node: Engine = self if on_node is membership else Engine(on_node)
        self.order: StreamOrder = StreamOrder(membership) if self.node is self else self.node.order
        self.lock = self.order.lock
        self.mappings = PeerMappings(on_node, self.lock)
        self._link: Link
        if self.node is self:
            cpu = CpuTransport(membership, self.order, self.mappings)
            self._link, self.transports = membership.control, dispatch.Transports(self.order, cpu, None)
        else:
            node, cpu = self.node, self.node.transports.cpu
            internode = InternodeTransport(membership, on_node, self.order, cpu, node._run_for_nodes)
            self._link = AcrossNodes(membership, internode, node._confer)
            self.transports = dispatch.Transports(self.order, cpu, internode)
        self.describer = Describer(membership, self.order, cpu if self.node is self else None)
        self.repeats = Repeats(membership, self.order, self.describer, self.mappings)
        self.statistics = Statistics(membership.world) if log.isEnabledFor(logging.INFO) else None
        self._unpack = struct.Struct(f"{FIELDS * self._size}q").unpack
        records = range(0, FIELDS * self._size, FIELDS)
        self._signatures = operator.itemgetter(*(at + field for at in records for field in (KIND, SHAPE)))
        self._accesses = operator.itemgetter(*(at + field for field in (X_ACCESS, OUT_ACCESS) for at in records))
        self._offsets = operator.itemgetter(*(at + field for field in (X_OFFSET, OUT_OFFSET) for at in records), ZERO)
        self._calls, self._version = 0, deferred.version
        #: Finishes the collectives that have been started and are `pending`, which come before any other.
        self.catch_up: Callable[..., object] = int
        self.pending: collections.deque[Any] = collections.deque() if self.node is self else self.node.pending

    def run(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = None) -> Any:
        """Run a collective, a barrier or a fence. This is `session`, written out for speed."""
        health, link, control = self._health, self._link, self._control
        if not self.lock.acquire(False):
            acquire(self.lock)
        try:
            if health.alarm[0]:
                health.check()
            registrations.now += 1
            self._calls += 1
            calling[control] = threading.get_ident(), self._calls
            if registrations.dead or self._version != deferred.version or not self._calls % _TIDY_EVERY:
                self._tidy(stream, x, out)
            result, known, posts = out, None, 0
            while True:
                try:
                    if counts is not None:
                        counts = ragged.counts_of(counts)
                    call, handle, result = self.repeats.find(name, x, result, op, root, stream, counts, known)
                    if call.attachment:
                        link.attach(call.attachment)
                    for step in call.before:
                        step(handle)
                except Exception as error:
                    self._refuse(error)
                if not call.uses_stream:
                    calling.pop(control, None)
                if call.early and isinstance(link, AcrossNodes):
                    link.meanwhile = functools.partial(call.early, handle)
                records = link.exchange(NO_RECORD if self.mappings.has_news else call.record)
                if program := call.programs.get(records):
                    break
                program, known, result = self._resolve(call, records, known, result)
                if program:
                    break
                if (posts := posts + 1) > _MOST_POSTS:
                    raise agreed(Error(f"the ranks could not settle where the arrays of {name} lie; this is a bug"))
            program(handle)
            for step in call.after:
                step(handle)
            calling.pop(control, None)
            if calling and call.uses_stream:
                let_others_queue()
        except BaseException as error:
            calling.pop(control, None)
            health.report(error)
            raise
        finally:
            self.lock.release()
        if not call.has_result:
            return None
        if out is None:
            return LIBRARIES[type(x)].adopt(result, x, handle)
        return list(out) if call.is_list and type(out) is not list else out

    #: What the program calls. A Group with messages or requests puts something around `run`.
    call: Any = run

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Admit one thread to a Group that still works, and fail it if this rank falls out of step."""
        self.catch_up()
        acquire(self.lock)
        try:
            self._health.check()
            yield
        except BaseException as error:
            self._health.report(error)
            raise
        finally:
            self.lock.release()

    def refuse(self, error: Exception) -> NoReturn:
        """Take the place of a call that this rank cannot make."""
        with self.lock:
            self._refuse(error)

    def meet(self, describe: Callable[[], Description]) -> list[Description]:
        """Agree in words on a call that has no record, such as making a table. For use within a session."""
        self._tidy()
        try:
            description = describe()
        except Exception as error:
            self._refuse(error)
        self._link.exchange(NO_RECORD)
        return self._confer(description)

    def post(self, call: Call) -> list[dispatch.Batch]:
        """Post a call on which the ranks have met, and return its arrays as all ranks have them."""
        self._link.attach(call.attachment)
        fields = self._unpack(self._link.exchange(call.record))
        return dispatch.batches(call, fields, self._link.attachments() if call.attachment else b"")

    def set_up_gpus(self) -> Gpus:
        """Try the node's routes, and decide who executes. Collective, the first time."""
        transports = self.transports
        if not transports.gpus:
            transports.gpus = self.describer.access.gpus = gpus = Gpus(self.membership)
            transports.gpu = gpus.placement and GpuTransport(self.membership, gpus, self.mappings, planned=False)
            self.repeats.forget()  # the arrays can be described better now
        return transports.gpus

    def trim(self) -> None:
        """Let go of all that is cached, and free it. Collective, within a session."""
        allocator.trim()
        registrations.forget_temporaries()
        self._let_go()
        if self.node is not self:
            self.node.trim()
            return
        registrations.sweep()
        self.membership.control.confirm(lambda: deferred.collect(surely=True), "let go of its mappings")
        deferred.collect(surely=True)

    def close(self) -> None:
        """Let go of everything, once this rank's GPU work has finished."""
        if self.statistics:
            self.statistics.report()
        self._let_go()
        self.describer.results.pool.close()
        if self.node is not self:
            self.node.close()
            return
        self.order.close()
        if self.transports.gpu:
            self.transports.gpu.close()

    def _let_go(self) -> None:
        self.repeats.forget()
        self.mappings.drop()
        self.describer.results.trim()
        self.transports.trim()
        self.order.let_go()

    def _tidy(self, stream: Any = None, *arrays: Any) -> None:
        """Release what the user has let go of, unless a call with these arguments is being captured in a graph."""
        may_free = not self.order.is_captured(stream, *arrays)
        if may_free and not self._calls % _TIDY_EVERY:
            self.describer.results.pool.age()
            self.order.let_go()
            peers.drop_revoked(may_free=False)
        registrations.sweep()
        self._version = deferred.version
        if may_free:
            deferred.collect()

    def _refuse(self, error: Exception) -> NoReturn:
        """Tell the other ranks that this one cannot make the call, and raise."""
        self._health.check()
        self._link.exchange(NO_RECORD)
        self._confer(Description(problem=summarize(error)), error)
        raise AssertionError("the ranks went on with a call that this one could not make")

    def _confer(self, own: Description, error: Exception | None = None) -> list[Description]:
        """Exchange descriptions, and raise unless they agree. Then bring the mappings up to date."""
        descriptions, news = zip(*self._link.gather((own, self.mappings.has_news)), strict=True)
        try:
            judge(descriptions, self.membership.world.labels, error)
        except Exception:  # the reason may be a capture, in which nothing can be mapped
            if self.mappings.has_news:
                self.mappings.undo_news()
                self.repeats.forget()
            raise
        if any(news):
            gpus = self.transports.gpus
            try:
                self.mappings.update(gpus.mapped_ranks if gpus else (), may_free=not self.order.is_captured(None))
            except Exception:
                self.repeats.forget()  # they may name the grants that were undone
                raise
        return list(descriptions)

    def _resolve(
        self, call: Call, records: bytes, known: Lengths | None, result: Any
    ) -> tuple[Step | None, Lengths | None, Any]:
        """Return this rank's program, or None if the call must be posted again; the lengths, if known; and out."""
        fields, transports = self._unpack(records), self.transports
        given = None if call.room else result  # a room is made anew
        if not fields[KIND] or self._signatures(fields) != fields[:2] * self._size:
            self._confer(call.description())
            if all(fields[KIND::FIELDS]):
                raise agreed(MismatchError(f"the ranks' calls of {call.name} differ. Nothing was written"))
            return None, known, given
        attachments, counts, launcher = call.attachment, None, None
        if attachments and (self.node is self or call.name != "alltoallv"):  # across nodes no rank gets all its counts
            attachments = self._link.attachments()
        if kind := call.kind:
            bound = call.bound
            if attachments:
                lengths = self._settle(call, attachments, kind.pattern.scatters)
                if not lengths.fit:
                    return None, lengths, given
                counts = lengths.counts
                bound = bound_of(counts.most * call.extent[0])
                if call.room:
                    result, made = call.room.take(lengths.rows[self._rank])
                    call.fill_room(made)
                    if not call.room.key[0]:  # no peer needs this address, which has only now come to be
                        at = FIELDS * self._rank + OUT_OFFSET
                        fields = (*fields[:at], made[0], *fields[at + 1 :])
            launcher = call.launchers.get(likeness := (self._accesses(fields), bound))
        if not launcher and (kind or call.is_list):
            batches = dispatch.batches(call, fields, attachments)
            if not transports.gpus and any(transports.needs_gpus(access) for _, access, _ in batches):
                self.set_up_gpus()
                return None, known, given
            if kind and likeness not in call.launchers:
                if len(call.launchers) >= _MOST_LAUNCHERS:
                    call.launchers.clear()
                largest = bound if counts else largest_array(kind.pattern, self._size, bound, None)
                launcher = call.launchers[likeness] = transports.launcher(batches[0], counts, largest)
        if launcher:
            run = launcher.bind(self._offsets(fields), call.extent, counts, call.has_repeated)
            route, weight, early = launcher.route, 1, None
        elif kind or call.is_list:
            run, route, weight, early = transports.program(batches, counts, call.has_repeated)
        else:
            run, route, weight, early = self._ordering(call, fields)
        if call.first or self.statistics:
            run = self.complete(call, Program(run, route), call.name)
        # Fetching attachments that are not on the control page is collective, so no rank may skip it.
        if call.has_repeated and (not attachments or (self.node is self and len(call.attachment) <= MAILBOX_BYTES)):
            self.repeats.keep(call, records, run, weight, None if attachments else early)
        return run, known, result

    def _ordering(self, call: Call, fields: tuple[int, ...]) -> Program:
        """Return the program of a barrier or a fence."""
        if call.name != "fence":
            return NOTHING
        if self.transports.needs_gpus(access := functools.reduce(operator.or_, fields[X_ACCESS::FIELDS])):
            self.set_up_gpus()
        return self.transports.fence(access, functools.partial(self._link.exchange, NO_RECORD))

    def _settle(self, call: Call, attachments: bytes, scatters: bool) -> Lengths:
        """Return the lengths of a ragged call. If some rank's out has the wrong one, raise on all."""
        if scatters and isinstance(link := self._link, AcrossNodes):
            lengths = ragged.settle_own(attachments, self.membership.ranks, link.alltoall, link.allgather)
        else:
            lengths = ragged.settle(attachments, self._rank, self._size, scatters)
        if lengths.wrong:
            kind, row, _, (_, out) = call.items[0]
            is_wrong, shape = self._rank in lengths.wrong, (lengths.rows[self._rank], *row)
            error = operands.wrong_shape(kind, shape, out.shape) if out and is_wrong else None
            self._confer(Description(problem=summarize(error)) if error else call.description(), error)
        if call.room and not lengths.fit:
            call.room.expect(lengths.rows[self._rank])
        return lengths

    def complete(self, call: Call, program: Program, name: str) -> Step:
        """Return all that a call queues once the ranks have agreed, counted under `name` if statistics are on."""
        run = steps.chain([*call.first, program.run]) if call.first else program.run
        if not self.statistics:
            return run
        gpus, is_on_gpu = self.transports.gpus, any(view and view.on_gpu for item in call.items for view in item.views)
        fallback = gpus.fallback if gpus and is_on_gpu else None
        if is_on_gpu and not fallback and program.route.startswith("the CPUs"):
            fallback = "host and GPU arrays meet in one call"
        return self.statistics.counting(call, name, program.route, fallback, run)

    def _run_for_nodes(self, name: str, x: SharedArray, out: SharedArray, op: str | None, *rest: Any) -> None:
        """Run this node's part in a call across nodes."""
        self.run(name, x, out, op if not op or op in OPERATIONS else OwnOperation(op), *rest)
