"""What this host says of itself, for the tracker to compare with the others. Of a file, only a digest travels.

These functions read the disk and the driver, so they run on a thread.
"""

import codecs
import contextlib
import functools
import glob
import hashlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tracker.agent.checks.interfaces import with_nccl_files
from tracker_proto import limits
from tracker_proto.v1.preflight_pb2 import Fact, Facts
from worker._common import secrets
from worker._common.files import read_or_empty
from worker._common.text import encodable

_SCRIPTS = (".py", ".sh")
_WRITTEN_BY_HAND = (*_SCRIPTS, ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin")
_CONFIGURATION = (*_WRITTEN_BY_HAND, ".yaml", ".yml", ".json")  # Programs write these three too.
_LOGS = (".log", ".out", ".err", ".pid")
# These are looked for among the words of an option's name.
_OUTPUTS = {"o", "out", "output", "outfile", "log", "logfile", "save", "result", "results", "metrics", "report"}
_CONFIGURES = {"c", "cfg", "conf", "config", "configs", "configuration", "deepspeed"}
_IDENTITIES = {"cert"}
_PLACES = {"rank", "node", "host", "machine", "id", "idx", "index", "shard", "port", "seed", "local", "master", "role"}
_SHARES = {"start", "begin", "end", "stop", "offset", "part", "partition", "slice", "nr"}
_MOMENTS = {"pid", "timestamp", "stamp", "date", "name"}
_HARDWARE = {
    *("gpu", "gpus", "ngpu", "ngpus", "device", "devices", "cpu", "cpus", "ncpus", "cores", "mem", "memory"),
    *("worker", "workers", "threads", "nthread", "nthreads", "proc", "procs", "nproc", "nprocs", "j", "jobs"),
}
_NUMBER = re.compile(r"-?(\d{1,9}\.?\d{0,12}|\.\d{1,12})(e[-+]?\d{1,2})?", re.IGNORECASE)
_MUST_AGREE = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_IB_DISABLE", "NCCL_SOCKET_FAMILY", "NCCL_BUFFSIZE", "NCCL_NTHREADS"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_CROSS_NIC", "NCCL_COLLNET_ENABLE", "NCCL_NVLS_ENABLE"),
)
_DRIVER = "/proc/driver/nvidia"

Module = tuple[str, str, str]
"""As the probe reports it: its name, its file, and its `__version__` if it has one."""


def before_start(command: Sequence[str], role: str, environment: Mapping[str, str]) -> Facts:
    variables = with_nccl_files(environment)
    facts = [*_of_command(command), *_of_gpus()]
    facts += [_fact(Fact.VARIABLE, name, variables.get(name, "").strip().upper() or "unset") for name in _MUST_AGREE]
    if os.path.realpath(shutil.which(command[0]) or "") == os.path.realpath(sys.executable):
        facts.append(_fact(Fact.PYTHON, "", sys.version.split()[0]))
    return _facts(command, role, facts)


def if_read(command: Sequence[str], role: str) -> dict[str, Facts]:
    """By path, the files on the command line that may be outputs. Each is to be stated only once it has been read."""
    unsure = [(option, value) for option, value in _arguments_of(command) if not _is_input(option, value)]
    facts = {value: fact for option, value in unsure if (fact := _of_argument(option, value))}
    return {path: _facts(command, role, [fact]) for path, fact in facts.items() if fact.value}


def once_loaded(command: Sequence[str], role: str, python: str, modules: Iterable[Module]) -> Facts:
    facts = [_fact(Fact.PYTHON, "", python)] if python else []
    for name, path, version in modules:
        folder, is_installed, _ = path.rpartition("-packages/")
        if version := version or (is_installed and _versions(f"{folder}-packages").get(name.lower(), "")):
            facts.append(_fact(Fact.PACKAGE, name, version))
        if not is_installed and path.endswith(".py") and (digest := _digest(path)):
            depth = 1 + name.count(".") + path.endswith("/__init__.py")
            facts.append(_fact(Fact.FILE, "/".join(path.split("/")[-depth:]), digest))
    return _facts(command, role, facts)


def _facts(command: Sequence[str], role: str, facts: list[Fact]) -> Facts:
    place = _program_place(command)
    return Facts(role=_name(role), program=_name(os.path.basename(command[place])), facts=facts[: limits.FACTS])


def _program_place(command: Sequence[str]) -> int:
    """Of the first script or module, since an interpreter or a wrapper may come before it."""
    for place, word in enumerate(command):
        if (word.lower().endswith(_SCRIPTS) and not word.startswith("-")) or command[place - 1 : place] == ["-m"]:
            return place
    return 0


def _of_command(command: Sequence[str]) -> Iterator[Fact]:
    program = command[_program_place(command)]
    if program.lower().endswith(_SCRIPTS):  # Its folder may differ from host to host.
        path = program if os.path.exists(program) else shutil.which(program)
        if digest := _digest(path or program):
            yield _fact(Fact.FILE, os.path.basename(program), digest)
    # Of an option that is given twice, the last value counts.
    inputs = [(option, value) for option, value in _arguments_of(command) if _is_input(option, value)]
    facts = (_of_argument(option, value) for option, value in inputs)
    yield from {fact.name: fact for fact in facts if fact}.values()


def _is_input(option: str, value: str) -> bool:
    """Whether that is known before the program has run. Any other file may be what an earlier run has left."""
    if _NUMBER.fullmatch(value) or value.lower().endswith(_WRITTEN_BY_HAND):
        return True
    if option:
        return bool(_words(option) & _CONFIGURES) and value.lower().endswith(_CONFIGURATION)
    return value.lower().endswith((".yaml", ".yml"))


def _words(option: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", option)}


def _arguments_of(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value, with its option if it has one: `--lr 0.1`, `--lr=0.1` and `lr=0.1` are alike."""
    option = ""
    for word in secrets.hide_words(command[_program_place(command) + 1 :])[: limits.FACTS]:
        name, has_value, value = word.partition("=")
        if has_value and "://" not in name:
            yield name, value
        elif word.startswith("-") and not _NUMBER.fullmatch(word):
            option = word
            continue
        else:
            yield option, word.removeprefix("@")
        option = ""


def _of_argument(option: str, value: str) -> Fact | None:
    words = _words(option)
    if words & (_OUTPUTS | _IDENTITIES) or secrets.named(option) or value.lower().endswith(_LOGS):
        return None
    if _NUMBER.fullmatch(value):  # Any other value may be a secret, or the host's own.
        is_common = option and not words & (_PLACES | _MOMENTS | _HARDWARE) and not _is_share(words, value)
        return _fact(Fact.ARGUMENT, option, f"{float(value):.12g}") if is_common else None
    digest = _digest(value)
    if value.lower().endswith(_CONFIGURATION) and (digest or not os.path.exists(value)) and "://" not in value:
        return _fact(Fact.FILE, os.path.normpath(value), digest)
    return _fact(Fact.DATA, os.path.normpath(value), digest) if digest else None


def _is_share(words: set[str], value: str) -> bool:
    """`--end 2000` bounds a host's share of the data, but `--lr-end 0.01` is the job's."""
    return bool(words & _SHARES) and value.isdecimal()


def _digest(path: str) -> str:
    """Empty unless it is a small, regular file. Its line ends and a byte order mark make no difference."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/", "/sys/"))
        if stat.S_ISREG(status.st_mode) and status.st_size <= limits.COMPARED_FILE_BYTES and not is_stream:
            with open(path, "rb") as file:
                data = file.read(limits.COMPARED_FILE_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
            return hashlib.blake2b(data, digest_size=8).hexdigest()
    return ""


def _of_gpus() -> Iterator[Fact]:
    """From the driver's own files, which opens no device."""
    if version := re.search(r"^NVRM version:.*? (\d+\.[\d.]+) ", read_or_empty(f"{_DRIVER}/version"), re.MULTILINE):
        yield _fact(Fact.DRIVER, "", version[1])
    described = "\n".join(map(read_or_empty, glob.glob(f"{_DRIVER}/gpus/*/information")))
    if models := sorted(set(re.findall(r"^Model:\s*(.*\S)", described, re.MULTILINE))):
        yield _fact(Fact.GPU, "", " and ".join(models))


@functools.cache
def _versions(folder: str) -> dict[str, str]:
    """By the names of the folders that installers leave, since reading each one's files is slow on a shared disk."""
    names = glob.glob("*-*.dist-info", root_dir=folder)
    return dict(name.removesuffix(".dist-info").lower().split("-", 1) for name in sorted(names))


def _fact(kind: "Fact.Kind.ValueType", name: str, value: str) -> Fact:
    return Fact(kind=kind, name=_name(name), value=_name(value))


def _name(text: str) -> str:
    return encodable(text)[-limits.NAME_BYTES :]
