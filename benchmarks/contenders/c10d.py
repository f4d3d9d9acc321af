"""torchrun's default rendezvous. It gives a rank and a size, but no roster."""

from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

from benchmarks.contenders.tcpstore import serve

__all__ = ["Member", "serve"]


class Member:
    def __init__(self, index: int, size: int, port: int) -> None:
        asked = RendezvousParameters(
            "c10d", f"127.0.0.1:{port}", "job", size, size, local_addr="127.0.0.1", is_host=False
        )
        self._handler = registry.get_rendezvous_handler(asked)
        formed = self._handler.next_rendezvous()
        self.rank, self.roster = formed.rank, range(formed.world_size)
