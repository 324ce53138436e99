"""Write the training loop yourself. `setup` takes the arguments of `train`, and writes no files.

Each stage returns a new `Rollout`, whose columns ppo.py lists below `Run`. In grpo.py, the prompts come from
`next_groups(run)`, and `replace_tied_groups(run, rollout, update)` after `score` does dynamic sampling.

Between these calls the policy is an ordinary transformers model, so you may save it or generate with it. On a Linux
CPU, `setup` tells the memory allocator to keep what Python frees, so your process will not shrink after training.
"""

import ppo

run = ppo.setup(ppo.Config(num_updates=3))
cfg = run.cfg
rollout, metrics = ppo.one_update(run, 1)  # all five stages
for update in 2, 3:  # or one stage at a time
    rollout = ppo.sample(run, ppo.next_prompts(run, cfg.batch_size), update)
    rollout = ppo.assign_rewards(run, ppo.score(run, rollout))
    stats = ppo.optimize(run, ppo.estimate_advantages(cfg, rollout), update)
    run.kl_coef = ppo.adapt_kl_coef(cfg, run.kl_coef, rollout.kl.sum(1).mean().item())
print(ppo.evaluate(run)["score"])
