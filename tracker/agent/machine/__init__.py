"""What this machine has: GPUs, NUMA nodes, and the limits of its cgroups."""
