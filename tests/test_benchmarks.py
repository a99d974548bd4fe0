"""benchmarks/: the harness on the simulated node, and the judge."""

import argparse
import ctypes
import dataclasses
import importlib.machinery
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from benchmarks import report, rows
from benchmarks.rows import OURS, Row
from mpigpushare.cli.bench import options
from mpigpushare.cli.bench.cases import COLLECTIVES, KIB, MIB
from mpigpushare.cli.bench.results import Machine
from tests.simnode import Node
from tests.support import jobs

QUICK = ("--sizes", "4K", "--time", "0.001")


def run_steps(prepare, words, status):
    from benchmarks import steps

    steps.BLOCKS = steps.WARM_UP_CALLS = 1
    steps.STEPS["huge"] = steps.STEPS["huge"]._replace(size=64 * KIB)
    steps.STEPS["particles"] = steps.STEPS["particles"]._replace(size=4 * KIB)
    globals()[prepare]()
    assert steps.main([*QUICK, *words]) == status


def stand_in_for_nccl_and_numba():
    import cupy

    from mpigpushare.cli.bench import nccl
    from tests.test_bench_steps import NcclOverMpi

    nccl._connect = lambda rig: (NcclOverMpi(rig), ctypes.c_void_p(1))
    nccl.version, nccl.leave = lambda library: "stand-in", lambda status: None

    class Array:
        __module__ = "numba.cuda"

        def __init__(self, count, dtype, *, stream):
            self.gpu_data = cupy.empty(count, dtype)
            self.__cuda_array_interface__ = {**self.gpu_data.__cuda_array_interface__, "stream": stream}

    cuda = types.SimpleNamespace(device_array=Array, external_stream=int)
    numba = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("numba", None), cuda=cuda)
    sys.modules.update({"numba": numba, "numba.cuda": cuda, "torch": None, "jax": None})


@pytest.mark.simulated
def test_every_step_is_right_and_has_the_rivals_that_its_targets_name(tmp_path):
    words = ["--nccl", "stand-in", "--json", str(tmp_path / "run.json")]
    said = jobs.call(run_steps, "stand_in_for_nccl_and_numba", words, 0, ranks=3, node=Node(mps=True)).check().stdout
    assert "# torch is unavailable" in said and "# jax is unavailable" in said
    timed = {row.step: row for row in rows.load(tmp_path / "run.json")}
    assert {target.step for target in report.targets()} == {*timed, "torch", "jax"} - {"compute", "new-result"}
    for target in report.targets():
        needs_gpu_mpi = target.against == "mpi" and target.where != "host"
        if target.step in timed and target.against != "release" and not needs_gpu_mpi:
            assert target.where in (timed[target.step].where, "time-sliced")
            assert timed[target.step].time_us[target.against] > 0


def spoil_two_steps():
    from mpigpushare import Group

    alltoallv = Group.alltoallv

    def fail_on_one_rank(self, *arguments, **keywords):
        if self.rank == 1:
            raise RuntimeError("out of luck")
        return alltoallv(self, *arguments, **keywords)

    Group.alltoallv, Group.exchange = fail_on_one_rank, lambda *arguments: None


@pytest.mark.simulated
def test_a_step_that_raises_or_is_wrong_does_not_stop_the_others(tmp_path):
    words = ["new-counts,halo", "plan", "--timeout", "2", "--json", str(tmp_path / "run.json")]
    jobs.call(run_steps, "spoil_two_steps", words, 1, ranks=2, node=Node()).check()
    raised, wrong, right = rows.load(tmp_path / "run.json")
    assert "rank 1: RuntimeError: out of luck" in raised.error
    assert (wrong.wrong, right.step, right.failure) == ([OURS], "plan", None)


def row(step, size, ours, *, placement="mps", ranks=4, nodes=1, **rivals):
    machine = Machine(placement, ranks, nodes, 1, placement == "mps", "Card", "1.0", "13.0", "CPU", 8, "MPI")
    return Row(step, size, machine, "new", {OURS: ours, **rivals})


def outcomes(measured, release=()):
    return [outcome for target in report.targets() for outcome, _ in report.judge(target, [measured], release)]


@pytest.mark.parametrize(
    ("step", "size", "most", "rivals"),
    [
        ("kept", 4 * KIB, 40, {"nccl": 40}),
        ("kept", 16 * MIB, 100, {"nccl": 190}),
        ("halo", 16 * MIB, 160, {"nccl": 10, "mpi": 100}),
        ("started", 256 * KIB, 50, {"kept": 40}),
        ("torch", 4 * KIB, 50, {"kept": 40}),
        ("jax", 4 * KIB, 400, {}),
    ],
)
def test_each_kind_of_bound(step, size, most, rivals):
    assert outcomes(row(step, size, most, **rivals)) == ["met"]
    assert outcomes(row(step, size, most + 0.1, **rivals)) == ["MISSED"]
    assert outcomes(dataclasses.replace(row(step, size, most, **rivals), wrong=[OURS])) == ["MISSED"]
    assert outcomes(row(step, size, most, ranks=2, **rivals)) == []


def test_the_release_counts_only_in_the_same_placement():
    ours = row("kept", 4 * KIB, 111, nodes=2)
    assert outcomes(ours, [row("kept", 4 * KIB, 101, nodes=2)]) == ["met"]
    assert outcomes(ours, [row("kept", 4 * KIB, time, nodes=2) for time in (101, 100)]) == ["MISSED"]
    assert outcomes(ours, [row("kept", 4 * KIB, 100), row("kept", 4 * KIB, 100, placement="time-sliced")]) == []


def test_report(tmp_path, capsys):
    ours, release = tmp_path / "ours.json", tmp_path / "release.json"
    rows.save([row("kept", 4 * KIB, 38, nccl=40), row("plan", 4 * KIB, 36)], ours)
    rows.save([dataclasses.replace(row("plan", 4 * KIB, 30), package="old")], release)
    assert report.main([str(ours)]) == 0
    capsys.readouterr()
    assert report.main([str(ours), "--release", str(release)]) == 1
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "mps kept 4 KiB within 1x of nccl met 0.950x (38.0 against 40.0 us)",
        "mps plan 4 KiB within 1.1x of release MISSED 1.200x (36.0 against 30.0 us)",
        f"1 met, 1 missed, {len(list(report.targets())) - 2} not measured",
    ]
    with pytest.raises(SystemExit):
        report.main([str(ours), "--release", str(ours)])
    assert "both sides timed new" in capsys.readouterr().err


@pytest.mark.quick(0)
def test_sharing_prints_its_figures():
    """Whether it meets its targets depends on the machine's load."""
    pytest.importorskip("torch")
    result = jobs.run("-m", "benchmarks.sharing", "--mib", "1")
    assert result.stdout.count("torch.multiprocessing") == 3 and "for a target of 50" in result.stdout, str(result)


def survey(words):
    from benchmarks import interfaces

    interfaces.BLOCKS = interfaces.WARM_UP_CALLS = 1
    interfaces.main(["--sizes", "5100", "--time", "0.0001", *words])


def cells_of(said):
    """Return the interfaces that have a figure for a call, by call."""
    header, *lines = next(part for part in said.split("\n\n") if part.startswith("5,100 bytes")).splitlines()
    ends = {title: header.index(f" {title}") + len(title) for title in header.split()[2:]}
    return {line.split()[0]: {title for title, end in ends.items() if line[end : end + 1].isdigit()} for line in lines}


@pytest.mark.simulated
@pytest.mark.quick(0)
def test_every_call_is_timed_through_each_interface_that_has_it():
    titles = ["group", "new", "start", "plan", "graph", "numpy", "mpi", "comm", "direct"]
    said = jobs.call(survey, ["--interfaces", *titles], ranks=3, node=Node(mps=True)).check().stdout
    cells = cells_of(said)
    assert set(cells) == {*COLLECTIVES, "sendrecv", "exchange", "send", "isend"}
    assert cells["exscan"] == set(titles) and cells["gatherv"] == set(titles) - {"plan", "graph"}
    assert cells["exchange"] == {"group", "plan", "graph", "numpy"}
    assert "event, record" in said and "The worst gaps" in said


@pytest.mark.quick(0)
def test_pytorch_and_jax_are_timed_on_the_cpu():
    pytest.importorskip("torch"), pytest.importorskip("jax")
    titles = ["torch", "backend", "jax", "jit"]
    cells = cells_of(jobs.call(survey, ["--interfaces", *titles], ranks=2).check().stdout)
    assert cells["scatter"] == set(titles) and cells["isend"] == {"torch", "backend"}


def survey_a_spoilt_call():
    from mpigpushare import Group

    Group.bcast = lambda self, x, out: out
    with pytest.raises(AssertionError, match="result of bcast of 5100 bytes is wrong"):
        survey(["--interfaces", "numpy", "--calls", "bcast"])


def test_the_survey_checks_results():
    jobs.call(survey_a_spoilt_call, ranks=1).check()


def test_the_spread_leaves_out_the_extremes():
    assert rows.spread_of([50, 9, 10, 11, 1, 10, 10]) == pytest.approx(0.1)
    assert rows.spread_of([3]) == 0


def launches_of_measure_sh(folder, *parts):
    """Run it with launchers that only note their arguments, and return each one's placement and module's words."""
    scripts = {
        "scripts/measure.sh": (jobs.ROOT / "scripts/measure.sh").read_text(),
        "launch/mpirun.sh": '#!/bin/sh\nshift 4\necho "${WITH_MPS:-sliced}" "$@" >>log\n',
        "scripts/two-hosts.sh": '#!/bin/sh\nexec launch/mpirun.sh "$@"\n',
        "launch/with-mps.sh": '#!/bin/sh\nWITH_MPS=mps exec "$@"\n',
        "log": "",
    }
    for name, text in scripts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    environment = {**os.environ, **dict.fromkeys(("UCC_MPIRUN", "CUDA_MPIRUN"), "launch/mpirun.sh"), "PYTHON": "true"}
    subprocess.run(["scripts/measure.sh", "runs", *parts], cwd=folder, env=environment, check=True, timeout=60)
    return [line.split() for line in (folder / "log").read_text().splitlines()]


def test_measure_sh_gives_each_launch_valid_arguments_and_a_file_of_its_own(tmp_path):
    launches = launches_of_measure_sh(tmp_path)
    files = [words[-1] for words in launches if "--json" in words]
    assert len(set(files)) == len(files)
    assert all(Path(words[-1]).name.startswith(words[0]) for words in launches if "--json" in words)
    options.add_arguments(parser := argparse.ArgumentParser())
    assert len([parser.parse_args(words[3:]) for words in launches if words[1] == "mpigpushare"]) == 15
    of_steps = [words[2:] for words in launches if words[1] == "benchmarks.steps"]
    jobs.run("-c", f"from benchmarks import steps; [*map(steps.parse, {of_steps})]").check()
    narrowed = launches_of_measure_sh(tmp_path, "mps", "programs")
    assert narrowed == [["mps", "benchmarks.solver"], ["mps", "benchmarks.jax_scan"]]
    (tmp_path / "launch/mpirun.sh").write_text("#!/bin/sh\nexit 3\n")
    assert subprocess.run(["scripts/measure.sh", "runs", "mps", "programs"], cwd=tmp_path, timeout=60).returncode == 1
