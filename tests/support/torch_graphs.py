"""PyTorch programs whose calls are captured in CUDA graphs, each against the same program uncaptured, bit for bit."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import mpigpushare.torch  # noqa: F401
from mpigpushare.calls import graphs

WIDTH = 256


def run(name):
    torch.cuda.set_device(0)
    dist.init_process_group("mpigpushare", timeout=timedelta(seconds=60))
    torch.manual_seed(0)
    globals()[name]()
    dist.destroy_process_group()


def layers():
    pair = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)
    return torch.nn.Sequential(pair[0], torch.nn.ReLU(), pair[1]).cuda()


def batches(count, seed):
    return torch.randn(count, 8, WIDTH, generator=torch.Generator().manual_seed(seed)).cuda()


def assert_calls_are_in_graphs():
    assert graphs._graphs and not counters["inductor"]["cudagraph_skips"]


def ddp_step():
    """As PyTorch's notes say: DDP is made on a side stream, and has 11 steps before its capture."""
    first, data, trained = layers(), batches(16, dist.get_rank()), []
    for is_captured in (False, True):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            model, x = DistributedDataParallel(copy.deepcopy(first), bucket_cap_mb=0.5), data[0].clone()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

            def step(model=model, optimizer=optimizer, x=x):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

            for number, batch in enumerate(data):
                if is_captured and number == 11:
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                        step()
                    step = graph.replay
                x.copy_(batch)
                step()
        torch.cuda.synchronize()
        trained.append(list(model.parameters()))
    assert_calls_are_in_graphs()
    assert all(map(torch.equal, *trained)) and not trained[0][0].equal(first[0].weight)


def compare_compiled(function, data):
    plain, captured = torch.compile(function), torch.compile(function, mode="reduce-overhead")
    with torch.no_grad():
        for x in data:
            torch.compiler.cudagraph_mark_step_begin()
            assert captured(x).equal(plain(x))
    assert_calls_are_in_graphs()


def functional_collectives():
    def function(x):
        total = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        joined = functional.all_gather_tensor(total + x, 0, dist.group.WORLD)
        return functional.reduce_scatter_tensor(joined.sin(), "sum", 0, dist.group.WORLD) + 1

    compare_compiled(function, batches(6, dist.get_rank()))


def tensor_parallelism():
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    model = parallelize_module(layers(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    compare_compiled(lambda x: model(model(x)) + 1, batches(6, 0))


def generation():
    """With a static cache, transformers compiles and captures each step by itself."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))
    plan = {"model.layers.*.mlp.gate_proj": ColwiseParallel(), "model.layers.*.mlp.up_proj": ColwiseParallel()}
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    parallelize_module(model.cuda().eval(), mesh, {**plan, "model.layers.*.mlp.down_proj": RowwiseParallel()})
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    prompt = torch.arange(3, 9, device="cuda")[None]
    expected = model.generate(prompt, disable_compile=True, **options)
    assert model.generate(prompt, **options).equal(expected)
    assert_calls_are_in_graphs()
