"""The gRPC server: its methods, the standard health service, and reflection."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue

from tracker.config import Config
from tracker.server.auth import Admitted, Auth
from tracker.server.calls import Call, end, read, read_rest
from tracker.server.debug_api import DebugApi
from tracker.server.members_api import MembersApi
from tracker.server.operators_api import OperatorsApi
from tracker.server.runtime import JobRuntime
from tracker.tasks import Tasks
from tracker_proto import channel as wire
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from worker._common import console
from worker._common.rpc import grpc
from worker.env import StrVar

Method = Callable[[JobRuntime, Call], Awaitable[None]]
_Handler = Callable[[Admitted, Call], Awaitable[None]]

# grpcio-health-checking would narrow the protobuf versions that we accept, for a reply of two bytes.
_HEALTH = "grpc.health.v1.Health"
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"
_LAST_REPLIES_SECONDS = 0.25
_VERBOSITY = StrVar("GRPC_VERBOSITY", "")


def build(config: Config, auth: Auth, members: MembersApi, operators: OperatorsApi) -> grpc.aio.Server:
    debuggers = DebugApi()
    methods: dict[str, Method] = {
        "Log": members.log,
        "Roster": members.roster,
        "OpenXgboost": members.open_xgboost,
        "Prepare": members.prepare,
        "Decline": members.decline,
        "Status": operators.status,
        "Tail": operators.tail,
        "Stacks": operators.stacks,
        "Profile": operators.profile,
        "Stop": operators.stop,
        "Intervene": operators.intervene,
        "Debug": debuggers.debug,
        "OfferDebugging": debuggers.offer,
    }
    handled: dict[str, _Handler] = {name: _for_any_caller(method) for name, method in methods.items()}
    handled |= {"Session": members.session, "Probe": operators.probe}
    health, reflect = _Health(auth), _guarded(auth, "ServerReflectionInfo", _for_any_caller(_reflect))
    services: dict[str, dict[str, Any]] = {
        wire.SERVICE: {name: _guarded(auth, name, method) for name, method in handled.items()},
        _HEALTH: {"Check": health.check, "Watch": health.watch},
    }
    for version in ("v1", "v1alpha"):  # They are the same on the wire.
        services[f"grpc.reflection.{version}.ServerReflection"] = {"ServerReflectionInfo": reflect}
    # On the wire every call is a pair of streams. Serving all as such lets each read its request when it chooses.
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {name: grpc.stream_stream_rpc_method_handler(handler) for name, handler in named.items()}
        )
        for service, named in services.items()
    ]
    # gRPC reads this once, as it starts. It would print an error for each port that is taken.
    with _VERBOSITY.guard("NONE") if _VERBOSITY.get() == "ERROR" else contextlib.nullcontext():
        return grpc.aio.server(handlers=handlers, options=wire.server_options(config.rules.heartbeat_timeout))


async def close(server: grpc.aio.Server) -> None:
    """The port closes at once. gRPC would go on to wait for a frozen caller to acknowledge that."""
    stopping = Tasks(console.report_crash).spawn(server.stop(_LAST_REPLIES_SECONDS))
    await asyncio.wait([stopping], timeout=2 * _LAST_REPLIES_SECONDS)


def _for_any_caller(method: Method) -> _Handler:
    """For a method that answers alike to all who may call it."""
    return lambda admitted, call: method(admitted.runtime, call)


def _guarded(auth: Auth, name: str, method: _Handler) -> Callable[[Any, Call], Awaitable[None]]:
    async def handler(requests: object, call: Call) -> None:
        with contextlib.suppress(grpc.aio.InternalError):  # The caller has gone.
            try:
                await method(await auth.admit(call, name), call)
            except (DecodeError, ProtocolError) as error:
                await end(call, grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except (grpc.aio.BaseError, asyncio.InvalidStateError):
                raise
            except Exception as error:  # With any other status, a member would repeat the call for ever.
                console.report_crash(error)
                await end(call, grpc.StatusCode.INVALID_ARGUMENT, f"a bug in the tracker: {error!r}")

    return handler


class _Health:
    """The server as a whole is healthy while it answers. The tracker's service is so only on the leader."""

    def __init__(self, auth: Auth) -> None:
        self._auth = auth

    async def check(self, requests: object, call: Call) -> None:
        state = self._state(await self._service(call))
        if state == _SERVICE_UNKNOWN:
            await end(call, grpc.StatusCode.NOT_FOUND, "unknown service")
        await call.write(state)

    async def watch(self, requests: object, call: Call) -> None:
        service, told = await self._service(call), b""
        while True:
            if (state := self._state(service)) != told:
                await call.write(told := state)
            await asyncio.sleep(0.5)

    async def _service(self, call: Call) -> str:
        try:  # A HealthCheckRequest is one string in field 1, as a StringValue is.
            return StringValue.FromString(await asyncio.wait_for(read(call), limits.UNJOINED_SECONDS)).value
        except (DecodeError, ProtocolError, asyncio.TimeoutError):
            await end(call, grpc.StatusCode.INVALID_ARGUMENT, "expected a HealthCheckRequest")

    def _state(self, service: str) -> bytes:
        if service == wire.SERVICE:
            return _SERVING if self._auth.runtime else _NOT_SERVING
        return _SERVICE_UNKNOWN if service else _SERVING


async def _reflect(runtime: JobRuntime, call: Call) -> None:
    try:
        from grpc_reflection.v1alpha import reflection, reflection_pb2
    except ImportError:
        await end(call, grpc.StatusCode.UNIMPLEMENTED, "install cluster-tracker with the extra [reflection]")
    requests = (reflection_pb2.ServerReflectionRequest.FromString(data) async for data in read_rest(call))
    async for reply in reflection.aio.ReflectionServicer([wire.SERVICE]).ServerReflectionInfo(requests, call):
        await call.write(reply.SerializeToString())
