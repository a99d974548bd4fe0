"""The inputs, and the results that a collective must give for them, in NumPy alone.

A rank's input repeats a random pattern of prime length. So every stretch of a result repeats a
pattern too, and the reference costs the same at any size.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .cases import INEXACT, ROOT, Case, numpy_type

Array = np.ndarray[Any, Any]

PERIOD = 16411
_OPERATIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


class Stretch(NamedTuple):
    """`length` elements that repeat a pattern."""

    pattern: Array
    length: int


def patterns(case: Case, seed: int, *, any_order: bool) -> list[Array]:
    """Return each rank's pattern; with `any_order`, of numbers on which no order of reducing rounds."""
    random, shape = np.random.default_rng(seed), (case.ranks, PERIOD)
    is_complex = case.dtype.startswith("complex")
    if is_complex:
        shape = (case.ranks, 2 * PERIOD)
    values: Array
    if case.dtype == "bool":
        values = random.integers(0, 2, shape)
    elif case.op == "prod" and (any_order or is_complex):
        values = random.choice([-1, 1], shape)
    elif any_order or case.op in ("land", "lor"):
        values = random.integers(0, 4, shape)
    elif case.dtype in INEXACT:
        values = random.uniform(-2, 2, shape)
    else:
        values = random.integers(-(1 << 63), 1 << 63, shape)
    if is_complex:
        values = values.astype(np.float64).view(np.complex128)
    return list(values.astype(numpy_type(case.dtype)))


def starting_at(pattern: Array, index: int) -> Array:
    """Return the pattern that an input repeats from one of its elements on."""
    return np.roll(pattern, -(index % PERIOD))


def expected(case: Case, inputs: Sequence[Array], rank: int, node_of: Sequence[int]) -> list[Stretch]:
    """Return the result on a rank that receives one, flattened."""

    def my_piece(pattern: Array) -> Array:
        return starting_at(pattern, rank * case.count)

    match case.collective:
        case "allreduce" | "reduce":
            result = [reduce(case, inputs, node_of)]
        case "scan":
            result = [reduce(case, inputs[: rank + 1], node_of)]
        case "exscan":
            result = [reduce(case, inputs[:rank], node_of)]
        case "reduce_scatter":
            result = [my_piece(reduce(case, inputs, node_of))]
        case "bcast":
            result = [inputs[ROOT]]
        case "scatter" | "scatterv":
            result = [my_piece(inputs[ROOT])]
        case "alltoall" | "alltoallv":
            result = [my_piece(pattern) for pattern in inputs]
        case _:
            result = list(inputs)
    return [Stretch(pattern, case.count) for pattern in result]


def reduce(case: Case, terms: Sequence[Array], node_of: Sequence[int]) -> Array:
    """Reduce each node's ranks from the left, and then the nodes. `node_of` numbers each rank's node.

    Half types accumulate in float32, and round once on each node and once at the end.
    """
    assert case.op
    dtype, operation = terms[0].dtype, _OPERATIONS[case.op]
    wide = np.dtype(np.float32) if case.dtype in ("float16", "bfloat16") else dtype
    nodes = [
        [term.astype(wide) for rank, term in enumerate(terms) if node_of[rank] == node]
        for node in sorted(set(node_of[: len(terms)]))
    ]
    with np.errstate(all="ignore"):
        parts: list[Array] = [functools.reduce(operation, node) for node in nodes]
        if wide != dtype and len(set(node_of)) > 1:
            parts = [_round(part, dtype, overflows=case.op != "avg") for part in parts]
        total: Array = functools.reduce(operation, parts)
        if case.op == "avg":
            total = (total.view(total.real.dtype) / len(terms)).view(wide)
        elif case.op in ("land", "lor"):
            total = total != 0
        return total.astype(dtype)


def _round(values: Array, half: np.dtype[Any], *, overflows: bool) -> Array:
    """Round to a half type's precision and, if it `overflows`, to its range. The result is float32."""
    fractions, exponents = (values, 0) if overflows else np.frexp(values)
    return np.asarray(np.ldexp(fractions.astype(half).astype(np.float32), exponents))
