"""What earlier releases have stored, and what it must still say. tests/fixtures/capture.py tells each job's story."""

import base64
import contextlib
import json
import sqlite3

from support.lab import ROOT, eventually, free_port
from tracker.core import queries, recovery
from tracker.core.model.rules import Rules
from tracker.status_json import as_json
from tracker_proto.v1 import tracker_pb2 as pb

FIXTURES = ROOT / "tests/fixtures"
RELEASES = ("b01de22", "0716cd0", "d1a72a5")
RECORDING = RELEASES[1:]  # The first had no records and no --log-dir, and left no host out.
HOSTS = {"launchers": ["gpu1", "gpu1", "gpu2", "gpu2"], "workers": ["cpu0", "cpu1", "cpu2"], "alone": ["gpu1"] * 2}
RAISED = 3, "gpu2", "KeyError: 'shard 7'"
SILENT = 2, "cpu2", "silence"
# The phase, the generation, the failure that has been decided, and the ranks that are suspected.
MOMENTS = {
    ("launchers", "running"): ("running", 0, None, []),
    ("launchers", "failing"): ("running", 0, None, [3]),
    ("launchers", "restarting"): ("forming", 1, RAISED, []),
    ("launchers", "healed"): ("running", 2, RAISED, []),
    ("launchers", "stopped"): ("failed", 2, RAISED, []),
    ("workers", "running"): ("running", 0, None, []),
    ("workers", "failing"): ("running", 0, None, [0, 1]),
    ("workers", "failed"): ("failed", 0, SILENT, [0, 1, 2]),
    ("alone", "finished"): ("finished", 0, None, []),
}


def plant_journal(folder, release, job, moment):
    path = folder / f"{release}-{job}-{moment}"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((FIXTURES / release / job / f"{moment}.sql").read_text())
        database.execute("PRAGMA journal_mode = WAL")
    return path


def etcd_entries(release, job, moment):
    so_far, found, _ = (FIXTURES / release / job / "etcd.txt").read_text().partition(f"== {moment}\n")
    assert found
    rows = [line.split() for line in so_far.splitlines() if not line.startswith("==")]
    return {key: base64.b64decode(value) for key, value, *_ in rows}


def plant_record(lab, release, job, name="record"):
    """Among the user's own, as if the job had run in the lab's folder. Returns the job's id."""
    text = (FIXTURES / release / job / f"{name}.jsonl").read_text().replace("/mnt/job", str(lab.folder))
    job_id = json.loads(text.partition("\n")[0])["id"]
    (folder := lab.folder / "home/.local/state/cluster-tracker").mkdir(parents=True, exist_ok=True)
    (folder / f"{job_id}.jsonl").write_text(text)
    return job_id


def check_journal(records, release, job, moment):
    """Everything that the core restores from the upgraded records."""
    restored = recovery.restore(Rules(len(HOSTS[job]), 2), records, 0)
    status = queries.summary(restored)
    status.workers.extend(pb.JobStatus(workers=[one._asdict() for one in queries.workers(restored)]).workers)
    hosts = _check_status(as_json(status), release, job, moment)
    if status.restarts:
        assert restored.life.failure.generation == status.restarts - 1
        assert restored.life.earlier_ranks == {"gpu1": 0, "gpu2": 2}
    assert status.stopped.startswith("by `tracker stop`") == (moment == "stopped")
    if group := restored.group:
        assert (group.store.values, group.rounds.next) == ({"count": b"%d" % len(hosts)}, 1)
        assert sorted(group.suspects.by_rank) == MOMENTS[job, moment][-1]


def check_resuming(lab, state, release, job, moment):
    """Through the commands. None of the job's members comes back."""
    phase, _, failure, suspected = MOMENTS[job, moment]
    if phase in ("finished", "failed"):
        said = resume(lab, state, job, 0.2).ends(int(phase == "failed")).err
        assert f"has already {phase}" in said
        assert not failure or "First failure: rank {} on {}: {}".format(*failure) in said
    elif suspected and job == "workers":
        said = resume(lab, state, job, 0.2).ends(1).err
        assert "First failure: rank {} on {}: {}".format(*SILENT) in said
        assert said.index("rank 0: RuntimeError: gloo") < said.index("rank 1: KeyError: 'shard 7'")
    else:
        tracker = resume(lab, state, job, 0.2 if suspected else 600)
        tracker.expect("resuming the")
        if suspected:
            tracker.expect("First failure: rank {} on {}: {}".format(*RAISED))
            eventually(lambda: lab.status()["phase"] == "forming")
        status = json.loads(lab.ask("status", "--json").ends().out)
        _check_status(status, release, job, "restarting" if suspected else moment)
        assert not suspected or status["failure"]["kind"] == "exception"
        tracker.kill()


def resume(lab, state, job, patience):
    """On a port of its own, since the journal's may be anyone's by now."""
    flags = "--job", job, "--state", state, "--port", free_port(), "--max-restarts", 3 * (job == "launchers")
    return lab.serve(len(HOSTS[job]), *flags, "--resume-timeout", patience, "--heartbeat-timeout", max(patience, 1))


def _check_status(status, release, job, moment):
    phase, generation, failure, _ = MOMENTS[job, moment]
    excluded = ["gpu2"] if generation == 2 and release in RECORDING else []
    hosts = [host for host in HOSTS[job] if host not in excluded and phase != "forming"]
    assert (status["phase"], status["generation"], status["restarts"]) == (phase, generation, generation)
    assert status["excluded"] == excluded
    assert [(one["rank"], one["host"]) for one in status["workers"]] == list(enumerate(hosts))
    assert bool(told := status["failure"]) == bool(failure)
    if failure:
        assert (told["rank"], told["host"], told["cause"][: len(failure[2])]) == failure
        assert ('train.py", line 15' in told["traceback"]) == (failure == RAISED)
    return hosts
