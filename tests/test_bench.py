"""`mpigpushare bench`: its flags, its checks, its runs and its report."""

import dataclasses
import json
import re

import numpy as np
import pytest

from mpigpushare import cli
from mpigpushare.cli.bench import reference, results
from mpigpushare.cli.bench.cases import COLLECTIVES, IN_PLACE, KIB, MIB, MODES, REDUCTIONS, Case
from mpigpushare.cli.bench.options import VARIANTS
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.quick(0)
QUICK = ("--time", "0.001", "--copy-size", "1M")


def bench(*flags, **options):
    """Return a run's JSON and what it said."""
    result = jobs.run("-m", "mpigpushare", "bench", *QUICK, *flags, "--json", **options).check()
    run = json.loads(result.stdout)
    assert run["complete"]
    assert not any(row["wrong"] for row in run["rows"]), result.stderr
    return run, result.stderr


def found(run, *keys):
    return {tuple(row[key] for key in keys) for row in run["rows"]}


def reasons(run):
    return {skip["name"]: skip["reason"] for skip in run["skipped"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sizes 4Q", "'4Q' is not a size"),
        ("--sizes 0", "'0' is not a size"),
        ("--sizes 1M:1K", "not a rising sweep"),
        ("--sizes 1K:1M:1", "not a rising sweep"),
        ("--collectives allreduce,sort", "'sort' is not one of: allreduce"),
        ("--steps repeated,sort", "'sort' is not one of: compute"),
        ("--wait cpu", "invalid choice: 'cpu'"),
        ("--time nan", "not a positive number"),
        ("--siz 4K", "unrecognized arguments: --siz"),
        ("--op avg --dtypes float32,int32", "avg does not apply to int32"),
        ("--op bxor", "bxor does not apply to float32"),
        ("--places in --collectives gather", "are measured in place"),
        ("--json no/such/folder.json", "cannot write no/such/folder.json"),
        ("--plot chart.txt", "ends in .png"),
        ("--report missing.json", "cannot read missing.json"),
        (f"--report {__file__}", "cannot read"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", *flags.split(maxsplit=1 if "--report" in flags else -1)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_reference_matches_whole_arrays(collective):
    ranks = 3
    case = Case(collective, "float32", "sum", 400 * KIB, False, ranks)
    assert case.count > reference.PERIOD
    patterns = reference.patterns(case, 0, any_order=False)
    xs = np.stack([np.resize(pattern, case.shapes[0]) for pattern in patterns])
    sums = [xs[0], xs[0] + xs[1], xs[0] + xs[1] + xs[2]]
    for rank in range(1 if collective == "exscan" else 0, ranks):  # exscan gives rank 0 no result
        if collective.startswith("alltoall"):
            wanted = xs.reshape(ranks, ranks, -1)[:, rank]
        elif collective.startswith("scatter"):
            wanted = xs[0].reshape(ranks, -1)[rank]
        elif collective == "reduce_scatter":
            wanted = sums[-1][rank]
        elif "gather" in collective:
            wanted = xs
        else:
            totals = {"allreduce": sums[-1], "reduce": sums[-1], "scan": sums[rank], "exscan": sums[rank - 1]}
            wanted = {**totals, "bcast": xs[0]}[collective]
        stretches = reference.expected(case, patterns, rank, [0] * ranks)
        result = np.concatenate([np.resize(*stretch) for stretch in stretches])
        assert result.tobytes() == wanted.tobytes()
        assert result.nbytes == case.output_bytes


@pytest.mark.parametrize(
    ("dtype", "op", "terms", "node_of", "wanted"),
    [
        ("float32", "sum", [2**24, 0, 1, 1], [0, 0, 0, 0], 2**24),
        ("float32", "sum", [2**24, 0, 1, 1], [0, 0, 2, 2], 2**24 + 2),
        ("float32", "sum", [2**24, 1, 0, 1], [0, 1, 0, 1], 2**24 + 2),
        ("float16", "sum", [2048, 1, 1, 0], [0, 0, 0, 0], 2050),
        ("float16", "sum", [2048, 1, 1, 0], [0, 0, 2, 2], 2048),
        ("float16", "sum", [60000, 60000, -60000, 0], [0, 0, 2, 2], np.inf),
        ("float16", "avg", [60000, 60000, -60000, 0], [0, 0, 2, 2], 15000),
        ("float16", "avg", [2048, 1, 0, -2044], [0, 0, 0, 3], 1),
    ],
)
def test_reference_reduces_node_by_node(dtype, op, terms, node_of, wanted):
    arrays = [np.array([term], dtype) for term in terms]
    assert reference.reduce(Case("allreduce", dtype, op, KIB, False, 4), arrays, node_of).tolist() == [wanted]


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_reductions_across_nodes(op):
    flags = f"--collectives {','.join(REDUCTIONS)} --op {op} --dtypes float32,float16 --sizes 4K --extras none"
    run, _ = bench(*flags.split(), "--variants", "ordinary", "--peers", "none", ranks=4, hosts=(2, 2))
    assert run["machine"]["nodes"] == 2
    assert len(run["rows"]) == 2 * len(REDUCTIONS)


def test_bytes_that_must_move():
    moved = {name: Case(name, "int32", None, MIB, False, 4).moved_bytes // MIB for name in COLLECTIVES}
    assert moved == {
        **dict.fromkeys(("allreduce", "scan", "alltoall", "alltoallv"), 8),
        "exscan": 6,
        **dict.fromkeys(("reduce", "reduce_scatter", "allgather", "allgatherv", "bcast"), 5),
        **dict.fromkeys(("gather", "gatherv", "scatter", "scatterv"), 2),
    }


@jobs.in_job()
def test_a_stray_slow_batch_does_not_move_the_figure():
    from mpigpushare.cli.bench.timing import Timing, median

    assert median([Timing(900, 9, 1), Timing(2, 1, 8), Timing(3, 1, 50), Timing(70, 1, 20)]) == (3, 1, 79)
    assert median([Timing(900, 0, 1), Timing(2, 0, 1)]).seconds == 2


def test_every_collective_on_numpy_arrays():
    flags = "--collectives all --sizes 20,300K --places out,in --variants shared,ordinary,new --peers all"
    run, said = bench(*flags.split(), "--progress", ranks=3)
    assert (run["machine"]["placement"], run["machine"]["ranks"], run["library"]) == ("host", 3, "numpy")
    cases = {(name, False) for name in COLLECTIVES} | {(name, True) for name in IN_PLACE}
    for name in ("shared", "ordinary", "mpi"):
        assert {(name, *case) for case in cases} <= found(run, "name", "collective", "in_place")
    assert "needs GPU arrays" in reasons(run)["nccl"]
    assert run["table_ms"] > 0
    assert run["copy_gbps"] is None
    assert re.search(r"\[#+ +\] \d+/\d+ ordinary", said)


@pytest.mark.parametrize(
    ("op", "dtypes"),
    [("sum", "all"), ("prod", "all"), ("avg", "bfloat16,complex64"), ("min", "float16"), ("land", "int8,float32")],
)
def test_types_and_operations(op, dtypes):
    run, _ = bench("--op", op, "--dtypes", dtypes, "--sizes", "1K", "--variants", "new", ranks=3)
    assert sum(row["name"] == "new" for row in run["rows"]) == (15 if dtypes == "all" else dtypes.count(",") + 1)


@pytest.mark.quick(1)
def test_every_variant_on_a_gpu(gpu_node):
    flags = "--sizes 1K:4K:4 --variants all --peers staged,nccl --nccl ./missing.so"
    run, said = bench(*flags.split(), ranks=2, node=gpu_node)
    assert found(run, "name", "size", "mode") == {
        (name, size, mode) for name in (*VARIANTS, "staged") for size in (KIB, 4 * KIB) for mode in MODES
    }
    assert "missing.so" in reasons(run)["nccl"]
    assert run["machine"]["card"]
    assert all(run[key] > 0 for key in ("copy_gbps", "table_ms", "own_memory_mib", "kernel_step_us"))
    assert "\r" not in said
    page = (jobs.ROOT / "docs/bench.md").read_text()
    assert not [key for key in (*run, *run["machine"], *run["rows"][0]) if f"`{key}`" not in page]


@pytest.mark.simulated
def test_every_collective_on_two_gpus():
    flags = "--collectives all --sizes 200K --modes alone --variants ordinary --peers staged --extras copy"
    run, _ = bench(*flags.split(), ranks=2, node=Node(gpus=2))
    assert run["machine"]["placement"] == "gpu-per-rank"
    assert len(run["rows"]) == 2 * len(COLLECTIVES)
    assert found(run, "copy_share") == {(None,)}


def with_faulty_allreduce(fault, path):
    from mpigpushare.group import Group

    allreduce = Group.allreduce

    def faulty(self, x, *, out, op):
        if fault == "raises" and x.nbytes > KIB:
            raise RuntimeError("out of luck")
        last = out[-3:].copy()
        allreduce(self, x, out=out, op=op)
        if fault == "skips":
            out[-3:] = last

    Group.allreduce = faulty
    flags = "--sizes 1K,3M --variants ordinary --peers mpi --extras none --json"
    assert cli.main(["bench", *QUICK, *flags.split(), path]) == 1


def test_unwritten_elements_are_counted(tmp_path):
    jobs.call(with_faulty_allreduce, "skips", str(tmp_path / "run.json"), ranks=2).check()
    rows = results.load(tmp_path / "run.json").rows
    assert [(row.name, row.wrong) for row in rows] == [("ordinary", 6)] * 2 + [("mpi", 0)] * 2


def test_a_failing_call_is_reported_and_the_run_goes_on(tmp_path):
    jobs.call(with_faulty_allreduce, "raises", str(tmp_path / "run.json"), ranks=2).check()
    run = results.load(tmp_path / "run.json")
    assert run.skipped == [results.Skip("ordinary", "RuntimeError: out of luck", failed=True)]
    assert [row.name for row in run.rows] == ["ordinary", "mpi", "mpi"]


def made_up_run(times, *, placement="time-sliced", label=""):
    machine = results.Machine(placement, 4, 1, 1, placement == "mps", "Card", "1.0", "13.0", "CPU", 8, "MPI")
    row = results.Row("", False, "allreduce", "float32", "sum", 4 * KIB, False, "alone", 0, None, 1, 1, None, 9, 0)
    rows = [
        dataclasses.replace(row, name=name, peer=name not in VARIANTS, time_us=time) for name, time in times.items()
    ]
    return results.BenchRun("0", "mpigpushare bench", {}, label, "cupy", machine, rows=rows, complete=True)


def test_a_line_names_a_wait_that_is_not_the_default():
    kernel = dataclasses.replace(made_up_run({"plan": 99}), wait="kernel")
    assert kernel.name_of(kernel.rows[0]) == "plan (cupy, wait=kernel)"


def test_a_saved_run_may_lack_the_keys_that_were_added(tmp_path):
    run, path = made_up_run({"plan": 20}), tmp_path / "run.json"
    fields = json.loads(run.to_json())
    del fields["wait"], fields["steps"]
    path.write_text(json.dumps(fields))
    assert results.load(path) == run


def test_a_saved_run_may_have_keys_of_a_later_version(tmp_path):
    run, path = made_up_run({"plan": 20}), tmp_path / "run.json"
    fields = json.loads(run.to_json())
    for each in (fields, fields["machine"], fields["rows"][0]):
        each["added"] = 1
    path.write_text(json.dumps(fields))
    assert results.load(path) == run


@pytest.mark.quick(1)
def test_report(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("ours.json", "ucc.json")]
    made_up_run({"shared": 40, "plan": 20, "staged": 600}).save(paths[0])
    made_up_run({"mpi": 200}, label="UCC").save(paths[1])
    assert cli.main(["bench", "--report", *paths]) == 0
    report = capsys.readouterr().out
    assert "## 4 ranks on 1 x Card, time-sliced" in report
    assert "| plan (cupy) | 20.0 (10.0x) |" in report
    assert "| peer: mpi (UCC) | 200 |" in report

    pytest.importorskip("matplotlib")
    assert cli.main(["bench", "--report", *paths, "--plot", str(tmp_path / "chart.svg")]) == 0
    assert "mpi (UCC)" in (tmp_path / "chart.svg").read_text()
