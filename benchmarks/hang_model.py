"""What a row of the table of hangs says. hang_table.py has the rows."""

import dataclasses
import enum
import importlib.util
import re
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).parents[1]
WARN, TIMEOUT = 3, 5
"""The seconds of --hang-warn and --hang-timeout."""
HEALTHY_WARN = 4
"""Those of --hang-warn for the healthy programs, whose phases are scaled to it."""

GO_ON = signal.SIGUSR1, signal.SIGCONT
REPAIR = (signal.SIGUSR2,)
"""Only the stand-in can end a hung kernel."""
NOBODY: frozenset[int] = frozenset()
CULPRIT = frozenset({-1})
"""Stands for whichever rank is given the fault."""


class Kind(enum.Enum):
    STALL = enum.auto()
    """It lasts until it is released or killed."""
    FAILURE = enum.auto()
    """It ends the job by itself, with neither --hang-warn nor --hang-timeout."""
    HEALTHY = enum.auto()
    """It outlasts --hang-timeout, and then goes on. It need not be reported, but a report must be right."""


class When(enum.Enum):
    ON_TIME = "on time"
    TENFOLD = "tenfold"
    EITHER = "on time or tenfold"
    NEVER = "never"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    """The script's word for it."""
    title: str
    kind: Kind = Kind.STALL
    culprit: int | None = None
    """None if any rank can have the fault."""
    names: tuple[frozenset[int], ...] | None = (CULPRIT,)
    """The right answers. None if a report may name anyone."""
    line: str = ""
    """The mark of the line that a report must give."""
    other_line: str = ""
    """Another that it must show."""
    other_sides_line: str = ""
    """Another that it must show if it does not name one rank alone."""
    says: str = ""
    """A pattern that it must contain."""
    once_it_says: str = ""
    """Reports without this pattern are passed over."""
    may_guess: bool = False
    """Whether "probably" will do."""
    reported: When = When.ON_TIME
    killed: When = When.ON_TIME
    release: tuple[signal.Signals, ...] = GO_ON
    """Empty if the job cannot go on after it."""
    typed: str = ""
    """What a user types to end it."""
    not_on_a_gpu: str = ""
    """Why real hardware cannot stage it."""


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a script, which plays its cases in order, since ranks are slow to start."""

    suite: str
    name: str
    script_name: str
    cases: tuple[Case, ...]
    variables: Mapping[str, object] = dataclasses.field(default_factory=dict)
    launchers: tuple[int, ...] = (2, 1)
    """How many ranks each starts."""
    mpirun: tuple[object, ...] = ()
    """The command that starts the launchers, if we do not."""
    python: str = sys.executable
    package: str = "torch"

    @property
    def id(self) -> str:
        return f"{self.suite}-{self.name}"

    @property
    def script(self) -> Path:
        return ROOT / "benchmarks/scripts" / self.script_name

    @property
    def size(self) -> int:
        return sum(self.launchers)

    @property
    def missing(self) -> list[object]:
        """What it needs, and is not installed."""
        programs = [program for program in (self.python, *self.mpirun[:1]) if not shutil.which(str(program))]
        return programs if importlib.util.find_spec(self.package) else [self.package, *programs]

    @property
    def marks(self) -> dict[str, int]:
        return marks_of(self.script)


def marks_of(script: Path) -> dict[str, int]:
    """The numbers of the lines that end with a comment, by that comment."""
    lines = enumerate(script.read_text().splitlines(), 1)
    return {line.rpartition("  # ")[2]: number for number, line in lines if re.search(r"\S  # ", line)}
