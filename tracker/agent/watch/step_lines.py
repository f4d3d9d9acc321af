"""Guesses a step from one line of output, or from one frame of a progress bar. It has no state.

A count beside a loss is the training's, unless its label says that it is an evaluation. A count without a loss is only
if its label names no other activity.
"""

import re
from typing import NamedTuple

from tracker.agent.watch.rising_numbers import is_retry
from tracker.core.progress.count import Reading, Trust
from tracker.core.progress.losses import EVALUATION, LOSS
from worker._common.text import without_colours

_NUMBER = r"(?:\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,15})(?!\w|[.,]\d{3}|\.\d)"
_TOTAL = rf"\s*(?:/|of)\s*(?P<total>{_NUMBER})"
_MAY_COUNT = ("loss", "step", "iter", "batch", "update", "epoch", "trial", "fold", "it/s", "s/it", "it [", "]\t", ":\t")
_WORD = re.compile(r"[a-z]+")
_CHANGING = frozenset(
    "nan inf am pm mon tue wed thu fri sat sun jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
)
"""Words that change between the lines of one statement, as those of a timestamp do."""
_FILE = re.compile(r"[\w/.-]{1,80}\.[a-z]{2,8}\b")
_TRAINING = re.compile(
    r"(?:(?<![a-z] )train|training|(?<![a-z])(?:fine.?tun(?:e|ing)|epochs?|steps?|iter(?:ation)?s?))"
    r"(?![a-z]| (?:data|set))"
)
_ACTIVITY = re.compile(r"(?<![a-z_])(?<![a-z] )(?!warning|[a-z-]*(?:train|tun|learn))[a-z]{3,}ing\b")
"""A clause that begins as `Loading` or `Generating` does."""
_EPOCH = re.compile(r"""epoch(?:\(train\))?['"]?\s*[:=]?\s*\[?\s*(\d{1,9})(?!\.?\d)(?:\s*(?:/|of)\s*(\d{1,9}))?""")
_LAP = re.compile(r"(?<!\w)(?:epoch|trial|fold)\W{0,3}(\d+)(?!\.?\d)")
_INDEX = re.compile(r"(?<![a-z])(?!rank|gpu|cuda|node|worker|proc)[a-z]{3,}(?::? \[?|=)(\d{1,4})(?:/\d+)?[^\w.:]+$")
"""As the `episode 3` before a step."""
_STEP = re.compile(
    r"(?<![\w/])(?<!per[ -])(?<!micro[ -])(?:(?:global|train|training)[_ /])?"
    r"(?P<word>step|iter|iteration|batch|update)s?"
    r"""(?:\(train\)|['"])?\s*[:=#\[|]?\s*"""
    rf"""(?P<step>{_NUMBER})(?:{_TOTAL})?(?!\s*(?:ms|s|secs?|seconds|%)(?![\w:=]))"""
)
_FRACTION = re.compile(
    r"(?:^|[\[|(]|[\d\]][:,]?\s)\s*(?P<word>)(?P<step>\d{1,15})\s*/\s*(?P<total>\d{1,15})(?![\d/]|\.\d|[ -]\d\d:)"
)
"""One that no word labels, as `accuracy 98/100` is, and that is no date."""
_BOOSTING = re.compile(r"^\[?(?P<word>)(?P<step>\d{1,15})[\]:]\t(?P<total>)[\w.'@ -]+:")
"""The round and then a metric, as XGBoost and its kin print them."""
_BAR = re.compile(
    r"(?P<label>.*?):?\s*(?:\d+%\|[^|]*\|\s*(?P<step>\d{1,15})/(?P<total>\d{1,15})"
    r"|(?<![\d./])(?P<alone>\d{1,15})[a-z]+) \["
    r"[\d:]+(?:<[\d:?]+)?,\s*[\d.?]+\s?(?:s/(?P<slow>[a-z]+)|(?P<fast>[a-z]+)/s)(?P<rest>.*)\](?P<nested>(?:\x1b\[a)*)\s*$"
)
_UNITS = ("it", "its", "iter", "step", "steps", "batch", "batches", "update", "updates", "epoch", "epochs", "round")
_PADDING = re.compile(r"\s{3,}")
_LONGEST = 400


class Guess(NamedTuple):
    shape: str
    """The same for all the lines that one statement prints."""
    trust: Trust
    reading: Reading
    counts_epochs: bool = False


def plain(line: str) -> str:
    """In lower case, without colours, and with too few characters and spaces for a pattern here to be slow on."""
    return _PADDING.sub("  ", without_colours(line[:_LONGEST])).lower()


def may_count(text: str) -> bool:
    """A cheap test of a `plain` line, or of many at once."""
    return any(map(text.__contains__, _MAY_COUNT))  # Several times as fast as one pattern.


def guess(text: str) -> Guess | None:
    """Takes a `plain` line."""
    if "[" in text and ("/s" in text or "s/" in text) and (bar := _BAR.match(text)):
        return _of_bar(bar)
    if "%|" in text:
        return None
    loss = LOSS.search(text)
    if not (found := _BOOSTING.match(text) or _likeliest(text) or (loss and _fraction(text, loss))):
        return _of_epoch(text, loss) if loss else None
    before, after = text[: found.start("word" if found["word"] else "step")], text[found.end() :]
    label = before[: loss.start()] if loss else before
    epoch, epochs = _epoch(text)
    if _is_evaluation(label) or (not loss and (_ACTIVITY.search(label) or is_retry(text))):
        return None
    if found["word"] == "batch" and not (loss or _TRAINING.search(label)):
        return None
    words = [word for word in _WORD.findall(before) if word not in _CHANGING][-4:]
    following = _WORD.findall(after)[:1] if found["word"] else []
    trust = Trust.LINES_WITH_LOSS if loss and not EVALUATION.search("".join(following)) else Trust.LINES
    # Batches, and fractions with no name, are most often those of one epoch.
    lap = _index(before) or ("" if found["word"] in ("batch", "") else None)
    reading = Reading(_number(found["step"]), _number(found["total"]), epoch, epochs, lap=lap)
    return Guess(" ".join([*words, found["word"], "#", *following]), trust, reading)


def heading(text: str) -> Reading | None:
    """What a line with no step says of a loop around the steps. Only a heading such as `Epoch 1/10` gives an epoch."""
    if not (lap := _LAP.search(text)):
        return None
    epoch, epochs = _epoch(text)
    is_heading = epochs and "loss" not in text and "%|" not in text
    return Reading(0, 0, epoch, epochs, lap=lap[1]) if is_heading else Reading(0, lap=lap[1])


def _number(text: str | None) -> int:
    return int(text.replace(",", "")) if text else 0


def _likeliest(text: str) -> re.Match[str] | None:
    """A line may give its settings too, as in `batch 32, step 7`."""
    return max(
        _STEP.finditer(text),
        key=lambda one: (bool(one["total"]), one["word"] != "batch", f"{one['word']}s" not in one[0]),
        default=None,
    )


def _fraction(text: str, loss: re.Match[str]) -> re.Match[str] | None:
    """The innermost loop's comes last, after the epoch. After the loss, only square brackets tell it from a score."""
    start = epoch.end() - 1 if (epoch := _EPOCH.search(text)) else 0
    found = [one for one in _FRACTION.finditer(text, start) if one.start() < loss.start() or "[" in one[0]]
    return found[-1] if found else None


def _is_evaluation(label: str) -> bool:
    """The last word on it decides, as in `trainer: eval`. The name of a file has no say."""
    words = _WORD.findall(_FILE.sub("", label))
    said = [word for word in words if EVALUATION.match(word) or word in ("train", "training")]
    return bool(said and EVALUATION.match(said[-1]))


def _of_epoch(text: str, loss: re.Match[str]) -> Guess | None:
    epoch, epochs = _epoch(text)
    if epoch is None or _is_evaluation(text[: loss.start()]):
        return None
    reading = Reading(epoch, epochs, lap=_index(text.partition("epoch")[0]))
    return Guess("epoch #", Trust.EPOCH_LINES, reading, counts_epochs=True)


def _of_bar(bar: re.Match[str]) -> Guess | None:
    label, unit = bar["label"].strip(), bar["slow"] or bar["fast"]
    has_loss = "loss" in label or "loss" in bar["rest"]
    name = _FILE.sub("", re.sub(r"\S*loss.*", "", label))  # As in `epoch 3, val_loss=0.2`.
    is_named = bool(_TRAINING.search(name)) and not _ACTIVITY.search(name)
    is_plain = not (re.search("[a-z]{2}", label) or bar["nested"])
    if _is_evaluation(name) or not (has_loss or (unit in _UNITS and (is_named or is_plain))):
        return None
    # A bar shows 0 before its first step, and may then jump to where a checkpoint left off.
    if not (step := _number(bar["step"] or bar["alone"])):
        return None
    epoch, epochs = _epoch(label)
    counts_epochs = unit.startswith("epoch") or (epoch is None and name.strip(" :") in ("epoch", "epochs"))
    trust = Trust.TRAINING_BAR if (has_loss or is_named) and not counts_epochs else Trust.PLAIN_BAR
    shape = " ".join(["bar", *_WORD.findall(name)[:2], "" if has_loss or is_named else bar["total"] or ""])
    # Any other bar may be over one epoch's batches.
    is_whole = not bar["nested"] and (counts_epochs or "step" in name or unit.startswith("step"))
    reading = Reading(step, _number(bar["total"]), epoch, epochs, lap=None if is_whole else "")
    return Guess(shape, trust, reading, counts_epochs)


def _index(before: str) -> str | None:
    return found[1] if (found := _INDEX.search(before[-40:])) else None


def _epoch(text: str) -> tuple[int | None, int]:
    return (int(found[1]), _number(found[2])) if (found := _EPOCH.search(text)) else (None, 0)
