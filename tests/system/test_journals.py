"""One set of promises for both journals, and then what only etcd has to keep."""

import os
import random
import signal
import time

import pytest
import trustme

from support import journalled_job
from support.etcd import Etcd
from support.lab import HELLO, eventually, free_port
from tracker.state.etcd_client import EtcdClient, encode, key_range
from tracker.state.journal import JournalLost, open_journal


@pytest.fixture(params=["sqlite", "etcd"])
def state(request, lab):
    return Etcd(lab, 1).url if request.param == "etcd" else str(lab.folder / "journal")


def reopened(state):
    journal = open_journal(state)
    try:
        return journal.lead()
    finally:
        journal.close()


def test_commits_are_read_back_whatever_their_size(state):
    journal, expected, rng = open_journal(state), {}, random.Random(0)
    assert journal.lead() == {}
    for size in (10, 3_000_000, 0, 3_000_000, 5):
        changes = {f"key/é{rng.randrange(400)}": rng.choice([None, b"", b"value"]) for _ in range(300)}
        changes["large"] = rng.randbytes(size)
        journal.commit(changes)
        expected |= changes
    journal.close()
    assert reopened(state) == {key: value for key, value in expected.items() if value is not None}


def test_there_is_one_writer_at_a_time(state):
    first = open_journal(state)
    first.lead()
    if first.shared:
        assert reopened(state) is None
    else:
        with pytest.raises(ValueError, match="in use"):
            reopened(state)
    first.commit({"kept": b"1"})
    first.close()
    with pytest.raises(JournalLost):
        first.commit({"late": b"1"})
    assert reopened(state) == {"kept": b"1"}


def test_a_deposed_leader_is_fenced_even_while_it_believes_that_it_leads(lab):
    url = Etcd(lab, 1).url
    old, new, client = open_journal(url), open_journal(url), EtcdClient(url, 5)
    old.lead()
    client.post("/kv/deleterange", {"key": encode(f"{client.prefix}leader")})
    assert new.lead() == {}
    old.check()
    with pytest.raises(JournalLost, match="taken the lead"):
        old.commit({"stale": b"1"})
    new.close()
    assert reopened(url) == {}


@pytest.mark.parametrize(("key", "value", "words"), [("other", "x", "not a tracker's"), ("format", "2", "newer")])
def test_an_unfit_prefix_is_refused_and_left_untouched(lab, key, value, words):
    url = Etcd(lab, 1).url
    client = EtcdClient(url, 5)
    client.post("/kv/put", {"key": encode(client.prefix + key), "value": encode(value)})
    assert words in lab.tracker("serve", "-n", 1, "--port", 0, "--state", url).ends(2).err
    assert client.post("/kv/range", key_range(client.prefix))["count"] == "1"


def test_etcd_over_mutual_tls(lab):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(lab.folder / "ca")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(lab.folder / "cert")
    issued.private_key_pem.write_to_path(lab.folder / "key")
    etcd = Etcd(
        lab, 1, tls={"cert-file": "cert", "key-file": "key", "trusted-ca-file": "ca", "client-cert-auth": "true"}
    )
    assert lab.run(1, HELLO, "--state", f"{etcd.url}?ca=ca&cert=cert&key=key").ends().messages == [(0, "ack:0")]


class Standbys:
    def __init__(self, lab):
        self.lab, self.etcd, self.ports = lab, Etcd(lab), [free_port(), free_port()]
        self.variables = {
            "TRACKER_ADDRESS": ",".join(f"127.0.0.1:{port}" for port in self.ports),
            "TRACKER_CONNECT_TIMEOUT": 60,
        }
        flags = "--state", self.etcd.url, "--log-file", "log"
        self.leader, self.standby = (lab.serve(3, "--port", port, *flags) for port in self.ports)
        assert "another tracker leads" in self.standby.err
        self.workers = []

    def start_workers(self, *tasks):
        self.workers += [
            self.lab.python(journalled_job.CODE, env={**self.variables, "TRACKER_TASK_ID": n}) for n in tasks
        ]

    def run_a_while(self):
        self.start_workers(0, 1, 2)
        self.leader.expect(r"\] 5\.0$")

    def finish(self, *trackers):
        self.lab.touch()
        self.lab.touch("release")
        journalled_job.check(self.workers, self.lab.folder / "log")
        assert [tracker.wait() for tracker in trackers] == [0] * len(trackers)


@pytest.fixture
def job(lab):
    return Standbys(lab)


def test_the_leader_is_killed_while_the_group_forms(job, lab):
    job.start_workers(0, 1)
    lab.await_joined(2)
    job.leader.kill()
    job.start_workers(2)
    job.standby.expect(r"\] 5\.0$")
    job.finish(job.standby)


def test_the_leader_is_killed_in_a_barrier(job, lab):
    job.run_a_while()
    lab.touch()
    eventually(lambda: "last" in (lab.status()["waiting"] or {}).get("what", ""))
    job.leader.kill()
    job.standby.expect("resuming the running job")
    job.finish(job.standby)


def test_a_paused_leader_wakes_and_steps_down(job):
    job.run_a_while()
    job.leader.signal(signal.SIGSTOP)
    job.standby.expect(r"\] \d+\.19$")
    job.leader.signal(signal.SIGCONT)
    job.leader.expect("stepping down")
    job.finish(job.leader, job.standby)


def test_one_member_of_etcd_is_killed(job):
    job.run_a_while()
    job.etcd.members[0].kill()
    time.sleep(7)
    job.finish(job.leader, job.standby)


def test_a_leader_that_loses_etcd_steps_down_and_the_job_goes_on_when_it_returns(job):
    job.run_a_while()
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for member in job.etcd.members:
            os.kill(member.pid, number)
        job.leader.expect("stepping down")
    job.finish(job.leader, job.standby)


def test_a_standby_exits_with_the_jobs_status(job, lab):
    for _ in range(3):
        lab.python("bootstrap(); 1 / 0", env=job.variables)
    assert "First failure" in job.standby.ends(1).err
    job.leader.ends(1)
