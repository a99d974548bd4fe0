"""Compiling the kernels' source with the C++ compiler, behind shim.h."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
COMPILER = shutil.which("g++") or shutil.which("clang++")
_OPTIONS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-asynchronous-unwind-tables"),
    *("-fwrapv", "-ffp-contract=off"),  # the GPU's arithmetic
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none"),  # both forbid a jump to another stack
)
_TRAP_MISALIGNED = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")

PTX = {
    "cvt.f32.f16 %0, %1;": "%0 = shim::from_half(%1)",
    "cvt.rn.f16.f32 %0, %1;": "%0 = shim::to_half(%1, 10)",
    "cvt.rn.bf16.f32 %0, %1;": "%0 = shim::to_half(%1, 7)",
    "ld.relaxed.sys.global.u32 %0, [%1];": "%0 = shim::load(%1)",
    "ld.acquire.sys.global.u32 %0, [%1];": "%0 = shim::load(%1)",
    "ld.acquire.gpu.global.u32 %0, [%1];": "%0 = shim::load(%1)",
    "st.relaxed.sys.global.u32 [%0], %1;": "shim::store(%0, %1)",
    "st.release.sys.global.u32 [%0], %1;": "shim::store(%0, %1)",
    "st.release.gpu.global.u32 [%0], %1;": "shim::store(%0, %1)",
    "atom.acquire.sys.global.xor.b64 %0, [%1], %2;": "%0 = shim::flip(%1, %2)",
    "atom.acquire.sys.global.add.u32 %0, [%1], 1;": "%0 = shim::add(%1, 1)",
    "atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;": "%0 = shim::increment(%1, %2)",
    "ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];": "shim::load_pair(%2, %0, %1)",
    "st.relaxed.sys.global.v2.u64 [%0], {%1, %2};": "shim::store_pair(%0, %1, %2)",
    "mov.u64 %0, %%globaltimer;": "%0 = shim::steps << 20 | 1",
    "fence.acq_rel.sys;": "shim::yield()",
}
_ASM = re.compile(r'\basm\b\s*(?:volatile)?\s*\(\s*"([^"]*)"([^;]*)\);')
_OPERAND = re.compile(r'"[=+]?[a-z]"\s*(\((?:[^()]|\([^()]*\))*\))')
_SHARED = re.compile(r"__shared__ (\w+) (\w+)(\[\w+\]|);")


class BuildError(Exception):
    """The source could not be built, so nothing was checked."""


class Unit(NamedTuple):
    """What NVRTC would be given."""

    name: str
    source: str
    defines: tuple[str, ...]


class Function(NamedTuple):
    address: int
    argument_bytes: int


_functions = {}


def translate(source):
    """Replace inline PTX and shared variables, which no macro can reach."""

    def instruction(match):
        if match[1] not in PTX:
            raise BuildError(f"no C++ for the PTX {match[1]!r}; add it to PTX in {__file__}")
        operands = _OPERAND.findall(match[2])
        return re.sub(r"%(\d)", lambda number: operands[int(number[1])], PTX[match[1]]) + ";"

    slots = itertools.count()
    source = _SHARED.sub(lambda match: match.expand(rf"auto& \2 = shim::shared<\1\3, {next(slots)}>();"), source)
    return _ASM.sub(instruction, source)


def functions(units):
    """Return each unit's kernel. Those that this process has not built yet share one run of the compiler."""
    if missing := [unit for unit in dict.fromkeys(units) if unit not in _functions]:
        runtime()
        text = '#include "shim.h"\n' + "".join(map(_in_namespace, missing, itertools.count()))
        library = _compile(text, _TRAP_MISALIGNED, ctypes.RTLD_LOCAL)
        for number, unit in enumerate(missing):
            address = ctypes.cast(library[f"entry_{number}"], ctypes.c_void_p).value
            _functions[unit] = Function(address, ctypes.c_int.in_dll(library, f"bytes_{number}").value)
    return [_functions[unit] for unit in units]


@functools.cache
def runtime():
    library = _compile('#include "runtime.cpp"', ["-O1"], ctypes.RTLD_GLOBAL)
    library.start_block.restype = ctypes.c_void_p
    library.start_block.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 3]
    library.step_block.argtypes = [ctypes.c_void_p, ctypes.c_uint]
    return library


def _in_namespace(unit, number):
    macros = dict(define.split("=") for define in (*unit.defines, f"{unit.name}=kernel_{number}"))
    lines = [
        *(f"#define {name} {value}" for name, value in macros.items()),
        f"namespace unit_{number} {{ namespace {{",
        translate(unit.source),
        "}",
        f'extern "C" void entry_{number}(const void* work) {{ {unit.name}(*(const Work*)work); }}',
        f'extern "C" const int bytes_{number} = sizeof(Work);',
        "}",
        *(f"#undef {name}" for name in macros),
    ]
    return "\n".join(lines) + "\n"


def _compile(text, options, mode):
    with tempfile.TemporaryDirectory() as folder:
        command = [COMPILER, *_OPTIONS, *options, f"-I{HERE}", "-xc++", "-", "-o", f"{folder}/kernels.so"]
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
        if result.returncode:
            raise BuildError(result.stderr[:4000])
        return ctypes.CDLL(command[-1], mode)
