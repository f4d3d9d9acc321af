"""Finds the tracker, and who this worker is."""

from worker._client.discovery import discover
from worker._common.schedulers.found import Discovery

__all__ = ["Discovery", "discover"]
