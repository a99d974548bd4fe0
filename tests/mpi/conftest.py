"""One rank's side of a world: which tests run, their fixtures, and ending the job when one fails."""

import faulthandler
import functools
import gc
import importlib
import os
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import kits, selection, worlds

GROUP_TIMEOUT = 60
_GRACE_SECONDS = 3


@functools.cache
def _comm():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@functools.cache
def _world():
    size = _comm().size
    world = worlds.BY_NAME.get(os.environ.get(worlds.VARIABLE)) or worlds.World(f"host-{size}", size)
    if size != world.size:
        raise pytest.UsageError(f"{world.name} has {size} ranks: is mpiexec from the same MPI as mpi4py's?")
    return world


class Referee:
    """Keeps the ranks in step, so that a failure on one is reported instead of hanging the others."""

    def __init__(self, config):
        self.config, self.comm = config, _comm().Dup()
        self.stderr = os.dup(2)  # pytest captures the real one during tests
        self.failed_now = False
        self.failures = 0  # tests that have failed on any rank

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        timeout = self.config.getoption("--test-timeout")
        faulthandler.dump_traceback_later(timeout, exit=True, file=self.stderr)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        return result

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._tell(report)
        if report.when == "call" or (report.when == "setup" and not report.passed):
            self._meet()
        elif report.failed:
            self.comm.Abort(1)

    def pytest_collectreport(self, report):
        if report.failed:
            self._tell(report)
            self.comm.Abort(1)

    def pytest_unconfigure(self):
        if self.failures:  # a failed test may have left things that would hang at exit
            print(flush=True)
            self.comm.Barrier()
            self.comm.Abort(1)

    def _tell(self, report):
        self.failed_now = True
        captured = "".join(f"--- {title}\n{text}\n" for title, text in report.sections)
        text = f"\n=== FAILED on rank {self.comm.rank}: {report.nodeid}\n{report.longreprtext}\n{captured}"
        os.write(self.stderr, text.encode())

    def _meet(self):
        own, total = bytearray([self.failed_now]), bytearray(1)
        request, start = self.comm.Iallreduce(own, total), time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if self.failed_now and waited > _GRACE_SECONDS:
                self.comm.Abort(1)
            time.sleep(min(waited / 4, 0.005))
        self.failed_now = False
        self.failures += bool(total[0])
        if total[0] and not self.config.getoption("--keep-going"):
            time.sleep(0.2)  # for the launcher to pass on every rank's report
            self.comm.Abort(1)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if not config.getoption("--with-mpi"):
        return
    world, rank = _world(), _comm().rank
    config.option.tbstyle = "short"
    config.pluginmanager.register(Referee(config), "referee")
    if world.placement:
        from mpigpushare.cuda import device

        device.visible()[world.ordinal(rank)].device.use()


@pytest.hookimpl(tryfirst=True)  # before -k, which must not change what a world is dealt
def pytest_collection_modifyitems(config, items):
    if config.getoption("--with-mpi"):
        selection.keep(config, items, [item for item in items if selection.suits(item, _world())])
        if config.getoption("--quick"):
            selection.keep(config, items, selection.share_of(_world(), items))
        items.sort(key=lambda item: "jax" in item.fixturenames)


def pytest_collection_finish(session):
    """Hide pytest's and the libraries' objects from the collector, which tests call thousands of times."""
    if session.config.getoption("--with-mpi"):
        if {"torch", "torch_cpu"} & {*_world().host_kits(), *_world().gpu_kits()}:
            importlib.import_module("torch")
        gc.collect()
        gc.freeze()


def pytest_generate_tests(metafunc):
    if not metafunc.config.getoption("--with-mpi"):
        return
    host, gpu = _world().host_kits(), _world().gpu_kits()
    either = gpu if metafunc.definition.get_closest_marker("gpu") else host + gpu
    for fixture, names in {"kit": either, "host_kit": host, "gpu_kit": gpu}.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


def _kit(request):
    return kits.by_name(request.param)


kit, host_kit, gpu_kit = (pytest.fixture(_kit, name=name) for name in ("kit", "host_kit", "gpu_kit"))


@pytest.fixture
def tmp_path():
    """Ranks would race in pytest's common folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def world():
    return _world()


@pytest.fixture(scope="session")
def comm():
    return _comm()


@pytest.fixture(scope="session")
def gpu(world, comm):
    """This rank's GPU, whose context is current."""
    from mpigpushare.cuda import device

    return device.visible()[world.ordinal(comm.rank)]


@pytest.fixture(scope="session")
def sim():
    from tests.simnode import control

    return control


@pytest.fixture(scope="module")
def _groups():
    """By the number of failures so far: a failed test may have left its Group out of step."""
    groups = {}
    yield groups
    if groups:
        groups[max(groups)].close()


@pytest.fixture
def group(request, _groups):
    """A Group of all ranks that the tests of one module share."""
    import mpigpushare as mgs

    failures = request.config.pluginmanager.get_plugin("referee").failures
    if failures not in _groups:
        _groups[failures] = mgs.Group(timeout=GROUP_TIMEOUT)
    return _groups[failures]


@pytest.fixture
def jax(group):
    """Its tests run last: from then on XLA queries its streams every 5 s, which spoils a capture in global mode."""
    return kits.jax_for(group.device)


@pytest.fixture(autouse=True)
def _no_violations(world):
    yield
    if world.simulated:
        from tests.simnode import control

        assert control.take_violations() == []


@pytest.fixture(autouse=True)
def _one_calling_thread():
    """Autograd's thread outlives the test in which it made a call."""
    from mpigpushare.node import callers

    own = callers.thread.token
    callers.threads.intersection_update([each for each in callers.threads if each() is own])


@pytest.fixture(autouse=True)
def _no_failure_at_exit():
    """Else the world would end with status 1 after its last test, and nothing would say which one was the cause."""
    from mpigpushare.node import shutdown

    yield
    assert shutdown._status == 0


@pytest.fixture
def bench(gpu, comm, world):
    from tests.support.workbench import Workbench

    bench = Workbench(gpu, comm, simulated=world.simulated)
    yield bench
    bench.finish()
