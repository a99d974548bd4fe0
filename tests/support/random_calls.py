"""A seeded random program of calls on Groups, with every result checked against NumPy.

All ranks of a Group draw the same calls from `script`. Each draws from `own` what the others need not know: where its
arrays lie, when it is late, and when it waits, reads and frees. The program is correct because

- every rank posts its whole part of a step before it waits for any request;
- far less than the message buffer is ever unreceived;
- an array is used on one stream only, and is left alone while its request is open;
- all plans are called by one thread on one stream, and at most two threads call at once.
"""

import collections
import contextlib
import functools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from . import kits, queues, reference

_DTYPES = ("i4", "f4", "u1")  # few, because a real GPU compiles kernels for each
_NBYTES = {0: 1, 4: 3, 400: 8, 4096: 8, 70_000: 6, 300_000: 3, 1_200_000: 2, 4_400_000: 1}  # with their weights
_TAKE_LISTS, _IN_PLACE = ("allreduce", "reduce", "bcast"), ("allreduce", "scan", "exscan", "bcast")
_RAGGED = ("allgatherv", "alltoallv")
_MOST_OPEN, _MOST_UNREAD, _MOST_PLANS = 5, 12, 3


class Arrays:
    """The arrays of one call, in one library and on one stream."""

    def __init__(self, kit, stream, own, idle):
        self.kit, self.stream, self._own, self._idle = kit, stream, own, idle
        self._borrowed = []

    def new(self, shape, dtype):
        """Return a temporary or a view of a kept array, contiguous or not."""
        size, (start, step) = math.prod(shape), self._own.choice([(0, 1), (0, 1), (0, 1), (3, 1), (1, 2)])
        length = start + step * size
        if self._own.random() < 0.3:
            whole = self.kit.xp.empty(length, dtype)
        else:
            capacity = 4 ** math.ceil(math.log(max(length, 1024), 4) + 1e-9)
            idle = self._idle[self.kit.name, self.stream.ptr, dtype, capacity]
            whole = idle.pop() if idle else self.kit.xp.empty(capacity, dtype)
            self._borrowed.append((idle, whole))
        return whole[start:length:step].reshape(shape)

    def write(self, array, values):
        self.kit.write(array, self.kit.put(values))

    def give_back(self):
        for idle, whole in self._borrowed:
            idle.append(whole)


def _length(script, dtype):
    """Return a length that has been seen before, or a new one."""
    (nbytes,) = script.choices(list(_NBYTES), _NBYTES.values())
    length = nbytes // np.dtype(dtype).itemsize
    return length if script.random() < 0.6 else script.randint(length // 2, length)


class Collective:
    """One collective's arguments. `fill` writes new inputs, and returns the results that they must give."""

    def __init__(self, script, group, arrays, *, planned):
        self._group, self._arrays = group, arrays
        self.name = name = script.choice([*reference.FIXED_SIZE, *["allreduce"] * 3, *_RAGGED * (not planned)])
        self.options = reference.options(name, script.choice(["sum", "max"]), script.randrange(group.size))
        is_list = name in _TAKE_LISTS and script.random() < 0.3
        self._dtypes = [script.choice(_DTYPES) for _ in range(script.randint(1, 4) if is_list else 1)]
        self._shapes = [self._draw_shapes(script, dtype) for dtype in self._dtypes]
        self.inputs = [
            arrays.new(shapes[group.rank], dtype) for shapes, dtype in zip(self._shapes, self._dtypes, strict=True)
        ]
        outs = self._draw_outs(script.choice(["new", "given", "in place"]))
        self.x, self.out = (self.inputs, outs) if is_list else (self.inputs[0], outs and outs[0])

    def __str__(self):
        return f"{self.name} {self.options} of {self._dtypes} {self._shapes}"

    def call(self):
        return getattr(self._group, self.name)(self.x, out=self.out, **self.options)

    def start(self):
        return [self._group.start(self.name, self.x, self.out, **self.options)]

    def finish(self, results):
        return results[0]

    def plan(self):
        return self._group.plan(self.name, self.x, out=self.out, **self.options)

    def fill(self, seed):
        expected = []
        for number, (x, shapes, dtype) in enumerate(zip(self.inputs, self._shapes, self._dtypes, strict=True)):
            values = [reference.random((seed, number, rank), shape, dtype) for rank, shape in enumerate(shapes)]
            self._arrays.write(x, values[self._group.rank])
            expected.append(self._result(values))
        return [each for each in expected if each is not None]

    def _draw_shapes(self, script, dtype):
        """Return the shape of each rank's x."""
        size, length = self._group.size, _length(script, dtype)
        if self.name == "allgatherv":
            return [(script.randint(0, length // 2), 2) for _ in range(size)]
        if self.name == "alltoallv":
            self._counts = [[script.randint(0, length // size) for _ in range(size)] for _ in range(size)]
            self.options["counts"] = self._counts[self._group.rank]
            return [(sum(counts), 2) for counts in self._counts]
        return [(size, length // size) if self.name in reference.BY_RANK else (length,)] * size

    def _draw_outs(self, kind):
        if kind == "new":
            return None
        if kind == "in place" and self.name in _IN_PLACE:
            return self.inputs
        outs = []
        for shapes, dtype in zip(self._shapes, self._dtypes, strict=True):
            if (result := self._result([np.zeros(shape, dtype) for shape in shapes])) is None:
                return None
            outs.append(self._arrays.new(result.shape, dtype))
        return outs

    def _result(self, values):
        rank = self._group.rank
        if self.name == "allgatherv":
            return np.concatenate(values)
        if self.name == "alltoallv":
            parts = (np.split(x, np.cumsum(counts))[rank] for x, counts in zip(values, self._counts, strict=True))
            return np.concatenate(list(parts))
        return reference.result(self.name, values, rank, **self.options)


Message = collections.namedtuple("Message", "number source dest tag length dtype")


class Messages:
    """Messages between any ranks, with the methods of a Collective."""

    def __init__(self, script, group, arrays, *, planned):
        self._group, self._arrays, ranks = group, arrays, range(group.size)
        self._way = "exchange" if planned else script.choice(["exchange", "exchange", "send", "sendrecv"])
        if self._way == "sendrecv" or script.random() < 0.5:
            shift, dtype = script.choice(ranks), script.choice(_DTYPES)
            kind = script.randrange(2), _length(script, dtype), dtype
            self._all = [Message(rank, rank, (rank + shift) % group.size, *kind) for rank in ranks]
        else:
            self._all = [
                Message(number, *script.choices(ranks, k=2), script.randrange(2), _length(script, dtype), dtype)
                for number, dtype in enumerate(script.choices(_DTYPES, k=script.randint(1, 2 * group.size)))
            ]
        self._sent = [each for each in self._all if each.source == group.rank]
        self._received = [each for each in self._all if each.dest == group.rank]
        self._sends = [(arrays.new((each.length,), each.dtype), each.dest, each.tag) for each in self._sent]
        self._receives = [(arrays.new((each.length,), each.dtype), each.source, each.tag) for each in self._received]
        self.inputs, self._gives_out = [x for x, _, _ in self._sends], script.random() < 0.5

    def __str__(self):
        return f"{self._way} of {self._all}"

    def call(self):
        group = self._group
        if self._way == "exchange":
            return group.exchange(self._sends, self._receives)
        if self._way == "sendrecv":
            [(x, dest, tag)], [(out, source, _)] = self._sends, self._receives
            return group.sendrecv(x, dest, source=source, out=out if self._gives_out else None, tag=tag)
        for x, dest, tag in self._sends:
            group.send(x, dest, tag=tag)
        return [group.recv(out, source, tag=tag) for out, source, tag in self._receives]

    def start(self):
        receives = [self._group.irecv(out, source, tag=tag) for out, source, tag in self._receives]
        return receives + [self._group.isend(x, dest, tag=tag) for x, dest, tag in self._sends]

    def finish(self, results):
        return results[: len(self._receives)]

    def plan(self):
        return self._group.plan_exchange(self._sends, self._receives)

    def fill(self, seed):
        def values(message):
            return reference.random((seed, message.number), (message.length,), message.dtype)

        for x, message in zip(self.inputs, self._sent, strict=True):
            self._arrays.write(x, values(message))
        return [values(message) for message in self._received]


class Caller:
    """One thread's part of the program. If it may call plans, it does so on its first stream."""

    def __init__(self, name, groups, streams, *, with_plans):
        self._name, self._groups, self._streams, self._with_plans = name, groups, streams, with_plans
        self._kit, self._own = kits.by_name("cupy"), random.Random(f"{name} on rank {groups[0].rank}")
        self._idle = collections.defaultdict(list)  # kept arrays
        self._plans = {group: [] for group in groups}
        self._open, self._unread = [], []  # functions that complete a call, and that check a result
        self._checked = 0

    def play(self, steps):
        """Return the number of results that were checked."""
        self._groups[0].device.use()
        for step in range(steps):
            self._where = f"step {step} of {self._name!r}"
            with _noting(self._where):
                self._step(random.Random(self._where))
                self._between_steps()
        self._run_some(self._open, 0)
        self._run_some(self._unread, 0)
        for plans in self._plans.values():
            for plan, _, _ in plans:
                plan.close()
        for stream in self._streams:
            stream.synchronize()
        return self._checked

    def _step(self, script):
        group = script.choice(self._groups)
        kinds = [self._blocking, self._started, *[self._planned] * self._with_plans, self._meeting]
        script.choices(kinds, [5, 5, *[3] * self._with_plans, 1])[0](script, group)

    def _blocking(self, script, group):
        with self._own.choice(self._streams) as stream:
            call, arrays = self._draw(script, group, stream)
            is_short = script.random() < 0.7
            for _ in range(1 if is_short else script.choice([3, 8])):  # arrays that come back take other routes
                expected = self._fill(script, call)
                self._check_later(self._where, call, arrays, call.call(), expected)
            arrays.give_back()

    def _started(self, script, group):
        with self._own.choice(self._streams) as stream:
            call, arrays = self._draw(script, group, stream)
            expected, where = self._fill(script, call), self._where
            requests = call.start()

        def complete():
            with stream, _noting(f"completing {where}: {call}"):
                for request in self._own.sample(requests, len(requests)):
                    if self._own.random() < 0.2:
                        request.test()
                    results[request] = request.wait()
                self._check_later(where, call, arrays, call.finish([results[each] for each in requests]), expected)
                arrays.give_back()

        results = {}
        self._open.append(complete)

    def _planned(self, script, group):
        plans = self._plans[group]
        with self._streams[0] as stream:
            if not plans or script.random() < 0.4:
                if len(plans) == _MOST_PLANS:
                    plan, _, arrays = plans.pop(0)
                    plan.close()
                    arrays.give_back()
                call, arrays = self._draw(script, group, stream, planned=True)
                plans.append((call.plan(), call, arrays))
            for plan, call, arrays in script.choices(plans, k=script.randint(1, 3)):
                expected = self._fill(script, call)
                self._check_later(self._where, call, arrays, plan(), expected)

    def _meeting(self, script, group):
        name = script.choice(["barrier", "fence"])
        with self._own.choice(self._streams):
            if self._own.random() < 0.5:  # a started call matches a blocking one
                getattr(group, name)()
            else:
                self._open.append(group.start(name).wait)

    def _draw(self, script, group, stream, planned=False):
        on_host = self._own.random() < script.choice([0] * 8 + [0.5, 1]) and not planned
        arrays = Arrays(kits.by_name("numpy") if on_host else self._kit, stream, self._own, self._idle)
        return script.choice([Collective, Collective, Messages])(script, group, arrays, planned=planned), arrays

    def _fill(self, script, call):
        """Write a call's inputs, perhaps behind a slow kernel, and perhaps come late to the call."""
        if self._own.random() < 0.15:
            self._kit.delay(self._own.choice([0.001, 0.01]))
        expected = call.fill(script.getrandbits(32))
        if self._own.random() < 0.15:
            time.sleep(self._own.choice([0.001, 0.005, 0.03]))
        return expected

    def _check_later(self, where, call, arrays, results, expected):
        """Queue copies of the results, and then spoil the inputs, as later work on the stream may."""
        results = [] if results is None else results if isinstance(results, list) else [results]
        copies = [result.copy() for result in results]
        for x in call.inputs:
            arrays.kit.write(x, 77)
        check = functools.partial(self._check, f"{where}: {call}", arrays.kit, arrays.stream, copies, expected)
        self._unread.append(check)

    def _check(self, what, kit, stream, copies, expected):
        assert len(copies) == len(expected), what
        with stream:
            for found, wanted in zip(copies, expected, strict=True):
                reference.assert_same_bits(kit.get(found), wanted, what)
                self._checked += 1

    def _between_steps(self):
        own = self._own
        self._run_some(self._open, own.choice([0, 2, _MOST_OPEN, _MOST_OPEN]))
        self._run_some(self._unread, own.choice([0, 4, _MOST_UNREAD, _MOST_UNREAD]))
        if own.random() < 0.15:
            if self._idle:
                own.choice(list(self._idle.values())).clear()
            self._kit.free_cache()

    def _run_some(self, functions, leaving):
        while len(functions) > leaving:
            functions.pop(self._own.randrange(len(functions)))()


@contextlib.contextmanager
def _noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


def play(seed, steps):
    """Call three Groups from one thread, then two of them from a thread each, and then all from one again."""
    with (
        queues.groups(1) as (kit, world),
        world.split(0, -world.rank) as backwards,
        world.split(world.rank // 2) as pair,
        ThreadPoolExecutor(1) as pool,
    ):
        groups, streams = [world, backwards, pair], [kit.new_stream(), kit.new_stream(), kit.xp.cuda.Stream.null]
        checked = Caller(f"seed {seed}, first", groups, streams, with_plans=True).play(steps)
        beside = pool.submit(Caller(f"seed {seed}, beside", [backwards], streams[1:], with_plans=False).play, steps)
        checked += Caller(f"seed {seed}, main", [world], streams[:1], with_plans=True).play(steps) + beside.result()
        checked += Caller(f"seed {seed}, last", groups, streams, with_plans=True).play(steps // 2)
        assert checked > steps
