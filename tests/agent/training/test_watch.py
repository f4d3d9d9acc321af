"""What a probe says of its training may be anything."""

import pytest

from tracker.agent.machine.gpu_watch import GpuUse
from tracker.agent.training import cores
from tracker.agent.training.gpus import GpuMemory, check_placement
from tracker.config import Config
from tracker.options import Options
from worker._watch.training import AllocatorReading, SeatTraining, Sight


@pytest.mark.parametrize(
    "wrong",
    [
        *({"steps": value} for value in (-1, 2**70, "many", [1], {"a": 1})),
        *({"replicas": value} for value in (3, [3], [{"where": []}], [{"where": [1, 2]}], {"model": "Net"})),
        *({"loader": value} for value in (3, {"glances": "x"}, {"loading": 9}, {"loading": 9, "lines": [3]})),
        {"memory": [1]},
    ],
    ids=repr,
)
def test_a_wrong_message_is_dropped_whole(wrong):
    seat = SeatTraining(0, 5)
    seat.hear(Sight(0, {"training": {"steps": 3}}, [], [], []), 0)
    seat.hear(Sight(0, {"training": {"steps": 4, **wrong}}, [], [], []), 1)
    assert seat.news(4, is_ending=False) is None
    assert seat.news(5, is_ending=False).steps == 3


def test_the_tracker_hears_at_once_that_a_long_rendezvous_is_over():
    seat = SeatTraining(0, 5)
    seat.hear(Sight(0, {"meeting": {"port": 1}}, [("train.py", 3, "main")], [], []), 0)
    assert seat.news(5, is_ending=False).meeting.seconds == 5
    seat.hear(Sight(0, {"training": {"steps": 1}}, [], [], []), 6)
    assert not seat.news(6, is_ending=False).HasField("meeting")


@pytest.mark.parametrize(
    ("launcher", "busy", "says"),
    [
        (1, [{0}] * 4, "--cpus-per-task"),
        (8, [{0}] * 4, "their affinity"),
        (8, [{0}, {1}, {2}, {3}], None),
        (8, [{0, 1, 2, 3}] * 8 + [{4, 5, 6, 7}] * 8, None),
    ],
    ids=["a small allocation", "an inherited core", "a core each", "all cores are in use"],
)
def test_a_crowd_on_some_cores_matters_only_while_others_are_free(launcher, busy, says):
    watch, placement = cores.Cores("n1"), cores.Placement(8, launcher, dict(enumerate(map(frozenset, busy))))
    for _ in range(4):
        watch.hear(placement, dict.fromkeys(placement.busy, 0))
    assert says in watch.check().text if says else not watch.check()


@pytest.mark.parametrize(
    ("held", "says"),
    [
        ([{0: 9, 1: 9}, {2: 9}, {}], "probably by mistake"),
        ([{0: 9, 1: 9}, {None: 9}], None),
        ([{0: 9, 1: 1, 2: 1}, {0: 1, 1: 9, 2: 1}, {0: 1, 1: 1, 2: 9}], None),
        ([{0: 9}, {0: 8}, {1: 9}, {1: 8}], None),
    ],
    ids=["some share", "the other is taken", "all are on all", "two GPUs each"],
)
def test_ranks_may_share_or_spread_on_purpose(held, says):
    gpus = [
        GpuUse(number, 90, 0, len(own), {rank: size for rank, size in own.items() if rank is not None})
        for number, own in enumerate(held)
    ]
    warning = check_placement(gpus, "n1")
    assert says in warning.text and warning.is_guess if says else not warning


@pytest.mark.parametrize(
    ("gigabytes", "is_told"),
    [(lambda at: 30 + at / 10, True), (lambda at: 38 + at % 10 / 2, False)],
    ids=["a leak", "batches that grow and shrink"],
)
def test_only_lasting_growth_fills_a_gpu(gigabytes, is_told):
    watch, gpu = GpuMemory(0, "n1", 60), GpuUse(0, 90, 0, 1, {})
    sizes = [int(gigabytes(at) * 1e9) for at in range(145)]
    warnings = [
        watch.check(AllocatorReading(size, size + 35 * 10**9, 80 * 10**9), gpu, at) for at, size in enumerate(sizes)
    ]
    assert any(warnings) == is_told


def test_stop_on_takes_kinds_as_people_type_them():
    assert Config(Options(1, stop_on=["NaN, same-data ", "cores"])).rules.stop_on == {"nan", "same_data", "cores"}


@pytest.mark.parametrize(
    ("options", "says"),
    [({"stop_on": "nans"}, "no kind 'nans'"), ({"stop_on": "world", "slow_window": 0}, "turns off")],
)
def test_stop_on_refuses_what_could_never_stop_a_job(options, says):
    with pytest.raises(ValueError, match=says):
        Config(Options(1, **options))
