"""XGBoost through the tracker.

with worker.xgboost.communicator():
    xgboost.train(params, data)
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from tracker_proto.v1 import tracker_pb2 as pb
from worker import _process
from worker._bootstrap import bootstrap
from worker._frameworks import needs
from worker._group import Group

with needs("xgboost"):
    from xgboost import collective

__all__ = ["communicator"]


@contextmanager
def communicator(address: str | None = None, **options: Any) -> Iterator[Group]:
    """Joins the group, or uses this thread's, and starts XGBoost's collective with the same ranks.

    The arguments are `bootstrap()`'s. `on_failure` is "exit" by default, since XGBoost waits in native code.
    """
    earlier = _process.thread_group()
    group = bootstrap(address, **{"on_failure": "exit", **options})
    with nullcontext() if group is earlier else group:
        seat = group._link.call(lambda connection, caller: connection.call("OpenXgboost", caller, pb.XgboostPass))
        assert group._link.connection is not None
        host = seat.host or group._link.connection.endpoint.host
        with collective.CommunicatorContext(
            dmlc_tracker_uri=host, dmlc_tracker_port=seat.port, dmlc_task_id=seat.task_id
        ):
            try:
                yield group
            except BaseException as error:
                if group is not earlier:
                    group._report(error)  # Before XGBoost's shutdown makes the peers fail too.
                raise
