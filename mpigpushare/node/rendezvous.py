"""Processes of one user on one node find each other by a name, with no launcher and no MPI.

1. The first to come binds an abstract socket with the name, and makes a store in a file. It hands that file to the
   others while it waits for them. Nothing else passes through the socket.
2. Each appends its rank and size. All read those in one order, so they come to the same verdict.
3. The name is then free again, and the store serves as the Bootstrap.
"""

import contextlib
import errno
import hashlib
import json
import operator
import os
import secrets
import socket
from collections.abc import Callable, Sequence

from ..errors import LaunchError, MismatchError, PeerFailedError, TimeoutError, name_ranks, summarize
from . import process, store, waiting, watchdog
from .control import MAX_RANKS
from .membership import Membership, is_timeout
from .store import FileStore, StoreBootstrap

_ENTRIES = "entry/"


def connect(name: str, rank: int, size: int, timeout: float | None) -> StoreBootstrap:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    rank, size = operator.index(rank), operator.index(size)
    if not 0 <= rank < size <= MAX_RANKS:
        raise ValueError(f"size must be from 1 to {MAX_RANKS}, and rank from 0 to size - 1, not {size} and {rank}")
    if process.forked:
        raise LaunchError("a Group cannot be made after a fork from a process that has used MPI or a Group")
    timeout = timeout if is_timeout(timeout) else process.DEFAULT_TIMEOUT  # the Group says what is wrong with it
    return _Meeting(name, f"the Group {name!r}", rank, range(size)).attend(timeout, None)


def of_gpu(node: Membership, ranks: Sequence[int]) -> StoreBootstrap:
    """Join the ranks of a node that have this rank's GPU. The others take no part."""
    labels = [node.world.labels[rank] for rank in ranks]
    world_ranks: list[int | None] = [getattr(label, "world", label) for label in labels]
    world_ranks[own := ranks.index(node.world.rank)] = node.world.world_rank
    meeting = _Meeting(f"{node.key}/{ranks[0]}", "group.gpu", own, world_ranks)
    health = node.control.health

    def check() -> None:
        if gone := list(filter(health.makes_no_calls, ranks)):
            health.report_departure(gone)
        health.check()

    return meeting.attend(node.world.timeout, check)


class _Meeting:
    def __init__(self, name: str, title: str, rank: int, world_ranks: Sequence[int | None]) -> None:
        self._address = "\0mpigpushare-group-" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        self._title, self._rank, self._size, self._world_ranks = title, rank, len(world_ranks), world_ranks
        self._key = _ENTRIES + secrets.token_hex(8)
        self._socket: socket.socket | None = None
        self._store: FileStore | None = None
        self._is_host = False
        self._present = {rank}

    def attend(self, timeout: float | None, check: Callable[[], None] | None) -> StoreBootstrap:
        try:
            waiting.until(self._advance, timeout, self._awaited, check)
        except BaseException as error:
            if self._store:
                self._append(self._key + "/left", [isinstance(error, TimeoutError), summarize(error)])
            raise
        finally:
            self._hang_up()
        assert self._store
        return StoreBootstrap(self._store, "", self._rank, self._world_ranks, timeout)

    def _advance(self) -> bool:
        """Do what can be done at once, and say whether all ranks are there."""
        if not self._socket and not self._store:
            self._call()
        if self._socket and self._is_host:
            self._serve(self._socket)
        elif self._socket:
            self._fetch(self._socket)
        return bool(self._store and self._judge(self._store))

    def _call(self) -> None:
        """Take the name, or connect to the process that has it."""
        self._socket = own = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        own.setblocking(False)
        try:
            own.bind(self._address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            if own.connect_ex(self._address):  # it is not listening yet, or any more
                self._hang_up()
            elif not watchdog.is_own_user(own):
                raise LaunchError(
                    f"another user's process is connecting {self._title}. All ranks must belong to one user; if that "
                    "is another job, choose another name"
                ) from None
        else:
            own.listen(socket.SOMAXCONN)
            self._is_host = True
            self._enter(store.new_file())

    def _serve(self, listener: socket.socket) -> None:
        assert self._store
        with contextlib.suppress(BlockingIOError, ConnectionError), listener.accept()[0] as connection:
            if watchdog.is_own_user(connection):
                socket.send_fds(connection, [b"-"], [self._store.fileno()])

    def _fetch(self, connection: socket.socket) -> None:
        try:
            _, fds, flags, _ = socket.recv_fds(connection, 1, 1)
        except BlockingIOError:
            return
        except ConnectionError:  # that meeting is over
            fds, flags = [], 0
        self._hang_up()
        if flags & socket.MSG_CTRUNC:
            raise OSError("this process has run out of file descriptors; raise the limit (ulimit -n)")
        if fds:
            os.set_inheritable(fds[0], False)
            self._enter(fds[0])

    def _enter(self, fd: int) -> None:
        self._store = FileStore(fd)
        self._append(self._key, [self._rank, self._size])

    def _append(self, key: str, value: object) -> None:
        assert self._store
        self._store.set(key, json.dumps(value).encode())

    def _judge(self, entries: FileStore) -> bool:
        """Raise for the first entry that is wrong. One that comes after the Group is complete harms only itself."""
        present: dict[int, str] = {}
        for key, value in entries.under(_ENTRIES).items():
            if key.endswith("/left"):
                is_timeout_error, reason = json.loads(value)
                kind = TimeoutError if is_timeout_error else PeerFailedError
                raise kind(f"a rank has given up on {self._title}: {reason}")
            rank, size = json.loads(value)
            if size != self._size:
                raise MismatchError(
                    f"rank {self._rank} connects to {self._title} with size {self._size}, "
                    f"but rank {rank} with size {size}"
                )
            if rank in present:
                raise MismatchError(f"two processes connect to {self._title} as rank {rank}")
            present[rank] = key
            if len(present) == size:
                if present[self._rank] != self._key:
                    raise MismatchError(f"two processes connect to {self._title} as rank {self._rank}")
                return True
        self._present = set(present)
        return False

    def _awaited(self) -> str:
        missing = name_ranks(set(range(self._size)) - self._present) if self._size > 1 else "its turn"
        return f"rank {self._rank} is waiting for {missing} to connect to {self._title} on {process.me.host}"

    def _hang_up(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
