"""Pipelines on gloo, with a stage on each rank, that go wrong on request.

faulty_pipeline.py CASE:RANK ...
"""

import time

import torch
import torch.distributed as dist
from staging import LONG, RANK, SIZE, begin, fault, play
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

MICROBATCHES, WIDTH = 4, 8
IS_FIRST, IS_LAST = RANK == 0, RANK == SIZE - 1


class Stage(torch.nn.Linear):
    is_stuck, seconds = False, 0.0

    def forward(self, values):
        if self.is_stuck:
            self.is_stuck = False
            with fault("stage"):
                time.sleep(600)  # stage
        time.sleep(self.seconds)
        return super().forward(values)


def step():
    batch = torch.ones(MICROBATCHES, WIDTH)
    schedule.step(*([batch] if IS_FIRST else []), target=batch if IS_LAST else None)


def flows(culprit):
    """A healthy pipeline, in which most stages wait most of the time, and no collective runs."""
    begin("flows")
    layer.seconds = 0.2 if culprit == RANK else 0.02
    for _ in range(int(LONG)):
        step()
    layer.seconds = 0.0


def stage(culprit):
    layer.is_stuck = culprit == RANK


def transfer(operation, peer):
    for work in dist.batch_isend_irecv([dist.P2POp(operation, torch.ones(WIDTH), peer)]):
        work.wait()  # transfer


def skipped_send(culprit):
    """A schedule written by hand. The culprit waits for the gradient of an activation that it never sent."""
    for number in range(5):
        if not IS_FIRST:
            transfer(dist.irecv, RANK - 1)
        if not IS_LAST:
            if (culprit, number) == (RANK, 3):
                begin("skipped_send")
            else:
                transfer(dist.isend, RANK + 1)
            transfer(dist.irecv, RANK + 1)
        if not IS_FIRST:
            transfer(dist.isend, RANK - 1)


dist.init_process_group("gloo")
layer = Stage(WIDTH, WIDTH)
own_stage = PipelineStage(layer, RANK, SIZE, torch.device("cpu"))
schedule = Schedule1F1B(own_stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
play(globals(), step)
dist.destroy_process_group()
