#!/bin/sh
# sbatch deploy/slurm.sbatch python train.py
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1

# A port of this job's own, in case another job shares the first node.
port=$((20000 + SLURM_JOB_ID % 10000))

srun tracker run -n 8 --port "$port" --max-restarts 3 --log-file "job-$SLURM_JOB_ID.jsonl" -- "$@"
