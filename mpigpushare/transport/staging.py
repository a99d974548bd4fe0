"""Staging: memory of this rank's that its peers map, in which its arrays lie for a call if they cannot map those."""

from ..node import numa
from ..node.membership import Membership
from ..sharing import host, legacy
from ..sharing.mappings import Mappings
from ..sharing.registrations import Registration

#: The sizes that it comes in. A call takes the smallest that holds it, or else rounds of half the largest.
DEVICE_BYTES: tuple[int, ...] = (2 << 20, 8 << 20, 64 << 20)
PINNED_BYTES: tuple[int, ...] = (256 << 10, 4 << 20, 16 << 20)


class Staging:
    """Each buffer is made when a call first needs it. That of a plan is no larger than it needs to be."""

    def __init__(self, membership: Membership, mappings: Mappings, is_exact: bool = False) -> None:
        self._membership, self._mappings, self._is_exact = membership, mappings, is_exact
        self._buffers: dict[tuple[bool, int, str], Registration] = {}

    def size_for(self, nbytes: int, is_pinned: bool) -> int:
        """Return the size of the buffer for so many bytes, which is less if none holds them."""
        sizes = PINNED_BYTES if is_pinned else DEVICE_BYTES
        for size in sizes:
            if nbytes <= size:
                return nbytes if self._is_exact else size
        return sizes[-1]

    def region(self, size: int, is_pinned: bool, use: str = "") -> int:
        """Return the region of a buffer, for a call that is about to be posted."""
        if not (buffer := self._buffers.get(key := (is_pinned, size, use))):
            gpu = self._membership.need_gpu()
            memory = host.allocate(size, [numa.node_of(gpu.device)]) if is_pinned else legacy.allocate(gpu, size)
            buffer = self._buffers[key] = Registration(memory, None)
            buffer.is_staging = True
        return self._mappings.region(buffer) or self._mappings.refuse(buffer)

    def drop(self) -> None:
        while self._buffers:
            self._mappings.revoke(self._buffers.popitem()[1])
