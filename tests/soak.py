"""Random collectives for a long time. Every result is checked, and memory and descriptors must stay flat.

    mpiexec -n 3 python -m tests.soak --calls 200000 --seconds 600 --seed 1

The run has eras. Each draws its own cases, makes their arrays and references, and then calls them in random
batches. A case has two inputs and takes them in turn, so that a result left from its last call is wrong.
Between the batches runs a program whose calls never repeat.
"""

import argparse
import random
import sys
import time

import numpy as np
from mpi4py import MPI

import mpigpushare as mgs
from tests.support import kits, leaks, programs, reference

ERAS, WARM_ERAS = 8, 2
CASES, BATCH, PLANS, NEW_CALLS = 64, 32, 4, 8
MIB = 1 << 20
SLACK = {"GPU": 8 * MIB, "host": 16 * MIB, "descriptors": 0}  # for each rank; the heap and kernel loads move these
COLLECTIVES = (*reference.FIXED_SIZE, *["allreduce"] * 4, "allgatherv", "alltoallv")

comm = MPI.COMM_WORLD


class Case:
    """`shared` draws what all ranks must agree on, and `own` the rest."""

    def __init__(self, group, kit, arithmetic, shared, own, names=COLLECTIVES):
        size, rank = group.size, group.rank
        self.kit, self.turn = kit, 0
        self.name = name = shared.choice(names)
        dtype, op = shared.choice(arithmetic)
        root, seed = shared.randrange(size), shared.getrandbits(32)
        nbytes = (
            2 ** shared.choices([shared.uniform(0, 13), shared.uniform(13, 18), shared.uniform(18, 21)], [85, 12, 3])[0]
        )
        length = int(nbytes) // dtype.itemsize
        shape = (size, length // size) if name in reference.BY_RANK else (length,)
        self.options = reference.options(name, op, root)
        if name in reference.FIXED_SIZE:
            exact = group.node.size < size  # the order of a sum across nodes is not promised
            inputs = [reference.inputs(size, shape, dtype, seed + turn, exact) for turn in range(2)]
            self.expected = [reference.result(name, each, rank, op, root) for each in inputs]
        else:
            inputs = self._ragged(group, shared, length, dtype, seed)

        self.allocator = own.choice([*kit.allocators, "default", "shared"])
        self.style = own.choices(["out", "new result", "strided", "overwritten", "temporary"], [70, 15, 7, 4, 4])[0]
        self.label = f"{name} of {dtype}{list(shape)} {self.options}, {kit.name}, {self.allocator}, {self.style}"
        self._group, self._inputs = group, [each[rank] for each in inputs]
        self.xs = [self._put(each, self.style == "strided") for each in self._inputs]
        self.scratch = self._put(self._inputs[1]) if self.style == "overwritten" else None
        self.out = None if self.expected[0] is None or self.style == "new result" else self._put(self.expected[0])

    def _ragged(self, group, shared, length, dtype, seed):
        ranks = range(group.size)
        counts = [[shared.randint(0, length // group.size + 1) for _ in ranks] for _ in ranks]
        inputs = [[reference.random((seed + t, r), (sum(counts[r]),), dtype) for r in ranks] for t in range(2)]
        parts = inputs
        if self.name == "alltoallv":
            self.options = {"counts": counts[group.rank]}
            parts = [[np.split(each[r], np.cumsum(counts[r]))[group.rank] for r in ranks] for each in inputs]
        self.expected = [np.concatenate(each) for each in parts]
        return inputs

    def _put(self, array, strided=False):
        if strided:
            return self._put(np.repeat(array, 2, axis=-1))[..., ::2]
        if self.allocator != "shared" or array.dtype == reference.BFLOAT16 or not array.size:
            with self.kit.allocator("default" if self.allocator == "shared" else self.allocator):
                return self.kit.put(array)
        memory = "device" if self.kit.on_gpu else "host"
        result = self.kit.wrap(self._group.empty(array.shape, array.dtype, memory=memory))
        self.kit.write(result, self.kit.put(array))
        return result

    def call(self):
        self.turn ^= 1
        x, kit = self.xs[self.turn], self.kit
        if self.style == "overwritten":
            kit.write(self.scratch, x)
            x = self.scratch
        elif self.style == "temporary" and self.allocator == "default":
            x = kit.put(self._inputs[self.turn])
        self.result = getattr(self._group, self.name)(x, out=self.out, **self.options)
        if self.style == "overwritten":
            kit.write(x, self.xs[self.turn ^ 1])

    def check(self):
        expected, result, self.result = self.expected[self.turn], self.result, None
        if expected is None:
            assert result is None, self.label
        else:
            reference.assert_same_bits(self.kit.get(result), expected, f"rank {comm.rank}: {self.label}")


class Planned(Case):
    def __init__(self, group, kit, arithmetic, shared, own):
        super().__init__(group, kit, arithmetic, shared, own, reference.FIXED_SIZE)
        self.plans = [group.plan(self.name, x, out=self.out, **self.options) for x in self.xs]
        self._runs, self._results = list(self.plans), [plan() for plan in self.plans]
        if self.plans[0].capturable and shared.random() < 0.5:
            self._runs = [kit.capture(plan) for plan in self.plans]

    def call(self):
        self.turn ^= 1
        self._runs[self.turn]()
        self.result = self._results[self.turn]


def draw_arithmetic(group, kit, shared):
    """A few pairs of a dtype and an op: each costs several compilations."""
    dtypes = [dtype for dtype in reference.DTYPES if dtype != reference.BFLOAT16 or not kit.on_gpu]
    pairs = [(np.dtype("f4"), "sum")]
    for dtype in shared.sample(dtypes, 4):
        # Neither complex products nor, across nodes, rounded ones have fixed bits.
        unfixed = ("prod", "avg") if group.node.size < group.size else ("prod",) * (dtype.kind == "c")
        pairs.append((dtype, shared.choice([op for op in reference.ops_for(dtype) if op not in unfixed])))
    return pairs


def era(group, kit, arithmetic, shared, own, calls, deadline):
    """Return the number of calls made."""
    host, cases = kits.by_name("numpy"), []
    for _ in range(CASES):
        place = shared.choices([kit, host, own.choice([kit, host])], [88, 10, 2])[0]
        cases.append(Case(group, place, arithmetic, shared, own))
    planned = [Planned(group, kit, arithmetic, shared, own) for _ in range(PLANS)]
    streams, program = [kit.new_stream() for _ in range(3)], programs.Program(group, kit, shared.getrandbits(32))
    kit.synchronize()
    made = 0
    while not made or comm.bcast(made < calls and time.monotonic() < deadline):
        batch, stream = shared.sample(cases, BATCH), own.choice(streams)
        for case in batch:
            luck = own.random()
            stream = own.choice(streams) if luck > 0.8 else stream
            with kit.use(stream):
                if luck < 0.004:
                    (kit.delay if luck < 0.002 else time.sleep)(own.uniform(0, 0.002))
                case.call()
        for stream in streams:
            kit.synchronize(stream)
        for case in shared.sample(planned, 2):
            case.call()
            batch.append(case)
        for case in batch:
            case.check()
        program.run(NEW_CALLS)
        kit.synchronize()
        made += len(batch) + NEW_CALLS
    program.forget()
    for case in planned:
        for plan in case.plans:
            plan.close()
    return made


def measure(group, kit):
    """Return the largest figures of any rank, once all is let go of. A real GPU reports all its processes."""
    for _ in range(2):
        kit.release()
        group.trim()
    leaks.settle(comm)
    kit.release()
    kit.synchronize()
    comm.Barrier()
    own = kit.memory_in_use() if kit.on_gpu else 0, leaks.resident_bytes(), leaks.descriptors()
    return dict(zip(SLACK, map(max, zip(*comm.allgather(own), strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--seconds", type=float, default=600, help="stop early after about this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wait", default="auto", choices=["auto", "kernel", "stream"])
    options = parser.parse_args()
    shared, own = random.Random(options.seed), random.Random(f"{options.seed} {comm.rank}")
    say = print if comm.rank == 0 else lambda *_, **__: None
    start, made, figures = time.monotonic(), 0, []
    with mgs.Group(timeout=120, wait=options.wait) as group:
        if group.device:
            group.device.use()
        kit = kits.by_name("cupy" if group.device else "numpy")
        arithmetic = draw_arithmetic(group, kit, shared)
        say(f"seed {options.seed}, {group.size} ranks on {group.device or 'the CPU'}:", end=" ")
        say(", ".join(f"{op} of {dtype}" for dtype, op in arithmetic))
        for left in range(ERAS, 0, -1):
            now = time.monotonic()
            deadline = now + 2 * (start + options.seconds - now) / (left + 1)  # the first eras also compile
            # An era's own generators, so that one cut short by the clock does not change the next.
            generators = (random.Random(each.random()) for each in (shared, own))
            made += era(group, kit, arithmetic, *generators, -(-(options.calls - made) // left), deadline)
            figures.append(found := measure(group, kit))
            say(
                f"{made:8} calls {time.monotonic() - start:6.1f} s   GPU {found['GPU'] / MIB:7.1f} MiB   "
                f"host {found['host'] / MIB:7.1f} MiB   {found['descriptors']} descriptors",
                flush=True,
            )
    slack = {**SLACK, "GPU": SLACK["GPU"] * comm.size}
    grown = [name for name in slack if figures[-1][name] > figures[WARM_ERAS - 1][name] + slack[name]]
    say(f"{made} calls, all right; " + (f"NOT FLAT: {', '.join(grown)}" if grown else "memory and descriptors flat"))
    return bool(grown)


if __name__ == "__main__":
    sys.exit(int(main()))
