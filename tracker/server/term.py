"""One tracker's time in charge of a job. Without a standby there is only ever one."""

import secrets
from collections.abc import Callable, Mapping

from tracker.core import recovery, status
from tracker.core.events import Notice, Tick
from tracker.core.job import Job
from tracker.logs.relay import Relay
from tracker.options import Config
from tracker.server.engine import Engine
from tracker.state.journal import Journal
from tracker_proto import __version__
from tracker_proto.v1 import journal_pb2
from tracker_proto.v1 import tracker_pb2 as pb
from worker._settings import on_wire

IDENTITY_KEY = "identity"


def identity_of(records: Mapping[str, bytes], config: Config) -> journal_pb2.Identity:
    """The journal's, if it is this job's, or else a new one."""
    if IDENTITY_KEY not in records:
        token, size = secrets.token_hex(24), config.rules.world_size
        return journal_pb2.Identity(instance=secrets.token_hex(6), token=token, job=config.job, world_size=size)
    saved = journal_pb2.Identity.FromString(records[IDENTITY_KEY])
    if (saved.job, saved.world_size) != (config.job, config.rules.world_size):
        raise ValueError(
            f"The journal {config.options.state} belongs to another job (--job {saved.job!r}, -n {saved.world_size}); "
            "give those flags to resume it, or choose another --state"
        )
    return saved


class Term:
    def __init__(
        self,
        config: Config,
        identity: journal_pb2.Identity,
        host: str,
        relay: Relay,
        journal: Journal | None,
        records: Mapping[str, bytes],
    ) -> None:
        self.config = config
        self.identity = identity
        self.host = host
        self.relay = relay
        self.observers: list[Callable[[Notice], None]] = []
        self.job = Job(config.rules, 0, journalled=bool(journal), last_lines=relay.history.last_lines)
        recovery.restore(self.job, records)
        self.engine = Engine(self.job, journal, self.notify)
        self.serving = True
        self.over = False
        """Set once the last log line is written, or the term ends: those who follow the job may now leave."""
        self.welcome = pb.Welcome(
            instance=identity.instance,
            job=identity.job,
            version=__version__,
            durable=bool(journal),
            resume_timeout=on_wire(config.rules.resume_timeout),
        )

    def notify(self, notice: Notice) -> None:
        for observer in self.observers:
            observer(notice)

    def status(self) -> pb.JobStatus:
        whole = status.summary(self.job)
        whole.job = self.identity.job
        whole.workers.extend(status.workers(self.job))
        return whole

    def remember_xgboost_port(self, port: int) -> None:
        self.identity.xgboost_port = port
        self.job.context.save(IDENTITY_KEY, self.identity.SerializeToString)
        self.engine.handle(Tick())

    def close(self) -> None:
        self.serving, self.over = False, True
        for recipient in list(self.engine.recipients.values()):
            recipient.hang_up()
