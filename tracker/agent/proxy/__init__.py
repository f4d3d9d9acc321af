"""Passes the children's own calls to the tracker, so that a machine needs only one connection."""
