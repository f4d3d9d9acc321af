"""Users' regular expressions, which must not be able to freeze the tracker."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from tracker_proto import limits
from worker._common.text import cut, without_colours

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_QUICK_SECONDS = 0.005
_GROUP_SIZE = 40  # Compiling a run of capturing groups takes time that grows with the square of their number.
# To `re`, a brace that starts no count is plain text. `regex` would take `{d}` as a wish for fuzzy matching.
_ESCAPE_OR_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!(?:\d+,?\d*|,\d*)\})", re.DOTALL)
_STEP_EXAMPLE = r"'step (?P<step>\d+)/(?P<total>\d+)'"
_LONGEST_STEP_LINE = 2000


class Pattern:
    """Raises re.error for a malformed pattern, and ValueError for one past a limit. Its methods raise TimeoutError."""

    def __init__(self, text: str) -> None:
        import regex  # Unlike `re`, it has a time limit and can free the GIL. Few jobs need it loaded.

        what = f"The pattern {cut(text, 60)!r}"
        try:
            self.size = len(text) if len(text) > limits.PATTERN_SIZE else _size(_parser.parse(text))
            check_size(what, self.size)
            re.compile(text)  # Only the standard syntax.
            self._compiled = regex.compile(_ESCAPE_OR_BRACE.sub(lambda found: found[1] or r"\{", text), regex.VERSION0)
        except regex.error as error:
            raise re.error(str(error)) from None
        except OverflowError:
            raise ValueError(f"{what} has a count that is too large; write * or + for any number") from None
        except RecursionError:
            raise ValueError(f"{what} nests its groups too deeply; use fewer than 100 levels") from None

    def is_in(self, text: str) -> bool:
        return _limited(self._compiled.search, text) is not None

    def replace(self, text: str, replacement: str) -> str:
        """Empty matches are left alone."""
        return str(_limited(self._compiled.sub, lambda match: match[0] and replacement, text))


class StepPattern(Pattern):
    """The pattern of --progress."""

    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        try:
            super().__init__(text)
        except re.error as error:
            raise ValueError(f"--progress is no regular expression ({error}); write it as in {_STEP_EXAMPLE}") from None
        if "step" not in self._compiled.groupindex:
            raise ValueError(f"--progress needs a group named step, as in {_STEP_EXAMPLE}")

    def read(self, line: str) -> tuple[int, int] | None:
        """Returns the step, and the total or 0. An event loop may call it: it raises TimeoutError within 5 ms."""
        text = without_colours(line[:_LONGEST_STEP_LINE])
        found = self._compiled.search(text, concurrent=False, timeout=_QUICK_SECONDS)
        groups = found.groupdict() if found else {}
        step = _whole(groups.get("step"))
        return None if step is None else (step, _whole(groups.get("total")) or 0)


def _whole(text: str | None) -> int | None:
    digits = re.sub(r"[,_ ]", "", text or "")
    return int(digits) if digits.isdecimal() and int(digits) <= limits.LARGEST_STEP else None


def check_size(what: str, size: int) -> None:
    if size > limits.PATTERN_SIZE:
        raise ValueError(
            f"{what} would have more than {limits.PATTERN_SIZE:,} parts with every repeat written out; "
            "lower the counts, or write {0,N} or * instead"
        )


def _size(node: object) -> int:
    """Estimates how many parts `regex` makes of a parsed pattern.

    It copies what is repeated once for each repeat that is required, and once more. Nested repeats multiply, so twenty
    characters can take gigabytes, and no time limit covers compiling.
    """
    if isinstance(node, tuple | list):
        return sum(map(_size, node))
    if not isinstance(node, _parser.SubPattern):
        return 0
    size = 0
    for op, arguments in node:
        if op.name.endswith("_REPEAT"):
            least, _, repeated = arguments
            size += 1 + (least + 1) * _size(repeated)
        elif op.name == "IN":
            size += len(arguments)
        else:
            is_capturing = op.name == "SUBPATTERN" and arguments[0] is not None
            size += (_GROUP_SIZE if is_capturing else 1) + _size(arguments)
    return size


def _limited(method: Callable[..., Any], *arguments: Any) -> Any:
    try:  # Freeing the GIL for each line would mean a wait to get it back for each line.
        return method(*arguments, concurrent=False, timeout=_QUICK_SECONDS)
    except TimeoutError:
        return method(*arguments, concurrent=True, timeout=limits.PATTERN_SECONDS)
