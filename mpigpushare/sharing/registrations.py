"""The registration cache: which of this process's allocations its peers may keep mapped between ordinary calls.

An array in a registered allocation costs a look-up, whatever its shape and whether or not it was seen before.
Memory of ours is registered at once. Another library's is registered when an array in it comes back while still
alive, since as a rule mapping a temporary costs more than staging it. That array is the anchor: the registration holds
its memory, so that the allocation cannot be freed under a mapping, and closes when the user lets go of it.

The progress thread does that (mappings.py). The thread in which the anchor dies waits for it, so that its next
allocation finds the memory free, unless the anchor is one of the first few small ones.
"""

import _thread
import bisect
import collections
import functools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ..node import process, progress, waiting
from . import deferred, ledger
from .ledger import Ticket
from .memory import Memory

MAX_REGISTRATIONS = 4096
MAX_ORDINARY_BYTES = 32 << 30
IDLE_CALLS = 8192  # a registration unused for this many calls closes, so that peers do not map it for ever
SHORT_LIFE = 64  # calls in which mapping and unmapping have not paid
UNAWAITED_BYTES = 32 << 20  # of all the anchors whose deaths do not wait: too little for the next allocation to miss
#: For which a death waits at most: a peer first finishes its queued work, which may wait for this rank.
RELEASE_SECONDS = 2.0
_NAP = 0.0001
_MOST_REMEMBERED = 1024


class User(Protocol):
    def withdraw(self, registration: "Registration") -> None: ...


class Registration:
    """An allocation, and what keeps it. Each Group that uses it grants it to its own ranks."""

    def __init__(self, memory: Memory, keep: object, is_intact: Callable[[], bool] | None = None) -> None:
        self.memory: Memory | None = memory  # None once it is closed
        self.keep = keep
        #: Says whether the allocation is still there, if `keep` cannot make sure of that.
        self.is_intact = is_intact
        self.is_staging = False
        self.is_lent = False  # whether it has ever had an anchor
        self.users: set[User] = set()
        self.anchor: _Anchor | None = None
        self.address = self.held = self.calls = 0  # of the anchor, if that is another library's array
        self.used = now
        self.has_died = self.is_closed = False
        #: The grants that the anchor's death has revoked.
        self.revoked: list[Ticket] = []


class _Anchor(weakref.ref[Any]):
    __slots__ = ("key", "registration", "unawaited", "waker")
    key: int
    registration: Registration
    unawaited: int  # bytes
    waker: weakref.ref[Any]


class _Sighting(weakref.ref[Any]):
    __slots__ = ("calls", "last")
    calls: int
    last: int


#: The number of the process's current call.
now = 0
#: Anchors that have died. Appending runs no Python code, so it cannot swallow a Ctrl-C.
dead: collections.deque[_Anchor] = collections.deque()
# The starts and ends of the registrations in order. It is replaced whole, so that a look-up needs no lock.
_index: tuple[list[int], list[tuple[int, Registration]]] = ([], [])
_by_anchor: dict[int, Registration] = {}
_sightings: dict[int, _Sighting] = {}
_patience: dict[int, int] = {}  # by address: how many calls an array lasted there, where that was few
_swept = _unawaited = 0


def find(address: int) -> Registration | None:
    """Return the registration around an address, and note its use."""
    starts, entries = _index
    if position := bisect.bisect_right(starts, address):
        end, registration = entries[position - 1]
        if address < end:
            if registration.used != now:  # one call may look it up many times
                registration.used, registration.calls = now, registration.calls + 1
            if (is_intact := registration.is_intact) and not is_intact():
                close(registration)
            elif registration.memory:
                return registration
    return None


def has_come_back(root: object, address: int) -> bool:
    """Note an array, and say whether it has outlasted the temporaries that were at its address before."""
    seen = _sightings.get(id(root))
    if seen is None or seen() is not root:
        if type(root).__weakrefoffset__:  # else it cannot be watched, and is never registered
            seen = _sightings[id(root)] = _Sighting(root, functools.partial(_sightings.pop, id(root)))
            seen.calls, seen.last = 1, now
        return False
    if seen.last != now:
        seen.calls, seen.last = seen.calls + 1, now
    return seen.calls > _patience.get(address, 1)


def add(registration: Registration, anchor: object, address: int = 0, held: int = 0) -> Registration | None:
    """Enter a registration that lasts as long as `anchor`, an array of `held` bytes. None means no room."""
    global _index, _unawaited
    memory = registration.memory
    assert memory
    with deferred.lock:
        if found := find(memory.ptr):  # another thread's
            return found
        if (earlier := _by_anchor.get(id(anchor))) is not None:  # the array has moved to other memory
            close(earlier)
        starts, entries = _index
        if len(starts) >= MAX_REGISTRATIONS or held + sum(each.held for _, each in entries) > MAX_ORDINARY_BYTES:
            return None
        nbytes = held or memory.size
        is_small = _unawaited + nbytes <= UNAWAITED_BYTES
        # The newer reference is called first, so the thread that is woken finds the anchor among the dead.
        waker = weakref.ref(anchor, progress.wake if is_small else functools.partial(_await_release, registration))
        registration.anchor = watch = _Anchor(anchor, dead.append)
        watch.key, watch.registration, watch.waker, watch.unawaited = id(anchor), registration, waker, nbytes * is_small
        registration.is_lent, _unawaited = True, _unawaited + watch.unawaited
        progress.start()
        seen = _sightings.get(id(anchor))
        registration.address, registration.held, registration.calls = address, held, seen.calls if seen else 0
        _by_anchor[id(anchor)], at = registration, bisect.bisect(starts, memory.ptr)
        entry = memory.ptr + memory.size, registration
        _index = [*starts[:at], memory.ptr, *starts[at:]], [*entries[:at], entry, *entries[at:]]
    return registration


def close(registration: Registration) -> None:
    """End a registration. Its grants hold the memory until every peer has unmapped it."""
    global _index, _unawaited
    with deferred.lock:
        anchor, registration.anchor = registration.anchor, None
        registration.memory = registration.keep = registration.is_intact = None
        if anchor is not None:
            del _by_anchor[anchor.key]
            registration.has_died, _unawaited = anchor() is None, _unawaited - anchor.unawaited
            kept = [at for at, (_, each) in enumerate(_index[1]) if each is not registration]
            _index = [_index[0][at] for at in kept], [_index[1][at] for at in kept]
            if registration.held and registration.has_died and registration.calls < SHORT_LIFE:
                if len(_patience) >= _MOST_REMEMBERED:
                    _patience.clear()
                _patience[registration.address] = max(registration.calls, _patience.get(registration.address, 1))
            del anchor.registration
        for user in list(registration.users):
            user.withdraw(registration)
        registration.is_closed = True


def sweep() -> None:
    """Close the registrations whose anchors have died, and now and then those that are idle."""
    global _swept
    with deferred.lock:
        while dead:
            if registration := getattr(dead.popleft(), "registration", None):
                close(registration)
        if now - _swept > IDLE_CALLS // 2:
            _swept = now
            for _, registration in _index[1]:
                if now - registration.used > IDLE_CALLS:
                    close(registration)


def forget_temporaries() -> None:
    """Map every array when it first comes back again, whatever was at its address before."""
    _patience.clear()


def _await_release(registration: Registration, reference: object) -> None:
    """Wait, as an anchor dies, until the progress thread has let go of its memory. This takes no lock."""
    try:
        progress.wake(reference)
        if process.forked or sys.is_finalizing() or waiting.thread.is_background or deferred.is_locked_here():
            return
        deadline = time.monotonic() + RELEASE_SECONDS
        while not (registration.is_closed and all(map(ledger.is_retired, registration.revoked))):
            if time.monotonic() > deadline:
                return
            time.sleep(_NAP)
    except KeyboardInterrupt:  # Python would swallow it here, so have it raised again in a moment
        progress.need(_thread.interrupt_main)  # type: ignore[arg-type]
