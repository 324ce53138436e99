"""--dataset in the short scripts: the user's rows and no others, figures about those, and short refusals."""

import json
import re
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from helpers import EOS, ROOT, flags, read_jsonl, start
from replay import load_script
from test_comparisons import like_llama

import ppo
from rlhf_support.scoring.reward_models import reward_model_scores

NAMES = ["sft", "reward_model", "dpo", "ppo"]
TEXTS = [f"w{a} w{b}" for a in range(10, 15) for b in range(10, 18)]
ROWS = [{"prompt": text, "completion": " w7 w9", "chosen": " w7 w9", "rejected": " w8"} for text in TEXTS]


def message(role, content):
    return [{"role": role, "content": content}]


CHATS = [{key: message("user" if key == "prompt" else "assistant", x) for key, x in row.items()} for row in ROWS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """run(name, rows, **flags) calls a script's `main`, and returns the module. Its built-in task is out of order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def call(name, data=ROWS, **settings):
        script = load_script(ROOT / f"minimal/{name}.py")
        for built_in in "classifier", "comparisons", "demonstrations", "cheerfulness":
            setattr(script, built_in, None)
        script.reward = lambda prompts, completions, ids: [row.count(7) for row in ids]
        train = script.train
        script.train = lambda *args: setattr(script, "trained_on", args[-1]) or train(*args)
        if isinstance(data, list):
            Path("rows.jsonl").write_text(lines(data))
        common = dict(model=tiny("llama"), num_updates=2, batch_size=4, output_dir=name)
        common |= dict(missing_stop="ignore") if name == "ppo" else {}
        common |= dict(dataset="rows.jsonl" if isinstance(data, list) else data)
        monkeypatch.setattr(sys, "argv", ["script.py", *flags(**common | settings)])
        script.main()
        return script

    return call


@pytest.mark.parametrize("data", [ROWS, CHATS], ids=["text", "chats"])
@pytest.mark.parametrize("name", NAMES)
def test_a_run_uses_the_users_rows_and_reports_on_those_that_it_holds_out(name, data, run, tiny, capsys):
    script = run(name, data)
    said, tokenizer = capsys.readouterr().out, hf.AutoTokenizer.from_pretrained(tiny("llama"))
    assert "We hold out 8 rows and train on 32. The updates take 8 in all, and so reach up to 8 of those." in said
    figures = {"sft": r"loss \d\.\d\d", "ppo": "score"}.get(name, r"accuracy \d\.\d\d.* longer 1.00")
    assert re.search(f"Before: {figures}.*After: {figures}", said, re.S) and ("`reward`" in said) == (name == "ppo")

    def texts_in(prompts):
        return {re.search(r"w1\d w1\d", str(prompt))[0] for prompt in prompts}

    trained = script.trained_on if name == "ppo" else [tokenizer.decode(row[0]) for row in script.trained_on]
    shown = texts_in(prompt for row in read_jsonl(f"{name}/eval.jsonl") for prompt, _ in row["samples"])
    assert len(trained) == len(texts_in(trained)) == 32 and shown and shown <= set(TEXTS) - texts_in(trained)


def test_the_held_out_loss_is_the_models_own(run, tiny):
    script = run("sft", learning_rate=0)
    model, tokenizer = (auto.from_pretrained(tiny("llama")) for auto in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    trained = {tokenizer.decode(prompt[1:]) for prompt, _ in script.trained_on}
    ids = torch.tensor([tokenizer.encode(f"{text} w7 w9 <eos>") for text in TEXTS if text not in trained])
    expected = model(ids, labels=ids.masked_fill(torch.arange(6) < 3, -100)).loss.item()
    assert read_jsonl("sft/eval.jsonl")[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_chat_model_learns_each_of_its_turns_and_stops(run):
    chats = [row["prompt"] + row["completion"] + message("user", "w20") + message("assistant", "w21") for row in CHATS]
    script = run("sft", [{"messages": chat} for chat in chats], num_updates=40, batch_size=8, learning_rate=1e-2)
    assert {tuple(response) for _, response in script.trained_on} == {(7, 9, EOS), (21, EOS)}
    assert len({tuple(prompt[:4]) for prompt, _ in script.trained_on}) == 32  # A chat is held out whole.
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained("sft"), hf.AutoTokenizer.from_pretrained("sft")
    inputs = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
    assert model.generate(**inputs, max_new_tokens=9)[0, 6:].tolist() == [7, 9, EOS]


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_the_accuracy_rises_on_a_preference_that_can_be_learned(name, run, capsys):
    run(name, num_updates=10, learning_rate=1e-2)
    assert "After: accuracy 1.00" in capsys.readouterr().out


def test_a_reward_model_of_chats_scores_alike_in_both_ppos(run, tiny, capsys):
    run("reward_model", CHATS)
    short = run("ppo", CHATS, reward_funcs="reward_model", stop_token="eos")
    assert "`reward`" not in capsys.readouterr().out
    full = start(ppo, tiny("llama"), ["reward_model"], CHATS[:1], normalize_scores=False)
    expected = reward_model_scores(full, full.rewards["reward_model"], full.train_set * 2, [[7, 9, EOS], [8, EOS]])
    scores = short.learned_scores("reward_model", [CHATS[0]["prompt"]] * 2, [" w7 w9", " w8"])
    torch.testing.assert_close(scores, expected)
    with pytest.raises(AssertionError, match="learned from chat prompts"):
        run("ppo", ROWS, reward_funcs="reward_model")


@pytest.mark.parametrize("name", ["a [1].JSONL", "a.json", "a.parquet", "a folder"])
def test_files_as_people_save_them_give_the_same_rows(name, run):
    text = json.dumps(ROWS, indent=1) if name == "a.json" else lines(ROWS)
    if name == "a.parquet":
        datasets.Dataset.from_list(ROWS).to_parquet(name)
    elif name == "a folder":  # It is loaded as a name on the hub is.
        Path(name).mkdir()
        Path(name, "train.jsonl").write_text(text)
    else:
        Path(name).write_bytes(("\ufeff\n" + text).replace("\n", "\r\n\r\n").encode())
    rows = load_script(ROOT / "minimal/dpo.py").read_dataset(name, ["prompt", "chosen"])
    assert rows == [(row["prompt"], row["chosen"]) for row in ROWS]


def with_row(**columns):
    return [*ROWS, ROWS[0] | columns]


CALL = [{"role": "assistant", "content": "w7", "tool_calls": [{"function": {"name": "w8"}}]}]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "data, settings, message",
    [
        ([{"question": "w7", "answer": "w8"}], {}, r"Give the columns .*'prompt'.* has \['question', 'answer'\]"),
        ([{"chosen": "w7", "rejected": "w8"}], {}, "Give the columns .*'prompt'"),
        ([], {}, "rows.jsonl is empty"),
        ("missing.jsonl", {}, "missing.jsonl is empty, missing"),
        (str(ROOT / "pyproject.toml"), {}, "Give JSON Lines, JSON, Parquet or a hub name"),
        ([row | {"prompt": 3} for row in ROWS], {}, "row 1: `prompt` is 3. Give text, or messages"),
        (with_row(prompt=None), {}, "row 41: `prompt` is None"),
        (with_row(prompt="w7 " * 70), {}, r"A text needs \d+ tokens, and the context is 64"),
        (with_row(tools=[{"name": "w7"}]), {}, "row 41: .*`tools`"),
        ([row | {"prompt": row["prompt"] + CALL} for row in CHATS], {}, "no tools"),
        (CHATS, {"model": "gpt2"}, "no chat template"),
        (ROWS[:1], {}, "two different prompts"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_data_gets_one_line_that_names_the_cause(name, data, settings, message, run, tiny):
    with pytest.raises((AssertionError, ValueError), match=message) as refusal:
        run(name, data, **{key: tiny(kind) for key, kind in settings.items()})
    assert "\n" not in str(refusal.value) and not list(Path(name).iterdir())


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_a_response_that_repeats_its_prompt_is_refused(name, run):
    with pytest.raises(AssertionError, match="one message of the assistant's"):
        run(name, [row | {"chosen": row["prompt"] + row["chosen"]} for row in CHATS])


@pytest.mark.parametrize("ending", ["", "</s>", "</s>\n"])
def test_a_response_has_the_ids_of_the_whole_text_and_one_eos(ending):
    tokenizer = like_llama()
    sft, dpo = (load_script(ROOT / f"minimal/{name}.py") for name in ("sft", "dpo"))
    expected = tokenizer.encode("Ready?\n"), tokenizer.convert_tokens_to_ids(["Yes", "</s>"])
    assert sft.encode_row(tokenizer, "Ready?\n", "Yes" + ending) == expected
    assert dpo.encode_pair(tokenizer, "Ready?\n", "Yes" + ending, "No")[:2] == expected
