"""Whether the process has loaded a framework, which tells the script from its wrappers and tools."""

from __future__ import annotations

import sys

from .base import Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FRAMEWORKS = ("torch", "jax", "xgboost", "worker")


class Frameworks(Reader):
    subject = "which frameworks are loaded"

    def report(self, sample: dict[str, Any]) -> None:
        sample["has_framework"] = any(name in sys.modules for name in _FRAMEWORKS)
