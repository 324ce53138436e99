"""Episodes of several turns: the sampler, the environment's contract, and every place where a mask has a gap."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from conftest import TEMPLATE
from helpers import EOS, PROMPTS, distance, draw_rollout, gradient, prepare, read_jsonl, small, toy_reward, weights
from test_chats import CHATS

import grpo
import ppo
import rewards
from rlhf_support.rollouts import longest
from rlhf_support.runs.metrics import response_metrics
from rlhf_support.runs.sampler_check import stock_logits
from rlhf_support.runs.samples import sample_rows
from rlhf_support.safe_writing import to_json

# The tiny models then stop at one token in six.
SHORT_TURNS = dict(stop_token="eos", response_length=24, generate_past_stop=False)
NO_SCALE = {ppo: dict(normalize_scores=False), grpo: {}}
STOPS = (0, 28, 29, 30, 31)


def tool(last_turn_text, turn):
    """A reply that depends on what the policy wrote, and holds a stop token. Some episodes get none."""
    return [
        None if len(text) % 5 == 1 else f"w{6 + n} <eos> w{6 + len(text) % 20}"
        for text, n in zip(last_turn_text, turn, strict=True)
    ]


def begin(script, model, environment=tool, reward=toy_reward, data=PROMPTS, **settings):
    return script.setup(small(script, model, **SHORT_TURNS | settings), [reward], data, environment=environment)


def train(script, model, folder, environment=tool, data=PROMPTS, **settings):
    settings = SHORT_TURNS | dict(output_dir=str(folder), anneal_lr=False) | settings
    return script.train(small(script, model, **settings), [toy_reward], data, environment=environment)


def episodes(script, run, *rows):
    """A rollout of exactly these episodes. A token in a list is the environment's."""
    flat = [
        [(i, int(not isinstance(part, list))) for part in row for i in (part if isinstance(part, list) else [part])]
        for row in rows
    ]
    rows = [{"response_ids": [i for i, _ in row], "response_mask": [own for _, own in row]} for row in flat]
    return script.make_rollout(run, run.train_set[:1] * len(rows), rows)


def writing(script, monkeypatch, *tokens):
    """Make the policy draw these tokens, in every row."""
    draws = iter(tokens)
    monkeypatch.setattr(script, "draw", lambda probs, _: torch.full((len(probs), 1), next(draws, 9)))


# ---- The sampler -----------------------------------------------------------------------------------------------------


def test_each_turn_is_drawn_after_reading_the_replies(script, tiny, kind):
    run = begin(script, tiny(kind, eos_token_id=STOPS), temperature=2.0, batch_size=16)
    rollout = draw_rollout(script, run)
    assert rollout.turns.max() >= 3 and rollout.mask.equal(rollout.response_mask)
    torch.testing.assert_close(rollout.logprobs * rollout.mask, script.logprobs_under(run, run.policy, rollout))
    for example, ids, logprobs, mask in zip(rollout.examples, rollout.response_ids, rollout.logprobs, rollout.mask):  # noqa: B905
        logits = stock_logits(run.policy, torch.tensor(example.prompt_ids), ids)
        torch.testing.assert_close(
            logprobs[mask], (logits / 2).log_softmax(-1)[range(24), ids][mask], atol=1e-4, rtol=0
        )


def test_the_environment_is_told_of_each_turn_and_its_text_is_appended(script, tiny, monkeypatch):
    calls = []

    def environment(**keywords):
        calls.append(keywords)
        return ["w20 <eos> w21" if len(calls) == 1 else None]

    run = begin(script, tiny(), None, data=[{"prompt": "w6", "level": 3}])
    run.environment = environment
    writing(script, monkeypatch, 7, EOS, EOS, EOS, EOS, 8, 9, EOS)  # Three of these fall under the reply.
    rollout = script.sample(run, run.train_set, 1)
    assert rollout.response_ids[0, :8].tolist() == [7, EOS, 20, EOS, 21, 8, 9, EOS]
    assert rollout.mask[0].int().tolist() == [1, 1, 0, 0, 0, 1, 1, 1] + [0] * 16
    assert (rollout.lengths, rollout.stopped, rollout.turns) == (8, True, 2)
    told = [[call[name][0] for name in ("turn", "last_turn_text", "completions", "level")] for call in calls]
    assert told == [[1, "w7", "w7", 3], [2, "w8 w9", "w7 w20 w21 w8 w9", 3]]
    assert calls[0]["episode_id"] == calls[1]["episode_id"] == rollout.episode_id.tolist()


@pytest.mark.parametrize("stop, between", [(EOS, [3, 20, EOS, 4]), (12, [EOS, 3, 20, EOS, 4])])
def test_messages_add_what_the_template_writes_between_two_turns(script, tiny, monkeypatch, stop, between):
    def environment(turn):
        return [[{"role": "user", "content": "w20"}]] * len(turn)

    run = begin(script, tiny("llama"), environment, data=CHATS, max_turns=3, stop_text="w11 w12")
    writing(script, monkeypatch, *[11, stop, *between] * 3)
    rollout = script.sample(run, run.train_set[:1], 1)
    ids = rollout.response_ids[0, : rollout.lengths].tolist()
    assert ids == [11, stop, *between] * 2 + [11, stop] and rollout.stopped and rollout.mask.sum() == 6
    if stop == EOS:  # Then the whole is what the template makes of the finished chat.
        turns = [{"role": "assistant", "content": "w11"}, *environment([1])[0]] * 3
        whole = run.tokenizer.apply_chat_template(run.train_set[0].prompt + turns[:-1])["input_ids"]
        assert run.train_set[0].prompt_ids + ids == whole


def test_a_template_sees_the_earlier_turns(script, templated, monkeypatch):
    numbered = TEMPLATE.replace("{{ m.role }}", "w{{ 20 + loop.index }}")
    run = begin(script, templated(numbered), lambda turn: [CHATS[0]], data=CHATS, max_turns=3)
    writing(script, monkeypatch, *[EOS] * 20)
    rollout = script.sample(run, run.train_set[:1], 1)
    assert [i for i in rollout.response_ids[0].tolist() if i > 20] == [23, 25]


def test_a_long_reply_is_cut_and_counted(script, tiny, monkeypatch, capsys):
    run = begin(script, tiny(), None)
    run.environment = lambda turn: ["w20 " * 10**6, "w20 " * 22, None]
    writing(script, monkeypatch, 7, EOS)
    rollout = script.score(run, script.sample(run, run.train_set[:3], 1))
    assert rollout.lengths.tolist() == [24, 24, 2] and rollout.stopped.tolist() == [False, False, True]
    metrics = response_metrics(run, rollout)
    assert (metrics["episode/cut_replies"], metrics["response/length"], metrics["episode/turns"]) == (1, 2, 1)
    assert "was cut" in capsys.readouterr().out


def test_episodes_do_not_depend_on_batch_sizes(script, tiny):
    model = tiny(eos_token_id=STOPS)
    whole, parts = (draw_rollout(script, begin(script, model, sample_batch_size=size)) for size in (64, 3))
    assert all(getattr(whole, name).equal(getattr(parts, name)) for name in ("response_ids", "mask", "episode_id"))


def test_no_two_training_episodes_share_an_id_and_rewards_get_it_too(script, tiny, tmp_path):
    begun, scored = [], []

    def environment(episode_id, turn):
        begun.extend(name for name, n in zip(episode_id, turn, strict=True) if n == 1)
        return ["w7"] * len(turn)

    def reward(episode_id, completion_ids):
        scored.extend(episode_id)
        return toy_reward(completion_ids)

    cfg = small(script, tiny(eos_token_id=STOPS), **SHORT_TURNS, eval_every=0, num_updates=4, output_dir=str(tmp_path))
    script.train(cfg, [reward], PROMPTS, environment=environment)
    assert len(set(scored)) == len(scored) and len(set(begun)) == len(begun) > 20 and set(begun) <= set(scored)
    assert 0 <= min(scored) and max(scored) < 2**31


def test_a_reward_and_an_environment_from_one_file_share_its_objects(script, tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_game.py").write_text("class Game:\n    def play(self): ...\nstep = score = Game().play")
    run = begin(script, tiny(), f"{tmp_path}/a_game.py:step", f"{tmp_path}/a_game.py:score", **NO_SCALE[script])
    assert run.environment is run.rewards["play"]


# ---- Whole runs ------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("script, preset", [(ppo, "openai2019"), (ppo, "trl"), (grpo, "dapo")])
def test_an_environment_that_never_replies_changes_nothing(script, preset, tiny, tmp_path):
    def run(name, environment):
        cfg = small(script, tiny(), preset=preset, response_length=16, output_dir=str(tmp_path / name))
        return weights(script.train(cfg, [toy_reward], PROMPTS, environment=environment).policy)

    assert run("silent", lambda turn: [None] * len(turn)).equal(run("none", None))


@pytest.mark.parametrize("environment", [tool, lambda turn: ["" if n < 3 else None for n in turn]])
def test_a_run_with_episodes_replays_without_its_environment(script, tiny, tmp_path, environment):
    model, settings = tiny("llama", eos_token_id=STOPS), dict(normalize_scores=False) if script is ppo else {}
    first = train(script, model, tmp_path / "a", environment, **settings)
    again = train(script, model, tmp_path / "b", None, None, replay=str(tmp_path / "a/samples.jsonl"), **settings)
    start = weights(first.reference)
    assert distance(weights(again.policy) - start, weights(first.policy) - start) < 1e-3
    rows = [read_jsonl(tmp_path / name / "samples.jsonl") for name in "ab"]
    assert [row["response_mask"] for row in rows[0]] == [row["response_mask"] for row in rows[1]]
    assert any(0 in row["response_mask"] for row in rows[0]) == (environment is tool)


def test_a_run_with_episodes_resumes_and_only_with_its_environment(script, tiny, tmp_path):
    model = tiny(eos_token_id=STOPS)
    whole = train(script, model, tmp_path / "whole")
    train(script, model, tmp_path / "cut", num_updates=1)
    with pytest.raises(script.InputError, match="had the environment tool"):
        train(script, model, tmp_path / "cut", None, resume=True)
    assert weights(train(script, model, tmp_path / "cut", resume=True).policy).equal(weights(whole.policy))


@pytest.mark.parametrize(
    "result, message",
    [
        (lambda n: 1 / 0, r"raised ZeroDivisionError.*test_episodes.py.*\(row 0"),
        (lambda n: "w7", r"returned 'w7'.*\(row 0"),
        (lambda n: ["w7"] * (n + 1), r"returned \['w7'.*\(row 0"),
        (lambda n: [None] * (n - 1) + [42], r"gave 42 for 'w7' \(row 7\)"),
        (lambda n: [[{"content": "w7"}]] * n, r"gave \[\{.*\(row 0\)"),
    ],
)
def test_a_broken_environment_is_named_before_the_update(script, tiny, monkeypatch, result, message):
    def my_tool(turn):
        return result(len(turn))

    run = begin(script, tiny(), None)
    run.environment, before = my_tool, weights(run.policy)
    writing(script, monkeypatch, 7, EOS)
    with pytest.raises(script.InputError, match=f"The environment my_tool must return .*{message}"):
        script.one_update(run, 1)
    assert weights(run.policy).equal(before)


@pytest.mark.parametrize(
    "environment, settings, message",
    [
        (None, {"max_turns": 3}, "--max_turns needs an --environment"),
        (tool, {"stop_token": "none"}, "Give --stop_token or --stop_text"),
        ("nowhere.py:tool", {}, "Cannot import the environment"),
        (lambda board: [], {}, "environment <lambda> needs 'board'"),
        (tool, {"data": [{"prompt": "w7", "turn": 1}]}, "column 'turn' clashes"),
    ],
)
def test_bad_settings_are_refused_before_a_model_is_loaded(script, environment, settings, message):
    with pytest.raises(script.InputError, match=message):
        begin(script, "never loaded", environment, **settings)


# ---- Gaps in a mask --------------------------------------------------------------------------------------------------


def test_only_the_last_turns_stop_ends_an_episode(script, tiny):
    run = begin(script, tiny())
    rollout = episodes(script, run, [7, [EOS, 8], 9], [7, EOS, [8], 9, EOS, 9], [7, EOS, [8, EOS]])
    assert rollout.lengths.tolist() == [4, 5, 4] and rollout.stopped.tolist() == [False, True, False]
    assert longest(rollout.mask) == 5 and rollout.mask.sum(1).tolist() == [2, 4, 2]


@pytest.mark.parametrize("slot, places", [("last_token", [5, 1]), ("after_stop", [6, 2])])
def test_the_score_lands_on_the_policys_last_token(tiny, slot, places):
    run = begin(ppo, tiny(), score_slot=slot, missing_stop="ignore", kl_coef=0)
    rollout = prepare(ppo, run, episodes(ppo, run, [7, [8, 8, 8], 9, EOS], [7, EOS, [8] * 22]))
    assert rollout.rewards.nonzero()[:, 1].tolist() == places
    assert rollout.value_mask.sum(1).tolist() == [3 + (slot == "after_stop"), 2 + (slot == "after_stop")]


@pytest.mark.parametrize("gamma, lam", [(1.0, 0.95), (0.9, 0.5)])
def test_with_the_exact_critic_the_advantages_are_exact_across_a_gap(tiny, gamma, lam):
    """The policy picks a door, the tool says 20 words, and the policy guesses. Door 7 doubles the prize.

    Each choice is a fair coin, and guess 10 wins. So before the guess the value is half the prize, before the door it
    is gamma times the mean of those, and a gap takes no time.
    """
    run = begin(ppo, tiny(), gamma=gamma, lam=lam, whiten_rewards=False, whiten_advantages=False, kl_coef=0)
    plays = [(door, guess) for door in (7, 8) for guess in (10, 11)]
    rollout = episodes(ppo, run, *[[door, [20] * 20, guess] for door, guess in plays])
    scores = torch.tensor([2.0, 0, 1, 0])
    rollout = ppo.assign_rewards(run, rollout.with_columns(scores=scores))
    values = torch.zeros(4, 24)
    values[:, 0], values[:, 21] = gamma * 0.75, torch.tensor([1, 1, 0.5, 0.5])
    rollout = ppo.estimate_advantages(run.cfg, rollout.with_columns(values=values))

    of_guess, of_door = torch.tensor([1, -1, 0.5, -0.5]), gamma * torch.tensor([0.25, -0.25])
    torch.testing.assert_close(rollout.advantages[:, 21], of_guess)
    torch.testing.assert_close(rollout.advantages[:, 0], of_door.repeat_interleave(2) + gamma * lam * of_guess)
    assert not rollout.advantages[~rollout.mask].any() and not rollout.returns[~rollout.mask].any()
    # The critic is at its fixed point: averaged over the plays, each target is the value itself.
    torch.testing.assert_close(rollout.returns[:, 0].mean(), values[0, 0])


@pytest.mark.parametrize("script, preset", [(ppo, "openai2019"), (ppo, "trl"), (grpo, "grpo"), (grpo, "dapo")])
def test_a_reply_that_the_models_cannot_see_changes_nothing(script, preset, tiny):
    """With no attention and no positions, a token depends only on the one before. Any count of a reply would show."""
    results = []
    for reply in [20], [21, EOS, 22, 23, 24, 25, 26, 27, 21, 22, 23, 24, 25, 26, 27, 20]:
        model = hf.AutoModelForCausalLM.from_pretrained(tiny())
        for name, weight in model.named_parameters():
            if "attn.c_proj" in name or "wpe" in name:
                weight.requires_grad_(False).data.zero_()
        settings = SHORT_TURNS | dict(preset=preset, entropy_coef=0.1, batch_size=4)
        cfg = small(script, tiny(), **settings, **{"normalize_scores": False} if script is ppo else {})
        run = script.setup(cfg, [lambda turn: [1, 0, 3, 2]], PROMPTS, model)
        model.lm_head.weight.data[:, 0] += torch.linspace(0, 1, 32)  # so that there is a KL
        rows = [7, reply, 8, EOS], [9, 9, reply, 10, 11, 12, EOS], [13, EOS], [14, EOS, reply, EOS]
        rollout = prepare(script, run, episodes(script, run, *rows))
        results.append((gradient(script, run, rollout), script.one_update(run, 1, episodes(script, run, *rows))[1]))
    (short, short_metrics), (long, long_metrics) = results
    assert distance(long, short) < 1e-4
    del short_metrics["time/update"], long_metrics["time/update"]
    assert long_metrics == pytest.approx(short_metrics, rel=1e-3, abs=1e-5)


def test_rewards_get_the_whole_episode_and_the_built_in_ones_judge_the_policy(script, tiny):
    seen = {}
    functions = [
        rewards.accuracy_reward,
        rewards.get_cosine_scaled_reward(max_len=4),
        rewards.get_repetition_penalty_reward(ngram_size=1),
        rewards.get_soft_overlong_punishment(4, 2),
        lambda **keywords: seen.update(keywords) or [0] * 3,
    ]
    run = script.setup(
        small(script, tiny(), **SHORT_TURNS, **{"preset": "trl"} if script is ppo else {}),
        functions,
        [{"prompt": "w6", "solution": 18}],
    )
    rollout = episodes(script, run, [7, [18, 18], EOS], [7, [9, 9], 18, EOS], [7, EOS, [18]])
    wrong, right = -0.75, 0.5 + (1 + math.cos(0.75 * math.pi)) / 4
    expected = [[0, wrong, 0, 0, 0], [1, right, 0, -0.5, 0], [0, wrong, 0, 0, 0]]
    torch.testing.assert_close(script.score(run, rollout).raw_scores, torch.tensor(expected))
    assert seen["completions"][0] == "w7 w18 w18" and seen["response_mask"][0] == [1, 0, 0, 1]
    assert seen["last_turn_text"] == ["", "w18", "w7"]


def test_a_completion_of_several_messages_is_graded_by_the_assistants_last():
    said = [("assistant", "[6*7] or 5"), ("assistant", "It is 41"), ("tool", "42")]
    completion = [{"role": role, "content": text} for role, text in said]
    assert rewards.accuracy_reward([completion] * 3, [41, 42, 5]) == [1, 0, 0]


@pytest.mark.parametrize("shape", [(8,), (8, 24)])
def test_a_users_weights_multiply_the_loss(tiny, shape):
    run = begin(grpo, tiny(), None, max_grad_norm=0, kl_coef=0)
    rollout = prepare(grpo, run, draw_rollout(grpo, run))
    mine = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    as_advantages = rollout.with_columns(advantages=rollout.advantages[:, None] * mine.view(8, -1))
    ours = gradient(grpo, run, rollout.with_columns(weights=mine))
    assert (
        distance(ours, gradient(grpo, run, as_advantages)) < 1e-5 < 0.1 < distance(ours, gradient(grpo, run, rollout))
    )


def test_a_loop_of_one_update_is_train(script, tiny, tmp_path):
    settings = {"dropout": True} if script is ppo else {"dynamic_sampling": True}
    trained = train(script, tiny(eos_token_id=STOPS), tmp_path, **settings)
    run = script.setup(replace(trained.cfg), [toy_reward], PROMPTS, environment=tool)
    metrics = [script.one_update(run, update)[1] | {"update": update, "time/update": 0} for update in (1, 2)]
    assert weights(run.policy).equal(weights(trained.policy))
    assert metrics == [row | {"time/update": 0} for row in read_jsonl(tmp_path / "metrics.jsonl")]


# ---- Replies under published kinds of template -----------------------------------------------------------------------

EACH = "{{% for m in messages %}}{}{{% endfor %}}{{% if add_generation_prompt %}}assistant{{% endif %}}"
TURN = "{{ m.role }} {{ m.content }} <eos> "
SKIPS_TOOLS = EACH.format("{% if m.role != 'tool' %}" + TURN + "{% endif %}")
NEEDS_A_CALL = EACH.format("{% if m.role == 'tool' %}{{ raise_exception('no call came first') }}{% endif %}" + TURN)
SYSTEM_FIRST = "{% for m in messages if m.role == 'system' %}{{ m.content }} {% endfor %}" + EACH.format(
    "{% if m.role != 'system' %}" + TURN + "{% endif %}"
)


@pytest.mark.parametrize(
    "template, role, fault",
    [
        (SKIPS_TOOLS, "tool", "leaves out the 'tool' message 'w7'"),
        (NEEDS_A_CALL, "tool", "no call came first"),
        (SYSTEM_FIRST, "system", "leaves out the 'system' message 'w7'"),
    ],
    ids=["skipped", "refused", "moved to the top"],
)
def test_a_reply_that_the_policy_would_not_see_is_refused(script, templated, monkeypatch, template, role, fault):
    def my_tool(turn):
        return [[{"role": role, "content": "w7"}]] * len(turn)  # The prompt has the same word.

    run = begin(script, templated(template), None, data=[[{"role": "user", "content": "w7"}]])
    run.environment = my_tool
    writing(script, monkeypatch, 8, EOS)
    with pytest.raises(script.InputError, match=f"my_tool.*{fault}.*reply with text") as refusal:
        script.sample(run, run.train_set, 1)
    assert "Change the messages" not in str(refusal.value)


def test_after_an_end_of_message_no_end_of_turn_is_added(script, tiny, monkeypatch):
    run = begin(script, tiny("llama", eos_token_id=(EOS, 31)), lambda turn: [CHATS[0]] * len(turn), data=CHATS)
    writing(script, monkeypatch, 8, 31)
    assert script.sample(run, run.train_set[:1], 1).response_ids[0, :6].tolist() == [8, 31, 3, 6, EOS, 4]


@pytest.mark.parametrize(
    "settings, written, seen",
    [
        ({}, [30, 7, 31, EOS], "w30 w7 w31"),
        ({"stop_text": "w31"}, [30, 7, 31], "w30 w7 w31"),
        ({"stop_token": "w31"}, [30, EOS, 31], "w30 <eos>"),
        ({"stop_token": "."}, [30, 7, 7, 5], "w30 w7 w7 ."),
    ],
)
def test_the_environment_sees_special_markers(script, templated, monkeypatch, settings, written, seen):
    told = []

    def listen(last_turn_text):
        told.extend(last_turn_text)
        return [None] * len(last_turn_text)

    run = begin(script, templated(TEMPLATE, special=["w30", "w31"]), listen, listen, stop_after=0, **settings)
    told.clear()
    writing(script, monkeypatch, *written)
    script.score(run, script.sample(run, run.train_set[:1], 1))
    assert told == [seen, seen]  # The reward is told the same.


# ---- Each token's turn -----------------------------------------------------------------------------------------------


def test_each_token_has_its_turn_and_a_replay_has_the_same(script, tiny, monkeypatch):
    def environment(turn):
        return [{1: "w20 w21", 2: "", 3: None}[n] for n in turn]

    def count(turn, token_turns):
        return [10 * n + len(turns) for n, turns in zip(turn, token_turns, strict=True)]

    run = begin(script, tiny(), environment, count, **NO_SCALE[script])
    writing(script, monkeypatch, 7, EOS, 9, 9, EOS, 8, EOS)
    rollout = script.score(run, script.sample(run, run.train_set[:1], 1))
    (row,) = json.loads(to_json(sample_rows(run, rollout, 1)))
    assert row["token_turns"] == [1, 1, 1, 1, 2, 3, 3]
    again = script.score(run, script.make_rollout(run, rollout.examples, [row]))
    for each in rollout, again:
        assert each.token_turns[0, :8].tolist() == [1, 1, 1, 1, 2, 3, 3, 0] and each.scores.tolist() == [37]
        assert script.turn_texts(run, each) == [["w7", "", "w8"]]


def test_after_an_empty_reply_the_built_in_rewards_grade_the_last_turn():
    told = dict(response_mask=[[1, 1]], last_turn_text=["no idea"], turn=[2])
    assert rewards.accuracy_reward(["[6 * 7 = 42] no idea"], ["42"], **told) == [0]


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def test_evaluations_of_the_same_weights_agree(script, tiny, tmp_path):
    def dice(episode_id):
        return [f"w{np.random.RandomState(name).randint(6, 28)} w{random.randint(6, 27)}" for name in episode_id]

    figures = []
    for seed in 1, 2:
        settings = dict(learning_rate=0.0, eval_every=1, seed=seed, **NO_SCALE[script])
        train(script, tiny(eos_token_id=STOPS), tmp_path / str(seed), dice, **settings)
        figures += [row | {"update": 0} for row in read_jsonl(tmp_path / f"{seed}/eval.jsonl")]
    assert len(figures) == 6 and all(row == figures[0] for row in figures) and figures[0]["episode/turns"] > 1


def test_an_evaluation_leaves_the_global_generators_as_they_were(script, tiny):
    run, draws = begin(script, tiny()), []
    for evaluates in False, True:
        hf.set_seed(5)
        if evaluates:
            script.evaluate(run)
        draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
    assert draws[0] == draws[1]


def test_a_game_with_one_prompt_is_told_how_to_evaluate(script, tiny, capsys):
    begin(script, tiny(), data=[{"prompt": "w7", "secret": n} for n in range(9)])
    assert "nothing is evaluated. Give --eval_dataset" in capsys.readouterr().out


def test_verdicts_of_none_are_skipped_in_every_figure(script, tiny):
    run = begin(script, tiny(), None, lambda turn: [1, None, None, None] * (len(turn) // 4), eval_samples=4)
    figures = script.evaluate(run)
    assert figures["pass@1"] == figures["pass@4"] == figures["rewards/<lambda>/positive"] == 1


@pytest.mark.parametrize("again", [["--stop_text", "</b>"], ["--stop-text=</b>"]])
def test_a_second_stop_text_is_refused(script, again):
    with pytest.raises(script.InputError, match="--stop_text takes one text"):
        script.parse_args(["--stop_text", "</a>", *again])
