"""Options, checked and completed before anything is opened or bound."""

import ipaddress
import math
import os
import re
import socket

from tracker.core.model.rules import Rules
from tracker.logs import spec
from tracker.logs.patterns import StepPattern
from tracker.logs.pipeline import Pipeline
from tracker.options import Options
from tracker_proto import limits
from tracker_proto.addresses import DEFAULT_PORT, split_list
from tracker_proto.kinds import OF_TRAINING, WarningKind
from tracker_proto.limits import whole_number
from worker._common import hostlist
from worker._common.settings import settings
from worker._common.timeouts import limit
from worker._common.tokens import NO_AUTH, check_token

_SHORTEST_WINDOW = 2.0  # Probes report once a second.
_MOST_TIMES = 2**32 - 1  # What the protocol's counts can hold.


class Config:
    """Raises ValueError."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.rules = _rules(options)
        self.ports = _ports(options)
        self.linger = _linger(options.linger)
        self.job = str((settings.job if options.job is None else options.job) or "").strip()
        limits.check_name("--job", self.job)
        if re.search(r"\s#", self.job):
            raise ValueError(f"--job {self.job!r} would start a comment in the address file; remove the #")
        self.token = check_token(options.token or settings.token or "", "the token")
        if self.token == NO_AUTH and not options.no_auth:
            raise ValueError(f"The token {NO_AUTH!r} is everyone's; choose a secret one, or give --no-auth")
        self.read_token = settings.read_token or ""
        if self.read_token and self.read_token == self.token:
            raise ValueError("TRACKER_READ_TOKEN must differ from the token that controls the job")
        self.plaintext = settings.plaintext if options.plaintext is None else options.plaintext
        if self.plaintext and options.tls_cert:
            raise ValueError("--plaintext or TRACKER_PLAINTEXT turns TLS off, and --tls-cert turns it on; give one")
        self.advertise = settings.advertise if options.advertise is None else options.advertise
        self.slow_seconds = settings.slow_ms / 1000 or math.inf
        self.kept_bytes = _kept_bytes(options)
        pipeline = options.log_pipeline
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else spec.load(pipeline or "", options.log_ops)
        self.xgboost_networks = [_network(text) for entry in options.xgboost_allow for text in split_list(entry)]
        if options.progress:
            StepPattern(options.progress)
        if options.log_format not in ("text", "json"):
            raise ValueError(f"--log-format must be text or json, not {options.log_format!r}")
        if bool(options.tls_cert) != bool(options.tls_key) or (options.tls_ca and not options.tls_cert):
            raise ValueError("TLS needs both --tls-cert and --tls-key; --tls-ca adds a check of callers' certificates")
        paths = [os.path.realpath(path) for path in (options.address_file, options.log_file, options.state) if path]
        if len(set(paths)) < len(paths):
            raise ValueError("--address-file, --log-file and --state must be different files")
        for flag, port in (("--http-port", options.http_port), ("--xgboost-port", options.xgboost_port)):
            whole_number(flag, port or 0, 0, 65535)
        if (mode := options.address_file_mode) is not None:
            whole_number("--address-file-mode (0o777 at most)", mode, 0, 0o777)


def _rules(options: Options) -> Rules:
    size = whole_number("The world size (-n)", options.world_size, 1, limits.WORLD_SIZE)
    keys = split_list(options.sort_by) if isinstance(options.sort_by, str) else options.sort_by
    heartbeat = settings.heartbeat_timeout if options.heartbeat_timeout is None else options.heartbeat_timeout
    if not options.last_call >= 0:
        raise ValueError(f"--last-call must be 0 or more seconds, not {options.last_call}")
    if not (options.slow_window == 0 or options.slow_window >= _SHORTEST_WINDOW):
        raise ValueError(
            f"--slow-window must be {_SHORTEST_WINDOW:g} or more seconds, or 0 for off; not {options.slow_window}"
        )
    try:
        listed = options.hosts if isinstance(options.hosts, str) else ",".join(options.hosts or ())
        hosts = hostlist.expand(listed) if listed else []
    except ValueError as error:
        raise ValueError(f"--hosts is malformed: {error}") from None
    if (preflight := str(options.preflight).strip().lower()) not in ("warn", "strict", "off"):
        raise ValueError(f"--preflight must be warn, strict or off, not {options.preflight!r}")
    least = size if options.min_workers is None else options.min_workers
    return Rules(
        world_size=size,
        min_workers=whole_number("--min-workers", least, 1, size),
        launcher_weight=options._launcher_weight,
        size_source=options._size_source,
        spares=whole_number("--spares", options.spares, 0, limits.WORLD_SIZE),
        max_restarts=whole_number("--max-restarts", options.max_restarts, 0, _MOST_TIMES),
        max_repeats=whole_number("--max-repeats", options.max_repeats, 0, _MOST_TIMES),
        exclude_after=whole_number("--exclude-after", options.exclude_after, 0, _MOST_TIMES),
        grow=bool(options.grow),
        preflight=preflight,
        sort_by=tuple(key.lower() if key.lower() in ("task", "host") else key for key in keys),
        hosts=tuple(hosts),
        timeout=limit(settings.timeout if options.timeout is None else options.timeout),
        timeout_per_join=options._like_rabit,
        last_call=options.last_call and limit(options.last_call),
        heartbeat_timeout=limit(heartbeat),
        resume_timeout=limit(options.resume_timeout),
        hang_warn=limit(options.hang_warn),
        hang_timeout=limit(options.hang_timeout),
        slow_window=limit(options.slow_window),
        stop_on=_stop_on(options),
        own_machine=socket.gethostname(),
        own_launcher=options._own_launcher,
    )


def _stop_on(options: Options) -> frozenset[str]:
    entries = [options.stop_on] if isinstance(options.stop_on, str) else options.stop_on
    kinds = frozenset(kind.lower().replace("-", "_") for entry in entries for kind in split_list(entry))
    if unknown := sorted(kinds - set(WarningKind)):
        known = ", ".join(sorted(kind.value for kind in WarningKind))
        raise ValueError(f"--stop-on knows no kind {unknown[0]!r}; the kinds are {known}")
    if (unwatched := sorted(kinds & OF_TRAINING - {WarningKind.NAN})) and not options.slow_window:
        raise ValueError(f"--slow-window 0 turns off the check for --stop-on {unwatched[0]}; give only one")
    return kinds


def _ports(options: Options) -> range:
    if options.port is None:
        return range(1) if options.address_file else range(DEFAULT_PORT, DEFAULT_PORT + 1)
    span = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", str(options.port))
    if not span or not int(span[1]) <= int(span[2] or span[1]) <= 65535:
        raise ValueError(f"--port takes a port up to 65535, 0 for any, or a range A-B; not {options.port!r}")
    return range(int(span[1]), int(span[2] or span[1]) + 1)


def _linger(value: float | str) -> float:
    text = str(value).strip().lower()
    if not re.fullmatch(r"forever|inf|[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", text):
        raise ValueError(f"--linger takes seconds or 'forever', not {value!r}")
    return math.inf if text == "forever" else float(text)


def _kept_bytes(options: Options) -> int:
    if not options._command:
        if options.keep_logs:
            raise ValueError("A tracker inside a program keeps no record and no log; give log_file in its place")
        return 0
    is_flag = options.keep_logs is not None
    name, text = ("--keep-logs", options.keep_logs) if is_flag else ("TRACKER_KEEP_LOGS", settings.keep_logs)
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)\s*(?:([kmgt])i?)?b?", str(text).strip().lower())
    size = int(float(found[1]) * limits.KIB ** " kmgt".index(found[2] or " ")) if found else -1
    if size and size < limits.KIB:  # Nobody who writes 64 means bytes.
        raise ValueError(f"{name} takes a size of at least 1KiB, as in 100MiB or 1G, or 0 for none; not {text!r}")
    return size


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"--xgboost-allow takes a network like 10.0.0.0/8, not {text!r}") from None
