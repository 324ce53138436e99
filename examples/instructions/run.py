"""Teach a small chat model to follow instructions: make the data, warm the model up by SFT, and train it by RL.

    python examples/instructions/run.py --output_dir runs/follow            # by GRPO
    python examples/instructions/run.py --output_dir runs/short --short     # five kinds of constraint, in place of 21
    python examples/instructions/run.py --output_dir runs/ppo --method ppo --warm_start runs/follow/sft

The final model is in OUTPUT_DIR/rl/model. After an interruption, run the same command again.
Any other flag goes to the trainer, grpo.py or ppo.py, and wins over the settings in this file.
"""

import argparse
import importlib
import json
import random
import shlex
import shutil
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from constraints import TRAINED
from demonstrations import demonstrations
from prompts import test_rows, training_rows

import grpo

HERE = Path(__file__).resolve().parent
PROJECT = Path(grpo.__file__).parent  # the clone that `pip install -e .` was run in, wherever you copy this folder

# bfloat16 is faster on a CPU that has instructions for it, and much slower on any other.
# On a GPU, give --bf16 true yourself.
BF16 = torch.cpu._is_avx512_bf16_supported() and not torch.accelerator.is_available()

# The functions of reward.py. The trainer logs them all, and trains on `guarded` alone.
REWARDS = ["passed", "obeyed", "answered", "unasked", "guarded", "flawless"]

# Flags for both trainers. A temperature below 1 keeps this small model's samples coherent. We use no KL penalty, which
# would hold the policy near the warm start but slow GRPO down. The guards in reward.py take its place.
BOTH = """--response_length 112 --temperature 0.8 --kl_coef 0 --learning_rate 6e-5 --anneal_lr true --num_mini_batches 4
    --micro_batch_size 4 --save_every 5 --eval_every 20 --eval_greedy true --eval_by category"""
METHODS = {
    # GRPO's published loss favours short right answers. The variant Dr. GRPO weighs all tokens alike.
    "grpo": "--preset dr_grpo --batch_size 64 --num_generations 4",
    # PPO gets GRPO's optimiser, and a critic with layers of its own. A head on the policy's layers learns too slowly
    # for so short a run, and a larger --vf_coef hurries it only by spoiling the policy. The critic still starts from
    # nothing, so --lam 1 judges each token by the reward that really followed, with the value only as a baseline.
    # Two models train, so the micro-batches are halved. PPO has shown no clear gain here: see docs/results.md.
    "ppo": """--batch_size 32 --adam pytorch --adam_eps 1e-8 --max_grad_norm 1 --critic policy --lam 1 --vf_coef 0.5
        --kl_target 0 --normalize_scores false --whiten_per_minibatch false --micro_batch_size 2""",
}


@dataclass
class Size:
    kinds: list[str]  # of constraint, to train on
    demonstrations: int
    test_prompts: int
    updates: dict[str, int]  # A response costs PPO over three times as much as GRPO, so it gets fewer.


# The short run has fewer kinds, with nearly as many examples of each. On all 21 it would gain little.
SIZES = {
    "full": Size(TRAINED, 768, 200, {"grpo": 40, "ppo": 24}),
    "short": Size(["title", "postscript", "quotes", "highlights", "no_commas"], 160, 60, {"grpo": 6, "ppo": 4}),
}


def make_data(args: argparse.Namespace, size: Size) -> None:
    random.seed(0)  # Every seed is evaluated on the same prompts.
    write_rows(args.output_dir / "test.jsonl", test_rows(size.test_prompts, size.kinds))
    random.seed(args.seed)
    write_rows(args.output_dir / "train.jsonl", training_rows(4000, size.kinds))


def warm_start(args: argparse.Namespace, size: Size) -> None:
    """Fine-tune the model on the demonstrations. Whatever an earlier call has finished is not done again."""
    # minimal/sft.py has a constant learning rate. We lower it once, by giving each half of the data a run of its own.
    folder = args.output_dir
    half = size.demonstrations // 2
    first, second = folder / "demonstrations1.jsonl", folder / "demonstrations2.jsonl"
    if not second.exists():
        random.seed(f"demonstrations {args.seed}")
        rows = demonstrations(args.model, 2 * (half + 64), size.kinds, BF16)  # minimal/sft.py holds up to 64 rows out.
        write_rows(first, rows[: half + 64])
        write_rows(second, rows[half + 64 :])
    flags = f"--seed {args.seed} --batch_size 8 --micro_batch_size 4 --num_updates {half // 8}".split()
    fine_tune(args.model, folder / "sft_halfway", ["--dataset", first, "--learning_rate", 2e-4, *flags])
    fine_tune(folder / "sft_halfway", folder / "sft", ["--dataset", second, "--learning_rate", 1e-4, *flags])


def fine_tune(model: str | Path, finished: Path, flags: list) -> None:
    partial = finished.with_suffix(".partial")
    if not finished.exists():
        shutil.rmtree(partial, ignore_errors=True)  # The short scripts cannot resume, so this one starts again.
        run("minimal/sft.py", ["--model", model, "--output_dir", partial, *flags])
        partial.rename(finished)


def trainer_flags(args: argparse.Namespace, size: Size) -> list[str]:
    folder = args.output_dir
    trained_on = "obeyed" if args.unguarded else "guarded"
    flags = ["--model", args.warm_start or folder / "sft", "--output_dir", folder / "rl", "--resume", "true"]
    flags += ["--dataset", folder / "train.jsonl", "--eval_dataset", folder / "test.jsonl"]
    flags += ["--reward_funcs", *(f"{HERE / 'reward.py'}:{name}" for name in REWARDS)]
    flags += ["--reward_weights", *(int(name == trained_on) for name in REWARDS)]
    flags += ["--seed", args.seed, "--num_updates", size.updates[args.method]]
    flags += BOTH.split() + METHODS[args.method].split()
    if not (folder / "rl/config.json").exists():  # A run that resumes on another CPU keeps what it began with.
        flags += ["--bf16", BF16]
    return list(map(str, flags))


def evaluations(folder: Path) -> list[dict]:
    path = folder / "eval.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def summarize(folder: Path) -> None:
    """Print what each stage did for the held-out prompts, on the kinds of constraint that are trained."""
    stages = [("the base model", row) for row in evaluations(folder / "base")]
    for row in evaluations(folder / "rl"):
        stages.append((f"after {row['update']} updates of RL" if row["update"] else "the warm start", row))
    print("\n  passed  flawless  (reward.py defines them)")
    for title, row in stages:
        passed, flawless = (row[f"rewards/{name}/category=trained_kinds"] for name in ("passed", "flawless"))
        print(f"{passed:8.1%}{flawless:10.1%}  {title}")


def run(script: str, flags: list) -> None:
    """Run one of the project's scripts, and show the command, so that you can run it yourself."""
    command = [sys.executable, str(PROJECT / script), *map(str, flags)]
    print(f"\n{shlex.join(command)}\n", flush=True)
    if status := subprocess.run(command).returncode:
        raise SystemExit(status)


def write_rows(path: Path, rows: list[dict]) -> None:
    """Write JSON Lines. The file gets its name only when it is whole."""
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
    partial.replace(path)


def claim_folder(args: argparse.Namespace) -> None:
    """Go on only in a new folder, or in one that this same command began, with the task as it is now."""
    record = args.output_dir / "task.json"
    settings = {name: value for name, value in vars(args).items() if name != "output_dir"}
    task_files = [path for path in sorted(HERE.glob("*.py")) if path.name != "run.py"]
    settings["checksums"] = {path.name: zlib.crc32(path.read_bytes()) for path in task_files}
    remedy = "Choose another --output_dir."
    if record.exists() and json.loads(record.read_text()) != settings:
        raise SystemExit(f"{args.output_dir} was begun with other flags, or before the task was edited. {remedy}")
    if not record.exists() and (args.output_dir.is_file() or any(args.output_dir.glob("*"))):
        raise SystemExit(f"{args.output_dir} is not empty. {remedy}")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    write_rows(record, [settings])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--method", choices=METHODS, default="grpo")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--warm_start", help="skip SFT, and begin RL from this model, such as runs/follow/sft")
    parser.add_argument("--short", action="store_true", help="a quarter of the time, on five kinds of constraint")
    parser.add_argument("--unguarded", action="store_true", help="reward the checks alone, to see them hacked")
    args, more = parser.parse_known_args()
    size = SIZES["short" if args.short else "full"]
    flags = trainer_flags(args, size) + more
    importlib.import_module(args.method).parse_args(flags)  # A mistyped flag stops us now, and not after SFT.
    if not (PROJECT / "minimal/sft.py").exists():
        parser.error("This needs the short scripts. Install the project from a clone, by `pip install -e .`")

    claim_folder(args)
    make_data(args, size)
    if not args.warm_start:
        base = args.output_dir / "base"
        if not evaluations(base):  # A trainer that is given no updates only evaluates.
            run(f"{args.method}.py", [*flags, "--model", args.model, "--output_dir", base, "--num_updates", 0])
        warm_start(args, size)
    run(f"{args.method}.py", flags)
    summarize(args.output_dir)


if __name__ == "__main__":
    main()
