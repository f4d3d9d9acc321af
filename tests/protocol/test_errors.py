import pickle

import pytest

import worker


@pytest.mark.parametrize(
    "error",
    [
        worker.AddressFileEmpty("text"),
        worker.AddressFileUnreadable("text"),
        worker.TrackerUnreachable("text"),
        worker.TrackerLost("text"),
        worker.JoinTimeout("text", ["n1"]),
        worker.WaitTimeout("text", [1]),
        worker.Rejected("text", "full"),
        worker.PeerFailed("text", 2, "host", "cause", "traceback", True),
        worker.PeerLeft("text", 3),
    ],
)
def test_errors_can_be_pickled(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, worker.TrackerError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), "text", vars(error))
