"""How our own time and memory change: with stopping, with the batch, over a long run, with LoRA and with the data.

With the project installed, run it as: python benchmarks/scaling.py stopping
"""

import argparse
import importlib
import json
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import GPT2, SMOL, peak_gb

import grpo
import ppo
from rlhf_support.runs.checkpoints import fingerprint


def arbitrary_reward(completion_ids: list[list[int]]) -> list[int]:
    return [sum(ids) % 7 for ids in completion_ids]


def alone(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a new process, so that the peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def updates(name: str, count: int, **settings: Any) -> list[tuple[float, float]]:
    """Return the seconds of each update of distilgpt2, and the peak memory after it."""
    script, rows = importlib.import_module(name), []
    settings = {"response_length": 12 if name == "ppo" else 14, "micro_batch_size": 16} | settings
    settings |= {"preset": "openai2019", "normalize_scores": False, "num_mini_batches": 1} if name == "ppo" else {}
    cfg = script.Config(model=GPT2, num_updates=count, num_epochs=1, learning_rate=1e-6, device="cpu", **settings)
    run = script.setup(cfg, [arbitrary_reward], ppo.builtin_dataset())
    for update in range(1, count + 1):
        started = time.perf_counter()
        examples = script.next_prompts(run, cfg.batch_size) if name == "ppo" else script.next_groups(run)
        rollout = script.assign_rewards(run, script.score(run, script.sample(run, examples, update)))
        script.optimize(run, script.estimate_advantages(cfg, rollout), update)
        rows.append((time.perf_counter() - started, peak_gb()))
    return rows


def stopping() -> None:
    cfg = ppo.Config(preset="trl", stop_token=".", stop_after=0, response_length=69, critic="shared", device="cpu")
    run = ppo.setup(cfg, [arbitrary_reward])
    seconds: dict[bool, list[float]] = {True: [], False: []}
    lengths = []
    for turn in range(4):
        examples = ppo.next_prompts(run, 64)
        for run.cfg.generate_past_stop in True, False:
            started = time.perf_counter()
            lengths.append(float(ppo.sample(run, examples, turn).lengths.float().mean()))
            seconds[run.cfg.generate_past_stop].append(time.perf_counter() - started)
    on, off = (statistics.median(times[1:]) for times in seconds.values())
    print(f"64 responses, which stop after {statistics.mean(lengths):.1f} of {cfg.response_length} tokens on average")
    print(f"sampling on {on:.1f} s, stopping {off:.1f} s: {on / off:.2f}x as fast")


def batch() -> None:
    for name in "ppo", "grpo":
        sizes = dict(micro_batch_size=8, sample_batch_size=16, response_length=8)
        small, large = (alone(updates, name, 3, batch_size=size, **sizes) for size in (16, 160))
        short, long = (statistics.median(seconds for seconds, _ in rows[1:]) for rows in (small, large))
        print(f"{name}, batch 16 and 160: {short:.1f} and {long:.1f} s ({long / short:.1f}x),", end=" ")
        print(f"{small[-1][1]:.2f} and {large[-1][1]:.2f} GB ({large[-1][1] / small[-1][1]:.2f}x)")


def creep() -> None:
    for name in "ppo", "grpo":
        rows = alone(updates, name, 200, batch_size=4, response_length=2)
        print(name, "peak GB after update", {update: round(rows[update - 1][1], 2) for update in (10, 50, 100, 200)})


def grpo_updates(lora: bool) -> tuple[float, float, int]:
    """Return the median seconds of a default GRPO update, the peak memory, and the number of trained weights."""
    cfg, seconds = grpo.Config(device="cpu"), []
    model = AutoModelForCausalLM.from_pretrained(cfg.model, dtype="float32")
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    run = grpo.setup(cfg, [arbitrary_reward], model=model)
    for update in range(1, 5):
        started = time.perf_counter()
        rollout = grpo.assign_rewards(run, grpo.score(run, grpo.sample(run, grpo.next_groups(run), update)))
        grpo.optimize(run, grpo.estimate_advantages(cfg, rollout), update)
        seconds.append(time.perf_counter() - started)
    trained = sum(weight.numel() for weight in run.policy.parameters() if weight.requires_grad)
    return statistics.median(seconds[1:]), peak_gb(), trained


def lora() -> None:
    for name in "whole", "LoRA":
        print("{}: {:.1f} s an update, {:.2f} GB, {:,} weights".format(name, *alone(grpo_updates, name == "LoRA")))


def start_up(path: str) -> tuple[float, float]:
    started = time.perf_counter()
    fingerprint(ppo.setup(ppo.Config(dataset=path, normalize_scores=False, device="cpu"), [arbitrary_reward]))
    return time.perf_counter() - started, peak_gb()


def data() -> None:
    for count in 100, 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as scratch:
            with open(f"{scratch}/prompts.jsonl", "w") as file:
                file.writelines(json.dumps({"prompt": f"Day {n} began with", "id": n}) + "\n" for n in range(count))
            print("{:,} prompts: {:.1f} s, {:.2f} GB".format(count, *alone(start_up, file.name)))


def short_script(name: str, flags: list[str]) -> float:
    """Run a short script from its command line, and return the peak memory."""
    sys.argv[1:] = flags
    runpy.run_path(f"{Path(__file__).parents[1]}/minimal/{name}.py", run_name="__main__")
    return peak_gb()


def long_rows() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # Plain text that begins with BOS gets no template, and each word is one token. With EOS, a row has 512.
        bos = AutoTokenizer.from_pretrained(SMOL).bos_token
        with open(f"{scratch}/rows.jsonl", "w") as file:
            for n in range(10):
                row = {"prompt": f"{bos}{n}" + " the" * 29, "chosen": " yes" * 480, "rejected": " no" * 480}
                print(json.dumps(row), file=file)
        for name in "sft", "reward_model", "dpo":
            # Such rows go through the model one at a time, so a larger batch would only repeat these passes.
            flags = f"--model {SMOL} --num_updates 2 --batch_size 2 --device cpu".split()
            flags += ["--dataset", file.name, "--output_dir", f"{scratch}/{name}"]
            print(f"minimal/{name}.py, with rows of 512 tokens: {alone(short_script, name, flags):.2f} GB at its peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["stopping", "batch", "creep", "lora", "data", "long_rows"])
    globals()[parser.parse_args().benchmark]()
