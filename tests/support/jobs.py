"""Running Python under the mpiexec that belongs to this interpreter's mpi4py."""

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.simnode.config import VARIABLE, VIOLATION

ROOT = Path(__file__).resolve().parents[2]
REAL = "the real GPUs"
_GPUS = "TEST_GPUS"  # passed on to jobs, whose ranks may each see only some
_LOCAL_RSH = str(Path(__file__).with_name("local-rsh.sh"))
_NOT_INHERITED = (
    VARIABLE,
    "PYTHONUNBUFFERED",  # ranks would write a line in pieces, and those of different ranks would mix
    "PYTHONDONTWRITEBYTECODE",  # every rank of every job would compile the package and the tests anew
)
_UUIDS = "from mpigpushare.cuda import device; print(*(gpu.device.uuid for gpu in device.visible()))"
_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, version[0], sep=",")
"""


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str

    def __str__(self):
        return f"exit status {self.returncode}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"

    def check(self):
        assert self.returncode == 0, str(self)
        return self


class Job:
    """A started command. Leaving its `with` block ends whatever is left of it."""

    def __init__(self, command, environment, *, cwd=ROOT, capture=True):
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(2)] if capture else [None, None]  # noqa: SIM115
        stdout, stderr = self._files
        self.process = subprocess.Popen(
            command, env=environment, cwd=cwd, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.end()
        for file in filter(None, self._files):
            file.close()

    def output(self):
        """Return stdout and stderr so far."""
        return [os.pread(file.fileno(), 1 << 26, 0).decode(errors="replace") if file else "" for file in self._files]

    def wait(self, timeout):
        """Return the Result. A timeout, or a violation on the simulated node, fails the test."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.end()
            result = Result(self.process.returncode, *self.output())
            raise AssertionError(f"the job was still running after {timeout} s; {result}") from None
        result = Result(self.process.returncode, *self.output())
        assert VIOLATION not in result.stderr, str(result)
        return result

    def end(self):
        if self.process.poll() is not None:
            return
        # Ranks leave the launcher's process group. A descriptor cannot come to mean another process.
        family = []
        for pid in descendants(self.process.pid):
            with contextlib.suppress(OSError):
                family.append(pidfd_open(pid))
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()
        for member in family:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(member, signal.SIGKILL)
            os.close(member)


def _system_call(*words):
    """Python from conda-forge lacks the two calls below. Their numbers are the same on x86-64, Arm and POWER."""
    result = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def pidfd_open(pid):
    return _system_call(434, pid, 0)


def pidfd_send_signal(fd, number):
    _system_call(424, fd, number, 0, 0)


def descendants(ancestor):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    found = [ancestor]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found[1:]


@functools.cache
def vendor():
    """Return the name and major version of mpi4py's MPI."""
    answer = subprocess.run([sys.executable, "-c", _VENDOR], capture_output=True, text=True, timeout=60)
    assert answer.returncode == 0, answer.stderr
    name, major = answer.stdout.strip().split(",")
    return name, int(major)


@functools.cache
def real_gpus():
    """Return the UUIDs of the machine's GPUs that the run may use. This process does not start CUDA for that."""
    if _GPUS in os.environ:
        return os.environ[_GPUS].split()
    return subprocess.check_output([sys.executable, "-c", _UUIDS], cwd=ROOT, text=True, timeout=120).split()


def showing(indices):
    """Return the variables that show a job only some of the real GPUs. Where there is one, it is left as it is."""
    gpus = real_gpus()
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus[int(index)] for index in indices)} if len(gpus) > 1 else {}


def is_open_mpi():
    return vendor()[0] == "Open MPI"


def _local_transports():
    return "self,sm" if vendor()[1] >= 5 else "self,vader"


def environment(node=None):
    """Return the environment for a process with no GPU (None), on a simulated Node, or on the first REAL GPU."""
    variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    variables.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if node is None:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif node is REAL:
        variables.update({_GPUS: " ".join(real_gpus()), **showing([0])})
    else:
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        variables.update(node.environment(variables), MPIGPUSHARE_CACHE_DIR=str(ROOT / ".pytest_cache/kernels"))
    if is_open_mpi():
        variables.update(
            OMPI_ALLOW_RUN_AS_ROOT="1",
            OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
            OMPI_MCA_mpi_yield_when_idle="1",
            OMPI_MCA_pml="ob1",
            OMPI_MCA_btl=_local_transports(),
            OMPI_MCA_btl_vader_single_copy_mechanism="none",
        )
    else:
        variables["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # or a waiting rank keeps its core from the one it waits for
    return variables


def _launcher(ranks, hosts):
    beside = Path(sys.executable).with_name("mpiexec")
    command = [str(beside) if beside.exists() else shutil.which("mpiexec") or "mpiexec", "-n", str(ranks)]
    if is_open_mpi():
        command += ["--oversubscribe", "--bind-to", "none"]
    if not hosts:
        return command
    assert sum(hosts) == ranks
    if not is_open_mpi():
        names = ",".join(f"127.0.0.{11 + host}:{count}" for host, count in enumerate(hosts))
        return [*command, "-launcher", "fork", "-hosts", names]
    if subprocess.run([_LOCAL_RSH, "trial", "true"], capture_output=True).returncode:
        import pytest

        pytest.skip("several hosts under Open MPI need the right to make a UTS namespace; MPICH does not")
    # Some installations of Open MPI 4 take each rank under a remote daemon for a node of its own.
    names = ["localhost", *(f"node{host}" for host in range(1, len(hosts)))]
    command += ["--host", ",".join(f"{name}:{count}" for name, count in zip(names, hosts, strict=True))]
    runtime, agent = ("--prtemca", "plm_ssh") if vendor()[1] >= 5 else ("--mca", "plm_rsh")
    command += [runtime, "plm", agent[-3:]]  # a machine without ssh may have been given another default
    command += [runtime, f"{agent}_agent", _LOCAL_RSH]
    command += [runtime, f"{agent}_no_tree_spawn", "1"]
    return [*command, "--mca", "btl", f"{_local_transports()},tcp", "--mca", "btl_tcp_if_include", "lo"]


def _by_rank(settings, quiet):
    """Return a command that gives each rank its own variables, and then runs its arguments."""
    cases = ""
    for rank, variables in enumerate(settings):
        steps = [f"export {name}={shlex.quote(value)}" for name, value in variables.items() if value is not None]
        steps += [f"unset {name}" for name, value in variables.items() if value is None]
        steps += ["exec >/dev/null"] * bool(quiet and rank)
        cases += f"{rank}) {'; '.join(steps)};; "
    return ["sh", "-c", f'case ${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}} in {cases}esac; exec "$@"', "rank"]


def _as_under_pals(hosts):
    """Yield each rank's variables of Cray's mpiexec, in place of the real launcher's. MPICH needs its PMI_SIZE."""
    hidden = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    hidden += ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    places = [(place, count) for count in hosts for place in range(count)]
    for rank, (place, count) in enumerate(places):
        own = {"PALS_RANKID": str(rank), "PALS_LOCAL_RANKID": str(place), "PALS_LOCAL_SIZE": str(count)}
        yield dict.fromkeys(hidden) | own


def start(
    *arguments, ranks=None, node=None, visible=None, hosts=None, env=None, wrapper=(), quiet=False, pals=False, **how
):
    """Start `python ARGUMENTS`, on some ranks or (None) with no launcher.

    `visible` gives each rank's CUDA_VISIBLE_DEVICES (None: unset), and `hosts` the number of ranks on
    each of several hosts. `wrapper` goes before mpiexec. `quiet` drops all stdout but rank 0's.
    With `pals` the ranks get the variables of Cray's mpiexec.
    """
    command = [sys.executable, *map(str, arguments)]
    variables = {**environment(node), **(env or {})}
    settings = [{} for _ in range(ranks or 1)]
    if visible is not None:
        for own, devices in zip(settings, visible, strict=True):
            own["CUDA_VISIBLE_DEVICES"] = devices
    if hosts:
        for own, host in zip(settings, host_of_each(hosts), strict=True):
            own["SIMNODE_HOST"] = str(host)
    if pals:
        for own, swapped in zip(settings, _as_under_pals(hosts or [ranks]), strict=True):
            own.update(swapped)
    if ranks:
        command = [*_launcher(ranks, hosts), *_by_rank(settings, quiet), *command]
    else:
        variables.update(settings[0])
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    return Job([*map(str, wrapper), *command], variables, **how)


def host_of_each(hosts):
    return [host for host, count in enumerate(hosts) for _ in range(count)]


def run(*arguments, timeout=120, **options):
    """Run `python ARGUMENTS` to its end, with the options of `start`."""
    with start(*arguments, **options) as job:
        return job.wait(timeout)


def call(function, *arguments, abort=True, **options):
    """Run a module-level function of a test on every rank, with arguments that survive repr.

    With `abort`, an exception on one rank ends the job, as under `python -m mpi4py`.
    """
    module, name = function.__module__, getattr(function, "path", function.__name__)
    code = f"import {module}; {module}.{name}(*{arguments!r})"
    return run(*["-m", "mpi4py"] * bool(abort and options.get("ranks")), "-c", code, **options)


def in_job(**options):
    """Make a test's body run in a job of its own, with the options of `run`. It takes no fixtures."""

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            call(test, *(parameters[name] for name in body.__code__.co_varnames[: len(parameters)]), **options).check()

        test.path = f"{body.__name__}.__wrapped__"
        return test

    return decorate
