"""Calls a trivial function on four ranks: `ours`, or torch's `elastic_launch` by `spawn`, its default, or by `fork`.

torch is imported only where it is needed, so that its ranks, which import this file again, pay no more than they must.
"""

import os
import sys

RANKS = 4


def own_rank() -> int:
    return int(os.environ["RANK"])


def ours() -> list[int]:
    import tracker

    return tracker.launch(own_rank, n=RANKS)


def torchs(start_method: str) -> list[int]:
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1", "run_id": "bench"}
    config = LaunchConfig(1, 1, RANKS, start_method=start_method, **meeting)
    results = elastic_launch(config, own_rank)()
    return [results[rank] for rank in range(RANKS)]


if __name__ == "__main__":
    assert (ours() if sys.argv[1] == "ours" else torchs(sys.argv[1])) == list(range(RANKS))
