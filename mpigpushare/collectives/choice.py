"""Which algorithm and grid a call on GPUs takes. Pure functions, with one answer on every rank."""

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels import BLOCK_BYTES
from ..settings import Overrides
from .calls import UNSPLIT, Access
from .schedule import Accesses

# docs/performance.md says which of these were measured.
PACKETS_BYTES = 256 << 10  # up to here packets beat slices on one GPU, and staging anywhere
LINKED_PACKETS_BYTES = 64 << 10  # between GPUs their extra traffic should lose to slices of mapped arrays sooner
_PACKET_SCRATCH_BYTES = 8 << 20
PINNED_STAGING_BYTES = 1 << 20  # up to here a copy over PCIe costs less than a context switch
_HOST_FLAG_BLOCKS = 32  # each block polls over PCIe, one after another


class Seat(NamedTuple):
    """What the choice depends on, for one rank."""

    gpu: str
    multiprocessors: int
    users: int  # processes of the job on that GPU, in this Group or not
    mps: bool
    atomics: bool  # to every other rank's GPU


class Placement(NamedTuple):
    executor_of: tuple[int, ...]
    in_kernel: bool  # whether ranks wait in kernels; else their streams do
    mapped: bool  # whether device memory is mapped; else all goes through pinned host memory
    device_flags: bool
    time_sliced: bool
    blocks: int  # the largest grid
    packet_blocks: int
    shares_tiles: bool  # whether the ranks' grids run on one GPU at once, and can draw from one counter


class Choice(NamedTuple):
    algorithm: str  # packets or slices
    pinned_staging: bool
    blocks: int  # where ranks wait in the kernel
    together: bool = False  # the ranks have no fixed slices, so none finishes before the others


def place(seats: Sequence[Seat], wait: str, mapped: bool, overrides: Overrides) -> Placement:
    size, gpus = len(seats), [seat.gpu for seat in seats]
    with_mps = {gpu: all(seat.mps for seat in seats if seat.gpu == gpu) for gpu in gpus}
    time_sliced = any(seat.users > 1 and not with_mps[seat.gpu] for seat in seats)
    in_kernel = size > 1 and (wait == "kernel" or (wait == "auto" and not time_sliced))
    executors = overrides.executors if overrides.executors != "auto" else "all" if in_kernel else "gpu"
    executor_of = {"all": range(size), "gpu": map(gpus.index, gpus), "one": [0] * size}[executors]
    device_flags = mapped and overrides.flags == "auto" and all(seat.atomics for seat in seats)
    # Grids that wait must all be resident at once: at most one block a multiprocessor over a GPU's users.
    blocks = min(max(seat.multiprocessors // (seat.users if in_kernel else 1), 1) for seat in seats)
    if in_kernel and not device_flags:
        blocks = min(blocks, _HOST_FLAG_BLOCKS)
    packet_bytes = min(PACKETS_BYTES, _PACKET_SCRATCH_BYTES // (4 * size))
    packet_blocks = min(blocks, packet_bytes // BLOCK_BYTES) if in_kernel and device_flags else 0
    shares = in_kernel and device_flags and not time_sliced and len(set(gpus)) == 1 and overrides.executors == "auto"
    return Placement(tuple(executor_of), in_kernel, mapped, device_flags, time_sliced, blocks, packet_blocks, shares)


def choose(placement: Placement, name: str, nbytes: int, all_mapped: bool) -> Choice:
    """`nbytes` is the most that any rank reads or writes."""
    blocks = -(-nbytes // BLOCK_BYTES)
    if _takes_packets(placement, name, nbytes, all_mapped):
        return Choice("packets", False, blocks)
    small = placement.time_sliced and not placement.in_kernel and nbytes <= PINNED_STAGING_BYTES
    if is_one_move := name in UNSPLIT:
        blocks = -(-blocks // len(set(placement.executor_of)))
    together = placement.shares_tiles and is_one_move and all_mapped and blocks > placement.blocks
    return Choice("slices", small or not placement.mapped, max(1, min(blocks, placement.blocks)), together)


def needs_mapping(placement: Placement, rank: int, name: str, nbytes: int) -> bool:
    """Say whether a rank gains anything by letting its peers map an array."""
    alone = set(placement.executor_of) == {rank}
    return placement.mapped and not alone and not _takes_packets(placement, name, nbytes, all_mapped=True)


def via_out(placement: Placement, choice: Choice, name: str, accesses: Accesses) -> set[int]:
    """Return the ranks that copy x to out and take part in place. That is one copy, where staging takes rounds."""
    if name not in ("allreduce", "scan") or choice.algorithm != "slices" or choice.pinned_staging:
        return set()
    executors = set(placement.executor_of)

    def is_staged(rank: int, access: Access | None) -> bool:
        return access is Access.PACKED or (access is Access.PRIVATE and executors != {rank})

    return {rank for rank, (x, out) in enumerate(accesses) if is_staged(rank, x) and not is_staged(rank, out)}


def _takes_packets(placement: Placement, name: str, nbytes: int, all_mapped: bool) -> bool:
    limit = LINKED_PACKETS_BYTES if all_mapped and not placement.shares_tiles else PACKETS_BYTES
    return name == "allreduce" and 0 < nbytes <= min(limit, placement.packet_blocks * BLOCK_BYTES)
