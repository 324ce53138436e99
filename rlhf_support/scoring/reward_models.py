"""Loading reward models, and giving each its texts in the form that it learned from."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from rlhf_support.console import require, warn
from rlhf_support.data.layouts import conversation
from rlhf_support.data.response_ids import encode_prompt, encode_response, ending_once, with_leading_space
from rlhf_support.data.stop_tokens import declared_eos_ids
from rlhf_support.data.templates import apply_template, encode, read_tools, special_tokens, with_fixed_date
from rlhf_support.models import check_embeddings, classify, context_length, load, load_model
from rlhf_support.models.loading import check_object, frozen_copy, place
from rlhf_support.protocols import AnyConfig, AnyRun, DataSettings, Model, Tokenizer
from rlhf_support.rollouts import Example, Rollout, as_chat, chat_text, policy_tokens, unpad, went_as_chat


@dataclass
class RewardModel:
    """A sequence classifier in use as a reward."""

    model: Model
    tokenizer: Tokenizer
    reads_ids: bool  # whether it is a causal model with the policy's vocabulary
    label: int | None  # which of several labels is rewarded
    offset: float  # the stock heads have no bias, so rewards.py stores one in the model's config


def load_reward(cfg: AnyConfig, reward: Any, policy_tokenizer: Tokenizer, device: torch.device) -> Any:
    """Turn a name, or a model with its tokenizer, into a `RewardModel`. A function stays as it is."""
    if callable(reward):
        return reward
    if isinstance(reward, str):
        model = load_model(transformers.AutoModelForSequenceClassification, reward, device).requires_grad_(False)
        tokenizer = load(transformers.AutoTokenizer, reward)
    else:
        check_object(reward[0])
        model = next(m for m in reward[0].modules() if isinstance(m, transformers.PreTrainedModel))  # in any wrapper
        tokenizer = copy.deepcopy(reward[1])
    model = place(frozen_copy(cfg, model), device)
    tokenizer.truncation_side = "left"  # A long text keeps its end, where the response is.
    tokenizer.model_max_length = min(tokenizer.model_max_length, context_length(model))
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = with_fixed_date(DataSettings.of(cfg), tokenizer.chat_template)

    labels = {name.lower(): index for index, name in model.config.id2label.items()}
    label = None
    if len(labels) > 1:
        label = labels.get(cfg.reward_label.lower())
        require(label is not None, f"A reward has the labels {list(labels)}. Pick a --reward_label.")
    reads_ids = hasattr(model, "score") and policy_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
    return RewardModel(model, tokenizer, reads_ids, label, getattr(model.config, "score_offset", 0.0))


def model_scores(run: AnyRun, reward: RewardModel, batch: Rollout) -> Tensor:
    if (policy_tokens(batch, batch.lengths).sum(1) < batch.lengths).any():
        warn(run, "A reward model reads each episode as one response, with the environment's replies in it.")
    return reward_model_scores(run, reward, batch.examples, unpad(batch.response_ids, batch.lengths))


def reward_model_scores(run: AnyRun, reward: RewardModel, examples: list[Example], ids: list[list[int]]) -> Tensor:
    """Score responses, which are given as the policy's ids."""
    limit = reward.tokenizer.model_max_length
    more = {}
    if run.cfg.reward_pair:
        prompts = [chat_text(example.prompt) for example in examples]
        texts = [text.strip() or " " for text in run.tokenizer.decode(ids, skip_special_tokens=True)]
        more = reward.tokenizer(prompts, texts, truncation=True, max_length=limit, return_attention_mask=False)
        rows = more.pop("input_ids")
    else:
        rows = [reward_model_input(run, reward, example, row) for example, row in zip(examples, ids, strict=True)]
    if getattr(reward.model.config, "score_at_eos", False):
        rows = [ending_once(row, last_id(reward, example)) for row, example in zip(rows, examples, strict=True)]

    check_embeddings(reward.model, reward.tokenizer, rows)
    logits = classify(reward.model, [row[-limit:] for row in rows], **more)
    if reward.label is None:
        return logits[:, 0] + reward.offset
    # log(p / (1 - p)). The probability itself flattens near 1, where good and better would look alike.
    others = logits.index_fill(1, torch.tensor(reward.label), -math.inf)
    return logits[:, reward.label] - others.logsumexp(1)


def last_id(reward: RewardModel, example: Example) -> int:
    """Return the token at which a model of ours learned to give its score: EOS, or the one that ends a turn."""
    config = reward.model.config
    reads_chat = went_as_chat(example) or example.preformatted or getattr(config, "score_prompts", None) == "chat"
    return config.score_end_id if reads_chat and hasattr(config, "score_end_id") else reward.tokenizer.eos_token_id


def reward_model_input(run: AnyRun, reward: RewardModel, example: Example, ids: list[int]) -> list[int]:
    """Write a prompt and its response in the form that the reward model was trained on."""
    config = reward.model.config
    # A model from rewards.py notes in its config what it learned from. Its responses had no stop token but EOS.
    from_rewards_py = hasattr(config, "score_offset") and hasattr(reward.model, "score")
    learned_from = getattr(config, "score_prompts", None)
    if learned_from:
        ids = without_stop(run, ids)
    elif getattr(config, "score_at_eos", False):
        # The first releases' models are read at an EOS among the last two tokens, so that their runs keep their scores.
        ids = ids[:-1] if ids[-2:-1] == [run.tokenizer.eos_token_id] else without_stop(run, ids)

    if example.preformatted:  # We cannot take a template off again.
        if learned_from == "text":
            warn(run, "A reward model that learned from plain text is reading a template. Give prompts as messages.")
    elif from_rewards_py:
        if went_as_chat(example) or learned_from == "chat":
            return as_comparison(run, reward, example, ids)
    elif went_as_chat(example) and reward.tokenizer.chat_template:
        return as_conversation(run, reward, example, ids)
    # A model with the policy's vocabulary reads the very tokens that were sampled.
    return example.reward_ids + ids if reward.reads_ids else as_text(run, reward, example, ids)


def as_text(run: AnyRun, reward: RewardModel, example: Example, ids: list[int]) -> list[int]:
    """A model with another vocabulary reads the words, through its own tokenizer."""
    if went_as_chat(example):
        text = chat_text(with_answer(run, example, ids))
    else:
        text = run.tokenizer.decode(example.reward_ids + ids, skip_special_tokens=True)  # together, to keep the space
    return reward.tokenizer.encode(text, truncation=True, max_length=reward.tokenizer.model_max_length) or [0]


def as_conversation(run: AnyRun, reward: RewardModel, example: Example, ids: list[int]) -> list[int]:
    """A chat model from elsewhere reads the finished conversation, in its own template."""
    text = apply_template(reward.tokenizer, with_answer(run, example, ids), tools=tools_for(run, reward, example))
    row = encode(reward.tokenizer, text)
    if row[-1] == reward.model.config.pad_token_id:  # The stock forward, which trained it, passes over a final pad id.
        row.pop()
    return row


def as_comparison(run: AnyRun, reward: RewardModel, example: Example, ids: list[int]) -> list[int]:
    """A model from rewards.py reads a prompt and a response as that script would have encoded them."""
    config = reward.model.config
    tokenizer = reward.tokenizer
    limit = tokenizer.model_max_length
    if example.templated and not run.cfg.score_bare_prompt:
        example = replace(example, prompt=run.cfg.prompt_prefix + example.prompt + run.cfg.prompt_suffix)
    *messages, answer = with_answer(run, example, ids)
    text = answer["content"]
    if getattr(config, "score_prompts", None) == "text":  # It never saw a template.
        prompt = chat_text(messages)
        if getattr(config, "score_leading_space", True):
            text = with_leading_space(prompt, text)
        return encode_prompt(tokenizer, prompt, limit) + encode_response(tokenizer, prompt, text)

    begun_in_prompt = as_chat(example.prompt)[-1]["role"] == "assistant"
    response = ids if reward.reads_ids and not begun_in_prompt else encode_response(tokenizer, messages, text)
    return encode_prompt(tokenizer, messages, limit, tools_for(run, reward, example)) + response


def tools_for(run: AnyRun, reward: RewardModel, example: Example) -> list[dict] | None:
    """Return a row's tools, if the reward model's template has a place for them."""
    if "tools" in str(reward.tokenizer.chat_template):
        return read_tools(example.columns.get("tools"))
    if example.columns.get("tools"):
        warn(run, "A reward model's template has no place for the `tools` column, so it judges without them.")
    return None


def with_answer(run: AnyRun, example: Example, ids: list[int]) -> list[dict]:
    """Return a prompt's messages and then the assistant's, which the prompt may have begun."""
    messages = list(conversation(example.prompt, example.columns) if example.templated else as_chat(example.prompt))
    text = run.tokenizer.decode(ids, skip_special_tokens=True)
    if messages[-1]["role"] == "assistant":
        text = chat_text([messages.pop()]) + text
    return [*messages, {"role": "assistant", "content": text}]


def without_stop(run: AnyRun, ids: list[int]) -> list[int]:
    """Take off the special token with which a response ended, if it did. A full stop is text, and stays."""
    is_special_stop = ids[-1] in run.stop_ids and ids[-1] in special_tokens(run.tokenizer)
    # A template may write a line break after EOS.
    blank_after_eos = ids[-2:-1] == [run.tokenizer.eos_token_id] and not run.tokenizer.decode(ids[-1:]).strip()
    if is_special_stop or blank_after_eos or ids[-1] in declared_eos_ids(run):
        return ids[:-1]
    return ids
