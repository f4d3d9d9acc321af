"""Who gets in. proto/v1/tracker.proto lists the checks in their order."""

import hmac
import urllib.parse
from typing import Any, NoReturn

from tracker.core.events import Refused
from tracker.options import Config
from tracker.server.term import Term
from tracker_proto import channel as wire
from tracker_proto.addresses import as_ip
from tracker_proto.channel import grpc
from tracker_proto.tokens import USER_TOKEN_FILE

Call = Any  # grpc.aio.ServicerContext, over bytes.

_DETAIL_BYTES = 600  # Escaping triples it, and gRPC drops a status at random above 8 KiB.
_CODES = {"standby": grpc.StatusCode.UNAVAILABLE, "unauthenticated": grpc.StatusCode.UNAUTHENTICATED}
_WAYS_IN = (
    "Give the tracker's token by the token argument or TRACKER_TOKEN, use its address file or worker_args(), "
    f"or share {USER_TOKEN_FILE} with it"
)


class Gate:
    def __init__(self, config: Config, user_token: str) -> None:
        self.term: Term | None = None
        """None while this tracker stands by."""
        self._config = config
        self._user_token = user_token

    def accepts(self, token: str) -> bool:
        own = [self._user_token, self.term.identity.token if self.term else ""]
        given = token.strip().encode(errors="replace")
        matches = [
            hmac.compare_digest(given, one.encode())
            for one in ([self._config.token] if self._config.token else own)
            if one
        ]
        return self._config.options.no_auth or any(matches)

    async def admit(self, call: Call) -> Term:
        if (term := self.term) is None:
            await end(call, _CODES["standby"], "that tracker stands by, and no leader answers", "standby")
        shown = dict(call.invocation_metadata())
        if shown.get(wire.INSTANCE_KEY, term.identity.instance) != term.identity.instance:
            detail = "another tracker instance answers there, so the address is stale"
            await end(call, grpc.StatusCode.FAILED_PRECONDITION, detail, "stale")
        if refusal := self._refusal(term, shown):
            reason, detail = refusal
            term.notify(Refused(f"a caller from {origin_of(call)}", reason, detail.partition(". ")[0]))
            await end(call, _CODES.get(reason, grpc.StatusCode.FAILED_PRECONDITION), detail, reason)
        return term

    def _refusal(self, term: Term, shown: dict[str, Any]) -> tuple[str, str] | None:
        token = bearer(shown.get(wire.TOKEN_KEY, ""))
        if not self.accepts(token):
            return "unauthenticated", f"the token is {'wrong' if token else 'missing'}. {_WAYS_IN}"
        job = shown.get(wire.JOB_KEY, b"").decode(errors="replace")
        if not wire.same_job(term.identity.job, job):
            detail = (
                f"the tracker serves job {term.identity.job!r}, not {job[:100]!r}. Check TRACKER_JOB and the address"
            )
            return "wrong_job", detail
        if (protocol := shown.get(wire.PROTOCOL_KEY, "1")) != wire.PROTOCOL:
            detail = f"the caller speaks protocol {protocol[:20]}, and the tracker {wire.PROTOCOL}. Upgrade the older"
            return "version", detail
        return None


def bearer(header: str) -> str:
    scheme, _, token = header.strip().partition(" ")
    return token if scheme.lower() == "bearer" else ""


async def end(call: Call, code: grpc.StatusCode, detail: str, refusal: str = "") -> NoReturn:
    short = detail.encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
    await call.abort(code, short, ((wire.REFUSAL_KEY, refusal),) if refusal else ())
    raise AssertionError("abort() always raises")


def origin_of(call: Call) -> str:
    """From `ipv4:10.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    host = urllib.parse.unquote(call.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    return str(as_ip(host) or host) if ":" in host else host
