"""`mpigpushare.empty` and `mpigpushare.export`, which need neither a Group nor MPI."""

from collections.abc import Iterable
from typing import Any

from ..arrays.frameworks import LIBRARIES
from ..arrays.view import View
from ..cuda import pointers
from ..cuda.device import Gpu, visible
from ..node import alone
from ..node.alone import Alone
from . import array as arrays
from . import deferred, exports, prompt
from . import memory as memories
from .array import SharedArray
from .exports import Place
from .handle import Handle
from .memory import HOST
from .offer import Offer, refuse_in_child_of_rank


def empty(shape: int | Iterable[int], dtype: Any, memory: str | None = None) -> SharedArray:
    """Allocate a `SharedArray` on the current GPU, without a Group or MPI.

    It goes through the queues, pipes and pools of `multiprocessing` and `concurrent.futures` without a copy. The
    arguments and the errors are as for `Group.empty`.

    Raises:
        LaunchError: GPU memory was asked for in a process that was forked after CUDA had started.

    Example:
        >>> shared = mgs.empty((2, 3), "float32", memory="host")
        >>> numpy.asarray(shared)[...] = 1
    """
    refuse_in_child_of_rank("mpigpushare.empty")
    gpu = alone.gpu_for(None) if memory == HOST else alone.gpu_for_new_memory()
    array = arrays.empty(Alone(gpu), shape, dtype, memory)
    assert array._memory
    prompt.hold(array._memory)
    exports.prepare(array._memory)
    return array


def export(x: Any) -> Handle:
    """Return a picklable `Handle` for any process of this user and node, without a Group or MPI.

    It holds the memory until its `release`. Pickling it waits for this process's work on that GPU.

    Args:
        x: An array of any library, or a list or dict of them.

    Raises:
        NotShareableError: x is in memory that cannot be shared. Allocate it with `empty`.

    Example:
        >>> import pickle
        >>> handle = mgs.export(mgs.empty(4, "int8"))
        >>> pickle.loads(pickle.dumps(handle)).open().shape
        (4,)
        >>> handle.release()
    """
    refuse_in_child_of_rank("mpigpushare.export")
    gpus: set[Gpu] = set()

    def locate(array: Any) -> tuple[Place, Gpu | None]:
        view = LIBRARIES[type(array)].read(array, 0)
        if gpu := _gpu_of(view):
            gpus.add(gpu)
        return exports.locate(view, Alone(gpu)), gpu

    deferred.collect()
    prompt.start()
    return Handle(Offer.make(x, locate), gpus)


def _gpu_of(view: View) -> Gpu | None:
    if found := memories.find(view.ptr):
        return found[0].gpu
    if not view.on_gpu:
        return None
    usual = alone.gpu_for_new_memory()
    ordinal = pointers.inspect(view.ptr).ordinal if usual and view.nbytes else None
    return usual if ordinal is None else visible()[ordinal]
