"""A tracker that is lost cannot notify anybody. So in each generation it chooses one launcher to do that for it."""

import asyncio
import shlex
from typing import TYPE_CHECKING

from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system.loop import Loop
from tracker.options import Options
from tracker.tasks import in_thread
from tracker_proto.errors import Rejected
from worker._client.link import Link
from worker._client.session import Session

if TYPE_CHECKING:
    from tracker.telling.notify.subscription import Subscription


class LostTrackerAlarm:
    def __init__(self, loop: Loop, options: Options, spec: WorkerSpec) -> None:
        """Raises ValueError for a bad URL."""
        self._loop = loop
        self._spec = spec
        self._sending: asyncio.Future[None] | None = None
        self._subscription: Subscription | None = None
        self._chosen_on: Link | None = None  # The choice holds until the next generation has formed.
        if options.notifies:
            from tracker.telling.notify import subscription

            self._subscription = subscription.Subscription.of(options)

    @property
    def is_armed(self) -> bool:
        return self._subscription is not None and "lost" in self._subscription.events

    async def keep_watch(self, link: Link) -> None:
        """For as long as the children run."""
        self._chosen_on = link if link.seat().tells_of_loss else None
        if self._chosen_on:
            await self._loop.until(lambda: link.session.error and not link.session.outcome)
            self._sound(link, self._response(link))

    async def finish(self, link: Link | None) -> None:
        """Takes the latest link, which between generations has no seat.

        A launcher may leave before the tracker counts as lost, as when ssh has ended with the tracker's machine.
        """
        if link and link.session.assignment:
            self._chosen_on = link if link.session.assignment.tells_of_loss else None
        if link and self._chosen_on and _is_lost(link.session):
            self._sound(self._chosen_on, "has no ranks left")
        if self._sending:
            await self._sending

    def _response(self, link: Link) -> str:
        session, policy = link.session, self._spec.flags.on_lost_tracker
        is_dead = session.is_tracker_down and not session.welcome.durable
        if policy == "auto" and link.seat().may_form_again and not is_dead:
            return "holds its ranks frozen, and ends them unless the tracker comes back"
        return "ends its ranks" if policy == "kill" else "lets its ranks go on"

    def _sound(self, link: Link, response: str) -> None:
        if self._subscription and not self._sending:
            from tracker.telling.notify.single import tell_of_lost_tracker

            facts = link.session.welcome, link.seat(), shlex.join(self._spec.command)
            self._sending = in_thread(tell_of_lost_tracker, self._subscription, *facts, f"It {response}")


def _is_lost(session: Session) -> bool:
    """A refusal is an answer too, be it only from an address file which says that the job is over."""
    has_answer = session.outcome or isinstance(session.error, Rejected)
    return not has_answer and bool(session.error or session.is_tracker_down)
