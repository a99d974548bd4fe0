"""Stand-ins for PyTorch's CUDA streams, with which the backend's handling of them runs on CPU tensors."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist

import mpigpushare as mgs
from mpigpushare.torch import completion

_thread = threading.local()


class Stream:
    """It knows the events that it is behind. An event is a set of them, and has always happened."""

    def __init__(self, device=None):
        self.behind, self.is_capturing = set(), False

    def record_event(self):
        self.behind.add(object())
        return Event(self.behind)

    def wait_event(self, event):
        self.behind |= event


class Event(frozenset):
    def query(self):
        return True


DEFAULT = Stream()


def current(device=None):
    return getattr(_thread, "stream", DEFAULT)


@contextlib.contextmanager
def on(stream):
    outer, _thread.stream = current(), stream
    try:
        yield
    finally:
        _thread.stream = outer


@contextlib.contextmanager
def as_on_a_gpu():
    """Have the default process group treat CPU tensors as if they had streams. Yield the GPU's synchronize."""
    backend = dist.group.WORLD._backends[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: id(current()), raising=False)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current().is_capturing)
        for name, stand_in in {"Stream": Stream, "stream": on, "current_stream": current}.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(backend, "ordinal", 0)
        yield lambda: completion.complete_all(0)
        completion.complete_all(0)


def check(checks):
    with as_on_a_gpu() as synchronize:
        checks.orders()
        checks.completions(synchronize)
        for waits_first in (False, True):
            _follow(checks, waits_first)
        _follow_the_line(checks)
        _capture(checks)
        dist.barrier()


def _capture(checks):
    """The call is made at once, and any stream of the capture that waits for it comes behind it."""
    x, first, second = checks.zeros(1) + 1, Stream(), Stream()
    first.is_capturing = True
    with on(first):
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(mgs.Error, match="cannot be captured"):
            dist.isend(x, (checks.rank + 1) % checks.size)
    assert work.is_completed() and work.result()[0].item() == checks.size and not second.behind
    with on(second):
        assert work.get_future().wait()[0] is x and second.behind == first.behind


def _follow_the_line(checks):
    """Whoever uses a list's tensors in a later call comes behind their copies, which another stream has made."""
    filler, user = Stream(), Stream()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Event, "query", lambda _: False)
        with on(filler):
            dist.all_gather(outs := [checks.zeros(3) for _ in checks.ranks], checks.zeros(3), async_op=True).wait()
        with on(user):
            work = dist.all_reduce(outs[0], async_op=True)
        assert user.behind >= filler.behind != set()
        work.wait()


def _follow(checks, waits_first):
    """Every stream that waits comes behind the call's end. Its own stream does so only if it waits."""
    own, others = Stream(), [Stream(), Stream()]
    with on(own):
        work = dist.all_reduce(x := checks.of(checks.rank, 3), async_op=True)
        if waits_first:
            work.wait()
    for stream in others:
        with on(stream):
            work.wait()
    assert others[0].behind and others[0].behind == others[1].behind
    assert own.behind == (others[0].behind if waits_first else set())
    assert work.is_completed() and torch.equal(x, checks.sum(3))
