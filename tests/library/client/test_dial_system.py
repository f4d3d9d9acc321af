"""Jobs that cross a network."""

import time

import pytest

from support.lab import HELLO, IDLE, eventually

PEERS = "with bootstrap() as group: log_tracker(' '.join(peer.host for peer in group.peers))"


@pytest.mark.parametrize("addresses", [("10.77.0.1", "10.77.0.2"), ("fd77::1", "fd77::2")], ids=["IPv4", "IPv6 only"])
def test_a_job_spans_two_hosts_that_each_have_a_docker_bridge(lab, network, addresses):
    hosts = [network.host(name, address, bridge=True) for name, address in zip(("one", "two"), addresses, strict=True)]
    tracker = lab.serve(4, host=None, prefix=hosts[0])
    assert [address.host for address in lab.published.addresses] == [addresses[0]]
    for task in range(4):
        lab.worker(PEERS, task, prefix=hosts[task // 2])
    assert sorted(tracker.ends().messages) == [(rank, " ".join(sorted(addresses * 2))) for rank in range(4)]
    assert "[rank 3 two]" in tracker.out
    assert "skipped the local bridge docker0" in tracker.err


def test_launchers_need_only_the_list_of_hosts(lab, network):
    # As on Debian, the first host knows its own name as 127.0.1.1.
    (lab.folder / "own").write_text("127.0.1.1 one\n")
    (lab.folder / "others").write_text("10.77.0.1 one\n")
    hosts = [network.host("one", "10.77.0.1", hosts_file="own"), network.host("two", "10.77.0.2", hosts_file="others")]
    launchers = [lab.run(2, PEERS, env={"TRACKER_HOSTS": "one,two"}, prefix=host) for host in hosts]
    assert [one.wait() for one in launchers] == [0, 0]
    assert sorted(launchers[0].messages) == [(rank, "one one 10.77.0.2 10.77.0.2") for rank in range(4)]


def test_a_short_partition_is_survived_and_a_long_one_is_named(lab, network):
    one, two = network.host("one", "10.77.0.1"), network.host("two", "10.77.0.2")
    quick = {"TRACKER_HEARTBEAT_TIMEOUT": 6}
    tracker = lab.serve(2, host=None, prefix=one, env=quick)
    near, far = (lab.worker(IDLE, task, prefix=host, env=quick) for task, host in enumerate((one, two)))
    far.expect("^rank 1")
    network.cut("two")
    time.sleep(1.5)
    network.heal("two")
    time.sleep(6)
    assert [worker["state"] for worker in lab.status(prefix=one)["workers"]] == ["running"] * 2
    network.cut("two")
    assert "First failure: rank 1 on two: silence" in tracker.ends(1).err
    assert "PeerFailed: First failure: rank 1 on two" in near.ends(1).err
    assert "TrackerLost" in far.ends(1).err


def test_the_default_port_on_a_machine_with_nothing_but_loopback(lab, network):
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    script = f"tracker serve -n 1 & TRACKER_ADDRESS=localhost python {lab.script(HELLO)}; wait $!"
    job = lab.start("sh", "-c", script, prefix=alone).ends()
    assert "export TRACKER_ADDRESS=127.0.0.1:29600" in job.err
    assert job.messages == [(0, "ack:0")]


def test_a_tracker_that_is_cut_off_suspects_its_own_link(lab, network):
    hosts = [network.host(name, f"10.77.0.{n}") for n, name in enumerate(("one", "two", "three"), 1)]
    quick, where = {"TRACKER_HEARTBEAT_TIMEOUT": 3}, ("--address-file", lab.address_file)
    flags = [("--serve", "--world-size", 3), (), ()]
    launchers = [
        lab.run(1, "print('up'); time.sleep(600)", *where, *more, prefix=host, env=quick)
        for host, more in zip(hosts, flags, strict=True)
    ]
    eventually(lambda: len(launchers[0].messages) == 3)
    network.cut("one")
    assert "fell silent at once, so the fault is probably in the tracker's own machine, one" in launchers[0].ends(1).err
    assert "First failure" not in launchers[0].err
