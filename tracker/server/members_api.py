"""The gRPC calls of those who hold or want a seat."""

import asyncio
from collections.abc import Awaitable, Callable

from tracker.core import queries
from tracker.core.model.events import Declined, Prepared
from tracker.logs.batch import Sender
from tracker.server.auth import Admitted, Rights, refuse
from tracker.server.calls import Call, TransferLimit, callers_fault, end, origin_of, read
from tracker.server.member_stream import MemberStream
from tracker.server.runtime import JobRuntime
from tracker.state.journal import JournalLost
from tracker_proto import limits, reasons
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.rpc import grpc

_WRITES_IN_FLIGHT = 64
_BATCHES_IN_MEMORY = 16


class MembersApi:
    def __init__(self, open_xgboost: Callable[[queries.Seated], Awaitable[pb.XgboostPass]]) -> None:
        self._open_xgboost = open_xgboost
        self._writes = TransferLimit(_WRITES_IN_FLIGHT)
        self._reads = TransferLimit(_BATCHES_IN_MEMORY)
        self._unwritten_batches = 0
        self._room = asyncio.Event()
        self._unjoined = 0

    async def session(self, admitted: Admitted, call: Call) -> None:
        runtime, join = admitted.runtime, await self._first_message(call)
        with callers_fault():
            limits.check_join(join)
        if join.role not in (pb.Join.WORKER, pb.Join.LAUNCHER, pb.Join.CHILD):
            raise ProtocolError(f"role {join.role} cannot join over gRPC")
        if admitted.rights is Rights.SEAT and join.role != pb.Join.CHILD:
            await refuse(runtime, call, reasons.UNAUTHENTICATED, admitted.rights.limit)
        join.host = join.host or runtime.host
        if runtime.serving:
            await MemberStream(admitted, call, join).serve(self._writes)

    async def prepare(self, runtime: JobRuntime, call: Call) -> None:
        preparing = pb.Preparing.FromString(await read(call))
        with callers_fault():
            limits.check_join(preparing.join)
        if preparing.join.role != pb.Join.LAUNCHER:
            raise ProtocolError("only a launcher prepares")
        runtime.handle(Prepared(preparing.join, origin_of(call), preparing.seconds))
        await call.write(b"")

    async def decline(self, runtime: JobRuntime, call: Call) -> None:
        declining = pb.Declining.FromString(await read(call))
        with callers_fault():
            limits.check_join(declining.join)
        await runtime.intake.report(declining.report)
        runtime.handle(Declined(declining.join, declining.report))
        await call.write(b"")

    async def log(self, runtime: JobRuntime, call: Call) -> None:
        # The request is read only when there is room for it. Until then, HTTP/2 holds the sender back.
        async with self._reads.take():
            while self._unwritten_batches >= _BATCHES_IN_MEMORY:
                self._room.clear()
                await self._room.wait()
            batch = pb.LogBatch.FromString(await _read_parts(call))
        member = queries.log_sender(runtime.job, batch.incarnation)
        if member is None:
            await end(call, grpc.StatusCode.NOT_FOUND, "the sender holds no seat")
        sender_id, ranks = member.id, member.ranks
        if batch.child:
            sender_id, ranks = f"{member.id}/{batch.child_seat}", _seat_of(member, batch.child_seat).ranks
        sender = Sender(sender_id, ranks, member.machine, member.generation, member.role_name)
        if batch.number or batch.messages:  # Otherwise it only asks whether to hold on.
            await self._relay(runtime, call, member.id, sender, batch)
        await call.write(pb.LogReceipt(hold=runtime.holds_senders()).SerializeToString())

    async def _relay(self, runtime: JobRuntime, call: Call, member_id: str, sender: Sender, batch: pb.LogBatch) -> None:
        written = asyncio.ensure_future(runtime.relay_lines(member_id, sender, batch))
        self._unwritten_batches += 1
        written.add_done_callback(self._batch_written)
        try:
            await asyncio.shield(written)
        except JournalLost as error:
            await end(call, grpc.StatusCode.UNAVAILABLE, str(error))

    async def roster(self, runtime: JobRuntime, call: Call) -> None:
        await _seated(runtime, call)
        for page in queries.roster_pages(runtime.job):
            async with self._writes.take():
                await call.write(page)

    async def open_xgboost(self, runtime: JobRuntime, call: Call) -> None:
        await call.write((await self._open_xgboost(await _seated(runtime, call))).SerializeToString())

    def _batch_written(self, written: "asyncio.Future[None]") -> None:
        if not written.cancelled():
            written.exception()  # Its caller may have gone, and asyncio reports errors that nobody has looked at.
        self._unwritten_batches -= 1
        self._room.set()

    async def _first_message(self, call: Call) -> pb.Join:
        if self._unjoined >= limits.UNJOINED_STREAMS:
            detail = f"{limits.UNJOINED_STREAMS:,} streams are open that have not joined"
            await end(call, grpc.StatusCode.RESOURCE_EXHAUSTED, detail)
        self._unjoined += 1
        try:
            first = pb.Up.FromString(await asyncio.wait_for(read(call), limits.UNJOINED_SECONDS))
        except asyncio.TimeoutError:
            await end(call, grpc.StatusCode.DEADLINE_EXCEEDED, f"no join came in {limits.UNJOINED_SECONDS:g} s")
        finally:
            self._unjoined -= 1
        if not first.HasField("join"):
            raise ProtocolError("a session must open with a join")
        return first.join


async def _read_parts(call: Call) -> bytes:
    parts = [await read(call)]
    while len(parts[-1]) == limits.LOG_PART_BYTES and isinstance(part := await call.read(), bytes):
        parts.append(part)
        if sum(map(len, parts)) > limits.LOG_BATCH_BYTES:
            raise ProtocolError(f"a log batch may have {limits.LOG_BATCH_BYTES // limits.MIB} MiB")
    return b"".join(parts)


async def _seated(runtime: JobRuntime, call: Call) -> queries.Seated:
    caller = pb.Caller.FromString(await read(call))
    if not (member := queries.member(runtime.job, caller.incarnation)):
        await end(call, grpc.StatusCode.NOT_FOUND, "the caller holds no seat")
    return _seat_of(member, caller.seat)


def _seat_of(member: queries.Seated, seat: int) -> queries.Seated:
    if seat >= len(member.ranks):
        raise ProtocolError(f"seat {seat} is not this member's")
    return member._replace(ranks=member.ranks[seat : seat + 1])
