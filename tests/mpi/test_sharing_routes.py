"""Each route, place for flags, way of waiting and set of executors, forced in turn: all give the same bits."""

import pytest

import mpigpushare as mgs
from tests.support import kits, sharing

pytestmark = [pytest.mark.gpu, pytest.mark.one_node, pytest.mark.size(2, 4)]

FORCED = [
    *(("auto", "auto", wait, executors) for wait in ("kernel", "stream") for executors in ("all", "gpu", "one")),
    ("auto", "host", "kernel", "all"),
    ("auto", "host", "kernel", "one"),
    ("host", "auto", "kernel", "all"),
    ("host", "auto", "stream", "all"),
    ("host", "auto", "auto", "auto"),
]


@pytest.mark.parametrize(("route", "flags", "wait", "executors"), FORCED)
def test_forced(monkeypatch, world, comm, gpu, route, flags, wait, executors):
    for name, value in {"ROUTE": route, "FLAGS": flags, "EXECUTORS": executors}.items():
        monkeypatch.setenv(f"MPIGPUSHARE_{name}", value)
    with sharing.warnings() as warned, mgs.Group(timeout=60, strict=True, wait=wait) as group:
        sharing.check_collectives(group, kits.by_name(world.gpu_kits()[0]))
        placement = group._engine.node.selector.gpus.placement
        assert ("MPIGPUSHARE_ROUTE is host" in str(group.topology)) == (route == "host")
    assert warned == []
    assert placement.mapped == (route == "auto")
    has_atomics = all(comm.allgather(all(map(gpu.has_atomics_to, comm.allgather(gpu.device)))))
    assert world.real or has_atomics == world.node.atomics
    assert placement.device_flags == (route == flags == "auto" and (has_atomics or placement.in_kernel))
    assert placement.in_kernel == (wait == "kernel" or (wait == "auto" and world.gpus == world.size))
    if executors != "auto":
        assert len(set(placement.executor_of)) == {"all": world.size, "gpu": world.gpus, "one": 1}[executors]
