"""The tracker that a launcher hosts."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

from tracker.embedded import Tracker
from tracker.options import Options, Succession
from tracker.server import files
from tracker.server.listen import literal_hosts
from tracker.state.journal import JournalLost
from tracker_proto.address_file import AddressFile
from tracker_proto.addresses import Address
from tracker_proto.errors import TrackerError
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.target import Target


class HostedTracker(Tracker):
    process = ""
    """Its name for a Join, if other launchers stand by for it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        keywords = dict(vars(options))
        super().__init__(keywords.pop("world_size"), **keywords)

    @property
    def leads(self) -> bool:
        return True

    @property
    def is_alone(self) -> bool:
        """It has no standby, so the job ends with its launcher."""
        return not self.process

    def start(self) -> Target:
        """Returns how its own launcher reaches it."""
        self.run()
        content = self._wait().content
        # The advertised name may not lead back here, but a certificate must be checked against it.
        bound = literal_hosts(self._options.host)[0]
        direct = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
        address = content.addresses[0] if self._options.tls_cert else Address(direct, self.port)
        return Target(
            str(address), token=content.token, job=content.job, instance=content.instance, source="this launcher"
        )

    @property
    def has_formed(self) -> bool:
        return self._service.has_formed

    @property
    def has_ended(self) -> bool:
        return self._service.ending is not None or self.has_closed

    @property
    def has_finished(self) -> bool:
        return self._service.ending is not None and self._service.ending.HasField("finished")

    @property
    def ending(self) -> pb.Down | None:
        return self._service.ending

    @property
    def hosts(self) -> list[str]:
        """Of the latest group, by rank."""
        return [host for host, ranks in self._service.group for _ in ranks]

    @property
    def has_lost_output(self) -> bool:
        return self._service.has_lost_output

    @property
    def has_closed(self) -> bool:
        return self._closed.is_set

    def invitation(self) -> dict[str, Any]:
        """What a launcher on another machine needs to join."""
        content = self._wait().content
        addresses = [str(address) for address in content.addresses]
        return {
            "addresses": addresses,
            "port": self.port,
            "token": content.token,
            "job": content.job,
            "instance": content.instance,
        }

    def begin_stop(self, how: str) -> None:
        """Unlike `stop()`, it returns at once: the tracker waits for its launcher's last lines."""
        self._ask_service(self._service.wind_down, how)

    def wait_until_closed(self) -> None:
        """It has told the job's story itself, so only its own troubles are raised."""
        self._closed.wait()
        error = self._done.exception()
        if error and (not isinstance(error, TrackerError) or isinstance(error, JournalLost)):
            raise error


class StandbyTracker(HostedTracker):
    """One in every launcher. Whichever leads leaves its address in etcd, and each copies that to a file of its own."""

    def __init__(self, options: Options, folder: str, defers: bool, on_move: Callable[[], None]) -> None:
        """`on_move` is called on another thread, when a tracker at another address has taken over."""
        if not folder:
            raise ValueError("--state etcd://… needs a temporary folder; set TMPDIR to a writable one")
        self._file = os.path.join(folder, "address")
        self._on_move = on_move
        self._leader: AddressFile | None = None
        self._has_leader: Future[None] = Future()
        self._succession = Succession(self._follow, defers)
        self.process = self._succession.process
        super().__init__(replace(options, _succession=self._succession))

    @property
    def leads(self) -> bool:
        return self._succession.leads

    def start(self) -> Target:
        wait([self._has_leader, self.run()], return_when=FIRST_COMPLETED)
        if not self._has_leader.done():
            self._done.result()
        return Target(address_file=self._file, job=self._options.job)

    def stop(self) -> None:
        """Leaves the job to the others."""
        self._stop("by its launcher", hurry=True)

    def wait_until_closed(self) -> None:
        if self.leads:
            super().wait_until_closed()

    def _follow(self, leader: AddressFile) -> None:
        earlier, self._leader = self._leader, leader
        if leader != earlier:
            files.publish(self._file, leader, 0o600)
        if earlier is None:
            self._has_leader.set_result(None)
        elif leader.addresses != earlier.addresses:
            self._on_move()
