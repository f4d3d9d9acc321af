#!/bin/sh
# sbatch deploy/slurm.sbatch train.py
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# Two minutes before the time limit, the ranks get SIGTERM, and can save.
#SBATCH --signal=TERM@120

# One launcher runs on each node, and its ranks share all of that node's CPUs. It starts one for each GPU.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
    tracker run -n gpu --grace 50 --max-restarts 3 --log-file "job-$SLURM_JOB_ID.jsonl" -- "$@"
