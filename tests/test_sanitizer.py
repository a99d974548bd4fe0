"""compute-sanitizer finds no bad access in any kernel."""

import shutil

import pytest

from tests.support import jobs


def exercise_every_kernel(wait):
    import cupy
    import numpy as np

    import mpigpushare as mgs
    from tests.support import kits, reference

    cupy.cuda.set_allocator(None)  # so that an array ends where its allocation does
    kit = kits.by_name("cupy")
    with mgs.Group(wait=wait, timeout=120) as group:
        for name, length in (("allreduce", 1001), ("allreduce", 600_001), ("scan", 70_001), ("alltoall", 70_001)):
            for part in (np.s_[...], np.s_[..., 1:], np.s_[..., ::2]):
                arrays = reference.inputs(2, (2, length) if name == "alltoall" else (length,), "f4")
                x, expected = kit.put(arrays[group.rank]), reference.result(name, [a[part] for a in arrays], group.rank)
                out = kit.put(np.zeros_like(expected))
                for _ in range(2):  # staged, then mapped
                    reference.assert_same_bits(kit.get(getattr(group, name)(x[part], out=out)), expected)


@pytest.mark.real
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("wait", ["kernel", "stream"])
def test_memcheck(wait):
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--target-processes=all", "--report-api-errors=no"]
    wrapper = [*sanitizer, "--error-exitcode=9"]
    result = jobs.call(exercise_every_kernel, wait, ranks=2, node=jobs.REAL, wrapper=wrapper).check()
    assert "ERROR SUMMARY: 0 errors" in result.stdout
