"""Says when a job admits a host that was blamed in several of this user's recent jobs. It excludes none."""

from collections.abc import Callable, Collection

from tracker.core.model.events import Advised
from tracker.records import folder
from tracker.records.hosts import recent_stories, repeat_offenders
from tracker.records.story import Story
from tracker.tasks import in_thread
from tracker_proto.kinds import WarningKind
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.text import encodable


class Reputations:
    def __init__(self, job_id: str, advise: Callable[[Advised], None]) -> None:
        self._job_id = job_id
        self._advise = advise
        self._recent: list[Story] | None = None

    async def check(self, hosts: Collection[str]) -> None:
        """The records are read on a thread, since a home folder may hang."""
        for host, text in await in_thread(self._offenders, hosts):
            self._advise(Advised(pb.Warning(kind=WarningKind.HOST, text=encodable(text)), host))

    def _offenders(self, hosts: Collection[str]) -> list[tuple[str, str]]:
        try:
            if self._recent is None:
                self._recent = recent_stories(folder.of_user(), apart_from=self._job_id)
            return list(repeat_offenders(self._recent, hosts))
        except Exception:  # No earlier job's record, however damaged, may harm this one. `tracker hosts` shows why.
            self._recent = []
            return []
