"""How the trainers call reward functions and reward models, and what they accept back."""

import json
import math
import sys

import numpy as np
import pytest
import torch
from helpers import (
    EOS,
    PROMPTS,
    distance,
    draw_rollout,
    given,
    gradient,
    prepare,
    read_jsonl,
    small,
    start,
    toy_reward,
    train_or_resume,
)

import ppo


def begin(script, model, rewards, **settings):
    return start(script, model, rewards, batch_size=4, **settings | ({"preset": "trl"} if script is ppo else {}))


def raw_scores(script, run, prompts=([7],) * 4, responses=([9, EOS], [10, EOS], [11, EOS], [12, 13, EOS])):
    return script.score(run, given(script, run, prompts, responses)).raw_scores


@pytest.mark.parametrize("chat", [False, True])
def test_functions_get_trls_keywords(script, tiny, chat):
    calls, prompt = [], [{"role": "user", "content": "w7"}] if chat else "w7"
    data = [{"question": prompt, "answer": "007", "level": 3}]
    spy = lambda **kwargs: calls.append(kwargs) or [0] * 4  # noqa: E731
    run = begin(script, tiny("llama"), [spy], dataset=data, prompt_column="question", solution_column="answer")
    rollout = script.score(run, draw_rollout(script, run))
    ids = [row[:n].tolist() for row, n in zip(rollout.response_ids, rollout.lengths, strict=True)]
    texts = [run.tokenizer.decode(row, skip_special_tokens=True) for row in ids]
    completions = [[{"role": "assistant", "content": text}] for text in texts] if chat else texts
    columns = dict(answer=["007"] * 4, solution=["007"] * 4, level=[3] * 4)
    columns |= dict(response_mask=[[1] * len(row) for row in ids], last_turn_text=texts, turn=[1] * 4)
    (keywords,) = calls
    assert {len(values) for values in keywords.values()} == {4}  # A function may index them all by row.
    others = [keywords.pop(name) for name in ("episode_id", "trainer_state", "log_metric", "log_extra")]
    assert keywords == dict(prompts=[prompt] * 4, completions=completions, completion_ids=ids, **columns)
    assert len(set(others[0])) == 4


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, 1, 1],
        (True, False, True, True),
        np.array([1, 0, 1, 1]),
        list(np.array([True, False, True, True])),
        torch.tensor([1, 0, 1, 1], dtype=torch.bfloat16),
        list(torch.tensor([1, 0, 1, 1], dtype=torch.bfloat16)),
    ],
)
def test_any_kind_of_number_becomes_float32(script, tiny, values):
    async def later(completions):
        return values

    scores = raw_scores(script, begin(script, tiny(), [lambda completions: values, later]))
    assert scores.dtype == torch.float32 and scores.T.tolist() == [[1, 0, 1, 1]] * 2


@pytest.mark.parametrize(
    "result, message",
    [
        (lambda: [1.0], r"returned \[1.0\]"),
        (lambda: 1.0, "returned 1.0"),
        (lambda: "good", "returned 'good'"),
        (lambda: [1, "2", 3, 4], "gave '2' for 'w10'"),
        (lambda: [1, 2, math.inf, 4], "gave inf for 'w11'"),
        (lambda: [1, 2, 1e300, 4], "gave 1e.300 for 'w11'"),
        (lambda: 1 / 0, "raised ZeroDivisionError.*test_scoring.py, line.*'w9'"),
    ],
)
def test_a_broken_function_is_named(script, tiny, result, message):
    def judge(completions):
        return result()

    with pytest.raises(script.InputError, match=f"judge must return one finite number.* 4 completions.*{message}"):
        raw_scores(script, begin(script, tiny(), [judge]))


ASYNC = """
import asyncio
limit = asyncio.Semaphore(1)

async def one(text):
    async with limit:
        await asyncio.sleep(0.001)
        return len(text)

async def reward(completions):
    return await asyncio.gather(*map(one, completions))
"""
POOL = """
import multiprocessing

def one(text):
    return len(text)

def reward(completions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(one, completions)
"""


@pytest.mark.parametrize("code", [ASYNC, POOL], ids=["semaphore", "pool"])
def test_functions_with_a_semaphore_or_a_process_pool(script, tiny, code, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))  # so that the pool does not import pytest
    path = tmp_path / f"judge_{script.__name__}_{len(code)}.py"
    path.write_text(code)
    run = begin(script, tiny(), [f"{path}:reward"])
    assert [raw_scores(script, run)[:, 0].tolist() for _ in range(2)] == [[2, 3, 3, 7]] * 2


def test_a_file_may_share_its_name_with_a_module(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "math.py").write_text("def pi(completions):\n    return [3] * len(completions)")
    assert raw_scores(script, begin(script, tiny(), [f"{tmp_path}/math.py:pi"])).unique().tolist() == [3]
    assert math.pi > 3.14


def test_a_function_that_changes_its_arguments_changes_nothing_else(script, tiny):
    def appends(prompts, completions, notes):
        for prompt, completion, note in zip(prompts, completions, notes, strict=True):
            prompt += completion
            note["seen"].append(1)
        return [len(prompt) + len(note["seen"]) for prompt, note in zip(prompts, notes, strict=True)]

    row = {"prompt": [{"role": "user", "content": "w7"}], "notes": {"seen": []}}
    run = begin(script, tiny("llama"), [appends, appends], dataset=[row])
    assert script.score(run, draw_rollout(script, run)).raw_scores.unique().tolist() == [3]
    assert len(row["prompt"]) == 1 and row["notes"] == {"seen": []}


def test_trainer_state_counts_updates_from_0_and_survives_a_resume(script, tiny, tmp_path):
    seen = []

    def named(completions, trainer_state):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return list(range(len(completions)))

    def in_kwargs(completions, **kwargs):
        return [kwargs.get("trainer_state").global_step] * len(completions)

    settings = dict(output_dir=str(tmp_path), eval_every=0, resume=True) | ({"preset": "trl"} if script is ppo else {})
    for updates in 2, 3:
        script.train(small(script, tiny(), num_updates=updates, **settings), [named, in_kwargs], PROMPTS)
    assert seen == [(0, 2), (1, 2), (2, 3)]
    assert [row["rewards/in_kwargs/mean"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 1, 2]


def test_none_skips_a_function_and_weights_apply(script, tiny):
    functions = [lambda completions: [1, None, math.nan, 1], lambda completions: [1, 1, 1, None]]
    run = begin(script, tiny(), functions, reward_weights=[2, 0.5])
    assert script.score(run, given(script, run, [[7]] * 4, [[EOS]] * 4)).scores.tolist() == [2.5, 0.5, 0.5, 2]


def test_a_row_with_no_score_teaches_nothing(script, tiny, capsys):
    for preset in script.PRESETS:
        run = start(script, tiny(), [lambda completions: [None, 1, 2, 4] * (len(completions) // 4)], preset=preset)
        others = [[9, 9, 5, EOS], [10, 10, 10, 5, EOS], [11, 11, 5, EOS]]
        rollouts = [prepare(script, run, given(script, run, [[7]] * 4, [row, *others])) for row in ([EOS], [20] * 8)]
        assert rollouts[0].scores[0].isnan() and rollouts[1].scores[0].isnan()
        assert distance(*(gradient(script, run, rollout) for rollout in rollouts)) < 1e-5
        assert "teach nothing" in capsys.readouterr().out


def test_a_run_with_no_score_at_all_is_no_success(script, tiny, tmp_path):
    with pytest.raises(script.InputError, match="No step was taken"):
        script.train(small(script, tiny(), output_dir=str(tmp_path)), [lambda prompts: [None] * len(prompts)], PROMPTS)
    assert not (tmp_path / "model").exists()


def test_missing_and_clashing_columns_are_refused_at_the_start(script):
    with pytest.raises(script.InputError, match=r"needs 'solution'.*\['answer'\].*--solution_column"):
        start(script, "never loaded", [lambda solution: 0], [{"prompt": "w7", "answer": "1"}])
    with pytest.raises(script.InputError, match=r"column 'completions'.*\['completions'\].*--solution_column"):
        start(script, "never loaded", [toy_reward], [{"prompt": "w7", "completions": "1"}])


def test_G1_the_reward_does_not_see_the_prefix_or_suffix(tiny):
    run = start(ppo, tiny("llama"), dataset=["w7 w8"], prompt_prefix="w20", prompt_suffix="w21")
    assert run.train_set == [ppo.Example("w7 w8", [1, 20, 7, 8, 21], [1, 7, 8], {})]


def test_a_negative_weight_makes_a_penalty(script, tiny):
    run = begin(script, tiny(), [lambda completions: [3.0] * len(completions)], reward_weights=[-0.5])
    assert script.score(run, given(script, run, [[7]], [[9, EOS]])).scores.tolist() == [-1.5]


def test_a_reward_of_weight_0_gives_no_score(script, tiny):
    run = start(
        script,
        tiny(),
        [lambda prompts: [None, 2], lambda prompts: [5, 5]],
        reward_weights=[1, 0],
        preset=list(script.PRESETS)[-1],
    )
    scores = script.score(run, given(script, run, [[7]] * 2, [[EOS]] * 2)).scores
    assert scores[0].isnan() and scores[1] == 2


def test_trls_helpers_reach_any_function_with_kwargs(script, tiny, tmp_path):
    def step_of(keywords):
        return keywords["trainer_state"].global_step

    def reward(completion_ids, **keywords):
        keywords["log_metric"]("mine/step", step_of(keywords))
        keywords["log_extra"]("first", [ids[0] for ids in completion_ids])
        rows = [{name: values[i] for name, values in keywords.items()} for i in range(len(completion_ids))]
        return [len(json.dumps(row)) % 3 for row in rows]

    train_or_resume(script, tiny(), tmp_path, reward)
    assert [row["mine/step"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 1]
    assert all(row["extra"]["first"] == row["response_ids"][0] for row in read_jsonl(tmp_path / "samples.jsonl"))
