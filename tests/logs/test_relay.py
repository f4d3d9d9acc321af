import threading
from unittest.mock import Mock

import pytest

from support.lab import PATIENCE
from tracker.logs import parse
from tracker.logs.batch import Sender
from tracker.logs.pipeline import Flow
from tracker.logs.relay import Outlets, Relay
from tracker.state.journal import JournalLost
from tracker_proto.v1 import tracker_pb2 as pb


def test_a_relay_that_wakes_after_its_term_acknowledges_and_journals_nothing():
    sink, journal = threading.Barrier(2, timeout=PATIENCE), Mock()
    screen = Mock(show=lambda lines: (sink.wait(), sink.wait()))
    relay = Relay(Flow(parse(""), print), Outlets(screen), journal, {})
    batch = pb.LogBatch(number=1, messages=["late"], times=[0], levels=b"\1")
    written = relay.submit(Sender("member", range(1), "host"), batch)
    sink.wait()
    relay.abandon()
    sink.wait()
    with pytest.raises(JournalLost):
        written.result(PATIENCE)
    relay.finished.result(PATIENCE)
    journal.commit.assert_not_called()
