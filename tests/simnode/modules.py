"""NVRTC, modules and launches. A "cubin" only records which kernel was asked for, and how."""

import ctypes
import json
import re
import struct
from typing import NamedTuple

from . import arithmetic, copies, devices, kernels, streams
from .addresses import Access
from .state import Refused, api, counts, node, violation

_ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
_NVRTC = 13
_HEAD_BYTES = {"slices": 88, "packets": 56, "copies": copies.HEAD.size}
_SHORT_ARGUMENT, _LONG_ARGUMENT, _LONG_ARGUMENTS_SINCE = 4096, 32764, 12010
_CONFIG = struct.Struct("<7I4xQ")  # the start of CUlaunchConfig
_programs, _modules, _functions = {}, {}, {}


class Variant(NamedTuple):
    name: str
    element: str
    operation: str
    words: int
    copy: bool
    prefix: bool
    target: str

    @property
    def argument_bytes(self):
        return _HEAD_BYTES[self.name] + 8 * self.words

    def compiles(self):
        if self.name not in kernels.BY_NAME or self.argument_bytes > _LONG_ARGUMENT:
            return False
        if self.name == "copies":
            return self.element in arithmetic.INTEGERS + arithmetic.REALS + arithmetic.COMPLEXES
        if self.name == "slices" and self.copy:
            return self.element in arithmetic.INTEGERS + arithmetic.REALS
        return arithmetic.compiles(self.element, self.operation)


@api()
def nvrtcVersion():
    return _NVRTC, 99  # no real one's, so that the two never share an entry of the kernel cache


@api()
def nvrtcGetSupportedArchs():
    return _ARCHITECTURES


@api()
def nvrtcCreateProgram(source, name, count, headers, names):
    handle = next(streams.handles)
    _programs[handle] = {"source": source.decode(), "log": b"\0", "image": b""}
    return handle


@api()
def nvrtcDestroyProgram(handle):
    del _programs[handle]


@api()
def nvrtcCompileProgram(handle, count, options):
    program = _programs[handle]
    given = dict(option.decode().removeprefix("-D").partition("=")[::2] for option in options[:count])
    name = re.search(r"__global__ void (?:__launch_bounds__\([\w, ]+\) )?(\w+)", program["source"])
    variant = Variant(
        name and name[1],
        given.get("ELEMENT"),
        given.get("OPERATION"),
        int(given.get("WORDS", 0)),
        given.get("COPY") == "1",
        given.get("PREFIX") == "1",
        given["--gpu-architecture"],
    )
    counts["compiles"] += 1
    if not variant.compiles():
        program["log"] = f"error: there is no kernel like {variant}\0".encode()
        raise Refused("COMPILATION")
    program["image"] = json.dumps(variant).encode() + b"\0"


def _offer_output(what, key):
    def size(handle):
        return len(_programs[handle][key])

    def content(handle, buffer):
        buffer[:] = _programs[handle][key]

    size.__name__, content.__name__ = f"nvrtcGet{what}Size", f"nvrtcGet{what}"
    api()(size)
    api()(content)


for _output in (("ProgramLog", "log"), ("CUBIN", "image"), ("PTX", "image")):
    _offer_output(*_output)


@api("CUmodule")
def cuModuleLoadData(image):
    context = devices.current()
    streams.forbid_in_capture("a module was loaded")
    try:
        variant = Variant(*json.loads(bytes(image).rstrip(b"\0")))
    except (ValueError, TypeError):
        raise Refused("INVALID_IMAGE") from None
    kind, number = variant.target.split("_")
    if int(number) > node.architecture or (kind == "sm" and int(number) // 10 != node.architecture // 10):
        raise Refused("NO_BINARY_FOR_GPU")
    if variant.argument_bytes > _SHORT_ARGUMENT and node.driver_version < _LONG_ARGUMENTS_SINCE:
        raise violation(f"this driver takes no argument of {variant.argument_bytes} bytes", "NOT_SUPPORTED")
    if node.driver_version // 1000 < _NVRTC:
        raise Refused("INVALID_IMAGE")
    handle = next(streams.handles)
    _modules[handle] = context, variant
    return handle


@api()
def cuModuleUnload(handle):
    del _modules[handle]


@api("CUfunction")
def cuModuleGetFunction(module, name):
    context, variant = _modules[module]
    devices.current(context)
    if name.decode() != variant.name:
        raise Refused("NOT_FOUND")
    handle = next(streams.handles)
    _functions[handle] = module
    return handle


def launch(config, function, parameters, extra):
    """cuLaunchKernelEx."""
    blocks, *shape, _, stream = _CONFIG.unpack(ctypes.string_at(config, _CONFIG.size))
    if _functions.get(function) not in _modules:
        raise violation(f"{function:#x} is not a loaded kernel", "INVALID_HANDLE")
    context, variant = _modules[_functions[function]]
    stream = streams.for_work(stream)
    devices.current(context)
    if not 0 < blocks < 1 << 31 or shape != [1, 1, kernels.THREADS, 1, 1]:
        raise violation(f"{variant.name} cannot run as {blocks} blocks of shape {shape}", "INVALID_VALUE")
    size = variant.argument_bytes
    argument = ctypes.create_string_buffer(ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size))

    def resolve():
        access = Access(context, variant.name)
        return kernels.BY_NAME[variant.name](variant, blocks, ctypes.addressof(argument), access), access.regions

    stream.submit(*resolve(), resolve=resolve)
    counts["launches"] += 1
    counts[f"launches of {variant.name}"] += 1
