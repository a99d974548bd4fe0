"""The JAX primitive of a Group's calls: its order, its callback, and its rules for grad, jvp and vmap.

All calls of all Groups share one *ordered effect*, so XLA neither drops nor reorders them, and each jitted function
follows the one before. The public `buffer_callback` has no such order, hence the private names here.

A gradient is that of the sum of all ranks' losses. So each rank transposes each call, even if its cotangents are zero.
"""

import contextvars
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..arrays import dtypes, private
from ..collectives.kinds import COLLECTIVES
from ..errors import Error
from ..messages.entries import is_null
from ..node.health import Health
from . import TracedCollective, TracedExchange, XlaBuffer

Traced = TracedCollective | TracedExchange

_LOOPS, _PARTIAL_EVAL = "jax._src.lax.control_flow.loops", "jax._src.interpreters.partial_eval"
_TOKEN, _TokenSet = (
    private.find("jax._src.core", "abstract_token"),
    private.find("jax._src.interpreters.mlir", "TokenSet"),
)
_tokens = private.find("jax._src.dispatch", "runtime_tokens")  # of this thread's latest functions, by effect

_primitive = Primitive("mpigpushare")
#: Of the Groups that have been traced.
_healths: weakref.WeakSet[Health] = weakref.WeakSet()
_threads_in_callbacks: set[int] = set()
_is_splitting_scan = contextvars.ContextVar("is_splitting_scan", default=False)


class _Communication(private.find("jax._src.effects", "Effect")):  # type: ignore[misc]
    def __str__(self) -> str:
        return "mpigpushare"


_EFFECT = _Communication()


def bind(call: Traced, operands: Sequence[Any]) -> list[Any]:
    """Add a call to the function that is being traced, or outside one run it. Return its results."""
    worker = call.target.engine.worker
    worker.put_calls_behind(functools.partial(_finish_functions, worker.health))
    _healths.add(worker.health)
    operands = [*map(jnp.asarray, operands)]
    results = list(_primitive.bind(*operands, call=call))
    if isinstance(call, TracedExchange):
        for index, (rank, _) in enumerate(call.receives):
            if is_null(rank):  # its result is never written
                results[index] = operands[len(call.sends) + index]
    return results


def _finish_functions(health: Health) -> None:
    """Wait for the calls in the functions that this thread has dispatched, which XLA may run on another."""
    if threading.get_ident() in _threads_in_callbacks:
        return
    if token := _tokens.current_tokens.pop(_EFFECT, None):
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:  # calls on any Group may have been left out
            for each in list(_healths):
                _fail(each, error)
        except BaseException:
            _tokens.current_tokens[_EFFECT] = token
            raise
    if health.alarm[0] and isinstance(sys.exception(), jax.errors.JaxRuntimeError):
        health.raised = True  # the program has seen the failure, and is leaving the Group by it


def _fail(health: Health, error: BaseException) -> None:
    if not health.alarm[0]:
        health.fail(error)


def _abstract(*operands: Any, call: Traced) -> tuple[list[Any], set[Any]]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in call.results(operands)], {_EFFECT}


def _lower(context: Any, *operands: Any, call: Traced) -> Sequence[Any]:
    platforms, count = tuple(context.module_context.platforms), call.count_inputs(len(operands))
    if platforms not in (("cpu",), ("cuda",)):
        raise Error(f"a Group's calls run on the CPU or on a CUDA GPU, and cannot be compiled for {platforms}")
    on_gpu, inputs, outputs = platforms == ("cuda",), context.avals_in[:count], context.avals_out
    context.module_context.add_host_callback(_callback(call, inputs, outputs, on_gpu))
    index = np.uint64(len(context.module_context.host_callbacks) - 1)
    rule = jax.ffi.ffi_lowering(f"xla_buffer_python_{'gpu' if on_gpu else 'cpu'}_callback", has_side_effect=True)
    with_tokens = context.replace(avals_in=[*inputs, _TOKEN], avals_out=[*outputs, _TOKEN])
    *results, token = rule(with_tokens, *operands[:count], context.tokens_in.get(_EFFECT), index=index)
    context.set_tokens_out(context.tokens_in.update_tokens(_TokenSet({_EFFECT: token})))
    return list(results)


def _callback(call: Traced, inputs: Sequence[Any], outputs: Sequence[Any], on_gpu: bool) -> Callable[..., tuple[()]]:
    """Return what XLA calls with its context, the inputs, a token, the outputs and a token."""
    health, count = call.target.engine.worker.health, len(inputs)
    forms = [(x.shape, dtypes.of(x.dtype), math.prod(x.shape) * x.dtype.itemsize) for x in (*inputs, *outputs)]

    def callback(context: Any, *buffers: Any) -> tuple[()]:
        thread, was_raised = threading.get_ident(), health.raised
        _threads_in_callbacks.add(thread)
        try:
            arrays = [
                XlaBuffer(each, *form)
                for each, form in zip(buffers[:count] + buffers[count + 1 : -1], forms, strict=True)
            ]
            call.run(arrays[:count], arrays[count:], context.stream if on_gpu else None)
        except BaseException as error:  # XLA leaves out the function's later calls, so this rank is out of step
            _fail(health, error)
            health.raised = was_raised  # the program may never look at the function's results
            raise
        finally:
            _threads_in_callbacks.discard(thread)
        return ()

    return callback


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Traced) -> tuple[list[Any], list[Any]]:
    """The tangents of all floating-point operands make a second call, so that it is the same on every rank."""
    floats = [_is_float(each) for each in primals]
    if not any(floats):
        results = bind(call, primals)
        return results, [*map(_zero_tangent, results)]
    on_tangents: Traced = call
    if isinstance(call, TracedExchange):
        if any(rank is None for rank, _ in call.receives):
            raise Error("a receive from any rank has no derivative; name its source")
        sends, receives = _those(call.sends, floats), _those(call.receives, floats[len(call.sends) :])
        on_tangents = TracedExchange(call.target, sends, receives, call.lineage + "t")
        call = call._replace(lineage=call.lineage + "p")
    elif not COLLECTIVES[call.name].adjoint or call.op not in (None, "sum", "avg"):
        raise Error(
            f"{call.name} with op={call.op!r} has no derivative. Pass jax.lax.stop_gradient(x) to it, or use a sum or "
            "an average"
        )
    results = bind(call, primals)
    found = iter(bind(on_tangents, [*map(ad.instantiate_zeros, _those(tangents, floats))]))
    return results, [next(found) if _is_float(y) else _zero_tangent(y) for y in results]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Traced) -> list[Any]:
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    forms = [each.aval if ad.is_undefined_primal(each) else each for each in operands]
    zeros = [jnp.zeros(each.shape, each.dtype) for each in forms]
    if isinstance(call, TracedExchange):
        # Messages with one tag keep their order, and the backward pass reverses that of the calls.
        backward = call._replace(sends=call.receives[::-1], receives=call.sends[::-1])
        found = bind(backward, [*cotangents[::-1], *zeros[: len(call.sends)][::-1]])[::-1] + zeros[len(call.sends) :]
    else:
        found = _transpose_collective(call, cotangents, zeros)
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(operands, found, strict=True)]


def _transpose_collective(call: TracedCollective, cotangents: Sequence[Any], zeros: list[Any]) -> list[Any]:
    pattern, name = COLLECTIVES[call.name].pattern, COLLECTIVES[call.name].adjoint
    rank, size = call.target.rank, call.target.size
    if call.op == "avg":
        terms = rank + 1 - pattern.exclusive if pattern.prefix else size
        cotangents = [each / terms for each in cotangents]
    if not cotangents:  # a rank without a result still needs operands
        cotangents = [jnp.broadcast_to(each, (size, *each.shape)) if name == "scatter" else each for each in zeros]
    found = bind(call._replace(name=name, op="sum" if COLLECTIVES[name].pattern.reduces else None), cotangents)
    if pattern.prefix:
        return [each[rank + pattern.exclusive :].sum(0) for each in found]
    return found or zeros


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Traced) -> tuple[list[Any], list[int]]:
    """One call carries the whole batch. That axis comes first on every rank, but behind an axis of the ranks."""
    length = next(each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None)
    xs = [
        jnp.broadcast_to(each, (length, *each.shape)) if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    ]
    call.results([jax.ShapeDtypeStruct(each.shape[1:], each.dtype) for each in xs])  # errors name the program's shapes
    pattern = COLLECTIVES[call.name].pattern if isinstance(call, TracedCollective) else None
    results = bind(call, [jnp.moveaxis(each, 0, 1) for each in xs] if pattern and pattern.scatters else xs)
    return results, [1 if pattern and pattern.gathers else 0] * len(results)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


def _zero_tangent(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _those(items: Sequence[Any], are_kept: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(each for each, is_kept in zip(items, are_kept, strict=False) if is_kept)


def _keep_calls_in_loops() -> None:
    """Differentiating a scan moves whatever does not depend on the loop out of it, whatever its effects.

    A call on a constant template would then be made once, and on the other ranks at every step. JAX has no switch for
    this, so its two places are wrapped. Only scans with our calls in them are affected.
    """
    hoist, split = (
        private.find(_LOOPS, "_scan_known_hoisting"),
        private.find(_PARTIAL_EVAL, "partial_eval_jaxpr_nounits"),
    )
    rules, to_front = (
        private.find(_PARTIAL_EVAL, name) for name in ("partial_eval_jaxpr_custom_rules", "move_binders_to_front")
    )
    split_scan = rules[jax.lax.scan_p]

    def hoist_unless_ours(body: Any, constants: Any, residuals: int, *rest: Any) -> Any:
        if _EFFECT in body.effects:
            return body, constants, [False] * residuals, []
        return hoist(body, constants, residuals, *rest)

    def split_scan_for_checkpoint(*arguments: Any) -> Any:
        before = _is_splitting_scan.set(True)
        try:
            return split_scan(*arguments)
        finally:
            _is_splitting_scan.reset(before)

    def split_unless_ours(body: Any, unknowns: Sequence[bool], *rest: Any, **options: Any) -> Any:
        if not _is_splitting_scan.get() or _EFFECT not in body.effects:
            return split(body, unknowns, *rest, **options)
        are_constant = [not each for each in unknowns]
        constants = list(_those(body.in_avals, are_constant))
        identity = jax.make_jaxpr(lambda *arrays: arrays)(*constants)
        hoisted = split(identity, [False] * len(constants), False)[0]  # the same, in the form that JAX expects
        return hoisted, to_front(body, are_constant), [True] * len(body.out_avals), constants

    jax._src.lax.control_flow.loops._scan_known_hoisting = hoist_unless_ours
    jax._src.interpreters.partial_eval.partial_eval_jaxpr_nounits = split_unless_ours
    rules[jax.lax.scan_p] = split_scan_for_checkpoint


def _keep_calls_without_results() -> None:
    """Differentiating a checkpoint drops its backward pass if it has no results, as on a rank that only sends."""
    new_recipe, handle = private.find(_PARTIAL_EVAL, "new_eqn_recipe"), private.find(_PARTIAL_EVAL, "EffectHandle")

    def new_kept_recipe(trace: Any, *arguments: Any, **options: Any) -> Any:
        recipe = new_recipe(trace, *arguments, **options)
        if _EFFECT in recipe.effects:
            trace.effect_handles.append(handle(list(recipe.in_tracers), recipe))
        return recipe

    jax._src.interpreters.partial_eval.new_eqn_recipe = new_kept_recipe


def _save_while_loops() -> None:
    """Have a checkpoint save the results of a while_loop with calls in it. It would fail to repeat the loop."""
    rules = private.find(_PARTIAL_EVAL, "partial_eval_jaxpr_custom_rules")
    split = rules[jax.lax.while_p]

    def split_unless_ours(policy: Any, unknowns: Sequence[bool], are_saved: Sequence[bool], loop: Any) -> Any:
        if _EFFECT not in loop.effects or any(unknowns):
            return split(policy, unknowns, are_saved, loop)
        return loop, None, [False] * len(loop.outvars), [False] * len(loop.outvars), []

    rules[jax.lax.while_p] = split_unless_ours


def _register() -> None:
    for kind in "ordered", "lowerable", "control_flow_allowed", "custom_derivatives_allowed", "remat_allowed":
        private.find("jax._src.effects", f"{kind}_effects").add_type(_Communication)
    private.find("jax.experimental.buffer_callback", "Buffer")  # the type of the callback's arrays
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(private.find("jax._src.dispatch", "apply_primitive"), _primitive))
    _primitive.def_effectful_abstract_eval(_abstract)
    mlir.register_lowering(_primitive, _lower)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.primitive_batchers[_primitive] = _batch
    _keep_calls_in_loops()
    _keep_calls_without_results()
    _save_while_loops()


_register()
