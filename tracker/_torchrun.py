"""The entry point of `torchrun --rdzv-backend=tracker`. Every torchrun loads it, so it imports nothing until used."""

from collections.abc import Callable
from typing import Any


def handler_factory() -> Callable[[Any], Any]:
    def create(parameters: Any) -> Any:
        from tracker._torchrun_handler import Handler

        return Handler(parameters)

    return create
