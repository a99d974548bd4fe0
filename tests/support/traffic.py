"""Random programs of messages that cannot deadlock even without a buffer, and a plain model of how they match."""

import collections
import random
from typing import NamedTuple

import numpy as np

_TAGS = (0, 0, 1, 2**63 - 1)


class Message(NamedTuple):
    serial: int
    source: int
    dest: int
    tag: int
    nbytes: int

    def content(self):
        return np.frombuffer(random.Random(self.serial).randbytes(self.nbytes), "u1")


class Step(NamedTuple):
    """Messages of which every rank posts its own before any of the next step.

    In an `ordered` step, ranks that block do so in the order listed. In the others no send blocks, so receives may come
    in any order. `wild` says that the tag is this step's alone, and that all sizes are equal, so any source will do.
    """

    messages: list[Message]
    ordered: bool
    wild: bool


def program(seed, size, steps, sizes):
    """Return the steps, which are the same on every rank."""
    rng, serials, found = random.Random(seed), iter(range(seed << 32, seed + 1 << 32)), []
    ranks = range(size)
    for number in range(steps):
        kind, hub, shift = rng.choice(("any", "any", "shift", "burst", "wild")), rng.choice(ranks), rng.choice(ranks)
        pairs = {
            "shift": [(rank, (rank + shift) % size) for rank in ranks],
            "burst": [(hub, rng.choice(ranks)) for _ in range(16)],
            "wild": [(rng.choice(ranks), hub) for _ in range(6)],
            "any": [(rng.choice(ranks), rng.choice(ranks)) for _ in range(rng.randint(1, 3 * size))],
        }[kind]
        tags = {"shift": [rng.choice(_TAGS)], "wild": [100 + number]}.get(kind, _TAGS)
        lengths = [max(rng.choice(sizes), 8)] if kind == "wild" else sizes  # 8 bytes tell the sender
        messages = [Message(next(serials), *pair, rng.choice(tags), rng.choice(lengths)) for pair in pairs]
        found.append(Step(messages, kind in ("any", "shift") and rng.random() < 0.7, kind == "wild"))
    return found


class Model:
    """The messages to one rank: a queue for each source and tag. Receives take from them in the order posted."""

    def __init__(self, steps, rank):
        self._queues = collections.defaultdict(collections.deque)
        for step in steps:
            for message in step.messages:
                if message.dest == rank:
                    self._queues[message.source, message.tag].append(message)

    def take(self, source, tag):
        """Return the message that the next receive from a source gets."""
        return self._queues[source, tag].popleft()

    def take_any(self, tag, content):
        """Return the message that a receive from any source got. It must be the first that is left of some source."""
        heads = [queue[0] for (_, each), queue in self._queues.items() if each == tag and queue]
        fitting = [head for head in heads if np.array_equal(head.content(), content)]
        assert fitting, f"a receive from any source got none of {heads}"
        return self.take(fitting[0].source, tag)

    def left(self):
        return [message for queue in self._queues.values() for message in queue]
