"""What `tracker stacks --locals` shows of a frame, and that it disturbs nothing."""

import argparse
import collections
import enum
import json
import pathlib
import sys
import threading
import weakref

import pytest

from tracker.core.diagnosis.stacks import merged_variables
from tracker_proto import limits
from tracker_proto.v1.debug_pb2 import Scope
from worker._probe import variables
from worker._probe.channel import as_json
from worker._watch import scopes

RUN = []
_METHODS = "repr str len iter getitem bool eq hash format getattribute getattr index int float instancecheck"


def _trap(name):
    def method(*arguments):
        RUN.append(name)
        raise RuntimeError(name)

    return method


def booby_trapped(base, *arguments):
    """Every way of asking it, or its class, is the user's code."""
    traps = {f"__{name}__": _trap(name) for name in _METHODS.split()} | {"items": _trap("items")}
    properties = {name: property(_trap(name)) for name in ("__class__", "__dict__", "shape")}
    meta = type("Meta", (type,), traps | {name: property(_trap(name)) for name in ("__name__", "__mro__")})
    return meta("Trap", (base,), traps | properties)(*arguments)


class Phase(enum.IntEnum):
    TRAIN = 1


def cycle():
    (loop := []).append(loop)
    return loop


def shown(**values):
    described = [(name, variables.describe(name, value, strings := []), strings) for name, value in values.items()]
    return scopes.read(json.loads(as_json([[("train.py", 3, "load", described, 0)]])))[0].text.splitlines()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: (60, 0.5, None, True), "(60, 0.5, None, True)"),
        (lambda: 10**5000, "<int of 16,610 bits>"),
        (lambda: "a\nb\x1b\ud800", r"'a\nb\x1b\ud800'"),
        (lambda: "x" * 10**6, "<str of 1,000,000 characters>"),
        (lambda: b"x" * 2048, "<2,048 bytes>"),
        (lambda: list(range(10**5)), "<list of 100,000>"),
        (lambda: {"ids": (1,), 2: set(), "deep": {"er": [1]}}, "{'ids': (1,), 2: set(), 'deep': {'er': <list of 1>}}"),
        (cycle, "[[<list of 1>]]"),
        (lambda: collections.deque([1]), "deque([1])"),
        (lambda: pathlib.Path("/data/shard-7.bin"), "Path('/data/shard-7.bin')"),
        (lambda: Phase.TRAIN, "Phase.TRAIN"),
        (lambda: argparse.Namespace(lr=0.1, _own=1, sizes=[1, 2]), "<Namespace lr=0.1 sizes=<list of 2>>"),
        (lambda: iter([1]), "<list_iterator>"),
        (lambda: booby_trapped(object), "<Trap>"),
        (lambda: booby_trapped(list, [1]), "Trap([1])"),
        (lambda: booby_trapped(dict, {"a": 1}), "Trap({'a': 1})"),
        (lambda: booby_trapped(str, "text"), "'text'"),
        (lambda: booby_trapped(int, 7), "7"),
        (lambda: [booby_trapped(float, 0.5)], "[0.5]"),
    ],
)
def test_a_value_is_described_without_the_users_code(make, text):
    value = make()
    RUN.clear()
    assert shown(value=value) == [f"value = {text}"] and not RUN


def test_a_secret_is_hidden_by_its_name_and_then_under_any_other():
    key = "sk-Zk3Qw9Lm2Xv7Bn4Rt8Yp"
    assert shown(
        password="hunter2",
        api_key=key,
        header=f"Bearer {key}",
        config={"db_password": "swordfish", "lr": 1},
        args=argparse.Namespace(hf_token="abc"),
        url="postgres://me:Xv7Bn4Rt8Yp@db/runs",
        db_url="postgres://me:hunter2@db/runs",
        pad_token="<pad>",
        key="shard-7",
    ) == [
        "password = [hidden]",
        "api_key = [hidden]",
        "header = 'Bearer [hidden]'",
        "config = {'db_password': [hidden], 'lr': 1}",
        "args = <Namespace hf_token=[hidden]>",
        "url = 'postgres://me:[hidden]@db/runs'",
        "db_url = 'postgres://me:[hidden]@db/runs'",
        "pad_token = '<pad>'",
        "key = 'shard-7'",
    ]


def read_while(work):
    """Its scopes, read from another thread while `work` waits in the function that it is given."""
    waits, may_go, results = threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: results.append(work(lambda: (waits.set(), may_go.wait()))))
    thread.start()
    waits.wait()
    threads = variables.of_threads(thread.ident)
    may_go.set()
    thread.join()
    return threads, results[0]


def test_reading_keeps_nothing_alive_and_leaves_the_scripts_own_locals_alone():
    def drops(wait):
        batch = argparse.Namespace()
        gone = weakref.ref(batch)
        wait()
        del batch
        return gone() is None

    def holds(wait, step=0):
        hparams = locals()
        step = 60
        wait()
        return step, hparams["step"], sorted(hparams)

    def holds_by_vars(wait):
        step, own = 60, None
        own = vars()
        wait()
        return step, own["step"]

    assert read_while(drops)[1] is True
    assert read_while(holds)[1] == (60, 0, ["step", "wait"])
    assert read_while(holds_by_vars)[1] == (60, 60)


def test_a_frame_loses_no_variable_while_a_profilers_callback_runs():
    def profiled(wait):
        step = 60
        sys.setprofile(lambda frame, event, argument: event == "c_call" and argument is len and wait())
        len("")
        sys.setprofile(None)
        return step

    assert read_while(profiled)[1] == 60


def test_a_crowded_stack_fits_a_message_and_keeps_the_first_and_last_variables():
    body = "".join(f"    v{number} = [['\\U0001f600' * 20] * 6] * 6\n" for number in range(200))
    namespace = {}
    exec(f"def deep(wait, depth=30):\n{body}    deep(wait, depth - 1) if depth else wait()", namespace)
    threads, _ = read_while(namespace["deep"])
    assert len(as_json(threads[:1] * 5)) < limits.PROBE_MESSAGE_BYTES / 4
    exec(f"def wide(wait, first=0):\n{body.replace('[[', '1 #')}    last = 2; wait()", namespace)
    text = next(scope.text for scope in scopes.read(read_while(namespace["wide"])[0]) if "in wide" in scope.where)
    assert text.startswith("first = 0\n") and text.endswith("last = 2\nand 162 more")


def test_what_is_not_a_probes_is_dropped():
    assert scopes.read([[["train.py", 3]]]) == scopes.read(7) == []


def test_ranks_at_one_place_show_what_differs_and_the_rarest_first():
    def of(rank):
        return [Scope(where="train.py:3 in load", text=f"lr = 0.1\nstep = {59 if rank == 5 else 60}\nrank = {rank}")]

    assert merged_variables({rank: of(rank) for rank in range(64)}).splitlines() == [
        "Variables at train.py:3 in load:",
        "  lr = 0.1",
        "  step = 59  (rank 5)",
        "  step = 60  (ranks 0-4, 6-63)",
        *(f"  rank = {rank}  (rank {rank})" for rank in range(3)),
        "  … 60 other values, which --rank shows",
        "  rank = 63  (rank 63)",
    ]
