"""Pretrained models, downloaded by name. Run with: pytest -m real_models"""

import pytest
import torch
from helpers import draw_rollout, given, learn, prepare, read_pairs, start, weights

import grpo
import ppo
import rewards
from rlhf_support.models.forward_passes import predict
from rlhf_support.models.loading import load

pytestmark = pytest.mark.real_models
TEXTS = ["The council met on Monday and voted to rebuild the old bridge over the river.", "Rain fell all week."]


def test_G3_the_blogs_logits_and_logprobs():
    run = start(ppo, "openai-community/gpt2", dataset=TEXTS, temperature=1, response_length=4, normalize_scores=False)
    rollout = given(ppo, run, [[23073], [11, 11, 11]], [[11, 339, 561, 0]] * 2)
    inputs = ppo.model_inputs(run, run.policy, rollout, 4)
    assert inputs["position_ids"][0].tolist() == [0, 0, 0, 1, 2, 3]
    logits = predict(run.policy, inputs, rollout.mask)[0]
    assert logits[:4, 0].tolist() == pytest.approx([-35.2869, -111.3040, -111.5151, -122.6978], abs=1e-3)
    assert rollout.logprobs[0, :3].tolist() == pytest.approx([-3.3213, -4.9980, -3.8690], abs=1e-3)


@pytest.mark.parametrize("model", ["EleutherAI/pythia-70m", "google/flan-t5-small"])
def test_it_trains(script, model):
    run = start(script, model, dataset=TEXTS, num_updates=1, num_epochs=1, learning_rate=1e-5, batch_size=4)
    (stats,) = learn(script, run)
    assert stats["ppo/policy/approxkl"] < 1e-3 and 0 < stats["optim/grad_norm"] < 1e4
    assert not torch.equal(weights(run.policy), weights(run.reference))


def test_bart_gives_whole_responses():
    run = start(grpo, "facebook/bart-large-cnn", dataset=TEXTS[:1], kl_coef=0, batch_size=4, temperature=0.5)
    rollout = draw_rollout(grpo, run)
    assert rollout.lengths.tolist() == [8] * 4
    assert all(len(text.split()) >= 4 for text in grpo.response_texts(run, rollout))


def test_the_default_ppo_reward_reads_sentiment():
    run = ppo.setup(ppo.Config(normalize_scores=False))
    encode = run.tokenizer.encode
    responses = [encode(" a wonderful, moving story. Awful awful"), encode(" a dull, clumsy mess. Great great")]
    rollout = prepare(ppo, run, given(ppo, run, [encode("The movie was")] * 2, responses))
    assert rollout.scores[0] > 4 and rollout.scores[1] < -4


def test_the_default_grpo_task():
    run = grpo.setup(grpo.Config(kl_coef=0, batch_size=8))
    assert "What is" in run.tokenizer.decode(run.train_set[0].prompt_ids)
    rollout = prepare(grpo, run, draw_rollout(grpo, run))
    assert set(rollout.scores.tolist()) <= {0, 1}
    assert (grpo.logprobs_under(run, run.policy, rollout) - rollout.logprobs).abs().max() < 1e-3


def test_Nplus3_a_response_gets_its_leading_space_and_eos():
    tokenizer = load(rewards.transformers.AutoTokenizer, "distilbert/distilgpt2")
    for space, expected in (True, "It was good<|endoftext|>"), (False, "It wasgood<|endoftext|>"):
        (row,), _ = read_pairs(
            tokenizer, [{"prompt": "It was", "chosen": "good", "rejected": "bad"}], leading_space=space
        )
        prompt, responses = row.prompt, row.responses
        assert tokenizer.decode(prompt + responses[0]) == expected
