"""The transformers Trainer on a tiny model. One rank's data hangs at the fourth step.

In the case `worker`, a DataLoader's worker reads it.
"""

import itertools
import time

import torch
from staging import CASES, RANK, begin
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

((name, culprit),) = CASES


class Tokens(torch.utils.data.Dataset):
    reads = itertools.count()

    def __len__(self):
        return 600

    def __getitem__(self, index):
        if next(self.reads) == 8 and culprit == RANK:
            begin(name)
            time.sleep(600)  # stuck
        return {"input_ids": torch.arange(8), "labels": torch.arange(8)}


model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, report_to=[])
arguments.dataloader_num_workers = 1 if name == "worker" else 0
Trainer(model, arguments, train_dataset=Tokens()).train()
