"""PPO's formulas, against published values and slow, literal versions."""

import copy
import math

import pytest
import torch
from helpers import EOS, FULL_STOP, distance, draw_rollout, given, gradient, prepare, start, weights

import ppo
from rlhf_support.scoring.total_score import call_rewards


def test_P9_whitening_table():
    values, mask = torch.linspace(1.2, 2.0, 9).view(3, 3), torch.ones(3, 3, dtype=torch.bool)
    table = [0.0508, 0.4381, 0.8254, 1.2127, 1.6000, 1.9873, 2.3746, 2.7619, 3.1492]
    assert ppo.whiten(values, mask, keep_mean=True).flatten().tolist() == pytest.approx(table, abs=1e-4)
    ends = ppo.whiten(values, mask, ddof=1, keep_mean=True).flatten()[[0, -1]]
    assert ends.tolist() == pytest.approx([0.1394, 3.0606], abs=1e-4)


@pytest.mark.parametrize("ddof", [0, 1])
def test_P9_whitening_one_token_is_finite(ddof):
    assert ppo.whiten(torch.tensor([[3.0, math.inf]]), torch.tensor([[True, False]]), ddof).tolist() == [[0, 0]]


@pytest.mark.parametrize("kl, expected", [(9, 0.151536), (0, 0.148464), (6, 0.15), (6.6, 0.150768)])
def test_P11_controller_step(kl, expected):
    assert ppo.adapt_kl_coef(ppo.Config(batch_size=512), 0.15, kl) == pytest.approx(expected)
    assert ppo.adapt_kl_coef(ppo.Config(kl_target=0), 0.15, kl) == 0.15


def test_P8_estimators_average_to_the_kl():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    k1, k3 = (ppo.estimate_kl((policy / reference).log(), name) for name in ("k1", "k3"))
    assert policy @ k3 == pytest.approx(float(policy @ k1), abs=1e-6)
    assert k1.min() < 0 < k3.min()


def test_P6_gae_is_a_discounted_sum_of_surprises():
    rewards, values = torch.tensor([[1.0, -2, 3]]), torch.tensor([[0.5, 1, -1]])
    d = [1 + 0.9 * 1 - 0.5, -2 + 0.9 * -1 - 1, 3 + 1]
    expected = [d[0] + 0.45 * d[1] + 0.45**2 * d[2], d[1] + 0.45 * d[2], d[2]]
    assert ppo.gae(rewards, values, gamma=0.9, lam=0.5)[0].tolist() == pytest.approx(expected)


def test_P10_clipping_stops_only_moves_that_went_the_right_way():
    log_ratio = torch.tensor([1.5, 0.5, 1.5, 0.5]).log().requires_grad_()
    losses, clipped = ppo.policy_loss(log_ratio, torch.tensor([1.0, 1, -1, -1]), 0.2)
    losses.sum().backward()
    assert clipped.tolist() == [True, False, False, True]
    assert log_ratio.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0])


@pytest.mark.parametrize(
    "text, start_id, end_id, expected",
    [
        ([7, 5, 8, 5, 9, 5], 5, 5, [8, 5]),
        ([7, 8], 5, None, []),
        ([7, 5], 5, None, [7, 5]),
        ([7, 8, 9, 5], None, 5, []),
        ([7, 8, 9, 5], None, None, [7, 8, 9]),
    ],
)
def test_P3_query_selection(text, start_id, end_id, expected):
    cfg = ppo.Config(prompt_start_token=start_id and str(start_id), prompt_end_token=end_id and str(end_id))
    assert ppo.select_query(cfg, int, text, 3) == expected


def test_Nplus12_masks_and_slot(tiny):
    run = start(ppo, tiny(), preset="tldr2024", response_length=5)
    rollout = given(ppo, run, [[7]] * 3, [[7, 8, EOS, 9, 9], [7, 7, 7, 7, EOS], [7] * 5])
    assert rollout.mask.int().tolist() == [[1, 1, 1, 0, 0], [1] * 5, [1] * 5]
    assert rollout.value_mask.int().tolist() == [[1, 1, 1, 1, 0], [1] * 5, [1] * 5]
    assert rollout.slots.tolist() == [3, 4, 4]


def test_P5_only_the_scored_text_is_cut(tiny):
    def length(completion_ids):
        return [len(ids) for ids in completion_ids]

    run = start(ppo, tiny(), [length], response_length=5, stop_after=2, normalize_scores=False)
    responses = [[FULL_STOP, 7, FULL_STOP, 7, FULL_STOP], [7, FULL_STOP, 7, EOS, 7]]
    rollout = prepare(ppo, run, given(ppo, run, [[7]] * 2, responses))
    assert rollout.mask.all()
    assert rollout.rewards.tolist() == [[0, 0, 0, 0, 3], [0, 0, 0, 0, -1]]


def test_P2_value_t_does_not_see_token_t(tiny, kind):
    for critic in "shared", "policy":
        run = start(ppo, tiny(kind), critic=critic, zero_value_head=False, response_length=4, normalize_scores=False)
        values = ppo.critic_forward(run, given(ppo, run, [[7, 8]] * 2, [[9, 10, 11, 12], [9, 20, 11, 12]]))
        assert torch.allclose(values[0, :2], values[1, :2], atol=1e-6)
        assert abs(values[0, 2] - values[1, 2]) > 1e-4


@pytest.mark.parametrize("normalize", [False, True])
def test_Nplus22_a_copied_critic_starts_at_the_score(tiny, normalize):
    run = start(ppo, tiny(), [tiny("reward")], preset="trl", normalize_scores=normalize, reward_weights=[2.0])
    rollout = prepare(ppo, run, given(ppo, run, [[7], [8, 9, 10]], [[11, 12, EOS], [EOS]]))
    assert torch.allclose(rollout.values[[0, 1], rollout.slots], rollout.scores, atol=1e-5)


def test_R3_scores_are_normalised(tiny):
    run = start(ppo, tiny(), normalize_samples=64)
    rollout = ppo.sample(run, ppo.next_prompts(run, 64), "normalize")
    scores = run.score_gain * call_rewards(run, rollout, rollout.sampled).scores + run.score_bias
    assert (float(scores.mean()), float(scores.std(correction=0))) == pytest.approx((0, 1), abs=1e-5)
    constant = start(ppo, tiny(), [lambda completions: [0.1] * len(completions)], normalize_samples=21)
    assert (constant.score_gain, constant.score_bias) == pytest.approx((1, -0.1))


@pytest.mark.parametrize("adam, eps", [("tensorflow", 3.1623e-4), ("pytorch", 1e-5)])
def test_Adam_first_step(tiny, adam, eps):
    run = start(ppo, tiny(), adam=adam)
    bias = run.value_head.bias
    for weight in run.optimizer.param_groups[0]["params"]:
        weight.grad = torch.full_like(weight, 1e-4)
    ppo.optimizer_step(run, 1)
    assert bias.item() == pytest.approx(-1e-3 * 1e-4 / (1e-4 + eps), rel=1e-4)


def literal_loss(cfg, policy, critic, head, rollout, old):
    """The loss written from the formulas, a row and a token at a time, sharing no code with ppo.py."""
    rows, T = [], cfg.response_length
    for example, ids, score in zip(rollout.examples, rollout.response_ids.tolist(), rollout.scores, strict=True):
        text, at = torch.tensor([example.prompt_ids + ids]), slice(len(example.prompt_ids) - 1, -1)
        logprob = (policy(text).logits[0, at] / cfg.temperature).log_softmax(-1)[range(T), ids]
        ref = (old(text).logits[0, at] / cfg.temperature).log_softmax(-1)[range(T), ids]
        value = head((critic or policy.base_model)(text).last_hidden_state[0, at])[:, 0]
        n = T if cfg.preset == "openai2019" or EOS not in ids else ids.index(EOS) + 1
        reward = torch.cat([-cfg.kl_coef * (logprob - ref).detach()[:n], torch.zeros(min(1, T - n))])
        reward[-1] += score
        rows.append([logprob[:n], value[: len(reward)], reward])
    if cfg.whiten_rewards:
        every = torch.cat([reward for _, _, reward in rows])
        rows = [(p, v, (r - every.mean()) / (every.var(correction=0) + 1e-8).sqrt() + every.mean()) for p, v, r in rows]
    advantages, errors = [], []
    for logprob, value, reward in rows:
        v = [*value.tolist(), 0]
        delta = [reward[t] + v[t + 1] - v[t] for t in range(len(reward))]
        advantage = torch.stack([sum(0.95**k * d for k, d in enumerate(delta[t:])) for t in range(len(delta))])
        advantages.append(advantage[: len(logprob)])
        errors.append(value - (advantage + value.detach()))
    a, logprobs = torch.cat(advantages), torch.cat([row[0] for row in rows])
    a = (a - a.mean()) / (a.var(correction=int(cfg.preset == "trl")) + 1e-8).sqrt()
    return -(a * logprobs).mean() + 0.1 * 0.5 * torch.cat(errors).square().mean()


@pytest.mark.parametrize("preset, minibatches", [("openai2019", 1), ("openai2019", 2), ("tldr2024", 1), ("trl", 1)])
def test_the_gradient_is_the_one_in_the_formulas(tiny, preset, minibatches):
    """Covers what no recording shows: tldr2024, minibatches, vf_coef and the variance's n - 1."""
    settings = dict(preset=preset, num_mini_batches=minibatches, zero_value_head=False, response_length=12, seed=3)
    run = start(ppo, tiny(), micro_batch_size=3, **settings)
    old = copy.deepcopy(run.policy)
    run.policy.lm_head.weight.data.mul_(1.1)  # so that the KL is not 0
    old.lm_head.forward = run.reference.lm_head.forward
    rollout = prepare(ppo, run, draw_rollout(ppo, run))
    assert 0 < rollout.stopped.sum() < 8
    ours = gradient(ppo, run, rollout)

    first = torch.from_numpy(ppo.random_for(3, "epoch", 1, 0).permutation(8))[: 8 // minibatches]
    literal_loss(run.cfg, run.policy, run.critic, run.value_head, rollout[first], old).backward()
    expected = torch.cat([weight.grad.flatten() for weight in run.optimizer.param_groups[0]["params"]])
    assert distance(ours, expected) < 1e-4


def test_P7_each_minibatch_of_each_epoch_is_a_step(script, tiny):
    run = start(script, tiny(), num_epochs=3, num_mini_batches=2)
    script.optimize(run, prepare(script, run, draw_rollout(script, run)), 1)
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {6}


def test_accumulation_does_not_change_the_gradient(script, tiny):
    for preset in script.PRESETS:
        gradients = []
        for size in 4, 3, 2, 1:
            run = start(script, tiny(), preset=preset, batch_size=4, response_length=9, micro_batch_size=size)
            rollout = given(script, run, [[7, 8]] * 4, [[EOS], [9], [9] * 8 + [EOS], [10] * 8 + [EOS]])
            gradients.append(gradient(script, run, prepare(script, run, rollout)))
        assert max(distance(other, gradients[0]) for other in gradients[1:]) < 1e-5


def test_overflow_at_a_masked_slot_has_no_effect_and_at_a_real_one_skips_the_step(script, tiny, capsys):
    run = start(script, tiny(), batch_size=4, num_epochs=1)
    rollout = prepare(script, run, given(script, run, [[7]] * 4, [[EOS], [9, EOS], [9] * 8, [10] * 8]))
    expected = gradient(script, run, rollout)
    masked = rollout.with_columns(logprobs=rollout.logprobs.where(rollout.mask, -100))
    assert torch.equal(gradient(script, run, masked), expected)

    before = weights(run.policy)
    script.optimize(run, rollout.with_columns(logprobs=rollout.logprobs - 100), 1)
    assert torch.equal(weights(run.policy), before)
    assert "not finite" in capsys.readouterr().out
