"""Run the tests, and then time updates, on the best device present. It needs no network, and ends with a table.

The models have random weights in the shapes of real ones. They write nonsense, but cost what the real ones do.
With the project installed, as by `pip install -e ".[test]"`: python benchmarks/on_device.py
"""

import argparse
import importlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from scaling import alone, arbitrary_reward
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import peak_gb

import ppo
from rlhf_support.models.loading import pick_device

SMOL = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3)
QWEN = dict(hidden_size=896, intermediate_size=4864, num_hidden_layers=24, num_attention_heads=14)
SHAPES = {
    "distilgpt2": hf.GPT2Config(n_layer=6),
    "SmolLM2-135M": hf.LlamaConfig(**SMOL, vocab_size=49152, tie_word_embeddings=True),
    "Qwen2.5-0.5B": hf.Qwen2Config(**QWEN, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True),
}
# The script, the shape, the batch size, and the tokens in a prompt and in a response. Only CUDA gets the large work.
SMALL = [("ppo", "distilgpt2", 16, 16, 12), ("grpo", "SmolLM2-135M", 16, 32, 12)]
LARGE = [("ppo", "Qwen2.5-0.5B", 64, 128, 64), ("grpo", "Qwen2.5-0.5B", 64, 128, 128)]
SWITCHES = "", "bf16", "activation_checkpointing"


def save_random_model(shape: str, folder: Path) -> None:
    """Save a model of this shape, with a tokenizer in which the word "7" is token 7."""
    hf.set_seed(0)
    hf.logging.disable_progress_bar()
    hf.AutoModelForCausalLM.from_config(SHAPES[shape]).save_pretrained(folder)
    core = Tokenizer(models.BPE({str(i): i for i in range(SHAPES[shape].vocab_size)}, [], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def clock(device: torch.device) -> float:
    """Read the time, once the device has done all that it was asked."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return torch.mps.driver_allocated_memory() / 1e9 if device.type == "mps" else peak_gb()


def measure(name: str, repeats: int, **settings: Any) -> list[str]:
    """Return a table's cells: the seconds to sample, to prepare and to optimise, the memory, and the first KL."""
    script, seconds, kls = importlib.import_module(name), [], []
    hf.logging.disable_progress_bar()
    settings |= {"preset": "openai2019", "normalize_scores": False} if name == "ppo" else {}
    cfg = script.Config(stop_token="none", num_updates=repeats + 1, learning_rate=1e-6, eval_size=0, **settings)
    run = script.setup(cfg, [arbitrary_reward], ["1"])
    prompts = torch.randint(1000, (64, cfg.max_prompt_length)).tolist()
    run.train_set, device = [script.Example("", ids, ids, {}) for ids in prompts], run.policy.device
    for update in range(1, cfg.num_updates + 1):
        started = clock(device)
        examples = script.next_prompts(run, cfg.batch_size) if name == "ppo" else script.next_groups(run)
        rollout = script.sample(run, examples, update)
        sampled = clock(device)
        rollout = script.estimate_advantages(cfg, script.assign_rewards(run, script.score(run, rollout)))
        prepared = clock(device)
        script.optimize(run, rollout, update)
        seconds.append([sampled - started, prepared - sampled, clock(device) - prepared])
        kls.append(float(rollout.kl.sum() / len(rollout)))
    medians = [f"{statistics.median(stage):.2f}" for stage in zip(*seconds[1:], strict=True)]  # after a warm-up
    return [*medians, f"{memory_gb(device):.2f}", f"{kls[0]:.0e}"]


def run_tests(device: torch.device) -> tuple[bool, str]:
    """Run the default tests, and return whether they passed, and pytest's last line."""
    command, root = [sys.executable, "-m", "pytest", "-q"], Path(__file__).resolve().parent.parent
    print(f"Running the tests. The reference runs and tests/test_device.py use {device}.", flush=True)
    result = subprocess.run(
        command, cwd=root, stdout=subprocess.PIPE, text=True, env=os.environ | {"DEVICE": device.type}
    )
    print(result.stdout)
    return result.returncode == 0, result.stdout.strip().rpartition("\n")[2] or "pytest did not start"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps (default: the best present)")
    parser.add_argument("--repeats", type=int, default=2, help="timed updates, after one to warm up (default: 2)")
    parser.add_argument("--skip_tests", action="store_true")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        device = pick_device(args.device)
    except ppo.InputError as error:
        parser.error(str(error))
    passed, summary = (True, "skipped") if args.skip_tests else run_tests(device)

    rows = [["work", "switch", "sample, s", "score and reference, s", "optimise, s", "GB", "first KL"], ["---"] * 7]
    for name, shape, batch_size, prompt, response in SMALL + (LARGE if device.type == "cuda" else []):
        work = f"{name}.py, {shape}'s shape, {batch_size} × ({prompt} + {response}) tokens"
        with tempfile.TemporaryDirectory() as folder:
            alone(save_random_model, shape, Path(folder))
            sizes = dict(batch_size=batch_size, max_prompt_length=prompt, response_length=response)
            for switch in SWITCHES:
                settings = sizes | {"model": folder, "device": device.type} | ({switch: True} if switch else {})
                try:
                    cells = alone(measure, name, max(args.repeats, 1), **settings)
                except Exception as error:  # A failure on a new device is what the report is for.
                    passed, cells = False, [f"failed: {error!r:.200}", "", "", "", ""]
                rows.append([work, f"`--{switch}`" if switch else "", *cells])

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(
        f"\n{device.type} ({hardware}), {platform.system()} {platform.machine()}, Python {platform.python_version()},"
    )
    print(f"torch {torch.__version__}, transformers {hf.__version__}. Tests: {summary}\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
