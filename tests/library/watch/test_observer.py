"""From a seat's samples, usage and lines to its state."""

import os
import socket

import pytest

from support.lab import ROOT
from worker._common import consequences, tcp
from worker._common.procfs import Usage
from worker._watch import spending
from worker._watch.observer import Observer
from worker._watch.samples import Sample, Spot
from worker._watch.state import NOT_KNOWN, Place, RankState, RecordedCall, RunState, Sign, Wait

TRAIN, SAVE = [("train.py", 9, "main")], [("train.py", 3, "save"), ("train.py", 9, "main")]
JOINING = [("/lib/python3.11/threading.py", 1, "join"), *TRAIN]
WATCHDOG = (ROOT / "tests/fixtures/gpu-logs/watchdog-timeout.txt").read_text().splitlines()


class Seat:
    """It has stood on one line since time 0, unless the words of `live` say otherwise."""

    def __init__(self):
        self.observer, self.now, self.changes = Observer(0, 1, 5, 0), 0, []
        self._cpu = self._io = self._carried = 0

    def live(self, seconds, cpu=0, io=0, printed=0, carried=0, connection=7, reads_traffic=True, pipe=False, **message):
        for _ in range(seconds):
            now = self.now = self.now + 1
            self._cpu, self._io, self._carried = self._cpu + cpu, self._io + io, self._carried + carried
            ages = dict.fromkeys(("still", "in_place", "turned", "idle", "standing", "asleep"), now)
            fields = {key: value(now) if callable(value) else value for key, value in message.items()}
            self.observer.hear(Sample.read({"stack": TRAIN, **ages, **fields}, [], now), now)
            if printed:
                self.observer.printed(printed, "", now)
            self.observer.use({1: Usage("S", self._cpu, self._io, pipe)}, now)
            if reads_traffic:
                self.observer.use_network({connection: self._carried}, now)
            self.changes += filter(None, [self.observer.change(now)])
        return self

    @property
    def state(self):
        return self.observer.state(self.now)

    @property
    def signs(self):
        return {sign.name for sign, at in self.state.last.items() if at >= self.now}


@pytest.mark.parametrize(
    ("use", "signs"),
    [
        ({}, set()),
        ({"cpu": 1}, {"CPU"}),
        ({"cpu": 1, "stack": JOINING}, {"CPU", "HELPER"}),
        ({"cpu": 1, "pipe": True}, {"CPU", "HELPER"}),
        ({"pipe": True}, set()),
        ({"io": 40_000}, {"DATA"}),
        ({"io": 40_000, "printed": 40_000}, {"OUTPUT"}),
        ({"carried": 40_000}, {"DATA"}),
        ({"carried": 100, "asleep": 0}, {"TRAFFIC"}),
        ({"carried": 100, "asleep": 0, "idle": 0}, {"SPIN"}),  # torch's heartbeats, beside a spin.
        ({"carried": 1000}, set()),  # Another thread's.
        ({"carried": 1000, "stack": JOINING}, {"TRAFFIC"}),
        ({"io": 1000, "asleep": 0}, {"TRAFFIC"}),
        ({"connection": 8, "asleep": 0}, {"TRAFFIC"}),
    ],
)
def test_each_use_of_the_machine_is_its_own_sign(use, signs):
    assert Seat().live(5).live(1, **use).signs == signs


def test_a_rank_whose_traffic_has_been_read_only_once_is_not_known_to_be_idle():
    seat = Seat().live(1).live(9, carried=100_000, reads_traffic=False)
    assert seat.state.last[Sign.CPU] == NOT_KNOWN
    assert seat.live(1).signs == {"DATA"}


def test_a_rank_that_keeps_moving_or_keeps_still_has_nothing_to_tell():
    moving = Seat().live(60, still=0, standing=0, counts=lambda now: {"0": now}, stack=lambda now: [("a.py", now, "f")])
    assert [dict(one.ages) for one in moving.changes] == [{}]
    still = Seat().live(10)
    assert len(still.changes) == len(still.live(60).changes)
    assert still.changes[-1].ages[Sign.ADVANCED.value] >= 5


def test_a_sign_that_came_and_went_between_two_checks_is_told():
    seat = Seat().live(20)
    assert seat.live(1, still=6).changes[-1].ages[Sign.ADVANCED.value] == 6


def test_a_rising_counter_is_an_advance():
    seat = Seat().live(9)
    seat.observer.rose_at = 9
    assert seat.signs == {"ADVANCED"}


def test_a_pause_that_has_ended_is_remembered_for_its_own_place():
    seat = Seat().live(30).live(1, still=0, in_place=0)
    assert seat.state.place.usual_seconds == 31
    assert seat.live(1, stack=SAVE).state.place.usual_seconds == 0


@pytest.mark.parametrize(
    ("after_the_signal", "is_lifeless"),
    [
        ({}, True),
        ({"cpu": 1, "idle": 0, "standing": 0}, True),  # It spins where it was, so its handler has not run.
        ({"cpu": 1, "idle": 0, "standing": 0, "asleep": 0, "carried": 100}, True),
        ({"cpu": 1, "wait": lambda now: {"op": "all_reduce", "age": now}, "in_place": 0}, True),
        ({"cpu": 1, "stack": SAVE, "in_place": lambda now: now - 21}, False),
        ({"cpu": 1, "is_leaving": True}, False),
        ({"io": 100_000}, False),
        ({"printed": 10}, False),
    ],
)
def test_a_spin_under_the_stack_from_before_the_signal_is_no_sign_of_life(after_the_signal, is_lifeless):
    seat = Seat().live(20).live(12, **after_the_signal)
    assert (seat.observer.lifeless_for(seat.now, signalled_at=20) >= 10) is is_lifeless


def printed_by(rank):
    return [line.removeprefix(f"{rank}| ") for line in WATCHDOG if line.startswith(f"{rank}| ")]


@pytest.mark.parametrize(("rank", "since"), [(0, 30 - 20.05), (1, NOT_KNOWN)])
def test_the_watchdogs_first_line_dates_the_wait_until_the_rank_goes_on(rank, since):
    seat = Seat().live(30, counts={"0": 26})
    seat.observer.read_lines([(line, 0) for line in printed_by(rank)[:4]], 30)
    assert seat.state.timed_out_since == since
    assert seat.live(9, counts={"0": 99}, still=0).state.timed_out_since == NOT_KNOWN


def test_all_that_the_absent_rank_prints_after_a_timeout_is_about_its_peer():
    assert list(map(consequences.is_about_a_peer, printed_by(1))) == [True] * 3
    assert not consequences.is_about_a_peer(printed_by(0)[0])


def test_a_slow_loader_is_known_by_the_line_of_its_dataset():
    waiting = Spot(tuple(TRAIN), ("/site-packages/torch/utils/data/dataloader.py", 1, "_try_get_data"), "")
    forked = [("/lib/python3.11/multiprocessing/process.py", 1, "run"), *TRAIN]
    workers = [Sample([("data.py", 7, "__getitem__"), *forked]), Sample(forked), Sample(forked)]
    window = spending.Window(60, 0)
    window.hear(Sample(glances=spending.into_loader([(waiting, 10)], workers)), 1)
    assert [place.where for place in window.pace(0).places] == ["data.py:7 in __getitem__, within a DataLoader"]


def test_a_state_is_the_same_at_the_tracker():
    wait = Wait("recv", 3, "g", (range(0, 8, 2),), 4, "[2]", (1,), (2,), is_on_gpu=True, has_started=False)
    place = Place("a.py:1", "b.py:2", "lock", True, "barrier", 4, "send")
    calls = (RecordedCall("barrier", "g", 3),)
    state = RankState(RunState.STOPPED, place, wait, {Sign.CPU: 2}, {"g": 4}, ("g",), True, calls, "V", 1, True, True)
    assert RankState.decode(state.encode(10), 10) == state


@pytest.mark.parametrize("is_half_closed", [False, True])
def test_the_bytes_of_a_connection_are_found_by_its_process(is_half_closed):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(bytes(5000))
        if is_half_closed:
            client.shutdown(socket.SHUT_WR)
        with server.accept()[0] as accepted:
            accepted.recv(5000 + is_half_closed, socket.MSG_WAITALL)
            inode = os.fstat(accepted.fileno()).st_ino
            assert inode in tcp.sockets_of([os.getpid()]) and tcp.bytes_by_socket()[inode] == 5000 + is_half_closed
