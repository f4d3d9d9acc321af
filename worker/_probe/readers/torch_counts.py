"""How many operations each of torch's process groups has begun, and whether the script has destroyed them."""

from __future__ import annotations

from ..torch_groups import MOST_GROUPS, c10d, collectives_begun, groups, ranks_of, torch_version
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class TorchCounts(Reader):
    subject = "torch's counts of collectives"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._had_groups = False

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        counts = view.torch.read(collectives_begun)
        if counts and counts != view.counts:
            if counts.keys() != view.counts.keys():
                view.counted_groups = view.torch.read(_counted_groups) or []
            view.counts, view.moved_at = counts, view.now
        self._had_groups |= counts is not None
        sample["counts"] = view.counts
        if view.counted_groups:
            sample.update(counted_groups=view.counted_groups, counts_batches=torch_version() < (2, 6))
        if self._had_groups and not groups():
            sample["is_leaving"] = True


def _counted_groups() -> list[str]:
    """Gloo and MPI count sends and receives too. NCCL and the backends that follow it do not."""
    backends = c10d()._world.pg_backend_config  # As in `cpu:gloo,cuda:nccl`.
    return [
        str(name)
        for group, name in groups()[:MOST_GROUPS]
        if ranks_of(group) and not all(one.endswith(("gloo", "mpi")) for one in backends.get(group, "gloo").split(","))
    ]
