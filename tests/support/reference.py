"""What each collective must give, in plain NumPy."""

import functools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, np.dtype("c8"), np.dtype("c16")]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}
REDUCING = ("allreduce", "reduce", "reduce_scatter", "scan", "exscan")
ROOTED = ("reduce", "gather", "scatter", "bcast", "gatherv", "scatterv")
RAGGED = ("allgatherv", "gatherv", "scatterv", "alltoallv")
BY_RANK = ("reduce_scatter", "scatter", "alltoall")
FIXED_SIZE = (*REDUCING, "allgather", "gather", "scatter", "bcast", "alltoall")


def ops_for(dtype):
    if dtype.kind == "c":
        return ["sum", "prod", "avg"]
    return [op for op in UFUNCS if not op.startswith("b")] if dtype in FLOATS else [op for op in UFUNCS if op != "avg"]


def random(seed, shape, dtype, exact=False):
    """With `exact`, floats are small integers, whose sums do not depend on their order."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "c":
        parts = random(seed, (*shape, 2), f"f{dtype.itemsize // 2}", exact)
        return np.asarray(parts.view(dtype)[..., 0], order="C")
    if dtype in FLOATS:
        values = (
            rng.integers(1, 4, shape) if exact else rng.standard_normal(shape, np.float64 if dtype == "f8" else "f4")
        )
        return np.asarray(values * (rng.random(shape, "f4") > 0.2) + 0.0).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.7)
    values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(values * (rng.random(shape, "f4") > 0.2), dtype)


def inputs(size, shape, dtype, seed=0, exact=False):
    """Return every rank's x."""
    return [random((seed, rank), tuple(shape), dtype, exact) for rank in range(size)]


def reduce(arrays, op="sum"):
    dtype = arrays[0].dtype
    wide = np.dtype("f4") if dtype in FLOATS[:2] else dtype
    with np.errstate(all="ignore"):
        total = np.asarray(functools.reduce(UFUNCS[op], [array.astype(wide) for array in arrays]))
        if op == "avg":
            real = total.real.dtype
            total = (total.reshape(-1).view(real) / real.type(len(arrays))).view(wide).reshape(total.shape)
        return np.asarray(total != 0 if op in ("land", "lor") else total).astype(dtype)


def result(name, arrays, rank, op="sum", root=0):
    if name in ("reduce", "gather") and rank != root:
        return None
    if name == "exscan":
        return reduce(arrays[:rank], op) if rank else None
    expected = {
        "allreduce": lambda: reduce(arrays, op),
        "reduce": lambda: reduce(arrays, op),
        "reduce_scatter": lambda: reduce(arrays, op)[rank],
        "scan": lambda: reduce(arrays[: rank + 1], op),
        "allgather": lambda: np.stack(arrays),
        "gather": lambda: np.stack(arrays),
        "scatter": lambda: arrays[root][rank],
        "bcast": lambda: arrays[root],
        "alltoall": lambda: np.stack([array[rank] for array in arrays]),
    }
    return np.asarray(expected[name]())


def ragged_parts(name, arrays, counts, rank, root=0):
    """Return the rows that a rank gets from each, or None. Rank s has counts[s][r] rows for rank r, if it scatters."""
    if name in ("allgatherv", "gatherv"):
        return None if name == "gatherv" and rank != root else arrays
    senders = [root] if name == "scatterv" else range(len(arrays))
    return [np.split(arrays[s], np.cumsum(counts[s])[:-1])[rank] for s in senders]


def options(name, op="sum", root=0):
    return ({"op": op} if name in REDUCING else {}) | ({"root": root} if name in ROOTED else {})


def assert_same_bits(found, expected, context=""):
    found = np.asarray(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), context
    if found.tobytes() != expected.tobytes():
        bits = [np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize) for array in (found, expected)]
        wrong = np.flatnonzero((bits[0] != bits[1]).any(axis=1))
        first = f"[{wrong[0]}] is {found.reshape(-1)[wrong[0]]}, not {expected.reshape(-1)[wrong[0]]}"
        raise AssertionError(f"{context}: {len(wrong)} of {found.size} elements differ, up to {wrong[-1]}; {first}")
