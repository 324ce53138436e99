"""What the package reads from a script's `Config` and `Run`. The classes themselves stay in the scripts."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import date
from typing import Any, Protocol, TypeAlias

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf_support.rollouts import Example, Row

Model: TypeAlias = PreTrainedModel
Tokenizer: TypeAlias = PreTrainedTokenizerBase


@dataclass
class DataSettings:
    """The settings that decide how a file becomes token ids. A script that lacks one gets the value here."""

    dataset_config: str | None = None
    dataset_split: str = "train"
    prompt_column: str = "prompt"
    solution_column: str | None = None
    chat_template: bool | None = None  # If unset, a model that has a template gets it.
    chat_template_kwargs: Row = field(default_factory=dict)
    chat_template_date: str = field(default_factory=lambda: str(date.today()))
    max_prompt_length: int | None = None
    prompt_prefix: str = ""
    prompt_suffix: str = ""
    score_bare_prompt: bool = False
    leading_space: bool = True
    append_eos: bool = True

    @classmethod
    def of(cls, cfg: object) -> "DataSettings":
        values: Row = {spec.name: getattr(cfg, spec.name, None) for spec in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})


AnyConfig = Any  # the `Config` of ppo.py or of grpo.py, which is defined in that script, and may have been edited


@dataclass(match_args=False)
class AnyRun(Protocol):
    """The models and data that both trainers have."""

    cfg: AnyConfig
    tokenizer: Tokenizer
    policy: Model
    rewards: Row
    train_set: list[Example]
    eval_set: list[Example]
    stop_ids: torch.Tensor
    reference: Model
    optimizer: torch.optim.Optimizer
    prompts_drawn: int
    updates_done: int
    warned: set[str]
    environment: Callable | None
    from_object: bool
    greedy: bool
    show_progress: bool
