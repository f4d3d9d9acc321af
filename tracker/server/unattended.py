"""What a tracker does for a job that nobody watches. Notifying and requeueing are loaded only on demand."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracker.options import Options
from tracker.tasks import Tasks, in_thread
from tracker.telling.record import Recorder
from tracker.telling.sink import Sink
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common import console

if TYPE_CHECKING:
    from tracker.server.requeue.requeuer import Requeuer
    from tracker.telling.notify.subscription import Subscription


class Unattended:
    def __init__(self, options: Options) -> None:
        """Raises ValueError."""
        self.subscription: Subscription | None = None
        self.earlier_id: str | None = None
        """Set if this run continues a job that Slurm has requeued."""
        self.reached = pb.Steps()
        """How far that job had come."""
        self._requeuer: Requeuer | None = None
        self._tasks = Tasks(console.report_crash)
        if options.notifies:
            from tracker.telling.notify import subscription

            self.subscription = subscription.Subscription.of(options)
        if options._requeue:
            from tracker.server.requeue import requeuer

            self._requeuer = requeuer.Requeuer(options, options._requeue)

    def read_disk(self) -> None:
        """It may block."""
        if self._requeuer and (earlier := self._requeuer.earlier_record()):
            self.earlier_id, self.reached = earlier.first["id"], self._requeuer.reached(earlier)

    def sink_for(self, recorder: Recorder) -> Sink:
        return self._requeuer.stand_before(recorder) if self._requeuer else recorder

    def keep_watch(self, wind_down: Callable[[str], None], stopping: asyncio.Event) -> None:
        if self._requeuer:
            self._tasks.spawn(self._requeuer.keep_watch(wind_down, stopping))

    async def settle(self) -> None:
        """Call it once the ranks have gone, and their lines are written."""
        if self._requeuer:
            await self._requeuer.settle()

    async def close(self, recorder: Recorder) -> None:
        self._tasks.cancel()
        if recorder.notifier:
            await in_thread(recorder.notifier.close)
