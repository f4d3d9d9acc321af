#!/bin/sh
# sbatch --time=4:00:00 deploy/slurm.sbatch train.py
# To be told of failures, stalls and the end, export TRACKER_NOTIFY first.
# Afterwards, `tracker report ID` and `tracker logs ID` take Slurm's id for the job.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# A job that is requeued runs this script again, and adds to its output.
#SBATCH --requeue
#SBATCH --open-mode=append

# One launcher runs on each node, with all of that node's CPUs, however many it has. It starts a rank for each GPU.
# Whatever the site's defaults, a launcher that exits must not end the others: they may still heal, save or requeue.
# Ahead of the time limit, and on preemption, the ranks get SIGTERM and can save, and the job is requeued.
srun --whole --cpu-bind=none --kill-on-bad-exit=0 --wait=0 \
    tracker run -n gpu --requeue --max-restarts 3 --log-file "job-$SLURM_JOB_ID.jsonl" -- "$@"
