"""The certificates that follow from tokens. tests/server/test_tls_system.py looks at a real link."""

import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import worker
from support.lab import HELLO, PATIENCE, form, free_port
from support.network import need
from tracker.server import listen
from tracker_proto import channel as wire
from worker import bootstrap
from worker._client.connection import Encryption
from worker._common import certificates, console, tcp
from worker._common.rpc import grpc
from worker._common.tokens import NO_AUTH

PATIENT = {"connect_timeout": 0}  # So only an error that waiting cannot mend ends the call.


@pytest.fixture
def encrypting(embed, monkeypatch):
    """Trackers on loopback that behave as if they listened on a network."""
    monkeypatch.setattr(listen, "is_on_loopback", lambda options: False)
    return embed


@pytest.fixture
def far(monkeypatch):
    """Callers in this process behave as if loopback were a network."""
    monkeypatch.setattr("worker._client.connection.is_loopback", lambda host: False)


@pytest.mark.parametrize("token", [None, "short"])
def test_a_caller_on_loopback_finds_out_that_the_tracker_encrypts(encrypting, token):
    groups = form(encrypting(2, token=token), 2)
    assert [group._link.connection.encryption for group in groups] == [Encryption.TOKEN] * 2


def test_a_job_on_loopback_loads_no_cryptography(lab):
    traced = {"PYTHONPROFILEIMPORTTIME": 1}
    processes = [lab.serve(1, env=traced), lab.worker(env=traced), lab.run(2, HELLO, env=traced)]
    for process in processes:
        assert "grpc" in process.ends().err and "cryptography" not in process.err + process.out


def test_a_wrong_token_is_named_on_both_sides(encrypting, capfd):
    with pytest.raises(worker.Rejected, match=r"\(unauthenticated\): the token is wrong"):
        bootstrap(**{**encrypting(1).worker_args(), "token": "wrong"}, **PATIENT)
    console.drain()
    assert capfd.readouterr().err.count("the token is wrong") == 1


def test_a_missing_token_is_named(encrypting):
    with pytest.raises(worker.Rejected, match="the token is missing"):
        bootstrap(f"127.0.0.1:{encrypting(1).port}", **PATIENT)


def test_the_users_token_may_appear_while_a_caller_dials(lab, monkeypatch):
    lab.serve(1)
    monkeypatch.setattr("worker._client.dial.read_user_token", lambda: "")
    assert bootstrap(f"127.0.0.1:{lab.port}").rank == 0


def test_a_stale_address_is_no_wrong_token(encrypting):
    arguments = {**encrypting(1).worker_args(), "address": f"127.0.0.1:{encrypting(1).port}"}
    with pytest.raises(worker.TrackerUnreachable, match="the address is stale"):
        bootstrap(**arguments, **PATIENT)


def test_a_late_joiner_is_told_that_the_group_is_full(encrypting):
    form(tracker := encrypting(1), 1)
    with pytest.raises(worker.Rejected, match=r"\(full\)"):
        bootstrap(**tracker.worker_args(), **PATIENT)


def test_a_handshake_that_fails_by_mishap_is_tried_again(encrypting, monkeypatch):
    mishaps, real = iter(["another token"]), certificates.authority_of
    monkeypatch.setattr(certificates, "authority_of", lambda token: real(next(mishaps, token)))
    assert bootstrap(**encrypting(1).worker_args()).rank == 0


def test_plaintext_on_the_callers_side_alone_is_named(encrypting):
    with pytest.raises(worker.TrackerUnreachable, match="the tracker encrypts, and this side has --plaintext"):
        bootstrap(**encrypting(1).worker_args(), plaintext=True, **PATIENT)


def test_a_caller_never_falls_back_to_plain_text(encrypting, far):
    arguments = encrypting(1, plaintext=True).worker_args()
    with pytest.raises(worker.TrackerUnreachable, match=r"does not use TLS.*--plaintext"):
        bootstrap(**{**arguments, "plaintext": None}, **PATIENT)
    assert bootstrap(**arguments)._link.connection.encryption is Encryption.CLEAR


@pytest.mark.parametrize("has", ["a lesser token", "no token", "no TLS"])
def test_a_server_that_lacks_the_token_is_never_sent_it(far, has):
    """It takes the name that the caller asks for, which anyone on the path can read."""
    shown, token = [], "the-token-that-controls-the-job-0123456789"

    def note(requests, call):
        shown.append(str(call.invocation_metadata()))
        call.set_trailing_metadata([(wire.REFUSAL_KEY, "unauthenticated")])
        call.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    methods = dict.fromkeys(["Session", "Probe"], grpc.stream_stream_rpc_method_handler(note))
    other = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
    own = "a rank's token" if has == "a lesser token" else NO_AUTH
    forged = certificates._certificate(certificates._key_of(own), certificates.name_of(token), is_authority=False)
    credentials = grpc.ssl_server_credentials([certificates.pair_of(NO_AUTH), (certificates.pair_of(own)[0], forged)])
    port = (
        other.add_insecure_port("127.0.0.1:0") if has == "no TLS" else other.add_secure_port("127.0.0.1:0", credentials)
    )
    other.start()
    try:
        with pytest.raises(worker.Rejected):
            bootstrap(f"127.0.0.1:{port}", token=token, **PATIENT)
    finally:
        other.stop(0).wait(PATIENCE)
    assert shown and token not in "".join(shown)


def test_the_users_token_is_not_given_to_another_users_port(lab):
    need(root=True)
    code = f"""
        import socket
        os.setuid(54321)
        server = socket.create_server(("127.0.0.1", {(port := free_port())}))
        print("listening", flush=True)
        while True:
            (caller := server.accept()[0]).sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
            print("heard", caller.recv(1000)[:14], flush=True)
        """
    lab.python(code).expect("listening")
    variables = {"TRACKER_ADDRESS": f"127.0.0.1:{port}", "TRACKER_TOKEN": "lasting", "TRACKER_CONNECT_TIMEOUT": 0}
    assert "belongs to another user (54321)" in lab.python(HELLO, env=variables).ends(1).err


def test_the_owner_of_a_trackers_port_is_known(embed):
    for host, family in (("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)):
        assert tcp.owner_of_port(socket.inet_pton(family, host), embed(1, host=host).port) == os.geteuid()


def test_no_auth_encrypts_but_cannot_pass_for_a_tracker_with_a_token(lab, encrypting):
    tracker = encrypting(3, no_auth=True, address_file=lab.address_file)
    address = f"127.0.0.1:{tracker.port}"
    with pytest.raises(worker.Rejected, match=r"--no-auth, so it cannot prove.*TRACKER_TOKEN=no-auth"):
        bootstrap(address, token="some secret", **PATIENT)
    assert stat.S_IMODE(lab.address_file.stat().st_mode) == 0o644
    others = lab.worker(), lab.run(1, HELLO, "--no-auth", "--address", address, env={"TRACKER_TOKEN": "other"})
    with bootstrap(address) as group:
        assert group._link.connection.encryption is Encryption.TOKEN
    assert [one.wait() for one in others] == [0, 0]


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ((), {"TRACKER_TOKEN": "replace-this-with-a-random-secret"}, "placeholder"),
        ((), {"TRACKER_TOKEN": NO_AUTH}, "is everyone's"),
        ((), {"TRACKER_TOKEN": "same", "TRACKER_READ_TOKEN": "same"}, "must differ"),
        (("--plaintext", "--tls-cert", "a", "--tls-key", "b"), {}, "give one"),
    ],
)
def test_settings_that_would_protect_nothing_are_refused(lab, flags, variables, words):
    assert words in lab.tracker("serve", "-n", 1, "--host", "127.0.0.1", *flags, env=variables).ends(2).err


def test_a_caller_with_an_authority_is_told_that_the_tracker_has_no_certificate(lab, encrypting, monkeypatch):
    (lab.folder / "ca").write_bytes(certificates.authority_of("some authority"))
    arguments = encrypting(1).worker_args()
    monkeypatch.setenv("TRACKER_TLS_CA", str(lab.folder / "ca"))
    with pytest.raises(worker.TrackerUnreachable, match="the tracker has no --tls-cert"):
        bootstrap(**arguments, **PATIENT)
