"""What `run --nccl` does to PyTorch: the backend serves "nccl" groups, and GPU n is GPU n % device_count().

LOCAL_RANK keeps its value, since programs also choose a node's main process by it. So a GPU's number is folded in the
functions that take one. No other operation on tensors passes through this file.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..arrays import private
from ..node import launcher
from .process_group import NAME

Function = Callable[..., Any]

_C10D = "torch.distributed.distributed_c10d"
#: The functions of `torch` that make a tensor on a `device=`.
_FACTORIES = (
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "sparse_coo_tensor", "sparse_csr_tensor"),
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "arange", "linspace", "logspace"),
    *("rand", "randn", "randint", "randperm", "normal", "tril_indices", "triu_indices"),
    *("bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
)
_FACTORY_METHODS = ("new_tensor", "new_empty", "new_zeros", "new_ones", "new_full")

_asked_for: dict[str, str] = {}  # the backend that the program named, by the name of each group
_has_chosen_gpu = False


def install() -> None:
    """Amend PyTorch, before any other library has taken references to its functions."""
    _wrap(_C10D, "init_process_group", _init_process_group)
    _wrap(_C10D, "_new_process_group_helper", _make_group)
    dist.get_backend = _wrapped(dist.get_backend, _get_backend)  # PyTorch's own calls need the true name

    # torch.cuda, torch.accelerator, torch.load and DistributedDataParallel read a GPU's number with these.
    for module in ("torch._utils", "torch.cuda._utils", "torch.accelerator._utils"):
        _wrap(module, "_get_device_index", _fold_result)
    _wrap("torch.cuda", "set_device", _choose_gpu)
    _wrap("torch.accelerator", "set_device_index", _choose_gpu)
    for name in ("get_rng_state", "set_rng_state"):
        _wrap("torch.cuda", name, _fold_arguments)

    for name in ("to", "cuda"):
        setattr(torch.Tensor, name, _folding_move(getattr(torch.Tensor, name)))
    for name in _FACTORY_METHODS:
        setattr(torch.Tensor, name, _wrapped(getattr(torch.Tensor, name), _fold_keyword))
    for name in _FACTORIES:
        _fold_factory(name)


def fold(device: Any) -> Any:
    """Return a GPU that exists for a number, string or torch.device that names any GPU, and all else as it is."""
    if isinstance(device, torch.device):
        if device.index and device.type == "cuda":
            return torch.device("cuda", fold(device.index))
    elif isinstance(device, str):
        if device.startswith("cuda:"):
            return fold(torch.device(device))
    elif type(device) is int and device > 0 and (count := torch.cuda.device_count()):
        return device % count
    return device


# Process groups


def _init_process_group(stock: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.arguments["device_id"] = fold(call.arguments.get("device_id"))
    return stock(*call.args, **call.kwargs)


def _make_group(stock: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    if backend == NAME and dist.is_initialized():  # new_group takes the default group's
        backend = dist.get_backend()
    _asked_for[call.arguments["group_name"]] = backend
    if not _means_nccl(backend):
        return stock(*args, **kwargs)
    device = fold(call.arguments.get("device_id"))
    call.arguments.update(backend=dist.Backend(NAME), backend_options=None, device_id=device)
    if not torch.cuda.is_available():
        return stock(*call.args, **call.kwargs)
    with torch.cuda.device(_likely_gpu() if device is None else device):
        return stock(*call.args, **call.kwargs)


def _means_nccl(backend: str) -> bool:
    if backend == dist.Backend.UNDEFINED:
        return bool(torch.cuda.is_available())
    return any(each.rpartition(":")[2] == "nccl" for each in backend.split(","))


def _likely_gpu() -> int:
    """The backend needs a group's GPU at once. NCCL waits for the first tensor, so a program may choose later."""
    started = launcher.detect()
    if started and not _has_chosen_gpu:
        return started.local_rank
    return int(torch.cuda.current_device())


def _choose_gpu(stock: Function, device: Any) -> Any:
    global _has_chosen_gpu
    _has_chosen_gpu = True
    return stock(device)


def _get_backend(stock: Function, group: Any = None) -> Any:
    backend = stock(group)
    return _asked_for.get((group or dist.group.WORLD).group_name, backend) if backend == NAME else backend


# GPUs' numbers


def _fold_result(stock: Function, *args: Any, **kwargs: Any) -> Any:
    return fold(stock(*args, **kwargs))


def _fold_arguments(stock: Function, *args: Any, **kwargs: Any) -> Any:
    return _fold_keyword(stock, *map(fold, args), **kwargs)


def _fold_keyword(stock: Function, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = fold(kwargs["device"])
    return stock(*args, **kwargs)


def _folding_move(stock: Function) -> Function:
    @functools.wraps(stock)
    def move(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = fold(kwargs["device"])
        elif args:
            args = fold(args[0]), *args[1:]
        return stock(tensor, *args, **kwargs)

    return move


def _fold_factory(name: str) -> None:
    """Replace a function of `torch` by one that pickle, TorchScript and `with torch.device` take for it."""
    stock, takes_tensor = getattr(torch, name), name.endswith("_like")

    @functools.wraps(stock)
    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = fold(kwargs["device"])
        # Modes and subclasses of Tensor know a function by its identity, so they must be shown this one.
        model = args[0] if takes_tensor and args else None
        if has_torch_function_unary(model):
            return handle_torch_function(factory, (model,), *args, **kwargs)
        return stock(*args, **kwargs)

    factory.__qualname__ = name
    private.find("torch.jit._builtins", "_register_builtin")(factory, f"aten::{name}")
    if stock in (take_default_device := private.find("torch.utils._device", "_device_constructors")()):
        take_default_device.add(factory)
    setattr(torch, name, factory)


def _wrapped(stock: Function, wrapper: Function) -> Function:
    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    return wrapped


def _wrap(module: str, name: str, wrapper: Function) -> None:
    """Replace a function in each of PyTorch's modules that has imported it. The wrapper gets it as an argument."""
    stock = private.find(module, name)
    wrapped = _wrapped(stock, wrapper)
    for path, holder in list(sys.modules.items()):
        if path.startswith("torch.") and getattr(holder, "__dict__", {}).get(name) is stock:
            setattr(holder, name, wrapped)


# Modules that a program may import later


def _amend_lightning(module: Any) -> None:
    """Lightning starts only if it counts a GPU for each of the node's ranks."""

    def count_gpus(stock: Function) -> int:
        count, started = int(stock()), launcher.detect()
        return max(count, started.local_size) if count and started else count

    module.num_cuda_devices = _wrapped(module.num_cuda_devices, count_gpus)


def _amend_fsdp(module: ModuleType) -> None:
    """FullyShardedDataParallel compares its `device_id` with its parameters' device."""
    _wrap(module.__name__, "_get_device_from_device_id", _fold_result)


AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "lightning.fabric.accelerators.cuda": _amend_lightning,
    "lightning_fabric.accelerators.cuda": _amend_lightning,
    "torch.distributed.fsdp._init_utils": _amend_fsdp,
}
