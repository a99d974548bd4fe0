"""A call on arrays of two libraries is ordered on the stream of each."""

import numpy as np
import pytest

from tests.support import kits

pytestmark = [pytest.mark.gpu, pytest.mark.once]
LENGTH = 1 << 12


class Named:
    """An array of a library that we do not know, which names its stream."""

    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "version": 3, "stream": stream.ptr}


class Side:
    """One library's array, on a stream of its own."""

    def __init__(self, kit, is_named=False):
        self.kit, self.stream = kit, kit.new_stream()
        with kit.use(self.stream):
            self.raw = kit.put(np.zeros(LENGTH, "f4"))
            kit.synchronize()
        self.array = Named(self.raw, self.stream) if is_named else self.raw

    def write(self, value, is_late=False):
        with self.kit.use(self.stream):
            self.kit.delay(0.04 * is_late)
            self.kit.write(self.raw, value)

    def values(self):
        with self.kit.use(self.stream):
            return set(self.kit.get(self.raw).tolist())


@pytest.fixture(params=["CuPy first", "CuPy second"])
def sides(request, world):
    """CuPy's array, and PyTorch's where there is that. Each library's stream is its current one."""
    cupy, has_torch = kits.by_name("cupy"), "torch" in world.gpu_kits()
    own, other = Side(cupy), Side(kits.by_name("torch")) if has_torch else Side(cupy, is_named=True)
    with other.kit.use(other.stream), cupy.use(own.stream):
        yield (own, other) if request.param == "CuPy first" else (other, own)
        for side in (own, other):
            side.kit.synchronize(side.stream)


def planned(make):
    with make() as plan:
        yield plan


WAYS = {
    "blocking": lambda group, x, out: iter([lambda: group.allreduce(x, out=out)]),
    "started": lambda group, x, out: iter([lambda: group.start("allreduce", x, out).wait()]),
    "planned": lambda group, x, out: planned(lambda: group.plan("allreduce", x, out=out)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_list(group, sides, way):
    arrays = [side.array for side in sides]
    for call in WAYS[way](group, arrays, arrays):
        for value, late in enumerate(sides, 1):
            for side in sides:
                side.write(value, is_late=side is late)
            call()
            assert [side.values() for side in reversed(sides)] == [{group.size * value}] * 2


@pytest.mark.parametrize("way", [*WAYS, "exchanged", "planned exchange"])
def test_an_x_and_an_out(group, sides, way):
    x, out = sides
    lists = [(x.array, (group.rank + 1) % group.size)], [(out.array, (group.rank - 1) % group.size)]
    ways = {
        **WAYS,
        "exchanged": lambda *_: iter([lambda: group.exchange(*lists)]),
        "planned exchange": lambda *_: planned(lambda: group.plan_exchange(*lists)),
    }
    for call in ways[way](group, x.array, out.array):
        for value, late in enumerate(sides, 1):
            x.write(value, is_late=x is late)
            out.write(-1, is_late=out is late)
            call()
            assert out.values() == {value * (group.size if way in WAYS else 1)}


@pytest.mark.real
def test_each_started_list_is_on_its_own_librarys_stream(group):
    for value, name in enumerate(("cupy", "torch", "cupy"), 1):
        side = Side(kits.by_name(name))
        side.write(value, is_late=True)
        with side.kit.use(side.stream):
            group.start("allreduce", [side.array], [side.array]).wait()
        assert side.values() == {group.size * value}


@pytest.mark.real
@pytest.mark.parametrize("way", ["blocking", "on a stream", "started", "ragged", "sendrecv"])
def test_record_stream_keeps_a_result(group, way):
    import torch

    side, given, x, found = torch.cuda.Stream(), torch.cuda.Stream(), torch.empty(1 << 21, device="cuda"), []
    calls = {
        "blocking": lambda: group.allreduce(x, op="max"),
        "on a stream": lambda: group.allreduce(x, op="max", stream=given),
        "started": lambda: group.start("allreduce", x, op="max").wait(),
        "ragged": lambda: group.start("allgatherv", x).wait(),
        "sendrecv": lambda: group.sendrecv(x, group.rank, source=group.rank, stream=given),
    }
    for step in range(6):
        x.fill_(step)
        given.wait_stream(torch.cuda.current_stream())
        result = calls[way]()
        torch.cuda.current_stream().wait_stream(given)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(30_000_000)
            found.append(result.max())
        result.record_stream(side)
        del result
    torch.cuda.synchronize()
    assert [int(each) for each in found] == list(range(6))
