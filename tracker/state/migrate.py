"""All that is known of the journal's earlier forms. The rest of the tracker sees only today's.

Format 1 was written by three releases, so each step tells by a record's shape whether it applies. That also makes the
steps safe to repeat, as they are if a tracker dies between storing their result and storing the new format.

A stored `Join` may hold fields that have since been reserved. Nothing reads them: they said what its member understood,
and a member of an earlier release cannot come back.
"""

import time
from collections.abc import Iterable, Mapping

from tracker.core.blame import causes
from tracker.state.journal import FORMAT
from tracker_proto.v1 import journal_pb2 as journal
from tracker_proto.v1 import tracker_pb2 as pb

Records = dict[str, bytes]

_EARLIEST_DATE = 1e9  # In 2001. No machine has been up for as many seconds.


def refuse_newer(version: int) -> None:
    """The error's text follows the journal's name."""
    if version > FORMAT:
        raise ValueError(f"has format {version}, which is newer than this tracker's {FORMAT}; upgrade the tracker")


def upgrade(records: Mapping[str, bytes], version: int) -> Records:
    """The records of a journal of that format, in today's. Raises ValueError."""
    refuse_newer(version)
    upgraded = dict(records)
    for until, step in STEPS:
        if version < until:
            upgraded |= step(upgraded)
    return upgraded


def upgrade_commit(commit: journal.Commit, keys: Iterable[str]) -> None:
    """For etcd, whose commits must be added up before there are records. `keys` are those of the earlier commits.

    A commit stays as it was written until it is compacted, so this applies whatever the journal's format is by now.
    """
    if commit.whole:
        commit.erase.extend(key for key in keys if key not in commit.put)


def _count_restarts(records: Records) -> Records:
    """b01de22 kept no history. Each of its generations ended in a failure, and spent a restart."""
    job = journal.Job.FromString(records.get("job", b""))
    if job.HasField("history") or not job.generation:
        return {}
    job.history.restarts = job.generation
    for failure in (job.failure, job.ending.failure):
        if failure.cause:
            failure.generation = job.generation - 1 if failure.restarting else job.generation
    return {"job": job.SerializeToString()}


def _date_from_1970(records: Records) -> Records:
    """b01de22's clock had no fixed start. Only the gaps between its times are known, so the last is taken as recent."""
    suspects = {key: journal.Suspect.FromString(records[key]) for key in records if key.startswith("suspect/")}
    members = {key: journal.Member.FromString(records[key]) for key in records if key.startswith("member/")}
    dropped = {key: member for key, member in members.items() if member.HasField("dropped_at")}
    times = {key: one.at for key, one in suspects.items()} | {key: one.dropped_at for key, one in dropped.items()}
    undated = {key: at for key, at in times.items() if at < _EARLIEST_DATE}
    # A later release that has resumed the job has added true dates, which stay the later ones.
    recent = min((at for key, at in times.items() if key not in undated), default=time.time())
    shift = recent - 1 - max(undated.values(), default=0)
    for key, at in undated.items():
        if key in suspects:
            suspects[key].at = at + shift
        else:
            dropped[key].dropped_at = at + shift
    return {key: (suspects.get(key) or dropped[key]).SerializeToString() for key in undated}


def _digest_symptom(records: Records) -> Records:
    """0716cd0 kept the text of the latest failure's symptom."""
    job = journal.Job.FromString(records.get("job", b""))
    if not (streak := job.history.streak).symptom_text:
        return {}
    streak.symptom, streak.symptom_text = causes.as_symptom(streak.symptom_text), ""
    return {"job": job.SerializeToString()}


def _classify_suspects(records: Records) -> Records:
    """Up to 0716cd0, a suspect had only its words, and no kind, consequence or symptom."""
    changed = {}
    for key in (key for key in records if key.startswith("suspect/")):
        suspect = journal.Suspect.FromString(records[key])
        if not (suspect.failure.kind or suspect.failure.consequence):
            suspect.failure.kind = pb.KIND_SILENCE if suspect.vanished else pb.KIND_UNKNOWN
            causes.classify(suspect.failure, suspect.failure.last_lines)
            changed[key] = suspect.SerializeToString()
    return changed


STEPS = [(2, _count_restarts), (2, _date_from_1970), (2, _digest_symptom), (2, _classify_suspects)]
"""Each has the first format that does not need it, and returns the records that it changes."""
