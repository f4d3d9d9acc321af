"""Under a real mpirun and a real Slurm."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from support.lab import ROOT, eventually, free_port
from support.network import need

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3)
EXAMPLE = (sys.executable, ROOT / "examples/hello.py")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/ctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
NodeName=n[1-4]
PartitionName=all Nodes=ALL Default=YES
"""


def test_mpi_ranks_become_our_ranks(lab):
    need("mpirun")
    tracker = lab.serve(3)
    script = lab.script("with bootstrap(): log_tracker(os.environ['OMPI_COMM_WORLD_RANK'])")
    lab.start(*MPIRUN, sys.executable, script, env={"TRACKER_ADDRESS_FILE": lab.address_file}).ends()
    assert sorted(tracker.ends().messages) == [(rank, str(rank)) for rank in range(3)]


def test_mpirun_starts_launchers_that_make_one_world(lab):
    need("mpirun")
    job = lab.start(
        *MPIRUN,
        "tracker",
        "run",
        "-n",
        2,
        "--port",
        free_port(),
        *EXAMPLE,
        env={"TRACKER_HOSTS": "localhost", "NO_COLOR": 1},
    )
    assert sorted(job.ends().messages) == [(rank, f"ack:{rank}") for rank in range(6)]


@pytest.fixture
def slurm(lab, network):
    """Four nodes, each a host of its own. Gives the options that start a command on the first."""
    need("munged", "slurmctld", "slurmd", root=True)
    (lab.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"10.77.0.{n} n{n}\n" for n in range(1, 5)))
    nodes = [network.host(f"n{n}", f"10.77.0.{n}", hosts_file=lab.folder / "hosts") for n in range(1, 5)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)  # Short, since it holds sockets.
        folder.chmod(0o755)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = (
            f"--{flag}={folder}/{flag.partition('-')[0]}" for flag in ("socket", "key-file", "pid-file", "seed-file")
        )
        daemons = [lab.start("munged", "--foreground", "--force", *files)]
        eventually((folder / "socket").exists)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Never used, but slurmd must load one.
        on_first = {"env": {"SLURM_CONF": folder / "slurm.conf"}, "prefix": nodes[0]}
        daemons += [lab.start("slurmctld", "-D", **on_first)]
        daemons += [lab.start("slurmd", "-D", env=on_first["env"], prefix=node) for node in nodes]
        eventually(lambda: lab.start("sinfo", "-ho", "%D %t", **on_first).ends().out == "4 idle\n", "four idle nodes")
        yield on_first
        for daemon in reversed(daemons):
            daemon.kill()


def test_the_slurm_recipe_makes_one_world_of_32(lab, slurm):
    lab.start("sbatch", "--wait", ROOT / "deploy/slurm.sbatch", *EXAMPLE, **slurm).ends(seconds=100)
    saved = lab.tracker("logs", "--file", "job-1.jsonl").ends()
    assert sorted(saved.messages) == [(rank, f"ack:{rank}") for rank in range(32)]


def test_srun_needs_no_other_set_up_and_a_failure_is_named(lab, slurm):
    script = lab.script("with bootstrap() as group: assert group.rank != 5 and group.world_size == 8; group.barrier()")
    job = lab.start("srun", "--nodes=4", "tracker", "run", "-n", 2, "--", sys.executable, script, **slurm)
    assert "First failure: rank 5 on n3" in job.ends(1).err
