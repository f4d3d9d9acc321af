"""Who gets in. proto/v1/tracker.proto lists the checks in their order."""

import hmac
from typing import Any

from tracker.config import Config
from tracker.core.model.notices import Refused
from tracker.server.calls import Call, end, origin_of
from tracker.server.runtime import JobRuntime
from tracker_proto import channel as wire
from tracker_proto import reasons
from worker._common.rpc import grpc
from worker._common.tokens import USER_TOKEN_FILE

_CODES = {reasons.STANDBY: grpc.StatusCode.UNAVAILABLE, reasons.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED}
_WAYS_IN = (
    "Give the tracker's token by the token argument or TRACKER_TOKEN, use its address file or worker_args(), "
    f"or share {USER_TOKEN_FILE} with it"
)


class Auth:
    def __init__(self, config: Config, user_token: str) -> None:
        self.runtime: JobRuntime | None = None
        """None while this tracker stands by."""
        self._config = config
        self._user_token = user_token

    def tokens(self, is_member: bool = True) -> list[str]:
        own = [self._user_token, self.runtime.identity.token if self.runtime else ""]
        own += [self._config.options._members_token] * is_member
        records = self.runtime.recorder.token if self.runtime else ""
        return [*filter(None, [*([self._config.token] if self._config.token else own), records])]

    def accepts(self, token: str, is_member: bool = False) -> bool:
        given = token.strip().encode(errors="replace")
        return self._config.options.no_auth or any(
            hmac.compare_digest(given, one.encode()) for one in self.tokens(is_member)
        )

    async def admit(self, call: Call, is_member: bool) -> JobRuntime:
        if (runtime := self.runtime) is None:
            await end(call, _CODES[reasons.STANDBY], "that tracker stands by, and no leader answers", reasons.STANDBY)
        shown = dict(call.invocation_metadata())
        if shown.get(wire.INSTANCE_KEY, runtime.identity.instance) != runtime.identity.instance:
            detail = "another tracker instance answers there, so the address is stale"
            await end(call, grpc.StatusCode.FAILED_PRECONDITION, detail, reasons.STALE)
        if refusal := self._refusal(runtime, shown, is_member):
            reason, detail = refusal
            runtime.notify(Refused(f"a caller from {origin_of(call)}", reason, detail.partition(". ")[0]))
            await end(call, _CODES.get(reason, grpc.StatusCode.FAILED_PRECONDITION), detail, reason)
        return runtime

    def _refusal(self, runtime: JobRuntime, shown: dict[str, Any], is_member: bool) -> tuple[str, str] | None:
        token = bearer(shown.get(wire.TOKEN_KEY, ""))
        if not self.accepts(token, is_member):
            return reasons.UNAUTHENTICATED, f"the token is {'wrong' if token else 'missing'}. {_WAYS_IN}"
        job = shown.get(wire.JOB_KEY, b"").decode(errors="replace")
        if not wire.same_job(runtime.identity.job, job):
            detail = (
                f"the tracker serves job {runtime.identity.job!r}, not {job[:100]!r}. Check TRACKER_JOB and the address"
            )
            return reasons.WRONG_JOB, detail
        if (protocol := shown.get(wire.PROTOCOL_KEY, "1")) != wire.PROTOCOL:
            detail = f"the caller speaks protocol {protocol[:20]}, and the tracker {wire.PROTOCOL}. Upgrade the older"
            return reasons.VERSION, detail
        return None


def bearer(header: str) -> str:
    scheme, _, token = header.strip().partition(" ")
    return token if scheme.lower() == "bearer" else ""
