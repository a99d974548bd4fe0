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


def check(checks):
    """Run checks of the default process group as if its CPU tensors had streams."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: id(current()), raising=False)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current().is_capturing)
        for name, stand_in in {"Stream": Stream, "stream": on, "current_stream": current}.items():
            patch.setattr(torch.cuda, name, stand_in)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(dist.group.WORLD._channels[0], "ordinal", 0)
        checks.orders()
        checks.completions(lambda: completion.complete_all(0))
        for waits_first in (False, True):
            _follow(checks, waits_first)
        with on(Stream()), pytest.raises(mgs.Error, match="cannot be captured"):
            current().is_capturing = True
            dist.all_reduce(checks.zeros(1))
        dist.barrier()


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
