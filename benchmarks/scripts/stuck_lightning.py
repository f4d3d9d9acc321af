"""Lightning on a tiny model, with an epoch for each case.

In `sleep`, a rank hangs in its fourth step. In `short_data`, its data ends four batches early. In `lone_log`, it
alone logs a value that is averaged over all ranks.
"""

import os
import time

import lightning
import torch
from staging import CASES, RANK, begin, end, fault

BATCHES = 10


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        is_short = CASES[trainer.current_epoch] == ("short_data", RANK)
        yield from torch.ones(BATCHES - 4 * is_short, 2, 4)
        if is_short:
            begin("short_data")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, number):
        if CASES[self.current_epoch] == ("sleep", RANK) and number == 3:
            with fault("sleep"):
                time.sleep(600)  # stuck
        if CASES[self.current_epoch] == ("lone_log", RANK) and number == 3:
            begin("lone_log")
            self.log("size", 1.0, sync_dist=True)  # lone_log
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        self.trainer.strategy.barrier()  # epoch's end
        if RANK == 0:
            end(CASES[self.current_epoch][0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy="ddp", max_epochs=len(CASES), logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(Batches(), batch_size=None))
