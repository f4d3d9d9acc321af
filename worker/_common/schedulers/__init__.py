"""What the variables of schedulers and launchers say: where the tracker is, and who this process is."""

from tracker_proto import limits
from tracker_proto.errors import DiscoveryError
from worker._common.schedulers import aws, batch, kubernetes, launchers, slurm, tpu
from worker._common.schedulers.found import TaskIdentity

SOURCES = {
    ", ".join(tpu.VARIABLES): tpu.find,
    "SLURM_STEP_NODELIST, SLURM_JOB_NODELIST": slurm.find,
    "LWS_LEADER_ADDRESS": kubernetes.find,
    ", ".join(batch.VARIABLES): batch.find,
    ", ".join(aws.VARIABLES): aws.find,
}

# Innermost first: nested launchers leave the outer one's variables set.
_LAUNCHERS = (launchers.identity, slurm.identity, tpu.identity, kubernetes.identity, aws.identity)


def identity() -> TaskIdentity | None:
    found = next(filter(None, (launcher() for launcher in _LAUNCHERS)), None)
    if found and found.size and found.size > limits.WORLD_SIZE:
        raise DiscoveryError(
            f"{found.source} gives a world of {found.size:,}, and the limit is {limits.WORLD_SIZE:,}; "
            "correct it, or set TRACKER_DETECT=off"
        )
    return found


def is_launched() -> bool:
    try:
        return identity() is not None
    except DiscoveryError:  # The variables are there, if malformed. Whoever needs their values will say so.
        return True


def unlisted_peers() -> str:
    """Where no source is set: a refusal with its remedy, if this machine shows signs of being one of several."""
    return batch.unlisted_peers() or tpu.unlisted_peers()
