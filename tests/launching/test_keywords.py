"""The keywords of `tracker.launch`, as flags of `tracker run`."""

import re

import pytest

from tracker.cli import called
from tracker.cli.run import run


def test_keywords_become_flags():
    keywords = {"n": 4, "max_restarts": 2, "warm": True, "no_probe": False, "job": None, "grace": 0, "tee": 3}
    flags = called.parse(run, {**keywords, "env": {"A": 1, "B": "-x y"}, "preload": ["a", "b"]})
    assert (flags.procs, flags.tracker.max_restarts, flags.warm, flags.no_probe, flags.grace) == (4, 2, True, False, 0)
    assert (flags.env, flags.preload, flags.tee, flags.standalone) == (("A=1", "B=-x y"), "a,b", {"": 3}, True)
    flags = called.parse(run, {"hosts": ["a", "b[1-2]"], "nproc_per_node": "gpu"})
    assert (flags.tracker.hosts, flags.procs, flags.ssh, flags.standalone) == ("a,b[1-2]", "gpu", True, False)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"max_restart": 1}, "did you mean max_restarts?"),
        ({"n": 0}, "0 is not in the range"),
        ({"grace": "long"}, "--grace"),
        ({"warm": "no"}, "warm takes True or False"),
        ({"address": "a"}, "starts all of its job's launchers itself"),
        ({"restart_args": "resume=True"}, "with the same arguments"),
        ({"hosts": "a,b", "ssh": False}, "only by ssh"),
    ],
)
def test_a_bad_keyword_says_what_to_change(keywords, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        called.parse(run, keywords)
