"""A worker's answer when it is asked where it is."""

import sys
import threading

from tracker_proto.v1 import tracker_pb2 as pb
from worker import _process
from worker._client.link import Link
from worker._common import stacks
from worker._common.threads import Background
from worker._probe.frames import stack_of, without_gc
from worker._probe.waits import Frame, is_users


def answer_look(link: Link, worker: threading.Thread, look: pb.Look, activity: pb.Activity) -> None:
    """Adds the worker's stacks to `activity`, and sends it. It reads source files, and so may block."""
    stack = stack_of(worker.ident or 0) if worker.is_alive() else []
    activity.where = stacks.where(stack)
    if not (look.brief and activity.wait.op):
        activity.stack, activity.more_stacks = stacks.describe(stack), stacks.describe_others(_other_stacks(worker))
    if look.with_locals:
        from worker._probe.variables import of_threads  # A launcher's child hardly ever needs these.
        from worker._watch import scopes

        activity.scopes.extend(scopes.read(without_gc(of_threads, worker.ident or 0)))
    link.tell_seen(pb.Seen(request=look.request, seats=[activity]))


def _other_stacks(worker: threading.Thread) -> list[tuple[str, list[Frame]]]:
    ours = [thread for thread in threading.enumerate() if isinstance(thread, Background)]
    known = {thread.ident for thread in (worker, *list(_process.groups.values()), *ours)}
    others = [stack_of(thread) for thread in without_gc(sys._current_frames).keys() - known]
    return [("Another thread", stack) for stack in others if any(is_users(frame[0]) for frame in stack)]
