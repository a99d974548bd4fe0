"""One rank's rounds in a collective across nodes. A round takes work that grows at most linearly with the ranks.

What goes from one rank to one other goes straight there. Of all else one node's worth crosses, and each of a node's
ranks carries a share of it. What the nodes send each other does not depend on their routes, which may differ.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from . import on_node
from .cluster import (
    ON_CPUS,
    STAGING,
    THROUGH_HOST,
    Action,
    Cluster,
    ClusterRound,
    LocalCopy,
    NodeExchange,
    Reduction,
    Run,
    Site,
    Slot,
    StagedMessage,
    clipped,
    round_down,
)
from .moves import OUT, Counts, Kind, X

_NONE: Run = 0, 0


def rounds(
    site: Site, kind: Kind, nbytes: int, counts: Counts | None, reaches_x: bool = False
) -> Iterator[ClusterRound]:
    """Give this rank's rounds. `nbytes` is of x, or with `counts` of one row. With `reaches_x` a CPU can reduce from x.

    The `counts` of a call that scatters are this rank's own: see `ragged.settle_own`.
    """
    pattern = kind.pattern
    if pattern.prefix:
        return _scan(site, kind, nbytes)
    if pattern.reduces:
        return _reduce_scatter(site, nbytes, reaches_x) if pattern.scatters else _reduce(site, kind, nbytes, reaches_x)
    sends, receives, longest = _segments(site, kind, nbytes, counts)
    near = [sends[r] for r in site.neighbours], [receives[r] for r in site.neighbours], longest
    slots = itertools.cycle(site.slots)
    if not pattern.scatters and not pattern.gathers:
        between = _bcast(site, kind, nbytes)
        if site.route != THROUGH_HOST:  # the root's node takes it from the staging, as the others do
            return between
    elif pattern.scatters or pattern.to_root:
        between = _pairwise(site, sends, receives, slots)
    else:
        between = _allgather(site, receives, slots)
    if site.route == ON_CPUS:
        return itertools.chain(on_node.copied_on_cpus(site, kind, *near, slots), between)
    if not longest:
        return between
    # The GPUs copy while the first round is on the wire. No rank has waited for another node by then.
    first, second = next(between, ClusterRound()), next(between, ClusterRound())
    load = [*second.load, *on_node.copied_on_gpus(site, kind, *near)]
    return itertools.chain([first, second._replace(load=load)], between)


def relays(cluster: Cluster, rank: int, nbytes: int) -> tuple[list[int], list[NodeExchange]]:
    """Return how a rank that has some bytes of each rank of its node gets those of all, in steps that double the nodes.

    That is the order in which they will lie, and the exchanges.
    """
    here, nodes = cluster.node_of[rank], len(cluster.ranks_of)
    turned, exchanges = cluster.ranks_of[here:] + cluster.ranks_of[:here], []
    local, size = turned[0].index(rank), len(turned[0])
    starts = list(itertools.accumulate((len(ranks) * nbytes for ranks in turned), initial=0))
    for known in (1 << step for step in range((nodes - 1).bit_length())):
        many, givers = min(known, nodes - known), turned[known]
        receive = givers[local % len(givers)], starts[known], starts[known + many] - starts[known]
        exchanges.append(NodeExchange([(taker, 0, starts[many]) for taker in turned[-known][local::size]], [receive]))
    return [r for ranks in turned for r in ranks], exchanges


def _segments(site: Site, kind: Kind, nbytes: int, counts: Counts | None) -> tuple[list[Run], list[Run], int]:
    """Return the run of x for each rank, that of out from each, and the longest between any ranks of this node."""
    pattern, rank, size, root = kind.pattern, site.rank, site.cluster.size, kind.root
    if counts and pattern.scatters:
        starts = [row * nbytes for row in counts.starts]
        sends, receives = _between(starts[: counts.width]), _between(starts[counts.width :])
        return sends, receives, counts.longest * nbytes
    if counts:
        receives = _between([row * nbytes for row in itertools.accumulate(counts.starts[1 :: counts.width], initial=0)])
        sends, each = [(0, receives[rank][1])] * size, max(receives[r][1] for r in site.neighbours)
    else:
        each = nbytes // size if pattern.scatters else nbytes
        sends = [(r * each * pattern.scatters, each) for r in range(size)]
        receives = [(r * each * pattern.gathers, each) for r in range(size)]
    if root is None:
        return sends, receives, each
    # All ranks use one array for the root alone, and only the root uses its other one.
    towards, other = (receives, sends) if pattern.from_root else (sends, receives)
    towards[:] = [run if r == root else _NONE for r, run in enumerate(towards)]
    if rank != root:
        other[:] = [_NONE] * size
    return sends, receives, each if site.cluster.node_of[root] == site.node else 0


def _between(starts: Sequence[int]) -> list[Run]:
    return [(start, end - start) for start, end in itertools.pairwise(starts)]


def _reduce(site: Site, kind: Kind, nbytes: int, reaches_x: bool) -> Iterator[ClusterRound]:
    """Owners collect a part of every node's reduction, reduce those in node order, and deliver the result.

    Where that would save little, each node that has a result owns all of it, and nothing is delivered. Two nodes
    send as much either way, but owners halve the reducing, which counts for GPU arrays of several rounds: on
    loopback, with one H100 under MPS, 16 MiB take 5.4 against 6.0 ms.
    """
    cluster, here, window = site.cluster, site.node, site.window
    nodes = range(len(cluster.ranks_of))
    receivers = nodes if kind.root is None else (cluster.node_of[kind.root],)
    is_worth_halving = site.is_large and nbytes > window and len(receivers) > 1
    is_direct = len(nodes) * nbytes <= site.short or (len(nodes) == 2 and not is_worth_halving)
    if kind.element.kind == "c" and len(receivers) > 1:  # not all processors round a complex product alike
        is_direct = False
    runs, also = itertools.tee(clipped((0, nbytes), skip, window) for skip in range(0, nbytes, window))
    loaded = on_node.reduced(site, (_shares(site, run) for run in also), reaches_x, here in receivers)
    for (skip, length), (slot, this) in zip(runs, loaded, strict=True):
        collect, deliver, reductions = _Post(), _Post(), list[Action]()
        held, term = slot.held - site.local * site.share(length, site.size), slot.terms
        for run, holders in _cuts(site, length):
            for owner, (start, part) in [(node, run) for node in receivers] if is_direct else _parts(site, run, nodes):
                if owner != here:
                    collect.sends.append((holders[owner], held + start, part))
                    if not is_direct and here in receivers:
                        deliver.receives.append((holders[owner], held + start, part))
                    continue
                reductions.append(_reduction_of_nodes(site, holders, (held + start, part), term, collect))
                term += part * (len(nodes) - 1)
                if not is_direct:
                    deliver.sends += [(holders[node], held + start, part) for node in receivers if node != here]
        unload = on_node.spread(site, slot, length) if here in receivers else []
        if kind.root in (None, site.rank):
            unload.append(LocalCopy(length, (STAGING, slot.common), (OUT, skip)))
        yield ClusterRound(this.load, this.ready, collect.exchange(), reductions, deliver.exchange(), unload)


def _bcast(site: Site, kind: Kind, nbytes: int) -> Iterator[ClusterRound]:
    """The other nodes get a part each and deliver it to the rest, lest the root's send everything to all."""
    assert kind.root is not None
    here, sender = site.node, site.cluster.node_of[kind.root]
    others = [node for node in range(len(site.cluster.ranks_of)) if node != sender]
    is_direct = len(others) * nbytes <= site.short
    for skip, slot in zip(range(0, nbytes, site.window), itertools.cycle(site.slots)):
        length, collect, deliver = min(site.window, nbytes - skip), _Post(), _Post()
        for run, holders in _cuts(site, length):
            for owner, (start, part) in [(node, run) for node in others] if is_direct else _parts(site, run, others):
                at = slot.common + start
                if here == sender:
                    collect.sends.append((holders[owner], at, part))
                elif here == owner:
                    collect.receives.append((holders[sender], at, part))
                    deliver.sends += [(holders[node], at, part) for node in others if node != here and not is_direct]
                elif not is_direct:
                    deliver.receives.append((holders[owner], at, part))
        this = on_node.from_root(site, slot, (skip, length), kind.root) if here == sender else ClusterRound()
        unload: list[Action] = []
        if here != sender or site.route != THROUGH_HOST:
            unload += on_node.spread(site, slot, length if here != sender else 0)
            unload.append(LocalCopy(length, (STAGING, slot.common), (OUT, skip)))
        yield this._replace(collect=collect.exchange(), deliver=deliver.exchange(), unload=unload)


def _reduce_scatter(site: Site, nbytes: int, reaches_x: bool) -> Iterator[ClusterRound]:
    """A node deals the segments among its ranks, so that each has its own. They send each, reduced, to its owner."""
    cluster, size, window = site.cluster, site.size, site.segment
    each, order = nbytes // cluster.size, cluster.by_node
    firsts = list(itertools.accumulate(cluster.weights, initial=0))
    hands = [order[(firsts[site.node] + local) % size :: size] for local in range(size)]
    place = firsts[site.node] + site.local
    holders = [ranks[(place - first) % len(ranks)] for first, ranks in zip(firsts, cluster.ranks_of, strict=False)]
    skips, own = range(0, each, window), hands[site.local]
    rows = ([[(r * each + skip, min(window, each - skip)) for r in hand] for hand in hands] for skip in skips)
    for skip, (slot, this) in zip(skips, on_node.reduced(site, rows, reaches_x, False), strict=True):
        length, collect = min(window, each - skip), _Post()
        collect.sends += [(r, slot.held + index * length, length) for index, r in enumerate(own) if r != site.rank]
        result = slot.held + own.index(site.rank) * length
        reduction = _reduction_of_nodes(site, holders, (result, length), slot.terms, collect)
        yield this._replace(
            collect=collect.exchange(),
            reduction=[reduction],
            unload=[LocalCopy(length, (STAGING, result), (OUT, skip))],
        )


def _scan(site: Site, kind: Kind, nbytes: int) -> Iterator[ClusterRound]:
    """A rank's result is the reduction of the prefixes, each within its node, of every node's last rank up to it.

    In an exscan it is of the last ranks before it. One of those may be a neighbour, which `on_node.scanned` sees to.
    """
    rank, here, node_of, ranks_of = site.rank, site.node, site.cluster.node_of, site.cluster.ranks_of
    # A node gets those prefixes of other nodes that end a run of ranks and come before its own last rank.
    sources = [r for r, (node, following) in enumerate(itertools.pairwise(node_of)) if node != following]
    sources_of: list[list[int]] = [[] for _ in ranks_of]
    for source in sources:
        sources_of[node_of[source]].append(source)

    def count(node: int, end: int) -> int:
        return bisect.bisect_left(sources, end) - bisect.bisect_left(sources_of[node], end)

    is_source = rank in sources_of[here]
    takers = [node for node, ranks in enumerate(ranks_of) if is_source and node != here and rank < ranks[-1]]
    taken = [source for source in sources if node_of[source] != here and source < site.neighbours[-1]]
    exclusive = kind.pattern.exclusive
    weights = tuple(bisect.bisect(ranks, rank - exclusive) for ranks in ranks_of if ranks[0] <= rank - exclusive)
    terms = [ranks[weight - 1] for ranks, weight in zip(ranks_of, weights, strict=False)]
    # Whether what the GPUs have reduced is this rank's result already.
    is_whole = (
        len(terms) == 1 and site.size > 1 and site.route != ON_CPUS and kind.element_op != "avg" and not exclusive
    )
    window = min(round_down(site.window // len(sources)), site.piece)
    scanned = on_node.scanned(site, nbytes, window, exclusive)
    for skip, (slot, this) in zip(range(0, nbytes, window), scanned, strict=True):
        length, collect = min(window, nbytes - skip), _Post()
        for node in takers:
            run, total = (count(node, rank) * length, length), count(node, ranks_of[node][-1]) * length
            collect.sends += _to_shares(site, slot, node, run, total)
        places, unload = _from_ranks(site, slot, [(source, length) for source in taken], collect)
        places[rank], (*load, hold) = slot.held, this.load
        if exclusive and site.local:
            places[site.neighbours[site.local - 1]] = on_node.previous_prefix(site, slot)
        if is_whole and type(hold) is LocalCopy:
            load += ([hold] if takers else []) + [hold._replace(target=(OUT, skip))]
        elif not terms:
            load.append(hold)
        else:
            load.append(hold)
            unload.append(Reduction(length, [(STAGING, places[r]) for r in terms], [(STAGING, slot.terms)], weights))
            unload.append(LocalCopy(length, (STAGING, slot.terms), (OUT, skip)))
        yield ClusterRound(load, this.ready, collect.exchange(), unload=unload)


def _allgather(site: Site, segments: Sequence[Run], slots: Iterator[Slot]) -> Iterator[ClusterRound]:
    """A node takes a piece of each segment from the nodes that follow it, from as many in a round as fit."""
    ranks_of, here, nodes = site.cluster.ranks_of, site.node, len(site.cluster.ranks_of)
    for skip in range(0, max(nbytes for _, nbytes in segments), site.piece):
        runs = [clipped(segment, skip, site.piece) for segment in segments]
        loads = [sum([runs[r][1] for r in ranks]) for ranks in ranks_of]
        starts, many = list(itertools.accumulate(loads * 2, initial=0)), site.window // max(loads)
        before, own = sum([runs[r][1] for r in site.neighbours[: site.local]]), runs[site.rank][1]
        for first in range(1, nodes, many):
            shifts, slot, collect = range(first, min(first + many, nodes)), next(slots), _Post()
            for shift in shifts if own else ():
                node = (here - shift) % nodes
                start, at, end = (starts[node + each] for each in (first, shift, shifts.stop))
                collect.sends += _to_shares(site, slot, node, (at - start + before, own), end - start)
            pieces = [(r, runs[r][1]) for shift in shifts for r in ranks_of[(here + shift) % nodes]]
            places, unload = _from_ranks(site, slot, pieces, collect)
            unload += [LocalCopy(runs[r][1], (STAGING, at), (OUT, runs[r][0])) for r, at in places.items()]
            yield ClusterRound(
                [LocalCopy(own, (X, skip), (STAGING, slot.held))], collect=collect.exchange(), unload=unload
            )


def _pairwise(
    site: Site, sends: Sequence[Run], receives: Sequence[Run], slots: Iterator[Slot]
) -> Iterator[ClusterRound]:
    """Ranks swap pieces with the peers whose rank and theirs add up to 0, 1, 2 and so on, and then begin again.

    That is one order for all, so each may fill its rounds as it likes. In place, a piece leaves before it is replaced.
    """
    node_of, size, skip = site.cluster.node_of, site.cluster.size, 0
    peers = [peer for step in range(size) if node_of[peer := (step - site.rank) % size] != site.node]
    pieces: list[tuple[int, Run, Run]] = []
    sent = received = 0
    while peers := [peer for peer in peers if sends[peer][1] > skip or receives[peer][1] > skip]:
        for peer in peers:
            send, receive = clipped(sends[peer], skip, site.piece), clipped(receives[peer], skip, site.piece)
            if max(sent + send[1], received + receive[1]) > site.held_bytes:
                yield _swap(pieces, next(slots))
                pieces, sent, received = [], 0, 0
            pieces.append((peer, send, receive))
            sent, received = sent + send[1], received + receive[1]
        skip += site.piece
    if pieces:
        yield _swap(pieces, next(slots))


def _swap(pieces: Sequence[tuple[int, Run, Run]], slot: Slot) -> ClusterRound:
    load, collect, unload, held, term = [], _Post(), [], slot.held, slot.terms
    for peer, (source, sent), (target, received) in pieces:
        if sent:
            load.append(LocalCopy(sent, (X, source), (STAGING, held)))
            collect.sends.append((peer, held, sent))
        if received:
            collect.receives.append((peer, term, received))
            unload.append(LocalCopy(received, (STAGING, term), (OUT, target)))
        held, term = held + sent, term + received
    return ClusterRound(load, collect=collect.exchange(), unload=unload)


class _Post:
    """An exchange in the making."""

    def __init__(self) -> None:
        self.sends: list[StagedMessage] = []
        self.receives: list[StagedMessage] = []

    def exchange(self) -> NodeExchange:
        return NodeExchange(self.sends, self.receives)


def _to_shares(site: Site, slot: Slot, node: int, run: Run, total: int) -> Iterator[StagedMessage]:
    """Send what this rank holds to a run of another node's `common`, which gets `total` bytes in all."""
    takers, start, end = site.cluster.ranks_of[node], run[0], sum(run)
    share = site.share(total, len(takers))
    for taker in range(start // share, -(-end // share)):
        first = max(start, taker * share)
        yield takers[taker], slot.held + first - start, min(end, (taker + 1) * share) - first


def _from_ranks(
    site: Site, slot: Slot, pieces: Sequence[tuple[int, int]], collect: _Post
) -> tuple[dict[int, int], list[Action]]:
    """Receive this rank's share of `common`, which has so many bytes from each of some ranks in turn.

    Return where those will lie, and what spreads them over the node.
    """
    total, places, at = sum([nbytes for _, nbytes in pieces]), {}, slot.common
    share = site.share(total, site.size)
    low = at + site.local * share
    for rank, nbytes in pieces:
        if (first := max(at, low)) < (last := min(at + nbytes, low + share)):
            collect.receives.append((rank, first, last - first))
        places[rank], at = at, at + nbytes
    return places, on_node.spread(site, slot, total)


def _shares(site: Site, run: Run) -> on_node.RunsByRank:
    share = site.share(run[1], site.size)
    return [[clipped(run, local * share, share)] for local in range(site.size)]


def _cuts(site: Site, nbytes: int) -> Iterator[tuple[Run, list[int]]]:
    """Cut this rank's share of a window where those of other nodes end. Give each run, and who has it on each node."""
    shares = {size: site.share(nbytes, size) for size in site.cluster.node_sizes}
    start = site.local * shares[site.size]
    end = min(start + shares[site.size], nbytes)
    while start < end:
        stop = min(end, *[(start // share + 1) * share for share in shares.values()])
        yield (start, stop - start), [ranks[start // shares[len(ranks)]] for ranks in site.cluster.ranks_of]
        start = stop


def _parts(site: Site, run: Run, owners: Sequence[int]) -> list[tuple[int, Run]]:
    share = site.share(run[1], len(owners))
    return [(owner, clipped(run, skip, share)) for owner, skip in zip(owners, range(0, run[1], share), strict=False)]


def _reduction_of_nodes(site: Site, holders: Sequence[int], held: Run, term: int, collect: _Post) -> Reduction:
    """Receive from `term` on what the other nodes' holders have, and return its reduction into what this rank holds."""
    sources, (own, nbytes) = [], held
    for holder in holders:
        sources.append((STAGING, own if holder == site.rank else term))
        if holder != site.rank:
            collect.receives.append((holder, term, nbytes))
            term += nbytes
    return Reduction(nbytes, sources, [(STAGING, own)], site.cluster.weights)
