"""Writing the weights and the optimiser's state to disk, and reading them back into the same run only."""

import json
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from rlhf_support.console import InputError, require, say
from rlhf_support.protocols import AnyRun, Model
from rlhf_support.rollouts import Example, Row
from rlhf_support.runs.older_runs import may_be_read_otherwise
from rlhf_support.safe_writing import write_then_rename
from rlhf_support.scoring.reward_models import RewardModel
from rlhf_support.scoring.user_functions import name_of

CHECKPOINT = "checkpoint.safetensors"
READER = 1  # Raise this, and add to `may_be_read_otherwise`, if the same data comes to give other prompts.


def save_checkpoint(run: AnyRun, folder: Path, notes: Row) -> None:
    """Save each trained weight with its optimiser's state, the numbers in `Run`, and the caller's `notes`."""
    tensors = {}
    for name, weight in stored_weights(run).items():
        tensors[f"{name}/weight"] = weight.data.contiguous()
        for kind, tensor in run.optimizer.state.get(weight, {}).items():
            tensors[f"{name}/{kind}"] = tensor.contiguous()
    numbers = {name: value for name, value in vars(run).items() if isinstance(value, (int, float))}
    del numbers["from_object"]  # That describes the call, and not the run.
    state = {"update": run.updates_done, "run": numbers} | notes
    write = partial(safetensors.torch.save_file, tensors, metadata={"state": json.dumps(state)})
    write_then_rename(folder / CHECKPOINT, write)


def load_checkpoint(run: AnyRun, folder: Path, identity: Row) -> Row:
    """Restore what `save_checkpoint` saved, if it is from a run of this `identity`. Return its notes."""
    weights = stored_weights(run)
    try:
        with safetensors.safe_open(folder / CHECKPOINT, "pt") as file:
            state = json.loads(file.metadata()["state"])
            stored = {key: file.get_slice(key).get_shape() for key in file.keys() if key.endswith("/weight")}
            ours = {f"{name}/weight": list(weight.shape) for name, weight in weights.items()}
            require(stored == ours, f"{folder} trained other weights of the model. Restore them, or start a new run.")
            refuse_another_run(run, folder, state, identity)

            for key in file.keys():
                name, kind = key.split("/")
                tensor = file.get_tensor(key).to(weights[name].device, copy=True)
                if kind == "weight":
                    weights[name].data.copy_(tensor)
                else:
                    run.optimizer.state[weights[name]][kind] = tensor
    except safetensors.SafetensorError as error:
        raise InputError(f"{folder / CHECKPOINT} is damaged: {error}. Restore or delete it.") from error
    vars(run).update(state["run"], updates_done=state["update"])
    return state


def stored_weights(run: AnyRun) -> dict[str, nn.Parameter]:
    """Name the weights that a checkpoint holds."""
    models = nn.ModuleDict({name: value for name, value in vars(run).items() if isinstance(value, nn.Module)})
    weights = dict(models.named_parameters())
    names = [name for name, weight in weights.items() if weight.requires_grad]
    # Adapters on a frozen model start at random, and a second run would draw others. So the reference's are kept too.
    partly_frozen = not all(weight.requires_grad for weight in run.policy.parameters())
    if partly_frozen and run.reference and not run.cfg.reference_model:
        names += [name.replace("policy", "reference", 1) for name in names if name.startswith("policy.")]
    return {name: weights[name] for name in names}


def identify(run: AnyRun) -> Row:
    """Summarise what a run depends on besides its settings and its checkpoint. Call this before training."""
    return {
        "fingerprint": fingerprint(run),
        "held_out": data_checksum(run.eval_set),
        "starting_weights": weights_checksum(run.policy, *judges(run)),
        "reader": READER,
        "environment": None if run.environment is None else name_of(run.environment),
        "model_settings": model_settings(run.policy),
    }


def refuse_another_run(run: AnyRun, folder: Path, saved: Row, now: Row) -> None:
    """Compare two results of `identify`. What an earlier release did not record is taken on trust."""
    saved.setdefault("environment", None)
    is_older = saved.get("reader") != READER
    saved = now | saved
    prompts = {key: now[key] for key in ("fingerprint", "held_out") if saved[key] != now[key]}
    if prompts and is_older and may_be_read_otherwise(run):
        rewards = json.loads((folder / "config.json").read_text()).get("reward_names", list(run.rewards))
        require(rewards == list(run.rewards), f"{folder} had the rewards {rewards}. Restore them, or start a new run.")
        say("Some of the run's prompts are now encoded differently, or were edited. It goes on in today's way.")
        saved |= prompts
    meanings = {
        "fingerprint": "other prompts or rewards",
        "held_out": "other held-out prompts, as from an edited --eval_dataset",
        "starting_weights": "other starting weights. A model object must be loaded afresh, as it was at the start",
        "environment": f"the environment {saved['environment']}",
    }
    remedy = "Restore that, or start a new run."
    for key, meaning in meanings.items():
        require(saved[key] == now[key], f"{folder} had {meaning}. {remedy}")
    for name, value in saved["model_settings"].items():
        same = now["model_settings"].get(name, value) == value
        require(same, f"In {folder}, the model's {name} was {value!r:.80}. {remedy}")


def fingerprint(run: AnyRun) -> int:
    """Summarise the training prompts, and the names of the rewards."""
    return data_checksum(run.train_set, start=zlib.crc32(repr(list(run.rewards)).encode()))


def without_address(value: object) -> str:
    """Describe an object in words that are the same in every process."""
    if isinstance(value, (set, frozenset)) and any(isinstance(item, str) for item in value):  # Their order varies.
        value = sorted(map(str, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def data_checksum(examples: list[Example], start: int = 0, describe: Callable = without_address) -> int:
    """Summarise prompts and their columns. `describe` turns any value that JSON cannot hold into text."""
    checksum = start
    for example in examples:
        checksum = zlib.crc32(json.dumps([example.prompt_ids, example.columns], default=describe).encode(), checksum)
    return checksum


def judges(run: AnyRun) -> list[Model]:
    """Return the frozen models that a run was given: its reward models, and then any --reference_model."""
    models = [reward.model for reward in run.rewards.values() if isinstance(reward, RewardModel)]
    return [*models, run.reference] if run.cfg.reference_model else models


def weights_checksum(*models: Model) -> int:
    """Summarise the weights that a checkpoint cannot bring back. Adapters on a frozen model are left out."""
    checksum = 0
    for model in models:
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        for weight in frozen or model.parameters():
            checksum = zlib.crc32(weight.data.cpu().flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def model_settings(model: Model) -> Row:
    """Return what decides a model's output besides its weights: the numbers in its config, and its adapters' scales."""
    config = model.config.get_text_config().to_dict()
    config |= config.get("rope_parameters") or {}
    settings: Row = {}
    for name, value in config.items():
        is_number = type(value) in (int, float) and not name.endswith("_id")
        if is_number or name in ("hidden_act", "activation_function"):
            settings[name] = value
    scales = [module.scaling for module in model.modules() if isinstance(getattr(module, "scaling", None), dict)]
    settings["lora_alpha / r"] = [float(scale) for by_adapter in scales for scale in by_adapter.values()]
    return settings
