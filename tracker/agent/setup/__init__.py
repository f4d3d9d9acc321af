"""From the command line and the surroundings to what this launcher runs, hosts and joins."""
