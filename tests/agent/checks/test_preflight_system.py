"""The pre-flight check between real launchers, each on a host of its own."""

import json
import re
import signal
import sys

import pytest

from support.lab import TRACKER
from tracker.agent.checks.interfaces import has_gpus

TRACKERS_PORT = 29600
HELLO = "import os; print('gloo', os.environ.get('GLOO_SOCKET_IFNAME'))"
UNTIL_GO = "import os, time\nprint('up')\nwhile not os.path.exists('../go'): time.sleep(0.05)"
GLOO = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print("total", int(total))
group = dist.new_group(timeout=datetime.timedelta(seconds=int(os.environ.get("PATIENCE", 100))))
while "PATIENCE" in os.environ:
    dist.all_reduce(torch.ones(1), group=group)
    print("step")
    time.sleep(0.1)
dist.destroy_process_group()
"""


class Cluster:
    """Host n is `nN`, from 1. As on Debian, each knows its own name as 127.0.1.1. The first hosts the tracker."""

    def __init__(self, lab, network, size, subnet="10.77.0.", bridge=False):
        self._lab, self.prefixes = lab, {}
        self._address = f"[{subnet}1]" if ":" in subnet else f"{subnet}1"
        for number in range(1, size + 1):
            (folder := lab.folder / f"n{number}").mkdir()
            (folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 n{number}\n")
            self.prefixes[number] = network.host(f"n{number}", f"{subnet}{number}", bridge, folder / "hosts")

    def start(self, number, code, *flags, arguments=(), tracker=TRACKER, env=None):
        folder = self._lab.folder / f"n{number}"
        (folder / "train.py").write_text(code)
        where = ["--serve", "--port", TRACKERS_PORT] if number == 1 else ["--address", self._address]
        env = {"TRACKER_TOKEN": "a-token-for-the-test", "TRACKER_CONNECT_TIMEOUT": 100, **(env or {})}
        command = [tracker, "run", "-n", 1, *where, *flags, "--", sys.executable, "train.py", *arguments]
        return self._lab.start(*command, prefix=self.prefixes[number], cwd=folder, env=env)

    def run(self, code, *flags, size=None, env=None):
        """Returns the launchers. `flags` are the tracker's."""
        first = self.start(1, code, "--world-size", size or len(self.prefixes), *flags, env=env)
        return [first, *(self.start(number, code, env=env) for number in list(self.prefixes)[1:])]


def findings(launcher):
    return re.findall(r"^(?:Network|Mismatch): .*", launcher.err, re.M)


def finish(lab, launchers):
    lab.touch()
    assert [launcher.wait() for launcher in launchers] == [0] * len(launchers)


def test_it_trains_where_each_hosts_name_is_127_0_1_1(lab, network):
    pytest.importorskip("torch")
    first, second = launchers = Cluster(lab, network, 2).run(GLOO)
    finish(lab, launchers)
    assert {(0, "total 2"), (1, "total 2")} <= set(first.messages)
    assert findings(first) == []
    assert all(
        "setting GLOO_SOCKET_IFNAME=eth0, because gloo would listen on 127.0.1.1" in one.err for one in launchers
    )
    assert "this launcher runs rank 1 of 2; the output goes to the tracker at 10.77.0.1:29600" in second.err


@pytest.mark.skipif(has_gpus(), reason="JAX would use NCCL")
def test_jax_gets_its_own_remedy_for_127_0_1_1(lab, network):
    cluster = Cluster(lab, network, 2)
    (lab.folder / "n2/jaxlib.py").touch()
    first, second = launchers = [cluster.start(1, "", "--world-size", 2), cluster.start(2, "import jaxlib")]
    finish(lab, launchers)
    assert "JAX" not in first.err and re.search("JAX ignores GLOO_SOCKET_IFNAME.* the address 10.77.0.2", second.err)


def test_eight_hosts_with_three_faults_get_three_findings(lab, network):
    cluster = Cluster(lab, network, 8)
    network.admit_only("n3")
    network.lose_large_packets("n5")
    network.filter("n2", inbound=["ip saddr 10.77.0.7 drop"])
    launchers = cluster.run(UNTIL_GO, env={"TRACKER_PLAINTEXT": "on"})  # Otherwise n5 could not even join.
    launchers[0].expect("^Network: n2")
    finish(lab, launchers)
    firewall, large, pair = sorted(findings(launchers[0]), key=lambda line: ["n3", "n5", "n2"].index(line[9:11]))
    assert re.match(r"Network: n3 cannot be reached from .* at 10.77.0.3 port \d+ .* A firewall on n3", firewall)
    assert re.match(r"Network: n5 can neither .* large ones are lost. The MTU", large)
    assert pair.startswith("Network: n2 and n7 cannot reach each other")


def test_a_host_that_loses_the_handshakes_large_packets_is_sent_to_its_mtu(lab, network):
    cluster = Cluster(lab, network, 2)
    network.lose_large_packets("n2")
    cluster.start(1, HELLO, "--world-size", 2).expect("listening on")
    cluster.start(2, HELLO).expect("the port is open, but no tracker answers.* check this host's MTU")


def test_with_strict_a_spare_takes_the_place_of_a_bad_host_among_eight_on_ipv6(lab, network):
    cluster = Cluster(lab, network, 8, subnet="fd77::")
    network.filter("n4", outbound=[f"tcp dport {TRACKERS_PORT} accept", "tcp flags & (syn | ack) == syn drop"])
    first = cluster.start(1, HELLO, "--world-size", 7, "--spares", 1, "--preflight", "strict", "--last-call", 100)
    others = {number: cluster.start(number, HELLO) for number in range(2, 8)}
    first.expect("^Network: n4 can be reached, but can reach no other host. For example, n4 cannot reach n1 at fd77::1")
    assert cluster.start(8, HELLO).wait() == first.wait() == 0
    assert sorted(re.findall(r"rank \d (n\d)\] gloo eth0", first.out)) == ["n1", "n2", "n3", "n5", "n6", "n7", "n8"]
    assert "n4 is left out of this job" in others[4].ends(1).err


def test_a_bridge_with_one_address_on_eight_hosts_gets_the_interface_that_works(lab, network):
    launchers = Cluster(lab, network, 8, bridge=True).run(UNTIL_GO, env={"GLOO_SOCKET_IFNAME": "docker0"})
    launchers[0].expect("^Network: ")
    finish(lab, launchers)
    (line,) = findings(launchers[0])
    assert re.search(
        r"172.17.0.1 port \d+ \(on docker0, which GLOO_SOCKET_IFNAME names.*GLOO_SOCKET_IFNAME=eth0$", line
    )


def test_with_strict_a_firewall_that_admits_only_the_trackers_port_ends_the_job(lab, network):
    cluster = Cluster(lab, network, 2)
    for name in ("n1", "n2"):
        network.admit_only(name, TRACKERS_PORT)
    first, second = cluster.run(HELLO, "--preflight", "strict")
    assert (first.wait(), second.wait(), first.out) == (1, 1, "")
    assert re.search(r"^Network: n1 and n2 .* at 10.77.0.1 port \d+ .*MASTER_PORT \d+ .*firewall", first.err, re.M)
    assert "firewall" in second.err


def test_the_host_with_another_script_configuration_and_package_is_named(lab, network):
    cluster, launchers = Cluster(lab, network, 3), []
    for number in (1, 2, 3):
        is_odd, folder = number == 2, lab.folder / f"n{number}"
        (folder / "config.yaml").write_text(f"lr: {0.1 if is_odd else 0.01}")
        (folder / "model.py").write_text(f"LAYERS = {2 + is_odd}")
        (folder / "site-packages").mkdir()
        (folder / "site-packages/numbers_lib.py").write_text(f"__version__ = '{2 - is_odd}.0'")
        code = "import model, numbers_lib" + "\nprint('debugging')" * is_odd
        flags = ("--world-size", 3) if number == 1 else ()
        arguments = "--config", "config.yaml", "--name", f"n{number}"
        env = {"PYTHONPATH": folder / "site-packages"}
        launchers.append(cluster.start(number, code, *flags, arguments=arguments, env=env))
    finish(lab, launchers)
    assert findings(launchers[0]) == [
        "Mismatch: n2 differs from n1, n3: config.yaml has other contents; train.py has other contents",
        "Mismatch: n2 differs from n1, n3: model.py has other contents; numbers_lib is 1.0, not 2.0",
    ]
    report = json.dumps(lab.json("report"))
    assert "config.yaml has other contents" in report


def test_strict_compares_only_the_files_that_the_ranks_read(lab, network):
    cluster, launchers = Cluster(lab, network, 2), []
    (lab.folder / "n1/stats.json").write_text("{}")
    for number in (1, 2):
        (lab.folder / f"n{number}/vocab.json").write_text(str(number))
        flags = ("--world-size", 2, "--preflight", "strict") if number == 1 else ()
        code = "open('vocab.json').read(); open('stats.json', 'w').write('[]')"
        arguments = "--stats", "stats.json", "--vocab", "vocab.json"
        launchers.append(cluster.start(number, f"{code}\n{UNTIL_GO}", *flags, arguments=arguments))
    launchers[0].expect("^Mismatch: ")
    finish(lab, launchers)
    assert findings(launchers[0]) == ["Mismatch: n2 differs from n1: vocab.json has other contents"]


def test_a_link_that_is_cut_while_the_job_trains_is_its_failure(lab, network):
    pytest.importorskip("torch")
    first, _ = Cluster(lab, network, 2).run(GLOO, env={"PATIENCE": 5})
    first.expect(r"(?s)(\] step.*){6}")
    network.filter("n1", inbound=[f"tcp dport {TRACKERS_PORT} accept", "ip saddr 10.77.0.2 drop"])
    assert "Failed, with no rank known to be the cause: n1 and n2 cannot reach each other" in first.ends(1).err
    assert '"kind": "network"' in json.dumps(lab.json("report"))


def test_a_stall_with_no_rank_missing_names_the_link(lab, network):
    pytest.importorskip("torch")
    first, *_ = Cluster(lab, network, 3).run(GLOO, "--hang-warn", 3, env={"PATIENCE": 200})
    first.expect(r"(?s)(\] step.*){9}")
    network.filter("n2", inbound=["ip saddr 10.77.0.3 drop"])
    first.expect("^Network: n2 and n3 cannot reach each other")
    assert len(findings(first)) == 1


def test_a_launcher_that_sleeps_through_the_check_still_gives_gloo_its_interface(lab, network):
    cluster = Cluster(lab, network, 3)
    first, sleeper = cluster.start(1, HELLO, "--world-size", 3), cluster.start(2, HELLO)
    first.expect("2 of 3 joined")
    sleeper.signal(signal.SIGSTOP)
    last = cluster.start(3, HELLO)
    first.expect("a group of 3 formed")
    sleeper.signal(signal.SIGCONT)
    finish(lab, [first, sleeper, last])
    assert ([text for _, text in first.messages], findings(first)) == (["gloo eth0"] * 3, [])


def test_a_name_server_that_does_not_answer_holds_up_no_rank_and_gets_the_line_to_export(lab, network):
    cluster, resolver = Cluster(lab, network, 2), lab.folder / "resolv.conf"
    resolver.write_text("nameserver 10.77.0.1\n" * 3 + "options timeout:1 attempts:5\n")
    (lab.folder / "n2/hosts").write_text("127.0.0.1 localhost\n")
    cluster.prefixes[2] += ["sh", "-c", f'mount --bind {resolver} /etc/resolv.conf && exec "$@"', "-"]
    network.filter("n1", inbound=["udp dport 53 drop"])
    first, second = launchers = cluster.run(UNTIL_GO)
    first.expect(r"n2\] up")
    network.filter("n1")
    second.expect("the ranks have started without GLOO_SOCKET_IFNAME.* export GLOO_SOCKET_IFNAME=eth0$")
    finish(lab, launchers)


def test_one_machine_loads_nothing_of_the_check(lab):
    job = lab.run_plain(2, "pass", env={"PYTHONPROFILEIMPORTTIME": 1})
    modules = set(re.findall(r"import time:.*\| +(\S+)$", job.ends().out + job.err, re.M))
    assert "tracker.agent.agent" in modules
    assert [name for name in modules if re.search(r"preflight|core\.checks|checks\.(net|same|inter)", name)] == []


def test_doctor_names_the_interfaces_and_what_it_has_not_checked(lab, network):
    host = Cluster(lab, network, 1, bridge=True).prefixes[1]
    lab.serve(1, host=None, prefix=host)
    out = lab.ask("doctor", prefix=host, env={"NCCL_SOCKET_IFNAME": "docker"}).ends().out
    assert re.search(r"^note  gloo .* lo \(127.0.1.1\).* sets GLOO_SOCKET_IFNAME=eth0", out, re.M)
    assert re.search(r"^warn  NCCL .* docker0 \(172.17.0.1\).* export NCCL_SOCKET_IFNAME=eth0$", out, re.M)
    assert "Not checked: whether the job's hosts reach each other" in out
