"""The sampler, stop tokens and masks."""

import pytest
import torch
from helpers import EOS, distance, draw_rollout, given, learn, prepare, start, weights
from hypothesis import given as for_all
from hypothesis import strategies as st

import grpo
import ppo
from rlhf_support.models.loading import decoder_prefix


def test_G4_generation_settings_do_not_leak_in(script, tiny):
    opinionated = tiny(top_k=1, min_length=8, repetition_penalty=1.3, forced_eos_token_id=0)
    plain, other = (draw_rollout(script, start(script, model)) for model in (tiny(), opinionated))
    assert torch.equal(plain.response_ids, other.response_ids)


def test_G4_draws_follow_the_probabilities():
    probs, n = torch.tensor([0.0, 0.5, 0.0, 0.2, 0.3, 0.0]), 1000
    tokens = ppo.draw(probs.expand(n, -1), torch.arange(1, n + 1) / n)
    assert (tokens.flatten().bincount(minlength=6) / n).tolist() == pytest.approx(probs.tolist(), abs=1.5 / n)
    assert set(tokens.flatten().tolist()) == {1, 3, 4}


def test_G4_tokens_come_from_the_tempered_model(script, tiny):
    run = start(script, tiny(), temperature=0.5, response_length=1, sample_batch_size=4000)
    example = run.train_set[3]
    shares = script.sample(run, [example] * 4000, 1).response_ids.flatten().bincount(minlength=32) / 4000
    expected = (run.policy(torch.tensor([example.prompt_ids])).logits[0, -1] / 0.5).softmax(-1)
    assert (shares - expected).abs().max() < 0.03


def test_P1_P4_the_first_ratio_is_1_and_the_first_kl_is_0(script, tiny, kind):
    run = start(script, tiny(kind), temperature=0.5, num_epochs=1, generate_past_stop=False, stop_token="eos")
    rollout = prepare(script, run, draw_rollout(script, run))
    assert rollout.kl.abs().max() < 1e-4
    assert script.optimize(run, rollout, 1)["ppo/policy/approxkl"] < 1e-10


def test_G6_samples_do_not_depend_on_chunks_or_stopping(script, tiny, kind):
    settings = dict(stop_token_id=9, response_length=16, batch_size=16, temperature=2)
    full = draw_rollout(script, start(script, tiny(kind), generate_past_stop=True, **settings))
    early = draw_rollout(script, start(script, tiny(kind), generate_past_stop=False, sample_batch_size=3, **settings))
    assert (full.sampled == 16).all() and early.sampled.sum() < full.sampled.sum()
    assert torch.equal(early.sampled, full.lengths)
    assert torch.equal(early.response_ids, full.response_ids * script.first_n(full.lengths, 16))
    assert len(full.response_ids.unique(dim=0)) == 16


@pytest.mark.parametrize("script, preset", [(ppo, "tldr2024"), (ppo, "trl"), (grpo, "grpo")])
def test_stopping_early_gives_the_same_weights(script, preset, tiny):
    moves = []
    for past in True, False:
        run = start(script, tiny("llama"), preset=preset, generate_past_stop=past, response_length=24)
        before = weights(run.policy)
        learn(script, run)
        moves.append(weights(run.policy) - before)
    assert distance(*moves) < 1e-3


def test_G2_eos_is_trained_when_it_is_also_the_padding(script, tiny):
    run = start(script, tiny(), preset="trl" if script is ppo else "grpo", response_length=4)
    rollout = given(script, run, [[7, EOS, 8]], [[5, 6, EOS, EOS]])
    assert rollout.mask.int().tolist() == [[1, 1, 1, 0]]
    assert rollout.prompt_mask.sum() == 3
    output = script.policy_forward(run, run.policy, rollout)
    output[0][0, 2].backward()
    assert run.policy.lm_head.weight.grad[EOS].abs().sum() > 0


@pytest.mark.parametrize(
    "generation, settings, response, length, stopped",
    [
        ({"eos_token_id": (1, 26)}, {"stop_token": "eos"}, [9, 26, 7, 7], 2, True),
        ({"eos_token_id": (1, 26)}, {"stop_token": "eos"}, [9, 9, EOS, 7], 3, True),
        ({}, {"stop_token_id": 0}, [9, 0, 7, 7], 2, True),
        ({}, {"stop_token_id": 7}, [EOS, 9, 7, 7], 3, True),
        ({}, {"stop_token_id": 7}, [EOS, 9, 9, 9], 4, False),
        ({}, {"stop_token": "w7"}, [9, 7, 9, 9], 2, True),
        ({}, {"stop_token": "eos"}, [9, 9], 2, False),
        ({}, {"stop_token": "none"}, [9, EOS, 5, 9], 4, False),
    ],
)
def test_stop_tokens(script, tiny, generation, settings, response, length, stopped):
    run = start(script, tiny(**generation), response_length=4, **settings)
    rollout = given(script, run, [[7]], [response])
    assert (rollout.lengths.item(), rollout.stopped.item()) == (length, stopped)


@pytest.mark.parametrize("settings, scores", [({"stop_token_id": 7}, [2, 1]), ({"stop_token": "none"}, [2, 2])])
def test_the_missing_stop_penalty_looks_for_the_stop_token(tiny, settings, scores):
    run = start(ppo, tiny(), [lambda completions: [2] * len(completions)], preset="trl", **settings)
    assert ppo.score(run, given(ppo, run, [[8]] * 2, [[9, 7], [9, EOS]])).scores.tolist() == scores


def test_barts_decoder_prefix_is_not_response(script, tiny):
    run = start(script, tiny("bart"), stop_token="eos", generate_past_stop=False)
    assert decoder_prefix(run.policy).tolist() == [EOS, 1]
    rollout = draw_rollout(script, run)
    assert rollout.lengths.max() == 8 and (rollout.response_ids[:, 0] > 1).any()


@pytest.fixture(scope="module")
def run(tiny):
    return start(ppo, tiny(), preset="tldr2024")


@for_all(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=8), min_size=1, max_size=5), st.integers(0, 7))
def test_masks_agree_with_a_search_of_each_row(run, responses, after):
    run.cfg.stop_after = after
    rollout = given(ppo, run, [[7]] * len(responses), responses)
    for i, ids in enumerate(responses):
        length = ids.index(EOS, after) + 1 if EOS in ids[after:] else len(ids)
        assert rollout.stopped[i] == (EOS in ids[after:])
        assert rollout.mask[i].tolist() == [t < length for t in range(8)]
        assert rollout.value_mask[i].tolist() == [t <= length for t in range(8)]
