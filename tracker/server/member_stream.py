"""One member's stream: what it says goes to the core, and what the core says is queued for it."""

import asyncio

from google.protobuf.message import DecodeError

from tracker.core.model.events import Received
from tracker.server.auth import Admitted, Rights
from tracker.server.calls import Call, TransferLimit, callers_fault, end, origin_of
from tracker_proto import kinds, limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import console
from worker._common.rpc import grpc

_FINAL_KINDS = ("join_timeout", "refusal", "goodbye")
_LARGE_BYTES = 32 * limits.KIB
# A list of what a guest may see, so that a new field is withheld until somebody has thought about it.
_WITHOUT_TEXT = frozenset(
    {"rank", "host", "status", "kind", "restarting", "no_culprit", "is_planned", "joiners", "generation", "time"}
)
_OF_THE_CULPRIT = frozenset({"cause", "traceback", "last_lines"})


class MemberStream:
    __slots__ = (
        "_admitted",
        "_call",
        "_closing",
        "_fault",
        "_own_ranks",
        "_runtime",
        "_unsent",
        "_unsent_bytes",
        "_wake",
        "join",
    )

    def __init__(self, admitted: Admitted, call: Call, join: pb.Join) -> None:
        self._admitted = admitted
        self._runtime = admitted.runtime
        self._own_ranks = range(0)
        self._call = call
        self.join = join
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._wake: asyncio.Future[None] | None = None
        self._closing = False
        self._fault = ""

    async def serve(self, transfers: TransferLimit) -> None:
        runtime = self._runtime
        welcome = pb.Down(welcome=runtime.welcome)
        if self.join.role == pb.Join.LAUNCHER:
            welcome.welcome.seat_token = self._admitted.seat_token
        self.deliver(welcome, welcome.SerializeToString())
        if not runtime.engine.connect(self, origin_of(self._call)):
            return
        reader = asyncio.create_task(self._read())
        try:
            await self._write(transfers)
        except (grpc.aio.InternalError, asyncio.InvalidStateError):  # The connection went while we wrote.
            return
        finally:
            reader.cancel()
            runtime.engine.disconnect(self, is_drop=runtime.serving)
        if self._fault:
            await end(self._call, grpc.StatusCode.INVALID_ARGUMENT, self._fault)

    def deliver(self, message: pb.Down, data: bytes) -> None:
        if self._closing:
            return
        if self._admitted.rights is Rights.GUEST:
            data = self._for_guest(message) or data
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes > (most := limits.UNSENT_BYTES * self.join.seats):  # A launcher reads for each child.
            self._unsent.clear()
            self.hang_up(f"over {most // limits.MIB:,} MiB of replies are unread; ask for less at once")
        if message.WhichOneof("kind") in _FINAL_KINDS:
            self._closing = True
        self._wake_writer()

    def hang_up(self, fault: str = "") -> None:
        self._closing, self._fault = True, self._fault or fault
        self._wake_writer()

    def _for_guest(self, message: pb.Down) -> bytes | None:
        """None if it may be sent as it is. A member hears its assignment ahead of any failure, on every stream."""
        if message.HasField("assignment"):
            self._own_ranks = range(message.assignment.rank, message.assignment.rank + self.join.seats)
        if not message.HasField("failure"):
            return None
        return pb.Down(failure=for_guest(message.failure, self._own_ranks)).SerializeToString()

    def _wake_writer(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

    async def _write(self, transfers: TransferLimit) -> None:
        while self._unsent or not self._closing:
            if not self._unsent:
                self._wake = asyncio.get_running_loop().create_future()
                await self._wake
                continue
            data = self._unsent.pop(0)
            if len(data) < _LARGE_BYTES:
                await self._call.write(data)
            else:
                async with transfers.take():
                    await self._call.write(data)
            self._unsent_bytes -= len(data)

    async def _read(self) -> None:
        member_id = self.join.incarnation
        try:
            while (data := await self._call.read()) is not grpc.aio.EOF and not self._closing:
                message = pb.Up.FromString(data)
                kind = message.WhichOneof("kind")
                if kind == "seen":
                    await self._runtime.intake.seen(message.seen)
                    if message.seen.HasField("provenance"):
                        self._runtime.record_provenance(self.join, message.seen.provenance)
                elif kind in ("exit", "depart"):
                    await self._runtime.intake.report(getattr(message, kind))
                else:
                    _check(kind, message)
                if not self._closing:
                    self._runtime.handle(Received(member_id, message))
        except (DecodeError, ProtocolError) as error:
            self.hang_up(str(error))
        except grpc.aio.BaseError:
            pass
        except Exception as error:  # Otherwise the member would resend the message for ever.
            self.hang_up(f"a bug in the tracker: {error!r}")
            console.report_crash(error)
        finally:
            self.hang_up()


def _check(kind: str | None, message: pb.Up) -> None:
    with callers_fault():
        if kind == "enter":
            limits.check_enter(message.enter)
        elif kind == "arrivals":
            limits.check_enter(message.arrivals.enter)
            limits.check_value(max(map(limits.payload_size, message.arrivals.values), default=0))
        elif kind == "call":
            limits.check_store_call(message.call)


def for_guest(failure: pb.Failure, own_ranks: range) -> pb.Failure:
    """Without what others have printed. A cause is often an exception's own words."""
    is_own = failure.rank in own_ranks and not (failure.no_culprit or failure.is_planned)
    shown = _WITHOUT_TEXT | _OF_THE_CULPRIT if is_own else _WITHOUT_TEXT
    told = pb.Failure(**{field.name: value for field, value in failure.ListFields() if field.name in shown})
    if failure.is_planned:
        told.cause = failure.cause
    elif not is_own:
        told.cause = (
            f"{kinds.name_of(failure.kind).replace('_', ' ') or 'a failure'}; the tracker's output has the rest"
        )
    return told
