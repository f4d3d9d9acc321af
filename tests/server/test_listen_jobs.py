"""Ports, names and address files, with a real tracker."""

import socket
import stat
import time

import psutil
import pytest

import worker
from support.lab import HELLO, PATIENCE, PROMPTLY, eventually, form, free_port, in_threads
from worker import bootstrap
from worker._common import console


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"}


def test_two_trackers_with_address_files_do_not_collide(lab):
    for name in ("one", "two"):
        lab.address_file = lab.folder / name
        lab.serve(1)
    assert {bootstrap_once(lab.folder / name) for name in ("one", "two")} == {0}


def bootstrap_once(path, **more):
    with bootstrap(address_file=path, **more) as group:
        return group.rank


def test_a_range_takes_its_free_port_or_is_named(embed):
    first = eventually(lambda: (port := free_port()) + 2 == [free_port(), free_port()][1] and port)
    with socket.create_server(("127.0.0.1", first)), socket.create_server(("127.0.0.1", first + 1)):
        assert embed(1, port=f"{first}-{first + 2}").port == first + 2
        with pytest.raises(ValueError, match=f"any port in {first}-{first + 2}.*already in use.*--port"):
            embed(1, port=f"{first}-{first + 2}")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_it_binds_exactly_what_was_asked(lab, host):
    tracker = lab.serve(1, host=host)
    assert listening(tracker) == {host}
    assert lab.worker().ends().err == ""


def test_a_worker_needs_no_ipv6(lab, embed):
    embed(1, address_file=lab.address_file)
    no_ipv6 = """
import socket
class Only4(socket.socket):
    def __init__(self, family=-1, *rest, **more):
        if family == socket.AF_INET6: raise OSError(97, "Address family not supported")
        super().__init__(family, *rest, **more)
socket.socket = Only4
"""
    assert lab.worker(no_ipv6 + HELLO).ends().err == ""


def test_a_name_goes_through_the_systems_resolver_afresh_each_time(embed, monkeypatch):
    tracker, asked, real = embed(1), [], socket.getaddrinfo

    def resolver(host, *rest, **more):
        asked.append(host)
        if len(asked) <= 3:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")
        return real("127.0.0.1", *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    assert bootstrap(f"only-in-the-stub:{tracker.port}", token=tracker.worker_args()["token"]).rank == 0
    assert asked == ["only-in-the-stub"] * 4


def test_nothing_is_looked_up_in_reverse(embed, monkeypatch):
    asked = []
    for name in ("getfqdn", "gethostbyaddr", "getnameinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, lambda *arguments, name=name: asked.append(name))
    assert bootstrap(**embed(1).worker_args()).peers[0].host == "127.0.0.1"
    assert asked == []


def test_the_advertised_name_is_not_what_is_bound(lab):
    tracker = lab.serve(1, "--advertise", "elsewhere.invalid", host=None)
    assert lab.published.addresses[0].host == "elsewhere.invalid"
    assert listening(tracker) <= {"::", "0.0.0.0"}
    assert bootstrap(f"127.0.0.1:{lab.port}").peers[0].host == "elsewhere.invalid"


@pytest.mark.parametrize("choice", ["lo", "127.0.0.0/8"])
def test_advertise_takes_an_interface_or_a_subnet(embed, choice):
    assert embed(1, advertise=choice).host == "127.0.0.1"


def test_the_candidate_that_is_this_run_is_used(lab, embed):
    embed(1, address_file=lab.address_file)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        others = [free_port(), silent.getsockname()[1], embed(1).port]
        lab.address_file.write_text("".join(f"127.0.0.1:{port}," for port in others) + lab.address_file.read_text())
        with bootstrap(address_file=lab.address_file) as group:
            assert group._link.connection.address.port not in others


def test_a_file_that_is_still_being_written_is_waited_for(lab):
    lab.serve(1, env={"HOME": lab.folder})
    whole, path = lab.address_file.read_text(), lab.folder / "copy"
    path.touch()
    joining = in_threads(1, lambda _: bootstrap_once(path))[0]
    for length in (len("127.0.0."), len(whole) // 2, len(whole)):
        time.sleep(0.4)
        path.write_text(whole[:length])
    assert joining.result(PATIENCE) == 0


def test_a_files_error_is_raised_at_the_connect_timeout(lab):
    def error():
        """None if the machine was too busy for the file to be tried within the timeout."""
        with pytest.raises(worker.TrackerError) as caught:
            bootstrap(address_file=lab.address_file, connect_timeout=0.2)
        return None if "No answer" in str(caught.value) else caught.type

    assert eventually(error) is worker.AddressFileUnreadable
    lab.address_file.touch()
    assert eventually(error) is worker.AddressFileEmpty


def test_workers_of_the_next_attempt_wait_for_their_own_tracker(lab):
    attempt = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
    old = lab.serve(1, env={"SLURM_JOB_ID": 7})
    lab.worker(PROMPTLY + HELLO, env=attempt).expect("waiting for the tracker.*stale")
    new = lab.serve(1, "--linger", "forever", env=attempt)
    new.expect("ack:0")
    old.signal(15)
    assert (old.ends(143).out, lab.published.job, lab.published.state) == ("", "7-r1", "listening")


def test_a_stale_file_is_no_refusal(lab, embed, capfd):
    lab.address_file.write_text(f"127.0.0.1:{embed(1).port}\ninstance=0ld\ntoken=old\nstate=listening\n")
    with pytest.raises(worker.TrackerUnreachable, match="stale"):
        bootstrap(address_file=lab.address_file, connect_timeout=1)
    console.drain()
    assert "refused" not in capfd.readouterr().err


def test_replacing_the_file_of_a_tracker_that_has_not_ended_is_said_aloud(lab):
    first, port = lab.serve(1), lab.port
    second = lab.serve(1)
    lab.worker().ends()
    assert f"replacing the address file of the tracker at 127.0.0.1:{port}" in second.ends().err
    assert "warning" not in first.err + lab.serve(1).err


def test_the_files_mode_can_be_chosen(lab):
    lab.serve(1, "--address-file-mode", "0640")
    assert stat.S_IMODE(lab.address_file.stat().st_mode) == 0o640


def test_slow_steps_and_traces_are_reported(embed, monkeypatch, capfd):
    monkeypatch.setenv("TRACKER_SLOW_MS", "0.001")
    monkeypatch.setenv("TRACKER_DEBUG", "rpc[assignment]")
    groups = form(embed(2), 2, lambda n: {"rank": n})
    early = in_threads(1, lambda _: groups[0].barrier("b"))[0]
    groups[1].barrier("b")
    early.result(PATIENCE)
    said = []
    eventually(lambda: said.append(capfd.readouterr().err) or "came last" in "".join(said))
    assert all(words in "".join(said) for words in ("slow: joining the group", "slow: barrier 'b'", "rpc[assignment]"))
    assert "rpc[round]" not in "".join(said)


def test_another_file_is_not_overwritten_as_an_address_file(lab):
    script = lab.script(HELLO)
    before = script.read_text()
    assert "would be lost" in lab.tracker("serve", "-n", 1, "--address-file", script).ends(2).err
    assert script.read_text() == before
