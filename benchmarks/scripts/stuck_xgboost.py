"""XGBoost, with its own tracker on rank 0. Rank 1 hangs after the fourth round."""

import os
import time

import numpy
import xgboost
from xgboost.tracker import RabitTracker


class Hang(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        if (rank, epoch) == (1, 3):
            time.sleep(600)  # stuck


rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    tracker = RabitTracker(size, host, port, sortby="task")
    tracker.start()
with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=str(rank), dmlc_retry=6
):
    features = numpy.random.default_rng(rank).random((200, 4))
    xgboost.train({"nthread": 1}, xgboost.DMatrix(features, features[:, 0]), 9, callbacks=[Hang()])
