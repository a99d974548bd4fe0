"""The kernels under the real NVRTC, which needs no GPU, and the cache of what it makes."""

import contextlib
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpigpushare.cuda import compiler
from mpigpushare.errors import CudaError
from mpigpushare.kernels import MANY_WORDS, THREADS, Variant, copies
from tests.simnode import Node, arithmetic
from tests.support import jobs

pytestmark = pytest.mark.quick(1)
TARGETS = ("sm_80", "sm_90", "sm_100")
# Bytes of local memory, which holds any spills. For sm_100 a few reductions need more than a thread's 128 registers.
SPILLS = {("reduction", "sm_100"): 32, ("prefix", "sm_100"): 40}
REGISTERS = 65536  # of a multiprocessor
ARITHMETIC = (
    ("float32", "sum"),
    ("float64", "avg"),
    ("float16", "min"),
    ("bfloat16", "max"),
    ("bfloat16", "scaled_sum"),
    ("complex64", "prod"),
    ("complex128", "prod"),
    ("uint8", "lor"),
    ("uint16", "prod"),
    ("uint32", "bor"),
    ("uint64", "bxor"),
    ("int8", "min"),
    ("int16", "land"),
    ("int32", "band"),
    ("int64", "sum"),
)
DRAWING_TILES = "atom.global.inc.u32"
WITHIN_GRID = {"ld.acquire.gpu.global.u32", "st.release.gpu.global.u32", "atom.acq_rel.gpu.global.inc.u32"}
UNITS = ("uint8", "uint16", "uint32", "uint64")
KERNELS = {
    "reduction": [Variant("slices", *each) for each in ARITHMETIC],
    "prefix": [Variant("slices", *each, prefix=True) for each in ARITHMETIC],
    "copy": [*(Variant("slices", unit) for unit in UNITS), Variant("slices", "uint32", stripes=True)],
    "packets": [Variant("packets", *each) for each in ARITHMETIC],
    "copies": [Variant("copies", "uint8")],
}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        return compiler.version()
    except CudaError as error:
        pytest.skip(str(error))


def build(variant, target):
    return compiler.compile_source(variant.source(), target, variant.defines())


@functools.cache
def resources_of(variant, target):
    """Return what ptxas says that a kernel uses. It says nothing if NVRTC finds the kernel in its own cache."""
    options = [*compiler._OPTIONS, f"--gpu-architecture={target}", *(f"-D{each}" for each in variant.defines())]
    options += ["--ptxas-options=-v", *["--no-cache"] * (compiler._nvrtc("nvrtcVersion") >= [12, 9])]
    (program,) = compiler._nvrtc("nvrtcCreateProgram", variant.source().encode(), b"kernel.cu", 0, [], [])
    try:
        with contextlib.suppress(CudaError):  # the log says more
            compiler._nvrtc("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        log = compiler._output(program, "ProgramLog").decode()
        assert "registers" in log, log
        assert compiler._output(program, "CUBIN")[:4] == b"\x7fELF"
    finally:
        compiler._nvrtc("nvrtcDestroyProgram", program)
    return {name: int(n) for n, name in re.findall(r"(\d+) (?:bytes )?(registers|stack frame)", log)}


@functools.cache
def ptx(kernel):
    return build(KERNELS[kernel][0], "compute_90").decode()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_compiles_without_local_memory(nvrtc, kernel, target):
    variants = [*KERNELS[kernel], KERNELS[kernel][0]._replace(words=MANY_WORDS)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        used = dict(zip(variants, pool.map(lambda variant: resources_of(variant, target), variants), strict=True))
    allowed = SPILLS.get((kernel, target), 0)
    assert {variant: each for variant, each in used.items() if each["stack frame"] > allowed} == {}


@pytest.mark.parametrize(
    ("variant", "blocks"),
    [(Variant("slices", "uint32"), 2), (Variant("slices", "float32", "sum"), 1), (KERNELS["copies"][0], 2)],
    ids=["copy", "sum", "copies"],
)
def test_blocks_that_fit_a_multiprocessor(nvrtc, record_property, variant, blocks):
    registers = resources_of(variant, "sm_90")["registers"]
    record_property("registers", registers)
    assert blocks * THREADS * registers <= REGISTERS


def test_the_longest_argument_compiles(nvrtc):
    assert resources_of(Variant("copies", "uint8", words=copies.MOST_WORDS), "sm_90")["stack frame"] == 0


def test_machine_code_is_a_cubin(nvrtc):
    assert build(KERNELS["copies"][0], "sm_90")[:4] == b"\x7fELF"


def test_the_simulated_compiler_takes_what_nvrtc_takes():
    assert all(arithmetic.compiles(*each) for each in ARITHMETIC)


@pytest.mark.parametrize(("element", "operation"), [("float32", "band"), ("complex64", "sum")])
def test_both_compilers_refuse_arithmetic_that_does_not_exist(nvrtc, element, operation):
    assert not arithmetic.compiles(element, operation)
    with pytest.raises(CudaError, match=r"NVRTC_ERROR_COMPILATION:\n(?s:.*)error"):
        build(Variant("slices", element, operation), "compute_90")


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_flag_fence_and_atomic_has_system_scope_unless_it_stays_in_a_grid(nvrtc, kernel):
    instructions = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.]+)", ptx(kernel), re.MULTILINE))
    strong = {
        each
        for each in instructions
        if re.search(r"^(atom|red|fence|membar)\.|\.(relaxed|acquire|release|volatile)", each)
    }
    within_grid = {"packets": set(), "copies": WITHIN_GRID}.get(kernel, {*WITHIN_GRID, DRAWING_TILES})
    assert {each for each in strong if "sys" not in each.split(".")} == within_grid
    needed = ["ld.relaxed.sys", "st.relaxed.sys"]
    if kernel == "copies":
        needed += ["fence.acq_rel.sys", "atom.acquire.sys.global.add.u32"]
    elif kernel != "packets":
        needed += ["ld.acquire.sys", "st.release.sys", "fence.acq_rel.sys"]
        needed += ["atom.acquire.sys.global.xor.b64"]
    assert [start for start in needed if not any(each.startswith(start) for each in strong)] == []
    assert [each for each in instructions if "nc" in each.split(".")] == []  # outside the memory model


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("access", ["ld", "st"])
def test_data_moves_sixteen_bytes_at_a_time(nvrtc, kernel, access):
    assert re.search(rf"\b{access}\.global\.(cg\.)?(v4\.[ufb]32|v2\.[ufb]64)", ptx(kernel))


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_kernel_traps(nvrtc, kernel):
    assert not re.search(r"\b(trap|__assertfail)\b", ptx(kernel))


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_a_remedy(nvrtc):
    assert compiler.target_for(90) == "sm_90"
    assert compiler.target_for(990).startswith("compute_")
    with pytest.raises(CudaError, match="cannot compile for sm_20"):
        compiler.target_for(20)


def load_a_kernel(as_nobody):
    from mpigpushare.cuda import device
    from tests.simnode import control

    gpu, variant = device.visible()[0], Variant("slices", "float32", "sum")
    source = variant.source()
    compiler.version()
    if as_nobody and os.geteuid() == 0:  # root could write anywhere
        os.seteuid(65534)
    assert compiler.load(gpu, source, variant.name, variant.defines())
    os.seteuid(os.getuid())
    print(control.counts["compiles"])


def compiles_of(processes, cache, *, as_nobody=False):
    """Start processes at once, and return how many kernels each compiled."""
    code = f"from {__name__} import load_a_kernel; load_a_kernel({as_nobody})"
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(jobs.start("-c", code, node=Node(), env={"MPIGPUSHARE_CACHE_DIR": cache}))
            for _ in range(processes)
        ]
        return [int(job.wait(120).check().stdout) for job in started]


@pytest.mark.quick(0)
def test_eight_processes_start_on_an_empty_cache_and_a_warm_start_compiles_nothing(tmp_path):
    cache = tmp_path / "new" / "cache"
    assert sum(compiles_of(8, cache)) >= 1
    assert [path.suffix for path in cache.iterdir()] == [".bin"]
    assert compiles_of(1, cache) == [0]


@pytest.mark.quick(0)
def test_eight_processes_mend_a_truncated_cache(tmp_path):
    compiles_of(1, tmp_path)
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-10])
    assert sum(compiles_of(8, tmp_path)) >= 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [whole]


@pytest.mark.quick(0)
def test_eight_processes_start_on_a_read_only_cache(tmp_path):
    tmp_path.chmod(0o555)
    assert compiles_of(8, tmp_path, as_nobody=True) == [1] * 8
    assert list(tmp_path.iterdir()) == []
