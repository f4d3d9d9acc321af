"""Whether a launcher with --debug may take commands from the tracker that it has reached.

Whoever can pose as that tracker, or read a token off the wire, could run code in the ranks. So each connection is
judged, before the launcher joins on it.
"""

import os

from tracker_proto.addresses import as_ip, is_loopback
from worker._client.connection import Connection, Privacy
from worker._client.dial import Dialer
from worker._client.session import Session
from worker._common import tcp
from worker._common.tokens import NO_AUTH


class DebuggersDialer(Dialer):
    trusted: Connection | None = None
    """The latest connection that may carry commands."""

    def reach(self, session: Session) -> Connection:
        """Also raises ValueError. A launcher that has its seat keeps it, and only takes no more commands."""
        connection = super().reach(session)
        if not (why := self._why_not(connection) or self._probe(connection).bars_debugging):
            self.trusted = connection
        elif not session.assignment:
            connection.close()
            raise ValueError(f"--debug lets callers run code in the ranks, so it is refused here: {why}")
        return connection

    def _why_not(self, connection: Connection) -> str:
        """What the launcher knows by itself. A false tracker would answer the rest as it pleased."""
        host, port = connection.endpoint
        if self.target.guest_token:
            return "this launcher is admitted by the job's name alone. Set the same TRACKER_TOKEN for all launchers"
        if not is_loopback(host):
            if connection.privacy is Privacy.CLEAR:
                return "the connection crosses a network in clear. Leave out --plaintext and TRACKER_PLAINTEXT"
            if connection.token in ("", NO_AUTH):
                return "the connection crosses a network with no token. Leave out --no-auth"
        elif connection.privacy is Privacy.CLEAR or connection.token in ("", NO_AUTH):
            owner = tcp.owner_of_port(ip.packed, port) if (ip := as_ip(host)) else None
            if owner not in (None, 0, os.geteuid()):
                return f"the tracker's port belongs to another user ({owner}), and nothing proves who answers there"
        return ""
