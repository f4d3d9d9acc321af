"""What a token may be, and the user's own, which lets one user's workers and trackers trust each other."""

import os

from tracker_proto import limits

USER_TOKEN_FILE = "~/.config/cluster-tracker/token"
NO_AUTH = "no-auth"
"""The token that everyone has. It encrypts a connection, and proves nothing of either side."""
_PLACEHOLDER = "replace-this-with-a-random-secret"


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
