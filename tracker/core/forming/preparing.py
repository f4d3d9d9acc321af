"""The launchers that are running their checks, and will then join or decline. Each must keep saying so."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial

from tracker.core.model.context import Context, Timer
from tracker.core.model.member import Member
from tracker.core.model.rules import Rules

LONGEST_SECONDS = 60.0


class Preparing:
    def __init__(self, context: Context, rules: Rules, on_lapse: Callable[[], None]) -> None:
        self._context = context
        self._on_lapse = on_lapse
        self._most = rules.world_size + rules.spares  # No more could get a place.
        self._launchers: dict[str, tuple[Member, Timer]] = {}
        self._done: OrderedDict[str, None] = OrderedDict()

    def __iter__(self) -> Iterator[Member]:
        return (launcher for launcher, _ in self._launchers.values())

    def add(self, launcher: Member, seconds: float) -> None:
        """A call that its own Join or Decline has overtaken is ignored."""
        self._remove(launcher.id)
        if launcher.id not in self._done and len(self._launchers) < self._most:
            seconds = seconds if 0 < seconds < LONGEST_SECONDS else LONGEST_SECONDS
            self._launchers[launcher.id] = launcher, self._context.after(seconds, partial(self._lapse, launcher.id))

    def finish(self, member_id: str) -> None:
        """The launcher has joined or declined."""
        self._remove(member_id)
        self._done[member_id] = None
        if len(self._done) > 2 * self._most:
            self._done.popitem(last=False)

    def _remove(self, member_id: str) -> None:
        if member_id in self._launchers:
            self._launchers.pop(member_id)[1].cancel()

    def _lapse(self, member_id: str) -> None:
        self._remove(member_id)
        self._on_lapse()
