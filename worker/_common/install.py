"""This install of the package, as the other side is told of it."""

import functools
import json
import os
import sys

from tracker_proto import __version__
from tracker_proto import channel as wire
from tracker_proto.installs import Install

_PATH = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def own() -> Install:
    return Install(wire.PROTOCOL, __version__, _PATH, sys.executable)


def with_origin() -> Install:
    return own()._replace(origin=_origin())


@functools.cache
def _origin() -> str:
    """A checkout is its own origin. Otherwise pip has noted one, unless the package came from an index."""
    import urllib.parse
    from importlib import metadata

    if all(os.path.isfile(os.path.join(_PATH, name)) for name in ("pyproject.toml", "cluster_tracker.py")):
        return _PATH
    try:
        (installed,) = metadata.distributions(name="cluster-tracker", path=[_PATH])
        noted = json.loads(installed.read_text("direct_url.json") or "")
        url = urllib.parse.urlsplit(noted["url"])
        if vcs := noted.get("vcs_info"):
            return f"{vcs['vcs']}+{url.geturl()}@{vcs['commit_id']}"
        return urllib.parse.unquote(url.path) if url.scheme == "file" else str(url.geturl())
    except (OSError, ValueError, LookupError, TypeError):
        return ""
