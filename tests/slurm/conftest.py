import os
import shlex
import shutil
import sys

import pytest

from tests.slurm.cluster import Cluster
from tests.support.jobs import ROOT


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as running:
        yield running


@pytest.fixture
def work(tmp_path):
    """The directory that jobs are submitted from; the scripts are in another, with a space in its name."""
    shutil.copytree(ROOT / "launch", tmp_path / "my launch")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def sbatch(cluster, work):
    def submit(options, script, *arguments, **extra):
        kept = ("PATH", "LD_LIBRARY_PATH", "HOME", "COVERAGE_", "MPI4PY_")
        env = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        # Eight declared CPUs a node are really two for the cluster, and there is no fabric to probe.
        env |= {"OMPI_MCA_mpi_yield_when_idle": "1", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp"}
        env |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OPENBLAS_NUM_THREADS": "1"}
        env |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), **extra}
        script = [f"../my launch/{script}"] if script else []
        return cluster.submit(*shlex.split(options), *script, *arguments, env=env, cwd=work)

    return submit
