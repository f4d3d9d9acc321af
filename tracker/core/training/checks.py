"""The checks of a job's training. Each gives a warning or None. Those that read ranks' reports are in CHECKS."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from tracker.core.group.seats import Seats
from tracker.core.progress.count import Trust
from tracker.core.progress.steps import Milestone
from tracker_proto.addresses import is_loopback
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from tracker_proto.v1.training_pb2 import Training
from worker._common.ranks import name_ranks
from worker._common.text import count

_RENDEZVOUS_SECONDS = 2.0  # Values that work let a rank through in less, once rank 0 listens.
_FEWEST_STEPS = _FEWEST_CALLS = _FEWEST_BATCHES = 3
_METRICS_ELEMENTS = 16
_GLANCES_PER_COLLECTIVE = 5  # With this many for each collective of a step, a large one would have been among them.
_WHOLE_BATCH = 0.75  # A model may be given a batch without its last token. A rank's slice of it is a half at most.
_PARTIAL_PASSES = 3  # One may be a warm-up, or a search for the learning rate.
_LOADING_SHARE = 1 / 3
_FAR_STEPS = 1000
_NEAR_START = 0.1  # Checkpoints at even gaps never lie further back than half of the way.
_FASTER, _SLACK_SECONDS = 2, 2.0


@dataclass(frozen=True)
class Reports:
    ranks: Mapping[int, Training]
    """The latest of each rank that has reported."""
    seats: Seats
    window: float


def _master(reports: Reports) -> pb.Warning | None:
    """The script has replaced MASTER_ADDR or MASTER_PORT, and ranks wait for rank 0 where it is not."""
    waiting = {
        rank: meeting
        for rank, training in reports.ranks.items()
        if ((meeting := training.meeting).rank, meeting.world_size) == (rank, len(reports.seats))
        and meeting.seconds >= _RENDEZVOUS_SECONDS
    }
    if not (leader := waiting.pop(0, None)):  # Until it listens, no values can work.
        return None
    host, replaced = reports.seats.host, {rank: one for rank, one in waiting.items() if one.replaced or leader.replaced}
    astray = [
        rank
        for rank, one in replaced.items()
        if one.port != leader.port
        or ("MASTER_ADDR" in one.replaced and is_loopback(one.address) and host(rank) != host(0))
    ]
    # With every rank there, the rendezvous would be over if the values worked. But a firewall looks the same.
    is_guess = not astray and len(waiting) + 1 == len(reports.seats) and leader.seconds >= reports.window
    if not (ranks := astray or [rank for rank, one in replaced.items() if is_guess and one.seconds >= reports.window]):
        return None
    first = waiting[min(ranks)]
    text = (
        f"{_who(ranks, 'look', is_guess)} for rank 0 in the wrong place{_at(first.where)}, since the script has "
        f"replaced {' and '.join(first.replaced or leader.replaced)}: rank {min(ranks)} on {host(min(ranks))} dials "
        f"{first.address}:{first.port}, and rank 0 listens on port {leader.port} of {host(0)}. "
        "Remove that assignment, or use `os.environ.setdefault`"
    )
    return _warning(WarningKind.MASTER, text, is_guess)


def _world(reports: Reports) -> pb.Warning | None:
    """The script is written to train together, but torch's world is smaller than the job, or than the rank's role."""
    roles = Counter[str]()
    for owner in reports.seats.owners:
        roles[owner.join.role_name] += owner.join.seats
    due = {rank: roles[reports.seats.owner_of[rank].join.role_name] for rank in reports.ranks}
    found = [rank for rank, one in reports.ranks.items() if 0 < one.world_size < due[rank] and _means_to_average(one)]
    if not found:
        return None
    size = reports.ranks[min(found)].world_size
    is_guess = size > 1  # Several worlds of several ranks may be an ensemble.
    text = (
        f"{_who(found, 'train', is_guess)} {'apart from the others' if is_guess else 'alone'}: torch's world has a "
        f"size of {size:,}, and {due[min(found)]:,} ranks were started. Give init_process_group no `rank` or "
        "`world_size`, and leave RANK and WORLD_SIZE as they are"
    )
    return _warning(WarningKind.WORLD, text, is_guess)


def _means_to_average(training: Training) -> bool:
    """A library may make a world of one for itself, in a sweep whose ranks are meant to be apart."""
    return bool(training.replicas or training.data.group) or 2 * training.collectives >= training.steps > 2


def _unsynced(reports: Reports) -> pb.Warning | None:
    """A model in DDP is trained without its wrapper, and nothing else averages its gradients.

    Accumulation and local SGD go through the wrapper. A frozen, evaluated or averaged copy has no optimizer.
    """
    found = {
        rank: replica
        for rank, training in reports.ranks.items()
        for replica in training.replicas
        if _is_bypassed(replica) and not _may_be_averaged_by_hand(replica, training)
    }
    # A rank that has seen a large reduction speaks for its peers, whose glances may have missed it.
    if not found or any(one.largest_reduced > _METRICS_ELEMENTS for one in reports.ranks.values()):
        return None
    first, is_guess = found[min(found)], any(one.collectives for one in found.values())
    called_at = next((one.called_at for one in found.values() if one.called_at), "")
    text = (
        f"{_who(found, 'train', is_guess)} {first.model} without averaging its gradients, so the replicas drift apart: "
        f"{first.steps:,} steps have gone past its DistributedDataParallel. "
        f"Call the wrapper{f' from {first.where}' if first.where else ''}, and not the model inside it{_at(called_at)}"
    )
    return _warning(WarningKind.UNSYNCED, text, is_guess)


def _is_bypassed(replica: Training.Replica) -> bool:
    """A wrapper that was called may have been called only to evaluate."""
    is_unused = not replica.was_called or (replica.direct_calls >= _FEWEST_CALLS and not replica.wrapped_calls)
    is_trained = replica.ranks > 1 and replica.steps >= _FEWEST_STEPS
    return is_trained and is_unused and not (replica.has_reduced or replica.is_customised)


def _may_be_averaged_by_hand(replica: Training.Replica, training: Training) -> bool:
    """A collective in each step may carry the gradients, or only the loss for a log."""
    per_step = replica.collectives / replica.steps
    has_seen_all = training.reductions >= _GLANCES_PER_COLLECTIVE * per_step
    could_carry_all = training.largest_reduced * max(per_step, 1) >= replica.weights
    return could_carry_all or (per_step >= 0.5 and not has_seen_all)


def _same_data(reports: Reports) -> pb.Warning | None:
    """Ranks that average their gradients train on the same batches."""
    alike = defaultdict[tuple[str, tuple[int, ...]], list[int]](list)
    for rank, training in reports.ranks.items():
        if training.world_size == len(reports.seats) and _trains_on_whole_batches(training.data):
            alike[training.data.group, tuple(training.data.digests)].append(rank)
    ranks = max((ranks for ranks in alike.values() if not _share_one_model(ranks, reports)), key=len, default=None)
    if not ranks:
        return None
    data = reports.ranks[min(ranks)].data
    if sum(training.data.group == data.group for training in reports.ranks.values()) < data.ranks:
        return None  # The rest of the group has yet to tell.
    is_guess = len(ranks) < data.ranks
    advice = (
        "Shard the data by the rank in the job, and not by the local rank"
        if is_guess
        else "Give that DataLoader a DistributedSampler, or shard its dataset by rank"
    )
    text = (
        f"{_who(ranks, 'repeat', is_guess)} each other's work: they average their gradients, but all "
        f"{len(data.digests)} batches that were compared{_at(data.where)} are the same on each. {advice}"
    )
    return _warning(WarningKind.SAME_DATA, text, is_guess)


def _trains_on_whole_batches(data: Training.Data) -> bool:
    """Batches that do not differ from each other are made up, as for a benchmark, or differ where no digest looks."""
    is_whole = _WHOLE_BATCH * data.batch_elements < data.input_elements < data.batch_elements / _WHOLE_BATCH
    return is_whole and len(set(data.digests)) >= _FEWEST_BATCHES


def _share_one_model(ranks: list[int], reports: Reports) -> bool:
    """Tensor and context parallelism need the same batch, and have a group of their own. So does one rank alone."""
    own = reports.ranks[ranks[0]].data.group.rpartition("/")[0]
    common = set.intersection(*(set(reports.ranks[rank].busy_groups) for rank in ranks))
    return len(ranks) == 1 or bool(common - {own})


def _same_order(reports: Reports) -> pb.Warning | None:
    """A DistributedSampler that shuffles gives the same order in each epoch, because nothing calls `set_epoch`."""
    found = {rank: order for rank, training in reports.ranks.items() for order in training.orders if _repeats(order)}
    if not found:
        return None
    text = (
        f"{_who(found, 'read')} the same order in each epoch{_at(found[min(found)].where)}: the DistributedSampler "
        "shuffles by its epoch, which has never changed. Call `sampler.set_epoch(epoch)` before each epoch"
    )
    return _warning(WarningKind.SAME_ORDER, text)


def _repeats(order: Training.Order) -> bool:
    return not order.has_changed and (order.whole_passes > 0 or order.passes >= _PARTIAL_PASSES)


def _input_bound(reports: Reports) -> pb.Warning | None:
    """Most ranks spend over a third of their time waiting for a DataLoader. One that does so is a straggler."""
    found = {rank: training.loader for rank, training in reports.ranks.items() if _starves(training)}
    if 2 * len(found) <= len(reports.seats):
        return None
    first, share = found[min(found)], statistics.median(loader.share for loader in found.values())
    gpu = "" if reports.ranks[min(found)].is_on_cpu else f", and the GPU is idle for {1 - first.gpu_busy:.0%}"
    text = (
        f"{_who(found, 'wait')} for a DataLoader for {share:.0%} of the time{gpu}: it reads {first.dataset}"
        f"{_at(first.where)} with {count(first.workers, 'worker') if first.workers else 'no workers'}. "
        "Raise `num_workers`, or make the dataset cheaper to read"
    )
    return _warning(WarningKind.INPUT_BOUND, text)


def _starves(training: Training) -> bool:
    """A CPU that runs ahead of its GPU has to wait somewhere, so there the GPU must be idle too."""
    loader = training.loader
    return loader.share > _LOADING_SHARE and (
        training.is_on_cpu or (loader.HasField("gpu_busy") and loader.gpu_busy < 1 - _LOADING_SHARE)
    )


CHECKS = (_master, _world, _unsynced, _same_data, _same_order, _input_bound)


def not_resumed(earlier: pb.Steps, steps: pb.Steps, history: Iterable[Milestone], window: float) -> pb.Warning | None:
    """A generation or a requeued run begins again near step 0, though the one before it got far."""
    # A total that has shrunk is that of the steps which were left.
    is_same_count = (earlier.series, earlier.total) == (steps.series, steps.total)
    if not is_same_count or steps.source <= pb.Steps.COLLECTIVES or earlier.is_epoch_counted or steps.is_epoch_counted:
        return None
    seconds, gained = earlier.first.age - earlier.latest.age, earlier.latest.position - earlier.first.position
    if seconds <= 0 or not (seconds >= window or earlier.latest.step >= _FAR_STEPS):
        return None
    if not _begins_again(earlier.latest, steps) or _skips_ahead(history, gained / seconds, earlier.stride):
        return None
    is_guess = steps.weight < Trust.LINES_WITH_LOSS and steps.weight != Trust.EPOCH_LINES
    text = (
        f"the job has {'probably ' if is_guess else ''}not resumed: it began again at {_name_step(steps.first)}, "
        f"though it had reached {_name_step(earlier.latest)}, and may save over a better checkpoint. Have the script "
        "load its latest checkpoint, or give it the flag for that with --restart-args"
    )
    return _warning(WarningKind.NOT_RESUMED, text, is_guess)


def _begins_again(reached: pb.Steps.Point, steps: pb.Steps) -> bool:
    first = steps.first
    if steps.latest.position <= first.position:
        return False
    if reached.epoch or first.epoch:  # A script may save only between epochs, and count them from 0 or from 1.
        return first.epoch <= 1 and reached.epoch >= first.epoch + 2
    return not reached.HasField("epoch") and first.step <= _NEAR_START * reached.step


def _skips_ahead(history: Iterable[Milestone], usual_rate: float, stride: int) -> bool:
    """A script may resume by running through the batches that it has had, or by moving its bar on."""
    (began, start), *later = history
    return any(
        position - start > _FASTER * usual_rate * (time - began + _SLACK_SECONDS) + stride for time, position in later
    )


def _name_step(point: pb.Steps.Point) -> str:
    return f"step {point.step:,} of epoch {point.epoch:,}" if point.HasField("epoch") else f"step {point.step:,}"


def _warning(kind: WarningKind, text: str, is_guess: bool = False) -> pb.Warning:
    return pb.Warning(kind=kind, text=text, job_wide=True, is_guess=is_guess)


def _who(ranks: Collection[int], verb: str, is_guess: bool = False) -> str:
    """As in `rank 1 trains`, or `ranks 0-3 probably train`."""
    return f"{name_ranks(ranks)} {'probably ' if is_guess else ''}{verb}{'s' if len(ranks) == 1 else ''}"


def _at(where: str) -> str:
    return f" at {where}" if where else ""
