"""`run --nccl` starts PyTorch programs that were written for NCCL and a GPU for each rank."""

import importlib.util
import json
import pickle
import re
import socket
from unittest import mock

import pytest

from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
RUN = ("-m", "mpigpushare", "run", "--nccl")
PROGRAMS = jobs.ROOT / "tests/support/nccl_programs"
LIBRARIES = {
    "plain": "torch",
    "with_fsdp": "torch",
    "with_accelerate": "accelerate",
    "with_transformers": "transformers",
    "with_lightning": "pytorch_lightning",
}
launchers = pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])


def train(program, launcher, ranks, node, folder):
    """Check what each rank reports, and return the devices and the backends that the ranks saw."""
    command = [*RUN, PROGRAMS / f"{program}.py", folder]
    if launcher == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as free:
            options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        job = jobs.run("-m", "torch.distributed.run", *options, *command, node=node, timeout=300)
    else:
        job = jobs.run(*command, ranks=ranks, node=node, timeout=300)
    reports = [json.loads(line) for line in re.findall(r"^report (.*)", job.check().stdout, re.M)]
    assert sorted((each["rank"], each["main"]) for each in reports) == [(rank, rank == 0) for rank in range(ranks)]
    assert {each["served by"] for each in reports} == {"mpigpushare"}
    assert max(each["error"] for each in reports) < 1e-5
    return {(each["device"], each["backend"]) for each in reports}


@pytest.mark.quick(1)
@launchers
def test_a_program_trains_on_the_cpu(launcher, tmp_path):
    assert train("plain", launcher, 2, None, tmp_path) == {("cpu", "nccl")}


@pytest.mark.quick(3)
@pytest.mark.real
@launchers
@pytest.mark.parametrize("program", LIBRARIES)
def test_a_program_trains_on_one_gpu(program, launcher, tmp_path):
    if not importlib.util.find_spec(LIBRARIES[program]):
        pytest.skip(f"needs {LIBRARIES[program]}")
    backend = "undefined" if program == "with_fsdp" else "nccl"  # a DeviceMesh names none
    assert train(program, launcher, 3, jobs.REAL, tmp_path) == {("cuda:0", backend)}


@pytest.mark.real
def test_each_way_to_name_a_gpu():
    job = jobs.run(*RUN, PROGRAMS / "naming_gpus.py", node=jobs.REAL, env={"LOCAL_RANK": 3}, timeout=300)
    assert job.check().stdout == "done\n", job.stdout


def test_pytorch_is_left_for_the_program_to_import():
    code = "import os, sys; print('torch' in sys.modules, *map(os.environ.get, ['LOCAL_RANK', 'LOCAL_WORLD_SIZE']))"
    assert sorted(jobs.run(*RUN, "-c", code, ranks=2).check().stdout.splitlines()) == ["False 0 2", "False 1 2"]


@pytest.mark.parametrize("torchrun", [["torchrun"], ["-m", "torch.distributed.run"]], ids=str)
def test_the_launcher_must_come_first(torchrun):
    result = jobs.run(*RUN, *torchrun, "train.py")
    assert result.returncode == 2
    assert "use: torchrun [OPTION ...] -m mpigpushare run --nccl" in result.stderr


@pytest.mark.quick(0)
def test_the_amended_functions(tmp_path):
    """One process does all, since importing PyTorch's compiler takes seconds."""
    stand_in = tmp_path / "lightning_fabric/accelerators"
    stand_in.mkdir(parents=True)
    (stand_in.parent / "__init__.py").touch()
    (stand_in / "cuda.py").write_text("import torch\ndef num_cuda_devices(): return torch.cuda.device_count()")
    code = f"import mpigpushare.torch, {__name__} as test; test.gpus_are_folded(); test.pytorch_works_as_before()"
    torchrun = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": 5, "LOCAL_WORLD_SIZE": 5, "RANK": 3, "LOCAL_RANK": 3}
    jobs.run(*RUN, "-c", code, env=torchrun, cwd=tmp_path).check()


def gpus_are_folded():
    """Pretend that there are two GPUs, and see which of them PyTorch's own code is asked for."""
    import torch
    from lightning_fabric.accelerators.cuda import num_cuda_devices
    from torch.distributed.fsdp import _init_utils
    from torch.nn.parallel import distributed

    class Asked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args) if function is torch.device else (kwargs or {}).get("device", args[1:2])

    x, second = torch.ones(1), torch.device("cuda", 1)
    assert num_cuda_devices() == 0
    with mock.patch("torch.cuda.device_count", return_value=2):
        assert num_cuda_devices() == 5
        for named, folded in ((3, 1), ("cuda:3", second), (torch.device("cuda", 3), second)):
            with Asked():
                assert x.to(named) == x.cuda(named) == x.to(named, torch.int8) == (folded,)
                assert x.to(device=named) == x.new_ones(1, device=named) == folded
                assert torch.zeros(1, device=named) == torch.ones_like(x, device=named) == folded
            assert distributed._get_device_index(named) == torch.cuda.device(named).idx == 1
            with mock.patch("torch._C._cuda_setDevice", create=True) as set_device:
                torch.cuda.set_device(named)
            set_device.assert_called_once_with(1)
        assert _init_utils._get_device_from_device_id(torch.device("cuda", 3), 3, None) == second
        with Asked():
            for other in ("cuda", "cpu:3", torch.device("meta", 3), torch.int8, 0, -1):
                assert x.to(other) == (other,)


def doubled(x):
    return x.to("cpu") + torch.ones_like(x) * x.new_ones([1]) * x + torch.zeros([2], device=x.device)


def pytorch_works_as_before():
    global torch
    import torch

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    x = torch.arange(2.0)
    assert not torch.overrides.has_torch_function_unary(x)  # as it would under a mode, which slows every operation
    for compiled in (torch.jit.script(doubled), torch.compile(doubled, backend="aot_eager", fullgraph=True)):
        assert compiled(x).tolist() == [0, 2]
    with torch.device("meta"):
        assert torch.nn.Linear(1, 1).weight.is_meta
        assert torch.ones_like(x).is_cpu
    assert torch.zeros_like(x.as_subclass(Watched)) is torch.zeros_like
    assert x.as_subclass(Watched).to("cpu") is torch.Tensor.to
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
