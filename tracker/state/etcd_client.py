"""Calls to an etcd cluster, through whichever member answers."""

import base64
import urllib.parse
from typing import Any

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from tracker.state.journal import JournalLost
from tracker_proto.addresses import parse_addresses
from worker._tls import read_pem

Json = dict[str, Any]
_FORM = "etcd://HOST:PORT[,HOST:PORT]/PREFIX, with ?ca=FILE[&cert=FILE&key=FILE] for TLS"


def encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def key_range(prefix: str) -> Json:
    """All keys under `prefix`, which ends in a slash."""
    return {"key": encode(prefix), "range_end": encode(f"{prefix[:-1]}0")}


class EtcdClient:
    def __init__(self, url: str, timeout: float) -> None:
        scheme, _, rest = url.strip().partition("://")
        hosts, _, rest = rest.partition("/")
        path, _, query = rest.partition("?")
        tls = dict(urllib.parse.parse_qsl(query))
        members = parse_addresses(hosts, 2379)
        if scheme.lower() != "etcd" or not members or not path.strip("/") or tls.keys() - {"ca", "cert", "key"}:
            raise ValueError(f"--state takes a file, or {_FORM}; not {url!r}")
        if ("cert" in tls) != ("key" in tls):
            raise ValueError("--state needs both cert= and key=, or neither")
        for name, file in tls.items():
            read_pem(file, f"--state's {name}")
        self.prefix = f"/{path.strip('/')}/"
        self.hosts = hosts
        self._members = []
        for host, port in members:
            protocol = "https" if tls else "http"
            files = {"ca_cert": tls.get("ca"), "cert_cert": tls.get("cert"), "cert_key": tls.get("key")}
            member = Etcd3Client(host, port, protocol, timeout=timeout, api_path="/v3/", **files)
            member.session.trust_env = False  # No proxy.
            self._members.append(member)

    def post(self, path: str, body: Json) -> Json:
        """Tries each member once, so a request must be safe to repeat."""
        for member in list(self._members):
            try:
                reply: Json = member.post(member.get_url(path), json=body)
                if "error" not in reply:
                    return reply
                why = str(reply["error"])
            except (Etcd3Exception, requests.RequestException) as error:
                why = str(getattr(error, "detail_text", None) or error).rpartition("Caused by ")[2]
            self._members = [*(other for other in self._members if other is not member), member]
        raise JournalLost(f"etcd at {self.hosts} does not answer: {why[:300]}")
