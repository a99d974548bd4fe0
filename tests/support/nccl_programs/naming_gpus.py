"""Names the GPU of its local rank in each usual way."""

import io
import os
import threading

import torch

number = int(os.environ["LOCAL_RANK"])
x, saved = torch.ones(4), io.BytesIO()
torch.save(x, saved)
torch.accelerator.set_device_index(number)


def tensors(device):
    yield from (x.to(device), x.to(device, torch.float16), x.to(device=device), x.cuda(device), x.cuda(device=device))
    yield from (torch.tensor([1], device=device), torch.ones_like(x, device=device), x.new_ones(1, device=device))
    yield torch.rand(1, device=device, generator=torch.Generator(torch.device(device)))
    yield from (torch.nn.Linear(1, 1, device=device).weight, torch.nn.Linear(1, 1).to(device).weight)
    yield torch.load(io.BytesIO(saved.getvalue()), map_location=torch.device(device))
    with torch.device(device):
        yield torch.zeros(1)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield torch.zeros(1, device="cuda")
    yield torch.compile(lambda y: y.to(device) + torch.ones(4, device=device), backend="aot_eager", fullgraph=True)(x)


def check(device):
    assert {str(each.device) for each in tensors(device)} == {"cuda:0"}
    torch.cuda.synchronize(device)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)
    assert torch.cuda.current_stream(device) == torch.cuda.current_stream()
    assert torch.cuda.get_device_name(device) == torch.cuda.get_device_name()
    assert torch.cuda.max_memory_allocated(device) > 0 < torch.cuda.mem_get_info(device)[0]
    checked.append(device)


checked = []
check(f"cuda:{number}")
check(torch.device("cuda", number))
thread = threading.Thread(target=check, args=[number])
thread.start()
thread.join()
print("checked", len(checked))
