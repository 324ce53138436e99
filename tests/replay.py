"""Replay a recording through the `train` of a short script, which has no replay code of its own.

The script's sampler, reward and shuffle are swapped from outside. The assignments' grader uses this too.
"""

import copy
import importlib
import importlib.util
import json
import sys
from dataclasses import asdict, fields
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from helpers import read_jsonl, toy_reward
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

CASES = Path(__file__).parent / "reference"
TOLERANCE = 1e-3  # A correct float32 run is near 1e-5.
PRESETS = {"ppo": "openai2019", "grpo": "grpo"}  # Each short script is this preset of the full one.


def load_script(path: Path) -> Any:
    """Import a file under a name of its own, since `ppo` and `grpo` are the full scripts."""
    spec = importlib.util.spec_from_file_location(f"short_{path.stem}", path)
    assert spec and spec.loader, f"{path} is not a Python file."
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def chosen(full: ModuleType, **flags: Any) -> dict[str, Any]:
    """Return all the settings that a full script would use on its built-in task."""
    return asdict(
        full.choose_settings(full.Config(**flags), SimpleNamespace(own_data=False, has_reward_function=False))
    )


def short_config(script: Any, full: ModuleType, flags: dict[str, Any]) -> Any:
    """Turn the full script's flags into the short one's `Config`. Refuse any setting that it cannot follow."""
    wanted = chosen(full, **flags)
    # The recordings' reward is swapped in from outside, so the flag that names one stays unset.
    shared = {field.name: wanted[field.name] for field in fields(script.Config) if field.name != "reward_funcs"}
    done = chosen(full, preset=PRESETS[full.__name__], **shared)
    # Without a tail after the stop, it makes no difference whether the tail would be trained on.
    idle = {"preset"} if wanted["generate_past_stop"] else {"preset", "train_past_stop"}
    if unmet := {name: wanted[name] for name in wanted.keys() - idle if wanted[name] != done[name]}:
        raise ValueError(f"The short script has no flag for {unmet}.")
    return script.Config(**shared)


def as_sampled(rows: list[dict], device: str = "cpu") -> tuple[Tensor, ...]:
    """Return recorded rows as a script's `sample` would. Episodes with a tool also have their mask."""
    ids = [torch.tensor(row["prompt_ids"]) for row in rows]
    ones = [torch.ones_like(prompt) for prompt in ids]
    tensors = [pad_sequence(part, batch_first=True, padding_side="left") for part in (ids, ones)]
    tensors.append(pad_sequence([torch.tensor(row["response_ids"]) for row in rows], batch_first=True))
    if "response_mask" in rows[0]:
        tensors.append(pad_sequence([torch.tensor(row["response_mask"]) for row in rows], batch_first=True).bool())
    return tuple(tensor.to(device) for tensor in tensors)


def replay(script: Any, case: Path, **changes: Any) -> dict[str, Tensor]:
    """Train on a recording with the settings of its case.json and any `changes`, and return the weights."""
    spec, rows = json.loads((case / "case.json").read_text()), read_jsonl(case / "replay.jsonl")
    full = importlib.import_module(spec["script"].removesuffix(".py"))
    cfg = short_config(script, full, spec["flags"] | {"device": "cpu"} | changes)
    update, epoch = -1 if getattr(cfg, "normalize_scores", False) else 0, 0

    def sample(_cfg: Any, _policy: Any, _tokenizer: Any, prompts: list) -> tuple[Tensor, ...]:
        nonlocal update, epoch
        update, epoch = update + 1, 0
        # Update 0 fixes the scale of the scores. As in the full script, it reads the first rows without using them up.
        return as_sampled(rows[max(update - 1, 0) * cfg.batch_size :][: len(prompts)], cfg.device)

    def shuffle(count: int) -> Tensor:
        nonlocal epoch
        epoch += 1
        return torch.from_numpy(full.random_for(cfg.seed, "epoch", update, epoch - 1).permutation(count))

    def reward(_prompts: list, _completions: list[str], completion_ids: list[list[int]]) -> list[float]:
        return toy_reward(completion_ids)

    tokenizer = transformers.AutoTokenizer.from_pretrained(case / "model")
    policy = transformers.AutoModelForCausalLM.from_pretrained(case / "model").train()  # Dropout is the script's job.
    torch.manual_seed(cfg.seed)  # The full script draws a random value head just after this too.
    with patch.multiple(script, sample=sample, reward=reward), patch("torch.randperm", shuffle):
        script.train(cfg, policy.to(cfg.device), copy.deepcopy(policy).requires_grad_(False), tokenizer)
    return policy.state_dict()


def weight_error(ours: dict[str, Tensor], case: Path, final: Path | None = None) -> float:
    """Return our distance from the recorded weights, or from `final`, as a share of how far those moved."""
    first, last = load_file(case / "model/model.safetensors"), load_file(final or case / "final.safetensors")
    names = last.keys() - {"score.weight"}  # A reward model's head is not in the model that it starts from.
    missed, moved = (torch.cat([(other[name] - last[name]).flatten() for name in names]) for other in (ours, first))
    return float(missed.norm() / moved.norm())
