"""`tracker`, with a launcher that writes down all that the diagnosis could read of its seats.

tracer.py FOLDER run …

It reads every second what a launcher reads only at need, so that a trace also serves rules that ask at other times.
"""

import asyncio
import json
import os
import sys
import time

import tracker.cli
from tracker.agent.children.group import ChildGroup
from tracker.agent.training import cores
from tracker.agent.watch.probe_peer import ProbePeer
from tracker.agent.watch.seat import WatchedSeat
from tracker.agent.watch.watcher import SeatWatcher
from worker._common import procfs, tcp
from worker._watch.observer import Observer

_SPY_GAP = 5
ranks: dict[object, int] = {}
"""Of each seat and each probe."""


def write(kind: str, subject: object, *values: object) -> None:
    if subject in ranks:
        print(json.dumps([time.time(), kind, ranks[subject], *values]), file=raw, flush=True)


def after(owner: type):
    """Has the decorated function see each call of the method of the same name, with its result first."""

    def wrap(see):
        method = getattr(owner, see.__name__)

        def seen(*arguments):
            see(result := method(*arguments), *arguments)
            return result

        setattr(owner, see.__name__, seen)

    return wrap


def before(owner: type):
    def wrap(see):
        method = getattr(owner, see.__name__)
        setattr(owner, see.__name__, lambda *arguments: see(*arguments) or method(*arguments))

    return wrap


@after(SeatWatcher)
def add(view, watcher, seat, pid, *callbacks):
    ranks[view] = ranks[view.observer] = watcher._link.seat().rank + seat
    write("start", view, seat, pid)
    watcher._tasks.spawn(read_forever(watcher, view, pid))


@after(WatchedSeat)
def greet(peer, view, connection, hello):
    if peer:
        ranks[peer] = ranks[view]
        write("hello", peer, peer.pid, peer.is_helper)


@before(ProbePeer)
def hear(peer, message):
    write("message", peer, peer.pid, message)


@before(ProbePeer)
def hear_text(peer, line):
    write("text", peer, peer.pid, line)


@before(ProbePeer)
def hung_up(peer):
    write("hung_up", peer, peer.pid)


@before(WatchedSeat)
def printed(view, size, last_line):
    write("printed", view, size, last_line)


@before(Observer)
def hear_stack(observer, stack, now):
    write("spied", observer, stack)


@before(ChildGroup)
def _report(group, child, status):
    write("exit", child.view, status, child.output.native.abort)


async def read_forever(watcher: SeatWatcher, view: WatchedSeat, pid: int) -> None:
    tree, take_lines, spied_at = procfs.ProcessTree(), view.read_lines, 0.0

    def take_and_write():
        if lines := take_lines():
            write("lines", view, lines)
        return lines

    view.read_lines = take_and_write
    while view in watcher._views.values():
        tree.refresh()
        family, carried = tree.family(pid, 64), tcp.bytes_by_socket()
        traffic = {socket: carried[socket] for socket in tcp.sockets_of(family) & carried.keys()}
        write("usage", view, procfs.usage_of(family), traffic)
        machine, launcher, busy = cores.read(view.sight().pids)
        write("machine", view, machine, launcher, {pid: sorted(own) for pid, own in busy.items()}, watcher.gpus())
        now = watcher._now()
        for peer in view._probed:
            if peer.is_helper:
                peer.ask_for_sample()
            elif view.observer.needs_usage(now):
                peer.ask(False)
        if view.observer.is_unresponsive(now) and now - spied_at > _SPY_GAP:
            spied_at = now
            await view.refresh(False)
        await asyncio.sleep(1)


if __name__ == "__main__":
    with open(f"{sys.argv.pop(1)}/{os.getpid()}.jsonl", "w") as raw:
        tracker.cli.main()
