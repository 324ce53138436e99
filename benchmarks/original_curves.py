"""Let ppo.py run freely on a tiny model, and draw its learning curves over those of OpenAI's trainer of 2019.

    python benchmarks/original_curves.py

OpenAI's curves, the model, the prompts and the settings are in tests/reference/runs/curves2019.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import ppo  # noqa: E402

CASE = ROOT / "tests/reference/runs/curves2019"
WINDOW = 10  # updates
Curves = dict[str, np.ndarray]  # [seeds, updates] for each metric
PANELS = {
    "objective/score": "score",
    "objective/kl": "KL from the reference",
    "objective/kl_coef": "KL coefficient",
    "objective/entropy": "entropy of a response",
    "ppo/policy/clipfrac": "share of tokens clipped",
    "ppo/val/error": "critic's squared error",
}


def original_curves() -> Curves:
    return {name: np.array(seeds) for name, seeds in json.loads((CASE / "curves.json").read_text()).items()}


def our_curves(seeds: Iterable[int], **changes: Any) -> Curves:
    """Train once for each seed, with the original's settings and any `changes`."""
    settings = json.loads((CASE / "case.json").read_text())["flags"] | changes
    settings |= {"model": str(CASE / "model"), "dataset": str(CASE / "prompts.jsonl"), "device": "cpu"}
    runs = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            ppo.train(ppo.Config(**settings, seed=seed, output_dir=folder), [f"{CASE}/rule_reward.py:rule_reward"])
            runs.append([json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()])
    return {name: np.array([[row[name] for row in run] for run in runs]) for name in original_curves()}


def gaps(ours: Curves, theirs: Curves) -> dict[str, float]:
    """For each metric, return the largest gap between the two trainers' means over a window, in standard errors."""
    largest = {}
    for name in theirs:
        # A run's updates depend on each other, so each seed gives one number to a window.
        a, b = (curves[name].reshape(len(curves[name]), -1, WINDOW).mean(2) for curves in (ours, theirs))
        # This is Student's t. Both trainers' seeds estimate the variance, so ours may be few.
        variance = (len(a) * a.var(0) + len(b) * b.var(0)) / (len(a) + len(b) - 2)
        error = np.sqrt(variance * (1 / len(a) + 1 / len(b)))
        # The KL coefficient starts alike for every seed. There only the reference run's five digits limit the match.
        largest[name] = float(np.max(abs(a.mean(0) - b.mean(0)) / error.clip(min=1e-4 * abs(b.mean(0)) + 1e-12)))
    return largest


def draw(ours: Curves, theirs: Curves) -> Figure:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    figure.suptitle(
        "ppo.py learns as OpenAI's trainer of 2019 does, on a tiny model (a random GPT-2 of one layer)\n"
        f"Each draws its own samples. Lines are means of {len(ours['objective/kl'])} seeds, and bands their range."
    )
    for axis, (name, title) in zip(figure.subplots(2, 3).flat, PANELS.items(), strict=True):
        for label, curves, colour, width in ("OpenAI, TensorFlow 1", theirs, "C1", 2.8), ("ppo.py", ours, "C0", 1.2):
            seeds = curves[name]
            updates = np.arange(1, seeds.shape[1] + 1)
            axis.fill_between(updates, seeds.min(0), seeds.max(0), color=colour, alpha=0.2, linewidth=0)
            axis.plot(updates, seeds.mean(0), color=colour, linewidth=width, label=label)
        axis.set(xlabel="update", ylabel=title)
        axis.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", default=ROOT / "docs/images/curves2019.png", help="the picture to write")
    output = parser.parse_args().output
    torch.set_num_threads(1)  # Tensors this small only wait for a second thread.
    ours, theirs = our_curves(json.loads((CASE / "case.json").read_text())["seeds"]), original_curves()
    print(f"The largest gap between the two means over {WINDOW} updates, in standard errors:")
    for name, gap in gaps(ours, theirs).items():
        print(f"  {name:22}{gap:5.2f}")
    draw(ours, theirs).savefig(output, dpi=90)
    print(f"Wrote {output}")


if __name__ == "__main__":
    main()
