"""Taking charge of a job: standing by until this tracker leads, and telling whose job the journal holds."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping

from tracker.config import Config
from tracker.core.recovery import IDENTITY_KEY
from tracker.options import Succession
from tracker.state.journal import Journal, JournalLost
from tracker.tasks import first_of, in_thread
from tracker_proto import address_file
from tracker_proto.addresses import Address
from tracker_proto.v1 import journal_pb2
from worker._common.console import say

_CAMPAIGN_SECONDS = 0.25
_DEFER_SECONDS = 15.0


def identity_of(records: Mapping[str, bytes], config: Config, journal: Journal | None) -> journal_pb2.Identity:
    """The journal's, if it is this job's, or else a new one."""
    if not journal or IDENTITY_KEY not in records:
        token, size = secrets.token_hex(24), config.rules.world_size
        return journal_pb2.Identity(instance=secrets.token_hex(6), token=token, job=config.job, world_size=size)
    saved = journal_pb2.Identity.FromString(records[IDENTITY_KEY])
    # Standbys in launchers of different sizes count the same launchers differently.
    if saved.job != config.job or not (saved.world_size == config.rules.world_size or config.rules.launcher_weight):
        raise ValueError(
            f"The journal {journal.name} belongs to another job (--job {saved.job!r}, -n {saved.world_size}); "
            "give those flags to resume it, or choose another --state"
        )
    return saved


async def defer(journal: Journal, stopping: asyncio.Event) -> None:
    """Gives the first launcher time to take the lead, so that the job's output appears where it usually does."""
    deadline = time.monotonic() + _DEFER_SECONDS
    with contextlib.suppress(JournalLost):  # The campaign will say so.
        while not stopping.is_set() and time.monotonic() < deadline and await in_thread(journal.leader) is None:
            await asyncio.sleep(_CAMPAIGN_SECONDS)


async def campaign(
    journal: Journal, own: Address, timeout: float, stopping: asyncio.Event, succession: Succession | None
) -> Mapping[str, bytes] | None:
    """The journal's records, or None if told to stop. Raises JournalLost once it is out of reach for `timeout`."""
    was_reached, last_contact = None, time.monotonic()
    while not stopping.is_set():
        try:
            attempt = in_thread(journal.lead)
            if not await first_of(attempt, stopping.wait()):
                break
            if (records := attempt.result()) is not None:
                return records
            if succession:
                await in_thread(_follow, journal, succession)
            is_reached, why, last_contact = True, "another tracker leads", time.monotonic()
        except JournalLost as error:
            if time.monotonic() - last_contact > timeout:
                raise
            is_reached, why = False, str(error)
        if is_reached != was_reached:
            was_reached = is_reached
            say(f"standing by at {own}: {why}")
        await asyncio.sleep(_CAMPAIGN_SECONDS)
    return None


def _follow(journal: Journal, succession: Succession) -> None:
    if announced := journal.leader():
        succession.on_leader(address_file.parse(announced))
