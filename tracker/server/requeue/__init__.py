"""--requeue: a job that is longer than Slurm's time limit saves in time, and goes back into the queue."""
