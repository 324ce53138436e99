"""What --dataset calls in the short scripts. Each function returns the rows to train on, and the held-out rows."""

import re
from typing import TypeVar

import transformers

from rlhf_support import models
from rlhf_support.console import require, say, short_errors
from rlhf_support.data import layouts
from rlhf_support.data.prompt_ids import make_examples, pick_held_out, read_prompts
from rlhf_support.data.response_ids import Comparison, Encoder, read_comparisons, read_demonstrations
from rlhf_support.protocols import DataSettings, Tokenizer
from rlhf_support.rollouts import Message, Row, chat_text, went_as_chat

AnyRow = TypeVar("AnyRow")


@short_errors()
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


@short_errors()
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
    columns: Row

    def for_judge(self, config: transformers.PreTrainedConfig, tokenizer: Tokenizer, response: str) -> list[int]:
        """Return the ids of this prompt and a response, as the reward model with this config learned to read them."""
        learned = getattr(config, "score_prompts", "text")
        as_chat = learned == "chat" or "chat" in learned and self.messages is not None
        cfg = DataSettings(chat_template=None if as_chat else False, append_eos=config.score_at_eos)
        prompt = self.messages if as_chat and self.messages else str(self)
        entry = layouts.Entry(prompt, self.columns, responses=({"role": "assistant", "content": response},))
        row = Encoder(cfg, tokenizer, models.declared_context(config)).encode(entry)
        return row.prompt + row.responses[0]


@short_errors()
def prompts(source: str, tokenizer: Tokenizer, room: int, solution_column: str | None = None) -> tuple[list, list]:
    """Each row is a `Prompt`, which leaves `room` in the model's context for its response."""
    cfg = DataSettings(solution_column=solution_column)
    entries = read_prompts(cfg, source, {"reward": lambda solution=None: None})
    rows = []
    for example in make_examples(cfg, tokenizer, entries, context_of(tokenizer) - room):
        prompt = Prompt(chat_text(example.prompt))
        prompt.ids = example.prompt_ids
        prompt.messages = layouts.conversation(example.prompt, example.columns) if went_as_chat(example) else None
        prompt.solution = example.columns.get("solution")
        prompt.columns = example.columns
        rows.append(prompt)
    return split(rows, [prompt.ids for prompt in rows])


@short_errors()
def problems(source: str, tokenizer: Tokenizer, room: int) -> tuple[list, list]:
    """The same for prompts that each have one number as their `solution`."""
    rows, test_rows = prompts(source, tokenizer, room, "solution")
    solutions: Row = {}
    for prompt in rows + test_rows:
        is_number = re.fullmatch(r"-?\d+(\.\d+)?", str(prompt.solution).strip())
        fault = f"The solution of {prompt!r:.60} is {prompt.solution!r:.40}."
        require(is_number, f"{fault} Give a plain number, or use the full grpo.py, which reads worked answers.")
        require(solutions.setdefault(prompt, prompt.solution) == prompt.solution, f"{fault} Another row has another.")
    return rows, test_rows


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
