"""Every way for a program to end: a quiet exit or a clear error, never a hang or a crash, and no file left."""

import contextlib
import os
import select
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.mishaps import Reports

pytestmark = pytest.mark.quick(0)
IMPORTS = """
import os, sys, time
import numpy as np
import pytest
from mpi4py import MPI
import mpigpushare as mgs
from tests.support import kits, mishaps
rank = MPI.COMM_WORLD.rank
"""
GROUP = """
group = mgs.Group(timeout=600)
if group.device:
    group.device.use()
kit = kits.by_name("cupy" if group.device else "numpy")
x = kit.wrap(group.empty(300_000, np.float32))
kit.write(x, kit.put(np.full(x.shape, rank + 1, np.float32)))
table, plan = group.share(x), group.plan("allreduce", x)
y = group.allreduce(x)
"""
simulated = pytest.mark.simulated


def code(*parts):
    return "\n".join(map(textwrap.dedent, (IMPORTS, *parts)))


def run(*parts, ranks=2, **options):
    return jobs.run("-c", code(*parts), ranks=ranks, timeout=90, **options)


def assert_quiet(result):
    assert (result.returncode, result.stderr) == (0, ""), str(result)


@pytest.fixture(params=[pytest.param("host", marks=simulated), "gpu"])
def node(request, gpu_node):
    return gpu_node if request.param == "gpu" else None


def test_exit_with_everything_open_and_work_queued(node):
    assert_quiet(run(GROUP, "view = table[1 - rank]; kit.delay(0.3 * rank); plan()", node=node))


def test_a_peer_maps_memory_after_its_owner_has_reached_its_end(node):
    script = """
        if rank == 1:
            time.sleep(2)
            assert (kit.get(kit.wrap(table[0])) == 1).all()
    """
    assert_quiet(run(GROUP, script, node=node))


@pytest.mark.quick(1)
def test_views_outlive_their_table_their_group_and_their_owners_interpreter(node):
    script = """
        view = kit.wrap(table[1 - rank])
        table.close(), table.close()
        with pytest.raises(mgs.Error, match="this table is closed"):
            table[0]
        group.close(), group.close(), plan.close()
        del x, y, table, plan, group
        kit.release()
        time.sleep(rank)
        assert (kit.get(view) == 2 - rank).all()
    """
    assert_quiet(run(GROUP, script, node=node))


def test_finalising_mpi_first(node):
    script = """
        result = plan()
        MPI.Finalize()
        assert (kit.get(result) == 3).all()
        for call in (group.barrier, plan):
            with pytest.raises(mgs.Error, match="after MPI_Finalize"):
                call()
        with pytest.raises(mgs.LaunchError, match="after MPI_Finalize"):
            mgs.Group()
        if rank:
            group.close()
    """
    assert_quiet(run(GROUP, script, node=node))


@simulated
def test_closing_from_an_exit_handler_that_runs_after_ours():
    assert_quiet(run("import atexit; atexit.register(lambda: group.close())", GROUP))


def test_a_forked_child_is_refused_and_harms_nothing(node):
    script = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        handle = group.export(x)

        def child():
            for call in (group.barrier, plan, handle.open, lambda: group.empty(1, "u1"), mgs.Group):
                with pytest.raises(mgs.Error, match="fork"):
                    call()
            plan.close(), table.close(), group.close()

        worker = multiprocessing.get_context("fork").Process(target=child)
        worker.start(), worker.join()
        assert worker.exitcode == 0
        assert mgs.sharing.ledger.is_own_and_valid(table._offers[rank].tickets[0])
        assert (kit.get(plan()) == 3).all() and (kit.get(kit.wrap(table[1 - rank])) == 2 - rank).all()
        group.close()
    """
    assert_quiet(run(GROUP, script, node=node))


@simulated
def test_a_forked_child_that_exits_is_kept_out_of_finalize():
    script = """
        if not (child := os.fork()):
            with group, table:
                sys.exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert (plan() == 3).all()
    """
    assert "must end with os._exit" in run(GROUP, script).check().stderr


@simulated
def test_a_forked_child_does_not_hide_its_parents_death():
    hide = "from tests.support import mishaps; mishaps.hide_death_from_launcher()"
    script = """
        if rank == 1:
            time.sleep(20) or os._exit(0) if not os.fork() else os.kill(os.getpid(), 9)
        mishaps.shorten(group, 15)
        group.barrier()
    """
    result = jobs.run("-c", f"{hide}\n{code(GROUP, script)}", ranks=2, timeout=90)
    assert result.returncode != 0 and "PeerFailedError: rank 1 on " in result.stderr, str(result)


@pytest.mark.quick(1)
@simulated
@pytest.mark.parametrize(
    "setting",
    ["", GROUP, GROUP + "group.close()", GROUP + "sys.excepthook = sys.__excepthook__"],
    ids=["no group yet", "open", "closed", "hook replaced"],
)
def test_an_uncaught_error_ends_ranks_that_wait_in_mpi(setting):
    result = run(setting, "1 / rank; MPI.COMM_WORLD.Barrier()")
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr, str(result)


@pytest.mark.quick(1)
@simulated
@pytest.mark.parametrize("ranks", [None, 2])
def test_an_uncaught_error_after_finalize(ranks):
    result = run(GROUP, "MPI.Finalize(); 1 / 0", ranks=ranks)
    assert result.returncode == 1 and "ZeroDivisionError" in result.stderr, str(result)


@simulated
def test_an_exit_status_still_aborts_under_mpi4pys_runner():
    script = code(GROUP, "MPI.COMM_WORLD.Barrier() if rank else sys.exit(3)")
    assert jobs.run("-m", "mpi4py", "-c", script, ranks=2, timeout=90).returncode == 3


@pytest.mark.quick(1)
def test_a_failure_that_no_call_could_raise_fails_the_exit(gpu_node):
    script = """
        if rank == 0:
            plan()
            kit.synchronize()
            print("synchronized", flush=True)
    """
    result = run(GROUP, script, node=gpu_node)
    assert result.returncode != 0 and "rank 1 exited while rank 0 was waiting" in result.stderr, str(result)


@simulated
def test_errors_that_every_rank_has_handled_do_not():
    script = """
        with pytest.raises(mgs.PeerFailedError if rank else KeyError), group:
            group.barrier() if rank else {}[0]
    """
    assert_quiet(run(GROUP, script))


@simulated
@pytest.mark.parametrize("hosts", [None, (1, 1)])
def test_after_a_handled_timeout_the_exit_does_not_wait_for_ever(hosts):
    script = """
        mgs.node.shutdown.PATIENCE = 2
        mishaps.shorten(group, 1)
        time.sleep(600 * rank)
        with pytest.raises(mgs.TimeoutError), group:
            group.barrier()
    """
    result = run(GROUP, script, hosts=hosts)
    assert result.returncode != 0 and "the job is ended in 2 s" in result.stderr, str(result)


def _sockets():
    return {line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_file_and_no_socket(node, tmp_path, number):
    script = f"""
        from pathlib import Path
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        mine = [fd for fd in Path("/proc/self/fd").glob("*") if fd.exists() and "mpigpushare" in os.readlink(fd)]
        maps = Path("/proc/self/maps").read_text().splitlines()
        mishaps.Reports({str(tmp_path)!r}).write(
            rank,
            pid=os.getpid(),
            on_gpu=kit.on_gpu,
            socket="@mpigpushare-" + mgs.node.process.me.token,
            files=[(os.readlink(path), path.stat().st_mode & 0o777, path.stat().st_nlink) for path in mine],
            shared=[line.split(maxsplit=5)[-1] for line in maps if " rw-s " in line and "mpigpushare" in line],
        )
        while True:
            group.allreduce(x, out=y)
    """
    without_mps = {"CUDA_MPS_PIPE_DIRECTORY": tmp_path / "absent"}  # a killed client can harm a server's others
    with jobs.start("-c", code(GROUP, script), ranks=2, node=node, env=without_mps) as job:
        reports = list(Reports(tmp_path).await_count(2).values())
        assert len(reports) == 2 and {report["socket"] for report in reports} <= _sockets(), job.output()
        ranks = [jobs.pidfd_open(report["pid"]) for report in reports]
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                jobs.pidfd_send_signal(rank, number)
        assert job.wait(60).returncode != 0
    for rank, report in zip(ranks, reports, strict=True):
        assert select.select([rank], [], [], 10)[0]  # it has ended
        os.close(rank)
        assert report["on_gpu"] == bool(node)
        assert report["socket"] not in _sockets()
        assert {tuple(file) for file in report["files"]} == {("/memfd:mpigpushare (deleted)", 0o600, 0)}
        assert set(report["shared"]) == {"/memfd:mpigpushare (deleted)"}


def test_a_small_dev_shm_is_no_limit(node):
    wrapper = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    script = f"""
        assert kit.on_gpu == {bool(node)}
        big = np.asarray(group.empty(100 << 20, np.uint8, memory="host"))
        big[:] = 1
        assert (group.allreduce(big) == 2).all()
        if kit.on_gpu:
            assert (kit.get(group.allreduce(kit.put(big))) == 2).all()
        with pytest.raises(MemoryError, match="shared host memory"):
            group.empty(1 << 46, np.uint8, memory="host")
    """
    assert_quiet(run(GROUP, script, node=node, wrapper=wrapper))


@simulated
@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
def test_another_user_is_given_nothing():
    script = """
        import socket, warnings
        from mpigpushare.node import process, watchdog
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # Python's own, from 3.12 on
        if not (child := os.fork()):
            os.setuid(65534)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.connect(watchdog._address(process.me))
                try:
                    connection.send(b"ledger stranger")
                    fds = socket.recv_fds(connection, 256, 1)[1]
                except ConnectionError:
                    fds = []
            os._exit(len(fds))
        assert os.waitpid(child, 0)[1] == 0
        os.close(watchdog.request(process.me, "ledger", "friend", 10)[1])
    """
    assert_quiet(run(GROUP, script, ranks=1))


def test_a_group_that_is_left_open_still_logs_its_statistics():
    code = "import numpy, mpigpushare; group = mpigpushare.Group(); group.allreduce(numpy.ones(4))"
    log = jobs.run("-c", code, ranks=2, env={"MPIGPUSHARE_LOG": "info"}).check().stderr
    assert log.count("on the Group of ranks 0, 1:") == 2


@pytest.mark.parametrize(
    "printing",
    [
        "try: int('x')\nexcept ValueError: sys.excepthook(*sys.exc_info())",
        "import code; code.InteractiveInterpreter().runsource('int(\"x\")')",
        "import ctypes; ctypes.pythonapi.PyRun_SimpleString(b'int(\"x\")')",
    ],
    ids=["by hand", "by a console", "from C"],
)
def test_an_error_that_is_only_printed_fails_nothing(printing):
    """The last is how Cython reports the error of a destructor."""
    result = run("group = mgs.Group(timeout=20)", printing, "assert group.allreduce(np.ones(1))[0] == 2").check()
    assert "ValueError" in result.stderr
