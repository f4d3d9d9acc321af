"""A real tracker and thousands of simulated members, each on a real connection, from formation to a failure.

python -m benchmarks.swarm TRACKER_COMMAND MEMBERS SEATS IDLE_SECONDS
"""

import asyncio
import gc
import json
import math
import os
import resource
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from tracker.agent.proxy.session import ProxySession
from tracker_proto import channel as wire
from tracker_proto.limits import pace_interval, steps_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.actions import Action, Reply, Request, Send
from worker._client.retry import Retry
from worker._client.session import Session, Timeouts
from worker._common.rpc import grpc

_NO_TIMEOUTS = Timeouts(*[math.inf] * 4)
_METADATA = [(wire.TOKEN_KEY, "Bearer benchmark")]
_CONNECTING_AT_ONCE = 256  # One process stands in for every machine, and would overrun its own handshakes.


class Member:
    """Drives the real session. All share one loop, where a worker has threads."""

    def __init__(self, channel: Any, join: pb.Join) -> None:
        self.channel, self.join = channel, join
        self.session = (ProxySession if join.role == pb.Join.LAUNCHER else Session)(
            join, _NO_TIMEOUTS, Retry(), time.monotonic()
        )
        self._call = channel.stream_stream(f"/{wire.SERVICE}/Session")(metadata=_METADATA)

    async def open(self) -> None:
        await self._call.write(self.session.opening("127.0.0.1", time.monotonic()))
        await self.until(lambda session: session.welcome.instance)

    async def apply(self, step: Callable[..., list[Action]], *arguments: Any) -> None:
        await self.perform(step(*arguments, time.monotonic()))

    async def perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                await self._call.write(action.data)
            elif isinstance(action, Reply):
                action.request.answer(action.answer)

    async def read(self) -> pb.Down:
        return pb.Down.FromString(await self._call.read())

    async def until(self, look: Callable[[Session], Any]) -> Any:
        while not (found := look(self.session)):
            await self.apply(self.session.received, await self.read())
        return found

    async def ask(self, message: pb.Up) -> pb.Down:
        answers: list[Any] = []
        await self.apply(self.session.ask, Request(message, answers.append))
        return (await self.until(lambda session: answers))[0]

    async def pages(self, method: str, request: Any) -> list[bytes]:
        call = self.channel.unary_stream(f"/{wire.SERVICE}/{method}")(request.SerializeToString(), metadata=_METADATA)
        return [data async for data in call]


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
    await member.until(lambda session: session.assignment)
    assert (await member.ask(pb.Up(enter={}))).round.over


def _gather_children(voice: ProxySession) -> list[Action]:
    """Every machine does this at once, on its own cores, so it is done before the clock starts."""
    join, enter = pb.Join(), pb.Up(enter={})
    for seat in range(voice.join.seats):
        voice.child_joined(seat, join, 0)
    return [action for seat in range(voice.join.seats) for action in voice.child_said(seat, enter, 0)]


async def _spoken_barrier(launcher: Member, arrivals: list[Action]) -> None:
    await launcher.perform(arrivals)
    (tell,) = launcher.session.received(await launcher.read(), time.monotonic())
    assert len(tell.seats) == launcher.join.seats and pb.Down.FromString(tell.data).round.over


async def _longest_wait(launcher: Member, view: Awaitable[Any]) -> float:
    """How long a small call waits at most while the tracker makes the view."""
    made, longest = asyncio.ensure_future(view), 0.0
    while not made.done():
        asked = time.monotonic()
        await launcher.apply(launcher.session.child_said, 0, pb.Up(call=pb.StoreCall(op=pb.StoreCall.SET, keys=["k"])))
        reply = await launcher.read()
        assert reply.HasField("reply")
        await launcher.apply(launcher.session.received, reply)
        longest = max(longest, time.monotonic() - asked)
    await made
    return longest


async def _train(launchers: list[Member], size: int, seconds: float) -> None:
    """Tells of steps and paces as often as real launchers do, in a job where every rank prints its step."""
    places = [{"where": f"train.py:{line} in train", "line": line, "share": 1 / 8} for line in range(8)]
    pace = {"glances": 600, "waiting": 0.1, "places": places, "communicates": True, "has_advanced": True}
    paces = pb.Seen(paces=[{**pace, "seat": seat} for seat in range(launchers[0].join.seats)])
    window, began = pace_interval(launchers[0].session.welcome.slow_window, size), time.monotonic()

    def steps() -> pb.Seen:
        step = int(10 * (now := time.monotonic() - began))
        points = {"first": {"age": now}, "latest": {"step": step, "position": step}}
        return pb.Seen(steps={"source": "LINES", "series": 1, "stride": 1, "weight": 4, **points})

    async def tell(launcher: Member, turn: asyncio.Lock, interval: float, news: Callable[[], pb.Seen]) -> None:
        due = began + interval * launcher.session.assignment.rank / size
        while due < began + seconds:
            await asyncio.sleep(due - time.monotonic())
            async with turn:  # A stream takes one write at a time.
                await launcher.apply(launcher.session.tell_seen, news())
            due += interval

    tellers = [asyncio.sleep(seconds)]
    for launcher in launchers:
        first, turn = launcher.session.assignment.rank, asyncio.Lock()
        interval = steps_interval(range(first, first + launcher.join.seats), size)
        tellers += tell(launcher, turn, max(interval, 1), steps), tell(launcher, turn, window, lambda: paces)
    await asyncio.gather(*tellers)


def _fetch(url: str) -> bytes:
    with urllib.request.urlopen(urllib.request.Request(url, headers=dict(_METADATA)), timeout=120) as response:
        return response.read()


async def run(tracker: psutil.Popen, address: str, site: str, count: int, seats: int, idle: float) -> dict[str, float]:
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
    are_launchers = seats > 1
    await (_train(members, size, idle) if are_launchers else asyncio.sleep(idle))
    figures["idle"] = tracker.cpu_percent()
    first = members[0]
    (status,) = await _timed(figures, "status", [first.pages("Status", pb.StatusRequest())])
    running = sum(worker.state == "running" for page in status for worker in pb.JobStatus.FromString(page).workers)
    assert running == size, "someone was declared dead"
    if are_launchers:
        arrivals = [_gather_children(member.session) for member in members]
        await _timed(figures, "barrier", map(_spoken_barrier, members, arrivals))
        await asyncio.sleep(figures["barrier"] / 2)  # The tracker has yet to hear that each release was written.
        figures["beside status"] = await _longest_wait(first, first.pages("Status", pb.StatusRequest()))
        for view, path in (("metrics", "metrics"), ("page", "api/status")):
            figures[f"beside {view}"] = await _longest_wait(first, asyncio.to_thread(_fetch, f"{site}/{path}"))
    (roster,) = await _timed(figures, "roster", [first.pages("Roster", pb.Caller(incarnation=first.join.incarnation))])
    assert sum(block.seats for page in roster for block in pb.RosterPage.FromString(page).blocks) == size
    figures["memory"] = 1024 * int(Path(f"/proc/{tracker.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    if not are_launchers:
        await _timed(figures, "barrier", map(_barrier, members))
    await first.apply(first.session.report, pb.Exit(cause="a planted failure"), time.monotonic())
    failures = await _timed(figures, "notice", (member.until(lambda session: session.error) for member in members))
    assert {failure.rank for failure in failures} == {seated[0].rank}
    leaving = asyncio.gather(*(member.apply(member.session.leave) for member in members), return_exceptions=True)
    await _timed(figures, "shutdown", [leaving, asyncio.to_thread(tracker.wait)])
    return figures


def main(program: str, count: str, seats: str, idle: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()
    command = [program, "serve", f"-n{int(count) * int(seats)}", "--host=127.0.0.1", "--port=0", "--preflight=off"]
    if Path(program).parent == Path(sys.executable).parent:  # The last release takes no number for its own.
        _METADATA.append((wire.PROTOCOL_KEY, wire.PROTOCOL))
    with socket.create_server(("127.0.0.1", 0)) as free:
        command.append(f"--http-port={(port := free.getsockname()[1])}")
    tracker = psutil.Popen(
        command, env={**os.environ, "TRACKER_TOKEN": "benchmark", "PYTHONPATH": ""}, stderr=subprocess.PIPE, text=True
    )
    try:
        address = next(line for line in tracker.stderr if line.startswith("export")).strip().partition("=")[2]
        measuring = run(tracker, address, f"http://127.0.0.1:{port}", int(count), int(seats), float(idle))
        print(json.dumps(asyncio.new_event_loop().run_until_complete(measuring)), flush=True)
    finally:
        if tracker.poll() is None:
            tracker.kill()
    os._exit(0)  # Closing the channels one by one takes longer than the run.


if __name__ == "__main__":
    main(*sys.argv[1:])
