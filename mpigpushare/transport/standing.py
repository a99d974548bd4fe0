"""The shortcut for an exchange that repeats on kept GPU arrays: two ranks that are both at one run it as a plan does.

Once they know each other's sides (sides.py), they agree on each call without notes:
  1. Each posts a token: its call's number, the bytes that have passed through their two rings, and their rounds so far.
     It posts none if an earlier message or receive would match first.
  2. It fences, and reads the other's. If the counts are equal, both have read all notes, and so know the same pairings.
     If the two calls are one, the round is agreed.
  3. If the peer is late, or notes have come, the rank marks its token DOUBTED, fences, and reads once more. It clears
     the token only if the peer has none that would agree, doubted or not. A DOUBTED token is never agreed with.
Tokens lie in two slots, by the round's parity. Whatever is not agreed goes as ordinary messages.
"""

import time
from collections.abc import Collection, Iterable

from ..node.membership import Membership
from ..node.segment import fence
from . import replay
from .links import Link
from .messages import Messages
from .sides import NUMBERS, Pairing, Peer, Standing
from .stream_order import StreamOrder

PATIENCE = 0.001  # seconds for which a rank waits for a peer's token
_MOST_PROGRAMS = 16  # of one call
_ROUNDS, _DOUBTED = 64, 1 << 62
_SPINS = range(100)


class Standings:
    def __init__(self, membership: Membership, order: StreamOrder, messages: Messages) -> None:
        self._membership, self._order, self._messages = membership, order, messages
        self._sides, self._inbox, self._rings = messages.sides, messages.inbox, membership.control.rings

    def run(self, own: Standing, stream: int) -> Collection[int]:
        """Queue the messages with the peers that are there. Return the ranks of the others."""
        sides, inbox = self._sides, self._inbox
        if own.version != sides.version:
            with self._messages.context():
                sides.update(own)
        agreed: dict[Peer, Pairing | None] = own.unagreed.copy()
        is_first = not inbox.posted or own.keys.isdisjoint(inbox.posted)
        if is_first and (posted := self._post(own, own.pairings)):
            for _ in _SPINS:
                if not (posted := self._read(own, posted, agreed)):
                    break
            else:
                self._wait(own, posted, agreed)
        if inbox.unexpected and self._is_preceded(own, self._messages.links[self._membership.world.rank]):
            is_first = False
        if is_first and (program := own.programs.get(tuple(agreed.values()))):
            self._order.run_messages(program, stream)
            return ()
        return self._run_anew(own, agreed, is_first, stream)

    def _run_anew(
        self, own: Standing, agreed: dict[Peer, Pairing | None], with_itself: bool, stream: int
    ) -> Collection[int]:
        pairings = tuple(filter(None, agreed.values()))
        if len(pairings) < len(agreed) or not with_itself:
            if pairings:
                self._order.run_messages(self._sides.program(pairings, []), stream)
            return {self._membership.world.rank, *(peer.link.peer for peer, pairing in agreed.items() if not pairing)}
        program = replay.as_graph(self._membership.need_gpu(), self._sides.program(pairings, own.own_moves))
        if all(pairing in own.pairings.get(peer, {}).values() for peer, pairing in agreed.items()):  # none is retired
            if len(own.programs) >= _MOST_PROGRAMS:
                own.programs.clear()
            own.programs[pairings] = program
        self._order.run_messages(program, stream)
        return ()

    def _is_preceded(self, own: Standing, link: Link) -> bool:
        """Say whether a message has come that one of the call's receives would match."""
        unexpected = self._inbox.unexpected
        return any(each.link is link for key in own.keys for each in unexpected.get(key, ()))

    def _post(self, own: Standing, peers: Iterable[Peer]) -> list[Peer]:
        """Step 1, and the fence. Return the peers for which there is a token."""
        posted, rings = [], self._rings
        for peer in peers:
            if peer.moves != rings.moves:
                peer.moves, peer.traffic = rings.moves, rings.traffic(peer.link.local) * _ROUNDS * NUMBERS
            if not (peer.link.backlog or (self._inbox.unexpected and self._is_preceded(own, peer.link))):
                peer.token = token = peer.traffic + peer.rounds % _ROUNDS * NUMBERS
                peer.own_tokens[peer.rounds & 1] = token + own.number
                posted.append(peer)
        fence()
        return posted

    def _read(self, own: Standing, posted: list[Peer], agreed: dict[Peer, Pairing | None]) -> list[Peer]:
        """Step 2. Return the peers that have not agreed."""
        left = []
        for peer in posted:
            if pairing := own.pairings[peer].get(peer.their_tokens[peer.rounds & 1] - peer.token):
                agreed[peer] = pairing
                peer.rounds += 1
            else:
                left.append(peer)
        return left

    def _withdraw(self, own: Standing, peer: Peer) -> bool:
        """Step 3. Say whether the token is cleared."""
        slot = peer.rounds & 1
        peer.own_tokens[slot] = peer.token + own.number | _DOUBTED
        fence()
        stays = (peer.their_tokens[slot] & ~_DOUBTED) - peer.token in own.pairings[peer]
        peer.own_tokens[slot] = peer.token + own.number if stays else 0
        return not stays

    def _wait(self, own: Standing, posted: list[Peer], agreed: dict[Peer, Pairing | None]) -> None:
        deadline, cleared = time.monotonic() + PATIENCE, list[Peer]()

        def is_settled() -> bool:
            nonlocal posted, cleared
            posted, is_late = self._read(own, posted, agreed), time.monotonic() > deadline
            if is_late or cleared or self._rings.has_news():
                cleared += [peer for peer in posted if self._withdraw(own, peer)]
                posted = [peer for peer in posted if peer not in cleared]
            if cleared and not posted and not is_late:  # notes may be read only while no token is posted
                with self._messages.context():
                    self._messages.poll()
                    self._sides.update(own)
                posted, cleared = self._post(own, [peer for peer in cleared if peer in own.pairings]), []
            return not posted

        self._membership.control.wait(is_settled, lambda: [peer.link.local for peer in posted])
