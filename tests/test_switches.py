"""No dead flags: every switch of the algorithm changes the trained weights."""

import math
from dataclasses import fields

import pytest
from helpers import PROMPTS, distance, small, toy_reward, weights

import grpo
import ppo
from rlhf_support.settings import FREE_SETTINGS

# Each entry is a change, and the other settings under which it can act.
PPO = [
    *[(change, {}) for change in [
        {"preset": "trl"}, {"temperature": 1.0}, {"stop_token": "none"}, {"stop_token_id": 9}, {"stop_after": 10},
        {"generate_past_stop": False}, {"train_past_stop": False}, {"temperature_in_logprobs": False},
        {"position_ids": False}, {"dropout": True}, {"score_past_stop": True}, {"missing_stop": "subtract"},
        {"missing_stop": "ignore"}, {"missing_stop_penalty": 3}, {"normalize_scores": False},
        {"normalize_samples": 16}, {"kl_coef": 0}, {"kl_estimator": "k3"}, {"score_slot": "after_stop"},
        {"critic": "policy"}, {"zero_value_head": False}, {"gamma": 0.9}, {"lam": 0.5}, {"whiten_rewards": False},
        {"whiten_advantages": False}, {"num_epochs": 1}, {"num_mini_batches": 2},
        {"cliprange": math.inf}, {"cliprange_value": 0.001}, {"vf_coef": 1}, {"anneal_lr": False},
        {"adam": "pytorch"}, {"adam_eps": 1e-3}, {"weight_decay": 0.1}, {"max_grad_norm": 0.1}, {"seed": 2},
        {"prompt_prefix": "w9"}, {"prompt_suffix": "w9"}, {"prompt_start_token": "w7"}, {"prompt_end_token": "w7"},
    ]],
    ({"kl_target": 0}, {"kl_horizon": 4}),
    ({"kl_horizon": 4}, {}),
    ({"whiten_ddof": 1}, {"batch_size": 2, "adam_eps": 0.1}),  # It is a rescaling, which Adam mostly cancels.
    ({"whiten_per_minibatch": False}, {"num_mini_batches": 2}),
    ({"score_bare_prompt": False}, {"prompt_suffix": "w9", "reward": "reward"}),
    ({"critic": "policy"}, {"preset": "trl", "reward": "reward"}),
    ({"train_critic_bias": True}, {"preset": "trl", "reward": "reward", "learning_rate": 3e-2}),
    ({"score_slot": "last_token"}, {"preset": "tldr2024"}),
]  # fmt: skip
GRPO = [
    *[(change, {}) for change in [
        {"preset": "rloo"}, {"num_generations": 2}, {"temperature": 0.7}, {"stop_token": "none"}, {"stop_token_id": 9},
        {"stop_after": 6}, {"kl_coef": 0}, {"kl_in": "reward"}, {"overlong_buffer": 4}, {"mask_truncated": True},
        {"advantage_scale": "batch"}, {"advantage_scale": "none"}, {"num_epochs": 1},
        {"num_mini_batches": 2}, {"loss_average": "token"}, {"loss_average": "constant"}, {"ratio_level": "sequence"},
        {"ratio_level": "product"}, {"clip_low": 0.01}, {"clip_high": 0.01}, {"cispo_cap": 5}, {"anneal_lr": True},
        {"adam_eps": 1e-3}, {"weight_decay": 0.1}, {"max_grad_norm": 0}, {"seed": 2}, {"prompt_prefix": "w9"},
        {"prompt_suffix": "w9"}, {"kl_bias_correction": True},
    ]],
    ({"baseline": "leave_one_out"}, {"advantage_scale": "none"}),
    ({"score_bare_prompt": True}, {"prompt_suffix": "w9", "reward": "reward"}),
    ({"baseline": "none"}, {"advantage_scale": "none"}),
    ({"dynamic_sampling": True}, {"reward": "rare"}),
    ({"max_sampling_rounds": 1}, {"reward": "rare", "dynamic_sampling": True}),
]  # fmt: skip
NOT_SWITCHES = """model dataset dataset_config dataset_split prompt_column solution_column chat_template
    max_prompt_length num_updates batch_size response_length reward_funcs reward_weights reward_label learning_rate bf16
    eval_size replay reference_model eval_dataset eval_split chat_template_kwargs chat_template_date reward_messages
    reward_pair environment max_turns stop_text sampler_ratio_cap entropy_coef eval_samples eval_greedy
   """  # These have tests of their own.


def rare(completion_ids):
    return [float(ids[0] % 8 == 1) for ids in completion_ids]


@pytest.mark.parametrize("script, change, base", [(ppo, *row) for row in PPO] + [(grpo, *row) for row in GRPO], ids=str)
def test_the_switch_changes_the_weights(script, change, base, tiny, tmp_path, memo={}):  # noqa: B006
    def trained(name, reward=None, **settings):
        key = script, reward, str(settings)
        if key not in memo:
            common = dict(output_dir=str(tmp_path / name), eval_every=0, num_epochs=3, response_length=12)
            cfg = small(script, tiny(), **common | dict(batch_size=16, learning_rate=3e-3) | settings)
            function = {None: toy_reward, "rare": rare}.get(reward) or tiny(reward)
            memo[key] = weights(script.train(cfg, [function], PROMPTS).policy)
        return memo[key]

    initial = trained("initial", learning_rate=0)
    assert distance(trained("changed", **base | change) - initial, trained("base", **base) - initial) > 1e-3


@pytest.mark.parametrize("script, rows", [(ppo, PPO), (grpo, GRPO)])
def test_every_switch_is_listed(script, rows):
    listed = {name for change, _ in rows for name in change} | {"generate_past_stop"}  # See test_sampling.py.
    others = NOT_SWITCHES.split() + FREE_SETTINGS
    assert {spec.name for spec in fields(script.Config)} - listed == set(others)
