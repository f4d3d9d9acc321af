"""A caller that speaks the protocol by hand, to send what the library never would."""

import os
import queue

from tracker_proto import channel as wire
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.rpc import grpc


class Raw:
    def __init__(self, tracker, **metadata):
        self.channel = grpc.insecure_channel(f"127.0.0.1:{tracker.port}", wire.client_options(30))
        token = tracker.worker_args()["token"]
        shown = {wire.PROTOCOL_KEY: wire.PROTOCOL, wire.TOKEN_KEY: f"Bearer {token}", **metadata}
        self.metadata = tuple((key, value) for key, value in shown.items() if value)
        self.incarnation = os.urandom(8).hex()

    def call(self, method, request=b""):
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return list(self.channel.unary_stream(f"/{wire.SERVICE}/{method}")(data, metadata=self.metadata, timeout=30))

    def open(self):
        self._outgoing = queue.SimpleQueue()
        session = self.channel.stream_stream(f"/{wire.SERVICE}/Session")
        self.replies = session(iter(self._outgoing.get, None), metadata=self.metadata, timeout=60)
        return self

    def send(self, data=None, **kind):
        self._outgoing.put(pb.Up(**kind).SerializeToString() if data is None else data)
        return self

    def join(self, **fields):
        return self.open().send(
            join=pb.Join(**{"incarnation": self.incarnation, "seats": 1, "machine": "raw", **fields})
        )

    def hear(self, kind):
        """The next message of this kind. Raises the RpcError that ends the stream."""
        return getattr(next(down for down in map(pb.Down.FromString, self.replies) if down.HasField(kind)), kind)
