"""Who gets in, and with which rights. proto/v1/tracker.proto lists the checks in their order."""

import enum
import hmac
import secrets
from typing import Any, NamedTuple, NoReturn

from tracker.config import Config
from tracker.core.model.notices import Refused
from tracker.server.calls import Call, end, origin_of
from tracker.server.runtime import JobRuntime
from tracker_proto import channel as wire
from tracker_proto import reasons
from tracker_proto.installs import Install, mismatch
from tracker_proto.v1 import journal_pb2
from worker._client import tls
from worker._common import install
from worker._common.rpc import grpc
from worker._common.tokens import NO_AUTH, USER_TOKEN_FILE

_FOR_A_SEAT = frozenset({"Session", "Log", "Roster", "OpenXgboost", "Probe"})
_FOR_A_LAUNCHER = _FOR_A_SEAT | {"Prepare", "Decline"}
_WAYS_IN = (
    "Give the tracker's token by the token argument or TRACKER_TOKEN, use its address file or worker_args(), "
    f"or share {USER_TOKEN_FILE} with it"
)
_CANNOT_PROVE = (
    "the tracker has --no-auth, so it cannot prove that it knows the caller's token. "
    f"To join it all the same, use its address file, give `tracker run` --no-auth, or set TRACKER_TOKEN={NO_AUTH}"
)
_NOT_WITHOUT_TOKEN = (
    "a debugger needs a token even under --no-auth. As the job's own user, name the job as `tracker ls` shows it"
)


class Rights(enum.Enum):
    OWNER = "controls the job"
    GUEST = "only joins the job"
    SEAT = "only takes one rank's seat"
    READER = "only opens the page and the metrics"

    @property
    def limit(self) -> str:
        return f"the token {self.value}. Use TRACKER_TOKEN, the address file or the user's own token instead"

    def allows(self, method: str) -> bool:
        """Of the calls over gRPC."""
        return self is Rights.OWNER or method in {Rights.GUEST: _FOR_A_LAUNCHER, Rights.SEAT: _FOR_A_SEAT}.get(self, ())


class Admitted(NamedTuple):
    runtime: JobRuntime
    rights: Rights
    seat_token: str
    """For the caller's ranks. It never has more rights than the caller."""
    read_token: str
    """Empty unless the caller may have it."""


class Auth:
    def __init__(self, config: Config, user_token: str, identity: journal_pb2.Identity) -> None:
        """All tokens are known before the port opens, since each needs a certificate. A standby's change once."""
        self.runtime: JobRuntime | None = None
        """None while this tracker stands by."""
        self._config = config
        self._user_token = user_token
        self._records_token = secrets.token_hex(24)
        self._adopt(identity)

    def lead(self, runtime: JobRuntime) -> None:
        self._adopt(runtime.identity)
        runtime.recorder.token = self._records_token
        self.runtime = runtime

    def tokens(self) -> list[str]:
        """All that are secret, to be hidden."""
        return list(self._rights)

    def callers_tokens(self) -> list[str]:
        """Those that gRPC admits. It may be called from any thread."""
        return [token for token, rights in self._rights.items() if rights is not Rights.READER]

    def may_read(self, token: str) -> bool:
        return self._rights_of(token) in (Rights.OWNER, Rights.READER)

    async def admit(self, call: Call, method: str) -> Admitted:
        if (runtime := self.runtime) is None:
            await end(
                call, grpc.StatusCode.UNAVAILABLE, "that tracker stands by, and no leader answers", reasons.STANDBY
            )
        shown = dict(call.invocation_metadata())
        if shown.get(wire.INSTANCE_KEY, runtime.identity.instance) != runtime.identity.instance:
            detail = "another tracker instance answers there, so the address is stale"
            await end(call, grpc.StatusCode.FAILED_PRECONDITION, detail, reasons.STALE)
        if shown.get(wire.PROTOCOL_KEY) != wire.PROTOCOL:
            words = mismatch("the caller", _install_of(shown), "the tracker", install.with_origin())
            await refuse(runtime, call, reasons.VERSION, words)
        if name := shown.get(wire.TOKEN_NAME_KEY):
            await self._say_why_unproven(runtime, call, name)
        token = bearer(shown.get(wire.TOKEN_KEY, ""))
        if (rights := self._rights_of(token, must_prove=method == "Debug")) is None:
            detail = f"the token is {'wrong' if token else 'missing'}. {_WAYS_IN}"
            detail = _NOT_WITHOUT_TOKEN if self._config.options.no_auth else detail
            await refuse(runtime, call, reasons.UNAUTHENTICATED, detail)
        if not rights.allows(method):
            await refuse(runtime, call, reasons.UNAUTHENTICATED, rights.limit)
        job, own_job = shown.get(wire.JOB_KEY, b"").decode(errors="replace"), runtime.identity.job
        if not wire.same_job(own_job, job):
            detail = f"the tracker serves job {own_job!r}, not {job[:100]!r}. Check TRACKER_JOB and the address"
            await refuse(runtime, call, reasons.WRONG_JOB, detail)
        if rights is Rights.OWNER:
            return Admitted(runtime, rights, self._seat_token, self.read_token)
        return Admitted(runtime, rights, token, "")

    def _adopt(self, identity: journal_pb2.Identity) -> None:
        config = self._config
        self._seat_token = f"{identity.instance}.{_lesser_token(identity.token, Rights.SEAT)}"
        self.read_token = config.read_token or _lesser_token(identity.token, Rights.READER)
        owners = [config.token] if config.token else [self._user_token, identity.token]
        granted = {
            self.read_token: Rights.READER,
            self._seat_token: Rights.SEAT,
            "" if config.token else config.options._guest_token: Rights.GUEST,
            **dict.fromkeys([*owners, self._records_token], Rights.OWNER),
        }
        self._rights = {token: rights for token, rights in granted.items() if token not in ("", NO_AUTH)}

    def _rights_of(self, token: str, must_prove: bool = False) -> Rights | None:
        if self._config.options.no_auth and not must_prove:
            return Rights.OWNER
        given = token.strip().encode(errors="replace")
        return next((rights for one, rights in self._rights.items() if hmac.compare_digest(given, one.encode())), None)

    async def _say_why_unproven(self, runtime: JobRuntime, call: Call, name: str) -> NoReturn:
        """The caller's connection has failed, so it has kept its token to itself."""
        if name == NO_AUTH or name in map(tls.name_of, [NO_AUTH, *self.callers_tokens()]):
            await end(call, grpc.StatusCode.ABORTED, "the token is not at fault")
        detail = _CANNOT_PROVE if self._config.options.no_auth else f"the token is wrong. {_WAYS_IN}"
        await refuse(runtime, call, reasons.UNAUTHENTICATED, detail)


async def refuse(runtime: JobRuntime, call: Call, reason: str, detail: str) -> NoReturn:
    """The tracker's own output gets the first sentence."""
    runtime.notify(Refused(f"a caller from {origin_of(call)}", reason, detail.partition(". ")[0]))
    is_token = reason == reasons.UNAUTHENTICATED
    await end(
        call, grpc.StatusCode.UNAUTHENTICATED if is_token else grpc.StatusCode.FAILED_PRECONDITION, detail, reason
    )


def _lesser_token(jobs_token: str, rights: Rights) -> str:
    """The same on every tracker that takes charge of the job. It tells nothing of the job's token."""
    return hmac.digest(jobs_token.encode(), rights.name.encode(), "sha256").hex()[:48]


def _install_of(shown: dict[str, Any]) -> Install:
    """A client in another language may send only the number."""
    if wire.INSTALL_KEY not in shown and wire.PROTOCOL_KEY in shown:
        return Install(shown[wire.PROTOCOL_KEY][:20], "of an unknown version")
    return Install.decode(shown.get(wire.INSTALL_KEY, b""))


def bearer(header: str) -> str:
    scheme, _, token = header.strip().partition(" ")
    return token if scheme.lower() == "bearer" else ""
