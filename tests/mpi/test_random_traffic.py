"""Random traffic against a plain model of the matching rules."""

import itertools
import random
import time

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare.messages import buffer, outbox
from mpigpushare.node import rings
from tests.support import kits, messages, traffic
from tests.support.reference import assert_same_bits

_ARENA_BYTES = 8 << 20


class Player:
    """One rank's part of a program. Its calls and its arrays are its own random choice."""

    def __init__(self, group, kits, steps, seed):
        self.group, self.kits, self.rng = group, kits, random.Random(f"{seed} {group.rank}")
        self.model = traffic.Model(steps, group.rank)
        self.open = []  # requests, each with the array that it sends, or None
        self.received = []  # in the order posted: kit, array, tag, the message unless from any source, request
        self.arenas = {kit: [kit.put(np.zeros(_ARENA_BYTES, "u1")), self._shared(kit)] for kit in kits}
        self.used = 0

    def play(self, step):
        rank, rng = self.group.rank, self.rng
        sends = [message for message in step.messages if message.source == rank]
        receives = [(message.source, message.tag) for message in step.messages if message.dest == rank]
        if not step.ordered:
            rng.shuffle(receives)
        if step.wild:  # those that name their source come first, or their messages could be taken
            named = rng.randint(0, len(receives) // 2)
            receives[named:] = [(None, tag) for _, tag in receives[named:]]
        style = rng.choice(("exchange", "requests", "blocking", "blocking"))
        if style == "exchange":
            self._exchange(sends, receives, step)
        elif step.ordered and style == "blocking":
            self._in_order(step)
        else:
            for message in sends:
                self._send(message, blocking=False)
            for source, tag in receives:
                self._receive(source, tag, step, blocking=style == "blocking")
        rng.shuffle(self.open)
        while self.open and rng.random() < 0.7:
            self._wait()
        if self.open:
            self.open[0][0].test()

    def finish(self):
        while self.open:
            self._wait()
        for kit, out, tag, message, request in self.received:
            found = kit.get(out)
            message = message or self.model.take_any(tag, found)
            assert_same_bits(found, message.content(), str(message))
            assert request is None or request.source == message.source, str(message)
        assert self.model.left() == []

    def _in_order(self, step):
        for message in step.messages:
            if message.source == self.group.rank:
                self._send(message, blocking=message.dest != message.source and self.rng.random() < 0.8)
            if message.dest == self.group.rank:
                self._receive(message.source, message.tag, step, blocking=self.rng.random() < 0.8)

    def _exchange(self, sends, receives, step):
        xs = [self._filled(message) for message in sends]
        outs = [self._expect(source, tag, step) for source, tag in receives]
        if len(sends) == len(receives) == 1 and sends[0].tag == receives[0][1]:
            self.group.sendrecv(xs[0][1], sends[0].dest, source=receives[0][0], out=outs[0], tag=sends[0].tag)
        else:
            self.group.exchange(
                [(x, message.dest, message.tag) for (_, x), message in zip(xs, sends, strict=True)],
                [(out, *receive) for out, receive in zip(outs, receives, strict=True)],
            )
        for kit, x in xs:
            kit.write(x, 0)

    def _send(self, message, blocking):
        kit, x = self._filled(message)
        if blocking:
            self.group.send(x, message.dest, tag=message.tag)
            kit.write(x, 0)
        else:
            self.open.append((self.group.isend(x, message.dest, tag=message.tag), (kit, x)))

    def _receive(self, source, tag, step, blocking):
        out = self._expect(source, tag, step)
        if blocking:
            self.group.recv(out, source, tag=tag)
        else:
            self.received[-1][-1] = request = self.group.irecv(out, source, tag=tag)
            self.open.append((request, None))

    def _wait(self):
        request, sent = self.open.pop()
        request.wait()
        if sent:
            sent[0].write(sent[1], 0)

    def _expect(self, source, tag, step):
        message = None if source is None else self.model.take(source, tag)
        kit, out = self._array((message or step.messages[0]).nbytes)
        self.received.append([kit, out, tag, message, None])
        return out

    def _filled(self, message):
        kit, x = self._array(message.nbytes)
        kit.write(x, kit.put(message.content()))
        return kit, x

    def _array(self, nbytes):
        """Return a kit and an array of it: new or a part of a kept one, at any alignment, strided or not."""
        kit, step = self.rng.choice(self.kits), self.rng.choice((1, 1, 1, 2))
        start = self.used + self.rng.randrange(16)
        end = start + step * nbytes
        if end > _ARENA_BYTES or self.rng.random() < 0.3:
            return kit, kit.put(np.zeros(step * nbytes, "u1"))[::step]
        self.used = end
        return kit, self.rng.choice(self.arenas[kit])[start:end:step]

    def _shared(self, kit):
        return kit.wrap(self.group.empty(_ARENA_BYTES, "u1", memory=None if kit.on_gpu else "host"))


def play(kit, seed, steps, thresholds):
    sizes = [0, 1, 7, 100, *(threshold + more for threshold in thresholds for more in (-1, 0, 1))]
    with mgs.Group(timeout=60) as group:
        program = traffic.program(seed, group.size, steps, sizes)
        player = Player(group, [kit, kit, kits.by_name("numpy")], program, seed)
        for number, step in enumerate(program):
            player.play(step)
            if number % 10 == 9:
                assert group.allreduce(np.ones(1)) == group.size
        player.finish()


@pytest.mark.parametrize(("seed", "ring_bytes"), [(0, rings.RING_BYTES), (1, 1024)])
def test_with_a_buffer_and_a_ring_that_are_often_full(kit, world, monkeypatch, seed, ring_bytes):
    messages.shrink(monkeypatch)
    monkeypatch.setattr(rings, "RING_BYTES", ring_bytes)
    play(kit, seed, 100 if world.real else 25, messages.SHRUNK.values())


def test_with_the_real_thresholds(kit):
    play(kit, 2, 4, [buffer.SMALL_BYTES, outbox.PINNED_STAGING_BYTES])


@pytest.mark.gpu
def test_exchanges_that_repeat_among_other_calls(group, kit, world, seed=0):
    """Each rank sends 0, 1, 2 and so on to the next. Whatever the calls, the receives must get them in that order."""
    (before, after), shared, own = messages.neighbours(group), random.Random(seed), random.Random(f"{group.rank}")
    steps, length = 600 if world.real else 80, 1000
    kept = [[messages.blank(kit, step * length)[::step] for _ in range(4)] for step in (1, 2)]
    log, sent, logged = messages.blank(kit, (2 * steps, length)), itertools.count(), itertools.count()
    returns, sides, ahead = messages.blank(kit, (steps, length)), [kit.new_stream() for _ in range(2)], None

    def numbered(x):
        kit.write(x, next(sent))
        return x

    kit.synchronize()
    for number in range(steps):
        event = shared.choice(("ahead", "irecv", "irecv", "late", "requests", "new", "trim", "switch", *[""] * 24))
        culprit, early = shared.randrange(group.size), None
        if event == "trim":
            group.trim()
        elif event == "switch" and own.random() < 0.5:
            kit.synchronize(sides[0])
            kept.reverse(), sides.reverse()
        with kit.use(sides[0]):
            x, out, back, returned = kept[0]
            if event == "ahead" and ahead is None:  # until an irecv catches up, each receive gets the send before
                ahead = culprit
                if group.rank == ahead:
                    group.send(numbered(x), after)
            elif event == "irecv" and ahead is not None:
                early, ahead = group.irecv(log[next(logged)], before) if before == ahead else None, None
            elif event == "late" and group.rank == culprit:
                own.choice((time.sleep, kit.delay))(0.003)
            elif event == "new" and group.rank == culprit:
                kept[0][1] = out = messages.blank(kit, length)
            kit.write(back, number)
            sends, receives = [(numbered(x), after, 0), (back, before, 1)], [(out, before, 0), (returned, after, 1)]
            if event == "requests" and group.rank == culprit:
                requests = [group.isend(array, rank, tag=tag) for array, rank, tag in sends]
                for request in requests + [group.irecv(array, rank, tag=tag) for array, rank, tag in receives]:
                    request.wait()
            else:
                group.exchange(sends, receives)
            kit.write(log[next(logged)], out)
            kit.write(returns[number], returned)
            if early:
                early.wait()
    with kit.use(sides[0]):
        if before == ahead:
            group.recv(log[next(logged)], before)
        count = next(logged)
        assert (kit.get(log[:count]) == np.arange(count)[:, None]).all()
        assert (kit.get(returns) == np.arange(steps)[:, None]).all()
