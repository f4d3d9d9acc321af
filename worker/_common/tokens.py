"""What a token may be, and the user's own, which lets one user's workers and trackers trust each other."""

import os

from tracker_proto import limits
from worker._common.threads import Background

USER_TOKEN_FILE = "~/.config/cluster-tracker/token"
NO_AUTH = "no-auth"
"""The token that everyone has. It encrypts a connection, and proves nothing of either side."""
_BRIEF_SECONDS = 1.0
_PLACEHOLDER = "replace-this-with-a-random-secret"
_hung: list[Background] = []


def check_token(token: str, origin: str) -> str:
    """The token without the spaces around it. The error never shows it."""
    token = token.strip()
    if not (token.isascii() and token.isprintable() and len(token) <= limits.TOKEN_BYTES):
        raise ValueError(f"{origin} must be one line of at most {limits.TOKEN_BYTES} plain ASCII characters")
    if token == _PLACEHOLDER:
        raise ValueError(f"{origin} is the recipes' placeholder, which everyone knows; use `openssl rand -hex 24`")
    return token


def instance_of(seat_token: str) -> str:
    """A rank's token starts with its job's id, which is no secret."""
    return seat_token.partition(".")[0]


def read_user_token() -> str:
    """Empty if there is none."""
    try:
        with open(os.path.expanduser(USER_TOKEN_FILE), encoding="utf-8-sig", errors="replace") as file:
            return check_token(file.read(limits.MIB), f"the token in {USER_TOKEN_FILE}")
    except OSError:
        return ""


def glance_at_user_token() -> str:
    """For whoever can do without it. Empty if it is malformed, and a home that hangs costs one short wait."""
    found: list[str] = []
    reader = Background("io", lambda: found.append(read_user_token()), lambda error: None)
    if not any(one.is_alive() for one in _hung) and reader.try_start():
        reader.join(_BRIEF_SECONDS)
        _hung[:] = [] if found else [reader]
    return found[0] if found else ""
