"""The floor for our design: one stream a worker, with no token and no checks."""

import asyncio
import json
import queue
import threading
from collections.abc import AsyncIterator

import grpc
import grpc._channel  # As ours does, so that neither imports it on the clock.


def serve(size: int, port: int) -> object:
    loop, hosts = asyncio.new_event_loop(), []
    roster = loop.create_future()

    async def join(requests: AsyncIterator[bytes], context: object) -> AsyncIterator[bytes]:
        async for host in requests:
            rank = len(hosts)
            hosts.append(host.decode())
            if len(hosts) == size:
                roster.set_result(json.dumps(hosts).encode())
            yield b"%d %s" % (rank, await roster)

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
        outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        outgoing.put(b"127.0.0.1")
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        self._stream = self._channel.stream_stream("/bare/Join")(iter(outgoing.get, None))
        rank, _, roster = next(self._stream).partition(b" ")
        self.rank, self.roster = int(rank), json.loads(roster)
