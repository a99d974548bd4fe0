"""A seeded random program of new lengths, counts, lists, temporaries and frees, which checks every result."""

import math
import random

import numpy as np

from . import reference

NAMES = (*reference.FIXED_SIZE, "allreduce", "allgatherv", "alltoallv", "alltoallv")
DTYPES = [np.dtype(name) for name in ("f4", "f4", "i4", "i2")]
LENGTHS = (6, 300, 12_000)
_MARGIN = 64  # bytes in which a view may start


class Program:
    """Most arrays are views of two buffers that are kept for a while, so calls are alike without being equal.

    `_shared` draws what all ranks must agree on, and `_own` the rest.
    """

    def __init__(self, group, kit, seed):
        self._group, self._kit = group, kit
        self._shared, self._own = random.Random(seed), random.Random(f"{seed} {group.rank}")
        self._buffers, self._kept = {}, []

    def run(self, calls):
        """Make calls in short runs of one collective, dtype and rough length."""
        shared = self._shared
        while calls > 0:
            name, dtype, length = shared.choice(NAMES), shared.choice(DTYPES), shared.choice(LENGTHS)
            count = shared.choice([0, 0, 3]) if name in ("allreduce", "reduce", "bcast") else 0
            style = self._own.choice(["out", "out", "new result", "new result", "overlap", "temporary"])
            for _ in range(min(calls, 5)):
                self._call(name, dtype, length, count, style)
                self._free()
            calls -= 5

    def forget(self):
        """Check the results that were kept, and let go of everything."""
        while self._kept:
            self._drop_result()
        self._buffers.clear()

    def _call(self, name, dtype, length, count, style):
        kit, root = self._kit, self._shared.choice([0, 0, self._group.size - 1])
        options = reference.options(name, root=root)
        cases = [self._draw(name, dtype, length // (count or 1), root, options) for _ in range(count or 1)]
        inputs, expected = zip(*cases, strict=True)
        label = f"rank {self._group.rank}: {name} of {dtype}{[each.shape for each in inputs]} {options}, {style}"
        xs = [kit.put(each) for each in inputs]
        if style != "temporary":
            views = self._views("x", inputs)
            for view, x in zip(views, xs, strict=True):
                kit.write(view, x)
            xs = views
        outs = None
        if expected[0] is not None and style != "new result":
            outs = self._views("x" if style == "overlap" else "out", expected)
        is_watched = outs and style != "overlap"
        if is_watched:
            kit.write(self._buffers["out"], 0)
        if count:
            found = getattr(self._group, name)(xs, out=outs, **options) or [None] * count
        else:
            found = [getattr(self._group, name)(xs[0], out=outs and outs[0], **options)]
        for result, right in zip(found, expected, strict=True):
            assert (result is None) == (right is None), label
            if right is not None:
                reference.assert_same_bits(kit.get(result), right, label)
                self._kept += [(result, right, label)] * (outs is None)
        if is_watched:
            for out in outs:
                kit.write(out, 0)
            assert not kit.get(self._buffers["out"]).any(), f"{label} wrote outside its out"

    def _draw(self, name, dtype, length, root, options):
        """Return this rank's x and result. An alltoallv's counts are added to `options`."""
        shared, size, rank = self._shared, self._group.size, self._group.rank
        seed, row = shared.getrandbits(32), shared.choice([(), (), (2,)])
        rows = length // math.prod(row) // size + 1
        if name in reference.FIXED_SIZE:
            rows = shared.randint(rows * 3 // 4, rows)
            shape = (size, rows, *row) if name in reference.BY_RANK else (size * rows, *row)
            arrays = reference.inputs(size, shape, dtype, seed, exact=True)
            return arrays[rank], reference.result(name, arrays, rank, root=root)
        counts = [[shared.randint(rows // 2, rows) * (shared.random() > 0.1) for _ in range(size)] for _ in range(size)]
        arrays = parts = [reference.random((seed, r), (sum(counts[r]), *row), dtype) for r in range(size)]
        if name == "alltoallv":
            options["counts"] = counts[rank]
            parts = [np.split(arrays[r], np.cumsum(counts[r]))[rank] for r in range(size)]
        return arrays[rank], np.concatenate(parts)

    def _views(self, which, arrays):
        """Return views like some arrays, one after the other from a random start in a buffer."""
        kit, size = self._kit, self._group.size
        if which not in self._buffers:
            self._buffers[which] = kit.put(np.zeros(4 * size * (max(LENGTHS) + 8 * size) + _MARGIN, "u1"))
        views, start = [], self._own.choice([0, arrays[0].itemsize * self._own.randrange(_MARGIN // 4)])
        typed = self._buffers[which].view(kit.put(arrays[0][:0]).dtype)
        for array in arrays:
            views.append(typed[start // array.itemsize :][: array.size].reshape(array.shape))
            start += array.nbytes
        return views

    def _free(self):
        luck = self._own.random()
        if luck < 0.05:
            self._buffers.pop(self._own.choice(["x", "out"]), None)
        if luck < 0.1 and self._kit.on_gpu:
            self._kit.free_cache()
        while len(self._kept) > 8 * luck:
            self._drop_result()

    def _drop_result(self):
        result, right, label = self._kept.pop(self._own.randrange(len(self._kept)))
        reference.assert_same_bits(self._kit.get(result), right, f"{label}, which was kept")
