"""Ours, as across a network: a tracker that listens on every interface encrypts for all its callers."""

import os
import secrets

import worker._common.certificates  # noqa: F401  Imports are off the clock, but each worker derives its own key.
from benchmarks.contenders import ours
from benchmarks.contenders.ours import Member, serve

__all__ = ["Member", "serve"]
os.environ["TRACKER_TOKEN"] = secrets.token_hex(24)
ours.FLAGS.append("--host=0.0.0.0")
