"""A short training loop for the toy MDP of exact.py, in which an idea is a loss of a few lines.

There are only 364 responses, so one pass gives the log-probability of every token of every response, as a table
[364, T]. To sample is then to pick rows of that table, and a response is just its row's number.
"""

from collections.abc import Callable
from typing import Any

import exact
import torch
from torch import Tensor

SEEDS, UPDATES = [1, 2, 3], 100
WORLD = exact.World(prompts=["a"], beta=0)


def transformer_table(model: Any) -> Tensor:
    """Return the log-probabilities [364, T, V] of all that could stand at each place of each response."""
    return WORLD.vocabulary_logprobs(model)[0]


def train(
    loss_of: Callable,
    seed: int,
    rate: float = 3e-3,
    updates: int = UPDATES,
    anneal: bool = False,
    new_model: Callable = exact.new_model,
    table_of: Callable = transformer_table,
) -> list[Tensor]:
    """Minimise a loss, and return the policy's token log-probabilities [364, T] at each update. `rate` is Adam's."""
    torch.manual_seed(seed)
    policy, history = new_model(), []
    optimizer = torch.optim.Adam(policy.parameters())
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = rate * (1 - update / updates if anneal else 1)
        vocabulary = table_of(policy)  # [364, T, V]
        logprobs = vocabulary.gather(2, exact.IDS[..., None])[..., 0] * exact.MASK  # [364, T] of the tokens written
        history.append(logprobs.detach())
        optimizer.zero_grad()
        loss_of(logprobs, vocabulary, history).backward()
        optimizer.step()
    return history


def chances_of(logprobs: Tensor) -> Tensor:
    """Return each response's probability [364]."""
    return logprobs.detach().sum(1).exp()


def draw_rows(chances: Tensor, count: int = 64) -> Tensor:
    """Sample responses, as rows of the table."""
    return torch.multinomial(chances, count, replacement=True)
