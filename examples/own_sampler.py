"""Train on responses from a sampler of your own, such as an inference engine.

An engine rounds differently from the trainer, and may lag behind it. If rows carry `sampler_logprobs`, taken at the
sampling temperature, the metrics show the gap. --sampler_ratio_cap C then multiplies each token's policy loss, and no
other term, by min(pi_old / pi_sampler, C), where pi_old is the trainer's policy at the start of the update.

A row may have a `response_mask` too. Under --dynamic_sampling, the built-in sampler still draws the replacements.
"""

import grpo

run = grpo.setup(grpo.Config(sampler_ratio_cap=2.0))
examples = grpo.next_groups(run)  # Your sampler continues each one's `prompt_ids`.
rows = [{"response_ids": [7, 8], "sampler_logprobs": [-2.5, -0.7]} for example in examples]
rollout, metrics = grpo.one_update(run, 1, grpo.make_rollout(run, examples, rows))
