import socket

import pytest

import worker
from support.lab import ROOT
from tracker.agent.setup import surroundings
from worker import discover

STEP = {"SLURM_JOB_ID": 9, "SLURM_STEP_ID": 1, "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NODELIST": "n[2-5]"}
SLURMS_PMI = {"PMI_JOBID": "9.0", "PMI_RANK": 0, "PMI_SIZE": 2}


@pytest.fixture
def environment(monkeypatch):
    def put(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return put


def test_sources_win_in_their_order(environment, tmp_path):
    assert discover() is None
    (tmp_path / "tpu").write_text(" tpu-file:8471,other:8471\n")
    (tmp_path / "pbs").write_text("pbs1\npbs1\npbs2\n")
    (tmp_path / "ours").write_text("file:7")
    for name, value, address in [
        ("SM_HOSTS", '["algo-1","algo-2"]', "algo-1:29600"),
        ("LSB_MCPU_HOSTS", "lsf1 4 lsf2 4 ", "lsf1:29600"),
        ("PBS_NODEFILE", tmp_path / "pbs", "pbs1:29600"),
        ("LWS_LEADER_ADDRESS", "leader.set", "leader.set:29600"),
        ("SLURM_JOB_NODELIST", "n[08-10]", "n08:29600"),
        ("TPU_WORKER_HOSTNAMES", "tpu-name,other", "tpu-name:29600"),
        ("TPU_PROCESS_ADDRESSES", "[fd00::1]:8476,other:8476", "[fd00::1]:29600"),
        ("TPU_PROCESS_ADDRESSES_PATH", tmp_path / "tpu", "tpu-file:29600"),
        ("TRACKER_HOSTS", "h[1-2]", "h1:29600"),
        ("TRACKER_ADDRESS", "address:5", "address:5"),
        ("TRACKER_ADDRESS_FILE", tmp_path / "ours", "file:7"),
    ]:
        environment(**{name: value})
        assert (discover().source, discover().addresses) == (name, [address])
    assert discover("argument").addresses == ["argument:29600"]


def test_a_worker_list_is_kept_as_given(environment):
    environment(TRACKER_ADDRESS=" ", TPU_PROCESS_ADDRESSES="a:8476, b:8476", TPU_WORKER_ID=1)
    found = discover()
    assert (found.workers, found.task_id, found.world_size) == (["a:8476", "b:8476"], "1", 2)


@pytest.mark.parametrize("name", ["TRACKER_ADDRESS_FILE", "TPU_PROCESS_ADDRESSES_PATH"])
def test_a_broken_file_never_falls_through(environment, tmp_path, name):
    path = tmp_path / "file"
    environment(**{name: path}, TPU_WORKER_HOSTNAMES="fine")
    with pytest.raises(worker.AddressFileUnreadable, match=f"Failed to read address file {path}: "):
        discover()
    path.write_text(" \r\n")
    with pytest.raises(worker.AddressFileEmpty, match=f"Address file is empty: {path}"):
        discover()


@pytest.mark.parametrize("name", ["TRACKER_ADDRESS", "TRACKER_HOSTS", "TPU_WORKER_HOSTNAMES", "SLURM_JOB_NODELIST"])
def test_a_malformed_variable_never_falls_through(environment, name):
    environment(**{name: "n[1-"}, LWS_LEADER_ADDRESS="fine")
    with pytest.raises(worker.DiscoveryError, match=f"{name} is malformed"):
        discover()


def test_with_nothing_set_bootstrap_lists_the_sources(environment):
    environment(TRACKER_ADDRESS="", PATH="")
    with pytest.raises(worker.DiscoveryError, match=r"TRACKER_ADDRESS_FILE.*TRACKER_HOSTS.*TPU_.*SLURM_.*LWS_"):
        worker.bootstrap(world_size=2)


@pytest.mark.parametrize(
    ("variables", "task_id", "size"),
    [
        ({"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 9}, "1", 2),
        ({"RANK": 1, "WORLD_SIZE": 2}, None, None),
        ({"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 9, **STEP, "SLURM_PROCID": 0}, "3", 9),
        ({"OMPI_COMM_WORLD_RANK": 3}, None, None),
        ({"PMI_RANK": 2, "PMI_SIZE": 3}, "2", 3),
        ({**STEP, "SLURM_PROCID": 2, **SLURMS_PMI}, "2", 4),
        ({"SLURM_JOB_ID": 9, **SLURMS_PMI}, None, None),
        ({"SLURM_JOB_ID": 9, **SLURMS_PMI, "MPI_LOCALRANKID": 0}, "0", 2),
        ({**STEP, "SLURM_PROCID": 2}, "2", 4),
        ({**STEP, "SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290}, None, None),
        ({"LWS_WORKER_INDEX": 1, "LWS_GROUP_SIZE": 2}, "1", 2),
        ({"JOB_COMPLETION_INDEX": 3, "HOSTNAME": "train-3"}, "3", None),
        ({"JOB_COMPLETION_INDEX": 3, "HOSTNAME": "set-workers-1-3"}, "1-3", None),
        (
            {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": 1, "MEGASCALE_NUM_SLICES": 3, "MEGASCALE_SLICE_ID": 2},
            "5",
            6,
        ),
        ({"LWS_WORKER_INDEX": 5, "LWS_GROUP_SIZE": 8, "TPU_WORKER_HOSTNAMES": "e,f", "TPU_WORKER_ID": 1}, "5", 8),
        (
            {"JOB_COMPLETION_INDEX": 3, "HOSTNAME": "a-3", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": 0},
            "3",
            None,
        ),
        ({"TPU_WORKER_HOSTNAMES": "a:8471:10.0.0.1,b:8471:10.0.0.2", "TPU_WORKER_ID": 1}, "1", 2),
        ({"AWS_BATCH_JOB_NODE_INDEX": 0, "AWS_BATCH_JOB_NUM_NODES": 3, "AWS_BATCH_JOB_MAIN_NODE_INDEX": 2}, "1", 3),
        ({"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}, "1", 2),
        ({"JSM_NAMESPACE_RANK": 1, "JSM_NAMESPACE_SIZE": 2}, "1", 2),
        ({"PMI_RANK": 2, "PMI_SIZE": 3, "TRACKER_TASK_ID": "mine"}, "mine", 3),
        ({"PMI_RANK": 2, "PMI_SIZE": 3, "TRACKER_DETECT": "off"}, None, None),
    ],
)
def test_identity_comes_only_from_a_complete_set(environment, variables, task_id, size):
    environment(TRACKER_ADDRESS="somewhere", TRACKER_PORT="tcp://injected:1", **variables)
    assert (discover().task_id, discover().world_size) == (task_id, size)


def test_detect_off_ignores_schedulers(environment):
    environment(TRACKER_DETECT="off", TPU_WORKER_HOSTNAMES="a", SLURM_JOB_NODELIST="b")
    assert discover() is None


@pytest.mark.parametrize(
    ("recorded", "host", "task_id", "size"),
    [("srun", "n2", "1", 2), ("sbatch", "n1", None, None), ("inherited", "n3", None, None), ("pty", "n1", None, None)],
)
def test_variables_recorded_from_a_real_slurm(environment, recorded, host, task_id, size):
    lines = (ROOT / "tests/fixtures" / f"slurm-22.05-{recorded}.env").read_text().splitlines()
    environment(**dict(line.split("=", 1) for line in lines))
    environment(SLURM_TASK_PID=2**30)  # The recorded one may be any process's here.
    found = discover()
    assert (found.addresses, found.task_id, found.world_size) == ([f"{host}:29600"], task_id, size)


@pytest.mark.parametrize(
    ("hostname", "variables", "words"),
    [
        ("n2", {"PBS_JOBID": "7.pbs", "PBS_TASKNUM": "0000000A"}, "has no PBS_NODEFILE"),
        ("n1", {"PBS_JOBID": "7.pbs", "PBS_TASKNUM": "00000001"}, ""),
        ("t1v-n-804806aa-w-12", {}, "worker 12 of a TPU slice"),
        ("t1v-n-804806aa-w-0", {}, ""),
        ("container", {"TPU_WORKER_ID": 3}, "worker 3 of a TPU slice"),
        ("t1v-n-804806aa-w-1", {"TRACKER_DETECT": "off"}, ""),
        ("t1v-n-804806aa-w-1", {"TRACKER_HOSTS": "a,b"}, ""),
    ],
)
def test_a_host_that_seems_to_have_unlisted_peers_does_not_train_alone_in_silence(
    environment, monkeypatch, hostname, variables, words
):
    environment(**variables)
    monkeypatch.setattr(socket, "gethostname", lambda: hostname)
    said = surroundings.gather([], "--hosts", has_address=False).unlisted_peers
    assert words in said and bool(said) == bool(words)
