"""The terms of a call across nodes: which ranks share a node, where a rank's staging lies, and what a round is."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

#: Where a node's ranks pass data to each other, and where the staging that MPI reads and writes lies.
ON_CPUS = "MPI, through the CPUs"  # in the staging, which is host memory that they share
THROUGH_HOST = "MPI, through host memory"  # on their GPUs; the staging as before
ON_DEVICES = "MPI, with device pointers"  # on their GPUs, where each has a staging of its own

#: Beside X and OUT, the memory in which the node's GPUs work together, and the staging.
WORK, STAGING = 2, 3
UNIT = 16  # every element type divides it
_SLOTS = 4  # one round is loaded, one collected, one delivered, and one is still being copied out
_PARTS = 12  # of a slot for each rank, to place on NUMA nodes
_MOST_SCALES, _WORK_SCALES = 8, 16  # in multiples of a Site's scale: the largest window, and WORK

#: One of X, OUT, WORK and STAGING, and an offset in it. That of an array counts its bytes in C order.
RoundPlace = tuple[int, int]
#: An offset and a length.
Run = tuple[int, int]
#: A peer, and an offset and a length in the staging. Two ranks list those between them in one order.
StagedMessage = tuple[int, int, int]


class LocalCopy(NamedTuple):
    nbytes: int
    source: RoundPlace
    target: RoundPlace


class Reduction(NamedTuple):
    """Reduce the sources in order into a target, or with several targets the first i + 1 into target i."""

    nbytes: int
    sources: Sequence[RoundPlace]
    targets: Sequence[RoundPlace]
    weights: tuple[int, ...] = ()  # the ranks that each source stands for; none if the sources are a node's ranks


class OnNode(NamedTuple):
    """A collective of the node's GPUs, in WORK or in a staging on devices."""

    name: str
    space: int
    x: Run
    out: Run
    root: int | None = None  # among the node's ranks
    counts: tuple[int, ...] | None = None  # in bytes


class Meet(NamedTuple):
    """Wait on the CPU for the node's ranks."""


Action = LocalCopy | Reduction | OnNode | Meet


class NodeExchange(NamedTuple):
    sends: Sequence[StagedMessage] = ()
    receives: Sequence[StagedMessage] = ()


class ClusterRound(NamedTuple):
    """One rank's part in a round, in order. Each field begins when the one before it has ended, on the GPU too."""

    load: Sequence[Action] = ()
    ready: Sequence[Action] = ()
    collect: NodeExchange = NodeExchange()
    reduction: Sequence[Action] = ()
    deliver: NodeExchange = NodeExchange()
    unload: Sequence[Action] = ()


class Cluster:
    """Which ranks share a node. Nodes are numbered in the order of their first ranks."""

    def __init__(self, node_of: Sequence[int]) -> None:
        self.node_of, self.size = node_of, len(node_of)
        self.ranks_of: list[list[int]] = [[] for _ in range(max(node_of) + 1)]
        for rank, node in enumerate(node_of):
            self.ranks_of[node].append(rank)
        self.weights = tuple(map(len, self.ranks_of))
        self.node_sizes = sorted(set(self.weights))

    @functools.cached_property
    def by_node(self) -> list[int]:
        return [rank for ranks in self.ranks_of for rank in ranks]


class Slot(NamedTuple):
    """Where one round lies in the staging."""

    common: int  # what all of the node's ranks need; each receives a share of it
    held: int  # what this rank sends
    terms: int  # what it receives for itself
    inboxes: Sequence[int]  # by the node's ranks, where they work ON_CPUS


class Site:
    """One rank's place in a cluster, and the sizes of its rounds.

    All sizes follow from `scale`, a rank's share of a large window. It and `is_large` must be equal on all ranks,
    and the `route` on a node.
    """

    def __init__(self, cluster: Cluster, rank: int, route: str, scale: int, is_large: bool) -> None:
        self.cluster, self.rank, self.route, self.node = cluster, rank, route, cluster.node_of[rank]
        self.neighbours = cluster.ranks_of[self.node]
        self.local, self.size = self.neighbours.index(rank), len(self.neighbours)
        #: Whether the arrays are large, and all on GPUs.
        self.is_large = is_large
        size, nodes, largest = self.size, len(cluster.ranks_of), cluster.node_sizes[-1]
        # A window should stay in the CPUs' cache, give each GPU a long copy, and leave every rank a fair message.
        least, most = round_up(scale // 1024 or 1), _MOST_SCALES * scale
        quarters = 4 * largest if is_large else min(max(largest, 2), 8)
        wanted = max(scale * quarters // 4, 2 * cluster.size * least)
        #: The bytes that a node takes in one round.
        self.window = round_up(max(min(wanted, most), 2 * cluster.size * UNIT))
        #: No message is cut shorter.
        self.least = min(least, round_down(self.window // (2 * cluster.size)))
        #: The most that one rank sends another in a round.
        self.piece = round_down(self.window // largest)
        #: What a round of a reduce_scatter takes of each segment.
        self.segment = round_down(self.window // (cluster.size + largest))
        #: Up to this many bytes from all nodes, latency counts for more than traffic.
        self.short = self.window // 16
        #: How many rounds the GPUs reduce at once.
        self.batch = max(_WORK_SCALES * scale // self.window, 1)
        self.work_bytes = round_up(max(_WORK_SCALES * scale, self.window) + _WORK_SCALES * size * UNIT)

        self.held_bytes = held = self.share(self.window, size)
        cuts = 1 + sum(other // size + 2 for other in cluster.node_sizes if other != size)
        terms = max(held + cuts * nodes * self.least, nodes * self.segment, self.short + nodes * UNIT)
        common, inbox = size * held, size * held * (route == ON_CPUS)
        own, ranks = round_up(held + terms + inbox), 1 if route == ON_DEVICES else size
        slot = common + ranks * own
        self.staging_bytes = _SLOTS * slot
        self.slots = []
        for start in range(0, self.staging_bytes, slot):
            inboxes = range(start + common, start + slot, own)
            first = inboxes[self.local % ranks] + inbox
            self.slots.append(Slot(start, first, first + held, inboxes))

    def users(self) -> list[int]:
        """Cut a staging in host memory into equal parts, and return which of the node's ranks fills most of each."""
        common, slot = self.size * self.held_bytes, self.staging_bytes // _SLOTS
        own, parts = (slot - common) // self.size, _PARTS * self.size
        middles = [slot * (2 * part + 1) // (2 * parts) for part in range(parts)]
        return [at // self.held_bytes if at < common else (at - common) // own for at in middles] * _SLOTS

    def share(self, nbytes: int, count: int) -> int:
        """Return the length of the parts, but for the last, into which some bytes are cut for so many takers."""
        return round_up(max(-(-nbytes // count), min(nbytes, self.least), 1))


def round_up(nbytes: int) -> int:
    return -(-nbytes // UNIT) * UNIT


def round_down(nbytes: int) -> int:
    return nbytes // UNIT * UNIT


def clipped(run: Run, skip: int, most: int) -> Run:
    """Return at most so many bytes of a run, after its first few."""
    return run[0] + skip, max(min(run[1] - skip, most), 0)
