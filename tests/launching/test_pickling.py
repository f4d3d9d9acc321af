import inspect
import io
import linecache
import re
import threading

import pytest

import tracker
from tracker.launching import pickling


def test_a_cells_function_keeps_its_file_and_its_text(monkeypatch):
    text, cell = "def train():\n    return 1\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 3>", (len(text), None, text.splitlines(True), "<cell 3>"))
    exec(compile(text, "<cell 3>", "exec"), cell)
    pickling.dump_call(pickling.FunctionCall(cell["train"], (), {}), file := io.BytesIO())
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
