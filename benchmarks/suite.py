"""What is measured, and against which target. Each section yields rows of a Markdown table."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from benchmarks.measure import (
    RELEASE,
    TODAY,
    Figure,
    Ours,
    Run,
    command,
    crowd,
    importing,
    in_both,
    interleave,
    launched,
    module,
    swarm,
)
from benchmarks.restarts import FT_LAUNCHER

Row = tuple[str, str, str, str, str, str]
_WORSE = 1.1
HEADER = ("Work", "Ours", f"Against {RELEASE}", "Beside", "Result", "Target")


def faster(work: str, ours: Figure, name: str, theirs: Figure, target: float | None, unit: str = "ms") -> Row:
    ratio = theirs.median / ours.median
    verdict = _verdict(f"{target:g}x", ratio >= target) if target else ""
    result = f"{ratio:.1f}x as fast" if ratio >= 1 else f"{1 / ratio:.2f}x as much"
    return work, *_ours(ours, unit), f"{name} {theirs.show(unit)}", result, verdict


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
    SECTIONS = (
        *("start", "formation", "calls", "logs", "workers", "launchers"),
        *("faults", "restarts", "watching", "progress", "preflight", "encryption"),
    )

    def __init__(self, quick: bool) -> None:
        """The quick form only shows that everything runs: one round, at a fraction of the sizes."""
        self.quick = quick
        self.curves: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def _size(self, full: int, divisor: int = 16) -> int:
        return max(full // divisor, 1) if self.quick else full

    def _times(self, rounds: int, *runs: Run | Ours) -> list[Figure]:
        return [figures["seconds"] for figures in interleave(self._size(rounds), *runs)]

    def start(self) -> Iterator[Row]:
        statement = "from worker import bootstrap"
        runs = (Ours(partial(importing, statement, as_child=as_child)) for as_child in (True, False))
        child, ours, torch = interleave(self._size(9), *runs, importing("import torch.distributed"))
        for where, figures, target in (("in a launcher's child", child, 15), ("elsewhere", ours, 8)):
            yield faster(f"`{statement}` {where}", figures["seconds"], "`torch.distributed`", torch["seconds"], target)
        yield under("Memory after that import", ours["memory"], "MiB", 40 * 2**20)
        torchrun = command(
            "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=8", "--no-python", "true"
        )
        run, theirs = self._times(
            9, Ours(lambda install: command("tracker", "run", "-n8", "--", "true", install=install)), torchrun
        )
        yield faster("`tracker run -n 8 -- true`", run, "`torchrun --standalone`", theirs, 10)
        ours, *theirs = self._times(
            5, *(command("python", "-m", "benchmarks.launching", name) for name in ("ours", "spawn", "fork"))
        )
        work = "`launch` of a trivial function on 4 ranks, from a fresh interpreter"
        yield faster(work, ours, "`elastic_launch`", theirs[0], 3)
        yield faster(work, ours, "`elastic_launch` by fork, which fails once CUDA is used", theirs[1], None)

    def formation(self) -> Iterator[Row]:
        names = {
            "ours": "ours, separate workers",
            "bare_grpc": "bare gRPC",
            "jax_service": "JAX",
            "tcpstore": "TCPStore",
            "rabit": "XGBoost",
        }
        for full in (8, 64, 256):
            size = self._size(full, 32)
            runs = [crowd(name, size) for name in (*names, "ours_journalled")]
            ours, bare, jax, store, xgboost, journalled, children = times = self._times(3, *runs, launched(size))
            for name, figure in (*zip(names.values(), times, strict=False), ("ours, launchers' children", children)):
                self.curves[name][size] = figure.median
            work = f"{size} separate workers form"
            if full == 64:
                yield within(work, ours, "bare gRPC", bare, 2)
                yield within(f"{work}, with `--state`", journalled, "without", ours, 1.5)
            if full == 256:
                yield faster(work, ours, "XGBoost", xgboost, 3)
                yield within(work, ours, "JAX", jax, 1.25)
                work = f"{size} children get rank and roster through launchers of 8"
                yield faster(work, children, "JAX", jax, 1)
                yield faster(work, children, "TCPStore", store, None)
        size = self._size(16, 8)  # c10d's members retry against each other, and 64 of them take minutes.
        ours, c10d = self._times(3, crowd("ours", size), crowd("c10d", size))
        yield faster(f"{size} separate workers form", ours, "torchrun's c10d", c10d, 10)
        wait = self._size(5, 5)
        ours, store, jax = self._times(
            3, *(crowd(name, 8, "late", wait) for name in ("ours", "tcpstore", "jax_service"))
        )
        for name, theirs in (("TCPStore", store), ("JAX", jax)):
            yield faster(f"Tracker {wait} s late: from ready until 8 have formed", ours, name, theirs, 10)

    def calls(self) -> Iterator[Row]:
        size, times, names = self._size(64), self._size(100), ("ours", "jax_service", "tcpstore")
        runs = (crowd(name, size, "barrier", times) for name in names)
        fresh = crowd("fresh:jax_service", size, "barrier", times)
        children, fresh_jax, ours, jax, store = self._times(5, launched(size, "barrier", times), fresh, *runs)
        work = f"Barrier of {size} children, 8 to a launcher"
        yield faster(work, children, "JAX, started afresh as they are", fresh_jax, 1)
        yield faster(work, children, "JAX", jax, 1)
        yield within(work, children, "TCPStore", store, 2)
        yield within(f"Barrier of {size} separate workers", ours, "JAX", jax, 1.5)
        (turns,) = interleave(self._size(3), module("benchmarks.shortcut", self._size(200)))
        yield faster("Barrier of 8 children", turns["with"], "without its shortcut", turns["without"], 1.25)
        ours, jax, store = self._times(5, *(crowd(name, 1, "get", self._size(3000)) for name in names))
        yield within("Store `get`", ours, "JAX", jax, 1.5, "µs")
        yield within("Store `get`", ours, "TCPStore", store, None, "µs")

    def logs(self) -> Iterator[Row]:
        printing = partial(module, "benchmarks.printing")
        amounts = self._size(8, 4), self._size(25_000)
        run = Ours(lambda install: printing(install.bin / "tracker", *amounts))
        ours, torchrun = interleave(self._size(3), run, printing("torchrun", *amounts))
        work, name = f"A printed line of 100 bytes, from {amounts[0]}", "`torchrun --tee 3`"
        yield faster(work, ours["seconds"], name, torchrun["seconds"], 1, "µs")
        yield within(work, ours["seconds"], RELEASE, ours["seconds"].released, 1.05, "µs")
        yield "Such lines lost", ours["lost"].show("%"), "", f"{name} {torchrun['lost'].show('%')}", "", ""
        both = (printing(TODAY.bin / "tracker", *amounts, kind) for kind in ("secrets", "no-secrets"))
        hiding, plain = interleave(self._size(3), *both)
        yield within(f"{work}, with five secrets set", hiding["seconds"], "With none", plain["seconds"], 1.05, "µs")
        for size in (1, 8):
            lines = self._size(400_000 // size)
            runs = launched(size, "log", lines), crowd("ours", size, "log", lines)
            *both, xgboost = interleave(self._size(3), *runs, crowd("rabit", size, "log", self._size(8000 // size)))
            for who, ours in zip(("under a launcher", "without a launcher"), both, strict=True):
                work = f"`log_tracker` from {size} {who}"
                yield faster(f"{work}: a line relayed", ours["seconds"], "XGBoost", xgboost["seconds"], 40, "µs")
                yield faster(f"{work}: the caller's time", ours["caller"], "XGBoost", xgboost["caller"], None, "µs")
        lines = self._size(10_000_000, 100)
        (memory,) = interleave(1, crowd("ours", 8, "endure", lines // 8))
        yield within(
            f"Tracker's memory after {lines:,} lines", memory["late"], "after a fifth", memory["early"], 1.1, "MiB"
        )

    def workers(self) -> Iterator[Row]:
        count = self._size(10_000, 50)
        small, large = interleave(1, swarm(count // 10, 1, 1), swarm(count, 1, self._size(27)))
        self.curves["ours, simulated workers"] = {count // 10: small["form"].median, count: large["form"].median}
        who = f"{count:,} separate workers"
        yield within(f"{who} form", large["form"], "a tenth", small["form"], 12, "s")
        yield within(f"{who}: barrier", large["barrier"], "a tenth", small["barrier"], None)
        yield under(f"{who}: tracker's peak memory", large["memory"], "MiB", 600 * 2**20)
        yield under(f"{who}: share of a core when idle", large["idle"], "%", 15)

    def launchers(self) -> Iterator[Row]:
        count, most = self._size(12_500, 100), self._size(15_625, 125)
        small, large, few_seats, million = interleave(
            1,
            swarm(count // 10, 8, 1),
            swarm(count, 8, self._size(110, 55)),
            swarm(most, 8, 0).make(TODAY),
            swarm(most, 64, 0),
        )
        sizes = {count // 10 * 8: small, count * 8: large, most * 64: million}
        self.curves["ours, simulated launchers"] = {size: figures["form"].median for size, figures in sizes.items()}
        who = f"{count * 8:,} ranks as {count:,} launchers"
        for step, name in (("form", "formation"), ("barrier", "barrier")):
            yield within(f"{who}: {name}", large[step], "a tenth", small[step], 12, "s")
        yield under(f"{who}: share of a core when idle", large["idle"], "%", 20)
        who = f"{most * 64:,} ranks as {most:,} launchers"
        yield under(f"{who}: formation", million["form"], "s")
        yield under(f"{who}: tracker's CPU to form", million["cpu"], "s")
        yield within(f"{who}: barrier", million["barrier"], "8 seats each", few_seats["barrier"], 1.5, "s")
        yield under(f"{who}: tracker's peak memory", million["memory"], "MiB", 2**30)
        for step in ("status", "notice", "shutdown"):
            yield under(f"{who}: {step.replace('notice', 'failure notice')}", million[step], "s")
        for view in ("status", "metrics", "page"):
            yield under(f"{who}: longest wait of a call beside the {view}", million[f"beside {view}"], "ms", 0.1)

    def restarts(self) -> Iterator[Row]:
        ranks = 2  # With more ranks than cores, the peers' imports would only queue up.
        restart = partial(module, "benchmarks.restarts")
        names = ["torchrun", "ft_launcher"] if FT_LAUNCHER.exists() and not self.quick else ["torchrun"]
        ours = (Ours(lambda install, mode=mode: restart(mode, ranks, install.bin)) for mode in ("warm", "cold"))
        warm, cold, *peers = interleave(self._size(3), *ours, *(restart(name, ranks) for name in names))
        for name, peer in zip(names, peers, strict=True):
            work = f"From a SIGKILL to the next step of {ranks} DDP ranks"
            yield faster(f"{work}, with `--warm`", warm["seconds"], name, peer["seconds"], 8, "s")
            yield faster(f"{work}, without", cold["seconds"], name, peer["seconds"], 1, "s")
        yield within("Their first start, with `--warm`", warm["first_start"], "without", cold["first_start"], 1.1, "s")

    def watching(self) -> Iterator[Row]:
        def probe(*arguments: object) -> Run:
            return module("benchmarks.probe", *arguments)

        start, seconds = in_both("benchmarks.probe", "start"), self._size(10, 5)
        yield under("The probe's CPU at a process's start", *self._times(3, start), "ms", 0.015)
        step, idle = interleave(self._size(3), probe("step", seconds), in_both("benchmarks.probe", "idle", seconds))
        yield under("The probe's share of a training step", step["share"], "%", 1)
        (debug,) = interleave(self._size(3), probe("debug", self._size(20, 5)))
        yield under("What `--debug` adds to a step, with no session", debug["share"], "%", 1)
        yield under("An idle agent of 8: share of a core", idle["share"], "%", 1)
        large, small = self._times(9, in_both("benchmarks.probe", "verdict", 10_000), probe("verdict", 1000))
        yield within("A verdict over 10,000 ranks", large, "1,000", small, 12)
        training = partial(module, "benchmarks.training")
        (checked,) = interleave(self._size(3), training("step", self._size(10, 5), self._size(10_000_000, 10)))
        yield under("The probe's share of a step, with the checks of training", checked["share"], "%", 1)
        yield under("Its longest pause, among ten million objects", checked["pause"], "ms", 0.05)
        large, small = self._times(3, *(training("review", self._size(ranks, 10)) for ranks in (100_000, 10_000)))
        yield within("Judging the training of 100,000 ranks", large, "10,000", small, 12)

    def progress(self) -> Iterator[Row]:
        progress, window, runs = partial(module, "benchmarks.progress"), self._size(15, 5), self._size(5)
        for slower, wanted in ((0.4, runs), (0.1, 0))[: self._size(2)]:
            windows = interleave(runs, progress("straggler", slower, window))[0]["windows"].values
            named = sum(one <= 3 if wanted else one < math.inf for one in windows)
            work = f"A rank {slower:.0%} slower is named{' within three windows' if wanted else ''}"
            yield work, f"{named} of {runs}", "", "", "", _verdict(f"{wanted} of {runs}", named == wanted)
        if self.quick:  # The tests go through the storm too.
            return
        (alarms,) = interleave(1, progress("healthy", 600, 60, seconds=800))[0]["alarms"].values
        yield "Alarms in ten minutes of noisy training", f"{alarms}", "", "", "", _verdict("none", not alarms)
        (storm,) = interleave(1, progress("breakdown", has_hosts=True))
        for part in ("training", "repeated"):
            ours, own = storm[part], storm[f"own {part}"]
            error = abs(ours.median - own.median) / storm["own training"].median
            beside, result = f"the script's clock {own.show('s')}", f"off by {error:.1%} of the training"
            yield f"The storm's `{part}`", ours.show("s"), "", beside, result, _verdict("5%", error <= 0.05)

    def preflight(self) -> Iterator[Row]:
        check, rounds = partial(module, "benchmarks.preflight"), self._size(9)
        warn, off = interleave(rounds, check("one_machine", "warn"), check("one_machine", "off"))
        work, loaded = "`tracker run -n 2` on one machine", min(warn["modules"].values) - min(off["modules"].values)
        yield within(work, warn["seconds"], "`--preflight off`", off["seconds"], None)
        yield f"{work}: modules that the check adds", f"{loaded:.0f}", "", "", "", _verdict("none", not loaded)
        hosts = self._size(8, 4)
        warn, off = interleave(rounds, check("hosts", hosts, "warn"), check("hosts", hosts, "off"))
        if warn:  # Otherwise this user may make no namespaces.
            pairs = zip(warn["seconds"].values, off["seconds"].values, strict=True)
            yield under(
                f"{hosts} healthy hosts start later by", Figure([one - other for one, other in pairs]), "ms", 0.3
            )
        count = self._size(10_000, 10)
        large, small = self._times(9, in_both("benchmarks.preflight", "tracker", count), check("tracker", count // 10))
        yield within(f"The tracker's CPU to check {count:,} launchers", large, "a tenth", small, 12)

    def encryption(self) -> Iterator[Row]:
        case, rounds, modes = partial(module, "benchmarks.encryption"), self._size(9), ("encrypted", "plaintext")
        usual, plain = interleave(rounds, *(case("one_machine", mode) for mode in modes))
        work, loaded = "`tracker run -n 2` on one machine", max(usual["modules"].values)
        yield within(work, usual["seconds"], "`--plaintext`", plain["seconds"], None)
        yield f"{work}: modules of encryption that it loads", f"{loaded:.0f}", "", "", "", _verdict("none", not loaded)
        hosts = self._size(8, 4)
        usual, plain = interleave(rounds, *(case("hosts", hosts, mode) for mode in modes))
        if usual:  # Otherwise this user may make no namespaces.
            later = [one - other for one, other in zip(usual["seconds"].values, plain["seconds"].values, strict=True)]
            yield under(f"{hosts} hosts start later than with `--plaintext` by", Figure(later), "ms", 0.15)
        size = self._size(256, 32)
        runs = crowd("encrypted", size), crowd("ours", size).make(TODAY), crowd("rabit", size)
        encrypted, on_loopback, xgboost = self._times(3, *runs)
        work = f"{size} separate workers form, encrypted"
        yield faster(work, encrypted, "XGBoost", xgboost, 2)
        yield within(work, encrypted, "in clear", on_loopback, None)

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
                yield under(work, *self._times(1 if slow else 3, in_both("benchmarks.faults", case)), unit, target)
