"""`mpigpushare doctor --full`."""

import ctypes
import getpass
import json
import os
import socket
import sys
import time

import pytest

import mpigpushare as mgs
from mpigpushare import cli
from mpigpushare.algorithms import choice
from mpigpushare.cli.bench.cases import COLLECTIVES
from mpigpushare.cli.doctor import anonymous, findings
from tests.simnode import Node
from tests.support import jobs
from tests.test_bench_steps import NcclOverMpi

BRIEFLY = ("doctor", "--full", "--sizes", "4K", "--time", "0.001", "--nccl", "/home/someone/missing.so")
CALLS = [*COLLECTIVES, "send", "sendrecv", "isend", "exchange"]
simulated = pytest.mark.simulated


def tried(report):
    return {route["name"]: route for route in report["full"]["routes"] if route["checks"]}


def test_every_call_on_every_route_of_one_gpu(gpu_node):
    env = {"MPIGPUSHARE_EXECUTORS": "gpu"}  # the user's own setting stays
    result = jobs.run("-m", "mpigpushare", *BRIEFLY, "--json", ranks=2, node=gpu_node, env=env).check()
    routes = tried(report := json.loads(result.stdout))
    assert list(routes) == ["default", "wait=kernel", "MPIGPUSHARE_FLAGS=host", "MPIGPUSHARE_ROUTE=host", "host arrays"]
    for name, route in routes.items():
        assert (route["wrong"], route["error"], list(route["time_us"])) == ([], None, CALLS)
        assert route["checks"] == len(CALLS) * (2 if name == "host arrays" else 3) + 11  # kinds of memory, and plans
    assert routes["wait=kernel"]["algorithms"]["large"]["wait"] == "kernel"
    assert routes["MPIGPUSHARE_ROUTE=host"]["algorithms"]["large"]["memory"] == "host"
    _, stream, *_, nccl = report["full"]["routes"]
    assert (stream["name"], stream["same_as"]) == ("wait=stream", "default")
    assert nccl["unavailable"].startswith(".../missing.so")
    assert report["ranks"][0]["host"] == report["nodes"][0]["host"] == "<host 0>"
    for name in (socket.gethostname(), getpass.getuser()):
        assert f'"{name}"' not in result.stdout and f"/{name}/" not in result.stdout
    assert sys.prefix not in result.stdout and str(jobs.ROOT) not in result.stdout


class Nccl(NcclOverMpi):
    def ncclGetVersion(self, code):
        code._obj.value = 22809


def doctor_with(fault, names, *flags):
    """Run with only some calls, a stand-in for NCCL, and a fault."""
    from mpigpushare.cli.bench import nccl
    from mpigpushare.cli.doctor import calls

    calls.NAMES, calls.WITH_PLANS, calls.IN_NCCL = names, (), ("allreduce", "gather", "exchange")
    nccl._connect = lambda rig: (Nccl(rig), ctypes.c_void_p(1))
    nccl.leave, choice.CHAIN_CHUNK_BYTES = sys.exit, 1024
    scan = mgs.Group.scan

    def faulty_scan(group, x, **keywords):
        if fault == "wrong" and group.device and not hasattr(x, "owner"):  # only where it is staged
            return group.allreduce(x, **keywords)
        if fault == "raises" and group.rank == 1 and "MPIGPUSHARE_FLAGS" in os.environ:
            x = None
        if fault == "hangs" and not group.device:
            time.sleep(60)
        return scan(group, x, **keywords)

    mgs.Group.scan = faulty_scan
    sys.exit(cli.main([*BRIEFLY, *flags]))


@pytest.mark.quick(0)
@simulated
def test_several_gpus_beside_nccl_with_a_route_that_fails():
    arguments = "raises", ("allreduce", "scan", "send", "exchange")
    output = jobs.call(doctor_with, *arguments, abort=False, ranks=3, node=Node(gpus=4)).check().stdout
    lines = [line.split() for line in output.splitlines()]
    heading = "default wait=stream EXECUTORS=one FLAGS=host ROUTE=host host arrays NCCL"
    assert heading.split() in lines
    gaps = {
        line[0]: [index for index, cell in enumerate(line[3:]) if cell == "-"] for line in lines if line[2:3] == ["KiB"]
    }
    assert gaps == {"allreduce": [], "scan": [3, 6], "send": [3, 6], "exchange": [3]}
    assert ["default", "13", "of", "13", "results", "right"] in lines  # one is the chained scan
    assert output.count("12 of 12 results right\n") == 3 and "2 of 2 results right\n" in output
    assert "Problem: MPIGPUSHARE_FLAGS=host: scan of 4 KiB in device memory failed on rank 1: TypeError" in output
    assert "only 3 of the 4 GPUs" in output and "mpiexec -n 4" in output
    assert output.endswith("Collectives work, on host and GPU arrays.\n")


@simulated
def test_a_wrong_result_of_the_default_is_fatal():
    result = jobs.call(doctor_with, "wrong", ("scan",), "--json", abort=False, ranks=2, node=Node(mps=True))
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["full"]["nccl"]) == (1, False, "2.28.9")
    assert tried(report)["default"]["wrong"] == [{"what": "scan of 4104 B in private memory", "elements": 1026}]
    (fatal,) = (problem for problem in report["problems"] if problem["fatal"])
    assert fatal["what"].startswith("default: 1 of 3 results were wrong")


@pytest.mark.quick(0)
@simulated
def test_a_hang_does_not_cost_the_report():
    result = jobs.call(doctor_with, "hangs", ("scan",), "--timeout", "2", abort=False, node=Node(), timeout=50)
    assert result.returncode == 1
    assert "3 of 3 results right" in result.stdout
    assert "FATAL: host arrays: scan of 4 KiB in host memory hung" in result.stdout


def test_a_default_is_slower_only_than_a_sound_route_of_ours_and_by_a_margin():
    def route(name, *times, wrong=()):
        return {"name": name, "time_us": {"scan": times}, "wrong": wrong, "error": None}

    routes = [route("default", 100, 100), route("wait=stream", 90, 80), route("MPIGPUSHARE_FLAGS=host", 95, 50)]
    routes += [route("wait=kernel", 1, 1, wrong=[{}]), route("NCCL", 1, 1), route("host arrays", 1, 1)]
    assert list(findings.slower_defaults(routes, [4, 8])) == [
        {"call": "scan", "bytes": 8, "default_us": 100, "setting": "MPIGPUSHARE_FLAGS=host", "time_us": 50}
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rank 1 on n1.example.org, n10 and n1", "rank 1 on <host 0>, <host 1> and <host 0>"),
        ("n10.example.org: n100", "<host 1>: n100"),
        ("MPICH 4.3 (/scratch/bob-lab/env/lib/libmpi.so.12)", "MPICH 4.3 (.../libmpi.so.12)"),
        ("denied: '/home/Ada Byron/.cache/x', a:/u/bob/y", "denied: '.../x', a:.../y"),
        ("/dev/shm/ada_1 of ada, ~/bob/z, ../bob/z", "/dev/shm/<user>_1 of <user>, .../z, .../z"),
        ("/dev/shm is small; see launch/with-mps.sh, adapt", "/dev/shm is small; see launch/with-mps.sh, adapt"),
    ],
)
def test_names_are_taken_out_of_any_text(text, expected):
    report = {"ada": [{"what": text, "count": 1}]}
    cleaned = anonymous.scrub(report, ["n1.example.org", "n10"], {"ada", ""}, {"/home/Ada Byron", "", "a"})
    assert cleaned == {"ada": [{"what": expected, "count": 1}]}
