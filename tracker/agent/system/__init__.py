"""The operating system as the launcher uses it: its loop, clock, processes, pipes and sockets."""
