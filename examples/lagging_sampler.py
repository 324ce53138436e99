"""A sampler that lags the policy, as an inference engine may. It gets new weights at every fourth update.

Truncated importance sampling, which --sampler_ratio_cap turns on, corrects for the lag.
"""

import copy
from dataclasses import replace

import grpo

run = grpo.setup(grpo.Config(sampler_ratio_cap=2.0))
sampler = replace(run, policy=copy.deepcopy(run.policy))
gaps = []
for update in range(1, 9):
    if update % 4 == 1:
        sampler.policy.load_state_dict(run.policy.state_dict())
    _, metrics = grpo.one_update(run, update, grpo.sample(sampler, grpo.next_groups(run), update))
    gaps.append(metrics["sampler/logprob_gap"])
print("The mean gap between the two models' log-probabilities, at each update:", gaps)
