"""What a reward model is given to read."""

import math

import pytest
import torch
import transformers as hf
from conftest import BODY, TEMPLATE, make_tokenizer
from helpers import (
    EOS,
    given,
    start,
)
from test_chats import NO_REASONING, TURNS, W7
from test_scoring import begin, raw_scores

import grpo
import rewards
from rlhf_support.data.templates import has_chats
from rlhf_support.scoring.reward_models import as_conversation, reward_model_scores


@pytest.mark.parametrize("ending, pad", [(" w31", None), ("", EOS)])
def test_a_chat_reward_model_reads_its_own_template(script, tiny, templated, ending, pad):
    folder = templated("{% for m in messages %}w20 {{ m.content }} <eos>" + ending + " {% endfor %}", "reward")
    model, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    model.config.pad_token_id = pad

    def ours():
        run = start(script, tiny("llama"), [(model, tokenizer)], dataset=[W7])
        rollout = given(script, run, [[7]], [[9, 10, EOS]]).with_columns(examples=run.train_set)
        return script.score(run, rollout).raw_scores.item()

    inputs = tokenizer.apply_chat_template([*W7, {"role": "assistant", "content": "w9 w10"}], return_tensors="pt")
    assert ours() == pytest.approx(model(**inputs).logits.item(), abs=1e-5)
    # One from rewards.py learned the prompt in its template, and then the response's own ids.
    model.config.score_offset, model.config.pad_token_id = 0.0, None
    learned = tokenizer.apply_chat_template(W7, add_generation_prompt=True)["input_ids"] + [9, 10, EOS]
    assert ours() == pytest.approx(model(torch.tensor([learned])).logits.item(), abs=1e-5)


def test_a_reward_model_must_see_the_reasoning_that_it_judges(tiny, templated):
    run = start(grpo, tiny("llama"), [templated(TURNS.replace("CONTENT", NO_REASONING), "reward")], [W7])
    run.tokenizer.add_tokens(["</think>"])
    (judge,) = run.rewards.values()
    assert as_conversation(run, judge, run.train_set[0], [9])
    with pytest.raises(grpo.InputError, match="leaves out the reasoning"):
        as_conversation(run, judge, run.train_set[0], run.tokenizer.encode("w8 </think> w9")[1:])


def test_another_tokenizer_does_not_read_the_policys_chat_template(script, tiny):
    run = begin(script, tiny("llama"), [tiny("bert")], dataset=["w7"], chat_template=True)
    example = run.train_set[0]
    (reward,) = run.rewards.values()
    plain = script.Example("w7", [7], [7], {})
    scores = reward_model_scores(run, reward, [example, plain], [[9], [9]])
    assert scores[0].item() == pytest.approx(scores[1].item())


def test_R1_a_reward_model_with_the_same_tokenizer_reads_ids_through_eos(script, tiny):
    scores = raw_scores(script, begin(script, tiny(), [tiny("reward")]), [[7, EOS, 8], [7]], [[9, EOS, 9], [10] * 8])
    model = hf.AutoModelForSequenceClassification.from_pretrained(tiny("reward"))
    expected = [model(torch.tensor([ids])).logits.item() for ids in ([7, EOS, 8, 9, EOS], [7] + [10] * 8)]
    assert scores[:, 0].tolist() == pytest.approx(expected, abs=1e-5)


def test_another_tokenizer_reads_text_and_the_label_goes_by_name(script, tiny):
    model = hf.AutoModelForSequenceClassification.from_pretrained(tiny("bert"))
    ids = hf.AutoTokenizer.from_pretrained(tiny("bert"))("w7 w9", return_tensors="pt")["input_ids"]
    positive, negative = model(ids).logits[0].tolist()
    for label, expected in ("positive", positive - negative), ("NEGATIVE", negative - positive):
        run = begin(script, tiny(), [tiny("bert")], reward_label=label)
        assert raw_scores(script, run)[0].item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(script.InputError, match="labels.*--reward_label"):
        begin(script, tiny(), [tiny("bert")], reward_label="joy")


def classifier_with_three_labels(tiny):
    config = hf.AutoConfig.from_pretrained(tiny("bert"), max_position_embeddings=6)
    config.id2label = {0: "negative", 1: "positive", 2: "neutral"}
    torch.manual_seed(0)
    return hf.AutoModelForSequenceClassification.from_config(config).eval(), hf.AutoTokenizer.from_pretrained(
        tiny("bert")
    )


@pytest.mark.parametrize("response, read", [([9], "w7 w9"), ([9, 10, 11, 12, 13], "w10 w11 w12 w13")])
def test_a_classifier_gives_its_log_odds_against_all_other_labels_on_the_end_of_the_text(script, tiny, response, read):
    model, tokenizer = classifier_with_three_labels(tiny)
    run = begin(script, tiny(), [(model, tokenizer)])
    p = model(**tokenizer(read, return_tensors="pt")).logits.softmax(1)[0, 1].item()
    score = script.score(run, given(script, run, [[7]], [response + [EOS]])).raw_scores.item()
    assert score == pytest.approx(math.log(p / (1 - p)), abs=1e-4)


@pytest.mark.parametrize("learned", ["w7", W7], ids=["text", "chat"])
@pytest.mark.parametrize("asked, flag", [("w7", False), ("w7", True), (W7, False)])
@pytest.mark.parametrize("append_eos", [True, False])
def test_a_reward_model_gets_the_ids_that_training_would_have_made(templated, learned, asked, flag, append_eos):
    policy = templated(TEMPLATE.replace("<eos>", "w31"), special=["w31"])
    base = templated("{% for m in messages %}w20 {{ m.content }} {% endfor %}w21", "gpt2")
    pair = {"prompt": learned, "chosen": "w9 w10", "rejected": "w8"}
    cfg = rewards.Config(model=base, append_eos=append_eos, preset="tldr2024", chat_template=False)
    trainer = rewards.setup(cfg, [pair])
    run = start(grpo, policy, [(trainer.model, trainer.tokenizer)], [asked], chat_template=flag)
    stop = 31 if has_chats(run) else EOS
    rollout = given(grpo, run, [[7]], [[9, 10, stop]]).with_columns(examples=run.train_set)

    (row,) = trainer.train_set
    expected = row.prompt + row.responses[0]
    if not has_chats(run) and learned == "w7":  # Plain text goes as the policy read it, with its tokenizer's BOS.
        expected = [1, *expected]
    assert grpo.score(run, rollout).scores.item() == pytest.approx(rewards.score(trainer, [expected]).item(), abs=1e-5)
    assert trainer.model.config.score_at_eos == append_eos


def test_roberta_is_given_no_more_than_fits(tiny):
    config = hf.RobertaConfig(**BODY | dict(max_position_embeddings=8, pad_token_id=1), num_labels=1)
    model, tokenizer = hf.RobertaForSequenceClassification(config).eval(), make_tokenizer("gpt2")
    run = start(grpo, tiny(), [(model, tokenizer)])
    score = grpo.score(run, given(grpo, run, [[7, 8]], [list(range(10, 18))])).scores.item()
    assert score == pytest.approx(model(torch.arange(12, 18)[None]).logits.item(), abs=1e-6)
