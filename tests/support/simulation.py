"""Drives the real core, engine and sessions through seeded schedules of faults, with a fake clock and network.

python -m support.simulation --schedules 100000 [--healing | --checks]
python -m support.simulation --seed 1234 [--healing | --checks]          replays one, and prints what happens
"""

import argparse
import multiprocessing
from collections import Counter
from functools import partial

from support.simulated_checks import CheckingWorld
from support.simulated_healing import HealingWorld
from support.simulated_world import World


def simulate(seed, healing=False, checks=False, verbose=False):
    try:
        return (CheckingWorld if checks else HealingWorld if healing else World)(seed, verbose).run()
    except Exception as error:
        replay = f"python -m support.simulation --seed {seed}{' --healing' * healing}{' --checks' * checks}"
        raise AssertionError(f"{error!r}; replay it with: {replay}") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--healing", action="store_true")
    parser.add_argument("--checks", action="store_true")
    asked = parser.parse_args()
    play = partial(simulate, healing=asked.healing, checks=asked.checks)
    if asked.seed is not None:
        print(play(asked.seed, verbose=True))
    else:
        with multiprocessing.Pool() as pool:
            results = pool.imap(play, range(asked.schedules), chunksize=50)
            print(dict(Counter(kind for result in results for kind in ([result] if type(result) is str else result))))
