"""Runs a function on several ranks, by starting `tracker run` as a child."""

import codecs
import contextlib
import io
import json
import locale
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tracker.launching import parcels, pickling
from tracker.launching.parcels import Kind
from tracker.launching.rank import describe_python
from tracker_proto import errors
from tracker_proto.errors import PeerFailed, TrackerLost

_T = TypeVar("_T")
_COMMAND = Path(__file__).parents[2] / "cluster_tracker.py"
_POLL_SECONDS = 0.1
_LAST_PIECES_SECONDS, _HURRIED_SECONDS = 10.0, 5.0
_READ_BYTES = 1 << 20
_SECRET_CHARS = 8192  # A longer argument is data.


def launch(
    function: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    n: int | str | None = None,
    max_restarts: int | None = None,
    job: str | None = None,
    hosts: str | Sequence[str] | None = None,
    ssh: bool | None = None,
    env: Mapping[str, object] | Sequence[str] | None = None,
    **flags: Any,
) -> list[_T]:
    """Calls `function(*args, **kwargs)` in `n` fresh processes on each host, and returns the results in rank order.

        losses = tracker.launch(train, args=(config,), n=4, max_restarts=2)

    The keywords are the flags of `tracker run`, as in `hang_timeout=300`. Bad ones raise ValueError, and so does a call
    that cannot be pickled. A failure raises PeerFailed, whose `__cause__` is the rank's exception. A job that is
    stopped raises TrackerLost, and one whose group does not form JoinTimeout. An interrupt ends the ranks.
    """
    if pickling.loading.locked():  # Each rank would start a job whose ranks do the same, without end.
        raise ValueError("launch is called by a module that the ranks import; move that call into a function or script")
    if not callable(function):
        raise ValueError(f"launch takes a function, not {type(function).__name__}; write launch(train, args=(config,))")
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise ValueError(f"args takes a tuple of arguments, not {type(args).__name__}; write args=(value,)")
    call = io.BytesIO()
    call.write(f"{json.dumps(describe_python())}\n".encode())
    classes = pickling.dump_call(pickling.FunctionCall(function, tuple(args), kwargs := dict(kwargs or {})), call)
    texts = [f"{name}={text}" for name, text in kwargs.items() if isinstance(text, str) and len(text) <= _SECRET_CHARS]
    order = {
        "keywords": {"n": n, "max_restarts": max_restarts, "job": job, "hosts": hosts, "ssh": ssh, "env": env, **flags},
        "title": f"tracker.launch({pickling.name_of(function)})",
        "line": sys.orig_argv if _is_script() else [],
        "arguments": [*sys.orig_argv, *texts],
        "caller": os.getpid(),
        "call_bytes": call.tell(),
    }
    return _unpack(_LauncherProcess(json.dumps(order, default=_plain), call).run(), classes)


def _is_script() -> bool:
    """The command line of a notebook's kernel or of a prompt would not run the job again."""
    return hasattr(sys.modules.get("__main__"), "__file__") and not hasattr(sys, "ps1")


def _plain(value: object) -> object:
    """Of a keyword's value that JSON has no form for."""
    if isinstance(value, Mapping | Iterable):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if isinstance(value, os.PathLike) or hasattr(value, "__float__"):
        return str(value)
    raise ValueError(f"A keyword of launch takes what its flag takes, such as text or a number; not {value!r}")


_Parcels = dict[tuple[Kind, int], io.BytesIO]


class _LauncherProcess:
    """It stays in the caller's process group, so that Ctrl-C also ends the jobs that other threads wait for."""

    def __init__(self, order: str, call: io.BytesIO) -> None:
        self._order = order
        self._call = call
        self._parcels: _Parcels = {}

    def run(self) -> _Parcels:
        """Returns once the launcher has gone, and so have the ranks. Raises TrackerLost if it has not said why."""
        self._socket, its_end = socket.socketpair()
        self._socket.settimeout(None)  # The program may have set a default.
        with self._socket:
            with its_end:
                process = subprocess.Popen(
                    [sys.executable, _COMMAND, "run", f"--called-through={its_end.fileno()}"],
                    pass_fds=[its_end.fileno()],
                    stdout=_destination("stdout"),
                    stderr=_destination("stderr"),
                )
            with contextlib.closing(_LauncherOutput(process)) as output:
                try:
                    exchange = threading.Thread(target=self._exchange, name="tracker-launch", daemon=True)
                    exchange.start()
                    output.show_until_exit()
                    exchange.join(_LAST_PIECES_SECONDS)
                finally:
                    self._end(process, output)
        if (Kind.OUTCOME, 0) not in self._parcels:
            status = process.returncode
            how = f"was killed by signal {-status}" if status < 0 else f"has exited with status {status}"
            raise TrackerLost(f"The job's launcher {how} before the job's end")
        return self._parcels

    def _exchange(self) -> None:
        unfinished: _Parcels = {}
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self._hang_up)  # If our memory runs out, the launcher must not wait for a reader.
            stream = stack.enter_context(self._socket.makefile("rb"))
            with contextlib.suppress(ConnectionError), self._call:  # A launcher that has gone may have said why.
                self._socket.sendall(f"{self._order}\n".encode())
                self._socket.sendall(self._call.getvalue())
            for piece in parcels.read(stream):
                if isinstance(piece, parcels.Piece):
                    unfinished.setdefault(key := (piece.kind, piece.rank), io.BytesIO()).write(piece.data)
                    if not piece.data:
                        self._parcels[key] = unfinished.pop(key)

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Closing it would not do, if a forked process holds it too.

    def _end(self, process: "subprocess.Popen[bytes]", output: "_LauncherOutput") -> None:
        """A launcher ends its job when we hang up. The ranks may save, unless a second interrupt comes."""
        try:
            self._hang_up()
            output.show_until_exit()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_HURRIED_SECONDS)
            raise
        finally:
            process.kill()  # If it is still there. Its watchdog then kills the ranks.
            process.wait()


def _destination(name: str) -> int | None:
    """The launcher writes to the process's own stream itself. A stand-in, such as a cell's, is written by us."""
    stream = getattr(sys, name)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream.flush()
    return None if stream is getattr(sys, f"__{name}__") else subprocess.PIPE


class _LauncherOutput:
    """It writes on the caller's own thread, by which a notebook knows the cell."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self._pipes = selectors.PollSelector()
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if pipe:
                decoder = codecs.getincrementaldecoder(locale.getpreferredencoding(False))("replace")
                self._pipes.register(pipe, selectors.EVENT_READ, (stream, decoder))

    def show_until_exit(self) -> None:
        """What the job leaves running may keep the pipes open."""
        while self._pipes.get_map() and self._process.poll() is None:
            self._show(_POLL_SECONDS)
        self._process.wait()
        self._show(0)

    def close(self) -> None:
        for pipe in filter(None, (self._process.stdout, self._process.stderr)):
            pipe.close()

    def _show(self, seconds: float) -> None:
        for pipe, _ in self._pipes.select(seconds):
            stream, decoder = pipe.data
            if not (data := os.read(pipe.fd, _READ_BYTES)):
                self._pipes.unregister(pipe.fd)
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The kept log has the lines.
                stream.write(decoder.decode(data))
                stream.flush()


def _unpack(received: _Parcels, classes: Sequence[type]) -> list[Any]:
    def load(kind: Kind, rank: int) -> Any:
        with received.pop((kind, rank)) as parcel:
            parcel.seek(0)
            return pickling.load_result(parcel, classes)

    def raised_by(rank: int) -> BaseException | None:
        with contextlib.suppress(Exception):  # Its class may be in a module that only the rank has.
            return error if isinstance(error := load(Kind.RAISED, rank), BaseException) else None
        return None

    outcome = json.loads(received[Kind.OUTCOME, 0].getvalue())
    if told := outcome.get("error"):
        error = getattr(errors, told["type"], ValueError)(told["message"])
        vars(error).update(told["attributes"])
        raise error from raised_by(error.rank) if isinstance(error, PeerFailed) else None
    results = []
    for rank, host in enumerate(outcome["hosts"]):
        if (Kind.RETURNED, rank) not in received:
            trouble = raised_by(rank)
            raise _without_result(rank, host, _why_not_returned(trouble)) from trouble
        try:
            results.append(load(Kind.RETURNED, rank))
        except Exception as trouble:
            raise _without_result(rank, host, f"its result cannot be unpickled here: {trouble!r}") from trouble
    return results


def _why_not_returned(trouble: BaseException | None) -> str:
    if isinstance(trouble, OSError):
        return f"its result cannot be written to a temporary file ({trouble.strerror}); set TMPDIR to a larger folder"
    if trouble:
        return f"it cannot pickle its {trouble}. Return plain data"
    return "no result has come from it. It has exited from within the function, or its ssh was cut"


def _without_result(rank: int, host: str, cause: str) -> PeerFailed:
    return PeerFailed(f"Rank {rank} on {host} has finished, but {cause}", rank, host, cause, kind="exit")
