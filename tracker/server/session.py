"""One member's stream: what it says goes to the core, and what the core says is queued for it."""

import asyncio
import logging
from collections.abc import Callable

from google.protobuf.message import DecodeError

from tracker.core.events import Dropped, Joined, Received
from tracker.server.gate import Call, end, origin_of
from tracker.server.term import Term
from tracker.server.turns import Turns
from tracker_proto import limits
from tracker_proto.channel import grpc
from tracker_proto.text import cut, cut_middle
from tracker_proto.v1 import tracker_pb2 as pb

_LAST_WORDS = ("join_timeout", "refusal", "goodbye")
_LARGE_BYTES = 32 * limits.KIB


class Session:
    __slots__ = ("_call", "_closing", "_fault", "_join", "_term", "_unsent", "_unsent_bytes", "_wake")

    def __init__(self, term: Term, call: Call, join: pb.Join) -> None:
        self._term = term
        self._call = call
        self._join = join
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._wake: asyncio.Future[None] | None = None
        self._closing = False
        self._fault = ""

    async def serve(self, turns: Turns, on_stack: Callable[[str, pb.Stack], None]) -> None:
        engine, member_id = self._term.engine, self._join.incarnation
        if isinstance(earlier := engine.recipients.get(member_id), Session):
            if earlier._join.attempt > self._join.attempt:
                return
            earlier.hang_up()
        welcome = pb.Down(welcome=self._term.welcome)
        self.deliver(welcome, welcome.SerializeToString())
        reader = asyncio.create_task(self._read(on_stack))
        try:
            engine.connect(self, Joined(self._join, origin_of(self._call)))
            await self._write(turns)
        except (grpc.aio.InternalError, asyncio.InvalidStateError):  # The connection went while we wrote.
            return
        finally:
            reader.cancel()
            if engine.recipients.get(member_id) is self:
                del engine.recipients[member_id]
                if self._term.serving:
                    engine.handle(Dropped(member_id))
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
        self._closing |= message.WhichOneof("kind") in _LAST_WORDS
        self._wake_writer()

    def hang_up(self, fault: str = "") -> None:
        self._closing, self._fault = True, self._fault or fault
        self._wake_writer()

    def _wake_writer(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

    async def _write(self, turns: Turns) -> None:
        while self._unsent or not self._closing:
            if not self._unsent:
                self._wake = asyncio.get_running_loop().create_future()
                await self._wake
                continue
            data = self._unsent.pop(0)
            if len(data) < _LARGE_BYTES:
                await self._call.write(data)
            else:
                async with turns.take():
                    await self._call.write(data)
            self._unsent_bytes -= len(data)

    async def _read(self, on_stack: Callable[[str, pb.Stack], None]) -> None:
        member_id = self._join.incarnation
        try:
            while (data := await self._call.read()) is not grpc.aio.EOF and not self._closing:
                message = pb.Up.FromString(data)
                if message.HasField("stack"):
                    on_stack(member_id, message.stack)
                else:
                    self._term.engine.handle(Received(member_id, self._checked(message)))
        except (DecodeError, ValueError) as error:
            self.hang_up(str(error))
        except grpc.aio.BaseError:
            pass
        except Exception as error:  # Otherwise the member would resend the message for ever.
            self.hang_up(f"a bug in the tracker: {error!r}")
            logging.getLogger("tracker").exception("cannot handle a message")
        finally:
            self.hang_up()

    def _checked(self, message: pb.Up) -> pb.Up:
        kind = message.WhichOneof("kind")
        if kind == "enter":
            limits.check_enter(message.enter)
        elif kind == "call":
            limits.check_store_call(message.call)
        elif kind == "exit" and message.exit.cause:
            report, hide = message.exit, self._term.relay.flow.hide
            report.cause = cut(hide(report.cause), limits.CAUSE_CHARS + 100)
            report.traceback = cut_middle(hide(report.traceback), limits.TRACEBACK_CHARS + 100)
        return message
