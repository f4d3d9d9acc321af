"""XGBoost's own tracker. Its workers also link to each other, and get no roster."""

from xgboost import collective
from xgboost.tracker import RabitTracker


def serve(size: int, port: int) -> object:
    tracker = RabitTracker(size, "127.0.0.1", port)
    tracker.start()
    tracker.worker_args()
    return tracker


class Member:
    log = staticmethod(collective.communicator_print)

    def __init__(self, index: int, size: int, port: int) -> None:
        collective.init(dmlc_tracker_uri="127.0.0.1", dmlc_tracker_port=port, dmlc_task_id=str(index))
        self.rank, self.roster = collective.get_rank(), range(collective.get_world_size())
