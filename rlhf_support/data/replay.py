"""Taking in responses that were sampled elsewhere: by an earlier run, or by a user's own sampler."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from rlhf_support.console import require
from rlhf_support.data.formats import read_rows
from rlhf_support.data.prompt_ids import check_columns, pad_prompts
from rlhf_support.data.templates import Markers
from rlhf_support.models.loading import load
from rlhf_support.protocols import AnyConfig, AnyRun, DataSettings, Tokenizer
from rlhf_support.rollouts import Example, Rollout, Row, pad


def read_replay(cfg: AnyConfig, tokenizer: Tokenizer, functions: dict[str, Callable]) -> list[Example]:
    """Return the rows of a samples.jsonl, each as a prompt that brings its response with it."""
    vocabulary_size = load(transformers.AutoConfig, cfg.model).get_text_config().vocab_size
    markers = Markers(tokenizer)
    examples = []
    for where, row in read_rows(DataSettings(), cfg.replay, []):
        check_samples(cfg, where, row, vocabulary_size)
        prompt = row.get("prompt") or tokenizer.decode(row["prompt_ids"])
        reward_ids = row.get("reward_ids", row["prompt_ids"])
        example = Example(prompt, row["prompt_ids"], reward_ids, row.get("columns", {}), row["response_ids"])
        example.templated = cfg.chat_template and isinstance(prompt, str) and not markers.are_in(prompt)
        example.preformatted = isinstance(row.get("prompt"), str) and markers.are_in(prompt)
        example.recorded = row
        examples.append(example)
    needed = cfg.num_updates * cfg.batch_size
    remedy = "Lower --num_updates or --batch_size."
    require(len(examples) >= needed, f"{cfg.replay} has {len(examples)} rows, and {needed} are needed. {remedy}")
    check_columns([example.columns for example in examples], functions)
    return examples


def check_samples(cfg: AnyConfig, where: str, row: Any, vocabulary_size: int) -> None:
    """Check a response that was sampled elsewhere: a row of a replay, or of a user's own sampler."""
    for key in "prompt_ids", "response_ids":
        ids = row.get(key) if isinstance(row, dict) else None
        valid = isinstance(ids, list) and ids and all(isinstance(i, int) and 0 <= i < vocabulary_size for i in ids)
        require(valid, f"{where}: {key} must be this model's ids. Give a run's samples.jsonl.")
    length = len(row["response_ids"])
    require(length <= cfg.response_length, f"{where}: too long. Raise --response_length.")

    for key in "response_mask", "token_turns", "sampler_logprobs":
        fits = row.get(key) is None or (isinstance(row[key], list) and len(row[key]) == length)
        require(fits, f"{where}: {key} needs a list with one entry for each of the {length} response_ids.")
    mask = row.get("response_mask") or [1] * length
    valid = all(entry in (0, 1) for entry in mask) and any(mask)
    require(valid, f"{where}: response_mask must be 1 at the policy's tokens, of which there must be some, and else 0.")
    turns = row.get("token_turns") or [1]
    counts_up = all(type(turn) is int for turn in turns) and all(b - a in (0, 1) for a, b in itertools.pairwise(turns))
    require(counts_up and turns[0] == 1, f"{where}: token_turns must count the turns from 1, as in [1, 1, 2].")
    if row.get("sampler_logprobs") is None:
        require(not cfg.sampler_ratio_cap, f"{where}: no sampler_logprobs. Add them, or leave out --sampler_ratio_cap.")
        return
    for logprob, by_policy in zip(row["sampler_logprobs"], mask, strict=True):
        valid = isinstance(logprob, (int, float)) and -math.inf < logprob <= 1e-3
        require(valid or not by_policy, f"{where}: sampler_logprobs has {logprob!r:.20}. Give log-probabilities.")


def pad_responses(run: AnyRun, examples: list[Example], rows: list[Row], key: object) -> Rollout:
    """Check one row for each prompt, and turn them into the columns that the sampler would have written."""
    cfg = run.cfg
    require(len(rows) == len(examples), f"{len(examples)} prompts came with {len(rows)} responses. Give one for each.")
    vocabulary_size = len(run.policy.get_output_embeddings().weight)
    for i, (example, row) in enumerate(zip(examples, rows, strict=True)):
        check_samples(cfg, f"Row {i}", row | {"prompt_ids": example.prompt_ids}, vocabulary_size)

    ids, real = pad([row["response_ids"] for row in rows], cfg.response_length)
    masks = [row.get("response_mask") or [1] * len(row["response_ids"]) for row in rows]
    rollout = pad_prompts(run, examples, key).with_columns(response_ids=ids, sampled=real.sum(1))
    if any(0 in mask for mask in masks) or any(row.get("last_turn") or row.get("token_turns") for row in rows):
        turns = [row.get("token_turns") or turns_of(row, mask) for row, mask in zip(rows, masks, strict=True)]
        rollout = rollout.with_columns(
            response_mask=pad(masks, cfg.response_length)[0].bool(),
            token_turns=pad(turns, cfg.response_length)[0],
            last_turn=torch.tensor([row.index(row[-1]) for row in turns]),
            turns=torch.tensor([row[-1] for row in turns]),
            reply_cut=torch.tensor([bool(row.get("reply_cut")) for row in rows]),
        )
    if all(row.get("sampler_logprobs") for row in rows):
        lists = [[float(logprob or 0) for logprob in row["sampler_logprobs"]] for row in rows]
        rollout = rollout.with_columns(sampler_logprobs=pad(lists, cfg.response_length)[0])
    return rollout


def turns_of(row: Row, mask: list[int]) -> list[int]:
    """Number each token's turn, for a row that does not say. A turn begins after a reply, or at its `last_turn`."""
    turns = [1]
    for t in range(1, len(mask)):
        begins = mask[t] and (not mask[t - 1] or t == row.get("last_turn")) and any(mask[:t])
        turns.append(turns[-1] + bool(begins))
    return turns


def recorded_rows(examples: list[Example]) -> list[Row]:
    """Return the responses that came with some prompts under --replay."""
    return [(example.recorded or {}) | {"response_ids": example.replayed_ids} for example in examples]
