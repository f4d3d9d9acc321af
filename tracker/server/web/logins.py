"""A browser keeps a signed cookie, and never the token. The job's own secret signs it, so it outlives a resume."""

import hmac
import secrets

from tracker.server.auth import Auth

_MOST_LOGOUTS = 10_000


class Logins:
    def __init__(self, auth: Auth) -> None:
        self._auth = auth
        self._own_secret = secrets.token_hex(24)  # While this tracker stands by.
        self._jobs_secret = ""
        self._logged_out: set[str] = set()

    def issue(self) -> str:
        return _signed(secrets.token_hex(12), self._secrets()[0])

    def is_valid(self, cookie: str) -> bool:
        name, given = cookie.partition(".")[0], cookie.encode(errors="replace")
        is_signed = any(
            hmac.compare_digest(given, _signed(name, one).encode(errors="replace")) for one in self._secrets()
        )
        return is_signed and name not in self._logged_out

    def revoke(self, cookie: str) -> None:
        if self.is_valid(cookie) and len(self._logged_out) < _MOST_LOGOUTS:
            self._logged_out.add(cookie.partition(".")[0])

    def _secrets(self) -> list[str]:
        if runtime := self._auth.runtime:
            self._jobs_secret = runtime.identity.token + runtime.config.token  # A new token ends the old logins.
        return [*filter(None, [self._jobs_secret]), self._own_secret]


def _signed(name: str, secret: str) -> str:
    return f"{name}.{hmac.new(secret.encode(), name.encode(errors='replace'), 'sha256').hexdigest()}"
