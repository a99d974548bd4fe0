import common
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=not common.ON_GPU)
model, rows = common.problem()
expected = common.trained_alone(model, rows)
optimizer = torch.optim.SGD(model.parameters(), lr=common.RATE)
model, optimizer, loader = accelerator.prepare(model, optimizer, common.loader(rows))
for _ in range(common.STEPS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(common.loss(model, batch))
        optimizer.step()
assert len(accelerator.gather(batch)) == common.ROWS
accelerator.wait_for_everyone()
common.report(model, expected, accelerator.is_local_main_process)
accelerator.end_training()
