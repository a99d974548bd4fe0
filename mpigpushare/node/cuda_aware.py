"""Whether the MPI library takes device pointers. A wrong guess would crash, so only its own answer counts."""

import ctypes
import functools

from .. import settings
from . import mpi

_CUDA = 0  # MPIX_GPU_SUPPORT_CUDA


@functools.cache
def is_on() -> bool:
    """Say whether MPI, which must be running, is given device pointers."""
    choice = settings.cuda_aware()
    if choice != "auto":
        return choice == "1"
    return answer(*mpi.functions())


def answer(library: ctypes.CDLL, vendor: str, version: tuple[int, ...]) -> bool:
    """Ask a library whether it takes device pointers in this job."""
    if vendor == "Open MPI" and version < (5,):
        return False  # it tells only how it was built, not whether that support is switched on
    if query := getattr(library, "MPIX_GPU_query_support", None):
        is_supported = ctypes.c_int()
        return not query(_CUDA, ctypes.byref(is_supported)) and is_supported.value == 1
    query = getattr(library, "MPIX_Query_cuda_support", None)
    return bool(query and query() == 1)
