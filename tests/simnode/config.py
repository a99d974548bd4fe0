"""What a simulated node is like, and how that reaches a process."""

import dataclasses
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

VARIABLE = "SIMNODE"
VIOLATION = "SIMNODE VIOLATION"
SITE = Path(__file__).parent / "site"


@dataclasses.dataclass
class Node:
    """GPUs are named by their index on the node, whatever a process calls them."""

    name: str = ""  # jobs on nodes of one name share the GPUs; without a name, each job has a node to itself
    gpus: int = 1
    driver: bool = True
    driver_version: int = 13000
    mps: bool = False
    mpi_context: bool = False  # MPI makes GPU 0's context current when it starts, as some do that know CUDA
    mig: bool = False  # each GPU is one MIG instance, and a process sees at most one
    exclusive: bool = False  # the compute mode in which a GPU takes one process, or any number under MPS
    prohibited: Sequence[int] = ()  # GPUs in the compute mode that takes none
    architecture: int = 90
    multiprocessors: int = 132
    queues: int | None = None  # hardware queues that a context's streams take in turn; None gives each its own
    memory: int = 16 << 30  # what one process may allocate on one GPU
    atomics: bool = True  # native atomics between peers
    unconnected: Sequence[Sequence[int]] = ()  # (accessor, owner) pairs with no peer access
    vanishing: Sequence[Sequence[int]] = ()  # (writer, owner) pairs whose writes are lost
    stale: Sequence[Sequence[int]] = ()  # (writer, owner) pairs whose flags never reach a running kernel
    slow: Sequence[Sequence[int]] = ()  # (accessor, owner) pairs whose link events time as slower than the host's
    peer_limit: int = 8
    denied: Sequence[int] = ()  # GPUs that a device cgroup takes away
    deny_hidden: bool = False  # a device cgroup takes away all that CUDA_VISIBLE_DEVICES omits
    export_refused: bool = False
    open_refused: bool = False  # as in another PID namespace
    register_refused: bool = False

    def environment(self, base=os.environ):
        """Return the variables that put a Python process, and its children, on this node."""
        path = os.pathsep.join(filter(None, (str(SITE), base.get("PYTHONPATH"))))
        fields = dataclasses.asdict(self) | {"name": self.name or uuid.uuid4().hex}
        return {VARIABLE: json.dumps(fields), "PYTHONPATH": path}


def host_name():
    return os.environ.get("SIMNODE_HOST") or os.environ.get("SLURMD_NODENAME", "")


def gpu_uuid(gpu, host=None):
    """Return a GPU's UUID as a Device has it."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{host_name() if host is None else host}/{gpu}')}"
