"""Whether one rank can read another's GPU memory, as those two find out. Until then data goes through the host."""

import struct

import numpy as np

from ..algorithms.choice import PINNED_STAGING_BYTES, SLOW_LINK_BYTES
from ..calls.worker import Worker
from ..cuda import steps
from ..errors import UnreachableError
from ..kernels import copies
from ..node import process
from ..settings import log
from ..sharing import imports, legacy
from ..sharing.memory import DEVICE
from ..sharing.pool import BLOCK_BYTES
from ..transport import copying, routes, slow_links
from . import headers
from .buffer import PROBE_BLOCK, Block
from .links import Link
from .unpinned import Unpinned

_PATTERN = np.frombuffer(struct.pack("16I", *range(0x5EED0000, 0x5EED0010)), np.uint8)
_has_warned = False


class Probes:
    def __init__(self, worker: Worker, unpinned: Unpinned) -> None:
        self._membership, self._counters, self._mappings = worker.membership, worker.counters, worker.mappings
        self._unpinned, self.is_strict = unpinned, worker.membership.options.strict
        self._block: Block | None = None
        self._faults: dict[Link, str] = {}

    def reads_gpu(self, link: Link, nbytes: int) -> bool:
        """Say whether a peer is to read a message from this rank's GPU. If that is not known yet, ask it to try."""
        if link.reads_ours is None:
            self._ask(link)
        return bool(link.reads_ours and not (nbytes > SLOW_LINK_BYTES and self._is_slow(link)))

    def on_answer(self, link: Link, works: bool) -> None:
        link.reads_ours, link.is_probed = works, False
        if works:
            routes.note_read_by(self._membership.member, self._membership.members[link.peer])

    def answer(self, link: Link) -> None:
        """Try to read a peer's GPU memory, if it has asked for that."""
        if link.has_probe:
            link.has_probe = False
            if fault := self._try(link):
                own, peer = self._membership.world.label, self._membership.world.labels[link.peer]
                self._faults[link] = f"rank {own} cannot map the device memory of rank {peer}: {fault}"
                if not self.is_strict:
                    self._warn(link)
            link.post(headers.header(headers.ROUTE, int(not fault)))

    def strict_fault(self, link: Link) -> UnreachableError | None:
        self.answer(link)
        fault = self._faults.get(link)
        return UnreachableError(f"{fault}. The Group is strict, so it takes no slower route") if fault else None

    def why_not(self, link: Link, nbytes: int) -> str:
        """Say why a GPU array has gone through host memory, unless that is the quickest."""
        if nbytes > SLOW_LINK_BYTES and self._is_slow(link):
            return "that is faster than the link between the two GPUs"
        if link.reads_ours or nbytes <= PINNED_STAGING_BYTES * self._membership.is_time_sliced:
            return ""
        return f"the receiver {'has not yet tried' if link.is_probed else 'has no'} route to this GPU"

    def close(self) -> None:
        self._block = None

    def _ask(self, link: Link) -> None:
        membership, peer = self._membership, self._membership.members[link.peer]
        lacks_gpu = not peer.device and membership.options.device is not None  # else it may have taken one since
        if link.local < 0 or lacks_gpu or membership.overrides.route == "host" or not self._counters.address:
            link.reads_ours = False
        elif link.peer == membership.world.rank or (peer.device and routes.is_read_by(membership.member, peer)):
            link.reads_ours = True
        else:
            link.tell(PROBE_BLOCK, self._own_block().ticket)
            link.post(headers.header(headers.PROBE))
            link.reads_ours, link.is_probed = False, True

    def _own_block(self) -> Block:
        """Return GPU memory that begins with the pattern, and has room after it for a peer's."""
        if not self._block:
            memory = legacy.allocate(self._membership.need_gpu(), BLOCK_BYTES)
            self._unpinned.run([steps.copy(memory.ptr, _PATTERN.ctypes.data, _PATTERN.size)])
            self._block = Block(PROBE_BLOCK, memory, self._mappings)
        return self._block

    def _try(self, link: Link) -> str | None:
        """Read the pattern with a kernel, as messages are read. An open that succeeds proves little."""
        gpu, ticket, found = self._membership.need_gpu(), link.tickets[PROBE_BLOCK], np.empty_like(_PATTERN)
        try:
            theirs = self._mappings.attach(link.local, ticket).ptr
        except UnreachableError as error:
            return str(error)
        own = self._own_block().memory.ptr + found.size
        fetch = copying.step(gpu, [copies.task(found.size, theirs, own)])
        self._unpinned.run([steps.fill(own, 0, found.size // 4), fetch, steps.copy(found.ctypes.data, own, found.size)])
        return None if np.array_equal(found, _PATTERN) else imports.explain(ticket, gpu, "reads came back wrong")

    def _warn(self, link: Link) -> None:
        """Warn of this process's first such peer, unless a collective has. Under device cgroups every peer is one."""
        global _has_warned
        route = process.me, self._membership.members[link.peer].process, DEVICE
        is_news = not _has_warned and route not in process.warned_routes
        _has_warned |= is_news
        say = log.warning if is_news else log.info
        say("%s. Its messages come through shared host memory, which is slower", self._faults[link])

    def _is_slow(self, link: Link) -> bool:
        return slow_links.is_slow(self._membership.members[link.peer].device, self._membership.member.device)
