"""`python -m tracker`."""

from cluster_tracker import main

main()
