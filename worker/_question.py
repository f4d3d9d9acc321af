"""A message that waits for its answer."""

import queue
import time
from collections.abc import Callable

from tracker_proto.v1 import tracker_pb2 as pb


class Question:
    __slots__ = ("_answers", "_asked_at", "answer", "data")

    def __init__(self, message: pb.Up) -> None:
        self.data = message.SerializeToString()
        self._asked_at = time.monotonic()
        self._answers: queue.SimpleQueue[pb.Down | None] = queue.SimpleQueue()
        self.answer = self._answers.put
        """None says that no answer will come."""

    def __str__(self) -> str:
        message = pb.Up.FromString(self.data)
        if message.HasField("call"):
            return f"a store call for {message.call.keys[:3]}"
        return f"{pb.Enter.Kind.Name(message.enter.kind).lower()} {message.enter.name}".strip()

    def wait(self, say: Callable[[str], None]) -> pb.Down | None:
        waited, minutes = 0, 1
        while True:
            try:
                return self._answers.get(timeout=60 * (minutes - waited))
            except queue.Empty:
                say(f"still waiting in {self} after {minutes} min; see `tracker status` and `tracker stacks`")
                waited, minutes = minutes, 2 * minutes

    def again(self) -> bytes:
        """With the timeout that is left."""
        message = pb.Up.FromString(self.data)
        for request in (message.enter, message.call):
            if request.timeout:
                request.timeout = max(request.timeout - (time.monotonic() - self._asked_at), 0.01)
        return message.SerializeToString()
