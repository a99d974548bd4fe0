"""ProcessGroup: the methods that PyTorch calls, under their names from 2.11 on. It only wires the other files."""

import atexit
import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import seam
from . import barriers, completion, joining, operators, profiling
from .device_backend import DeviceBackend, excuse_known_deaths, prepare_exit
from .forms import GroupCalls, Tensor
from .futures import refuse_in_callback
from .work import Works

NAME = "mpigpushare"
Tensors = Sequence[Tensor]
_SEQUENCES = list, tuple
#: What NCCL's backend calls each form in a profile.
_NAMES: dict[Callable[..., None], str] = {
    GroupCalls.allreduce: "all_reduce",
    GroupCalls.reduce: "reduce",
    GroupCalls.broadcast: "broadcast",
    GroupCalls.allgather: "all_gather",
    GroupCalls.allgather_coalesced: "all_gather_coalesced",
    GroupCalls.allgather_single: "_all_gather_base",
    GroupCalls.gather: "gather",
    GroupCalls.gather_single: "gather",
    GroupCalls.scatter: "scatter",
    GroupCalls.reduce_scatter: "reduce_scatter",
    GroupCalls.reduce_scatter_single: "_reduce_scatter_base",
    GroupCalls.alltoall_single: "all_to_all",
    GroupCalls.alltoall: "all_to_all",
}


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    # PyTorch asks these of a group's Backend, which a group written in Python has to be itself.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, options: Any, backend_options: object = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._rank, self._size, self._store = options.group_rank, options.group_size, options.store
        self._name, self._description, self._calls = options.group_id, "", 0
        self._labels = list(options.global_ranks_in_group) or range(self._size)
        self._coalesced: list[dist.Work] | None = None
        timeout = options.timeout.total_seconds() or None
        self._backends = [DeviceBackend(group, timeout) for group in joining.join(options) if group]
        operators.amend(ProcessGroup)
        atexit.unregister(prepare_exit)
        atexit.register(prepare_exit)  # after the Groups' own, so that it runs first

    def allreduce(self, tensors: Any, opts: Any = None, timeout: object = None, *, op: Any = None) -> dist.Work:
        tensors = _listed(tensors)
        return self._collective(GroupCalls.allreduce, tensors, opts, tensors, _op(opts if op is None else op))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, *, root: int | None = None) -> dist.Work:
        tensors, op = _listed(tensors), _op(opts if op is None else op)
        return self._collective(GroupCalls.reduce, tensors, opts, tensors, op, _root(opts, root))

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> dist.Work:
        tensors = _listed(tensors)
        return self._collective(GroupCalls.broadcast, tensors, opts, tensors, _root(opts, root))

    def allgather(self, outs: Any, xs: Any, opts: Any = None) -> dist.Work:
        if torch.is_tensor(xs):
            outs, xs = [outs], [xs]
        return self._collective(GroupCalls.allgather, xs, opts, outs, xs)

    def allgather_coalesced(self, outs: Sequence[Tensors], xs: Tensors, opts: Any = None) -> dist.Work:
        return self._collective(GroupCalls.allgather_coalesced, xs, opts, outs, xs)

    def all_gather_single(self, outs: Any, xs: Any, opts: Any = None) -> dist.Work:
        xs = _listed(xs)
        return self._collective(GroupCalls.allgather_single, xs, opts, _listed(outs), xs)

    _allgather_base = all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single

    def gather(self, outs: Any, xs: Any, opts: Any = None, *, root: int | None = None) -> dist.Work:
        if torch.is_tensor(xs):
            outs, xs = [outs], [xs]
        return self._collective(GroupCalls.gather, xs, opts, outs, xs, _root(opts, root))

    def gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> dist.Work:
        return self._collective(GroupCalls.gather_single, [x], opts, out, x, _root(opts, None))

    def scatter(self, outs: Any, xs: Any, opts: Any = None, *, root: int | None = None) -> dist.Work:
        if torch.is_tensor(outs):
            outs, xs = [outs], [xs]
        return self._collective(GroupCalls.scatter, outs, opts, outs, xs, _root(opts, root))

    def reduce_scatter(self, outs: Any, xs: Any, opts: Any = None, *, op: Any = None) -> dist.Work:
        if torch.is_tensor(outs):
            outs, xs = [outs], [xs]
        return self._collective(GroupCalls.reduce_scatter, outs, opts, outs, xs, _op(opts if op is None else op))

    def reduce_scatter_single(self, outs: Any, xs: Any, opts: Any = None) -> dist.Work:
        xs = _listed(xs)
        return self._collective(GroupCalls.reduce_scatter_single, xs, opts, _listed(outs), xs, _op(opts))

    _reduce_scatter_base = reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int], opts: Any = None
    ) -> dist.Work:
        return self._collective(GroupCalls.alltoall_single, [x], opts, out, x, out_rows, x_rows)

    alltoall_base = all_to_all_single

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> dist.Work:
        return self._collective(GroupCalls.alltoall, xs, opts, outs, xs)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> dist.Work:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> dist.Work:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:
        """Meet on the GPUs' backend if there is one, since a checkpoint's thread may be using the other."""
        is_async, timeout = getattr(opts, "asyncOp", True), getattr(opts, "timeout", timeout)
        refuse_in_callback()
        with profiling.of_call("barrier", ()):
            if is_async:
                return self._note(self._backends[-1].start_barrier())
            for backend in self._backends:
                backend.synchronize()
            return self._note(self._backends[-1].barrier(timeout if timeout and timeout > timedelta(0) else None))

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        backend = self._backends[0]
        refuse_in_callback()
        barriers.monitored(backend, self._labels, backend.timeout if timeout is None else timeout.total_seconds())

    def shutdown(self) -> None:
        """Close the backends. After a failure wait for no rank, and raise it if no call has yet."""
        excuse_known_deaths()
        failed = [backend for backend in self._backends if seam.has_failed(backend.group)]
        is_known = any(seam.has_raised(backend.group) for backend in failed)
        with contextlib.ExitStack() as each:
            for backend in self._backends:
                each.callback(backend.leave if is_known or (failed and backend is not failed[0]) else backend.close)

    def abort(self) -> None:
        for backend in self._backends:
            backend.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._backends:
            backend.timeout = timeout.total_seconds()
            seam.set_timeout(backend.group, backend.timeout)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._store

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[Any]:
        """None while PyTorch makes the group: it would attach its flight recorder, which needs a Backend in C++."""
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")][: len(self._backends)]

    def _get_backend(self, device: object) -> "ProcessGroup":
        return self

    get_backend = _get_backend

    def _get_backend_name(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _start_coalescing(self, device: object) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: object) -> Works:
        works, self._coalesced = self._coalesced or [], None
        return Works(works)

    def _collective(self, form: Callable[..., None], tensors: Tensors, opts: Any, *arguments: Any) -> dist.Work:
        backend, name = self._backends[-1], _NAMES[form]
        refuse_in_callback()
        with profiling.of_call(name, tensors):
            try:
                backend = self._backend(tensors)
                form(translation := GroupCalls(self._rank, self._size, name), *arguments)
                is_captured = backend.is_capturing()
                if backend.line and not is_captured and backend.make_way(translation, arguments):
                    form(translation := GroupCalls(self._rank, self._size, name), *arguments)  # it copied too soon
            except Exception as error:
                backend.refuse(error)
            if is_captured:
                return self._note(backend.capture(translation))
            call = backend.start if getattr(opts, "asyncOp", True) else backend.run
            return self._note(call(translation, backend.stream()))

    def _message(self, name: str, tensors: Tensors, peer: int | None, tag: int) -> dist.Work:
        try:
            (tensor,), backend = tensors, self._backend(tensors)
            refuse_in_callback()
            with profiling.of_call(name, tensors):
                return self._note(completion.message(backend, name, tensor, peer, tag))
        except BaseException:
            completion.end_batch()
            raise

    def _backend(self, tensors: Tensors) -> DeviceBackend:
        if not tensors or not tensors[0].is_cuda:
            return self._backends[0]
        if (backend := self._backends[-1]).ordinal != tensors[0].get_device():
            raise ValueError(
                f"rank {self._rank} has a tensor on {tensors[0].device}, but its process group is on {backend.device}. "
                "Call torch.cuda.set_device before init_process_group"
            )
        return backend

    def _note(self, work: dist.Work) -> dist.Work:
        self._calls += 1
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _listed(tensors: Any) -> Any:
    return tensors if isinstance(tensors, _SEQUENCES) else [tensors]


def _op(opts: Any) -> Any:
    """Return the reduce operation, which may be given in place of the options."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any, root: int | None) -> Any:
    """Return the root, which may be given in place of the options."""
    return (root or 0) if opts is None else getattr(opts, "rootRank", opts)
