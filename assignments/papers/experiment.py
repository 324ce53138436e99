"""Train a tiny model with your method and with plain GRPO, in two cases, and draw both.

    python assignments/papers/experiment.py homework/papers/my_sapo.py

Each is tuned over three learning rates, on three seeds, as in the notebooks. It takes about a minute.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "notebooks", "tests")]

import exact  # noqa: E402
import plots  # noqa: E402
import replay  # noqa: E402
from contest import contest  # noqa: E402

RATES = 0.001, 0.003, 0.01
SIZES = {"response_length": exact.T, "kl_coef": 0.0, "batch_size": 64, "num_generations": 64}


def repeats_prompt(words: list[str]) -> float:
    return float(words[:3] == ["c", "a", "b"])


def every_word(words: list[str]) -> float:
    return sum(a == b for a, b in zip(words, "cabca", strict=False)) / 5


def first_word(words: list[str]) -> float:
    return float(words[:1] == ["c"])


# For each paper, two cases: a reward for the response's words, and settings.
CASES: dict[str, dict[str, tuple[Callable, dict[str, Any]]]] = {
    "sapo": {
        "A rare answer, and eight steps on each rollout": (repeats_prompt, {"num_epochs": 8, "num_updates": 8}),
        "A rare answer, and one step on each rollout": (repeats_prompt, {"num_updates": 30}),
    },
    "top_entropy": {
        "Every word is rewarded": (every_word, {"num_updates": 40}),
        "Only the first word is rewarded": (first_word, {"num_updates": 20}),
    },
    "off_policy_mask": {
        "Sixteen steps on each rollout of 8": (
            every_word,
            {"num_epochs": 16, "num_updates": 12, "batch_size": 8, "num_generations": 8},
        ),
        "One step on each rollout": (every_word, {"num_updates": 30}),
    },
}


def method(script: Any, score: Callable, settings: dict[str, Any]) -> Callable:
    """Return a function that trains the script at a given seed and learning rate, and returns each update's score."""

    def reward(prompts: list[str], completions: list[str], _ids: list[list[int]]) -> list[float]:
        return [score(text.replace("<eos>", "").split()) for text in completions]

    def train(seed: int, rate: float) -> list[float]:
        tokenizer, policy, reference = exact.new_tokenizer(), exact.new_model(), exact.new_model()
        tokenizer.chat_template = "{{ messages[0].content }}"
        transformers.set_seed(seed)
        with patch.multiple(script, PROMPTS=["c a b"], reward=reward), exact.quietly():
            history = script.train(script.Config(**SIZES | settings, learning_rate=rate), policy, reference, tokenizer)
        return [row["objective/score"] for row in history]

    return train


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a script with its paper in its name, once it passes the grader")
    parser.add_argument("--output", type=Path, help="the picture; if unset, beside the script")
    args = parser.parse_args(argv)
    names = [name for name in CASES if name in args.path.stem.lower()]
    if not args.path.is_file() or len(names) != 1:
        parser.error(f"Give a script that has one of {', '.join(CASES)} in its name.")
    scripts = {"plain GRPO": replay.load_script(ROOT / "minimal/grpo.py"), "yours": replay.load_script(args.path)}

    figure, axes = plots.panels(2)
    for axis, (case, (score, settings)) in zip(axes, CASES[names[0]].items(), strict=True):
        contest(axis, case, {label: method(script, score, settings) for label, script in scripts.items()}, RATES)
        axis.set(ylabel="mean score", ylim=(0, 1.03))
    figure.savefig(output := args.output or args.path.with_suffix(".png"))
    print(f"The picture is in {output}")


if __name__ == "__main__":
    main()
