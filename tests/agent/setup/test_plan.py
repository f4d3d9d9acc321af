"""What a launcher makes of its flags and host file before anything runs."""

import pytest

from support.checked_job import CheckedJob
from tracker.agent.setup import ssh, surroundings
from tracker.agent.setup.flags import LaunchFlags
from tracker.agent.setup.plan import make_plan
from tracker.cli import torchrun_flags
from worker._common import hostfile
from worker._common.hostfile import Host

STEP = {"JOB_ID": "9", "STEP_ID": "1", "STEP_NUM_TASKS": "2", "PROCID": "1", "STEP_NODELIST": "127.0.0.1"}


def plan(*arguments, **given):
    flags = LaunchFlags.parse(given)
    listed, source = flags.listed_hosts()
    around = surroundings.gather([host.name for host in listed], source, flags.has_address)
    return make_plan(["true", *arguments], flags, listed, around)


@pytest.mark.parametrize(
    ("first", "second", "is_one_job"),
    [
        ("--out run_192.0.2.1.log --node_rank 0", "--out run_127.0.0.1.log --node_rank 1", True),
        ("--seed 0", "--seed 1", False),
        ("--lora-rank 8", "--lora-rank 16", False),
        ("--steps 192", "--steps 127", False),
    ],
)
def test_commands_of_one_job_may_differ_in_hosts_and_ranks(first, second, is_one_job):
    job = CheckedJob(2)
    for host, line in enumerate((first, second)):
        join = plan(*line.split(), hosts="192.0.2.1,127.0.0.1").join
        job.join(host, command=join.command, command_shape=join.command_shape)
    assert bool(job.run(1).job.group) == is_one_job


@pytest.mark.parametrize(
    ("given", "is_patient"),
    [
        ({"hosts": "192.0.2.1,127.0.0.1"}, True),
        ({"address": "127.0.0.1", "timeout": 600}, True),
        ({"address": "127.0.0.1"}, False),
    ],
)
def test_who_waits_the_whole_timeout_for_its_tracker(given, is_patient):
    assert plan(**given).is_patient == is_patient


@pytest.mark.parametrize(
    ("given", "step"),
    [({}, "9.1"), ({"min_workers": 1}, ""), ({"world_size": 1, "spares": 1}, ""), ({"nodes": (1, 2)}, "")],
)
def test_a_launcher_may_end_its_step_only_if_no_group_can_form_without_it(monkeypatch, given, step):
    for name, value in STEP.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert plan(**given).needed_by_step == step


@pytest.mark.parametrize(
    "line",
    [
        "gpu1 slots=2 port=2222 username=Ann slots_max=8",
        "gpu1 User-Name = 'Ann' PORT=2222 max-cpu=4 count=2 sockets_per_board=2\r\n",
        "Ann@gpu1 2 port=2222",
    ],
)
def test_open_mpis_keys_reach_ssh(line):
    (host,) = hostfile.parse(line)
    assert host == Host("gpu1", 2, "Ann@gpu1", 2222)
    assert ssh.command(["ssh"], host)[-5:-1] == ["-p", "2222", "--", "Ann@gpu1"]


@pytest.mark.parametrize(
    ("line", "words"), [("a port=65536", "port must be"), ("a username=", "not understood"), ("port=22", "not under")]
)
def test_a_bad_key_names_its_line(line, words):
    with pytest.raises(ValueError, match=f"line 1: .*{words}"):
        hostfile.parse(line)


@pytest.mark.parametrize(
    "text",
    [
        "'timeout=9,is_host=1'",
        '"timeout=9,is_host=1"',
        "timeout='9', \"is_host\"=1",
    ],
)
def test_quotes_that_no_shell_has_removed_from_rdzv_conf(text):
    found = torchrun_flags.translate({"rdzv_conf": text})
    assert (found["timeout"], found["is_host"]) == (9, True)
