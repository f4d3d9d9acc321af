"""Input at and past the limits. Growth is judged by steps and memory, never by time."""

import contextlib
import math
import tracemalloc

import numpy
import pytest

import worker
from support.growth import steps
from tracker import Tracker
from tracker.logs import spec
from tracker_proto import limits
from tracker_proto.addresses import parse_address, split_list
from tracker_proto.v1 import tracker_pb2 as pb
from worker import _bootstrap, _store
from worker._client import discovery
from worker._client.actions import Reply, Request, Say
from worker._client.requests import Requests
from worker._common import hostfile, hostlist

SIXTEEN_MILLION = ",".join(f"r{rack}n[1-1000000]" for rack in range(16))


@contextlib.contextmanager
def within_memory(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * limits.MIB
    finally:
        tracemalloc.stop()


# ---- Lists of hosts ----


@pytest.mark.parametrize("parse", [hostfile.parse, hostlist.expand])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("a[1-1000000] b[1-1000000]", "more than 1,000,000 hosts", id="on one line"),
        pytest.param("a[1-1000000]\nb", "more than 1,000,000 hosts", id="on two lines"),
        pytest.param("n[" + "1," * 1_000_000 + "1]", "more than 1,000,000 hosts", id="in one bracket"),
        pytest.param("a" * 1_000_000, "256 bytes", id="a long word"),
        pytest.param("a." * 500_000, "256 bytes", id="many dots"),
        pytest.param("a[1]" * 250_000, "256 bytes", id="many brackets"),
        pytest.param("a." * 125 + "[1-1000000]", "256 bytes", id="many long names"),
    ],
)
def test_too_many_hosts_are_refused_before_any_is_expanded(parse, text, words):
    with within_memory(20), pytest.raises(ValueError, match=words) as caught:
        parse(text)
    assert len(str(caught.value)) < 200


def test_a_long_user_is_not_copied_for_each_host():
    with pytest.raises(ValueError, match=r"the user .* is longer than 256 bytes"):
        hostfile.parse("u" * 257 + "@n[1-2]")


def test_a_file_may_have_as_many_hosts_as_the_limit_and_repeat_each(monkeypatch):
    monkeypatch.setattr(limits, "HOST_LIST", 3)
    assert [host[:2] for host in hostfile.parse("a\nn[1-2] slots=2\n" * 5)] == [("a", 5), ("n1", 10), ("n2", 10)]
    with pytest.raises(ValueError, match="line 4: it lists more than 3 hosts"):
        hostfile.parse("a\nb\nc\nd\n")
    assert split_list(",a,b,c,") == ["a", "b", "c"]
    with pytest.raises(ValueError, match="more than 3 entries"):
        split_list(",a,b,c,d,e")


def test_a_repeated_range_is_expanded_once():
    assert steps(lambda: hostfile.parse("n[1-1000]\n" * 100)) < 2 * steps(lambda: hostfile.parse("n[1-1000]\n"))


def test_slots_past_the_limit_are_refused_rather_than_cut_short():
    with pytest.raises(ValueError, match="at most 1,000,000, not '10000000000'"):
        hostfile.parse("a slots=10000000000")


def test_a_long_run_of_spaces_is_read():
    """If each space were tried as the start of the run, this would take hours."""
    text = "a" + " " * 2_000_000 + "b"
    assert [host.name for host in hostfile.parse(text)] == hostlist.expand(text) == split_list(text) == ["a", "b"]


def test_a_long_address_is_refused_in_a_few_words():
    for text in ("a." * 500_000, "tcp://" + "a" * 1_000_000):
        with within_memory(5), pytest.raises(ValueError, match=r"^.{,200}$"):
            parse_address(text)


@pytest.mark.parametrize("name", ["TRACKER_HOSTS", "SLURM_JOB_NODELIST", "LSB_MCPU_HOSTS", "PBS_NODEFILE"])
def test_a_variable_that_lists_too_many_hosts_is_named(monkeypatch, tmp_path, name):
    (tmp_path / "nodes").write_text(SIXTEEN_MILLION)
    monkeypatch.setenv(name, str(tmp_path / "nodes") if name == "PBS_NODEFILE" else SIXTEEN_MILLION)
    with within_memory(20), pytest.raises(worker.DiscoveryError, match=f"{name} .*more than 1,000,000 hosts"):
        discovery.locate(None, None)


def test_a_tracker_refuses_too_many_hosts():
    with within_memory(5), pytest.raises(ValueError, match=r"--hosts .*more than 1,000,000 hosts"):
        Tracker(1, hosts=SIXTEEN_MILLION)


def test_sagemakers_list_may_be_nested_to_any_depth_and_is_only_malformed(monkeypatch):
    monkeypatch.setenv("SM_HOSTS", "[" * 100_000)
    with pytest.raises(worker.DiscoveryError, match="SM_HOSTS is malformed"):
        discovery.locate(None, None)


# ---- Patterns ----


@pytest.mark.parametrize("op", ["grep", "drop", "redact"])
@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        pytest.param("a{99999999999}", "count that is too large", id="a huge count"),
        pytest.param("(" * 500 + "a" + ")" * 500, "too deeply", id="500 groups"),
        pytest.param("(?:a{1000}){1000}", "more than 200,000 parts", id="nested counts"),
        pytest.param("x|(?=(?:a{1000}){1000}?)", "more than 200,000 parts", id="within other parts"),
        pytest.param("(?:" * 18 + "a" + "b)+" * 18, "more than 200,000 parts", id="nested pluses"),
        pytest.param("(){20000}", "more than 200,000 parts", id="many groups"),
    ],
)
def test_a_pattern_that_is_too_large_is_refused_before_it_is_compiled(op, pattern, words):
    with within_memory(20), pytest.raises(ValueError, match=words):
        spec.parse(f"{op}('{pattern}')")


def test_the_patterns_of_a_pipeline_are_counted_together():
    with pytest.raises(ValueError, match="the pipeline's patterns would have more than"):
        spec.parse("grep('a{110000}') | drop('b{110000}')")


@pytest.mark.parametrize(
    ("pattern", "line"),
    [(".{65536}", "x" * 65536), ("^a{0,4000000000}$", "aa"), ("(" * 100 + "a" + ")*" * 100, "a")],
    ids=["a whole line", "a high upper count", "100 groups"],
)
def test_large_patterns_within_the_limit_work(pattern, line):
    assert spec.all_ops()["redact"](pattern).hide(line) == "[redacted]"


def test_commands_refuse_such_a_pattern_with_status_2(lab):
    pipeline = "grep('a{99999999999}')"
    commands = ("serve", "-n", 1, "--log-pipeline", pipeline), ("logs", "--file", "log", "--pipeline", pipeline)
    for process in [lab.tracker(*command) for command in commands]:
        assert process.ends(2).err.startswith("tracker: The pattern 'a{99999999999}' has a count that is too large")


# ---- Many store calls ----


def waiting_for(keys, timeout=math.inf):
    return Request(pb.Up(call=pb.StoreCall(op=pb.StoreCall.WAIT, keys=keys)), None, timeout)


def tick_until(requests, end):
    while requests.due < end:
        requests.tick(requests.due)


def test_the_deadlines_of_many_waits_take_steps_in_proportion():
    def time_out(count):
        requests = Requests(actions := [])
        for number in range(count):
            requests.ask(waiting_for(["key"], 5), number / 1000, None)
        taken = steps(lambda: tick_until(requests, math.inf))
        assert [type(action.answer) for action in actions] == [worker.WaitTimeout] * count
        return taken

    assert time_out(400) < 2.2 * time_out(200)


def test_many_threads_that_wait_are_mentioned_once_for_each_reminder():
    requests = Requests(actions := [])
    for number in range(100):
        requests.ask(waiting_for(["key"]), number / 1000, None)
    tick_until(requests, 130)
    assert [action.text.partition(";")[0][-5:] for action in actions if isinstance(action, Say)] == ["1 min", "2 min"]


def test_answered_calls_leave_nothing_behind():
    requests = Requests(actions := [])
    requests.ask(waiting_for(["never"], 5), 0, None)
    with within_memory(0.1):
        for id_ in range(2, 5000):
            requests.ask(waiting_for(["key"]), 0, None)
            requests.hear_reply(pb.Down(reply=pb.StoreReply(id=id_)))
            actions.clear()
    tick_until(requests, 10)
    assert [action.answer.missing for action in actions if isinstance(action, Reply)] == [["never"]]


def test_a_timeout_lists_a_thousand_keys():
    keys = [str(number) for number in range(5000)]
    requests = Requests(actions := [])
    requests.ask(waiting_for(keys, 1), 0, None)
    tick_until(requests, math.inf)
    assert actions[0].answer.missing == keys[:1000]


# ---- Whole numbers ----


@pytest.mark.parametrize("too_many", [1, 2**40, 10**5000], ids=["by one", "by 40 bits", "by 5,000 digits"])
@pytest.mark.parametrize(
    ("name", "least", "most"), [("world_size", 1, 1_000_000), ("rank", 0, 999_999), ("peer_port", 0, 65535)]
)
def test_bootstrap_gives_a_numbers_true_bounds(name, least, most, too_many):
    for value in (most + too_many, least - too_many):
        with pytest.raises(worker.Rejected if name == "rank" else ValueError, match=f"{name} .* {least} to {most:,},"):
            worker.bootstrap(**{name: value})


def test_the_bounds_themselves_fit_the_protocol():
    join = _bootstrap._request(numpy.int64(999_999), 1_000_000, 65535)
    assert (join.rank, join.world_size, join.port) == (999_999, 1_000_000, 65535)
    assert pb.Assignment(max_restarts=2**32 - 1).max_restarts
    assert [pb.StoreCall(amount=_store._amount(one)).amount for one in (-(2**63), 2**63 - 1)] == [-(2**63), 2**63 - 1]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("n_workers", 1_000_000),
        ("min_workers", 2),
        ("spares", 1_000_000),
        ("max_restarts", 2**32 - 1),
        ("exclude_after", 2**32 - 1),
        ("http_port", 65535),
        ("xgboost_port", 65535),
        ("address_file_mode", 0o777),
    ],
)
def test_a_tracker_gives_a_numbers_true_bounds(name, most):
    Tracker(**{"n_workers": 2, name: most})
    for value in (most + 1, 2**40, -1, 1.5):
        with pytest.raises(ValueError, match=f"whole number from [01] to {most:,}, not {value}"):
            Tracker(**{"n_workers": 2, name: value})


def test_an_amount_to_add_has_64_bits():
    store = _store.Store(None, None)
    for amount in (2**63, -(2**63) - 1):
        with pytest.raises(ValueError, match="to 9,223,372,036,854,775,807, not"):
            store.add("n", amount)
    with pytest.raises(TypeError, match="must be an int, not float"):
        store.add("n", 1.5)


def test_a_schedulers_world_size_past_the_limit_is_named(monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", str(2**40))
    with pytest.raises(worker.DiscoveryError, match=r"PMI_SIZE .* the limit is 1,000,000"):
        discovery.identity()
