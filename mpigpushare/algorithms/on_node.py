"""What a node's ranks do among themselves in a call across nodes: on their GPUs, or else in their staging."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from .cluster import (
    ON_CPUS,
    ON_DEVICES,
    STAGING,
    WORK,
    Action,
    ClusterRound,
    LocalCopy,
    Meet,
    OnNode,
    Reduction,
    RoundPlace,
    Run,
    Site,
    Slot,
    clipped,
    round_down,
    round_up,
)
from .moves import OUT, Kind, X

#: For each of the node's ranks, the runs of x whose reduction it is to hold in a round.
RunsByRank = Sequence[Sequence[Run]]


def reduced(
    site: Site, windows: Iterable[RunsByRank], reaches_x: bool, joined: bool
) -> Iterator[tuple[Slot, ClusterRound]]:
    """Give rounds that leave the node's reduction of this rank's row in `held`, which they put in `common`.

    Every reduction is then in place, and a round touches little memory. With `reaches_x` a CPU can reduce from x.
    The rows are `joined` only if the node meets in every round, since a shorter last window then moves them.
    """
    slots, local, size = itertools.cycle(site.slots), site.local, site.size

    def places(rows: RunsByRank) -> tuple[Slot, int]:
        slot, pitch = next(slots), _stride(rows) if joined else site.held_bytes
        return slot._replace(held=slot.common + local * pitch, terms=site.slots[0].terms), pitch

    if size == 1:
        for rows in windows:
            slot, _ = places(rows)
            yield slot, ClusterRound(_packed(rows[0], (STAGING, slot.held)))
    elif site.route == ON_CPUS:
        for rows in windows:
            (slot, pitch), load = places(rows), []
            sources = [_inbox(slot, giver, local, pitch) for giver in range(size)]
            for taker, row in enumerate(rows):
                if taker == local and reaches_x and len(row) == 1:
                    sources[local] = X, row[0][0]
                else:
                    load += _packed(row, _inbox(slot, local, taker, pitch))
            yield slot, ClusterRound(load, [Meet(), Reduction(_length(rows[local]), sources, [(STAGING, slot.held)])])
    else:
        windows = iter(windows)
        while batch := list(itertools.islice(windows, site.batch)):
            *starts, stride = itertools.accumulate(map(_stride, batch), initial=0)
            load = []
            for taker, (start, rows) in itertools.product(range(size), zip(starts, batch, strict=True)):
                load += _packed(rows[taker], (WORK, taker * stride + start))
            load.append(OnNode("reduce_scatter", WORK, (0, size * stride), (local * stride, stride)))
            for start, rows in zip(starts, batch, strict=True):
                slot, _ = places(rows)
                load.append(LocalCopy(_length(rows[local]), (WORK, local * stride + start), (STAGING, slot.held)))
                yield slot, ClusterRound(load)
                load = []


def _inbox(slot: Slot, giver: int, taker: int, pitch: int) -> RoundPlace:
    """Return where one rank puts another's row. The next rank's goes where the reduction will be."""
    is_next = giver == (taker + 1) % len(slot.inboxes)
    return STAGING, (slot.common if is_next else slot.inboxes[giver]) + taker * pitch


def scanned(site: Site, nbytes: int, window: int, exclusive: bool) -> Iterator[tuple[Slot, ClusterRound]]:
    """Give rounds that leave in `held` the reduction of a window over the node's ranks up to this one.

    Each load ends with the copy there. With `exclusive` they also leave the `previous_prefix`.
    """
    batch = site.work_bytes // (1 + exclusive) // window * window
    for skip, slot in zip(range(0, nbytes, window), itertools.cycle(site.slots)):
        length = min(window, nbytes - skip)
        if site.size == 1:
            yield slot, ClusterRound([LocalCopy(length, (X, skip), (STAGING, slot.held))])
        elif site.route == ON_CPUS:
            share, slot = site.share(length, site.size), slot._replace(held=slot.inboxes[site.local])
            start, own = clipped((0, length), site.local * share, share)
            places = [(STAGING, inbox + start) for inbox in slot.inboxes]
            yield (
                slot,
                ClusterRound(
                    [LocalCopy(length, (X, skip), (STAGING, slot.held))],
                    [Meet(), Reduction(own, places, places), Meet()],
                ),
            )
        else:
            load: list[Action] = []
            if not skip % batch:
                run = 0, min(batch, nbytes - skip)
                load.append(LocalCopy(run[1], (X, skip), (WORK, 0)))
                load += [OnNode("exscan", WORK, run, (batch, run[1]))] * exclusive
                load.append(OnNode("scan", WORK, run, run))
            if exclusive and site.local:
                load.append(LocalCopy(length, (WORK, batch + skip % batch), (STAGING, previous_prefix(site, slot))))
            yield slot, ClusterRound([*load, LocalCopy(length, (WORK, skip % batch), (STAGING, slot.held))])


def previous_prefix(site: Site, slot: Slot) -> int:
    """Return where the staging has the reduction over the node's ranks before this one."""
    return slot.inboxes[site.local - 1] if site.route == ON_CPUS else slot.terms


def spread(site: Site, slot: Slot, nbytes: int) -> list[Action]:
    """Return what gives every rank of the node all of `common`, when each has its share."""
    if site.size == 1 or (site.route == ON_DEVICES and not nbytes):
        return []
    if site.route != ON_DEVICES:
        return [Meet()]
    share = site.share(nbytes, site.size)
    return [OnNode("allgather", STAGING, (slot.common + site.local * share, share), (slot.common, site.size * share))]


def from_root(site: Site, slot: Slot, run: Run, root: int) -> ClusterRound:
    """Return a round that gives every rank of the root's node a run of its x in `common`."""
    load: list[Action] = [LocalCopy(run[1], (X, run[0]), (STAGING, slot.common))] if root == site.rank else []
    if site.size > 1 and site.route == ON_DEVICES:
        common = slot.common, run[1]
        return ClusterRound([*load, OnNode("bcast", STAGING, common, common, site.neighbours.index(root))])
    return ClusterRound(load, [Meet()] if site.size > 1 else [])


def copied_on_cpus(
    site: Site, kind: Kind, sends: Sequence[Run], receives: Sequence[Run], longest: int, slots: Iterator[Slot]
) -> Iterator[ClusterRound]:
    """Give the rounds that copy between the node's ranks. Both sequences have a run for each of them."""
    window, scatters = min(round_down(site.window // site.size), longest), kind.pattern.scatters
    for skip in range(0, longest, window or 1):
        inboxes = next(slots).inboxes
        load = [
            LocalCopy(nbytes, (X, offset), (STAGING, inboxes[site.local] + taker * window))
            for taker, (offset, nbytes) in enumerate(_windows(sends if scatters else [max(sends)], skip, window))
        ]
        unload = [
            LocalCopy(nbytes, (STAGING, inbox + site.local * window * scatters), (OUT, offset))
            for inbox, (offset, nbytes) in zip(inboxes, _windows(receives, skip, window), strict=True)
        ]
        yield ClusterRound(load, unload=[Meet(), *unload])


def copied_on_gpus(site: Site, kind: Kind, sends: Sequence[Run], receives: Sequence[Run], longest: int) -> list[Action]:
    """Return what copies between the node's ranks. Both sequences have a run for each of them."""
    pattern, size, half = kind.pattern, site.size, round_down(site.work_bytes // 2)
    window = round_down(half // (size if pattern.scatters or pattern.gathers else 1))
    root = None if kind.root is None else site.neighbours.index(kind.root)
    actions: list[Action] = []
    for skip in range(0, longest, window):
        sent = _windows(sends if pattern.scatters else [max(sends)], skip, window)
        received, each = _windows(receives, skip, window), min(window, longest - skip)
        actions += _packed(sent, (WORK, 0))
        if pattern.ragged:
            x, out = _length(sent), _length(received)
        else:  # also of an array that this rank does not use
            x, out = each * (size if pattern.scatters else 1), each * (size if pattern.gathers else 1)
        at = half if size > 1 else 0
        if size > 1:
            counts = tuple(nbytes for _, nbytes in sent) if pattern.ragged and pattern.scatters else None
            actions.append(OnNode(kind.name, WORK, (0, x), (at, out), root, counts))
        for offset, nbytes in received:
            actions.append(LocalCopy(nbytes, (WORK, at), (OUT, offset)))
            at += nbytes
    return actions


def _packed(runs: Iterable[Run], place: RoundPlace) -> list[Action]:
    """Return the copies that put runs of x one after the other."""
    (space, at), copies = place, list[Action]()
    for offset, nbytes in runs:
        copies.append(LocalCopy(nbytes, (X, offset), (space, at)))
        at += nbytes
    return copies


def _windows(runs: Iterable[Run], skip: int, window: int) -> list[Run]:
    return [clipped(run, skip, window) for run in runs]


def _length(runs: Iterable[Run]) -> int:
    return sum([nbytes for _, nbytes in runs])


def _stride(rows: RunsByRank) -> int:
    return round_up(max(map(_length, rows)))
