"""What a row of a rollout is, and how rows are padded, masked and joined."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from rlhf_support.console import say

Row = dict[str, Any]  # a row of data, of settings or of a log
Message = dict[str, Any]  # one turn of a chat, with its `role` and `content`
Prompt = str | list[Message]


@dataclass
class Example:
    """One prompt, ready to use."""

    prompt: Prompt  # what rewards read: text or chat messages
    prompt_ids: list[int]  # what the policy reads
    reward_ids: list[int]  # what a reward model with the policy's tokenizer reads
    columns: Row  # the rest of its row of data, for reward functions
    replayed_ids: list[int] | None = None  # a recorded response, under --replay
    templated: bool = False  # whether plain text went to the policy as a chat
    preformatted: bool = False  # whether the text came with a chat template's markers in it
    recorded: Row | None = None  # the whole recorded row, under --replay


class Rollout(SimpleNamespace):
    """A table with a row for each response. A column is a tensor or a list, and each script lists its own."""

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, rows: Any) -> "Rollout":
        index = torch.arange(len(self))[rows].tolist()
        return Rollout(**{k: [v[i] for i in index] if type(v) is list else v[index] for k, v in vars(self).items()})

    def with_columns(self, **columns: object) -> "Rollout":
        return Rollout(**vars(self) | columns)


def as_chat(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def is_chat(value: object) -> TypeGuard[list[Message]]:
    """Say whether a value is a list of chat messages."""
    return isinstance(value, list) and len(value) > 0 and all(map(is_message, value))


def is_message(value: object) -> bool:
    """A message has a role, and text as its content. One that calls a tool may have no content."""
    if not isinstance(value, dict) or "role" not in value:
        return False
    if value.get("content") is None:
        return bool(value.get("tool_calls"))
    return isinstance(value["content"], str)


def chat_text(prompt: Prompt) -> str:
    """Return the words of a prompt's messages, without any markers."""
    return "\n\n".join(message.get("content") or "" for message in as_chat(prompt))


def went_as_chat(example: Example) -> bool:
    """Say whether we applied the policy's chat template to a prompt."""
    return example.templated or not isinstance(example.prompt, str)


def first_n(lengths: Tensor, width: int) -> Tensor:
    """Return a mask [B, width] that is true at the first lengths[i] places of row i."""
    return torch.arange(width) < lengths[:, None]


def last_true(mask: Tensor) -> Tensor:
    """Return each row's last true position [B], or -1. A mask may have gaps, so its sum does not tell."""
    return torch.arange(mask.shape[1]).where(mask, -1).amax(1)


def longest(mask: Tensor) -> int:
    """Return how many columns of a mask are in use, and at least 1."""
    return max(int(last_true(mask).max()) + 1, 1)


def policy_tokens(rollout: Rollout, lengths: Tensor) -> Tensor:
    """Mark the tokens [B, T] that the policy wrote, among the first `lengths` of each row."""
    mask = first_n(lengths, rollout.response_ids.shape[1])
    if hasattr(rollout, "response_mask"):
        return mask & rollout.response_mask.bool()
    return mask


def in_last_turn(rollout: Rollout) -> Tensor:
    """Mark the sampled tokens [B, T] that follow the environment's last reply. With no reply, that is all of them."""
    width = rollout.response_ids.shape[1]
    sampled = first_n(rollout.sampled, width)
    replies = sampled & ~policy_tokens(rollout, rollout.sampled)
    start = last_true(replies) + 1
    if hasattr(rollout, "last_turn"):  # An empty reply leaves no trace in the mask.
        start = start.maximum(rollout.last_turn)
    return sampled & ~first_n(start, width)


def pad(rows: list[list], width: int = 0, left: bool = False) -> tuple[Tensor, Tensor]:
    """Stack lists into a tensor at least `width` wide, and return it with its mask."""
    tensors = [torch.tensor(row) for row in rows]
    spacer = tensors[0].new_zeros(width)  # an extra row, which sets the width
    side = "left" if left else "right"
    padded = nn.utils.rnn.pad_sequence([*tensors, spacer], batch_first=True, padding_side=side)[:-1]
    mask = first_n(torch.tensor([len(row) for row in rows]), padded.shape[1])
    return padded, mask.flip(1) if left else mask


def unflatten(values: Tensor, mask: Tensor) -> Tensor:
    """Undo `tensor[mask]`: put N values back in their places, on the CPU, with 0 elsewhere."""
    return torch.zeros(mask.shape, dtype=values.dtype).masked_scatter(mask, values.cpu())


def unpad(table: Tensor, lengths: Tensor) -> list[list]:
    """Undo padding on the right."""
    return [row[:length].tolist() for row, length in zip(table, lengths, strict=True)]


def concatenate(parts: list[Any]) -> Any:
    """Join tensors, lists or rollouts, row after row."""
    if isinstance(parts[0], Rollout):
        names = dict.fromkeys(name for part in parts for name in vars(part))
        tables = [vars(part) for part in parts]
        if all({"examples", "response_ids", "sampled", "logprobs"} <= table.keys() for table in tables):
            tables = [plain_columns(part) | vars(part) for part in parts]
        lost = [name for name in names if not all(name in table for table in tables)]
        if set(lost) - {"uniform"}:  # Only the sampler has a use for its random numbers.
            say(f"Warning: only some of the rows that are joined have the columns {lost}, so those are dropped.")
        return Rollout(**{name: concatenate([table[name] for table in tables]) for name in names if name not in lost})
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [row for part in parts for row in part]


def plain_columns(rollout: Rollout) -> Row:
    """Return what the optional columns would hold for responses of one turn, which the policy itself has sampled."""
    written = first_n(rollout.sampled, rollout.response_ids.shape[1])
    return {
        "response_mask": written,
        "token_turns": written.long(),
        "last_turn": torch.zeros_like(rollout.sampled),
        "turns": torch.ones_like(rollout.sampled),
        "reply_cut": torch.zeros_like(rollout.sampled, dtype=torch.bool),
        "logged": [{"metrics": {}, "extra": {}} for _ in rollout.examples],
        "sampler_logprobs": rollout.logprobs,
    }


def chunks(items: list, size: int) -> list[list]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def average(rows: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric, over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}


def random_for(*purpose: object) -> np.random.Generator:
    """Return a generator that depends on its arguments alone, so there is no random state to save or share."""
    return np.random.default_rng(list(" ".join(map(str, purpose)).encode()))
