"""The eager buffer, in which a sender keeps messages until their receivers have read them. It is made at first use."""

from ..node import numa
from ..node.membership import Membership
from ..node.segment import round_up
from ..sharing import host, legacy
from ..sharing.mappings import Mappings
from ..sharing.memory import HOST, Memory
from ..sharing.pool import Runs
from ..sharing.registrations import Registration
from ..transport.counters import Counters

#: Of the two blocks for any message. Most programs need only the first.
SMALL_BYTES, BUFFER_BYTES = 2 << 20, 64 << 20
#: A third block is kept for messages whose receives are waiting, and holds two pieces.
PIECE_BYTES = 8 << 20
SMALL, LARGE, RESERVE = range(3)
#: Headers name the blocks in host memory from 1, those on the GPU after them, and then this.
PROBE_BLOCK = 7
#: Further blocks are for messages that cannot go in pieces. Those of each memory have at most so many bytes.
EXTRA_BYTES = 1 << 30

_ALIGNMENT = 256


class Block(Runs):
    def __init__(self, number: int, memory: Memory, mappings: Mappings) -> None:
        super().__init__(memory.size)
        self.number, self.memory, self.registration = number, memory, Registration(memory, None)
        self.ticket = mappings.ticket(self.registration)


#: A run of a block: its start and its end.
Spot = tuple[Block, int, int]


class Buffer:
    def __init__(self, membership: Membership, mappings: Mappings, counters: Counters) -> None:
        self._membership, self._mappings, self._counters = membership, mappings, counters
        self.blocks: dict[int, Block] = {}  # by number
        #: The spots that are free once a mark has passed.
        self.draining: list[tuple[int, Spot]] = []

    def take(self, on_gpu: bool, which: int, nbytes: int) -> Spot | None:
        """Return room in a block, if it has that."""
        nbytes = nbytes + _ALIGNMENT - 1 & -_ALIGNMENT
        block = self.blocks.get(1 + 3 * on_gpu + which) or self._add_block(on_gpu, which, nbytes)
        if not block or (start := block.take(nbytes)) is None:
            return None
        return block, start, start + nbytes

    def find_room(self, on_gpu: bool, nbytes: int, is_cleared: bool) -> Spot | None:
        """Return room for all of the bytes; or for a piece, if the rest would fit too or a receive is waiting."""
        self.reclaim()
        spot = self.take(on_gpu, SMALL, nbytes) or self.take(on_gpu, LARGE, nbytes) or self._take_part(on_gpu, nbytes)
        return spot or (self.take(on_gpu, RESERVE, min(nbytes, PIECE_BYTES)) if is_cleared else None)

    def find_whole(self, on_gpu: bool, nbytes: int, is_unbounded: bool) -> Spot | None:
        """Return room for all of the bytes, in a further block if need be."""
        self.reclaim()
        if spot := self.take(on_gpu, SMALL, nbytes) or self.take(on_gpu, LARGE, nbytes):
            return spot
        nbytes = round_up(nbytes, _ALIGNMENT)
        extras = [each for each in self.blocks.values() if each.number > PROBE_BLOCK]
        alike = [each for each in extras if (each.memory.kind != HOST) == on_gpu]
        for block in alike:
            if (start := block.take(nbytes)) is not None:
                return block, start, start + nbytes
        total = sum(each.size for each in alike)
        size = max(2 * round_up(nbytes, SMALL_BYTES), BUFFER_BYTES, total)  # so that there are few
        if (size := size if is_unbounded else min(size, EXTRA_BYTES - total)) < nbytes:
            return None
        number = PROBE_BLOCK + 1 + len(extras)
        block = self.blocks[number] = Block(number, self._allocate(on_gpu, size), self._mappings)
        return block, block.take(nbytes) or 0, nbytes

    def reclaim(self) -> None:
        """Free the room that receivers have read."""
        draining, self.draining = self.draining, []
        for entry in draining:
            mark, (block, start, end) = entry
            if self._counters.has_passed(mark):
                block.give_back(start, end)
            else:
                self.draining.append(entry)

    def trim(self) -> None:
        """Let go of the blocks in which nothing lies."""
        self.reclaim()
        for number in [number for number, block in self.blocks.items() if block.is_idle()]:
            self._mappings.revoke(self.blocks.pop(number).registration)

    def _take_part(self, on_gpu: bool, nbytes: int) -> Spot | None:
        """Return the longest free run of the large block, if all its runs together hold the bytes."""
        block = self.blocks.get(1 + 3 * on_gpu + LARGE)
        lengths = [end - start for start, end in block.free] if block else []
        return self.take(on_gpu, LARGE, max(lengths)) if lengths and sum(lengths) >= nbytes else None

    def _add_block(self, on_gpu: bool, which: int, nbytes: int) -> Block | None:
        if nbytes > (size := (SMALL_BYTES, BUFFER_BYTES, 2 * PIECE_BYTES)[which]):
            return None
        number = 1 + 3 * on_gpu + which
        return self.blocks.setdefault(number, Block(number, self._allocate(on_gpu, size), self._mappings))

    def _allocate(self, on_gpu: bool, size: int) -> Memory:
        if on_gpu:
            return legacy.allocate(self._membership.need_gpu(), size)
        return host.allocate(size, [numa.node_of(gpu.device)] if (gpu := self._membership.gpu_in_use()) else ())
