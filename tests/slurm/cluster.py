"""A real Slurm of two nodes, with 8 CPUs and 4 declared GPUs each.

Its daemons are children of the test process. They live in network and mount namespaces of their own, with
no way out, so they meet neither the machine's own Slurm nor another run of the tests.
"""

import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip", "unshare", "nsenter", "setpriv"]
TETHER = ["setpriv", "--pdeathsig", "KILL"]  # No daemon outlives a test process that is killed.

# Open MPI ignores lo between nodes, so it gets an interface that is connected to nothing else.
# What killed ranks leave in /dev/shm goes with the namespace.
NAMESPACES = """
ip link set lo up
ip link add test0 type veth peer name test1
ip addr add 10.77.0.1/32 dev test0
ip link set test0 up
ip link set test1 up
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /dev/shm
for i in 0 1 2 3; do mknod gpu$i c 1 3; done
mungekey --create --keyfile=munge.key
exec munged --foreground --socket="$PWD/munge.sock" --key-file="$PWD/munge.key" \\
    --pid-file="$PWD/munged.pid" --seed-file="$PWD/munged.seed"
"""

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.sock
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdSpoolDir={root}/%n
SlurmdPidFile={root}/%n.pid
TmpFS={root}/%n/tmp
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MailProg=/bin/true
KillWait=2
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.11 Port=6821 CPUs=8 Gres=gpu:4
NodeName=node2 NodeAddr=127.0.0.12 Port=6822 CPUs=8 Gres=gpu:4
PartitionName=test Nodes=ALL Default=YES State=UP
"""


class Job(NamedTuple):
    status: int
    output: str


def reports(job, work):
    """Return what each rank of a successful job wrote to its rankN.json."""
    assert job.status == 0, job.output
    return [json.loads(path.read_text()) for path in sorted(work.glob("rank*.json"))]


def wrap(*command):
    """Return the sbatch option that runs a command as the batch script."""
    return shlex.join(["--wrap", shlex.join(map(str, command))])


def _obstacle():
    """Say why this machine cannot run the cluster, or return None."""
    if os.geteuid() != 0:
        return "the Slurm tests need root, for a private network namespace"
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"the Slurm tests need {', '.join(missing)}; CONTRIBUTING.md lists the packages"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"], capture_output=True).returncode:
        return "the Slurm tests need to create namespaces, which this machine forbids"
    return None


_OBSTACLE = _obstacle()
needs_slurm = [pytest.mark.skip(reason=_OBSTACLE)] if _OBSTACLE else []


class Cluster:
    def __enter__(self):
        with ExitStack() as self._stack:
            self._root = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self._configure()
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            self._cancel_all()

    def submit(self, *arguments, env, cwd):
        """Run sbatch with these arguments, and wait for the job to end."""
        output = Path(cwd, "job.out")
        output.write_text("")
        number = self._ask("sbatch", "--parsable", f"--output={output}", *arguments, env=env, cwd=cwd)
        try:
            self._until(lambda: not self._ask("squeue", "--noheader"), 180, f"job {number} to end", output)
        finally:
            self._cancel_all()
        report = self._ask("scontrol", "show", "job", number)
        code, signal = map(int, report.partition(" ExitCode=")[2].split()[0].split(":"))
        return Job(128 + signal if signal else code, output.read_text())

    def _configure(self):
        root, host = self._root, socket.gethostname()
        root.chmod(0o755)
        for directory in "state", *(f"{node}/tmp" for node in NODES):
            (root / directory).mkdir(parents=True)
        short = host.partition(".")[0]
        hosts = {f"localhost {host} {short}": "127.0.0.1", **NODES}
        (root / "hosts").write_text("".join(f"{address} {names}\n" for names, address in hosts.items()))
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3] Flags=nvidia_gpu_env\n")
        (root / "slurm.conf").write_text(CONFIGURATION.format(root=root, host=short))
        self._env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(root / "slurm.conf")}

    def _start(self):
        log = self._root / "daemons.log"
        holder = self._daemon(log, "unshare", "--net", "--mount", "sh", "-ec", NAMESPACES)
        self._until((self._root / "munged.pid").exists, 30, "munged", log)
        self._enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        self._daemon(log, *self._enter, "slurmctld", "-D")
        for node in NODES:
            named = f"hostname {node} && exec slurmd -D -N {node}"
            self._daemon(log, *self._enter, "unshare", "--uts", "sh", "-c", named)
        self._until(lambda: self._ask("sinfo", "--noheader", "-o", "%D %t") == "2 idle", 60, "the nodes", log)

    def _daemon(self, log, *command):
        with log.open("a") as file:
            process = subprocess.Popen(
                [*TETHER, *command],
                cwd=self._root,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,  # Ctrl-C must leave them up until the jobs are cancelled.
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _ask(self, *command, env=None, cwd="/"):
        done = subprocess.run(
            [*self._enter, f"--wd={cwd}", *command],
            env={**self._env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, f"{command[0]}: {done.stderr}"
        return done.stdout.strip()

    def _cancel_all(self):
        self._ask("scancel", "--partition=test")
        self._until(lambda: not self._ask("squeue", "--noheader"), 60, "scancel", self._root / "daemons.log")

    @staticmethod
    def _until(condition, seconds, what, log):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"waited {seconds} s for {what}:\n{log.read_text()[-4000:]}"
            time.sleep(0.15)
