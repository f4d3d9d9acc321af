"""The core's notices, as the events of the job's record."""

import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tracker.config import Config
from tracker.core.model.notices import (
    Blamed,
    Ended,
    Excluded,
    Formed,
    Moving,
    Notice,
    Readmitted,
    Restarting,
    Stalled,
    Straggling,
    Unhealthy,
)
from tracker.records import secrets
from tracker.records.events import ENDED, FORMAT, Event, Outcome
from tracker.records.writer import Writer
from tracker.status_json import failure_as_json
from tracker.telling.describe import Words
from tracker_proto import __version__, limits
from tracker_proto.address_file import AddressFile
from tracker_proto.v1 import tracker_pb2 as pb

_SHORTEST_TOKEN = 4  # Hiding any shorter one would garble the text, and give the token away.
_SHORTEST_VALUE = 6  # The same, and a flag that only looks secret may have a value such as `False`.
_OUTCOMES = {
    "finished": Outcome.FINISHED,
    "failure": Outcome.FAILED,
    "stopped": Outcome.STOPPED,
    "join_timeout": Outcome.TIMED_OUT,
}


class Recorder:
    def __init__(self, config: Config, hide: Callable[[str], str]) -> None:
        self.token = os.urandom(24).hex()
        """Lets this user's commands in. It is worth nothing once this process has gone, however it goes."""
        self._config = config
        self._hide = hide
        self._writer: Writer | None = None
        self._state: dict[str, Any] = {}

    @property
    def events(self) -> list[Event]:
        return self._writer.events if self._writer else []

    def open(
        self, published: AddressFile, port: int, status: pb.JobStatus, tokens: list[str], is_resumed: bool
    ) -> None:
        command, values = secrets.hide(self._config.options._command)
        stand_ins = {token: "[token]" for token in tokens if len(token) >= _SHORTEST_TOKEN}
        stand_ins |= {value: secrets.HIDDEN for value in values if len(value) >= _SHORTEST_VALUE}

        def hide(text: str) -> str:
            for secret, stand_in in stand_ins.items():  # A script may print its variables or its arguments.
                text = text.replace(secret, stand_in)
            return self._hide(text)

        options, addresses = self._config.options, [str(address) for address in published.addresses]
        live = {"addresses": addresses, "port": port, "token": self.token} if options._command else None
        copy_to = Path(options.log_dir).expanduser().absolute() if options.log_dir else None
        self._writer = Writer(published.instance, live, copy_to, hide)
        self._state = {"phase": status.phase, "generation": status.generation, "world_size": status.progress.world_size}
        host = socket.gethostname()
        self._add(
            "started",
            f"The tracker on {host} resumed the job" if is_resumed else "",
            format=FORMAT,
            id=published.instance,
            job=published.job,
            command=command,
            folder=_folder(),
            host=host,
            addresses=addresses,
            version=__version__,
        )

    def tell(self, notice: Notice, words: Words) -> None:
        text = words.sentence
        match notice:
            case Formed(size, generation, _, hosts):
                self._state = {"phase": "running", "generation": generation, "world_size": size}
                rows = [[host, ranks.start, len(ranks)] for host, ranks in hosts[: limits.RECORDED_HOSTS]]
                self._add("formed", text, hosts=rows)
            case Blamed(failure):
                since = time.time() - max(failure.time - failure.since, 0)
                self._add("failure", text, since=since, **failure_as_json(failure))
            case Stalled(stall):
                host = stall.host if stall.ranks else None
                self._add("stall", text, since=time.time() - stall.seconds, ranks=list(stall.ranks), host=host)
            case Moving():
                self._add("moving", text)
            case Straggling(rank, host):
                self._add("straggler", text, rank=rank, host=host)
            case Excluded(host):
                self._add("excluded", text, host=host)
            case Readmitted(host):
                self._add("readmitted", text, host=host)
            case Unhealthy(host):
                self._add("unhealthy", text, host=host)
            case Restarting(cause):
                self._state["phase"] = "forming"
                self._add("restarting", text)
                self._state["generation"] = cause.generation + 1
            case Ended(ending):
                self._state["phase"] = "finished" if ending.HasField("finished") else "failed"
                self._add("ended", text, outcome=_OUTCOMES[ending.WhichOneof("kind") or ""].value)

    def close(self, seconds: float) -> None:
        """Waits this long for the last events to be written."""
        if self._writer:
            if self._state["phase"] not in ENDED:
                self._add("left", "The tracker left the job to be resumed")
            self._writer.close()
            self._writer.closed.wait(seconds)

    def _add(self, event: str, text: str, **facts: object) -> None:
        if self._writer:
            self._writer.add({"time": time.time(), "event": event, **self._state, **facts, "text": text})


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return ""
