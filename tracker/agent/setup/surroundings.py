"""Gathers the facts that `layout.decide` goes by."""

import contextlib
import functools
import os
import queue
import socket
import time
from collections.abc import Sequence

from tracker.agent.setup.host_match import Machine
from tracker.agent.setup.layout import Surroundings
from tracker_proto.addresses import as_ip
from worker._client import discovery
from worker._common import console, schedulers
from worker._common.schedulers.found import Allocation, TaskIdentity
from worker._common.settings import DECLARED, settings
from worker._common.threads import Background

_LOOK_UP_SECONDS = 3.0
_LOOK_UPS_AT_ONCE = 32
_MOST_LOOK_UPS = 256
_OF_THE_OUTER_JOB = ("address", "address_file", "hosts", "job", "token", "task_id")
_resolved: dict[str, frozenset[str]] = {}


def forget_outer_job() -> None:
    """In a child of another launcher, the variables that name a job and its machines were meant for that one."""
    if settings.seat:
        for name in (*_OF_THE_OUTER_JOB, "seat", "seat_token", "local"):
            os.environ.pop(DECLARED[name].var.name, None)
        settings.detect = False
        settings.job = None


def gather(hosts: Sequence[str], source: str, has_address: bool) -> Surroundings:
    """`hosts` are those that a flag lists, if any does."""
    task = discovery.identity()
    if settings.task_id:
        task = TaskIdentity(settings.task_id, task.size if task else None, task.source if task else "")
    allocation = Allocation(hosts, is_one_each=True) if hosts else None
    if not (hosts or has_address) and (found := discovery.locate(None, None)):
        allocation, source = found._allocation, found.source
    unlisted = schedulers.unlisted_peers() if settings.detect and not allocation else ""
    machine = Machine(socket.gethostname(), _own_addresses, _resolve)
    return Surroundings(machine, task, allocation, source, unlisted, has_address)


@functools.cache
def _own_addresses() -> frozenset[str]:
    from worker._common.interfaces import own_addresses  # Loads psutil.

    return frozenset(str(as_ip(choice.host)) for choice in own_addresses())


def _resolve(hosts: Sequence[str]) -> dict[str, frozenset[str]]:
    """Of a long list, only the first names and those that resemble ours. A whole cluster is asking."""
    own = socket.gethostname().lower().partition(".")[0]
    names = [host for host in dict.fromkeys(hosts) if not as_ip(host)]
    wanted = names[:_MOST_LOOK_UPS] + [name for name in names[_MOST_LOOK_UPS:] if name.lower().startswith(own)]
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
    for name in (unknown := [name for name in wanted if name not in _resolved]):
        waiting.put(name)

    def look_up() -> None:
        with contextlib.suppress(queue.Empty):
            while name := waiting.get_nowait():
                with contextlib.suppress(OSError, UnicodeError):
                    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                    _resolved.setdefault(name, frozenset(str(as_ip(str(entry[4][0]))) for entry in found))

    threads = [Background("resolve", look_up, console.report_crash) for _ in unknown[:_LOOK_UPS_AT_ONCE]]
    deadline = time.monotonic() + _LOOK_UP_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    for name in names:
        _resolved.setdefault(name, frozenset(["127.0.0.1"] if name.lower() == "localhost" else []))
    return {host: frozenset([str(ip)]) if (ip := as_ip(host)) else _resolved[host] for host in hosts}
