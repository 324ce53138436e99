"""Rows in the layouts that data sets are published in, as prompts, as demonstrations and as comparisons."""

import csv
import json

import pytest
import transformers as hf
from helpers import read_pairs

from rlhf_support import data
from rlhf_support.console import InputError
from rlhf_support.data.response_ids import read_demonstrations
from rlhf_support.protocols import DataSettings

TURNS = """{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}\
({{ call.function.name }}){% endfor %}<eos>{% endfor %}"""
PLAIN = TURNS + "{% if add_generation_prompt %}assistant:{% endif %}"
ASKED = "user:Add 2<eos>assistant:"


def turn(role, content, **more):
    return {"role": role, "content": content} | more


USER, GOOD, BAD = turn("user", "Add 2"), turn("assistant", "Four"), turn("assistant", "No")


@pytest.fixture
def tokenizer(speller):
    return hf.AutoTokenizer.from_pretrained(speller, chat_template=PLAIN)


def demonstrations(tokenizer, rows):
    skipped = data.Skipped()
    found = read_demonstrations(DataSettings(), tokenizer, rows, 512, skipped)
    skipped.report(found)
    return [tuple(tokenizer.decode([row.prompt, *row.responses])) for _, row in found]


def prompts(tokenizer, rows, **settings):
    cfg = DataSettings(**settings)
    examples = data.make_examples(cfg, tokenizer, data.read_prompts(cfg, rows, {}), 512)
    return [tokenizer.decode(example.prompt_ids) for example in examples]


DEMONSTRATIONS = {
    "TRL": ({"prompt": "Add 2", "completion": "Four"}, ASKED),
    "TRL's chats": ({"prompt": [USER], "completion": [GOOD]}, ASKED),
    "response": ({"Prompt": "Add 2", "Response": "Four"}, ASKED),
    "OpenAI": ({"messages": [turn("user", [{"type": "text", "text": "Add 2"}]), GOOD]}, ASKED),
    "UltraChat": ({"prompt": "Add 2", "messages": [USER, GOOD]}, ASKED),
    "Alpaca": ({"instruction": "Add", "input": "2", "output": "Four"}, "user:Add\n\n2<eos>assistant:"),
    "no input": ({"instruction": "Add 2", "input": "", "output": "Four"}, ASKED),
    "Dolly": ({"instruction": "Add", "context": "2", "response": "Four"}, "user:Add\n\n2<eos>assistant:"),
    "ShareGPT": ({"conversations": [{"from": "human", "value": "Add 2"}, {"from": "gpt", "value": "Four"}]}, ASKED),
    "system": ({"system": "Hi", "messages": [USER, GOOD]}, "system:Hi<eos>" + ASKED),
    "Orca": ({"system_prompt": "Hi", "question": "Add 2", "response": "Four"}, "system:Hi<eos>" + ASKED),
}
HH = "\n\nHuman: Add 2\n\nAssistant:"
COMPARISONS = {
    "TRL": {"prompt": "Add 2", "chosen": "Four", "rejected": "No"},
    "whole chats": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "UltraFeedback": {"prompt": "Add 2", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    "hh-rlhf": {"chosen": HH + " Four", "rejected": HH + " No"},
    "Alpaca": {"instruction": "Add 2", "chosen": "Four", "rejected": "No"},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Add 2"}],
        "chosen": {"from": "gpt", "value": "Four"},
        "rejected": {"from": "gpt", "value": "No"},
    },
}


@pytest.mark.parametrize("name", DEMONSTRATIONS)
def test_a_demonstration_and_its_prompt_have_the_same_ids(name, tokenizer):
    row, expected = DEMONSTRATIONS[name]
    assert demonstrations(tokenizer, [row]) == [(expected, "Four<eos>")] and prompts(tokenizer, [row]) == [expected]


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_its_prompt_and_its_chosen_response_have_the_same_ids(name, tokenizer):
    (row,), notes = read_pairs(tokenizer, [COMPARISONS[name]])
    assert tokenizer.decode([row.prompt, *row.responses]) == [ASKED, "Four<eos>", "No<eos>"]
    assert notes["score_prompts"] == "chat" and prompts(tokenizer, [COMPARISONS[name]]) == [ASKED]
    assert demonstrations(tokenizer, [COMPARISONS[name]]) == [(ASKED, "Four<eos>")]


def test_a_model_with_no_template_gets_text_with_a_space_before_the_answer(tokenizer):
    tokenizer.chat_template = None
    row = {"system": "Hi", "instruction": "Add", "input": 2, "output": "Four"}
    assert demonstrations(tokenizer, [row]) == [("Hi\n\nAdd\n\n2", " Four<eos>")]
    assert prompts(tokenizer, [row]) == ["Hi\n\nAdd\n\n2"] and prompts(tokenizer, [COMPARISONS["hh-rlhf"]]) == [HH]
    with pytest.raises(InputError, match="row 1 is a chat.*no chat template"):
        demonstrations(tokenizer, [{"messages": [USER, GOOD]}])


def test_a_table_may_hold_chats_as_json_and_verdicts_as_text(tokenizer, tmp_path):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        rows = [[json.dumps([USER, answer]), label] for answer, label in ((GOOD, "TRUE"), (BAD, "FALSE"))]
        csv.writer(file, delimiter=";").writerows([["My chats"], ["Messages", "Label"], *rows])
    assert demonstrations(tokenizer, str(tmp_path / "a.csv")) == [(ASKED, "Four<eos>")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, BAD], "label": False},
        {"messages": [USER, BAD], "weight": 0},
        {"messages": [USER, BAD | {"weight": 0}]},
        {"messages": [USER, BAD | {"loss": False}]},
        {"messages": [USER]},
        {"prompt": "Add 2", "completion": ""},
        {"prompt": "Add 2", "tie": ["Four", "No"], "labeller": "first"},
    ],
    ids=str,
)
def test_what_is_not_to_be_imitated_is_skipped_and_counted(row, tokenizer, capsys):
    assert demonstrations(tokenizer, [{"messages": [USER, GOOD]}, row]) == [(ASKED, "Four<eos>")]
    assert capsys.readouterr().out.startswith("Skipped 1 (dataset row 2)")


@pytest.mark.parametrize(
    "row, named",
    [
        ({"messages": [USER, GOOD], "label": "sport"}, "`label` is 'sport'"),
        ({"messages": [USER, GOOD | {"weight": 0.5}]}, "`weight` is 0.5"),
        ({"messages": [turn("system", "Be kind"), USER, GOOD], "system": "Be rude"}, "`system` differs"),
        ({"prompt": "Add 2", "completion": None}, "a response is missing"),
        ({"messages": [turn("user", [{"type": "image"}]), GOOD]}, "the prompt is"),
    ],
)
def test_a_row_whose_meaning_is_in_doubt_is_refused_by_its_line(row, named, tokenizer):
    with pytest.raises(InputError, match=f"row 1: .*{named}"):
        demonstrations(tokenizer, [row])


@pytest.mark.parametrize("column, keep, drop", [("tie", "FALSE", "TRUE"), ("tie", "0", "1"), ("label", "yes", "no")])
def test_a_tables_verdicts_on_pairs_are_obeyed_beside_empty_cells(column, keep, drop, tokenizer, tmp_path):
    lines = [f"prompt,chosen,rejected,{column}", f"a,b,c,{keep}", f"d,e,f,{drop}", "g,h,i,"]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    rows, _ = data.read_comparisons(DataSettings(), tokenizer, tmp_path / "pairs.csv", 512, data.Skipped())
    assert [row.where[-6:] for row in rows] == ["line 2", "line 4"]


def test_each_turn_of_the_assistants_is_a_row_even_if_it_speaks_first_or_twice(tokenizer):
    call = turn("assistant", None, tool_calls=[{"function": {"name": "add"}}])
    chat = [turn("system", "Hi"), BAD, USER, call, turn("tool", "4"), GOOD, BAD]
    answers = [answer for _, answer in demonstrations(tokenizer, [{"messages": chat}])]
    assert answers == ["No<eos>", "(add)<eos>", "Four<eos>", "No<eos>"]


def test_a_chat_that_the_template_refuses_is_skipped_and_counted(tokenizer, capsys):
    tokenizer.chat_template = (
        "{% if messages[0].role != 'user' %}{{ raise_exception('user first') }}{% endif %}" + PLAIN
    )
    assert len(demonstrations(tokenizer, [{"messages": [BAD, USER, GOOD]}, {"messages": [USER, GOOD]}])) == 1
    assert "Skipped 1 (dataset row 1): the chat template refuses it (user first)" in capsys.readouterr().out


@pytest.mark.parametrize("answer", ["So</think>Four", "<think>\nSo</think>Four"])
def test_training_sees_the_prompt_that_sampling_will(answer, tokenizer):
    tokenizer.chat_template = TURNS + "{% if add_generation_prompt %}assistant:<think>\n{% endif %}"
    row = {"messages": [USER, turn("assistant", answer)]}
    assert demonstrations(tokenizer, [row]) == [(*prompts(tokenizer, [row]), "So</think>Four<eos>")]


def test_an_unused_column_is_named_once(tokenizer, capsys):
    demonstrations(tokenizer, [DEMONSTRATIONS["Dolly"][0] | {"category": "sums"}] * 2)
    assert capsys.readouterr().out == "The columns ['category'] are not used.\n"


def test_the_solutions_column_is_never_shown_to_the_policy(tokenizer):
    assert prompts(tokenizer, [{"prompt": "Add 2", "context": "Four"}], solution_column="context") == [ASKED]


def test_values_stay_as_they_were_written(tokenizer, tmp_path):
    rows = [
        {"prompt": '"Add 2"', "completion": "2021-05-01", "x": float("nan")},
        {"prompt": [USER], "completion": "007"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = [('user:"Add 2"<eos>assistant:', "2021-05-01<eos>"), (ASKED, "007<eos>")]
    assert demonstrations(tokenizer, str(tmp_path / "a.jsonl")) == expected
