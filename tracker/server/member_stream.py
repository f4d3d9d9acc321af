"""One member's stream: what it says goes to the core, and what the core says is queued for it."""

import asyncio
import time

from google.protobuf.message import DecodeError

from tracker.core.model.events import Received
from tracker.server.calls import Call, end, origin_of
from tracker.server.runtime import JobRuntime
from tracker.server.transfers import TransferLimit
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import console
from worker._common.rpc import grpc
from worker._common.text import cut, cut_middle

_FINAL_KINDS = ("join_timeout", "refusal", "goodbye")
_STACK_FIELDS, _RAISED_FIELDS = ("where", "stack", "more_stacks"), ("cause", "traceback")
_LARGE_BYTES = 32 * limits.KIB


class MemberStream:
    __slots__ = ("_call", "_closing", "_fault", "_runtime", "_unsent", "_unsent_bytes", "_wake", "join")

    def __init__(self, runtime: JobRuntime, call: Call, join: pb.Join) -> None:
        self._runtime = runtime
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
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if self._unsent_bytes > limits.UNSENT_BYTES:
            self._unsent.clear()
            self.hang_up(f"over {limits.UNSENT_BYTES // limits.MIB} MiB of replies are unread; ask for less at once")
        self._closing |= message.WhichOneof("kind") in _FINAL_KINDS
        self._wake_writer()

    def hang_up(self, fault: str = "") -> None:
        self._closing, self._fault = True, self._fault or fault
        self._wake_writer()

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
                if kind == "stack":  # As the first release answers.
                    stack = pb.Activity(stack=message.stack.text)
                    kind, message = "seen", pb.Up(seen=pb.Seen(request=message.stack.request, seats=[stack]))
                if kind == "seen":
                    await self._redact_seen(message.seen)
                elif kind in ("exit", "depart"):
                    await redact_report(self._runtime, getattr(message, kind))
                else:
                    _check(kind, message)
                if not self._closing:
                    self._runtime.engine.handle(Received(member_id, message))
        except (DecodeError, ProtocolError) as error:
            self.hang_up(str(error))
        except grpc.aio.BaseError:
            pass
        except Exception as error:  # Otherwise the member would resend the message for ever.
            self.hang_up(f"a bug in the tracker: {error!r}")
            console.report_crash(error)
        finally:
            self.hang_up()

    async def _redact_seen(self, seen: pb.Seen) -> None:
        fields = [
            (part, name)
            for activity in seen.seats
            for part, names in ((activity, _STACK_FIELDS), (activity.raised, _RAISED_FIELDS))
            for name in names
            if getattr(part, name)
        ]
        texts = await self._runtime.redact(*(getattr(part, name) for part, name in fields))
        for (part, name), text in zip(fields, texts, strict=True):
            setattr(part, name, cut_middle(text, limits.TRACEBACK_CHARS + 100))


async def redact_report(runtime: JobRuntime, report: pb.Exit) -> None:
    started = time.monotonic()
    del report.last_lines[: -limits.LAST_LINES]
    lines = (line.text for line in report.last_lines)
    cause, traceback, *texts = await runtime.redact(report.cause, report.traceback, *lines)
    report.cause = cut(cause, limits.CAUSE_CHARS + 100)
    report.traceback = cut_middle(traceback, limits.TRACEBACK_CHARS + 100)
    for line, text in zip(report.last_lines, texts, strict=True):
        line.text = cut(text, limits.LAST_LINE_CHARS)
    report.age += time.monotonic() - started


def _check(kind: str | None, message: pb.Up) -> None:
    try:
        if kind == "enter":
            limits.check_enter(message.enter)
        elif kind == "arrivals":
            limits.check_enter(message.arrivals.enter)
            limits.check_value(max(map(limits.payload_size, message.arrivals.values), default=0))
        elif kind == "call":
            limits.check_store_call(message.call)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
