"""Who may map what: the one lifetime mechanism behind handles, tables, events, references and collectives.

Each process has a ledger in shared memory. A grant is a row: its serial number, with a flag once it is revoked, and a
claim byte in the column of each importing process.

  importer: set the claim, fence, read the serial; if it differs, clear the claim and give up.
  exporter: clear the serial, fence, read the claims; if one is set, hold the memory and put the serial back.

One of the two sees the other's store, so nothing is freed under a mapping. An importer owns its column by a lock on
that byte of the file. The lock belongs to the open file, which the importer's mapping keeps open without a descriptor.
So the kernel ends it with the process, and a claim in a column without one is void.
"""

import collections
import ctypes
import fcntl
import functools
import itertools
import os
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from ..cuda.device import Device
from ..errors import Error, StaleHandleError
from ..node import process, segment, watchdog
from ..node.process import Identity
from ..node.segment import fence
from . import deferred

MAX_GRANTS = 1 << 16
_MAX_IMPORTERS = 504
_ROW_BYTES = 8 + _MAX_IMPORTERS
_EXPORTERS_COLUMN = _MAX_IMPORTERS  # only a lock, which shows that it lives
_REVOKED = 1 << 63
_MOST_LEDGERS = 64  # of other processes, beyond which those without a claim are closed
_F_OFD_SETLK = 37  # a Python that is built for an old glibc lacks the name
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, process


class Ticket(NamedTuple):
    """Names a grant to any process of the node."""

    process: Identity
    row: int
    serial: int
    ledger_fd: int  # in the exporter
    kind: str
    identity: int  # of the allocation: several grants may share one mapping
    size: int
    owner: Device | None
    token: bytes = b""  # the driver's IPC handle, for the kinds that have one
    refusal: str | None = None  # why the driver gave none
    fd: int | None = None  # in the exporter, for the kinds that have one


class _Grant(NamedTuple):
    row: int
    subject: object
    keep: object
    fd: int | None


class _Rows:
    def __init__(self, pages: segment.Segment) -> None:
        self._bytes, self._words = pages.bytes, pages.bytes.cast("Q")

    def serial(self, row: int) -> int:
        return self._words[row * _ROW_BYTES // 8]

    def set_serial(self, row: int, serial: int) -> None:
        self._words[row * _ROW_BYTES // 8] = serial
        fence()

    def claims(self, row: int) -> memoryview:
        return self._bytes[row * _ROW_BYTES + 8 : (row + 1) * _ROW_BYTES]

    def note_use(self, row: int) -> None:
        """Keep the number of rows that have been used, in the word after the last."""
        self._words[-1] = max(self._words[-1], row + 1)

    def take_column(self, fd: int) -> int:
        """Lock a column for this process, and clear what an earlier one has left in it."""
        for column in range(_MAX_IMPORTERS):
            try:
                fcntl.fcntl(fd, _F_OFD_SETLK, _lock_of(column))
            except (BlockingIOError, PermissionError):
                continue
            used = self._words[-1]
            self._bytes[8 + column : used * _ROW_BYTES : _ROW_BYTES] = bytes(used)
            return column
        raise Error(f"at most {_MAX_IMPORTERS} processes can map the memory of one")

    def is_claimed(self, row: int, is_locked: Callable[[int], bool]) -> bool:
        """Say whether a living process claims a row."""
        claims, column = self.claims(row).tobytes(), -1
        while (column := claims.find(1, column + 1)) >= 0:
            if is_locked(column):
                return True
        return False


class _Exporter:
    def __init__(self) -> None:
        pages, self.fd = segment.create(MAX_GRANTS * _ROW_BYTES + 8, reserved=0)
        self.rows, self._is_locked = _Rows(pages), functools.partial(_is_locked, self.fd)
        fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _EXPORTERS_COLUMN)
        self.grants: dict[int, _Grant] = {}  # by serial, revoked ones included until they are retired
        self.ending: dict[
            int, int
        ] = {}  # the row, by serial, of those that are revoked or that an importer will revoke
        self.free_rows: list[int] = []
        self.serials = itertools.count(1)
        watchdog.services.update(ledger=self._serve_ledger, memory=self._serve_memory)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # peers may run on while the interpreter frees its objects

    def _serve_ledger(self, _: str) -> tuple[str, int]:
        return "", self.fd

    def _serve_memory(self, serial: str) -> tuple[str, int] | None:
        grant = self.grants.get(int(serial)) if serial.isdecimal() else None
        return ("", grant.fd) if grant and grant.fd is not None else None

    def unwanted(self) -> list[tuple[int, int]]:
        """Return the serial and row of each revoked grant that seems to have no claim. Any thread may ask."""
        if not (ending := self.ending.copy()):
            return []
        rows, is_locked = self.rows, functools.cache(self._is_locked)
        revoked = [(serial, row) for serial, row in ending.items() if rows.serial(row) != serial]
        return [(serial, row) for serial, row in revoked if not rows.is_claimed(row, is_locked)]

    def retire(self) -> None:
        for serial, row in self.unwanted():
            if serial not in self.ending:  # a finaliser has called this again
                continue
            self.rows.set_serial(row, 0)
            if self.rows.is_claimed(row, self._is_locked):
                self.rows.set_serial(row, serial | _REVOKED)
                continue
            fence()
            del self.ending[serial]
            self.grants[serial] = _Grant(row, None, None, None)  # first: whoever finds it retired may allocate
            del self.grants[serial]
            self.free_rows.append(row)


_exporter: _Exporter | None = None
_ledgers: dict[Identity, tuple[_Rows, int]] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_ledgers))  # their locks must outlast the interpreter, as mappings do
_descriptors: dict[Identity, int] = {}  # of those whose exporters are asked whether they live
_claims: collections.Counter[tuple[Identity, int]] = collections.Counter()


def start() -> _Exporter:
    """Make this process's ledger, unless it has one."""
    global _exporter
    with deferred.lock:
        _exporter = _exporter or _Exporter()
        return _exporter


def grant(subject: object, keep: object = None, fd: int | None = None) -> tuple[int, int, int]:
    """Hold `subject` and `keep` until the grant is revoked and unclaimed. Return its row, serial and ledger's fd."""
    with deferred.lock:
        own = start()
        if len(own.grants) >= MAX_GRANTS:
            raise Error(f"a process can share {MAX_GRANTS} arrays at once; release handles and close tables")
        row, serial = own.free_rows.pop() if own.free_rows else len(own.grants), next(own.serials)
        own.grants[serial] = _Grant(row, subject, keep, fd)
        own.rows.note_use(row)
        own.rows.set_serial(row, serial)
        return row, serial, own.fd


def revoke(ticket: Ticket) -> None:
    with deferred.lock:
        if _exporter and is_own_and_valid(ticket) and not process.forked:  # a child shares its parent's ledger
            _exporter.rows.set_serial(ticket.row, ticket.serial | _REVOKED)
            _exporter.ending[ticket.serial] = ticket.row


def expect_receipt(ticket: Ticket) -> None:
    """Leave it to a grant's receiver to revoke it."""
    with deferred.lock:
        assert _exporter
        _exporter.ending[ticket.serial] = ticket.row


def give_receipt(ticket: Ticket) -> None:
    """Revoke such a grant, in any process."""
    if ticket.process == process.me:
        revoke(ticket)
        return
    with deferred.lock:
        claim(ticket)  # keeps the row from being used again meanwhile
        _ledgers[ticket.process][0].set_serial(ticket.row, ticket.serial | _REVOKED)
        unclaim(ticket)


def is_own_and_valid(ticket: Ticket) -> bool:
    return ticket.process == process.me and _exporter is not None and _exporter.rows.serial(ticket.row) == ticket.serial


def is_valid(ticket: Ticket) -> bool:
    """Say whether a grant that this process has claimed has not been revoked."""
    if ticket.process == process.me:
        return is_own_and_valid(ticket)
    return _ledgers[ticket.process][0].serial(ticket.row) == ticket.serial


def retire() -> None:
    """Let go of what is held for the revoked grants that no peer claims any more."""
    if _exporter:
        with deferred.lock:
            _exporter.retire()


def can_retire() -> bool:
    """Say whether `retire` has anything to do. This takes no lock."""
    return bool(_exporter and _exporter.unwanted())


def is_retired(ticket: Ticket) -> bool:
    return not _exporter or ticket.serial not in _exporter.grants


def has_grants() -> bool:
    return bool(_exporter and _exporter.grants)


def awaits_peers() -> bool:
    """Say whether memory is held for a grant that has been revoked."""
    return bool(_exporter and _exporter.ending)


def held(ticket: Ticket, *, even_revoked: bool = False) -> tuple[Any, object]:
    """Return the subject of a grant of this process, and what is kept with it."""
    with deferred.lock:
        if not _exporter or not (is_own_and_valid(ticket) or (even_revoked and not is_retired(ticket))):
            raise _stale(ticket)
        own = _exporter.grants[ticket.serial]
        return own.subject, own.keep


def claim(ticket: Ticket, *, even_revoked: bool = False) -> None:
    """Keep the exporter from letting go until `unclaim`. A revoked grant is there while someone else claims it."""
    with deferred.lock:
        rows, column = _ledger_of(ticket)
        _claims[ticket.process, ticket.row] += 1  # an old ticket for a reused row shares its byte
        rows.claims(ticket.row)[column] = 1
        fence()
        if rows.serial(ticket.row) not in (ticket.serial, ticket.serial | _REVOKED * even_revoked):
            unclaim(ticket)
            raise _stale(ticket)


def unclaim(ticket: Ticket) -> None:
    with deferred.lock:
        key = ticket.process, ticket.row
        _claims[key] -= 1
        if not _claims[key]:
            del _claims[key]
            rows, column = _ledgers[ticket.process]
            fence()
            rows.claims(ticket.row)[column] = 0


def check_exporter(ticket: Ticket) -> None:
    """Raise if the exporter has ended. Its ledger outlives it, and the driver may open a handle to nothing."""
    if ticket.process != process.me:
        with deferred.lock:
            _ledger_of(ticket)
            if ticket.process not in _descriptors:
                fd = _request(ticket, "ledger", "", ticket.ledger_fd)
                if _descriptors.setdefault(ticket.process, fd) != fd:  # a request has advanced meanwhile
                    os.close(fd)
            if not _is_locked(_descriptors[ticket.process], _EXPORTERS_COLUMN):
                raise _gone(ticket, "it has exited or died")


def fetch_descriptor(ticket: Ticket) -> int:
    """Return a new descriptor of a claimed grant's memory."""
    return _request(ticket, "memory", str(ticket.serial), ticket.fd)


def _ledger_of(ticket: Ticket) -> tuple[_Rows, int]:
    if ticket.process not in _ledgers:
        if len(_ledgers) >= _MOST_LEDGERS:
            _close_unclaimed()
        fd = _request(ticket, "ledger", "", ticket.ledger_fd)
        try:
            if ticket.process not in _ledgers:  # else a request has advanced meanwhile
                _ledgers[ticket.process] = _open_ledger(fd)
        finally:
            os.close(fd)
    return _ledgers[ticket.process]


def _open_ledger(fd: int) -> tuple[_Rows, int]:
    """A descriptor that came over a socket shares its open file, and so its locks, with the exporter."""
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
    try:
        rows = _Rows(segment.Segment(own))
        return rows, rows.take_column(own)
    finally:
        os.close(own)


def _close_unclaimed() -> None:
    for exporter in (_ledgers.keys() | _descriptors.keys()) - {exporter for exporter, _ in _claims}:
        _ledgers.pop(exporter, None)
        if exporter in _descriptors:
            os.close(_descriptors.pop(exporter))


def _lock_of(column: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, column, 1, 0)


def _is_locked(fd: int, column: int) -> bool:
    return bool(_FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_GETLK, _lock_of(column)))[0] != fcntl.F_UNLCK)


def _request(ticket: Ticket, service: str, argument: str, fd: int | None) -> int:
    try:
        return watchdog.request(ticket.process, service, argument, process.timeout(), fd)[1]
    except ConnectionError as error:
        raise _gone(ticket, error) from None


def _gone(ticket: Ticket, cause: object) -> StaleHandleError:
    return StaleHandleError(f"the exporting process on {ticket.process.host} is gone ({cause})")


def _stale(ticket: Ticket) -> StaleHandleError:
    return StaleHandleError(
        f"the exporter on {ticket.process.host} has released this or closed its Group; open it before that"
    )


def _start_afresh() -> None:
    """A forked child has neither its parent's grants nor its claims."""
    global _exporter
    if not process.forked:
        _exporter = None
        _claims.clear()
        _close_unclaimed()


deferred.sweeps.append(retire)
os.register_at_fork(after_in_child=_start_afresh)
