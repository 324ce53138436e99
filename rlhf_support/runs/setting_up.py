"""Setting a run up, checking that its model can be trained, and running a script from the command line."""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from rlhf_support.runs.checkpoints import data_checksum
from rlhf_support.console import InputError, printable, rank, require, say, world_size
from rlhf_support.scoring.episodes import find_environment
from rlhf_support.scoring.user_functions import import_file, titled_functions
from rlhf_support.models.loading import (
    check_context,
    check_embeddings,
    check_rotary_scaling,
    decoder_prefix,
    load,
    load_policy,
    load_reference,
    take_policy,
)
from rlhf_support.models.processes import copy_first_process, require_same, start_processes
from rlhf_support.data.prompt_ids import hold_out, make_examples, read_prompts
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.data.replay import read_replay
from rlhf_support.scoring.reward_models import RewardModel, load_reward
from rlhf_support.rollouts import Example
from rlhf_support.scoring.total_score import find_rewards
from rlhf_support.settings import defaults
from rlhf_support.models.speed import speed_ups


def load_run(
    run_class: Any,
    cfg: AnyConfig,
    reward_funcs: Any,
    dataset: Any,
    model: Any,
    tokenizer: Any,
    environment: Any,
    select_query: Callable,
) -> Any:
    """Load the prompts, the policy and the rewards, cheapest first, into a script's `Run`."""
    device = start_processes(cfg)
    import_file.cache_clear()  # A file may have been edited since the last run.
    rewards = find_rewards(cfg, reward_funcs)
    environment = find_environment(cfg, environment)
    functions = titled_functions(rewards, environment)

    if model is not None and cfg.model == defaults(cfg)["model"]:
        cfg = replace(cfg, model=model.name_or_path)
        require(cfg.model or tokenizer, "The model has no name. Pass its tokenizer= too.")
    tokenizer, train_set, eval_set = load_prompts(cfg, dataset, functions, tokenizer, select_query)
    if world_size() > 1:
        # An object's text may hold its address, which differs between processes, so only its type is compared.
        checksum = data_checksum(train_set + eval_set, describe=lambda value: type(value).__name__)
        require_same(checksum, "The processes have different data. Give each the same rows, in the same order.")

    policy = load_policy(cfg, device) if model is None else take_policy(cfg, model, device)
    prompt_lengths = [len(example.prompt_ids) for example in train_set + eval_set]
    check_context(cfg, policy, max(prompt_lengths))
    check_rotary_scaling(cfg, policy, prompt_lengths)
    check_embeddings(policy, tokenizer, [example.prompt_ids for example in train_set + eval_set])
    rewards = {name: load_reward(cfg, reward, tokenizer, device) for name, reward in rewards.items()}
    if world_size() > 1:
        reward_models = [reward.model for reward in rewards.values() if isinstance(reward, RewardModel)]
        copy_first_process(nn.ModuleList([policy, *reward_models]))

    run = run_class(cfg, tokenizer, policy, rewards, train_set, eval_set)
    return replace(run, environment=environment, from_object=model is not None)


def load_prompts(
    cfg: AnyConfig, dataset: Any, functions: dict[str, Any], tokenizer: Any, select_query: Callable
) -> tuple[Any, list, list]:
    """Return the tokenizer, the training prompts and the held-out prompts. `functions` are those that read the data."""
    rows = [] if cfg.replay else read_prompts(cfg, dataset, functions)  # A fault here needs no download to be found.
    tokenizer = tokenizer or load(transformers.AutoTokenizer, cfg.model)
    if cfg.replay:
        train_set = read_replay(cfg, tokenizer, functions)
    else:
        train_set = make_examples(cfg, tokenizer, rows, select_query)

    if cfg.eval_dataset is None:
        train_set, eval_set = hold_out(train_set, 0 if cfg.replay else cfg.eval_size)
    else:
        rows = read_prompts(replace(cfg, dataset_split=cfg.eval_split), cfg.eval_dataset, functions)
        eval_set = make_examples(cfg, tokenizer, rows, select_query)[: cfg.eval_size or None]
        in_both = {tuple(e.prompt_ids) for e in eval_set} & {tuple(e.prompt_ids) for e in train_set}
        if in_both:
            say(f"Warning: {len(in_both)} prompts of --eval_dataset are also trained on.")
    require(eval_set or cfg.num_updates, "No prompts are held out. Give --eval_dataset.")
    say(f"{len(train_set)} prompts to train on, {len(eval_set)} held out.")
    if cfg.eval_every and cfg.eval_size and not eval_set and not cfg.replay:
        say("Warning: with fewer than five different prompts, nothing is evaluated. Give --eval_dataset.")
    return tokenizer, train_set, eval_set


@torch.no_grad()
def check_sampler(run: AnyRun, sample: Callable, logprobs_under: Callable, log_softmax: Callable) -> None:
    """Sample a few tokens, and refuse a model unless its own forward, on each row alone, agrees with our passes."""
    model = run.policy
    half = model.dtype != torch.float32
    cfg = type(run.cfg)(response_length=min(4, run.cfg.response_length), temperature=1.0, bf16=half)
    cfg.share_prompts = run.cfg.share_prompts
    run = replace(run, cfg=cfg, environment=None, stop_ids=torch.zeros(0, dtype=torch.long))
    # Two of these prompts are alike, and one is short, so that sharing and padding are both put to the test.
    examples = [Example("", run.train_set[0].prompt_ids[:length], [], {}) for length in (8, 8, 1)]
    name = type(model).__name__
    fault = "The trainer's passes through the model"
    causes = f"If you have edited the script, the edit may be the cause. If not, {name} is not supported."
    try:
        rollout = sample(run, examples, "check")
        passes = torch.stack([rollout.logprobs, logprobs_under(run, model, rollout)], 1)  # [3, 2, T]
    except Exception as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename == inspect.getfile(sample):
            raise  # It is a bug in the script itself.
        traceback.print_exc()
        raise InputError(f"{fault} raised {error!r:.300}. {causes}") from error

    for example, response, mask, ours in zip(examples, rollout.response_ids, rollout.mask, passes, strict=True):
        with speed_ups(run):
            logits = stock_logits(model, torch.tensor(example.prompt_ids), response)
        expected = log_softmax(cfg, logits)[range(len(response)), response]
        gap = (ours - expected).where(mask, 0).abs().max()
        rounding = 1e-3 + (0.1 if half else 1e-4) * logits.nan_to_num(0, 0, 0).abs().max()
        remedy = "To go on with a change that you meant, remove the call to `check_sampler` from `setup`."
        require(gap < rounding, f"{fault} give log-probabilities that are off by {gap:.2g}. {causes} {remedy}")


def stock_logits(model: Any, prompt: Tensor, response: Tensor) -> Tensor:
    """Return the logits [T, V] of one response from the model's own forward, with no padding or cache."""
    inputs = {"input_ids": torch.cat([prompt, response[:-1]])}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": torch.cat([decoder_prefix(model), response[:-1]])}
    logits = model(**{name: ids[None].to(model.device) for name, ids in inputs.items()}).logits
    return logits[0, -len(response) :].float().cpu()


def for_evaluation(run: AnyRun) -> Any:
    """Return a copy of a run that samples as every evaluation does, and has a reference to measure the KL from."""
    run = replace(run, cfg=replace(run.cfg, seed=1, replay=None, sampler_ratio_cap=0.0), greedy=run.cfg.eval_greedy)
    if run.reference is None:  # Training needs none, so it is loaded only for now.
        as_it_began = replace(run.cfg, reference_model=run.cfg.model)
        run.reference = load_reference(replace(run, cfg=as_it_began))
    return run


def run_command(train: Callable, parse_args: Callable, if_interrupted: str) -> None:
    """Train as the command line says. A fault that the user can mend ends it with one line."""
    if rank() > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        train(parse_args())
    except (InputError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {if_interrupted}")
    if dist.is_initialized():
        dist.destroy_process_group()
