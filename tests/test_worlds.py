"""Run tests/mpi under mpiexec, once in each world."""

import re
import shlex

import pytest

from tests.support import worlds


def pytest_generate_tests(metafunc):
    table = worlds.table(metafunc.config.getoption("--gpu"), metafunc.config.getoption("--quick"))
    metafunc.parametrize("world", table, ids=[world.name for world in table])


def test_world(world, request):
    inner = shlex.split(request.config.getoption("--inner"))
    with world.start(["--quick"] * request.config.getoption("--quick") + inner) as job:
        result = job.wait(request.config.getoption("--world-timeout"))
    if inner and result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("--inner selects no test of this world")
    if result.returncode:
        pytest.fail(str(result), pytrace=False)
    summary = re.search(r"^.*\b[1-9]\d* passed.*$", result.stdout, re.MULTILINE)
    assert summary, f"no test ran; {result}"
    details = re.sub(r"=+ MPI Information =+\n(?s:.*?)mpi4py config:\n(?: .*\n)*", "", result.stdout)
    request.node.user_properties.append(("world", f"{world.name}: {details if inner else summary[0]}"))
