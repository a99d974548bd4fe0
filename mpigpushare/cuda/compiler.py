"""Compiling kernels with NVRTC, and keeping the results on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import CudaError
from ..settings import cache_directory, log
from . import driver
from .device import Gpu

# No fused multiply-add, so that a GPU rounds exactly as NumPy does.
_OPTIONS = ("--std=c++17", "--fmad=false")
_DIGEST_BYTES = 32


def load(gpu: Gpu, source: str, name: str, defines: Sequence[str]) -> int:
    """Return a kernel, fully loaded: a lazy load could block behind a kernel that waits."""
    image = _cached(source, target_for(gpu.architecture), defines)
    try:
        module = gpu.call("cuModuleLoadData", image)
    except CudaError as error:
        if reason := mismatch(version(), driver.version()):
            raise CudaError(f"{error}: {reason}") from None
        raise
    try:
        return int(gpu.call("cuModuleGetFunction", module, name.encode()))
    except CudaError:
        gpu.call("cuModuleUnload", module)
        raise


def mismatch(nvrtc: str, cuda: str) -> str | None:
    """Say why a driver for a version of CUDA cannot load what a version of NVRTC compiles, and the remedy."""
    needed, present = (int(each.partition(".")[0]) for each in (nvrtc, cuda))
    if needed <= present:
        return None
    return (
        f"NVRTC {nvrtc} needs a driver for CUDA {needed}, but this one is for CUDA {cuda}; "
        f"install mpigpushare with the cu{present} extra instead of cu{needed}, or update the driver"
    )


@functools.cache
def version() -> str:
    return "{}.{}".format(*_nvrtc("nvrtcVersion"))


def target_for(architecture: int) -> str:
    """Return machine code for a GPU that NVRTC knows, else the newest PTX that the GPU can take."""
    (known,) = _nvrtc("nvrtcGetSupportedArchs")
    if architecture in known:
        return f"sm_{architecture}"
    if architecture < min(known):
        raise CudaError(f"NVRTC {version()} cannot compile for sm_{architecture}; install the cu12 extra")
    return f"compute_{max(each for each in known if each < architecture)}"


def compile_source(source: str, target: str, defines: Sequence[str]) -> bytes:
    """Return a cubin for a target such as sm_90, or PTX for one such as compute_90."""
    options = [*_OPTIONS, f"--gpu-architecture={target}", *(f"-D{define}" for define in defines)]
    log.info("compiling a kernel: %s", " ".join(options))
    (program,) = _nvrtc("nvrtcCreateProgram", source.encode(), b"mpigpushare.cu", 0, [], [])
    try:
        try:
            _nvrtc("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except CudaError as error:
            raise CudaError(f"{error}:\n{_output(program, 'ProgramLog').decode(errors='replace')}") from None
        return _output(program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _cached(source: str, target: str, defines: Sequence[str]) -> bytes:
    """An entry is its own digest and then the image, so a torn or truncated one is compiled anew."""
    key = hashlib.sha256(repr((source, target, tuple(defines), _OPTIONS, version())).encode())
    path = cache_directory() / f"{key.hexdigest()}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    image = compile_source(source, target, defines)
    try:
        _replace(path, hashlib.sha256(image).digest() + image)
    except OSError as error:
        log.info("not caching a kernel: %s; MPIGPUSHARE_CACHE_DIR names another place", error)
    return image


def _replace(path: Path, content: bytes) -> None:
    """Write by renaming, which needs no lock on a shared file system."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with open(fd, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def _output(program: Any, what: str) -> bytes:
    (size,) = _nvrtc(f"nvrtcGet{what}Size", program)
    content = bytearray(size)
    _nvrtc(f"nvrtcGet{what}", program, content)
    return bytes(content)


def _nvrtc(name: str, *arguments: Any) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *values = getattr(nvrtc, name)(*arguments)
    except (ImportError, RuntimeError) as error:
        raise CudaError("NVRTC was not found; install mpigpushare with the cu13 or cu12 extra") from error
    if int(status):
        raise CudaError(f"{name} failed with {status.name}")
    return list(values)
