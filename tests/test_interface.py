"""The package has the interface of tests/released/interface.py. Additions pass; whatever is removed or changed fails.

These tests use only public names and commands, so that they hold whatever the package is like inside.
"""

import argparse
import builtins
import importlib.util
import inspect
import json
import logging
import os
import re
import time
import tomllib

import numpy as np
import pytest

import mpigpushare as mgs
from tests.released import interface as released
from tests.released.commands import run_here
from tests.simnode import Node
from tests.support import jobs

pytestmark = pytest.mark.simulated


def breaches(pinned, function):
    """Return the parameters by which a call that was once right would now fail, or mean something else."""
    before = inspect.signature(eval(f"lambda {pinned}: None")).parameters
    now = inspect.signature(function).parameters
    found = [
        name
        for name, new in now.items()
        if name not in before and new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
    ]
    for position, (name, old) in enumerate(before.items()):
        new = now.get(name)
        if new is None or new.kind not in (old.kind, old.POSITIONAL_OR_KEYWORD):
            found.append(name)
            continue
        has_moved = old.kind is old.POSITIONAL_OR_KEYWORD and list(now).index(name) != position
        if has_moved or old.default not in (old.empty, new.default):
            found.append(name)
    return found


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y=1, *, z=2: None, []),
        (lambda x=0, y=1, z=2, added=3, *, also=4: None, []),
        (lambda x, y=1: None, ["z"]),
        (lambda x, y=5, *, z=2: None, ["y"]),
        (lambda x, y, *, z=2: None, ["y"]),
        (lambda x, *, y=1, z=2: None, ["y"]),
        (lambda x, /, y=1, *, z=2: None, ["x"]),
        (lambda x, added=0, y=1, *, z=2: None, ["y"]),
        (lambda x, y=1, *, z=2, required: None, ["required"]),
    ],
)
def test_only_additions_to_a_signature_pass(function, expected):
    assert breaches("x, y=1, *, z=2", function) == expected


def test_names():
    assert {*released.CLASSES, *released.FUNCTIONS, *released.EXCEPTIONS} <= set(mgs.__all__)
    assert all(inspect.isclass(getattr(mgs, name)) for name in released.CLASSES)
    assert re.match(r"\d+\.\d+", mgs.__version__)


@pytest.mark.parametrize("name", released.EXCEPTIONS)
def test_what_catches_an_exception(name):
    candidates = {each: getattr(mgs, each) for each in released.EXCEPTIONS if each != name}
    candidates["builtins.TimeoutError"] = builtins.TimeoutError
    catchers = {each for each, kind in candidates.items() if issubclass(getattr(mgs, name), kind)}
    assert catchers == set(released.EXCEPTIONS[name].split())
    assert issubclass(getattr(mgs, name), Exception)


@jobs.in_job(node=Node())
def test_members_and_their_parameters():
    from mpi4py import MPI

    for name, pinned in (released.CONSTRUCTORS | released.FUNCTIONS).items():
        assert not breaches(pinned, getattr(mgs, name)), name
    assert issubclass(mgs.Comm, MPI.Intracomm)
    assert repr(mgs.Comm(MPI.COMM_WORLD)).startswith("<mpi4py.MPI.")
    with mgs.Group() as group:
        array = group.empty(4, "f4")
        objects = {
            "Group": group,
            "Device": group.device,
            "SharedArray": array,
            "SharedArray on the host": group.empty(4, "f4", memory="host"),
            "Table": group.share(array),
            "Handle": group.export(array),
            "Topology": group.topology,
            "Event": group.event(),
            "Plan": group.plan("allreduce", array),
            "Plan of an exchange": group.plan_exchange([], []),
            "Request": group.start("barrier"),
            "Request of a message": group.isend(np.ones(1), 0),
        }
        group.recv(np.empty(1), 0)
        objects["Request"].wait()
        objects["Request of a message"].wait()
        assert set(released.CLASSES) <= set(objects)
        for name, each in objects.items():
            assert isinstance(each, getattr(mgs, name.split()[0])), name
        for owner, names in released.ATTRIBUTES.items():
            for name in names.split():
                assert hasattr(objects[owner], name), f"{owner} has lost {name}"
        for owner, methods in released.METHODS.items():
            for name, pinned in methods.items():
                changed = breaches(pinned, getattr(objects[owner], name))
                assert not changed, f"{owner}.{name}({pinned}) has changed in {changed}"


@jobs.in_job(node=Node())
def test_the_words_that_arguments_take():
    from mpi4py import MPI

    for wait in released.WAITS.split():
        with mgs.Group(wait=wait) as group:
            for op in released.OPS.split():
                assert group.allreduce(np.ones(1, "f4" if op == "avg" else "i4"), op=op) == 1
                assert op == "avg" or group.allreduce(np.ones(1, "i4"), op=getattr(MPI, op.upper())) == 1
            for dtype in released.DTYPES.split():
                assert group.empty(2, dtype).shape == (2,)
            for memory in released.MEMORIES.split():
                assert group.empty(2, "f4", memory=memory).owner == (None if memory == "host" else group.device)
    for device in (None, 0):
        with mgs.Group(device=device, timeout=None) as group:
            assert (group.device and group.device.ordinal) == device
            assert group.split(None) is group.split(MPI.UNDEFINED) is None
    with mgs.Group() as group:
        x = np.ones((1, 1))
        for name in released.PLANNED.split():
            with group.plan(name, x) as plan:
                assert plan() == 1
        for name in released.COLLECTIVES.split():
            assert group.start(name, x, counts=[1] if name == "alltoallv" else None).wait() == 1
        for name in ("barrier", "fence"):
            assert group.start(name).wait() is None
        for name in released.WITH_LISTS.split():
            assert getattr(group, name)([x, x]) == getattr(group, name)((x, x)) == [1, 1]
        assert group.exchange([(x, 0), (2 * x, 0, 7)], [(0 * x, 0, 7), (0 * x, None)]) == [2, 1]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@jobs.in_job(ranks=1)
def test_the_backend_of_pytorch():
    import torch.distributed as dist

    importlib.import_module("mpigpushare.torch")
    assert set(released.BACKEND_DEVICES.split()) <= set(dist.Backend.backend_capability[released.BACKEND])
    dist.init_process_group(released.BACKEND)
    assert dist.get_backend() == released.BACKEND
    dist.destroy_process_group()


class _Intercepted(Exception):
    pass


def parser_for(command):
    """Return the parser with which the command line would be read."""

    def intercept(parser, *arguments):
        raise _Intercepted(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Intercepted) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_args", intercept)
        run_here(command)
    return caught.value.args[0]


def defaults(parser):
    return {flag: action.default for action in parser._actions for flag in action.option_strings}


@pytest.mark.parametrize("command", released.FLAGS)
def test_flags_and_their_defaults(command):
    parser = parser_for(command)
    assert "--version" in defaults(parser)
    [commands] = (action.choices for action in parser._actions if action.nargs == argparse.PARSER)
    found = defaults(commands[command])
    assert {flag: found.get(flag, "is gone") for flag in released.FLAGS[command]} == released.FLAGS[command]


def test_command_lines_are_still_understood():
    for line in (*released.FLAGS, *released.COMMAND_LINES):
        words = line.split()
        assert parser_for(words[0]).parse_known_args(words)[1] == [], line


def test_the_package_has_its_command_and_its_extras():
    project = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]
    assert "mpigpushare" in project["scripts"]
    assert set(released.EXTRAS.split()) <= set(project["optional-dependencies"])


def try_setting(name, values):
    for value in values.split():
        os.environ[name] = value
        with mgs.Group() as group:
            assert group.allreduce(np.ones(1)) == 1
    os.environ[name] = "nonsense"
    with pytest.raises(ValueError, match=name):  # so it is read
        mgs.Group()
    del os.environ[name]


@jobs.in_job(node=Node())
def test_settings():
    for name, values in released.SETTINGS.items():
        try_setting(name, values)
    os.environ["MPIGPUSHARE_LOG"] = "info"
    with mgs.Group():
        assert logging.getLogger(released.LOGGER).level == logging.INFO


def send_under_run():
    import cupy
    from mpi4py import MPI

    assert isinstance(MPI.COMM_WORLD, mgs.Comm) and isinstance(MPI.COMM_SELF, mgs.Comm)
    assert {name: os.environ.get(name) for name in released.SET_BY_RUN} == released.SET_BY_RUN
    MPI.COMM_WORLD.Send(cupy.ones(4), MPI.PROC_NULL)  # so that an MPI that is given the pointer does not follow it


def run_with(cuda_aware):
    code = f"import {__name__}; {__name__}.send_under_run()"
    env = {"MPIGPUSHARE_CUDA_AWARE": cuda_aware, **dict.fromkeys(released.SET_BY_RUN)}
    return jobs.run("-m", "mpigpushare", "run", "--stats", "-c", code, ranks=1, node=Node(), env=env)


@pytest.mark.parametrize("cuda_aware", released.CUDA_AWARE.split())
def test_a_program_under_run(cuda_aware):
    result = run_with(cuda_aware).check()
    assert re.search(r"^ +Send +1 ", result.stdout + result.stderr, re.M), str(result)


def test_cuda_aware_is_read():
    assert re.search("ValueError: .*MPIGPUSHARE_CUDA_AWARE", run_with("nonsense").stderr)


@pytest.mark.parametrize(
    ("name", "below"),
    [("MPIGPUSHARE_CACHE_DIR", ""), ("XDG_CACHE_HOME", "mpigpushare"), ("HOME", ".cache/mpigpushare")],
)
def test_where_kernels_are_cached(tmp_path, name, below):
    code = "import cupy, mpigpushare as mgs; mgs.Group().allreduce(cupy.ones(4))"
    env = {"MPIGPUSHARE_CACHE_DIR": None, "XDG_CACHE_HOME": None, name: tmp_path}
    jobs.run("-c", code, ranks=2, node=Node(), env=env).check()
    assert any(path.is_file() for path in (tmp_path / below).rglob("*"))


@pytest.mark.parametrize("script", released.SCRIPT_SETTINGS)
def test_the_settings_of_a_launch_script(script):
    path = jobs.ROOT / "launch" / script
    assert os.access(path, os.X_OK)
    code = re.sub(r"(?m)^\s*#.*", "", path.read_text())
    for name, default in released.SCRIPT_SETTINGS[script].items():
        assert re.search(rf"\$\{{?{name}\b", code), name
        assert default is None or set(re.findall(rf"\$\{{{name}:?[-=](.*?)\}}", code)) == {default}, name


def assert_has_keys(report, pinned):
    for path, keys in pinned.items():
        objects = [report]
        for step in filter(None, path.split(".")):
            values = [each[step] for each in objects]
            objects = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
        assert objects, f"{path} is empty"
        for each in objects:
            assert set(keys.split()) - set(each) == set(), f"missing from {path or 'the report'}"


def test_the_json_of_bench():
    flags = ("--sizes=4K", "--time=0.001", "--peers=mpi,nccl", "--extras=none")  # NCCL is skipped on host arrays
    flags += ("--steps=repeated", "--variants=ordinary")
    report = json.loads(jobs.run("-m", "mpigpushare", "bench", *flags, "--json", ranks=2).check().stdout)
    assert report["format"] == 1
    assert_has_keys(report, released.BENCH_KEYS)


def test_the_json_of_doctor():
    node = Node(open_refused=True)  # so that there is a problem to report
    report = json.loads(jobs.run("-m", "mpigpushare", "doctor", "--json", ranks=2, node=node).check().stdout)
    assert_has_keys(report, released.DOCTOR_KEYS)


def doctor_with_a_slow_default():
    """Slow down the first Group's scans, so that a setting is sure to be faster than the default."""
    scan, groups = mgs.Group.scan, []

    def slow_scan(group, *arguments, **keywords):
        groups.append(group)
        time.sleep(0.05 if group is groups[0] else 0)
        return scan(group, *arguments, **keywords)

    mgs.Group.scan = slow_scan
    assert run_here("doctor", "--full", "--json", "--sizes=4K", "--time=0.0001", "--nccl=missing.so") == 0


@pytest.mark.quick(0)
def test_the_json_of_a_full_doctor():
    report = json.loads(jobs.call(doctor_with_a_slow_default, ranks=2, node=Node(open_refused=True)).check().stdout)
    assert_has_keys(report, released.FULL_DOCTOR_KEYS)
