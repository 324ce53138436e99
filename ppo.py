# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.0,<6", "datasets>=4.0", "numpy>=2.0", "tqdm>=4.66"]
# ///
"""PPO for language models, with each implementation detail explained where it acts.

Reinforcement learning from human feedback (RLHF) tunes a model on its own writing, towards what scores well.
Proximal policy optimisation (PPO) is the classic way to do it. The model being trained is the policy, pi.
A frozen copy of it is the reference, pi_ref. Each update does this:

    1. sample     The policy writes one response to each of B prompts. Together they are a rollout.
    2. score      A reward model, or any Python function, gives each response one number.
    3. reward     Each token pays for straying from the reference, and the last one collects the score.
                  Straying is measured by the KL divergence: the mean of log pi(y) - log pi_ref(y)
                  over the tokens y that the policy samples.
    4. estimate   A critic predicts the reward still to come. A token's advantage is how much better
                  things went after it than the critic expected.
    5. optimize   For a few steps, make tokens with a positive advantage likelier and the others rarer,
                  but not by much, and teach the critic to predict better.

Shapes:  B responses    P prompt tokens    T response tokens    V vocabulary    D hidden size
         N the real tokens of a batch, padding left out, laid end to end

Tags such as [P9] follow the blog post "The N Implementation Details of RLHF with PPO" (Huang, Liu and
von Werra), which describes OpenAI's original code of 2019: G is general, R the reward model, P the policy.
[N+23] is detail 23 of its sequel, the "N+" paper (arXiv 2403.17031). TRL is Hugging Face's trainer library.

Start reading at `train`, and come back to `Config` as you meet each setting.

    python ppo.py                                   # distilgpt2 learns to be positive, in about five minutes
    python ppo.py --temperature_in_logprobs false   # the same run with one detail wrong
"""

import argparse
import asyncio
import copy
import csv
import ctypes
import importlib.metadata
import importlib.util
import inspect
import io
import json
import math
import os
import re
import runpy
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers.modeling_outputs import CausalLMOutputWithPast


def flag(default: Any, help: str) -> Any:
    """Declare a setting. Each is also a command-line flag."""
    return field(default_factory=lambda: copy.copy(default), metadata={"help": help, "default": default})


PRESET = None  # As a default: the preset decides.


@dataclass
class Config:
    """Every setting of a run. Explicit values win over the preset, which fills in the rest on creation."""

    preset: Literal["openai2019", "tldr2024", "trl"] = flag("openai2019", "whose PPO to follow")
    model: str = flag("distilbert/distilgpt2", "hub name or folder of a causal or encoder-decoder model")

    # Prompts
    dataset: str | None = flag(None, "a file, a data set folder or a hub name; without one, the built-in prompts")
    dataset_config: str | None = flag(None, "the data set's configuration")
    dataset_split: str = flag("train", "the data set's split")
    prompt_column: str = flag("prompt", "the column that holds text or chat messages")
    solution_column: str | None = flag(None, "the column that reward functions receive as `solution`")
    chat_template: bool = flag(False, "send each plain prompt as a user's chat message")
    max_prompt_length: int = flag(16, "[G2] P, a prompt's most tokens; longer text is cut, longer chats are skipped")
    prompt_prefix: str = flag("", "[G1] text before each plain prompt")
    prompt_suffix: str = flag("", "[G1] text after each plain prompt")
    prompt_start_token: str | None = flag(None, "[P3] begin each plain prompt after this token")
    prompt_end_token: str | None = flag(None, "[P3] end each plain prompt with this token")

    # 1. Sampling
    num_updates: int = flag(40, "rollouts in the run")
    batch_size: int = flag(32, "B, the responses in a rollout, over all processes")
    response_length: int = flag(12, "[G4] T, the most tokens in a response")
    temperature: float = flag(0.7, "[G4] below 1, likely tokens get likelier")
    stop_token: str = flag(PRESET, "[P5] `eos`, `none`, or text that is exactly one token")
    stop_token_id: int | None = flag(None, "[P5] stop at this id instead")
    stop_after: int = flag(None, "[P5] ignore earlier stops; if unset, T/4 for the full stop and otherwise 0")
    generate_past_stop: bool = flag(PRESET, "[G4] sample all T tokens, even after the stop")
    train_past_stop: bool = flag(PRESET, "[P5] train on the tokens after the stop, if there are any")
    temperature_in_logprobs: bool = flag(True, "[P1] log-probabilities use the temperature; false is a mistake")
    position_ids: bool = flag(True, "[G3] positions skip padding; false is a mistake")
    dropout: bool = flag(False, "[P4] leave dropout on; true is a mistake")

    # 2. Scoring
    reward_funcs: Sequence[str] = flag(
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",),
        "each is module.function, file.py:function, or a reward model's hub name or folder",
    )
    reward_weights: Sequence[float] = flag((), "one for each reward; if unset, all are 1")
    reward_label: str = flag("positive", "the label to reward, of a classifier that has several")
    score_bare_prompt: bool = flag(PRESET, "[G1] rewards see the prompt without its prefix and suffix")
    score_past_stop: bool = flag(False, "[P5] rewards see the tokens after the stop too")
    missing_stop: Literal["replace", "subtract", "ignore"] = flag(
        PRESET, "[P5] if a response never stops, replace its score by minus the penalty, or subtract the penalty"
    )
    missing_stop_penalty: float = flag(1.0, "[P5] the cost of a response that never stops")
    normalize_scores: bool = flag(PRESET, "[R3] give the reference's scores mean 0, standard deviation 1")
    normalize_samples: int = flag(128, "[R3] responses sampled to fix that scale")

    # 3. Rewards
    kl_coef: float = flag(PRESET, "[P8] the price of straying from the reference")
    kl_estimator: Literal["k1", "k3"] = flag("k1", "[P8] how one token's KL is estimated")
    kl_target: float = flag(PRESET, "[P11] adapt the price to reach this KL a response; 0 keeps it fixed")
    kl_horizon: int = flag(10_000, "[P11] responses over which the price adapts")
    score_slot: Literal["last_token", "after_stop"] = flag(PRESET, "[N+12] where in the response the score is paid")

    # 4. Advantages
    critic: Literal["shared", "policy", "reward_model"] = flag(
        PRESET, "[P2, N+22] a head on the policy itself, or a separate copy of the policy or of the reward model"
    )
    zero_value_head: bool = flag(True, "[P2] a new value head starts at zero, not at random")
    gamma: float = flag(1.0, "[P6] the discount per token")
    lam: float = flag(0.95, "[P6] GAE's lambda: 0 trusts the critic, 1 the sampled rewards")
    whiten_rewards: bool = flag(PRESET, "[P9] scale rewards to deviation 1")
    whiten_advantages: bool = flag(True, "[P9] scale advantages to mean 0, deviation 1")
    whiten_per_minibatch: bool = flag(PRESET, "[P9] whiten each minibatch alone, not the whole rollout")
    whiten_ddof: Literal[0, 1] = flag(PRESET, "[P9] the variance divides by n minus this")

    # 5. Optimisation
    num_epochs: int = flag(1, "[P7] passes over a rollout")
    num_mini_batches: int = flag(2, "[P7] optimiser steps in a pass")
    cliprange: float = flag(0.2, "[P10] how far a probability ratio may usefully move; inf for no limit")
    cliprange_value: float = flag(0.2, "[P10] the same for a value")
    vf_coef: float = flag(0.1, "[P10] the weight of the critic's loss")
    learning_rate: float = flag(1e-4, "Adam's rate at the first update")
    anneal_lr: bool = flag(True, "[G5] lower the rate in a straight line towards 0")
    adam: Literal["tensorflow", "pytorch"] = flag(PRESET, "[Adam] where epsilon enters the step")
    adam_eps: float = flag(PRESET, "[Adam] epsilon")
    weight_decay: float = flag(PRESET, "AdamW's weight decay")
    max_grad_norm: float = flag(0.0, "[P7] clip the gradient to this norm; 0 for no clipping")
    seed: int = flag(1, "[G6] decides the order of prompts and every training sample")

    # Speed and memory
    micro_batch_size: int = flag(16, "[P7] rows in one forward pass")
    sample_batch_size: int = flag(64, "rows sampled at once, which needs far less memory a row")
    device: str = flag("auto", "cpu, cuda or mps; auto takes the best one present")
    bf16: bool = flag(False, "compute in bfloat16; the weights stay float32")
    activation_checkpointing: bool = flag(False, "save memory by recomputing activations")

    # The run folder
    output_dir: str | None = flag(None, "the run folder; if unset, a new one under runs/")
    resume: bool = flag(False, "continue the run in --output_dir, or the newest unfinished one")
    save_every: int = flag(20, "updates between checkpoints; 0 saves only at the end")
    eval_every: int = flag(40, "updates between evaluations; 0 for none at all")
    eval_size: int = flag(128, "prompts held out, at most a fifth of them")
    replay: str | None = flag(None, "take rollouts from this samples.jsonl in place of the sampler")
    report_to: Sequence[str] = flag((), "any of tensorboard, wandb and trackio")
    tracker_kwargs: dict = flag({}, """JSON keyed by tracker, such as '{"wandb": {"name": "my_run"}}'""")

    def __post_init__(self) -> None:
        apply_preset(self)
        if self.stop_after is None:
            self.stop_after = self.response_length // 4 if self.stop_token == "." else 0

    @classmethod
    def from_preset(cls, name: Any, **overrides: Any) -> "Config":
        return cls(preset=name, **overrides)


# A preset sets the algorithm, never the sizes or the learning rate. The first is that of
# OpenAI's lm-human-preferences (Ziegler et al. 2019), the code that the blog describes.
OPENAI_2019 = {
    "stop_token": ".",
    "generate_past_stop": True,
    "train_past_stop": True,
    "score_bare_prompt": True,
    "missing_stop": "replace",
    "normalize_scores": True,
    "kl_coef": 0.15,
    "kl_target": 6.0,
    "score_slot": "last_token",
    "critic": "shared",
    "whiten_rewards": True,
    "whiten_per_minibatch": True,
    "whiten_ddof": 0,
    "adam": "tensorflow",
    "adam_eps": 1e-5,
    "weight_decay": 0.0,
}
# What the N+ paper's summarisation code changes...
TLDR_2024 = OPENAI_2019 | {
    "stop_token": "eos",
    "train_past_stop": False,
    "score_bare_prompt": False,
    "normalize_scores": False,
    "kl_coef": 0.05,
    "kl_target": 0.0,
    "score_slot": "after_stop",
    "critic": "reward_model",
    "whiten_rewards": False,
    "whiten_per_minibatch": False,
    "adam": "pytorch",
    "weight_decay": 0.01,
}
# ...and what TRL 1.12, the last TRL with a PPO trainer, changes in turn.
TRL = TLDR_2024 | {
    "generate_past_stop": False,
    "missing_stop": "subtract",
    "whiten_ddof": 1,
    "adam_eps": 1e-8,
    "weight_decay": 0.0,
}
PRESETS = {"openai2019": OPENAI_2019, "tldr2024": TLDR_2024, "trl": TRL}


@dataclass
class Example:
    """One prompt, ready to use."""

    prompt: Any  # what rewards read: text or chat messages
    prompt_ids: list[int]  # what the policy reads
    reward_ids: list[int]  # what a reward model with the policy's tokenizer reads
    columns: dict[str, Any]  # the rest of its row of data, for reward functions
    replayed_ids: list[int] | None = None  # a recorded response, under --replay
    templated: bool = False  # whether plain text went to the policy as a chat


@dataclass
class Run:
    """The models and data that the stages share. `setup`, below the banner, loads them."""

    cfg: Config
    tokenizer: Any
    policy: Any
    reference: Any
    critic: Any  # a transformer without a head, or None if the critic shares the policy's
    value_head: nn.Linear
    optimizer: torch.optim.Optimizer
    rewards: dict[str, Any]  # functions and reward models, by name
    stop_ids: Tensor
    train_set: list[Example]
    eval_set: list[Example]
    kl_coef: float  # the current price; cfg.kl_coef is where it began
    score_gain: float = 1.0
    score_bias: float = 0.0
    prompts_drawn: int = 0
    warned: set[str] = field(default_factory=set)


class Rollout(SimpleNamespace):
    """A table with a row per response. Each stage adds columns.

    It is small, so it stays on the CPU and every process holds all of it. Only the calls to models are
    shared out, which leaves the maths in this file the same for one device or many. `map_rows(f, rollout, n)`
    does that sharing: read it as `f(rollout)` without gradient, n rows at a time.
    """

    examples: list[Example]  # [B]
    prompt_ids: Tensor  # [B, P]
    prompt_mask: Tensor  # [B, P] true at real tokens
    uniform: Tensor  # [B, T] the random numbers that pick the tokens
    response_ids: Tensor  # [B, T]
    sampled: Tensor  # [B] how many tokens were sampled
    lengths: Tensor  # [B] how many there are through the stop token
    stopped: Tensor  # [B] whether there was a stop token
    mask: Tensor  # [B, T] the tokens that are trained
    logprobs: Tensor  # [B, T] of each token, under the policy that sampled it
    value_mask: Tensor  # [B, T] the slots, meaning positions, where the critic is trained
    slots: Tensor  # [B] the slot in which the score is paid
    raw_scores: Tensor  # [B, rewards] each reward's own output
    scores: Tensor  # [B]
    kl: Tensor  # [B, T]
    rewards: Tensor  # [B, T]
    values: Tensor  # [B, T] the critic's predictions, before this update
    advantages: Tensor  # [B, T]
    returns: Tensor  # [B, T] what the critic should have predicted

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, rows: Tensor | slice) -> "Rollout":
        index = torch.arange(len(self))[rows].tolist()
        return Rollout(**{k: [v[i] for i in index] if k == "examples" else v[index] for k, v in vars(self).items()})

    def with_columns(self, **columns: Tensor) -> "Rollout":
        return Rollout(**vars(self) | columns)


def train(cfg: Config, reward_funcs: Sequence[Any] | None = None, dataset: Any = None) -> Run:
    """Run PPO and fill a run folder. `reward_funcs` and `dataset` replace the settings of the same names."""
    folder = choose_folder(cfg, "ppo")
    run = setup(cfg, reward_funcs, dataset)
    log = open_log(run, folder)

    for update in log.updates:
        started = start_update(cfg, update)
        rollout = sample(run, next_prompts(run, cfg.batch_size), update)  # 1
        rollout = score(run, rollout)  # 2
        rollout = assign_rewards(run, rollout)  # 3
        rollout = estimate_advantages(cfg, rollout)  # 4, done again in step 5 if each minibatch is whitened alone
        metrics = optimize(run, rollout, update)  # 5

        metrics |= rollout_metrics(run, rollout)
        run.kl_coef = adapt_kl_coef(cfg, run.kl_coef, metrics["objective/kl"])
        record(run, log, update, rollout, metrics | {"time/update": time.perf_counter() - started})

    close_log(run, log)
    return run


# ---- 1. Sample -------------------------------------------------------------------------------------------------------


def select_query(ids: list[int], room: int, start: int | None, end: int | None) -> list[int]:
    """Choose at most `room` tokens of a text as its prompt. No tokens means that the text is skipped."""
    # [P3] A slice of a book begins and ends mid-sentence. With the full stop as both markers the prompt
    # is whole sentences, so the response starts a fresh one. A text that lacks a marker is of no use.
    if start is not None:
        ids = (ids[ids.index(start) + 1 :] or ids) if start in ids else []
    ids = ids[:room]
    while end is not None and ids and ids[-1] != end:
        ids.pop()
    return ids


def next_prompts(run: Run, count: int) -> list[Example]:
    """Take the next prompts. Each pass over the data has a new order, and a small data set just cycles."""
    size, first = len(run.train_set), run.prompts_drawn
    run.prompts_drawn += count
    if run.cfg.replay:
        return run.train_set[first : first + count]
    passes = range(first // size, (first + count - 1) // size + 1)
    order = np.concatenate([random_for(run.cfg.seed, "prompts", n).permutation(size) for n in passes])
    return [run.train_set[i] for i in order[first % size :][:count]]


def sample(run: Run, examples: list[Example], key: object) -> Rollout:
    """Sample one response to each prompt. The same `key`, such as the update's number, gives the same luck."""
    cfg = run.cfg
    # [G2] Prompts are padded to one width. OpenAI gave padding an id of its own, and found it by that id.
    # Code that does the same but pads with EOS, the end-of-text token, hides the real EOS from the loss.
    # Our masks come from lengths, so the padding's id means nothing. Padding goes on the left, to keep
    # the prompt next to its response. An encoder reads the prompt alone, and expects it on the right.
    left = not run.policy.config.is_encoder_decoder
    prompt_ids, prompt_mask = pad([example.prompt_ids for example in examples], cfg.max_prompt_length, left)
    rollout = Rollout(examples=examples, prompt_ids=prompt_ids, prompt_mask=prompt_mask)

    if cfg.replay:
        response_ids, real = pad([example.replayed_ids or [] for example in examples], cfg.response_length)
        rollout = add_masks(run, rollout.with_columns(response_ids=response_ids, sampled=real.sum(1)))
        return rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))

    # [G6] Processes that share a seed make the same draws, and explore less than their number suggests.
    # OpenAI gave each process a seed. We draw a number for every row and position up front, so there is
    # nothing to switch off: a row has its own luck, the same in any process and whenever the others stop.
    uniform = 1 - random_for(cfg.seed, "sample", key).random((len(examples), cfg.response_length), np.float32)
    rollout = rollout.with_columns(uniform=torch.from_numpy(uniform))
    rollout = add_masks(run, map_rows(partial(generate, run), rollout, cfg.sample_batch_size))
    # In bfloat16 the sampler rounds unlike a whole pass does, by enough to look like a change of policy.
    return rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout)) if cfg.bf16 else rollout


def generate(run: Run, batch: Rollout) -> Rollout:
    """Write responses a token at a time, and note each token's log-probability on the way."""
    # [G4] Each token is a plain draw from softmax(logits / temperature). The loss assumes so. A library's
    # `generate` would obey the checkpoint's top-k, minimum length or repetition penalty, and we would be
    # training one distribution on samples from another.
    cfg, model = run.cfg, run.policy
    ids = torch.zeros(len(batch), cfg.response_length, dtype=torch.long)
    logprobs, sampled = torch.zeros(ids.shape), torch.zeros(len(batch), dtype=torch.long)
    rows = torch.arange(len(batch))  # the rows that are still being written
    inputs = model_inputs(run, model, batch.with_columns(response_ids=ids), width=1)

    for t in range(cfg.response_length):
        logits, _, output = predict(model, inputs | {"use_cache": True}, torch.ones(len(rows), 1, dtype=torch.bool))
        tokens = draw((logits / cfg.temperature).softmax(-1), batch.uniform[rows, t].to(logits.device))
        ids[rows, t], sampled[rows] = tokens[:, 0].cpu(), t + 1
        logprobs[rows, t] = log_softmax(cfg, logits).gather(1, tokens)[:, 0].cpu()

        # OpenAI's code always samples T tokens: to it, EOS is a token like any other. If the tokens after
        # the stop are masked anyway, a finished row can leave the batch, and only the time changes.
        keep = torch.arange(len(rows))
        if not cfg.generate_past_stop:
            keep = keep[~is_stop(run, ids[rows])[:, t]]
        if len(keep) == 0:
            break
        if len(keep) < len(rows):
            output[CACHE].reorder_cache(keep)
        rows = rows[keep]

        # The cache holds each layer's keys and values for all earlier tokens, so only the new one is fed in.
        seen, tokens = inputs["attention_mask"][keep], tokens[keep]
        if model.config.is_encoder_decoder:
            step = {"decoder_input_ids": tokens, "encoder_outputs": (output.encoder_last_hidden_state[keep],)}
        else:
            step = {"input_ids": tokens, "position_ids": inputs["position_ids"][keep, -1:] + 1}
            seen = nn.functional.pad(seen, (0, 1), value=1)
        inputs = step | {"attention_mask": seen, CACHE: output[CACHE]}
    return batch.with_columns(response_ids=ids, sampled=sampled, logprobs=logprobs)


def is_stop(run: Run, response_ids: Tensor) -> Tensor:
    """Mark the stop tokens [B, T]. Those before `stop_after` do not count, so "Mr." ends no response."""
    return torch.isin(response_ids, run.stop_ids) & (torch.arange(response_ids.shape[1]) >= run.cfg.stop_after)


def find_stops(run: Run, rollout: Rollout) -> Rollout:
    """Find where each response ends: at its first stop token, which belongs to it, or where sampling ended."""
    stops = is_stop(run, rollout.response_ids) & first_n(rollout.sampled, run.cfg.response_length)
    stopped = stops.any(1)
    return rollout.with_columns(stopped=stopped, lengths=(stops.int().argmax(1) + 1).where(stopped, rollout.sampled))


def add_masks(run: Run, rollout: Rollout) -> Rollout:
    """Decide which tokens are trained, and in which slot the score will be paid."""
    cfg, rollout = run.cfg, find_stops(run, rollout)
    # [P5] In 2019 only the reward model's copy of a response was cut at the stop. The tail after it was
    # trained on like the rest, although it cannot change the score. Later code masks the tail.
    trained = rollout.sampled if cfg.train_past_stop and cfg.generate_past_stop else rollout.lengths

    # [N+12] The N+ code and TRL pay the score one slot after the stop token, if there is room. The value in
    # that slot is the critic's view of the finished text, so the critic is trained on one slot more:
    #
    #     response     a  b  EOS  -  -
    #     mask         1  1   1   0  0
    #     value_mask   1  1   1   1  0      the score is paid in slot 3
    slots = rollout.lengths.clamp(max=cfg.response_length - 1) if cfg.score_slot == "after_stop" else trained - 1
    mask, value_mask = first_n(trained, cfg.response_length), first_n(trained.maximum(slots + 1), cfg.response_length)
    return rollout.with_columns(mask=mask, value_mask=value_mask, slots=slots)


# ---- Reading a response back: its log-probabilities and values -------------------------------------------------------


def model_inputs(run: Run, model: Any, batch: Rollout, width: int) -> dict[str, Any]:
    """Arrange a batch so that the model's last `width` outputs belong to the first `width` response tokens."""
    # [P2] The one-token shift. The output at a position predicts the next token, so all that we read
    # about y[t] comes from the position before it, and the last token is never fed in:
    #
    #     input     x0  x1  x2  y0  y1
    #     predicts          y0  y1  y2
    fed = batch.response_ids[:, : width - 1]
    # Padding that every row has is wasted work, so it is cut. Padding after a response needs no mask,
    # because no token can attend to a later one.
    used = batch.prompt_mask.any(0)
    if model.config.is_encoder_decoder:
        ids, mask = batch.prompt_ids[:, used], batch.prompt_mask[:, used].long()
        inputs = {"decoder_input_ids": torch.cat([decoder_prefix(run.policy).expand(len(batch), -1), fed], 1)}
    else:
        ids = torch.cat([batch.prompt_ids[:, used], fed], 1)
        mask = torch.cat([batch.prompt_mask[:, used], torch.ones_like(fed)], 1)
        # [G3] A token's position is the number of real tokens before it: [pad, pad, a, b] -> [0, 0, 0, 1].
        # Told nothing, a model counts the padding too, and GPT-2 reads the prompt as if from mid-page.
        inputs = {"position_ids": mask.cumsum(1) - mask}
        if not run.cfg.position_ids:  # The mistake: number the columns, those that we cut included.
            inputs = {"position_ids": (~used).sum() + torch.arange(ids.shape[1]).expand_as(ids)}
    inputs |= {"input_ids": ids, "attention_mask": mask}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()} | {"use_cache": False}


def predict(model: Any, inputs: dict[str, Any], wanted: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Run a model. `wanted` [B, W] picks among its last W positions.

    Returns the logits there [N, V], the hidden states of all W [B, W, D], and the model's whole output.
    """
    # Logits are the largest tensor in training, V numbers a position, and those of prompts and padding are
    # never read. This hook hands the output layer only the wanted positions. We still take the logits from
    # the model's own forward, because some models go on to scale, cap or shift them.
    hidden = []

    def keep_wanted(_layer: nn.Module, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0][:, -wanted.shape[1] :])
        return hidden[0][wanted][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        output = model(**inputs)
    return output.logits[0].float(), hidden[0], output


def log_softmax(cfg: Config, logits: Tensor) -> Tensor:
    """Turn logits [N, V] into the log-probabilities of the policy that does the sampling."""
    # [P1] The policy is the model at its temperature, so every log-probability needs the same division:
    # old, new and the reference's. Without it, the KL and the gradient describe a policy that never acted.
    return (logits / cfg.temperature if cfg.temperature_in_logprobs else logits).log_softmax(-1)


def policy_forward(run: Run, model: Any, batch: Rollout) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities of the trained tokens [B, T] and of the vocabulary [N, V], and hidden states."""
    # [P4] The model is in eval mode even while it trains, which turns off dropout and leaves gradients on.
    # Dropout would make two passes over the same tokens disagree, and PPO would take that for learning.
    width = longest(batch.value_mask)
    logits, hidden, _ = predict(model, model_inputs(run, model, batch, width), batch.mask[:, :width])
    vocabulary = log_softmax(run.cfg, logits)
    chosen = vocabulary.gather(1, batch.response_ids[batch.mask][:, None].to(logits.device))
    return unflatten(chosen, batch.mask), vocabulary, hidden


def critic_forward(run: Run, batch: Rollout, hidden: Tensor | None = None) -> Tensor:
    """Return values [B, T]. Value t is the reward that the critic expects from token t on, before seeing it."""
    # [G1] The critic reads prompt and response together, and a linear head gives one number a position.
    width = longest(batch.value_mask)
    if run.critic is not None:
        # [N+22] A separate critic doubles the memory, but its loss cannot disturb the policy. It starts as
        # a copy of the reward model if it can, since that already knows what a good response looks like.
        hidden = run.critic(**model_inputs(run, run.critic, batch, width)).last_hidden_state[:, -width:]
    elif hidden is None:
        # [P2] In 2019 the head sits on the policy's own hidden states, and its loss trains them too. It
        # starts at zero: a random head invents values, and the first updates would chase that noise.
        no_logits = torch.zeros_like(batch.mask)
        hidden = policy_forward(run, run.policy, batch.with_columns(mask=no_logits))[2]
    return unflatten(run.value_head(hidden[batch.value_mask[:, :width]].float()), batch.value_mask)


def logprobs_under(run: Run, model: Any, rollout: Rollout) -> Tensor:
    """Return a model's log-probabilities of a rollout's trained tokens [B, T], without gradient."""
    return map_rows(lambda batch: policy_forward(run, model, batch)[0], rollout, run.cfg.micro_batch_size)


# ---- 2. Score --------------------------------------------------------------------------------------------------------


def score(run: Run, rollout: Rollout) -> Rollout:
    """Give each response one number. NaN means that no reward had an opinion."""
    cfg = run.cfg
    # [P5] People judged whole sentences, so the reward model is shown the text through the stop token.
    # [G1, R1] It reads the prompt too, and gives its verdict at the last token. Several rewards are added up.
    rollout = call_rewards(run, rollout, rollout.sampled if cfg.score_past_stop else rollout.lengths)
    scores = run.score_gain * rollout.scores + run.score_bias

    # [P5, N+23] A response that never stops is unlike anything the reward model was trained on, so its
    # score means little. A fixed low score teaches the policy to finish. The blog calls this rejection
    # sampling, but nothing is thrown away or sampled again. TRL keeps the score and subtracts instead.
    missing = ~rollout.stopped & ~scores.isnan() & (len(run.stop_ids) > 0)
    if cfg.missing_stop == "replace":
        scores[missing] = -cfg.missing_stop_penalty
    elif cfg.missing_stop == "subtract":
        scores[missing] -= cfg.missing_stop_penalty
    return rollout.with_columns(scores=scores)


def fit_score_scale(run: Run) -> tuple[float, float]:
    """Return the gain and bias that give the untrained policy's scores mean 0 and deviation 1."""
    # [R3] A reward's scale is arbitrary, but the KL price and the missing-stop penalty are not. Once scores
    # are normalised, -1 means "a standard deviation worse than usual" for any reward. The samples are scored
    # raw, with no cut and no penalty. A reward that never varies has no scale to fix, and is only shifted.
    rollout = sample(run, next_prompts(run, run.cfg.normalize_samples), "normalize")
    run.prompts_drawn = 0
    scores = call_rewards(run, rollout, rollout.sampled).scores
    mean, variance = masked_moments(scores, ~scores.isnan(), ddof=0)
    gain = float(variance) ** -0.5 if variance.sqrt() > 1e-6 * mean.abs() else 1.0
    return gain, -gain * float(mean)


# ---- 3. Reward each token --------------------------------------------------------------------------------------------


def assign_rewards(run: Run, rollout: Rollout) -> Rollout:
    """Turn one score per response into one reward per token, and ask the critic what it expected."""
    # [P8] A reward model is only trustworthy near the text that it was trained on. Left alone, the policy
    # finds gibberish that scores well, so every token pays for straying from the reference:
    #
    #     reward[t] = -kl_coef * (log pi(y[t]) - log pi_ref(y[t]))      and the score is added in its slot
    #
    # This is done once a rollout. The rewards are constants in the epochs that follow, not part of the loss.
    log_ratio = rollout.logprobs - logprobs_under(run, run.reference, rollout)
    kl = estimate_kl(log_ratio.where(rollout.mask, 0), run.cfg.kl_estimator)
    rewards = -run.kl_coef * kl
    rewards[torch.arange(len(rollout)), rollout.slots] += rollout.scores

    # A response without a score is not a response that scored 0. It is masked whole, and teaches nothing.
    scored = ~rollout.scores.isnan()[:, None]
    rollout = rollout.with_columns(mask=rollout.mask & scored, value_mask=rollout.value_mask & scored)
    values = map_rows(partial(critic_forward, run), rollout, run.cfg.micro_batch_size)
    return rollout.with_columns(kl=kl, rewards=rewards.where(scored, 0), values=values)


def adapt_kl_coef(cfg: Config, kl_coef: float, kl: float) -> float:
    """Return the next rollout's KL price, given this rollout's mean KL a response."""
    # [P11] It is easier to say how far the policy may stray than what straying should cost. So the price
    # rises while the KL from the reference is above the target, and falls while it is below:
    #
    #     kl_coef *= 1 + clip(kl / target - 1, -0.2, 0.2) * batch_size / horizon
    #
    # It is made for long runs. In the default one the price moves by under 3%, unless you lower the horizon.
    if cfg.kl_target == 0:
        return kl_coef
    error = min(max(kl / cfg.kl_target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * cfg.batch_size / cfg.kl_horizon)


# ---- 4. Estimate advantages ------------------------------------------------------------------------------------------


def estimate_advantages(cfg: Config, rollout: Rollout) -> Rollout:
    """Add each token's advantage, which trains the policy, and its return, which trains the critic."""
    # [P9, N+24] Whitened rewards keep the critic's targets at one scale as the policy improves. Their mean
    # is put back, or else the critic would aim at a target that shifts with every batch.
    rewards = rollout.rewards
    if cfg.whiten_rewards:
        rewards = whiten(rewards, rollout.value_mask, cfg.whiten_ddof, keep_mean=True)
    advantages = gae(rewards, rollout.values, cfg.gamma, cfg.lam)

    # The order matters. Returns use the advantages as they are, in the units of the rewards.
    returns = advantages + rollout.values
    # [P9, N+25] The policy needs only to know which tokens were better than others. Whitened advantages push
    # up about as much as down, and by the same amount whatever the size of the rewards.
    if cfg.whiten_advantages:
        advantages = whiten(advantages, rollout.mask, cfg.whiten_ddof)
    return rollout.with_columns(advantages=advantages, returns=returns)


# ---- 5. Optimize -----------------------------------------------------------------------------------------------------


def optimize(run: Run, rollout: Rollout, update: int) -> dict[str, float]:
    """Train on one rollout, and return the mean statistics of its steps. Updates count from 1."""
    cfg, steps = run.cfg, []
    # [P7] Sampling is slow, so OpenAI used each rollout for four epochs, each in a new order. On a CPU training
    # costs as much as sampling, so our default is one.
    # There are three sizes of batch. The rollout is what was sampled. A minibatch makes one optimiser step. A
    # micro-batch is what fits in memory: their gradients add up, so their size changes nothing but speed.
    for epoch in range(cfg.num_epochs):
        order = torch.from_numpy(random_for(cfg.seed, "epoch", update, epoch).permutation(len(rollout)))
        for rows in order.tensor_split(cfg.num_mini_batches):
            minibatch = rollout[rows]
            # [P9] OpenAI whitened inside the loss, so each minibatch had its own statistics. So did each
            # process, and each needed 8 rows to keep them steady. Ours always span all processes.
            if cfg.whiten_per_minibatch:
                minibatch = estimate_advantages(cfg, minibatch)
            if minibatch.mask.any():
                stats = accumulate_gradients(run, minibatch, minibatch.mask.any(1))
                steps.append(stats | optimizer_step(run, update))
    return average(steps)


def accumulate_gradients(run: Run, minibatch: Rollout, rows: Tensor) -> dict[str, float]:
    """Add up the gradients and statistics of some `rows` of a minibatch, over micro-batches and processes."""
    mine = []
    for batch in my_share(minibatch[rows], run.cfg.micro_batch_size):
        loss, stats = compute_loss(run, batch, minibatch)
        loss.backward()
        mine.append({name: value.item() for name, value in stats.items()})
    if world_size() > 1:
        for weight in run.optimizer.param_groups[0]["params"]:
            dist.all_reduce(weight.grad)  # a sum, since each loss is already a share of the whole
    shares = concatenate(gather(mine))
    return {name: mean * len(shares) for name, mean in average(shares).items()}


def compute_loss(run: Run, batch: Rollout, minibatch: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a micro-batch's share of its minibatch's loss and statistics."""
    cfg, mask, value_mask = run.cfg, batch.mask, batch.value_mask
    logprobs, vocabulary, hidden = policy_forward(run, run.policy, batch)
    values, returns = critic_forward(run, batch, hidden)[value_mask], batch.returns[value_mask]

    log_ratio = (logprobs - batch.logprobs)[mask]
    policy_losses, policy_clipped = policy_loss(log_ratio, batch.advantages[mask], cfg.cliprange)
    value_losses, value_clipped = value_loss(values, batch.values[value_mask], returns, cfg.cliprange_value)

    # Sums are divided by the tokens of the whole minibatch. A mean within each micro-batch would give a
    # token more weight when its neighbours are short, and the result would depend on the memory at hand.
    num_tokens, num_slots = minibatch.mask.sum(), minibatch.value_mask.sum()
    # [P10] One loss, one optimiser. There is no entropy bonus: the KL penalty already keeps the policy varied.
    loss = policy_losses.sum() / num_tokens + cfg.vf_coef * value_losses.sum() / num_slots

    with torch.no_grad():
        squared_error = (values - returns).square().sum() / num_slots
        return_variance = masked_moments(minibatch.returns, minibatch.value_mask, ddof=0)[1]
        return loss, {
            "ppo/loss/policy": policy_losses.sum() / num_tokens,
            "ppo/loss/value": value_losses.sum() / num_slots,
            "ppo/policy/entropy": -vocabulary.exp().mul_(vocabulary).sum().cpu() / num_tokens,
            "ppo/policy/approxkl": 0.5 * log_ratio.square().sum() / num_tokens,
            "ppo/policy/clipfrac": policy_clipped.sum() / num_tokens,
            "ppo/val/clipfrac": value_clipped.sum() / num_slots,
            "ppo/val/error": squared_error,
            # 1 - error / variance, where even the 1 is shared out among the micro-batches.
            "ppo/val/var_explained": value_mask.sum() / num_slots - squared_error / return_variance,
        }


def optimizer_step(run: Run, update: int) -> dict[str, float]:
    """Take one Adam step on the gradients that have been added up."""
    cfg, group = run.cfg, run.optimizer.param_groups[0]
    group["lr"] = learning_rate_at(cfg, update)

    # [Adam] m_hat and v_hat are running means of the gradient and of its square. The two libraries add
    # epsilon at different points. At step t, with c = sqrt(1 - beta2^t), a weight moves by:
    #
    #     PyTorch      lr * m_hat / (sqrt(v_hat) + eps)
    #     TensorFlow   lr * m_hat / (sqrt(v_hat) + eps / c)
    #
    # At first c is 0.03, so TensorFlow's epsilon is 32 times larger, and weights with tiny gradients hardly
    # move. It is a warm-up in disguise. Under PyTorch's form they all take a full step at once, and the
    # policy jumps. Setting epsilon before each step turns one into the other.
    if cfg.adam == "tensorflow":
        t = 1 + int(run.optimizer.state[group["params"][0]].get("step", 0))
        group["eps"] = cfg.adam_eps / math.sqrt(1 - group["betas"][1] ** t)
    return {"optim/grad_norm": step_if_finite(run), "optim/learning_rate": group["lr"]}


def step_if_finite(run: Run) -> float:
    """Clip the gradient if asked, step, and return its norm. One step on inf or NaN would ruin every weight."""
    weights = run.optimizer.param_groups[0]["params"]
    norm = nn.utils.get_total_norm([weight.grad for weight in weights])
    if norm.isfinite():
        if 0 < run.cfg.max_grad_norm < norm:
            nn.utils.clip_grads_with_norm_(weights, run.cfg.max_grad_norm, norm)
        run.optimizer.step()
    else:
        say("Warning: the gradient is not finite, so this step is skipped. If it recurs, lower --learning_rate.")
    run.optimizer.zero_grad(set_to_none=False)
    return float(norm)


def learning_rate_at(cfg: Config, update: int) -> float:
    if not cfg.anneal_lr:
        return cfg.learning_rate
    # [G5] The rate falls in a straight line, once an update, with no warm-up. The last one is small, not 0.
    require(1 <= update <= cfg.num_updates, f"Update {update} is outside the schedule. Raise num_updates.")
    return cfg.learning_rate * (1 - (update - 1) / cfg.num_updates)


def rollout_metrics(run: Run, rollout: Rollout) -> dict[str, float]:
    """Describe a rollout, under OpenAI's names. KL and entropy are summed over each response."""
    kl, mean_score = float(rollout.kl.sum(1).mean()), float(rollout.scores.nanmean())
    return response_metrics(run, rollout) | {
        "objective/score": mean_score,
        "objective/kl": kl,
        "objective/kl_coef": run.kl_coef,
        "objective/score_total": mean_score - run.kl_coef * kl,
    }


# ---- The maths, as pure functions of tensors -------------------------------------------------------------------------


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token [B, 1] from each row of probabilities [B, V], given numbers in (0, 1] [B]."""
    # Lay the probabilities end to end and see which one the number falls in. torch.multinomial does the
    # same job with V random numbers a row, and takes many times as long on a CPU.
    edges = probs.cumsum(-1)
    return torch.searchsorted(edges, uniform[:, None] * edges[:, -1:]).clamp(max=probs.shape[1] - 1)


def estimate_kl(log_ratio: Tensor, estimator: str) -> Tensor:
    """Estimate KL(policy || reference) from log pi(y) - log pi_ref(y), at tokens y that the policy sampled."""
    # Both estimators are right on average. k1 is the log-ratio itself, so one token's term can be negative.
    # k3 adds pi_ref / pi - 1, whose average is 0. That makes every term at least 0 and, while the two
    # models are close, far less noisy. Once they are far apart, its exponential can explode.
    return log_ratio if estimator == "k1" else log_ratio + torch.expm1(-log_ratio)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation, [B, T]. Rewards and values must be 0 after a response's last slot."""
    # [P6] delta[t] is the surprise at token t: what it earned, plus how it changed the critic's outlook.
    # A token gets credit for its own surprise and, fading by lam, for the surprises that follow:
    #
    #     delta[t]     = reward[t] + gamma * value[t+1] - value[t]
    #     advantage[t] = delta[t] + gamma * lam * advantage[t+1]
    #
    # lam = 1 gives the rewards that followed minus the value: true, but noisy. lam = 0 believes the critic.
    # gamma is 1, because a score is worth no less for coming at the end of a longer response.
    next_values = nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values
    for t in reversed(range(rewards.shape[1] - 1)):
        advantages[:, t] += gamma * lam * advantages[:, t + 1]
    return advantages


def policy_loss(log_ratio: Tensor, advantages: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return PPO's loss for each token [N], and whether it was clipped."""
    # [P10] ratio = pi(y) / pi_old(y) says how much likelier a token has become since it was sampled. At
    # first it is 1, and the gradient of -A * ratio is -A * grad log pi(y): the gradient of ordinary
    # next-token training on the sample, weighted by the advantage A. PPO adds a limit:
    #
    #     loss = max(-A * ratio, -A * clip(ratio, 1 - cliprange, 1 + cliprange))
    #
    # The first term alone would push a good token up for ever, on the evidence of one sample. The second
    # is flat once the ratio has moved far enough. Taking the worse of the two stops the gradient when a
    # token has moved far the right way, and never when it has moved the wrong way.
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)
    return plain.maximum(clipped), clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return the critic's loss for each slot [N], and whether it was clipped."""
    # [P10] Squared error, with the same idea: a value gains nothing by moving far within one rollout.
    #
    #     loss = 1/2 * max((value - return)^2, (clip(value, old - cliprange, old + cliprange) - return)^2)
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - cliprange, old_values + cliprange) - returns).square()
    return 0.5 * plain.maximum(clipped), clipped > plain


def whiten(values: Tensor, mask: Tensor, ddof: int = 0, keep_mean: bool = False) -> Tensor:
    """Scale the masked entries, all rows together, to mean 0 and deviation 1. The others become 0."""
    # [P9] TensorFlow's variance divides by n and PyTorch's by n - 1, which is how ports come to differ.
    mean, variance = masked_moments(values, mask, ddof)
    white = (values - mean) * torch.rsqrt(variance + 1e-8)
    return (white + mean if keep_mean else white).where(mask, 0)


def masked_moments(values: Tensor, mask: Tensor, ddof: int) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the masked entries. Too few entries give 0, not NaN."""
    kept = values[mask]
    mean = kept.sum() / max(len(kept), 1)
    return mean, (kept - mean).square().sum() / max(len(kept) - ddof, 1)


def first_n(lengths: Tensor, width: int) -> Tensor:
    """Return a mask [B, width] that is true at the first lengths[i] places of row i."""
    return torch.arange(width) < lengths[:, None]


def longest(mask: Tensor) -> int:
    """Return how many columns of a `first_n` mask are in use. The rest need not go through a model."""
    return max(int(mask.sum(1).max()), 1)


def pad(rows: list[list[int]], width: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """Stack lists of ids into a tensor at least `width` wide, and return it with its mask."""
    mask = first_n(torch.tensor([len(row) for row in rows]), max(width, *map(len, rows)))
    mask = mask.flip(1) if left else mask
    return unflatten(torch.tensor([token for row in rows for token in row]), mask), mask


def unflatten(values: Tensor, mask: Tensor) -> Tensor:
    """Undo `tensor[mask]`: put N values back in their places, on the CPU, with 0 elsewhere."""
    return torch.zeros(mask.shape, dtype=values.dtype).masked_scatter(mask, values.cpu())


def random_for(*purpose: object) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, so there is no random state to save or share."""
    return np.random.default_rng(list(" ".join(map(str, purpose)).encode()))


# ======================================================================================================================
# That was PPO. What follows loads models and data, shares work among processes, and keeps the run folder.
# ======================================================================================================================


def setup(cfg: Config, reward_funcs: Sequence[Any] | None = None, dataset: Any = None) -> Run:
    """Check the settings, then load the data and the models, cheapest first. Nothing is written."""
    check_config(cfg)
    require(cfg.kl_target == 0 or cfg.batch_size < 5 * cfg.kl_horizon, "--kl_horizon must exceed --batch_size / 5.")
    device = start_processes(cfg)
    rewards = find_rewards(cfg, reward_funcs)
    tokenizer, train_set, eval_set = load_prompts(cfg, dataset, rewards)
    policy = load_policy(cfg, device)
    # Without position ids, padding uses up positions too.
    prompt_length = max(len(example.prompt_ids) for example in train_set + eval_set)
    check_context(cfg, policy, prompt_length if cfg.position_ids else cfg.max_prompt_length)
    stop_ids = find_stop_ids(cfg, tokenizer, policy)
    rewards = {name: load_reward(cfg, reward, tokenizer, device) for name, reward in rewards.items()}
    critic, value_head, copied = load_critic(cfg, policy, rewards)

    trained = nn.ModuleList([policy, value_head, critic]).train(cfg.dropout)  # [P4]
    reference = load_policy(cfg, device).requires_grad_(False)
    models = (policy, reference, critic, value_head, make_optimizer(cfg, trained))
    run = Run(cfg, tokenizer, *models, rewards, stop_ids, train_set, eval_set, cfg.kl_coef)

    if cfg.normalize_scores and cfg.replay:
        say("Warning: the scores' scale is fitted to the first replayed rows, so it is not that of the recorded run.")
    if cfg.normalize_scores:
        run.score_gain, run.score_bias = fit_score_scale(run)
    if copied:  # A copy of the reward model should predict scores as `score` gives them.
        gain = run.score_gain * (cfg.reward_weights or [1])[0]
        value_head.weight.data.mul_(gain)
        value_head.bias.data.mul_(gain).add_(run.score_bias)
    return run


def builtin_dataset() -> list[str]:
    """Openings that lead to a verdict, good or bad: 32 subjects in 20 frames."""
    subjects = """movie, book, hotel, meal, concert, game, trip, party, show, album, lecture, meeting, weekend, museum,
        play, course, flight, new phone, old house, restaurant, interview, festival, story, match, wedding, city,
        service, ending, first day, new job, sequel, holiday"""
    frames = """The _ was|I thought the _ was|After the _, I felt|My sister said the _ was|Honestly, the _ is
        |About the _: it|We agreed that the _ was|Critics say the _ is|Looking back, the _|As for the _, it
        |I found the _ to be|The _ made me|Everyone says the _ is|The _ turned out|Frankly, the _ seemed
        |In the end the _ was|He told me the _ was|To be fair, the _ is|She wrote that the _ was|I admit the _ was"""
    return [frame.strip().replace("_", noun.strip()) for frame in frames.split("|") for noun in subjects.split(",")]


# ---- Checks ----------------------------------------------------------------------------------------------------------


class InputError(ValueError):
    """A fault that the user can mend. The command line shows its message and no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def apply_preset(cfg: Config) -> None:
    """Fill in the settings that were left to the preset."""
    require(cfg.preset in PRESETS, f"There is no preset {cfg.preset!r}. Choose from {', '.join(PRESETS)}.")
    if cfg.stop_token_id is not None:
        require(cfg.stop_token in (PRESET, "none"), "Give --stop_token or --stop_token_id, not both.")
        cfg.stop_token = "none"
    for name, value in PRESETS[cfg.preset].items():
        if getattr(cfg, name) is PRESET:
            setattr(cfg, name, value)


def check_values(cfg: Config, positive: str) -> None:
    """Check each setting alone. No number may be negative, nor 0 if it is named in `positive`."""
    for spec in fields(cfg):
        name, value, choices = spec.name, getattr(cfg, spec.name), get_args(spec.type)
        require(get_origin(spec.type) is not Literal or value in choices, f"--{name} must be one of {choices}.")
        if spec.type in (int, float, bool):
            require(isinstance(value, (int, spec.type)), f"--{name} must be {spec.type.__name__}, not {value!r}.")
            require(value > 0 or name not in positive.split(), f"--{name} must be above 0, not {value}.")
            require(value >= 0, f"--{name} must be 0 or more, not {value}.")
            require(value < math.inf or "clip" in name, f"--{name} must be finite.")


def check_config(cfg: Config) -> None:
    sizes = "num_updates batch_size num_epochs num_mini_batches micro_batch_size sample_batch_size normalize_samples"
    check_values(cfg, positive=f"{sizes} max_prompt_length response_length temperature adam_eps")
    for parts, what in (cfg.num_mini_batches, "minibatches"), (world_size(), "processes"):
        require(cfg.batch_size % parts == 0, f"--batch_size must be a multiple of {parts}, the number of {what}.")
    require(cfg.stop_after < cfg.response_length, "--stop_after must be less than --response_length.")
    require(not (cfg.replay and cfg.dataset), "--replay brings its own prompts. Leave out --dataset.")
    for name in cfg.report_to:
        require(name in ("tensorboard", "wandb", "trackio"), "--report_to takes tensorboard, wandb and trackio.")
        require(importlib.util.find_spec(name), f"--report_to {name} needs that package: pip install {name}")
    keyed = isinstance(cfg.tracker_kwargs, dict) and set(cfg.tracker_kwargs) <= set(cfg.report_to)
    shape = '\'{"wandb": {"name": "my_run"}}\''
    message = f"--tracker_kwargs must be keyed by the trackers in --report_to, like {shape}."
    require(keyed and all(isinstance(kwargs, dict) for kwargs in cfg.tracker_kwargs.values()), message)


def check_context(cfg: Config, model: Any, prompt_length: int) -> None:
    needed = prompt_length + cfg.response_length
    if model.config.is_encoder_decoder:
        needed = max(prompt_length, len(decoder_prefix(model)) + cfg.response_length - 1)
    remedy = "Lower --max_prompt_length or --response_length."
    limit = context_length(model)
    require(needed <= limit, f"Prompt and response need {needed} positions, but the model has {limit}. {remedy}")


# ---- Models ----------------------------------------------------------------------------------------------------------

# The name of the key-value cache in a model's inputs and outputs, which changed during transformers 5.
CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"


def load(auto_class: Any, name: str, **kwargs: Any) -> Any:
    """Call `from_pretrained`, with no remote code and a short error."""
    try:
        return auto_class.from_pretrained(str(name), trust_remote_code=False, **kwargs)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        remedy = "Give the hub name or folder of a transformers model with safetensors weights."
        raise InputError(f"Cannot load {name}: {str(error).strip().splitlines()[0]} {remedy}") from error


def load_model(auto_class: Any, name: str, device: torch.device, new_head: bool = False, **kwargs: Any) -> Any:
    """Load a model in eval mode. It is float32 whatever was stored: 16 bits would round small steps away."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Unused weights are expected, and missing ones are checked here.
    try:
        kwargs |= {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
        model, info = load(auto_class, name, **kwargs)
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing, kind = sorted(info["missing_keys"])[:3], type(model).__name__
    require(new_head or not missing, f"{name} lacks the weights {missing} of a {kind}. Give a model trained as one.")
    # GPT-2's activation is written as eight tensor operations. PyTorch has the same formula as one.
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.activations.NewGELUActivation):
            model.set_submodule(path, nn.GELU(approximate="tanh"))
    # A loaded weight may be a view into the file, at any byte offset. A copy is aligned, as fast kernels expect.
    for weight in model.to(device).parameters():
        if weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model.eval()


def load_policy(cfg: Config, device: torch.device) -> Any:
    seq2seq = load(transformers.AutoConfig, cfg.model).is_encoder_decoder
    auto_class = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return save_memory(cfg, load_model(auto_class, cfg.model, device))


class LeanLinear(torch.autograd.Function):
    """A linear layer that adds its weight's gradient straight into `.grad`. Use `backward`, not `autograd.grad`."""

    # Autograd makes a new gradient for each use of a weight, and holds it until the last use is done. For a
    # tied output layer, or a prompt read apart from its responses, that is most of another copy of the model.

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight, ctx.has_bias = weight, bias is not None
        # Sampling multiplies a few rows by a large matrix, an awkward shape for MKL, PyTorch's usual matrix library
        # on x86. For a whole vocabulary its other one, oneDNN, can be twice as fast. Elsewhere, transposing helps.
        rows = inputs.flatten(0, -2)
        on_mkl = len(rows) > 0 and inputs.is_cpu and torch.backends.mkl.is_available()
        if on_mkl and len(weight) > 30_000:
            return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
        if on_mkl and len(rows) <= 64 and bias is None:
            return (weight @ rows.T).T.unflatten(0, inputs.shape[:-1]).clone(memory_format=torch.contiguous_format)
        return nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, rows = ctx.weight, grad.flatten(0, -2)
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad.addmm_(rows.T, ctx.saved_tensors[0].flatten(0, -2))
        return grad @ weight, None, rows.sum(0) if ctx.has_bias else None


def save_memory(cfg: Config, model: Any) -> Any:
    """Apply `LeanLinear`, --bf16 and --activation_checkpointing. The library's checkpointing needs dropout on."""
    for module in model.modules():
        plain_linear = type(module) is nn.Linear
        if plain_linear and not cfg.bf16:
            module.forward = partial(lambda layer, inputs: LeanLinear.apply(inputs, layer.weight, layer.bias), module)
        if cfg.activation_checkpointing and isinstance(module, transformers.GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
        if cfg.bf16 and isinstance(module, transformers.PreTrainedModel):
            module.forward = torch.autocast(model.device.type, torch.bfloat16)(module.forward)
    return model


def load_critic(cfg: Config, policy: Any, rewards: dict[str, Any]) -> tuple[Any, nn.Linear, bool]:
    """Return the critic's transformer, if it has its own, its head, and whether they copy the reward model."""
    # [N+22] To be copied, a reward model must be the only reward, and read the policy's ids left to right.
    reward, *others = rewards.values()
    copyable = not others and isinstance(reward, RewardModel) and reward.reads_ids and reward.label is None
    copied = cfg.critic == "reward_model" and copyable and hasattr(reward.model, "score")
    copied = copied and not policy.config.is_encoder_decoder
    if cfg.critic == "reward_model" and not copied:
        say("The reward is not a model that can be copied, so the critic starts as a copy of the policy.")

    critic = None
    if cfg.critic != "shared":
        source = reward.model.name_or_path if copied else cfg.model
        critic = save_memory(cfg, load_model(transformers.AutoModel, source, policy.device))
    torch.manual_seed(cfg.seed)  # Every process must draw the same head.
    head = nn.Linear((reward.model.score if copied else policy.get_output_embeddings()).in_features, 1)
    if copied:
        head.weight.data.copy_(reward.model.score.weight)
        head.bias.requires_grad_(False).fill_(reward.offset)  # [N+15] a stored constant, not a weight
    elif cfg.zero_value_head:  # [P2]
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    return critic, head.to(policy.device), copied


def make_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    # Gradients are allocated once, so every weight has one even in a process that was given no rows.
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    # A batch uses few rows of an embedding table. A sparse gradient adds just those, not a table of zeros.
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.sparse = module.weight.is_cpu
    # The fused form updates each weight in one pass over memory, where the plain form makes several.
    return torch.optim.AdamW(weights, cfg.learning_rate, eps=cfg.adam_eps, weight_decay=cfg.weight_decay, fused=True)


def context_length(model: Any) -> int:
    return getattr(model.config, "max_position_embeddings", sys.maxsize)


def decoder_prefix(model: Any) -> Tensor:
    """Return the ids that start an encoder-decoder's output. BART's are EOS then BOS: neither is response."""
    ids = model.generation_config.decoder_start_token_id, model.generation_config.forced_bos_token_id
    return torch.tensor([token for token in ids if token is not None])


def one_token(tokenizer: Any, text: str, flag_name: str) -> int:
    # The vocabulary comes first, because some tokenizers put a space before any text that they encode.
    ids = [tokenizer.convert_tokens_to_ids(text)]
    if ids[0] is None or tokenizer.convert_ids_to_tokens(ids[0]) != text:
        ids = tokenizer.encode(text, add_special_tokens=False)
        known = len(ids) == 1 and ids[0] != tokenizer.unk_token_id
        require(known, f"--{flag_name} {text!r} is not one token of this tokenizer. Choose text that is.")
    return ids[0]


def find_stop_ids(cfg: Config, tokenizer: Any, model: Any) -> Tensor:
    ids = []
    if cfg.stop_token_id is not None:
        size = model.get_output_embeddings().out_features
        require(0 <= cfg.stop_token_id < size, f"--stop_token_id must be from 0 to {size - 1} for this model.")
        ids = [cfg.stop_token_id]
    elif cfg.stop_token == "eos":  # A chat model often declares several, such as end of turn and end of text.
        owners = tokenizer, model.config, model.generation_config
        declared = [getattr(owner, "eos_token_id", None) for owner in owners]
        ids = [int(token) for entry in declared if entry is not None for token in np.ravel(entry)]
        require(ids, f"{cfg.model} declares no EOS token. Give --stop_token or --stop_token_id.")
    elif cfg.stop_token != "none":
        ids = [one_token(tokenizer, cfg.stop_token, "stop_token")]
    return torch.tensor(ids, dtype=torch.long).unique()


# ---- Rewards ---------------------------------------------------------------------------------------------------------


@dataclass
class RewardModel:
    """A sequence classifier in use as a reward."""

    model: Any
    tokenizer: Any
    reads_ids: bool  # whether it has the policy's vocabulary
    label: int | None  # which of several labels is rewarded
    offset: float  # the stock heads have no bias, so rewards.py stores one in the model's config


def find_rewards(cfg: Config, reward_funcs: Sequence[Any] | None) -> dict[str, Any]:
    """Name each reward, and import those that are functions. A reward model stays a string until it is loaded."""
    specs = cfg.reward_funcs if reward_funcs is None else reward_funcs
    require(isinstance(specs, (list, tuple)) and specs, "reward_funcs must be a list of at least one reward.")
    weights_fit = len(cfg.reward_weights) in (0, len(specs)) and all(map(math.isfinite, cfg.reward_weights))
    require(weights_fit, f"--reward_weights needs one finite number for each of the {len(specs)} rewards.")
    rewards: dict[str, Any] = {}
    for spec in specs:
        reward = spec if callable(spec) else import_reward(str(spec))
        inner = reward if hasattr(reward, "__name__") else getattr(reward, "func", reward)  # inside a partial
        name = getattr(inner, "__name__", type(inner).__name__) if callable(reward) else Path(reward).name
        rewards[f"{name}_{len(rewards)}" if name in rewards else name] = reward
    return rewards


def import_reward(spec: str) -> Any:
    if ".py:" not in spec and (os.path.isdir(spec) or "/" in spec or "." not in spec) and not spec.endswith(".py"):
        load(transformers.AutoConfig, spec)  # A wrong name should fail now, not after the policy has loaded.
        return spec
    source, _, name = spec.rpartition(":" if ".py:" in spec else ".")
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)))  # the file's folder, or the working directory
    try:
        function = (runpy.run_path(source) if ".py:" in spec else vars(importlib.import_module(source))).get(name)
    except Exception as error:
        remedy = "Give --reward_funcs as module.function, file.py:function or a model's folder."
        raise InputError(f"Cannot import the reward {spec}: {error}. {remedy}") from error
    require(not spec.startswith("rewards.get_"), f"{name} makes a reward. Call it in a file of yours, and name that.")
    require(callable(function), f"{source} has no function {name!r}. Write module.function or file.py:function.")
    return function


def load_reward(cfg: Config, reward: Any, policy_tokenizer: Any, device: torch.device) -> Any:
    if callable(reward):
        return reward
    model = load_model(transformers.AutoModelForSequenceClassification, reward, device).requires_grad_(False)
    tokenizer = load(transformers.AutoTokenizer, reward, truncation_side="left")  # Too long: keep the response.
    labels = {name.lower(): index for index, name in model.config.id2label.items()}
    label = labels.get(cfg.reward_label.lower()) if len(labels) > 1 else None
    require(len(labels) == 1 or label is not None, f"{reward} has the labels {list(labels)}. Pick a --reward_label.")
    reads_ids = policy_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
    return RewardModel(model, tokenizer, reads_ids, label, getattr(model.config, "score_offset", 0.0))


def classify(model: Any, rows: list[list[int]]) -> Tensor:
    """Return a sequence classifier's logits [B, labels] for lists of ids."""
    ids, mask = (tensor.to(model.device) for tensor in pad(rows))
    if not hasattr(model, "score"):  # An encoder such as BERT sees the whole text at once, and pools it itself.
        return model(input_ids=ids, attention_mask=mask.long()).logits.cpu()
    # [R1] In a causal model only the last token has seen everything, so the score is read there. The stock
    # forward finds that token by looking for the pad id, and so misses a final EOS when the two are the same.
    hidden = model.base_model(input_ids=ids, attention_mask=mask.long(), use_cache=False).last_hidden_state
    return model.score(hidden[torch.arange(len(rows)), mask.sum(1) - 1]).cpu()


def reward_model_scores(reward: RewardModel, tokenizer: Any, examples: list[Example], ids: list[list[int]]) -> Tensor:
    """Score responses, given as the ids of the policy's `tokenizer`."""
    limit = min(reward.tokenizer.model_max_length, context_length(reward.model))
    rows = []
    for example, response in zip(examples, ids, strict=True):
        if reward.reads_ids:
            rows.append((example.reward_ids + response)[-limit:])
        elif isinstance(example.prompt, str) and not example.templated:  # Decoded together, to keep the space.
            text = tokenizer.decode(example.reward_ids + response, skip_special_tokens=True)
            rows.append(reward.tokenizer.encode(text, truncation=True, max_length=limit) or [0])
        else:
            reply = {"role": "assistant", "content": tokenizer.decode(response, skip_special_tokens=True)}
            rows.append(encode_conversation(reward.tokenizer, [*as_chat(example.prompt), reply], limit))
    if getattr(reward.model.config, "score_at_eos", False):  # rewards.py trained it there and nowhere else.
        eos = reward.tokenizer.eos_token_id
        rows = [(row[:-1] if row[-2:-1] == [eos] else row + [eos] * (row[-1] != eos))[-limit:] for row in rows]
    logits = classify(reward.model, rows)
    if reward.label is None:
        return logits[:, 0] + reward.offset
    # log(p / (1 - p)). The probability itself flattens near 1, where good and better would look alike.
    others = logits.index_fill(1, torch.tensor(reward.label), -math.inf)
    return logits[:, reward.label] - others.logsumexp(1)


def encode_conversation(tokenizer: Any, messages: list[dict[str, str]], limit: int) -> list[int]:
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, return_dict=False)[-limit:]
    return tokenizer.encode("\n\n".join(message["content"] for message in messages), truncation=True, max_length=limit)


def function_scores(name: str, function: Callable, tokenizer: Any, examples: list[Example], ids: list) -> Tensor:
    """Call a reward function as TRL would, and check what comes back."""
    texts = tokenizer.decode(ids, skip_special_tokens=True)
    replies = [[{"role": "assistant", "content": text}] for text in texts]
    kwargs = {key: [example.columns.get(key) for example in examples] for key in examples[0].columns}
    kwargs |= {"prompts": [example.prompt for example in examples], "completion_ids": [list(row) for row in ids]}
    kwargs["completions"] = [texts[i] if isinstance(e.prompt, str) else replies[i] for i, e in enumerate(examples)]
    parameters = inspect.signature(function).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        kwargs = {key: value for key, value in kwargs.items() if key in parameters}

    fault = f"The reward {name} must return one finite number or None for each of {len(ids)} completions, but"
    try:
        values = function(**kwargs)
        if inspect.iscoroutine(values):  # In a thread, because a notebook already has an event loop running.
            values = ThreadPoolExecutor().submit(asyncio.run, values).result()
    except Exception as error:
        where = "{0.filename}, line {0.lineno}".format(inspect.trace()[-1])
        raise InputError(f"{fault} it raised {error!r} at {where}. The first was {texts[0]!r}.") from error
    values = values.tolist() if hasattr(values, "tolist") else values
    fits = isinstance(values, (list, tuple)) and len(values) == len(ids)
    require(fits, f"{fault} it returned {values!r:.80}. The first was {texts[0]!r}.")
    values = [value.tolist() if hasattr(value, "tolist") else math.nan if value is None else value for value in values]
    for value, text in zip(values, texts, strict=True):
        usable = isinstance(value, (int, float)) and not abs(value) > torch.finfo().max
        require(usable, f"{fault} it gave {value!r:.80} for {text!r}.")
    return torch.tensor(values, dtype=torch.float32)


def call_rewards(run: Run, rollout: Rollout, lengths: Tensor) -> Rollout:
    """Score the first `lengths` tokens of each response. Adds `raw_scores` [B, rewards] and their sum, `scores`."""

    def call(name: str, batch: Rollout) -> Tensor:
        ids = [row[:length].tolist() for row, length in zip(batch.response_ids, batch.lengths, strict=True)]
        if isinstance(run.rewards[name], RewardModel):
            return reward_model_scores(run.rewards[name], run.tokenizer, batch.examples, ids)
        return function_scores(name, run.rewards[name], run.tokenizer, batch.examples, ids)

    columns = []
    for name, reward in run.rewards.items():
        size = run.cfg.micro_batch_size if isinstance(reward, RewardModel) else len(rollout)
        columns.append(map_rows(partial(call, name), rollout.with_columns(lengths=lengths), size))
    raw = torch.stack(columns, 1)
    unscored = raw.isnan().all(1)
    if unscored.any():
        warn(run, "Every reward gave None or NaN for some responses. Those teach nothing.")
    scores = (raw * torch.tensor(run.cfg.reward_weights or [1.0])).nansum(1)
    return rollout.with_columns(raw_scores=raw, scores=scores.masked_fill(unscored, math.nan))


# ---- Data ------------------------------------------------------------------------------------------------------------

TEXT_FORMATS = (".txt", ".jsonl", ".json", ".csv", ".tsv")
MAX_RECORD_SIZE, MAX_RECORD_DEPTH = 10_000_000, 100  # characters; levels of nested lists and objects


def read_rows(cfg: Config, source: Any, wanted: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row of any source, with a name for its place. A table's header has one of the `wanted` columns."""
    if not isinstance(source, (str, Path)):
        require(isinstance(source, Iterable) and not isinstance(source, dict), "dataset must be a list or one Dataset.")
        yield from ((f"dataset row {number}", row) for number, row in enumerate(source, 1))
        return
    path, suffix = Path(source), Path(source).suffix.lower()
    if path.is_file() and suffix in TEXT_FORMATS:
        yield from ((f"{path}, line {line}", row) for line, row in read_file(path, wanted))
        return
    kinds = (*TEXT_FORMATS, ".parquet")
    require(path.exists() or suffix not in kinds, f"There is no file {path}. Check the path.")
    require(suffix in kinds or not path.is_file(), f"Cannot read {path}. Save it as one of {', '.join(kinds)}.")
    import datasets  # Only now: it takes a second and 100 MB that other runs can do without.

    data: Any = []
    files: Any = []
    try:
        if path.is_file():
            data = datasets.Dataset.from_parquet(str(path))
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            data = datasets.load_from_disk(path)
            data = data[cfg.dataset_split] if isinstance(data, dict) else data
        elif path.is_dir() and (builder := datasets.load_dataset_builder(str(path), cfg.dataset_config)).name == "csv":
            files = builder.config.data_files[cfg.dataset_split]  # The library would read 007 as 7.
        else:
            data = datasets.load_dataset(str(source), cfg.dataset_config, split=cfg.dataset_split)
    except Exception as error:
        remedy = "Check --dataset, --dataset_config and --dataset_split."
        raise InputError(f"Cannot load the data set {source}: {error!r:.300}. {remedy}") from error
    yield from ((f"{source}, row {number}", row) for number, row in enumerate(data, 1))
    for file in files:
        yield from read_rows(cfg, file, wanted)


def read_text(path: Path) -> str:
    """Decode a file as UTF-8, UTF-16 or Windows-1252, and give it plain line ends."""
    data, encoding = path.read_bytes(), "utf-8-sig"
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    elif not data.isascii() and data.decode("utf-8", "ignore").isascii():  # No character of it is valid UTF-8.
        encoding = "cp1252"
        say(f"{path} is not UTF-8, so it is read as Windows-1252.")
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not valid {error.encoding}. Save it as UTF-8.") from error


def read_file(path: Path, wanted: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Yield the rows of a text file, each with the line where it starts."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from read_table(path, text, wanted)
        return
    # A record is a line of text, or a JSON value. Values may stand one after another, or in one list.
    in_list = suffix != ".txt" and text.lstrip().startswith("[") and not re.search(r"\]\s*\n\[", text)
    next_record, decoder = re.compile(r"[^\s,]" if in_list else r"[^\s\ufeff]"), json.JSONDecoder()
    line, start, end = 1, 0, text.index("[") + 1 if in_list else 0
    while found := next_record.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        if in_list and text[start] == "]" and not text[start + 1 :].strip():
            return
        try:
            if suffix == ".txt":
                end = text.find("\n", start) % (len(text) + 1)
                row = text[start:end].rstrip()
            else:
                row, end = decoder.raw_decode(text, start)
            fits = end - start <= MAX_RECORD_SIZE and depth(row) <= MAX_RECORD_DEPTH
        except RecursionError:
            fits = False
        except ValueError as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error}). Mend or remove this record.") from error
        if not fits:
            limits = f"{MAX_RECORD_SIZE:,} characters or {MAX_RECORD_DEPTH} levels of nesting"
            raise InputError(f"{path}, line {line}: the record has over {limits}. Shorten or remove it.")
        rows: Any = [row]
        if suffix == ".json" and not in_list and isinstance(row, dict) and len(row) == 1:  # perhaps {"data": [...]}
            (inner,) = row.values()
            rows = inner if isinstance(inner, list) and not is_chat(inner) else rows
        yield from ((line, item) for item in rows)
    require(not in_list, f"{path}, line {line}: the list is never closed. Is the file cut short?")


def depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, items), default=0) if isinstance(value, (dict, list)) else 0


def read_table(path: Path, text: str, wanted: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the rows of a CSV or TSV file. Every cell stays text."""
    # The header is the widest line near the top that names a wanted column. That also finds the separator,
    # and passes over a title. \x1f stands for no separator: with one column, a comma is part of the text.
    csv.field_size_limit(MAX_RECORD_SIZE)
    top, names = text[:100_000].split("\n")[:30], set(map(column_name, wanted))
    split = [(n, sep, next(csv.reader([line], delimiter=sep))) for n, line in enumerate(top) for sep in "\x1f,;\t|"]
    headers = [(n, sep, cells) for n, sep, cells in split if names & set(map(column_name, cells))]
    hint = ", or name another with --prompt_column" if len(wanted) == 1 else ""
    require(headers, f"{path}, line 1: no column {wanted[0]!r} in {top[0]!r:.200}. Add it to the header{hint}.")
    skipped, separator, cells = max(headers, key=lambda header: len(header[2]))
    header = list(map(column_name, cells))
    named = list(filter(None, header))
    require(len(set(named)) == len(named), f"{path}, line {skipped + 1}: two columns share a name. Rename one.")

    body = io.StringIO(text.split("\n", skipped)[-1])
    reader, line = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=True), skipped + 1
    remedy = "Put double quotes round a cell that holds a separator, and double the quotes inside it."
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and list(map(column_name, cells)) != header:
                if any(cells[len(header) :]) or any(header[len(cells) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                yield line, {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. {remedy}") from error


def column_name(text: str) -> str:
    return "_".join(text.strip(' "\ufeff').lower().split())


def take_column(row: dict[str, Any], name: str, where: str, flag_name: str) -> Any:
    """Remove a column from a row and return its value. The name may differ in case and spaces."""
    for key in [name] if name in row else row:
        if column_name(key) == column_name(name):
            return row.pop(key)
    raise InputError(f"{where}: no column {name!r} among {list(row)}. Name one with --{flag_name}.")


def as_chat(prompt: Any) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def is_chat(value: Any) -> bool:
    """Say whether a value is a list of chat messages."""
    messages = value if isinstance(value, list) and value else [None]
    return all(isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in messages)


def prompt_encoder(cfg: Config, tokenizer: Any) -> Callable[[Any], tuple[Any, list[int], list[int], bool]]:
    """Return a function from a prompt to the first three fields of its `Example`, and whether it was cut."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    prefix, suffix = encode(cfg.prompt_prefix), encode(cfg.prompt_suffix)
    # Whatever the tokenizer puts round a text, such as Llama's BOS or T5's EOS, must survive the cut.
    probe = tokenizer("a", return_special_tokens_mask=True)
    first = probe["special_tokens_mask"].index(0)
    head, tail = probe["input_ids"][:first], probe["input_ids"][first + len(encode("a")) :]
    room = max(cfg.max_prompt_length - len(head + prefix + suffix + tail), 0)
    markers = {name: getattr(cfg, name) for name in ("prompt_start_token", "prompt_end_token")}
    start, end = (one_token(tokenizer, text, name) if text else None for name, text in markers.items())

    def encode_prompt(prompt: Any) -> tuple[Any, list[int], list[int], bool]:
        if cfg.chat_template or not isinstance(prompt, str):
            ids = encode_chat(cfg, tokenizer, prompt)
            return prompt, ids, ids, False
        whole = encode(prompt)
        kept = select_query(whole, room, start, end)
        prompt = prompt if kept == whole else tokenizer.decode(kept)
        ids = head + prefix + kept + suffix + tail if kept else []
        # [G1] "TL;DR:" tells the policy what to write. OpenAI's reward model was trained without it.
        if cfg.score_bare_prompt:
            return prompt, ids, head + kept + tail, kept != whole
        return cfg.prompt_prefix + prompt + cfg.prompt_suffix, ids, ids, kept != whole

    return encode_prompt


def encode_chat(cfg: Config, tokenizer: Any, prompt: Any) -> list[int]:
    """Apply the chat template, which writes its own BOS. A cut would break it, so a long chat gives no ids."""
    require(tokenizer.chat_template, f"{cfg.model} has no chat template. Use plain prompts or an instruct model.")
    if isinstance(prompt, str):
        prompt = as_chat(cfg.prompt_prefix + prompt + cfg.prompt_suffix)
    ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    return ids if len(ids) <= cfg.max_prompt_length else []


def split_row(cfg: Config, where: str, row: Any) -> tuple[Any, dict[str, Any]]:
    """Return a row's prompt, and its other columns."""
    columns = dict(row) if isinstance(row, dict) else {cfg.prompt_column: row}
    if cfg.solution_column:
        columns["solution"] = take_column(dict(columns), cfg.solution_column, where, "solution_column")
    prompt = take_column(columns, cfg.prompt_column, where, "prompt_column")
    if not (prompt is None or isinstance(prompt, str) or is_chat(prompt)):
        raise InputError(f"{where}: the prompt is {prompt!r:.80}. It must be text or a list of chat messages.")
    return prompt, columns


def load_prompts(cfg: Config, dataset: Any, rewards: dict[str, Any]) -> tuple[Any, list[Example], list[Example]]:
    """Return the tokenizer, the training prompts and the held-out prompts."""
    if cfg.replay:
        tokenizer = load(transformers.AutoTokenizer, cfg.model)
        examples = read_replay(cfg, tokenizer)
        check_columns([example.columns for example in examples], rewards)
        return tokenizer, examples, []
    source = dataset if dataset is not None else cfg.dataset or builtin_dataset()
    rows = [split_row(cfg, where, row) for where, row in read_rows(cfg, source, [cfg.prompt_column])]
    require(rows, f"{cfg.dataset or 'The data set'} has no rows. Give at least one prompt.")
    check_columns([columns for _, columns in rows], rewards)

    tokenizer = load(transformers.AutoTokenizer, cfg.model)
    encode, examples, cut = prompt_encoder(cfg, tokenizer), [], 0
    for prompt, columns in rows:
        prompt, prompt_ids, reward_ids, was_cut = encode(prompt) if prompt else (prompt, [], [], False)
        if prompt_ids:
            examples.append(Example(prompt, prompt_ids, reward_ids, columns, templated=cfg.chat_template))
            cut += was_cut
    limit = f"--max_prompt_length {cfg.max_prompt_length}"
    require(examples, f"Every prompt is empty, lacks a marker, or is too long for {limit}. Raise that or mend them.")
    train_set, eval_set = hold_out(examples, cfg.eval_size)
    say(f"{len(train_set)} prompts to train on, {len(eval_set)} held out.")
    if cut or len(examples) < len(rows):
        say(f"With {limit}, {cut} prompts were cut, and {len(rows) - len(examples)} skipped as empty or unfit.")
    return tokenizer, train_set, eval_set


def hold_out(examples: list[Example], size: int) -> tuple[list[Example], list[Example]]:
    """Split by prompt, so that no copy of a held-out prompt is trained on. Every seed gets the same split."""
    distinct = list({tuple(example.prompt_ids): example for example in examples}.values())
    held = [distinct[i] for i in random_for("hold out").permutation(len(distinct))[: min(size, len(distinct) // 5)]]
    held_ids = {tuple(example.prompt_ids) for example in held}
    return [example for example in examples if tuple(example.prompt_ids) not in held_ids], held


def check_columns(rows: list[dict[str, Any]], rewards: dict[str, Any]) -> None:
    """Check that the data has what the reward functions ask for, and fill each row's gaps with None."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    for row in rows:
        row.update({name: None for name in names if name not in row})
    given, hint = ["prompts", "completions", "completion_ids"], f"The other columns are {names}."
    for name in given:
        remedy = "Rename it, or if it holds the answers, rename it and give --solution_column."
        require(name not in names, f"The column {name!r} would hide the reward argument of that name. {hint} {remedy}")
    for name, reward in rewards.items():
        for p in inspect.signature(reward).parameters.values() if callable(reward) else []:
            met = p.name in given + names or p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            remedy = "Add that column, or for `solution`, name one with --solution_column."
            require(met, f"The reward {name} needs {p.name!r}, which the data lacks. {hint} {remedy}")


def read_replay(cfg: Config, tokenizer: Any) -> list[Example]:
    examples, size = [], load(transformers.AutoConfig, cfg.model).get_text_config().vocab_size
    for where, row in read_rows(cfg, cfg.replay, []):
        for key in "prompt_ids", "response_ids":
            ids = row.get(key) if isinstance(row, dict) else None
            valid = isinstance(ids, list) and ids and all(isinstance(i, int) and 0 <= i < size for i in ids)
            require(valid, f"{where}: {key} must be a list of this model's token ids. Give a run's samples.jsonl.")
        require(len(row["response_ids"]) <= cfg.response_length, f"{where}: too long. Raise --response_length.")
        prompt, ids = row.get("prompt") or tokenizer.decode(row["prompt_ids"]), row["prompt_ids"]
        reward_ids, columns = row.get("reward_ids", ids), row.get("columns", {})
        examples.append(Example(prompt, ids, reward_ids, columns, row["response_ids"], cfg.chat_template))
    needed, remedy = cfg.num_updates * cfg.batch_size, "Lower --num_updates or --batch_size."
    require(len(examples) >= needed, f"{cfg.replay} has {len(examples)} rows, and {needed} are needed. {remedy}")
    return examples


# ---- Processes -------------------------------------------------------------------------------------------------------


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def pick_device(name: str) -> torch.device:
    if name == "auto":
        mps = torch.backends.mps.is_available() and world_size() == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        return torch.zeros(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not available here. Use auto or cpu.") from error


def start_processes(cfg: Config) -> torch.device:
    """Find this process's device and, under torchrun, join the others."""
    device = pick_device(cfg.device)
    start_update(cfg, 0)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type == "cpu":
        keep_freed_memory()
        # Where attention heads share their keys and values, the CPU's kernel needs no copy for each head.
        os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")
    if world_size() > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def keep_freed_memory() -> None:
    # Linux's allocator returns each large tensor to the system when it is freed, and then pays a page fault
    # for every 4 KB of the next one. Training makes the same tensors again and again, so ask it to keep them,
    # as PyTorch does on a GPU. The two settings are M_MMAP_MAX and M_TRIM_THRESHOLD.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-4, 0)
        libc.mallopt(-1, -1)


def gather(value: Any) -> list[Any]:
    """Return every process's value, in order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def my_share(rollout: Rollout, size: int) -> list[Rollout]:
    """Return this process's rows, in batches of at most `size`. There may be none."""
    rows = torch.arange(len(rollout)).tensor_split(world_size())[rank()]
    return [rollout[chunk] for chunk in rows.split(size) if len(chunk)]


def concatenate(parts: list[Any]) -> Any:
    """Join tensors, lists or rollouts, row after row."""
    if isinstance(parts[0], Rollout):
        return Rollout(**{name: concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [item for part in parts for item in part]


@torch.no_grad()
def map_rows(function: Callable[[Rollout], Any], rollout: Rollout, size: int) -> Any:
    """Compute `function(rollout)` without gradient, `size` rows at a time, shared among the processes."""
    return concatenate(concatenate(gather([function(batch) for batch in my_share(rollout, size)])))


def start_update(cfg: Config, update: int) -> float:
    """Seed the global generators, which dropout and reward functions may use, and start the clock."""
    transformers.set_seed(int(random_for(cfg.seed, "global", update, rank()).integers(2**32)))
    return time.perf_counter()


# ---- The run folder --------------------------------------------------------------------------------------------------

FORMAT_VERSION = 1
LOGS = ("metrics.jsonl", "samples.jsonl", "eval.jsonl")
# A resumed run may change these settings and no others.
FREE_SETTINGS = """output_dir resume save_every eval_every report_to tracker_kwargs device micro_batch_size
    sample_batch_size activation_checkpointing"""


@dataclass
class Log:
    """Where a run reports to."""

    folder: Path
    updates: Any  # the updates still to do, as a progress bar
    trackers: dict[str, Any]
    fingerprint: int  # of the prompts and rewards


def choose_folder(cfg: Config, script: str) -> Path:
    """Name the run folder, and refuse one that holds other work. Nothing is written yet."""
    folder = Path(cfg.output_dir or f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    if cfg.resume and not cfg.output_dir:
        unfinished = [path for path in Path("runs").glob(f"{script}-[0-9]*") if not (path / "model").exists()]
        folder = max(unfinished, default=folder)
    if not (cfg.resume and (folder / "config.json").exists()):
        check_unused(folder, "Choose another --output_dir, or continue its run with --resume true.")
        return folder
    saved, now = json.loads((folder / "config.json").read_text()), json.loads(to_json(asdict(cfg)))
    known = saved.get("format_version") == FORMAT_VERSION
    require(known, f"{folder} is not a run that this version can resume. Update, or choose another --output_dir.")
    changed = [name for name in now if name not in FREE_SETTINGS.split() and saved.get(name) != now[name]]
    differences = ", ".join(f"--{name} was {saved.get(name)!r}" for name in changed)
    require(not changed, f"Cannot resume {folder} with other settings: {differences}. Restore them or start a new run.")
    resumable = (folder / "checkpoint.safetensors").exists() or not (folder / "model").exists()
    require(resumable, f"{folder} is finished and has no checkpoint. Choose another --output_dir.")
    return folder


def check_unused(folder: Path, remedy: str) -> None:
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"Cannot write in {parent}. Choose another --output_dir.")
    used = any(path.name != "config.json.partial" for path in folder.glob("*"))
    require(not used, f"{folder} is not empty. {remedy}")


def open_log(run: Run, folder: Path) -> Log:
    """Start or resume a run folder, and evaluate the untrained policy."""
    cfg, checksum = run.cfg, fingerprint(run)
    done, sizes = load_checkpoint(run, folder, checksum) if (folder / "checkpoint.safetensors").exists() else (0, {})
    require(len(set(gather(done))) == 1, f"Only some processes can see {folder}. Put it on a shared disk.")
    trackers = {}
    if rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        versions = {name: importlib.metadata.version(name) for name in ("transformers", "datasets")}
        versions["torch"] = torch.__version__  # Unlike its metadata, this names the CUDA build.
        settings = asdict(cfg) | {"reward_names": list(run.rewards), "versions": versions}
        text = to_json(settings | {"format_version": FORMAT_VERSION}, indent=2)
        write_then_rename(folder / "config.json", lambda path: path.write_text(text + "\n"))
        for name in LOGS:  # Rows written after the checkpoint are about to be written again.
            with open(folder / name, "ab") as file:
                file.truncate(min(sizes.get(name, 0), file.tell()))
        trackers = {name: start_tracker(cfg, name, folder, done) for name in cfg.report_to}

    say(f"Run folder: {folder}" + (f", resumed after update {done}" if done else ""))
    say(f"The first prompt, as the model sees it: {run.tokenizer.decode(run.train_set[0].prompt_ids)!r}")
    log = Log(folder, range(done + 1, cfg.num_updates + 1), trackers, checksum)
    if done == 0:
        record_evaluation(run, log, 0)
    log.updates = tqdm(log.updates, total=cfg.num_updates, initial=done, unit="update", disable=rank() > 0)
    return log


def record(run: Run, log: Log, update: int, rollout: Rollout, metrics: dict[str, float]) -> None:
    """Log an update, and evaluate and save when they are due."""
    cfg, last, texts = run.cfg, update == run.cfg.num_updates, response_texts(run, rollout)
    samples = [
        {"update": update, "prompt": example.prompt, "response": texts[i], "score": rollout.scores[i].item()}
        | {"prompt_ids": example.prompt_ids, "response_ids": rollout.response_ids[i, : rollout.sampled[i]].tolist()}
        | ({"reward_ids": example.reward_ids} if example.reward_ids != example.prompt_ids else {})
        | {"columns": example.columns}
        for i, example in enumerate(rollout.examples)
    ]
    append(log, "samples.jsonl", samples)
    append(log, "metrics.jsonl", [{"update": update} | metrics])
    track(log, update, metrics)
    shown = [f"{name} {metrics[f'objective/{name}']:.2f}" for name in ("score", "kl") if f"objective/{name}" in metrics]
    log.updates.set_postfix_str(", ".join(shown), refresh=False)
    if len(run.stop_ids) and not rollout.stopped.any():
        warn(run, "No response in a rollout stopped. Check --stop_token, --response_length and --chat_template.")
    if update % 10 == 1:
        for row in samples[0], samples[-1]:
            say(f"update {update}, score {row['score']:+.2f}: {brief(row['prompt'])} -> {row['response']!r}")

    if last or (cfg.eval_every and update % cfg.eval_every == 0):
        record_evaluation(run, log, update)
    if rank() == 0 and (last or (cfg.save_every and update % cfg.save_every == 0)):
        save_checkpoint(run, log, update)


def evaluate(run: Run) -> dict[str, Any]:
    """Score one response to each held-out prompt. Every evaluation of every run has the same luck."""
    rollout = score(run, sample(replace(run, cfg=replace(run.cfg, seed=1)), run.eval_set, "eval"))
    reference = run.reference or load_policy(run.cfg, run.policy.device)  # if training needs none
    kl = (rollout.logprobs - logprobs_under(run, reference, rollout)).where(rollout.mask, 0).sum(1)
    samples = list(zip([example.prompt for example in run.eval_set[:6]], response_texts(run, rollout), strict=False))
    figures = {"score": float(rollout.scores.nanmean()), "kl": float(kl.mean())} | response_metrics(run, rollout)
    return figures | {"samples": samples}


def record_evaluation(run: Run, log: Log, update: int) -> None:
    if run.cfg.eval_every and run.eval_set:
        row = evaluate(run)
        append(log, "eval.jsonl", [{"update": update} | row])
        track(log, update, {f"eval/{name}": value for name, value in row.items() if name != "samples"})
        say(f"Held out, after {update} updates: score {row['score']:.2f}, kl {row['kl']:.2f}")


def close_log(run: Run, log: Log) -> None:
    """Save the policy, and show what training changed."""
    if rank() > 0:
        return
    require(any(run.optimizer.state.values()), "No step was taken, so no model is saved. See the warnings above.")
    if not (log.folder / "model").exists():
        write_then_rename(log.folder / "model", partial(save_model, run.policy, run.tokenizer))
    for name, tracker in log.trackers.items():
        tracker.close() if name == "tensorboard" else tracker.finish()
    rows = [json.loads(line) for line in (log.folder / "eval.jsonl").read_text().splitlines()]
    if len(rows) > 1:
        before, after = rows[0], rows[-1]
        say(f"\n{'before':>8} {'after':>8}   on {len(run.eval_set)} held-out prompts")
        for name in [name for name in before if name not in ("update", "samples")]:
            say(" ".join(f"{math.nan if row[name] is None else row[name]:8.2f}" for row in (before, after)), " ", name)
        for (prompt, old), (_, new) in zip(before["samples"], after["samples"], strict=True):
            say(f"\n{brief(prompt)}\n    before: {old!r}\n    after:  {new!r}")
    say(f"\nThe trained model is in {log.folder / 'model'}")


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    # The library loads generation settings that it then refuses to save. They go out as they came in.
    settings, model.generation_config = model.generation_config, transformers.GenerationConfig()
    model.save_pretrained(folder)
    model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def write_then_rename(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file or folder under another name first, so that a kill or a full disk leaves the old one whole."""
    draft = path.with_name(path.name + ".partial")
    try:
        write(draft)
        for part in draft.iterdir() if draft.is_dir() else [draft]:
            with open(part, "ab") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Make room there and try again.") from error


def fingerprint(run: Run) -> int:
    """Summarise what a run depends on besides its settings: the prompts, and the names of the rewards."""
    checksum = zlib.crc32(repr(list(run.rewards)).encode())
    for example in run.train_set:
        checksum = zlib.crc32(json.dumps([example.prompt_ids, example.columns], default=str).encode(), checksum)
    return checksum


def trained_weights(run: Run) -> dict[str, nn.Parameter]:
    models = nn.ModuleDict({name: value for name, value in vars(run).items() if isinstance(value, nn.Module)})
    return {name: weight for name, weight in models.named_parameters() if weight.requires_grad}


def save_checkpoint(run: Run, log: Log, update: int) -> None:
    tensors = {}
    for name, weight in trained_weights(run).items():
        for kind, tensor in {"weight": weight.data, **run.optimizer.state[weight]}.items():
            tensors[f"{name}/{kind}"] = tensor.contiguous()
    numbers = {name: value for name, value in vars(run).items() if isinstance(value, (int, float))}
    sizes = {name: (log.folder / name).stat().st_size for name in LOGS}
    state = {"update": update, "run": numbers, "log_sizes": sizes, "fingerprint": log.fingerprint}
    write = partial(safetensors.torch.save_file, tensors, metadata={"state": json.dumps(state)})
    write_then_rename(log.folder / "checkpoint.safetensors", write)


def load_checkpoint(run: Run, folder: Path, checksum: int) -> tuple[int, dict[str, int]]:
    """Restore the trained weights, Adam's state and the run's numbers. The reference stays the original model."""
    weights, path = trained_weights(run), folder / "checkpoint.safetensors"
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = json.loads(file.metadata()["state"])
            same = state["fingerprint"] == checksum
            require(same, f"{folder} was trained on other prompts or rewards. Restore them or start a new run.")
            for key in file.keys():
                name, kind = key.split("/")
                weight = weights[name]
                if kind == "weight":
                    weight.data.copy_(file.get_tensor(key))
                else:
                    run.optimizer.state[weight][kind] = file.get_tensor(key).to(weight.device, copy=True)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or delete it to start again.") from error
    vars(run).update(state["run"])
    return state["update"], state["log_sizes"]


# ---- Reporting -------------------------------------------------------------------------------------------------------


def response_metrics(run: Run, rollout: Rollout) -> dict[str, float]:
    metrics = {
        "objective/entropy": -rollout.logprobs.where(rollout.mask, 0).sum() / rollout.mask.any(1).sum(),
        "response/length": rollout.lengths.float().mean(),
        "response/stopped": rollout.stopped.float().mean(),
    }
    for name, raw in zip(run.rewards, rollout.raw_scores.T, strict=True):
        metrics[f"rewards/{name}/mean"] = raw.nanmean()
        metrics[f"rewards/{name}/positive"] = (raw > 0).sum() / (~raw.isnan()).sum()
    return {name: float(value) for name, value in metrics.items()}


def response_texts(run: Run, rollout: Rollout) -> list[str]:
    ids = [row[:length].tolist() for row, length in zip(rollout.response_ids, rollout.lengths, strict=True)]
    return run.tokenizer.decode(ids, skip_special_tokens=True)


def average(rows: list[dict[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}


def brief(prompt: Any) -> str:
    text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return repr(text if len(text) <= 80 else "..." + text[-77:])


def say(*words: str) -> None:
    """Print from the first process only. Control characters are escaped, since a model can write anything."""
    if rank() == 0:
        tqdm.write(printable(" ".join(words)))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def warn(run: Run, message: str) -> None:
    if message not in run.warned:
        run.warned.add(message)
        say("Warning:", message)


def to_json(value: Any, indent: int | None = None) -> str:
    """Write JSON that any reader accepts: NaN and infinity become null, and unknown objects become text."""
    return json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), indent=indent)


def append(log: Log, name: str, rows: list[dict[str, Any]]) -> None:
    if rank() == 0:
        with open(log.folder / name, "a") as file:
            file.writelines(to_json(row) + "\n" for row in rows)


def start_tracker(cfg: Config, name: str, folder: Path, done: int) -> Any:
    kwargs = cfg.tracker_kwargs.get(name, {})
    try:
        if name == "tensorboard":
            defaults = {"log_dir": folder / "tensorboard", "purge_step": done + 1 if done else 0}
            return importlib.import_module("torch.utils.tensorboard").SummaryWriter(**defaults | kwargs)
        defaults = {"project": "plain-rlhf", "name": folder.name, "config": asdict(cfg)}
        return importlib.import_module(name).init(**defaults | kwargs)
    except Exception as error:
        raise InputError(f"Cannot start {name}: {error}. Mend --tracker_kwargs, then add --resume true.") from error


def track(log: Log, update: int, metrics: dict[str, float]) -> None:
    for name, tracker in log.trackers.items():
        if name == "tensorboard":
            for key, value in metrics.items():
                tracker.add_scalar(key, value, update)
        else:
            tracker.log(metrics, step=update)


# ---- The command line ------------------------------------------------------------------------------------------------


def boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def parse_args(argv: Sequence[str] | None = None) -> Config:
    """Make a flag of each field of `Config`."""
    parser = argparse.ArgumentParser(usage="%(prog)s [--flag value ...]", description=__doc__.splitlines()[0])
    parser.allow_abbrev = False
    for spec in fields(Config):
        origin, args = get_origin(spec.type), get_args(spec.type)
        kind: Any = type(args[0]) if origin is Literal else args[0] if args else spec.type
        by_preset = [f"{name} {preset[spec.name]!r}" for name, preset in PRESETS.items() if spec.name in preset]
        default = ", ".join(by_preset) or repr(spec.metadata["default"])
        parser.add_argument(
            *dict.fromkeys([f"--{spec.name}", f"--{spec.name.replace('_', '-')}"]),
            type=boolean if kind is bool else json.loads if kind is dict else kind,
            choices=args if origin is Literal else None,
            nargs="+" if origin is Sequence else None,
            metavar=None if origin is Literal else "{true,false}" if kind is bool else kind.__name__.upper(),
            default=argparse.SUPPRESS,
            help=f"{spec.metadata['help']} (default: {default})",
        )
    return Config(**vars(parser.parse_args(argv)))


def main() -> None:
    if rank() > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        train(parse_args())
    except (InputError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
    except KeyboardInterrupt:
        sys.exit("Interrupted. To go on from the last checkpoint, run the same command with --resume true.")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
