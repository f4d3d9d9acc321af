"""Where the script looks for its peers, while torch's rendezvous by variables waits for them."""

from __future__ import annotations

import os

from ..frames import frames_of
from .base import Reader, View

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")
_RENDEZVOUS = ["_create_c10d_store", "_env_rendezvous_handler"]


class Meeting(Reader):
    subject = "where the ranks meet"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._given = {name: os.environ.get(name) for name in _VARIABLES}

    def report(self, sample: dict[str, Any]) -> None:
        if [function for _, _, function in self.view.stack[:2]] != _RENDEZVOUS:
            return
        for frame in frames_of(self.view.thread)[:1]:
            if frame.f_code.co_name == _RENDEZVOUS[0]:
                own = frame.f_locals
                sample["meeting"] = {
                    "address": own.get("hostname"),
                    "port": own.get("port"),
                    "rank": own.get("rank"),
                    "world_size": own.get("world_size"),
                    "replaced": [name for name, value in self._given.items() if os.environ.get(name) != value],
                }
