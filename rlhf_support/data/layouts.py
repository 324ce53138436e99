"""Finding the prompt and the responses in a row, in the layouts that data sets are published in.

Nothing here needs a tokenizer. docs/usage.md lists the layouts.
"""

import copy
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf_support.console import InputError, require, say
from rlhf_support.data.formats import column_name
from rlhf_support.protocols import DataSettings
from rlhf_support.rollouts import Message, Prompt, Row, as_chat, chat_text, is_chat

# Each list is in order of preference.
CHATS = ["messages", "conversations", "conversation"]
PROMPTS = ["prompt", "instruction", "question", *CHATS, "input"]
RESPONSES = ["completion", "response", "output", "answer"]
SYSTEM = ["system", "system_prompt"]
ADDED_TEXT = ["input", "context"]  # the text that an instruction is about, in Alpaca and in Dolly
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
HH_USER, HH_TURN = "\n\nHuman:", "\n\nAssistant:"  # the markers in a transcript of hh-rlhf


@dataclass
class Entry:
    """A prompt from a row of data, with any responses to it."""

    prompt: Prompt
    columns: Row  # the rest of its row
    where: str = ""  # its file and line
    responses: tuple = ()  # each is text or a message
    best: int = 0
    is_opening: bool = False  # whether the prompt is only the words that all the responses begin with
    has_prefill: bool = False  # whether the responses continue the prompt's last message


class Skipped(dict[str, list[str]]):
    """The places of the rows that cannot be used, by reason."""

    def add(self, where: str, reason: str) -> None:
        self.setdefault(reason, []).append(where)

    def __str__(self) -> str:
        lines = []
        for reason, places in self.items():
            numbers = [place.rpartition(" ")[2] for place in places[1:5]] + ["..."] * (len(places) > 5)
            lines.append(f"Skipped {len(places)} ({', '.join([places[0], *numbers])}): {reason}.")
        return "\n".join(lines)

    def report(self, kept: list) -> None:
        require(kept, f"The data has no rows to use. {self or 'Give at least one.'}")
        if self:
            say(str(self))


# ---- Columns ---------------------------------------------------------------------------------------------------------


def first_of(row: Row, names: Iterable[str]) -> str | None:
    """Return the row's own spelling of the first of these columns that it has. One that is null comes last."""
    keys = [key for name in names for key in row if column_name(str(key)) == name]
    return min(keys, key=lambda key: row[key] is None, default=None)


def prompt_columns(cfg: DataSettings) -> list[str]:
    return PROMPTS if cfg.prompt_column == "prompt" else [cfg.prompt_column]


def take_column(row: Any, name: str, where: str, flag_name: str) -> Any:
    """Remove a column from a row and return its value. The name may differ in case and spaces, or be a.b."""
    keys = list(row) if isinstance(row, dict) else []
    if name in keys:
        return row.pop(name)
    for key in keys:
        if column_name(key) == column_name(name):
            return row.pop(key)
    outer, _, inner = name.partition(".")
    require(inner, f"{where}: no column {name!r} among {keys}. Name one with --{flag_name}.")
    # The outer column stays in the row whole, so we take from copies.
    nested = take_column(copy.copy(row), outer, where, flag_name)
    return take_column(copy.copy(nested), inner, where, flag_name)


# ---- Prompts ---------------------------------------------------------------------------------------------------------


def plain_messages(value: Any, is_chat_column: bool = False) -> Any:
    """Give messages a `role`, and text as their `content`, as ShareGPT's and some of OpenAI's have not."""
    if is_chat_column and isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)  # A table holds them as JSON text.
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return value
    messages = [dict(message) for message in value]
    for message in messages:
        if "from" in message and "value" in message:
            role = str(message.pop("from")).lower()
            message |= {"role": ROLES.get(role, role), "content": message.pop("value")}
        parts = message.get("content")
        if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            message["content"] = "".join(part["text"] for part in parts)
    return messages


def ends_in_answer(prompt: object) -> bool:
    return is_chat(prompt) and prompt[-1]["role"] == "assistant"


def added_text(row: Row, name: str, prompt: Prompt) -> str:
    """Return a column's text, unless it has none, or the prompt was built from that column and so holds it already."""
    value = row.get(first_of(row, [name]) or name)
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        value = "\n\n".join(value)
    text = str(value) if isinstance(value, (str, int, float)) and value == value else ""  # NaN is an empty cell.
    asked = chat_text([message for message in as_chat(prompt) if message["role"] != "assistant"])
    is_held = text == asked or len(text) > 20 and text in asked  # A word or two may be there by chance.
    return "" if is_held or not text.strip() else text


def system_text(row: Row, prompt: Prompt) -> str:
    return added_text(row, SYSTEM[0], prompt) or added_text(row, SYSTEM[1], prompt)


def completed(where: str, prompt: Any, row: Row) -> Prompt:
    """Check a prompt, and add the columns that belong to it. Text gets its system prompt when it is encoded."""
    if not isinstance(prompt, str) and not is_chat(prompt):
        remedy = "Give text, or chat messages that each have a `role` and text as their `content`."
        raise InputError(f"{where}: the prompt is {prompt!r:.80}. {remedy}")
    added = "".join(f"\n\n{text}" for name in ADDED_TEXT if (text := added_text(row, name, prompt)))
    if isinstance(prompt, str):
        return prompt + added
    first = next((place for place, message in enumerate(prompt) if message["role"] == "user"), 0)
    if added:
        prompt = [*prompt[:first], prompt[first] | {"content": prompt[first]["content"] + added}, *prompt[first + 1 :]]
    clashes = prompt[0]["role"] == "system" and system_text(row, prompt[:1])
    require(not clashes, f"{where}: the column `system` differs from the chat's system message. Remove one of them.")
    return conversation(prompt, row)


def conversation(prompt: Prompt, row: Row) -> list[Message]:
    """Return any prompt as messages, after its row's system prompt."""
    messages = as_chat(prompt)
    if isinstance(prompt, str) and prompt.startswith(HH_USER) and prompt.rstrip().endswith(HH_TURN):
        turns = re.findall(r"\n\n(Human|Assistant):(.*?)(?=\n\n(?:Human|Assistant):)", prompt, re.DOTALL)
        messages = [{"role": "user" if who == "Human" else "assistant", "content": text.strip()} for who, text in turns]
    system = system_text(row, prompt)
    return (
        [{"role": "system", "content": system}, *messages] if system and messages[0]["role"] != "system" else messages
    )


def plain_text(prompt: str, row: Row) -> str:
    """Return a prompt for a model that has no chat template, after its row's system prompt."""
    system = system_text(row, prompt)
    return f"{system}\n\n{prompt}" if system else prompt


def prompt_entry(cfg: DataSettings, where: str, given: object) -> Entry:
    """Read a row for a trainer that writes its own responses."""
    row = dict(given) if isinstance(given, dict) else {cfg.prompt_column: given}
    if cfg.solution_column:
        row["solution"] = take_column(dict(row), cfg.solution_column, where, "solution_column")
    visible = {key: value for key, value in row.items() if column_name(key) != column_name(cfg.solution_column or "")}
    name = first_of(visible, prompt_columns(cfg))
    if name is None and first_of(row, ["chosen"]) and cfg.prompt_column == "prompt":
        entry = comparison_entry(cfg, where, {column_name(key): value for key, value in row.items()}, False)
        return Entry(entry.prompt if entry else "", row, where)

    name = name or cfg.prompt_column
    prompt = plain_messages(take_column(row, name, where, "prompt_column"), column_name(name) in CHATS)
    if column_name(name) in CHATS and not cfg.chat_template_kwargs.get("continue_final_message"):
        while ends_in_answer(prompt):  # A finished answer is no part of the prompt.
            prompt = prompt[:-1]
    visible.pop(name, None)
    return Entry("" if prompt in (None, "", []) else completed(where, prompt, visible), row, where)


# ---- Demonstrations --------------------------------------------------------------------------------------------------

VERDICTS = dict.fromkeys("true yes good 1 1.0".split(), True) | dict.fromkeys("false no bad 0 0.0 -1".split(), False)
NO_VERDICT = ("none", "nan", "")


def is_wanted(where: str, marked: Row, keys: Iterable[str]) -> bool:
    """Say whether a row or a message is to be trained on, by keys such as `label` and `weight`."""
    verdicts = []
    for key in keys:
        value = str(marked.get(key)).lower()
        if value not in NO_VERDICT:
            remedy = "Give 1 or true to train on it, or 0 or false not to. If it means something else, rename it."
            require(value in VERDICTS, f"{where}: `{key}` is {marked[key]!r:.40}. {remedy}")
            verdicts.append(VERDICTS[value])
    return all(verdicts)


def demonstration_entries(cfg: DataSettings, where: str, row: Row) -> list[Entry]:
    """Return each answer of the assistant's, with all before it as its prompt. The row's columns have plain names."""
    if "chosen" in row and "rejected" in row:  # Of a comparison, the chosen response is imitated.
        entry = comparison_entry(cfg, where, row, False)
        row["rejected"] = None  # It is put back, to be named as unused.
        return [replace(entry, responses=entry.responses[:1])] if entry else []

    response = first_of(row, RESPONSES)
    if response and row[response] is None and first_of(row, CHATS):  # Arrow gives every row all the columns.
        response = None
    name = first_of(row, PROMPTS if response else CHATS)
    if name is None:
        kinds = "messages; or prompt and completion; or instruction and output"
        raise InputError(f"{where}: found the columns {list(row)}. Give {kinds}.")
    prompt = completed(where, plain_messages(row.pop(name), name in CHATS), row)
    messages = as_chat(prompt)
    start = 1
    if response and not (name in CHATS and ends_in_answer(prompt)):
        answers = answer_messages(where, row.pop(response))
        if len(answers) == 1:
            return [Entry(prompt, row, where, tuple(answers), has_prefill=ends_in_answer(prompt))]
        messages = conversation(prompt, row) + answers
        start = len(messages) - len(answers)
    turns = [place for place in range(start, len(messages)) if messages[place]["role"] == "assistant"]
    return [Entry(messages[:place], row, where, (messages[place],)) for place in turns]


def answer_messages(where: str, value: object) -> list[Message]:
    """Return a response as messages. A number or `true` may stand unquoted."""
    if isinstance(value, (int, float)) and value == value:
        value = json.dumps(value)
    messages = [{"role": "assistant", "content": value}] if isinstance(value, str) else plain_messages(value)
    remedy = "Give text, or the assistant's message."
    require(ends_in_answer(messages), f"{where}: a response is missing, in {value!r:.80}. {remedy}")
    return messages


# ---- Comparisons -----------------------------------------------------------------------------------------------------


def comparison_entry(cfg: DataSettings, where: str, row: Row, others_have_prompts: bool) -> Entry | None:
    """Read a row whose columns have plain names. Return None if its conversations part before their last turn."""
    if "chosen" in row and "rejected" in row:
        given, best = [row.pop("chosen"), row.pop("rejected")], 0
    else:
        kinds = "prompt, chosen and rejected; or prompt, responses (a list) and best; or query, sample0... and best"
        require(isinstance(row.get("responses"), list), f"{where}: found {list(row)}. Give {kinds}.")
        given = row.pop("responses")
        best = best_of(where, row.pop("best", None), len(given))
    name = first_of(row, map(column_name, prompt_columns(cfg)))
    prompt: Any = plain_messages(row.pop(name), name in CHATS) if name else None
    if name in CHATS and ends_in_answer(prompt):
        prompt = prompt[:-1]

    # The last message of each chat is its response. Any before it repeat the prompt, or continue it.
    chats = [answer_messages(where, response) for response in given]
    earlier = chats[0][:-1]
    if any(chat[:-1] != earlier for chat in chats):
        return None
    entry = Entry("", row, where, tuple(chat[-1] for chat in chats), best)
    if earlier:
        continues = is_chat(prompt) and earlier[: len(prompt)] != prompt or prompt and earlier[0]["role"] == "assistant"
        prompt = as_chat(prompt) + earlier if continues else earlier
    elif prompt:
        entry.has_prefill = ends_in_answer(prompt)
        prompt = as_chat(prompt) if isinstance(given[0], (list, dict)) else prompt
    elif all(isinstance(text, str) for text in given):  # Each text is the prompt and then a response.
        if all(HH_TURN in text for text in given):
            prompt, *others = {text.rpartition(HH_TURN)[0] + HH_TURN for text in given}
            if others:
                return None
        else:
            refuse_overlooked_prompt(cfg, where, row, name, others_have_prompts)
            prompt = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(given))  # the whole words that all begin with
            entry.is_opening = True
        entry.responses = tuple({"role": "assistant", "content": text[len(prompt) :]} for text in given)
    require(prompt and str(prompt).strip(), f"{where}: the prompt is {prompt!r}. Give one, or set --prompt_column.")
    entry.prompt = completed(where, prompt, row)
    return entry


def best_of(where: str, best: object, count: int) -> int:
    fits = count > 1 and str(best) in map(str, range(count))
    require(fits, f"{where}: best is {best!r} of {count} responses. Give 2 or more, and count from 0.")
    return int(str(best))


def refuse_overlooked_prompt(cfg: DataSettings, where: str, row: Row, name: str | None, others_have_one: bool) -> None:
    """The words that a row's responses begin with are about to be its prompt. They could share a few by chance."""
    if not cfg.prompt_column:
        return
    is_text = [isinstance(value, str) and len(value.split()) > 1 or is_chat(value) for value in row.values()]
    suspect = name or any(is_text) or first_of(row, ["query", "context", "problem"]) or cfg.prompt_column != "prompt"
    remedy = "Name its column with --prompt_column, or give '' if the responses begin with it."
    require(not suspect, f"{where}: no prompt in {cfg.prompt_column!r}. The other columns are {list(row)}. {remedy}")
    require(not others_have_one, f"{where}: the prompt is None, but other rows have one. Give this row one too.")
