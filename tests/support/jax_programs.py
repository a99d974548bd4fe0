"""Programs that make a Group's calls on JAX's tracers. Each runs on every rank, on the CPU or the GPU."""

import contextlib
import functools
import math
import os
import signal
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import mpigpushare as mgs
from mpigpushare import jax_calls

from . import reference
from .reference import assert_same_bits

ROOT = 1
LINEAR = [(name, "sum") for name in reference.FIXED_SIZE] + [(name, "avg") for name in reference.REDUCING]


def new_group():
    group = mgs.Group(timeout=40)
    if group.device:
        jax.config.update("jax_cuda_visible_devices", str(group.device.ordinal))
    assert jax.default_backend() == os.environ.get("JAX_PLATFORMS", "gpu")
    return group


def run(*names):
    with new_group() as group:
        for name in names:
            globals()[name](group)


def call(group, name, op, x):
    return getattr(group, name)(x, **reference.options(name, op, ROOT))


def neighbours(group):
    return (group.rank - 1) % group.size, (group.rank + 1) % group.size


def shift(group, x):
    before, after = neighbours(group)
    return group.sendrecv(x, after, source=before)


def assert_same_trees(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert_same_bits(one, np.asarray(other), str(path))


def assert_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5, err_msg=str(path))


def slowly(x):
    """Return x after some work, behind which XLA runs the rest of a function on another thread."""
    matrix = lax.fori_loop(0, 30, lambda _, m: jnp.tanh(m @ m), jnp.full((200, 200), x.sum()))
    return x + (matrix[0, 0] > 2)


def every_call(group):
    def program(x):
        return {name: call(group, name, "sum", x) for name in reference.FIXED_SIZE} | {"shift": shift(group, x)}

    def expected(arrays):
        found = {name: reference.result(name, arrays, group.rank, root=ROOT) for name in reference.FIXED_SIZE}
        return found | {"shift": arrays[group.rank - 1]}

    forms = [("f4", 5), ("f4", 0), (reference.BFLOAT16, 7), ("c8", 1), ("?", 3), ("i4", 40_001)]
    forms += [("f4", 3_000_001)] * bool(group.device)
    inputs = [reference.inputs(group.size, (group.size, length), dtype) for dtype, length in forms]
    xs = [jax.device_put(arrays[group.rank]) for arrays in inputs]
    jitted = jax.jit(lambda xs: [program(x) for x in xs])
    assert_same_trees(jitted(xs), [expected(arrays) for arrays in inputs])
    assert_same_trees(jitted(xs), [program(x) for x in xs])


def pytrees(group):
    before, after = neighbours(group)

    def tree_of(rank):
        return {"w": np.full((2, 3), rank + 0.5, "f4"), "rest": (np.int32(rank), None, [np.full(2, rank, "f2")])}

    def program(tree):
        eight = tree["w"].astype(jnp.float8_e4m3fn)
        received = group.exchange([(tree, after, 7), (eight, before)], [(eight, after), (tree, None, 7)])
        return group.allreduce(tree, op="max"), group.gather(tree, root=ROOT), shift(group, tree), received

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(tree_of, range(group.size)))
    received = [tree_of(after)["w"].astype(jnp.float8_e4m3fn), tree_of(before)]
    expected = tree_of(group.size - 1), stacked if group.rank == ROOT else None, tree_of(before), received
    for form in program, jax.jit(program):
        assert_same_trees(form(jax.device_put(tree_of(group.rank))), expected)


def control_flow(group):
    def step(x):
        return (group.allreduce(x) + shift(group, x)) % 101

    def program(x):
        x, sums = lax.scan(lambda x, _: (step(x), group.scan(x)), x, length=4)
        _, x = lax.while_loop(lambda c: group.allreduce(c[0], op="min") < 3, lambda c: (c[0] + 1, step(c[1])), (0, x))
        for is_taken in True, False:
            x = lax.cond((group.bcast(x)[0] >= 0) == is_taken, step, lambda x: x + 1, x)
        return jax.checkpoint(step)(x), sums

    x = jnp.arange(6) + group.rank
    with jax.disable_jit():
        outside = program(x)
    assert_same_trees(jax.jit(program)(x), outside)


def order(group):
    """Only rank 0 is traced, so a call that JAX drops or moves meets the wrong one."""
    constant = jnp.ones(3)

    def program(x):
        late = group.allreduce(x if isinstance(x, np.ndarray) else slowly(x))
        group.allreduce(x[:1])  # its result is not used
        early = group.allreduce(2 * x)
        group.allreduce(constant)
        return late, early

    jitted = jax.jit(program) if group.rank == 0 else program
    for value in range(1, 6):
        found = jitted(np.full(2, value, "f4"))
        assert group.allreduce(np.full(2, -1, "f4")).tolist() == [-group.size] * 2  # it may not overtake
        assert [each.tolist() for each in found] == [[value * group.size] * 2, [2 * value * group.size] * 2]


def two_groups(group):
    with group.split(0, -group.rank) as other:
        program = jax.jit(lambda x: (group.allgather(slowly(x)), other.allgather(x), group.node.allgather(x)))
        found = program(jnp.float32(group.rank))  # closing waits for it
    ranks = list(range(group.size))
    assert [each.tolist() for each in found] == [ranks, ranks[::-1], ranks]


def batches(group):
    """Each rank has the batch on another axis."""
    members = [reference.inputs(group.size, (group.size, 2), "f4", seed) for seed in range(4)]
    axis, (before, after) = group.rank % 3, neighbours(group)

    def program(x):
        found = {name: call(group, name, "sum", x) for name in reference.FIXED_SIZE}
        found["mixed"] = group.allreduce([x, jnp.ones(2)])[1]
        return found | {"shift": group.exchange([(x, after)], [(jnp.zeros(x.shape), before)])[0]}

    def expected(arrays):
        found = {name: reference.result(name, arrays, group.rank, root=ROOT) for name in reference.FIXED_SIZE}
        return found | {"shift": arrays[before], "mixed": np.full(2, group.size, "f4")}

    found = jax.jit(jax.vmap(program, axis))(np.stack([arrays[group.rank] for arrays in members], axis))
    assert_same_trees(found, jax.tree.map(lambda *each: np.stack(each), *map(expected, members)))


def gradient_of(group, name, op, shape, weights):
    """Return this rank's gradient of the sum of all ranks' `(result * weight).sum()`, by trying each element."""
    found = np.zeros(math.prod(shape))
    for index, unit in enumerate(np.eye(found.size, dtype="f4")):
        arrays = [unit.reshape(shape) * (rank == group.rank) for rank in range(group.size)]
        results = [reference.result(name, arrays, rank, op, ROOT) for rank in range(group.size)]
        found[index] = sum((y * weights(rank, y)).sum() for rank, y in enumerate(results) if y is not None)
    return found.reshape(shape)


def derivatives(group):
    """Rank 0 uses no result, and must still take part in the backward pass."""
    shape = (group.size, 2)
    xs, tangents = (reference.inputs(group.size, shape, "f4", seed) for seed in (1, 2))

    def weights(rank, y):
        return reference.random(rank, y.shape, "f4") * (rank > 0)

    def loss(name, op, x):
        y = call(group, name, op, x)
        return 0.0 if y is None or group.rank == 0 else (y * weights(group.rank, y)).sum()

    def program(x, tangent):
        forward = [jax.jvp(functools.partial(call, group, *each), (x,), (tangent,)) for each in LINEAR]
        return forward, [jax.grad(functools.partial(loss, *each))(x) for each in LINEAR]

    forward, backward = jax.jit(program)(xs[group.rank], tangents[group.rank])
    for (name, op), pair, gradient in zip(LINEAR, forward, backward, strict=True):
        assert_same_trees(pair, tuple(reference.result(name, each, group.rank, op, ROOT) for each in (xs, tangents)))
        assert_close({name: gradient}, {name: gradient_of(group, name, op, shape, weights)})
    outside = jax.grad(functools.partial(loss, *LINEAR[0]))(xs[group.rank])
    assert_same_trees(outside, backward[0])


def a_line_of_ranks(group):
    """Its ends are MPI.PROC_NULL, from which a rank gets its template."""
    from mpi4py import MPI

    rank, is_last = group.rank, group.rank == group.size - 1
    before, after = rank - 1 if rank else MPI.PROC_NULL, MPI.PROC_NULL if is_last else rank + 1

    def program(x):
        return group.exchange([(2 * x, after)], [(10 * x, before)])[0]

    value, gradient = jax.jit(jax.value_and_grad(program))(rank + 1.0)
    assert (value, gradient) == (2 * rank if rank else 10, 2 * (not is_last) + 10 * (not rank))
    found = jax.jit(lambda x: group.sendrecv(x, after, source=MPI.ANY_SOURCE if rank else before))(rank)
    assert found == before if rank else found is None


def derivatives_of_messages(group):
    """Rank 0 sends in one call what rank 1 receives in two, with one tag, beside an integer."""

    def program(x):
        if group.rank == 0:
            group.exchange([(2 * x, 1), (jnp.int32(7), 1), (3 * x, 1)], [])
        if group.rank != 1:
            return 0 * x
        first, seven = group.exchange([], [(x, 0), (jnp.int32(0), 0)])
        (second,) = group.exchange([], [(x, 0)])
        return seven * first + 100 * second

    def both(x):
        return jax.jvp(program, (x,), (5 * x,)), jax.grad(jax.jit(program))(x)

    (value, tangent), gradient = jax.jit(both)(1.0)
    assert (value, tangent, gradient) == (314 * (group.rank == 1), 5 * 314 * (group.rank == 1), 314 * (group.rank == 0))


def a_line_with_ends(group):
    """Against one process that holds every rank's x. Only the send to PROC_NULL depends on the last rank's."""
    from mpi4py import MPI

    rank, null = group.rank, MPI.PROC_NULL
    left, right = rank - 1 if rank else null, rank + 1 if rank + 1 < group.size else null

    def distributed(x):
        below, above = group.exchange([(x, right), (x, left)], [(jnp.ones(2), left), (2 * x, right)])
        return jnp.sin(below + 3 * above) + group.exchange([(x, right)], [(jnp.zeros(2), left)])[0]

    def whole(xs):
        below, above = jnp.vstack([jnp.ones(2), xs[:-1]]), jnp.vstack([xs[1:], 2 * xs[-1]])
        return jnp.sin(below + 3 * above) + below.at[0].set(0)

    def forms(step, x):
        gradient = jax.grad(lambda x: (step(x) ** 2).sum())(x)
        return [*jax.jvp(step, (x,), (5 * x,)), gradient, jax.vmap(step)(jnp.stack([x, -x]))[1]]

    xs = np.stack(reference.inputs(group.size, (2,), "f4"))
    expected = [each[rank] for each in jax.jit(functools.partial(forms, whole))(xs)]
    assert_close(jax.jit(functools.partial(forms, distributed))(xs[rank]), expected)
    source = MPI.ANY_SOURCE if rank else null
    found = jax.jit(lambda x: group.sendrecv(x, right, source=source, tag=1))(xs[rank])
    assert_same_trees(found, xs[left] if rank else None)


def derivatives_of_loops(group):
    """Against one process that holds every rank's x. Away from the root, the bcast does not depend on the loop."""
    data = np.arange(8, dtype="f4").reshape(4, 2) / 8

    def distributed(x, row):
        row = group.bcast(row if group.rank == ROOT else jnp.zeros(2), root=ROOT)
        tree = group.allreduce({"x": x, "count": 1}, op="sum")
        x = jnp.sin(tree["x"] / tree["count"] + row * shift(group, x))
        return lax.cond(row[0] > 0.3, lambda x: group.scan(x), lambda x: x, x)

    def whole(xs, row):
        xs = jnp.sin(xs.mean(0) + row * jnp.roll(xs, 1, 0))
        return lax.cond(row[0] > 0.3, lambda xs: xs.cumsum(0), lambda xs: xs, xs)

    def loss(step, x):
        return (lax.scan(lambda x, row: (step(x, row), None), x, data)[0] ** 2).sum()

    def second(function, x):
        return jax.jvp(jax.grad(function), (x,), (x,))

    xs = np.stack(reference.inputs(group.size, (2,), "f4"))
    expected = [each[group.rank] for each in jax.jit(lambda xs: second(functools.partial(loss, whole), xs))(xs)]
    plain = functools.partial(loss, distributed)
    for form in jax.checkpoint(plain), functools.partial(loss, jax.checkpoint(jax.jit(distributed))):
        assert_close(jax.jit(jax.grad(form))(xs[group.rank]), expected[0])
    assert_close(list(jax.jit(functools.partial(second, plain))(xs[group.rank])), expected)


def checkpoints(group):
    """Away from the root the first has no result. The second holds a loop that is not differentiated."""

    def at_root(x):
        total = group.reduce(x, root=ROOT)
        return 0.0 if total is None else 3 * total

    def scaled(x):
        start = 1, lax.stop_gradient(x)
        _, factor = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, group.allreduce(c[1])), start)
        return factor * x

    assert jax.jit(jax.grad(jax.checkpoint(at_root)))(1.0) == 3
    assert jax.jit(jax.grad(jax.checkpoint(scaled)))(1.0) == group.size**2


def refusals(group):
    """They are raised while JAX traces, and leave the Group working."""
    constant = jnp.zeros(1)
    cases = [
        (TypeError, "takes no out", lambda x: group.allreduce(x, out=x)),
        (TypeError, "takes no stream", lambda x: group.sendrecv(x, 0, source=0, stream=0)),
        (TypeError, "would not write the ndarray", lambda x: group.exchange([(x, 0)], [(np.zeros(7), 0)])),
        (TypeError, "known while JAX traces", lambda x: group.sendrecv(x, x.argmax(), source=0)),
        (ValueError, "source must be from 0", lambda x: group.sendrecv(x, 0, source=group.size)),
        (ValueError, "root must be a rank", lambda x: group.bcast(x, root=group.size)),
        (ValueError, r"leading axis .* shape \(7,\)", group.alltoall),
        (TypeError, "not defined for float32", lambda x: group.allreduce(x, op="band")),
        (TypeError, "key_data", lambda x: group.bcast(jax.random.key(0))),
        (TypeError, "int4 is not supported", lambda x: group.bcast(x.astype(jnp.int4))),
        (TypeError, "cannot be traced", group.allgatherv),
        (TypeError, "cannot be traced", lambda x: group.send(x, 0)),
        (TypeError, "cannot be traced", lambda x: group.start("allreduce", x).wait()),
        (TypeError, "cannot be traced", lambda x: x + group.recv(None, 0, like=constant)),
        (TypeError, "cannot be traced", lambda x: group.plan("allreduce", x)),
        (mgs.Error, "op='max' has no derivative", jax.grad(lambda x: group.allreduce(x, op="max").sum())),
        (mgs.Error, "name its source", jax.grad(lambda x: group.sendrecv(x, 0, source=None).sum())),
    ]
    for kind, text, function in cases:
        with pytest.raises(kind, match=text):
            jax.jit(function)(np.ones(7, "f4"))
    scaled = jax.grad(lambda x: x * group.allreduce(lax.stop_gradient(x), op="max"))
    assert jax.jit(scaled)(float(group.rank)) == group.size - 1


def ordinary_calls(group):
    """On a GPU these run in a compiled function, which the program must not notice. The CPU is made to do the same."""
    arrays = reference.inputs(group.size, (group.size, 2), "f4")
    x = jax.device_put(arrays[group.rank])
    with mock.patch.object(jax_calls, "_is_on_gpu", jax_calls._is_on_gpu if group.device else lambda x: True):
        for name in reference.FIXED_SIZE:
            assert_same_trees(call(group, name, "sum", x), reference.result(name, arrays, group.rank, root=ROOT))
        first = jax.jit(lambda x: group.allreduce(slowly(x)[0]))(x)
        second = group.allreduce(jax.jit(slowly)(x))
        assert group.allreduce(np.ones(5)).tolist() == [group.size] * 5
        assert_same_trees([first, second], [reference.reduce(arrays)[0], reference.reduce(arrays)])
        with pytest.raises(mgs.MismatchError, match="shape"):
            group.allreduce(x if group.rank else x[0])
        with pytest.raises(ValueError if group.rank == 0 else mgs.PeerFailedError, match="root must be a rank"):
            group.bcast(x, root=0 if group.rank else -1)
        total = group.allreduce(x)
        assert_same_trees(jax.jit(jnp.negative, donate_argnums=0)(x), -arrays[group.rank])
        assert_same_trees(total, reference.reduce(arrays))
    assert "mpigpushare.jax_calls.ordinary" in sys.modules


def mismatches():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)MismatchError.*shape"), new_group() as group:
        if group.device:  # so that it has had work there
            group.allreduce(group.empty(2, "f4"))
        jax.jit(group.allreduce)(jnp.ones(2 + group.rank)).block_until_ready()
    with pytest.raises(mgs.PeerFailedError, match=r"(?s)MismatchError.*op"), new_group() as group:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # nobody looks at the result
            jax.jit(lambda x: group.allreduce(slowly(x), op="min" if group.rank else "max"))(jnp.ones(2))
        group.barrier()
    with new_group() as group:
        assert jax.jit(group.allreduce)(1) == group.size


def dead_peer(reports):
    with new_group() as group:
        step = jax.jit(lambda x: lax.scan(lambda x, _: (group.allreduce(x, op="max"), None), x, length=3)[0])
        step(jnp.ones(2)).block_until_ready()
        group.barrier()
        if group.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(jax.errors.JaxRuntimeError) as raised:
            step(jnp.ones(2)).block_until_ready()
        reports.write(group.rank, message=str(raised.value))
