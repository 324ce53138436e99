"""--dataset in the short scripts: the user's rows and no others, figures about those, and short refusals."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import TEMPLATE
from helpers import EOS, ROOT, flags, read_jsonl, start, toy_reward
from replay import load_script
from test_bundle import without_the_project

import grpo
import ppo
import rewards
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

    def call(name, data=ROWS, **settings):
        script = load_script(ROOT / f"minimal/{name}.py")
        for built_in in "classifier", "comparisons", "demonstrations", "cheerfulness":
            setattr(script, built_in, None)
        if name == "ppo":
            script.reward = lambda prompts, completions, ids: [row.count(7) for row in ids]
        train = script.train
        script.train = lambda *args: setattr(script, "trained_on", args[-1]) or train(*args)
        if isinstance(data, list):
            Path("rows.jsonl").write_text(lines(data))
        common = dict(model=tiny("llama"), num_updates=2, batch_size=4, output_dir=name)
        common |= dict(response_length=8) if "po" in name else {}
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
    assert "32 rows to train on, 8 held out." in said
    figures = {"sft": r"loss \d\.\d\d", "ppo": "score"}.get(name, r"accuracy \d\.\d\d.* longer 1.00")
    assert re.search(f"Before: {figures}.*After: {figures}", said, re.S)

    def texts_in(prompts):
        return {re.search(r"w1\d w1\d", str(prompt))[0] for prompt in prompts}

    trained = script.trained_on if name == "ppo" else [tokenizer.decode(row[0]) for row in script.trained_on]
    shown = texts_in(prompt for row in read_jsonl(f"{name}/eval.jsonl") for prompt, _ in row["samples"])
    assert len(trained) == len(texts_in(trained)) == 32 and shown and shown <= set(TEXTS) - texts_in(trained)


def test_the_held_out_loss_is_the_models_own(run, tiny):
    script = run("sft", learning_rate=0)
    model, tokenizer = (auto.from_pretrained(tiny("llama")) for auto in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    trained = {tokenizer.decode(prompt[2:4]) for prompt, _ in script.trained_on}
    ids = torch.tensor([tokenizer.encode(f"user {x} <eos> assistant w7 w9 <eos>") for x in TEXTS if x not in trained])
    expected = model(ids, labels=ids.masked_fill(torch.arange(9) < 6, -100)).loss.item()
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


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("data", [ROWS, CHATS], ids=["text", "chats"])
def test_a_reward_model_scores_as_it_was_trained_in_both_ppos_and_in_plain_transformers(data, kind, run, tiny):
    (prompt, *responses), *_ = run("reward_model", data, model=tiny(kind), learning_rate=1e-2).trained_on
    model = hf.AutoModelForSequenceClassification.from_pretrained("reward_model")
    texts = [prompt + ids for ids in responses]
    trained = torch.cat([model.score(model.base_model(torch.tensor([ids]))[0][0, -1]) for ids in texts]).detach()
    batch = hf.AutoTokenizer.from_pretrained("reward_model").pad({"input_ids": texts}, return_tensors="pt")
    torch.testing.assert_close(model(**batch).logits[:, 0], trained)

    policy = tiny("llama" if data is CHATS else kind)
    short = run("ppo", data, reward_funcs="reward_model", model=policy)
    (asked,) = [each for each in short.PROMPTS if words(each.ids) == words(prompt)]
    full = start(ppo, policy, ["reward_model"], [asked.messages or str(asked)], preset="trl")
    expected = reward_model_scores(full, full.rewards["reward_model"], full.train_set * 2, [[7, 9, EOS], [8, EOS]])
    torch.testing.assert_close(expected, trained + model.config.score_offset)
    assert short.learned_scores("reward_model", [asked] * 2, [" w7 w9", " w8"]) == pytest.approx(expected, abs=1e-5)


def words(ids):
    return [token for token in ids if token >= 10]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_one_file_gives_the_same_ids_in_every_script(kind, run, tiny):
    rows = [row | {"input": "w20", "system": "w21", "solution": 3} for row in ROWS]
    short = {name: run(name, rows, model=tiny(kind)) for name in [*NAMES, "grpo"]}
    pairs = rewards.setup(rewards.Config(model=tiny(kind), dataset="rows.jsonl", preset="tldr2024")).train_set
    expected = sorted((row.prompt, *row.responses) for row in pairs)
    assert sorted(short["dpo"].trained_on) == sorted(short["reward_model"].trained_on) == expected
    assert sorted(short["sft"].trained_on) == [row[:2] for row in expected]
    prompts = [row[0] for row in expected]
    assert words(prompts[0]) == [21, 10, 10, 20] and (3 in prompts[0]) == (kind == "llama")
    for script in ppo, grpo:
        full = script.setup(script.Config(model=tiny(kind), dataset="rows.jsonl", response_length=4), [toy_reward])
        assert sorted(example.prompt_ids for example in full.train_set) == prompts
        assert sorted(prompt.ids for prompt in short[script.__name__].PROMPTS) == prompts


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_one_row_is_shown_with_its_trained_tokens_marked(name, run, capsys):
    run(name, CHATS)
    assert re.search(r"\n<bos> user w1\d w1\d <eos> assistant\[\[w7 w9 <eos>\]\]\n", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_the_saved_policy_stops_at_an_end_of_turn_that_nothing_declared(name, run, templated):
    script = run(name, CHATS, model=templated(TEMPLATE.replace("<eos>", "w31"), special=["w31"]))
    assert script.trained_on[0][1] == [7, 9, 31]
    assert sorted(hf.GenerationConfig.from_pretrained(name).eos_token_id)[-1] == 31


def test_the_short_ppo_ends_a_users_responses_at_eos_unless_told(run):
    run("ppo")
    run("ppo", output_dir="told", stop_token=".")
    chosen, told = (read_jsonl(f"{name}/settings.json")[0] for name in ("ppo", "told"))
    assert (chosen["stop_token"], chosen["missing_stop"], told["stop_token"]) == ("eos", "ignore", ".")


def test_the_short_grpo_grades_by_the_files_solutions(run):
    script = run("grpo", [row | {"solution": "2.50"} for row in ROWS])
    assert script.reward(script.PROMPTS[:2], ["So 2.5", "25"], []) == [1, 0] and len(script.PROMPTS) == 32
    with pytest.raises(SystemExit, match="'Paris'. Give a plain number"):
        run("grpo", [row | {"solution": "Paris"} for row in ROWS], output_dir="words")


@pytest.mark.parametrize("name", NAMES)
def test_a_row_that_is_too_long_is_skipped_and_counted_with_its_line(name, run, capsys):
    run(name, [*ROWS, ROWS[0] | {"prompt": "w7 " * 70}])
    assert "Skipped 1 (rows.jsonl, line 41)" in capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "data, message",
    [
        ([{"text": "w7"}], r"line 1: .*\['text'\]"),
        ([], "no rows"),
        ("missing.jsonl", "no file missing.jsonl"),
        (str(ROOT / "pyproject.toml"), "Save it as one of"),
        ([*ROWS, ROWS[0] | {"prompt": 3}], "line 41: the prompt is 3. Give text"),
        (ROWS[:1], "two different prompts"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_data_gets_one_line_that_names_the_cause(name, data, message, run):
    with pytest.raises(SystemExit, match=message) as refusal:
        run(name, data)
    assert "\n" not in str(refusal.value) and not list(Path(name).iterdir())


def test_a_copy_without_the_project_says_how_to_install_it(tiny, tmp_path):
    words = [sys.executable, ROOT / "minimal/sft.py", *flags(model=tiny(), dataset="a.csv")]
    run = subprocess.run(words, cwd=tmp_path, env=without_the_project(tmp_path / "x"), capture_output=True, text=True)
    assert run.returncode == 1 and "pip install ." in run.stderr
