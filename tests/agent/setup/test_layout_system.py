"""Launchers that find each other across hosts, none of which shares its home."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv

import psutil
import pytest

from support.debugged import BREAKS_ON_RANK_1, piped
from support.lab import ROOT, eventually, is_alive
from support.network import Capture, need

PLACE = "import os; print(*map(os.getenv, ('RANK', 'WORLD_SIZE', 'LOCAL_RANK')), os.uname().nodename)"
ONE_WORLD = ["0 2 0 master", "1 2 0 gpu1"]
TOKEN = {"TRACKER_TOKEN": "s3cret"}


@pytest.fixture
def hosts(lab, network, monkeypatch):
    """`master` sorts after `gpu1`."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    (lab.folder / "names").write_text(
        "127.0.0.1 localhost\n10.77.0.1 master\n10.77.0.2 gpu1\n10.77.0.3 login\n10.77.0.4 off\n"
    )
    return [
        network.host(name, f"10.77.0.{n}", hosts_file=lab.folder / "names")
        for n, name in enumerate(("master", "gpu1", "login"), 1)
    ]


def on_both(lab, hosts, words, variables=None, script=None):
    """`{}` stands for the host's number."""
    script = script or lab.plain(PLACE)
    return [
        lab.tracker(
            "run",
            *words.format(number).split(),
            script,
            prefix=hosts[number],
            env={
                "HOME": lab.folder / f"home{number}",
                **{name: text.format(number, number + 1) for name, text in (variables or {}).items()},
            },
        )
        for number in range(2)
    ]


def world(launchers):
    return [text for one in launchers for _, text in sorted(one.ends().messages)]


@pytest.mark.parametrize(
    ("words", "variables"),
    [
        ("--hosts master,gpu1", TOKEN),
        ("", {"TRACKER_HOSTS": "master,gpu1,MASTER,10.77.0.2", **TOKEN}),
        ("--nnodes=2 --node_rank={} --master_addr=master", {}),
        ("--nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=master --rdzv_id=9", {}),
        ("", {"PET_NNODES": "2", "PET_NODE_RANK": "{}", "PET_MASTER_ADDR": "master", "PET_MASTER_PORT": "23456"}),
        ("", {"PBS_NODEFILE": "nodes", "PBS_JOBID": "12.server", "PBS_TASKNUM": "2", **TOKEN}),
        ("", {"LSB_MCPU_HOSTS": "master 4 gpu1 4", "LSB_JOBID": "12", **TOKEN}),
        ("", {"SM_HOSTS": '["master", "gpu1"]', "TRAINING_JOB_NAME": "train"}),
    ],
)
def test_two_hosts_make_one_world_in_the_lists_order(lab, hosts, words, variables):
    (lab.folder / "nodes").write_text("master\nmaster\ngpu1\ngpu1\n")
    assert world(on_both(lab, hosts, words, variables)) == ONE_WORLD


def test_aws_batch_whose_main_node_is_not_the_first(lab, hosts):
    job = {"AWS_BATCH_JOB_NUM_NODES": 2, "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1}
    nodes = [
        {"AWS_BATCH_JOB_NODE_INDEX": 1, "AWS_BATCH_JOB_ID": "f00#1"},
        {
            "AWS_BATCH_JOB_NODE_INDEX": 0,
            "AWS_BATCH_JOB_ID": "f00#0",
            "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "10.77.0.1",
        },
    ]
    script = lab.plain(f"{PLACE}; assert os.environ['MASTER_ADDR'] == '10.77.0.1'")
    launchers = [
        lab.tracker("run", script, prefix=hosts[n], env={**job, **node, "HOME": f"home{n}"})
        for n, node in enumerate(nodes)
    ]
    assert world(launchers) == ONE_WORLD


def test_a_batch_script_that_starts_no_other_launcher_trains_alone_and_says_so(lab, hosts):
    job = lab.tracker(
        "run", "--last-call", 1, lab.plain(PLACE), prefix=hosts[0], env={"LSB_MCPU_HOSTS": "master 4 gpu1 4"}
    )
    assert (world([job]), "LSB_MCPU_HOSTS lists 2 hosts" in job.err) == (["0 1 0 master"], True)


def test_a_host_that_starts_long_before_the_first_waits_for_it(lab, hosts):
    words = "run", "--hosts", "master,gpu1", lab.plain(PLACE)
    second = lab.tracker(*words, prefix=hosts[1], env=TOKEN)
    second.expect(r"waiting for the tracker \((1[6-9]|[2-9]\d) s\)")
    assert world([lab.tracker(*words, prefix=hosts[0], env=TOKEN), second]) == ONE_WORLD


def test_a_joiner_that_cannot_reach_the_port_above_the_masters_says_how_to_choose_it(lab, network, hosts):
    network.cut("master")
    flags = "--nnodes=2 --node-rank=1 --master-addr=master --master-port=8000 --timeout=2"
    said = lab.tracker("run", *flags.split(), "true", prefix=hosts[1]).ends(1).err
    assert "Rank 0 needs --master-port 8000 for itself, so the tracker takes 8100" in said and "with --port" in said


def test_slots_come_from_the_host_file(lab, hosts):
    (lab.folder / "file").write_text("master slots=1\ngpu1 slots=2\n")
    assert world(on_both(lab, hosts, "--hostfile file", TOKEN)) == ["0 3 0 master", "1 3 0 gpu1", "2 3 1 gpu1"]


def test_a_list_that_starts_with_localhost_is_refused_at_once(lab, hosts):
    first, second = on_both(lab, hosts, "", {"TRACKER_HOSTS": "localhost,gpu1"})
    assert "replace localhost" in second.ends(2).err
    first.expect("starts with localhost")


def test_two_machines_of_one_name_have_their_own_local_ranks(lab, hosts):
    renamed = [[*host, "sh", "-c", 'hostname ubuntu && exec "$@"', "-"] for host in hosts]
    found = world(on_both(lab, renamed, "-n 2 --hosts 10.77.0.1,10.77.0.2", TOKEN))
    assert found == [f"{rank} 4 {rank % 2} ubuntu" for rank in range(4)]


def test_two_jobs_that_would_merge_are_kept_apart(lab, hosts):
    launchers = [lab.tracker("run", "--hosts", "master,gpu1", "echo", n, prefix=hosts[n], env=TOKEN) for n in range(2)]
    assert "give each job its own --port" in launchers[1].ends(1).err and not launchers[0].messages


def test_task_0_need_not_be_on_the_first_host(lab, hosts):
    mpi = {"OMPI_COMM_WORLD_RANK": "{}", "OMPI_COMM_WORLD_SIZE": "2", "SLURM_JOB_NODELIST": "login,master,gpu1"}
    launchers = on_both(lab, hosts, "", {**mpi, "SLURM_JOB_ID": "3", **TOKEN})
    assert (world(launchers), "listening on master" in launchers[0].err) == (ONE_WORLD, True)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("ddp", "--nnodes=2 --nproc_per_node=1 --node_rank={} --master_addr=master --master_port=29500"),
        ("accelerate", "--nnodes 2 --nproc-per-node 1 --rdzv-id 1 --rdzv-backend c10d --rdzv-endpoint master:29400"),
        ("lightning", "--nnodes=2 --nproc_per_node=1 --node_rank={} --master_addr=10.77.0.1"),
    ],
)
def test_frameworks_run_by_their_usual_torchrun_line(lab, hosts, script, words):
    pytest.importorskip("torch" if script == "ddp" else script)
    first, second = on_both(lab, hosts, words, script=ROOT / f"tests/support/scripts/with_{script}.py")
    weights = [text for _, text in first.ends().messages if text.startswith("weights")]
    assert (len(weights), len(set(weights)), weights[0].endswith("of 2"), second.wait()) == (2, 1, True, 0)


@pytest.fixture
def ssh(lab, hosts):
    """Runs `tracker run --ssh` on one of the hosts. The others run sshd, whose sessions have another home."""
    need("ssh", "ssh-keygen", "sshd")
    os.makedirs("/run/sshd", exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", lab.folder / "key"], check=True)
    key = lab.folder / "key"
    settings = f"HostKey={key} AuthorizedKeysFile={key}.pub StrictModes=no PidFile=none SetEnv=HOME={lab.folder}/far"
    for host in hosts[:2]:
        lab.start("/usr/sbin/sshd", "-Def", os.devnull, *(f"-o{one}" for one in settings.split()), prefix=host).expect(
            "listening"
        )
    client = f"ssh -F {lab.folder}/config"
    (lab.folder / "config").write_text(
        f"IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile {os.devnull}\nLogLevel error\n"
    )
    return lambda *words, on=0, launcher=("tracker",), env=(): lab.start(
        *launcher, "run", "--ssh", *words, prefix=hosts[on], env={"TRACKER_SSH": client, **TOKEN, **dict(env)}
    )


@pytest.mark.parametrize("on", [0, 2], ids=["from the first host", "from a login node"])
def test_ssh_starts_every_host_in_this_folder_with_the_same_arguments(lab, ssh, on):
    (lab.folder / "file").write_text("master\nroot@gpu1 slots=2\n")
    arguments = ["two words", 'it\'s "$HOME" `id`; *', "", "new\nline", "é\\"]
    code = f"import os, sys; assert sys.argv[1:] == {arguments!r}; assert 'TRACKER_SEAT_TOKEN' in os.environ; {PLACE}"
    lab.plain(code)
    job = ssh("--hostfile", "file", "train.py", *arguments, on=on)
    assert world([job]) == ["0 3 0 master", "1 3 0 gpu1", "2 3 1 gpu1"]


def test_far_ranks_get_the_callers_variables_but_not_its_login(lab, ssh):
    show = "echo $HF_HOME $WANDB_PROJECT $ADDED ${DISPLAY:-none}"
    given = {"HF_HOME": "/hf", "WANDB_PROJECT": "it's", "DISPLAY": ":7"}
    job = ssh("--hosts", "master,gpu1", "--env", "ADDED=1", "sh", "-c", show, env=given).ends()
    assert sorted(job.messages) == [(0, "/hf it's 1 :7"), (1, "/hf it's 1 none")]
    assert "gives the other hosts no terminal" in ssh("--hosts", "master,gpu1", "--tty", 1, "true").ends(2).err


def test_what_a_far_rank_leaves_running_outlives_ssh(lab, ssh):
    leaves = "(until [ -e go ]; do sleep 0.05; done; echo late && touch done$RANK) &"
    job = ssh("--hosts", "master,gpu1", "sh", "-c", leaves, env={"TMPDIR": lab.folder})
    job.wait()
    lab.touch()
    assert job.ends().err.count("left running by the job") == 2
    for name in ("done0", "done1"):
        lab.await_file(name)


@pytest.mark.parametrize("flags", [(), ("--plaintext",)])
def test_the_launchers_of_ssh_encrypt(lab, hosts, ssh, flags):
    capture = Capture(lab, hosts[1], "10.77.0.1")
    assert world([ssh("--hosts", "master,gpu1", *flags, lab.plain(PLACE))]) == ONE_WORLD
    seen = capture.finish()
    assert [words in seen for words in (b"1 2 0 gpu1", b"s3cret")] == [bool(flags)] * 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("import tracker_proto.channel as wire; wire.PROTOCOL = '99'", "(protocol 99) in"),
        ("os._exit(2)", "gpu1 has cluster-tracker 0.1.0 (protocol 1) in the packages of"),  # As at an unknown flag.
    ],
    ids=["a later release", "an earlier one"],
)
def test_ssh_refuses_another_protocol_at_once(lab, ssh, change, words):
    (lab.folder / "site").mkdir()
    lab.plain(f"import os\nif '--from-stdin' in __import__('sys').argv: {change}", "site/sitecustomize.py")
    said = ssh("--hosts", "master,gpu1", "true", env={"PYTHONPATH": lab.folder / "site"}).ends(1).err
    assert all(one in said for one in (words, "(protocol 2) in", f"-m pip install {ROOT}`"))


def test_ssh_copes_with_a_crowded_home_an_install_by_pythonpath_and_a_remote_command(lab, ssh):
    (lab.folder / "far").mkdir()
    for name in ("worker", "tracker", "click"):
        (lab.folder / f"far/{name}.py").write_text("raise SystemExit('a stranger was run')")
    with open(lab.folder / "config", "a") as config:
        config.write("RemoteCommand tmux attach\nRequestTTY force\n")
    venv.create(lab.folder / "empty", symlinks=True)
    (installed := lab.folder / "it's installed").mkdir()
    for name, folder in (("tracker", "tracker"), ("worker", "worker"), ("tracker_proto", "proto")):
        (installed / name).symlink_to(ROOT / folder)
    (installed / "cluster_tracker.py").symlink_to(ROOT / "cluster_tracker.py")
    path = {"PYTHONPATH": f"{installed.name}:{sysconfig.get_path('purelib')}"}
    launcher = lab.folder / "empty/bin/python", "-m", "tracker"
    assert world([ssh("--hosts", "master,gpu1", lab.plain(PLACE), launcher=launcher, env=path)]) == ONE_WORLD


def test_ssh_reaches_24_hosts_through_a_jump_host(lab, ssh):
    """They are one machine under 24 names."""
    with open(lab.folder / "config", "a") as config:
        config.write("Host far*\nHostName 10.77.0.2\nProxyJump master\n")
    job = ssh("--hosts", "far[1-24]", "echo", "up", on=2)
    assert world([job]) == ["up"] * 24


def test_ssh_tries_again_where_a_busy_sshd_has_hung_up(lab, ssh):
    busy = "ProxyCommand sh -c 'mkdir tried 2> /dev/null || exec ssh -F config -W 10.77.0.2:22 master'"
    with open(lab.folder / "config", "a") as config:
        config.write(f"Host gpu1\n{busy}\n")
    job = ssh("--hosts", "master,gpu1", lab.plain(PLACE))
    assert (world([job]), "_exchange_identification" in job.err) == (ONE_WORLD, True)


def test_a_host_that_cannot_be_reached_is_named_in_sshs_words(lab, ssh):
    said = ssh("--hosts", "master,gpu1,login", "true").ends(1).err
    assert "because login cannot be reached: ssh: connect to host login port 22: Connection refused" in said
    job = ssh("--hosts", "master,gpu1,login", "--min-workers", 2, "--last-call", 3, lab.plain(PLACE))
    assert (world([job]), "going on without login" in job.err) == (ONE_WORLD, True)


def test_a_spare_takes_the_place_of_a_far_launcher_that_is_told_to_go(lab, hosts, ssh):
    code = "print(os.getppid()); until('go')"
    flags = "--hosts", "master,gpu1", "--world-size", 1, "--spares", 1, "--max-restarts", 1
    job = ssh(*flags, sys.executable, lab.script(code), on=2)
    eventually(lambda: job.messages and len(lab.json("status", prefix=hosts[2])["workers"]) == 2)
    os.kill(int(job.messages[0][1]), signal.SIGTERM)
    eventually(lambda: len(job.messages) == 2)
    lab.touch()
    assert "the job has finished" in job.ends().err


@pytest.mark.parametrize("end", ["Ctrl-C", "kill", "cut"])
def test_the_far_ranks_end_with_the_first_machine(lab, network, ssh, end):
    code = "import os, time; print(os.getpid()); time.sleep(600)"
    job = ssh("--hosts", "master,gpu1", "--heartbeat-timeout", 3, sys.executable, "-c", code)
    eventually(lambda: len(job.messages) == 2)
    far = psutil.Process(int(dict(job.messages)[1]))
    family = [far, far.parent(), *psutil.Process(job.pid).children()]
    assert not any("s3cret" in " ".join(process.cmdline()) for process in family)
    network.cut("master") if end == "cut" else job.signal(signal.SIGINT if end == "Ctrl-C" else signal.SIGKILL)
    eventually(lambda: not any(is_alive(process.pid) for process in family[:2]))
    assert job.wait() == {"Ctrl-C": 130, "kill": -9, "cut": 1}[end]


def test_a_far_rank_is_debugged_through_ssh(lab, hosts, ssh):
    job = ssh("--hosts", "master,gpu1", "--debug", lab.plain(BREAKS_ON_RANK_1))
    job.expect("^Held: rank 1 ")
    assert "\n'gpu1'\n" in piped(lab, "p os.uname().nodename\n", prefix=hosts[0]).out
    job.ends()


@pytest.mark.parametrize("on", [0, 2], ids=["from the first host", "from a login node"])
def test_launch_sends_its_function_and_gets_its_results_over_ssh(lab, hosts, ssh, on):
    code = """
        import os, sys, tracker
        def train(data, fails=False):
            if fails and os.uname().nodename == "gpu1":
                raise KeyError("far")
            return os.uname().nodename, data * (1 + int(os.environ["RANK"]))
        data = os.urandom(3_000_000)
        results = tracker.launch(train, [data], hosts=["master", "gpu1"], ssh=True, n=2)
        assert results == [(host, data * (1 + rank)) for rank, host in enumerate(["master"] * 2 + ["gpu1"] * 2)]
        try:
            tracker.launch(train, [b"", True], hosts="master,gpu1")
        except tracker.PeerFailed as error:
            print(error.host, repr(error.__cause__))
    """
    client = {"TRACKER_SSH": f"ssh -F {lab.folder}/config"}
    caller = lab.start(sys.executable, lab.plain(code), prefix=hosts[on], env=client).ends()
    assert caller.out == "gpu1 KeyError('far')\n"
    assert lab.json("report")["launches"][0]["line"].endswith("train.py")
