"""Finding the rewards that a run names, calling each, and adding them up."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rlhf_support.console import InputError, require, warn
from rlhf_support.models.loading import load
from rlhf_support.models.processes import share_rows
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.rollouts import Rollout, Row
from rlhf_support.scoring.reward_models import RewardModel, model_scores
from rlhf_support.scoring.user_functions import call_function, episodes_of, for_rows, import_function, name_of


def find_rewards(cfg: AnyConfig, reward_funcs: Any) -> Row:
    """Name each reward, and import those that are functions. A reward model's name stays a string for now."""
    specs = cfg.reward_funcs if reward_funcs is None else reward_funcs
    require(isinstance(specs, (list, tuple)) and specs, "reward_funcs must be a list of rewards.")
    fit = len(cfg.reward_weights) in (0, len(specs)) and all(map(math.isfinite, cfg.reward_weights))
    require(fit, f"--reward_weights needs one finite number for each of the {len(specs)} rewards.")
    rewards: Row = {}
    for reward in specs:
        require(not isinstance(reward, transformers.PreTrainedModel), "Pass a reward model as (model, tokenizer).")
        if isinstance(reward, (str, Path)):
            reward = import_reward(str(reward))
        name = name_of(reward)
        if name in rewards:
            name += f"_{len(rewards)}"
        rewards[name] = reward
    return rewards


def import_reward(spec: str) -> Any:
    """Return the function that an entry of --reward_funcs names, or the entry itself if it names a model."""
    names_file = ".py:" in spec or spec.endswith(".py")
    names_module = "." in spec and "/" not in spec and not os.path.isdir(spec)
    if not names_file and not names_module:
        load(transformers.AutoConfig, spec)  # so that a wrong name fails before any slow work
        return spec
    require(not spec.startswith("rewards.get_"), f"{spec} makes a reward. Call it in a file of yours, and name that.")
    return import_function(spec, "reward", "--reward_funcs as module.function, file.py:function or a model's folder")


def call_rewards(run: AnyRun, rollout: Rollout, lengths: Tensor) -> Rollout:
    """Score the first `lengths` tokens of each response. Adds `raw_scores` [B, rewards] and their sum, `scores`."""
    cut = rollout.with_columns(lengths=lengths)
    columns = []
    for name, reward in run.rewards.items():
        if isinstance(reward, RewardModel):
            # BART and T5 refuse a batch whose rows differ in their number of EOS.
            size = 1 if reward.model.config.is_encoder_decoder else run.cfg.micro_batch_size
            columns.append(share_rows(partial(model_scores, run, reward), cut, size))
        else:
            # A function may rank the responses to a prompt, so it gets them together.
            results = share_rows(partial(function_scores, run, name), cut, len(cut), whole_groups=True)
            columns.append(results.scores)
            if any(logged["metrics"] or logged["extra"] for logged in results.logged):
                cut = cut.with_columns(logged=results.logged)
    raw = torch.stack(columns, 1)

    # A reward of weight 0 is only watched. It cannot make up for the others having no opinion.
    weights = torch.tensor(run.cfg.reward_weights or [1.0] * len(columns))
    counted = raw[:, weights != 0] if weights.any() else raw
    unscored = counted.isnan().all(1)
    if unscored.any():
        warn(run, "Every reward gave None or NaN for some responses. Those teach nothing.")
    scores = (raw * weights).nansum(1).masked_fill(unscored, math.nan)
    return cut.with_columns(lengths=rollout.lengths, raw_scores=raw, scores=scores)


def function_scores(run: AnyRun, name: str, batch: Rollout) -> Rollout:
    """Call a reward function. Return its `scores`, with NaN for None, and what it has `logged`."""
    episodes = episodes_of(batch)
    duty = f"The reward {name} must return one finite number or None for each of {len(episodes)} completions"
    scores = []
    for episode, value in zip(episodes, call_function(run, run.rewards[name], episodes, duty), strict=True):
        if value is None:
            value = math.nan
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, (int, float)) or abs(value) > torch.finfo().max:
            raise InputError(f"{duty}, but it gave {value!r:.80} {for_rows(run, [episode])}")
        scores.append(value)
    return Rollout(scores=torch.tensor(scores, dtype=torch.float32), logged=[episode.logged for episode in episodes])
