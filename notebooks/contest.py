"""A fair comparison of training methods, by a sweep of the learning rate.

A new method often wins only because its learning rate happens to suit it. So each method is run at every one of some
learning rates, on the same seeds, and keeps the one at which its curve has the highest mean.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import plots

SEEDS = [1, 2, 3]
COLOURS = "grey", "C0", "C1", "C2", "C3"


def contest(axis: Any, case: str, ways: Mapping[str, Callable], rates: Sequence[float], every: int = 1) -> None:
    """Draw each method at the best of these learning rates, and print where it ends at that one and at the others.

    Each of `ways` is a method: a function of a seed and a learning rate that returns a curve, with a point for every
    `every` updates.
    """
    print(case)
    for (label, train), colour in zip(ways.items(), COLOURS, strict=False):
        curves = {rate: np.array([train(seed, rate) for seed in SEEDS]) for rate in rates}  # each [seeds, points]
        best = max(curves, key=lambda rate: curves[rate].mean())
        plots.band(axis, label, curves[best], colour, x=every * np.arange(curves[best].shape[1]))
        ends = " ".join(f"{end:.2f}" for end in curves[best][:, -1])
        print(f"  {label:33} best learning rate {best:<6} curve's mean {curves[best].mean():.2f}, seeds end at {ends}")
        if others := [f"{curves[rate][:, -1].mean():.2f} at {rate}" for rate in rates if rate != best]:
            print(f"  {'':33} at the others they end, on average, at {', '.join(others)}")
    axis.legend(fontsize="small")
    plots.headline(axis, case)
