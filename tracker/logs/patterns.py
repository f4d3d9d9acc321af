"""Users' regular expressions, which must not be able to freeze the tracker."""

import re
from collections.abc import Callable
from typing import Any

from tracker_proto import limits

_QUICK_SECONDS = 0.005
# To `re`, a brace that starts no count is plain text. `regex` would take `{d}` as a wish for fuzzy matching.
_ESCAPE_OR_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!(?:\d+,?\d*|,\d*)\})", re.DOTALL)


class Pattern:
    """Raises re.error. Its methods raise TimeoutError."""

    def __init__(self, text: str) -> None:
        import regex  # Unlike `re`, it has a time limit and can free the GIL. Few jobs need it loaded.

        re.compile(text)  # Only the standard syntax.
        try:
            self._compiled = regex.compile(_ESCAPE_OR_BRACE.sub(lambda found: found[1] or r"\{", text), regex.VERSION0)
        except regex.error as error:
            raise re.error(str(error)) from None

    def is_in(self, text: str) -> bool:
        return _limited(self._compiled.search, text) is not None

    def replace(self, text: str, replacement: str) -> str:
        """Empty matches are left alone."""
        return str(_limited(self._compiled.sub, lambda match: match[0] and replacement, text))


def _limited(method: Callable[..., Any], *arguments: Any) -> Any:
    try:  # Freeing the GIL for each line would mean a wait to get it back for each line.
        return method(*arguments, concurrent=False, timeout=_QUICK_SECONDS)
    except TimeoutError:
        return method(*arguments, concurrent=True, timeout=limits.PATTERN_SECONDS)
