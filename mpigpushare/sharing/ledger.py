"""Who may map what: the one lifetime mechanism behind handles, tables, events and collectives.

Each process has a ledger in shared memory. A grant is a row: its serial number while it is valid, and a
claim byte for each importing process.

  importer: set the claim, fence, read the serial; if it differs, clear the claim and give up.
  exporter: clear the serial, fence, read the claims; hold the memory until all are clear.

One of the two sees the other's store, so nothing is freed under a mapping.
"""

import collections
import fcntl
import itertools
import os
from typing import Any, NamedTuple

from ..cuda.device import Device
from ..errors import Error, StaleHandleError
from ..node import process, segment, waiting, watchdog
from ..node.process import Identity
from ..node.segment import fence
from . import deferred

MAX_GRANTS = 1 << 16
_MAX_IMPORTERS = 504
_ROW_BYTES = 8 + _MAX_IMPORTERS
_NO_CLAIMS = bytes(_MAX_IMPORTERS)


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

    def next_column(self) -> int:
        """Count one more importer, in the word after the rows. The caller holds the file's lock."""
        self._words[-1] += 1
        return self._words[-1] - 1


class _Exporter:
    def __init__(self) -> None:
        pages, self.fd = segment.create(MAX_GRANTS * _ROW_BYTES + 8, reserved=0)
        self.rows = _Rows(pages)
        self.grants: dict[int, _Grant] = {}  # by serial, revoked ones included until they are retired
        self.revoked: set[int] = set()
        self.free_rows: list[int] = []
        self.serials = itertools.count(1)
        watchdog.services.update(ledger=self._serve_ledger, memory=self._serve_memory)
        deferred.sweeps.append(self.retire)

    def _serve_ledger(self, _: str) -> tuple[str, int]:
        return "", self.fd

    def _serve_memory(self, serial: str) -> tuple[str, int] | None:
        grant = self.grants.get(int(serial)) if serial.isdecimal() else None
        return ("", grant.fd) if grant and grant.fd is not None else None

    def retire(self) -> None:
        for serial in list(self.revoked):
            if self.rows.claims(row := self.grants[serial].row).tobytes() == _NO_CLAIMS:
                fence()
                self.revoked.remove(serial)
                self.grants[serial] = _Grant(row, None, None, None)  # first: whoever finds it retired may allocate
                del self.grants[serial]
                self.free_rows.append(row)


_exporter: _Exporter | None = None
_ledgers: dict[Identity, tuple[_Rows, int]] = {}
_claims: collections.Counter[tuple[Identity, int]] = collections.Counter()


def grant(subject: object, keep: object = None, fd: int | None = None) -> tuple[int, int, int]:
    """Hold `subject` and `keep` until the grant is revoked and unclaimed. Return its row, serial and ledger's fd."""
    global _exporter
    with deferred.lock:
        _exporter = own = _exporter or _Exporter()
        if len(own.grants) >= MAX_GRANTS:
            raise Error(f"a process can share {MAX_GRANTS} arrays at once; release handles and close tables")
        row, serial = own.free_rows.pop() if own.free_rows else len(own.grants), next(own.serials)
        own.grants[serial] = _Grant(row, subject, keep, fd)
        own.rows.set_serial(row, serial)
        return row, serial, own.fd


def revoke(ticket: Ticket) -> None:
    with deferred.lock:
        if _exporter and is_own_and_valid(ticket) and not process.forked:  # a child shares its parent's ledger
            _exporter.rows.set_serial(ticket.row, 0)
            _exporter.revoked.add(ticket.serial)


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


def is_retired(ticket: Ticket) -> bool:
    return not _exporter or ticket.serial not in _exporter.grants


def has_grants() -> bool:
    return bool(_exporter and _exporter.grants)


def awaits_peers() -> bool:
    """Say whether memory is held for a grant that has been revoked."""
    return bool(_exporter and _exporter.revoked)


def held(ticket: Ticket) -> tuple[Any, object]:
    """Return the subject of a grant of this process, and what is kept with it."""
    with deferred.lock:
        if not _exporter or not is_own_and_valid(ticket):
            raise _stale(ticket)
        own = _exporter.grants[ticket.serial]
        return own.subject, own.keep


def claim(ticket: Ticket) -> None:
    """Keep the exporter from letting go until `unclaim`."""
    with deferred.lock:
        rows, column = _ledger_of(ticket)
        _claims[ticket.process, ticket.row] += 1  # an old ticket for a reused row shares its byte
        rows.claims(ticket.row)[column] = 1
        fence()
        if rows.serial(ticket.row) != ticket.serial:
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
        try:
            watchdog.Watch(ticket.process).close()
        except ConnectionError as error:
            raise _gone(ticket, error) from None


def fetch_descriptor(ticket: Ticket) -> int:
    """Return a new descriptor of a claimed grant's memory."""
    return _request(ticket, "memory", str(ticket.serial), ticket.fd)


def _ledger_of(ticket: Ticket) -> tuple[_Rows, int]:
    if ticket.process not in _ledgers:
        fd = _request(ticket, "ledger", "", ticket.ledger_fd)
        try:
            rows = _Rows(segment.Segment(fd))
            awaited = f"{process.name()} is waiting for its turn to map the memory of another"
            waiting.until(lambda: _lock(fd), process.timeout(), lambda: awaited)
            column = rows.next_column()
        finally:
            os.close(fd)  # which unlocks it
        if column >= _MAX_IMPORTERS:
            raise Error(f"at most {_MAX_IMPORTERS} processes can map the memory of one")
        _ledgers[ticket.process] = rows, column
    return _ledgers[ticket.process]


def _lock(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _request(ticket: Ticket, service: str, argument: str, fd: int | None) -> int:
    try:
        return watchdog.request(ticket.process, service, argument, process.timeout(), fd)[1]
    except ConnectionError as error:
        raise _gone(ticket, error) from None


def _gone(ticket: Ticket, cause: ConnectionError) -> StaleHandleError:
    return StaleHandleError(f"the exporting process on {ticket.process.host} is gone ({cause})")


def _stale(ticket: Ticket) -> StaleHandleError:
    return StaleHandleError(
        f"the exporter on {ticket.process.host} has released this or closed its Group; open it before that"
    )
