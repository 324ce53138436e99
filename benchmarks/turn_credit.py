"""Does a reward for each turn teach faster than the same rewards, added up at the end?

    python benchmarks/turn_credit.py

An episode has six turns of one token. The policy earns 1 for each in which it repeats the letter that it was just
shown, so the best share of right turns is 1, and chance is 1/8. The policy is a tiny random model. The code is in
examples/reward_for_each_turn.py. Each method gets the best of four learning rates, by its mean over three seeds.
"""

import contextlib
import io
import itertools
import runpy
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import grpo
import ppo

LETTERS = "abcdefgh"
TURNS, UPDATES, SEEDS, RATES = 6, 30, (1, 2, 3), (1e-3, 3e-3, 1e-2, 3e-2)
GAMES = [{"prompt": steps[0], "steps": steps} for steps in itertools.product(LETTERS[:4], repeat=TURNS)][::7]


def show_next(turn: list[int], steps: list[tuple]) -> list[str]:
    return [letters[n] for n, letters in zip(turn, steps, strict=True)]


def right_turns(completions: list[str], steps: list[tuple]) -> list[float]:
    pairs = zip(completions, steps, strict=True)
    return [sum(a == b for a, b in zip(text.split()[::2], letters, strict=True)) for text, letters in pairs]


def learning_curve(script: Any, each_turn: bool, rate: float, seed: int) -> list[float]:
    """Return the fraction of right turns at each update."""
    core = Tokenizer(models.WordLevel({letter: i for i, letter in enumerate(LETTERS)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(seed)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.generation_config.eos_token_id = list(range(8))  # Every token ends a turn.

    settings: dict[str, Any] = dict(num_updates=UPDATES, learning_rate=rate, seed=seed, kl_coef=0.0, temperature=1.0)
    settings |= dict(stop_token="eos", max_turns=TURNS, response_length=2 * TURNS - 1, max_prompt_length=1)
    settings |= dict(micro_batch_size=32, device="cpu", reward_weights=[0.0 if each_turn else 1.0])
    if script is ppo:
        settings |= dict(preset="openai2019", generate_past_stop=False, normalize_scores=False, kl_target=0.0)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    run = script.setup(script.Config(**settings), [right_turns], GAMES, model, tokenizer, show_next)

    with patch.dict(vars(ppo)), patch.dict(vars(grpo)):  # The recipe's replacements last only for this run.
        if each_turn:
            runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples/reward_for_each_turn.py"))
        updates = range(1, UPDATES + 1)
        return [script.one_update(run, update)[1]["rewards/right_turns/mean"] / TURNS for update in updates]


def main() -> None:
    torch.set_num_threads(1)
    print("| trainer | reward | best rate | right turns, over the whole run | updates to reach 0.9 |")
    print("|---|---|--:|---|---|")
    for script, each_turn in itertools.product((ppo, grpo), (False, True)):
        with contextlib.redirect_stdout(io.StringIO()):
            curves = {rate: [learning_curve(script, each_turn, rate, seed) for seed in SEEDS] for rate in RATES}
        rate = max(RATES, key=lambda rate: mean(map(mean, curves[rate])))
        shares = ", ".join(f"{mean(curve):.2f}" for curve in curves[rate])
        needed = [next((str(n) for n, share in enumerate(curve, 1) if share >= 0.9), "never") for curve in curves[rate]]
        paid = "each turn" if each_turn else "at the end"
        print(f"| {script.__name__.upper()} | {paid} | {rate} | {shares} | {', '.join(needed)} |", flush=True)


if __name__ == "__main__":
    main()
