"""One set of promises for both journals, and then what only etcd has to keep."""

import base64
import collections
import contextlib
import http.server
import os
import random
import signal
import threading
import time
import zlib

import pytest
import trustme

from support import journalled_job, stored
from support.etcd import Etcd
from support.lab import HELLO, eventually, free_port
from tracker.state import open_journal
from tracker.state.etcd_client import EtcdClient, encode, key_range
from tracker.state.journal import FORMAT, JournalLost
from tracker_proto.v1.journal_pb2 import Commit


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
    old, new, client = open_journal(url), open_journal(url), EtcdClient(url)
    old.lead()
    client.post("/kv/deleterange", {"key": encode(f"{client.prefix}leader")}, 5)
    assert new.lead() == {}
    old.check()
    with pytest.raises(JournalLost, match="taken the lead"):
        old.commit({"stale": b"1"})
    new.close()
    assert reopened(url) == {}


@pytest.mark.parametrize(
    ("key", "value", "words"), [("other", "x", "not a tracker's"), ("format", str(FORMAT + 1), "newer")]
)
def test_an_unfit_prefix_is_refused_and_left_untouched(lab, key, value, words):
    url = Etcd(lab, 1).url
    client = EtcdClient(url)
    client.post("/kv/put", {"key": encode(client.prefix + key), "value": encode(value)}, 5)
    assert words in lab.tracker("serve", "-n", 1, "--port", 0, "--state", url).ends(2).err
    assert client.post("/kv/range", key_range(client.prefix), 5)["count"] == "1"


def put(url, key, value):
    client = EtcdClient(url)
    client.post("/kv/put", {"key": encode(client.prefix + key), "value": encode(value)}, 30)


def planted(etcd, release, job, moment):
    """The URL of a prefix that holds what that release had stored by that moment."""
    url = f"{etcd.url}-{job}-{moment}"
    for key, value in stored.etcd_entries(release, job, moment).items():
        put(url, key, value)
    return url


def format_of(url):
    client = EtcdClient(url)
    return int(
        base64.b64decode(client.post("/kv/range", {"key": encode(f"{client.prefix}format")}, 30)["kvs"][0]["value"])
    )


@pytest.mark.parametrize("release", stored.RELEASES)
def test_all_that_a_release_stored_in_etcd_opens_whole_and_is_resumed(lab, release):
    etcd = Etcd(lab, 1)
    for job, moment in stored.MOMENTS:
        url = planted(etcd, release, job, moment)
        stored.check_journal(reopened(url), release, job, moment)
        stored.check_resuming(lab, url, release, job, moment)


def test_a_journal_in_etcd_is_upgraded_by_its_first_commit_and_no_sooner(lab):
    url = planted(Etcd(lab, 1), "b01de22", "workers", "failing")
    assert "belongs to another job" in lab.tracker("serve", "-n", 9, "--port", 0, "--state", url).ends(2).err
    assert format_of(url) == 1
    with contextlib.closing(open_journal(url)) as journal:
        upgraded = eventually(journal.lead)
        journal.commit({"store/new": b"1"})
    assert (format_of(url), reopened(url)) == (FORMAT, upgraded | {"store/new": b"1"})


def test_a_whole_commit_replaces_the_earlier_ones_that_its_writer_did_not_live_to_delete(lab):
    """b01de22 wrote one only after megabytes of others, which is too much for a fixture."""
    url = planted(Etcd(lab, 1), "b01de22", "workers", "running")
    kept = {key: value for key, value in reopened(url).items() if key != "store/count"}
    put(url, f"log/{1000:016}/000000-1", zlib.compress(Commit(put=kept, whole=True).SerializeToString()))
    with contextlib.closing(open_journal(url)) as journal:
        assert journal.lead() == kept
        journal.commit({"store/new": b"1"})
    assert reopened(url) == kept | {"store/new": b"1"}


def mutual_tls(lab, **subject):
    """Returns the URL of an etcd that asks for a client certificate."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(lab.folder / "ca")
    for stem, issued in (("", authority.issue_cert("127.0.0.1")), ("own-", authority.issue_cert("us", **subject))):
        issued.cert_chain_pems[0].write_to_path(lab.folder / f"{stem}cert")
        issued.private_key_pem.write_to_path(lab.folder / f"{stem}key")
    etcd = Etcd(
        lab, 1, tls={"cert-file": "cert", "key-file": "key", "trusted-ca-file": "ca", "client-cert-auth": "true"}
    )
    return f"{etcd.url}?ca={lab.folder}/ca&cert={lab.folder}/own-cert&key={lab.folder}/own-key"


def test_etcd_over_mutual_tls(lab):
    assert lab.run(1, HELLO, "--state", mutual_tls(lab)).ends().messages == [(0, "ack:0")]


def test_etcds_reason_for_refusing_a_common_name_is_passed_on(lab):
    url = mutual_tls(lab, common_name="trainer")
    for path, body in (
        ("user/add", {"name": "root", "password": "p"}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("enable", {}),
    ):
        EtcdClient(url).post(f"/auth/{path}", body, 30)
    said = lab.tracker("serve", "-n", 1, "--port", 0, "--state", url.replace("//", "//root:p@", 1)).ends(2).err
    assert "(CommonName of client sending" in said and "has no common name" in said and "client port" not in said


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


def test_a_user_and_password_work_and_are_never_printed(lab):
    url, password = Etcd(lab, 1).url, "s3cret/@:"
    client = EtcdClient(url)
    client.post("/auth/user/add", {"name": "root", "password": password}, 30)
    client.post("/auth/role/add", {"name": "root"}, 30)
    client.post("/auth/user/grant", {"user": "root", "role": "root"}, 30)
    client.post("/auth/enable", {}, 30)

    def logged_in(login, size=1, job="", **options):
        return lab.run(size, HELLO, "--state", url.replace("//", f"//{login}") + job, **options)

    runs = [
        logged_in("root:s3cret%2F%40:@").ends(),
        logged_in("root@", job="-2", env={"TRACKER_ETCD_PASSWORD": password}).ends(),
        logged_in("").ends(2),
        logged_in("root:s3cret-wrong@").ends(2),
        logged_in(f"root:{password}@").ends(2),
        logged_in("root:s3cret%2F%40:@", size=2).ends(2),
    ]
    assert [run.messages for run in runs[:2]] == [[(0, "ack:0")]] * 2
    assert all("TRACKER_ETCD_PASSWORD" in run.err for run in runs[2:4])
    assert ("write / as %2F" in runs[4].err, "belongs to another job" in runs[5].err) == (True, True)
    assert not any("s3cret" in run.err for run in runs)
    expired = EtcdClient(url.replace("//", "//root:s3cret%2F%40:@"))
    expired._token = "expired.1"
    assert expired.post("/kv/range", key_range(client.prefix), 30)["kvs"]


def test_a_server_that_answers_404_is_an_error_of_configuration(lab):
    class NotEtcd(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotEtcd) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state = f"etcd://127.0.0.1:{server.server_port}/job"
        assert "refuses with HTTP 404" in lab.tracker("serve", "-n", 1, "--port", 0, "--state", state).ends(2).err
        server.shutdown()


def test_no_commit_pays_for_the_whole_state(lab, monkeypatch):
    url, rng, sizes = Etcd(lab, 1).url, random.Random(0), collections.Counter()
    journal, expected, post, sent = open_journal(url), {}, EtcdClient.post, set()

    def measured(self, path, body, *timeout):
        reply = post(self, path, body, *timeout)
        if threading.current_thread() is threading.main_thread():
            sent.add(str(body))  # A set, because a request that timed out is repeated.
        sizes["largest reply"] = max(sizes["largest reply"], len(str(reply)))
        return reply

    monkeypatch.setattr(EtcdClient, "post", measured)
    journal.lead()
    for number in range(65):
        sent.clear()
        journal.commit(changes := {f"key/{number % 20}": rng.randbytes(2**20)})
        expected |= changes
        assert sum(map(len, sent)) < 1.5 * 2**20
    journal._compactor.join()
    journal.close()
    assert reopened(url) == expected
    assert sizes["largest reply"] < 12 * 2**20
    client = EtcdClient(url)
    assert int(client.post("/kv/range", {**key_range(client.prefix), "count_only": True}, 30)["count"]) < 3 * 65
