import os

import common
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

rank, size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
model, rows = common.problem()
expected = common.trained_alone(model, rows)
mesh = init_device_mesh("cuda", (size,))  # which chooses the GPU and the backend
mine = rows[rank::size].cuda(local_rank)

common.train(fully_shard(model, mesh=mesh), mine)
for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
    torch.testing.assert_close(ours.full_tensor().cpu(), theirs)

model = common.train(FullyShardedDataParallel(common.problem()[0], device_id=local_rank, use_orig_params=True), mine)
with FullyShardedDataParallel.summon_full_params(model):
    common.report(model, expected, local_rank == 0)
dist.destroy_process_group()
