"""Train a short script in the world of notebooks/exact.py, and measure how near it ends to where it should.

That world has 364 possible responses, so the policy at which an algorithm comes to rest can be computed.
"""

from typing import Any
from unittest.mock import patch

import exact
import torch
import transformers
from torch import Tensor

PASS_MARK = 0.9  # Sampling is noisy and the run is short, so a right script stops a little short of 1.
BETA, GROUP, PROMPTS = 0.2, 8, ["a", "b c"]
SHARED = {"num_updates": 100, "response_length": exact.T, "temperature": 1.0, "kl_coef": BETA}
PPO = {"batch_size": 192, "learning_rate": 4e-3, "stop_token_id": exact.EOS, "stop_after": 0}
# These details of PPO would change its objective, and so its optimum.
PPO |= {"kl_target": 0.0, "generate_past_stop": False, "normalize_scores": False, "whiten_rewards": False}
GRPO = {"batch_size": 256, "learning_rate": 2e-3, "num_generations": GROUP}
SETTINGS = {"ppo": SHARED | PPO, "grpo": SHARED | GRPO}


def ppo_target() -> tuple[exact.World, Tensor]:
    """Return the world as PPO sees it, and the log-probabilities [X, Y] that maximise score - beta * KL there."""
    world = exact.World(beta=BETA, prompts=PROMPTS)
    world.rewards[:, ~(exact.IDS == exact.EOS).any(1)] = -1  # The script's score for a response that never stops.
    return world, world.optimum()


def expected_advantages(success: Tensor) -> tuple[Tensor, Tensor]:
    """Return GRPO's mean advantage [X] for a right response and for a wrong one, given each prompt's success rate."""
    others = torch.arange(GROUP, dtype=torch.float64)  # how many of the rest of the group are right
    chances = torch.distributions.Binomial(GROUP - 1, success[:, None]).log_prob(others).exp()

    def advantage(score: int) -> Tensor:
        mean = (others + score) / GROUP
        deviation = (mean * (1 - mean) * GROUP / (GROUP - 1)).sqrt()
        return chances @ ((score - mean) / (deviation + 1e-4))

    return advantage(1), advantage(0)


def grpo_target(steps: int = 300) -> tuple[exact.World, Tensor]:
    """Return the world, and the log-probabilities [X, Y] at which GRPO's expected gradient is zero.

    That is not the optimum of score - beta * KL, because GRPO rescales its advantages, averages over a response's
    tokens, and has k3 in its loss. We find it by following the exact expected gradient, on a table of logits.
    """
    world = exact.World(beta=BETA, prompts=PROMPTS)
    shape = len(world.prompts), int(exact.PREFIX.max()) + 1, len(exact.WORDS)
    logits = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([logits], betas=(0.8, 0.9), eps=1e-12)
    for step in range(steps):
        logprobs = logits.log_softmax(-1)[:, exact.PREFIX, exact.IDS] * exact.MASK  # [X, Y, T]
        chances = logprobs.detach().sum(-1).exp()  # [X, Y]
        right, wrong = expected_advantages((chances * world.rewards).sum(1))
        advantages = torch.where(world.rewards == 1, right[:, None], wrong[:, None])
        log_ratio = logprobs - world.ref_token_logprobs
        losses = -advantages[..., None] * logprobs + BETA * (log_ratio + torch.expm1(-log_ratio))
        optimizer.zero_grad()
        (chances * losses.sum(-1) / exact.LENGTHS).sum().backward()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / steps)
        optimizer.step()
    return world, logprobs.detach().sum(-1)


def reward(prompts: list[str], completions: list[str], _ids: list[list[int]]) -> list[float]:
    """Return the world's reward. A script may keep the space between a prompt and its response, so we drop it."""
    return exact.repeats_prompt(prompts, [completion.lstrip() for completion in completions])


def train(script: Any, name: str, seed: int = 1) -> Any:
    """Run the script's own `train` and `sample` on the world's model, prompts and reward. Return the policy."""
    tokenizer, policy, reference = exact.new_tokenizer(), exact.new_model(), exact.new_model().requires_grad_(False)
    tokenizer.chat_template = "{{ messages[0].content }}"
    transformers.set_seed(seed)
    with patch.multiple(script, PROMPTS=PROMPTS, reward=reward):
        script.train(script.Config(**SETTINGS[name]), policy, reference, tokenizer)
    return policy


def compare(policy: Any, name: str) -> tuple[float, dict[str, float], dict[str, float]]:
    """Return the gap closed, 1 - KL(policy, target) / KL(reference, target), and both policies' exact metrics."""
    world, target = ppo_target() if name == "ppo" else grpo_target()
    ours = world.logprobs(policy).detach()
    left, at_first = (world.expect(logprobs, logprobs - target).mean() for logprobs in (ours, world.reference))
    gap_closed = float(1 - left / at_first) if ours.isfinite().all() else float("nan")
    return gap_closed, world.measure(ours), world.measure(target)
