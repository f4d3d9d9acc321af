"""Serves XGBoost workers. An unmodified one takes a seat here; one that already holds a seat shows a ticket."""

import asyncio
import contextlib
import os
import time
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from tracker.config import Config
from tracker.core import queries
from tracker.core.model.events import Received
from tracker.core.model.notices import Blamed, Ended, Formed, Notice, Refused
from tracker.logs.batch import Sender
from tracker.server import listen
from tracker.server.auth import Auth
from tracker.server.runtime import JobRuntime
from tracker.server.xgboost import wire
from tracker.server.xgboost.ring import TICKET_PREFIX, Ring
from tracker.state.journal import JournalLost
from tracker.tasks import Tasks, first_of
from tracker_proto import limits, reasons
from tracker_proto.addresses import as_ip, is_loopback
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import report_crash, say
from worker._common.text import cut, encodable, inert

_SETTLE_SECONDS = 1.0
_REFUSAL = wire.frame(world_size=0)  # The protocol carries no reason, and this gives the clearest error.


class _Applicant:
    """A worker on its start connection. It hears one thing: its assignment, or None."""

    def __init__(self, join: pb.Join) -> None:
        self.join = join
        self.answer: asyncio.Future[pb.Assignment | None] = asyncio.get_running_loop().create_future()

    def deliver(self, message: pb.Down, data: bytes) -> None:
        if not self.answer.done() and not message.HasField("progress"):
            self.answer.set_result(message.assignment if message.HasField("assignment") else None)

    def hang_up(self) -> None:
        self.deliver(pb.Down(), b"")


class XgboostServer:
    def __init__(self, config: Config, auth: Auth) -> None:
        self.port = 0
        self._config = config
        self._auth = auth
        self._server: asyncio.Server | None = None
        self._ring: Ring | None = None
        self._ring_is_for: tuple[JobRuntime, int] | None = None
        self._machines: set[str] = set()
        self._tasks = Tasks(report_crash)
        self._starting: set[asyncio.Task[Any]] = set()

    async def open(self, port: int) -> None:
        listener = listen.bind_plain(self._config.options.host, port, "--xgboost-port")
        self.port = listener.getsockname()[1]
        self._server = await asyncio.start_server(self._accept, sock=listener, backlog=4096)
        if not self._config.options._like_rabit:
            say(f"XGBoost workers may connect to port {self.port}")

    async def admit(self, member: queries.Seated) -> pb.XgboostPass:
        if not self.port:
            await self.open(0)
            if self._auth.runtime:
                self._auth.runtime.remember_xgboost_port(self.port)
        if not (ring := self._current_ring()):
            raise ProtocolError("the caller's generation is over")
        host = ring.own_address if is_loopback(member.origin) else ""
        self._machines.add(host or member.origin)
        return pb.XgboostPass(port=self.port, task_id=ring.ticket(member.ranks.start), host=host)

    def track_group(self) -> None:
        """A failure must find the ring made, to abort its workers."""
        if self.port:
            self._current_ring()

    def notice(self, notice: Notice) -> None:
        if isinstance(notice, Formed):
            self.track_group()
        elif isinstance(notice, Blamed | Ended) and (ring := self._ring) and not ring.broken:
            ring.broken = True
            for task in self._starting:
                task.cancel()
            for owner in ring.unmodified.values():
                self._tasks.spawn(_abort(owner))

    async def settle(self) -> None:
        """Nothing is acknowledged in this protocol, so a print may still be on its way after the last shutdown."""
        if self._tasks.running:
            await asyncio.wait(self._tasks.running, timeout=_SETTLE_SECONDS)

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._tasks.cancel()

    def _current_ring(self) -> Ring | None:
        runtime = self._auth.runtime
        if not runtime or (generation := queries.running_generation(runtime.job)) is None:
            return None
        if not self._ring or self._ring_is_for != (runtime, generation):
            self._ring, self._ring_is_for = Ring(queries.members(runtime.job)), (runtime, generation)
        return self._ring

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        runtime, peer = self._auth.runtime, writer.get_extra_info("peername")
        ip = as_ip(peer[0]) if peer else None
        is_full = len(self._tasks.running) >= limits.UNJOINED_STREAMS + self._config.rules.world_size
        if not runtime or not ip or is_full:
            writer.close()
        elif self._allows(runtime, ip):
            self._tasks.spawn(self._converse(runtime, str(ip), reader, writer))
        else:
            runtime.notify(
                Refused(f"an XGBoost worker from {ip}", reasons.UNAUTHENTICATED, "add its network to --xgboost-allow")
            )
            writer.close()

    def _allows(self, runtime: JobRuntime, ip: IPv4Address | IPv6Address) -> bool:
        if ip.is_loopback or any(ip in network for network in self._config.xgboost_networks):
            return True
        return str(ip) in self._machines or queries.has_member_from(runtime.job, str(ip))

    async def _converse(
        self, runtime: JobRuntime, source: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            hello = await asyncio.wait_for(_greet(reader, writer), limits.UNJOINED_SECONDS)
            # Before a shutdown, a worker waits for its collectives between the two frames.
            command = await asyncio.wait_for(wire.read_frame(reader), 3600 if hello.get("world_size", int) > 0 else 20)
            if command.get("cmd", int) == wire.START:
                # A waiting worker sends nothing more, so any end to a read means that it has gone.
                await first_of(self._start(runtime, source, hello.get("task_id", str), command, writer), reader.read(1))
            else:
                await self._report(runtime, source, hello.get("rank", int), command)
            await writer.drain()
        except ValueError as error:
            runtime.notify(Refused(f"a caller from {source} on XGBoost's port", reasons.VERSION, str(error)))
        except (OSError, EOFError, asyncio.TimeoutError, JournalLost):
            pass
        finally:
            writer.close()

    async def _start(
        self, runtime: JobRuntime, source: str, task_id: str, command: wire.Frame, writer: asyncio.StreamWriter
    ) -> None:
        port, ring = command.port("port"), self._current_ring()
        if task_id.startswith(TICKET_PREFIX):
            rank = ring.tickets.pop(task_id, None) if ring else None
            if ring and rank is not None:
                ring.place(rank, source, port)
        else:
            rank = await self._apply(runtime, source, task_id, port, command.port("error_port"))
        if rank is None or not (ring := self._current_ring()):
            writer.write(_REFUSAL)
            return
        task = asyncio.current_task()
        assert task is not None
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)
        following, address = await ring.next_after(rank)
        writer.write(
            wire.frame(world_size=ring.size) + wire.frame(host=address.host, port=address.port, rank=following)
        )

    async def _apply(self, runtime: JobRuntime, source: str, task_id: str, port: int, abort_port: int) -> int | None:
        member_id, task_id = os.urandom(16).hex(), inert(encodable(task_id)).encode()[:200].decode(errors="ignore")
        if self._config.options._like_rabit and queries.has_task(runtime.job, task_id):
            task_id += f"#{member_id[:8]}"  # XGBoost's own tracker does not mind a repeated id.
        join = pb.Join(incarnation=member_id, role=pb.Join.XGBOOST, seats=1, task_id=task_id, machine=source)
        join.host, join.port, join.abort_port = runtime.host if is_loopback(source) else source, port, abort_port
        applicant = _Applicant(join)
        try:
            runtime.engine.connect(applicant, source)
            assignment = await applicant.answer
        except asyncio.CancelledError:
            runtime.engine.disconnect(applicant)
            raise
        runtime.engine.disconnect(applicant, is_drop=False)  # A seated one keeps no connection.
        return assignment.rank if assignment else None

    async def _report(self, runtime: JobRuntime, source: str, rank: int, command: wire.Frame) -> None:
        ring, kind = self._current_ring(), command.get("cmd", int)
        member = queries.speaker(runtime.job, rank)
        if not ring or not member or ring.sources.get(rank, member.origin) != source:
            return
        if kind == wire.PRINT:
            text = cut(encodable(command.get("msg", str)).rstrip("\n"), limits.LOG_LINE_CHARS)
            batch = pb.LogBatch(messages=[text], times=[time.time()], levels=b"\x01")
            sender = Sender(f"{member.id}/xgboost", range(rank, rank + 1), member.machine, member.generation)
            await runtime.relay_lines(member.id, sender, batch)
        elif kind == wire.ERROR and rank in ring.sources:
            cause = f"XGBoost signalled an error: {encodable(command.get('msg', str))}"
            report = pb.Exit(
                seat=rank - member.ranks.start, kind=pb.KIND_EXCEPTION, cause=cause, reported_by_child=True
            )
            await runtime.intake.report(report)
            runtime.handle(Received(member.id, pb.Up(exit=report)))
        elif kind == wire.SHUTDOWN and member.role == pb.Join.XGBOOST:  # For another, only its own exit counts.
            ring.unmodified.pop(rank, None)
            runtime.handle(Received(member.id, pb.Up(leave=pb.Empty())))


async def _greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> wire.Frame:
    if await reader.readexactly(len(wire.MAGIC)) != wire.MAGIC:
        raise ValueError("it does not speak XGBoost's protocol; gRPC has another port")
    writer.write(wire.MAGIC)
    return await wire.read_frame(reader)


async def _abort(member: queries.Seated) -> None:
    with contextlib.suppress(OSError, asyncio.TimeoutError):
        _, writer = await asyncio.wait_for(asyncio.open_connection(member.origin, member.abort_port), 5)
        writer.write(wire.ABORT)
        writer.close()
        await writer.wait_closed()
