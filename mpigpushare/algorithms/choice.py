"""Who executes a call on GPUs, how the others wait, and by which kernel and grid. One answer on every rank."""

import collections
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ..settings import Overrides
from . import schedule
from .moves import Kind, Pattern
from .schedule import Executors, Pairs, Task

THREADS = 512
BLOCK_BYTES = 16 * THREADS  # what a block moves with one access a thread

#: How ranks wait in a plan: in kernels, or on their streams, for fixed executors or for the last rank to arrive.
IN_KERNEL, STREAM_FLAGS, LAST_TO_ARRIVE = "in kernels", "stream flags", "last to arrive"

# No threshold changes a result. Figures are of 4 ranks on an H100, with each side forced. The rest are estimates.

#: Up to here packets beat slices on one GPU: 16.3 against 17.4 us at that size, and 23.5 us for staged slices.
PACKETS_BYTES = 256 << 10
LINKED_PACKETS_BYTES = 64 << 10  # between GPUs their extra traffic should lose to slices sooner
#: Up to here a copy over PCIe costs less than a context switch: 284 against 998 us a call at that size.
PINNED_STAGING_BYTES = 1 << 20
ONE_SHOT_BYTES = 256 << 10  # up to here a second meeting costs more than each rank reading every x
ONE_SHOT_SLOT_BYTES = 1 << 20  # likewise, where each reads only its segments
_ONE_SHOT_TRAFFIC_BYTES = 32 << 20  # that all ranks read together
SLOW_LINK_BYTES = 1 << 20  # up to here a slow link still beats two more copies
CHAIN_CHUNK_BYTES = 16 << 20  # takes several times as long over NVLink as a launch and its barriers
_CHAIN_CHUNKS_PER_RANK = 4  # with fewer, filling and draining the chain cost what it saves
_PACKET_SCRATCH_BYTES = 8 << 20
_HOST_FLAG_BLOCKS = 32  # each block polls over PCIe, and those reads take 1 us each, one after another
_BLOCKS_PER_MULTIPROCESSOR = 1  # of a grid that waits for no other process
_MOST_ARRIVALS = 64  # the bits of a mask
_MOST_RANKS_FOR_ALL_MOVES = 8  # beyond it no rank prepares every rank's moves, whose addresses grow as the square
_NBYTES = operator.itemgetter(0)


class RankGpu(NamedTuple):
    """What the choice depends on, for one rank."""

    uuid: str
    multiprocessors: int
    users: int  # processes of the job on that GPU, in this Group or not
    mps: bool
    atomics: bool  # whether flags work in every other rank's GPU memory


class Placement(NamedTuple):
    executor_of: tuple[int, ...]  # where any rank may be the one, its own
    waiting: str
    mapped: bool  # whether any pair maps device memory; else all goes through pinned host memory
    device_flags: bool
    time_sliced: bool
    blocks: int  # the largest grid
    packet_blocks: int
    is_concurrent: bool  # whether all ranks' kernels run on one GPU at once
    gpu_of: tuple[int, ...]  # by the first rank on it
    broken: Pairs  # if `mapped`, those that are not
    slow: Pairs = frozenset()  # those for which host memory is faster

    @property
    def in_kernel(self) -> bool:
        return self.waiting == IN_KERNEL

    @property
    def pulls(self) -> bool:
        """Whether in an ordinary call each rank may work out its own result: all map all, and launches cost little."""
        return self.waiting == LAST_TO_ARRIVE

    @property
    def spans_gpus(self) -> bool:
        return any(self.gpu_of)


def users_of_gpu(known: int, started: int, visible: int, hidden: int, allotted: int) -> int:
    """Estimate a GPU's processes, of which some are `known`, when not all that were `started` on the node are.

    This one sees some GPUs, and knows of `hidden` ones. The batch system may say how many it has `allotted`.
    """
    if allotted <= visible and hidden:  # GPUs were handed out one by one, so the others will have theirs
        return known
    return max(known, -(-started // max(allotted, visible + hidden)))


def place(ranks: Sequence[RankGpu], wait: str, overrides: Overrides, broken: Pairs) -> Placement:
    """Decide what holds for all of a Group's calls."""
    size, gpus = len(ranks), [each.uuid for each in ranks]
    mapped = len(broken) < size * (size - 1) or size == 1
    links = tuple(map(gpus.index, gpus)), broken if mapped else frozenset()
    with_mps = {gpu: all(each.mps for each in ranks if each.uuid == gpu) for gpu in gpus}
    time_sliced = any(each.users > 1 and not with_mps[each.uuid] for each in ranks)
    concurrent = size > 1 and not broken and len(with_mps) == 1 and not time_sliced and overrides.executors == "auto"
    # A kernel that waits holds multiprocessors which a peer may need in order to arrive. Under MPS that goes for
    # other jobs too, of which nothing is known here.
    shared = any(each.users > 1 or each.mps for each in ranks)
    if size > 1 and (wait == "kernel" or (wait == "auto" and not shared)):
        waiting = IN_KERNEL
    else:
        waiting = LAST_TO_ARRIVE if concurrent and wait == "auto" and size <= _MOST_ARRIVALS else STREAM_FLAGS
    executors = overrides.executors if overrides.executors != "auto" else "gpu" if waiting == STREAM_FLAGS else "all"
    executor_of = tuple({"all": range(size), "gpu": map(gpus.index, gpus), "one": [0] * size}[executors])
    device_flags = not broken and overrides.flags == "auto" and all(each.atomics for each in ranks)
    if waiting != IN_KERNEL:
        blocks = _BLOCKS_PER_MULTIPROCESSOR * min(each.multiprocessors for each in ranks)
        return Placement(executor_of, waiting, mapped, device_flags, time_sliced, blocks, 0, concurrent, *links)

    # Grids that wait must all be resident at once. On a GPU of its own a rank leaves half for its other work.
    blocks = min(max(each.multiprocessors // max(each.users, 2), 1) for each in ranks)
    if not device_flags:
        blocks = min(blocks, _HOST_FLAG_BLOCKS)
    packet_bytes = min(PACKETS_BYTES, _PACKET_SCRATCH_BYTES // (4 * size))
    packet_blocks = min(blocks, packet_bytes // BLOCK_BYTES) if device_flags else 0
    return Placement(executor_of, waiting, mapped, device_flags, time_sliced, blocks, packet_blocks, concurrent, *links)


def executors_for(placement: Placement, pattern: Pattern, root: int | None) -> Executors:
    """Return who executes an ordinary call."""
    size, executor_of, gpu_of = len(placement.executor_of), placement.executor_of, placement.gpu_of
    if placement.pulls and not pattern.scatters:
        executor_of = (0,) * size
    if root is not None and not (pattern.scatters or pattern.gathers):
        # The whole array crosses the root's link anyway. A slice of its own would cross it once more for each peer.
        others = [each for each in executor_of if gpu_of[each] != gpu_of[root]]
        if len({gpu_of[each] for each in others}) > 1:
            executor_of = tuple(each if each in others else others[0] for each in executor_of)
    return Executors(executor_of, sorted(set(executor_of)))


def executors_of_plan(placement: Placement, rank: int, pattern: Pattern, root: int | None) -> tuple[str, Executors]:
    """Return how ranks wait in a plan, and who executes it."""
    size = len(placement.executor_of)
    if placement.waiting != LAST_TO_ARRIVE:
        return placement.waiting, executors_for(placement, pattern, root)
    if size <= _MOST_RANKS_FOR_ALL_MOVES or not (pattern.scatters or pattern.gathers):
        return LAST_TO_ARRIVE, schedule.anyone(rank, size)
    return STREAM_FLAGS, schedule.everyone(size)


def blocks_for(tasks: Sequence[Task], most: int) -> int:
    """Return the size of a grid that waits for no other process."""
    return max(min((sum(map(_NBYTES, tasks)) - 1) // BLOCK_BYTES + len(tasks), most), 1)


def one_shot_bytes(placement: Placement) -> int:
    """Return up to how many bytes an x that every rank reads takes the one-shot algorithm."""
    return min(ONE_SHOT_BYTES, _ONE_SHOT_TRAFFIC_BYTES // len(placement.gpu_of) ** 2)


def detours(placement: Placement, nbytes: int) -> Pairs:
    """Return the pairs between which a call goes through pinned host memory, though others do not."""
    return placement.broken | placement.slow if nbytes > SLOW_LINK_BYTES else placement.broken


def takes_stripes(placement: Placement, pattern: Pattern) -> bool:
    """Say whether an executor works on all its tasks at once. Without a switch, each peer has a link of its own."""
    return placement.spans_gpus and pattern.scatters and pattern.gathers


def takes_chain(placement: Placement, kind: Kind, nbytes: int) -> bool:
    """Say whether a scan of mapped arrays passes from rank to rank, which nearly halves the bytes on each link.

    A rank's result must then be all that the next one needs. Those of half types and averages are not.
    """
    size = len(placement.gpu_of)
    if kind.name != "scan" or nbytes < _CHAIN_CHUNKS_PER_RANK * size * CHAIN_CHUNK_BYTES:
        return False
    is_exact = kind.element_op != "avg" and not kind.element.is_half
    return (
        is_exact and placement.in_kernel and size > 2 and placement.gpu_of == placement.executor_of == (*range(size),)
    )


def packet_bytes(placement: Placement) -> int:
    """Return up to how many bytes an allreduce goes as packets."""
    return min(
        PACKETS_BYTES if placement.is_concurrent else LINKED_PACKETS_BYTES, placement.packet_blocks * BLOCK_BYTES
    )


def stages_in_host_memory(placement: Placement, nbytes: int) -> bool:
    """Say whether staging is pinned host memory. Here and below `nbytes` is the most that a rank reads or writes."""
    return not placement.mapped or (
        placement.time_sliced and not placement.in_kernel and nbytes <= PINNED_STAGING_BYTES
    )


def waiting_blocks(placement: Placement, pattern: Pattern, nbytes: int) -> int:
    """Return every rank's blocks where ranks wait in kernels."""
    slices = 1 if pattern.scatters or pattern.gathers else len(set(placement.executor_of))
    return min(-(-nbytes // (BLOCK_BYTES * slices)), placement.blocks) or 1


def task_words(pattern: Pattern, executors: Executors, arrays: int) -> int:
    """Return the most words that any executor's tasks take in a kernel's argument."""
    size = len(executors.of)
    if not (pattern.scatters or pattern.gathers):
        return arrays * (1 + 2 * size)
    homes = max(collections.Counter(executors.of).values())
    return arrays * homes * (3 * size if pattern.scatters and pattern.gathers else 2 + size)
