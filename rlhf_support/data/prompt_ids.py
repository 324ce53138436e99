"""Turning rows of data into token ids, holding some out, and drawing the rest."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch

from rlhf_support.console import InputError, require, say
from rlhf_support.data import layouts
from rlhf_support.data.formats import column_name, read_rows
from rlhf_support.data.layouts import Entry
from rlhf_support.data.templates import Markers, encode, wants_template, write_chat
from rlhf_support.protocols import AnyRun, DataSettings, Tokenizer
from rlhf_support.rollouts import Example, Rollout, Row, as_chat, is_chat, pad, random_for, went_as_chat


def read_prompts(cfg: DataSettings, source: object, functions: dict[str, Callable]) -> list[Entry]:
    """Return each row's prompt with its other columns. `functions` are those that will read the columns."""
    rows = read_rows(cfg, source, [*layouts.prompt_columns(cfg), "chosen"])
    entries = [layouts.prompt_entry(cfg, where, row) for where, row in rows]
    require(entries, f"{source if isinstance(source, str) else 'The data set'} has no rows. Give at least one prompt.")
    check_columns([entry.columns for entry in entries], functions)

    read = {name for function in functions.values() for name in inspect.signature(function).parameters} | {"tools"}
    if "solution" in read and cfg.solution_column:
        read |= {cfg.solution_column, column_name(cfg.solution_column.partition(".")[0])}
    added = []
    for name in entries[0].columns:
        if column_name(name) in layouts.SYSTEM + layouts.ADDED_TEXT and name != cfg.solution_column:
            added += [name] * any(layouts.added_text(entry.columns, column_name(name), "") for entry in entries)
    if added:
        say(f"The columns {added} are part of the prompt. Rename any that the policy should not see.")
    unread = [name for name in entries[0].columns if name not in read and name not in added]
    if unread:
        say(f"The columns {unread} are not used in the prompt, and no reward or environment asks for them by name.")
    return entries


# A reward function or the environment can ask for these keywords, and for the data's columns. See `keywords_for`.
TRL_KEYWORDS = ["prompts", "completions", "completion_ids"]
EPISODE_KEYWORDS = ["response_mask", "last_turn_text", "turn", "episode_id"]
RUN_KEYWORDS = ["trainer_state", "log_metric", "log_extra"]
NAMED_KEYWORDS = ["stopped", "token_turns"]  # A function gets these only if it names them.


def check_columns(rows: list[Row], functions: dict[str, Callable]) -> None:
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


def keep_start(_token_id: Callable, ids: list[int], room: int) -> list[int]:
    return ids[:room]


def make_examples(
    cfg: DataSettings, tokenizer: Tokenizer, entries: list[Entry], room: int, select: Callable = keep_start
) -> list[Example]:
    """Encode prompts, and skip those of more than `room` tokens. `select` cuts a text to --max_prompt_length."""
    frame = find_frame(cfg, tokenizer, entries)
    examples = []
    skipped = layouts.Skipped()
    num_cut = 0
    for entry in entries:
        if not entry.prompt:
            skipped.add(entry.where, "the prompt is empty")
            continue
        example, needed = encode_entry(cfg, tokenizer, frame, entry, room, select)
        length = len(example.prompt_ids)
        if length == 0:
            skipped.add(entry.where, "the prompt is empty, lacks a marker, or has no room in --max_prompt_length")
        elif length > (cfg.max_prompt_length or length):  # A cut would break its template.
            skipped.add(entry.where, f"a chat cannot be cut to --max_prompt_length {cfg.max_prompt_length}; raise that")
        elif length > room:
            reason = f"the model's context has room for {max(room, 0)} prompt tokens; lower --response_length for more"
            skipped.add(entry.where, reason)
        else:
            examples.append(example)
            num_cut += length < needed
    skipped.report(examples)
    if num_cut:
        say(f"{num_cut} prompts were cut, as --max_prompt_length or the prompts' markers ask.")
    num_begun = sum(as_chat(example.prompt)[-1]["role"] == "assistant" for example in examples)
    if num_begun:
        say(f"{num_begun} chats end in a prefill: words of the assistant's, which the policy continues.")
    if any(example.columns.get("tools") for example in examples if not went_as_chat(example)):
        say("The column `tools` is not used in a prompt that does not go through the chat template.")
    return examples


def prompt_lengths(cfg: DataSettings, tokenizer: Tokenizer, entries: list[Entry], room: int) -> list[int]:
    frame = find_frame(cfg, tokenizer, entries)
    return [len(encode_entry(cfg, tokenizer, frame, entry, room)[0].prompt_ids) for entry in entries if entry.prompt]


def encode_entry(
    cfg: DataSettings, tokenizer: Tokenizer, frame: "Frame", entry: Entry, room: int, select: Callable = keep_start
) -> tuple[Example, int]:
    """Encode one prompt. Also return the length that it would need uncut."""
    most = most_characters(cfg.max_prompt_length or room)
    prompt = entry.prompt
    if isinstance(prompt, str):
        framed = cfg.prompt_prefix + prompt + cfg.prompt_suffix
        if not wants_template(cfg, tokenizer, frame.markers, framed):
            text = layouts.plain_text(prompt, entry.columns)
            return text_example(cfg, tokenizer, frame, text[:most], entry.columns, select)
        prompt = layouts.conversation(framed, entry.columns)
    try:
        ids = encode(tokenizer, write_chat(cfg, tokenizer, prompt, entry.columns)[:most])  # It writes its own BOS.
    except InputError as error:
        raise InputError(f"{entry.where}: {error}".removeprefix(": ")) from error
    return Example(entry.prompt, ids, ids, entry.columns, templated=not is_chat(entry.prompt)), len(ids)


def most_characters(tokens: int) -> int:
    """Return a length of text that surely holds this many tokens. To encode more would only use up memory."""
    return 100_000 + 100 * tokens


@dataclass
class Frame:
    """The ids that go round every plain prompt: head, prefix, the prompt, suffix, tail."""

    head: list[int]  # what the tokenizer puts before a text, such as Llama's BOS
    tail: list[int]  # what it puts after, such as T5's EOS
    token_id: Callable[[str], int]
    markers: Markers
    prefix: list[int] = field(default_factory=list)
    suffix: list[int] = field(default_factory=list)


def find_frame(cfg: DataSettings, tokenizer: Tokenizer, entries: list[Entry]) -> Frame:
    # To see what the tokenizer adds, we encode a text with its special tokens and without.
    texts = (entry.prompt[:1000] for entry in entries if isinstance(entry.prompt, str))
    text = next((text for text in texts if encode(tokenizer, text)), "a")
    probe = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids = probe["input_ids"]
    start = probe["special_tokens_mask"].index(0)
    end = start + len(encode(tokenizer, text))
    frame = Frame(ids[:start], ids[end:], cache(partial(one_token, tokenizer)), Markers(tokenizer))
    frame.prefix = without_frame(frame, encode(tokenizer, cfg.prompt_prefix))
    frame.suffix = without_frame(frame, encode(tokenizer, cfg.prompt_suffix))
    return frame


def without_frame(frame: Frame, ids: list[int]) -> list[int]:
    """Take off a head or tail that a text has already, so that it does not get two."""
    if ids[: len(frame.head)] == frame.head:
        ids = ids[len(frame.head) :]
    if frame.tail and ids[-len(frame.tail) :] == frame.tail:
        ids = ids[: -len(frame.tail)]
    return ids


def text_example(
    cfg: DataSettings, tokenizer: Tokenizer, frame: Frame, text: str, columns: Row, select: Callable
) -> tuple[Example, int]:
    """Encode plain text, cut so that it fits --max_prompt_length with its frame."""
    whole = without_frame(frame, encode(tokenizer, text))
    added = len(frame.head + frame.prefix + frame.suffix + frame.tail)
    kept = whole
    if not frame.markers.are_in(text):
        kept = select(
            frame.token_id, whole, max(cfg.max_prompt_length - added, 0) if cfg.max_prompt_length else len(whole)
        )
    if kept != whole:
        text = tokenizer.decode(kept)

    ids = []  # A prompt of which nothing is kept will be skipped.
    if kept:
        ids = frame.head + frame.prefix + kept + frame.suffix + frame.tail
    framed_text = cfg.prompt_prefix + text + cfg.prompt_suffix
    example = Example(framed_text, ids, ids, columns, preformatted=frame.markers.are_in(framed_text))
    # A suffix such as "TL;DR:" tells the policy what to write, but a reward model may never have seen it.
    if cfg.score_bare_prompt:
        example.prompt = text
        example.reward_ids = frame.head + kept + frame.tail
    return example, added + len(whole)


def one_token(tokenizer: Tokenizer, text: str) -> int:
    """Return the id of a text that is one token."""
    # The vocabulary comes first, because some tokenizers put a space before any text that they encode.
    token = tokenizer.convert_tokens_to_ids(text)
    if token is not None and tokenizer.convert_ids_to_tokens(token) == text:
        return token
    ids = encode(tokenizer, text)
    known = len(ids) == 1 and ids[0] != tokenizer.unk_token_id
    require(known, f"{text!r} is not one token of this tokenizer. Give its flag text that is.")
    return ids[0]


def pick_held_out(prompts: list, size: int) -> list[tuple]:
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


def prompt_width(run: AnyRun) -> int:
    """Return P. It is the same throughout a run, so that rollouts can be joined."""
    return run.cfg.max_prompt_length or max(len(example.prompt_ids) for example in run.train_set + run.eval_set)


def pad_prompts(run: AnyRun, examples: list[Example], key: object = "given") -> Rollout:
    """Begin a rollout. Padding goes on the left, but an encoder reads the prompt alone and expects it on the right."""
    left = not run.policy.config.is_encoder_decoder
    ids, mask = pad([example.prompt_ids for example in examples], prompt_width(run), left)
    row_numbers = torch.arange(len(examples))
    episode_id = first_episode_id(run, len(examples), key) + row_numbers
    return Rollout(examples=examples, prompt_ids=ids, prompt_mask=mask, row_numbers=row_numbers, episode_id=episode_id)


def first_episode_id(run: AnyRun, count: int, key: object) -> int:
    """Return the id of a rollout's first row. Ids stay below 2^31, so that any generator takes one as its seed."""
    if key == "eval":  # An environment that is seeded from these sets the same tasks in every evaluation.
        return 0
    if isinstance(key, int):  # Update after update, the ids count on from a number that the seed picks.
        return int(random_for(run.cfg.seed, "episodes").integers(10**7, 10**8)) + key * count % 10**9
    return int(random_for(run.cfg.seed, "episodes", run.updates_done, key).integers(11 * 10**8, 2 * 10**9))
