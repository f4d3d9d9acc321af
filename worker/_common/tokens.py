"""The user's own token, which lets one user's workers and trackers trust each other with no set-up."""

import os

from tracker_proto import limits

USER_TOKEN_FILE = "~/.config/cluster-tracker/token"


def check_token(token: str, origin: str) -> str:
    """The token without the spaces around it. The error never shows it."""
    token = token.strip()
    if not (token.isascii() and token.isprintable() and len(token) <= limits.TOKEN_BYTES):
        raise ValueError(f"{origin} must be one line of at most {limits.TOKEN_BYTES} plain ASCII characters")
    return token


def read_user_token() -> str:
    """Empty if there is none."""
    try:
        with open(os.path.expanduser(USER_TOKEN_FILE), encoding="utf-8-sig", errors="replace") as file:
            return check_token(file.read(limits.MIB), f"the token in {USER_TOKEN_FILE}")
    except OSError:
        return ""
