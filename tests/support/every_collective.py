"""Every collective once on GPU arrays, checked against NumPy."""

import numpy as np

from . import reference, sharing

NAMES = (*reference.FIXED_SIZE, "allgatherv", "alltoallv")


def check(group, kit, name, count, memory="device", root=1, around=lambda call: call()):
    """Each x has about `count` floats. It and out are in `memory`, or else new arrays. `around` makes the call."""
    size, rank, each = group.size, group.rank, count // group.size
    if name == "alltoallv":
        counts = [[each - (sender + receiver) % 3 for receiver in range(size)] for sender in range(size)]
        arrays = [sharing.noise(r, sum(counts[r])) for r in range(size)]
        parts = [np.split(array, np.cumsum(row))[rank] for array, row in zip(arrays, counts, strict=True)]
        expected, arguments, options = np.concatenate(parts), [counts[rank]], {}
    elif name == "allgatherv":
        arrays = [sharing.noise(r, count - r) for r in range(size)]
        expected, arguments, options = np.concatenate(arrays), [], {}
    else:
        shape = (size, each) if name in reference.BY_RANK else (count,)
        arrays = [sharing.noise(r, np.prod(shape)).reshape(shape) for r in range(size)]
        expected, arguments = reference.result(name, arrays, rank, root=root), []
        options = reference.options(name, root=root)
    x, out = sharing.shareable(group, kit, arrays[rank], memory)[0], None
    if expected is not None:
        out, view = sharing.shareable(group, kit, np.zeros_like(expected), memory)
    around(lambda: getattr(group, name)(x, *arguments, out=out, **options))
    if expected is not None:
        reference.assert_same_bits(kit.get(view), expected, name)
