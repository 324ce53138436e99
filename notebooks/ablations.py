"""Run variants over seeds. Results are kept small, in notebooks/results/, and what exists is not run again.

With the project installed, as by `pip install -e ".[plot]"`:

python notebooks/ablations.py curves ppo       # whole runs over three seeds; stop and restart it at will
python notebooks/ablations.py switches ppo     # each switch's effect on one update of one rollout
python notebooks/ablations.py adam             # the blog's Adam table, on GPT-2
python notebooks/ablations.py report           # print the tables and draw docs/images/
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import plots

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
    | {name: {"preset": name, "num_mini_batches": 2, "num_updates": 5, "eval_size": 32} for name in grpo.PRESETS},
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["curves", "report"])
    parser.add_argument("script", choices=SCRIPTS, nargs="?", default="ppo")
    parser.add_argument("--variants", nargs="+", default=[], help="for curves (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="for curves (default: 1 2 3)")
    parser.add_argument("--runs", type=Path, default="runs/ablations", help="where the full run folders go")
    args = parser.parse_args()
    if set(args.variants) - set(CURVES[args.script]):
        parser.error(f"Choose --variants from {', '.join(CURVES[args.script])}.")
    if args.study == "curves":
        curves(args.script, args.variants, args.seeds, args.runs)
    else:
        report()


if __name__ == "__main__":
    main()
