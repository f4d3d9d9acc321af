"""The journal as one SQLite file on a local disk."""

import contextlib
import fcntl
import os
import pathlib
import shutil
import sqlite3
import struct
import tempfile
import threading
import zlib

from tracker.state import migrate
from tracker.state.journal import FORMAT, JournalLost, Writes, writes_between
from worker._common.output import write_bytes

_APPLICATION_ID = int.from_bytes(b"CTrk", "big")
_HEADER = struct.Struct(">16s44xI4xI")  # SQLite's magic, user_version and application_id.
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB NOT NULL, crc INTEGER NOT NULL);
"""


class SqliteJournal:
    shared = False

    def __init__(self, path: str) -> None:
        # SQLite keeps its write-ahead log beside the file that a link leads to.
        self.name = self._path = os.path.realpath(os.path.expanduser(path))
        self.how_to_reset = f"delete {self._path}"
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._database: sqlite3.Connection | None = None
        self._lost = "it is not open"
        self._upgrade: Writes | None = None  # What the next commit must also store, if the file is of an older format.

    def lead(self) -> dict[str, bytes]:
        try:
            self._claim()
            stored, version = self._read_copy()
            records = migrate.upgrade(stored, version)
            self._upgrade = writes_between(stored, records) if version < FORMAT else None
            os.chmod(self._path, 0o600)
            self._database = sqlite3.connect(self._path, check_same_thread=False)
            self._resources.callback(self._database.close)
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        except (OSError, sqlite3.Error, ValueError) as error:
            self.close()
            why = f"cannot be opened ({error.strerror}); choose another path" if isinstance(error, OSError) else error
            if type(error) is sqlite3.DatabaseError:
                why = f"is damaged ({error}); to start afresh, delete it"
            elif isinstance(error, sqlite3.Error):  # A lock, a full disk or the like: the journal may be sound.
                why = f"cannot be used ({error}); mend that, and try again"
            raise ValueError(f"The journal {self._path} {why}") from None
        self._lost = ""
        return records

    def announce(self, text: str) -> None:
        """Nobody stands by for a file."""

    def leader(self) -> str | None:
        return None

    def check(self) -> None:
        if self._lost:
            raise JournalLost(f"Cannot write the journal {self._path}: {self._lost}")

    def commit(self, changes: Writes) -> None:
        with self._lock:
            self.check()
            assert self._database is not None
            upgrade, self._upgrade = self._upgrade, None
            encoded = [(key.encode(), value) for key, value in ((upgrade or {}) | changes).items()]
            try:
                with self._database as database:
                    database.executemany("DELETE FROM records WHERE key = ?", [(k,) for k, v in encoded if v is None])
                    rows = [(key, value, _crc(key, value)) for key, value in encoded if value is not None]
                    database.executemany("REPLACE INTO records VALUES (?, ?, ?)", rows)
                    if upgrade is not None:
                        database.execute(f"PRAGMA user_version = {FORMAT}")
                if upgrade is not None:  # Earlier releases look for the format in the file's header alone.
                    database.execute("PRAGMA wal_checkpoint")
            except sqlite3.Error as error:
                self._lost = f"{error}. Mend that, and start the tracker again to resume the job"
                self.check()

    def close(self) -> None:
        with self._lock:
            self._lost = self._lost or "it is closed"
            self._resources.close()

    def _take_lock(self) -> None:
        """On a file of its own: on macOS and NFS, a lock on the database would get in the way of SQLite's."""
        path = f"{self._path}-lock"
        while True:
            with contextlib.ExitStack() as attempt:
                fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                attempt.callback(os.close, fd)
                _lock(fd, fcntl.LOCK_EX)
                if os.fstat(fd).st_nlink:  # Otherwise its last holder has just removed it.
                    attempt.callback(pathlib.Path(path).unlink, missing_ok=True)
                    self._resources.push(attempt.pop_all())
                    return

    def _claim(self) -> None:
        """Checks that the file is ours and free, before SQLite has a chance to change it."""
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise ValueError("is not a regular file; choose another path")
        self._take_lock()
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
            _lock(file.fileno(), fcntl.LOCK_SH)  # A tracker of b01de22 that still runs has locked the database itself.
            self._check_header(file.fileno())

    def _check_header(self, fd: int) -> None:
        if os.fstat(fd).st_size == 0:
            for suffix in ("-wal", "-shm"):  # Left by a journal that was deleted to start afresh.
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._path + suffix)
            write_bytes(fd, _empty_database())  # In one write, so that no crash leaves a file that seems foreign.
            os.fsync(fd)
        magic, version, application = _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size))
        if (magic, application) != (b"SQLite format 3\0", _APPLICATION_ID):
            raise ValueError("is not a tracker's journal, or is damaged; choose another path")
        migrate.refuse_newer(version)

    def _read_copy(self) -> tuple[dict[str, bytes], int]:
        """With the format. Even reading makes SQLite recover and checkpoint, and a refused journal must not change."""
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copyfile(self._path, os.path.join(folder, "journal"))
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{self._path}-wal", f"{copy}-wal")
            with contextlib.closing(sqlite3.connect(copy)) as database:
                (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
                (version,) = database.execute("PRAGMA user_version").fetchone()
                rows = database.execute("SELECT CAST(key AS BLOB), CAST(value AS BLOB), crc FROM records").fetchall()
        if verdict != "ok" or any(crc != _crc(key, value) for key, value, crc in rows):
            raise sqlite3.DatabaseError("a checksum or its structure is wrong")
        return {key.decode(): value for key, value, _ in rows}, version


def _lock(fd: int, kind: int) -> None:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError("is in use by another tracker; stop that one, or choose another path") from None


def _crc(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _empty_database() -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        with contextlib.closing(sqlite3.connect(file.name)) as database:
            database.executescript(f"PRAGMA page_size = 1024; PRAGMA synchronous = OFF; {_SCHEMA}")
        return file.read()
