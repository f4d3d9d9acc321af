"""Under a real mpirun and a real Slurm."""

import os
import pty
import re
import sys

import pytest

from support.debugged import BREAKS_ON_RANK_1, piped
from support.lab import ROOT, eventually, free_port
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


def test_the_slurm_recipe_gives_32_ranks_their_gpus_and_all_cpus(lab, slurm):
    shows = "echo $WORLD_SIZE $LOCAL_RANK $CUDA_VISIBLE_DEVICES $(env -u OMP_NUM_THREADS nproc)"
    lab.start("sbatch", "--wait", ROOT / "deploy/slurm.sbatch", "sh", "-c", shows, **slurm).ends()
    saved = lab.tracker("logs", "--file", "job-1.jsonl").ends()
    assert sorted(saved.messages) == [(rank, f"32 {rank % 8} 0,1,2,3,4,5,6,7 {os.cpu_count()}") for rank in range(32)]


def test_slurms_layouts(lab, slurm):
    shows = "sh", "-c", "echo $RANK $WORLD_SIZE $LOCAL_RANK $(hostname)"

    def srun(words, **variables):
        return lab.start("srun", *words.split(), *shows, **{**slurm, "env": {**slurm["env"], **variables}})

    def world(job):
        return [text for _, text in sorted(job.ends().messages)]

    two_tasks = srun("-N1 --ntasks-per-node=2 --gpus-per-task=2 tracker run -n gpu")
    assert world(two_tasks) == [f"{rank} 4 {rank % 2} n1" for rank in range(4)]
    (lab.folder / "order").write_text("n3\nn2\n")
    assert world(srun("-n2 -m arbitrary tracker run", SLURM_HOSTFILE="order")) == ["0 2 0 n3", "1 2 0 n2"]
    c10d = "-N2 tracker run --nnodes 2 --nproc_per_node 1 --rdzv_id 5 --rdzv_backend c10d --rdzv_endpoint n1:29500"
    assert world(srun(c10d)) == ["0 2 0 n1", "1 2 0 n2"]

    shows = "sh", "-c", "echo up; until [ -e go ]; do sleep 0.1; done"
    jobs = [srun("-N1 -n2 -w n4 --oversubscribe tracker run") for _ in range(2)]
    eventually(lambda: all(len(job.messages) == 2 for job in jobs), "two jobs on one node")
    lab.touch()
    assert [job.wait() for job in jobs] == [0, 0]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_an_interactive_shell_is_no_task_but_what_it_sruns_is(lab, slurm, mpi):
    master, slave = pty.openpty()
    shell = lab.start(
        "srun",
        f"--mpi={mpi}",
        "-N1",
        "--ntasks-per-node=2",
        "--pty",
        "bash",
        "--norc",
        stdin=slave,
        stdout=slave,
        **slurm,
    )
    hello = " ".join(map(str, EXAMPLE))
    typed = [
        f"tracker run -n 3 -- {hello} > own",
        f"tracker serve -n 2 --address-file job >bare & for i in 1 2; do TRACKER_ADDRESS_FILE=job {hello} & done; wait",
        f"srun --overlap sh -c 'tracker run -n 2 -- {hello}; true' > inner < /dev/null; exit",
    ]
    os.write(master, "\n".join([*typed, ""]).encode())
    shell.ends()
    acks = [len(re.findall("ack:", (lab.folder / name).read_text())) for name in ("own", "bare", "inner")]
    assert (acks, "ack:3" in (lab.folder / "inner").read_text()) == ([3, 2, 4], True)


def test_srun_needs_no_other_set_up_and_a_failure_is_named(lab, slurm):
    script = lab.script("with bootstrap() as group: assert group.rank != 5 and group.world_size == 8; group.barrier()")
    job = lab.start("srun", "--nodes=4", "tracker", "run", "-n", 2, "--", sys.executable, script, **slurm)
    assert "First failure: rank 5 on n3" in job.ends(1).err


def test_ranks_get_their_grace_when_slurm_preempts_the_job(lab, slurm):
    script = lab.plain("""
        import os, signal, time
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        print("up", flush=True)
        while not asked: time.sleep(0.05)
        time.sleep(4)
        open(f"saved{os.environ['RANK']}", "w")
        """)
    job = lab.start("srun", "--nodes=2", "--exclusive", "tracker", "run", "--grace", 25, script, **slurm)
    eventually(lambda: len(job.messages) == 2)
    lab.start("srun", "--partition=urgent", "--nodes=4", "--exclusive", "true", **slurm).ends()
    job.wait()
    assert "PREEMPTION" in job.err and sorted(path.name for path in lab.folder.glob("saved*")) == ["saved0", "saved1"]


def test_a_launcher_that_is_refused_for_good_ends_its_step_with_the_remedy(lab, slurm):
    homeless = "HOME=$PWD/home$SLURM_PROCID exec tracker run true"
    job = lab.start("srun", "--nodes=3", "sh", "-c", homeless, **slurm)
    assert job.wait() != 0
    assert "TRACKER_TOKEN" in job.err and "ending Slurm's step 1.0" in job.err and "scancel has" not in job.err


@pytest.mark.parametrize("nodes", ["n[3-4]", "n[1-2]"], ids=["other nodes", "the same nodes"])
def test_a_batch_job_that_a_task_submits_goes_by_its_own_allocation(lab, slurm, nodes):
    shows = "sh -c 'echo $WORLD_SIZE $(hostname)'"
    script = f"#!/bin/sh\ntracker run {shows} > alone && srun --cpu-bind=none tracker run {shows} > spread\n"
    (lab.folder / "job.sh").write_text(script)
    submit = f"[ $SLURM_PROCID = 1 ] || sbatch --wait -N2 -w '{nodes}' job.sh"
    lab.start("srun", "-N2", "-w", "n[1-2]", "--mpi=pmi2", "sh", "-c", submit, **slurm).ends()
    alone, spread = (sorted(re.findall(r"\] (.*)", (lab.folder / name).read_text())) for name in ("alone", "spread"))
    assert (alone, spread) == ([f"1 n{nodes[2]}"], [f"2 n{nodes[2]}", f"2 n{nodes[4]}"])


def test_a_far_rank_is_debugged_under_srun(lab, slurm):
    job = lab.start("srun", "--nodes=2", "tracker", "run", "--debug", lab.plain(BREAKS_ON_RANK_1), **slurm)
    job.expect("^Held: rank 1 ")
    assert "\n'n2'\n" in piped(lab, "p os.uname().nodename\n", **slurm).out
    job.ends()
