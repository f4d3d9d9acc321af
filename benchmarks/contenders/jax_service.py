"""JAX's coordination service. It assigns no ranks, so each member brings its own."""

from jaxlib import _jax

_PATIENCE_MS = 120_000


def serve(size: int, port: int) -> object:
    return _jax.get_distributed_runtime_service(f"127.0.0.1:{port}", size)


class Member:
    def __init__(self, index: int, size: int, port: int) -> None:
        self._client, self._round = _jax.get_distributed_runtime_client(f"127.0.0.1:{port}", index), 0
        self._client.connect()
        self._client.key_value_set(f"host/{index}", "127.0.0.1")
        self.barrier()
        self.rank, self.roster = index, self._client.key_value_dir_get("host/")

    def barrier(self) -> None:
        self._round += 1
        self._client.wait_at_barrier(str(self._round), _PATIENCE_MS)

    def set(self) -> None:
        self._client.key_value_set_bytes("key", b"value")

    def get(self) -> bytes:
        return self._client.blocking_key_value_get_bytes("key", _PATIENCE_MS)
