"""Reward each turn of an episode apart. One score for the whole episode would praise or blame all its turns alike.

Write your own `reward_turn`, import this file before your call to `train`, and set `max_turns`. The reward functions
still score the whole episode. In PPO a turn is also credited with the rewards of later turns, through `gae`. In GRPO it
is not, so let the episode's score say what the turns achieve together.
"""

from collections.abc import Callable
from typing import Any

import torch

import grpo
import ppo
from ppo import Rollout


def reward_turn(text: str, turn: int, columns: dict) -> float:
    return float(text.strip() == columns["steps"][turn - 1])


def turn_rewards(run: Any, rollout: Rollout) -> torch.Tensor:
    """Return what each turn has earned [B, max_turns]. A turn that was never reached earns 0."""
    earned = torch.zeros(len(rollout), run.cfg.max_turns)
    for row, texts in enumerate(ppo.turn_texts(run, rollout)):
        for turn, text in enumerate(texts, 1):
            earned[row, turn - 1] = reward_turn(text, turn, rollout.examples[row].columns)
    return earned


def ppo_rewards(run: ppo.Run, rollout: Rollout, assign_rewards: Callable = ppo.assign_rewards) -> Rollout:
    """A turn's reward goes to the last token that the policy wrote in it."""
    rollout = assign_rewards(run, rollout)
    for turn, earned in enumerate(turn_rewards(run, rollout).T, 1):
        in_turn = rollout.mask & (rollout.token_turns == turn)
        rollout.rewards[range(len(rollout)), ppo.last_true(in_turn)] += earned * in_turn.any(1)
    return rollout


def grpo_rewards(run: grpo.Run, rollout: Rollout, assign_rewards: Callable = grpo.assign_rewards) -> Rollout:
    return assign_rewards(run, rollout).with_columns(earned=turn_rewards(run, rollout))


def grpo_advantages(cfg: grpo.Config, rollout: Rollout, estimate: Callable = grpo.estimate_advantages) -> Rollout:
    """A turn's reward, plus its episode's, is compared with those of the same turn in its group."""
    advantages = torch.zeros_like(rollout.logprobs)
    for turn, earned in enumerate(rollout.earned.T, 1):
        compared = estimate(cfg, rollout.with_columns(rewards=rollout.rewards + earned))
        advantages += compared.advantages[:, None] * (rollout.token_turns == turn)
    return rollout.with_columns(advantages=advantages)


ppo.assign_rewards = ppo_rewards
grpo.assign_rewards = grpo_rewards
grpo.estimate_advantages = grpo_advantages
