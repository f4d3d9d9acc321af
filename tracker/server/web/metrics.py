"""Prometheus metrics. None has a label for each rank or host, so their number does not grow with the job."""

from collections import Counter as Tally
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tracker.core import queries
from tracker.core.model.notices import Blamed, Formed, Notice, Refused, RoundOver, Warned
from tracker.server.auth import Auth
from tracker.status_json import progress_as_json
from tracker.tasks import paced
from tracker.vitals import is_waiting, memory_share, power_share
from tracker_proto import kinds, reasons
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.vitals_pb2 import Vitals

_PHASES = ("forming", "running", "finished", "failed")
_PROGRESS = {
    "step": ("tracker_step", "The step that the job has reached"),
    "total": ("tracker_total_steps", "The step at which it, or its epoch, ends"),
    "steps_per_second": ("tracker_steps_per_second", "Over the last minute"),
    "collectives_per_second": ("tracker_collectives_per_second", "The same, where no step is known"),
    "eta_seconds": ("tracker_eta_seconds", "The time left at that rate"),
}
_UNKNOWN_KIND = "unknown"
_WAIT_BUCKETS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600)


class Metrics(Collector):
    def __init__(self, auth: Auth) -> None:
        self._auth = auth
        self._states: Tally[str] = Tally()
        self._registry = registry = CollectorRegistry()
        self._formation = Gauge(
            "tracker_formation_seconds", "How long the latest group took to form", registry=registry
        )
        self._failures = Counter("tracker_failures", "Generations that failed", registry=registry)
        self._kinds = Counter(
            "tracker_failures_by_kind", "Generations that failed, by kind", ["kind"], registry=registry
        )
        self._warnings = Counter("tracker_warnings", "Warnings that were told", registry=registry)
        self._refusals = Counter("tracker_refusals", "Callers turned away", ["reason"], registry=registry)
        self._waits = Histogram(
            "tracker_barrier_wait_seconds",
            "From the first rank's arrival at a barrier or collective to the last one's",
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        for reason in reasons.REJECTIONS:
            self._refusals.labels(reason)
        for kind in (*kinds.NAMES.values(), _UNKNOWN_KIND):
            self._kinds.labels(kind)
        registry.register(self)

    async def render(self) -> bytes:
        states: Tally[str] = Tally()
        async for block in paced(queries.blocks(self._auth.runtime.job) if self._auth.runtime else ()):
            states.update({state: block.states.count(state) for state in set(block.states)})
        self._states = states
        return generate_latest(self._registry)

    def notice(self, notice: Notice) -> None:
        match notice:
            case Formed():
                self._formation.set(notice.seconds)
            case Blamed():
                self._failures.inc()
                self._kinds.labels(kinds.name_of(notice.failure.kind) or _UNKNOWN_KIND).inc()
            case Warned():
                self._warnings.inc()
            case Refused():
                self._refusals.labels(notice.reason).inc()
            case RoundOver():
                self._waits.observe(notice.seconds)

    def collect(self) -> Iterator[Metric]:
        runtime = self._auth.runtime
        yield GaugeMetricFamily("tracker_leader", "1 unless this tracker stands by", runtime is not None)
        if runtime is None:
            return
        summary, states = queries.summary(runtime.job), self._states
        yield _labelled("tracker_workers", "Workers", "state", {state: states[state] for state in queries.STATES})
        yield _labelled(
            "tracker_phase", "1 for the job's phase", "phase", {one: one == summary.phase for one in _PHASES}
        )
        yield GaugeMetricFamily("tracker_world_size", "The size of a full group", runtime.config.rules.world_size)
        yield GaugeMetricFamily("tracker_generation", "The group's number, from 0", summary.generation)
        yield GaugeMetricFamily("tracker_restarts", "Restarts spent on failures", summary.restarts)
        yield GaugeMetricFamily("tracker_excluded_hosts", "Hosts that are left out", len(summary.excluded))
        yield CounterMetricFamily("tracker_log_lines", "Log lines received, before the pipeline", runtime.relay.lines)
        yield GaugeMetricFamily("tracker_stall_seconds", "How long the job has been stalled", summary.stall.seconds)
        yield GaugeMetricFamily("tracker_stragglers", "Ranks that keep the others waiting", len(summary.stragglers))
        yield GaugeMetricFamily(
            "tracker_slowdown", "1 while the job is slowed down", bool(queries.slowdown(runtime.job))
        )
        yield from _progress(summary)
        yield from _vitals(queries.vitals(runtime.job))
        waited = summary.waiting.waited
        yield GaugeMetricFamily("tracker_barrier_open_seconds", "How long the open barrier has waited", waited)


def _progress(summary: pb.JobStatus) -> Iterator[Metric]:
    """What is not known is left out, since 0 would read as a fact."""
    known = progress_as_json(summary.steps) or {}
    for key, (name, meaning) in _PROGRESS.items():
        if known.get(key) is not None:
            yield GaugeMetricFamily(name, meaning, known[key])


def _vitals(hosts: Sequence[Vitals]) -> Iterator[Metric]:
    """Most are of the host, disk or GPU that fares worst by that measure."""
    if host := max((one for one in hosts if one.memory_limit), key=memory_share, default=None):
        yield GaugeMetricFamily("tracker_memory_used_bytes", "On the host that is nearest its limit", host.memory_used)
        yield GaugeMetricFamily("tracker_memory_limit_bytes", "That host's limit", host.memory_limit)
    disks = (disk for one in hosts for disk in (one.shared_memory, *one.disks) if disk.size)
    if disk := max(disks, key=lambda disk: disk.used / disk.size, default=None):
        yield GaugeMetricFamily("tracker_disk_used_bytes", "On the fullest disk that ranks write to", disk.used)
        yield GaugeMetricFamily("tracker_disk_size_bytes", "That disk's size", disk.size)
    if not (gpus := [gpu for one in hosts for gpu in one.gpus]):
        return
    states = Tally("faulty" if gpu.fault else "throttled" if gpu.throttled else "ok" for gpu in gpus)
    yield _labelled("tracker_gpus", "GPUs", "state", {one: states[one] for one in ("ok", "throttled", "faulty")})
    sized = (gpu for gpu in gpus if gpu.memory_total)
    if fullest := max(sized, key=lambda gpu: gpu.memory_used / gpu.memory_total, default=None):
        yield GaugeMetricFamily("tracker_gpu_memory_used_bytes", "On the fullest GPU", fullest.memory_used)
        yield GaugeMetricFamily("tracker_gpu_memory_total_bytes", "That GPU's memory", fullest.memory_total)
    if busy := [gpu.utilization for gpu in gpus if gpu.HasField("utilization")]:
        yield GaugeMetricFamily("tracker_gpu_utilization_ratio", "The mean of all GPUs", sum(busy) / len(busy) / 100)
    if shares := [share for gpu in gpus if (share := power_share(gpu)) is not None]:
        yield GaugeMetricFamily("tracker_gpu_power_ratio", "The mean of all GPUs", sum(shares) / len(shares))
        waiting = [gpu for gpu in gpus if is_waiting(gpu)]
        yield GaugeMetricFamily("tracker_gpus_waiting", "Those that draw too little power to be at work", len(waiting))
    if heat := [gpu.temperature for gpu in gpus if gpu.HasField("temperature")]:
        yield GaugeMetricFamily("tracker_gpu_temperature_celsius", "Of the hottest GPU", max(heat))


def _labelled(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
