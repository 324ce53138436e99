"""Measure what the details do on real models. Results are kept in notebooks/results/, and what exists is not redone.

These runs are slow, so they have few seeds. exact_details.py measures every detail, on a tiny model.

With the project installed, as by `pip install -e ".[plot]"`:

python notebooks/ablations.py defaults ppo     # the whole default run, on three seeds, and its picture
python notebooks/ablations.py curves ppo       # each variant, on three seeds; stop and restart it at will
python notebooks/ablations.py switches ppo     # each switch's effect on one update of one rollout
python notebooks/ablations.py adam             # the blog's Adam table, on GPT-2
python notebooks/ablations.py report           # print the tables and draw docs/images/
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import plots
import torch
from matplotlib.figure import Figure
from tqdm import trange

import grpo
import ppo
from rlhf_support.models.loading import load_policy
from rlhf_support.models.processes import start_update
from rlhf_support.safe_writing import to_json, write_then_rename

HERE = Path(__file__).resolve().parent
RESULTS, IMAGES = HERE / "results", HERE.parent / "docs/images"
SCRIPTS: dict[str, Any] = {"ppo": ppo, "grpo": grpo}

# PPO's switches are studied on prompts that lead up to a verdict, such as "I thought the hotel was".
VERDICTS: dict[str, Any] = {"dataset": "builtin:verdicts", "preset": "openai2019", "max_prompt_length": 16}
VERDICTS |= {"response_length": 12, "micro_batch_size": 16}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "ppo": {
        "verdicts": VERDICTS,
        "pytorch_adam": VERDICTS | {"adam": "pytorch"},
        "no_temperature": VERDICTS | {"temperature_in_logprobs": False},
        "no_reward_whitening": VERDICTS | {"whiten_rewards": False},
        "no_kl_penalty": VERDICTS | {"kl_coef": 0.0},
        "dropout": VERDICTS | {"dropout": True},
        "no_stop_penalty": VERDICTS | {"missing_stop": "ignore"},
    },
    # At one step a rollout nothing is clipped, and several presets are the same algorithm. These take two.
    "grpo": {name: {"preset": name, "num_mini_batches": 2} for name in grpo.PRESETS},
}
# What the stored runs of each PPO variant show, and the metric that shows it.
POINTS = {
    "pytorch_adam": plots.Point("PyTorch's Adam moves the policy further in the first updates", "kl", updates=4),
    "no_temperature": plots.Point("With no temperature in the log-probabilities, the score falls back"),
    "no_reward_whitening": plots.Point("Without reward whitening, the seeds overlap the default's"),
    "no_kl_penalty": plots.Point("With no KL penalty, the KL ends two to four times as high", "kl"),
    "dropout": plots.Point("With dropout, 20 to 30% of the tokens are clipped throughout", "clipfrac"),
    "no_stop_penalty": plots.Point("With no stop penalty, only about half of the responses stop", "stopped"),
}
SWITCHES: dict[str, list[dict[str, Any]]] = {
    "ppo": [
        {"generate_past_stop": False}, {"train_past_stop": False}, {"score_past_stop": True}, {"stop_after": 0},
        {"missing_stop": "subtract"}, {"missing_stop": "ignore"}, {"normalize_scores": False},
        {"temperature_in_logprobs": False}, {"position_ids": False}, {"dropout": True}, {"kl_coef": 0.0},
        {"kl_target": 0.0}, {"kl_estimator": "k3"}, {"score_slot": "after_stop"}, {"critic": "policy"},
        {"zero_value_head": False}, {"gamma": 0.9}, {"lam": 1.0}, {"whiten_rewards": False},
        {"whiten_advantages": False}, {"whiten_per_minibatch": False}, {"whiten_ddof": 1}, {"cliprange": math.inf},
        {"cliprange_value": math.inf}, {"vf_coef": 0.0}, {"anneal_lr": False}, {"adam": "pytorch"},
        {"weight_decay": 0.01}, {"max_grad_norm": 1.0}, {"micro_batch_size": 3},
    ],
    "grpo": [
        {"baseline": "leave_one_out"}, {"baseline": "none", "advantage_scale": "none"}, {"advantage_scale": "batch"},
        {"advantage_scale": "none"}, {"loss_average": "token"}, {"loss_average": "constant"},
        {"ratio_level": "sequence"}, {"ratio_level": "product"}, {"clip_low": 0.1}, {"clip_high": 0.28},
        {"cispo_cap": 5.0}, {"kl_coef": 0.0}, {"kl_in": "reward"}, {"mask_truncated": True}, {"overlong_buffer": 2},
        {"share_prompts": False},
    ],
}  # fmt: skip


def store(name: str, result: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps(json.loads(to_json(result), parse_float=lambda number: float(f"{float(number):.4g}")))
    write_then_rename(RESULTS / f"{name}.json", lambda path: path.write_text(text + "\n"))


def stored(name: str) -> dict[str, Any]:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def one_update(script: Any, run: Any, update: int) -> tuple[Any, dict[str, float]]:
    """Do what `train` does in an update. Return the rollout that was trained on, and the metrics."""
    cfg = run.cfg
    start_update(cfg, update)
    examples = script.next_prompts(run, cfg.batch_size) if script is ppo else script.next_groups(run)
    sampled = script.score(run, script.sample(run, examples, update))
    rollout = script.assign_rewards(run, sampled if script is ppo else grpo.replace_tied_groups(run, sampled, update))
    rollout = script.estimate_advantages(cfg, rollout)
    metrics = script.optimize(run, rollout, update)
    if script is ppo:
        metrics |= ppo.rollout_metrics(run, rollout)
        run.kl_coef = ppo.adapt_kl_coef(cfg, run.kl_coef, metrics["objective/kl"])
    else:
        metrics |= grpo.score_metrics(run, sampled) | grpo.kl_metrics(run, rollout)
    return rollout, metrics


# ---- Learning curves -------------------------------------------------------------------------------------------------


def columns(rows: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Keep a few metrics. The score is the reward's own output, which no switch rescales or replaces."""
    reward = next(name for name in rows[0] if name.startswith("rewards/") and name.endswith("/mean"))
    kept = dict(score=reward, kl="objective/kl", stopped="response/stopped", clipfrac="ppo/policy/clipfrac")
    return {short: [row.get(name, 0.0) for row in rows] for short, name in kept.items()}


def defaults(name: str, seeds: list[int], runs: Path) -> None:
    script = SCRIPTS[name]
    for seed in seeds:
        if not stored(label := f"{name}-default-{seed}"):
            if not (runs / label / "model").exists():
                script.train(script.Config(seed=seed, output_dir=str(runs / label), resume=True))
            rows, evaluations = plots.read_log(runs / label), plots.read_log(runs / label, "eval.jsonl")
            store(label, columns(rows) | {"eval": evaluations})
    report_default(name)


def curves(name: str, variants: list[str], seeds: list[int], updates: int | None) -> None:
    """Follow each variant for its whole run, or for the first `updates` of it."""
    script = SCRIPTS[name]
    for seed in seeds:
        for variant in variants or VARIANTS[name]:
            cfg, label = script.Config(**VARIANTS[name][variant], seed=seed), f"{name}-{variant}-{seed}"
            count = min(updates or cfg.num_updates, cfg.num_updates)
            if len(stored(label).get("score", [])) >= count:
                continue
            run, rows = script.setup(cfg), []
            reference = run.reference or load_policy(cfg, run.policy.device)
            for update in trange(1, count + 1, desc=label):
                rollout, metrics = one_update(script, run, update)
                if "objective/kl" not in metrics:  # The preset has no use for it, but the plot has.
                    rollout = script.add_masks(run, rollout)  # Cut-off responses count too.
                    log_ratio = rollout.logprobs - script.logprobs_under(run, reference, rollout)
                    metrics["objective/kl"] = float(log_ratio[rollout.mask].sum() / len(rollout))
                rows.append(metrics)
            store(label, columns(rows))
            del run, reference


# ---- One update ------------------------------------------------------------------------------------------------------


def flat_weights(run: Any) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(run.policy.parameters()).detach()


class Replay:
    """One rollout and the policy that sampled it, to be trained on again and again under different switches.

    The policy has had two updates first, because at the very start the KL is 0 and its switches do nothing.
    The critic, Adam's state and the KL coefficient start afresh each time.
    """

    def __init__(self, script: Any, **settings: Any) -> None:
        size = 16 if script is ppo else 32  # With fewer groups, a whole minibatch is often tied.
        self.script, self.settings = script, {"batch_size": size, "num_mini_batches": 2} | settings
        run = script.setup(script.Config(**self.settings))
        for update in 1, 2:
            one_update(script, run, update)
        self.origin = flat_weights(run)
        self.scale = {name: value for name, value in vars(run).items() if name in ("score_gain", "score_bias")}
        rollout = one_update(script, run, 3)[0]
        rows = zip(rollout.examples, rollout.response_ids, rollout.sampled, strict=True)
        self.examples = [replace(example, replayed_ids=ids[:count].tolist()) for example, ids, count in rows]
        self.default = self.step()

    def step(self, **changes: Any) -> torch.Tensor:
        """Return how one update moves the policy's weights."""
        no_refit = {"normalize_scores": False} if self.scale else {}
        run = self.script.setup(self.script.Config(**self.settings | changes | no_refit))
        if changes.get("normalize_scores", True):
            vars(run).update(self.scale)
        torch.nn.utils.vector_to_parameters(self.origin.clone(), run.policy.parameters())
        run.cfg.replay, run.train_set = "in memory", self.examples
        one_update(self.script, run, 3)
        return flat_weights(run) - self.origin

    def effect(self, **changes: Any) -> dict[str, float]:
        """Return a changed step's distance from the default step, and its length, both in default steps."""
        step, unit = self.step(**changes), self.default.square().sum()
        squares = {"change": (step - self.default).square().sum(), "size": step.square().sum()}
        return {name: math.sqrt(square / unit) for name, square in squares.items()}


def switches(name: str, **settings: Any) -> None:
    """Measure how far each switch moves one update's step, in lengths of the default step. `report` prints it.

    0 is no effect, and 1.4 is an unrelated step of the same length. It is one rollout of one seed, so effects that
    build up over a run, such as the KL controller's, read near 0.
    """
    results = stored(f"{name}-switches")
    wanted = {" ".join(f"--{k} {v}".lower() for k, v in change.items()): change for change in SWITCHES[name]}
    if missing := [label for label in wanted if label not in results]:
        replay = Replay(SCRIPTS[name], **(VERDICTS if name == "ppo" else {}) | settings)
        for label in missing:
            results[label] = replay.effect(**wanted[label])
            store(f"{name}-switches", results)


def second_epoch(**settings: Any) -> dict[str, float]:
    """Take one PPO step on one rollout, and say how far the policy is then from the one that sampled it."""
    run = ppo.setup(ppo.Config(num_epochs=1, num_mini_batches=1, learning_rate=1e-5, **settings))
    rollout = one_update(ppo, run, 1)[0]
    log_ratio = (ppo.logprobs_under(run, run.policy, rollout) - rollout.logprobs)[rollout.mask]
    advantages = ppo.estimate_advantages(run.cfg, rollout).advantages[rollout.mask]
    figures = {"approxkl": 0.5 * log_ratio.square().mean(), "log-ratio variance": log_ratio.var()}
    figures |= {"clipfrac": ppo.policy_loss(log_ratio, advantages, run.cfg.cliprange)[1].float().mean()}
    figures |= {"largest ratio": log_ratio.max().exp(), "smallest ratio": log_ratio.min().exp()}
    return {name: float(value) for name, value in figures.items()}


def adam(dataset: str | None) -> None:
    sizes = dict(batch_size=64, max_prompt_length=24, response_length=24, stop_after=16, normalize_samples=64)
    settings = {"preset": "openai2019", "model": "openai-community/gpt2", "dataset": dataset, **sizes}
    if not stored("adam"):
        store("adam", {form: second_epoch(adam=form, **settings) for form in ("tensorflow", "pytorch")})


# ---- Tables and pictures ---------------------------------------------------------------------------------------------


def seeds_of(name: str, variant: str) -> list[dict[str, Any]]:
    return [stored(path.stem) for path in sorted(RESULTS.glob(f"{name}-{variant}-*.json"))]


def stored_curves(name: str) -> dict[str, list[dict[str, list[float]]]]:
    """Return each variant's seeds, cut to the updates that all of them have."""
    found = {variant: runs for variant in VARIANTS[name] if (runs := seeds_of(name, variant))}
    count = min((len(run["score"]) for runs in found.values() for run in runs), default=0)
    names = "score", "kl", "stopped", "clipfrac"
    return {variant: [{key: run[key][:count] for key in names} for run in runs] for variant, runs in found.items()}


def table_row(label: str, *cells: list[float]) -> None:
    print(f"| {label} |", *(", ".join(f"{x:.2f}" for x in cell) + " |" for cell in cells))


def variants_picture(name: str, window: int = 4) -> Figure:
    """Draw the stored variants: for PPO the metric that each switch moves, and for GRPO each seed's last score."""
    found = stored_curves(name)
    if name == "grpo":
        return plots.by_seed(found, window, "On the sums, a preset's seeds differ more than the presets do")
    figure = plots.against_first(found, window, POINTS)
    figure.suptitle("distilgpt2 on prompts that lead up to a verdict: the mean and range of the seeds", color="grey")
    return figure


def report_default(name: str, window: int = 4) -> None:
    """Print the default run's held-out figures, and draw its picture."""
    runs = seeds_of(name, "default")
    share = next(key for key in runs[0]["eval"][0] if key.endswith("/positive"))
    cells = [[run["eval"][i][key] for run in runs] for i, key in ((0, share), (-1, share), (-1, "kl"))]
    print(f"\n| {name}, held out | before | after | KL |")
    table_row("default", *cells)

    score, kl = (plots.smoothed(runs, metric, window).mean(0) for metric in ("score", "kl"))
    what, digits = ("The classifier's score", 1) if name == "ppo" else ("The accuracy", 2)
    titles = f"{what} goes from {score[0]:z.{digits}f} to {score[-1]:.{digits}f}", f"That takes a KL of {kl[-1]:.1f}"
    IMAGES.mkdir(exist_ok=True)
    plots.spread({f"{name}.py": runs}, window, titles).savefig(IMAGES / f"{name}.png")


def report(window: int = 4) -> None:
    IMAGES.mkdir(exist_ok=True)
    for name in SCRIPTS:
        if seeds_of(name, "default"):
            report_default(name, window)
        if len(found := stored_curves(name)) > 1:
            print(f"\n| {name} | first score | last {window} updates: score | KL | stopped | clipfrac |")
            for variant, runs in found.items():
                last = [list(plots.smoothed(runs, metric, window)[:, -1]) for metric in runs[0]]
                table_row(variant, [run["score"][0] for run in runs], *last)
            variants_picture(name, window).savefig(IMAGES / f"{name}-variants.png")
        for label, row in stored(f"{name}-switches").items():
            print(f"| `{label}` | {row['change']:.2g} | {row['size']:.2f} |")
    print(json.dumps(stored("adam"), indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["defaults", "curves", "switches", "adam", "report"])
    parser.add_argument("script", choices=SCRIPTS, nargs="?", default="ppo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="(default: 1 2 3)")
    parser.add_argument("--variants", nargs="+", default=[], help="for curves (default: all)")
    parser.add_argument("--updates", type=int, help="for curves: follow only this many updates (default: all)")
    parser.add_argument("--runs", type=Path, default="runs/ablations", help="for defaults: where the run folders go")
    parser.add_argument("--dataset", help="for adam: a file of long prompts, such as a book")
    args = parser.parse_args()
    if set(args.variants) - set(VARIANTS[args.script]):
        parser.error(f"Choose --variants from {', '.join(VARIANTS[args.script])}.")
    if args.study == "defaults":
        defaults(args.script, args.seeds, args.runs)
    elif args.study == "curves":
        curves(args.script, args.variants, args.seeds, args.updates)
    elif args.study == "switches":
        switches(args.script)
    elif args.study == "adam":
        adam(args.dataset)
    else:
        report()


if __name__ == "__main__":
    main()
