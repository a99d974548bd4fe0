import os
import sys

import common
import pytorch_lightning as lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self, model, expected):
        super().__init__()
        self.model, self.expected = model, [expected]

    def training_step(self, batch):
        loss = common.loss(self.model, batch) + torch.zeros((), device=self.device)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=common.RATE)

    def on_train_end(self):
        common.report(self.model, self.expected[0], self.local_rank == 0)


model, rows = common.problem()
trainer = lightning.Trainer(
    devices="auto" if common.ON_GPU else int(os.environ["WORLD_SIZE"]),
    max_epochs=common.STEPS,
    default_root_dir=sys.argv[1],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Module(model, common.trained_alone(model, rows)), common.loader(rows))
