"""The journal in etcd, where one of several trackers leads.

    PREFIX/format              the format's version
    PREFIX/leader              exists for as long as the leader's lease does
    PREFIX/log/COMMIT/PART-OF  one compressed commit, in parts that fit etcd's limit on a request

Every write is conditional on the revision at which this tracker created the leader key. A commit counts once all its
parts are there. Now and then a commit of the whole state replaces all earlier ones.
"""

import base64
import contextlib
import itertools
import threading
import time
import zlib
from collections.abc import Iterator

import tenacity
from google.protobuf.message import DecodeError

from tracker.core.context import Changes
from tracker.state.etcd_client import EtcdClient, Json, encode, key_range
from tracker.state.journal import FORMAT, JournalLost
from tracker_proto.v1.journal_pb2 import Commit

_LEASE_SECONDS = 5
_PART_BYTES = 512 * 1024
_SLACK_BYTES = 4 * 1024 * 1024
_ENTRY_OVERHEAD = 1024


class EtcdJournal:
    shared = True

    def __init__(self, url: str) -> None:
        self._etcd = EtcdClient(url, timeout=1.5)
        self._keeper = EtcdClient(url, timeout=0.7)  # Its own connections, so that no commit delays the lease.
        self._prefix = self._etcd.prefix
        self._leader_key = encode(f"{self._prefix}leader")
        self.how_to_reset = f"choose another prefix, or run `etcdctl del --prefix {self._prefix}`"
        self._lock = threading.Lock()
        self._lease = self._fence = ""
        self._sure_until = 0.0
        self._records: dict[str, bytes] = {}
        self._number = self._since_whole = self._whole_bytes = 0

    def lead(self) -> dict[str, bytes] | None:
        self.close()
        self._check_format()
        if self._etcd.post("/kv/range", {"key": self._leader_key}).get("kvs"):
            return None
        asked_at = time.monotonic()
        self._lease = self._etcd.post("/lease/grant", {"TTL": _LEASE_SECONDS})["ID"]
        claim = [{"request_put": {"key": self._leader_key, "lease": self._lease}}]
        reply = self._etcd.post("/kv/txn", {"compare": [self._created_at("0")], "success": claim})
        if not reply.get("succeeded"):
            return None
        self._fence, self._sure_until = reply["header"]["revision"], asked_at + _LEASE_SECONDS
        threading.Thread(target=self._keep_lease, args=(self._lease,), name="tracker-lease", daemon=True).start()
        with self._lock:
            self._load()
            self._write({"request_put": {"key": encode(f"{self._prefix}format"), "value": encode(str(FORMAT))}})
            return dict(self._records)

    def check(self) -> None:
        # etcd counts the lease from a later instant than we do, so we stop before anyone else can start.
        if time.monotonic() >= self._sure_until:
            raise JournalLost("this tracker's lease in etcd has run out")

    def commit(self, changes: Changes) -> None:
        commit = Commit(
            put={key: value for key, value in changes.items() if value is not None},
            erase=[key for key, value in changes.items() if value is None],
        )
        with self._lock:
            self._apply(commit)
            if self._since_whole < 2 * self._whole_bytes + _SLACK_BYTES:
                self._since_whole += self._append(commit)
                return
            self._whole_bytes, self._since_whole = self._append(Commit(put=self._records, whole=True)), 0
            earlier = {"key": encode(f"{self._prefix}log/"), "range_end": encode(self._commit_key(self._number))}
            self._write({"request_delete_range": earlier})

    def close(self) -> None:
        lease, self._lease, self._sure_until = self._lease, "", 0
        if lease:
            with contextlib.suppress(JournalLost):
                self._keeper.post("/lease/revoke", {"ID": lease})

    def _keep_lease(self, lease: str) -> None:
        while self._lease == lease and (asked_at := time.monotonic()) < self._sure_until:
            with contextlib.suppress(JournalLost):
                left = int(self._keeper.post("/lease/keepalive", {"ID": lease}).get("result", {}).get("TTL", 0))
                if self._lease == lease and time.monotonic() < self._sure_until:
                    self._sure_until = asked_at + left
            time.sleep(0.3)

    def _created_at(self, revision: str) -> Json:
        return {"key": self._leader_key, "target": "CREATE", "result": "EQUAL", "create_revision": revision}

    def _write(self, operation: Json) -> None:
        patient = tenacity.Retrying(
            # A full etcd keeps a lease alive, yet takes no write.
            stop=lambda state: time.monotonic() >= min(self._sure_until, state.start_time + 2 * _LEASE_SECONDS),
            retry=tenacity.retry_if_exception_type(JournalLost),
            wait=tenacity.wait_fixed(0.1),
            reraise=True,
        )
        self.check()
        try:
            reply = patient(
                self._etcd.post, "/kv/txn", {"compare": [self._created_at(self._fence)], "success": [operation]}
            )
            if not reply.get("succeeded"):
                raise JournalLost("another tracker has taken the lead")
        except JournalLost:
            self._sure_until = 0
            raise

    def _commit_key(self, number: int) -> str:
        return f"{self._prefix}log/{number:016}/"

    def _append(self, commit: Commit) -> int:
        self._number += 1
        data = zlib.compress(commit.SerializeToString(), 1)
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            key = f"{self._commit_key(self._number)}{index:06}-{len(starts)}"
            self._write({"request_put": {"key": encode(key), "value": encode(data[start : start + _PART_BYTES])}})
        return len(data) + _ENTRY_OVERHEAD

    def _apply(self, commit: Commit) -> None:
        if commit.whole:
            self._records.clear()
        self._records.update(commit.put)
        for key in commit.erase:
            self._records.pop(key, None)

    def _check_format(self) -> None:
        found = self._etcd.post("/kv/range", {"key": encode(f"{self._prefix}format")}).get("kvs")
        version = base64.b64decode(found[0].get("value", "")) if found else None
        if version is None:
            some = self._etcd.post("/kv/range", {**key_range(self._prefix), "limit": 3, "keys_only": True})
            keys = {entry["key"] for entry in some.get("kvs", ())}
            if keys <= {self._leader_key} or encode(f"{self._prefix}format") in keys:
                return
        if version is None or not version.isdigit():
            raise ValueError(f"The etcd prefix {self._prefix} holds keys that are not a tracker's; choose another")
        if int(version) > FORMAT:
            raise ValueError(
                f"The journal in etcd has format {int(version)}, which is newer than this tracker's {FORMAT}; "
                "upgrade the tracker"
            )

    def _load(self) -> None:
        self._records, self._number, self._since_whole, self._whole_bytes = {}, 0, 0, 0
        try:
            for number, entries in itertools.groupby(self._entries(), lambda entry: int(entry[0].split("/")[-2])):
                keys, parts = zip(*entries, strict=True)
                self._number = number
                if len(parts) == int(
                    keys[0].rpartition("-")[2]
                ):  # Otherwise its writer died, and acknowledged nothing.
                    self._apply(Commit.FromString(zlib.decompress(b"".join(parts))))
                    self._since_whole += sum(map(len, parts)) + _ENTRY_OVERHEAD
        except (ValueError, zlib.error, DecodeError) as error:
            raise ValueError(
                f"The journal in etcd is damaged ({error}); to start afresh, {self.how_to_reset}"
            ) from None

    def _entries(self) -> Iterator[tuple[str, bytes]]:
        request = {**key_range(f"{self._prefix}log/"), "limit": 64}
        while entries := self._etcd.post("/kv/range", request).get("kvs"):
            for entry in entries:
                yield base64.b64decode(entry["key"]).decode(), base64.b64decode(entry.get("value", ""))
            request["key"] = encode(base64.b64decode(entries[-1]["key"]) + b"\0")
