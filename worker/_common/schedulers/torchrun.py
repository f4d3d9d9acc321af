"""torchrun. RANK and WORLD_SIZE alone prove nothing: too many programs use those names."""

from worker._common.schedulers.found import Identity, numbered, variable


def identity() -> Identity | None:
    return numbered("RANK", "WORLD_SIZE") if variable("TORCHELASTIC_RUN_ID") or variable("LOCAL_RANK") else None
