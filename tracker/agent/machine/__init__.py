"""What this machine has, and how it fares: its memory, disks, GPUs, links and NUMA nodes."""
