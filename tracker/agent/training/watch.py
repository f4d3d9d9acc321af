"""Follows one generation's training on this machine, once a second, and says what the tracker should be told."""

from collections.abc import Sequence

from tracker.agent.machine.gpu_watch import GpuUse
from tracker.agent.training import cores
from tracker.agent.training.gpus import GpuMemory, check_placement, home_of
from tracker_proto.limits import pace_interval
from tracker_proto.v1 import tracker_pb2 as pb
from worker._watch.training import SHORTEST_SECONDS, SeatTraining, Sight


class TrainingWatch:
    def __init__(self, seat: pb.Assignment, host: str, window: float, now: float) -> None:
        self._first_rank = seat.rank
        self._host = host
        self._window = window
        self._interval = pace_interval(window, seat.world_size)
        self._seats: dict[int, tuple[SeatTraining, GpuMemory]] = {}
        self._cores, self._cores_since = cores.Cores(host), now
        self._misuse: pb.Warning | None = None
        self._misuse_since = now
        self._warnings: dict[str, pb.Warning] = {}
        self._untold: list[pb.Warning] = []

    def read_machine(self, sights: Sequence[Sight], gpus: Sequence[GpuUse], now: float) -> None:
        rank_of = {pid: self._first_rank + sight.seat for sight in sights for pid in sight.pids}
        self._cores.hear(cores.read(rank_of), rank_of)
        misuse = check_placement(gpus, self._host)
        if not (misuse and self._misuse and misuse.subject == self._misuse.subject):
            self._misuse_since = now
        self._misuse = misuse
        if not gpus:
            return
        for seat, (training, memory) in self._seats.items():
            # In a container the driver may not know our processes. Then it goes by the GPU that is best off.
            own = [home] if (home := home_of(self._first_rank + seat, gpus)) else gpus
            if busy := [gpu.utilization / 100 for gpu in own if gpu.utilization is not None]:
                training.hear_gpu(max(busy))
            if training.memory:
                self._warn(memory.check(training.memory, max(own, key=lambda gpu: gpu.memory_free), now))

    def news(self, sights: Sequence[Sight], now: float, is_ending: bool) -> pb.Seen:
        seen, enough = pb.Seen(), min(self._window, SHORTEST_SECONDS) if is_ending else self._window
        for sight in sights:
            if (seat := sight.seat) not in self._seats:
                memory = GpuMemory(self._first_rank + seat, self._host, self._window)
                self._seats[seat] = SeatTraining(seat, self._interval), memory
            training = self._seats[seat][0]
            training.hear(sight, now)
            if facts := training.news(now, is_ending):
                seen.trainings.append(facts)
        if now - self._cores_since >= enough:
            self._warn(self._cores.check())
            self._cores, self._cores_since = cores.Cores(self._host), now
        if now - self._misuse_since >= enough:
            self._warn(self._misuse)
        seen.warnings.extend(self._untold)
        self._untold = []
        return seen

    def forget_told(self) -> None:
        self._untold = list(self._warnings.values())

    def _warn(self, warning: pb.Warning | None) -> None:
        if warning and (key := warning.kind + warning.subject) not in self._warnings:
            self._warnings[key] = warning
            self._untold.append(warning)
