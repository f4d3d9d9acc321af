"""Boosted trees over one shard a rank: tracker run -n 2 -- python examples/train_xgboost.py"""

import hashlib

import numpy
import xgboost


def train() -> None:
    features = numpy.random.default_rng(xgboost.collective.get_rank()).normal(size=(500, 8))
    shard = xgboost.DMatrix(features, label=features[:, 0] * features[:, 1])
    model = xgboost.train({"max_depth": 4, "nthread": 1}, shard, num_boost_round=5, evals=[(shard, "train")])
    print("model", hashlib.sha256(model.save_raw()).hexdigest()[:16])


if __name__ == "__main__":
    import worker.xgboost

    with worker.xgboost.communicator():
        train()
