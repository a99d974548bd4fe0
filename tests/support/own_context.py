"""A context of the program's own and arrays in it, as PyCUDA has them."""

import contextlib

import numpy as np

from mpigpushare.cuda import driver, steps


class Array:
    """Its work goes on a stream of its context, which it names unless that is the default one."""

    def __init__(self, context, length, stream=0):
        self.context, self.length, self.stream = context, length, stream
        with driver.pushed(context):
            self.ptr = int(driver.call("cuMemAlloc", 4 * length))
        self.__cuda_array_interface__ = {
            "shape": (length,),
            "typestr": "<i4",
            "data": (self.ptr, False),
            "version": 3,
            "stream": stream or None,
        }

    def fill(self, value):
        with driver.pushed(self.context):
            steps.fill(self.ptr, value, self.length)(self.stream)

    def fill_late(self, value, simulated):
        with driver.pushed(self.context):
            if simulated:
                from tests.simnode import control

                control.delay(0.03, self.stream)
            else:
                ballast = _ballast.get(self.context) or _ballast.setdefault(self.context, Array(self.context, 1 << 26))
                for _ in range(100):
                    steps.fill(ballast.ptr, 0, ballast.length)(self.stream)
        self.fill(value)

    def values(self):
        """Return the set of its elements."""
        host = np.empty(self.length, np.int32)
        with driver.pushed(self.context):
            steps.copy(host.ctypes.data, self.ptr, host.nbytes)(self.stream)
            driver.call("cuStreamSynchronize", self.stream)
        return set(host.tolist())


_ballast = {}


def create(ordinal=0):
    """Make a context, which becomes the current one."""
    assert not driver.absence()
    takes_parameters = driver.bindings().CUDA_VERSION >= 13000
    return int(driver.call("cuCtxCreate", *[None] * takes_parameters, 0, driver.call("cuDeviceGet", ordinal)))


@contextlib.contextmanager
def popped():
    context = driver.call("cuCtxPopCurrent")
    try:
        yield
    finally:
        driver.call("cuCtxPushCurrent", context)
