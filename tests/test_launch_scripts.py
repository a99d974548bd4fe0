"""The MPS and mpiexec wrappers in launch/, and their commands. The sbatch scripts are submitted in slurm/."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.slurm.mock_mps import MockMPS
from tests.support.polling import eventually

pytestmark = pytest.mark.quick(1)
LAUNCH = Path(__file__).parents[1] / "launch"
WITH_MPS = LAUNCH / "with-mps.sh"
MPIRUN = LAUNCH / "mpirun.sh"
COMMAND = [sys.executable, "-m", "mpigpushare"]
AWKWARD = ["two words", "it's", 'say "hi"', "$HOME `id` *", "", "back\\slash", "-n"]
# The suite itself may be running under a launcher or a real MPS daemon.
INHERITED = ("OMPI_COMM_WORLD_", "MPI_LOCAL", "PALS_", "SLURM_", "CUDA_MPS_")


def environment(**extra):
    own = {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)}
    return {**own, "PYTHON": sys.executable, **extra}


def run(*command, env, **options):
    command = ["timeout", "-k", "5", "120", *command]
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def mps(tmp_path):
    with MockMPS(tmp_path) as mock:
        yield mock


@pytest.fixture
def env(mps):
    return environment(**mps.environment)


def test_the_command_runs_between_the_daemons_start_and_quit(mps, env):
    done = run(WITH_MPS, "nvidia-cuda-mps-control", env=env, input="client\n")
    assert done.returncode == 0, done.stderr
    assert mps.requests() == ["start", "client", "quit"]
    assert mps.leftovers() == []


def test_the_daemon_is_a_private_child_of_the_wrapper(mps, env):
    code = """
import os, pathlib
pipe, log = (pathlib.Path(os.environ[f"CUDA_MPS_{name}_DIRECTORY"]) for name in ("PIPE", "LOG"))
assert pipe.is_dir() and log.is_dir() and pipe.parent == log.parent
print(os.getppid(), oct(pipe.parent.stat().st_mode & 0o777), pipe)
"""
    done = run(WITH_MPS, *python(code), env={**env, "CUDA_MPS_PIPE_DIRECTORY": "/the/sites/own"})
    [daemon] = mps.daemons()
    assert done.stdout.split() == [str(daemon["parent"]), "0o700", daemon["pipe"]], done.stderr
    assert Path(daemon["pipe"]).is_relative_to(mps.base)


def test_arguments_arrive_intact_under_mps(env):
    done = run(WITH_MPS, *python("import json, sys; print(json.dumps(sys.argv[1:]))"), *AWKWARD, env=env)
    assert json.loads(done.stdout) == AWKWARD


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -KILL $$"], 137), (["no-such-command"], 127)],
)
def test_a_failure_keeps_its_status_and_stops_the_daemon(mps, env, command, status):
    assert run(WITH_MPS, *command, env=env).returncode == status
    assert mps.requests() == ["start", "quit"]
    assert mps.leftovers() == []


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda s: s.name)
def test_a_signal_reaches_the_command_before_the_daemon_stops(mps, env, sent):
    code = """
import signal, subprocess, sys, time
assert signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
def leave(number, frame):
    time.sleep(0.2)
    subprocess.run("nvidia-cuda-mps-control", input=b"client")
    sys.exit(40 + number)
signal.signal(int(sys.argv[1]), leave)
print("running", flush=True)
for _ in range(600):  # a signal that comes just before a sleep is handled only after it
    time.sleep(0.1)
"""

    def as_in_a_terminal():  # Under nohup or `&` the suite passes on signals that are ignored.
        for number in signal.SIGHUP, signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    command = [WITH_MPS, *python(code), str(sent.value)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as wrapper:
        assert wrapper.stdout.readline() == b"running\n"
        wrapper.send_signal(sent)
        assert wrapper.wait(30) == 40 + sent
    assert mps.requests() == ["start", "client", "quit"]
    assert mps.leftovers() == []


def test_the_daemon_does_not_outlive_a_killed_wrapper(mps, env):
    with subprocess.Popen([WITH_MPS, "cat"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as wrapper:
        os.write(wrapper.stdin.fileno(), b"running\n")
        assert wrapper.stdout.readline() == b"running\n"
        assert len(mps.running()) == 1
        wrapper.kill()
        assert eventually(lambda: not mps.running())


@pytest.mark.quick(0)
def test_a_daemon_that_will_not_quit_is_ended(mps, env):
    done = run(WITH_MPS, "true", env={**env, "MOCK_MPS_FAULT": "stuck", "MPS_TIMEOUT": "3"})
    assert done.returncode == 0
    assert "did not quit" in done.stderr
    assert mps.leftovers() == []


def test_the_command_does_not_run_without_its_daemon(mps, env):
    done = run(WITH_MPS, "echo", "ran", env={**env, "MOCK_MPS_FAULT": "no-start"})
    assert (done.returncode, done.stdout) == (1, "")
    assert "the mock has no GPU" in done.stderr
    assert "did not start" in done.stderr
    assert mps.leftovers() == []


def test_the_daemon_takes_over_the_choice_of_gpus(mps, env):
    show = ["sh", "-c", "echo ${CUDA_VISIBLE_DEVICES-unset}"]
    assert run(WITH_MPS, *show, env={**env, "CUDA_VISIBLE_DEVICES": "2,3"}).stdout == "unset\n"
    assert run(WITH_MPS, *show, env={**env, "CUDA_VISIBLE_DEVICES": ""}).stdout == "\n"
    assert [daemon["visible"] for daemon in mps.daemons()] == ["2,3", ""]


def test_two_commands_get_two_daemons(mps, env):
    assert run(WITH_MPS, WITH_MPS, "true", env=env).returncode == 0
    assert mps.requests() == ["start", "start", "quit", "quit"]
    assert mps.leftovers() == []


def test_ranks_share_a_daemon_until_the_last_has_finished(mps, env):
    code = """
import json, os, subprocess, time
from mpi4py import MPI
MPI.Finalize()
daemon = json.loads(open(os.environ["MOCK_MPS_RECORD"]).readline())
time.sleep(0 if daemon["parent"] == os.getppid() else 1)  # The rank that started the daemon finishes first.
subprocess.run("nvidia-cuda-mps-control", input=b"client", check=True)
"""
    done = run(MPIRUN, "-n", "3", WITH_MPS, *python(code), env=env)
    assert done.returncode == 0, done.stderr
    assert mps.requests() == ["start", "client", "client", "client", "quit"]
    assert mps.leftovers() == []


@pytest.mark.parametrize("start", ['exec "$@"', 'PALS_APID=c0ffee "$@" || exit'], ids=["children", "grandchildren"])
def test_ranks_of_crays_mpiexec_share_a_daemon(mps, env, start):
    swap = "unset OMPI_COMM_WORLD_LOCAL_RANK MPI_LOCALRANKID; export PALS_LOCAL_SIZE=3"
    code = "import subprocess, mpi4py.MPI; subprocess.run('nvidia-cuda-mps-control', input=b'client', check=True)"
    done = run(MPIRUN, "-n", "3", "sh", "-c", f"{swap}; {start}", "rank", WITH_MPS, *python(code), env=env)
    assert done.returncode == 0, done.stderr
    assert mps.requests() == ["start", "client", "client", "client", "quit"]
    assert mps.leftovers() == []


def test_ranks_that_each_call_their_gpu_0_share_a_daemon_only_if_it_is_the_same(mps, env):
    step = {**env, "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "CUDA_VISIBLE_DEVICES": "0"}
    command = [WITH_MPS, "sh", "-c", 'echo "$CUDA_MPS_PIPE_DIRECTORY"; cat']
    ranks = [
        subprocess.Popen(command, env={**step, "MOCK_ALLOWED_GPU": gpu}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for gpu in "aab"
    ]
    first, second, third = (rank.stdout.readline() for rank in ranks)
    for rank in ranks:
        rank.stdin.close()
        rank.stdout.close()
    assert [rank.wait(30) for rank in ranks] == [0] * 3
    assert first == second != third
    assert (len(mps.daemons()), mps.leftovers()) == (2, [])


@pytest.mark.parametrize("script", [WITH_MPS, MPIRUN], ids=lambda path: path.name)
def test_no_arguments_give_the_usage(script):
    done = run(script, env=environment())
    assert done.returncode == 2
    assert "usage:" in done.stderr


def test_a_machine_without_mps_is_told_so(tmp_path):
    done = run("env", f"PATH={tmp_path}", shutil.which("bash"), WITH_MPS, "true", env=environment())
    assert done.returncode == 1
    assert "nvidia-cuda-mps-control is not on PATH" in done.stderr


def test_an_unusable_directory_is_named(env, tmp_path):
    done = run(WITH_MPS, "true", env={**env, "MPS_TMPDIR": str(tmp_path / "missing")})
    assert done.returncode == 1
    assert "set MPS_TMPDIR" in done.stderr


@pytest.mark.real
def test_ranks_on_a_real_gpu_go_through_mps():
    code = """
import os
from cuda.bindings import driver
from mpi4py import MPI
assert driver.cuInit(0) == (0,)
_, device = driver.cuDeviceGet(0)
assert driver.cuDevicePrimaryCtxRetain(device)[0] == 0
_, on = driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MPS_ENABLED, device)
seen = MPI.COMM_WORLD.gather((on, os.environ["CUDA_MPS_PIPE_DIRECTORY"]))
if seen:
    assert len(set(seen)) == 1
    print(*seen[0])
"""
    for order in [WITH_MPS, MPIRUN, "-n", "2"], [MPIRUN, "-n", "2", WITH_MPS]:
        done = run(*order, *python(code), env=environment())
        assert done.returncode == 0, done.stderr
        assert "with-mps.sh" not in done.stderr
        enabled, pipes = done.stdout.split()
        assert enabled == "1"
        assert not Path(pipes).exists()


GATHER_ARGUMENTS = """
import json, sys
from mpi4py import MPI
seen = MPI.COMM_WORLD.gather([sys.prefix, *sys.argv[1:]])
if seen:
    print(json.dumps(seen))
"""


def test_mpirun_starts_one_world_of_more_ranks_than_cores():
    bare = {name: value for name, value in environment().items() if not name.startswith(("OMPI_", "PRTE_"))}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    done = run("taskset", "-c", cores, MPIRUN, "-n", "5", "python", "-c", GATHER_ARGUMENTS, *AWKWARD, env=bare)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[sys.prefix, *AWKWARD]] * 5


def test_mpirun_ends_the_job_when_a_rank_fails():
    code = "import os; from mpi4py import MPI; w = MPI.COMM_WORLD; w.rank and os._exit(3); w.Barrier()"
    assert run(MPIRUN, "-n", "2", *python(code), env=environment()).returncode not in (0, 124, 137)


@pytest.fixture
def site(tmp_path):
    """Make a machine whose mpi4py loads the given MPI and whose PATH has the given launchers."""
    banners = {"Open MPI": "mpiexec (Open MPI) 5.0.8", "MPICH": "HYDRA build details:"}

    def script(path, body):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def make(loaded, launchers):
        tools = tmp_path / "tools"
        script(tools / "python", f'case "$2" in *vendor*) echo {loaded};; *) echo {tools};; esac')
        for name in "bash", "env", "nproc", "timeout":
            (tools / name).symlink_to(shutil.which(name))
        for name in launchers:
            script(tmp_path / name / "mpiexec", f'[ "$1" = --version ] && echo "{banners[name]}" || echo {name}')
        return {"PATH": ":".join(str(tmp_path / name) for name in [*launchers, "tools"])}

    return make


@pytest.mark.parametrize("loaded", ["Open MPI", "MPICH"])
def test_mpirun_picks_the_launcher_of_mpi4pys_mpi(site, loaded):
    assert run(MPIRUN, "-n", "2", "true", env=site(loaded, ["Open MPI", "MPICH"])).stdout == f"{loaded}\n"


def test_mpirun_refuses_a_launcher_of_another_mpi(site):
    done = run(MPIRUN, "-n", "2", "true", env=site("MPICH", ["Open MPI"]))
    assert (done.returncode, done.stdout) == (1, "")
    assert "mpi4py loads MPICH" in done.stderr


def test_mpirun_says_when_python_has_no_mpi():
    done = run(MPIRUN, "-n", "2", "true", env=environment(PYTHON="false"))
    assert done.returncode == 1
    assert "set PYTHON" in done.stderr


@pytest.mark.parametrize("script", ["gpu-per-rank.sbatch", "shared-gpu.sbatch"])
def test_a_batch_script_names_the_plugin_unless_the_site_knows_better(tmp_path, script):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$1"\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()

    def first_option(vendor, version, **extra):
        source = f"get_vendor = lambda: ({vendor!r}, (4, 0, 0))\nGet_library_version = lambda: {version!r}\n"
        (tmp_path / "mpi4py/MPI.py").write_text(source)
        env = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHONPATH=str(tmp_path), **extra)
        done = run("bash", LAUNCH / script, "x.py", env={**env, "PYTHONDONTWRITEBYTECODE": "1"})
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    cray = "MPICH", "MPI VERSION    : CRAY MPICH version 8.1.25.17 (ANL base 3.4a2)\nMPI BUILD INFO :"
    assert first_option(*cray) == "--kill-on-bad-exit=1"
    assert first_option(*cray, SLURM_MPI_TYPE="pmix") == "--mpi=pmix"
    assert first_option("MPICH", "MPICH Version: 4.0.0") == "--mpi=pmi2"
    assert first_option("Open MPI", "Open MPI v4.0.0\0") == "--mpi=pmix"


@pytest.mark.parametrize("before", [[], ["--"]], ids=str)
def test_the_mps_command_passes_on_its_arguments_and_status(before, mps, env):
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    done = run(*COMMAND, "mps", *before, *python(code), *AWKWARD, "--", "-h", env=env)
    assert (done.returncode, json.loads(done.stdout)) == (7, [*AWKWARD, "--", "-h"])
    assert (mps.requests(), mps.leftovers()) == (["start", "quit"], [])


def test_the_mps_command_leaves_no_signal_ignored(env):
    ours, theirs = (
        run(*wrapper, "grep", "SigIgn", "/proc/self/status", env=env) for wrapper in ([*COMMAND, "mps"], [WITH_MPS])
    )
    assert ours.stdout == theirs.stdout != ""


def test_ranks_under_the_mps_command_share_a_daemon(mps, env):
    done = run(MPIRUN, "-n", "2", *COMMAND, "mps", *python("from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"), env=env)
    assert done.returncode == 0, done.stderr
    assert (mps.requests(), mps.leftovers()) == (["start", "quit"], [])


def test_the_mps_command_needs_bash(tmp_path):
    done = run("env", f"PATH={tmp_path}", *COMMAND, "mps", "true", env=environment())
    assert (done.returncode, done.stderr) == (1, "mpigpushare mps: cannot start bash: No such file or directory\n")


@pytest.mark.parametrize("name", ["shared-gpu", "shared-gpu.sbatch"])
def test_a_script_is_printed(name):
    assert run(*COMMAND, "script", name, env=environment()).stdout == (LAUNCH / "shared-gpu.sbatch").read_text()


@pytest.mark.parametrize(
    ("arguments", "text"), [(["mps"], "name a command"), (["script", "../script.py"], "gpu-per-rank")], ids=str
)
def test_a_bad_command_line_is_explained(arguments, text):
    done = run(*COMMAND, *arguments, env=environment())
    assert (done.returncode, done.stdout) == (2, "")
    assert text in done.stderr
