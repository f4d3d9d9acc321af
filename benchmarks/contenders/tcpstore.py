from torch.distributed import TCPStore


def serve(size: int, port: int) -> object:
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)


class Member:
    def __init__(self, index: int, size: int, port: int) -> None:
        self._store, self._size, self._round = TCPStore("127.0.0.1", port), size, 0
        self.rank = self._store.add("ranks", 1) - 1
        self._store.set(f"host/{self.rank}", "127.0.0.1")
        self.roster = self._store.multi_get([f"host/{rank}" for rank in range(size)])

    def barrier(self) -> None:
        self._round += 1
        if self._store.add(f"in/{self._round}", 1) == self._size:
            self._store.set(f"out/{self._round}", "")
        self._store.wait([f"out/{self._round}"])

    def set(self) -> None:
        self._store.set("key", "value")

    def get(self) -> bytes:
        return self._store.get("key")
