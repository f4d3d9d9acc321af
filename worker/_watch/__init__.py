"""From what a probe and /proc show of a rank, to its state. Launchers use it, and so do workers that have none."""
