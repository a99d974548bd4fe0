"""Checks of the torch.distributed backend that every rank of an initialised job runs, on any device."""

import concurrent.futures
import contextlib
import itertools
import signal
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import mpigpushare as mgs
from tests.support import torch_streams

A_WHILE = 0.04  # seconds, in which the progress thread carries out a call


class Checks:
    def __init__(self, device):
        self.device, self.rank, self.size = torch.device(device), dist.get_rank(), dist.get_world_size()
        self.ranks = range(self.size)
        self.next, self.previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size

    def forms(self):
        for is_async in (False, True):
            for check in (self.reductions, self.gathers, self.scatters, self.transposes, self.shapes, self.dtypes):
                check(is_async)
            self.sparse(is_async)
        for check in (self.coalesced, self.objects, self.functional, self.messages):
            check()

    def all(self):
        """CPU tensors also go the way of those on a shared GPU."""
        self.orders()
        self.backward()
        if self.device.type == "cpu":
            as_on_a_shared_gpu(dist.group.WORLD)
            torch_streams.check(self)
            self.signal_handler()
        for check in (
            self.unasked,
            self.backward,
            self.profile,
            self.subgroups,
            self.timeouts,
            self.abort,
            self.parting,
        ):
            check()
        if self.device.type == "cuda":
            self.streams()
            self.completions(torch.cuda.synchronize)
            self.completions(torch.accelerator.synchronize)
            self.lifetimes()
            self.capture()
            self.as_with_a_gpu_each()

    def as_with_a_gpu_each(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist.group.WORLD._backends[-1], "shares_gpu", False)
            for check in (self.late_rank, self.callbacks, self.backward, self.streams):
                check()

    def orders(self):
        for check in (self.forms, self.late_rank, self.callbacks, self.callback_of_a_message, self.dropped_work):
            check()
        for check in (self.inference, self.threads, self.bad_calls, self.earlier_works, self.finished_work):
            check()
        self.callback_in_the_background()

    def of(self, rank, *shape, dtype=torch.float32):
        """Return the values that a rank contributes."""
        count = torch.Size(shape).numel()
        return (torch.arange(count, device=self.device) % 5 + 3 * rank + 1).to(dtype).view(shape)

    def sum(self, *shape, **dtype):
        return sum(self.of(rank, *shape, **dtype) for rank in self.ranks)

    def zeros(self, *shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def reductions(self, is_async):
        call, stacked = _caller(is_async), torch.stack([self.of(rank, 6, dtype=torch.int64) for rank in self.ranks])
        expected = {
            ReduceOp.SUM: stacked.sum(0),
            ReduceOp.AVG: stacked.sum(0) // self.size,
            ReduceOp.PRODUCT: stacked.prod(0),
            ReduceOp.MIN: stacked[0],
            ReduceOp.MAX: stacked[-1],
            ReduceOp.BAND: _reduce(torch.bitwise_and, stacked),
            ReduceOp.BOR: _reduce(torch.bitwise_or, stacked),
            ReduceOp.BXOR: _reduce(torch.bitwise_xor, stacked),
        }
        for op, result in expected.items():
            call(dist.all_reduce, x := stacked[self.rank].clone(), op)
            _same(x, result)
        for op in (ReduceOp.AVG, dist._make_nccl_premul_sum(1 / self.size)):
            call(dist.all_reduce, x := self.of(self.rank, 3, 4).t().requires_grad_(), op)
            assert torch.allclose(x, self.sum(3, 4).t() / self.size)
        call(dist.reduce, x := self.of(self.rank, 4, dtype=torch.bfloat16), 1)
        _same(x, self.sum(4, dtype=torch.bfloat16) if self.rank == 1 else self.of(self.rank, 4, dtype=torch.bfloat16))
        call(dist.broadcast, x := self.of(self.rank, 4, dtype=torch.complex64), 1)
        _same(x, self.of(1, 4, dtype=torch.complex64))
        call(dist.barrier)

    def gathers(self, is_async):
        call, parts = _caller(is_async), [self.of(rank, 2, 3) for rank in self.ranks]
        for out in (self.zeros(2 * self.size, 3), self.zeros(3, 2 * self.size).t()):
            call(dist.all_gather_into_tensor, out, parts[self.rank])
            _same(out, torch.cat(parts))
        for shapes in ([(2, 3)] * self.size, [(rank, 2) for rank in self.ranks], [()] * self.size):
            outs = [self.zeros(*shape) for shape in shapes]
            call(dist.all_gather, outs, self.of(self.rank, *shapes[self.rank]))
            _same(outs, [self.of(rank, *shapes[rank]) for rank in self.ranks])
        call(dist.all_gather, outs := list(self.zeros(3, 2, self.size).permute(2, 1, 0)), parts[self.rank])
        _same(outs, parts)
        negated = [self.zeros(2, 3, dtype=torch.complex64).conj().imag for _ in self.ranks]
        call(dist.all_gather, negated, parts[self.rank])
        _same(negated, parts)
        outs = [self.zeros(2, 3) for _ in self.ranks] if self.rank == 1 else None
        call(dist.gather, parts[self.rank], outs, 1)
        _same(outs or parts, parts)
        future = dist.all_gather([self.zeros(2, 3) for _ in self.ranks], parts[self.rank], async_op=True).get_future()
        _same(future.wait(), [torch.stack(parts)])
        if hasattr(dist, "gather_single"):
            call(dist.gather_single, parts[self.rank], out := self.zeros(2 * self.size, 3), 1, None)
            _same(out, torch.cat(parts) * (self.rank == 1))

    def scatters(self, is_async):
        call, rank = _caller(is_async), self.rank
        parts = [self.of(each, 2, 3) for each in self.ranks]
        call(dist.scatter, out := self.zeros(3, 2).t(), parts if rank == 1 else None, 1)
        _same(out, parts[rank])
        out, x = self.zeros(2, 2, dtype=torch.int32).t(), self.of(rank, 2 * self.size, 2, dtype=torch.int32)
        call(dist.reduce_scatter_tensor, out, x, ReduceOp.AVG)
        _same(out, self.sum(2 * self.size, 2, dtype=torch.int32).chunk(self.size)[rank] // self.size)
        for counts in ([3] * self.size, [each + 1 for each in self.ranks]):
            call(dist.reduce_scatter, out := self.zeros(counts[rank]), [self.of(rank, count) for count in counts])
            _same(out, self.sum(counts[rank]))

    def transposes(self, is_async):
        call, rank = _caller(is_async), self.rank
        call(dist.all_to_all_single, out := self.zeros(self.size, 3), self.of(rank, self.size, 3))
        _same(out, torch.stack([self.of(each, self.size, 3)[rank] for each in self.ranks]))
        xs = [self.of(10 * rank + each, rank + 2 * each, 2) for each in self.ranks]
        expected = [self.of(10 * each + rank, each + 2 * rank, 2) for each in self.ranks]
        out = torch.zeros_like(torch.cat(expected))
        call(dist.all_to_all_single, out, torch.cat(xs), list(map(len, expected)), list(map(len, xs)))
        _same(out, torch.cat(expected))
        call(dist.all_to_all, outs := list(map(torch.zeros_like, expected)), xs)
        _same(outs, expected)

    def shapes(self, is_async):
        """Ranks need only agree on the number of elements."""
        call, shape = _caller(is_async), (2, 3) if self.rank else (6,)
        call(dist.all_reduce, x := self.of(self.rank, *shape))
        _same(x, self.sum(*shape))
        call(dist.reduce, x := self.of(self.rank, *shape), 1)
        _same(x, self.sum(*shape) if self.rank == 1 else self.of(self.rank, *shape))
        call(dist.broadcast, x := self.zeros(3, 2).t() if self.rank else self.of(0, 6), 0)
        _same(x, self.of(0, *shape))

    def dtypes(self, is_async):
        """What only copies takes any dtype."""
        call, parts = _caller(is_async), [self.of(rank, 2, dtype=torch.float8_e5m2) for rank in self.ranks]
        call(dist.all_gather_into_tensor, out := parts[0].new_empty(self.size * 2), parts[self.rank])
        call(dist.broadcast, x := parts[self.rank].clone(), 1)
        dist.send(parts[self.rank], self.next)
        dist.recv(received := torch.empty_like(x), self.previous)
        expected = torch.cat([each.float() for each in (*parts, parts[1], parts[self.previous])])
        _same(torch.cat([out.float(), x.float(), received.float()]), expected)
        for dtype in (torch.float8_e8m0fnu, torch.uint16, torch.uint64, torch.bool, torch.bfloat16, torch.complex64):
            parts = [self.of(rank, 2, 3, dtype=dtype) for rank in self.ranks]
            call(dist.all_gather, outs := [parts[0].new_empty(2, 3) for _ in self.ranks], parts[self.rank])
            _same([each.view(torch.uint8) for each in outs], [each.view(torch.uint8) for each in parts])

    def sparse(self, is_async):
        """Rank 0 has no entries, and the others have one row in common."""
        dense = [self.zeros(self.size, 2) for _ in self.ranks]
        for rank in self.ranks[1:]:
            dense[rank][[0, rank]] = self.of(rank, 2, 2)
        for op, terms in ((ReduceOp.SUM, 1), (ReduceOp.AVG, self.size)):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                _caller(is_async)(dist.all_reduce, x := dense[self.rank].to_sparse(1), op)
            _same(x.to_dense(), sum(dense) / terms)

    def earlier_works(self):
        """As on NCCL's one stream, the end of a collective is that of those before it."""
        for is_async in (False, True):
            outs = [self.zeros(3) for _ in self.ranks]
            first = dist.all_gather(outs, self.of(self.rank, 3), async_op=True)
            time.sleep(A_WHILE)
            _caller(is_async)(dist.all_reduce, self.zeros(1))
            _same(outs, [self.of(rank, 3) for rank in self.ranks])
            first.wait()

    def completions(self, synchronize):
        """A synchronize of the whole GPU completes every call, and a wait for any message of a batch the batch."""

        def batch(out):
            time.sleep(0.03 * (self.rank == 1))
            x = self.of(self.rank, len(out))
            return dist.batch_isend_irecv(
                [dist.P2POp(dist.isend, x, self.next), dist.P2POp(dist.irecv, out, self.previous)]
            )

        for delay in (0, A_WHILE):
            outs = [self.zeros(3) for _ in self.ranks]
            works = [dist.all_reduce(x := self.of(self.rank, 3), async_op=True)]
            works += [dist.all_gather(outs, self.of(self.rank, 3), async_op=True), *batch(out := self.zeros(3))]
            time.sleep(delay)
            synchronize()
            _same([x, outs, out], [self.sum(3), [self.of(rank, 3) for rank in self.ranks], self.of(self.previous, 3)])
            x.zero_()
            assert all(work.wait() for work in works) and not x.any()
        batch(out := self.zeros(1 << 19))[0].wait()
        _same(out, self.of(self.previous, 1 << 19))
        future = dist.all_reduce(x := self.of(self.rank, 3), async_op=True).get_future().then(lambda _: synchronize())
        synchronize()
        future.wait()
        _same(x, self.sum(3))

    def coalesced(self):
        xs = [self.of(self.rank, 3), self.of(self.rank, 2, 2)]
        outs = [list(map(torch.zeros_like, xs)) for _ in self.ranks]
        dist.all_gather_coalesced(outs, xs, async_op=True).wait()
        _same(outs, [[self.of(rank, 3), self.of(rank, 2, 2)] for rank in self.ranks])
        with dist._coalescing_manager(async_ops=True, device=self.device) as manager:
            for x in xs:
                dist.all_reduce(x)
        manager.wait()
        _same(xs, [self.sum(3), self.sum(2, 2)])

    def inference(self):
        """The progress thread fills tensors of a mode that it is not in."""
        with torch.inference_mode():
            outs = [self.zeros(3) for _ in self.ranks]
            future = dist.all_gather(outs, self.of(self.rank, 3), async_op=True).get_future()
            torch.futures.wait_all([future])
        _same(outs, [self.of(rank, 3) for rank in self.ranks])

    def objects(self):
        dist.all_gather_object(found := [None] * self.size, "x" * self.rank)
        assert found == ["x" * rank for rank in self.ranks]
        dist.broadcast_object_list(found := [self.rank], 1, device=self.device)
        assert found == [1]
        dist.scatter_object_list(found, [{"for": rank} for rank in self.ranks], 0)
        assert found == [{"for": self.rank}]
        dist.send_object_list([self.rank], self.next)
        assert dist.recv_object_list(found, self.previous) == self.previous == found[0]

    def functional(self):
        """These are the operators, since importing their wrappers takes seconds."""
        ops, size, name = torch.ops._c10d_functional, self.size, dist.group.WORLD.group_name
        x, total = self.of(self.rank, size, 2), self.sum(size, 2)
        gathered, own = torch.cat([self.of(rank, size, 2) for rank in self.ranks]), total[self.rank, None]
        cases = [
            (ops.all_reduce(x, "sum", name), total),
            *((each, total) for each in ops.all_reduce_coalesced([x, x], "sum", name)),
            (ops.broadcast(x, 1, name), self.of(1, size, 2)),
            (ops.all_gather_into_tensor(x, size, name), gathered),
            (ops.all_gather_into_tensor_out(x, size, name, out=torch.zeros_like(gathered)), gathered),
            (ops.reduce_scatter_tensor(x, "sum", size, name), own),
            (ops.reduce_scatter_tensor_out(x, "sum", size, name, out=torch.zeros_like(own)), own),
            (ops.all_to_all_single(x, [1] * size, [1] * size, name), gathered[self.rank :: size]),
        ]
        for found, expected in cases:
            _same(ops.wait_tensor(found), expected)
        moved = torch.ops._dtensor.shard_dim_alltoall(x, 1, 0, name)
        _same(moved, gathered[self.rank :: size].reshape(1, -1))

    def beside_gloo(self):
        """What the backend amends in PyTorch still serves other backends."""
        gloo, ops = dist.new_group(backend="gloo"), torch.ops._c10d_functional
        out = ops.all_gather_into_tensor_out(torch.ones(1), self.size, gloo.group_name, out=torch.zeros(self.size))
        _same(ops.wait_tensor(out), torch.ones(self.size))
        dist.monitored_barrier(gloo)
        dist.destroy_process_group(gloo)

    def messages(self):
        dist.send(self.of(self.rank, 5), self.next, tag=3)
        out = self.zeros(5)
        assert dist.recv(out, tag=3) == self.previous
        _same(out, self.of(self.previous, 5))
        x, out = self.of(self.rank, 1 << 19), self.zeros(1 << 19)
        batch = [dist.P2POp(dist.irecv, out, self.previous), dist.P2POp(dist.isend, x, self.next)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        _same(out, self.of(self.previous, 1 << 19))
        dist.monitored_barrier()

    def late_rank(self):
        """Rank 1 calls only after a message that rank 0 sends once it has a future, and later Works."""
        x, token = self.of(self.rank, 4), torch.zeros(1)
        if self.rank == 1:
            dist.recv(token, 0)
        work = dist.all_reduce(x, async_op=True)
        future = work.get_future()
        later = [dist.all_reduce(y := self.of(self.rank, 2), async_op=True), dist.barrier(async_op=True)]
        if self.rank == 0:
            assert not any(each.is_completed() for each in (work, *later)) and not future.done()
            dist.send(token, 1)
        _same(future.then(lambda done: done.value()[0] * 2).wait(), 2 * self.sum(4))
        work.wait()
        _same(work.result(), [self.sum(4)])
        assert all(each.wait(timedelta(seconds=60)) for each in later)
        _same(y, self.sum(2))

    def unasked(self):
        """An asynchronous call is carried out without its wait, and a failed one leaves its neighbours alone."""
        group = dist.new_group()
        work = dist.all_reduce(x := self.of(self.rank, 3), group=group, async_op=True)
        if self.rank == 1:
            work.wait()
        dist.barrier()
        work.wait()
        _same(x, self.sum(3))
        first = dist.all_reduce(x := self.of(self.rank, 3), group=group, async_op=True)
        second = dist.all_reduce(self.zeros(1 + (self.rank == 1)), group=group, async_op=True)
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            second.wait()
        first.wait()
        _same(x, self.sum(3))
        dist.destroy_process_group(group)

    def backward(self):
        """A backward pass completes its futures, but goes on without a rank that does not come."""
        group, futures, leaf = dist.group.WORLD, [], self.zeros(1).requires_grad_()
        leaf.register_hook(lambda grad: futures.append(group.allreduce([grad.clone()]).get_future()))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mpigpushare.torch.work.PATIENCE", 60)
            time.sleep(A_WHILE * self.rank)
            leaf.sum().backward()
            assert futures[0].done()
        dist.all_reduce(self.zeros(1))
        if self.rank == 1:
            dist.recv(torch.zeros(1), 0)
        leaf.sum().backward()
        if self.rank == 0:
            dist.send(torch.zeros(1), 1)
        _same(torch.futures.wait_all(futures), [[self.zeros(1) + self.size]] * 2)

    def profile(self):
        """torch.profiler has a range for each call, with its shapes, and one for each wait."""
        x = self.zeros(5)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
            dist.all_reduce(x)
            dist.all_gather_into_tensor(self.zeros(5 * self.size), x, async_op=True).wait()
            dist.send(x, self.next)
            dist.recv(x, self.previous)
            dist.barrier()
        found = {each.name: each.input_shapes for each in profiler.events()}
        for name in ("all_reduce", "_all_gather_base", "send", "recv"):
            assert found[f"mpigpushare:{name}"] == [[5]]
        assert {"mpigpushare:barrier", "mpigpushare:wait:_all_gather_base"} <= set(found)

    def signal_handler(self):
        """A handler's call, while its thread waits in another, raises at once."""
        errors = []

        def handle(*_):
            for call in (lambda: dist.all_reduce(self.zeros(1)), dist.barrier):
                with pytest.raises(mgs.Error, match="signal handler") as caught:
                    call()
                errors.append(caught.value)
            dist.send(torch.zeros(1), 1, aside)

        aside, before = dist.new_group(), signal.signal(signal.SIGALRM, handle)
        work = dist.all_reduce(x := self.of(self.rank, 3), async_op=True) if self.rank != 1 else None
        if self.rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        if self.rank == 1:
            dist.recv(torch.zeros(1), 0, aside)
        work.wait() if work else dist.all_reduce(x := self.of(self.rank, 3))
        _same(x, self.sum(3))
        assert len(errors) == 2 * (self.rank == 0)
        signal.signal(signal.SIGALRM, before)
        dist.destroy_process_group(aside)

    def callbacks(self):
        """Collectives in callbacks, as PowerSGD's, come in one order on all ranks."""

        def again(done):
            time.sleep(0.01 * self.rank)
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        counts = (2, 3, 4)
        futures = [dist.all_reduce(self.of(self.rank, n), async_op=True).get_future().then(again) for n in counts]
        _same([future.wait() for future in futures], [self.size * self.sum(n) for n in counts])
        first = dist.all_reduce(self.of(self.rank, 5), async_op=True).get_future().then(again)
        dist.all_reduce(x := self.of(self.rank, 6))
        _same([first.wait(), x], [self.size * self.sum(5), self.sum(6)])

    def finished_work(self):
        """Its future is complete from the start. The Works of coalesced calls have one between them."""
        work, seen = dist.all_reduce(self.of(self.rank, 3), async_op=True), []
        work.block_current_stream()
        work.synchronize()
        assert work.get_future().done() and work.get_future() is work.get_future()
        work.get_future().add_done_callback(lambda done: seen.append(done.value()))
        _same(seen, [[self.sum(3)]])
        dist.group.WORLD._start_coalescing(self.device)
        dist.all_reduce(x := self.of(self.rank, 2), async_op=True)
        works = dist.group.WORLD._end_coalescing(self.device)
        works.get_future().wait()
        while not works.is_completed():
            time.sleep(0.001)
        _same(x, self.sum(2))

    def callback_of_a_message(self):
        """It holds up no collective, since the message may be sent only after that."""
        seen = concurrent.futures.Future()
        dist.irecv(out := self.zeros(2), self.previous).get_future().add_done_callback(seen.set_result)
        dist.barrier()
        dist.send(self.of(self.rank, 2), self.next)
        seen.result(60).wait()
        _same(out, self.of(self.previous, 2))

    def callback_in_the_background(self):
        """The progress thread runs it, and must not be made to wait for a rank."""
        future = dist.irecv(self.zeros(2), self.previous).get_future().then(lambda _: dist.barrier())
        dist.barrier()
        dist.send(self.zeros(2), self.next)
        with pytest.raises(RuntimeError, match="cannot make or wait"):
            future.wait()

    def dropped_work(self):
        outs = [[self.zeros(3) for _ in self.ranks] for _ in range(5)]
        for out in outs:
            dist.all_gather(out, self.of(self.rank, 3), async_op=True)
        dist.barrier()
        _same(outs, [[self.of(rank, 3) for rank in self.ranks]] * 5)

    def threads(self):
        """A thread that waits for a message or in a collective does not keep another from calling."""
        out, x = self.zeros(2), self.of(self.rank, 2)
        with _beside(lambda: dist.recv(out, self.previous)):
            time.sleep(0.05)
            dist.all_reduce(x)
            dist.send(x + self.rank, self.next)
        _same(out, self.sum(2) + self.previous)
        if self.rank == 1:
            dist.recv(out, 0)
        with _beside(lambda: dist.broadcast(x, 1)):
            if self.rank == 0:
                time.sleep(0.05)
                dist.send(out, 1)
        other = dist.new_group() if self.device.type == "cpu" else None

        def save():
            for step in range(10):
                dist.all_gather_object(found := [None] * self.size, step, other)
                assert found == [step] * self.size

        with _beside(save):
            for _ in range(20):
                dist.all_reduce(x := self.of(self.rank, 2))
                _same(x, self.sum(2))

    def subgroups(self):
        pair, alone = dist.new_group([0, self.size - 1]), dist.new_group([1])
        for group, ranks in ((pair, [0, self.size - 1]), (alone, [1])):
            if self.rank in ranks:
                dist.all_reduce(x := self.of(self.rank, 3), group=group)
                _same(x, sum(self.of(rank, 3) for rank in ranks))
            dist.destroy_process_group(group)
        mesh = dist.init_device_mesh(self.device.type, (1, self.size), mesh_dim_names=("outer", "inner"))
        dist.all_reduce(x := self.of(self.rank, 3), group=mesh.get_group("inner"))
        _same(x, self.sum(3))

    def bad_calls(self):
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            dist.all_reduce(self.zeros(3 + (self.rank == 1)))
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            dist.all_reduce(self.zeros(3 + (self.rank == 1)), async_op=True).get_future().wait()
        with pytest.raises(ValueError if self.rank == 1 else mgs.PeerFailedError, match="output must have"):
            dist.all_gather_into_tensor(self.zeros(self.size + (self.rank == 1)), self.zeros(1))
        with pytest.raises(TypeError, match="only dense"):
            dist.broadcast(self.zeros(3, 2).to_sparse(), 0)
        with pytest.raises(mgs.MismatchError, match="rank 1"):
            dist.all_reduce(self.zeros(3 + (self.rank == 1), 2).to_sparse(1))
        with pytest.raises(IndexError if self.rank == 1 else mgs.PeerFailedError):
            xs = [self.zeros(1) for _ in self.ranks]
            dist.all_to_all([] if self.rank == 1 else list(map(torch.clone, xs)), xs)
        sent, rest = 2 if self.rank == 0 else 1, [1] * (self.size - 2)
        for counts in ([1, 2, *rest], [3, 1, *rest]):  # with the right total, and with room to spare
            outs, x = [self.zeros(count) for count in counts], self.of(self.rank, sent)
            for call in (
                lambda outs=outs, x=x: dist.all_gather(outs, x),
                lambda outs=outs, x=x: dist.all_gather(outs, x, async_op=True).wait(),
                lambda outs=outs, x=x: dist.all_to_all(outs, [x] * self.size),
            ):
                with pytest.raises(ValueError, match=r"the ranks send this one \[2, 1"):
                    call()
            assert not any(each.any() for each in outs)

    def failure_in_ddp(self):
        """DDP waits for its futures in C++."""
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2, device=self.device))
        with pytest.raises((RuntimeError, mgs.MismatchError), match="rank 1"):
            dist.all_reduce(self.zeros(1)) if self.rank == 1 else model(self.zeros(2)).sum().backward()

    def unusual_ddp(self):
        """Sparse gradients, and PyTorch's hooks that gather."""
        from torch.distributed.algorithms.ddp_comm_hooks import quantization_hooks

        table = torch.nn.Embedding(self.size + 1, 2, sparse=True, device=self.device)
        model = torch.nn.parallel.DistributedDataParallel(table)
        for _ in range(2):
            model.zero_grad()
            model(torch.tensor([self.rank, self.size], device=self.device)).sum().backward()
            assert table.weight.grad.to_dense()[:, 0].tolist() == [1 / self.size] * self.size + [1]
        for hook in (quantization_hooks.quantization_pertensor_hook, quantization_hooks.quantization_perchannel_hook):
            layer = torch.nn.Linear(4, 1, bias=False, device=self.device)
            (model := torch.nn.parallel.DistributedDataParallel(layer)).register_comm_hook(None, hook)
            model(self.of(self.rank, 4)).sum().backward()
            assert torch.allclose(layer.weight.grad[0], self.sum(4) / self.size, atol=0.05)

    def timeouts(self):
        x, brief = self.zeros(1), timedelta(seconds=0.1)
        calls = {
            "rank 1": lambda group: (group.set_timeout(brief), dist.all_reduce(x, group=group)),
            "for rank 1": lambda group: dist.all_reduce(x, group=group, async_op=True).wait(5 * brief),
            "irecv from rank 1": lambda group: dist.irecv(x, 1, group).wait(brief),
            "monitored_barrier for rank 1": lambda group: dist.monitored_barrier(group, brief),
        }
        for text, call in calls.items():
            group = dist.new_group([0, 1])
            if self.rank == 0:
                with pytest.raises(mgs.TimeoutError, match=text):
                    call(group)
            dist.barrier()
            with pytest.raises(mgs.TimeoutError, match=text) if self.rank == 1 else contextlib.nullcontext():
                dist.destroy_process_group(group)

    def abort(self):
        """Aborting a group ends this rank's open calls, and the other ranks' too."""
        group = dist.new_group()
        work = dist.irecv(self.zeros(1), self.next, group)
        future = work.get_future()
        dist.barrier()
        if self.rank == 1:
            dist.distributed_c10d._abort_process_group(group)
        time.sleep(A_WHILE * (self.rank == 0))  # for the progress thread to find the failure
        with pytest.raises(mgs.Error, match="closed|aborted" if self.rank == 1 else "rank 1.*aborted"):
            work.wait()
        assert future.done()
        dist.barrier()
        if self.rank != 1:
            dist.destroy_process_group(group)

    def parting(self):
        """Destroying a group delivers its messages, and waits for nothing else."""
        group, out = dist.new_group([0, 1]), self.zeros(3)
        if self.rank == 0:
            dist.irecv(self.zeros(1), 1, group)
            dist.send(self.of(0, 3), 1, group)
            dist.destroy_process_group(group)
        if self.rank == 1:
            time.sleep(0.05)
            dist.recv(out, 0, group)
            _same(out, self.of(0, 3))
        dist.barrier()
        if self.rank == 1:
            dist.destroy_process_group(group)

    def streams(self):
        """A call follows the slow work of its own stream, and any stream that waits follows the call."""
        first, second, count = torch.cuda.Stream(), torch.cuda.Stream(), 1 << 21
        expected = self.sum(count)
        for by_future, is_late in itertools.product((False, True), repeat=2):
            time.sleep(0.06 * (is_late and self.rank == 1))
            with torch.cuda.stream(first):
                torch.cuda._sleep(20_000_000 * (self.rank == 1))
                work = dist.all_reduce(x := self.of(self.rank, count), async_op=True)
            with torch.cuda.stream(second):
                (work.get_future() if by_future else work).wait()
                _same(x, expected)
            work.wait()
            _same(x, expected)
            assert work.is_completed()

    def lifetimes(self):
        """A Work keeps an input that the program drops, whose memory another stream would reuse at once."""
        side, count = torch.cuda.Stream(), 1 << 18
        for delay in (0, 0.06):  # after which the progress thread has taken it up
            x, out = self.of(self.rank, count), self.zeros(self.size * count)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(200_000_000)
                work = dist.all_gather_into_tensor(out, x, async_op=True)
            del x
            time.sleep(delay)
            others = [self.zeros(count) for _ in range(8)]
            work.wait()
            _same(out, torch.cat([self.of(rank, count) for rank in self.ranks]))
            assert not any(map(torch.any, others))

    def capture(self):
        x, parts, side = self.zeros(3), [self.zeros(3) for _ in range(self.size)], torch.cuda.Stream()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(total := x * 2)
            work = dist.all_gather(parts, total + x, async_op=True)
            with torch.cuda.stream(side):
                work.wait()
                first = parts[0] - total
            torch.cuda.current_stream().wait_stream(side)
            (largest,) = dist.all_reduce(x + 1, dist.ReduceOp.MAX, async_op=True).get_future().wait()
            with pytest.raises(mgs.Error, match=r"message.*cannot be captured"):
                dist.isend(x, (self.rank + 1) % self.size)
        for step in (1, 2):
            x.fill_(step + self.rank)
            graph.replay()
            dist.all_reduce(expected := x * 2)
            assert total.equal(expected) and (first == step).all() and (largest == step + self.size).all()


def as_on_a_shared_gpu(group, device="cpu"):
    """Have a process group treat a device's tensors as it does where ranks share a GPU."""
    group._backend([torch.zeros(1, device=device)]).shares_gpu = True


def _caller(is_async):
    def call(collective, *arguments):
        work = collective(*arguments, async_op=is_async)
        assert work.wait() if is_async else work is None

    return call


def _same(found, expected):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            _same(*pair)
    else:
        assert found.dtype == expected.dtype and torch.equal(found, expected), f"{found} is not {expected}"


def _reduce(operation, stacked):
    return stacked[0] if len(stacked) == 1 else operation(stacked[0], _reduce(operation, stacked[1:]))


@contextlib.contextmanager
def _beside(function):
    """Run a function on another thread, and raise its error."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        yield
        future.result()
