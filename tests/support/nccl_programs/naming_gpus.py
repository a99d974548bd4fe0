"""Names the GPU of its local rank in each usual way, and prints those that do not lead to GPU 0."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import torch

number = int(os.environ["LOCAL_RANK"])
x, saved = torch.ones(4), io.BytesIO()
torch.save(x, saved)
torch.accelerator.set_device_index(number)


def within(context):
    with context:
        return torch.zeros(1) if isinstance(context, torch.device) else torch.zeros(1, device="cuda")


def after_queries(device):
    torch.cuda.synchronize(device)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    assert torch.cuda.current_stream(device) == torch.cuda.current_stream()
    assert torch.cuda.get_device_name(device) == torch.cuda.get_device_name()
    assert min(torch.cuda.max_memory_allocated(device), *torch.cuda.mem_get_info(device)) > 0
    return x.cuda()


@torch.compile(backend="aot_eager", fullgraph=True)
def compiled(y, device):
    return y.to(device) + torch.ones(4, device=device)


WAYS = {
    "to": lambda device: x.to(device) + x.to(device, torch.float16) + x.to(device=device),
    "cuda": lambda device: x.cuda(device) + x.cuda(device=device),
    "factory": lambda device: torch.tensor([1], device=device) + torch.ones_like(x, device=device),
    "new": lambda device: x.new_ones(1, device=device),
    "module": lambda device: torch.nn.Linear(1, 1, device=device).bias + torch.nn.Linear(1, 1).to(device).bias,
    "generator": lambda device: torch.rand(1, device=device, generator=torch.Generator(torch.device(device))),
    "load": lambda device: torch.load(io.BytesIO(saved.getvalue()), map_location=torch.device(device)),
    "default": lambda device: within(torch.device(device)),
    "current": lambda device: within(torch.cuda.device(device)),
    "stream": lambda device: within(torch.cuda.stream(torch.cuda.Stream(device))),
    "queries": after_queries,
    "compiled": lambda device: compiled(x, device),
}

with ThreadPoolExecutor(1) as other_thread:
    for name, way in WAYS.items():
        for device in (number, f"cuda:{number}", torch.device("cuda", number)):
            made = other_thread.submit(way, device)
            if made.exception() or made.result().device != torch.device("cuda", 0):
                print(name, repr(device), repr(made.exception() or made.result().device)[:200])
print("done")
