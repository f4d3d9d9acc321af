"""How long a stall may last before it is an alarm, and before it is a failure. docs/diagnosis.md has this table.

A healthy wait, such as for a checkpoint, looks like a hang. So whatever could explain one earns it more time.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracker.core.diagnosis.scene import SETTLING_SECONDS, Basis, Scene, Stall, StallKind
from worker._watch.state import WORK, Sign

AT_ONCE, ON_TIME, TENFOLD, NEVER = 0, 1, 10, math.inf
_USUAL_PAUSES = 2


class Situation:
    """What the rules ask about. A sign counts if it has come within `window`, and since the stall began."""

    def __init__(self, stall: Stall, scene: Scene, window: float) -> None:
        self._scene = scene
        self._lately = max(scene.now - window, stall.since + min(SETTLING_SECONDS, window / 2))
        self.stall = stall
        self.everyone = [*stall.ranks, *stall.bystanders]
        self.awaited = [*stall.culprits, *stall.bystanders] if stall.kind is StallKind.ABSENT else []
        self.is_unproven = stall.basis <= Basis.LIKELY
        self.has_begun = scene.is_training or scene.has_communicated
        is_bare = stall.basis is Basis.GUESSED or (self.is_unproven and not self.awaited)
        self.is_idling = is_bare and not (scene.is_training or self._crowd_spins())
        """Nothing suggests that the job should be moving."""
        self.is_early_guess = stall.basis is Basis.GUESSED and not scene.is_training

    @property
    def has_lock_file(self) -> bool:
        return any(self._scene.of(rank).place.lock_file for rank in self.everyone)

    def any_shows(self, ranks: Iterable[int], *signs: Sign) -> bool:
        return any(self._scene.last(rank, *signs) > self._lately for rank in ranks)

    def all_show(self, sign: Sign) -> bool:
        return all(self.any_shows([rank], sign) for rank in self.everyone)

    def _crowd_spins(self) -> bool:
        scene, others = self._scene, self.stall.others
        is_crowd = len(others) > 1 and len(scene.lines(others)) == 1
        return bool(self.awaited) and is_crowd and any(map(scene.spins, others))


class Rule(NamedTuple):
    text: str
    applies: Callable[[Situation], bool]
    alarm: float
    """After this many times --hang-warn. Until then it is a note."""
    kill: float
    """After this many times --hang-timeout."""
    is_told: bool = True


RULES = (
    Rule("NCCL's watchdog has printed a timeout", lambda it: it.stall.basis is Basis.TIMED_OUT, AT_ONCE, ON_TIME),
    Rule("A rank is stopped by a signal", lambda it: it.stall.kind is StallKind.STOPPED, ON_TIME, ON_TIME),
    Rule(
        "No wait is proven, the job is not training, and some rank is active",
        lambda it: it.is_idling and it.any_shows(it.everyone, *WORK, Sign.TRAFFIC, Sign.OUTPUT, Sign.CPU),
        NEVER,
        NEVER,
        is_told=False,
    ),
    Rule(
        "No wait is proven, the job is not training, and all stand, but not for a lock file",
        lambda it: it.is_idling and not it.has_lock_file,
        NEVER,
        TENFOLD,
    ),
    Rule(
        "No wait is proven, and some rank works",
        lambda it: it.is_unproven and it.any_shows(it.everyone, Sign.NEW_STACK, Sign.LOOP, Sign.DATA),
        NEVER,
        NEVER,
    ),
    Rule(
        "No wait is proven, and every rank moves a little data, as in calls to a slow service",
        lambda it: it.is_unproven and it.all_show(Sign.TRAFFIC),
        TENFOLD,
        NEVER,
    ),
    Rule(
        "No wait is proven, no rank is missing, and some are busy, as in a compile or a long kernel",
        lambda it: it.is_unproven and not it.awaited and it.any_shows(it.everyone, Sign.CPU),
        TENFOLD,
        NEVER,
    ),
    Rule(
        "No wait is proven, no rank is missing, and some print",
        lambda it: it.is_unproven and not it.awaited and it.any_shows(it.everyone, Sign.OUTPUT),
        ON_TIME,
        NEVER,
    ),
    Rule(
        "Ranks wait for one that advances, works or prints",
        lambda it: it.any_shows(it.awaited, *WORK, Sign.OUTPUT) or it.any_shows(it.stall.bystanders, Sign.ADVANCED),
        TENFOLD,
        TENFOLD,
    ),
    Rule(
        "Most ranks spin on one line, but no wait is proven, and the job is not training",
        lambda it: it.is_early_guess and not it.has_lock_file,
        ON_TIME,
        NEVER,
    ),
    Rule(
        "The culprit is a guess, and some rank is busy",
        lambda it: not it.stall.is_certain and it.any_shows(it.everyone, Sign.CPU),
        ON_TIME,
        TENFOLD,
    ),
    Rule("One rank's GPU is late", lambda it: it.stall.kind is StallKind.LATE_GPU, ON_TIME, TENFOLD),
    Rule("The job has shown neither a step nor a collective", lambda it: not it.has_begun, ON_TIME, TENFOLD),
    Rule(
        "Ranks wait for one that spins under one stack, waits for a disk, or moves a little data",
        lambda it: it.any_shows(it.awaited, Sign.CPU, Sign.TRAFFIC),
        ON_TIME,
        TENFOLD,
    ),
    Rule("Any other", lambda it: True, ON_TIME, ON_TIME),
)


def rule_for(stall: Stall, scene: Scene, window: float) -> Rule:
    situation = Situation(stall, scene, window)
    return next(rule for rule in RULES if rule.applies(situation))


def seconds_for(stall: Stall, scene: Scene, times: float, seconds: float) -> float:
    """A rank that has stood long at this very place before, and has gone on, is judged by how long that was."""
    if times == AT_ONCE:
        return 0
    ranks = stall.culprits if stall.kind is StallKind.ABSENT else stall.ranks if stall.basis is Basis.GUESSED else []
    return max([times * seconds, *(_USUAL_PAUSES * scene.of(rank).place.usual_seconds for rank in ranks)])
