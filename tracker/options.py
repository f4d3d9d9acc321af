"""Everything that can be asked of a tracker. Each field is declared once, for `serve`, `run` and `Tracker` alike."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tracker.core.model.rules import Rules
from tracker_proto.address_file import AddressFile
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.settings import settings

if TYPE_CHECKING:
    from tracker.logs import Pipeline, Record
    from tracker.logs.render import PrefixedLines


@dataclass
class Succession:
    """For a tracker in a launcher, among others that stand by for it."""

    on_leader: Callable[[AddressFile], None]
    """Is told again and again where the leader is. It may block."""
    defers: bool
    """Another should lead at first."""
    process: str = field(default_factory=lambda: os.urandom(8).hex())
    leads: bool = False


@dataclass(frozen=True)
class Requeue:
    """What a launcher with --requeue tells the tracker that it hosts."""

    grace: float
    signals: Sequence[int]
    """Those that have asked the launcher to end. It grows as they come."""


Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Flag:
    metavar: str
    help: str
    parse: Callable[[str], object] = str
    multiple: bool = False
    for_joiners: bool = False
    """It also means something to a launcher that joins another's tracker."""


def _flag(default: Any, metavar: str, help: str, parse: Callable[[str], object] = str, **more: bool) -> Any:
    """`{}` in the help stands for the default."""
    shown = f"{default:g}" if isinstance(default, float) else default
    return field(default=default, metadata={"flag": Flag(metavar, help.format(shown), parse, **more)})


def _octal(text: str) -> int:
    if not text or text.removeprefix("0o").strip("01234567") or int(text, 8) > 0o777:
        raise ValueError(f"{text!r} is not a mode like 0640.")
    return int(text, 8)


def _log_format(text: str) -> str:
    if text.lower() not in ("text", "json"):
        raise ValueError(f"{text!r} is not one of 'text', 'json'.")
    return text.lower()


@dataclass
class Options:
    """What is None comes from the settings, or depends on other options."""

    world_size: int
    address_file: Path | None = None

    min_workers: int | None = _flag(None, "M", "Form with M or more, once nobody has joined for --last-call.", int)
    last_call: float = _flag(Rules.last_call, "SECONDS", "See --min-workers. [{}]", float)
    spares: int = _flag(Rules.spares, "S", "Let S extra workers wait for the next generation. [{}]", int)
    max_restarts: int = _flag(Rules.max_restarts, "N", "Form again after up to N failures. [{}]", int)
    max_repeats: int = _flag(
        Rules.max_repeats, "N", "End the job once one failure has come N times with no step gained. [off]", int
    )
    exclude_after: int = _flag(
        Rules.exclude_after, "N", "Leave out a host that fails N times in a row; 0 is never. [{}]", int
    )
    grow: bool = _flag(False, "", "Form again to take in late joiners, while the group is below its full size.", bool)
    preflight: str = _flag(Rules.preflight, "warn|strict|off", "Check the hosts' links and code first. [{}]")
    sort_by: str | Sequence[str] = _flag(
        ",".join(Rules.sort_by), "KEYS", "What orders ranks: task, host or labels. [{}]"
    )
    hosts: str | Sequence[str] | None = _flag(None, "LIST", "The job's hosts, as in a,b or n[1-4].")
    job: str | None = _flag(None, "NAME", "Refuse workers of any other job. [TRACKER_JOB]", for_joiners=True)

    timeout: float | None = _flag(
        None, "SECONDS", "For the group to form; 0 is no limit. [600]", float, for_joiners=True
    )
    heartbeat_timeout: float | None = _flag(None, "SECONDS", "Silence that means death. [30]", float, for_joiners=True)
    resume_timeout: float = _flag(Rules.resume_timeout, "SECONDS", "For a dropped connection to come back. [{}]", float)
    hang_warn: float = _flag(
        Rules.hang_warn, "SECONDS", "Name the rank that stalls the job this long; 0 is off. [{}]", float
    )
    hang_timeout: float | None = _flag(None, "SECONDS", "A stall this long is a failure. [off]", float)
    progress: str | None = _flag(
        None, "REGEX", "Read steps from lines, by the groups step and total. [guessed]", for_joiners=True
    )
    slow_window: float = _flag(
        Rules.slow_window, "SECONDS", "Judge stragglers and slowdowns over this time; 0 is off. [{}]", float
    )
    stop_on: str | Sequence[str] = _flag(
        (), "KIND,…", "Fail at once on these kinds of warning, as in nan,unsynced.", multiple=True
    )
    linger: float | str = _flag(0, "SECONDS|forever", "Stay up after the job has ended. [{}]")

    host: str | None = _flag(None, "HOST", "Listen on this address only. [all interfaces]")
    port: int | str | None = _flag(None, "PORT|A-B", "0 takes any. [29600, or any with --address-file]")
    advertise: str | None = _flag(
        None, "HOST", "The host, interface or subnet that others should dial.", for_joiners=True
    )
    address_file_mode: int | None = _flag(None, "MODE", "The address file's permissions. [0600 with a token]", _octal)
    http_port: int | None = _flag(None, "PORT", "Serve a status page and metrics.", int)
    xgboost_port: int | None = _flag(None, "PORT", "Serve unmodified XGBoost workers.", int)
    xgboost_allow: Sequence[str] = _flag((), "CIDR", "A network whose XGBoost workers may connect.", multiple=True)

    no_auth: bool = _flag(False, "", "Admit everyone, without a token; or join such a tracker.", bool, for_joiners=True)
    tls_cert: str | None = _flag(None, "FILE", "Your own certificate, in place of the token's.")
    tls_key: str | None = _flag(None, "FILE", "Its key.")
    tls_ca: str | None = _flag(None, "FILE", "Admit only callers with a certificate from this authority.")

    log_format: str = _flag("text", "text|json", "How lines are printed. [{}]", _log_format)
    log_file: Path | None = _flag(None, "FILE", "Append a copy of the log, as JSON lines.")
    log_dir: Path | None = _flag(None, "DIR", "Write each rank's lines to DIR/generation-G/rank-R.log.")
    keep_logs: str | None = _flag(None, "SIZE", "How much of the log to keep for `tracker logs`; 0 is none. [32MiB]")
    log_pipeline: "str | Pipeline | None" = _flag(
        None, "SPEC", "Filter the log, as in \"level('warning') | ranks(0, 1)\"."
    )
    log_ops: Sequence[str] = _flag((), "MODULE", "A module with your own pipeline ops.", multiple=True)
    state: Path | None = _flag(None, "FILE|etcd://…", "Keep a journal, so that the job outlives this tracker.")

    notify: str | Sequence[str] = _flag(
        (), "URL", "Post failures, stalls and the end here. [TRACKER_NOTIFY]", multiple=True, for_joiners=True
    )
    notify_command: str | None = _flag(None, "COMMAND", "Run this with the same JSON on its stdin.", for_joiners=True)
    notify_on: str | Sequence[str] | None = _flag(None, "A,B", "The record's events to tell of.", for_joiners=True)

    # Only for `Tracker`. A token on a command line would show in `ps`.
    token: str | None = None
    plaintext: bool | None = None
    """The commands' flag sets TRACKER_PLAINTEXT instead, which their ranks and far launchers inherit."""
    on_log: "Callable[[Record], object] | None" = None

    _like_rabit: bool = False
    _command: str = ""
    """If set, the job has a record in the user's own folder."""
    _line: str = ""
    """Of `tracker serve`, as it was typed."""
    _launcher_weight: int = 0
    _size_source: str = ""
    _guest_token: str = ""
    """One that follows from the job's name. It gives a seat, and nobody else's lines."""
    _also_at_default_port: bool = False
    _succession: Succession | None = None
    _known_as: str | None = None
    """The name by which the other launchers find this machine."""
    _is_private: bool = False
    """No other launcher can come."""
    _hides_lines: bool = False
    _prefixed_lines: "PrefixedLines | None" = None
    _own_launcher: pb.Join | None = None
    _requeue: Requeue | None = None

    @property
    def notifies(self) -> bool:
        return bool(self.notify or settings.notify) or (self.notify_command, self.notify_on) != (None, None)


FLAGS: dict[str, Flag] = {one.name: one.metadata["flag"] for one in fields(Options) if one.metadata}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
