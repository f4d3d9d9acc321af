"""The parts of `tracker.launch` that need no process."""

import inspect
import io
import linecache
import re
import threading

import pytest

import tracker
from tracker.cli import called
from tracker.cli.run import run
from tracker.launching import parcels, pickling
from tracker.launching.parcels import Kind, Piece


def encoded(rank, data):
    return [piece.encode() for piece in parcels.split(Kind.RETURNED, rank, io.BytesIO(data))]


def test_parcels_pass_each_other_and_a_shells_lines():
    large, (small, end) = encoded(0, b"\n" * (2**20 + 1)), encoded(1, b"tracker-parcel returned 5 0 0\n")
    stream = b"".join([b"Welcome\n", large[0], b"no line end", small, large[1], end, large[2]])
    read = list(parcels.read(io.BytesIO(stream)))
    assert [one for one in read if isinstance(one, str)] == ["Welcome", "no line end"]
    assert [(one.rank, len(one.data)) for one in read if isinstance(one, Piece)] == [
        (0, 2**20),
        (1, 30),
        (0, 1),
        (1, 0),
        (0, 0),
    ]


@pytest.mark.parametrize("harm", [lambda data: data.replace(b"value", b"vXlue"), lambda data: data[:-32]])
def test_a_damaged_parcel_never_ends(harm):
    read = list(parcels.read(io.BytesIO(harm(b"".join(encoded(0, b"a value"))))))
    assert not [one for one in read if isinstance(one, Piece)]


def test_a_cells_function_keeps_its_file_and_its_text(monkeypatch):
    text, cell = "def train():\n    return 1\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 3>", (len(text), None, text.splitlines(True), "<cell 3>"))
    exec(compile(text, "<cell 3>", "exec"), cell)
    pickling.dump_call(pickling.Call(cell["train"], (), {}), file := io.BytesIO())
    del linecache.cache["<cell 3>"]
    call, _ = pickling.load_call(io.BytesIO(file.getvalue()))
    assert (call.function.__code__.co_filename, inspect.getsource(call.function)) == ("<cell 3>", text)


class Diverged(Exception):
    def __init__(self, step, loss, extra=None):
        super().__init__(f"{loss} at step {step}")
        self.step, self.extra = step, extra


class Prefixed(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (FileNotFoundError(2, "No such file", "a.pt"), FileNotFoundError, "[Errno 2] No such file: 'a.pt'"),
        (Diverged(3, "nan"), Diverged, "nan at step 3"),
        (Diverged(3, "nan", threading.Lock()), Diverged, "nan at step 3"),
        (Prefixed("shard"), Prefixed, "bad shard"),
        (KeyError(threading.Lock()), RuntimeError, "KeyError: <unlocked"),
    ],
)
def test_an_exception_comes_back_with_its_words(error, kind, words):
    pickling.dump_error(error, file := io.BytesIO(), [Diverged, Prefixed])
    loaded = pickling.load_result(io.BytesIO(file.getvalue()), [Diverged, Prefixed])
    assert type(loaded) is kind
    assert str(loaded).startswith(words)


def test_what_cannot_be_pickled_is_named():
    class Config:
        def __init__(self):
            self.rate, self.loaders = 0.1, {"train": (number for number in range(3))}

    lock = threading.Lock()

    def helper():
        return lock

    for arguments, words in (
        ((lambda: helper(),), "helper's variable lock: cannot pickle '_thread.lock'"),
        ((print, (1, Config())), "args[1].loaders['train']: cannot pickle 'generator'"),
        ((print, (), {"guard": lock}), "kwargs['guard']"),
        ((print, "config.yaml"), "write args=(value,)"),
        (([0.3],), "launch takes a function, not list"),
    ):
        with pytest.raises(ValueError, match=re.escape(words)):
            tracker.launch(*arguments)


def test_keywords_become_flags():
    keywords = {"n": 4, "max_restarts": 2, "warm": True, "no_probe": False, "job": None, "grace": 0, "tee": 3}
    flags = called.parse(run, {**keywords, "env": {"A": 1, "B": "-x y"}, "preload": ["a", "b"]})
    assert (flags.procs, flags.tracker.max_restarts, flags.warm, flags.no_probe, flags.grace) == (4, 2, True, False, 0)
    assert (flags.env, flags.preload, flags.tee, flags.standalone) == (("A=1", "B=-x y"), "a,b", {"": 3}, True)
    flags = called.parse(run, {"hosts": ["a", "b[1-2]"], "nproc_per_node": "gpu"})
    assert (flags.tracker.hosts, flags.procs, flags.ssh, flags.standalone) == ("a,b[1-2]", "gpu", True, False)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"max_restart": 1}, "did you mean max_restarts?"),
        ({"n": 0}, "0 is not in the range"),
        ({"grace": "long"}, "--grace"),
        ({"warm": "no"}, "warm takes True or False"),
        ({"address": "a"}, "starts all of its job's launchers itself"),
        ({"restart_args": "resume=True"}, "with the same arguments"),
        ({"hosts": "a,b", "ssh": False}, "only by ssh"),
    ],
)
def test_a_bad_keyword_says_what_to_change(keywords, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        called.parse(run, keywords)
