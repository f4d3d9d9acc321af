import datetime

import pytest

from support.lab import form
from tracker import Tracker


def test_every_wait_of_the_store_that_runs_out_has_tcpstores_words():
    dist = pytest.importorskip("torch.distributed")
    from worker.torch import Store

    with Tracker(1, host="127.0.0.1") as tracker:
        tracker.run()
        for store in (dist.TCPStore("127.0.0.1", 0, 1, True), Store(*form(tracker, 1))):
            store.set_timeout(datetime.timedelta(milliseconds=50))
            for wait, key in ((store.get, "k"), (store.wait, ["k"]), (store.queue_pop, "k")):
                with pytest.raises(dist.DistStoreError, match="wait timeout after"):
                    wait(key)
