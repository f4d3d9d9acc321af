"""JAX and XGBoost read none of torchrun's variables, so a script for them needs one line of ours. This says which.

Without it, XGBoost trains a model in each process and raises nothing. JAX fails, or takes a scheduler's tasks, which
are the launchers, for its processes. No variable could steer either without misleading other libraries too.
"""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Sequence

from tracker_proto import limits
from worker._common import schedulers
from worker._common.console import say
from worker._common.variables import read

FOR_JAX = "call worker.jax.initialize() in its place, after `import worker.jax`"
_FOR_XGBOOST = "write `with worker.xgboost.communicator():` in its place, after `import worker.xgboost`"
_KNOWS_ITS_WAY = (b"worker.xgboost", b"worker.jax", b"DMLC_", b"JAX_PROCESS_ID")  # The bare call is then its choice.
_JAXS_CALL = re.compile(r"(?:^|\.)jax\.distributed\.initialize$")
_XGBOOSTS_CALL = re.compile(r"(?:^|\.)CommunicatorContext$")
_JAX_LACKS_RANKS = re.compile(
    r"ValueError: (coordinator_address should be|Number of processes must be|The process id of .{,30} must be) defined"
    r"|Aborted connect attempt as there is a request from a newer incarnation"  # Two processes have one id.
)


def check(command: Sequence[str], seats: int, has_peers: bool) -> None:
    """Reads the script, and runs none of it. Raises ValueError where each rank would train alone without a word.

    With one seat a launcher, JAX's own detection may well be right. Without a scheduler it fails by itself.
    """
    script = next((word for word in command if word.endswith(".py") and os.path.isfile(word)), None)
    if not (script and (seats > 1 or has_peers)):
        return
    for line, name in _calls_without_arguments(script):
        if _XGBOOSTS_CALL.search(name) and not read("DMLC_TRACKER_URI"):
            raise ValueError(f"{script}:{line}: with a bare {name}(), each rank trains its own model; {_FOR_XGBOOST}")
        if _JAXS_CALL.search(name) and seats > 1:
            words = f"{script}:{line}: a bare {name}() cannot learn the ranks; {FOR_JAX}"
            if schedulers.is_launched():
                raise ValueError(words)
            say(f"warning: {words}")


def has_failed_jax(last_words: Iterable[str]) -> bool:
    """Whether a bare call is why a process has failed with these words, wherever the call was."""
    return any(map(_JAX_LACKS_RANKS.search, last_words))


def _calls_without_arguments(script: str) -> list[tuple[int, str]]:
    try:
        with open(script, "rb") as file:
            source = file.read(limits.MIB)
        if b"distributed.initialize" not in source and b"CommunicatorContext" not in source:
            return []
        if any(mark in source for mark in _KNOWS_ITS_WAY):
            return []
        with warnings.catch_warnings(record=True):
            calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
            return sorted((call.lineno, ast.unparse(call.func)) for call in calls if not (call.args or call.keywords))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):  # The script's own Python will judge it.
        return []
