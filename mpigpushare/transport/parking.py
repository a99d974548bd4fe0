"""The buffer in which a sender parks messages until their receivers have read them. It is made at first use."""

from ..node import numa
from ..node.membership import Membership
from ..sharing import host, legacy
from ..sharing.ledger import Ticket
from ..sharing.memory import HOST, Memory
from ..sharing.pairs import PairMappings
from ..sharing.pool import Runs

#: Of the two blocks for any message. Most programs need only the first.
SMALL_BYTES, BUFFER_BYTES = 2 << 20, 64 << 20
#: A third block is kept for messages whose receives are waiting, and holds two pieces.
PIECE_BYTES = 8 << 20
_ALIGNMENT = 256


class Block(Runs):
    def __init__(self, memory: Memory, ticket: Ticket) -> None:
        super().__init__(memory.size)
        self.memory, self.ticket = memory, ticket


#: A run of a block: its start and its end.
Spot = tuple[Block, int, int]


class Parking:
    def __init__(self, membership: Membership, mappings: PairMappings) -> None:
        self._membership, self._mappings = membership, mappings
        self.blocks: dict[tuple[str, int], Block] = {}  # by their kind of memory and their place in the order above

    def take(self, kind: str, nbytes: int, blocks: tuple[int, ...]) -> Spot | None:
        """Return room in the first of these blocks that has it."""
        nbytes = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        for number in blocks:
            if not (block := self.blocks.get((kind, number))):
                if nbytes > (size := (SMALL_BYTES, BUFFER_BYTES, 2 * PIECE_BYTES)[number]):
                    continue
                if kind == HOST:
                    memory = host.allocate(
                        size, [numa.node_of(gpu.device)] if (gpu := self._membership.gpu_in_use()) else ()
                    )
                else:
                    memory = legacy.allocate(self._membership.need_gpu(), size)
                block = self.blocks[kind, number] = Block(memory, self._mappings.grant(memory))
            if (start := block.take(nbytes)) is not None:
                return block, start, start + nbytes
        return None

    def take_part(self, kind: str, nbytes: int) -> Spot | None:
        """Return the longest free run of the large block, if all its runs together hold the bytes."""
        block = self.blocks.get((kind, 1))
        lengths = [end - start for start, end in block.free] if block else []
        return self.take(kind, max(lengths), (1,)) if lengths and sum(lengths) >= nbytes else None

    def trim(self) -> None:
        """Let go of the blocks in which nothing is parked."""
        for key in [key for key, block in self.blocks.items() if block.is_idle()]:
            self._mappings.revoke(self.blocks.pop(key).ticket)
