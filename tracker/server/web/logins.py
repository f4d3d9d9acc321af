"""A browser keeps a login in two cookies, and never the token.

One holds a random name, and the other its signature, which no script can read. Neither is worth anything alone. So the
page can end a login by deleting the name, even while no tracker answers. The job's own secret signs, so a login
outlives a resume.
"""

import hmac
import secrets

from aiohttp import web

from tracker.server.auth import Auth

_MOST_LOGOUTS = 10_000


class Logins:
    def __init__(self, auth: Auth) -> None:
        self.port = 0
        """The cookies are named after it, since a browser sends a host's cookies to all its ports."""
        self._auth = auth
        self._own_secret = secrets.token_hex(24)  # While this tracker stands by.
        self._jobs_secret = ""
        self._logged_out: set[str] = set()

    @property
    def name_cookie(self) -> str:
        return f"tracker-{self.port}-name"

    @property
    def _signature_cookie(self) -> str:
        return f"tracker-{self.port}"

    def log_in(self, request: web.Request, response: web.Response) -> None:
        name = secrets.token_hex(12)
        response.set_cookie(self.name_cookie, name, samesite="Strict", secure=request.secure)
        signature = _signature(name, self._secrets()[0])
        response.set_cookie(self._signature_cookie, signature, httponly=True, samesite="Strict", secure=request.secure)

    def is_logged_in(self, request: web.Request) -> bool:
        return self._is_valid(request, request.cookies.get(self.name_cookie, ""))

    async def log_out(self, request: web.Request, response: web.Response) -> None:
        """The page has deleted its cookie by now, and sends the name in the form."""
        name = str((await request.post()).get("name") or request.cookies.get(self.name_cookie, ""))
        if self._is_valid(request, name) and len(self._logged_out) < _MOST_LOGOUTS:
            self._logged_out.add(name)
        response.del_cookie(self.name_cookie)
        response.del_cookie(self._signature_cookie)

    def _is_valid(self, request: web.Request, name: str) -> bool:
        given = request.cookies.get(self._signature_cookie, "").encode(errors="replace")
        is_signed = any(hmac.compare_digest(given, _signature(name, secret).encode()) for secret in self._secrets())
        return is_signed and name not in self._logged_out

    def _secrets(self) -> list[str]:
        if runtime := self._auth.runtime:
            # A new token ends the old logins.
            self._jobs_secret = runtime.identity.token + runtime.config.token + runtime.config.read_token
        return [*filter(None, [self._jobs_secret]), self._own_secret]


def _signature(name: str, secret: str) -> str:
    return hmac.new(secret.encode(), name.encode(errors="replace"), "sha256").hexdigest()
