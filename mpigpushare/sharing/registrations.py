"""The registration cache: which of this process's allocations its peers may keep mapped between eager calls.

An array in a registered allocation costs a look-up, whatever its shape and whether or not it was seen before.
Memory of ours is registered at once. Another library's is registered when an array in it comes back while still
alive, since mapping a temporary costs more than staging it. That array is the anchor: the registration holds its
memory, so that the allocation cannot be freed under a mapping, and closes when the user lets go of it.
"""

import bisect
import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from . import deferred
from .memory import Memory

MAX_REGISTRATIONS = 4096
MAX_ORDINARY_BYTES = 32 << 30
IDLE_CALLS = 8192  # a registration that has not been used for this many calls closes
SHORT_LIFE = 64  # calls in which mapping and unmapping have not paid
_MOST_REMEMBERED = 1024


class User(Protocol):
    def withdraw(self, registration: "Registration") -> None: ...


class Registration:
    """An allocation, and what keeps it. Each Group that uses it grants it to its own ranks."""

    __slots__ = (
        "address",
        "anchor",
        "calls",
        "held",
        "is_for_first_rank",
        "is_intact",
        "keep",
        "memory",
        "used",
        "users",
    )

    def __init__(self, memory: Memory, keep: object, is_intact: Callable[[], bool] | None = None) -> None:
        self.memory: Memory | None = memory  # None once it is closed
        self.keep = keep
        #: Says whether the allocation is still there, if `keep` cannot make sure of that.
        self.is_intact = is_intact
        #: Whether it is of a large temporary, which only one rank maps. If that keeps coming back, all should.
        self.is_for_first_rank = False
        self.users: set[User] = set()
        self.anchor: _Anchor | None = None
        self.address = self.held = self.calls = 0  # of the anchor, if that is another library's array
        self.used = now

    def use(self) -> bool:
        """Note a call, and say whether the registration still holds."""
        if self.used != now:  # one call may look it up many times
            self.used, self.calls = now, self.calls + 1
        if (self.is_intact and not self.is_intact()) or (self.is_for_first_rank and self.calls > SHORT_LIFE):
            close(self)
        return self.memory is not None


class _Anchor(weakref.ref[Any]):
    __slots__ = ("key", "registration")
    key: int
    registration: Registration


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
_swept = 0


def find(address: int) -> Registration | None:
    """Return the registration around an address, and note its use."""
    starts, entries = _index
    if position := bisect.bisect_right(starts, address):
        end, registration = entries[position - 1]
        if address < end and registration.use():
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
    global _index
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
        registration.anchor = watch = _Anchor(anchor, dead.append)
        watch.key, watch.registration = id(anchor), registration
        seen = _sightings.get(id(anchor))
        registration.address, registration.held, registration.calls = address, held, seen.calls if seen else 0
        _by_anchor[id(anchor)], at = registration, bisect.bisect(starts, memory.ptr)
        entry = memory.ptr + memory.size, registration
        _index = [*starts[:at], memory.ptr, *starts[at:]], [*entries[:at], entry, *entries[at:]]
    return registration


def close(registration: Registration) -> None:
    """End a registration. Its grants hold the memory until every peer has unmapped it."""
    global _index
    with deferred.lock:
        anchor, registration.anchor = registration.anchor, None
        registration.memory = registration.keep = registration.is_intact = None
        if anchor is not None:
            del _by_anchor[anchor.key]
            kept = [at for at, (_, each) in enumerate(_index[1]) if each is not registration]
            _index = [_index[0][at] for at in kept], [_index[1][at] for at in kept]
            if registration.held and anchor() is None and registration.calls < SHORT_LIFE:
                if len(_patience) >= _MOST_REMEMBERED:
                    _patience.clear()
                _patience[registration.address] = max(registration.calls, _patience.get(registration.address, 1))
            del anchor.registration
        for user in list(registration.users):
            user.withdraw(registration)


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
