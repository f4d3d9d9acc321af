"""Guesses a step from one line of output, or from one frame of a progress bar. It has no state."""

import enum
import re
from typing import NamedTuple

from tracker.core.progress.count import Reading
from worker._common.text import without_colours

_NUMBER = r"(?:\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,15})(?!\w|[.,]\d{3}|\.\d)"
_TOTAL = rf"\s*(?:/|of)\s*(?P<total>{_NUMBER})"
_MAY_COUNT = re.compile(r"step|iter|batch|update|epoch|it/s|s/it|it \[|\]\t")
_WORD = re.compile(r"[a-z]+")
_CHANGING = frozenset(
    "nan inf am pm mon tue wed thu fri sat sun jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
)
"""Words that change between the lines of one statement, as those of a timestamp do."""
_EVALUATION = r"eval|valid|\bval(?![a-z])"
_LABELLED_EVALUATION = re.compile(rf"(?:(?!loss|\btrain(?:ing)?\b).)*?(?:{_EVALUATION})")
_NOT_TRAINING = re.compile(
    rf"{_EVALUATION}|\bdev\b|\btest|sanity|predict|infer|generat|sampl|decod|encod|load|fetch|\bmap\b|filter|tokeniz"
    r"|(?<!main)process|\b(?:read|writ|scann|copy|build|prepar|convert)ing|\.(?:parquet|arrow|jsonl?|csv|tar|bin)\b"
    r"|extract|shard|cach|retr(?:y|ie)|attempt|wait|micro|skip|warm|compil|tun(?:e|ing)\b(?<!fine.tune)(?<!fine.tuning)"
)
_TRAINING = re.compile(r"train|epoch|step|iter|tun(?:e|ing)")
_EPOCH = re.compile(r"""epoch(?:\(train\))?['"]?\s*[:=]?\s*\[?\s*(\d{1,9})(?!\.?\d)(?:\s*(?:/|of)\s*(\d{1,9}))?""")
_STEP = re.compile(
    r"(?<![\w/])(?<!per[ -])(?:(?:global|train|training)[_ /])?(?P<word>step|iter|iteration|batch|update)s?"
    rf"""['"]?\s*[:=#\[]?\s*(?P<step>{_NUMBER})(?:{_TOTAL})?(?!\s*(?:ms|s|secs?|seconds|%)(?![\w:=]))"""
)
_BRACKETS = re.compile(
    r"(?P<word>epoch)(?:\(train\))?:? *\[\d+(?:/\d+)?\]\s*\[\s*(?P<step>\d{1,15})/(?P<total>\d{1,15})\]"
)
_XGBOOST = re.compile(r"^\[(?P<step>\d{1,15})\]\t(?P<total>)[\w.]+-(?P<word>)[\w@.-]+:")
_BAR = re.compile(
    r"(?P<label>[^|]*?):?\s*(?:\d+%\|[^|]*\|\s*(?P<step>\d{1,15})/(?P<total>\d{1,15})|(?P<alone>\d{1,15})[a-z]+) \["
    r"[\d:]+(?:<[\d:?]+)?,\s*[\d.?]+\s?(?:s/(?P<slow>[a-z]+)|(?P<fast>[a-z]+)/s)(?P<rest>.*)\](?P<nested>(?:\x1b\[a)*)\s*$"
)
_UNITS = ("it", "its", "iter", "step", "steps", "batch", "batches", "update", "updates", "epoch", "epochs", "round")
_LONGEST = 400


class Evidence(enum.IntEnum):
    """How strongly a count suggests that it is the training's."""

    PLAIN_BAR = 2
    LINES = 3
    LINES_WITH_LOSS = 4
    TRAINING_BAR = 5


class Guess(NamedTuple):
    shape: str
    """The same for all the lines that one statement prints."""
    evidence: Evidence
    reading: Reading
    is_bar: bool


def plain(line: str) -> str:
    """In lower case, without colours, and short enough for any of the patterns here."""
    return without_colours(line[:_LONGEST]).lower()


def may_count(text: str) -> bool:
    """A cheap test of a `plain` line, or of many at once."""
    return bool(_MAY_COUNT.search(text))


def guess(text: str) -> Guess | None:
    """Takes a `plain` line."""
    if "]" in text and "/" in text and (bar := _BAR.match(text)):
        return _of_bar(bar)
    if "%|" in text or not (found := _XGBOOST.match(text) or _BRACKETS.search(text) or _likeliest(text)):
        return None
    before, after = text[: found.start()], text[found.end() :]
    words = [word for word in _WORD.findall(before) if word not in _CHANGING][-4:]
    if _LABELLED_EVALUATION.match(before) or ("loss" not in before and _NOT_TRAINING.search(" ".join(words))):
        return None
    following = _WORD.findall(after)[:1]
    if found["word"] == "batch" and "loss" not in text and _NOT_TRAINING.search(" ".join(following)):
        return None
    has_loss = "loss" in text and not _NOT_TRAINING.search(" ".join(following))
    shape = " ".join([*words, found["word"], "#", *following])
    reading = Reading(number(found["step"]), number(found["total"]), *_epoch(text))
    return Guess(shape, Evidence.LINES_WITH_LOSS if has_loss else Evidence.LINES, reading, is_bar=False)


def number(text: str | None) -> int:
    return int(text.replace(",", "")) if text else 0


def _likeliest(text: str) -> re.Match[str] | None:
    """A line may give its settings too, as in `batch 32, step 7`."""
    return max(
        _STEP.finditer(text),
        key=lambda one: (bool(one["total"]), one["word"] != "batch", f"{one['word']}s" not in one[0]),
        default=None,
    )


def _of_bar(bar: re.Match[str]) -> Guess | None:
    label, unit = bar["label"].strip(), bar["slow"] or bar["fast"]
    has_loss = "loss" in label or "loss" in bar["rest"]
    name = re.sub(r"\S*loss.*", "", label)  # As in `epoch 3, val_loss=0.2`.
    is_training = has_loss or bool(_TRAINING.search(name))
    if unit not in _UNITS or _NOT_TRAINING.search(name) or not (is_training or not (label or bar["nested"])):
        return None
    # A bar shows 0 before its first step, and may then jump to where a checkpoint left off.
    if not (step := number(bar["step"] or bar["alone"])):
        return None
    epoch, epochs = _epoch(label)
    counts_epochs = unit.startswith("epoch") or (epoch is None and name.strip(" :") in ("epoch", "epochs"))
    evidence = Evidence.TRAINING_BAR if is_training and not counts_epochs else Evidence.PLAIN_BAR
    shape = " ".join(["bar", *_WORD.findall(name)[:2], "" if is_training else bar["total"] or ""])
    return Guess(shape, evidence, Reading(step, number(bar["total"]), epoch, epochs), is_bar=True)


def _epoch(text: str) -> tuple[int | None, int]:
    return (int(found[1]), number(found[2])) if (found := _EPOCH.search(text)) else (None, 0)
