"""What --dataset calls in the short scripts. Each function returns the rows to train on, and the held-out rows."""

from typing import TypeVar

import transformers

from rlhf_support import models
from rlhf_support.console import require, say
from rlhf_support.data import layouts
from rlhf_support.data.prompt_ids import make_examples, pick_held_out, read_prompts
from rlhf_support.data.response_ids import Comparison, read_comparisons, read_demonstrations
from rlhf_support.protocols import DataSettings, Tokenizer
from rlhf_support.rollouts import Message, Row, chat_text, went_as_chat

AnyRow = TypeVar("AnyRow")


def demonstrations(source: str, tokenizer: Tokenizer, room: int = 0) -> tuple[list[tuple], list[tuple]]:
    """Each row is (prompt ids, response ids). A prompt must leave `room` in the model's context for a sample."""
    skipped = layouts.Skipped()
    context = context_of(tokenizer)
    found = read_demonstrations(DataSettings(), tokenizer, source, context, skipped)
    found = [(entry, row) for entry, row in found if fits(row, room, context, skipped)]
    skipped.report(found)
    # The answers of one chat, and of all chats that open alike, stay on one side of the split.
    openings = []
    for entry, _ in found:
        questions = [turn for turn in layouts.conversation(entry.prompt, {}) if turn["role"] == "user"]
        openings.append(chat_text(questions[:1]))
    return split([(row.prompt, row.responses[0]) for _, row in found], openings)


def comparisons(source: str, tokenizer: Tokenizer, room: int = 0) -> tuple[list[tuple], list[tuple], Row]:
    """Each row is (prompt ids, chosen ids, rejected ids). The third result is for a reward model's config."""
    skipped = layouts.Skipped()
    context = context_of(tokenizer)
    found, notes = read_comparisons(DataSettings(), tokenizer, source, context, skipped)
    rows = []
    for row in found:
        chosen = row.responses[row.best]
        if all(ids == chosen for ids in row.responses):
            skipped.add(row.where, "the responses are identical")
        elif fits(row, room, context, skipped):
            rows += [(row.prompt, chosen, ids) for ids in row.responses if ids != chosen]
    skipped.report(rows)
    return *split(rows, [row[0] for row in rows]), notes


class Prompt(str):
    """A prompt's words, for a short script to print and to score, with what else it needs of that row."""

    ids: list[int]
    messages: list[Message] | None  # None if the prompt does not go through the chat template
    solution: object


def prompts(source: str, tokenizer: Tokenizer, room: int, solutions: bool = False) -> tuple[list, list]:
    """Each row is a `Prompt`, which leaves `room` in the model's context for its response."""
    cfg = DataSettings(solution_column="solution" if solutions else None)
    entries = read_prompts(cfg, source, {"reward": lambda solution=None: None})
    rows = []
    for example in make_examples(cfg, tokenizer, entries, context_of(tokenizer) - room):
        prompt = Prompt(chat_text(example.prompt))
        prompt.ids = example.prompt_ids
        prompt.messages = layouts.conversation(example.prompt, example.columns) if went_as_chat(example) else None
        prompt.solution = example.columns.get("solution")
        rows.append(prompt)
    return split(rows, [prompt.ids for prompt in rows])


def context_of(tokenizer: Tokenizer) -> int:
    return models.declared_context(models.load(transformers.AutoConfig, tokenizer.name_or_path))


def fits(row: Comparison, room: int, context: int, skipped: layouts.Skipped) -> bool:
    is_short = len(row.prompt) + max(room, *map(len, row.responses)) <= context
    if not is_short:
        skipped.add(row.where, f"it is longer than the model's context of {context} tokens")
    return is_short


def split(rows: list[AnyRow], prompts: list) -> tuple[list[AnyRow], list[AnyRow]]:
    """Hold out one prompt in five, up to 64, with all its rows. Rows that share a prompt would leak the answers."""
    keys = list(map(tuple, prompts))
    require(len(set(keys)) > 1, "The data needs at least two different prompts, to hold one out.")
    held = set(pick_held_out(keys, 64) or keys[-1:])
    kept = [row for row, key in zip(rows, keys, strict=True) if key not in held]
    say(f"{len(kept)} rows to train on, {len(rows) - len(kept)} held out.")
    return kept, [row for row, key in zip(rows, keys, strict=True) if key in held]
