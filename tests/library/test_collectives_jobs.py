import numpy
import pytest

import worker
from support.lab import PATIENCE, eventually, form, in_threads, together
from tracker_proto import limits
from worker._client import stream as _stream
from worker._common import console


@pytest.fixture
def groups(embed):
    return form(embed(3), 3, lambda rank: {"rank": rank})


def test_values_are_bytes_or_json(groups):
    values = [b"\x00raw", {"nested": [1, None, "é"]}, numpy.float32(0.5)]
    assert together(groups, lambda group: group.allgather(values[group.rank])) == [values] * 3
    assert together(groups, lambda group: group.broadcast(group.rank * 10, root=2)) == [20] * 3
    with pytest.raises(TypeError, match="bytes or JSON"):
        groups[0].allgather({1, 2})


def test_a_barrier_timeout_names_the_absent_and_may_be_retried(groups):
    with pytest.raises(worker.WaitTimeout, match=r"Absent: ranks 1-2.*Last to arrive: rank 0") as caught:
        groups[0].barrier("epoch", timeout=0.1)
    assert caught.value.missing == [1, 2]
    assert together(groups, lambda group: group.barrier("epoch")) == [None] * 3


def test_a_mismatch_raises_on_every_rank(groups):
    calls = in_threads(3, lambda rank: groups[rank].barrier("save" if rank else "load"))
    assert all("do not match" in str(call.exception(PATIENCE)) for call in calls)
    assert together(groups, lambda group: group.allgather(group.rank)) == [[0, 1, 2]] * 3


def test_nobody_waits_for_a_rank_that_has_left(groups):
    waiting = in_threads(1, lambda _: groups[0].barrier())[0]
    groups[2].close()
    assert (type(waiting.exception(PATIENCE)), waiting.exception().rank) == (worker.PeerLeft, 2)
    with pytest.raises(worker.TrackerError, match="has left its group"):
        groups[2].barrier()


def test_the_store(groups):
    ours, theirs = groups[0].store, groups[1].store
    waiting = in_threads(1, lambda _: (theirs.wait(["a", "b"]), theirs.get("a")))[0]
    ours.set("a", b"\xff")
    assert [ours.compare_set("b", b"", b"1"), ours.compare_set("b", b"0", b"2"), ours.add("b", -3)] == [b"1", b"1", -2]
    assert waiting.result(PATIENCE) == (None, b"\xff")
    with pytest.raises(ValueError, match="not a whole number"):
        ours.add("a", 1)
    assert [ours.delete("a"), ours.delete("a")] == [True, False]
    with pytest.raises(worker.WaitTimeout, match="'a'"):
        ours.get("a", timeout=0.1)


def test_many_threads_share_a_group(groups):
    totals = together(groups * 4, lambda group: [group.store.add("n", 1) for _ in range(50)])
    assert sorted(total for some in totals for total in some) == list(range(1, 601))


def test_every_wait_ends_at_a_failure(groups):
    waits = [lambda: groups[0].barrier(), lambda: groups[1].store.get("never")]
    waiting = in_threads(2, lambda index: waits[index]())
    with pytest.raises(KeyError), groups[2]:
        raise KeyError("boom")
    assert [(wait.exception(PATIENCE).rank, wait.exception().cause) for wait in waiting] == [
        (2, "KeyError: 'boom'")
    ] * 2


def test_large_values_pass_and_oversized_ones_are_refused(groups):
    large = bytes(limits.VALUE_BYTES)
    assert together(groups, lambda group: group.broadcast(large) == large) == [True] * 3
    with pytest.raises(ValueError, match="over the limit of 8 MiB"):
        groups[0].store.set("key", large + b"1")
    with pytest.raises(ValueError, match="8,388,609 bytes is over"):
        groups[0].allgather(large + b"1")
    assert (
        together(groups, lambda group: group.allgather(large if group.rank else b"") == [b"", large, large])
        == [True] * 3
    )
    with pytest.raises(ValueError, match="store key of 5,000 bytes"):
        groups[0].store.set("k" * 5000, b"")
    gathering = in_threads(3, lambda rank: groups[rank].allgather(large))
    assert all("total over 16 MiB" in str(one.exception(PATIENCE)) for one in gathering)
    assert together(groups, lambda group: group.barrier()) == [None] * 3


def test_grpcios_public_api_stands_in_where_its_lower_layer_does_not_fit(embed, monkeypatch):
    monkeypatch.delenv("TRACKER_PUBLIC_GRPC", raising=False)
    assert isinstance(form(embed(1), 1)[0]._link.connection._stream, _stream._Direct)
    monkeypatch.setattr(_stream._Direct, "__init__", lambda self: None)
    tracker = embed(2)
    groups = form(tracker, 2)
    assert isinstance(groups[0]._link.connection._stream, _stream._Public)
    assert together(groups, lambda group: group.allgather(group.rank)) == [[0, 1]] * 2
    together(groups, worker.Group.close)
    tracker.done.result(PATIENCE)


def test_closing_ends_every_threads_wait_and_later_lines_go_to_stderr(groups, capsys):
    waiting = in_threads(3, lambda _: groups[0].barrier())
    eventually(lambda: groups[0]._link.session._requests._collective)
    groups[0].close()
    assert all(isinstance(wait.exception(PATIENCE), worker.TrackerError) for wait in waiting)
    groups[0]._link.outbox.put("raced with close", 1, "")
    console.drain()
    assert "[rank 0] raced with close" in capsys.readouterr().err


def test_after_a_failure_every_collective_raises_that_failure(groups):
    with pytest.raises(KeyError), groups[2]:
        raise KeyError
    for call in (lambda: groups[0].allgather(1), groups[0].barrier, lambda: groups[0].allgather(2)):
        with pytest.raises(worker.PeerFailed):
            call()
