"""The code of the steps that send messages. The ranks form a ring, and each talks to both of its neighbours."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .reference import Array, Stretch
from .rig import UnavailableError
from .workloads import Setting, Workload

RIGHTWARD, LEFTWARD = 0, 1  # tags


class Halo:
    """A face that goes to both neighbours, and the two that come from them."""

    def __init__(self, setting: Setting) -> None:
        self._address = setting.address
        self.left, self.right = setting.neighbours
        self.face, self.from_left, self.from_right = (setting.empty(setting.case.count) for _ in range(3))
        self.sends = [(self.face, self.right, RIGHTWARD), (self.face, self.left, LEFTWARD)]
        self.receives = [(self.from_left, self.left, RIGHTWARD), (self.from_right, self.right, LEFTWARD)]

    def expected(self, result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        """Give what the kept arrays must hold, or the pair of arrays that a step has returned."""
        for array, rank in zip(result or (self.from_left, self.from_right), (self.left, self.right), strict=True):
            yield self._address(array), Stretch(inputs[rank], len(array))


def _halo(setting: Setting, *, planned: bool) -> Workload:
    x, halo, multiply = setting.x, Halo(setting), setting.multiply
    face, exchange = halo.face, _bind_exchange(setting, halo.sends, halo.receives, planned=planned)

    def step() -> None:
        multiply(x, 2, out=face)
        exchange()

    return Workload(step, halo.expected)


def _halo_of_temporaries(setting: Setting) -> Workload:
    x, halo = setting.x, Halo(setting)
    left, right, empty_like, exchange = halo.left, halo.right, setting.module.empty_like, setting.contender.exchange

    def step() -> Any:
        face, from_left, from_right = x * 2, empty_like(x), empty_like(x)
        exchange(
            [(face, right, RIGHTWARD), (face, left, LEFTWARD)],
            [(from_left, left, RIGHTWARD), (from_right, right, LEFTWARD)],
        )
        return from_left, from_right

    return Workload(step, halo.expected)


def _halo_by_requests(setting: Setting) -> Workload:
    x, halo, multiply = setting.x, Halo(setting), setting.multiply
    face, from_left, from_right, left, right = halo.face, halo.from_left, halo.from_right, halo.left, halo.right
    isend, irecv = setting.contender.isend, setting.contender.irecv

    def step() -> None:
        multiply(x, 2, out=face)
        for request in (
            irecv(from_left, left, tag=RIGHTWARD),
            irecv(from_right, right, tag=LEFTWARD),
            isend(face, right, tag=RIGHTWARD),
            isend(face, left, tag=LEFTWARD),
        ):
            request.wait()

    return Workload(step, halo.expected)


def _halo_by_table(setting: Setting) -> Workload:
    rig, group, stream = setting.rig, setting.contender, setting.stream
    if group.node.size < group.size:
        raise UnavailableError("a table reaches only the ranks of one node")
    x, halo, multiply = setting.x, Halo(setting), setting.multiply
    from_left, from_right, left, right = halo.from_left, halo.from_right, halo.left, halo.right
    face = rig.shared_array(x.shape, np.dtype(setting.case.dtype))
    table = setting.stack.enter_context(group.share(face))
    left_face, right_face = rig.library.wrap(table[left]), rig.library.wrap(table[right])
    notify, wait = group.notify, group.wait

    def meet() -> None:
        notify(left, stream)
        notify(right, stream)
        wait(left, stream)
        wait(right, stream)

    def step() -> None:
        multiply(x, 2, out=face)
        meet()  # the neighbours have written their faces
        from_left[...], from_right[...] = left_face, right_face
        meet()  # they have read this rank's

    return Workload(step, halo.expected)


def _faces(setting: Setting, *, strided: bool, planned: bool) -> Workload:
    """Fill the outer layer of a cube from the neighbours' next layers, or pass contiguous arrays of those sizes.

    The kernel makes only the plane of the first face, so that it is the same for both and hides little.
    """
    edge, multiply, copy = round(setting.case.count ** (1 / 3)), setting.multiply, setting.rig.library.copy
    x, cube = (array.reshape(edge, edge, edge) for array in (setting.x, setting.empty(setting.case.count)))
    left, right = setting.neighbours

    def face(axis: int, layer: int) -> tuple[Any, ...]:
        return tuple(layer if each == axis else slice(1, -1) for each in range(3))

    # For each message: the face that is sent, to whom, the face that is received, and from whom.
    routes = [
        (face(axis, sent), dest, face(axis, received), source)
        for axis in range(3)
        for sent, dest, received, source in ((1, left, -1, right), (-2, right, 0, left))
    ]
    sends, receives = [], []
    for tag, (sent, dest, received, source) in enumerate(routes):
        sends.append((cube[sent] if strided else copy(cube[sent]), dest, tag))
        receives.append((cube[received] if strided else copy(cube[received]), source, tag))
    x_plane, plane, exchange = x[1], cube[1], _bind_exchange(setting, sends, receives, planned=planned)

    def step() -> None:
        multiply(x_plane, 2, out=plane)
        exchange()

    def fill() -> None:
        for (sent, *_), (array, *_) in zip(routes, sends, strict=True):
            multiply(x[sent], 2, out=array)

    def expected(result: None, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        i, j, k = np.broadcast_arrays(*np.ogrid[:edge, :edge, :edge])
        for (sent, *_), (array, source, _) in zip(routes, receives, strict=True):
            yield from setting.picked(copy(array), inputs[source], (i[sent] * edge + j[sent]) * edge + k[sent])

    return Workload(step, expected, before_check=fill)


def _bind_exchange(setting: Setting, sends: list[Any], receives: list[Any], *, planned: bool) -> Callable[[], Any]:
    if not planned:
        return functools.partial(setting.contender.exchange, sends, receives)
    plan = setting.stack.enter_context(setting.contender.plan_exchange(sends, receives))
    return functools.partial(plan, setting.stream)


WORKLOADS: dict[str, Callable[[Setting], Workload]] = {
    "halo": functools.partial(_halo, planned=False),
    "halo-temporary": _halo_of_temporaries,
    "halo-requests": _halo_by_requests,
    "halo-plan": functools.partial(_halo, planned=True),
    "halo-table": _halo_by_table,
    "faces": functools.partial(_faces, strided=True, planned=False),
    "flat-faces": functools.partial(_faces, strided=False, planned=False),
    "faces-plan": functools.partial(_faces, strided=True, planned=True),
    "flat-faces-plan": functools.partial(_faces, strided=False, planned=True),
}
