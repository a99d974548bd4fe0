import pytest

from tests.slurm.cluster import Cluster, obstacle


@pytest.fixture(scope="package")
def cluster():
    if reason := obstacle():
        pytest.skip(reason)
    with Cluster() as running:
        yield running
