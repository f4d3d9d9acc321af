"""Takes secrets out of text. secrets.py says what they are."""

import functools
import json
import os
import re
from collections.abc import Iterable
from itertools import compress
from typing import Any

from worker._common import secrets
from worker._common.secrets import HIDDEN
from worker._common.text import encodable

_CUT = r"(\n?… \[[\d,]{1,16} characters cut\]\n?)"
_UNENDED_URL = r"""(://[^\s/:@]{0,256}:)(?!\d*\Z|\[hidden)[^\s/@]{4,2048}\Z"""
_COMMON = "QZXJqzjKYVWBHxkvwbyUFMCDGPLNRSTOAEIgfhumcdplnrstoaei_-/:. 9876543210"  # In logs, from rare to frequent.
_RAREST = 3
_UNENDED_CHARS = 4096
_SHORTEST_HALF = 4  # Fewer characters give nothing away, and would match by chance.


class Hider:
    """Hides these values, however they are escaped, and the credentials in any URL. Its time is linear."""

    def __init__(self, values: Iterable[str]) -> None:
        forms = {form for value in values for form in _forms(value)}
        self._forms = sorted(forms, key=lambda form: (-len(form), form))  # One may be a part of another.
        self._rarest = [sorted(set(form), key=_COMMON.rfind)[:_RAREST] for form in self._forms]

    def text(self, text: str) -> str:
        return _hide(text, self._forms)

    def lines(self, lines: list[str]) -> list[str]:
        """The same list if there is nothing to hide. Lines are searched together, which is what keeps this cheap."""
        together = "\n".join(lines)
        # One character is ruled out ten times as fast as a word.
        likely = compress(self._forms, [all(map(together.__contains__, rarest)) for rarest in self._rarest])
        if (hidden := _hide(together, likely)) == together:
            return lines
        parts = hidden.split("\n")
        return parts if len(parts) == len(lines) == together.count("\n") + 1 else list(map(self.text, lines))

    def fields(self, encoded: str) -> str:
        """Of a JSON object, which stays one."""
        if self.text(encoded) == encoded:
            return encoded
        try:
            return encodable(json.dumps(self._within(json.loads(encoded)), ensure_ascii=False, separators=(",", ":")))
        except (ValueError, RecursionError):
            return "{}"

    def excerpt(self, text: str) -> str:
        """For a text that `cut` or `cut_middle` may have shortened, perhaps in the middle of a secret."""
        parts = re.split(_CUT, text) if "…" in text else [text]
        for place in range(0, len(parts), 2):
            parts[place] = self.piece(parts[place], follows_cut=place > 0, ends_in_cut=place < len(parts) - 1)
        return "".join(parts)

    def piece(self, text: str, *, follows_cut: bool, ends_in_cut: bool) -> str:
        text = self.text(text)
        if follows_cut and (size := self._longest_half(text, at_end=False)):
            text = HIDDEN + text[size:]
        if ends_in_cut and (size := self._longest_half(text, at_end=True)):
            text = text[:-size] + HIDDEN
        elif ends_in_cut:
            text = text[:-_UNENDED_CHARS] + re.sub(_UNENDED_URL, rf"\1{HIDDEN}", text[-_UNENDED_CHARS:])
        return text

    def _longest_half(self, text: str, at_end: bool) -> int:
        sizes = (
            size
            for form in self._forms
            if (form[:_SHORTEST_HALF] in text[-len(form) :] if at_end else form[-_SHORTEST_HALF:] in text[: len(form)])
            for size in range(_SHORTEST_HALF, min(len(form), len(text) + 1))
            if (text.endswith(form[:size]) if at_end else text.startswith(form[-size:]))
        )
        return max(sizes, default=0)

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self._within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._within(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _hide(text: str, forms: Iterable[str]) -> str:
    for form in forms:
        text = text.replace(form, HIDDEN) if form in text else text
    return secrets.hide_in_urls(text)


@functools.lru_cache(maxsize=1024)
def _forms(value: str) -> frozenset[str]:
    """Escapes pile up, as when a line of JSON quotes the repr() of an exception."""
    if re.fullmatch(r"[A-Za-z\d_.-]+", value):
        return frozenset([value])
    from urllib.parse import quote, unquote

    raw = os.fsencode(value)
    once = {value, ascii(value)[1:-1], repr(raw)[2:-1], raw.decode(errors="backslashreplace"), *_escaped(value)}
    once.add(value.replace("'", "'\"'\"'"))  # As a shell quotes it.
    forms = {*once, *(form for one in once for form in _escaped(one))}
    return frozenset({*forms, quote(raw, safe=""), *secrets.of_tokens([unquote(value)])})


def _escaped(value: str) -> set[str]:
    """repr() escapes a single quote only in a text that also has a double one."""
    in_repr = {repr(value)[1:-1], repr(f'{value}"')[1:-2]}
    return {*in_repr, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}
