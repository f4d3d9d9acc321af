"""Hosts of the test's own: network namespaces on a bridge that has no way out."""

import os
import shutil
import subprocess

import pytest


def need(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if root and os.geteuid():
        pytest.skip("needs root")


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Network:
    def __init__(self):
        need("ip", "unshare", root=True)
        self._stem = f"tracker-test-{os.getpid()}"
        self._namespaces = []

    def __enter__(self):
        self._switch = self._namespace("switch")
        _ip(f"-n {self._switch} link add lan up type bridge")
        return self

    def __exit__(self, *exception):
        for namespace in self._namespaces:
            _ip(f"netns delete {namespace}")

    def host(self, name, address, bridge=False, hosts_file=None):
        """Returns the words that run a command there."""
        namespace = self._namespace(name)
        if bridge:
            _ip(f"-n {namespace} link add docker0 up type veth peer name container")
            _ip(f"-n {namespace} link set container up")
            _ip(f"-n {namespace} address add 172.17.0.1/16 dev docker0")
        _ip(f"-n {self._switch} link add name {name} type veth peer name eth0 netns {namespace}")
        _ip(f"-n {self._switch} link set dev {name} master lan up")
        _ip(f"-n {namespace} address add {address}/{'64 nodad' if ':' in address else '24'} dev eth0")
        _ip(f"-n {namespace} link set eth0 up")
        names = f"mount --bind {hosts_file} /etc/hosts && " if hosts_file else ""
        return [
            "ip",
            "netns",
            "exec",
            namespace,
            "unshare",
            "--uts",
            "sh",
            "-c",
            f'{names}hostname {name} && exec "$@"',
            "-",
        ]

    def cut(self, name):
        """Its packets vanish, and nothing tells it so."""
        _ip(f"-n {self._switch} link set dev {name} nomaster")

    def heal(self, name):
        _ip(f"-n {self._switch} link set dev {name} master lan")

    def filter(self, name, *, inbound=(), outbound=()):
        """Gives the host a firewall with these rules of nft's, in place of any earlier one."""
        need("nft")
        chains = (
            f"chain {hook} {{ type filter hook {hook} priority 0; {'; '.join([f'{way} lo accept', *rules])}; }}"
            for hook, way, rules in (("input", "iif", inbound), ("output", "oif", outbound))
        )
        ruleset = "flush ruleset\ntable inet filter {\n" + "\n".join(chains) + "\n}\n"
        command = ["ip", "netns", "exec", f"{self._stem}-{name}", "nft", "--file", "-"]
        subprocess.run(command, input=ruleset, text=True, check=True)

    def admit_only(self, name, *ports):
        """It drops every other call that comes in."""
        admitted = [f"tcp dport {port} accept" for port in ports]
        self.filter(name, inbound=[*admitted, "tcp flags & (syn | ack) == syn drop"])

    def lose_large_packets(self, name):
        """As behind a switch whose MTU is smaller than the hosts'."""
        self.filter(name, inbound=["meta length > 1400 drop"], outbound=["meta length > 1400 drop"])

    def _namespace(self, name):
        _ip(f"netns add {self._stem}-{name}")
        self._namespaces.append(f"{self._stem}-{name}")
        _ip(f"-n {self._namespaces[-1]} link set lo up")
        return self._namespaces[-1]


class Capture:
    """Every packet on one host's link, from a packet socket there."""

    _LISTEN = """
        import socket
        link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        link.setsockopt(socket.SOL_SOCKET, 33, 1 << 26)  # SO_RCVBUFFORCE, so that none is dropped.
        link.bind(("eth0", 0))
        print("capturing", flush=True)
        with open("capture", "wb") as file:
            while b"the-last-packet" not in (packet := link.recv(1 << 18)):
                file.write(packet)
        """

    def __init__(self, lab, host, neighbour):
        self._lab, self._host, self._neighbour = lab, host, neighbour
        self._listener = lab.python(self._LISTEN, prefix=host)
        self._listener.expect("capturing")

    def finish(self):
        send = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'the-last-packet', ({self._neighbour!r}, 9))"
        self._lab.python(f"import socket; {send}", prefix=self._host).ends()
        self._listener.ends()
        return (self._lab.folder / "capture").read_bytes()
