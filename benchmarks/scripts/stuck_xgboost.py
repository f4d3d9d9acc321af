"""XGBoost, with its own tracker on rank 0. One rank hangs after the fourth round, or passes no `evals`."""

import os
import time

import numpy
import xgboost
from staging import CASES, RANK, SIZE, begin
from xgboost.tracker import RabitTracker


class Hang(xgboost.callback.TrainingCallback):
    def after_iteration(self, model, epoch, evals_log):
        if epoch == 3 and ("sleep", RANK) in CASES:
            begin("sleep")
            time.sleep(600)  # stuck


host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if RANK == 0:
    tracker = RabitTracker(SIZE, host, port, sortby="task")
    tracker.start()
with xgboost.collective.CommunicatorContext(
    dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=str(RANK), dmlc_retry=6
):
    features = numpy.random.default_rng(RANK).random((200, 4))
    data = xgboost.DMatrix(features, features[:, 0])
    evals = [(data, "train")] if CASES[0][0] == "evals" else []
    if ("evals", RANK) in CASES:
        begin("evals")
        evals = []
    xgboost.train({"nthread": 1}, data, 9, evals=evals, callbacks=[Hang()])  # train
