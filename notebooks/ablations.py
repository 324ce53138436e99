"""Measure what each detail does. Results are kept small, in notebooks/results/, and what exists is not redone.

python notebooks/ablations.py curves ppo       # whole runs over three seeds; stop and restart it at will
python notebooks/ablations.py switches ppo     # each switch's effect on one update of one rollout
python notebooks/ablations.py adam             # the blog's Adam table, on GPT-2
python notebooks/ablations.py report           # print the tables and draw docs/images/
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import plots
import torch

import grpo
import ppo

HERE = Path(__file__).resolve().parent
RESULTS, IMAGES = HERE / "results", HERE.parent / "docs/images"
SCRIPTS: dict[str, Any] = {"ppo": ppo, "grpo": grpo}

CURVES: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "default": {},
        "pytorch_adam": {"adam": "pytorch"},
        "no_temperature": {"temperature_in_logprobs": False},
        "no_reward_whitening": {"whiten_rewards": False},
        "no_kl_penalty": {"kl_coef": 0.0},
        "dropout": {"dropout": True},
        "no_stop_penalty": {"missing_stop": "ignore"},
    },
    # At one step a rollout nothing is clipped, and several presets are the same algorithm. These take two.
    "grpo": {"default": {}}
    | {name: {"preset": name, "num_mini_batches": 2, "num_updates": 8, "eval_size": 48} for name in grpo.PRESETS},
}
SWITCHES: dict[str, list[tuple[str, Any]]] = {
    "ppo": [
        ("generate_past_stop", False), ("train_past_stop", False), ("score_past_stop", True), ("stop_after", 0),
        ("missing_stop", "subtract"), ("missing_stop", "ignore"), ("normalize_scores", False),
        ("temperature_in_logprobs", False), ("position_ids", False), ("dropout", True), ("kl_coef", 0.0),
        ("kl_estimator", "k3"), ("score_slot", "after_stop"), ("critic", "policy"), ("zero_value_head", False),
        ("gamma", 0.9), ("lam", 1.0), ("whiten_rewards", False), ("whiten_advantages", False),
        ("whiten_per_minibatch", False), ("whiten_ddof", 1), ("cliprange", math.inf), ("cliprange_value", math.inf),
        ("vf_coef", 0.0), ("adam", "pytorch"), ("weight_decay", 0.01), ("max_grad_norm", 1.0),
    ],
    "grpo": [
        ("baseline", "leave_one_out"), ("baseline", "none"), ("advantage_scale", "batch"), ("advantage_scale", "none"),
        ("loss_average", "token"), ("loss_average", "constant"), ("ratio_level", "sequence"),
        ("ratio_level", "product"), ("clip_low", 0.1), ("clip_high", 0.28), ("cispo_cap", 5.0), ("kl_coef", 0.0),
        ("kl_in", "reward"), ("mask_truncated", True), ("overlong_buffer", 2),
    ],
}  # fmt: skip


def store(name: str, result: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps(json.loads(ppo.to_json(result), parse_float=lambda number: float(f"{float(number):.4g}")))
    ppo.write_then_rename(RESULTS / f"{name}.json", lambda path: path.write_text(text + "\n"))


def stored(name: str) -> dict[str, Any]:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def curves(name: str, variants: list[str], seeds: list[int], runs: Path) -> None:
    script = SCRIPTS[name]
    for seed in seeds:
        for variant in variants or CURVES[name]:
            label = f"{name}-{variant}-{seed}"
            if stored(label):
                continue
            if not (runs / label / "model").exists():
                script.train(
                    script.Config(**CURVES[name][variant], seed=seed, output_dir=str(runs / label), resume=True)
                )
            rows = plots.read_log(runs / label)
            kept = {key: [row.get(key) for row in rows] for key in ("objective/score", "objective/kl", "time/update")}
            store(label, kept | {"eval": plots.read_log(runs / label, "eval.jsonl")})
            (runs / label / "checkpoint.safetensors").unlink(missing_ok=True)


def one_update(script: Any, run: Any, update: int) -> tuple[Any, dict[str, float]]:
    script.start_update(run.cfg, update)
    examples = script.next_prompts(run, run.cfg.batch_size) if script is ppo else script.next_groups(run)
    rollout = script.assign_rewards(run, script.score(run, script.sample(run, examples, update)))
    return rollout, script.optimize(run, script.estimate_advantages(run.cfg, rollout), update)


def switches(name: str, **settings: Any) -> None:
    """Replay one rollout with each switch changed, and compare the step with the default's.

    The policy has had two updates first, because at the very start the KL is 0 and its switches do nothing.
    """
    script, results = SCRIPTS[name], stored(f"{name}-switches")
    settings = {"batch_size": 16, "num_mini_batches": 2, "anneal_lr": False} | settings
    warm = script.setup(script.Config(**settings))
    for update in 1, 2:
        one_update(script, warm, update)
    start = {key: value.clone() for key, value in warm.policy.state_dict().items()}
    origin = torch.nn.utils.parameters_to_vector(warm.policy.parameters()).detach()
    rollout = one_update(script, warm, 3)[0]
    scale = (warm.score_gain, warm.score_bias) if script is ppo else None
    del warm

    def step(replay: Path, **change: Any) -> torch.Tensor:
        fixed = {"normalize_scores": False} if scale else {}  # The scale is that of the run above.
        run = script.setup(script.Config(**settings | change | fixed, replay=str(replay), num_updates=1))
        run.policy.load_state_dict(start)
        if scale and change.get("normalize_scores", True):
            run.score_gain, run.score_bias = scale
        one_update(script, run, 1)
        return torch.nn.utils.parameters_to_vector(run.policy.parameters()).detach() - origin

    with tempfile.TemporaryDirectory() as scratch, open(replay := Path(scratch) / "samples.jsonl", "w") as file:
        for example, ids, count in zip(rollout.examples, rollout.response_ids, rollout.sampled, strict=True):
            print(json.dumps(vars(example) | {"response_ids": ids[:count].tolist()}), file=file, flush=True)
        default = step(replay)
        for flag, value in SWITCHES[name]:
            if (label := f"--{flag} {str(value).lower()}") not in results:
                changed, size = step(replay, **{flag: value}), default.square().sum()
                ratios = {"change": (changed - default).square().sum() / size, "size": changed.square().sum() / size}
                results[label] = {key: math.sqrt(ratio) for key, ratio in ratios.items()}
                store(f"{name}-switches", results)


def adam(dataset: str | None) -> None:
    """Take one step on one rollout with each Adam, and see how far the policy is from it in the second epoch."""
    results = {}
    for form in "tensorflow", "pytorch":
        sizes: dict[str, Any] = dict(batch_size=64, max_prompt_length=24, response_length=24, stop_after=16)
        sizes |= dict(num_epochs=1, num_mini_batches=1, learning_rate=1e-5, normalize_samples=64, adam=form)
        run = ppo.setup(ppo.Config(model="openai-community/gpt2", dataset=dataset, **sizes))
        rollout = one_update(ppo, run, 1)[0]
        log_ratio = (ppo.logprobs_under(run, run.policy, rollout) - rollout.logprobs)[rollout.mask]
        advantages = ppo.estimate_advantages(run.cfg, rollout).advantages[rollout.mask]
        figures = {"approxkl": 0.5 * log_ratio.square().mean(), "log-ratio variance": log_ratio.var()}
        figures |= {"clipfrac": ppo.policy_loss(log_ratio, advantages, 0.2)[1].float().mean()}
        figures |= {"largest ratio": log_ratio.max().exp(), "smallest ratio": log_ratio.min().exp()}
        results[form] = {key: float(value) for key, value in figures.items()}
    store("adam", results)


def report() -> None:
    for name, variants in CURVES.items():
        found = {v: [stored(path.stem) for path in sorted(RESULTS.glob(f"{name}-{v}-*.json"))] for v in variants}
        found = {variant: runs for variant, runs in found.items() if runs}
        print(f"\n| {name} | seeds | held out, before | after | KL |\n|---|---|---|---|---|")
        for variant, runs in found.items():
            share = next(key for key in runs[0]["eval"][0] if key.endswith("/positive"))
            cells = [[run["eval"][i][key] for run in runs] for i, key in ((0, share), (-1, share), (-1, "kl"))]
            print(f"| {variant} | {len(runs)} |", *(", ".join(f"{x:.2f}" for x in cell) + " |" for cell in cells))
        for suffix, shown in ("", ["default"]), ("-variants", [v for v in found if name == "ppo" or v != "default"]):
            if set(shown) <= set(found) and len(shown) > bool(suffix):
                series = {
                    v: np.array([[r["objective/score"], r["objective/kl"]] for r in found[v]], float) for v in shown
                }
                IMAGES.mkdir(exist_ok=True)
                plots.spread(series).savefig(IMAGES / f"{name}{suffix}.png")
        for label, row in stored(f"{name}-switches").items():
            print(f"| `{label}` | {row['change']:.2g} | {row['size']:.2f} |")
    print(json.dumps(stored("adam"), indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["curves", "switches", "adam", "report"])
    parser.add_argument("script", choices=SCRIPTS, nargs="?", default="ppo")
    parser.add_argument("--variants", nargs="+", default=[], help="for curves (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for curves (default: 1 2 3)")
    parser.add_argument("--runs", type=Path, default="runs/ablations", help="where the full run folders go")
    parser.add_argument("--dataset", help="for adam: a file of long prompts, such as a book")
    args = parser.parse_args()
    if set(args.variants) - set(CURVES[args.script]):
        parser.error(f"Choose --variants from {', '.join(CURVES[args.script])}.")
    if args.study == "curves":
        curves(args.script, args.variants, args.seeds, args.runs)
    elif args.study == "switches":
        switches(args.script)
    elif args.study == "adam":
        adam(args.dataset)
    else:
        report()


if __name__ == "__main__":
    main()
