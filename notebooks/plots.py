"""Draw or compare run folders.

python notebooks/plots.py runs/ppo-*                      # score and KL, one line a run
python notebooks/plots.py runs/a runs/b --metrics ppo/policy/clipfrac --output clip.png
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, Any]]
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 90, "legend.frameon": False})


def read_log(folder: str | Path, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
    """Read a log of a run folder. A run that is still going may have half a last line, which is left out."""
    return [json.loads(line) for line in (Path(folder) / name).read_text().split("\n")[:-1]]


def column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row.get(name) for row in rows], dtype=float)


def smooth(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and the `window` - 1 before it, skipping gaps."""
    known, ones = ~np.isnan(values), np.ones(window)
    sums, counts = (np.convolve(series, ones)[: len(values)] for series in (np.nan_to_num(values), known))
    return sums / np.where(counts > 0, counts, np.nan)


def panels(count: int) -> tuple[Figure, Any]:
    figure, axes = plt.subplots(1, count, figsize=(4.6 * count, 3.3), layout="constrained", squeeze=False)
    return figure, axes[0]


def curves(runs: Mapping[str, Rows], metrics: Sequence[str], window: int = 5) -> Figure:
    """One panel for each metric and one line for each run: a running mean, over the raw values in pale."""
    figure, axes = panels(len(metrics))
    for axis, metric in zip(axes, metrics, strict=True):
        for label, rows in runs.items():
            updates, values = np.arange(1, len(rows) + 1), column(rows, metric)
            (line,) = axis.plot(updates, smooth(values, window), label=label)
            axis.plot(updates, values, color=line.get_color(), alpha=0.2)
        axis.set(xlabel="update", title=metric)
        axis.xaxis.get_major_locator().set_params(integer=True)
    axes[0].legend()
    return figure


def spread(variants: Mapping[str, np.ndarray], window: int = 5) -> Figure:
    """Score against update and against KL. Each array is [seeds, 2, updates]; a band spans the seeds."""
    figure, (by_update, by_kl) = panels(2)
    for label, runs in variants.items():
        scores, kls = np.apply_along_axis(smooth, 2, runs, window).transpose(1, 0, 2)
        updates = np.arange(1, scores.shape[1] + 1)
        (line,) = by_update.plot(updates, scores.mean(0), label=f"{label}, {len(runs)} seed{'s' * (len(runs) > 1)}")
        by_update.fill_between(updates, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
        by_kl.plot(kls.T, scores.T, color=line.get_color(), linewidth=1)
    by_update.set(xlabel="update", ylabel=f"score, mean of the last {window} updates")
    by_kl.set(xlabel="KL from the reference, a response")
    by_update.legend(fontsize="small")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders")
    parser.add_argument("--metrics", nargs="+", help="columns of metrics.jsonl (default: score, and KL if logged)")
    parser.add_argument("--window", type=int, default=5, help="updates in the running mean (default: 5)")
    parser.add_argument("--output", default="curves.png", help="the picture to write (default: curves.png)")
    args = parser.parse_args(argv)
    for folder in args.folders:
        if not (folder / "metrics.jsonl").is_file() or not read_log(folder):
            parser.error(f"{folder} has no metrics. Give a run folder with at least one update.")
    names = [folder.name for folder in args.folders]
    runs = {path.name if names.count(path.name) == 1 else str(path): read_log(path) for path in args.folders}
    logged = sorted({name for rows in runs.values() for row in rows for name in row})
    metrics = args.metrics or [name for name in ("objective/score", "objective/kl", "loss") if name in logged]
    if unknown := set(metrics) - set(logged):
        parser.error(f"No run logged {', '.join(unknown)}. Choose from {', '.join(logged)}.")
    curves(runs, metrics, max(args.window, 1)).savefig(args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
