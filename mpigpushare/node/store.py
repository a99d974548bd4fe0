"""A key-value store as the provider of a Bootstrap on one node. It needs no MPI.

A store with a port, such as PyTorch's, can be written by anyone who reaches that. So nothing from it is unpickled: it
serves only to hand out a store in a file that has no name, which the watchdog gives to the same user's processes alone.
"""

import contextlib
import fcntl
import json
import os
import secrets
import struct
from collections.abc import Sequence
from typing import Any, Protocol

from ..errors import LaunchError, name_ranks
from . import process, segment, watchdog
from .bootstrap import Bootstrap

_LENGTHS = struct.Struct("QQ")  # of a key and its value

_offered: dict[str, tuple[str, int]] = {}
watchdog.services["file"] = _offered.get


class Store(Protocol):
    def set(self, key: str, value: bytes) -> object: ...
    def check(self, keys: list[str]) -> bool: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def delete_key(self, key: str) -> object: ...


class StoreBootstrap(Bootstrap):
    """Ranks of one node, with the keys under a prefix that nothing else uses or has used."""

    medium = "the store"

    def __init__(
        self, store: Store, prefix: str, rank: int, world_ranks: Sequence[int | None], timeout: float | None
    ) -> None:
        super().__init__(rank, world_ranks, timeout)
        self._store, self._prefix, self._world_ranks = store, prefix, world_ranks
        self._rounds = self._parts = 0

    def allgather(self, data: bytes, what: str) -> bytes:
        self._rounds += 1
        keys = [self._key(self._rounds, rank) for rank in range(self.size)]
        self._store.set(keys[self.rank], data)
        self.wait(lambda: self._store.check(keys), what)
        joined = b"".join(self._store.multi_get(keys))
        if self._rounds > 1:  # a rank that has posted in this round has read the last
            self._store.delete_key(self._key(self._rounds - 1, self.rank))
        return joined

    def node(self) -> "StoreBootstrap":
        return self.duplicate()

    def duplicate(self) -> "StoreBootstrap":
        """Return a new Bootstrap of the same ranks."""
        self._parts += 1
        return self._part(range(self.size))

    def split(self, colors: Sequence[int | None], keys: Sequence[int]) -> "StoreBootstrap | None":
        self._parts += 1
        if (own := colors[self.rank]) is None:
            return None
        return self._part(sorted((rank for rank, color in enumerate(colors) if color == own), key=keys.__getitem__))

    def close(self) -> None:
        """The last round's keys stay, since another rank may not have read them."""

    def awaited(self, what: str) -> str:
        late = [
            label for rank, label in enumerate(self.labels) if not self._store.check([self._key(self._rounds, rank)])
        ]
        return f"rank {self.label} is waiting for {name_ranks(late)} to {what}" if late else super().awaited(what)

    def _part(self, ranks: Sequence[int]) -> "StoreBootstrap":
        prefix, world_ranks = f"{self._prefix}/part{self._parts}.{ranks[0]}", [self._world_ranks[r] for r in ranks]
        return StoreBootstrap(self._store, prefix, ranks.index(self.rank), world_ranks, self.timeout)

    def _key(self, round_: int, rank: int) -> str:
        return f"{self._prefix}/{round_}/{rank}"


class OpenStoreBootstrap(StoreBootstrap):
    """Over a store that others may reach. It gathers only what JSON can hold."""

    @staticmethod
    def encode(value: object) -> bytes:
        return json.dumps(value).encode()

    @staticmethod
    def decode(data: bytes) -> Any:
        return json.loads(data)

    def private(self, what: str) -> StoreBootstrap:
        """Return a Bootstrap of the same ranks, all on one node, that nobody else can reach. Collective."""
        return StoreBootstrap(FileStore(shared_file(self, what)), "", self.rank, self._world_ranks, self.timeout)


class FileStore:
    """A store in a file to which each process appends. It owns the descriptor."""

    def __init__(self, fd: int) -> None:
        self._file = os.fdopen(fd, "r+b", buffering=0)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        self._values: dict[str, bytes] = {}
        self._read = 0

    def set(self, key: str, value: bytes) -> None:
        self._file.write(_LENGTHS.pack(len(key), len(value)) + key.encode() + value)

    def check(self, keys: list[str]) -> bool:
        fd, at = self._file.fileno(), 0
        new = os.pread(fd, os.fstat(fd).st_size - self._read, self._read)
        while (start := at + _LENGTHS.size) <= len(new):
            key_length, value_length = _LENGTHS.unpack_from(new, at)
            if (end := start + key_length + value_length) > len(new):  # it is still being written
                break
            self._values[new[start : start + key_length].decode()], at = new[start + key_length : end], end
        self._read += at
        return all(key in self._values for key in keys)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self._values[key] for key in keys]

    def under(self, prefix: str) -> dict[str, bytes]:
        """Return the keys with a prefix and their values, in the order in which all processes see them."""
        self.check([])
        return {key: value for key, value in self._values.items() if key.startswith(prefix)}

    def fileno(self) -> int:
        return self._file.fileno()

    def delete_key(self, key: str) -> None:
        """A Group's few rounds are not worth deleting."""

    def __del__(self) -> None:
        self._file.close()


def new_file() -> int:
    fd = segment.memfd("mpigpushare-store")
    os.fchmod(fd, 0o600)
    return fd


def shared_file(ranks: Bootstrap, what: str) -> int:
    """Return a descriptor of one new file for the ranks of a node. Collective."""
    key, fd = secrets.token_hex(8), None
    with contextlib.ExitStack() as undo:
        try:
            if ranks.rank == 0:
                watchdog.start()
                undo.callback(os.close, fd := new_file())
                _offered[key] = "", fd
            owner, owners_key = ranks.gather((process.me, key), what)[0]
            if fd is None:
                with contextlib.suppress(ConnectionError):
                    fd = watchdog.request(process.Identity(*owner), "file", owners_key, ranks.timeout)[1]
                    undo.callback(os.close, fd)
            if not all(ranks.gather(fd is not None, what)) or fd is None:
                raise LaunchError(
                    f"a rank cannot reach rank {ranks.labels[0]}, which is on the same node. Run a node's ranks as one "
                    "user and in one network namespace"
                )
        finally:
            _offered.pop(key, None)
        undo.pop_all()
    return fd
