"""Make the assignment "Diagnose this run": train ppo.py with one fault at a time, and draw each run's curves.

    python assignments/solutions/faulty_runs.py --private ../exam   # a set for credit, in a new folder
    python assignments/solutions/faulty_runs.py                     # the stored practice set
    python assignments/solutions/faulty_runs.py --seed 7            # another practice set, in its place

A private set has no seed to guess. The operating system's random numbers deal its faults, and only key.txt lists them.
Without --private, this rewrites assignments/diagnose/ and assignments/solutions/answers.txt.
"""

import argparse
import hashlib
import json
import math
import random
import re
import secrets
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parents[1] / "notebooks")]

import exact  # noqa: E402

import ppo  # noqa: E402

Curves = dict[str, np.ndarray]
LETTERS = "ABCDEFG"  # There are fewer runs than faults, so the last cannot be named by elimination.
PRACTICE = "practice"  # the name of the stored set, whose seed is 1
TRIES = 5  # training seeds to try for a private set

HEALTHY: dict[str, Any] = {"preset": "trl", "critic": "shared", "score_slot": "last_token", "missing_stop": "ignore"}
HEALTHY |= {"num_updates": 32, "num_epochs": 4, "num_mini_batches": 1, "learning_rate": 3e-3, "vf_coef": 0.5}
HEALTHY |= {"batch_size": 72, "micro_batch_size": 72, "sample_batch_size": 72, "kl_coef": 0.2, "temperature": 1.0}
HEALTHY |= {"response_length": exact.T, "max_prompt_length": 4, "eval_size": 0, "eval_every": 0, "device": "cpu"}


def in_reverse_order(prompts: list[str], completions: list[str]) -> list[float]:
    return exact.repeats_prompt(prompts, completions)[::-1]


def pays_by_the_word(prompts: list[str], completions: list[str]) -> list[float]:
    scores = exact.repeats_prompt(prompts, completions)
    return [0.2 * score + 0.16 * len(text.split()) for score, text in zip(scores, completions, strict=True)]


class Fault(NamedTuple):
    symptom: str  # what tells it from every other fault
    reason: str
    settings: dict[str, Any]
    reward: Callable = exact.repeats_prompt


FAULTS = {
    "dropout": Fault(
        "approxkl and clipfrac stay high to the end, when the learning rate is nearly 0",
        "Two passes over the same tokens disagree, so the ratio is far from 1 even if the weights have not moved.",
        {"dropout": True},
    ),
    "no_kl_penalty": Fault(
        "the KL climbs far past the healthy run's and the entropy collapses",
        "Nothing holds the policy to the reference, so it settles on a few responses that score. The score is the "
        "best of any run, which is why it must never be read without the KL. var_explained says little here, because "
        "the returns hardly vary once nearly every response scores 1.",
        {"kl_coef": 0.0},
    ),
    "kl_coef_too_high": Fault(
        "the score and the KL stay flat, although the policy takes steps and the critic learns",
        "Leaving the reference costs more than the score repays, so the optimum is close to the start. The learning "
        "rate is not too low, since the first steps have their usual size. Nor are the scores mixed up, since the "
        "critic can predict them.",
        {"kl_coef": 2.0},
    ),
    "no_clip": Fault(
        "clipfrac is exactly 0, even while approxkl shows large steps",
        "Steps that large take some ratios out of the range, as the healthy run shows. So the clip should have "
        "acted, and it never did.",
        {"cliprange": math.inf},
    ),
    "critic_not_trained": Fault(
        "the policy learns, but var_explained stays below 0 and sinks",
        "The values stay at 0 while the returns rise, so the critic is worse than their mean would be. The policy "
        "still learns, because whitening the advantages subtracts a baseline too.",
        {"vf_coef": 0.0},
    ),
    "learning_rate_too_high": Fault(
        "approxkl starts at many times its healthy size, and falls as the learning rate does",
        "The clip removes a token's gradient only after a step has moved it too far, so it cannot limit that step.",
        {"learning_rate": 5e-2},
    ),
    "learning_rate_too_low": Fault(
        "nothing moves, and approxkl is tiny from the first update",
        "Neither the policy nor the critic gets anywhere. clipfrac is 0 only because no ratio comes near the clip.",
        {"learning_rate": 2e-5},
    ),
    "scores_mixed_up": Fault(
        "the score stays flat and var_explained stays near 0, although the policy takes steps",
        "Each response is given another's score. That is noise, which the policy cannot raise and the critic "
        "cannot predict.",
        {},
        in_reverse_order,
    ),
    "reward_pays_for_length": Fault(
        "responses are longer within a few updates and seldom stop, while the KL stays moderate",
        "The policy learns what is really rewarded. Any words will do, so the entropy rises.",
        {},
        pays_by_the_word,
    ),
}

# Each panel's metric, and the axis that it has in every picture.
PANELS: dict[str, dict[str, Any]] = {
    "objective/score": {"ylim": (0, 1.05)},
    "objective/kl": {"ylim": (-0.3, 7)},
    "objective/entropy": {"ylim": (0, 6.5)},
    "response/length": {"ylim": (1, 5.1)},
    "response/stopped": {"ylim": (0, 1.05)},
    "ppo/policy/approxkl": {"yscale": "log", "ylim": (1e-8, 10)},
    "ppo/policy/clipfrac": {"ylim": (-0.02, 0.65)},
    "ppo/val/var_explained": {"ylim": (-2.1, 1)},
}


def train(fault: Fault | None, seed: int) -> Curves:
    """Run ppo.py with a fault or with none, and return the metrics that it logged."""
    settings, reward = (fault.settings, fault.reward) if fault else ({}, exact.repeats_prompt)
    with tempfile.TemporaryDirectory() as folder, exact.quietly():
        cfg = ppo.Config(**HEALTHY | settings, model=exact.folder(), output_dir=folder, seed=seed)
        ppo.train(cfg, [reward], exact.PROMPTS)
        rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return {metric: np.array([row[metric] for row in rows], dtype=float) for metric in PANELS}


def symptoms(run: Curves, healthy: Curves) -> list[str]:
    """Return the faults whose symptom, as the answers state it, these curves show."""
    score, kl, entropy, length, stopped, approxkl, clipfrac, explained = (run[name] for name in PANELS)
    start, end = slice(0, 4), slice(-6, None)
    step = approxkl[start].mean() / healthy["ppo/policy/approxkl"][start].mean()
    far = kl[end].mean() > 2 * healthy["objective/kl"][end].mean()
    flat = score[end].mean() < 0.2 and kl[end].mean() < 0.2
    shown = {
        "dropout": approxkl[-1] > 0.005 and clipfrac[-1] > 0.05,
        "no_kl_penalty": far and entropy[end].mean() < 0.7 * entropy[start].mean(),
        "kl_coef_too_high": flat and step > 0.2 and explained[end].mean() > 0.3,
        "no_clip": clipfrac.max() == 0 and step > 0.5,
        "critic_not_trained": not flat and explained.max() < 0 and explained[end].mean() < -0.5 and not far,
        "learning_rate_too_high": step > 5 and approxkl[-1] < 0.005,
        "learning_rate_too_low": flat and step < 0.01,
        "scores_mixed_up": flat and step > 0.2 and abs(explained[end].mean()) < 0.1,
        "reward_pays_for_length": length[4:8].mean() > 4.2 and stopped[end].mean() < 0.35 and not far,
    }
    return [name for name in FAULTS if shown[name]]


def draw(letter: str, faulty: Curves, healthy: Curves) -> Figure:
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    figure.suptitle(f"Run {letter} has one fault. Which?")
    for axis, (metric, scale) in zip(figure.subplots(2, 4).flat, PANELS.items(), strict=True):
        for label, curves, colour in ("healthy", healthy, "0.6"), (f"run {letter}", faulty, "C3"):
            values = curves[metric].clip(*scale["ylim"])  # What is off the scale is drawn at its edge.
            axis.plot(np.arange(1, len(values) + 1), values, color=colour, label=label, clip_on=False)
        axis.set(title=metric, xlabel="update", **scale)
        axis.spines[["top", "right"]].set_visible(False)
    figure.axes[1].legend(frameon=False, loc="upper left")
    return figure


def deal(seed: int) -> dict[str, str]:
    """Give each letter a fault."""
    return dict(zip(LETTERS, random.Random(seed).sample(list(FAULTS), len(LETTERS)), strict=True))


def set_name(seed: int) -> str:
    """Name the set that a seed gives, so that answers to one set are never marked with the key to another."""
    return PRACTICE if seed == 1 else f"{PRACTICE}-{hashlib.sha256(str(seed).encode()).hexdigest()[:8]}"


def key_text(name: str, faults: dict[str, str]) -> str:
    """Return a set's answers, in the form that the grader reads, with their reasons."""
    text = f"set: {name}\n"
    for letter, fault in faults.items():
        reason = f"The sign is that {FAULTS[fault].symptom}. {FAULTS[fault].reason}"
        text += f"\n{letter}: {fault}\n{textwrap.indent(textwrap.fill(reason, 98), '# ')}\n"
    return text


def answers(seed: int) -> str:
    """Return the key to a practice set."""
    heading = f"# The answers for the pictures that faulty_runs.py draws with --seed {seed}.\n"
    return heading + key_text(set_name(seed), deal(seed))


def sheet(name: str) -> str:
    """Return the blank sheet that a student fills in."""
    use = "practice: its key is public" if name.startswith(PRACTICE) else "credit: only your teacher can grade it"
    text = f"# This set is for {use}. Keep the next line, which names it.\nset: {name}\n\n"
    text += "# After each letter, write the name of its fault. Give your reason after a #, which the grader skips.\n"
    return text + "".join(f"{letter}:\n" for letter in LETTERS)


def write_set(folder: Path, name: str, runs: dict[str, Curves], healthy: Curves) -> None:
    """Write what a student gets: a picture for each letter, and a blank sheet."""
    for letter, run in runs.items():
        draw(letter, run, healthy).savefig(folder / f"{letter}.png", dpi=80)
    path = folder / "answers.txt"
    if path.exists() and re.search(r"^[ \t]*[A-Za-z][ \t]*:[ \t]*[^#\s]", path.read_text("utf-8-sig"), re.M):
        print(f"{path} has answers in it, so it is kept. The new pictures need a sheet with the line `set: {name}`.")
    else:
        path.write_text(sheet(name))


def clear_runs(faults: dict[str, str]) -> tuple[dict[str, Curves], Curves]:
    """Train from a secret seed on which each run shows its own symptom and no other. Return the healthy run too."""
    for _ in range(TRIES):
        seed = secrets.randbits(31)
        healthy, runs = train(None, seed), {}
        for letter, fault in faults.items():
            run = train(FAULTS[fault], seed)
            if symptoms(run, healthy) != [fault]:
                print("One run does not show its fault clearly. Starting again from another seed.", flush=True)
                break
            runs[letter] = run
        else:
            return runs, healthy
    raise SystemExit(f"None of {TRIES} seeds showed every fault clearly, so nothing was written. Run it again.")


def make_private_set(folder: Path) -> None:
    # The faults, the training seed and the name are drawn apart, so that none of them gives away another.
    faults = dict(zip(LETTERS, secrets.SystemRandom().sample(list(FAULTS), len(LETTERS)), strict=True))
    name = f"private-{secrets.token_hex(4)}"
    runs, healthy = clear_runs(faults)
    (folder / "diagnose").mkdir(parents=True)
    shutil.copy(HERE.parent / "diagnose/README.md", folder / "diagnose")
    write_set(folder / "diagnose", name, runs, healthy)
    (folder / "key.txt").write_text(key_text(name, faults))
    print(f"Hand out {folder / 'diagnose'}. Keep {folder / 'key.txt'} to yourself: it cannot be made again.")


def make_practice_set(seed: int) -> None:
    runs = {letter: train(FAULTS[fault], seed) for letter, fault in deal(seed).items()}
    write_set(HERE.parent / "diagnose", set_name(seed), runs, train(None, seed))
    (HERE / "answers.txt").write_text(answers(seed))
    print(f"Wrote {len(runs)} pictures in {HERE.parent / 'diagnose'}, and {HERE / 'answers.txt'}")
    print("This set is for practice, since anyone who guesses its seed has its key. For credit, use --private.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--seed", type=int, help="decides a practice set's faults, letters and samples; 1 if unset")
    kind.add_argument("--private", type=Path, metavar="FOLDER", help="a new folder, for a set with a secret key")
    args = parser.parse_args(argv)
    if args.private is None:
        make_practice_set(1 if args.seed is None else args.seed)
    elif args.private.exists():
        parser.error(f"{args.private} exists, and may hold another set's key. Name a new folder.")
    elif args.private.resolve().is_relative_to(HERE.parents[1]):
        parser.error(f"{args.private} is in the repository, where a commit would publish the key. Name one outside it.")
    else:
        make_private_set(args.private)


if __name__ == "__main__":
    main()
