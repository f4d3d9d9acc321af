"""A job's life as a picture, for the report and the live page alike.

The markup holds only numbers and our own words, and no styles, which the page's policy would refuse. Every place along
the time axis is a percentage, so the picture fits any width with its text unstretched.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tracker.dates import date, duration, rate_text
from tracker.records import words
from tracker.records.story import Story
from tracker.records.timeline import Span

_COLUMNS = 400  # Nothing is drawn more finely, however long the job's life.
_MARKS = 100
_USEFUL = ("training", "unknown")
_LABELLED_WIDTH = 4.0
_HEADROOM = 25.0  # The top of the plot, in percent, is kept for the marks.
_PATTERNS = "".join(
    f'<pattern id="{name}" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate({angle})">'
    f'<rect width="{width}" height="6"/></pattern>'
    for name, angle, width in (("hatching", 45, 4), ("lines", -45, 2))
)

Scale = Callable[[float], float]
"""From a time to its place, in percent."""


def as_html(story: Story, has_chapters: bool = False) -> str:
    """With `has_chapters`, each span links to its generation's."""
    start, seconds = story["started"], story["seconds"]

    def place(time: float) -> float:
        return min(max(100 * (time - start) / seconds, 0), 100) if seconds > 0 else 0

    spans = story["timeline"]
    spans = spans if len(spans) <= _COLUMNS else list(_coarse(spans, place))
    labelled = {span["generation"]: span for span in sorted(spans, key=_length) if span["part"] in _USEFUL}
    band = "".join(_span(span, place, has_chapters, span is labelled.get(span["generation"])) for span in spans)
    return (
        f"{_rate(story, spans, place)}"
        f'<svg class="timeline" role="img" aria-label="Timeline">{_PATTERNS}{band}</svg>'
        f'<p class="axis quiet"><span>{date(start)}</span><span>{date(start + seconds)}</span></p>{_key(story)}'
    )


def _length(span: Span) -> float:
    return float(span["end"] - span["start"])


def _box(span: Span, place: Scale) -> str:
    left, right = place(span["start"]), place(span["end"])
    return f'<rect class="{span["part"]}" x="{left:.2f}%" width="{right - left:.2f}%" height="100%"/>'


def _span(span: Span, place: Scale, is_link: bool, is_labelled: bool) -> str:
    left, right, shape = place(span["start"]), place(span["end"]), _box(span, place)
    if is_labelled and right - left >= _LABELLED_WIDTH:
        shape += f'<text x="{(left + right) / 2:.2f}%" y="50%">{span["generation"]}</text>'
    link = f' href="#generation-{span["generation"]}"' if is_link else ""
    title = f"{span['part']} for {duration(_length(span))} from {date(span['start'])}"
    return f"<a{link}><title>{title}, generation {span['generation']}</title>{shape}</a>"


def _columns(span: Span, place: Scale) -> Iterator[tuple[int, float]]:
    """Each column that it touches, with the share of it that it covers."""
    left, right = (place(span[edge]) * _COLUMNS / 100 for edge in ("start", "end"))
    for column in range(int(left), math.ceil(right)):
        if (share := min(right, column + 1) - max(left, column)) > 0:
            yield column, share


def _coarse(timeline: Sequence[Span], place: Scale) -> Iterator[Span]:
    """Each column has the part that took most of its time, and neighbours of one part are one span."""
    start, width = timeline[0]["start"], (timeline[-1]["end"] - timeline[0]["start"]) / _COLUMNS
    taken: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    generations: dict[int, int] = {}
    for span in timeline:
        for column, share in _columns(span, place):
            taken[column][span["part"]] += share
            generations.setdefault(column, span["generation"])
    for part, run in itertools.groupby(sorted(taken), lambda column: max(taken[column], key=taken[column].__getitem__)):
        columns = list(run)
        times = {"start": start + columns[0] * width, "end": start + (columns[-1] + 1) * width}
        yield {"part": part, "generation": generations[columns[0]], **times}


def _rate(story: Story, spans: Sequence[Span], place: Scale) -> str:
    """It shares the timeline's axis. Where no rate is known, nothing is drawn."""
    means = _mean_rates(story["rates"], place)
    if not (top := max(means.values(), default=0)):
        return ""
    unit = "collective" if story["rates"][0]["step"] is None else "step"
    outline = ""
    for column in sorted(means):
        outline += "" if column - 1 in means else f"M{column} 100"
        outline += f"V{100 - (100 - _HEADROOM) * means[column] / top:.1f}H{column + 1}"
        outline += "" if column + 1 in means else "V100"
    stalls = "".join(_box(span, place) for span in spans if span["part"] == "stalled")
    return (
        f'<p class="axis quiet">The dotted line is {rate_text(top, unit)}. ✕ is a failure, and ! a stall.</p>'
        f'<svg class="rate" role="img" aria-label="The rate of {unit}s over the job\'s life">'
        f'<svg viewBox="0 0 {_COLUMNS} 100" preserveAspectRatio="none"><path d="{outline}"/></svg>{stalls}'
        f'<line class="top" x2="100%" y1="{_HEADROOM}%" y2="{_HEADROOM}%"/>'
        f"{_marks('stall', '!', [one['start'] for one in story['stalls']], place)}"
        f"{_marks('failure', '✕', [one['time'] for one in story['failures']], place)}</svg>"
    )


def _mean_rates(rates: Sequence[Span], place: Scale) -> dict[int, float]:
    covered: defaultdict[int, float] = defaultdict(float)
    made: defaultdict[int, float] = defaultdict(float)
    for rate in rates:
        for column, share in _columns(rate, place):
            covered[column] += share
            made[column] += share * rate["per_second"]
    return {column: made[column] / covered[column] for column in covered}


def _marks(kind: str, sign: str, times: Sequence[float], place: Scale) -> str:
    """Those that would hide each other are one."""
    marks = []
    for _, run in itertools.groupby(times, lambda time: int(place(time) * _MARKS / 100)):
        first, *more = run
        x, others = f"{place(first):.2f}%", f", and {len(more):,} more" if more else ""
        shapes = f'<line x1="{x}" x2="{x}" y1="16" y2="100%"/><text x="{x}" y="12">{sign}</text>'
        marks.append(f'<g class="{kind}"><title>{kind} at {date(first)}{others}</title>{shapes}</g>')
    return "".join(marks)


def _key(story: Story) -> str:
    entries = (
        f'<li><svg><rect class="{part}" width="100%" height="100%"/></svg>{part} {duration(seconds)}</li>'
        for part, seconds in words.time_taken(story).items()
    )
    return f'<ul class="key">{"".join(entries)}</ul>'
