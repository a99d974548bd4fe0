"""A planned exchange on GPUs, with flags and scratch of its own. pair_flags.py has the protocol.

An array that the peer cannot map has a stand-in that it can, which one more launch fills before, or empties after.
"""

import collections
import contextlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..algorithms import choice
from ..algorithms.choice import Placement
from ..arrays.operand import Operand
from ..arrays.view import Layout, ndarray_at
from ..kernels import copies
from ..node import numa
from ..node.membership import Membership
from ..node.segment import round_up
from ..sharing import host, legacy
from ..sharing.ledger import Ticket
from ..sharing.mappings import Mappings
from ..sharing.memory import Memory
from ..sharing.pool import BLOCK_BYTES
from ..sharing.registrations import Registration
from ..transport import copying, scratch
from ..transport.protocols import Phase
from .pair_flags import SCRATCH_BYTES, PairFlags, PairMove, StridedPlace

_LINE = 128


class End(NamedTuple):
    """This rank's end of a message."""

    array: Operand
    peer: int
    name: Hashable  # equal at both ends
    is_send: bool
    registration: Registration | None  # None if it is not to be used where it lies


#: A rank's scratch; and by their names and sides, the grant, offset and layout of the ends that peers are to use.
_Offer = tuple[Ticket, dict[tuple[Hashable, bool], tuple[Ticket, int, Layout]]]


class Neighbours:
    """Making one is collective. Where a receiver is not to read its sender's GPU, the stand-in lies in host memory."""

    def __init__(
        self, membership: Membership, ends: Sequence[End], placement: Placement, owned: contextlib.ExitStack
    ) -> None:
        self._membership, self._gpu, control = membership, membership.need_gpu(), membership.control
        self._rank, self._ends = control.rank, [end for end in ends if end.array.nbytes]
        self._mappings = Mappings(membership)
        owned.callback(self._mappings.drop)
        self._fill: list[copies.CopyTask] = []
        self._empty: list[copies.CopyTask] = []
        self._here: dict[tuple[Hashable, bool], StridedPlace] = {}

        count = PairFlags.words(control.size)
        calls_at = round_up(4 * count, _LINE)
        page, claim = scratch.host_memory(membership, calls_at + _LINE * control.size, self._gpu, "its flags")
        #: A word for each rank, in which it counts its phases.
        self.counts = ndarray_at(page.ptr + calls_at, (control.size,), np.dtype("u8"), (_LINE,), keep=claim).data
        words = ndarray_at(page.ptr, (count,), np.dtype("u4"), keep=claim).data
        self._flags = PairFlags(membership, words, page.kernel_address())
        owned.callback(self._flags.close)
        peers = {end.peer for end in self._ends} - {self._rank}
        rank, self._placement = self._rank, placement
        mutual = (peer for peer in peers if placement.mapped and not {(rank, peer), (peer, rank)} & placement.broken)
        self._near = set(filter(self._flags.shares_gpu, mutual))
        for peer in peers:
            self._flags.add(peer)

        #: This rank's work, which can be captured.
        self.phases: list[Phase] = [[], [], []]
        offers = control.confirm(self._offer, "allocate its scratch")
        #: Whether every rank's copies fit one launch. If not, the phases are of no use.
        self.fits = all(control.confirm(lambda: self._connect(offers), "map a peer's array"))
        self.is_staged = bool(self._fill or self._empty)
        self._ends = []  # whether their arrays are held is not for it to say

    def _offer(self) -> _Offer:
        """Make stand-ins where they are needed, and grant what peers are to use."""
        places: dict[tuple[Hashable, bool], tuple[Ticket, int, Layout]] = {}
        replaced: list[tuple[End, bool, int]] = []
        used = {True: SCRATCH_BYTES, False: 0}  # on the GPU, and in host memory
        for end in self._ends:
            array, peer, name, is_send, registration = end
            self._here[name, is_send] = array.ptr, array.layout
            if (not is_send and peer not in self._near) or (peer == self._rank and registration):
                continue
            detours = choice.detours(self._placement, array.nbytes)
            mapped = self._placement.mapped and (peer, self._rank) not in detours
            ticket = self._mappings.ticket(registration) if registration and mapped else None
            if ticket and not ticket.refusal and registration and registration.memory:
                places[name, is_send] = ticket, array.ptr - registration.memory.ptr, array.layout
            else:
                replaced.append((end, mapped, used[mapped]))
                used[mapped] += round_up(array.nbytes, 256)
        self._scratch = legacy.allocate(self._gpu, round_up(used[True], BLOCK_BYTES))
        scratch.upload(self._membership, self._scratch.ptr, bytes(SCRATCH_BYTES))
        stand_ins = {True: self._scratch}
        if used[False]:
            stand_ins[False] = host.allocate(used[False], [numa.node_of(self._gpu.device)])
        tickets = {mapped: self._mappings.ticket(Registration(memory, None)) for mapped, memory in stand_ins.items()}
        for (array, _, name, is_send, _), mapped, offset in replaced:
            places[name, is_send], address = (tickets[mapped], offset, ()), self._address_in(stand_ins[mapped]) + offset
            self._here[name, is_send] = address, ()
            if is_send:
                self._fill.append(copies.task(array.nbytes, array.ptr, address, array.layout))
            else:
                self._empty.append(copies.task(array.nbytes, address, array.ptr, (), array.layout))
        return tickets[True], places

    def _connect(self, offers: Sequence[_Offer]) -> bool:
        """Map what this rank may copy, and load the kernels. Say whether that fits one launch."""
        moves: dict[int, list[PairMove]] = collections.defaultdict(list)
        for array, peer, name, is_send, _ in self._ends:
            with_peer = moves[peer]
            if is_send and peer not in self._near:
                continue
            if peer == self._rank:
                theirs = self._here[name, True]
            else:
                ticket, offset, layout = offers[peer][1][name, not is_send]
                theirs = self._address_in(self._mappings.attach(peer, ticket)) + offset, layout
            own = self._here[name, is_send]
            with_peer.append((array.nbytes, own, theirs) if is_send else (array.nbytes, theirs, own))
        if not moves:
            return True
        scratches = {peer: self._mappings.attach(peer, offers[peer][0]).ptr for peer in (self._rank, *self._near)}
        if not (between := self._flags.phases(moves, scratches)):
            return False
        fill, empty = ([copying.step(self._gpu, tasks)] if tasks else [] for tasks in (self._fill, self._empty))
        self.phases = [[*fill, *between[0]], between[1], [*between[2], *empty]]
        return True

    def _address_in(self, memory: Memory) -> int:
        host.pin(memory, self._gpu)  # unless kernels can use it already
        return memory.kernel_address()
