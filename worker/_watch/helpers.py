"""A main thread may only wait for the thread or process that does the work. Then that one's line is what matters."""

from collections.abc import Sequence
from typing import NamedTuple

from worker._common import stacks
from worker._probe.waits import Frame, is_users, loaders_wait, waits_for_threads
from worker._watch.samples import Sample
from worker._watch.state import Sign


class Helpers(NamedTuple):
    stack: list[Frame]
    """Of the one that holds the others up. It is empty if none runs the user's code."""
    role: str = ""
    last: dict[Sign, float] = {}  # noqa: RUF012  It is never changed.
    ranks: Sequence[Sample] = ()
    """Those that have a process group of their own, as under `mp.spawn`."""


def awaited_by(main: Sample, processes: Sequence[Sample], reads_pipe: bool) -> Helpers | None:
    """None unless the main thread waits for helpers."""
    if stacks.waits_for_processes(main.stack) and processes:
        ranks = [one for one in processes if one.counts]
        at_work = ranks or [one for one in processes if _is_users(stacks.own_part(one.stack))]
        signs = (Sign.ADVANCED, Sign.NEW_STACK, Sign.LOOP) if ranks else (Sign.NEW_STACK, Sign.LOOP)
        last = {sign: max(one.last[sign] for one in at_work) for sign in signs if at_work}
        lead = min(at_work, key=lambda one: (one.wait is not None, one.last[Sign.NEW_STACK]), default=Sample())
        if ranks:  # The others may spin while they wait for it.
            last[Sign.CPU] = lead.last[Sign.SPIN]
        role = "a DataLoader's worker" if loaders_wait(main.stack) else "one of its processes"
        return Helpers(stacks.own_part(lead.stack), role, last, ranks)
    if stacks.waits_for_processes(main.stack) or waits_for_threads(main.stack):
        # Of several threads any may be the one, and so the main thread's own line says more.
        alone = {tuple(stack) for stack in main.threads} if _joins(main.stack) else set()
        return Helpers(list(alone.pop()) if len(alone) == 1 else [], "another thread")
    return Helpers([]) if reads_pipe else None  # Such a read has no frame of its own.


def _joins(stack: Sequence[Frame]) -> bool:
    """Whether it waits for a thread's end or result. Any thread or rank may be due to set a bare event."""
    return any(function in ("join", "result", "_shutdown", "get") for _, _, function in stacks.beneath_users(stack))


def _is_users(stack: Sequence[Frame]) -> bool:
    return any(is_users(file) for file, _, _ in stack)
