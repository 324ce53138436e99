"""Best-of-n sampling: draw n responses to each prompt, and keep the one with the highest score."""

import ppo

run, n = ppo.setup(ppo.Config(eval_size=8)), 16
rollout = ppo.score(run, ppo.sample(run, [example for example in run.eval_set for _ in range(n)], key="best-of-n"))
winners = rollout.scores.nan_to_num(-float("inf")).view(-1, n).argmax(1)
best = rollout[[n * group + int(winner) for group, winner in enumerate(winners)]]
print(ppo.response_texts(run, best))
