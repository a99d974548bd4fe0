"""A key-value store, such as PyTorch's, as the provider of a Bootstrap on one node. It needs no MPI."""

from collections.abc import Sequence
from typing import Protocol

from ..errors import name_ranks
from .bootstrap import Bootstrap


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
