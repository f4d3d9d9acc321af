"""For `tracker.launch`: gives this launcher's ranks the call, and passes what they leave on to whoever started us.

That is the caller, over a socket, or under --ssh the first launcher, over our stdin and stdout. The bytes never touch
the tracker's port, and no launcher unpickles them.
"""

import contextlib
import io
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from typing import IO, Any

from tracker.launching import parcels, rank
from tracker.launching.parcels import Kind, Piece
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.console import say
from worker._common.output import write_bytes

COMMAND = (rank.__file__,)


class LaunchCourier:
    def __init__(
        self, source: IO[bytes], call_bytes: int, destination: int, secrets: list[str], title: str = ""
    ) -> None:
        """Reads the call. Raises TrackerError if whoever sends it has gone."""
        self.secrets = secrets
        """Those among the caller's arguments. They reach the ranks in the call, and not in a command."""
        self.title = title
        """What the record has in place of the command."""
        self.call_bytes = call_bytes
        self.ending: pb.Down | None = None
        self.hosts: list[str] = []
        """By rank. The first launcher sets these two once its tracker has closed."""
        self._call = source.read(call_bytes)
        self._destination = destination
        self._sending = threading.Lock()
        self._folder = ""
        if len(self._call) < call_bytes:
            raise TrackerError("The caller has gone before it had sent the function")

    def offer(self, folder: str) -> None:
        """Puts the call where the ranks find it. The folder is private, and goes with the launcher however it goes."""
        self._folder = folder
        try:
            if not folder:
                raise OSError("there is no such folder")
            with open(self._path("call"), "wb") as file:
                file.write(self._call)
        except OSError as error:
            raise ValueError(f"The function cannot be put in a temporary folder ({error}); set TMPDIR") from None
        self._call, os.environ[rank.VARIABLE] = b"", self._path("call")

    def copy_call(self, to: IO[bytes]) -> None:
        with open(self._path("call"), "rb") as file:
            shutil.copyfileobj(file, to)

    def collect(self, ranks: range, outcome: pb.Down | None) -> None:
        """After each generation. It sends what the caller will want, and leaves nothing for the next. It may block."""
        has_finished = outcome is not None and outcome.HasField("finished")
        failure = outcome.failure if outcome and outcome.HasField("failure") else None
        culprit = failure.rank if failure and not failure.restarting else None
        for number in ranks:
            for kind in (Kind.RETURNED, Kind.RAISED):
                path = self._path(parcels.file_name(kind, number))
                try:
                    if has_finished or (kind, number) == (Kind.RAISED, culprit):
                        with open(path, "rb") as file:
                            self._send(parcels.split(kind, number, file))
                    os.unlink(path)
                except FileNotFoundError:
                    pass
                except OSError as error:
                    say(f"cannot pass on what rank {number} has {kind.value}: {error.strerror}")

    def forward(self, far_stdout: int, on_line: Callable[[str], object]) -> None:
        """Passes on a far launcher's parcels, until its ssh has ended."""
        with open(far_stdout, "rb") as stream:
            for item in parcels.read(stream):
                if isinstance(item, str):
                    on_line(item)
                elif item.kind is not Kind.OUTCOME:
                    self._send([item])

    def conclude(self, error: Exception | None) -> None:
        outcome: dict[str, Any] = {"hosts": self.hosts}
        if error:
            attributes = vars(error) if isinstance(error, TrackerError) else {}
            outcome = {"error": {"type": type(error).__name__, "message": str(error), "attributes": attributes}}
        self._send(parcels.split(Kind.OUTCOME, 0, io.BytesIO(json.dumps(outcome).encode())))

    def _send(self, pieces: Iterable[Piece]) -> None:
        with contextlib.suppress(ConnectionError):  # The caller has gone, and wants no more.
            for piece in pieces:
                with self._sending:
                    write_bytes(self._destination, piece.encode())

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)
