"""The short scripts reach the originals' weights, agree with the full scripts, and run as lone copies."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields

import exact
import pytest
import torch
import transformers
from helpers import PROMPTS, ROOT, flags, toy_reward, weights
from replay import CASES, PRESETS, TOLERANCE, load_script, replay, short_config, weight_error

import grpo
import ppo

FULL = {"ppo": ppo, "grpo": grpo}
SHORT = {name: load_script(ROOT / f"minimal/{name}.py") for name in FULL}
RECORDING = {"ppo": CASES / "openai2019", "grpo": CASES / "grpo"}
each_script = pytest.mark.parametrize("name", FULL)


@pytest.mark.parametrize("name, case", [("ppo", "openai2019"), ("ppo", "minibatches2019"), ("grpo", "grpo")])
def test_weights_match_the_original(name, case):
    assert weight_error(replay(SHORT[name], CASES / case), CASES / case) < TOLERANCE


@pytest.mark.parametrize(
    "name, setting, named",
    [
        ("ppo", {"critic": "policy"}, "critic"),
        ("ppo", {"kl_estimator": "k3"}, "kl_estimator"),
        ("grpo", {"preset": "dr_grpo"}, "loss_average"),
    ],
)
def test_a_recording_that_needs_a_missing_flag_is_refused(name, setting, named):
    with pytest.raises(ValueError, match=named):
        short_config(SHORT[name], FULL[name], setting)


def test_a_recording_may_spell_out_what_the_script_does_anyway():
    assert short_config(SHORT["ppo"], ppo, {"whiten_ddof": 0, "critic": "shared", "lam": 0.5}).lam == 0.5


@each_script
def test_defaults_of_the_algorithm_are_those_of_the_full_script(name):
    sizes = {"device", "num_updates", "batch_size", "max_prompt_length", "response_length", "learning_rate"}
    sizes.add("reward_funcs")  # The short PPO's own reward is a function in the file.
    short, full = vars(SHORT[name].Config()), vars(FULL[name].Config(preset=PRESETS[name]))
    sizes.add("stop_after")  # The full script sets that when it knows the length.
    assert {key: short[key] for key in short.keys() - sizes} == {key: full[key] for key in short.keys() - sizes}


# Each flag takes both values in turn, so that the test holds whichever of them a recording has.
VALUES = {
    "ppo": {
        "generate_past_stop": (True, False),
        "temperature_in_logprobs": (True, False),
        "normalize_scores": (True, False),
        "whiten_rewards": (True, False),
        "adam": ("tensorflow", "pytorch"),
        "num_epochs": (2, 3),
        "num_mini_batches": (2, 4),
        "seed": (2, 3),
        "temperature": (0.5, 1.3),
        "stop_token_id": (5, 32),
        "stop_after": (0, 5),
        "kl_coef": (0.1, 1.0),
        "kl_target": (0.0, 0.1),
        "kl_horizon": (8, 1000),
        "gamma": (1.0, 0.8),
        "lam": (1.0, 0.5),
        "learning_rate": (1e-3, 2e-3),
        "cliprange": (0.05, 0.3),
        "cliprange_value": (0.001, 0.3),
        "vf_coef": (0.0, 1.0),
        "position_ids": (True, False),
        "zero_value_head": (True, False),
        "anneal_lr": (True, False),
        "whiten_advantages": (True, False),
        "whiten_ddof": (0, 1),
        "score_past_stop": (True, False),
        "train_past_stop": (True, False),
        "missing_stop": ("subtract", "ignore"),
        "stop_token": ("eos", "none"),
    },
    "grpo": {
        "num_generations": (2, 4),
        "num_epochs": (1, 3),
        "num_mini_batches": (2, 4),
        "seed": (2, 3),
        "temperature": (0.5, 1.3),
        "kl_coef": (0.0, 0.5),
        "learning_rate": (1e-3, 2e-3),
        "clip_low": (0.05, 0.3),
        "clip_high": (0.05, 0.3),
        "max_grad_norm": (0.0, 0.1),
    },
}
# The shuffle matters only with several minibatches, and the horizon only with a target.
NEEDS = {"seed": {"num_mini_batches": 2}, "kl_horizon": {"kl_target": 0.1}, "kl_target": {"kl_horizon": 10}}
NEEDS |= {"stop_token": {"stop_token_id": None}, "whiten_ddof": {"num_mini_batches": 8}}


@each_script
def test_dropout_is_turned_off(name, monkeypatch):
    policy, reference = exact.new_model().train(), exact.new_model().train()
    monkeypatch.setattr(SHORT[name], "PROMPTS", exact.PROMPTS)
    monkeypatch.setattr(SHORT[name], "reward", lambda prompts, completions, ids: toy_reward(ids))
    cfg = SHORT[name].Config(num_updates=1, **{"stop_token_id": exact.EOS} if name == "ppo" else {})
    SHORT[name].train(cfg, policy, reference, without_markers(exact.new_tokenizer()))
    assert not policy.training and not reference.training


def test_dropout_changes_the_short_ppos_weights_and_ends_with_its_training(tiny, monkeypatch):
    monkeypatch.setattr(SHORT["ppo"], "reward", lambda prompts, completions, ids: toy_reward(ids))
    tokenizer, trained = transformers.AutoTokenizer.from_pretrained(tiny(), pad_token="<eos>"), []
    for dropout in False, False, True:
        policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
        transformers.set_seed(0)
        SHORT["ppo"].train(SHORT["ppo"].Config(num_updates=1, dropout=dropout), policy, reference, tokenizer, PROMPTS)
        trained.append(weights(policy))
    assert trained[0].equal(trained[1]) and not trained[0].equal(trained[2]) and not policy.training


def test_the_mistake_in_positions_is_the_same_in_sampling_and_in_training(tiny, monkeypatch):
    short, seen, multinomial = SHORT["ppo"], [], torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda probs, n: seen.append(probs) or multinomial(probs, n))
    policy, cfg = transformers.AutoModelForCausalLM.from_pretrained(tiny()), short.Config(position_ids=False)
    batch = short.sample(cfg, policy, transformers.AutoTokenizer.from_pretrained(tiny(), pad_token="<eos>"), PROMPTS)
    drawn_from = torch.stack(seen, 1).gather(2, batch[2][..., None])[..., 0].log()
    torch.testing.assert_close(drawn_from, short.forward(cfg, policy, *batch)[0], atol=1e-4, rtol=0)


@each_script
def test_no_flag_is_left_out(name):
    fixed = {"model", "output_dir", "device", "num_updates", "batch_size", "max_prompt_length", "response_length"}
    others = {"reward_funcs", "dataset", "dropout"}  # These have tests of their own.
    assert {field.name for field in fields(SHORT[name].Config)} - others == fixed | set(VALUES[name])


@pytest.mark.parametrize("name, flag", [(name, flag) for name in VALUES for flag in VALUES[name]])
def test_each_flag_acts_and_as_in_the_full_script(name, flag, tmp_path):
    case, full = RECORDING[name], FULL[name]
    recorded = json.loads((case / "case.json").read_text())["flags"]
    paths = dict(model=str(case / "model"), replay=str(case / "replay.jsonl"), device="cpu")
    ours, theirs = [], []
    for value in VALUES[name][flag]:
        changes, folder = NEEDS.get(flag, {}) | {flag: value}, tmp_path / str(value)
        full.train(full.Config(**recorded | changes | paths, output_dir=str(folder)), [toy_reward])
        ours.append(replay(SHORT[name], case, **changes))
        theirs.append(folder / "model/model.safetensors")
    assert weight_error(ours[0], case, theirs[0]) < TOLERANCE
    assert weight_error(ours[1], case, theirs[1]) < TOLERANCE
    assert weight_error(ours[0], case, theirs[1]) > 2 * TOLERANCE


# ---- The sampler, which a replay leaves out --------------------------------------------------------------------------


def without_markers(tokenizer):
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ messages[0].content }}"
    return tokenizer


@each_script
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_each_token_is_drawn_from_what_the_model_predicts_without_padding_or_cache(name, kind, tiny, monkeypatch):
    folder, seen, multinomial = tiny(kind, top_k=1, do_sample=True), [], torch.multinomial
    policy = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = without_markers(transformers.AutoTokenizer.from_pretrained(folder))
    monkeypatch.setattr(torch, "multinomial", lambda probs, n: seen.append(probs) or multinomial(probs, n))
    torch.manual_seed(0)
    cfg = SHORT[name].Config(temperature=0.6, response_length=6)
    prompt_ids, prompt_mask, responses = SHORT[name].sample(cfg, policy, tokenizer, PROMPTS[:10])

    assert responses.shape == (10, 6) and not prompt_mask[:, 0].all() and prompt_mask[:, -1].all()
    for row, prompt in enumerate(PROMPTS[:10]):
        ids = tokenizer(prompt, add_special_tokens=name == "ppo")["input_ids"]
        assert prompt_ids[row, prompt_mask[row] == 1].tolist() == ids
        logits = policy(torch.tensor([ids + responses[row].tolist()])).logits[0, len(ids) - 1 : -1]
        assert torch.allclose(torch.stack(seen, 1)[row], (logits / 0.6).softmax(-1), atol=1e-5)


@each_script
def test_whole_responses_come_as_often_as_the_policy_says(name):
    count, world = 2000, exact.World(temperature=0.4)
    cfg = SHORT[name].Config(temperature=0.4, response_length=exact.T)
    torch.manual_seed(0)
    batch = SHORT[name].sample(cfg, exact.new_model(), without_markers(exact.new_tokenizer()), world.prompts * count)
    places = exact.index_of(batch[2]).view(count, -1).T
    seen = torch.stack([row.bincount(minlength=len(exact.RESPONSES)) for row in places])

    def misfit(logprobs):
        """Pearson's chi-squared for each response that is expected often enough. It is near 1 if they fit."""
        expected = count * logprobs.exp()
        return ((seen - expected) ** 2 / expected)[expected > 5].mean()

    assert misfit(world.reference) < 1.4 < misfit(exact.World(temperature=1.0).reference)


@pytest.mark.parametrize(
    "name, settings, ends_early", [("ppo", {}, False), ("ppo", {"generate_past_stop": False}, True), ("grpo", {}, True)]
)
def test_sampling_ends_with_the_last_stop_unless_it_should_go_on(name, settings, ends_early):
    stop = {"stop_token_id": exact.EOS, "stop_after": 0} if name == "ppo" else {}
    cfg = SHORT[name].Config(response_length=28, temperature=1.0, **stop, **settings)
    torch.manual_seed(0)
    responses = SHORT[name].sample(cfg, exact.new_model(), without_markers(exact.new_tokenizer()), exact.PROMPTS)[2]
    last_stop = max(row.index(exact.EOS) for row in responses.tolist())
    assert last_stop + 1 < 28 and responses.shape[1] == (last_stop + 1 if ends_early else 28)


# ---- The tasks, and the scripts as programs --------------------------------------------------------------------------


@each_script
def test_the_test_prompts_are_never_trained_on(name):
    held_out = {prompt.strip() for prompt in SHORT[name].TEST_PROMPTS}
    assert held_out and not held_out & set(SHORT[name].PROMPTS)


def test_only_the_last_number_can_answer_a_sum():
    answers = {"12": 1, "5 + 7 = 12.": 1, "12 or 13": 0, "-12": 0, "12.5": 0, "112": 0, "twelve": 0, "": 0}
    assert SHORT["grpo"].reward(["What is 5 + 7?"] * len(answers), list(answers), []) == list(answers.values())


def test_a_comma_parts_thousands_only_before_three_digits():
    numbers = {"It is 8,000.": 8000, "1,234,567.5": 1234567.5, "5,7,12": 12, "3,1416": 1416, "72, so": 72}
    assert {text: SHORT["grpo"].last_number(text) for text in numbers} == numbers


def test_only_a_full_stop_is_ignored_at_the_start_of_a_response():
    assert [SHORT["ppo"].Config(**stop).stop_after for stop in ({}, {"stop_token_id": 5})] == [3, 0]


def test_the_sentiment_reward_is_the_log_odds_of_prompt_and_response(tiny, tmp_path, monkeypatch):
    folder = save_classifier(tiny, tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = [model(torch.tensor([tokenizer.encode(text)])).logits[0] for text in ("w6 w7 w8", "w9 w10")]
    monkeypatch.chdir(tmp_path)
    scores = load_script(ROOT / "minimal/ppo.py").reward(["w6", "w9"], [" w7 w8", " w10"], [])
    assert scores == pytest.approx([(row[0] - row[1]).item() for row in logits], abs=1e-4)


@each_script
def test_the_evaluation_prints_the_right_figures(name, tiny, monkeypatch, capsys):
    short, rows = SHORT[name], [[7, 9, 0, 11], [8, 10, 12, 13]]  # a prompt token, then a response; 0 stops it
    cfg, ids = short.Config(**{"stop_token_id": 0, "stop_after": 0} if name == "ppo" else {}), torch.tensor(rows)
    monkeypatch.setattr(short, "TEST_PROMPTS", ["w7", "w8"])
    monkeypatch.setattr(short, "sample", lambda *_: (ids[:, :1], torch.ones_like(ids[:, :1]), ids[:, 1:]))
    monkeypatch.setattr(short, "reward", lambda *_: [3.0, 0.0])
    short.evaluate(cfg, None, transformers.AutoTokenizer.from_pretrained(tiny()), "Now")
    figures = "distinct 1.00, positive 0.50" if name == "ppo" else "truncated 1 of 2"
    assert f"Now: score 1.50, {figures}\n    'w7' -> 'w9 <eos>'\n" in capsys.readouterr().out


def save_classifier(tiny, working_folder):
    """Put a tiny classifier in a folder with the real one's name, which transformers prefers to the hub."""
    folder, labels = working_folder / ppo.Config().reward_funcs[0], {0: "POSITIVE", 1: "NEGATIVE"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("bert"), id2label=labels)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny("bert"), pad_token="<unk>").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name, kind", [("ppo", "gpt2"), ("grpo", "llama")])
def test_a_lone_copy_trains_and_saves_a_stock_model(name, kind, tiny, tmp_path):
    shutil.copy(ROOT / f"minimal/{name}.py", tmp_path / "lone.py")
    assert not re.search(r"^\s*(import|from) (ppo|grpo|rewards)\b", (tmp_path / "lone.py").read_text(), re.M)
    save_classifier(tiny, tmp_path)
    # The batch is large enough that a random model gets some sum right.
    command = [sys.executable, "-I", "lone.py", *flags(model=tiny(kind), num_updates=3, batch_size=128)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    run = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "3/3" in run.stderr and re.search(r"Before: score .* -> .*After: score .* -> ", run.stdout, re.S)

    (folder,) = tmp_path.glob("runs/*")
    before = transformers.AutoModelForCausalLM.from_pretrained(tiny(kind))
    after, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(after) is type(before) and not any(loading.values())
    assert 0 < (weights(after) - weights(before)).abs().max() < 0.01
    assert transformers.AutoTokenizer.from_pretrained(folder).decode([6, 7]) == "w6 w7"
