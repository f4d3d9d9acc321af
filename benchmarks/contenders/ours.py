import os
import sys

from worker import bootstrap, log_tracker

os.environ["TRACKER_TOKEN"] = "benchmark"
FLAGS: list[str] = []


def serve(size: int, port: int) -> None:
    """Becomes the real command, which says "export" once it listens."""
    os.execv(
        sys.executable,
        [sys.executable, "-m", "tracker", "serve", f"-n{size}", "--host=127.0.0.1", f"--port={port}", *FLAGS],
    )


class Member:
    log = staticmethod(log_tracker)

    def __init__(self, index: int, size: int, port: int) -> None:
        self._group = bootstrap(f"127.0.0.1:{port}")
        self.rank, self.roster = self._group.rank, self._group.peers
        self.barrier = self._group.barrier

    def set(self) -> None:
        self._group.store.set("key", b"value")

    def get(self) -> bytes:
        return self._group.store.get("key")
