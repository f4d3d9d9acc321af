"""The two messages that do not come from a job's record."""

import socket
import time
from collections.abc import Iterator

from tracker.records.events import Event
from tracker.telling.notify.backlog import News
from tracker.telling.notify.message import compose
from tracker.telling.notify.notifier import Notifier
from tracker.telling.notify.receivers import Undelivered, send_in_time
from tracker.telling.notify.subscription import Subscription
from tracker_proto.v1 import tracker_pb2 as pb


def try_out(subscription: Subscription) -> Iterator[tuple[bool, str]]:
    """Sends each receiver one trial message. Gives whether it was taken, and words for that."""
    host = socket.gethostname()
    trial = {"time": time.time(), "event": "trial", "host": host, "text": f"Notifications from {host} arrive here"}
    message = compose(News(trial), {"id": "trial", "job": "tracker doctor"}, ends_stalls=False)
    for receiver in subscription.receivers:
        try:
            send_in_time(receiver, message)
            yield True, f"{receiver.name} has taken a trial message"
        except Undelivered as error:
            yield False, f"cannot notify {receiver.name}: {error}"


def tell_of_lost_tracker(
    subscription: Subscription, welcome: pb.Welcome, seat: pb.Assignment, command: str, response: str
) -> None:
    """For the one launcher that the tracker has chosen. It blocks until the message is sent, or is given up."""
    host = socket.gethostname()
    lost: Event = {
        "time": time.time(),
        "event": "lost",
        "phase": "lost",
        "generation": seat.generation,
        "world_size": seat.world_size,
        "host": host,
        "text": f"The launcher on {host} has lost the tracker, so no more may be heard of this job. {response}",
    }
    notifier = Notifier(subscription, lambda: {"id": welcome.instance, "job": welcome.job, "command": command})
    notifier.tell(lost)
    notifier.close()
