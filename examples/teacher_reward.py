"""On-policy distillation as RL: each token's advantage is log teacher - log pi.

On average that gives the gradient which minimal/distill.py computes exactly, but it needs the teacher's log-probability
only for the sampled token. The teacher is loaded as the reference model.
"""

import grpo
import ppo

models: dict = dict(model="distilbert/distilgpt2", reference_model="openai-community/gpt2")
cfg = grpo.Config(**models, kl_coef=0, response_length=14, loss_average="token", learning_rate=2e-5)
run = grpo.setup(cfg, [lambda prompts: [0] * len(prompts)], ppo.builtin_dataset())
before = grpo.evaluate(run)["kl"]
for update in range(1, 21):
    rollout = grpo.sample(run, grpo.next_groups(run), update)
    rewards = grpo.logprobs_under(run, run.reference, rollout) - rollout.logprobs
    grpo.optimize(run, rollout.with_columns(advantages=rewards.where(rollout.mask, 0)), update)
after = grpo.evaluate(run)["kl"]
print(f"The KL from the teacher went from {before:.1f} to {after:.1f}.")
