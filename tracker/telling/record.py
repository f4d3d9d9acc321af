"""The core's notices, as the events of the job's record."""

import math
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracker.config import Config
from tracker.core.model import notices
from tracker.core.model.notices import Notice
from tracker.core.progress.count import mark_of
from tracker.records import provenance
from tracker.records.events import ENDED, FORMAT, Event, Outcome, faults_of
from tracker.records.writer import Writer, hidden
from tracker.status_json import failure_as_json, progress_as_json
from tracker.telling.describe import Words
from tracker.vitals import describe_vitals, memory_share
from tracker_proto import __version__, limits
from tracker_proto.address_file import AddressFile
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals
from worker._client.privacy import Privacy
from worker._common import secrets

if TYPE_CHECKING:
    from tracker.telling.notify.notifier import Notifier
    from tracker.telling.notify.subscription import Subscription

# The gaps between recorded steps grow with the job's age, so a month has under 2,000 and a plot loses nothing.
_PROGRESS_SECONDS, _PROGRESS_POINTS = 5.0, 200
# Readings are rationed likewise, to about 900 in a month. Memory that is fuller than ever before is always recorded.
_FIRST_READINGS, _MORE_READINGS, _READING_SECONDS = 30, 100, 600.0
_NOTABLE_SHARE, _NOTABLE_RISE = 0.5, 0.005
_OUTCOMES = {
    "finished": Outcome.FINISHED,
    "failure": Outcome.FAILED,
    "stopped": Outcome.STOPPED,
    "join_timeout": Outcome.TIMED_OUT,
}


class Recorder:
    def __init__(self, config: Config, hide: Callable[[str], str], subscription: "Subscription | None") -> None:
        self.token = os.urandom(24).hex()
        """Lets this user's commands in. It is worth nothing once this process has gone, however it goes."""
        self.facts: dict[str, Any] = {}
        """Further keys for the `started` event."""
        self.notifier: Notifier | None = None
        self._subscription = subscription
        self._config = config
        self._hide = hide
        self._writer: Writer | None = None
        self._state: dict[str, Any] = {}
        self._progress: Event | None = None  # The latest, unless it is recorded already.
        self._series: object = None
        self._faults: list[str] = []
        self._progress_due = 0.0
        self._opened_at = time.monotonic()
        self._readings = 0
        self._provenance: dict[tuple[str, str], dict[str, Any]] = {}
        self._highest_share = _NOTABLE_SHARE

    @property
    def events(self) -> list[Event]:
        return [*self._writer.events, *filter(None, [self._progress])] if self._writer else []

    def open(
        self, published: AddressFile, port: int, status: pb.JobStatus, tokens: list[str], is_resumed: bool
    ) -> None:
        command, values = secrets.hide(self._config.options._command)
        privacy = Privacy()
        privacy.add_tokens([*tokens, *values, *(self._subscription.secrets if self._subscription else ())])

        def hide(text: str) -> str:
            """Members hide their own secrets. This is for the tracker's, which no member need know."""
            return self._hide(privacy.hider().text(text))

        options, addresses = self._config.options, [str(address) for address in published.addresses]
        live = {"addresses": addresses, "port": port, "token": self.token} if options._command else None
        copy_to = Path(log_dir) if (log_dir := self.facts.get("log_dir")) else None
        self._writer = Writer(published.instance, live, copy_to, hide)
        self._state = {"phase": status.phase, "generation": status.generation, "world_size": status.progress.world_size}
        host = socket.gethostname()
        started = self._event(
            "started",
            f"The tracker on {host} resumed the job" if is_resumed or self.facts.get("run") else "",
            format=FORMAT,
            id=published.instance,
            job=published.job,
            command=command,
            line=secrets.hide(options._line)[0],
            folder=_folder(),
            host=host,
            addresses=addresses,
            version=__version__,
            **self.facts,
        )
        if self._subscription:
            from tracker.telling.notify import notifier

            self.notifier = notifier.Notifier(
                self._subscription,
                lambda: next(iter(self.events), started),
                partial(hidden, hide=hide),
                ends_stalls=math.isfinite(self._config.rules.hang_timeout),
            )
        self._pass_on(started)

    def advanced(self, steps: pb.Steps) -> None:
        if not self._writer or self._state["phase"] != "running":
            return
        now, shown = time.time(), progress_as_json(steps)
        series = self._state["generation"], steps.source, steps.series
        self._writer.progress = shown
        self._writer.progress_lapses = time.monotonic() + steps.due_in
        if not shown:
            return
        if series != self._series:
            self._record_progress()
        first, latest = (
            {"time": now - one.age, "step": one.step, "epoch": one.epoch, "position": one.position}
            for one in (steps.first, steps.latest)
        )
        facts = {"series": steps.series, "stride": steps.stride, "is_epoch_counted": steps.is_epoch_counted}
        self._progress = self._event("progress", "", **shown, **facts, mark=mark_of(steps), first=first, latest=latest)
        if series != self._series or now >= self._progress_due:
            age = now - self._writer.events[0]["time"] if self._writer.events else 0
            self._series, self._progress_due = series, now + max(_PROGRESS_SECONDS, age / _PROGRESS_POINTS)
            self._record_progress()

    def measured(self, vitals: Vitals) -> None:
        """Keeps a reading of the tracker's own machine, in case the two die together."""
        if not self._writer or self._state["phase"] != "running":
            return
        age, share = time.monotonic() - self._opened_at, memory_share(vitals)
        ration = _FIRST_READINGS + _MORE_READINGS * math.log1p(age / _READING_SECONDS)
        if self._readings < ration or share >= self._highest_share + _NOTABLE_RISE:
            self._readings, self._highest_share = self._readings + 1, max(self._highest_share, share)
            facts = {"host": vitals.host, "memory_used": vitals.memory_used, "memory_limit": vitals.memory_limit}
            self._writer.add(self._event("reading", "; ".join(describe_vitals(vitals)), **facts))

    def launched(self, join: pb.Join, told: pb.Provenance) -> None:
        """Each generation's launchers say the same again, and only what is news is written."""
        key, facts = (join.role_name, told.line), provenance.facts_of(join, told)
        known = self._provenance.get(key)
        has_room = known or len(self._provenance) < limits.RECORDED_LINES
        if self._writer and self._state["phase"] == "running" and has_room and provenance.is_news(facts, known):
            self._provenance[key] = facts
            self._writer.add(self._event("provenance", "", **facts))

    def tell(self, notice: Notice, words: Words) -> None:
        text = words.sentence
        match notice:
            case notices.Formed(size, generation, _, hosts):
                self._state = {"phase": "running", "generation": generation, "world_size": size}
                self._highest_share = _NOTABLE_SHARE
                rows = [[host, ranks.start, len(ranks)] for host, ranks in hosts[: limits.RECORDED_HOSTS]]
                roles = list(notice.roles[: limits.RECORDED_HOSTS]) if any(notice.roles) else []
                self._add("formed", text, hosts=rows, roles=roles)
            case notices.Blamed(failure):
                since = time.time() - max(failure.time - failure.since, 0)
                facts = {"was_starting": failure.was_starting, "cleared_host": failure.cleared_host or None}
                self._add("failure", text, since=since, **facts, **failure_as_json(failure))
            case notices.Stalled(stall):
                since, host = time.time() - stall.seconds, stall.host if stall.ranks else None
                self._add("stall", text, since=since, ranks=list(stall.ranks), host=host, role=stall.role or None)
            case notices.Waiting():
                self._add("waiting", text)
            case notices.Moving():
                self._add("moving", text)
            case notices.Straggling(rank, host):
                self._add("straggler", text, rank=rank, host=host)
            case notices.SlowedDown():
                self._add("slowdown", text)
            case notices.SlowdownOver():
                self._add("slowdown_over", text)
            case notices.Warned(warning):
                self._add("warning", text, kind=warning.kind, host=warning.host or None)
            case notices.Recovered():
                self._add("recovered", text)
            case notices.Held(ranks):
                self._add("held", text, ranks=list(ranks[: limits.LISTED_ABSENT]))
            case notices.Debugging(rank, host, origin, seconds):
                self._add("debug", text, rank=rank, host=host, origin=origin, seconds=seconds)
            case notices.Released(_, origin):
                self._add("released", text, origin=origin)
            case notices.Excluded(host):
                self._add("excluded", text, host=host)
            case notices.Readmitted(host):
                self._add("readmitted", text, host=host)
            case notices.Unhealthy(host):
                self._add("unhealthy", text, host=host)
            case notices.Restarting(cause):
                self._state["phase"] = "forming"
                self._add("restarting", text)
                self._state["generation"] = cause.generation + 1
            case notices.Ended(ending):
                self.end("ended", text, _OUTCOMES[ending.WhichOneof("kind") or ""])

    def end(self, event: str, text: str, outcome: Outcome) -> None:
        self._state["phase"] = "finished" if outcome is Outcome.FINISHED else "failed"
        self._add(event, text, outcome=outcome.value, progress=self._writer and self._writer.progress)

    def close(self, seconds: float) -> None:
        """Waits this long for the last events to be written."""
        if self._writer:
            if self._state["phase"] not in ENDED:
                self._add("left", "The tracker left the job to be resumed")
            self._writer.close()
            self._writer.closed.wait(seconds)

    def _add(self, event: str, text: str, **facts: object) -> None:
        earlier = self.events if event in ("warning", "ended") else []  # Some may be those of an earlier run.
        self._faults = faults_of([*earlier, {"warnings": self._faults}, {"event": event, **facts}])
        self._record_progress()
        self._pass_on(self._event(event, text, **facts))

    def _pass_on(self, event: Event) -> None:
        if self._writer and self.notifier:  # Not by way of the writer's thread, since a hung disk is worth telling of.
            self.notifier.tell({"step": (self._writer.progress or {}).get("step"), **event})
        if self._writer:
            self._writer.add(event)

    def _event(self, event: str, text: str, **facts: object) -> Event:
        faults = {"warnings": self._faults[:]} if self._faults else {}  # In each, since `tracker ls` reads the last.
        return {"time": time.time(), "event": event, **self._state, **faults, **facts, "text": text}

    def _record_progress(self) -> None:
        if self._writer and self._progress:
            self._writer.add(self._progress)
        self._progress = None


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return ""
