"""The gRPC calls of `tracker debug`, and of the launchers that allow it. debug_desk.py decides."""

import asyncio
from functools import partial

from google.protobuf.message import Message

from tracker.core import queries
from tracker.core.model.events import Debugged
from tracker.server.auth import Admitted, Rights
from tracker.server.calls import Call, end, origin_of, read, read_rest
from tracker.server.debug_desk import CannotDebug, DebugOffer, DebugSession, Desk
from tracker.server.runtime import JobRuntime
from tracker.tasks import first_of
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import debug_pb2 as pb
from tracker_proto.v1.tracker_pb2 import Join
from worker._common.rpc import grpc

_TICK_SECONDS = 0.2


def why_barred(admitted: Admitted) -> str:
    """Empty if this caller may debug, or be debugged."""
    return admitted.runtime.why_exposed if admitted.rights is Rights.OWNER else admitted.rights.limit


class _WriteQueue:
    """What is to be written on one call."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._bytes = 0

    def send(self, message: Message) -> None:
        if self._bytes <= limits.DEBUG_UNREAD_BYTES:
            self._bytes += len(data := message.SerializeToString())
            self._queue.put_nowait(data)

    def show(self, shown: pb.Shown) -> None:
        self.send(shown)
        if shown.WhichOneof("kind") in ("ended", "refusal"):
            self._queue.put_nowait(None)

    async def write(self, call: Call) -> None:
        while (data := await self._queue.get()) is not None:
            if self._bytes > limits.DEBUG_UNREAD_BYTES:
                raise ProtocolError(f"over {limits.DEBUG_UNREAD_BYTES // limits.MIB} MiB are unread")
            await call.write(data)
            self._bytes -= len(data)


class DebugApi:
    def __init__(self) -> None:
        self._ticking = asyncio.Lock()

    async def offer(self, runtime: JobRuntime, call: Call) -> None:
        member = queries.member(runtime.job, pb.Offered.FromString(await read(call)).incarnation)
        if why := runtime.why_exposed:
            await end(call, grpc.StatusCode.FAILED_PRECONDITION, why)
        if not member or member.role != Join.LAUNCHER or queries.ending(runtime.job):
            await end(call, grpc.StatusCode.NOT_FOUND, "the caller is no launcher of the running group")
        desk, outbox = runtime.desk, _WriteQueue()
        desk.add(launcher := DebugOffer(member.ranks, member.machine, outbox.send), runtime.now())

        async def hear() -> None:
            async for data in read_rest(call):
                await runtime.intake.holds((offered := pb.Offered.FromString(data)).holds.holds)
                desk.hear(launcher, offered, runtime.now())

        async def while_seated() -> None:
            while runtime.serving and queries.member(runtime.job, member.id):
                await asyncio.sleep(5 * _TICK_SECONDS)

        try:
            await first_of(hear(), outbox.write(call), while_seated(), self._tick(runtime))
        finally:
            desk.remove(launcher, runtime.now())

    async def debug(self, runtime: JobRuntime, call: Call) -> None:
        first, desk, outbox = pb.Typed.FromString(await read(call)), runtime.desk, _WriteQueue()
        try:
            if why := runtime.why_exposed:
                raise CannotDebug(f"no rank can be debugged: {why}")
            if first.HasField("release"):
                outbox.show(pb.Shown(ended=_release(desk, first.release, call)))
                await outbox.write(call)
                return
            if not first.HasField("attach"):
                raise ProtocolError("a debugger's call must open with attach or release")
            session = desk.open(_choose(runtime, first.attach), origin_of(call), outbox.show)
        except CannotDebug as refusal:
            await call.write(pb.Shown(refusal=str(refusal)).SerializeToString())
            return
        try:
            await first_of(outbox.write(call), _pass_on(runtime, desk, session, call))
        finally:
            desk.close(session, runtime.now())

    async def _tick(self, runtime: JobRuntime) -> None:
        """One launcher's call does it for all, so a job without --debug has no such task."""
        async with self._ticking:
            while runtime.serving:
                if runtime.desk.is_busy:
                    runtime.handle(Debugged())
                    may_tell = not queries.is_failing(runtime.job)
                    runtime.desk.tick(runtime.now(), partial(queries.longest_wait, runtime.job), may_tell)
                await asyncio.sleep(_TICK_SECONDS)


def _choose(runtime: JobRuntime, attach: pb.Typed.Attach) -> int:
    if not (size := queries.group_size(runtime.job)) or queries.ending(runtime.job):
        raise CannotDebug("no group is running; see `tracker status`")
    if attach.HasField("rank") and attach.rank >= size:
        raise CannotDebug(f"there is no rank {attach.rank} in a group of {size:,}")
    named = attach.rank if attach.HasField("rank") else None
    for rank in (named, runtime.desk.first_held(), queries.stalled_rank(runtime.job), 0 if size == 1 else None):
        if rank is not None:
            return rank
    raise CannotDebug("no rank waits for a debugger, and no stall names one; choose one with --rank")


def _release(desk: Desk, release: pb.Typed.Release, call: Call) -> str:
    return desk.release(release.rank if release.HasField("rank") else None, origin_of(call))


async def _pass_on(runtime: JobRuntime, desk: Desk, session: DebugSession, call: Call) -> None:
    async for data in read_rest(call):
        if (typed := pb.Typed.FromString(data)).leave:
            desk.close(session, runtime.now())
        elif typed.HasField("release"):
            try:
                session.show(pb.Shown(note=_release(desk, typed.release, call)))
            except CannotDebug as refusal:
                session.show(pb.Shown(note=str(refusal)))
        else:
            desk.type(session, typed)
