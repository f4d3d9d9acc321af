"""A story as one HTML file, which loads nothing and runs nothing."""

from html import escape
from importlib import resources
from typing import Any

from tracker.dates import date, zone
from tracker.records import plot, provenance, words
from tracker.records.story import Story

STYLE = resources.files(__package__).joinpath("story.css").read_text("utf-8")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


def as_html(story: Story) -> str:
    headline = escape(words.headline(story))
    chapters = "".join(_chapter(*chapter) for chapter in words.chapters(story))
    top = f'<section id="attention"><h1>{headline}</h1>{_terms(words.summary(story))}</section>'
    body = f"{top}\n<section>{_terms(words.facts(story))}</section>\n{_timeline(story)}\n{chapters}"
    if launches := "\n".join(provenance.as_lines(story["launches"])):
        body += f"<section><h2>{provenance.TITLE}</h2><pre>{escape(launches)}</pre></section>\n"
    return f"{_HEAD}<title>{headline}</title>\n<style>{STYLE}</style>\n<body class={story['headline']['tone']}>{body}\n"


def _terms(rows: list[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{name}</dt><dd>{escape(text)}</dd>' for name, text in rows)}</dl>"


def _timeline(story: Story) -> str:
    times = f"All times are in {escape(zone(story['started'], story['started'] + story['seconds']))}"
    return (
        f'<section><div class="bar"><h2>Timeline</h2><p id="zone" class="quiet">{times}</p></div>'
        f"{plot.as_html(story, has_chapters=True)}</section>"
    )


def _chapter(generation: dict[str, Any] | None, events: list[dict[str, Any]]) -> str:
    rows = "".join(map(_event, events))
    if not generation:
        return f"<section><h2>While no group ran</h2>{rows}</section>\n"
    return (
        f'<section id="generation-{generation["generation"]}"><h2>{words.generation_title(generation)}</h2>'
        f'<p class="quiet">{escape(words.places(generation))}</p>{rows}</section>\n'
    )


def _event(event: dict[str, Any]) -> str:
    first, *rest = map(escape, words.event_lines(event))
    line, detail = f"<time>{date(event['time'])}</time> {first}", "\n".join(rest)
    if not detail:
        return f'<p class="event {event["event"]}">{line}</p>'
    return f'<details class="event {event["event"]}"><summary>{line}</summary><pre>{detail}</pre></details>'
