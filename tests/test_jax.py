"""A Group's calls under JAX's jit, grad and vmap. The programs are in support/jax_programs.py."""

import importlib.util
import itertools
import os
import re

import pytest

from tests.simnode import Node
from tests.support import jobs, kits, mishaps

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
CPU, SLICED, MPS = "cpu", *(pytest.param(each, marks=pytest.mark.real) for each in ("sliced", "mps"))
PROGRAMS = {
    "calls": ("every_call", "pytrees", "control_flow", "order", "two_groups", "batches", "refusals", "ordinary_calls"),
    "derivatives": ("derivatives", "derivatives_of_messages", "derivatives_of_loops", "checkpoints"),
    "ends": ("a_line_of_ranks", "a_line_with_ends"),
}


def run(*arguments, place, ranks):
    """Run Python on some ranks, each of which takes GPU memory only as it needs it."""
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | {"JAX_PLATFORMS": None if place in ("sliced", "mps") else "cpu"}
    wrapper = [jobs.ROOT / "launch/with-mps.sh"] * (place == "mps")
    node = {"cpu": None, "beside a GPU": Node()}.get(place, jobs.REAL)
    return jobs.run(*arguments, ranks=ranks, node=node, env=env, wrapper=wrapper)


def code(call):
    return "-c", f"from tests.support import jax_programs; jax_programs.{call}"


@pytest.mark.quick(2)
@needs_jax
@pytest.mark.parametrize("place", [CPU, SLICED, MPS])
@pytest.mark.parametrize("programs", PROGRAMS)
def test_programs(programs, place):
    run("-m", "mpi4py", *code(f"run(*{PROGRAMS[programs]})"), place=place, ranks=3).check()


@pytest.mark.quick(1)
@needs_jax
@pytest.mark.parametrize("place", [CPU, pytest.param("beside a GPU", marks=pytest.mark.simulated), SLICED])
def test_a_mismatch_is_named_and_fails_only_its_group(place):
    run("-m", "mpi4py", *code("mismatches()"), place=place, ranks=2).check()


def dead_peer(folder):
    if (os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]) == "1":
        mishaps.hide_death_from_launcher()
    importlib.import_module("tests.support.jax_programs").dead_peer(mishaps.Reports(folder))


@needs_jax
@pytest.mark.parametrize("place", [CPU, SLICED])
def test_a_dead_peer_is_named(place, tmp_path):
    result = run("-c", f"from {__name__} import *; dead_peer({str(tmp_path)!r})", place=place, ranks=2)
    assert result.returncode != 0, str(result)
    assert re.search(r"PeerFailedError: rank 1 on \S+ died", mishaps.Reports(tmp_path).read()[0]["message"])


@needs_jax
@pytest.mark.parametrize("place", [CPU, SLICED])
def test_the_example(place):
    assert run(jobs.ROOT / "examples/jax_stencil.py", place=place, ranks=2).check().stdout.count("is right") == 2


@pytest.mark.quick(0)
@needs_jax
def test_the_benchmark():
    said = run("-m", "benchmarks.jax_scan", "--sizes", "4K", place="cpu", ranks=2).check().stdout
    assert re.search(r"4096 bytes on the cpu: .* times as fast", said), said


def with_buffers_of_a_stand_in():
    import cupy
    import numpy as np

    import mpigpushare as mgs
    from mpigpushare.arrays import dtypes
    from mpigpushare.jax_calls import TracedCollective, TracedExchange, XlaBuffer

    def buffers(array):
        return [XlaBuffer(array, array.shape, dtypes.of(array.dtype), array.nbytes)]

    kit, stream = kits.by_name("cupy"), cupy.cuda.Stream(non_blocking=True)
    with mgs.Group(timeout=30) as group:
        target, other = group._calls._for_jax(), ((1 - group.rank, 0),)
        calls = {3: TracedCollective(target, "allreduce", "sum", None, False)}
        calls[2 - group.rank] = TracedExchange(target, other, other)
        for length, (expected, call) in itertools.product((0, 5, 1 << 20), calls.items()):
            with stream:
                x, out = cupy.zeros(length, "f4"), cupy.zeros(length, "f4")
                kit.delay(0.02)
                x.fill(group.rank + 1)
            call.run(buffers(x), buffers(out), stream.ptr)
            with stream:
                x.fill(-1)  # XLA uses its memory again at once
                assert np.all(out.get() == expected)


@pytest.mark.simulated
@pytest.mark.parametrize("node", [Node(), Node(mps=True), Node(gpus=2)], ids=["sliced", "mps", "spread"])
def test_a_callback_works_on_the_stream_that_it_is_given(node):
    jobs.call(with_buffers_of_a_stand_in, ranks=2, node=node).check()
