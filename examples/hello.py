"""The smallest job: tracker run -n 4 -- python examples/hello.py"""

from worker import bootstrap, log_tracker

with bootstrap() as group:
    log_tracker(f"ack:{group.rank}")
