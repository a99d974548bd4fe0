"""MPIGPUSHARE_LOG, and the NVTX ranges."""

import logging
import sys
import types

import numpy as np
import pytest

import mpigpushare as mgs
from mpigpushare import settings, tracing
from tests.simnode import Node
from tests.support import jobs


@pytest.fixture
def log(monkeypatch):
    """A logger that, like the package's in a plain program, has no handler above it."""
    monkeypatch.setattr(settings, "log", logging.Logger("mpigpushare"))
    return settings.log


@pytest.mark.parametrize(("level", "shown"), [("debug", 4), ("INFO", 3), ("warning", 2), ("error", 1)])
def test_the_level_and_one_handler(monkeypatch, capsys, log, level, shown):
    monkeypatch.setenv("MPIGPUSHARE_LOG", level)
    settings.configure_logging()
    settings.configure_logging()
    for say in (log.debug, log.info, log.warning, log.error):
        say("something")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == shown
    assert lines[-1].startswith("mpigpushare[") and lines[-1].endswith("] ERROR: something")


def test_without_the_variable_the_logger_is_left_alone(monkeypatch, log):
    monkeypatch.delenv("MPIGPUSHARE_LOG", raising=False)
    settings.configure_logging()
    assert (log.level, log.handlers) == (logging.NOTSET, [])


def test_the_applications_handler_is_used(monkeypatch, log):
    monkeypatch.setenv("MPIGPUSHARE_LOG", "info")
    log.addHandler(handler := logging.NullHandler())
    settings.configure_logging()
    assert (log.level, log.handlers) == (logging.INFO, [handler])


def test_a_bad_level(monkeypatch, log):
    monkeypatch.setenv("MPIGPUSHARE_LOG", "loud")
    with pytest.raises(ValueError, match="MPIGPUSHARE_LOG='loud' is not one of: debug, info, warning, error"):
        settings.configure_logging()


def one_call_on_the_gpu():
    with mgs.Group() as group:
        group.allreduce(group.empty(4, "int32"))


@pytest.mark.quick(0)
@pytest.mark.simulated
def test_a_job_is_silent_unless_asked():
    options = {"ranks": 2, "node": Node()}
    assert jobs.call(one_call_on_the_gpu, env={"MPIGPUSHARE_LOG": None}, **options).check().stderr == ""
    stderr = jobs.call(one_call_on_the_gpu, env={"MPIGPUSHARE_LOG": "debug"}, **options).check().stderr
    assert all(f"DEBUG: rank {rank}: Placement(" in stderr for rank in range(2))


def test_no_cost_without_nvtx(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    assert tracing.traced(len) is len


def test_no_cost_without_a_profiler():
    pytest.importorskip("nvtx")
    assert tracing.traced(len) is len


def profiled_nvtx(events, enabled=True):
    return types.SimpleNamespace(
        enabled=lambda: enabled,
        get_domain=lambda name: object(),
        push_range=lambda name, domain: events.append((domain, name)),
        pop_range=lambda domain: events.append((domain, "end")),
    )


def test_no_cost_where_nvtx_is_disabled(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", profiled_nvtx([], enabled=False))
    assert tracing.traced(len) is len


def test_the_real_package_takes_the_calls(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("nvtx"), "get_domain", raising=False)  # as in its older releases
    wrapped = tracing.traced(len)
    assert wrapped is not len
    assert wrapped("four") == 4


@pytest.mark.simulated
@jobs.in_job()
def test_each_call_is_a_range_even_if_it_raises():
    events = []
    sys.modules["nvtx"] = profiled_nvtx(events)
    with mgs.Group() as group:
        assert group.allreduce(np.ones(2)).tolist() == [1, 1]
        group.barrier()
        with pytest.raises(ValueError, match="root"):
            group.bcast(np.ones(2), root=1)
    assert events == [("mpigpushare", each) for name in ("allreduce", "barrier", "bcast") for each in (name, "end")]
