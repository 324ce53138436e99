"""Draw run folders, and the pictures that the notebooks use.

python notebooks/plots.py runs/ppo-*                      # score and KL, one line a run
python notebooks/plots.py runs/a runs/b --metrics ppo/policy/clipfrac --output clip.png
"""

import argparse
import html
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import to_hex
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


def draw_seeds(axes: Sequence[Any], label: str, runs: Rows, window: int, colour: str) -> None:
    """Draw score against update, as the seeds' mean in a band that spans them, and against KL, a line a seed."""
    scores, kls = (np.array([smooth(np.array(run[key], float), window) for run in runs]) for key in ("score", "kl"))
    updates, (by_update, by_kl) = np.arange(1, scores.shape[1] + 1), axes
    by_update.plot(updates, scores.mean(0), color=colour, label=label)
    by_update.fill_between(updates, scores.min(0), scores.max(0), color=colour, alpha=0.2, linewidth=0)
    by_update.xaxis.get_major_locator().set_params(integer=True)
    by_update.set(xlabel="update")
    by_kl.plot(kls.T, scores.T, color=colour, linewidth=1)
    by_kl.set(xlabel="KL from the reference")


def spread(variants: Mapping[str, Rows], window: int = 4) -> Figure:
    """Draw variants together. Each has a row for each seed, with the lists `score` and `kl`."""
    figure, axes = panels(2)
    for number, (label, runs) in enumerate(variants.items()):
        draw_seeds(axes, f"{label}, {len(runs)} seed{'s' * (len(runs) > 1)}", runs, window, f"C{number}")
    axes[0].set(ylabel=f"score, mean of the last {window} updates")
    axes[0].legend(fontsize="small")
    return figure


def against_first(variants: Mapping[str, Rows], window: int = 4) -> Figure:
    """As `spread`, but each variant has a column of its own, with the first variant behind it in grey."""
    (first, baseline), *others = variants.items()
    size = (0.6 + 2.2 * len(others), 5)
    figure, axes = plt.subplots(2, len(others), figsize=size, layout="constrained", sharey=True, squeeze=False)
    for pair, (label, runs) in zip(axes.T, others, strict=True):
        draw_seeds(pair, first, baseline, window, "grey")
        draw_seeds(pair, label, runs, window, "C3")
        pair[0].set_title(label, color="C3", fontsize="medium")
    figure.suptitle(f"Grey is {first}. Each point is the mean of the last {window} updates.", fontsize="medium")
    for axis in axes[:, 0]:
        axis.set(ylabel="score")
    return figure


def lines(x: Any, series: Mapping[str, Any], xlabel: str, ylabel: str) -> Figure:
    figure, (axis,) = panels(1)
    for label, y in series.items():
        axis.plot(x, y, label=label)
    axis.set(xlabel=xlabel, ylabel=ylabel)
    axis.legend()
    return figure


def bars(values: Mapping[str, float], xlabel: str) -> Figure:
    figure, axis = plt.subplots(figsize=(7, 0.9 + 0.27 * len(values)), layout="constrained")
    axis.bar_label(axis.barh(list(values), list(values.values())), fmt="%.3g", padding=3)
    axis.set(xlabel=xlabel)
    axis.margins(x=0.15, y=0.02)
    axis.invert_yaxis()
    return figure


def coloured_tokens(tokens: Sequence[str], values: Sequence[float], limit: float) -> str:
    """Return HTML with each token on red if its value is negative, and on blue if positive. Text stays text."""
    spans = []
    for token, value in zip(tokens, values, strict=True):
        colour = to_hex(plt.colormaps["RdBu"](0.5 + 0.3 * np.clip(value / (limit or 1), -1, 1)))
        text = html.escape("".join(char if char.isprintable() else repr(char)[1:-1] for char in token))
        spans.append(f'<span title="{value:.3f}" style="background:{colour};color:black;white-space:pre">{text}</span>')
    return "".join(spans)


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
