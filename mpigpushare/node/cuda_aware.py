"""Whether the MPI library takes device pointers. A wrong guess would crash, so only an answer about this run counts.

MPIX_Query_cuda_support is never asked. Open MPI says yes over a UCX without CUDA, and MVAPICH if CUDA is switched off.
"""

import ctypes
import functools
import os
import re

from .. import settings
from . import mpi

_CUDA = 0  # MPIX_GPU_SUPPORT_CUDA
# Over libfabric MPICH handles device memory itself. It leaves that to a UCX, and does not ask whether that can.
_MPICH_WITHOUT_UCX = r"(?m)^MPICH Device:\s*ch4:ofi(?!.*ucx)"


@functools.cache
def is_on() -> bool:
    """Say whether MPI, which must be running, is given device pointers."""
    choice = settings.cuda_aware()
    if choice != "auto":
        return choice == "1"
    return answer(*mpi.functions())


def answer(library: ctypes.CDLL, description: str) -> bool:
    """Say whether it is certain that a library takes device pointers in this job."""
    if "CRAY MPICH" in description:  # with this variable it does not start unless its GPU layer is linked
        is_trusted = os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    else:
        is_trusted = bool(re.search(_MPICH_WITHOUT_UCX, description))
    query, is_supported = getattr(library, "MPIX_GPU_query_support", None), ctypes.c_int()
    return bool(is_trusted and query and not query(_CUDA, ctypes.byref(is_supported)) and is_supported.value == 1)
