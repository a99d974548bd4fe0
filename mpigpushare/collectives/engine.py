"""A Group's calls on one node: describe, agree, choose, prepare, run.

Each rank posts one word that stands for its description. The words of all ranks are the key to a route.
All ranks add and drop routes at the same calls, so either all find one, or all go on to exchange their
descriptions in full. Nothing that cannot be cancelled is queued before that.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

from ..arrays.frameworks import LIBRARIES
from ..arrays.view import View
from ..cuda import steps
from ..cuda.steps import Step
from ..errors import Error, summarize
from ..node.membership import Membership
from ..sharing import deferred
from ..sharing.memory import DEVICE
from . import device, host
from .calls import Call, Description, judge
from .channel import Channel
from .choice import Placement
from .commons import Borrowed
from .gpus import Gpus
from .lane import Lane
from .requests import Request, Requests

_MOST_ROUTES = 4096
_MOST_MEETINGS = 256
_TIDY_EVERY = 256
_UNKNOWN = 0  # a word that is in no route's key


class Route(Protocol):
    def bind(self, x: View | None, out: View | None) -> Step: ...


class _Fixed:
    """A route that has no arrays."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def bind(self, x: View | None, out: View | None) -> Step:
        return self._step


def busy() -> Error:
    return Error("another thread is in a call on this Group; use it from one thread at a time, or give each its own")


class Engine:
    def __init__(self, membership: Membership) -> None:
        self.membership, self._control, self._health = membership, membership.control, membership.control.health
        self.lane = Lane(membership)
        self.cpus = host.Cpus(membership, self.lane)
        self.requests = Requests(membership, self.lane, self.cpus)
        self.lock = threading.RLock()
        self._loans, self._borrowed = self.requests.loans, Borrowed(membership.gpu)
        self._routes: dict[bytes, tuple[Route, set[tuple[int, int]]]] = {}
        self._meetings: dict[bytes, list[Description]] = {}
        self._channel: Channel | None = None
        self._version = deferred.version

    def call(self, name: str, x: Any, out: Any, op: Any, root: Any, stream: Any, counts: Any = ()) -> Any:
        """Run a collective, a barrier or a fence. This is `session`, written out for speed."""
        health, loans = self._health, self._loans
        if not self.lock.acquire(False):
            raise busy()
        try:
            if health.alarm[0]:
                health.check()
            loans.now += 1
            if self._version != deferred.version or not loans.now % _TIDY_EVERY:
                self._tidy(stream, x, out)
            request = program = None
            while not program:
                try:
                    if not request:
                        request, handle, result = self.requests.find(name, x, out, op, root, stream, counts)
                    for step in request.before:
                        step(handle)
                except Exception as error:
                    self._refuse(error)
                words = self._control.exchange(_UNKNOWN if loans.revoked else request.word)
                if not (program := request.programs.get(words)):
                    had_gpus = self.requests.gpus
                    program = self._resolve(request, words)
                    if self.requests.gpus is not had_gpus:  # the arrays can be described better now
                        request = None
            assert request
            program(handle)
            for step in request.after:
                step(handle)
        except BaseException as error:
            health.report(error)
            raise
        finally:
            self.lock.release()
        if request.out is None:
            return None
        return result if out is not None else LIBRARIES[type(x)].adopt(result, x, handle)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Admit one thread to a Group that still works, and fail it if this rank falls out of step."""
        if not self.lock.acquire(False):
            raise busy()
        try:
            self._health.check()
            yield
        except BaseException as error:
            self._health.report(error)
            raise
        finally:
            self.lock.release()

    def meet(self, describe: Callable[[], Description]) -> list[Description]:
        """Within a session: agree on a call that is never repeated from a cache."""
        self._tidy()
        try:
            description = describe()
        except Exception as error:
            self._refuse(error)
        self._control.exchange(_UNKNOWN)
        return self._confer(description)

    def meet_again(self, describe: Callable[[], Description]) -> list[Description]:
        """Like `meet`, but quick when all ranks say what they have said together before."""
        try:
            description = describe()
        except Exception as error:
            self._refuse(error)
        words = self._control.exchange(self.requests.word(description))
        if words not in self._meetings:
            descriptions = self._confer(description)  # first: ranks that raise in it would not clear theirs
            if len(self._meetings) >= _MOST_MEETINGS:
                self._meetings.clear()
            self._meetings[words] = descriptions
        return self._meetings[words]

    def set_up_gpus(self) -> Gpus:
        """Collective, the first time."""
        if not self.requests.gpus:
            self.requests.gpus = Gpus(self.membership)
            self.requests.forget()
        return self.requests.gpus

    def placement_for(self, descriptions: Sequence[Description]) -> Placement | None:
        """Collective. Return how the GPUs run a call, or None if the CPUs do."""
        if not _is_for_gpus(descriptions):
            return None
        gpus = self.set_up_gpus()
        gpus.note_fallback(*sorted({kind for each in descriptions for kind in each.extra} - {DEVICE}))
        return gpus.placement

    def trim(self) -> None:
        """Collective, within a session."""
        self.let_go()
        self._control.confirm(lambda: deferred.collect(surely=True), "let go of its mappings")
        deferred.collect(surely=True)

    def let_go(self) -> None:
        """Drop all that is cached. Every rank must do so at the same point."""
        self._routes.clear()
        self._borrowed.claims.clear()
        self.requests.forget()
        self.requests.results.shrink(everything=True)
        self._loans.sweep(everything=True)
        self._loans.revoked.clear()
        self.cpus.drop_staging()
        self.lane.let_go()
        if self._channel:
            self._channel.drop_staging()

    def close(self) -> None:
        """Once this rank's GPU work has finished."""
        self.let_go()
        self.requests.results.close()
        self.lane.close()
        if self._channel:
            self._channel.close()
        self._channel = None

    def _tidy(self, stream: Any = None, *arrays: Any) -> None:
        """Takes the call's own arguments: freeing anything would spoil a graph that is being captured."""
        may_free = not self.lane.is_captured(stream, *arrays)
        if may_free and not self._loans.now % _TIDY_EVERY:
            self.requests.results.age()
            self.lane.let_go()
        # Describing a call anew is also what marks its loans as used.
        if self._version != deferred.version or self._loans.is_sweep_due():
            self._version = deferred.version
            self.requests.forget()
            self._loans.sweep()
        if may_free:
            deferred.collect()

    def _refuse(self, error: Exception) -> NoReturn:
        self._health.check()
        self._control.exchange(_UNKNOWN)
        self._confer(Description(None, problem=summarize(error)), error)
        raise AssertionError("the ranks went on with a call that this one could not make")

    def _confer(self, own: Description, error: Exception | None = None) -> list[Description]:
        descriptions: list[Description] = self._control.gather(own._replace(revoked=tuple(self._loans.revoked)))
        self._loans.revoked.clear()
        if ended := {(rank, serial) for rank, each in enumerate(descriptions) for serial in each.revoked}:
            self._routes = {words: route for words, route in self._routes.items() if not route[1] & ended}
            self.requests.forget()  # a kept request may still name one of them
            for key in ended:
                self._borrowed.claims.pop(key, None)
        judge(descriptions, error)  # first, since the reason for a refusal may be a capture
        if ended:
            if may_free := not self.lane.is_captured(None):
                deferred.collect()
            self._control.exchange()  # the claims are clear, so their owners can free the memory
            if may_free:
                deferred.collect()
        return descriptions

    def _resolve(self, request: Request, words: bytes) -> Step | None:
        """Return this rank's program, or None if the call must be posted again."""
        if words not in self._routes:
            descriptions = self._confer(request.description)
            if _is_for_gpus(descriptions) and not self.requests.gpus:
                self.set_up_gpus()
                return None
            if any(each.revoked for each in descriptions):
                return None
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
                self.requests.forget()
            tickets = [(rank, buffer.ticket) for rank, each in enumerate(descriptions) for buffer in each.buffers]
            route = self._prepare(descriptions)
            self._routes[words] = route, {(rank, ticket.serial) for rank, ticket in tickets if ticket}
            if isinstance(route, host.Mailed):  # the descriptions have overwritten the mail
                return None
        program = self._routes[words][0].bind(request.x, request.out)
        request.programs[words] = program = (
            self.lane.ordered(program) if isinstance(self._routes[words][0], device.Route) else program
        )
        return program

    def _prepare(self, descriptions: Sequence[Description]) -> Route:
        call = descriptions[0].call
        assert call
        on_gpu = any(buffer.on_gpu for each in descriptions for buffer in each.buffers)
        if placement := self.placement_for(descriptions):
            self._channel = self._channel or Channel(self.membership, placement, placement.packet_blocks)
            if call.dtype:
                return device.Route(self.membership, placement, self._channel, self._borrowed, descriptions)
            return _Fixed(self.lane.ordered(self._channel.fence()))
        if not call.dtype:
            return _Fixed(self._fence_on_cpu if on_gpu else steps.chain([]))
        if not on_gpu and host.is_mailed(call, len(descriptions)):
            return host.Mailed(self.cpus, call)
        return host.Route(self.cpus, self._borrowed, descriptions)

    def _fence_on_cpu(self, stream: int) -> None:
        if self.membership.gpu_in_use():
            self.lane.finish(stream)
        self._control.exchange()


def plain_call(name: str, extra: object = None) -> Description:
    return Description(Call(name), extra=extra)


def _is_for_gpus(descriptions: Sequence[Description]) -> bool:
    return all(buffer.on_gpu for each in descriptions for buffer in each.buffers)
