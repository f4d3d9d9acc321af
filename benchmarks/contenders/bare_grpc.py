"""The floor for our design: one stream a worker, with no token and no checks."""

import asyncio
import collections
import json
import queue
import threading
from collections.abc import AsyncIterator

import grpc
import grpc._channel  # As ours does, so that neither imports it on the clock.


def serve(size: int, port: int) -> object:
    loop, arrivals = asyncio.new_event_loop(), []
    rounds = collections.defaultdict(loop.create_future)

    async def join(requests: AsyncIterator[bytes], context: object) -> AsyncIterator[bytes]:
        async for request in requests:
            if request == b"get":
                yield b"value"
                continue
            rank, everyone = len(arrivals) % size, rounds[len(arrivals) // size]
            arrivals.append(request.decode())
            if rank == size - 1:
                everyone.set_result(b"" if request == b"barrier" else json.dumps(arrivals).encode())
            yield b"%d %s" % (rank, await everyone)

    async def start() -> object:
        methods = {"Join": grpc.stream_stream_rpc_method_handler(join)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", methods)])
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        return server

    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(start(), loop).result()


class Member:
    def __init__(self, index: int, size: int, port: int) -> None:
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        self._stream = self._channel.stream_stream("/bare/Join")(iter(self._outgoing.get, None))
        rank, _, roster = self._ask(b"127.0.0.1").partition(b" ")
        self.rank, self.roster = int(rank), json.loads(roster)

    def barrier(self) -> None:
        self._ask(b"barrier")

    def set(self) -> None:
        """The server has only one value."""

    def get(self) -> bytes:
        return self._ask(b"get")

    def _ask(self, request: bytes) -> bytes:
        self._outgoing.put(request)
        return next(self._stream)
