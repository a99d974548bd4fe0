"""Table: every rank's array, mapped on first use."""

import operator
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np

from .. import columns
from ..cuda import steps, streams
from ..cuda.device import Device
from ..errors import Error, UnreachableError
from ..node.membership import Membership
from . import array as arrays
from . import deferred
from .array import SharedArray
from .imports import Claim
from .offer import Offer


class Table:
    """The arrays of `Group.share`, indexed by rank. `with` closes it, and views outlive it.

    Its length is the Group's size. Iterating gives every entry, so across nodes go through `ranks` instead. Printing it
    shows each rank's host, array, GPU and route.

    Example:
        >>> with group.share({"w": group.empty(4, "int8")} if group.rank == 0 else None) as table:
        ...     table[0]["w"].shape, table[1]
        ((4,), None)
    """

    def __init__(self, membership: Membership, offers: dict[int, Offer]) -> None:
        self._membership, self._offers = membership, offers
        self._claims = {rank: list(map(Claim, offer.tickets)) for rank, offer in offers.items()}
        self._views: dict[int, Any] = {}
        self._pointers: SharedArray | None = None
        self._cleanup = deferred.Cleanup().follow(self)
        self._cleanup.callback(offers[membership.world.rank].revoke)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks on this node, whose arrays can be mapped."""
        return tuple(self._offers)

    def __len__(self) -> int:
        return self._membership.world.size

    def __iter__(self) -> Iterator[Any]:
        return (self[rank] for rank in range(len(self)))

    __contains__ = None  # it would map every entry, only to compare arrays with a rank

    def __getitem__(self, rank: int) -> Any:
        """Return what a rank has offered, mapped on first use. This rank's entry is its own memory.

        Args:
            rank: A rank of this node. Negative ones wrap.

        Returns:
            A `SharedArray`, a list or dict of them, or None.

        Raises:
            IndexError: There is no such rank.
            UnreachableError: It is on another node, or there is no route to its memory.
            Error: The table is closed.
        """
        rank = self._near(rank)
        if not self._claims:
            raise Error("this table is closed")
        if rank not in self._views:
            if (health := self._membership.control.health).dead:  # its memory may have gone with it
                health.check()
            try:
                claims = self._claims[rank]
                self._views[rank] = self._offers[rank].open(claims, [self._membership.gpu] * len(claims))
            except UnreachableError as error:
                raise UnreachableError(
                    f"rank {self._membership.world.rank} has no route to rank {rank}: {error}"
                ) from None
        return self._views[rank]

    def owner(self, rank: int) -> Device | None:
        """Return the GPU on which a rank's array lies, or None for host memory. Nothing is mapped for this."""
        return self._offers[self._near(rank)].owner

    def is_mapped(self, rank: int) -> bool:
        """Say whether a rank's entry has been mapped, without mapping it."""
        rank = self._index(rank)
        return bool(self._claims) and (rank in self._views or rank == self._membership.world.rank)

    def pointers(self) -> SharedArray:
        """Return a uint64 device array of each rank's address, for this rank's kernels.

        The address is 0 for other nodes, None and empty arrays. It is valid only in this process, even under MPS.

        Raises:
            TypeError: A rank has offered a list or a dict.
        """
        if not self._pointers:
            gpu, addresses = self._membership.need_gpu(), np.zeros(len(self), np.uint64)
            views = [self[rank] for rank in self.ranks]
            if any(isinstance(view, list | dict) for view in views):
                raise TypeError("pointers() needs one array or None from each rank, not a list or dict")
            addresses[list(self.ranks)] = [view._kernel_address() if view else 0 for view in views]
            pointers = arrays.empty(self._membership, len(self), np.uint64, "device")
            pointers._keep = pointers._keep, views
            with streams.private_stream(gpu) as stream:
                steps.copy(pointers.ptr, addresses.ctypes.data, addresses.nbytes)(stream)
                streams.synchronize(gpu, stream)
            self._pointers = pointers
        return self._pointers

    def close(self) -> None:
        """Let go of every entry. Not collective: peers keep what they have claimed."""
        self._drop()
        deferred.collect()

    def __enter__(self) -> "Table":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error:  # peers may never come, so wait for nothing
            self._drop()
        else:
            self.close()

    def __str__(self) -> str:
        membership, own = self._membership, self._membership.world.rank
        rows = [("rank", "host", "array", "GPU", f"route from rank {own}")]
        for rank, member in enumerate(membership.members):
            array, owner, route = "-", None, membership.verdicts.route(membership.members[own], member)
            if offer := self._offers.get(rank):
                array, owner = offer.label, offer.owner
                route = route if owner or rank == own else "shared host memory"
            rows.append((str(rank), member.process.host, array, str(owner or "-"), route))
        return "\n".join(columns.lines(rows))

    def _drop(self) -> None:
        self._claims, self._views, self._pointers = {}, {}, None
        self._cleanup.close()

    def _index(self, rank: int) -> int:
        if not -len(self) <= operator.index(rank) < len(self):
            raise IndexError(f"there is no rank {rank} in a Group of {len(self)}")
        return operator.index(rank) % len(self)

    def _near(self, rank: int) -> int:
        if (rank := self._index(rank)) not in self._offers:
            host = self._membership.members[rank].process.host
            raise UnreachableError(f"rank {rank} is on another node ({host}); a table reaches only table.ranks")
        return rank
