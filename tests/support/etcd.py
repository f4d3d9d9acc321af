"""A real etcd cluster on loopback."""

import uuid

from support.lab import free_port
from support.network import need


class Etcd:
    def __init__(self, lab, size=3, tls=None, host="127.0.0.1", **options):
        need("etcd")
        self.ports, peers = [free_port() for _ in range(size)], [f"http://127.0.0.1:{free_port()}" for _ in range(size)]
        cluster = ",".join(f"m{n}={peer}" for n, peer in enumerate(peers))
        self.members = []
        for n, (port, peer) in enumerate(zip(self.ports, peers, strict=True)):
            url = f"{'https' if tls else 'http'}://{host}:{port}"
            flags = {
                "name": f"m{n}",
                "data-dir": f"etcd{n}",
                "initial-cluster": cluster,
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                **(tls or {}),
            }
            self.members.append(lab.start("etcd", *(f"--{flag}={value}" for flag, value in flags.items()), **options))
        for member in self.members:
            member.expect("serving (insecure )?client")
        self.url = f"etcd://{','.join(f'{host}:{port}' for port in self.ports)}/{uuid.uuid4().hex}"
