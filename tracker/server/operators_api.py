"""The gRPC calls of those who look in on a job, or stop it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from tracker.core import queries
from tracker.core.model.decisions import Action
from tracker.core.model.events import Intervened, Tick
from tracker.logs.record import Record
from tracker.logs.render import json_line
from tracker.server import debug_api
from tracker.server.auth import Admitted
from tracker.server.calls import Call, origin_of, read
from tracker.server.runtime import JobRuntime
from tracker.tasks import paced
from tracker_proto import limits
from tracker_proto.errors import ProtocolError
from tracker_proto.v1 import tracker_pb2 as pb

_WORKERS_PER_PAGE = 2000
_TAIL_PAGE_CHARS = 256 * limits.KIB
_POLL_SECONDS = 0.05
_POLLS_PER_TICK = 20  # An empty page lets the reader's `dedupe` release what it holds.
_STATUS_SECONDS = 0.5
_LONGEST_STACKS_WAIT = 600.0
_PROFILE_ANSWER_SECONDS = 5.0


class OperatorsApi:
    def __init__(self, stop: Callable[[str], None]) -> None:
        self._stop = stop

    async def probe(self, admitted: Admitted, call: Call) -> None:
        extra = pb.Welcome(read_token=admitted.read_token, bars_debugging=debug_api.why_barred(admitted))
        await call.write(admitted.runtime.welcome.SerializeToString() + extra.SerializeToString())  # They parse as one.

    async def stop(self, runtime: JobRuntime, call: Call) -> None:
        self._stop(f"by `tracker stop` from {origin_of(call)}")
        await call.write(b"")

    async def intervene(self, runtime: JobRuntime, call: Call) -> None:
        event = Intervened(pb.Intervention.FromString(await read(call)), origin_of(call))
        if not event.wish.WhichOneof("kind"):
            raise ProtocolError("an intervention must say what is wished")
        runtime.handle(Tick())  # So that nothing is due between the question and the deed.
        decision = queries.decision(runtime.job, event)
        is_refused = decision.action is Action.REFUSE
        if not is_refused:
            runtime.handle(event)
        text = decision.why if is_refused else decision.host
        await call.write(pb.Decided(text=text, is_refused=is_refused).SerializeToString())

    async def stacks(self, runtime: JobRuntime, call: Call) -> None:
        request = pb.StacksRequest.FromString(await read(call))
        timeout = request.timeout if 0 < request.timeout < _LONGEST_STACKS_WAIT else _LONGEST_STACKS_WAIT
        for group in await runtime.stacks(request.ranks, timeout, with_locals=request.with_locals):
            group.roles[:] = queries.roles(runtime.job, group.ranks)
            await call.write(group.SerializeToString())

    async def profile(self, runtime: JobRuntime, call: Call) -> None:
        request = pb.ProfileRequest.FromString(await read(call))
        if not 0 < request.seconds <= limits.PROFILE_SECONDS:
            raise ProtocolError(f"a profile takes more than 0 and at most {limits.PROFILE_SECONDS:g} seconds")
        for group in await runtime.stacks(request.ranks, _PROFILE_ANSWER_SECONDS, request.seconds):
            await call.write(group.SerializeToString())

    async def status(self, runtime: JobRuntime, call: Call) -> None:
        follow = pb.StatusRequest.FromString(await read(call)).follow
        while True:
            over, started = runtime.over, time.monotonic()
            summary, page = runtime.summary(), pb.JobStatus()
            async for block in paced(queries.blocks(runtime.job)):
                for rank, task_id, host, pid, state, role in block.workers(block.states):
                    page.workers.add(rank=rank, task_id=task_id, host=host, pid=pid, state=state, role=role)
                if len(page.workers) >= _WORKERS_PER_PAGE:
                    await call.write(page.SerializeToString())
                    page = pb.JobStatus()
            summary.complete = True
            await call.write(page.SerializeToString() + summary.SerializeToString())  # They parse as one.
            if over or not follow:
                return
            # A watcher of a huge job gets at most a tenth of the tracker's time.
            due = time.monotonic() + max(_STATUS_SECONDS, 9 * (time.monotonic() - started))
            while time.monotonic() < due and not runtime.over:
                await asyncio.sleep(_POLL_SECONDS)

    async def tail(self, runtime: JobRuntime, call: Call) -> None:
        request = pb.TailRequest.FromString(await read(call))
        ranks, position = set(request.ranks), 0
        for polls in itertools.count(1):
            over = runtime.over
            records, end = runtime.relay.history.since(position)
            if skipped := end - position - len(records):
                await call.write(pb.TailPage(skipped=skipped).SerializeToString())
            for page in _tail_pages(record for record in records if not ranks or record.rank in ranks):
                await call.write(page.SerializeToString())
            if over or not request.follow:
                return
            if polls % _POLLS_PER_TICK == 0:
                await call.write(b"")
            position = end
            await asyncio.sleep(_POLL_SECONDS)


def _tail_pages(records: Iterable[Record]) -> Iterator[pb.TailPage]:
    page, chars = pb.TailPage(), 0
    for record in records:
        page.records.append(line := json_line(record))
        if (chars := chars + len(line)) >= _TAIL_PAGE_CHARS:
            yield page
            page, chars = pb.TailPage(), 0
    if page.records:
        yield page
