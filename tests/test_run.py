"""`python -m mpigpushare run`, and what needs a process of its own to show about Comm."""

import subprocess
import sys

import pytest

from tests.simnode import Node
from tests.support import jobs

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


@pytest.mark.parametrize("arguments", [[], ["-m"], ["-rc", "threads", "x.py"]], ids=str)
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
