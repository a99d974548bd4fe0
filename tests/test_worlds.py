"""Run tests/mpi under mpiexec, once in each world."""

import re
import shlex

import pytest

from tests.support import worlds


def pytest_generate_tests(metafunc):
    """A real world with tests of the GPU's memory is started twice, so that its others can run beside other jobs."""
    cases = []
    for world in worlds.table(metafunc.config.getoption("--gpu"), metafunc.config.getoption("--quick")):
        if world.real and world.nodes == 1 and world.tests == "tests/mpi":
            marks = [pytest.mark.real, pytest.mark.whole_gpu]
            cases.append(pytest.param(world, ["-m", "not whole_gpu"], id=world.name, marks=pytest.mark.real))
            cases.append(pytest.param(world, ["-m", "whole_gpu"], id=f"{world.name}-memory", marks=marks))
        else:
            cases.append(pytest.param(world, [], id=world.name, marks=[pytest.mark.real] * world.real))
    metafunc.parametrize(("world", "part"), cases)


def test_world(world, part, request):
    inner = shlex.split(request.config.getoption("--inner"))
    with world.start(["--quick"] * request.config.getoption("--quick") + part + inner) as job:
        result = job.wait(request.config.getoption("--world-timeout"))
    if inner and result.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("--inner selects no test of this world")
    if result.returncode:
        pytest.fail(str(result), pytrace=False)
    summary = re.search(r"^.*\b[1-9]\d* passed.*$", result.stdout, re.MULTILINE)
    assert summary, f"no test ran; {result}"
    details = re.sub(r"=+ MPI Information =+\n(?s:.*?)mpi4py config:\n(?: .*\n)*", "", result.stdout)
    request.node.user_properties.append(("world", f"{world.name}: {details if inner else summary[0]}"))
