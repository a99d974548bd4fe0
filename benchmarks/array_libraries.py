"""Each array library behind three functions. Making one raises UnavailableError if it cannot serve."""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mpigpushare as mgs
from mpigpushare.cli.bench.reference import Array
from mpigpushare.cli.bench.rig import UnavailableError


class Arrays(NamedTuple):
    put: Callable[[Array], Any]
    get: Callable[[Any], Array]
    #: Takes a call's result, and returns when that is there.
    wait: Callable[[Any], object]


def load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(str(error)) from None


def of_numpy(device: mgs.Device | None) -> Arrays:
    return Arrays(np.array, np.asarray, lambda result: None)


def of_cupy(device: mgs.Device | None) -> Arrays:
    if not device:
        raise UnavailableError("it needs a GPU")
    cupy = load("cupy")
    (stream := cupy.cuda.Stream(non_blocking=True)).use()
    return Arrays(cupy.asarray, cupy.asnumpy, lambda result: stream.synchronize())


def of_torch(device: mgs.Device | None) -> Arrays:
    torch = load("torch")
    if not device:
        return Arrays(torch.tensor, torch.Tensor.numpy, lambda result: None)
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch cannot use the GPU")
    torch.cuda.set_device(device.ordinal)
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    return Arrays(lambda x: torch.tensor(x, device="cuda"), lambda x: x.cpu().numpy(), lambda _: stream.synchronize())


def of_numba(device: mgs.Device | None) -> Arrays:
    if not device:
        raise UnavailableError("it needs a GPU")
    cuda = load("numba.cuda")
    stream = cuda.stream()
    return Arrays(lambda x: cuda.to_device(x, stream), lambda x: x.copy_to_host(), lambda _: stream.synchronize())


def of_jax(device: mgs.Device | None) -> Arrays:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = load("jax")
    if device:
        jax.config.update("jax_cuda_visible_devices", str(device.ordinal))
        if jax.default_backend() == "cpu":
            raise UnavailableError("this JAX cannot use the GPU")
    place = jax.devices("gpu" if device else "cpu")[0]
    return Arrays(lambda x: jax.device_put(x, place), np.asarray, jax.block_until_ready)
