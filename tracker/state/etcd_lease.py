"""One term as the leader in etcd: a key that lives as long as its lease, and writes that are fenced by it."""

import contextlib
import time

import tenacity

from tracker.state.etcd_client import EtcdClient, EtcdRefused, Json, encode
from tracker.state.journal import JournalLost
from worker._common.threads import Background

_LEASE_SECONDS = 5
_REFRESH_SECONDS, _REFRESH_PAUSE = 0.7, 0.3


class Lease:
    def __init__(self, etcd: EtcdClient) -> None:
        self.key = f"{etcd.prefix}leader"
        self._etcd = etcd
        self._id = self._fence = ""
        self._sure_until = 0.0
        self._lost = ""

    def claim(self) -> bool:
        if self._etcd.get(self.key) is not None:
            return False
        asked_at = time.monotonic()
        self._id = self._etcd.post("/lease/grant", {"TTL": _LEASE_SECONDS})["ID"]
        reply = self._if_created_at("0", {"request_put": {"key": encode(self.key), "lease": self._id}})
        if reply.get("succeeded"):
            self._fence, self._sure_until = reply["header"]["revision"], asked_at + _LEASE_SECONDS
            Background("lease", self._refresh, self.lose).start()
        return bool(self._fence)

    def announce(self, text: str) -> None:
        self.put(self.key, text, lease=self._id)

    def check(self) -> None:
        # etcd counts the lease from a later instant than we do, so we stop before anyone else can start.
        if self._lost or time.monotonic() >= self._sure_until:
            raise JournalLost(self._lost or "this tracker's lease in etcd has run out")

    def put(self, key: str, value: str | bytes, **fields: str) -> None:
        self.write({"request_put": {"key": encode(key), "value": encode(value), **fields}})

    def write(self, operation: Json) -> None:
        retrying = tenacity.Retrying(
            # A full etcd keeps a lease alive, yet takes no write.
            stop=lambda state: time.monotonic() >= min(self._sure_until, state.start_time + 2 * _LEASE_SECONDS),
            retry=tenacity.retry_if_exception_type(JournalLost),
            wait=tenacity.wait_fixed(0.1),
            reraise=True,
        )
        self.check()
        try:
            if not retrying(self._if_created_at, self._fence, operation).get("succeeded"):
                self.lose("another tracker has taken the lead")
        except (JournalLost, EtcdRefused) as error:
            self.lose(error)
        if self._lost:
            raise JournalLost(self._lost)

    def lose(self, why: object) -> None:
        self._lost = self._lost or str(why) or repr(why)

    def revoke(self) -> None:
        self.lose("this tracker has given up its lease in etcd")
        if id_ := self._id:
            self._id = ""
            with contextlib.suppress(JournalLost, EtcdRefused):
                self._etcd.post("/lease/revoke", {"ID": id_}, _REFRESH_SECONDS)

    def _refresh(self) -> None:
        while not self._lost and (asked_at := time.monotonic()) < self._sure_until:
            with contextlib.suppress(JournalLost):
                reply = self._etcd.post("/lease/keepalive", {"ID": self._id}, _REFRESH_SECONDS)
                if time.monotonic() < self._sure_until:  # Once in doubt, a term stays over.
                    self._sure_until = asked_at + int(reply.get("result", {}).get("TTL", 0))
            time.sleep(_REFRESH_PAUSE)

    def _if_created_at(self, revision: str, operation: Json) -> Json:
        condition = {"key": encode(self.key), "target": "CREATE", "result": "EQUAL", "create_revision": revision}
        return self._etcd.post("/kv/txn", {"compare": [condition], "success": [operation]})
