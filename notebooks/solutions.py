"""Solutions to the notebooks' exercises. Try them first: each notebook checks your answer and gives a hint."""

import math
from typing import Any

import torch
from torch import Tensor

# ---- 1. Policy gradients ---------------------------------------------------------------------------------------------


def reinforce_loss(logprobs: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    # The sum included the padding after EOS, so the policy was trained on tokens that it never chose.
    return -((rewards - rewards.mean()) * (logprobs * mask).sum(1)).mean()


def returns_of(rewards: Tensor) -> Tensor:
    # Earlier rewards are fixed before the token is chosen. So they are a baseline, and leaving them out adds no bias.
    return rewards.flip(1).cumsum(1).flip(1)


def advantages_of(rewards: Tensor, values: Tensor, lam: float) -> Tensor:
    # The loop ran forwards, which credits a token with what happened before it was chosen.
    td_errors = rewards + torch.cat([values[1:], torch.zeros(1)]) - values
    advantages, carried = torch.zeros_like(rewards), torch.zeros(())
    for t in reversed(range(len(rewards))):
        advantages[t] = carried = td_errors[t] + lam * carried
    return advantages


# ---- 2. PPO ----------------------------------------------------------------------------------------------------------


def optimal_policy(reference: Tensor, rewards: Tensor, beta: float) -> Tensor:
    return (reference.log() + rewards / beta).softmax(0)


def updates_to_grow(start: float, end: float, clip_high: float) -> int:
    # Real runs are faster, since one step can jump past the clip.
    return math.ceil(math.log(end / start) / math.log(1 + clip_high))


# ---- 3. PPO on a real model ------------------------------------------------------------------------------------------


def token_rewards(scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, kl_coef: float) -> Tensor:
    rewards = -kl_coef * (logprobs - ref_logprobs)
    rewards[:, -1] += scores
    return rewards


def clipped_loss(ratio: Tensor, advantages: Tensor) -> Tensor:
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))


# ---- 4. The N details ------------------------------------------------------------------------------------------------


def positions(mask: Tensor) -> Tensor:
    return mask.cumsum(1) - mask


def whiten_masked(values: Tensor, mask: Tensor) -> Tensor:
    # The mean and deviation included the padding, so a batch's advantages depended on how short its rows were.
    real = values[mask]
    return (values - real.mean()) / real.std(correction=0) * mask


def first_adam_step(gradient: Tensor, rate: float, eps: float) -> Tensor:
    return -rate * gradient / (gradient.abs() + eps / math.sqrt(1 - 0.999))


# ---- 5. Reward models ------------------------------------------------------------------------------------------------


def pair_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    return -torch.nn.functional.logsigmoid(chosen - rejected)


def read_scores(outputs: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
    # Looking for the pad id also skipped the real EOS, the one token at which the model was trained to judge.
    return outputs[torch.arange(len(ids)), lengths - 1]


def gain_and_offset(outputs: Tensor) -> tuple[Tensor, Tensor]:
    # Doubling the gain is the same as halving beta. Unnormalised, beta would mean something else for each reward model.
    gain = 1 / outputs.std(correction=0)
    return gain, -gain * outputs.mean()


def best_accuracy(agreement: float) -> float:
    # Solve q^2 + (1 - q)^2 = agreement for q. A model that always gives the usual answer is right with probability q.
    return (1 + math.sqrt(2 * agreement - 1)) / 2


def split_by_prompt(rows: list[tuple], count: int) -> tuple[list[tuple], list[tuple]]:
    # Rows were held out one by one. A test pair's responses were then in training too, and could be learned by heart.
    held_out = list(dict.fromkeys(row[0] for row in rows))[:count]
    return [row for row in rows if row[0] not in held_out], [row for row in rows if row[0] in held_out]


# ---- 6. DPO and best-of-n --------------------------------------------------------------------------------------------


def pick_best(responses: Tensor, rewards: Tensor) -> Tensor:
    return responses[torch.arange(len(responses)), rewards.argmax(1)]


def dpo_pair_loss(chosen: Tensor, rejected: Tensor, ref_chosen: Tensor, ref_rejected: Tensor, beta: float) -> Tensor:
    # The reference was left out. The optimum is then exp(reward / beta) / Z, whatever the model knew before.
    return -torch.nn.functional.logsigmoid(beta * ((chosen - ref_chosen) - (rejected - ref_rejected)))


# ---- 7. GRPO and its variants ----------------------------------------------------------------------------------------


def group_advantages(rewards: Tensor) -> Tensor:
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)


def leave_one_out(rewards: Tensor) -> Tensor:
    # The others' sum was divided by G. There are G - 1 of them.
    return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)


def gspo_ratio(log_ratio: Tensor, mask: Tensor) -> Tensor:
    return ((log_ratio * mask).sum(1) / mask.sum(1)).exp()


def k3_gradient(logits: Tensor, ref_logits: Tensor) -> Tensor:
    # This is the gradient of next-token training on the reference's samples. So k3 in the loss imitates the reference.
    return logits.softmax(0) - ref_logits.softmax(0)


def tied_share(p: float, size: int) -> float:
    return p**size + (1 - p) ** size


# ---- 8. Reasoning ----------------------------------------------------------------------------------------------------


def mean_advantages(p: float) -> tuple[float, float]:
    # As p nears 1, thinking is hardly better than the mean, and few guesses are left to penalise.
    return (1 - p) / 2, -p / 2


def gain_from_thinking(limit: int, buffer: int) -> float:
    def penalty(length: int) -> float:
        return max(length - (limit - buffer), 0) / buffer

    return (1 - penalty(20)) - (0.5 - penalty(2))


def entropy_of_logits(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(-1)).sum(-1)


def pass_at_k(n: int, c: int, k: int) -> float:
    # The obvious estimate may pick the same wrong sample twice, so it is too low.
    return 1 - math.comb(n - c, k) / math.comb(n, k)


# ---- 9. Tools and distillation ---------------------------------------------------------------------------------------


def mask_of(turns: list[tuple[str, list[int]]]) -> list[bool]:
    return [writer == "policy" for writer, ids in turns for _ in ids]


def mean_policy_loss(losses: Tensor, real: Tensor, by_tool: Tensor) -> Tensor:
    # The tool's tokens were left out of the sum but not of the count, so a long reply shrank the gradient.
    return losses[real & ~by_tool].mean()


def sampler_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    return (logprobs - sampler_logprobs).exp().clamp(max=cap)


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    # Tokens that the student does not write have no weight here, so it may pick a few of the teacher's answers.
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    return (student.exp() * (student - teacher)).sum(-1)


# ---- 10. Your own task -----------------------------------------------------------------------------------------------


def word_limit(completions: list[str], limit: list[int | None], **kwargs: Any) -> list[float | None]:
    return [None if n is None else float(len(text.split()) <= n) for text, n in zip(completions, limit, strict=True)]


def names_the_day(completions: list[str], day: list[str], **kwargs: Any) -> list[float]:
    # Naming every day was rewarded in full. Give the reward only when the right day is the only one named.
    week = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
    return [float([d for d in week if d in text] == [right]) for text, right in zip(completions, day, strict=True)]
