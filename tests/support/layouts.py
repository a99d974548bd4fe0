"""Arrays that lie in awkward ways inside a larger one, whose other elements must not change."""

import numpy as np

from . import reference

KINDS = ("plain", "offset", "strided", "transposed", "reversed", "shared")


class Placed:
    """`array` holds `values`, in the kit's library."""

    def __init__(self, kit, group, values, kind):
        if kind == "reversed" and kit.name.startswith("torch"):
            kind = "strided"
        self._kit, self._kind, self._shape = kit, kind, values.shape
        length = {"strided": 3 * values.size, "offset": values.size + 5}.get(kind, values.size)
        self._original = reference.random(99, (length,), values.dtype)
        self._select(self._original)[...] = values
        self._whole = kit.put(self._original)
        if kind == "shared" and length:
            shared = kit.wrap(group.empty(length, values.dtype, memory=None if kit.on_gpu else "host"))
            kit.write(shared, self._whole)
            self._whole = shared
        self.array = self._select(self._whole)

    def check(self, expected, context=""):
        whole = self._original.copy()
        self._select(whole)[...] = expected
        reference.assert_same_bits(self._kit.get(self._whole), whole, f"{context} in a {self._kind} array")

    def _select(self, whole):
        shape = self._shape
        if self._kind == "transposed" and len(shape) > 1:
            return whole.reshape((shape[1], shape[0], *shape[2:])).swapaxes(0, 1)
        steps = {"offset": np.s_[3:-2], "strided": np.s_[1::3], "reversed": np.s_[::-1]}
        return whole[steps.get(self._kind, np.s_[:])].reshape(shape)
