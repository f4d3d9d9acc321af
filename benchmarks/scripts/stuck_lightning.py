"""Lightning on a tiny model. Rank 1 hangs in its fourth step."""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        if (self.global_rank, number) == (1, 3):
            time.sleep(600)  # stuck
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy="ddp", max_epochs=1, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(600, 4), batch_size=2))
