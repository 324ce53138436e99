"""Measure the viewer on a large run: python benchmarks/large_page.py

It writes a made-up GRPO run of 1,000 updates of 512 responses to a temporary folder, in the trainers' format, and then
runs tools/view.py on it in a process of its own. At the default length the folder takes about 2 GB.
"""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WORDS = "so we add the first number to that one and carry what is left over which gives an answer".split()
GROUP_SIZE = 8
HELD_OUT_PROMPTS = 128


def made_up_row(length: int, with_tokens: bool) -> dict[str, Any]:
    texts = [f" {word}" for word in random.choices(WORDS, k=length)]
    score = random.random()
    row: dict[str, Any] = {"prompt": " ".join(random.choices(WORDS, k=48)), "response": "".join(texts), "score": score}
    row["prompt_ids"] = random.choices(range(50_000), k=48)
    row |= {"response_ids": random.choices(range(50_000), k=length), "response_mask": [1] * length}
    row |= {"columns": {}, "length": length, "stopped": True, "rewards": {"right": score}}
    row |= {"trained_to": length, "advantage": random.gauss()}
    if with_tokens:
        figures = {name: [round(random.gauss(), 4) for _ in texts] for name in ("advantage", "kl")}
        row["tokens"] = {"text": texts, "trained": [1] * length} | figures
    return row


def write_run(folder: Path, updates: int, batch_size: int, length: int) -> None:
    """Every update has the same rows, which saves time here and none in the viewer."""
    config = {"num_updates": updates, "batch_size": batch_size, "num_generations": GROUP_SIZE, "seed": 1}
    (folder / "config.json").write_text(json.dumps(config | {"reward_names": ["right"]}))
    rows = []
    for row in range(batch_size):
        made_up = made_up_row(length, with_tokens=row % (batch_size // 4) == 0)
        rows.append(json.dumps({"row": row} | made_up | {"group": row // GROUP_SIZE}))
    with open(folder / "held_out.jsonl", "w") as held_out, open(folder / "eval.jsonl", "w") as evaluations:
        for update in [*range(0, updates, 40), updates]:
            held_out.writelines(f'{{"update": {update}, {row[1:]}\n' for row in rows[:HELD_OUT_PROMPTS])
            evaluations.write(json.dumps({"update": update, "score": random.random()}) + "\n")
    names = ["rewards/right/mean", "objective/kl", "objective/entropy", "response/length", "response/stopped"]
    names += [f"other/{number}" for number in range(20)]
    with open(folder / "samples.jsonl", "w") as samples, open(folder / "metrics.jsonl", "w") as metrics:
        for update in range(1, updates + 1):
            samples.writelines(f'{{"update": {update}, {row[1:]}\n' for row in rows)
            metrics.write(json.dumps({"update": update} | {name: random.random() for name in names}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--batch_size", type=int, default=512)
    parser.add_argument("--response_length", type=int, default=256)
    parser.add_argument("--output", type=Path, help="keep the page here")
    args = parser.parse_args()
    random.seed(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_run(folder, args.updates, args.batch_size, args.response_length)
        page = args.output or folder / "page.html"
        subprocess.run([sys.executable, ROOT / "tools/view.py", folder, "--output", page], check=True)

        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = used.ru_utime + used.ru_stime
        memory = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"samples.jsonl has {(folder / 'samples.jsonl').stat().st_size / 1e9:.2f} GB.", end=" ")
        print(f"The page took {seconds:.0f} s of processor time and {memory / 1e6:.0f} MB.")
        print(*re.findall(r"This page holds [^.]*\.", page.read_text("utf-8")))


if __name__ == "__main__":
    main()
