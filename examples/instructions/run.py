"""Teach a small chat model to follow instructions: make the data, warm the model up by SFT, and train it by RL.

    python examples/instructions/run.py --output_dir runs/follow            # by GRPO
    python examples/instructions/run.py --output_dir runs/short --short     # less of everything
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
from pathlib import Path

import torch
from demonstrations import demonstrations
from prompts import test_rows, training_rows

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]

# The functions of reward.py. The trainer logs all, and trains on one. The first gives an evaluation its pass@1.
REWARDS = ["passed", "obeyed", "answered", "unasked", "guarded", "flawless"]

# A temperature below 1 keeps this small model's samples coherent, and like the greedy responses that we evaluate.
# There is no KL penalty, which would need a pass through a second model. The reward's guards take its place.
BOTH = """--response_length 112 --temperature 0.8 --kl_coef 0 --anneal_lr true --micro_batch_size 4 --save_every 5
    --eval_every 1000 --eval_greedy true --eval_by group"""
METHODS = {
    # GRPO's own loss gives a short right answer more weight for each token than a long one. Dr. GRPO's does not.
    "grpo": "--preset dr_grpo --batch_size 64 --num_generations 4 --num_mini_batches 4 --learning_rate 4e-5",
    # The critic's loss trains the layers that it shares with the policy.
    "ppo": """--batch_size 32 --num_mini_batches 4 --learning_rate 4e-5 --adam pytorch --adam_eps 1e-8 --max_grad_norm 1
        --kl_target 0 --normalize_samples 64 --vf_coef 0.5""",
}
SIZES = {
    "full": {"demonstrations": 768, "test_prompts": 200, "grpo": 48, "ppo": 48},
    "short": {"demonstrations": 256, "test_prompts": 60, "grpo": 10, "ppo": 10},
}


def make_data(args: argparse.Namespace, sizes: dict[str, int]) -> None:
    random.seed(0)  # Every run is evaluated on the same prompts.
    write_rows(args.output_dir / "test.jsonl", test_rows(sizes["test_prompts"]))
    random.seed(args.seed)
    write_rows(args.output_dir / "train.jsonl", training_rows(4000))


def warm_start(args: argparse.Namespace, sizes: dict[str, int]) -> None:
    """Fine-tune the model on one pass over the demonstrations, unless that has been done."""
    data, finished, partial = (args.output_dir / name for name in ("demonstrations.jsonl", "sft", "sft.partial"))
    count = sizes["demonstrations"]
    if not data.exists():
        random.seed(f"demonstrations {args.seed}")
        write_rows(data, demonstrations(args.model, count + 64))  # minimal/sft.py holds 64 out.
    if not finished.exists():
        shutil.rmtree(partial, ignore_errors=True)  # The short scripts cannot resume, so this one starts again.
        flags = (
            f"--seed {args.seed} --batch_size 8 --micro_batch_size 2 --num_updates {count // 8} --learning_rate 2e-4"
        )
        run("minimal/sft.py", ["--model", args.model, "--dataset", data, "--output_dir", partial, *flags.split()])
        partial.rename(finished)


def trainer_flags(args: argparse.Namespace, sizes: dict[str, int]) -> list[str]:
    folder = args.output_dir
    trained_on = "obeyed" if args.unguarded else "guarded"
    flags = ["--model", args.warm_start or folder / "sft", "--output_dir", folder / "rl", "--resume", "true"]
    flags += ["--dataset", folder / "train.jsonl", "--eval_dataset", folder / "test.jsonl"]
    flags += ["--reward_funcs", *(f"{HERE / 'reward.py'}:{name}" for name in REWARDS)]
    flags += ["--reward_weights", *(int(name == trained_on) for name in REWARDS)]
    flags += ["--seed", args.seed, "--num_updates", sizes[args.method], *BOTH.split(), *METHODS[args.method].split()]
    # bfloat16 is faster on a CPU that has instructions for it, and much slower on any other.
    flags += ["--bf16", torch.cpu._is_avx512_bf16_supported()]
    return list(map(str, flags))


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
    """Go on only in a new folder, or in one that this same command began."""
    record = args.output_dir / "task.json"
    settings = {name: value for name, value in vars(args).items() if name != "output_dir"}
    if record.exists() and json.loads(record.read_text()) != settings:
        raise SystemExit(f"{args.output_dir} was begun with {record.read_text().strip()}. Choose another --output_dir.")
    if not record.exists() and (args.output_dir.is_file() or any(args.output_dir.glob("*"))):
        raise SystemExit(f"{args.output_dir} is not empty. Choose another --output_dir.")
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
    parser.add_argument("--short", action="store_true", help="a smaller run")
    parser.add_argument("--unguarded", action="store_true", help="reward the checks alone, to see them hacked")
    args, more = parser.parse_known_args()
    sizes = SIZES["short" if args.short else "full"]
    flags = trainer_flags(args, sizes) + more
    importlib.import_module(args.method).parse_args(flags)  # A mistyped flag stops us now, and not after SFT.

    claim_folder(args)
    make_data(args, sizes)
    if not args.warm_start:
        warm_start(args, sizes)
    run(f"{args.method}.py", flags)


if __name__ == "__main__":
    main()
