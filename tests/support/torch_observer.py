"""A program that is right under NCCL, and records what it sees under any backend. It expects nothing itself.

gloo does not order asynchronous calls. For the cases that rely on that order it is made to finish each call at once,
which is what NCCL's one stream amounts to.
"""

import contextlib
import importlib
import json
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import torch_streams

LARGE = 1 << 21
CASES = {}


def case(ordered=False, gloo=True):
    """Register a case: one that relies on NCCL's order, or one in which gloo has other semantics."""

    def register(function):
        CASES[function.__name__] = function, ordered, gloo
        return function

    return register


def main(device, folder, *backends):
    """Write each rank's observations under each backend, after every case so that a hang leaves the earlier ones."""
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # to share a GPU
    if "mpigpushare" in backends:
        importlib.import_module("mpigpushare.torch")
    if device == "cuda":
        torch.cuda.set_device(0)
    for backend in backends:
        store = dist.FileStore(f"{folder}/{backend}.store", size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
        seen = {}
        for name, (function, ordered, gloo) in CASES.items():
            if device == "cuda" or gloo:
                with Rank(backend, device).running(ordered) as me:
                    seen |= {f"{name}: {what}": plain(value) for what, value in function(me)}
                dist.barrier()
                Path(folder, f"{backend}-{rank}.json").write_text(json.dumps(seen))
        dist.destroy_process_group()


def plain(value):
    """Return a value as JSON. Of a large tensor that is its shape, ends and sum."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if not torch.is_tensor(value):
        return value
    flat = value.flatten()
    some = flat if len(flat) <= 64 else torch.cat([flat[:4], flat[-4:]])
    return [str(value.dtype), list(value.shape), some.tolist(), flat.double().sum().item()]


class Finished:
    def wait(self):
        return True


class Rank:
    def __init__(self, backend, device):
        self.backend, self.device, self.rank, self.size = backend, device, dist.get_rank(), dist.get_world_size()
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.synchronize, self._finishes_at_once = torch.get_device_module(device).synchronize, False

    @contextlib.contextmanager
    def running(self, ordered):
        """Rank 1 comes late, so that the others' calls are still open when they go on."""
        time.sleep(0.03 * (self.rank == 1))
        self._finishes_at_once = ordered and self.backend == "gloo"
        if ordered and (self.backend, self.device) == ("mpigpushare", "cpu"):
            with torch_streams.as_on_a_gpu() as self.synchronize:
                yield self
        else:
            yield self

    def own(self, count=4, scale=1):
        return (torch.arange(count, device=self.device) % 7 + 10.0 * self.rank + 1) * scale

    def zeros(self, count=4):
        return torch.zeros(count, device=self.device)

    def for_each(self, count=4):
        return [self.zeros(count) for _ in range(self.size)]

    def start(self, collective, *arguments, **keywords):
        return self._started([collective(*arguments, **keywords, async_op=True)])[0]

    def shift(self, x, out):
        """Start a batch that passes x to the next rank."""
        batch = [dist.P2POp(dist.isend, x, self.next), dist.P2POp(dist.irecv, out, self.previous)]
        return self._started(dist.batch_isend_irecv(batch))

    def _started(self, works):
        return [Finished() for work in works if work.wait()] if self._finishes_at_once else works


@case()
def completion(me):
    work = me.start(dist.all_reduce, x := me.own())
    yield "wait", [work.wait(), x, work.wait(), x]
    me.synchronize()
    yield "is_completed after a wait", work.is_completed()
    work = me.start(dist.all_gather, outs := me.for_each(), me.own())
    while not work.is_completed():
        time.sleep(0.001)
    yield "is_completed alone", outs
    work = me.start(dist.all_reduce, x := me.own())
    yield "wait with a timeout", [work.wait(timedelta(seconds=30)), x]
    yield "a blocking call's Work", dist.all_reduce(x) is None
    yield "a barrier's wait", me.start(dist.barrier).wait()


@case(ordered=True)
def completion_without_a_wait(me):
    works = [me.start(dist.all_reduce, x := me.own()), me.start(dist.all_gather, outs := me.for_each(), me.own())]
    me.synchronize()
    yield "synchronize", [x, outs]
    x.fill_(5)
    yield "a wait after that", [[work.wait() for work in works], x]
    me.start(dist.all_gather, outs := me.for_each(), me.own(scale=2))
    me.start(dist.all_reduce, me.own()).wait()
    yield "a later wait", outs
    me.start(dist.all_gather, outs := me.for_each(), me.own(scale=3))
    dist.barrier()
    yield "a barrier", outs


@case(ordered=True)
def chains(me):
    """A call uses what an open one has yet to write."""
    me.start(dist.all_reduce, x := me.own())
    me.start(dist.all_gather_into_tensor, out := me.zeros(4 * me.size), x).wait()
    yield "tensors", out
    me.start(dist.all_gather, outs := me.for_each(), me.own())
    me.start(dist.all_reduce, outs[1]).wait()
    yield "from a list", outs
    me.start(dist.all_reduce, x := me.own())
    me.start(dist.reduce_scatter, out := me.zeros(), [x] * me.size).wait()
    yield "into a list", out
    me.start(dist.all_reduce, x := me.own())
    me.shift(x, out := me.zeros())[0].wait()
    yield "into a batch", out
    me.shift(me.own(), x := me.zeros())
    me.start(dist.all_reduce, x).wait()
    yield "from a batch", x
    me.shift(me.own(), x := me.zeros())
    me.shift(x, out := me.zeros())[0].wait()
    yield "between batches", [x, out]
    me.shift(x := me.own(LARGE), out := me.zeros(LARGE))
    me.start(dist.broadcast, x, 0).wait()
    yield "over what a batch sends", [x, out]


def _value(work):
    future = work.get_future()
    return [future.wait(), future.done(), future.value()]


@case()
def futures(me):
    yield "all_reduce", _value(me.start(dist.all_reduce, me.own()))
    yield "broadcast", _value(me.start(dist.broadcast, me.own(), 1))
    yield "all_to_all_single", _value(me.start(dist.all_to_all_single, me.zeros(me.size), me.own(me.size)))
    future = me.start(dist.all_reduce, x := me.own()).get_future()
    yield "its tensor is the call's", future.wait()[0].data_ptr() == x.data_ptr()
    future = me.start(dist.all_reduce, me.own()).get_future()
    yield "then", future.then(lambda done: done.value()[0] * 2).then(lambda done: done.value() + 1).wait()
    several = [me.start(dist.all_reduce, me.own(count)).get_future() for count in (2, 3)]
    yield "wait_all", torch.futures.wait_all(several)


@case(gloo=False)
def futures_of_nccl(me):
    xs, out = [me.own(scale=each) for each in range(me.size)], me.zeros(4 * me.size)
    yield "all_gather", _value(me.start(dist.all_gather, me.for_each(), me.own()))
    yield "all_gather_into_tensor", _value(me.start(dist.all_gather_into_tensor, out, me.own()))
    yield "reduce_scatter", _value(me.start(dist.reduce_scatter, me.zeros(), xs))
    yield "reduce_scatter_tensor", _value(me.start(dist.reduce_scatter_tensor, me.zeros(), torch.cat(xs)))
    yield "all_to_all", _value(me.start(dist.all_to_all, me.for_each(), xs))
    yield "reduce", _value(me.start(dist.reduce, me.own(), 1))
    work = me.start(dist.gather, me.own(), me.for_each() if me.rank == 1 else None, 1)
    yield "gather, on the root", _value(work) if me.rank == 1 else work.wait()
    future = me.start(dist.all_reduce, me.own()).get_future()
    future.value()
    yield "done once it has a value", future.done()

    def again(done):
        order.append("callback")
        return me.start(dist.all_reduce, done.value()[0]).get_future().wait()[0]

    order = []
    future = me.start(dist.all_reduce, me.own()).get_future().then(again)
    order.append("program")
    dist.all_reduce(x := me.own(5))
    yield "a callback's collective", [order, future.wait(), x]


@case(ordered=True)
def batches(me):
    for count in (4, LARGE):
        for which in (0, -1):
            me.shift(x := me.own(count), out := me.zeros(count))[which].wait()
            x.zero_()
            yield f"Work {which}, {count} elements", out
    me.shift(me.own(), out := me.zeros())
    me.synchronize()
    yield "synchronize", out
    whole = me.zeros(8)
    works = me.shift(me.own(), whole[:4]) + me.shift(me.own(scale=2), whole[4:])
    yield "two into one tensor", [all(work.wait() for work in works), whole]


@case()
def subgroups(me):
    ends, first = dist.new_group([0, me.size - 1]), dist.new_group([0, 1])
    for name, group in ("ends", ends), ("first", first):
        yield f"rank and size in {name}", [dist.get_rank(group), dist.get_world_size(group)]
    calls = [(group, me.own()) for group in (ends, None, first) if dist.get_rank(group) >= 0]
    works = [me.start(dist.all_reduce, x, group=group) for group, x in calls]
    yield "waits in another order", [[work.wait() for work in reversed(works)], [x for _, x in calls]]
    if dist.get_rank(ends) >= 0:
        dist.broadcast(x := me.own(), me.size - 1, ends)
        yield "a root by its rank in the world", x
        dist.send(me.own(), 0, ends) if me.rank else dist.recv(x := me.zeros(), me.size - 1, ends)
        yield "a message", x
    dist.barrier()
    dist.destroy_process_group(ends)
    dist.destroy_process_group(first)


@case(ordered=True)
def lifetimes(me):
    """What the program drops stays valid, though new tensors would take its memory."""
    work = me.start(dist.all_gather_into_tensor, out := me.zeros(LARGE * me.size), me.own(LARGE))
    others = [me.zeros(LARGE) for _ in range(4)]
    yield "an input", [work.wait(), out, others]
    me.start(dist.all_reduce, me.own(LARGE))
    others = [me.zeros(LARGE) for _ in range(4)]
    dist.barrier()
    yield "a Work with its tensor", others
    work = me.start(dist.all_gather, outs := me.for_each(), me.own())
    kept = outs.copy()
    outs.clear()
    yield "a list", [work.wait(), kept]
    xs = [me.own(scale=each) for each in range(40)]
    for x in xs:
        me.start(dist.all_reduce, x)
    me.synchronize()
    yield "many Works", torch.stack(xs)


@case(gloo=False)
def streams(me):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for how in ("wait", "future", "later call"):
        outs = me.for_each(LARGE)
        first.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(first):
            torch.cuda._sleep(20_000_000)
            work = me.start(dist.all_gather, outs, me.own(LARGE))
            later = me.start(dist.all_reduce, me.own())
        with torch.cuda.stream(second):
            {"wait": work, "future": work.get_future(), "later call": later}[how].wait()
            total = torch.stack(outs).sum(0)
        torch.cuda.synchronize()
        yield f"another stream, by {how}", total


@case()
def training(me):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    for hook in (None, default_hooks.allreduce_hook):
        layer = torch.nn.Linear(4, 1, bias=False, device=me.device)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        if hook:
            model.register_comm_hook(None, hook)
        with model.join():
            for _ in range(2 + me.rank):
                model(me.own(scale=3 * me.size)).sum().backward()
        yield f"uneven steps of DDP, {'with' if hook else 'without'} a hook", layer.weight.grad.round()
