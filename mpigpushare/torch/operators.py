"""The functional collectives with an `out`, which torch.compile emits.

PyTorch's own kernels for them go past a process group's methods to a Backend in C++, which ours does not have.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

_NAMES = ("all_gather_into_tensor_out", "reduce_scatter_tensor_out")


@functools.cache
def amend(ours: type) -> Any:
    """Have these operators call a process group of our type. Return the library, which must be kept."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _NAMES:
        if operator := getattr(torch.ops._c10d_functional, name, None):
            for device in ("CPU", "CUDA"):
                library.impl(name, functools.partial(_call, ours, operator.default), device)
    return library


def _call(ours: Any, stock: Any, x: Any, *arguments: Any, out: Any) -> Any:
    *op, _, name = arguments
    group: Any = dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name
    if not isinstance(group, ours):
        return stock._op_dk(torch.DispatchKey.CompositeExplicitAutograd, x, *arguments, out=out)
    if op:
        work = group.reduce_scatter_single(out, x, getattr(dist.ReduceOp, op[0].upper()))
    else:
        work = group.all_gather_single(out, x)
    torch._C._distributed_c10d._register_work(out, work)
    return out
