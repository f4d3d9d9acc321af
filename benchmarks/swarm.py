"""A real tracker and thousands of simulated members, each on a real connection, from formation to a failure.

python -m benchmarks.swarm TRACKER_COMMAND MEMBERS SEATS IDLE_SECONDS [children]
"""

import asyncio
import gc
import json
import math
import os
import resource
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from tracker_proto import channel as wire
from tracker_proto.seats import seat_ticket
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Reply, Request, Send
from worker._client.retry import Retry
from worker._client.session import Session, Timeouts
from worker._common.rpc import grpc

_NO_TIMEOUTS = Timeouts(*[math.inf] * 4)
_METADATA = ((wire.TOKEN_KEY, "Bearer benchmark"),)
_CONNECTING_AT_ONCE = 256  # One process stands in for every machine, and would overrun its own handshakes.


class Member:
    """Drives the real session. All share one loop, where a worker has threads."""

    def __init__(self, channel: Any, join: pb.Join) -> None:
        self.channel, self.join = channel, join
        self.session = Session(join, _NO_TIMEOUTS, Retry(), time.monotonic())
        self._call = channel.stream_stream(f"/{wire.SERVICE}/Session")(metadata=_METADATA)

    async def open(self) -> None:
        await self._call.write(self.session.opening("127.0.0.1", time.monotonic()))
        await self.until(lambda session: session.welcome.instance)

    async def apply(self, step: Callable[..., list[Action]], *arguments: Any) -> None:
        for action in step(*arguments, time.monotonic()):
            if isinstance(action, Send):
                await self._call.write(action.data)
            elif isinstance(action, Reply):
                action.request.answer(action.answer)

    async def until(self, look: Callable[[Session], Any]) -> Any:
        while not (found := look(self.session)):
            await self.apply(self.session.received, pb.Down.FromString(await self._call.read()))
        return found

    async def pages(self, method: str, request: Any, page: Any) -> list[Any]:
        call = self.channel.unary_stream(f"/{wire.SERVICE}/{method}")(request.SerializeToString(), metadata=_METADATA)
        return [page.FromString(data) async for data in call]


async def _join_all(joins: Iterable[tuple[Any, pb.Join]], address: str) -> list[Member]:
    members, remaining = [], iter(joins)

    async def connect() -> None:
        for channel, join in remaining:
            members.append(
                member := Member(channel or grpc.aio.insecure_channel(address, wire.client_options(30)), join)
            )
            await member.open()

    await asyncio.gather(*(connect() for _ in range(_CONNECTING_AT_ONCE)))
    return members


async def _timed(figures: dict[str, float], name: str, steps: Iterable[Awaitable[Any]]) -> list[Any]:
    started = time.monotonic()
    results = await asyncio.gather(*steps)
    figures[name] = time.monotonic() - started
    return results


async def _barrier(member: Member) -> None:
    answers: list[Any] = []
    await member.until(lambda session: session.assignment)
    await member.apply(member.session.ask, Request(pb.Up(enter={}), answers.append))
    assert (await member.until(lambda session: answers))[0].round.over


async def run(
    tracker: psutil.Popen, address: str, count: int, seats: int, idle: float, children: bool
) -> dict[str, float]:
    role, size = pb.Join.LAUNCHER if seats > 1 else pb.Join.WORKER, count * seats
    joins = [
        (
            None,
            pb.Join(
                incarnation=f"{n:032}", role=role, seats=seats, task_id=str(n), machine=f"node{n}", host="127.0.0.1"
            ),
        )
        for n in range(count)
    ]
    started, cpu = time.monotonic(), sum(tracker.cpu_times()[:2])
    members = await _join_all(joins, address)
    seated = await asyncio.gather(*(member.until(lambda session: session.assignment) for member in members))
    figures = {"form": time.monotonic() - started, "cpu": sum(tracker.cpu_times()[:2]) - cpu}
    assert all(seat.rank == int(member.join.task_id) * seats for member, seat in zip(members, seated, strict=True))

    tracker.cpu_percent()
    await asyncio.sleep(idle)
    figures["idle"] = tracker.cpu_percent()
    first = members[0]
    (status,) = await _timed(figures, "status", [first.pages("Status", pb.StatusRequest(), pb.JobStatus)])
    assert [worker.state for page in status for worker in page.workers] == ["running"] * size, (
        "someone was declared dead"
    )
    (roster,) = await _timed(
        figures, "roster", [first.pages("Roster", pb.Caller(incarnation=first.join.incarnation), pb.RosterPage)]
    )
    assert sum(block.seats for page in roster for block in page.blocks) == size
    figures["memory"] = 1024 * int(Path(f"/proc/{tracker.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    speakers = members if seats == 1 else []
    if children:  # Each over its launcher's connection, for want of descriptors.
        tickets = [
            (
                member.channel,
                pb.Join(
                    incarnation=f"child{rank}",
                    role=pb.Join.CHILD,
                    seats=1,
                    ticket=seat_ticket(member.join.incarnation, rank),
                ),
            )
            for member, seat in zip(members, seated, strict=True)
            for rank in range(seat.rank, seat.rank + seats)
        ]
        members += (speakers := await _join_all(tickets, address))
    await _timed(figures, "barrier", map(_barrier, speakers))
    await first.apply(first.session.report, pb.Exit(cause="a planted failure"), time.monotonic())
    failures = await _timed(figures, "notice", (member.until(lambda session: session.error) for member in members))
    assert {failure.rank for failure in failures} == {seated[0].rank}
    leaving = asyncio.gather(*(member.apply(member.session.leave) for member in members), return_exceptions=True)
    await _timed(figures, "shutdown", [leaving, asyncio.to_thread(tracker.wait)])
    return figures


def main(program: str, count: str, seats: str, idle: str, children: str = "") -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()
    command = [program, "serve", f"-n{int(count) * int(seats)}", "--host=127.0.0.1", "--port=0"]
    tracker = psutil.Popen(
        command, env={**os.environ, "TRACKER_TOKEN": "benchmark", "PYTHONPATH": ""}, stderr=subprocess.PIPE, text=True
    )
    try:
        address = next(line for line in tracker.stderr if line.startswith("export")).strip().partition("=")[2]
        measuring = run(tracker, address, int(count), int(seats), float(idle), bool(children))
        print(json.dumps(asyncio.new_event_loop().run_until_complete(measuring)), flush=True)
    finally:
        if tracker.poll() is None:
            tracker.kill()
    os._exit(0)  # Closing the channels one by one takes longer than the run.


if __name__ == "__main__":
    main(*sys.argv[1:])
