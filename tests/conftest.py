"""Options of the whole suite. tests/mpi runs only under --with-mpi, and all else only without it."""

from pathlib import Path

import pytest

from tests.support import jobs, selection

_MPI_TESTS = Path(__file__).parent / "mpi"
_MARKERS = (
    "gpu: needs a GPU, simulated or real; `kit` is then only GPU kits",
    "no_gpu: needs a world without a GPU",
    "simulated: needs the simulated node",
    "real: needs a real GPU",
    "several_nodes: needs more than one node",
    "one_node: needs all ranks on one node",
    "size(min, max=None): needs a number of ranks",
    "kits(*names): runs only with these array libraries",
    "worlds(*names): runs only in these worlds",
    "whole_gpu: it measures or fills the GPU's memory, so on a real one nothing may run beside it",
    "quick(count): a quick run takes only so many of its cases, since they are long or differ little",
    "once: it depends little on placement, so in a quick run no world repeats a case of another",
)


def pytest_addoption(parser):
    group = parser.getgroup("worlds")
    group.addoption("--gpu", action="store_true", help="use the real GPU instead of the simulated node")
    group.addoption("--quick", action="store_true", help="run a test only where it adds something")
    group.addoption("--inner", default="", help="arguments for the pytest in each world, whose output is shown")
    group.addoption("--world-timeout", type=float, default=1200, help="seconds that one world may take")
    group.addoption("--test-timeout", type=float, default=180, help="in a world: seconds for one test")
    group.addoption("--keep-going", action="store_true", help="in a world: go on if all ranks survive a failure")


def pytest_configure(config):
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_ignore_collect(collection_path, config):
    if collection_path != _MPI_TESTS.parent and collection_path.is_relative_to(_MPI_TESTS.parent):
        return collection_path.is_relative_to(_MPI_TESTS) != config.getoption("--with-mpi") or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Outside the worlds, `real` and `simulated` follow --gpu."""
    if config.getoption("--with-mpi"):
        return
    if any(item.path.is_relative_to(_MPI_TESTS) for item in items):
        raise pytest.UsageError("tests/mpi needs a world: python -m tests.support.worlds WORLD [ARGUMENTS]")
    for item in items:
        if config.getoption("--gpu") and "gpu_node" in item.fixturenames:
            item.add_marker("real")  # so that `-m real` selects it
    unwanted = "simulated" if config.getoption("--gpu") else "real"
    selection.keep(config, items, [item for item in items if not item.get_closest_marker(unwanted)])
    if config.getoption("--quick"):
        selection.keep(config, items, selection.sample(items))
    items.sort(key=lambda item: item.path.name != "test_worlds.py")  # the longest first, so that workers end together


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", ()):
        for name, text in report.user_properties:
            if name == "world":
                terminalreporter.write_line(text)


@pytest.fixture
def gpu_node(request):
    """The `node` for a job that needs one GPU: the first real one under --gpu, else a simulated one."""
    from tests.simnode import Node

    return jobs.REAL if request.config.getoption("--gpu") else Node()
