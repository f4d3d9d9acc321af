"""Tokens, TLS, limits, and callers that break the protocol."""

import stat

import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import worker
from support.lab import HELLO, PATIENCE, eventually, form
from support.raw import Raw
from tracker_proto import channel as wire
from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker import bootstrap
from worker._common.rpc import grpc


def error_of(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return f"{caught.value.code().name}: {caught.value.details()}"


def test_every_call_but_health_needs_the_token(embed):
    stranger = Raw(embed(1), authorization="")
    for method in pb.DESCRIPTOR.services_by_name["Tracker"].methods:
        assert error_of(stranger.call, method.name).startswith("UNAUTHENTICATED")
    health = health_pb2_grpc.HealthStub(stranger.channel)
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    assert next(health.Watch(health_pb2.HealthCheckRequest(service=wire.SERVICE))).status == 1
    assert error_of(health.Check, health_pb2.HealthCheckRequest(service="other")).startswith("NOT_FOUND")


def test_reflection_describes_the_service(embed):
    caller = Raw(embed(1))
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=wire.SERVICE)
    replies = reflection_pb2_grpc.ServerReflectionStub(caller.channel).ServerReflectionInfo(
        iter([request]), metadata=caller.metadata
    )
    assert b"OpenXgboost" in next(replies).file_descriptor_response.file_descriptor_proto[0]


def test_one_user_configures_nothing_and_another_is_refused(lab):
    lab.serve(1)
    by_address = {"TRACKER_ADDRESS": f"127.0.0.1:{lab.port}"}
    assert stat.S_IMODE((lab.folder / "home/.config/cluster-tracker/token").stat().st_mode) == 0o600
    assert "Rejected (unauthenticated)" in lab.python(HELLO, env={**by_address, "HOME": lab.folder}).ends(1).err
    lab.python(HELLO, env=by_address).ends()


def test_a_set_token_is_the_only_one_and_no_file_holds_it(lab):
    lab.serve(1)
    lab.serve(1, env={"TRACKER_TOKEN": "s3cret"})
    assert "token" not in lab.address_file.read_text()
    assert "Rejected (unauthenticated)" in lab.worker().ends(1).err
    lab.worker(env={"TRACKER_TOKEN": " s3cret\r\n"}).ends()


def test_no_auth_admits_everyone(embed):
    assert bootstrap(f"127.0.0.1:{embed(1, no_auth=True).port}").rank == 0


@pytest.fixture
def pems(lab):
    for name in ("ours", "other"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(lab.folder / f"{name}-ca")
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(lab.folder / f"{name}-cert")
        issued.private_key_pem.write_to_path(lab.folder / f"{name}-key")


SERVER = ("--tls-cert", "ours-cert", "--tls-key", "ours-key")
MUTUAL = (*SERVER, "--tls-ca", "ours-ca")
TRUSTING = {"TRACKER_TLS_CA": "ours-ca"}
CERTIFIED = {**TRUSTING, "TRACKER_TLS_CERT": "ours-cert", "TRACKER_TLS_KEY": "ours-key"}


@pytest.mark.parametrize(("flags", "variables"), [(SERVER, TRUSTING), (MUTUAL, CERTIFIED)])
def test_a_job_runs_over_tls(lab, pems, flags, variables):
    assert lab.run(1, HELLO, *flags, env=variables).ends().messages == [(0, "ack:0")]


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (SERVER, {}, "the tracker uses TLS"),
        ((), TRUSTING, "the tracker does not use TLS"),
        (SERVER, {"TRACKER_TLS_CA": "other-ca"}, "its certificate was not accepted"),
        (MUTUAL, TRUSTING, "the tracker wants a client certificate"),
        (
            MUTUAL,
            {**TRUSTING, "TRACKER_TLS_CERT": "other-cert", "TRACKER_TLS_KEY": "other-key"},
            "the tracker did not accept",
        ),
    ],
)
def test_a_tls_mismatch_is_named_without_waiting_for_the_timeout(lab, embed, pems, flags, variables, words):
    files = {
        flag[2:].replace("-", "_"): str(lab.folder / name) for flag, name in zip(flags[::2], flags[1::2], strict=True)
    }
    embed(1, address_file=lab.address_file, **files)
    refused, doctor = lab.worker(env={**variables, "TRACKER_CONNECT_TIMEOUT": 0}), lab.ask("doctor", env=variables)
    assert f"TLS mismatch: {words}" in refused.ends(1).err
    assert f"TLS mismatch: {words}" in doctor.ends(1).out


def test_a_key_of_another_certificate_is_named(lab, pems):
    assert (
        "key of --tls-cert"
        in lab.tracker("serve", "-n", 1, "--tls-cert", "ours-cert", "--tls-key", "other-key").ends(2).err
    )


@pytest.mark.parametrize(
    ("misbehave", "words"),
    [
        (lambda raw: raw.open().send(b"\xff\xff"), "parsing"),
        (lambda raw: raw.open().send(leave={}), "must open with a join"),
        (lambda raw: raw.join().send(enter={}), "before the assignment"),
        (lambda raw: raw.join(seats=2), "from 1 to 1 seats"),
        (lambda raw: raw.join(role="XGBOOST"), "cannot join over gRPC"),
        (lambda raw: raw.join(task_id="x" * 257), "longer than 256"),
        (lambda raw: raw.join(machine="a\x1b[2J"), "control character"),
        (lambda raw: raw.join(labels={str(n): "" for n in range(33)}), "32 labels"),
        (
            lambda raw: raw.join().send(call={"op": "SET", "keys": ["k"], "value": bytes(limits.VALUE_BYTES + 1)}),
            "8 MiB",
        ),
    ],
)
def test_a_bad_message_ends_only_its_own_stream(embed, misbehave, words):
    tracker = embed(2)
    error = error_of(misbehave(Raw(tracker)).hear, "assignment")
    assert error.startswith("INVALID_ARGUMENT")
    assert words in error
    assert sorted(group.rank for group in form(tracker, 2)) == [0, 1]


def test_an_oversized_message_is_refused(embed):
    assert "RESOURCE_EXHAUSTED" in error_of(Raw(embed(1)).call, "Log", bytes(limits.MESSAGE_BYTES + 1))


def test_the_library_refuses_oversized_names_before_it_dials():
    with pytest.raises(ValueError, match="longer than 256 bytes"):
        bootstrap("127.0.0.1:1", labels={"rack": "x" * 300})


def test_streams_that_do_not_join_are_limited_in_number_and_time(embed, monkeypatch):
    tracker = embed(1)
    monkeypatch.setattr(limits, "UNJOINED_STREAMS", 2)
    monkeypatch.setattr(limits, "UNJOINED_SECONDS", 2)
    silent = [Raw(tracker).open() for _ in range(3)]
    codes = sorted(error_of(one.hear, "welcome").partition(":")[0] for one in silent)
    assert codes == ["DEADLINE_EXCEEDED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"]
    assert bootstrap(**tracker.worker_args()).rank == 0


def test_one_worker_cannot_speak_for_anothers_seat(embed):
    tracker = embed(2, resume_timeout=60)
    forger = Raw(tracker).join(rank=0)
    group = bootstrap(**tracker.worker_args())
    line = {"messages": ["forged"], "times": [1], "levels": b"\x01", "number": 1}
    assert "does not have" in error_of(
        forger.call, "Log", pb.LogBatch(incarnation=forger.incarnation, seats=[1], **line)
    )
    assert "holds no seat" in error_of(forger.call, "Log", pb.LogBatch(incarnation="guess", **line))
    assert Raw(tracker).join(role="CHILD", ticket="1:guess").hear("refusal").reason == "finished"
    assert "not this member's" in error_of(forger.send(exit={"seat": 1, "cause": "framed"}).hear, "failure")
    assert (group.store.add("alive", 1), tracker.records) == (1, [])


def test_a_resent_join_is_the_same_worker(embed):
    tracker = embed(2)
    resender = Raw(tracker).join(attempt=1)
    resender.hear("welcome")
    resender.join(attempt=2).hear("welcome")
    group = bootstrap(**tracker.worker_args())
    assert {group.rank, resender.hear("assignment").rank} == {0, 1}
    resender.send(exit={"cause": "boom"})
    eventually(lambda: group._link.session.error)
    group.close()
    resender.send(leave={})
    assert isinstance(tracker.done.exception(PATIENCE), worker.PeerFailed)
