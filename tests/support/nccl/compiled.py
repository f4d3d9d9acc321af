"""native.c, which is compiled into build/ when it is first needed."""

import importlib.util
import os
import subprocess
import sysconfig
import zlib
from pathlib import Path

_SOURCE = Path(__file__).with_name("native.c")


def _build():
    name = f"native-{zlib.crc32(_SOURCE.read_bytes()):08x}{sysconfig.get_config_var('EXT_SUFFIX')}"
    library = _SOURCE.parents[3] / "build/nccl" / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # Several ranks may be here at once.
        flags = "-shared", "-fPIC", "-pthread", "-O1", "-Wall", f"-I{sysconfig.get_path('include')}"
        subprocess.run(["cc", *flags, "-o", draft, _SOURCE], check=True, timeout=120)
        draft.replace(library)
    return library


native = importlib.util.module_from_spec(importlib.util.spec_from_file_location("native", _build()))
