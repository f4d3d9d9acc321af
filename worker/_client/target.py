"""Which tracker a caller wants."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tracker_proto.addresses import Address

Path = str | os.PathLike[str]


@dataclass
class Target:
    """The caller's arguments. What is None comes from the settings."""

    address: str | None = None
    address_file: Path | None = None
    token: str | None = None
    job: str | None = None
    instance: str = ""
    accept_ended: bool = False
    source: str = ""
    """Where `address` came from, if not from the user's own argument."""
    guesses: Sequence[Address] = ()
    """Where else the tracker may be. Other jobs' trackers may be there too."""
    why_there: str = ""
    """Is added to the error if `address` cannot be reached."""
    guest_token: str = ""
    """One that follows from the job's name. It is used where the tracker cannot prove that it knows the user's own."""
    plaintext: bool | None = None
