"""Matching receives with messages, by context, source and tag, in a time that does not grow with their number."""

import collections
import itertools
from collections.abc import Iterator

from .headers import ANY_SOURCE
from .transfer import Arrival, Receive


class Matching:
    def __init__(self) -> None:
        #: What has found no match, each in its order: receives by context, tag and source, which may be any;
        self.posted: dict[tuple[int, int, int], collections.deque[Receive]] = {}
        #: and messages by context and tag, and then by sender.
        self.unexpected: dict[tuple[int, int], dict[int, collections.deque[Arrival]]] = {}
        self.order = itertools.count()

    def message_for(self, receive: Receive) -> Arrival | None:
        """Take the earliest message that a receive matches, or else keep the receive."""
        context, tag, source = receive.peers.context, receive.tag, receive.rank
        if senders := self.unexpected.get((context, tag)):
            if source == ANY_SOURCE:
                source = min(senders, key=lambda sender: senders[sender][0].order)
            if arrivals := senders.get(source):
                if len(arrivals) == 1:
                    del senders[source]
                    if not senders:
                        del self.unexpected[context, tag]
                return arrivals.popleft()
        receive.order = next(self.order)
        if receives := self.posted.get(key := (context, tag, source)):
            receives.append(receive)
        else:
            self.posted[key] = collections.deque((receive,))
        return None

    def receive_for(self, arrival: Arrival) -> Receive | None:
        """Take the earliest receive that a message matches, or else keep the message."""
        context, tag, sender = arrival.context, arrival.tag, arrival.link.peer
        receives, for_any = self.posted.get(key := (context, tag, sender)), self.posted.get((context, tag, ANY_SOURCE))
        if for_any and (not receives or for_any[0].order < receives[0].order):
            receives, key = for_any, (context, tag, ANY_SOURCE)
        if not receives:
            self.unexpected.setdefault((context, tag), {}).setdefault(sender, collections.deque()).append(arrival)
            return None
        if len(receives) == 1:
            del self.posted[key]
        return receives.popleft()

    def cancel(self, receive: Receive) -> None:
        """Take back a receive that has found no match."""
        (receives := self.posted[key := (receive.peers.context, receive.tag, receive.rank)]).remove(receive)
        if not receives:
            del self.posted[key]

    def arrivals(self) -> Iterator[Arrival]:
        """Give the messages that have found no match."""
        return (each for senders in self.unexpected.values() for arrivals in senders.values() for each in arrivals)
