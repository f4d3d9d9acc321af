"""The journal in etcd, where one of several trackers leads.

    PREFIX/format              the format's version
    PREFIX/leader              exists for as long as the leader's lease does, and may hold its address file
    PREFIX/log/COMMIT/PART-OF  one compressed commit, in parts that fit etcd's limit on a request

Every write is conditional on the revision at which this tracker created the leader key. A commit counts once all its
parts are there. Now and then a thread copies the whole state into new commits, and deletes all earlier ones.
"""

import base64
import itertools
import threading
import zlib
from collections.abc import Iterator
from functools import partial

from google.protobuf.message import DecodeError

from tracker.state import migrate
from tracker.state.etcd_client import EtcdClient, EtcdRefused, encode, key_range
from tracker.state.etcd_lease import Lease
from tracker.state.journal import FORMAT, Writes, writes_between
from tracker_proto.v1.journal_pb2 import Commit
from worker._common.threads import Background

_PART_BYTES = 512 * 1024
_PARTS_PER_PAGE = 16
_PAGE_SECONDS = 10.0
_SLACK_BYTES = 4 * 1024 * 1024
_ENTRY_OVERHEAD = 4096


class EtcdJournal:
    shared = True

    def __init__(self, url: str) -> None:
        self._etcd = EtcdClient(url)
        self._prefix = self._etcd.prefix
        self._format_key = f"{self._prefix}format"
        self.name = f"etcd://{self._etcd.hosts}{self._prefix}"
        self.how_to_reset = f"choose another prefix, or run `etcdctl del --prefix {self._prefix}`"
        self._lock = threading.Lock()
        self._lease = Lease(self._etcd)
        self._compactor: Background | None = None
        self._records: dict[str, bytes] = {}
        self._upgrade: Writes | None = None  # What the next commit must also store, if etcd holds an older format.
        self._number = self._bytes_since_copy = self._copy_bytes = 0

    def lead(self) -> dict[str, bytes] | None:
        self.close()
        self._read_format()  # An unfit prefix gets no leader key.
        with self._lock:
            self._lease = lease = Lease(self._etcd)
            if not lease.claim():
                return None
            if (version := self._read_format()) is None:  # The last leader may have changed it just now.
                lease.put(self._format_key, str(FORMAT))
                version = FORMAT
            self._load()
            records = migrate.upgrade(self._records, version)
            self._upgrade = writes_between(self._records, records) if version < FORMAT else None
            return records

    def announce(self, text: str) -> None:
        self._lease.announce(text)

    def leader(self) -> str | None:
        announced = self._etcd.get(self._lease.key)
        return None if announced is None else announced.decode(errors="replace")

    def check(self) -> None:
        self._lease.check()

    def commit(self, changes: Writes) -> None:
        lease = self._lease
        with self._lock:
            lease.check()
            changes = (self._upgrade or {}) | changes
            commit = Commit(
                put={key: value for key, value in changes.items() if value is not None},
                erase=[key for key, value in changes.items() if value is None],
            )
            self._apply(commit)
            self._number += 1
            self._bytes_since_copy += self._append(lease, self._number, commit)
            if self._upgrade is not None:
                lease.put(self._format_key, str(FORMAT))
                self._upgrade = None
            is_due = self._bytes_since_copy > 2 * self._copy_bytes + _SLACK_BYTES
            if is_due and not (self._compactor and self._compactor.is_alive()):
                # The copy's numbers are set aside now, so every later commit overrides it, whenever it is written.
                compact = partial(self._compact, lease, self._number + 1, dict(self._records))
                self._number, self._bytes_since_copy = self._number + len(self._records), 0
                self._compactor = Background("compactor", compact, lease.lose)
                self._compactor.try_start()

    def close(self) -> None:
        self._lease.revoke()

    def _compact(self, lease: Lease, first: int, records: dict[str, bytes]) -> None:
        """Safe to stop at any point: until the last step, it only repeats what earlier commits say."""
        self._copy_bytes = sum(self._append(lease, *numbered) for numbered in enumerate(_in_pieces(records), first))
        earlier = {"key": encode(f"{self._prefix}log/"), "range_end": encode(self._commit_key(first))}
        lease.write({"request_delete_range": earlier})

    def _commit_key(self, number: int) -> str:
        return f"{self._prefix}log/{number:016}/"

    def _append(self, lease: Lease, number: int, commit: Commit) -> int:
        data = zlib.compress(commit.SerializeToString(), 1)
        starts = range(0, len(data), _PART_BYTES)
        for index, start in enumerate(starts):
            lease.put(f"{self._commit_key(number)}{index:06}-{len(starts)}", data[start : start + _PART_BYTES])
        return len(data) + _ENTRY_OVERHEAD

    def _apply(self, commit: Commit) -> None:
        self._records.update(commit.put)
        for key in commit.erase:
            self._records.pop(key, None)

    def _read_format(self) -> int | None:
        """None for a journal that is new. Raises ValueError if it is unfit."""
        if (version := self._etcd.get(self._format_key)) is None:
            some = self._etcd.post("/kv/range", {**key_range(self._prefix), "limit": 3, "keys_only": True})
            keys = {entry["key"] for entry in some.get("kvs", ())}
            if keys <= {encode(self._lease.key)} or encode(self._format_key) in keys:
                return None
        if version is None or not version.isdigit():
            raise ValueError(f"The etcd prefix {self._prefix} holds keys that are not a tracker's; choose another")
        try:
            migrate.refuse_newer(int(version))
        except ValueError as error:
            raise ValueError(f"The journal in etcd {error}") from None
        return int(version)

    def _load(self) -> None:
        self._records, self._number, self._bytes_since_copy, self._copy_bytes = {}, 0, 0, 0
        try:
            for number, entries in itertools.groupby(self._entries(), lambda entry: int(entry[0].split("/")[-2])):
                keys, parts = zip(*entries, strict=True)
                self._number = number
                # Otherwise its writer died, and acknowledged nothing.
                if len(parts) == int(keys[0].rpartition("-")[2]):
                    commit = Commit.FromString(zlib.decompress(b"".join(parts)))
                    migrate.upgrade_commit(commit, self._records)
                    self._apply(commit)
                    self._bytes_since_copy += sum(map(len, parts)) + _ENTRY_OVERHEAD
        except EtcdRefused:
            raise
        except (ValueError, zlib.error, DecodeError) as error:
            raise ValueError(
                f"The journal in etcd is damaged ({error}); to start afresh, {self.how_to_reset}"
            ) from None

    def _entries(self) -> Iterator[tuple[str, bytes]]:
        request = {**key_range(f"{self._prefix}log/"), "limit": _PARTS_PER_PAGE}
        while entries := self._etcd.post("/kv/range", request, _PAGE_SECONDS).get("kvs"):
            for entry in entries:
                yield base64.b64decode(entry["key"]).decode(), base64.b64decode(entry.get("value", ""))
            request["key"] = encode(base64.b64decode(entries[-1]["key"]) + b"\0")


def _in_pieces(records: dict[str, bytes]) -> Iterator[Commit]:
    piece, size = Commit(), 0
    for key, value in records.items():
        piece.put[key] = value
        if (size := size + len(key) + len(value)) >= _PART_BYTES:
            yield piece
            piece, size = Commit(), 0
    if piece.put:
        yield piece
