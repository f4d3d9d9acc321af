"""Calls to an etcd cluster's JSON gateway, through whichever member answers."""

import base64
import re
import urllib.parse
from typing import Any

import requests

from tracker.state.journal import JournalLost
from tracker_proto.addresses import Address, parse_addresses
from worker._common.files import read_pem
from worker._common.settings import settings

Json = dict[str, Any]
_FORM = "etcd://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT]/PREFIX, with ?ca=FILE[&cert=FILE&key=FILE] for TLS"
_URL = re.compile(r"etcd://(?:(?P<login>[^/]*)@)?(?P<hosts>[^/@]+)/(?P<path>[^?]*)(?:\?(?P<query>.*))?", re.IGNORECASE)
CALL_SECONDS = 1.5
_LOGIN_SECONDS = 10.0  # etcd hashes the password, slowly on purpose.
# The gateway also gives a 4xx for these, which pass.
_PASSING_STATUSES = (408, 429, 499)
_PASSING_ERRORS = ("lease not found", "not capable", "revision of auth store is old")


def encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def key_range(prefix: str) -> Json:
    """All keys under `prefix`, which ends in a slash."""
    return {"key": encode(prefix), "range_end": encode(f"{prefix[:-1]}0")}


class EtcdRefused(ValueError):
    """etcd answers, and will go on refusing until something is configured differently."""


class EtcdClient:
    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url.strip())
        tls = dict(urllib.parse.parse_qsl(parts["query"] or "")) if parts else {}
        # An @ in the path may be the end of a password that holds a slash, so no part of such a URL is ever shown.
        shown = repr(url) if "@" not in url else "this (in a password, write / as %2F)"
        if not parts or not parts["path"].strip("/") or tls.keys() - {"ca", "cert", "key"}:
            raise ValueError(f"--state takes a file, or {_FORM}; not {shown}")
        try:
            self._members = parse_addresses(parts["hosts"], 2379)
        except ValueError as error:
            raise ValueError(f"--state takes a file, or {_FORM}; not {shown}" if "@" in url else error) from None
        if not self._members or ("cert" in tls) != ("key" in tls):
            raise ValueError("--state needs a host, and both cert= and key= or neither")
        for name, file in tls.items():
            read_pem(file, f"--state's {name}")
        self.prefix = f"/{parts['path'].strip('/')}/"
        self.hosts = parts["hosts"]
        user, _, password = (parts["login"] or "").partition(":")
        self._user = urllib.parse.unquote(user)
        self._password = urllib.parse.unquote(password) or settings.etcd_password or ""
        self._token = ""
        self._scheme = "https" if tls else "http"
        self._http = requests.Session()  # Each thread's request gets a connection of its own.
        self._http.trust_env = False  # No proxy.
        self._http.verify = tls.get("ca", True)
        self._http.cert = (tls["cert"], tls["key"]) if "cert" in tls else None

    def get(self, key: str) -> bytes | None:
        found = self.post("/kv/range", {"key": encode(key)}).get("kvs")
        return base64.b64decode(found[0].get("value", "")) if found else None

    def post(self, path: str, body: Json, timeout: float = CALL_SECONDS) -> Json:
        """Tries each member once, so a request must be safe to repeat. Raises JournalLost or EtcdRefused."""
        refusal, why = None, ""
        for member in list(self._members):
            try:
                return self._post_logged_in(member, path, body, timeout)
            except EtcdRefused as error:
                refusal = error
            except (JournalLost, requests.RequestException) as error:
                why = str(error).rpartition("Caused by ")[2]
            self._members = [*(other for other in self._members if other != member), member]
        raise refusal if refusal and not why else JournalLost(f"etcd at {self.hosts} does not answer: {why[:300]}")

    def _post_logged_in(self, member: Address, path: str, body: Json, timeout: float) -> Json:
        if self._token or not self._user:
            response = self._send(member, path, body, timeout, self._token)
            if not (self._user and (response.status_code == 401 or "auth store is old" in response.text[:500])):
                return self._read(member, response)
        login = {"name": self._user, "password": self._password}  # Our token has expired, or we have none yet.
        self._token = self._read(member, self._send(member, "/auth/authenticate", login, _LOGIN_SECONDS, ""))["token"]
        return self._read(member, self._send(member, path, body, timeout, self._token))

    def _send(self, member: Address, path: str, body: Json, timeout: float, token: str) -> requests.Response:
        url, headers = f"{self._scheme}://{member}/v3{path}", {"Authorization": token} if token else {}
        return self._http.post(url, json=body, headers=headers, timeout=timeout, allow_redirects=False)

    def _read(self, member: Address, response: requests.Response) -> Json:
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if response.status_code == 200 and isinstance(reply, dict) and "error" not in reply:
            return reply
        why = str(reply.get("message") or reply.get("error")) if isinstance(reply, dict) else _plain_words(response)
        passes = response.status_code in _PASSING_STATUSES or any(words in why for words in _PASSING_ERRORS)
        if passes or not 300 <= response.status_code < 500:
            raise JournalLost(why)
        fix = "check that this is the client port of etcd 3.4 or later, and whether it uses TLS"
        if "CommonName" in why:
            fix = "with authentication on, use a client certificate that has no common name, and give etcd://USER@…"
        elif re.search("auth|user|permission", why):
            fix = f"give etcd://USER@… and TRACKER_ETCD_PASSWORD, for a user who may read and write {self.prefix}"
        raise EtcdRefused(f"etcd at {member} refuses with HTTP {response.status_code} ({why[:200]}); {fix}")


def _plain_words(response: requests.Response) -> str:
    """etcd explains in plain text what it refuses before its gateway has seen it. A page of HTML is not etcd's."""
    is_page = "html" in response.headers.get("Content-Type", "")
    return ("" if is_page else " ".join(response.text[:500].split())) or response.reason
