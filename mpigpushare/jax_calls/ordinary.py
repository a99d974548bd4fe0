"""An ordinary collective on one JAX GPU array, made from the callback of a compiled function that does nothing else.

XLA then lends its stream and makes the result. By DLPack the call would wait for the GPU, and take over twice as long.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax

from ..arrays import dtypes, private
from ..arrays.view import Shape
from . import Target, TracedCollective, XlaBuffer

#: Takes XLA's context, the result's buffer and x's.
_Job = Callable[[Any, Any, Any], None]
_NO_RESULT = (), bool


def collective(target: Target, name: str, x: Any, op: Any, root: Any) -> Any:
    """Return when the call has been made, or raise its error, as any ordinary call does."""
    worker = target.engine.worker
    try:
        call = TracedCollective.of(target, name, op, root, False)
        results = call.results([x])
    except (TypeError, ValueError):  # the call will say what is wrong with its arguments, on every rank
        with worker.context():
            return target.engine.call(name, x, None, op, root, None)
    outcomes: list[BaseException | None] = []

    def job(context: Any, out: Any, x: Any) -> None:
        try:
            own_x = _buffer(x)
            call.run([own_x], [_buffer(out)] if results else [], None if own_x.ordinal is None else context.stream)
            outcomes.append(None)
        except BaseException as error:  # XLA would keep only its text
            outcomes.append(error)

    with worker:  # this thread's earlier calls come first, on whichever thread the job runs
        function, jobs = _compiled(*(results[0] if results else _NO_RESULT), threading.get_ident())
    jobs.append(job)
    try:
        result = function(x)
        if not outcomes:
            result.block_until_ready()
    except BaseException as error:
        worker.health.report(error)
        if job in jobs:
            jobs.remove(job)
        raise
    if failure := outcomes.pop():
        try:
            raise failure
        finally:
            del failure  # else a cycle through the traceback would keep the arrays
    return result if results else None


@functools.lru_cache(256)
def _compiled(shape: Shape, dtype: Any, thread: int) -> tuple[Callable[[Any], Any], list[_Job]]:
    """Return a thread's function for such results, and the list from which each run of it takes a job."""
    jobs: list[_Job] = []

    def callback(context: Any, out: Any, x: Any) -> None:
        if jobs:  # `jax_debug_nans` runs a function again
            jobs.pop()(context, out, x)

    wrap = private.find("jax.experimental.buffer_callback", "buffer_callback")
    return jax.jit(wrap(callback, jax.ShapeDtypeStruct(shape, dtype))), jobs


def _buffer(exporter: Any) -> XlaBuffer:
    shape, dtype = exporter.shape, dtypes.of(exporter.dtype)
    return XlaBuffer(exporter, shape, dtype, math.prod(shape) * dtype.itemsize)
