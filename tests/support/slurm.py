"""A real Slurm, in network namespaces."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from support.lab import eventually
from support.network import need

SLURM_CONF = """
ClusterName=test
SlurmctldHost=n1
SlurmUser=root
AuthInfo=socket={folder}/socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/ctld.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
TaskPlugin=task/affinity
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n[1-3] CPUs={cpus} Gres=gpu:8
NodeName=n4 CPUs={last_cpus} Gres=gpu:8
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:4
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=graceful Nodes=ALL GraceTime=120
"""


@pytest.fixture
def slurm(lab, network, request):
    """Four nodes, each a host of its own. Gives the options that start a command on the first.

    Its parameter is the last node's number of CPUs.
    """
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
        sizes = {"cpus": os.cpu_count(), "last_cpus": getattr(request, "param", os.cpu_count())}
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, **sizes))
        for number in range(8):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Never used, but slurmd must load one.
        on_first = {"env": {"SLURM_CONF": folder / "slurm.conf"}, "prefix": nodes[0]}
        daemons += [lab.start("slurmctld", "-D", **on_first)]
        daemons += [lab.start("slurmd", "-D", env=on_first["env"], prefix=node) for node in nodes]
        eventually(lambda: lab.start("sinfo", "-ho", "%D %t", **on_first).ends().out == "4 idle\n", "four idle nodes")
        yield on_first
        for daemon in reversed(daemons):
            daemon.kill()
