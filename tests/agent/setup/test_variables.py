import os

import pytest

from tracker.agent.setup import variables

GO_ALONG = ("HF_HOME", "WANDB_PROJECT", "MY_OWN", "CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_DEBUG", "PATH", "SLURM_JOB_ID")
STAY = ("CUDA_VISIBLE_DEVICES", "HOME", "HOSTNAME", "SSH_AUTH_SOCK", "SLURM_PROCID", "TRACKER_ADVERTISE", "DISPLAY")


def test_other_hosts_get_every_variable_but_those_of_this_host_and_login():
    own = dict.fromkeys((*GO_ALONG, *STAY), "1")
    assert tuple(variables.for_other_hosts(own, ())) == GO_ALONG
    assert tuple(variables.for_other_hosts(own, {"DISPLAY"})) == (*GO_ALONG, "DISPLAY")


def test_env_sets_a_variable_or_names_one(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OLD": "1"})
    assert variables.apply(["NEW=a=b c", " OLD ", "EMPTY="]) == {"NEW", "OLD", "EMPTY"}
    assert os.environ == {"OLD": "1", "NEW": "a=b c", "EMPTY": ""}
    for entry, words in (("UNSET", "not set"), ("=1", "NAME=VALUE"), ("A B", "may be repeated")):
        with pytest.raises(ValueError, match=words):
            variables.apply([entry])
