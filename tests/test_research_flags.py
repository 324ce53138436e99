"""Samples from another sampler, the entropy bonus, and evaluation by pass@k."""

import itertools
import math
from statistics import fmean, stdev

import pytest
import torch
from helpers import (
    PROMPTS,
    distance,
    draw_rollout,
    gradient,
    prepare,
    read_jsonl,
    small,
    start,
    toy_reward,
    weights,
)

import ppo
from rlhf_support.runs.metrics import pass_at_k, sampler_metrics
from rlhf_support.runs.sampler_check import stock_logits


def without_kl(script):
    return dict(kl_coef=0, max_grad_norm=0) | (dict(vf_coef=0, whiten_per_minibatch=False) if script is ppo else {})


def test_the_capped_ratio_multiplies_each_tokens_policy_loss(script, tiny):
    run = start(script, tiny(), sampler_ratio_cap=2.0, **without_kl(script))
    drawn = draw_rollout(script, run)
    ratios = torch.tensor([0.01, 0.5, 1.5, 40.0]).repeat(8, 2)
    # Whatever the rollout says of pi_old, the trainer takes its own pass.
    rollout = prepare(
        script, run, drawn.with_columns(sampler_logprobs=drawn.logprobs - ratios.log(), logprobs=0 * ratios)
    )
    ours, metrics = gradient(script, run, rollout), sampler_metrics(run, rollout)

    run.cfg.sampler_ratio_cap = 0
    weighted = rollout.with_columns(advantages=rollout.advantages.view(8, -1) * ratios.clamp(max=2))
    assert distance(ours, gradient(script, run, weighted)) < 1e-4 < 0.1 < distance(ours, gradient(script, run, rollout))
    real = ratios[rollout.mask]
    expected = [x.mean().item() for x in (real.log().abs(), real, (real > 2).float())]
    assert [metrics[f"sampler/{name}"] for name in ("logprob_gap", "ratio", "capped")] == pytest.approx(
        expected, rel=1e-4
    )


def test_a_users_samples_are_logged_so_that_they_replay(script, tiny, tmp_path, monkeypatch):
    generate = script.generate

    def engine(run, batch):
        rollout = generate(run, batch)
        return rollout.with_columns(logprobs=rollout.logprobs - batch.uniform) if run.cfg.sampler_ratio_cap else rollout

    monkeypatch.setattr(script, "generate", engine)
    settings = dict(sampler_ratio_cap=2.0) | (dict(normalize_scores=False) if script is ppo else {})
    first = script.train(small(script, tiny(), output_dir=str(tmp_path / "a"), **settings), [toy_reward], PROMPTS)
    cfg = small(script, tiny(), output_dir=str(tmp_path / "b"), replay=str(tmp_path / "a/samples.jsonl"), **settings)
    again, before = script.train(cfg, [toy_reward]), weights(first.reference)
    assert distance(weights(again.policy) - before, weights(first.policy) - before) < 1e-3
    assert 0.3 < read_jsonl(tmp_path / "b/metrics.jsonl")[0]["sampler/logprob_gap"] < 0.7


def test_the_entropy_bonus_is_the_gradient_of_the_exact_entropy(script, tiny):
    run = start(script, tiny(), entropy_coef=0.3, temperature=0.8, micro_batch_size=3, **without_kl(script))
    rollout = prepare(script, run, draw_rollout(script, run))
    ours = gradient(script, run, rollout.with_columns(advantages=0 * rollout.advantages))  # as in a tied group

    entropies = []
    for example, ids, mask in zip(rollout.examples, rollout.response_ids, rollout.mask, strict=True):
        logits = stock_logits(run.policy, torch.tensor(example.prompt_ids), ids)[mask]
        entropies.append(torch.distributions.Categorical(logits=logits / 0.8).entropy())
    expected = torch.autograd.grad(-0.3 * torch.cat(entropies).mean(), [*run.policy.parameters()])
    expected = torch.cat([part.flatten() for part in expected])
    assert distance(ours[: len(expected)], expected) < 1e-4


def test_an_impossible_token_adds_no_entropy(script):
    logits = torch.tensor([[0.0, 1.0, -math.inf]], requires_grad=True)
    value = script.entropy(logits.log_softmax(-1))
    value.backward()
    assert value.item() == pytest.approx(0.5822, abs=1e-4) and logits.grad.isfinite().all()


def test_at_0_the_entropy_is_never_computed(script, tiny, monkeypatch):
    monkeypatch.delattr(script, "entropy")
    assert script.one_update(start(script, tiny()), 1)[1]["optim/grad_norm"] > 0


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_is_unbiased(k):
    p, n = 0.3, 6
    mean = sum(math.comb(n, c) * p**c * (1 - p) ** (n - c) * pass_at_k(n, c, k) for c in range(n + 1))
    assert mean == pytest.approx(1 - (1 - p) ** k)


def test_an_evaluation_with_several_samples(script, tiny):
    table = [[1, 0, 0, 0, 0, 0], [0] * 6, [1, 1, 1, 0, 0, 1], [None] * 6, [0, 0, 1, 0, 1, 0]]
    seen = []

    def judge(prompts, completions):
        seen.extend(zip(prompts, completions, strict=True))
        return sum(table, [])

    def always(prompts):
        return [1] * len(prompts)

    plain = dict(normalize_scores=False, missing_stop="ignore") if script is ppo else {}
    run = start(script, tiny(), [judge, always], eval_samples=6, reward_weights=[1, 0], **plain)
    figures, scored = script.evaluate(run), [row for row in table if None not in row]
    assert [prompt for prompt, _ in seen[::6]] == [e.prompt for e in run.eval_set] and len(set(seen)) > 25
    for k in 1, 2, 4, 6:
        by_counting = fmean(fmean(map(any, itertools.combinations(row, k))) for row in scored)
        assert figures[f"pass@{k}"] == pytest.approx(by_counting)
    assert figures["score_error"] == pytest.approx(stdev(map(fmean, scored)) / 2)
    assert figures["samples"] == seen[::6]


def test_only_the_evaluation_is_greedy(script, tiny):
    run = start(script, tiny(), eval_greedy=True, stop_token="none")
    for prompt, text in script.evaluate(run)["samples"]:
        ids = run.tokenizer(prompt, return_tensors="pt").input_ids
        likeliest = run.policy.generate(ids, do_sample=False, max_new_tokens=8, eos_token_id=None, pad_token_id=2)
        assert text == run.tokenizer.decode(likeliest[0, ids.shape[1] :], skip_special_tokens=True)
    assert len(script.sample(run, run.train_set[:1] * 8, 1).response_ids.unique(dim=0)) == 8
    with pytest.raises(script.InputError, match="--eval_greedy or --eval_samples"):
        start(script, tiny(), eval_greedy=True, eval_samples=4)
