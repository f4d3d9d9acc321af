"""How many operations each of torch's process groups has begun, and whether the script has destroyed them."""

from __future__ import annotations

from ..torch_groups import groups
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_GROUPS = 64


class TorchCounts(Reader):
    subject = "torch's counts of collectives"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._had_groups = False

    def report(self, sample: dict[str, Any]) -> None:
        view = self.view
        counts = view.torch.read(_counts)
        if counts and counts != view.counts:
            view.counts, view.moved_at = counts, view.now
        self._had_groups |= counts is not None
        sample["counts"] = view.counts
        if self._had_groups and not groups():
            sample["is_leaving"] = True


def _counts() -> dict[str, int]:
    """Sends and receives count too."""
    begun = {}
    for group, name in groups()[:_MOST_GROUPS]:
        try:
            begun[str(name)] = int(group._get_sequence_number_for_group())
        except Exception:  # Not every backend counts.
            continue
    return begun
