"""What a Group owns, and how it ends: by `close`, by an exception, or with the process."""

import contextlib
import weakref

from .collectives.engine import Engine, acquire
from .collectives.plan import Plan
from .collectives.requests import Requests
from .errors import CudaError, Error, summarize
from .node import process, shutdown, waiting
from .node.health import CLOSED, EXITED
from .settings import log
from .sharing import deferred, ledger
from .sharing.table import Table

_IS_CLOSED = "this Group is closed"
_PATIENCE = 0.5  # seconds by which a rank's exception may delay its peers' errors


class Life:
    """Owns what a Group has made, and ends it. A Group and its `node` have one between them."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._membership, self._health = engine, engine.membership, engine.membership.control.health
        self.requests = Requests(engine)
        self._plans: set[Plan] = set()
        self._tables: set[weakref.ref[Table]] = set()  # a WeakSet would run Python code when one dies
        self._tickets: list[ledger.Ticket] = []
        #: Whether messages and requests that are left at exit are an error. A front end may have rules of its own.
        self.minds_leftovers = True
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

    def close(self, cause: BaseException | None = None, *, waits: bool = True) -> None:
        """End the Group. `cause` is the exception with which this rank leaves, if there is one.

        Unless it `waits` for the other ranks, none of them may call on the Group again.
        """
        health = self._health
        if self._closed or process.forked:
            return
        if cause and not isinstance(cause, GeneratorExit) and not (isinstance(cause, SystemExit) and not cause.code):
            self._note_exception(cause)
        self._catch_up()
        acquire(self._engine.lock)
        try:
            leftovers, is_orderly = None, self._hand_over(CLOSED, waits)
            self._drain()  # if this raises, work may still be waiting: the watchdog goes on, and nothing is freed
            self._closed = True
            try:
                self._let_go()
                self._part(waits)
                leftovers = self.requests.leftovers() if is_orderly and not health.failed else None
            except BaseException as error:
                health.abandon(error)
                raise
            finally:
                self._end()
        finally:
            self._engine.lock.release()
        if not health.raised and (failure := health.failure()):
            health.raised = True
            raise failure
        if leftovers:
            raise leftovers

    def _catch_up(self) -> None:
        """Run the collectives that have been started. Their errors go to requests that nobody will wait for."""
        was_raised = self._health.raised
        self.requests.queue.catch_up()
        self._health.raised = was_raised

    def _hand_over(self, how: int, waits: bool = True) -> bool:
        """Deliver this rank's messages, unless it leaves by an exception or the Group fails. Say whether it has."""
        health = self._health
        if not waits or self._has_raised or self._has_left or health.alarm[0]:
            self.requests.progress.stop()
            return False
        try:
            self.requests.hand_over(how)
        except Error:  # the Group has failed, which is raised when it is closed
            health.raised = False
        return not health.failed

    def _note_exception(self, cause: BaseException) -> None:
        """Fail the Group for an exception, unless all ranks leave by one.

        Failing it cancels its queued work, although the user may catch the exception and go on. If all ranks leave
        like this, none needs to be told, and the work can finish.
        """
        health, self._has_raised = self._health, True
        if health.raised or self.requests.queue.pending:
            health.abandon(cause)
            return
        is_orderly = False
        try:
            # Ask first: while this rank waits, another that has raised may lose patience and fail the Group.
            was_finished = self._finishes_at_once()
            is_orderly = health.all_raise(_PATIENCE)
            if not (is_orderly or was_finished or self._finishes_at_once()):
                warning = f"Results that were still pending on rank {self._membership.world.label} are not valid"
                log.error("the Group was left by %s. %s", summarize(cause), warning)
                cause.add_note(f"mpigpushare: {warning}")
                shutdown.fail_at_exit(shutdown.status_for(cause))
        finally:
            if not is_orderly:
                health.abandon(cause)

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
            last_first.callback(self._engine.close)
            last_first.callback(self.requests.close)
            for plan in list(self._plans):
                plan._drop()
            for reference in self._tables.copy():
                if (table := reference()) is not None:
                    table._drop()
            for ticket in self._tickets:
                ledger.revoke(ticket)

    def _part(self, waits: bool) -> None:
        """Wait until every rank has let go, and then free what the others had mapped.

        A rank that has raised does not wait: a peer's GPU may be waiting for it in another Group, which it is
        about to leave too.
        """
        health = self._health
        health.depart(CLOSED)
        if waits and not health.failed and not self._has_raised:
            self._membership.control.wait(
                lambda: health.failed or not health.present(), health.present, "close the Group"
            )
        try:
            deferred.collect()
        except CudaError as error:  # too late to tell the others, and it stays due
            log.warning("could not release shared memory: %s", str(error))  # a record would keep its frames

    def _end(self) -> None:
        membership, health = self._membership, self._health
        health.depart(CLOSED)
        health.stop(_IS_CLOSED)
        self.requests.point_to_point.messages.links.close()
        shutdown.note_closed(health)
        # Another node may have sent to this rank in vain, and a new communicator could be given those messages.
        if not ((health.failed or self._has_raised) and self._engine.node is not self._engine):
            membership.world.close()
        membership.local.close()

    def _leave(self) -> bool:
        """Leave as the process exits or MPI is finalised. Return whether peers may yet ask for its memory."""
        if not self._has_left:
            self._catch_up()
        if self._hand_over(EXITED) and (leftovers := self.requests.leftovers()) and self.minds_leftovers:
            log.error("%s", leftovers)
            shutdown.fail_at_exit()
        self._has_left = True
        self._health.refuse("this Group cannot be used after MPI_Finalize, or while the process exits")
        for engine in (self._engine, self._engine.node):
            if engine.statistics:
                engine.statistics.report()
        try:
            self._drain()
        finally:
            self._health.depart(EXITED)
        return ledger.has_grants()
