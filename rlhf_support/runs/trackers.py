"""Sending metrics to TensorBoard, wandb or trackio."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from rlhf_support.console import InputError
from rlhf_support.protocols import AnyConfig


def start_tracker(cfg: AnyConfig, name: str, folder: Path, done: int, on_exit: ExitStack) -> Callable:
    """Return a function that sends a tracker the metrics of one `step`."""
    kwargs = cfg.tracker_kwargs.get(name, {})
    try:
        if name == "tensorboard":
            kwargs = {"log_dir": folder / name, "purge_step": done + 1 if done else 0} | kwargs
            board = importlib.import_module("torch.utils.tensorboard").SummaryWriter(**kwargs)
            return partial(send_to_tensorboard, on_exit.enter_context(board))
        kwargs = {"project": "plain-rlhf", "name": folder.name, "config": asdict(cfg)} | kwargs
        tracker = importlib.import_module(name).init(**kwargs)
    except Exception as error:
        raise InputError(f"Cannot start {name}: {error}. Mend --tracker_kwargs, then add --resume true.") from error

    def end_tracking(error_type: Any, *_: Any) -> None:
        if name == "wandb" and error_type is not None:
            tracker.finish(exit_code=1)  # or it would show the run as finished
        else:
            tracker.finish()

    on_exit.push(end_tracking)
    return tracker.log


def send_to_tensorboard(board: Any, metrics: dict[str, float], step: int) -> None:
    for name, value in metrics.items():
        board.add_scalar(name, value, step)
