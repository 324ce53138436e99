"""Chat models: templates, the end of a turn, think tags, and reward models that read chats."""

import json
from dataclasses import replace
from datetime import date

import datasets
import pytest
import torch
import transformers as hf
from conftest import TEMPLATE
from helpers import EOS, PROMPTS, draw_rollout, given, read_pairs, small, start, toy_reward, weights

import grpo
import ppo
import rewards
from rlhf_support.data.prompt_ids import read_prompts
from rlhf_support.data.templates import write_chat
from rlhf_support.protocols import DataSettings

CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
W7 = [{"role": "user", "content": "w7"}]


def test_a_chosen_stop_token_is_kept(tiny):
    assert start(ppo, tiny("llama"), dataset=CHATS, stop_token=".").stop_ids.tolist() == [5]
    assert start(ppo, tiny("llama"), dataset=CHATS, stop_token_id=9).stop_ids.tolist() == [9]
    assert start(ppo, tiny("llama"), dataset=PROMPTS).stop_ids.tolist() == [5]


def test_a_chat_is_never_cut(script, tiny):
    with pytest.raises(script.InputError, match="Skipped 25 .*cannot be cut to --max_prompt_length 4"):
        start(script, tiny("llama"), dataset=CHATS, max_prompt_length=4)


def test_template_kwargs(script, templated):
    folder = templated(TEMPLATE + "{% if enable_thinking is false %} w30{% endif %}")
    kwargs = script.parse_args(["--chat_template_kwargs", '{"enable_thinking": false}']).chat_template_kwargs
    assert start(script, folder, dataset=[W7], chat_template_kwargs=kwargs).train_set[0].prompt_ids[-2:] == [4, 30]
    assert start(script, folder, dataset=[W7]).train_set[0].prompt_ids[-1] == 4
    with pytest.raises(script.InputError, match="JSON object"):
        start(script, folder, chat_template_kwargs=[1])


def test_a_turn_that_the_assistant_began_is_continued(script, tiny):
    run = start(script, tiny("llama"), dataset=[[*W7, {"role": "assistant", "content": "w8"}]])
    assert run.train_set[0].prompt_ids == [1, 3, 7, EOS, 4, 8]


def test_a_template_that_raises_gives_a_short_error(script, templated):
    folder = templated("{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}w7")
    chat = [{"role": "system", "content": "w8"}, *W7]
    with pytest.raises(script.InputError, match="refuses.*w8.*No system role"):
        start(script, folder, dataset=[chat])
    with pytest.raises(rewards.InputError, match="No system role"):
        rewards.setup(rewards.Config(model=folder), [{"prompt": chat, "chosen": "w7", "rejected": "w8"}])


def test_a_template_that_writes_the_date_resumes_the_next_day(script, templated, tmp_path, monkeypatch):
    folder = templated("w{{ strftime_now('%d') }} " + TEMPLATE)

    def train(day, name, **settings):
        monkeypatch.setattr(
            "rlhf_support.runs.setting_up.date", type("date", (date,), {"today": lambda: date(2030, 1, day)})
        )
        cfg = small(script, folder, output_dir=str(tmp_path / name), anneal_lr=False, **settings)
        return script.train(replace(cfg), [toy_reward], CHATS)

    whole = train(20, "whole", num_updates=3)
    train(20, "cut")
    resumed = train(21, "cut", num_updates=3, resume=True)
    assert resumed.train_set[0].prompt_ids[0] == 20 and torch.equal(weights(resumed.policy), weights(whole.policy))
    assert train(21, "new").train_set[0].prompt_ids[0] == 21


def test_a_tokenizer_with_several_templates_is_saved(script, templated, tmp_path):
    templates = {"default": TEMPLATE, "tool_use": "w7"}
    script.train(small(script, templated(templates), output_dir=str(tmp_path / "run")), [toy_reward], CHATS)
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == templates


@pytest.mark.parametrize("ending, opening", [("", [30]), (" <think>", [])])
def test_think_rewards_can_be_earned(script, templated, ending, opening):
    folder = templated(TEMPLATE + ending)
    with open(f"{folder}/tokenizer.json", "r+") as file:
        text = file.read().replace('"w30"', '"<think>"').replace('"w31"', '"</think>"').replace('"w29"', '"18"')
        file.seek(0)
        file.write(text)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    functions = [rewards.think_format_reward, rewards.reasoning_accuracy_reward]
    cfg = small(script, folder, **dict(preset="trl") if script is ppo else {})
    run = script.setup(cfg, functions, [{"prompt": W7, "solution": 18}], tokenizer=tokenizer)
    rollout = given(script, run, [[7]] * 2, [[*opening, 9, 31, 29, EOS], [*opening, 9, 29, EOS]])
    assert script.score(run, rollout.with_columns(examples=run.train_set * 2)).raw_scores.tolist() == [[1, 1], [0, 0]]


def test_messages_for_reward_functions_are_behind_a_flag(script, tiny):
    def indexes(prompts, completions):
        return [len(p[-1]["content"]) + 0 * len(c[0]["content"]) for p, c in zip(prompts, completions, strict=True)]

    settings = dict(dataset=["w7 w8"], chat_template=True)
    run = start(script, tiny("llama"), [indexes], reward_messages=True, **settings)
    assert script.score(run, draw_rollout(script, run)).raw_scores.unique().tolist() == [5]
    with pytest.raises(script.InputError, match="--reward_messages true"):
        run = start(script, tiny("llama"), [indexes], **settings)
        script.score(run, draw_rollout(script, run))


# ---- What goes into a template comes out of it -----------------------------------------------------------------------

TURNS = (
    "{% for m in messages %}{{ m.role }} CONTENT <eos> {% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
)
CALLS_ONLY_WITHOUT_CONTENT = "{{ m.tool_calls[0].function.name if m.content is none else m.content }}"
FIRST_CALL_ONLY = "{{ m.content }} {{ m.tool_calls[0].function.name if m.tool_calls }}"
NO_SYSTEM = "{{ m.content if m.role != 'system' }}"
NO_REASONING = "{{ m.content.split('</think>')[-1] }}"
A_CALL = {"function": {"name": "w21", "arguments": {}}}


@pytest.mark.parametrize(
    "content, message, named",
    [
        (CALLS_ONLY_WITHOUT_CONTENT, {"role": "assistant", "tool_calls": [A_CALL]}, "`tool_calls`"),
        (FIRST_CALL_ONLY, {"role": "assistant", "tool_calls": [A_CALL, A_CALL]}, "`tool_calls`"),
        (NO_SYSTEM, {"role": "system", "content": "w7"}, "the 'system' message 'w7'"),
    ],
)
def test_a_prompt_that_the_template_would_shorten_is_refused(script, templated, content, message, named):
    folder, prompt = templated(TURNS.replace("CONTENT", content)), [*W7, message, *W7]
    with pytest.raises(script.InputError, match=f"leaves out .*{named}"):
        start(script, folder, dataset=[prompt])
    with pytest.raises(rewards.InputError, match=f"leaves out .*{named}"):
        rewards.setup(rewards.Config(model=folder), [{"prompt": prompt, "chosen": "w8", "rejected": "w9"}])


@pytest.mark.parametrize("content", ["{{ m.content | tojson }}", "{{ m.content | trim }}", NO_REASONING])
def test_a_template_may_escape_trim_and_drop_earlier_reasoning(templated, content):
    earlier = {"role": "assistant", "content": ' <think> w8 </think> "w9"\n', "thinking": "w10"}
    assert start(grpo, templated(TURNS.replace("CONTENT", content)), dataset=[[*W7, earlier, *W7]]).train_set


def tool_row(name, arguments, **schema):
    call = {"role": "assistant", "content": "w8", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    tool = {"function": {"name": name, "parameters": {key: {"type": "string"} | schema for key in arguments}}}
    return {"prompt": [*W7, call, *W7], "tools": [tool], "chosen": "w8", "rejected": "w9"}


@pytest.mark.parametrize("source", ["rows.parquet", "Dataset", "a split of it", "DataFrame"])
def test_a_row_gives_the_same_prompt_from_any_source(source, templated, tmp_path):
    # Only a DataFrame cannot tell a null that was given from one that Arrow has added.
    given_null = {} if source == "DataFrame" else {"default": None}
    rows = [tool_row("w20", {"city": "", "days": []}, **given_null), tool_row("w21", {"loud": False})]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    data = {"rows.parquet": tmp_path / source, "Dataset": table, "DataFrame": table.to_pandas()}.get(source)
    if data is None:
        data, rows = table.select([1]), rows[1:]

    prints_json = "{{ tools | tojson }}" + TURNS.replace(
        "CONTENT", "{{ m.content }} {{ m.get('tool_calls') | tojson }}"
    )
    tokenizer, cfg = hf.AutoTokenizer.from_pretrained(templated(prints_json)), DataSettings()
    texts = [
        [write_chat(cfg, tokenizer, row.prompt, row.columns) for row in read_prompts(cfg, each, {})]
        for each in (rows, data)
    ]
    assert texts[0] == texts[1] and '"loud": false' in texts[1][-1]
    comparisons = [read_pairs(tokenizer, each) for each in (rows, data)]
    assert comparisons[0] == comparisons[1]


def test_the_user_is_told_of_columns_that_nothing_reads(script, tiny, capsys):
    row = {"prompt": "w7", "topic": "w8", "tools": [A_CALL], "answer": "1", "level": 2}
    start(script, tiny(), [lambda solution, level, **others: level], [row], solution_column="answer")
    said = capsys.readouterr().out
    assert "The columns ['topic'] are not used" in said and "`tools` is not used" in said


TOOLS = [{"type": "function", "function": {"name": "w20"}}]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "w21"}}]}


WITH_TOOLS = TEMPLATE.replace("<bos> ", "<bos> {% for t in tools or [] %}{{ t.function.name }} {% endfor %}").replace(
    "{{ m.content }}", "{{ m.content }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }}{% endif %}"
)


def comparison_ids(folder, row, **settings):
    (row,), _ = read_pairs(hf.AutoTokenizer.from_pretrained(folder), [row], **settings)
    return row.prompt, row.responses[0]


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "json"])
def test_tools_and_calls_reach_the_template(script, templated, tools):
    folder = templated(WITH_TOOLS)
    row = {"prompt": [W7[0] | {"tool_calls": None}, CALL, *W7], "tools": tools, "chosen": "w8", "rejected": "w9"}
    expected = [1, 20, 3, 7, EOS, 4, 21, EOS, 3, 7, EOS, 4]
    assert start(script, folder, dataset=[row]).train_set[0].prompt_ids == expected
    assert comparison_ids(folder, row)[0] == expected


@pytest.mark.parametrize(
    "row, name",
    [
        ({"prompt": W7, "tools": TOOLS}, "`tools`"),
        ({"prompt": W7, "tools": ["w20"]}, "`tools`"),
        ({"prompt": [*W7, CALL, *W7]}, "`tool_calls`"),
        ({"prompt": [{"role": "user", "content": None}]}, "content"),
    ],
)
def test_what_the_template_would_drop_is_refused_by_name(tiny, row, name):
    with pytest.raises(grpo.InputError, match=name):
        start(grpo, tiny("llama"), dataset=[row])
    with pytest.raises(rewards.InputError, match=name):
        comparison_ids(tiny("llama"), row | {"chosen": "w8", "rejected": "w9"})
