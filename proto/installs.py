"""Which install of this package each side runs, and the words for two that cannot work together."""

import re
import shlex
from typing import NamedTuple

_FIELD_CHARS = 300


class Install(NamedTuple):
    """Every way in carries one. Its form on the wire must never change, or a mismatch could not be worded."""

    protocol: str = "1"
    version: str = "0.1.0"
    """The defaults describe the releases that send nothing."""
    path: str = ""
    python: str = ""
    origin: str = ""
    """What `pip install` takes to give this same install. It is slow to find, so only a refusal carries it."""

    def encode(self) -> bytes:
        return "\n".join(field.replace("\n", " ")[:_FIELD_CHARS] for field in self).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> "Install":
        fields = data.decode(errors="replace").split("\n")[: len(cls._fields)] if data else []
        return cls(*(field[:_FIELD_CHARS] for field in fields))


def mismatch(one_name: str, one: Install, other_name: str, other: Install) -> str:
    """The first sentence has the facts, and the second the remedy."""
    (old_name, old), (new_name, new) = sorted([(one_name, one), (other_name, other)], key=lambda side: _age(side[1]))
    source = shlex.quote(new.origin or f"cluster-tracker=={new.version}")
    python = shlex.quote(old.python) if old.python else "python"
    return (
        f"{one_name} has cluster-tracker {_described(one)}, and {other_name} has {_described(other)}. "
        f"To give {old_name} what {new_name} has, run `{python} -m pip install {source}` where {old_name} runs"
    )


def _described(install: Install) -> str:
    where = f"in {install.path}" if install.path else "in a place that it does not tell"
    return f"{install.version} (protocol {install.protocol}) {where}"


def _age(install: Install) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", f"{install.protocol} {install.version}")]
