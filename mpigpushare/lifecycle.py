"""What a Group owns, and how it ends: by `close`, by an exception, or with the process."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from .arrays import activity
from .calls import graphs
from .calls.request import Requests, and_more
from .calls.worker import Worker
from .collectives.engine import Engine
from .collectives.plan import Plan
from .collectives.started import Queue
from .errors import CudaError, Error, MismatchError, TimeoutError, summarize
from .messages import leaving
from .messages.calls import Messages
from .node import process, shutdown, time_slicing, waiting
from .node.health import CLOSED, EXITED
from .node.membership import Membership
from .settings import log
from .sharing import allocator, deferred, ledger, registrations
from .sharing.table import Table
from .transport.counters import WORD_BITS

_IS_CLOSED = "this Group is closed"
_CLOSED_WITHIN = "the Group was closed from within one of its own calls"
_PATIENCE = 0.5  # seconds for which a rank that leaves by an exception waits for the others to call its plans
_MOST_LOSSES = 3


class Life:
    """Owns what a Group has made, and ends it. A Group and its `node` have one between them."""

    def __init__(self, membership: Membership) -> None:
        self._membership, self._health, self.worker = membership, membership.control.health, Worker(membership)
        self.engine = Engine(membership, self.worker, Queue(self.worker))
        self.messages, self.requests = Messages(self.worker), Requests(self.worker)
        self._plans: set[Plan] = set()
        self._tables: set[weakref.ref[Table]] = set()  # a WeakSet would run Python code when one dies
        self._tickets: list[ledger.Ticket] = []
        #: Closes the Group of this GPU's ranks, once that has a Life of its own.
        self.close_part: Callable[..., None] | None = None
        #: Whether messages and requests that are left at exit are an error. A front end may have rules of its own.
        self.minds_leftovers = True
        self._misuses: list[str] = []
        self._losses: list[str] = []
        self._closed = self._has_raised = self._has_left = False
        shutdown.open_groups[self._health] = self._leave

    def remember(self, ticket: ledger.Ticket) -> None:
        """Keep a grant until the Group closes, unless the user ends it before."""
        if len(self._tickets).bit_count() == 1:
            self._tickets[:] = filter(ledger.is_own_and_valid, self._tickets)
        self._tickets.append(ticket)

    def keep(self, plan: Plan) -> Plan:
        """Hold a plan until it is closed: a graph may outlive the user's last reference."""
        self._plans.add(plan)
        plan._owned.callback(self._plans.discard, plan)
        return plan

    def watch(self, table: Table) -> None:
        """Have a table dropped when the Group closes, if it is still alive then."""
        self._tables.add(weakref.ref(table, self._tables.discard))

    def trim(self) -> None:
        """Let go of all that is cached, and free it. Collective on the node, within a session."""
        worker, control = self.worker, self._membership.control
        if worker.counters.is_prepared:
            self._health.drain(worker.counters.gpu)
        control.exchange()  # every rank has told of the messages that it has read
        with self.messages, worker.context():
            self.messages.endpoint.trim()
        worker.mappings.trim()
        self.engine.trim()
        worker.results.pool.trim()
        allocator.trim()
        registrations.forget_temporaries()
        registrations.sweep()
        control.exchange()
        worker.mappings.forget_revoked()
        control.confirm(lambda: deferred.collect(surely=True), "let go of its mappings")
        deferred.collect(surely=True)

    def close(self, cause: BaseException | None = None, *, waits: bool = True) -> None:
        """End the Group. `cause` is the exception with which this rank leaves, if there is one.

        Unless it `waits` for the other ranks, none of them may call on the Group again.
        """
        health = self._health
        if self._closed or process.forked:
            return
        if isinstance(cause, GeneratorExit) or (isinstance(cause, SystemExit) and not cause.code):
            cause = None
        if (gpu := self._membership.gpu) and waits and not cause and activity.captured_stream(gpu):
            raise Error("a Group cannot be closed while a CUDA graph is being captured; end the capture first")
        if not cause and self.worker.has_caller(threading.get_ident()):
            health.abandon(Error(_CLOSED_WITHIN))
            return  # the call that a signal handler has interrupted still uses the Group's memory
        with self._admitted():
            is_at_risk = cause is not None and self._note_exception(cause)
            self._catch_up()
            leftovers, is_orderly = None, self._hand_over(CLOSED, waits)
            self._drain()  # if this raises, work may still be waiting: the watchdog goes on, and nothing is freed
            if cause and is_at_risk and health.failed:
                self._note_loss(cause)
            self._closed = True
            try:
                self._let_go()
                self._part(cause, waits)
                leftovers = self.leftovers() if is_orderly and not health.failed else None
            except BaseException as error:
                health.abandon(error)
                raise
            finally:
                self._end()
        if not health.raised and not cause and (failure := health.failure()):
            health.raised = True
            raise failure
        if leftovers:
            raise leftovers

    def hand_over(self, how: int) -> None:
        """Deliver what can be, as the Group ends, and note what the program has left undone. This needs the lock."""
        self.worker.stop()
        self._misuses = self.requests.misuses()
        with self.messages, self.worker.context():
            self._losses = leaving.hand_over(self.messages.endpoint, self._membership, how)

    def leftovers(self) -> Error | None:
        """Return the error for what the program has left undone, once the node's ranks have handed over."""
        losses = list(dict.fromkeys((*self._losses, *leaving.unreceived(self.messages.endpoint, self._membership))))
        text = ". ".join((*self._misuses, *losses[:_MOST_LOSSES])) + and_more(len(losses) - _MOST_LOSSES + 1)
        return (MismatchError if losses else Error)(text) if text else None

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        """Admit this thread, even to a Group that has failed. A call of its own that was cut short fails the Group."""
        if self.worker.has_caller(threading.get_ident()):
            self._health.abandon(Error(_CLOSED_WITHIN))
            yield
            return
        self.worker.admit()
        try:
            yield
        finally:
            self.worker.__exit__(None, None, None)

    def _catch_up(self) -> None:
        """Run the collectives that have been started. Their errors go to requests that nobody will wait for."""
        was_raised = self._health.raised
        self.engine.queue.catch_up()
        self._health.raised = was_raised

    def _hand_over(self, how: int, waits: bool = True) -> bool:
        """Deliver this rank's messages, unless it leaves by an exception or the Group fails. Say whether it has."""
        health = self._health
        if not waits or self._has_raised or self._has_left or health.alarm[0]:
            self.worker.stop()
            return False
        try:
            self.hand_over(how)
        except Error as error:  # the Group has failed, which is raised when it is closed
            health.report(error)
            health.raised = False
        return not health.failed

    def _note_exception(self, cause: BaseException) -> bool:
        """Tell the other ranks that this one leaves by an exception. Say whether results may yet be lost by that.

        The work of its calls finishes whatever the others do, so the Group fails only if one of them waits for it.
        That does not hold for a started collective, nor for a plan that another rank has yet to call.
        """
        health, self._has_raised = self._health, True
        if health.raised or self.engine.queue.pending:
            health.abandon(cause)
            return False
        was_finished = self._finishes_at_once()  # ask first: a rank that is told may fail the Group
        health.begin_raising(cause)

        def will_finish() -> bool:
            may_wait = graphs.has_any(self.worker) or any(plan._may_wait_in_vain() for plan in self._plans)
            return health.failed or health.are_all_raising() or not may_wait

        try:
            waiting.until(lambda: was_finished or will_finish(), _PATIENCE)
        except TimeoutError:
            was_finished = self._finishes_at_once()
            health.abandon(cause)
        health.raised = True  # a failure from now on is this exception's doing
        return not was_finished

    def _note_loss(self, cause: BaseException) -> None:
        warning = f"Results that were still pending on rank {self._membership.world.label} are not valid"
        log.error("the Group was left by %s. %s", summarize(cause), warning)
        cause.add_note(f"mpigpushare: {warning}")
        shutdown.fail_at_exit(shutdown.status_for(cause))

    def _finishes_at_once(self) -> bool:
        """Say whether this rank's GPU work ends in a moment, and not because a failure has released it."""
        if not self._membership.gpu or not self._health.queues:
            return True
        try:
            waiting.for_gpu(self._membership.gpu, _PATIENCE / 4)
        except Error:
            return False
        return not self._health.failed

    def _drain(self) -> None:
        if self._membership.gpu and self._health.queues:
            self._health.drain(self._membership.gpu)

    def _let_go(self) -> None:
        """Release all that the Group holds. A step that fails does not keep the others from running."""
        with contextlib.ExitStack() as last_first:
            last_first.callback(deferred.collect)
            last_first.callback(self.worker.close)
            last_first.callback(self.engine.close)
            last_first.callback(self.messages.endpoint.close)
            last_first.callback(self.requests.close)
            last_first.callback(graphs.let_go, self.worker)
            for plan in list(self._plans):
                plan._drop()
            for reference in self._tables.copy():
                if (table := reference()) is not None:
                    table._drop()
            for ticket in self._tickets:
                ledger.revoke(ticket)

    def _part(self, cause: BaseException | None, waits: bool) -> None:
        """Wait until every rank has let go, and then free what the others had mapped.

        A rank that has raised does not wait: a peer's GPU may be waiting for it in another Group, which it is
        about to leave too.
        """
        health = self._health
        health.depart(CLOSED)
        if self.close_part:  # now, so that a rank which waits in either Group sees this one leave
            self.close_part(cause, waits=waits and not health.failed)
        if waits and not health.failed and not self._has_raised:
            control = self._membership.control
            awaited = control.awaited(health.present, "close the Group")
            control.wait_for(lambda: health.failed or not health.present(), awaited, None)
            if raising := health.raising():
                health.report_departure(raising)
        try:
            deferred.collect()
        except CudaError as error:  # too late to tell the others, and it stays due
            log.warning("could not release shared memory: %s", str(error))  # a record would keep its frames

    def _end(self) -> None:
        membership, health = self._membership, self._health
        self.messages.endpoint.links.part()
        health.depart(CLOSED)
        health.stop(_IS_CLOSED)
        self.messages.endpoint.links.close()
        shutdown.note_closed(health)
        self._note_time_slicing()
        # Another node may have sent to this rank in vain, and a new communicator could be given those messages.
        if not ((health.failed or self._has_raised) and self.engine.node is not self.engine):
            membership.world.close()
        membership.local.close()

    def _note_time_slicing(self) -> None:
        if not self._has_left:
            time_slicing.note(self._membership, max(self.worker.counters.latest()) >> WORD_BITS)

    def _leave(self) -> bool:
        """Leave as the process exits or MPI is finalised. Return whether peers may yet ask for its memory."""
        leftovers = None
        with contextlib.suppress(Error), self._admitted():  # else another thread is still in a call
            if not self._has_left:
                self._catch_up()
            leftovers = self._hand_over(EXITED) and self.leftovers()
        self.worker.stop()
        if leftovers and self.minds_leftovers:
            log.error("%s", leftovers)
            shutdown.fail_at_exit()
        self._note_time_slicing()
        self._has_left = True
        self._health.refuse("this Group cannot be used after MPI_Finalize, or while the process exits")
        if self.worker.statistics:
            self.worker.statistics.report()
        try:
            self._drain()
        finally:
            self._health.depart(EXITED)
            self.messages.endpoint.links.part()
        return ledger.has_grants()
