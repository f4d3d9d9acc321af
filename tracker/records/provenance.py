"""How to run a job again: what the record keeps of it, and its section of the report."""

import shlex
from collections.abc import Sequence
from typing import Any

from tracker.records.events import Event
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.secrets import HIDDEN
from worker._common.text import count, cut, inert

TITLE = "To run it again"
Launch = dict[str, Any]
# The text names these, and the JSON has all.
_MAIN_PACKAGES = (
    *("torch", "jax", "jaxlib", "xgboost", "tensorflow", "keras", "flax", "lightning", "pytorch_lightning"),
    *("transformers", "accelerate", "deepspeed", "datasets", "peft", "trl", "vllm", "sglang", "ray", "triton"),
    *("flash_attn", "torchvision", "numpy"),
)


def facts_of(join: pb.Join, told: pb.Provenance) -> dict[str, Any]:
    """The keys of a `provenance` event. Its packages are pairs, which `redact` reaches."""
    packages = sorted(told.packages.items())[: limits.RECORDED_PACKAGES]
    return {
        "role": join.role_name,
        "host": join.machine,
        "line": cut(told.line, limits.LAUNCH_LINE_CHARS),
        "folder": cut(told.folder, 4 * limits.KIB),
        "commit": told.commit[: limits.NAME_BYTES],
        "is_dirty": told.is_dirty if told.HasField("is_dirty") else None,
        "python": told.python[: limits.NAME_BYTES],
        "packages": [[text[: limits.NAME_BYTES] for text in package] for package in packages],
    }


def is_news(facts: dict[str, Any], known: dict[str, Any] | None) -> bool:
    return known is None or any(value not in ("", None, [], known[key]) for key, value in facts.items())


def launches(events: Sequence[Event]) -> list[Launch]:
    """One for `tracker serve`, if that was the tracker, and one for each line that has started a role."""
    first, found = events[0], {}
    if isinstance(line := first.get("line"), str) and line:
        found[None, line] = {"host": first["host"], "line": line, "folder": str(first.get("folder", ""))}
    for event in events:
        if event["event"] == "provenance":
            found[event["role"], event["line"]] = event
    groups = [event for event in events if event["event"] == "formed"]
    return [
        {
            **{key: one.get(key) or None for key in ("role", "host", "line", "folder", "commit", "python")},
            "launchers": _launchers(groups[-1], one["role"]) if groups and "role" in one else None,
            "is_dirty": one.get("is_dirty") if isinstance(one.get("is_dirty"), bool) else None,
            "packages": dict(one.get("packages", ())),
        }
        for one in found.values()
    ]


def _launchers(formed: Event, role: str) -> int:
    return list(formed["roles"]).count(role) if formed.get("roles") else len(formed["hosts"])


def as_lines(some: Sequence[Launch]) -> list[str]:
    """For a shell, so all but the commands are comments. They are safe for a terminal."""
    has_roles = len({one["role"] for one in some} - {None}) > 1
    lines = [line for one in some for line in _lines(one, has_roles)]
    if any(HIDDEN in (one["line"] or "") for one in some):
        lines.append(f"# Put your secrets back in place of {HIDDEN}")
    return [inert(line) for line in lines]


def _lines(launch: Launch, has_roles: bool) -> list[str]:
    who = "The tracker" if not launch["role"] else f"Role {launch['role']}" if has_roles else "Started"
    others = f" and by {count(launch['launchers'] - 1, 'more launcher')}" if (launch["launchers"] or 0) > 1 else ""
    changes = {True: " with uncommitted changes", False: "", None: ", which may have had changes"}[launch["is_dirty"]]
    commit = f", at commit {launch['commit']}{changes}" if launch["commit"] else ""
    packages = launch["packages"]
    versions = [f"Python {launch['python']}"] if launch["python"] else []
    versions += [f"{name} {packages[name]}" for name in _MAIN_PACKAGES if name in packages]
    folder = f"cd {shlex.quote(launch['folder'])}" if launch["folder"] else ""
    return [
        f"# {who} on {launch['host']}{others}{commit}",
        *([f"# {', '.join(versions)}"] if versions else []),
        *([] if launch["line"] else ["# It came from a notebook or a prompt, which has no command line"]),
        " && ".join(filter(None, (folder, launch["line"]))),
    ]
