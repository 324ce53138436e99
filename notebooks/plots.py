"""Draw run folders, and the pictures that the notebooks use.

python notebooks/plots.py runs/ppo-*                      # reward and KL, one line a run
python notebooks/plots.py runs/a runs/b --metrics ppo/policy/clipfrac --output clip.png
"""

import argparse
import html
import itertools
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))  # so that a clone need not be installed
import rlhf_tools.runs

from rlhf_support.console import short_errors

Rows = Sequence[Mapping[str, Any]]
PIPELINE = Path(__file__).resolve().parents[1] / "docs/images/pipeline.png"  # rendered from pipeline.svg
LABELS = {
    "score": "score",
    "kl": "KL from the reference",
    "stopped": "fraction of responses that stop",
    "clipfrac": "fraction of tokens clipped",
}
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 90, "legend.frameon": False})


def read_log(folder: str | Path, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
    """Read a log of a run folder. A run that is still going may have half a last line, which is left out."""
    return rlhf_tools.runs.read_log(Path(folder) / name)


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


def headline(axis: Any, title: str, width: int = 48) -> None:
    """Give a panel a title that states its point, wrapped to fit."""
    axis.set_title(textwrap.fill(title, width), fontsize="medium")


def curves(runs: Mapping[str, Rows], metrics: Sequence[str], window: int = 5, titles: Sequence[str] = ()) -> Figure:
    """One panel for each metric and one line for each run: a running mean, over the raw values in pale."""
    figure, axes = panels(len(metrics))
    for axis, metric, title in zip(axes, metrics, titles or metrics, strict=True):
        for label, rows in runs.items():
            updates, values = np.arange(1, len(rows) + 1), column(rows, metric)
            (line,) = axis.plot(updates, smooth(values, window), label=label)
            axis.plot(updates, values, color=line.get_color(), alpha=0.2)
        axis.set(xlabel="update", ylabel=metric if titles else "")
        axis.xaxis.get_major_locator().set_params(integer=True)
        headline(axis, title)
    axes[0].legend()
    return figure


def band(axis: Any, label: str, seeds: Any, colour: str, x: Any = None) -> None:
    """Draw the mean of `seeds` [seeds, updates] as a line, in a band from the lowest seed to the highest."""
    seeds = np.array(seeds, float)
    x = np.arange(1, seeds.shape[1] + 1) if x is None else x
    axis.plot(x, seeds.mean(0), color=colour, label=label)
    axis.fill_between(x, seeds.min(0), seeds.max(0), color=colour, alpha=0.2, linewidth=0)
    axis.xaxis.get_major_locator().set_params(integer=True)
    axis.set(xlabel="update")


def smoothed(runs: Rows, metric: str, window: int) -> np.ndarray:
    return np.array([smooth(np.array(run[metric], float), window) for run in runs])


def spread(variants: Mapping[str, Rows], window: int = 4, titles: Sequence[str] = ("score", "KL")) -> Figure:
    """Draw the score and the KL against updates. Each variant has a row for each seed, with `score` and `kl`."""
    figure, axes = panels(2)
    for axis, metric, title in zip(axes, ("score", "kl"), titles, strict=True):
        for number, (label, runs) in enumerate(variants.items()):
            seeds = f"mean and range of {len(runs)} seeds" if len(runs) > 1 else "one seed"
            band(axis, f"{label}: {seeds}", smoothed(runs, metric, window), f"C{number}")
        axis.set(ylabel=LABELS[metric])
        headline(axis, title)
    axes[0].legend(fontsize="small", loc="lower right")
    return figure


class Point(NamedTuple):
    """What one panel of `against_first` shows."""

    title: str
    metric: str = "score"
    updates: int | None = None  # draw only this many, and do not smooth them


def against_first(variants: Mapping[str, Rows], window: int = 4, points: Mapping[str, Point] | None = None) -> Figure:
    """Give each variant a panel, with the first variant behind it in grey. `points` says what each panel shows."""
    (_, default), *others = variants.items()
    across = min(len(others), 3)
    down = -(-len(others) // across)
    figure = plt.figure(figsize=(3.9 * across, 3 * down), layout="constrained")
    for place, (label, runs) in enumerate(others, 1):
        axis, point = figure.add_subplot(down, across, place), (points or {}).get(label, Point(label))
        for name, seeds, colour in ("default", default, "grey"), (label, runs, "C3"):
            band(axis, name, smoothed(seeds, point.metric, 1 if point.updates else window)[:, : point.updates], colour)
        axis.set(ylabel=LABELS[point.metric])
        axis.legend(fontsize="small")
        headline(axis, point.title, width=40)
    return figure


def by_seed(variants: Mapping[str, Rows], window: int = 4, title: str = "") -> Figure:
    """Draw each run's last score, with the variants side by side and a marker for each seed."""
    figure, axis = plt.subplots(figsize=(6.4, 3.3), layout="constrained")
    scores = [smoothed(runs, "score", window)[:, -1] for runs in variants.values()]
    for seed, (row, marker) in enumerate(zip(zip(*scores, strict=False), itertools.cycle("os^Dv")), 1):
        axis.plot(list(variants), row, marker, label=f"seed {seed}")
    axis.set(ylabel=f"score, mean of the last {window} updates")
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    headline(axis, title, width=70)
    return figure


def lines(x: Any, series: Mapping[str, Any], xlabel: str, ylabel: str, title: str = "") -> Figure:
    figure, (axis,) = panels(1)
    for label, y in series.items():
        axis.plot(x, y, label=label)
    axis.set(xlabel=xlabel, ylabel=ylabel)
    axis.legend()
    headline(axis, title)
    return figure


def bars(values: Mapping[str, float], xlabel: str, title: str = "", number_format: str = "%.3g") -> Figure:
    figure, axis = plt.subplots(figsize=(7, 0.9 + 0.3 * bool(title) + 0.27 * len(values)), layout="constrained")
    axis.bar_label(axis.barh(list(values), list(values.values())), fmt=number_format, padding=3)
    axis.set(xlabel=xlabel)
    axis.margins(x=0.15, y=0.02)
    axis.invert_yaxis()
    figure.suptitle(title, fontsize="medium")
    return figure


def grouped_bars(series: Mapping[str, Mapping[str, float]], ylabel: str, title: str) -> Figure:
    """Draw a group of bars for each key of the series, with a bar for each series. The first series is grey."""
    figure, axis = plt.subplots(figsize=(7.4, 3.3), layout="constrained")
    groups, width = list(next(iter(series.values()))), 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        x, colour = np.arange(len(groups)) - 0.4 + (number + 0.5) * width, f"C{number - 1}" if number else "grey"
        drawn = axis.bar(x, [values[group] for group in groups], width, label=label, color=colour)
        axis.bar_label(drawn, fmt="%.2f", fontsize="small")
    axis.set(xticks=range(len(groups)), xticklabels=groups, ylabel=ylabel)
    axis.margins(y=0.1)
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    headline(axis, title, width=80)
    return figure


def coloured_tokens(tokens: Sequence[str], values: Sequence[float], limit: float) -> str:
    """Return HTML with each token on red if its value is negative, and on blue if positive. Text stays text."""
    spans = []
    for token, value in zip(tokens, values, strict=True):
        colour = to_hex(plt.colormaps["RdBu"](0.5 + 0.3 * np.clip(value / (limit or 1), -1, 1)))
        text = html.escape("".join(char if char.isprintable() else repr(char)[1:-1] for char in token))
        spans.append(f'<span title="{value:.3f}" style="background:{colour};color:black;white-space:pre">{text}</span>')
    return "".join(spans)


def token_map(rows: Mapping[str, Sequence[str]], values: Any, label: str, title: str) -> Figure:
    """Draw rows of tokens [rows, T], each under its heading: on red if its value is negative, on blue if positive."""
    values = np.array(values, float)
    limit = np.abs(values).max() or 1
    table = np.full((2 * len(values), values.shape[1]), np.nan)
    table[1::2] = values  # The blank line above each row holds its heading.
    figure, axis = plt.subplots(figsize=(11, 0.7 + 0.65 * len(rows)), layout="constrained")
    pale = ListedColormap(plt.colormaps["RdBu"](np.linspace(0.2, 0.8, 255)))  # Black text stays legible on these.
    figure.colorbar(axis.imshow(table, cmap=pale, vmin=-limit, vmax=limit, aspect="auto"), label=label)
    # `ascii` spells out new lines and whatever the font may lack, and `parse_math` keeps a "$" from starting a formula.
    style: dict[str, Any] = {"va": "center", "fontsize": "small", "parse_math": False}
    for row, (heading, tokens) in enumerate(rows.items()):
        axis.text(-0.5, 2 * row + 0.1, ascii(heading)[1:-1], **style)
        for place, token in enumerate(tokens):
            axis.text(place, 2 * row + 1, ascii(token.strip(" "))[1:-1], ha="center", **style)
    axis.set_axis_off()
    headline(axis, title, width=110)
    return figure


def metrics_of(folder: Path) -> list[dict[str, Any]]:
    """Return a folder's metrics. If it records its rewards, each row gains their sum, in their own units."""
    if not (folder / "config.json").is_file():
        return read_log(folder)
    run = rlhf_tools.runs.read_folder(folder)
    for row in run.metrics:
        reward = rlhf_tools.runs.reward_in(run, row)
        if reward is not None:
            row["reward"] = reward
    return run.metrics


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders")
    parser.add_argument("--metrics", nargs="+", help="columns of metrics.jsonl (default: the reward and the KL)")
    parser.add_argument("--window", type=int, default=5, help="updates in the running mean (default: 5)")
    parser.add_argument("--output", default="curves.png", help="the picture to write (default: curves.png)")
    args = parser.parse_args(argv)
    runs = {}
    for name, folder in zip(rlhf_tools.runs.short_names(args.folders), args.folders, strict=True):
        with short_errors():
            runs[name] = metrics_of(folder) if (folder / "metrics.jsonl").is_file() else []
        if not runs[name]:
            parser.error(f"{folder} has no metrics. Give a run folder with at least one update.")
    logged = sorted({name for rows in runs.values() for row in rows for name in row})
    # PPO's score has a scale of its own in each run, so the reward takes its place if every run has one.
    score = "reward" if all(any("reward" in row for row in rows) for rows in runs.values()) else "objective/score"
    metrics = args.metrics or [name for name in (score, "objective/kl", "loss") if name in logged] or logged[:1]
    if unknown := set(metrics) - set(logged):
        parser.error(f"No run logged {', '.join(unknown)}. Choose from {', '.join(logged)}.")
    with plt.rc_context({"text.parse_math": False}), short_errors():  # A "$" in a name must not start a formula.
        curves(runs, metrics, max(args.window, 1)).savefig(args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
