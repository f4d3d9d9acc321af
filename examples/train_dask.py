"""XGBoost on Dask, with our RabitTracker. Dask makes its tracker on the scheduler, so that is where it is replaced."""

import dask.array
import xgboost.dask
from dask.distributed import Client, LocalCluster


def use_our_tracker():
    import xgboost.dask

    from tracker.xgboost import RabitTracker

    xgboost.dask.RabitTracker = RabitTracker
    return xgboost.dask.RabitTracker.__module__


if __name__ == "__main__":
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        print(client.run_on_scheduler(use_our_tracker))
        features = dask.array.random.default_rng(0).normal(size=(1000, 4), chunks=(250, 4))
        data = xgboost.dask.DaskDMatrix(client, features, features.sum(axis=1))
        model = xgboost.dask.train(client, {"max_depth": 3}, data, 5, evals=[(data, "train")])["booster"]
        print(model.num_boosted_rounds(), "trees")
