"""A browser keeps a login in two cookies, and never the token.

One holds a random name, and the other its signature, which no script can read. Neither is worth anything alone. So the
page can end a login by deleting the name, even while no tracker answers. The job's own secret signs, so a login
outlives a resume.
"""

import hmac
import secrets
import zlib

from aiohttp import web

from tracker.server.auth import Auth

_MOST_LOGOUTS = 10_000


class Logins:
    def __init__(self, auth: Auth) -> None:
        self.port = 0
        self._auth = auth
        self._own_secret = secrets.token_hex(24)  # While this tracker stands by.
        self._jobs_secret = ""
        self._logged_out: set[str] = set()

    def name_cookie(self, request: web.Request) -> str:
        return f"{self._signature_cookie(request)}-name"

    def _signature_cookie(self, request: web.Request) -> str:
        """A browser sends a host's cookies to all its ports, and behind a tunnel its port is not ours."""
        return f"tracker-{self.port}-{zlib.crc32(request.host.encode(errors='replace')):x}"

    def log_in(self, request: web.Request, response: web.Response) -> None:
        name, secure = secrets.token_hex(12), request.secure
        signature = _signature(name, self._secrets()[0])
        response.set_cookie(self.name_cookie(request), name, samesite="Strict", secure=secure)
        response.set_cookie(self._signature_cookie(request), signature, httponly=True, samesite="Strict", secure=secure)

    def is_logged_in(self, request: web.Request) -> bool:
        return self._is_valid(request, request.cookies.get(self.name_cookie(request), ""))

    async def log_out(self, request: web.Request, response: web.Response) -> None:
        """The page has deleted its cookie by now, and sends the name in the form."""
        name = str((await request.post()).get("name") or request.cookies.get(self.name_cookie(request), ""))
        if self._is_valid(request, name) and len(self._logged_out) < _MOST_LOGOUTS:
            self._logged_out.add(name)
        response.del_cookie(self.name_cookie(request))
        response.del_cookie(self._signature_cookie(request))

    def _is_valid(self, request: web.Request, name: str) -> bool:
        given = request.cookies.get(self._signature_cookie(request), "").encode(errors="replace")
        is_signed = any(hmac.compare_digest(given, _signature(name, secret).encode()) for secret in self._secrets())
        return is_signed and name not in self._logged_out

    def _secrets(self) -> list[str]:
        if runtime := self._auth.runtime:
            # A new token ends the old logins.
            self._jobs_secret = runtime.identity.token + runtime.config.token + runtime.config.read_token
        return [*filter(None, [self._jobs_secret]), self._own_secret]


def _signature(name: str, secret: str) -> str:
    return hmac.new(secret.encode(), name.encode(errors="replace"), "sha256").hexdigest()
