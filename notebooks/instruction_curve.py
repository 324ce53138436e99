"""Draw the README's picture from a run of examples/instructions: python notebooks/instruction_curve.py runs/follow"""

import argparse
from pathlib import Path

import plots

PICTURE = plots.PIPELINE.parent / "instructions.png"


def draw(folder: Path) -> None:
    training, held_out = (plots.read_log(folder / "rl", name) for name in ("metrics.jsonl", "eval.jsonl"))
    updates, rewards = plots.column(training, "update"), plots.column(training, "rewards/guarded/mean")
    figure, (axis,) = plots.panels(1)
    axis.plot(updates, rewards, "C0", alpha=0.2)
    axis.plot(updates, plots.smooth(rewards, 10), "C0", label="training, mean of 10 updates")
    tested = plots.column(held_out, "rewards/guarded/category=trained_kinds")
    axis.plot(plots.column(held_out, "update"), tested, "C1o", label="held out")
    axis.set(xlabel="update", ylabel="reward")
    axis.legend(loc="lower right")
    title = f"After the warm start, GRPO takes the held-out reward from {tested[0]:.2f} to {tested[-1]:.2f}"
    plots.headline(axis, title, width=80)
    figure.set_size_inches(6.5, 2.4)
    figure.savefig(PICTURE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the run's --output_dir")
    draw(parser.parse_args().folder)
