"""The words after the flags, as the command that each child runs."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

from worker._common.variables import read

_TOOLS_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")


def complete(words: Sequence[str], *, is_module: bool, no_python: bool, is_torchruns: bool) -> list[str]:
    """Puts Python before a script. `is_torchruns` says that the flags were written for torchrun, which always does."""
    program = words[0]
    if is_module and no_python:
        raise ValueError("-m runs a module with Python, and --no-python runs a program without; give one")
    if is_module:
        return [_python(), "-u", "-m", *words]
    is_script = program.lower().endswith(".py") and os.path.isfile(program)
    if not no_python and (is_script if is_torchruns else is_script and not _can_run_itself(program)):
        return [_python(), "-u", *words]
    if shutil.which(program):
        return list(words)
    if is_torchruns and not no_python and os.path.exists(program):
        return [_python(), "-u", *words]
    if len(program.split()) > 1 and shutil.which(program.split()[0]):
        raise ValueError(f"There is no program {program!r}; give the command without quotes around it")
    if os.path.isfile(program):
        quoted = shlex.quote(program)
        raise ValueError(f"{program} is not executable, or not on PATH; put its interpreter first: python {quoted}")
    raise ValueError(
        f"There is no {'script' if program.endswith('.py') else 'program'} {program!r}; check its spelling and PATH"
    )


def _can_run_itself(script: str) -> bool:
    if not (path := shutil.which(script)):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _python() -> str:
    """Our own, as with torchrun, unless we were installed as a tool, apart from the user's packages."""
    is_tool = any(os.path.exists(os.path.join(sys.prefix, receipt)) for receipt in _TOOLS_RECEIPTS)
    python = read("PYTHON_EXEC") or (is_tool and (shutil.which("python") or shutil.which("python3"))) or sys.executable
    if not shutil.which(python):
        raise ValueError(f"PYTHON_EXEC names no program: {python!r}")
    return python
