"""Ours, as across a network: a tracker that listens on every interface encrypts for all its callers."""

import os
import secrets

from benchmarks.contenders import ours
from benchmarks.contenders.ours import Member, serve
from worker._common import certificates

__all__ = ["Member", "serve"]
os.environ["TRACKER_TOKEN"] = secrets.token_hex(24)
# Imports are off the clock, and `cryptography` makes its last ones as it first signs. Each worker derives its own key.
certificates.authority_of(secrets.token_hex(24))
ours.FLAGS.append("--host=0.0.0.0")
