import os

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
model, rows = common.problem()
expected = common.trained_alone(model, rows)
if common.ON_GPU:
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl", device_id=device)
    model = DistributedDataParallel(model.to(local_rank), device_ids=[local_rank], output_device=local_rank)
    dist.barrier(device_ids=[local_rank])
else:
    device = torch.device("cpu")
    dist.init_process_group("nccl")
    model = DistributedDataParallel(model)
common.train(model, rows[rank::size].to(device))

for backend in (None, "nccl", "cpu:gloo,cuda:nccl"):
    group = dist.new_group(backend=backend)
    count = torch.ones(1, device=device)
    dist.all_reduce(count, group=group)
    assert (count.item(), group.name()) == (size, dist.group.WORLD.name())
    assert dist.get_backend(group) == (backend or "nccl")
assert dist.new_group(backend="gloo").name() == "gloo"

common.report(model, expected, local_rank == 0)
dist.destroy_process_group()
