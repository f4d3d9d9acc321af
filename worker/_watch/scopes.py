"""The variables that a probe has described, checked, and without their secrets."""

import re
from collections.abc import Sequence
from typing import Any

from tracker_proto import limits
from tracker_proto.v1.debug_pb2 import Scope
from worker._common import secrets, stacks
from worker._common.hiding import Hider
from worker._common.text import cut, encodable, inert

_CLUES = 6
_CLUES_NAME = re.compile(
    r"(\w+_)?(step|epoch|iter|iteration|idx|index|shard|path|file|filename|fname|url)(_(id|num|name))?", re.IGNORECASE
)
_CLUES_VALUE = re.compile(r"-?\d+|(Path\()?['\"].*")


def read(threads: Any) -> list[Scope]:
    """Takes what `variables.of_threads` gives. A secret is hidden under every name that it has here."""
    try:
        strings = [pair for scopes in threads for scope in scopes for _, _, named in scope[3] for pair in named]
        hider = Hider(secret for name, value in strings for secret in secrets.of_variable.__wrapped__(name, value))
        return [_scope(scope, number, hider) for number, scopes in enumerate(threads) for scope in scopes]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def clues(scopes: Sequence[Scope]) -> str:
    """The few that say how far the script has come, and with which data. A report shows them unasked."""
    found: dict[str, str] = {}
    for line in (line for scope in scopes for line in scope.text.splitlines()):
        name, _, value = line.partition(" = ")
        if _CLUES_NAME.fullmatch(name) and _CLUES_VALUE.fullmatch(value):
            found.setdefault(name, line)
    return cut(", ".join(list(found.values())[:_CLUES]), limits.CAUSE_CHARS)


def _scope(scope: Sequence[Any], thread: int, hider: Hider) -> Scope:
    file, line, function, variables, left_out = scope
    lines = [inert(f"{name} = {hider.text(_without_passwords(text, named))}") for name, text, named in variables]
    if left_out:
        lines.append(f"and {left_out:,} more")
    where = stacks.where([(file, line, function)]) + (f", in other thread {thread}" if thread else "")
    return Scope(where=where, text=encodable(cut("\n".join(lines), limits.TRACEBACK_CHARS // 2)))


def _without_passwords(text: str, named: Sequence[tuple[str, str]]) -> str:
    """Where the name leaves no doubt, even a short or ordinary word is hidden."""
    for name, value in named:
        if value and secrets.named(name) is secrets.Named.SURELY:
            text = text.replace(repr(value), secrets.HIDDEN)
    return secrets.hide_in_urls(
        text, lambda name, value: name is secrets.Named.SURELY or secrets.is_telling(name, value)
    )
