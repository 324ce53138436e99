"""Sharing out rows under torchrun, adding up the gradients, and taking a step. One process is the simplest case."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import nn
from tqdm import tqdm

from rlhf_support.console import rank, require, say, world_size
from rlhf_support.models.loading import pick_device
from rlhf_support.models.speed import keep_freed_memory, speed_ups, without_cudnn_attention
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.rollouts import Rollout, average, concatenate, random_for


def start_processes(cfg: AnyConfig) -> torch.device:
    """Find this process's device and, under torchrun, join the others."""
    device = pick_device(cfg.device)
    start_update(cfg, 0)
    if device.type == "cpu":
        keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size() > 1 and not dist.is_initialized():
        # A process may wait long for another's rollout. If one fails, torchrun ends the others at once anyway.
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL.
        dist.init_process_group(backend, timeout=timedelta(days=1))
    return device


def start_update(cfg: AnyConfig, update: int) -> None:
    """Seed the global generators, which dropout and reward functions may use."""
    transformers.set_seed(int(random_for(cfg.seed, "global", update, rank()).integers(2**32)))


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Give the global generators one fixed state inside this block, and their own state back after it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        transformers.set_seed(rank())
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def gather(items: list) -> list:
    """Join every process's list, in order."""
    lists = [items] * world_size()
    if world_size() > 1:
        dist.all_gather_object(lists, items)
    return concatenate(lists)


def require_same(value: object, message: str) -> None:
    """Stop unless every process has the same value."""
    require(all(other == value for other in gather([value])), message)


def copy_first_process(model: nn.Module) -> None:
    """Give every process the first one's weights. Otherwise each would train the random adapters that it drew."""
    tensors = model.state_dict()
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    require_same(shapes, "The processes have different models. Build the same one in each.")
    for tensor in tensors.values():
        dist.broadcast(tensor, src=0)


def my_share(rollout: Rollout, size: int, whole_groups: bool = False) -> list[Rollout]:
    """Return this process's rows, in batches of at most `size`. There may be none."""
    rows = torch.arange(len(rollout)).tensor_split(world_size())[rank()]
    if whole_groups:  # Neighbouring rows with the same prompt go to the same process.
        _, groups = rollout.prompt_ids.unique_consecutive(dim=0, return_inverse=True)  # [B] each row's group
        num_groups = groups[-1] + 1
        owners = groups * world_size() // num_groups
        rows = torch.arange(len(rollout))[owners == rank()]
    return [rollout[chunk] for chunk in rows.split(size) if len(chunk)]


@torch.no_grad()
def share_rows(function: Callable, rollout: Rollout, size: int, whole_groups: bool = False, bar: bool = False) -> Any:
    """Compute `function(rollout)` without gradient, `size` rows at a time, shared among the processes."""
    batches = my_share(rollout, size, whole_groups)
    progress = tqdm(batches, "held out", unit="batch", leave=False, disable=not bar or rank() > 0)
    with without_cudnn_attention():
        return concatenate(gather([function(batch) for batch in progress]))


def map_rows(run: AnyRun, function: Callable[[Rollout], Any], rollout: Rollout, size: int = 0) -> Any:
    """The same for a function that runs the run's models. It takes a micro-batch at a time, unless told otherwise."""
    # Reward functions get whole groups. An episode is played in the process that will score it, so that a reward
    # can read what the environment has kept.
    whole_groups = run.environment is not None
    with speed_ups(run):
        return share_rows(function, rollout, size or run.cfg.micro_batch_size, whole_groups, run.show_progress)


def make_optimizer(cfg: AnyConfig, model: nn.Module) -> torch.optim.Optimizer:
    # Gradients are allocated once, so every weight has one even in a process that was given no rows.
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    # The fused form updates each weight in one pass. Without it, ppo.py takes 7% longer and 12% more memory.
    return torch.optim.AdamW(weights, cfg.learning_rate, eps=cfg.adam_eps, weight_decay=cfg.weight_decay, fused=True)


def optimized_weights(run: AnyRun) -> list:
    return [weight for group in run.optimizer.param_groups for weight in group["params"] if weight.grad is not None]


def sum_over_processes(run: AnyRun, stats: list[dict[str, float]]) -> dict[str, float]:
    """Add up the processes' gradients in place, and return the sum of all their micro-batches' statistics."""
    if world_size() > 1:
        for weight in optimized_weights(run):
            dist.all_reduce(weight.grad)  # a sum, since each loss is already a share of the whole
    stats = gather(stats)
    return {name: mean * len(stats) for name, mean in average(stats).items()}


def step_if_finite(run: AnyRun) -> float:
    """Clip the gradient if asked, step, and return its norm. One step on inf or NaN would ruin every weight."""
    weights = optimized_weights(run)
    if run.cfg.max_grad_norm:
        norm = nn.utils.clip_grad_norm_(weights, run.cfg.max_grad_norm)
    else:
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
    if norm.isfinite():
        run.optimizer.step()
    else:
        say("Warning: the gradient is not finite, so this step is skipped. Lower --learning_rate.")
    run.optimizer.zero_grad(set_to_none=False)
    return float(norm)
