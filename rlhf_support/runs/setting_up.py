"""Setting a run up, and running a script from the command line."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

from rlhf_support import data, models, scoring, settings
from rlhf_support.console import rank, require, say, short_errors, world_size
from rlhf_support.protocols import AnyConfig, AnyRun, DataSettings, Model, Tokenizer
from rlhf_support.rollouts import Example, Row
from rlhf_support.runs.checkpoints import data_checksum
from rlhf_support.runs.older_runs import VERDICTS, verdict_prompts


@dataclass
class Task:
    """What a run is to learn from, as far as it can be read before any weights are loaded."""

    own_data: bool  # whether the prompts are the user's, and not the script's built-in ones
    entries: list[data.Entry]
    eval_entries: list[data.Entry]
    rewards: Row  # functions, and the names or objects of reward models
    environment: Callable | None
    tokenizer: Tokenizer
    model: Model | None  # if it was passed in
    model_config: transformers.PreTrainedConfig
    device: torch.device

    @property
    def has_reward_function(self) -> bool:
        return any(map(callable, self.rewards.values()))

    def room_for_prompt(self, response_length: int) -> int:
        """An encoder-decoder has a context for the prompt, and another for the response."""
        context = models.declared_context(self.model_config)
        return context if self.model_config.is_encoder_decoder else context - response_length

    def room_for_response(self, cfg: AnyConfig, wanted: int) -> int:
        """Return `wanted`, or less if the prompts need the room. A prompt may take up to 3/4 of the context."""
        context = models.declared_context(self.model_config)
        least = min(wanted, context // 4)
        if least == wanted or self.model_config.is_encoder_decoder or not self.entries:
            return min(wanted, context - 1)
        lengths = data.prompt_lengths(DataSettings.of(cfg), self.tokenizer, self.entries + self.eval_entries, context)
        return min(wanted, context - max((length for length in lengths if length <= context - least), default=0))


def read_task(
    cfg: AnyConfig,
    builtin_dataset: Callable[[], list],
    reward_funcs: Sequence | None,
    dataset: object,
    model: Model | None,
    tokenizer: Tokenizer | None,
    environment: Callable | None,
) -> tuple[AnyConfig, Task]:
    """Find the rewards, the data and the tokenizer, cheapest first. Objects take the place of the names in `cfg`."""
    device = models.start_processes(cfg)
    scoring.import_file.cache_clear()  # A file may have been edited since the last run.
    rewards = scoring.find_rewards(cfg, reward_funcs)
    environment = scoring.find_environment(cfg, environment)
    functions = scoring.titled_functions(rewards, environment)
    cfg = settings.fill(cfg, chat_template_date=str(date.today()))
    if model is not None and cfg.model == settings.defaults(cfg)["model"]:
        cfg.model = model.name_or_path
        require(cfg.model or tokenizer, "The model has no name. Pass its tokenizer= too.")

    if dataset is None:
        dataset = verdict_prompts() if cfg.dataset == VERDICTS else cfg.dataset or None
    own_data = dataset is not None or bool(cfg.replay)
    entries, eval_entries = [], []
    if cfg.replay:
        cfg = as_recorded(cfg)
    else:
        entries = data.read_prompts(DataSettings.of(cfg), dataset if own_data else builtin_dataset(), functions)
    if cfg.eval_dataset is not None:
        eval_settings = replace(DataSettings.of(cfg), dataset_split=cfg.eval_split)
        eval_entries = data.read_prompts(eval_settings, cfg.eval_dataset, functions)
    for entry in (eval_entries or entries)[:1]:
        known = not cfg.eval_by or cfg.eval_by in entry.columns
        require(known, f"--eval_by must be one of the data's other columns, which are {list(entry.columns)}.")

    tokenizer = tokenizer or models.load(transformers.AutoTokenizer, cfg.model)
    config = models.load(transformers.AutoConfig, cfg.model) if model is None else model.config
    return cfg, Task(own_data, entries, eval_entries, rewards, environment, tokenizer, model, config, device)


def as_recorded(cfg: AnyConfig) -> AnyConfig:
    """A replay of a run's samples.jsonl chooses what that run chose. Other rows are taken as they are."""
    path = Path(cfg.replay).with_name("config.json")
    recorded = json.loads(path.read_text()) if path.exists() else {}
    names = "chat_template max_prompt_length response_length generate_past_stop missing_stop whiten_rewards".split()
    if cfg.stop_token is None:
        names += ["stop_token", "stop_token_id", "stop_after"]
    cfg = settings.fill(cfg, **{name: recorded.get(name) for name in names if hasattr(cfg, name)})
    return settings.fill(cfg, chat_template=False)


def load_run(run_class: Callable, cfg: AnyConfig, task: Task, select_query: Callable | None = None) -> Any:
    """Encode the prompts, and load the policy and the rewards, into a script's `Run`."""
    settings.check_config(cfg)  # once more, now that every setting has its value
    train_set, eval_set = encode_prompts(cfg, task, partial(select_query, cfg) if select_query else data.keep_start)
    if world_size() > 1:
        # An object's text may hold its address, which differs between processes, so only its type is compared.
        checksum = data_checksum(train_set + eval_set, describe=lambda value: type(value).__name__)
        models.require_same(checksum, "The processes have different data. Give each the same rows, in the same order.")

    from_object = task.model is not None
    policy = models.take_policy(cfg, task.model, task.device) if from_object else models.load_policy(cfg, task.device)
    prompt_lengths = [len(example.prompt_ids) for example in train_set + eval_set]
    models.check_context(cfg, policy, max(prompt_lengths))
    models.check_rotary_scaling(cfg, policy, prompt_lengths)
    models.check_embeddings(policy, task.tokenizer, [example.prompt_ids for example in train_set + eval_set])
    rewards = {name: scoring.load_reward(cfg, each, task.tokenizer, task.device) for name, each in task.rewards.items()}
    if world_size() > 1:
        reward_models = [reward.model for reward in rewards.values() if isinstance(reward, scoring.RewardModel)]
        models.copy_first_process(nn.ModuleList([policy, *reward_models]))

    run = run_class(cfg, task.tokenizer, policy, rewards, train_set, eval_set)
    run = replace(run, environment=task.environment, from_object=from_object)
    run.stop_ids = data.find_stop_ids(run)
    say_choices(run)
    return run


def encode_prompts(cfg: AnyConfig, task: Task, select: Callable) -> tuple[list[Example], list[Example]]:
    """Return the training prompts and the held-out prompts."""
    room = task.room_for_prompt(cfg.response_length)
    encode = partial(data.make_examples, DataSettings.of(cfg), task.tokenizer, room=room, select=select)
    if cfg.replay:
        train_set = data.read_replay(cfg, task.tokenizer, scoring.titled_functions(task.rewards, task.environment))
    else:
        train_set = encode(task.entries)

    if cfg.eval_dataset is None:
        train_set, eval_set = data.hold_out(train_set, 0 if cfg.replay else cfg.eval_size)
    else:
        eval_set = encode(task.eval_entries)[: cfg.eval_size or None]
        in_both = {tuple(e.prompt_ids) for e in eval_set} & {tuple(e.prompt_ids) for e in train_set}
        if in_both:
            say(f"Warning: {len(in_both)} prompts of --eval_dataset are also trained on.")
    require(eval_set or cfg.num_updates, "No prompts are held out. Give --eval_dataset.")
    say(f"{len(train_set)} prompts to train on, {len(eval_set)} held out.")
    if cfg.eval_every and cfg.eval_size and not eval_set and not cfg.replay:
        say("Warning: with fewer than five different prompts, nothing is evaluated. Give --eval_dataset.")
    return train_set, eval_set


def say_choices(run: AnyRun) -> None:
    """Say how the prompts are written and how responses end, whether that was given or chosen."""
    cfg = run.cfg
    size = f"of at most {cfg.max_prompt_length} tokens" if cfg.max_prompt_length else "whole"
    say(f"Prompts are {size}, {'in the chat template' if data.has_chats(run) else 'as plain text'}.")
    stops = [run.tokenizer.decode([token]) for token in run.stop_ids.tolist()] + [cfg.stop_text] * bool(cfg.stop_text)
    ending = "end at " + " or ".join(map(repr, stops)) if stops else "have no stop"
    rule = getattr(cfg, "missing_stop", "ignore") if stops else "ignore"
    penalty = "" if rule == "ignore" else f" A missing stop is penalised, by --missing_stop {rule}."
    say(f"Responses have up to {cfg.response_length} tokens, and {ending}.{penalty}")


def for_evaluation(run: AnyRun) -> Any:
    """Return a copy of a run that samples as every evaluation does, and has a reference to measure the KL from."""
    cfg = replace(run.cfg, seed=1, replay=None, sampler_ratio_cap=0.0)
    run = replace(run, cfg=cfg, greedy=cfg.eval_greedy, show_progress=True)
    if run.reference is None:  # Training needs none, so it is loaded only for now.
        as_it_began = replace(run.cfg, reference_model=run.cfg.model)
        run.reference = models.load_reference(replace(run, cfg=as_it_began))
    return run


def run_command(train: Callable, parse_args: Callable, if_interrupted: str) -> None:
    """Train as the command line says. A fault that the user can mend ends it with one line."""
    if rank() > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with short_errors(if_interrupted):
        train(parse_args())
    if dist.is_initialized():
        dist.destroy_process_group()
