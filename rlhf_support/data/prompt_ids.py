"""Turning rows of data into token ids, holding some out, and drawing the rest."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from rlhf_support.console import InputError, require, say
from rlhf_support.data.formats import column_name, read_rows, take_column
from rlhf_support.data.templates import Markers, encode, holds_template, template_markers, write_chat
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.rollouts import Example, Rollout, as_chat, is_chat, pad, random_for


def read_prompts(cfg: AnyConfig, source: Any, functions: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Return each row's prompt, and its other columns."""
    rows = []
    for where, row in read_rows(cfg, source, [cfg.prompt_column]):
        columns = dict(row) if isinstance(row, dict) else {cfg.prompt_column: row}
        if cfg.solution_column:
            columns["solution"] = take_column(dict(columns), cfg.solution_column, where, "solution_column")
        prompt = take_column(columns, cfg.prompt_column, where, "prompt_column")
        if not (prompt is None or isinstance(prompt, str) or is_chat(prompt)):
            remedy = "Give text, or chat messages that each have a `role` and text as their `content`."
            raise InputError(f"{where}: the prompt is {prompt!r:.80}. {remedy}")
        rows.append((prompt, columns))
    require(rows, f"{source if isinstance(source, str) else 'The data set'} has no rows. Give at least one prompt.")
    check_columns([columns for _, columns in rows], functions)
    report_unread_columns(cfg, rows, functions)
    return rows


def report_unread_columns(cfg: AnyConfig, rows: list[tuple[Any, dict]], functions: dict[str, Any]) -> None:
    """Name the columns that may have been meant for the policy, such as `system`, and that nothing asks for."""
    read = {name for function in functions.values() for name in inspect.signature(function).parameters}
    if "solution" in read and cfg.solution_column:
        read |= {cfg.solution_column, column_name(cfg.solution_column.partition(".")[0])}
    if all(cfg.chat_template or is_chat(prompt) for prompt, columns in rows if columns.get("tools")):
        read.add("tools")
    unread = [name for name in rows[0][1] if name not in read]
    if unread:
        say(f"The columns {unread} are not used in the prompt, and no reward or environment asks for them by name.")


# A reward function or the environment can ask for these keywords, and for the data's columns. See `keywords_for`.
TRL_KEYWORDS = ["prompts", "completions", "completion_ids"]
EPISODE_KEYWORDS = ["response_mask", "last_turn_text", "turn", "episode_id"]
RUN_KEYWORDS = ["trainer_state", "log_metric", "log_extra"]
NAMED_KEYWORDS = ["stopped", "token_turns"]  # A function gets these only if it names them.


def check_columns(rows: list[dict[str, Any]], functions: dict[str, Any]) -> None:
    """Check that the data has what the functions ask for, and fill each row's gaps with None."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    for row in rows:
        row.update({name: None for name in names if name not in row})
    hint = f"The other columns are {names}. --solution_column passes one of them as `solution`."
    reserved = list(TRL_KEYWORDS)
    if any(title.startswith("environment") for title in functions):
        reserved += EPISODE_KEYWORDS
    for name in reserved:
        require(name not in names, f"The column {name!r} clashes. Rename it. {hint}")
    offered = names + TRL_KEYWORDS + EPISODE_KEYWORDS + RUN_KEYWORDS + NAMED_KEYWORDS
    for title, function in functions.items():
        for name, parameter in inspect.signature(function).parameters.items():
            is_starred = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty and not is_starred:
                require(name in offered, f"The {title} needs {name!r}, which the data lacks. {hint}")


def make_examples(
    cfg: AnyConfig, tokenizer: Any, rows: list[tuple[Any, dict]], select_query: Callable
) -> list[Example]:
    """Encode prompts. `select_query` cuts long text. A cut would break a template, so a long chat is skipped."""
    frame = find_frame(cfg, tokenizer, rows)
    examples = []
    num_cut = 0
    most_needed = 0
    for prompt, columns in rows:
        if not prompt:
            continue
        wants_template = cfg.chat_template and isinstance(prompt, str) and not holds_template(frame.markers, prompt)
        if wants_template or is_chat(prompt):
            example, needed = chat_example(cfg, tokenizer, prompt, columns)
        else:
            example, needed = text_example(cfg, tokenizer, frame, prompt, columns, select_query)
        most_needed = max(most_needed, needed)
        if 0 < len(example.prompt_ids) <= cfg.max_prompt_length:
            examples.append(example)
            num_cut += len(example.prompt_ids) < needed
    report_cuts(cfg, examples, num_cut, len(rows) - len(examples), most_needed)
    return examples


def report_cuts(cfg: AnyConfig, examples: list[Example], num_cut: int, num_skipped: int, most_needed: int) -> None:
    """Say what became of the prompts that were not as the policy needs them."""
    limit = f"--max_prompt_length is {cfg.max_prompt_length}, and the longest needs {most_needed}."
    require(examples, f"Every prompt is empty, lacks a marker, or is too long. {limit}")
    if num_cut or num_skipped:
        say(f"{num_cut} prompts were cut, and {num_skipped} skipped. {limit}")
    num_begun = sum(as_chat(example.prompt)[-1]["role"] == "assistant" for example in examples)
    if num_begun:
        remedy = "If those are finished answers, as in data for SFT, remove the last message of each chat."
        say(f"Warning: {num_begun} chats end in the assistant's words, and the policy goes on from there. {remedy}")


def most_characters(tokens: int) -> int:
    """Return a length of text that surely holds this many tokens. To encode more would only use up memory."""
    return 100_000 + 100 * tokens


@dataclass
class Frame:
    """The ids that go round every plain prompt: head, prefix, the prompt, suffix, tail."""

    head: list[int]  # what the tokenizer puts before a text, such as Llama's BOS
    tail: list[int]  # what it puts after, such as T5's EOS
    token_id: Callable[[str], int]
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)
    markers: Markers | None = None


def find_frame(cfg: AnyConfig, tokenizer: Any, rows: list[tuple[Any, dict[str, Any]]]) -> Frame:
    # To see what the tokenizer adds, we encode a text with its special tokens and without.
    texts = (prompt[:1000] for prompt, _ in rows if isinstance(prompt, str))
    text = next((text for text in texts if encode(tokenizer, text)), "a")
    probe = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids = probe["input_ids"]
    start = probe["special_tokens_mask"].index(0)
    end = start + len(encode(tokenizer, text))
    frame = Frame(head=ids[:start], tail=ids[end:], token_id=cache(partial(one_token, tokenizer)))
    frame.prefix = without_frame(cfg, frame, encode(tokenizer, cfg.prompt_prefix))
    frame.suffix = without_frame(cfg, frame, encode(tokenizer, cfg.prompt_suffix))
    frame.markers = None if cfg.legacy_prompts else template_markers(tokenizer)
    return frame


def without_frame(cfg: AnyConfig, frame: Frame, ids: list[int]) -> list[int]:
    """Take off a head or tail that a text has already, so that it does not get two."""
    if cfg.legacy_prompts:
        return ids
    if ids[: len(frame.head)] == frame.head:
        ids = ids[len(frame.head) :]
    if frame.tail and ids[-len(frame.tail) :] == frame.tail:
        ids = ids[: -len(frame.tail)]
    return ids


def text_example(
    cfg: AnyConfig, tokenizer: Any, frame: Frame, text: str, columns: dict, select_query: Callable
) -> tuple[Example, int]:
    """Encode plain text, cut so that it fits with its frame. Also return the length that it would need uncut."""
    whole = without_frame(cfg, frame, encode(tokenizer, text[: most_characters(cfg.max_prompt_length)]))
    added = len(frame.head + frame.prefix + frame.suffix + frame.tail)
    kept = whole
    if not holds_template(frame.markers, text):
        kept = select_query(cfg, frame.token_id, whole, max(cfg.max_prompt_length - added, 0))
    if kept != whole:
        text = tokenizer.decode(kept)

    ids = []  # A prompt of which nothing is kept will be skipped.
    if kept:
        ids = frame.head + frame.prefix + kept + frame.suffix + frame.tail
    framed_text = cfg.prompt_prefix + text + cfg.prompt_suffix
    example = Example(framed_text, ids, ids, columns, preformatted=holds_template(frame.markers, framed_text))
    # A suffix such as "TL;DR:" tells the policy what to write, but a reward model may never have seen it.
    if cfg.score_bare_prompt:
        example.prompt = text
        example.reward_ids = frame.head + kept + frame.tail
    return example, added + len(whole)


def chat_example(cfg: AnyConfig, tokenizer: Any, prompt: Any, columns: dict) -> tuple[Example, int]:
    """Encode messages, or text as a user's message, and return their length too. The template writes its own BOS."""
    messages = as_chat(cfg.prompt_prefix + prompt + cfg.prompt_suffix) if isinstance(prompt, str) else prompt
    text = write_chat(cfg, tokenizer, messages, columns)
    ids = encode(tokenizer, text[: most_characters(cfg.max_prompt_length)])
    return Example(prompt, ids, ids, columns, templated=cfg.chat_template), len(ids)


def one_token(tokenizer: Any, text: str) -> int:
    """Return the id of a text that is one token."""
    # The vocabulary comes first, because some tokenizers put a space before any text that they encode.
    token = tokenizer.convert_tokens_to_ids(text)
    if token is not None and tokenizer.convert_ids_to_tokens(token) == text:
        return token
    ids = encode(tokenizer, text)
    known = len(ids) == 1 and ids[0] != tokenizer.unk_token_id
    require(known, f"{text!r} is not one token of this tokenizer. Give its flag text that is.")
    return ids[0]


def pick_held_out(prompts: list[list[int]], size: int) -> list[tuple]:
    """Choose up to `size` distinct prompts, and at most a fifth. Every seed gets the same ones."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    order = random_for("hold out").permutation(len(distinct))
    return [distinct[i] for i in order[: min(size, len(distinct) // 5)]]


def hold_out(examples: list[Example], size: int) -> tuple[list[Example], list[Example]]:
    """Split by prompt, so that no copy of a held-out prompt is trained on."""
    by_prompt = {tuple(example.prompt_ids): example for example in examples}
    held = {ids: by_prompt[ids] for ids in pick_held_out([example.prompt_ids for example in examples], size)}
    return [example for example in examples if tuple(example.prompt_ids) not in held], list(held.values())


def next_prompts(run: AnyRun, count: int) -> list[Example]:
    """Take the next prompts. Each pass over the data has a new order, and a small data set just cycles."""
    size = len(run.train_set)
    first = run.prompts_drawn
    run.prompts_drawn += count
    if run.cfg.replay:
        return run.train_set[first : first + count]
    passes = range(first // size, (first + count - 1) // size + 1)
    order = np.concatenate([random_for(run.cfg.seed, "prompts", n).permutation(size) for n in passes])
    return [run.train_set[i] for i in order[first % size :][:count]]


def pad_prompts(run: AnyRun, examples: list[Example], key: object = "given") -> Rollout:
    """Begin a rollout. Padding goes on the left, but an encoder reads the prompt alone and expects it on the right."""
    left = not run.policy.config.is_encoder_decoder
    ids, mask = pad([example.prompt_ids for example in examples], run.cfg.max_prompt_length, left)
    row_numbers = torch.arange(len(examples))
    episode_id = first_episode_id(run, len(examples), key) + row_numbers
    return Rollout(examples=examples, prompt_ids=ids, prompt_mask=mask, row_numbers=row_numbers, episode_id=episode_id)


def first_episode_id(run: AnyRun, count: int, key: object) -> int:
    """Return the id of a rollout's first row. Ids stay below 2^31, so that any generator takes one as its seed."""
    if key == "eval":  # An environment that is seeded from these sets the same tasks in every evaluation.
        return 0
    generator = random_for(run.cfg.seed, "episodes", run.updates_done, key)
    if run.cfg.legacy_episode_ids:
        return int(generator.integers(10**12)) * 10**6
    if isinstance(key, int):  # Update after update, the ids count on from a number that the seed picks.
        return int(random_for(run.cfg.seed, "episodes").integers(10**7, 10**8)) + key * count % 10**9
    return int(generator.integers(11 * 10**8, 2 * 10**9))
