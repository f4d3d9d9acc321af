"""Formation time against size."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt


def draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for (name, curve), marker in zip(curves.items(), itertools.cycle("osD^vPX*h"), strict=False):
        ours = name.startswith("ours")
        axes.loglog(list(curve), list(curve.values()), marker=marker, label=name, linestyle="-" if ours else "--")
    axes.set(xlabel="ranks", ylabel="seconds until the last knows its rank", title="Formation time, all on one machine")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
