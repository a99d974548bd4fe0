"""The steps that `mpigpushare bench` lacks, in its form: each takes a Setting, and its kernel doubles x."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

import mpigpushare as mgs
from mpigpushare.cli.bench.message_workloads import LEFTWARD, RIGHTWARD, Halo
from mpigpushare.cli.bench.reference import Array, Stretch, starting_at
from mpigpushare.cli.bench.rig import UnavailableError
from mpigpushare.cli.bench.workloads import FLOAT, Setting, Workload, new_lengths

from .array_libraries import load

ARRAYS = 100  # in a list


def planned(setting: Setting) -> Workload:
    x, t, multiply, stream = setting.x, setting.empty(setting.case.count), setting.multiply, setting.stream
    plan = setting.stack.enter_context(setting.contender.plan("allreduce", t, out=t))

    def step() -> Any:
        multiply(x, 2, out=t)
        return plan(stream)

    return Workload(step, setting.summed)


def captured(make: Callable[[Setting], Workload]) -> Callable[[Setting], Workload]:
    """Return the maker of a step that replays another, captured in a CUDA graph."""

    def make_graph(setting: Setting) -> Workload:
        workload, stream = make(setting), setting.module.cuda.get_current_stream()
        workload.call()
        stream.begin_capture()
        result = workload.call()
        graph = stream.end_capture()

        def step() -> Any:
            graph.launch(stream)
            return result

        return Workload(step, workload.expected)

    return make_graph


def listed(setting: Setting) -> Workload:
    """Reduce separate arrays that together have the size. The kernel makes only the first."""
    length, multiply, allreduce = setting.case.count // ARRAYS, setting.multiply, setting.contender.allreduce
    parts = [setting.x[index * length : (index + 1) * length] for index in range(ARRAYS)]
    arrays = [part * 0 for part in parts]  # anything else would overflow, being summed in place again and again

    def step() -> None:
        multiply(parts[0], 2, out=arrays[0])
        allreduce(arrays, out=arrays)

    def make_all() -> None:
        for part, array in zip(parts, arrays, strict=True):
            multiply(part, 2, out=array)

    def expected(result: None, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        total = setting.total(inputs)
        for index, array in enumerate(arrays):
            yield setting.address(array), Stretch(starting_at(total, index * length), length)

    return Workload(step, expected, before_check=make_all)


def halo_of_new_lengths(setting: Setting) -> Workload:
    """Send and receive by requests. The contender is a Group, or a communicator of mpi4py's."""
    x, halo, multiply, contender = setting.x, Halo(setting), setting.multiply, setting.contender
    left, right, lengths = halo.left, halo.right, new_lengths(setting.case.count)
    following, is_mpi = itertools.cycle(lengths), isinstance(contender, MPI.Comm)
    isend, irecv = (contender.Isend, contender.Irecv) if is_mpi else (contender.isend, contender.irecv)

    def step() -> Any:
        multiply(x, 2, out=halo.face)
        length = next(following)
        face, from_left, from_right = halo.face[:length], halo.from_left[:length], halo.from_right[:length]
        requests = [
            irecv(from_left, left, tag=RIGHTWARD),
            irecv(from_right, right, tag=LEFTWARD),
            isend(face, right, tag=RIGHTWARD),
            isend(face, left, tag=LEFTWARD),
        ]
        if is_mpi:
            MPI.Request.Waitall(requests)
        else:
            for request in requests:
                request.wait()
        return from_left, from_right

    return Workload(step, halo.expected, distinct=len(lengths))


def persistent_halo(setting: Setting) -> Workload:
    """Start persistent requests on bare pointers. A CUDA-aware MPI knows no streams, so for that the step waits."""
    x, halo, multiply, comm = setting.x, Halo(setting), setting.multiply, setting.contender
    wait = int if isinstance(comm, mgs.Comm) else setting.rig.quick_wait

    def bare(array: Any) -> list[Any]:
        return [MPI.buffer.fromaddress(setting.address(array), array.nbytes), len(array), MPI.FLOAT]

    requests = [comm.Recv_init(bare(array), *envelope) for array, *envelope in halo.receives]
    requests += [comm.Send_init(bare(array), *envelope) for array, *envelope in halo.sends]
    for request in requests:
        setting.stack.callback(request.Free)

    def step() -> None:
        multiply(x, 2, out=halo.face)
        wait()
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    return Workload(step, halo.expected)


def returning(setting: Setting) -> Workload:
    """The result is a new array. The contender is a Group or a Comm."""
    x, t = setting.x, setting.empty(setting.case.count)
    multiply, allreduce = setting.multiply, setting.contender.allreduce

    def step() -> Any:
        multiply(x, 2, out=t)
        return allreduce(t)

    return Workload(step, setting.summed)


def broadcast(setting: Setting, *, as_object: bool) -> Workload:
    x, t, multiply, comm = setting.x, setting.empty(setting.case.count), setting.multiply, setting.contender

    def step() -> Any:
        multiply(x, 2, out=t)
        return comm.bcast(None if comm.rank else t) if as_object else comm.Bcast(t) or t

    def expected(result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        yield setting.address(result), Stretch(inputs[0], len(result))

    return Workload(step, expected)


def on_torch(setting: Setting) -> Workload:
    torch = load("torch")
    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch cannot use the GPU")
    device = torch.device("cuda", _ordinal(setting))
    torch.cuda.set_stream(torch.cuda.ExternalStream(setting.stream, device))
    tensor = torch.empty(setting.case.count, dtype=torch.float32, device=device)
    return _kept_in(setting, tensor, tensor.data_ptr())


def on_numba(setting: Setting) -> Workload:
    cuda = load("numba.cuda")
    array = cuda.device_array(setting.case.count, FLOAT, stream=cuda.external_stream(setting.stream))
    return _kept_in(setting, array, array.__cuda_array_interface__["data"][0])


def _kept_in(setting: Setting, array: Any, address: int) -> Workload:
    """Reduce another library's array. CuPy's kernel fills it, so that only the call differs from CuPy's step."""
    cupy, x, multiply, allreduce = setting.module, setting.x, setting.multiply, setting.contender.allreduce
    memory = cupy.cuda.UnownedMemory(address, x.nbytes, array, _ordinal(setting))
    view = cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def step() -> Any:
        multiply(x, 2, out=view)
        allreduce(array, out=array)
        return view

    return Workload(step, setting.summed)


def between_jitted(setting: Setting) -> Workload:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, library = load("jax"), setting.rig.library
    jax.config.update("jax_cuda_visible_devices", str(_ordinal(setting)))
    if jax.default_backend() == "cpu":
        raise UnavailableError("this JAX cannot use the GPU")
    # A Group that has seen CuPy's arrays would use CuPy's stream for JAX's.
    allreduce = setting.stack.enter_context(setting.rig.new_group()).allreduce
    before, after = jax.jit(lambda x: 4 * x), jax.jit(lambda total: 0.5 * total)
    x = None

    def read_input() -> None:
        nonlocal x
        x = jax.device_put(library.download(setting.x))

    def step() -> Any:
        return after(allreduce(before(x))).block_until_ready()

    def expected(result: Any, inputs: Sequence[Array]) -> Iterator[tuple[int, Stretch]]:
        return setting.summed(library.upload(np.array(result)), inputs)

    read_input()
    after(before(x)).block_until_ready()  # compile now, while no rank's deadline runs
    return Workload(step, expected, before_check=read_input)


def _ordinal(setting: Setting) -> int:
    return int(setting.x.device.id)
