"""--warm: the next generation's processes, started early and parked with their imports done.

A parked process is the user's own command. Our `sitecustomize` holds it before the first line of the script, so nothing
of the script can run early. worker/_probe/warm is its side, and decides whether it still equals a cold one.
"""

import asyncio
import contextlib
import marshal
import os
import re
import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tracker.agent.children.child import Child
from tracker.agent.machine import cgroups
from tracker.agent.setup.spec import WorkerSpec
from tracker.agent.system.loop import Loop
from tracker.agent.system.process import Process, Program, Runner
from tracker.agent.watch.probe_peer import ProbePeer
from tracker.tasks import Tasks
from tracker_proto import limits
from worker._common.console import say
from worker._common.reports import describe_status

FRAMEWORKS = (
    *("torch", "torchvision", "torchaudio", "transformers", "accelerate", "lightning", "pytorch_lightning", "datasets"),
    *("jax", "jaxlib", "flax", "optax", "tensorflow", "keras", "xgboost", "sklearn", "pandas", "scipy", "numpy"),
    *("torchmetrics", "timm", "peft", "trl", "diffusers", "tokenizers", "safetensors", "huggingface_hub", "einops"),
    *("chex", "orbax", "lightgbm", "pyarrow", "h5py", "PIL", "matplotlib", "tqdm", "yaml", "omegaconf", "psutil"),
    *("packaging", "typing_extensions", "requests", "rich", "click"),
)
_CHECK_SECONDS = 0.25
_PROBE_SECONDS = 10.0
_LEAST_FREE_BYTES = 1024 * limits.MIB
_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")
_NOT_PYTHON = "the command is not Python 3.10 or later itself, with its probe, but a shell or another wrapper"
# A module that joins the job as it is imported must fail to, and not take a running rank's place.
_NO_WAY_IN = {"MASTER_ADDR": "", "MASTER_PORT": "", "TRACKER_SEAT": "parked"}


class _ParkedProcess:
    def __init__(self, runner: Runner, program: Program) -> None:
        """Raises OSError."""
        self.program = program
        self.sent = -1
        """The number of the running process's modules that it has been told of."""
        self.is_busy = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            variables = {
                name: value
                for name, value in {**program.environment, **_NO_WAY_IN}.items()
                if value or name not in _NO_WAY_IN
            }
            variables["TRACKER_PARKED"] = str(theirs.fileno())
            self.process = runner.start(
                replace(program, environment=variables, inherits=[*program.inherits, theirs.fileno()])
            )

    def can_become(self, program: Program) -> bool:
        """Only its variables can still be changed."""
        return self.process.status is None and replace(self.program, environment=program.environment) == program

    async def connect(self) -> None:
        self.replies, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, *message: Any) -> None:
        self._writer.write(marshal.dumps(message, 2))  # Every Python reads this version.

    def hang_up(self) -> None:
        self._writer.close()

    def kill(self) -> None:
        self.process.kill()
        for pipe in self.process.outputs:
            os.close(pipe)


class WarmPool:
    def __init__(self, loop: Loop, runner: Runner, tasks: Tasks, spec: WorkerSpec) -> None:
        self.packages = (*FRAMEWORKS, *spec.preload)
        self._loop = loop
        self._runner = runner
        self._spec = spec
        self._parked: dict[int, _ParkedProcess] = {}
        self._safe_steps: dict[int, int] = {}  # By seat, where only its first so many imports can be done early.
        self._why_unsafe: dict[int, str] = {}  # And what is wrong with the next.
        self._tasks = tasks
        self._said: set[str] = set()
        self._has_begun = False
        self._has_seen_probe = False

    async def keep_up_with(self, running: Mapping[int, Child], program_of: Callable[[int, bool], Program]) -> None:
        """Runs for one generation. A seat's successor starts only once the seat's own imports have come to rest."""
        self._has_begun, began = True, self._loop.clock.now()
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            probes = {seat: child.view.own_probe for seat, child in running.items()}
            self._has_seen_probe |= any(probes.values())
            if any(probe and not probe.has_settled for probe in probes.values()):
                continue
            for seat, probe in probes.items():
                if sum(parked.is_busy for parked in self._parked.values()) >= max(cgroups.bound_cores() // 2, 1):
                    break
                if probe and seat in running:
                    await self._advance(seat, probe, program_of(seat, False).command, program_of(seat, True))
                elif not self._has_seen_probe and self._loop.clock.now() - began > _PROBE_SECONDS:
                    self._cannot(seat, _NOT_PYTHON)  # Any process lacks a probe for a while, as it starts or ends.

    def take(self, seat: int, program: Program) -> Process | None:
        """None if the seat must start cold."""
        parked = self._parked.pop(seat, None)
        if parked and parked.can_become(program):
            parked.send("start", list(program.command), dict(program.environment))
            return parked.process
        if parked:
            parked.kill()
        if self._has_begun and self._safe_steps.get(seat) != 0:
            if not _is_python(program.command[0]):
                why = _NOT_PYTHON
            elif parked:
                why = "its command or its CPUs have changed"
            else:
                why = "the last generation ended before one could be parked"
            self._say_once(f"a process starts cold, because {why}")
        return None

    def close(self) -> None:
        while self._parked:
            self._parked.popitem()[1].kill()

    async def _advance(self, seat: int, probe: ProbePeer, command: Sequence[str], program: Program) -> None:
        """`command` is the one that runs, and `program` its successor."""
        parked = self._parked.get(seat)
        if self._safe_steps.get(seat) == 0 or (parked and (parked.is_busy or parked.sent >= len(probe.imports))):
            return
        if not parked:
            if not (
                _is_python(command[0]) and probe.arguments[len(probe.arguments) - len(command) + 1 :] == [*command[1:]]
            ):
                self._cannot(seat, _NOT_PYTHON)
                return
            if program.has_terminal:
                self._cannot(seat, "--tty gives a rank a new terminal each time")
                return
            if cgroups.free_memory() < _LEAST_FREE_BYTES:
                self._say_once("no more processes are parked, because this machine is short of memory")
                return
            try:
                parked = _ParkedProcess(self._runner, program)
            except OSError as error:
                self._cannot(seat, f"no process can be started ({error.strerror})")
                return
            try:
                await parked.connect()
            except asyncio.CancelledError:
                parked.kill()
                raise
            self._parked[seat] = parked
            self._tasks.spawn(self._hear(seat, parked))
            parked.send([*FRAMEWORKS], [*self._spec.preload], self._safe_steps.get(seat))
        parked.send("import", probe.imports, probe.compiler_met)
        parked.sent, parked.is_busy = len(probe.imports), True

    async def _hear(self, seat: int, parked: _ParkedProcess) -> None:
        with contextlib.suppress(OSError):
            async for line in parked.replies:
                verb, number, why = line.decode(errors="replace").rstrip("\n").split(" ", 2)
                parked.is_busy = False
                if verb == "cold":
                    self._say_once(f"a process starts cold, because {why}")
                elif verb == "unsafe":  # It is spoilt. Another takes its place, and stops short of that import.
                    self._drop(seat, parked)
                    self._safe_steps[seat], self._why_unsafe[seat] = int(number), why
                    if number == "0":
                        self._cannot(seat, why)
                elif verb == "useless":
                    self._drop(seat, parked)
                    self._cannot(seat, self._why_unsafe.get(seat, why))
                else:
                    if verb == "partly":
                        self._say_once(f"restarts will be only partly warm, because {self._why_unsafe.get(seat, why)}")
                    if all(not one.is_busy for one in self._parked.values()) and len(self._parked) == self._spec.seats:
                        say("the next generation's processes are parked, with their imports done")
        parked.hang_up()
        if self._parked.get(seat) is parked:
            await self._loop.until(lambda: parked.process.status is not None, 1)
            self._drop(seat, parked)
            self._cannot(seat, f"a parked process has ended ({describe_status(parked.process.status or 0)})")

    def _drop(self, seat: int, parked: _ParkedProcess) -> None:
        if self._parked.get(seat) is parked:
            self._parked.pop(seat).kill()

    def _cannot(self, seat: int, why: str) -> None:
        self._safe_steps[seat] = 0
        self._say_once(f"restarts will be cold, because {why}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)


def _is_python(program: str) -> bool:
    """An interpreter, or a script of one. Anything else might do its work at once, if it were started early."""
    if _PYTHON.fullmatch(os.path.basename(program)):
        return True
    try:
        with open(shutil.which(program) or program, "rb") as file:
            return bool(re.match(rb"#!.*[/ ]python[0-9.]*\s", file.readline(256)))
    except OSError:
        return False
