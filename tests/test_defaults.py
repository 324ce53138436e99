"""What a user's own model, prompts and reward get with no other flag, and what the built-in tasks keep."""

import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import EOS, PROMPTS, draw_rollout, read_jsonl, toy_reward

import grpo
import ppo
import rewards

USER = [{"role": "user", "content": "w7"}]
ANSWER = [{"role": "assistant", "content": "w8"}]


def setup(script, model, data=PROMPTS, reward=toy_reward, **flags):
    return script.setup(script.Config(model=model, device="cpu", **flags), [reward], data)


def train(script, model, folder, data=PROMPTS, reward=toy_reward, **flags):
    cfg = script.Config(**dict(model=model, device="cpu", output_dir=str(folder), num_updates=2) | flags)
    return script.train(cfg, [reward], data)


def with_context(folder, size, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    hf.AutoConfig.from_pretrained(folder, max_position_embeddings=size).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def biased(tiny, tmp_path_factory):
    """biased({token: logit}) is a model that writes those tokens as often as that says, whatever it reads."""

    def build(logits):
        folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("biased") / "model")
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        model.transformer.ln_f.weight.data.zero_()
        model.transformer.ln_f.bias.data = torch.eye(16)[0]
        model.lm_head.weight.data[:, 0] = torch.tensor([logits.get(token, -9.0) for token in range(32)])
        model.save_pretrained(folder)
        return str(folder)

    return build


# ---- Prompts ---------------------------------------------------------------------------------------------------------


def test_prompts_that_share_a_long_beginning_stay_whole(script, tiny):
    data = ["w6 " * 20 + prompt for prompt in PROMPTS]
    run = setup(script, tiny(), data)
    assert {example.prompt for example in run.train_set + run.eval_set} == set(data)
    assert {len(example.prompt_ids) for example in setup(script, tiny(), data, max_prompt_length=9).train_set} == {9}


def test_a_prompt_that_cannot_fit_is_skipped_and_counted(script, tiny, capsys):
    run = setup(script, tiny(), ["w7", "w8 " * 62, "w9 " * 30])
    assert [len(example.prompt_ids) for example in run.train_set] == [1, 30] and run.cfg.response_length == 34
    assert "Skipped 1 (dataset row 2): the model's context" in capsys.readouterr().out


@pytest.mark.parametrize(
    "prompt, flags, expected",
    [
        ("w7", {}, "<bos> user w7 <eos> assistant"),
        ("w7", {"chat_template": False}, "<bos> w7"),
        ("<bos> user w7 <eos> assistant", {}, "<bos> user w7 <eos> assistant"),
        ("w7", {"prompt_prefix": "user ", "prompt_suffix": " <eos> assistant"}, "<bos> user w7 <eos> assistant"),
        ({"messages": USER + ANSWER}, {}, "<bos> user w7 <eos> assistant"),
        ({"Messages": USER + ANSWER}, {"prompt_column": "messages"}, "<bos> user w7 <eos> assistant"),
        ({"prompt": USER + ANSWER}, {}, "<bos> user w7 <eos> assistant w8"),
    ],
)
def test_a_chat_model_gets_its_template_once_and_no_finished_answer(script, tiny, prompt, flags, expected):
    run = setup(script, tiny("llama"), [prompt], **flags)
    assert run.tokenizer.decode(run.train_set[0].prompt_ids) == expected


# ---- Responses -------------------------------------------------------------------------------------------------------


def test_a_response_has_room_for_an_answer(script, tiny, tmp_path, capsys):
    room = 64 if script is ppo else 256
    flags = {"normalize_scores": False} if script is ppo else {}
    assert setup(script, with_context(tiny("llama"), 2048, tmp_path), **flags).cfg.response_length == room
    said = capsys.readouterr().out
    assert (
        f"Prompts are whole, in the chat template.\nResponses have up to {room} tokens, and end at '<eos>'.\n" in said
    )


@pytest.mark.parametrize("data", [PROMPTS, None], ids=["own prompts", "built-in prompts"])
def test_a_response_ends_at_eos_and_the_users_reward_counts_for_every_one(data, biased, tmp_path, capsys):
    def words(completion_ids):
        assert all(EOS not in ids[:-1] for ids in completion_ids)
        return [len(ids) for ids in completion_ids]

    train(ppo, biased({EOS: -1.0, 7: 0.0}), tmp_path, data, words, normalize_scores=False, response_length=6)
    rows = read_jsonl(tmp_path / "samples.jsonl")
    truncated = sum(not row["stopped"] for row in rows)
    assert 0 < truncated < 64 and all(row["score"] == len(row["response_ids"]) for row in rows)
    said = capsys.readouterr().out
    assert f"{truncated} of 64 responses were truncated" in said and "Warning" not in said


def test_equal_scores_give_a_short_and_a_long_response_the_same_return(biased):
    run = setup(ppo, biased({EOS: -1.0, 7: 0.0}), reward=lambda turn: turn, normalize_scores=False, kl_coef=0, lam=1)
    rollout = ppo.estimate_advantages(run.cfg, ppo.assign_rewards(run, ppo.score(run, draw_rollout(ppo, run))))
    assert len(rollout.lengths.unique()) > 3 and rollout.returns[:, 0].tolist() == [1] * 32


@pytest.mark.parametrize("preset, stop, rule", [("openai2019", 5, "replace"), ("trl", EOS, "subtract")])
def test_a_named_preset_keeps_its_stop_rule(preset, stop, rule, tiny):
    run = setup(ppo, tiny("llama"), [USER], preset=preset)
    assert (run.stop_ids.tolist(), run.cfg.missing_stop) == ([stop], rule)


def test_only_a_few_tokens_come_before_the_first_full_stop_that_counts(tiny, tmp_path):
    model = with_context(tiny("llama"), 512, tmp_path)
    assert setup(ppo, model, stop_token=".", response_length=256, normalize_scores=False).cfg.stop_after == 3


def test_a_penalty_that_would_replace_nearly_every_score_stops_the_run(biased, tmp_path):
    with pytest.raises(ppo.InputError, match="Only 0 of 64 responses stop.*--missing_stop ignore"):
        train(ppo, biased({EOS: 0.0, 7: 0.0}), tmp_path / "run", preset="openai2019")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("level, refused", [(-2, True), (0, False)])
def test_a_penalty_that_would_be_a_prize_stops_the_run(level, refused, biased, tmp_path):
    def reward(turn):
        return [level + (row % 4 == 0) * 8 for row in range(len(turn))]  # Even at -2 its mean is above the penalty.

    flags = dict(missing_stop="replace", normalize_scores=False, response_length=4)
    try:
        train(ppo, biased({EOS: -1.0, 7: 0.0}), tmp_path, reward=reward, **flags)
    except ppo.InputError as error:
        assert refused and "would learn to go on" in str(error)
    else:
        assert not refused


# ---- The built-in tasks, and Config ----------------------------------------------------------------------------------


def test_the_first_command_prints_no_warning(tiny_defaults, capsys):
    run = ppo.train(ppo.Config(num_updates=2, learning_rate=0))
    assert (run.cfg.stop_token, run.cfg.missing_stop, run.cfg.response_length) == (".", "replace", 12)
    assert any(
        EOS in row["response_ids"][: row["length"] - 1] for row in read_jsonl(next(Path().glob("runs/*/samples.jsonl")))
    )
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "script, change",
    [(ppo, {"stop_token": "eos"}), (ppo, {"response_length": 12}), (ppo, {"preset": "openai2019"}), (ppo, {"seed": 2})]
    + [(grpo, {"response_length": 20})],
)
def test_a_copy_is_the_same_run_as_a_new_config(script, change, tiny):
    base = dict(model=tiny("llama"), device="cpu") | ({"preset": "dapo"} if script is grpo else {})
    configs = script.Config(**base | change), replace(script.Config(**base), **change)
    new, copied = (asdict(script.setup(cfg, [toy_reward], PROMPTS).cfg) for cfg in configs)
    assert new == copied and change.items() <= copied.items()


@pytest.mark.parametrize("script", [ppo, grpo, rewards])
def test_config_takes_keywords_only_and_holds_no_bookkeeping(script):
    with pytest.raises(TypeError):
        script.Config(next(iter(script.PRESETS)))
    assert not re.search(
        "legacy|keep_null|filled_from|chat_defaults|turn_end|builtin", " ".join(asdict(script.Config()))
    )
    assert not hasattr(script, "read_rows")


def test_a_resumed_run_keeps_what_was_chosen_for_it(script, tiny, tmp_path):
    chosen = train(script, tiny("llama"), tmp_path, num_updates=1, batch_size=8).cfg
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["chat_template"] is True and config["requested"]["chat_template"] is None
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", config["chat_template_date"])
    resumed = script.train(script.Config(output_dir=str(tmp_path), resume=True, num_updates=2), [toy_reward], PROMPTS)
    assert asdict(resumed.cfg) == asdict(chosen) | {"num_updates": 2, "resume": True, "device": "auto"}


def test_a_replay_chooses_what_its_run_chose(tiny, tmp_path):
    first = train(ppo, tiny(), tmp_path / "a", preset="openai2019", response_length=8, num_updates=1).cfg
    again = train(ppo, tiny(), tmp_path / "b", None, replay=str(tmp_path / "a/samples.jsonl"), num_updates=1).cfg
    assert (again.stop_token, again.stop_after, again.response_length) == (first.stop_token, first.stop_after, 8)
