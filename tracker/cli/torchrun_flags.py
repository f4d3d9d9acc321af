"""torchrun's command line, in our terms. docs/launching.md has the table."""

import os
import re
from typing import Any

import click

from tracker.options import spelled
from tracker_proto.addresses import Address, parse_address, split_list
from worker._common.console import say
from worker._common.variables import BoolVar, read

_SWITCHES = ("standalone", "module", "no_python", "run_path", "virtual_local_rank")
_VALUES = (
    *("nnodes", "node_rank", "master_addr", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
    *("monitor_interval", "start_method", "event_log_handler", "redirects", "tee", "local_ranks_filter", "local_addr"),
    *("duplicate_stdout_filters", "duplicate_stderr_filters", "logs_specs", "signals_to_handle", "shutdown_timeout"),
    "log_line_prefix_template",
)
ONLY_TORCHRUNS = (*_SWITCHES, *_VALUES)
_SHARED = {
    "procs": "nproc_per_node",
    "max_restarts": "max_restarts",
    "log_dir": "log_dir",
    "master_port": "master_port",
    "role": "role",
}
_SPELLINGS = [spelled(name) for name in (*ONLY_TORCHRUNS, *_SHARED.values(), "numa_binding")]
_SHORT = {"module": ["-m"], "redirects": ["-r"], "tee": ["-t"]}
_C10DS_PORT = 29400
_SIGNALS = {"SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"}
_NO_MEANING = (
    "read_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "use_libuv",
)
_REFUSED = {
    "duplicate_stdout_filters": "read the lines with `tracker logs --pipeline \"grep('…')\"`",
    "duplicate_stderr_filters": "read the lines with `tracker logs --pipeline \"grep('…')\"`",
    "event_log_handler": "the job's events are in `tracker report --json`",
    "logs_specs": "use --log-dir, --log-file or --log-pipeline",
}
_UNUSED_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "--hang-timeout",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "--http-port, which serves /healthz",
}
_PREFIX_VARIABLES = ("PET_LOG_LINE_PREFIX_TEMPLATE", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
# A site may set their variables for all its jobs, so they do not show that a command line was written for torchrun.
_AMBIENT = {"shutdown_timeout", "log_line_prefix_template"}


def options() -> list[click.Option]:
    return [
        click.Option([*_SHORT.get(name, []), spelled(name)], is_flag=name in _SWITCHES, hidden=True)
        for name in ONLY_TORCHRUNS
    ]


def unabbreviated(flag: str) -> str | None:
    """torchrun takes any start of a flag that is no other's, and `--nnode` and `--nproc` are often pasted."""
    whole = [spelling for spelling in _SPELLINGS if spelling.startswith(flag.replace("_", "-"))]
    return whole[0] if len(whole) == 1 and whole[0] != flag else None


def from_variables(command: click.Command, given: dict[str, Any]) -> dict[str, Any]:
    """What PET_* variables add to the flags. In a worker of another launcher, they were meant for that one."""
    if read("TORCHELASTIC_RUN_ID"):
        return {}
    found: dict[str, Any] = {}
    for option in command.params:
        name = str(option.name)
        variable = f"PET_{_SHARED.get(name, name).upper()}"
        if name not in given and (name in ONLY_TORCHRUNS or name in _SHARED) and (text := read(variable)):
            try:
                is_switch = name in _SWITCHES
                found[name] = BoolVar(variable, False).get() if is_switch else option.type.convert(text, None, None)
            except click.BadParameter as error:
                raise ValueError(f"{variable} is malformed: {error.message}") from None
    if "grace" not in given and "shutdown_timeout" not in {**given, **found}:
        found["shutdown_timeout"] = read("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if "log_line_prefix_template" not in given and (holder := next(filter(read, _PREFIX_VARIABLES), None)):
        found["log_line_prefix_template"] = os.environ[holder].strip("\ufeff\r\n")  # Its spaces count.
    return {name: value for name, value in found.items() if value not in ("", None) and value is not False}


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Replaces torchrun's flags by the fields of `LaunchFlags`. Raises ValueError."""
    theirs = {name: given[name] for name in ONLY_TORCHRUNS if given.get(name, "") != ""}
    ours = {name: value for name, value in given.items() if name not in ONLY_TORCHRUNS}
    for name, instead in _REFUSED.items():
        if theirs.get(name, "null") not in ("null", "default"):
            raise ValueError(f"torchrun's {spelled(name)} is not supported; {instead}")
    for variable, instead in _UNUSED_VARIABLES.items():
        if read(variable) not in ("", "0"):
            say(f"warning: torchrun's {variable} has no effect here; use {instead}")
    if other := sorted(set(split_list(theirs.get("signals_to_handle", "").upper())) - _SIGNALS):
        raise ValueError(f"--signals-to-handle cannot pass on {other[0]}; use one of {', '.join(sorted(_SIGNALS))}")
    added = {name: theirs[name] for name in _SWITCHES if name in theirs}
    added |= {name: _streams(f"--{name}", theirs[name]) for name in ("redirects", "tee") if name in theirs}
    added["shown_ranks"] = [
        int(_number("--local-ranks-filter", one)) for one in split_list(theirs.get("local_ranks_filter", ""))
    ]
    added["is_torchruns"] = bool(theirs.keys() - _AMBIENT)
    added["line_prefix"] = theirs.get("log_line_prefix_template", "")
    if "shutdown_timeout" in theirs:
        added["grace"] = _number("--shutdown-timeout", theirs["shutdown_timeout"])
    if "local_addr" in theirs:
        added["advertise"] = theirs["local_addr"]
    if not theirs.get("standalone"):
        added |= _rendezvous(theirs)
    if "nnodes" in theirs:
        added["nodes"] = _nodes(theirs["nnodes"])
    elif added.keys() & {"endpoint", "master_addr", "node_rank"}:
        added["nodes"] = (1, 1)
    return added | ours


def _rendezvous(theirs: dict[str, Any]) -> dict[str, Any]:
    backend, endpoint = theirs.get("rdzv_backend", "static").strip().lower(), theirs.get("rdzv_endpoint", "").strip()
    if backend not in ("static", "c10d", "tracker"):
        raise ValueError(f"--rdzv-backend {backend} is not supported; use c10d, and for standbys --state etcd://…")
    added = _configuration(theirs.get("rdzv_conf", ""))
    if theirs.get("rdzv_id", "none") != "none":
        added["job"] = theirs["rdzv_id"]
    if backend == "tracker":
        return added | ({"address": endpoint} if endpoint else {})
    if endpoint.endswith(":0"):  # Any port, which only one machine can mean.
        if _nodes(theirs.get("nnodes", "1"))[1] > 1:
            raise ValueError(f"The other launchers cannot guess the port of --rdzv-endpoint {endpoint}; give one")
        added["standalone"] = True
    elif endpoint:
        added["endpoint"] = _address("--rdzv-endpoint", endpoint)
    if backend == "static" and "node_rank" in theirs:
        added["node_rank"] = int(_number("--node-rank", theirs["node_rank"]))
    if "master_addr" in theirs:
        added["master_addr"] = _address("--master-addr", theirs["master_addr"]).host
    return added


def _configuration(text: str) -> dict[str, Any]:
    added: dict[str, Any] = {}
    # A YAML file or a second shell leaves its quotes in.
    for entry in filter(str.strip, re.sub("[\"']", "", text).split(",")):
        key, _, value = (part.strip().lower() for part in entry.partition("="))
        if key in ("timeout", "join_timeout", "last_call_timeout"):
            added["last_call" if key == "last_call_timeout" else "timeout"] = _number(f"--rdzv-conf's {key}", value)
        elif key == "is_host":
            added[key] = value in ("1", "true", "t", "yes", "y")
        elif key not in _NO_MEANING and (key, value) != ("store_type", "tcp"):
            raise ValueError(f"--rdzv-conf {key}={value} is not supported; leave it out")
    return added


def _nodes(text: str) -> tuple[int, int]:
    span = re.fullmatch(r"\s*([0-9]{1,7})\s*(?::\s*([0-9]{1,7})\s*)?", text)
    if not span or not 0 < int(span[1]) <= int(span[2] or span[1]):
        raise ValueError(f"--nnodes takes a number, or MIN:MAX; not {text!r}")
    return int(span[1]), int(span[2] or span[1])


def _streams(flag: str, text: str) -> dict[str, int]:
    """By local rank, where the empty key stands for all: 1 is stdout, 2 stderr, and 3 both."""
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text := text.replace(" ", "")):
        raise ValueError(f"{flag} takes 0 to 3, or LOCAL_RANK:0 to 3 in a list; not {text!r}")
    return {rank: int(streams) for rank, _, streams in (entry.rpartition(":") for entry in text.split(","))}


def _address(flag: str, text: str) -> Address:
    try:
        return parse_address(text, _C10DS_PORT)
    except ValueError as error:
        raise ValueError(f"{flag} is malformed: {error}") from None


def _number(flag: str, text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", text.strip()):
        raise ValueError(f"{flag} takes a number, not {text!r}")
    return float(text)
