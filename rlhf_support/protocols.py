"""What the package reads from a script's `Config` and `Run`. The classes themselves stay in the scripts."""

from dataclasses import dataclass
from typing import Any, Protocol

from rlhf_support.rollouts import Example


@dataclass(match_args=False)
class AnyConfig(Protocol):
    """The settings that ppo.py and grpo.py share. Their `Config` says what each means."""

    preset: str
    model: str
    dataset: str | None
    dataset_config: str | None
    dataset_split: str
    prompt_column: str
    solution_column: str | None
    chat_template: bool
    max_prompt_length: int
    prompt_prefix: str
    prompt_suffix: str
    num_updates: int
    batch_size: int
    response_length: int
    temperature: float
    stop_token: str
    stop_token_id: int | None
    stop_after: int
    reward_funcs: list[str]
    reward_weights: list[float]
    reward_label: str
    score_bare_prompt: bool
    num_mini_batches: int
    learning_rate: float
    adam_eps: float
    weight_decay: float
    max_grad_norm: float
    seed: int
    micro_batch_size: int
    device: str
    bf16: bool
    activation_checkpointing: bool
    output_dir: str | None
    resume: bool
    save_every: int
    eval_every: int
    eval_size: int
    replay: str | None
    report_to: list[str]
    tracker_kwargs: dict
    reference_model: str | None
    eval_dataset: str | None
    eval_split: str
    chat_template_kwargs: dict
    chat_template_date: str
    reward_messages: bool
    reward_pair: bool
    share_prompts: bool
    environment: str | None
    max_turns: int
    stop_text: str
    sampler_ratio_cap: float
    eval_samples: int
    eval_greedy: bool
    legacy_prompts: bool
    legacy_episode_ids: bool
    keep_null_keys: bool
    filled_from: str


@dataclass(match_args=False)
class AnyRun(Protocol):
    """The models and data that both trainers have."""

    cfg: Any  # its own script's `Config`, which is an AnyConfig
    tokenizer: Any
    policy: Any
    rewards: dict[str, Any]
    train_set: list[Example]
    eval_set: list[Example]
    stop_ids: Any
    reference: Any
    optimizer: Any
    prompts_drawn: int
    updates_done: int
    warned: set[str]
    environment: Any
    from_object: bool
    greedy: bool
