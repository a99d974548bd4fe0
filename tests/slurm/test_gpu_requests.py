"""Each way of asking Slurm for GPUs, on the simulated node: placement, owners and an allreduce."""

import pytest

from tests.simnode.config import VIOLATION, Node, gpu_uuid
from tests.slurm.cluster import needs_slurm, reports, wrap
from tests.support import jobs

pytestmark = [*needs_slurm, pytest.mark.quick(0)]
PROGRAM = """
import json, os
import cupy, numpy
import mpigpushare as mgs

def data(rank):
    return numpy.random.default_rng(rank).random(5000, numpy.float32)

with mgs.Group() as group:
    group.device.use()
    x = cupy.asarray(data(group.rank))
    total = cupy.asnumpy(group.allreduce(x))
    table = group.share(x)
    group.barrier()
    mapped = []
    for rank in table.ranks:
        try:
            assert (cupy.asnumpy(cupy.from_dlpack(table[rank])) == data(rank)).all()
            mapped.append(rank)
        except mgs.UnreachableError:
            pass
    # Within a node the bits are those of the reduction in rank order; across nodes the order differs.
    tolerance = 0 if group.node.size == group.size else 1e-6
    numpy.testing.assert_allclose(total, sum(map(data, range(group.size))), rtol=tolerance)
    report = {
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "device": group.device.uuid,
        "owners": [table.owner(rank).uuid for rank in table.ranks],
        "mapped": mapped,
    }
    with open(f"rank{group.rank}.json", "x") as file:
        json.dump(report, file)
    group.barrier()
    table.close()
"""
ALL = "0,1,2,3"
FALLBACK = "allow-task-sharing"  # The remedy in the warning.


@pytest.fixture
def run(sbatch, work):
    (work / "program.py").write_text(PROGRAM)

    def submit(options, script, **node):
        environment = jobs.environment(Node(gpus=4, **node))
        extra = {name: environment[name] for name in ("SIMNODE", "PYTHONPATH", "MPIGPUSHARE_CACHE_DIR")}
        if script:
            job = sbatch(options, script, "program.py", **extra)
        else:  # Wrapped, so that the script's own #SBATCH lines do not count.
            job = sbatch(f"{options} {wrap(jobs.ROOT / 'launch/shared-gpu.sbatch', 'program.py')}", None, **extra)
        assert VIOLATION not in job.output, job.output
        return reports(job, work), job.output

    return submit


def expected(visible, gpus, host="node1", first=0):
    owners = [gpu_uuid(gpu, host) for gpu in gpus]
    mapped = list(range(first, first + len(gpus)))
    return [
        {"visible": seen, "device": own, "owners": owners, "mapped": mapped}
        for seen, own in zip(visible, owners, strict=True)
    ]


REQUESTS = [
    ("", "gpu-per-rank.sbatch", [ALL] * 4, [0, 1, 2, 3]),
    ("", "shared-gpu.sbatch", ["0"] * 4, [0, 0, 0, 0]),
    ("--gpus-per-node=2", "shared-gpu.sbatch", ["0,1"] * 4, [0, 0, 1, 1]),
    ("--ntasks=4 --gres=gpu:4", None, [ALL] * 4, [0, 1, 2, 3]),
    ("--ntasks=4 --gpus-per-task=1", None, "0123", [0, 1, 2, 3]),
    ("--ntasks=4 --gpus-per-task=1 --gpu-bind=none", None, [None] * 4, [0, 1, 2, 3]),
    ("--ntasks=4 --ntasks-per-gpu=2", None, "0011", [0, 0, 1, 1]),
    ("--gpus-per-node=2 --gpu-bind=single:2", "shared-gpu.sbatch", "0011", [0, 0, 1, 1]),
    ("--gpu-bind=map_gpu:3,2,1,0", "gpu-per-rank.sbatch", "3210", [3, 2, 1, 0]),
]


@pytest.mark.parametrize(("options", "script", "visible", "gpus"), REQUESTS, ids=[row[0] or row[1] for row in REQUESTS])
def test_ranks_find_their_gpus_and_each_others_memory(run, options, script, visible, gpus):
    ranks, output = run(f"--nodes=1 {options}", script)
    assert ranks == expected(visible, gpus)
    assert FALLBACK not in output


def test_two_nodes_keep_their_gpus_apart(run):
    ranks, _ = run("--nodes=2 --ntasks-per-node=2 --gpus-per-node=2", "gpu-per-rank.sbatch")
    assert ranks == expected(["0,1"] * 2, [0, 1]) + expected(["0,1"] * 2, [0, 1], "node2", first=2)


def test_confined_devices_fall_back_with_one_warning(run):
    ranks, output = run("--nodes=1 --ntasks=4 --gpus-per-task=1", None, deny_hidden=True)
    assert ranks == [{**own, "mapped": [rank]} for rank, own in enumerate(expected("0123", range(4)))]
    assert output.count(FALLBACK) == 1, output


def test_the_scripts_own_request_needs_no_fallback_where_devices_are_confined(run):
    ranks, output = run("", "gpu-per-rank.sbatch", deny_hidden=True)
    assert ranks == expected([ALL] * 4, range(4))
    assert FALLBACK not in output
