"""Under a real mpirun and a real Slurm."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from support.lab import HOST, ROOT, eventually, free_port
from support.network import need

MPIRUN = ("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3)
EXAMPLE = (sys.executable, ROOT / "examples/hello.py")


def test_mpi_ranks_become_our_ranks(lab):
    need("mpirun")
    tracker = lab.serve(3)
    script = lab.script("with bootstrap(): log_tracker(os.environ['OMPI_COMM_WORLD_RANK'])")
    lab.start(*MPIRUN, sys.executable, script, env={"TRACKER_ADDRESS_FILE": lab.address_file}).ends()
    assert sorted(tracker.ends().messages) == [(rank, str(rank)) for rank in range(3)]


def test_mpirun_starts_launchers_that_make_one_world(lab):
    need("mpirun")
    job = lab.start(
        *MPIRUN, "tracker", "run", "-n", 2, "--port", free_port(), *EXAMPLE, env={"TRACKER_HOSTS": "localhost"}
    )
    assert sorted(job.ends().messages) == [(rank, f"ack:{rank}") for rank in range(6)]


@pytest.fixture
def slurm(lab):
    """Four nodes on this machine. Only the first one's name needs to resolve."""
    need("munged", "slurmctld", "slurmd", root=True)
    nodes = ["localhost", "n2", "n3", "n4"]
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
        lines = [
            f"ClusterName=test\nSlurmctldHost={HOST.partition('.')[0]}(127.0.0.1)\nSlurmctldPort={free_port()}\nSlurmUser=root",
            f"AuthInfo=socket={folder}/socket\nStateSaveLocation={folder}/state\nSlurmctldPidFile={folder}/ctld.pid",
            f"SlurmdSpoolDir={folder}/%n\nSlurmdPidFile={folder}/%n.pid\nProctrackType=proctrack/linuxproc\nMpiDefault=none",
            *(f"NodeName={node} NodeHostname={node} NodeAddr=127.0.0.1 Port={free_port()}" for node in nodes),
            "PartitionName=all Nodes=ALL Default=YES",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        variables = {"SLURM_CONF": folder / "slurm.conf"}
        daemons += [lab.start("slurmctld", "-D", env=variables)]
        daemons += [lab.start("slurmd", "-D", "-N", node, env=variables) for node in nodes]
        eventually(
            lambda: lab.start("sinfo", "-ho", "%D %t", env=variables).ends().out == "4 idle\n", "four idle nodes"
        )
        yield variables
        for daemon in reversed(daemons):
            daemon.kill()


def test_the_slurm_recipe_makes_one_world_of_32(lab, slurm):
    lab.start("sbatch", "--wait", ROOT / "deploy/slurm.sbatch", *EXAMPLE, env=slurm).ends(seconds=100)
    saved = lab.tracker("logs", "--file", "job-1.jsonl").ends()
    assert sorted(saved.messages) == [(rank, f"ack:{rank}") for rank in range(32)]


def test_srun_needs_no_other_set_up_and_a_failure_is_named(lab, slurm):
    script = lab.script("with bootstrap() as group: assert group.rank != 5 and group.world_size == 8; group.barrier()")
    job = lab.start("srun", "--nodes=4", "tracker", "run", "-n", 2, "--", sys.executable, script, env=slurm)
    assert "First failure: rank 5 on" in job.ends(1).err
