"""The words and the facts of one notification. The words must be enough to act on, and fit on a phone."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tracker.dates import duration
from tracker.records.events import Event
from tracker.telling.notify.backlog import News
from tracker_proto.kinds import WarningKind
from worker._common.text import inert, inert_lines, short
from worker._common.tracebacks import place_of

_LINE_CHARS, _ASIDE_CHARS = 500, 160
_MESSAGE_UNITS = 2000  # Discord's limit. It counts as UTF-16 does.
_ASIDES = 3
_COMMANDS = {"stall": "stacks", "straggler": "profile", "slowdown": "profile"}
# A space of no width leaves `@everyone`, `<!here>`, `<users/all>` and `<https://…|a label>` readable, as plain text.
_MENTION = re.compile(r"(?<!\w)@(?=[\w&!])|@(?=everyone|here)|<(?=[!#]|\w+:|users/)")


@dataclass(frozen=True)
class Message:
    lines: list[str]
    """The first is the headline, and the last says how to learn more."""
    facts: dict[str, Any]

    @property
    def plain(self) -> str:
        return self.fitted(str)

    def fitted(self, escape: Callable[[str], str]) -> str:
        """Lines are cut before they are escaped, so that no escape is cut in two, and the last line always fits."""
        length = _LINE_CHARS
        while True:
            text = "\n".join(escape(_MENTION.sub("\\g<0>\u200b", short(line, length))) for line in self.lines)
            if len(text.encode("utf-16-le")) <= 2 * _MESSAGE_UNITS:
                return text
            length = length * 3 // 4


def compose(news: News, started: Event, ends_stalls: bool) -> Message:
    """`started` is the record's first event. `ends_stalls` says that the job has a --hang-timeout."""
    event = news.event
    name = started["job"] or short(_program(started.get("command", "")), 60)
    title = f"{name} ({started['id']})" if name else f"Job {started['id']}"
    lines = [
        f"{title}: {_headline(event)}",
        *_details(news, started),
        *_responses(news, ends_stalls),
        *_asides(news),
        *_next_step(event, started),
    ]
    facts = {**event, "id": started["id"], "job": started["job"] or None, "folded": dict(news.folded)}
    return Message([inert(line) for line in lines if line], facts)


def _program(command: str) -> str:
    """A job without a name is known by its script."""
    words = [word.rpartition("/")[2] for word in command.split()]
    return next((word for word in words if word.endswith((".py", ".sh"))), "")


def _headline(event: Event) -> str:
    return inert_lines(event.get("text") or event["event"].capitalize())[0]


def _details(news: News, started: Event) -> Iterator[str]:
    event = news.event
    if news.cause:
        yield _headline(news.cause)
    culprit = news.cause or event
    place, step = place_of(culprit.get("traceback") or ""), culprit.get("step")
    facts = [f"at {place}"] if place and place not in _headline(culprit) else []
    # A warning may name the earlier step at which it arose.
    at_step = "at step" if culprit["event"] in ("failure", "ended") else "the job is at step"
    facts += [f"{at_step} {step:,}"] if isinstance(step, int) and f"step {step:,}" not in _headline(culprit) else []
    facts += [f"after {duration(event['time'] - started['time'])}"] if event["event"] == "ended" else []
    sentence = ", ".join(facts)
    yield sentence[:1].upper() + sentence[1:]


def _responses(news: News, ends_stalls: bool) -> Iterator[str]:
    yield from map(_headline, news.responses)
    if news.event["event"] == "stall":
        yield (
            "The tracker keeps watching, and --hang-timeout may end the stall"
            if ends_stalls
            else "The tracker ends nothing, since the job has no --hang-timeout"
        )


def _asides(news: News) -> Iterator[str]:
    if news.folded:
        counts = ", ".join(f"{kind} ({times:,})" for kind, times in news.folded.items())
        yield f"Also since the last message: {counts}"
    shown = [_headline(one) for one in (news.event, news.cause) if one]
    for line in [line for line in map(_headline, news.latest_folded) if line not in shown][-_ASIDES:]:
        yield f"  {short(line, _ASIDE_CHARS)}"


def _next_step(event: Event, started: Event) -> Iterator[str]:
    if started.get("command"):  # Only a job that a command has started has a record under its id.
        # Of the warnings, only one about the loss comes from the ranks' lines.
        command = "logs" if event.get("kind") == WarningKind.NAN else _COMMANDS.get(event["event"], "report")
        yield f"More: tracker {command} {started['id']}"
