"""What the probe reads off Lightning's loop, and how it tells `for` from `while` by the bytecode alone.

tests/agent/watch/test_progress_system.py has the real Lightning.
"""

import sys
from types import SimpleNamespace as Has

import pytest

from worker._probe.readers.loops import _of_lightning, innermost_loop

LONG_BODY = "\n".join(f" x = {number}" for number in range(300))
LOOPS = [
    ("here()", ""),
    ("for _ in [1]: here()", "for"),
    ("for _ in [1]: pass\nhere()\nfor _ in [1]: pass", ""),
    ("while not found: here()", "while"),
    ("while True:\n here()\n if found: break", "while"),
    ("for _ in [1]:\n while not found: here()", "while"),
    ("for _ in [1]:\n here()\n while not found: pass", "for"),
    ("while not found:\n for _ in [1]: here()", "for"),
    ("while not found:\n here()\n for _ in [1]: pass", "while"),
    (f"for _ in [1]:\n here()\n{LONG_BODY}", "for"),
]


@pytest.mark.parametrize(("code", "loop"), LOOPS, ids=range(len(LOOPS)))
def test_the_innermost_loop_is_found(code, loop):
    found = []
    exec(code, {"found": found, "here": lambda: found.append(innermost_loop(sys._getframe(1)))})
    assert found == [loop]


def read(max_epochs=-1, **shown):
    batches = Has(max_steps=100, global_step=14, batch_progress=Has(current=Has(completed=7)))
    trainer = Has(_logger_connector=Has(_progress_bar_metrics=shown))
    epochs = Has(current=Has(started=1))
    return _of_lightning(
        Has(epoch_loop=batches, epoch_progress=epochs, trainer=trainer, max_epochs=max_epochs, max_batches=30)
    )


def test_steps_are_counted_as_max_steps_counts_them_unless_the_epochs_end_first():
    assert [(one["step"], one["total"]) for one in (read(), read(4), read(3))] == [(14, 100), (14, 100), (7, 30)]


def test_only_losses_that_are_plain_numbers_are_read():
    assert read(train_loss=float("nan"), accuracy=0.5, other_loss=object())["losses"] == "train_loss=nan"
