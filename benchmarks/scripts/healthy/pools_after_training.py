# n=1
"""Training with no known total, and then silent calls to a slow service: from threads, and from processes."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

CALLS = int(10 * float(os.environ["W"]))


def ask(prompt):
    time.sleep(0.4)
    return prompt


if __name__ == "__main__":
    for step in range(1, 40):
        time.sleep(0.05)
        print(f"step {step} loss {1 / step:.3f}")
    with ThreadPoolExecutor(2) as threads:
        wait([threads.submit(ask, prompt) for prompt in range(CALLS)])
    with multiprocessing.Pool(2) as processes:
        processes.map(ask, range(CALLS))
