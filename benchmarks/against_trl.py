"""Time an update and read peak memory, for a full script beside TRL or a short script, on the same work.

Each side is a process of its own. They take turns, an update at a time, so that a machine whose speed drifts
treats all alike. The first turn is a warm-up. docs/results.md has the commands and the results.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from rlhf_support.models.speed import multiply

# The short PPO has only the 2019 algorithm and TRL only its own, so the full script meets each on its own work.
OTHERS = {"ppo": ["trl"], "ppo2019": ["short"], "grpo": ["trl", "short"], "instructions": ["trl"]}


def matmul_rate(bf16: bool) -> float:
    """The best of five large products, in operations a second."""
    a, seconds = torch.randn(2048, 2048, dtype=torch.bfloat16 if bf16 else torch.float32), []
    for _ in range(5):
        started = time.perf_counter()
        multiply(a, a, None)
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)


def take_turn(worker: subprocess.Popen) -> dict[str, float]:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if "RESULT " in line:
            return json.loads(line.partition("RESULT ")[2])
    sys.exit("A worker failed. If no error is above, it may have run out of memory: the two can need 20 GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=OTHERS)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="the hub name, or a file with a `question` column")
    parser.add_argument("--trl", default="", help="a folder with the TRL to use, if not the installed one")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", choices=["trl", "short"], help="(default: trl, if it does this work)")
    parser.add_argument("--characters", nargs=2, type=int, default=[0, 10**6], help="the least and most in a question")
    parser.add_argument("--run", default="runs/follow", help="for `instructions`: that example's --output_dir")
    parser.add_argument("--bf16", action="store_true", help="for `instructions`: both sides compute in bfloat16")
    args = parser.parse_args()
    source = args.run if args.algorithm == "instructions" else args.gsm8k
    other = args.against or OTHERS[args.algorithm][0]
    if other not in OTHERS[args.algorithm]:
        parser.error(f"{args.algorithm} can only be run --against {OTHERS[args.algorithm][0]}.")

    here, rates, workers = Path(__file__).resolve().parent, [], {}
    results: dict[str, list[dict[str, float]]] = {"ours": [], other: []}
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(here.parent), args.trl]), "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        for side in results:
            command = [sys.executable, str(here / "workloads.py"), f"{side}_{args.algorithm}", source, scratch]
            command += map(str, [*args.characters, int(args.bf16)])
            workers[side] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        try:
            for turn in range(args.repeats + 1):
                for side, worker in workers.items():
                    results[side].append(take_turn(worker))
                    rates.append(matmul_rate(args.bf16))
                    print(f"turn {turn}, {side}: {results[side][-1]}", flush=True)
        finally:
            for worker in workers.values():
                worker.kill()

    seconds = {side: statistics.median(row["seconds"] for row in rows[1:]) for side, rows in results.items()}
    memory = {side: rows[-1]["peak_gb"] for side, rows in results.items()}
    rate = statistics.median(rates)
    limit = statistics.median(row["operations"] for row in results["ours"][1:]) / rate
    print(f"matmul rate {rate / 1e9:.0f} GFLOP/s, so the necessary arithmetic takes {limit:.1f} s")
    for side in results:
        print(f"{side}: {seconds[side]:.1f} s, {limit / seconds[side]:.0%} of the limit, {memory[side]:.2f} GB")
    speed, room = seconds[other] / seconds["ours"], memory["ours"] / memory[other]
    print(f"ours beside {other}: {speed:.2f}x as fast, in {room:.2f}x the memory")


if __name__ == "__main__":
    main()
