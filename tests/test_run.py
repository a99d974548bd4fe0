"""`python -m mpigpushare run`, and what needs a process of its own to show about Comm."""

import os
import re
import subprocess
import sys

import pytest

from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.quick(1)
RUN = ("-m", "mpigpushare", "run")
INTRODUCTION = "import sys; print(__name__, sys.argv, sys.path[0], 'mpi4py.MPI' in sys.modules)"


@pytest.mark.parametrize("program", [["tools/main.py"], ["-m", "tools.main"], ["-c", INTRODUCTION]], ids=lambda p: p[0])
def test_a_program_starts_as_under_mpi4py(program, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/main.py").write_text(INTRODUCTION)
    command = [*program, "-h", "--version", "-m", "x", "--", "-c"]
    ours, theirs = (jobs.run(*runner, *command, cwd=tmp_path).check().stdout for runner in (RUN, ("-m", "mpi4py")))
    if program[0] == "-c":  # there, mpi4py leaves the directory where Python has ""
        theirs = theirs.replace(str(tmp_path), "")
    assert ours == theirs
    assert ours.endswith("False\n")


def test_a_program_can_come_from_standard_input():
    command = [sys.executable, *RUN, "-", "a"]
    done = subprocess.run(
        command, input=INTRODUCTION, env=jobs.environment(), capture_output=True, text=True, timeout=60
    )
    assert done.stdout.startswith("__main__ ['-', 'a']")


@pytest.mark.parametrize("arguments", [[], ["-m"], ["-rc", "threads", "x.py"], ["true"]], ids=str)
def test_a_bad_command_line_is_explained(arguments):
    result = jobs.run(*RUN, *arguments)
    assert result.returncode == 2
    assert "mpigpushare run: error:" in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("raise KeyError('lost')", 1), ("raise SystemExit(7)", 7)])
def test_a_rank_that_fails_ends_the_job(ending, status):
    code = f"from mpi4py import MPI\nif MPI.COMM_WORLD.rank: {ending}\nMPI.COMM_WORLD.recv(source=1)"
    result = jobs.run(*RUN, "-c", code, ranks=2, timeout=60)
    assert result.returncode == status
    assert ("KeyError: 'lost'" in result.stderr) == (status == 1)


def test_the_program_decides_how_and_when_mpi_starts():
    code = """
import mpi4py
mpi4py.rc.initialize = False
from mpigpushare import Comm
from mpi4py.MPI import COMM_SELF, COMM_WORLD, Finalize, Init, Is_initialized
print(Is_initialized(), mpi4py.rc.threads, type(COMM_WORLD) is type(COMM_SELF) is Comm)
Init()
COMM_WORLD.Bcast(bytearray(3))
COMM_WORLD.free()
Finalize()
"""
    assert jobs.run(*RUN, "-rc", "threads=False", "-c", code, ranks=1).check().stdout == "False False True\n"


def test_a_program_on_host_buffers_leaves_cuda_alone():
    code = """
import pickle, numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from tests.simnode import control
comm, x = MPI.COMM_WORLD, np.frombuffer(bytearray(16))
x += 1
comm.Allreduce(MPI.IN_PLACE, x)
comm.Ibcast(memoryview(x)).Wait()
assert x.tolist() == pkl5.Intracomm(comm).bcast(x).tolist() == [2, 2]
assert pickle.loads(pickle.dumps(comm)) is comm
for other in (MPI.Intracomm(comm), pkl5.Intracomm(MPI.COMM_SELF), MPI.COMM_NULL):
    restored = pickle.loads(pickle.dumps(other))
    assert (type(restored), restored) == (type(other), other)
print(control.counts["cuInit"], control.contexts())
"""
    assert jobs.run(*RUN, "-c", code, ranks=2, node=Node()).check().stdout.count("0 set()") == 2


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"], ids=["exit", "Finalize"])
def test_gpu_arrays_work_however_the_program_gets_its_communicator(ending, gpu_node):
    code = f"""
import cupy
from mpi4py import MPI
class Own(MPI.Intracomm): pass
world, x = MPI.COMM_WORLD, cupy.ones(1 << 16)
for comm in (world, world, world, world.Dup(), MPI.Comm.f2py(world.py2f()), Own(world), MPI.COMM_SELF):
    comm.Allreduce(MPI.IN_PLACE, x)
MPI.Comm.Sendrecv_replace(world, x, 1 - world.rank)
print("sum", float(x[-1]))
{ending}
"""
    result = jobs.run(*RUN, "-c", code, ranks=2, node=gpu_node).check()
    assert result.stdout.count("sum 64.0") == 2
    assert "mpigpushare" not in result.stderr


def test_the_groups_gpu_is_that_of_the_arrays_and_arrays_on_another_are_staged():
    code = """
import cupy
from mpi4py import MPI
from tests.simnode import control
comm = MPI.COMM_WORLD
for ordinal in (2 - comm.rank, 2):
    with cupy.cuda.Device(ordinal):
        x = cupy.ones(3)
    with cupy.cuda.Device(2 - comm.rank):
        comm.Allreduce(MPI.IN_PLACE, x)
    print(x.get().tolist(), comm._comm_group.group.device.ordinal == 2 - comm.rank)
"""
    assert jobs.run(*RUN, "-c", code, ranks=2, node=Node(gpus=3)).check().stdout.count("[2.0, 2.0, 2.0] True") == 4


def test_a_wait_for_a_stream_keeps_mpi_going_and_can_be_interrupted():
    code = """
import signal, time, cupy, numpy as np
from mpi4py import MPI
from tests.simnode import control
comm, strided = MPI.COMM_WORLD, MPI.DOUBLE.Create_vector(1 << 17, 1, 2).Commit()
x, host = cupy.ones(3), np.ones(1 << 18)
comm.Sendrecv_replace(x, 1 - comm.rank)
start = time.monotonic()
if comm.rank:
    comm.Recv([host, 1, strided], 0)
else:
    request = comm.Isend([host, 1, strided], 1)
    control.delay(4)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(2)
    try:
        comm.Send(x, 1)
    except KeyboardInterrupt:
        request.Wait()
print("in time", time.monotonic() - start < (1.9 if comm.rank else 3.9))
"""
    assert jobs.run(*RUN, "-c", code, ranks=2, node=Node()).check().stdout.count("True") == 2


def rows_of(stderr):
    """Return the table of --stats as {call: [count, bytes, route, why]}."""
    assert stderr.count("the MPI calls of") == 1, stderr
    heading, *lines = (line for line in stderr.splitlines() if line.startswith("  "))
    ends = {word: heading.index(word) + len(word) for word in ("count", "bytes", "seconds")}
    return {
        line.split()[0]: [
            line[: ends["count"]].split()[1],
            line[ends["count"] : ends["bytes"]].strip(),
            *re.split("  +", line[ends["seconds"] :].strip()),
        ]
        for line in lines
    }


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"], ids=["exit", "Finalize"])
def test_stats_are_one_table_of_every_ranks_calls(ending, gpu_node):
    code = f"""
import cupy, numpy as np
from mpi4py import MPI
comm, x = MPI.COMM_WORLD, cupy.ones(1 << 17)
for _ in range(3):
    comm.Allreduce(MPI.IN_PLACE, x)
comm.Ibcast(np.ones(5)).Wait()
comm.allgather(None)
comm.Recv(x) if comm.rank else comm.Send(x, 1)
{ending}
"""
    rows = rows_of(jobs.run(*RUN, "--stats", "-c", code, ranks=2, node=gpu_node).check().stderr)
    assert rows.pop("Allreduce")[::2] == ["6", "Group"]
    message = ["1", "1,048,576", "staged", "no --direct"]
    assert rows == {
        "Send": message,
        "Recv": message,
        "Ibcast": ["2", "80", "host"],
        "Wait": ["2", "", ""],
        "allgather": ["2", "", "host", "pickled"],
    }


@pytest.mark.parametrize(
    ("rank", "ending"), [(0, "raise KeyError"), (1, "sys.exit(3)"), (1, "os.kill(os.getpid(), 9)")]
)
def test_stats_wait_for_no_rank_that_has_failed(rank, ending):
    code = (
        f"import os, sys\nfrom mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\nif MPI.COMM_WORLD.rank == {rank}: {ending}"
    )
    result = jobs.run(*RUN, "--stats", "-c", code, ranks=2, timeout=60)
    assert result.returncode
    assert ("the MPI calls of rank 0" in result.stderr) == (rank == 0)


def test_stats_show_the_messages_that_direct_keeps_on_the_gpus(gpu_node):
    code = """
import cupy
from mpi4py import MPI
from mpigpushare.compat import statistics
comm, x = MPI.COMM_WORLD, cupy.ones(1 << 17)
while not comm.allreduce(any(route == "direct" for _, route, _ in statistics.totals)):
    comm.Recv(x) if comm.rank else comm.Send(x, 1)
MPI.COMM_SELF.Sendrecv_replace(x, 0)
MPI.Finalize()
"""
    stderr = jobs.run(*RUN, "--stats", "--direct", "-c", code, ranks=2, node=gpu_node, timeout=60).check().stderr
    for name in ("Send", "Recv"):
        assert re.search(rf"^  {name} +1 +1,048,576 +[\d.]+  direct$", stderr, re.MULTILINE), stderr
    assert re.search(r"^  Sendrecv_replace .* staged +the communicator is not direct$", stderr, re.MULTILINE), stderr


def test_stats_of_a_program_that_starts_mpi_itself():
    code = "from mpi4py import MPI\nMPI.Init_thread()\nMPI.COMM_WORLD.Barrier()\nMPI.Finalize()"
    result = jobs.run(*RUN, "--stats", "-rc", "initialize=False", "-c", code, ranks=2).check()
    assert rows_of(result.stderr) == {"Barrier": ["2", "", ""]}


HINTED = {
    "passed no GPU buffer": "comm.Allreduce(MPI.IN_PLACE, x.get())",
    "`run --direct`": "comm.Sendrecv_replace(x, 1 - comm.rank)",
    "cupy_allocator": "comm.Allreduce(MPI.IN_PLACE, x.copy())",
}


@pytest.mark.parametrize(("hint", "step"), HINTED.items(), ids=["unused", "direct", "allocator"])
def test_one_hint_says_what_would_have_helped(hint, step, gpu_node):
    code = f"""
import cupy
from mpi4py import MPI
from mpigpushare.compat import report
report._LEAST_SECONDS = report._LEAST_SHARE = 1e-9
comm, x = MPI.COMM_WORLD, cupy.ones(1 << 19)
{step}
"""
    stderr = jobs.run(*RUN, "-c", code, ranks=2, node=gpu_node).check().stderr
    assert stderr.count("mpigpushare") == stderr.count(hint) == 1


@jobs.in_job(ranks=1, node=Node())
def test_neither_a_kept_array_nor_one_of_our_allocator_counts_as_a_temporary():
    import cupy

    import mpigpushare as mgs
    from mpigpushare.compat.buffers import is_temporary

    kept = cupy.empty(1 << 20)
    assert [is_temporary(each) for each in (kept, kept, kept[1:], cupy.empty(8))] == [True, False, False, False]
    cupy.cuda.set_allocator(mgs.cupy_allocator)
    assert not is_temporary(cupy.empty(1 << 20))


@jobs.in_job(ranks=1)
def test_a_hint_needs_a_clear_loss():
    from mpigpushare.compat.report import remedy
    from mpigpushare.compat.statistics import NOT_DIRECT, STAGED

    def hint(calls, nbytes, spent, seconds):
        return remedy({("Recv", STAGED, NOT_DIRECT): [calls, nbytes, spent]}, seconds)

    assert "about 2.00 of 10.00 s" in hint(1000, 16e9, 2, 10)
    assert not hint(1000, 16e9, 2, 100)  # little of the run
    assert not hint(4_000_000, 16e9, 9, 10)  # small messages
    assert not hint(1, 16e6, 9, 10)  # a wait for a late rank


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("0", "0")])
def test_a_librarys_switch_is_set_unless_the_user_has_set_it(given, seen):
    code = "import os; print(os.environ['PYLOPS_MPI_CUDA_AWARE'])"
    assert jobs.run(*RUN, "-c", code, env={"PYLOPS_MPI_CUDA_AWARE": given}).check().stdout.strip() == seen


def test_the_workers_of_a_pool_take_gpu_arrays(gpu_node, tmp_path):
    (tmp_path / "pool.py").write_text("""
import cupy
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor, get_comm_workers
def task():
    get_comm_workers().Allreduce(MPI.IN_PLACE, x := cupy.ones(3))
    return float(x[0])
if __name__ == "__main__":
    with MPIPoolExecutor(2) as pool:
        print([future.result() for future in [pool.submit(task), pool.submit(task)]])
""")
    loopback = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}  # its shared memory serves one job
    result = jobs.run(*RUN, tmp_path / "pool.py", ranks=1, node=gpu_node, env=loopback).check()
    assert result.stdout == "[2.0, 2.0]\n"


@jobs.in_job(ranks=1)
def test_only_programs_of_this_interpreter_are_spawned_under_run():
    from mpigpushare.compat.spawning import under_run

    for options, program in (([], ["a.py", "-u"]), (["-u", "-X", "dev", "-Wmodule"], ["-m", "a"]), ([], ["-c", "1"])):
        changed = under_run(sys.executable, options + program, ["--direct"])
        assert changed == [*options, *RUN, "--direct", *program]
        assert under_run(sys.executable, changed, []) == changed
    for command, arguments in (
        ("sh", ["a.py"]),
        (None, None),
        (sys.executable, ["-u"]),
        (sys.executable, ["-um", "a"]),
    ):
        assert under_run(command, arguments, []) is None


@pytest.mark.parametrize("machine", ["no driver", "no bindings", "a GPU"])
def test_a_gpu_array_that_lies_in_host_memory_is_a_host_buffer(machine):
    code = f"""
import mmap, sys, types, numpy as np
if {machine == "no bindings"}: sys.modules["cuda"] = sys.modules["cuda.bindings"] = None
if {machine == "a GPU"}: import cupy; cupy.ones(1)
from mpi4py import MPI
def claimed(address):
    interface = dict(version=3, data=(address, False), shape=(2,), typestr="<f8")
    return types.SimpleNamespace(__cuda_array_interface__=interface)
x = np.ones(2)
MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, claimed(x.ctypes.data))
print(x.tolist())
if {machine != "a GPU"}:
    import mpigpushare, pytest
    unreadable = mmap.mmap(-1, 4096, prot=0)
    with pytest.raises(mpigpushare.CudaError, match="a GPU array was passed to MPI"):
        MPI.COMM_SELF.Sendrecv(claimed(MPI.buffer(unreadable).address), 0, 0, x)
"""
    result = jobs.run(*RUN, "-c", code, ranks=2, node=Node() if machine == "a GPU" else None).check()
    assert result.stdout.count("[2.0, 2.0]") == 2


@jobs.in_job(ranks=1, node=Node())
def test_a_bare_pointer_reaches_through_its_allocation_and_no_further():
    import cupy
    import numpy as np
    from mpi4py import MPI

    import mpigpushare as mgs

    comm, out = mgs.Comm(MPI.COMM_SELF), np.zeros(3)
    with mgs.Group() as group:
        shared = group.empty(8, "f8")
        for x in (cupy.empty(8), cupy.from_dlpack(shared)):
            x[:] = cupy.arange(8.0)
            for length, stride, expected in ((0, 2, [2, 4, 6]), (8, -1, [2, 1, 0])):
                pointer = MPI.buffer.fromaddress(x.data.ptr + 16, length)
                comm.Sendrecv([pointer, 1, MPI.DOUBLE.Create_vector(3, 1, stride).Commit()], 0, 0, out)
                assert out.tolist() == expected
            with pytest.raises(ValueError, match="message: it covers"):
                comm.Sendrecv([pointer, 1, MPI.DOUBLE.Create_vector(3, 1, 1 << 28).Commit()], 0, 0, out)


def test_a_ranks_handle_opens_in_its_children_unless_they_are_forked(tmp_path):
    (tmp_path / "parent.py").write_text("""
import multiprocessing, mpigpushare as mgs
def child(handle):
    try:
        print(handle.open(), flush=True)
    except mgs.Error as error:
        print(error, flush=True)
if __name__ == "__main__":
    with mgs.Group() as group:
        handle = group.export(group.empty(4, "int8"))
        for method in ("spawn", "forkserver", "fork"):
            (process := multiprocessing.get_context(method).Process(target=child, args=[handle])).start()
            process.join()
""")
    spawned, served, forked = jobs.run(tmp_path / "parent.py", ranks=1).check().stdout.splitlines()
    assert spawned == "<SharedArray int8[4] in host memory>"
    assert served == spawned
    assert "forked process" in forked


@pytest.mark.parametrize("flags", [(), ("--direct",)], ids=["staged", "direct"])
def test_a_communicator_is_the_same_through_any_object(gpu_node, flags):
    """Rank 1 has it from a Fortran handle, as from a binding of a library, or as an object of its own class."""
    code = """
import cupy, numpy
from mpi4py import MPI
class Own(MPI.Intracomm): pass
world = MPI.COMM_WORLD
for plain in (MPI.Intracomm.f2py(world.py2f()), MPI.Comm(world), Own(world)):
    whole = plain if world.rank else world
    for comm in (whole, whole.Dup(), whole.Split()):
        for xp in (numpy, cupy) * 2:
            x, out = xp.ones(1 << 16, "i8"), xp.zeros(1 << 16, "i8")
            comm.Allreduce(x, out)
            comm.Sendrecv(out, 1 - comm.rank, 0, x)
            assert set(x.tolist()) == {2}
"""
    jobs.run(*RUN, *flags, "-c", code, ranks=2, node=gpu_node).check()


def test_a_rank_that_does_not_vote_never_gets_a_ballot():
    """Its call is MPI's own, as from C. It stays unmatched, and the rank that waits says why."""
    code = """
import os, threading, numpy
from mpi4py import MPI
allreduce = MPI.Comm.Allreduce
import mpigpushare as mgs
from mpigpushare.node import waiting
waiting.WARN_AFTER, x = 0.2, numpy.ones(2, "i8")
threading.Timer(1.5, lambda: (print("still waiting", flush=True), os._exit(0))).start()
world = MPI.COMM_WORLD
allreduce(world, MPI.IN_PLACE, x) if world.rank else mgs.Comm(world).Allreduce(MPI.IN_PLACE, x)
print("returned", x, flush=True)
"""
    result = jobs.run("-c", code, ranks=2)
    assert "still waiting" in result.stdout and "returned" not in result.stdout, str(result)
    assert "Each must make the call from Python" in result.stderr


def test_a_direct_communicator_is_forgotten_whichever_object_frees_it():
    """MPI gives its handle to a later communicator, which need not be direct."""
    code = """
from mpi4py import MPI
from mpigpushare.compat.direct.communicators import by_handle
for name in ("Free", "free"):
    comm, request = MPI.Intracomm.f2py(MPI.COMM_WORLD.py2f()).Idup()
    request.Wait()
    assert comm.handle in by_handle
    getattr(comm, name)()
    assert list(by_handle) == [MPI.COMM_WORLD.handle], name
"""
    jobs.run(*RUN, "--direct", "-c", code, ranks=2).check()


@pytest.mark.parametrize(
    "start", [f"#!{sys.executable}", "#!/bin/sh\n'''exec' python \"$0\"\n'''"], ids=["pip", "long"]
)
def test_a_console_script_is_found_on_the_path(start, tmp_path):
    (tool := tmp_path / "bin/tool").parent.mkdir()
    tool.write_text(f"{start}\nimport sys\nfrom mpi4py import MPI\nprint(sys.argv, type(MPI.COMM_WORLD).__name__)")
    tool.chmod(0o755)
    options = {"cwd": tmp_path, "env": {"PATH": f"{tool.parent}:{os.environ['PATH']}"}}
    (tmp_path / "tool").mkdir()  # which Python cannot run
    assert jobs.run(*RUN, "tool", "-h", **options).check().stdout == f"{[str(tool), '-h']} Comm\n"
    (tmp_path / "tool/__main__.py").write_text("print('the local one')")
    assert jobs.run(*RUN, "tool", **options).check().stdout == "the local one\n"
