"""A job's life as a picture, for the report and the live page alike.

The markup holds only numbers and our own words, and no styles, which the page's policy would refuse. Every place along
the time axis is a percentage, so the picture fits any width with its text unstretched.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracker.records import words
from tracker.records.story import Story
from worker._common.dates import date

_COLUMNS = 400  # Nothing is drawn more finely, however long the job's life.
_LABELLED_WIDTH = 4.0
_HATCHING = (
    '<pattern id="hatching" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<rect width="4" height="6"/></pattern>'
)

Span = dict[str, Any]
Scale = Callable[[float], float]
"""From a time to its place, in percent."""


def as_html(story: Story, has_chapters: bool = False) -> str:
    """With `has_chapters`, each span links to its generation's."""
    start, seconds = story["started"], story["seconds"]

    def place(time: float) -> float:
        return min(max(100 * (time - start) / seconds, 0), 100) if seconds > 0 else 0

    spans = (
        story["timeline"] if len(story["timeline"]) <= _COLUMNS else list(_coarse(story["timeline"], start, seconds))
    )
    band = "".join(_span(span, place, has_chapters) for span in spans)
    return (
        f'<svg class="timeline" role="img" aria-label="Timeline">{_HATCHING}{band}</svg>'
        f'<p class="axis quiet"><span>{date(start)}</span><span>{date(start + seconds)}</span></p>{_key(story)}'
    )


def _span(span: Span, place: Scale, is_link: bool) -> str:
    left, width = place(span["start"]), place(span["end"]) - place(span["start"])
    shape = f'<rect class="{span["kind"]}" x="{left:.2f}%" width="{width:.2f}%" height="100%"/>'
    if span["kind"] == "running" and width >= _LABELLED_WIDTH:
        shape += f'<text x="{left + width / 2:.2f}%" y="50%">{span["generation"]}</text>'
    link = f' href="#generation-{span["generation"]}"' if is_link else ""
    return f"<a{link}><title>{words.span_title(span)}</title>{shape}</a>"


def _coarse(timeline: Sequence[Span], start: float, seconds: float) -> Iterator[Span]:
    """Each column has the kind that took most of its time, and neighbours of one kind are one span."""
    width = seconds / _COLUMNS or 1
    taken: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    generations: dict[int, int] = {}
    for span in timeline:
        begin, end = span["start"] - start, span["end"] - start
        for column in range(int(begin / width), min(int(end / width) + 1, _COLUMNS)):
            taken[column][span["kind"]] += min(end, (column + 1) * width) - max(begin, column * width)
            generations.setdefault(column, span["generation"])
    for kind, run in itertools.groupby(sorted(taken), lambda column: max(taken[column], key=taken[column].__getitem__)):
        columns = list(run)
        times = {"start": start + columns[0] * width, "end": start + (columns[-1] + 1) * width}
        yield {"kind": kind, "generation": generations[columns[0]], **times}


def _key(story: Story) -> str:
    entries = (
        f'<li><svg><rect class="{kind}" width="100%" height="100%"/></svg>{kind} {total}</li>'
        for kind, total in words.totals(story["timeline"]).items()
    )
    return f'<ul class="key">{"".join(entries)}</ul>'
