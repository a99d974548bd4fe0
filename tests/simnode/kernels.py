"""The package's kernels in NumPy, all blocks of a grid in step.

Each reads its argument as the `struct Work` of its .cu file, checks every address at the launch, and
returns what the stream is to run.
"""

import ctypes
import struct
import time

import numpy as np

from . import addresses, residency
from .arithmetic import Accumulator, storage
from .copies import copies
from .state import node, poll, violation
from .stream_flags import DECIDING, RELEASE, Round

THREADS = 512
_STAMP_EVERY = 1 << 16
_ENTER, _LEAVE, _IN_PLACE = 1, 2, 64
_BATCH = 4
_CHUNK = 1 << 20
_LOOK_SECONDS = 0.002  # about the time between two looks at the clock


def _read(argument, layout, words):
    layout = f"<{layout}{words}Q"
    fields = struct.unpack(layout, ctypes.string_at(argument, struct.calcsize(layout)))
    return fields[:-words], fields[-words:]


class _Peers:
    def __init__(self, access, blocks, fields, meeting_places):
        abort, stalled, state, self.rank, self.size = fields
        if not self.rank < self.size <= min(THREADS, len(meeting_places)):
            raise violation(f"{access.what} runs as rank {self.rank} of {self.size}")
        self.abort, self.stalled = access.flags(abort, 1), access.flags(stalled, self.size, write=True)
        self.epochs, self.aborted = access.words(state, 2 * blocks, write=True, alignment=8).reshape(-1, 2).T
        self.others = [peer for peer in range(self.size) if peer != self.rank]
        places = [addresses.regions.find(address) for address in meeting_places[: self.size]]
        sharing = sum(bool(place) and place.gpu == access.gpu for place in places) if node.mps else 1
        if blocks * max(sharing, 1) > node.multiprocessors:
            violation(f"{sharing} waiting grids of {blocks} blocks need not fit on the GPU at once")

    def wait(self, peer, arrived):
        """Return False if the job was aborted first."""
        first_look = time.monotonic() + _LOOK_SECONDS

        def over():
            if arrived():
                return True
            if (waited := time.monotonic() - first_look) < 0:
                return False
            self.stalled[peer] = 1 + (int(waited * 1e9) >> 20)
            return self.abort[0]

        poll(over)
        return arrived()


def slices(variant, blocks, argument, access):
    head, words = _read(argument, "3Q2I4Q4I4H", variant.words)
    sync, state, size = head[:9], head[2], head[4]
    duties, tiles, tick, _, shift, count, sources, targets = head[9:]
    meets = duties & (_ENTER | _LEAVE)
    tasks = _unpack(variant, words[size if meets else 0 :], count, sources, targets, duties & _IN_PLACE)
    tasks = [task for task in tasks if task[0]]
    if tiles < sum(-(-task[0] >> shift) for task in tasks):
        raise violation("slices has tiles that do not cover its tasks")
    _check_races(tasks, sources)
    tasks = [_task(variant, access, task, sources) for task in tasks]
    if meets:
        peers = _Peers(access, blocks, head[:5], words)
        flags = [
            access.flags(words[r], blocks * size, write=r != peers.rank, by_kernel=True).reshape(blocks, size)
            for r in range(size)
        ]
    aborted = access.words(state, 2 * blocks if state else 0, alignment=8)[1::2]
    this = Round(access, duties, sync, draws=sync[7] and tiles > blocks)

    def run():
        this.begin()
        if duties & _ENTER:
            _meet(peers, flags)
        runs = this.executes() if duties & DECIDING else not aborted.any()
        if runs:
            for task in tasks:
                _run_task(variant, *task)
        if duties & _LEAVE and (runs or not duties & DECIDING):
            _meet(peers, flags)
        if duties & RELEASE:
            this.finish(tick)

    return residency.kernel(access.gpu, run, blocks if meets else 0)


def _unpack(variant, words, count, sources, targets, in_place):
    """Return each task as its length, its sources and its targets, in a row."""
    if in_place and (variant.copy or sources != targets):
        raise violation(f"{variant} cannot take {sources} sources and {targets} targets in place")
    width = 1 + targets + (0 if in_place else sources)
    if count * width > len(words):
        raise violation("slices has more tasks than its argument holds")
    tasks = [words[t * width : (t + 1) * width] for t in range(count)]
    return [task + task[1:] for task in tasks] if in_place else tasks


def _task(variant, access, task, sources):
    item, nbytes = storage(variant.element).itemsize, task[0]
    if nbytes % item:
        violation(f"slices would leave out the last {nbytes % item} of {nbytes} bytes")
    if not sources or (variant.copy and sources != 1) or (variant.prefix and len(task) != 1 + 2 * sources):
        raise violation(f"{variant} cannot take {sources} sources and {len(task) - 1 - sources} targets")
    views = [
        access.bytes(address, nbytes - nbytes % item, write=i >= sources, alignment=item)
        for i, address in enumerate(task[1:])
    ]
    return views[:sources], views[sources:]


def _check_races(tasks, sources):
    """Threads run in no order, so written bytes may only be shared at the same offset of one task."""
    ranges = sorted(
        (address, address + task[0], number, i >= sources)
        for number, task in enumerate(tasks)
        for i, address in enumerate(task[1:])
    )
    earlier = []
    for start, end, number, writes in ranges:
        earlier = [other for other in earlier if other[1] > start]
        if any((writes or other[3]) and (other[0], other[2]) != (start, number) for other in earlier):
            violation(f"slices races with itself on {start:#x}")
            return
        earlier.append((start, end, number, writes))


def _run_task(variant, sources, targets):
    for start in range(0, sources[0].size, _CHUNK):
        part = slice(start, start + _CHUNK)
        if variant.copy:
            result = sources[0][part]
        else:
            total = Accumulator(variant.element, variant.operation)
            for base in range(0, len(sources), _BATCH):
                terms = [source[part].copy() for source in sources[base : base + _BATCH]]
                for i, term in enumerate(terms, base):
                    total.add(term)
                    if variant.prefix:
                        targets[i][part] = total.result()
            if variant.prefix:
                continue
            result = total.result()
        for target in targets:
            target[part] = result


def _meet(peers, flags):
    live = np.flatnonzero(peers.aborted == 0)
    if not live.size:
        return
    peers.epochs[live] += 1
    epochs, mine = peers.epochs[live], flags[peers.rank]
    for peer in peers.others:
        flags[peer][live, peers.rank] = epochs
    for peer in peers.others:

        def met(peer=peer):
            return (mine[live, peer] - epochs).view(np.int32) >= 0

        if not peers.wait(peer, lambda met=met: met().all()):
            peers.aborted[live[~met()]] = 1


def packets(variant, blocks, argument, access):
    head, words = _read(argument, "3Q2I2Q2I", variant.words)
    x, out, count, capacity = head[5:]
    item, threads = storage(variant.element).itemsize, blocks * THREADS
    nbytes = count * item
    busy = -(-nbytes // 16)
    if not busy <= threads <= capacity:
        raise violation(f"packets runs {threads} threads for {busy} vectors, with slots for {capacity}")
    if x != out and abs(x - out) < nbytes:
        violation("packets has an x and an out that overlap")
    peers = _Peers(access, blocks, head[:5], words)
    rank, size = peers.rank, peers.size
    x, out = access.bytes(x, nbytes, alignment=item), access.bytes(out, nbytes, write=True, alignment=item)
    scratch = [  # by receiver, then by parity, sender, pair, thread and packet
        access.flags(words[r], 16 * size * capacity, write=r != rank, alignment=16, by_kernel=True)
        .view(np.uint64)
        .reshape(2, size, 2, capacity, 2)
        for r in range(size)
    ]
    working, idle = np.arange(busy), np.arange(busy, threads)

    def run():
        if peers.aborted.any():
            return
        next_epochs = peers.epochs + np.uint32(1)
        epochs = np.repeat(next_epochs, THREADS).astype(np.uint64)[:, None, None]
        parity, stamps = (epochs.ravel() & 1).astype(np.intp), epochs << 32
        mine = np.zeros(16 * busy, np.uint8)
        mine[:nbytes] = x
        due = idle[epochs.ravel()[busy:] % _STAMP_EVERY < 2]
        for sender in range(size):
            scratch[rank][parity[due], sender, :, due] = stamps[due]
        sent = stamps[:busy] | mine.view(np.uint32).reshape(busy, 2, 2)
        for peer in peers.others:
            scratch[peer][parity[:busy], rank, :, working] = sent
        total, complete = Accumulator(variant.element, variant.operation), True
        for sender in range(size):

            def slots(sender=sender):
                return scratch[rank][parity[:busy], sender, :, working]

            def arrived(slots=slots):
                return (slots() >> 32 == epochs[:busy]).all()

            if sender == rank:
                total.add(mine)
            elif complete := peers.wait(sender, arrived):
                total.add(slots().astype(np.uint32).reshape(-1).view(np.uint8))
            else:
                break
        if complete:
            out[:] = total.result()[:nbytes]
        peers.epochs[:], peers.aborted[: -(-busy // THREADS)] = next_epochs, not complete

    return residency.kernel(access.gpu, run, blocks)


BY_NAME = {"slices": slices, "packets": packets, "copies": copies}
