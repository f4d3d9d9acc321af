"""The tracker that a launcher hosts."""

from typing import Any

from tracker.embedded import Tracker
from tracker.server.listen import literal_hosts
from tracker.state.journal import JournalLost
from tracker_proto.addresses import Address
from tracker_proto.errors import TrackerError
from worker._client.dial import Target


class HostedTracker(Tracker):
    _makes_user_token = True

    def __init__(self, flags: dict[str, Any]) -> None:
        self._flags = flags
        super().__init__(flags["world_size"], **{name: value for name, value in flags.items() if name != "world_size"})

    def start(self) -> Target:
        """Returns how its own launcher reaches it."""
        self.run()
        content = self._wait().content
        # The advertised name may not lead back here, but a certificate must be checked against it.
        bound = literal_hosts(self._flags.get("host"))[0]
        direct = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
        address = content.addresses[0] if "tls_cert" in self._flags else Address(direct, self.port)
        return Target(
            str(address), token=content.token, job=content.job, instance=content.instance, source="this launcher"
        )

    def begin_stop(self, how: str) -> None:
        """Unlike `stop()`, it returns at once: the tracker waits for its launcher's last lines."""
        self._ask_service(self._service.stop, how)

    def wait_until_closed(self) -> None:
        """It has told the job's story itself, so only its own troubles are raised."""
        self._closed.wait()
        error = self._done.exception()
        if error and (not isinstance(error, TrackerError) or isinstance(error, JournalLost)):
            raise error
