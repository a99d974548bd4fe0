"""A GPU made of host memory and a seeded scheduler. A stream is a generator, which yields between its steps."""

import mmap
import random
import signal
from unittest import mock

import numpy as np

from mpigpushare import kernels
from mpigpushare.cuda import steps
from mpigpushare.kernels import copies

from . import build

_MARGIN, _POISON = 256, 0xA5
_MEMORY_BYTES, _UNUSED_BYTES = 256 << 20, 64 << 20  # what a faulty kernel overruns must not be Python's heap
_ENDED = -1
_SPEEDS = (1, 4, 16)
_STEPS_AT_ONE_SPEED = 50


class KernelError(AssertionError):
    """A kernel crashed, hung or wrote outside its arrays."""


def address(array):
    return array.ctypes.data


def until(condition):
    """Make a stream wait."""
    while not condition():
        yield


class Machine:
    """Runs the launches that the package's launchers make. `edit` changes the source before it is built."""

    def __init__(self, seed=0, edit=str):
        self._random, self._edit, self._margins = random.Random(seed), edit, []
        memory = np.frombuffer(mmap.mmap(-1, _MEMORY_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self._free = memory[_UNUSED_BYTES:-_UNUSED_BYTES]

    def unit(self, variant, architecture=900):
        defines = (*variant.defines(), f"__CUDA_ARCH__={architecture}")
        return build.Unit(variant.name, self._edit(variant.source()), defines)

    def load(self, variant, architecture=900):
        (function,) = build.functions([self.unit(variant, architecture)])
        return kernels.Kernel(function, variant.words)

    def array(self, content, offset=0):
        """Return a copy that begins `offset` bytes after an aligned address, between margins that must not change."""
        room, self._free = np.split(self._free, [content.nbytes + 3 * _MARGIN])
        room[:] = _POISON
        start = _MARGIN + -address(room) % 64 + offset
        self._margins += [room[:start], room[start + content.nbytes :]]
        array = room[start : start + content.nbytes].view(content.dtype).reshape(content.shape)
        array[...] = content
        return array

    def words(self, shape, value=0):
        return self.array(np.full(shape, value, np.uint32))

    def launch(self, step, resident=None):
        """Run a launcher's step on a stream. Blocks start in order, and only `resident` of them run at once."""
        grids = []
        step(grids)
        for grid in grids:
            yield from self._grid(*grid, resident)

    def run(self, *streams, most_steps=20_000):
        """Run streams to their ends, each at a speed that changes now and then."""
        streams = list(streams)
        build.runtime().catch_signals(True)
        try:
            with mock.patch.object(steps, "launch", _record), mock.patch.object(copies, "load", self._load_on):
                for _ in range(most_steps // _STEPS_AT_ONE_SPEED):
                    speeds = self._random.choices(_SPEEDS, k=len(streams))
                    for stream in self._random.choices(streams, speeds, k=_STEPS_AT_ONE_SPEED):
                        if stream in streams and next(stream, _ENDED) == _ENDED:
                            streams.remove(stream)
                    if not streams:
                        break
                else:
                    raise KernelError(f"{len(streams)} streams hang")
        finally:
            build.runtime().catch_signals(False)
        if (np.concatenate(self._margins) != _POISON).any():
            raise KernelError("a kernel wrote outside its arrays")

    def _load_on(self, gpu, variant):
        return self.load(variant)

    def _grid(self, function, blocks, threads, argument, resident):
        if len(argument) != function.argument_bytes:
            raise KernelError(f"the launcher packed {len(argument)} bytes for a struct of {function.argument_bytes}")
        runtime, chance, running, started = build.runtime(), self._random, {}, 0
        aligned = self.array(np.frombuffer(argument, np.uint8))
        while running or started < blocks:
            while started < blocks and len(running) < (resident or blocks):
                block = runtime.start_block(function.address, address(aligned), started, blocks, threads)
                running[block] = chance.choice(_SPEEDS[:2]), chance.getrandbits(32) & chance.getrandbits(32)
                started += 1
            yield
            (block,) = chance.choices(list(running), [speed for speed, _ in running.values()])
            slow_warps = running[block][1] if chance.random() < 0.7 else 0
            if (result := runtime.step_block(block, ~slow_warps)) == _ENDED:
                del running[block]
            elif result == signal.SIGVTALRM:
                raise KernelError("a thread loops for ever")
            elif result:
                raise KernelError(f"a bad or misaligned address, or a division by zero: {signal.Signals(result).name}")


def _record(function, blocks, threads, argument, grids):
    grids.append((function, blocks, threads, argument))
