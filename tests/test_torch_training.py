"""Training through the torch.distributed backend gives the losses of one process."""

import importlib.util
import json
import re

import pytest

from scripts.training import report, results
from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
PLACEMENTS = {
    "cpu": {},
    "time-sliced": {"node": jobs.REAL},
    "mps": {"node": jobs.REAL, "wrapper": [jobs.ROOT / "launch/with-mps.sh"]},
}
placements = pytest.mark.parametrize(
    "placement", [pytest.param(name, marks=pytest.mark.real if how else ()) for name, how in PLACEMENTS.items()]
)


def losses(placement, folder):
    """Return the losses of the job on 4 ranks, and of the job on 2. On a GPU, mpiexec starts them."""
    device = "cpu" if placement == "cpu" else "cuda"
    launches = {"forked": None} if placement == "cpu" else {"train_and_save": 4, "load_and_train": 2}
    printed = ""
    for function, ranks in launches.items():
        code = f"from tests.support import training; training.{function}({device!r}, {str(folder)!r})"
        printed += jobs.run("-c", code, ranks=ranks, timeout=300, **PLACEMENTS[placement]).check().stdout
    return map(json.loads, re.findall(r"^losses (.*)", printed, re.M))


def assert_close(runs, expected):
    print({name: f"{max(abs(a - b) for a, b in zip(run, expected, strict=True)):.1e}" for name, run in runs.items()})
    assert runs == dict.fromkeys(runs, pytest.approx(expected, rel=0, abs=1e-6))


@placements
def test_losses_and_checkpoints(placement, tmp_path):
    trained, resumed = losses(placement, tmp_path)
    alone = trained.pop("one process")
    assert list(trained) == ["ddp", "fsdp2", "hsdp", "tp", "fsdp2+tp", "pipeline"]
    assert len(set(alone)) == 4
    assert_close(trained, alone)
    assert list(resumed) == ["async_save", "save"]
    assert_close(resumed, alone[2:])


@pytest.mark.quick(0)
@placements
def test_the_example(placement):
    printed = jobs.run("examples/torch_parallel.py", ranks=2, timeout=300, **PLACEMENTS[placement]).check().stdout
    assert printed.count("the same as one process") == 3
    assert ("on cpu" if placement == "cpu" else "on cuda") in printed


@pytest.mark.quick(0)
def test_the_benchmark_runs():
    cases = ["ddp:none", "ddp:mpigpushare", "pipeline:mpigpushare:staged", "fsdp2:gloo:one-stream"]
    job = jobs.run("-m", "scripts.training", "--device=cpu", "--ranks=2", "--steps=2", *cases, timeout=300).check()
    assert re.findall(r" s  (\S+) .* loss ", job.stderr) == cases


def test_a_step_lasts_from_the_first_start_to_the_last_end():
    case = results.Case("ddp", "gloo")
    ranks = [results.Step(1.0, 1.5, 2.0, 1, 3.0), results.Step(1.25, 1.5, 2.5, 2, 5.0)]
    merged = results.result(case, [ranks] * (case.warm_up + 1))
    assert (merged["ms"], merged["issue_ms"], merged["allocations"], merged["losses"][-1]) == ([1500], [500], [3], 4)


@pytest.mark.parametrize(
    ("placement", "ours", "verdicts"),
    [
        (report.SLICED, 110, "+10.0%, at most 15%: met | 3.64x, at least 3.5x: met"),
        (report.SLICED, 120, "+20.0%, at most 15%: MISSED | 3.33x, at least 3.5x: MISSED"),
        (report.MPS, 110, "+10.0%, at most 6%: MISSED | 3.64x, at least 1x: met"),
    ],
)
def test_the_benchmark_judges_by_the_fastest_peer_that_finished(placement, ours, verdicts):
    times = {"none": 100, "mpigpushare": ours, "gloo": 400, "nccl": 50}
    cases = [{"case": f"ddp:{backend}", "ms": [time] * 20} for backend, time in times.items()]
    cases[-1]["failure"] = "hung"
    runs = [{"placement": placement, "description": "", "results": part} for part in (cases[:2], cases[2:])]
    assert verdicts in report.table(runs)
