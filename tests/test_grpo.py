"""Groups, and the parts of each variant that the recorded weights do not show."""

import math

import pytest
import torch
from helpers import EOS, PROMPTS, draw_rollout, given, gradient, prepare, read_jsonl, small, start

import grpo


def advantages(*groups, **settings):
    rewards = torch.tensor([reward for group in groups for reward in group], dtype=torch.float32)
    cfg = grpo.Config(num_generations=len(groups[0]), **settings)
    return grpo.estimate_advantages(cfg, grpo.Rollout(rewards=rewards)).advantages.tolist()


def test_group_advantages_with_their_1e_4():
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.49970, -0.49990, -0.49990, -0.49990], abs=1e-5)
    assert advantages([1, math.nan, 0, 0]) == pytest.approx([1.15450, 0, -0.57725, -0.57725], abs=1e-5)


def test_other_baselines_and_scales():
    assert advantages([1, 0, 0, 0], preset="rloo") == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert advantages([1, math.nan, 0], preset="rloo") == pytest.approx([1, 0, -1])
    assert advantages([1, 0, 0, 0], preset="dr_grpo") == [0.75, -0.25, -0.25, -0.25]
    scale = float(torch.tensor([0.0, 1, 4, 6]).std()) + 1e-4
    assert advantages([0, 1], [4, 6], advantage_scale="batch") == pytest.approx([a / scale for a in (-0.5, 0.5, -1, 1)])


@pytest.mark.parametrize("preset", grpo.PRESETS)
def test_degenerate_groups(preset):
    groups = [0.1] * 3, [1e6 + 0.1] * 3, [math.nan] * 3, [5, math.nan, math.nan]
    assert advantages(*groups, preset=preset) == [0] * 12
    both = advantages([0, 1], [100, 101], preset=preset)
    assert both[:2] == both[2:]


@pytest.mark.parametrize("preset, low, high", [("gspo", 3e-4, 4e-4), ("dapo", 0.2, 0.28), ("rloo", 0.2, 0.2)])
def test_each_clip_range_is_on_its_own_side(preset, low, high):
    cfg = grpo.Config(preset=preset)
    ratio = torch.tensor([1 - 1.1 * low, 1 - 0.9 * low, 1 + 0.9 * high, 1 + 1.1 * high])
    _, clipped = grpo.policy_loss(ratio, torch.tensor([-1.0, -1, 1, 1]), cfg.clip_low, cfg.clip_high)
    assert clipped.tolist() == [True, False, False, True]


def test_ratio_levels():
    log_ratio, mask = torch.tensor([[2.0, 8, 1]]).log(), torch.tensor([[True, True, False]])
    for level, expected in ("token", [2, 8, 1]), ("sequence", [4]), ("product", [16]):
        assert grpo.importance_ratio(log_ratio, mask, level)[0].tolist() == pytest.approx(expected)


def test_the_length_ramp(tiny):
    run = start(grpo, tiny(), [lambda completions: [0] * 4], kl_coef=0, overlong_buffer=4)
    rollout = prepare(grpo, run, given(grpo, run, [[7]] * 4, [[9] * n + [EOS] for n in (0, 3, 5, 7)]))
    assert rollout.rewards.tolist() == [0, 0, -0.5, -1]
    assert start(grpo, tiny(), preset="dapo", response_length=50).cfg.overlong_buffer == 10


def test_one_step_gives_a_zero_loss_but_a_gradient(tiny):
    run = start(grpo, tiny(), kl_coef=0)
    assert run.reference is None
    rollout = prepare(grpo, run, draw_rollout(grpo, run))
    stats = grpo.optimize(run, rollout, 1)
    assert abs(stats["ppo/loss/policy"]) < 1e-5 and stats["ppo/policy/clipfrac"] == 0 and stats["optim/grad_norm"] > 0.1


@pytest.mark.parametrize("corrected", [False, True])
def test_the_gradient_of_the_kl_term(tiny, corrected):
    run = start(grpo, tiny(), [lambda completions: [0] * 4], kl_coef=1, max_grad_norm=0, kl_bias_correction=corrected)
    run.reference.lm_head.weight.data.mul_(0.5)
    rollout = prepare(grpo, run, given(grpo, run, [[7]] * 4, [[9], [10], [11], [12]]))
    ours = gradient(grpo, run, rollout)
    logprobs, reference = (
        m(torch.tensor([[7]])).logits[0, 0].log_softmax(0)[9:13] for m in (run.policy, run.reference)
    )
    gap = (logprobs - reference).detach()
    parts = torch.autograd.grad(
        ((gap if corrected else 1 - (-gap).exp()) * logprobs).mean(), [*run.policy.parameters()]
    )
    assert torch.allclose(ours, torch.cat([part.flatten() for part in parts]), atol=1e-5)


def test_dynamic_sampling_fills_the_batch_with_untied_groups(tiny):
    rounds = iter([[1, 1, 1, 1, 0, 1, 0, 0], [0] * 8, [0, 0, 0, 0, 1, 1, 0, 0]])
    run = start(grpo, tiny(), [lambda completions: next(rounds)], preset="dapo", max_sampling_rounds=9)
    rollout = grpo.replace_tied_groups(run, grpo.score(run, draw_rollout(grpo, run)), 1)
    assert rollout.scores.tolist() == [0, 1, 0, 0, 1, 1, 0, 0]
    assert run.prompts_drawn == 6
    assert rollout.examples[0] is rollout.examples[3] is not rollout.examples[4]
    assert gradient(grpo, run, prepare(grpo, start(grpo, tiny()), rollout)).isfinite().all()


def test_a_hopeless_task_ends_and_is_explained(tiny, tmp_path, capsys):
    cfg = small(grpo, tiny(), preset="dapo", output_dir=str(tmp_path))
    cfg.mask_truncated = False
    run = grpo.train(cfg, [lambda completions: [0] * len(completions)], PROMPTS)
    assert run.prompts_drawn == 2 * 3 * 2
    assert capsys.readouterr().out.count("only zero-variance groups") == 1
    assert [row["grpo/tied_groups"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [1, 1]


def test_no_built_in_sum_appears_twice_even_reversed():
    rows = grpo.builtin_dataset()
    sums = [sorted(map(int, row["prompt"][0]["content"][8:-1].split(" + "))) for row in rows]
    assert len(set(map(tuple, sums))) == len(rows) == 465
    assert [str(sum(pair)) for pair in sums] == [row["solution"] for row in rows]


def test_each_round_of_dynamic_sampling_has_its_own_random_numbers(tiny):
    rounds = []

    def tied(completion_ids):
        rounds.append(completion_ids)
        return [0] * len(completion_ids)

    run = start(grpo, tiny(), [tied], ["w7"], preset="dapo", max_sampling_rounds=3)
    grpo.replace_tied_groups(run, grpo.score(run, draw_rollout(grpo, run)), 1)
    assert len(set(map(str, rounds))) == len(rounds) == 3
