"""Time an update, and read its peak memory, without each speed trick in turn, or beside another commit's scripts.

    python benchmarks/tricks.py                      every trick, on the row of work where it matters most
    python benchmarks/tricks.py --beside ../older    both default updates, beside the scripts in that folder
    python benchmarks/tricks.py --turns              an episode of three turns, beside one turn with as many tokens
    python benchmarks/tricks.py --samples            the fraction of an update's time that writing samples.jsonl takes

Each side is a process with one thread, and they take turns, an update at a time. A time is the median of the updates'
CPU seconds after a warm-up. The learning rate is 0, so both sides do the same work at every turn.
"""

import argparse
import importlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlhf_support.data import stop_tokens
from rlhf_support.models import speed
from rlhf_support.runs.samples import sample_rows
from rlhf_support.safe_writing import to_json

ROOT = Path(__file__).resolve().parent.parent
GPT2 = "distilbert/distilgpt2"
SMALL_PPO: dict[str, Any] = dict(preset="openai2019", normalize_scores=False, batch_size=16)
ON_TEXT: dict[str, Any] = dict(model=GPT2, batch_size=16, micro_batch_size=16)
# Each row of work is a script and its settings. The first two are the default updates, at half their batch.
WORK: dict[str, tuple[str, dict[str, Any]]] = {
    "ppo": ("ppo", SMALL_PPO),
    "grpo": ("grpo", dict(batch_size=16)),
    "grpo, no KL": ("grpo", dict(**ON_TEXT, response_length=14, max_prompt_length=64, kl_coef=0.0)),
    "sampling 256 tokens": ("ppo", SMALL_PPO | dict(response_length=256)),
    "sampling, grpo": ("grpo", {}),
    "episodes": ("grpo", dict(**ON_TEXT, response_length=48, stop_token="none", stop_text="<never>")),
}


def swap(script: Any, name: str, plain: object) -> None:
    """Replace a function in a script, and in each module of the package that has it."""
    for module in [script, *(module for key, module in sys.modules.items() if key.startswith("rlhf_support."))]:
        if name in vars(module):
            setattr(module, name, plain)


def without_forward(script: Any, kind: str) -> None:
    faster = speed.faster_forward
    swap(script, "faster_forward", lambda cfg, module: None if type(module).__name__ == kind else faster(cfg, module))


def plain_product_if(script: Any, condition: Callable[[torch.Tensor], bool]) -> None:
    multiply = speed.multiply
    swap(script, "multiply", lambda x, w, bias: (nn.functional.linear if condition(w) else multiply)(x, w, bias))


def with_all_logits(script: Any) -> None:
    def predict(model: Any, inputs: dict[str, Any], wanted: Any = None) -> tuple:
        output = model(**inputs, output_hidden_states=True)
        width = 1 if wanted is None else wanted.shape[1]
        logits = output.logits[:, -width:]
        return logits[:, 0] if wanted is None else logits[wanted], output.hidden_states[-1][:, -width:], output

    swap(script, "predict", predict)


def with_all_padding(script: Any) -> None:
    def adapt_inputs(_run: Any, _model: Any, ids: Any, mask: Any, positions: Any, _fed: Any) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "use_cache": False}

    swap(script, "adapt_inputs", adapt_inputs)


def with_plain_adam(_script: Any) -> None:
    adam: Any = torch.optim.AdamW
    vars(torch.optim)["AdamW"] = lambda *args, fused, **kwargs: adam(*args, **kwargs)


def replacing(name: str, plain: object) -> Callable[[Any], None]:
    return lambda script: swap(script, name, plain)


# For each trick: its row of work, and how to switch it off.
TRICKS: dict[str, tuple[str, Callable[[Any], None]]] = {
    "logits only where wanted": ("ppo", with_all_logits),
    "fused GELU": ("ppo", lambda script: without_forward(script, "NewGELUActivation")),
    "sparse embeddings": ("ppo", lambda script: without_forward(script, "Embedding")),
    "oneDNN for the vocabulary": ("ppo", lambda script: plain_product_if(script, lambda w: len(w) > 30_000)),
    "oneDNN on AMD": ("ppo", replacing("MKL_IS_SLOW", False)),
    "zero rows are skipped": ("ppo", replacing("rows_with_gradient", lambda _: slice(None))),
    "fused Adam": ("ppo", with_plain_adam),
    "freed memory is kept": ("ppo", replacing("keep_freed_memory", lambda: None)),
    "draw by cumulative sum": ("ppo", replacing("draw", lambda probs, _: torch.multinomial(probs, 1))),
    "shared prompts": ("grpo", replacing("can_share_prompts", lambda *_: False)),
    "transposed products": ("sampling, grpo", lambda script: plain_product_if(script, lambda w: len(w) <= 30_000)),
    "tied rows are skipped": ("grpo, no KL", replacing("has_gradient", lambda _, batch: batch.mask.any(1))),
    "common padding is cut": ("grpo, no KL", with_all_padding),
    "roomy cache": ("sampling 256 tokens", replacing("make_room", lambda _: None)),
}


def half_tied(completion_ids: list[list[int]]) -> list[int]:
    """A reward that ties the groups in the first half of a batch."""
    return [row % 2 if 2 * row >= len(completion_ids) else 0 for row in range(len(completion_ids))]


def six_words(turn: list[int]) -> list[str]:
    return [" The tool has nothing to say"] * len(turn)


def worker(pipe: Any, work: str, trick: str | None, turns: bool) -> None:
    torch.set_num_threads(1)
    name, settings = WORK[work]
    script: Any = importlib.import_module(name)
    if trick:
        TRICKS[trick][1](script)
    data = importlib.import_module("ppo").builtin_dataset() if settings.get("model") == GPT2 else None
    run = script.setup(script.Config(learning_rate=0.0, device="cpu", **settings), [half_tied], data)
    if work == "episodes":  # Only the tokens at which the turns end differ between the two sides.
        has_stop_text = stop_tokens.has_stop_text
        swap(script, "has_stop_text", lambda run, turn: has_stop_text(run, turn) or (turns and len(turn) == 12))
        run.environment = six_words if turns else None
        run.cfg.stop_text = "<never>" if turns else ""
    examples = script.next_groups(run) if name == "grpo" else script.next_prompts(run, run.cfg.batch_size)

    while pipe.recv():
        started = time.process_time()
        rollout = script.sample(run, examples, 1)
        if not work.startswith("sampling"):
            rollout = script.assign_rewards(run, script.score(run, rollout))
            script.optimize(run, script.estimate_advantages(run.cfg, rollout), 1)
        assert not turns or (rollout.turns.min() == 3 and rollout.sampled.min() == 48)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        pipe.send((time.process_time() - started, peak_gb))


def compare(work: str, sides: dict[str, dict[str, Any]], repeats: int) -> None:
    """Print each side's time and memory, as they are and as ratios to the first side's."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for label, changes in sides.items():
        pipes[label], theirs = context.Pipe()
        arguments = {"root": ROOT, "trick": None, "turns": False} | changes
        sys.path.insert(0, str(arguments.pop("root")))  # The worker takes its script and the package from there.
        context.Process(target=worker, args=(theirs, work), kwargs=arguments, daemon=True).start()
        sys.path.pop(0)
        theirs.close()
    results: dict[str, list] = {label: [] for label in sides}
    for _ in range(repeats + 1):
        for label, pipe in pipes.items():
            pipe.send(True)
            results[label].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)

    seconds = {label: statistics.median(time for time, _ in rows[1:]) for label, rows in results.items()}
    memory = {label: rows[-1][1] for label, rows in results.items()}
    first = next(iter(sides))
    for label in sides:
        ratios = f"{seconds[label] / seconds[first]:.2f} | {memory[label] / memory[first]:.2f}"
        print(f"| {work} | {label} | {seconds[label]:.1f} | {memory[label]:.2f} | {ratios} |", flush=True)


def time_samples(work: str) -> None:
    torch.set_num_threads(1)
    name, settings = WORK[work]
    script: Any = importlib.import_module(name)
    run = script.setup(script.Config(device="cpu", **settings), [half_tied])
    started = time.process_time()
    rollout, _ = script.one_update(run, 1)
    updated = time.process_time()
    for row in sample_rows(run, rollout, 1):
        to_json(row)
    print(f"{work}: the samples take {(time.process_time() - updated) / (updated - started):.2%} of an update's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beside", type=Path, help="a folder with another commit's scripts and package")
    parser.add_argument("--work", nargs="+", choices=["ppo", "grpo"], default=["ppo", "grpo"])
    parser.add_argument("--turns", action="store_true")
    parser.add_argument("--samples", action="store_true")
    parser.add_argument("--tricks", nargs="+", choices=TRICKS, default=list(TRICKS), metavar="NAME")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.samples:
        for work in args.work:
            time_samples(work)
        return
    print("| work | side | seconds | GB | time, as a ratio | memory, as a ratio |\n|---|---|--:|--:|--:|--:|")
    if args.turns:
        compare("episodes", {"one turn": {}, "three turns": {"turns": True}}, args.repeats)
    elif args.beside:
        for work in args.work:
            compare(work, {"there": {"root": args.beside.resolve()}, "here": {}}, args.repeats)
    else:
        for work in WORK:
            names = [name for name in args.tricks if TRICKS[name][0] == work]
            for start in range(0, len(names), 4):  # More at once would not fit in memory.
                without = {f"without: {name}": {"trick": name} for name in names[start : start + 4]}
                compare(work, {"as it is": {}} | without, args.repeats)


if __name__ == "__main__":
    main()
