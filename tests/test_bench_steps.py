"""`mpigpushare bench --steps`: its steps, their peers, their failures and their report."""

import ctypes
import dataclasses
import sys

import pytest

from mpigpushare import cli
from mpigpushare.cli.bench import results, steps
from mpigpushare.cli.bench.cases import KIB, MIB
from mpigpushare.cli.bench.steps import CUBE_BYTES, OURS, SETS, STEPS
from tests.simnode import Node
from tests.support import jobs
from tests.test_bench import QUICK, bench, made_up_run

pytestmark = pytest.mark.quick(0)
WITH_PEERS = ["repeated", "new-length", "temporary", "same-counts", "new-counts"]
WITH_LISTS = ["list", "list-plan"]
OF_ONE_ARRAY = [step for step in SETS["collectives"] if step not in (*WITH_LISTS, "allocator")]
HALOS_WITH_PEERS = ["halo", "halo-temporary"]
FACES = [step for step in STEPS if STEPS[step].size == CUBE_BYTES]
FEW_RESULTS, SMALL_EDGE = 12, 10


def run_steps(path, flags, status, prepare):
    steps.RESULTS = FEW_RESULTS
    STEPS.update({step: STEPS[step]._replace(size=4 * SMALL_EDGE**3) for step in FACES})
    if prepare:
        globals()[prepare]()
    assert cli.main(["bench", *QUICK, "--sizes", "4K", *flags.split(), "--json", path]) == status


@pytest.fixture
def timed(tmp_path):
    """Run the benchmark in a job, after a function of this file, and return its Run and what it printed."""

    def run(flags, *, status=0, prepare=None, ranks=2, **job):
        path = str(tmp_path / "run.json")
        said = jobs.call(run_steps, path, flags, status, prepare and prepare.__name__, ranks=ranks, **job).check()
        return results.load(path), said.stdout

    return run


def right(run, name):
    return [row.step for row in run.steps if row.name == name and row.time_us > 0 and not row.wrong]


def test_steps_on_numpy_arrays(timed):
    run, said = timed(f"--steps {','.join(OF_ONE_ARRAY)},allocator", ranks=3)
    assert (right(run, OURS), right(run, "mpi")) == (OF_ONE_ARRAY, WITH_PEERS)
    assert {skip.name for skip in run.skipped} == {"step allocator", "staged", "nccl"}
    assert (run.rows, run.table_ms) == ([], None)
    assert [(row.size, row.calls) for row in run.steps if row.step == "kept-results"] == [(256 * KIB, FEW_RESULTS)]
    assert all(f" {step} " in said for step in OF_ONE_ARRAY)
    for page, keys in ("steps.md", STEPS), ("bench.md", vars(run.steps[0])):
        assert not [key for key in keys if f"`{key}`" not in (jobs.ROOT / "docs" / page).read_text()]


@pytest.mark.quick(1)
def test_steps_on_a_gpu(timed, gpu_node):
    run, _ = timed(f"--steps {','.join(OF_ONE_ARRAY)} --peers staged", node=gpu_node)
    assert (right(run, OURS), right(run, "staged")) == (OF_ONE_ARRAY, WITH_PEERS)


def test_messages_and_comm_on_numpy_arrays(timed):
    run, _ = timed("--steps messages,comm --peers mpi", ranks=3)
    assert sorted(right(run, OURS)) == sorted(SETS["messages"] + SETS["comm"])
    assert right(run, "mpi") == [*HALOS_WITH_PEERS, "repeated", "comm-transpose"]


def test_messages_and_comm_on_a_gpu(timed, gpu_node):
    run, _ = timed("--steps messages,comm --peers staged", node=gpu_node)
    assert sorted(right(run, OURS)) == sorted(SETS["messages"] + SETS["comm"])
    assert right(run, "staged") == [*HALOS_WITH_PEERS, "repeated"]


def test_lists_and_the_allocator(timed, gpu_node):
    run, _ = timed("--steps allocator,list,list-plan --peers none", node=gpu_node)
    assert right(run, OURS) == ["allocator", *WITH_LISTS]


def test_steps_beside_calls_in_one_launch():
    run, _ = bench("--steps", "repeated", "--variants", "plan", "--sizes", "16,1K", "--wait", "stream", ranks=2)
    assert [(row["name"], row["size"]) for row in run["steps"]] == [(OURS, KIB), ("mpi", KIB)]
    assert [row["name"] for row in run["rows"]] == ["plan", "plan", "mpi", "mpi"]
    assert {"name": "step repeated", "reason": "steps need at least 256 bytes", "failed": False} in run["skipped"]
    assert run["wait"] == "stream"
    assert run["table_ms"] > 0


def refuse_repeats():
    from mpigpushare.group import Group

    allreduce, alltoallv, seen = Group.allreduce, Group.alltoallv, set()

    def note(*lengths):
        assert lengths not in seen
        assert 0.75 * 256 <= sum(lengths) < 256
        seen.add(lengths)

    Group.allreduce = lambda self, x, out: note(len(x)) or allreduce(self, x, out=out)
    Group.alltoallv = lambda self, x, counts, out: note(*counts) or alltoallv(self, x, counts, out=out)


def test_no_length_and_no_counts_come_twice(timed):
    run, _ = timed("--steps new-length,new-counts --sizes 1K --time 1000 --peers none", prepare=refuse_repeats)
    assert [(row.calls, row.wrong) for row in run.steps] == [(64 - 5, 0), (32**2 - 5, 0)]


def spoil_last_elements():
    from mpigpushare.group import Group

    def spoiling(method):
        def call(self, *arguments, **keywords):
            result = method(self, *arguments, **keywords)
            result[-1] = 1000
            return result

        return call

    Group.allreduce, Group.alltoallv = spoiling(Group.allreduce), spoiling(Group.alltoallv)


def test_wrong_elements_are_counted(timed):
    chosen = [step for step in OF_ONE_ARRAY if step not in ("compute", "one-array-plan")]
    run, _ = timed(f"--steps {','.join(chosen)} --peers none", status=1, prepare=spoil_last_elements)
    assert {row.step: row.wrong for row in run.steps} == {**dict.fromkeys(chosen, 2), "kept-results": 2 * FEW_RESULTS}


def spoil_last_receives():
    from mpigpushare.group import Group

    exchange, alltoall = Group.exchange, Group.alltoall

    def spoiled_exchange(self, sends, receives):
        exchange(self, sends, receives)[-1].flat[-1] = 1000

    def spoiled_alltoall(self, x, out):
        alltoall(self, x, out=out).flat[-1] = 1000

    Group.exchange, Group.alltoall = spoiled_exchange, spoiled_alltoall


def test_wrong_elements_of_messages_are_counted(timed):
    chosen = [*HALOS_WITH_PEERS, "faces", "flat-faces", "transpose"]
    run, _ = timed(f"--steps {','.join(chosen)} --peers none", status=1, prepare=spoil_last_receives)
    assert {row.step: row.wrong for row in run.steps} == dict.fromkeys(chosen, 2)


def leave_a_rank_waiting():
    from mpigpushare.group import Group

    alltoallv, calls = Group.alltoallv, iter(range(5))

    def faulty(self, x, counts, out):
        if self.rank == 1 and next(calls, None) is None:  # while it is being timed
            raise RuntimeError("out of luck")
        return alltoallv(self, x, counts, out=out)

    Group.alltoallv = faulty


def test_a_step_that_fails_its_group_does_not_stop_the_rest(timed):
    flags = "--steps same-counts,repeated --sizes 1K,4K --timeout 2 --peers none"
    run, said = timed(flags, status=1, prepare=leave_a_rank_waiting)
    assert [(skip.name, skip.reason.partition(":")[0], skip.failed) for skip in run.skipped] == [
        ("step same-counts", "TimeoutError", True),
        ("step same-counts", "RuntimeError", True),
    ]
    assert right(run, OURS) == ["repeated", "repeated"]
    assert "step same-counts FAILED: RuntimeError: out of luck" in said


class NcclOverMpi:
    """The calls of NCCL's that steps make, with its arguments, on the simulated GPU."""

    def __init__(self, rig):
        self.rig, self.messages = rig, None

    def array(self, pointer, count, dtype, stream):
        import cupy

        assert (type(pointer), type(count)) == (ctypes.c_void_p, ctypes.c_size_t)
        assert (dtype, stream.value or 0) == (7, self.rig.library.stream)
        memory = cupy.cuda.UnownedMemory(pointer.value, 4 * count.value, None)
        return cupy.ndarray(count.value, "f4", cupy.cuda.MemoryPointer(memory, 0))

    def ncclAllReduce(self, send, receive, count, dtype, op, communicator, stream):
        from mpigpushare.cuda import streams

        assert op == 0
        x, out = (self.array(each, count, dtype, stream) for each in (send, receive))
        if streams.is_capturing(self.rig.gpu, stream.value or 0):  # MPI's calls cannot be captured
            self.rig.group.allreduce(x, out=out)
        else:
            out.set(self.rig.comm.allreduce(x.get()))
        return 0

    def ncclGroupStart(self):
        self.messages = {}, {}

    def ncclSend(self, send, count, dtype, peer, communicator, stream):
        self.messages[0][peer] = self.array(send, count, dtype, stream).get()

    def ncclRecv(self, receive, count, dtype, peer, communicator, stream):
        self.messages[1][peer] = self.array(receive, count, dtype, stream)

    def ncclGroupEnd(self):
        (sends, receives), self.messages = self.messages, None
        arrived = self.rig.comm.alltoall([sends.get(peer) for peer in range(self.rig.comm.size)])
        for peer, array in receives.items():
            array.set(arrived[peer])
        return 0


def stand_in_for_nccl():
    from mpigpushare.cli.bench import nccl, runner

    nccl._connect = lambda rig: (NcclOverMpi(rig), ctypes.c_void_p(1))
    runner._NEVER_TORN_DOWN = set()
    schedule = steps.schedule
    steps.schedule = lambda name, *arguments, **keywords: schedule(name, *arguments, **keywords) * (name != OURS)


@pytest.mark.simulated
def test_the_steps_of_nccl(timed):
    run, _ = timed("--steps --peers nccl", prepare=stand_in_for_nccl, ranks=3, node=Node(mps=True))
    assert right(run, "nccl") == [*WITH_PEERS, "list", *HALOS_WITH_PEERS]


def test_slow_peers_are_spared():
    sizes = [16 * MIB, 256 * MIB]
    assert steps.schedule("nccl", list(STEPS), sizes, time_sliced=True) == [("repeated", size) for size in sizes]
    staged = [(step, 16 * MIB) for step in (*WITH_PEERS, *HALOS_WITH_PEERS)]
    assert steps.schedule("staged", list(STEPS), sizes, time_sliced=True) == staged
    direct = steps.schedule("mpi", ["halo-plan", "comm-halo", "comm-transpose"], [KIB, MIB], time_sliced=True)
    assert direct == [("halo", KIB), ("comm-transpose", KIB), ("halo", MIB)]


def run_with_steps(*rows):
    made = [results.StepRow(step, name, name != OURS, size, time, 9, 0) for step, name, size, time in rows]
    return dataclasses.replace(made_up_run({}, placement="mps"), steps=made)


@pytest.mark.simulated
def test_the_peers_of_two_hosts_on_loopback(tmp_path):
    flags = "--steps repeated --variants none --extras none --modes alone --sizes 4K,4100 --peers staged,two-level"
    command = ["scripts/two-hosts.sh", "-n", "4", sys.executable, "-m", "mpigpushare", "bench", *QUICK, *flags.split()]
    with jobs.Job(
        [*command, "--json", tmp_path / "run.json"], jobs.environment(Node()) | {"PYTHON": sys.executable}
    ) as job:
        job.wait(120).check()
    run = results.load(tmp_path / "run.json")
    assert (run.machine.nodes, run.machine.ranks) == (2, 4)
    assert [right(run, name) for name in (OURS, "staged", "two-level")] == [["repeated"] * count for count in (2, 2, 1)]
    assert [(row.size, row.wrong) for row in run.rows if row.name == "two-level"] == [(4 * KIB, 0)]
    assert [skip.reason for skip in run.skipped] == ["it only sums float32 arrays whose length a node's ranks divide"]


def test_report_of_steps(tmp_path, capsys):
    run = run_with_steps(
        ("second-group", OURS, 4 * KIB, 8200),
        ("repeated", OURS, 4 * KIB, 38),
        ("repeated", "staged", 4 * KIB, 35),
        ("repeated", "nccl", 4 * KIB, 57),
        ("repeated", OURS, 16 * MIB, 149),
        ("repeated", "nccl", 16 * MIB, 286),
        ("list", "nccl", 4 * KIB, 227),
        ("halo-plan", OURS, 4 * KIB, 40),
        ("halo", "nccl", 4 * KIB, 68),
    )
    run.skipped.append(results.Skip("step list", "TypeError", failed=True))
    run.save(tmp_path / "run.json")
    assert cli.main(["bench", "--report", str(tmp_path / "run.json")]) == 0
    assert (
        "| step | 4 KiB | 16 MiB |\n"
        "| --- | ---: | ---: |\n"
        "| the same allreduce, in a kept array | **38.0** / 35.0 by hand | 149 / 286 NCCL |\n"
        "| 64 arrays in one call (FAILED) | - / 227 NCCL |  |\n"
        "| a second Group, an allreduce and `close()` | 8.2 ms |  |\n"
        "| a halo by `exchange`, in kept arrays | - / 68.0 NCCL |  |\n"
        "| a halo by `plan_exchange` | 40.0 / 68.0 NCCL |  |\n"
    ) in capsys.readouterr().out
