"""What is measured, and against which target. Each section yields rows of a Markdown table."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import (
    GIVE_UP_SECONDS,
    RELEASE,
    Figure,
    Ours,
    Run,
    at_most_a_minute,
    command,
    crowd,
    importing,
    interleave,
    module,
    swarm,
)
from benchmarks.restarts import FT_LAUNCHER

Row = tuple[str, str, str, str, str, str]
_WORSE = 1.2
HEADER = ("Work", "Ours", f"Against {RELEASE}", "Beside", "Result", "Target")


def faster(work: str, ours: Figure, name: str, theirs: Figure, target: float, unit: str = "ms") -> Row:
    ratio, over = theirs.median / ours.median, "over " * (theirs.median == GIVE_UP_SECONDS)
    beside = f"{name} {over}{theirs.show(unit)}"
    return work, *_ours(ours, unit), beside, f"{over}{ratio:.1f}x as fast", _verdict(f"{target:g}x", ratio >= target)


def within(work: str, ours: Figure, name: str, theirs: Figure, target: float | None, unit: str = "ms") -> Row:
    ratio = ours.median / theirs.median
    verdict = _verdict(f"within {target:g}x", ratio <= target) if target else ""
    return work, *_ours(ours, unit), f"{name} {theirs.show(unit)}", f"{ratio:.2f}x as much", verdict


def under(work: str, ours: Figure, unit: str, target: float | None = None) -> Row:
    verdict = _verdict(f"under {Figure([target]).show(unit)}", ours.median < target) if target else ""
    return work, *_ours(ours, unit), "", "", verdict


def _ours(ours: Figure, unit: str) -> tuple[str, str]:
    """Today's figure, and it divided by the release's."""
    if not (ours.released and ours.released.median):
        return ours.show(unit), ""
    ratio = ours.median / ours.released.median
    return ours.show(unit), f"**{ratio:.2f}x**" if ratio > _WORSE else f"{ratio:.2f}x"


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


class Suite:
    SECTIONS = ("start", "formation", "calls", "logs", "scale", "faults", "restarts", "watching")

    def __init__(self, quick: bool) -> None:
        """The quick form only shows that everything runs: one round, at a fraction of the sizes."""
        self.quick = quick
        self.curves: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def _size(self, full: int, divisor: int = 16) -> int:
        return max(full // divisor, 1) if self.quick else full

    def _times(self, rounds: int, *runs: Run | Ours) -> list[Figure]:
        return [figures["seconds"] for figures in interleave(self._size(rounds), *runs)]

    def start(self) -> Iterator[Row]:
        runs = Ours(partial(importing, "from worker import bootstrap")), importing("import torch.distributed")
        ours, torch = interleave(self._size(9), *runs)
        yield faster(
            "`from worker import bootstrap`", ours["seconds"], "`import torch.distributed`", torch["seconds"], 8
        )
        yield under("Memory after that import", ours["memory"], "MiB", 40 * 2**20)
        torchrun = command(
            "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=8", "--no-python", "true"
        )
        run, theirs = self._times(
            9, Ours(lambda install: command("tracker", "run", "-n8", "--", "true", install=install)), torchrun
        )
        yield faster("`tracker run -n 8 -- true`", run, "`torchrun --standalone`", theirs, 5)

    def formation(self) -> Iterator[Row]:
        names = {
            "ours": "ours",
            "bare_grpc": "bare gRPC",
            "jax_service": "JAX",
            "tcpstore": "TCPStore",
            "rabit": "XGBoost",
        }
        for full in (8, 64, 256):
            size, launchers = self._size(full), self._size(full // 8)
            runs = [crowd(name, size) for name in (*names, "ours_journalled")] + [crowd("our_launchers", launchers)]
            ours, bare, jax, store, xgboost, journalled, launched = times = self._times(5, *runs)
            (c10d,) = self._times(1, at_most_a_minute("c10d", size)) if full < 256 else [None]
            labelled = [
                *zip(names.values(), times, strict=False),
                ("ours, 8 seats a launcher", launched),
                ("c10d", c10d),
            ]
            for name, figure in labelled:
                self.curves[name] |= {size: figure.median} if figure else {}
            work = f"{size} processes form"
            if full == 64:
                yield within(work, ours, "bare gRPC", bare, 2)
                yield faster(work, ours, "torchrun's c10d", c10d, 10)
                yield within(f"{work}, with `--state`", journalled, "without", ours, 1.5)
            if full == 256:
                yield faster(work, ours, "XGBoost", xgboost, 3)
                yield within(work, ours, "JAX", jax, 1.25)
                yield within(work, ours, "TCPStore", store, None)
                work = (
                    f"{8 * launchers} ranks form through {launchers} launchers ({launchers} connections against {size})"
                )
                yield faster(work, launched, "TCPStore", store, 1)
        wait = self._size(5, 5)
        ours, store, jax = self._times(
            5, *(crowd(name, 8, "late", wait) for name in ("ours", "tcpstore", "jax_service"))
        )
        for name, theirs in (("TCPStore", store), ("JAX", jax)):
            yield faster(f"Tracker {wait} s late: from ready until 8 have formed", ours, name, theirs, 10)

    def calls(self) -> Iterator[Row]:
        for work, size, what, times, unit in (
            (f"Barrier of {self._size(64)}", self._size(64), "barrier", 100, "ms"),
            ("Store `get`", 1, "get", 3000, "µs"),
        ):
            runs = (crowd(name, size, what, self._size(times)) for name in ("ours", "jax_service", "tcpstore"))
            ours, jax, store = self._times(7, *runs)
            yield within(work, ours, "JAX", jax, 1.5, unit)
            yield within(work, ours, "TCPStore", store, None, unit)

    def logs(self) -> Iterator[Row]:
        for size in (1, 8):
            runs = (
                crowd("ours", size, "log", self._size(400_000 // size)),
                crowd("rabit", size, "log", self._size(8000 // size)),
            )
            ours, xgboost = interleave(self._size(5), *runs)
            yield faster(
                f"A line of 100 bytes, relayed from {size}", ours["seconds"], "XGBoost", xgboost["seconds"], 25, "µs"
            )
            yield faster(f"The caller's time for it, of {size}", ours["caller"], "XGBoost", xgboost["caller"], 30, "µs")
        lines = self._size(10_000_000, 100)
        (memory,) = interleave(1, crowd("ours", 8, "endure", lines // 8))
        yield within(
            f"Tracker's memory after {lines:,} lines", memory["late"], "after a tenth", memory["early"], 1.1, "MiB"
        )

    def scale(self) -> Iterator[Row]:
        for members, seats, memory, idle in ((10_000, 1, 600, 15), (12_500, 8, 1536, None)):
            count = self._size(members, 50)
            runs = (swarm(n, seats, self._size(wait)) for n, wait in ((count // 10, 1), (count, 27)))
            small, large = interleave(self._size(3), *runs)
            if seats > 1:  # A barrier needs the launchers' children too, which would spoil the other figures.
                runs = (swarm(n, seats, 0, "children") for n in (count // 10, count))
                small["barrier"], large["barrier"] = (figures["barrier"] for figures in interleave(1, *runs))
            who = f"{count:,} workers" if seats == 1 else f"{count * seats:,} ranks"
            self.curves["ours, simulated " + ("workers" if seats == 1 else "launchers")] = {
                count // 10 * seats: small["form"].median,
                count * seats: large["form"].median,
            }
            yield within(f"{who} form, over {count:,} connections", large["form"], "a tenth", small["form"], 12, "s")
            yield under(f"{who}: tracker's CPU to form", large["cpu"], "s")
            yield under(f"{who}: tracker's peak memory", large["memory"], "MiB", memory * 2**20)
            yield under(f"{who}: share of a core when idle", large["idle"], "%", idle)
            for step, name in (
                ("status", "status"),
                ("barrier", "barrier"),
                ("notice", "failure notice"),
                ("shutdown", "shutdown"),
            ):
                yield within(f"{who}: {name}", large[step], "a tenth", small[step], None)

    def restarts(self) -> Iterator[Row]:
        ranks = 2  # With more ranks than cores, the peers' imports would only queue up.
        names = ["warm", "cold", "torchrun", *["ft_launcher"] * (FT_LAUNCHER.exists() and not self.quick)]
        warm, cold, *peers = interleave(self._size(3), *(module("benchmarks.restarts", name, ranks) for name in names))
        for name, peer in zip(names[2:], peers, strict=True):
            work = f"From a SIGKILL to the next step of {ranks} DDP ranks"
            yield faster(f"{work}, with `--warm`", warm["seconds"], name, peer["seconds"], 5, "s")
            yield faster(f"{work}, without", cold["seconds"], name, peer["seconds"], 1, "s")
        yield within("Their first start, with `--warm`", warm["first_start"], "without", cold["first_start"], 1.1, "s")

    def watching(self) -> Iterator[Row]:
        def probe(*arguments: object) -> Run:
            return module("benchmarks.probe", *arguments)

        yield under("The probe's CPU at a process's start", *self._times(3, probe("start")), "ms", 0.015)
        step, idle = interleave(self._size(3), probe("step", self._size(10, 5)), probe("idle", self._size(10, 5)))
        yield under("The probe's share of a training step", step["share"], "%", 1)
        yield under("An idle agent of 8: share of a core", idle["share"], "%", 1)
        large, small = self._times(9, probe("verdict", 10_000), probe("verdict", 1000))
        yield within("A verdict over 10,000 ranks", large, "1,000", small, 12)

    def faults(self) -> Iterator[Row]:
        for case, work, unit, target, slow in (
            ("line", "A lone line shows", "ms", 0.05, False),
            ("killed", "A killed worker is named", "s", 5, False),
            ("killed_under_run", "The same, under `tracker run`", "s", 2, False),
            ("frozen", "A frozen worker is named", "s", 35, True),
            ("leader_killed", "A standby takes over from a killed leader", "s", 10, False),
            ("leader_frozen", "The same, from a frozen leader", "s", 10, True),
        ):
            if not (slow and self.quick):
                run = Ours(lambda install, case=case: module("benchmarks.faults", case, install=install))
                yield under(work, *self._times(1 if slow else 3, run), unit, target)
