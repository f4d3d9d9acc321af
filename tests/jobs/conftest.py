import contextlib

import pytest

from tracker import Tracker


@pytest.fixture
def embed():
    """Starts a tracker on loopback in this process. Its records collect in `.records`."""
    with contextlib.ExitStack() as trackers:

        def start(size, **options):
            records = []
            tracker = Tracker(size, **{"host": "127.0.0.1", "on_log": records.append, **options})
            trackers.callback(tracker._stop, "by the test", hurry=True)
            tracker.records, tracker.done = records, tracker.run()
            tracker.wait_until_ready()
            return tracker

        yield start
