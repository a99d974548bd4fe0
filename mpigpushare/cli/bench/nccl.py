"""NCCL as a peer, through ctypes. Its communicator is never destroyed: that can hang."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Iterator
from typing import NoReturn

from mpi4py import MPI

from .cases import ROOT, Case
from .rig import Rig, Trial, UnavailableError

# Each takes (send, receive, count, type, [op], [root], communicator, stream).
_FUNCTIONS = {
    "allreduce": "ncclAllReduce",
    "reduce": "ncclReduce",
    "reduce_scatter": "ncclReduceScatter",
    "allgather": "ncclAllGather",
    "gather": "ncclGather",
    "scatter": "ncclScatter",
    "bcast": "ncclBroadcast",
    "alltoall": "ncclAlltoAll",
}
_ROOTED = ("reduce", "gather", "scatter", "bcast")
# ncclDataType_t and ncclRedOp_t, by value
TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
OPS = ("sum", "prod", "max", "min")


class _UniqueId(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * 128),)


@contextlib.contextmanager
def trial(rig: Rig, case: Case) -> Iterator[Trial]:
    library, communicator = connection(rig)
    if case.dtype not in TYPES or case.op not in (None, *OPS):
        raise UnavailableError(f"NCCL is not measured on {case.op or 'copies'} of {case.dtype}")
    if case.in_place and case.collective == "alltoall":
        raise UnavailableError("NCCL has no alltoall in place")
    function = getattr(library, _FUNCTIONS.get(case.collective, "none"), None)
    if function is None:
        raise UnavailableError(f"this NCCL has no {case.collective}")
    x, y = rig.arrays(case)
    source, out = rig.library.address(x), rig.library.address(y)
    arguments = (
        ctypes.c_void_p(source),
        ctypes.c_void_p(out),
        ctypes.c_size_t(case.count),
        TYPES.index(case.dtype),
        *([OPS.index(case.op)] if case.op else []),
        *([ROOT] if case.collective in _ROOTED else []),
        communicator,
        ctypes.c_void_p(rig.library.stream),
    )
    call = functools.partial(function, *arguments)
    if problem := _problem(rig, library, call()):
        raise UnavailableError(problem)
    yield Trial(call, source, out)


def connection(rig: Rig) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """Return the library and a communicator of all ranks."""
    found = _connect(rig) if rig.gpu else "NCCL needs GPU arrays"
    if isinstance(found, str):
        raise UnavailableError(found)
    return found


def installed() -> str:
    """Return the library of a wheel, which is not on the loader's path, or else the name of the system's."""
    name = "libnccl.so.2"
    wheels = (each for major in (13, 12) for each in importlib.metadata.distributions(name=f"nvidia-nccl-cu{major}"))
    return next((str(file.locate()) for wheel in wheels for file in wheel.files or () if file.name == name), name)


def version(library: ctypes.CDLL) -> str:
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def leave(status: int) -> NoReturn:
    """End the process without running the peers' destructors."""
    MPI.Finalize()
    os._exit(status)


def explain(library: ctypes.CDLL, status: int) -> str:
    return f"NCCL says: {library.ncclGetErrorString(status).decode()}"


@functools.cache
def _connect(rig: Rig) -> tuple[ctypes.CDLL, ctypes.c_void_p] | str:
    """Return the library and a communicator, or why there are none."""
    assert rig.gpu
    crowd = max(rig.comm.allgather(rig.ranks_on_gpu))
    if crowd > 1:
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        # The kernels wait for each other, so all ranks' blocks must fit on the GPU at once.
        blocks = max(1, min(32, rig.gpu.multiprocessors // crowd))
        os.environ.setdefault("NCCL_MAX_CTAS", str(blocks))
    failure = None
    try:
        library = ctypes.CDLL(rig.arguments.nccl)
        library.ncclGetErrorString.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        failure = f"{error}; --nccl names the library"
    if failure := next(filter(None, rig.comm.allgather(failure)), None):
        return str(failure)
    identity, communicator = _UniqueId(), ctypes.c_void_p()
    status = library.ncclGetUniqueId(ctypes.byref(identity)) if rig.rank == 0 else 0
    if problem := _problem(rig, library, status):
        return problem
    identity = _UniqueId.from_buffer_copy(rig.comm.bcast(bytes(identity)))
    status = library.ncclCommInitRank(ctypes.byref(communicator), rig.comm.size, identity, rig.rank)
    return _problem(rig, library, status) or (library, communicator)


def _problem(rig: Rig, library: ctypes.CDLL, status: int) -> str | None:
    worst = max(rig.comm.allgather(status))
    return explain(library, worst) if worst else None
