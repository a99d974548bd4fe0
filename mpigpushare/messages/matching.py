"""Matching receives with messages, by context, source and tag, in a time that does not grow with their number."""

import collections
import itertools
from collections.abc import Iterator

from .headers import ANY_SOURCE
from .transfer import Arrival, Receive

#: A context, a tag and a source.
Envelope = tuple[int, int, int]


class Matching:
    def __init__(self) -> None:
        #: What has found no match, each in its order. The source of a receive may be any.
        self.posted: dict[Envelope, collections.deque[Receive]] = {}
        self.unexpected: dict[Envelope, collections.deque[Arrival]] = {}
        self._senders: set[int] = set()  # of those messages, so far
        self._order = itertools.count()

    def message_for(self, receive: Receive) -> Arrival | None:
        """Take the earliest message that a receive matches, or else keep the receive."""
        envelope = receive.peers.context, receive.tag, receive.rank
        if self.unexpected and (arrival := self.take(self._earliest(envelope) if receive.rank < 0 else envelope)):
            return arrival
        receive.order = next(self._order)
        self.posted.setdefault(envelope, collections.deque()).append(receive)
        return None

    def peek(self, receive: Receive) -> Arrival | None:
        """Return the earliest message that a receive would match, and leave it."""
        envelope = receive.peers.context, receive.tag, receive.rank
        arrivals = self.unexpected.get(self._earliest(envelope) if receive.rank < 0 else envelope)
        return arrivals[0] if arrivals else None

    def receive_for(self, arrival: Arrival) -> Receive | None:
        """Take the earliest receive that a message matches, or else keep the message."""
        envelope = arrival.context, arrival.tag, arrival.link.peer
        receives, for_any = self.posted.get(envelope), self.posted.get((arrival.context, arrival.tag, ANY_SOURCE))
        if for_any and (not receives or for_any[0].order < receives[0].order):
            receives, envelope = for_any, (arrival.context, arrival.tag, ANY_SOURCE)
        if not receives:
            arrival.order = next(self._order)
            self.unexpected.setdefault(envelope, collections.deque()).append(arrival)
            self._senders.add(arrival.link.peer)
            return None
        if len(receives) == 1:
            del self.posted[envelope]
        return receives.popleft()

    def take(self, envelope: Envelope) -> Arrival | None:
        """Take the earliest message with an envelope."""
        if not (arrivals := self.unexpected.get(envelope)):
            return None
        if len(arrivals) == 1:
            del self.unexpected[envelope]
        return arrivals.popleft()

    def cancel(self, receive: Receive) -> None:
        """Take back a receive that has found no match."""
        (receives := self.posted[envelope := (receive.peers.context, receive.tag, receive.rank)]).remove(receive)
        if not receives:
            del self.posted[envelope]

    def arrivals(self) -> Iterator[Arrival]:
        """Give the messages that have found no match."""
        return itertools.chain(*self.unexpected.values())

    def _earliest(self, envelope: Envelope) -> Envelope:
        """Return that of the earliest message from any source, if there is one."""
        found = self.unexpected.keys() & {(*envelope[:2], sender) for sender in self._senders}
        return min(found, key=lambda each: self.unexpected[each][0].order, default=envelope)
