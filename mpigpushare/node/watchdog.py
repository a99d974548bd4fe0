"""The thread that serves and watches the other processes. It calls neither MPI nor CUDA.

It hands descriptors to processes of the same user over an abstract Unix socket, notices when a watched
process is gone, and gives each Group a regular look at its queued work.
"""

import contextlib
import ctypes
import errno
import os
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable

from ..errors import TimeoutError
from ..settings import log
from . import process, segment, waiting
from .process import Identity

#: Takes a request's argument, and returns a reply and a descriptor (which stays open), or None.
Service = Callable[[str], tuple[str, int] | None]
#: Returns whether it wants to be called again at once.
Look = Callable[[], bool]

_INTERVAL, _URGENT_INTERVAL = 0.1, 0.0002
_PATIENCE = 0.2  # seconds for an answer, before a segment is opened without one
_SPARES = 2
_CREDENTIALS = struct.Struct("iII")

services: dict[str, Service] = {}
looks: list[Look] = []
#: Like those, but of no Group.
chores: list[Look] = []
_selector = selectors.PollSelector()  # holds no descriptor, and shares nothing with a forked child
_listener: socket.socket | None = None
_sockets: set[socket.socket] = set()
_lock = threading.Lock()
_watches: dict[Identity, "Watch"] = {}
#: Given up to accept a connection when the process has no other descriptor, so that no peer waits for one.
_spares: list[int] = []


def start() -> None:
    """Start the thread and its listener, unless they run already."""
    global _listener
    with _lock:
        if _listener:
            return
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(_address(process.me))
            listener.listen(socket.SOMAXCONN)
            _sockets.add(listener)
            _keep_spares()
            _selector.register(listener, selectors.EVENT_READ, _accept)
            undo.callback(_selector.unregister, listener)
            threading.Thread(target=_run, name="mpigpushare-watchdog", daemon=True).start()
            undo.pop_all()
        _listener = listener


def retire() -> None:
    """Refuse further requests, and keep what peers have mapped.

    The interpreter is about to stop this thread and free every object, while peers may run on.
    """
    if _listener:
        _listener.shutdown(socket.SHUT_RDWR)  # a request is now refused, instead of never answered
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(services.copy()))  # these hold the memory that peers have mapped


def request(
    peer: Identity, service: str, argument: str, timeout: float | None, peers_fd: int | None = None
) -> tuple[str, int]:
    """Fetch a reply and a descriptor. Raise ConnectionError if the peer is gone or has no such thing.

    The peer's thread needs the GIL, which its program may hold while it waits for this process: mpi4py 4.1 does in a
    communicator's first reduction of objects. So if it is slow, a segment that it has open as `peers_fd` is opened
    directly, and there is no reply.
    """
    try:
        with _connect_in_turn(peer, timeout) as connection:
            connection.settimeout(timeout)
            connection.send(f"{service} {argument}".encode())
            if peers_fd is not None and not _is_answered_soon(connection):
                fd = segment.reopen(_credentials(connection)[0], peers_fd)
                if fd is not None:
                    return "", fd
            reply, fds, flags, _ = socket.recv_fds(connection, 256, 1)
    except socket.timeout:  # noqa: UP041 (TimeoutError is ours here)
        raise TimeoutError(
            f"a process on {peer.host} did not hand over its memory within {timeout:g} s. It may be in a call that "
            "holds Python's GIL; if that waits for this process, put a barrier before it"
        ) from None
    if flags & socket.MSG_CTRUNC:
        raise OSError("this process has run out of file descriptors; raise the limit (ulimit -n)")
    if not fds:
        raise ConnectionRefusedError(f"the process no longer offers that {service}")
    os.set_inheritable(fds[0], False)
    return reply.decode(), fds[0]


def tell(peer: Identity, service: str) -> None:
    """Have a peer run a service, if it is there and has room for the request. This waits for nothing."""
    with contextlib.suppress(OSError), _connect(peer) as connection:
        connection.send(service.encode())


class Watch:
    """A connection that stays silent until the peer's process ends."""

    def __init__(self, peer: Identity) -> None:
        self._peer, self._users = peer, 1
        self._connection = _connect(peer)
        _sockets.add(self._connection)

    @classmethod
    def of(cls, peer: Identity) -> "Watch":
        """Return the one that all Groups share."""
        with _lock:
            if peer in _watches:
                _watches[peer]._users += 1
            else:
                _watches[peer] = cls(peer)
            return _watches[peer]

    def is_gone(self) -> bool:
        try:
            return not self._connection.recv(1)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    def close(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                if _watches.get(self._peer) is self:
                    del _watches[self._peer]
                _sockets.discard(self._connection)
                self._connection.close()


def _address(peer: Identity) -> str:
    return f"\0mpigpushare-{peer.token}"


def _is_answered_soon(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(1000 * _PATIENCE))


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    """Return the other end's process, user and group. A process that this PID namespace does not show is 0."""
    return _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def is_own_user(connection: socket.socket) -> bool:
    """Ask the kernel whether the other end is this user's. An abstract socket has no file permissions."""
    return _credentials(connection)[1] == os.geteuid()


def _connect_in_turn(peer: Identity, timeout: float | None) -> socket.socket:
    """Connect, waiting for room in the peer's backlog."""
    made: list[socket.socket] = []

    def attempt() -> bool:
        with contextlib.suppress(BlockingIOError):
            made.append(_connect(peer))
        return bool(made)

    waiting.until(attempt, timeout, lambda: f"this process is waiting for a process on {peer.host} to answer")
    return made[0]


def _connect(peer: Identity) -> socket.socket:
    """Connect without waiting. Raise BlockingIOError if the peer's backlog is full."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.setblocking(False)
        connection.connect(_address(peer))
        if not is_own_user(connection):
            raise ConnectionRefusedError("the process belongs to another user")
    except BaseException:
        connection.close()
        raise
    return connection


def _keep_spares() -> None:
    with contextlib.suppress(OSError):
        while len(_spares) < _SPARES:
            _spares.append(os.eventfd(0))


def _accept(listener: socket.socket) -> None:
    try:
        connection, _ = listener.accept()
    except OSError as error:  # the peer stays queued
        log.debug("cannot accept a connection: %s", error)
        if error.errno == errno.EMFILE and _spares:
            os.close(_spares.pop())
        else:
            time.sleep(_INTERVAL / 10)
        return
    if not is_own_user(connection):
        connection.close()
        return
    _sockets.add(connection)
    _selector.register(connection, selectors.EVENT_READ, _answer)


def _answer(connection: socket.socket) -> None:
    try:
        name, _, argument = connection.recv(256).decode(errors="replace").partition(" ")
        if name in services and (found := services[name](argument)):
            socket.send_fds(connection, [found[0].encode() or b"-"], [found[1]])
    except OSError:
        pass
    except Exception:  # every deadline of queued work depends on this thread
        log.exception("the watchdog failed to answer a request")
    _selector.unregister(connection)
    _sockets.discard(connection)
    connection.close()
    _keep_spares()


def _run() -> None:
    waiting.thread.is_background, due = True, 0.0
    while True:
        for key, _ in _selector.select(max(due - time.monotonic(), 0)):
            key.data(key.fileobj)
        if time.monotonic() >= due:
            _keep_spares()
            urgent = sum(map(_give_look, looks + chores))
            due = time.monotonic() + (_URGENT_INTERVAL if urgent else _INTERVAL)


def _give_look(look: Look) -> bool:
    try:
        return look()
    except Exception:  # the other Groups still need their watchdog
        log.exception("the watchdog failed to check a Group")
        return False


def _close_in_child() -> None:
    """Close the parent's sockets. A child that kept them open would hide its parent's death."""
    global _listener, _lock, _selector
    for each in list(_sockets):
        each.close()
    _sockets.clear()
    _listener, _lock, _selector = None, threading.Lock(), selectors.PollSelector()


os.register_at_fork(after_in_child=_close_in_child)
