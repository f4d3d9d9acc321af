"""Ranks, launchers that only know the job's name, and the page each get no more than they need."""

import json
import re
import urllib.error
import urllib.request

import pytest

from support.lab import HELLO, TRACKER, free_port
from support.raw import Raw
from tracker.server import listen
from tracker.server.member_stream import for_guest
from tracker_proto import channel as wire
from tracker_proto.v1 import tracker_pb2 as pb
from worker._common.rpc import grpc

PRINTS_ITS_VARIABLES = (
    "import json; open('variables', 'w').write(json.dumps(dict(os.environ))); print('up'); until('go')"
)
OPERATORS = {"Status", "Tail", "Stacks", "Profile", "Stop", "Intervene", "Debug", "OfferDebugging"}


def fetch(port, token):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers={"Authorization": f"Bearer {token}"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def refused_calls(tracker, token):
    caller, refused = Raw(tracker, **{wire.TOKEN_KEY: f"Bearer {token}"}), set()
    for method in pb.DESCRIPTOR.services_by_name["Tracker"].methods:
        try:
            caller.call(method.name)
        except grpc.RpcError as error:
            refused |= {method.name} if error.code().name == "UNAUTHENTICATED" else set()
    return refused


def test_a_ranks_variables_give_nobody_the_job(lab):
    secrets = {"TRACKER_TOKEN": "controls-it", "TRACKER_READ_TOKEN": "reads-it", "TRACKER_ETCD_PASSWORD": "stores-it"}
    job = lab.run(1, PRINTS_ITS_VARIABLES, "--http-port", port := free_port(), env=secrets)
    job.expect("up$")
    variables = json.loads((lab.folder / "variables").read_text())
    assert not set(secrets.values()) & set(variables.values())
    token = variables["TRACKER_SEAT_TOKEN"]
    stranger = {"HOME": lab.folder / "other", "TRACKER_ADDRESS": variables["TRACKER_ADDRESS"], "TRACKER_TOKEN": token}
    for command in ("stop", "logs", "token"):
        assert re.search("only takes (one rank's|a) seat", lab.tracker(command, env=stranger).ends(1).err)
    assert "only takes one rank's seat" in lab.python(HELLO, env=stranger).ends(1).err
    assert (fetch(port, token), fetch(port, "reads-it")) == (401, 200)
    lab.touch()
    job.ends()


def test_each_token_opens_only_its_calls(embed):
    tracker = embed(2, _guest_token="by-name")
    seat_token = Raw(tracker).join(role="LAUNCHER").hear("welcome").seat_token
    assert refused_calls(tracker, "by-name") == OPERATORS
    assert refused_calls(tracker, seat_token) == OPERATORS | {"Prepare", "Decline"}
    assert len(refused_calls(tracker, tracker.read_token)) == len(pb.DESCRIPTOR.services_by_name["Tracker"].methods)
    guest = Raw(tracker, **{wire.TOKEN_KEY: "Bearer by-name"})
    assert not pb.Welcome.FromString(guest.call("Probe")[0]).read_token
    assert guest.join(role="LAUNCHER").hear("welcome").seat_token == "by-name"


def test_a_rank_that_cannot_see_its_launcher_takes_its_seat_over_tls(lab, embed, monkeypatch):
    monkeypatch.setattr(listen, "is_on_loopback", lambda options: False)
    tracker = embed(1, address_file=lab.address_file)
    lab.run(1, f"del os.environ['TRACKER_LOCAL']\n{HELLO}", "--address-file", lab.address_file).ends()
    assert [record.message for record in tracker.records] == ["ack:0"]


@pytest.mark.parametrize("variables", [{}, {"TRACKER_TOKEN": "not-in-the-rank"}])
def test_a_script_can_still_ask_for_the_status_as_its_user(lab, variables):
    code = f"import subprocess; subprocess.run([{TRACKER!r}, 'status', '--json'], check=True)"
    assert '"running"' in lab.run(1, code, env=variables).ends().out


def test_a_guest_sees_its_own_traceback_but_not_the_consequences():
    failure = pb.Failure(rank=3, cause="c", traceback="t", last_lines=["l"], consequences=["x"], others=["o"])
    assert for_guest(failure, range(2, 4)) == pb.Failure(rank=3, cause="c", traceback="t", last_lines=["l"])


def test_the_read_only_token_opens_the_page_outlives_a_resume_and_is_in_no_record(lab):
    flags = "--http-port", (port := free_port()), "--state", "journal"
    first = lab.serve(1, *flags)
    token = lab.tracker("token").ends().out.strip()
    first.kill()
    second = lab.serve(1, *flags)
    assert (fetch(port, token), token in first.err) == (200, False)
    assert "only opens the page" in lab.ask("stop", env={"TRACKER_TOKEN": token}).ends(1).err
    lab.run(1, f"raise ValueError({token!r})", "--address-file", lab.address_file).ends(1)
    second.ends(1)
    report = lab.tracker("report", "--json").ends().out
    assert "ValueError" in report and token not in report


def test_the_doctor_says_whether_the_connection_is_encrypted(lab):
    lab.serve(1)
    assert "; not encrypted" in lab.ask("doctor").ends().out
