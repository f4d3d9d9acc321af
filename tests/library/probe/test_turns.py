"""The probe tells a `for` loop from a `while` loop by the bytecode alone."""

import sys

import pytest

from worker._probe.readers.turns import innermost_loop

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
