import socket
from types import SimpleNamespace

import psutil
import pytest

from worker._common import interfaces as own_interfaces


@pytest.fixture
def interfaces(monkeypatch):
    def fake(routed=(), **listed):
        def entry(ip):
            return SimpleNamespace(family=socket.AF_INET6 if ":" in ip else socket.AF_INET, address=ip)

        monkeypatch.setattr(
            psutil, "net_if_addrs", lambda: {name: [*map(entry, ips.split())] for name, ips in listed.items()}
        )
        monkeypatch.setattr(
            psutil, "net_if_stats", lambda: {name: SimpleNamespace(isup=name != "down0") for name in listed}
        )
        monkeypatch.setattr(own_interfaces, "_default_route_interfaces", lambda: set(routed))

    return fake


def test_usable_addresses_come_best_first(interfaces):
    interfaces(
        ["eth0"],
        lo="127.0.1.1",
        docker0="172.17.0.1",
        down0="10.9.9.9",
        ib0="10.1.0.7",
        eth0="fe80::1%eth0 fd00::7 10.0.0.7",
    )
    assert [choice.host for choice in own_interfaces.usable()] == ["10.0.0.7", "fd00::7", "10.1.0.7"]
    assert own_interfaces.usable()[0].why == "eth0 has the default route; skipped the local bridge docker0"
    assert own_interfaces.pick("ib0")[0].host == own_interfaces.pick("10.1.0.0/16")[0].host == "10.1.0.7"
    with pytest.raises(ValueError, match=r"no address in '10.2.0.0/16'.*10.1.0.7 \(ib0\)"):
        own_interfaces.pick("10.2.0.0/16")


def test_the_address_file_holds_the_routable_address_and_the_tracker_says_why(interfaces, monkeypatch, lab, capfd):
    from tracker import Tracker

    interfaces(lo="127.0.0.1 127.0.1.1", eth0="fd00::7")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    with Tracker(2, address_file=lab.address_file) as tracker:
        tracker.run()
        assert tracker.host == "fd00::7"
        assert lab.published.addresses == (("fd00::7", tracker.port),)
    assert "eth0 is the first interface that is up" in capfd.readouterr().err
