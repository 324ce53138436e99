"""Train a reward model on comparisons, and then a policy against it, with the full scripts."""

import ppo
import rewards

pairs = [{"prompt": f"Day {n} was", "chosen": "a joy.", "rejected": "a waste of time."} for n in range(40)]
rewards.train(rewards.Config(output_dir="runs/joy"), dataset=pairs)
ppo.train(ppo.Config(num_updates=3, response_length=8), reward_funcs=["runs/joy"], dataset=pairs)
