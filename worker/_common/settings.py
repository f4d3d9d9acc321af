"""Every setting of both sides, from which the docs' table is made. The probe cannot import this, and reads its own."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

from worker._common.tokens import check_token
from worker._common.variables import BoolVar, ExtrasVar, FloatVar, StrVar, Var, read

_T = TypeVar("_T")


class _MillisecondsVar(FloatVar[float]):
    _expected = "a finite non-negative number"

    def _parse(self, text: str) -> float:
        if not 0 <= (number := float(text)) < math.inf:
            raise ValueError(text)
        return number


class _SecondsVar(FloatVar[float]):
    _expected = "a number of seconds, such as 90 or 2.5"


class _TokenVar(StrVar[None]):
    def _checked(self, text: str) -> str:
        return check_token(text, self.name)


class _LabelsVar(Var[dict[str, str], None]):
    _types = (dict,)
    _expected = "a list like rack=r7,gpu=h100, with each name once"

    def _parse(self, text: str) -> dict[str, str]:
        labels: dict[str, str] = {}
        for entry in filter(str.strip, re.split(r"[,;\n]|\s+(?=[^\s=,;]+=)", text)):
            key, value = map(str.strip, entry.split("="))
            if not key or labels.setdefault(key, value) != value:
                raise ValueError(text)
        return labels

    def _format(self, value: dict[str, str]) -> str:
        return ",".join(f"{key}={label}" for key, label in value.items())


def _describe(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return f"{default:g}" if isinstance(default, float) else str(default or "none")


class Setting(Generic[_T]):
    """A value forced in code, else the environment's, else the default."""

    def __init__(
        self,
        var: Var[Any, Any],
        meaning: str,
        *,
        derive: Callable[[], _T] | None = None,
        default_text: str = "",
        secret: bool = False,
    ) -> None:
        self.var = var
        self.meaning = meaning
        self.secret = secret
        self.default_text = default_text or _describe(var.default)
        self.forced: str | None = None
        self._derive = derive

    @property
    def origin(self) -> str:
        return "forced" if self.forced is not None else "environment" if read(self.var.name) else "default"

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if self.forced is not None:
            return cast(_T, self.var._checked(self.forced) if self.forced or self.var.default is not None else None)
        return self._derive() if self._derive and self.origin == "default" else cast(_T, self.var.get())

    def __set__(self, instance: object, value: _T) -> None:
        self.forced = "" if value is None and self.var.default is None else self.var._text_of(value)

    def __delete__(self, instance: object) -> None:
        self.forced = None


def default_connect_timeout(timeout: float) -> float:
    """Schedulers start the tracker's machine at a time of their own choosing."""
    is_scheduled = settings.detect and (read("KUBERNETES_SERVICE_HOST") or (not settings.seat and _is_launched()))
    return timeout if is_scheduled else 15.0


def _is_launched() -> bool:
    from worker._common.schedulers import is_launched  # A launcher's child never needs them.

    return is_launched()


def _slurm_job() -> str | None:
    job, restarts = read("SLURM_JOB_ID"), read("SLURM_RESTART_COUNT")
    return (f"{job}-r{restarts}" if restarts not in ("", "0") else job) if job else None


def _text(name: str, meaning: str, *, secret: bool = False) -> Setting[str | None]:
    return Setting(StrVar(name, None), meaning, secret=secret)


def _token(name: str, meaning: str) -> Setting[str | None]:
    return Setting(_TokenVar(name, None), meaning, secret=True)


def _seconds(name: str, default: float, meaning: str) -> Setting[float]:
    return Setting(_SecondsVar(name, default), meaning)


class Settings:
    """Reading gives the typed value, assigning forces it, and `del` unforces it."""

    __slots__ = ()

    address_file = _text("TRACKER_ADDRESS_FILE", "A file that holds the tracker's address")
    address = _text("TRACKER_ADDRESS", "The tracker's host[:port], or a list of candidates")
    hosts = _text("TRACKER_HOSTS", "The workers' hosts; the tracker is on the first")
    detect = Setting[bool](BoolVar("TRACKER_DETECT", True), "Read the variables of schedulers and launchers")
    timeout = _seconds("TRACKER_TIMEOUT", 600.0, "Seconds for the group to form")
    connect_timeout = Setting[float](
        _SecondsVar("TRACKER_CONNECT_TIMEOUT", 15.0),
        "Seconds to reach the tracker",
        derive=lambda: default_connect_timeout(settings.timeout),
        default_text="15; under a launcher or in Kubernetes, TRACKER_TIMEOUT",
    )
    heartbeat_timeout = _seconds("TRACKER_HEARTBEAT_TIMEOUT", 30.0, "Seconds of silence that mean death")
    reconnect_timeout = _seconds("TRACKER_RECONNECT_TIMEOUT", 60.0, "Seconds for a tracker with --state to return")
    job = Setting[str | None](
        StrVar("TRACKER_JOB", None),
        "The job's name; none matches any",
        derive=_slurm_job,
        default_text="Slurm's job id and restart count",
    )
    token = _token("TRACKER_TOKEN", "The secret that admits a caller")
    read_token = _token("TRACKER_READ_TOKEN", "The tracker's read-only token, in place of a random one")
    task_id = _text("TRACKER_TASK_ID", "This worker's lasting name, which orders ranks")
    advertise = _text("TRACKER_ADVERTISE", "The host that others should dial to reach this machine")
    labels = Setting[dict[str, str] | None](
        _LabelsVar("TRACKER_LABELS", None), "This worker's labels, as in rack=r7,gpu=h100"
    )
    plaintext = Setting[bool](BoolVar("TRACKER_PLAINTEXT", False), "Do not encrypt; both sides need it")
    tls_ca = _text("TRACKER_TLS_CA", "The authority that signed the tracker's --tls-cert")
    tls_cert = _text("TRACKER_TLS_CERT", "The caller's certificate, for mutual TLS")
    tls_key = _text("TRACKER_TLS_KEY", "The key of that certificate")
    etcd_password = _text("TRACKER_ETCD_PASSWORD", "The password of the user in --state etcd://USER@…", secret=True)
    notify = _text("TRACKER_NOTIFY", "The URLs to notify, unless `--notify` is given", secret=True)
    keep_logs = Setting[str](StrVar("TRACKER_KEEP_LOGS", "32MiB"), "The default of `--keep-logs`; 0 keeps no log")
    ssh = Setting[str](StrVar("TRACKER_SSH", "ssh"), "The command that `--ssh` uses, with any options")
    public_grpc = Setting[bool](BoolVar("TRACKER_PUBLIC_GRPC", False), "Use only grpcio's public API, which is slower")
    slow_ms = Setting[float](
        _MillisecondsVar("TRACKER_SLOW_MS", 0.0), "Report start-up steps and barriers slower than this; 0 is off"
    )
    debug = Setting[dict[str, list[str]]](
        ExtrasVar("TRACKER_DEBUG", ""), "Topics to trace: discovery[env, file, dial], rpc[KIND, ...]"
    )
    seat = _text("TRACKER_SEAT", "Set by `tracker run`: the seat that a child speaks for", secret=True)
    seat_token = _token("TRACKER_SEAT_TOKEN", "Set by `tracker run`: a token that only takes that seat")
    agent = _text("TRACKER_AGENT", "Set by `tracker run`: the socket at which a child's probe calls in")
    local = _text(
        "TRACKER_LOCAL", "Set by `tracker run`: the socket at which a child joins. Without it, it dials the tracker"
    )
    preload = _text("TRACKER_PRELOAD", "Set by `tracker run --warm`: the packages whose import the probe notes")
    call = _text("TRACKER_CALL", "Set for `tracker.launch`: the file in which a rank finds the function")
    parked = _text("TRACKER_PARKED", "Set by `tracker run --warm`: what a parked process waits on")
    modules = _text("TRACKER_MODULES", "Set by `tracker run` for its first rank: the probe lists loaded modules")
    debugger = _text("TRACKER_DEBUGGER", "Set by `tracker run --debug`: the socket at which a rank waits for a session")
    ptracer = _text(
        "TRACKER_PTRACER", "Set by `tracker run` where Yama is on: the process whose py-spy may read a child"
    )

    @contextlib.contextmanager
    def override(self, **values: Any) -> Iterator[None]:
        """Forces settings for a block."""
        if unknown := values.keys() - DECLARED.keys():
            raise AttributeError(f"There is no setting {min(unknown)!r}; there are: {', '.join(DECLARED)}")
        earlier = {name: DECLARED[name].forced for name in values}
        try:
            for name, value in values.items():
                setattr(self, name, value)
            yield
        finally:
            for name, forced in earlier.items():
                DECLARED[name].forced = forced


settings: Settings = Settings()
DECLARED: dict[str, Setting[Any]] = {name: one for name, one in vars(Settings).items() if isinstance(one, Setting)}


def check_all() -> None:
    """Raises ValueError for the first variable that is malformed."""
    for name in DECLARED:
        getattr(settings, name)


def is_set(name: str) -> bool:
    return DECLARED[name].origin != "default"


def undeclared_variables() -> list[str]:
    """Variables that look like ours but are not, apart from those that Kubernetes injects."""
    known = {setting.var.name for setting in DECLARED.values()}
    injected = re.compile(r"TRACKER_(\w+_)?(PORT(_\d+_\w+)?|SERVICE_\w+)")
    alike = (name for name in os.environ if name.upper().startswith(("TRACKER", "TRAKER")))
    return sorted(name for name in alike if name not in known and not injected.fullmatch(name))
