"""tools/ask.py, whose responses must be those that the run's own sampler would draw."""

import io
import json
import os
import shutil
from dataclasses import replace

import ask
import peft
import pytest
import torch
import transformers
from helpers import PROMPTS, ROOT, flags, small, toy_reward
from pages import write_jsonl

import grpo
import ppo
from minimal import dpo


@pytest.fixture
def asked(monkeypatch, capsys):
    def run(*words, lines="w7 w8\n", encoding="utf-8"):
        capsys.readouterr()
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode(encoding)), "cp1252")
        )  # as on Windows
        ask.main([*map(str, words), "--device", "cpu"])
        return capsys.readouterr().out

    return run


def responses(printed, title):
    lines = [line.strip() for line in printed.partition("\n> ")[2].splitlines()]
    start = f"{title}: "
    return [line.removeprefix(start).removesuffix(" (truncated)") for line in lines if line.startswith(start)]


def as_the_run_samples(script, run, policy, prompt_ids, count=4):
    """What the trainer's own `Run` draws for the first prompt, with ask.py's random numbers."""
    examples = [script.Example("", prompt_ids, prompt_ids, {})] * count
    rollout = script.sample(replace(run, policy=policy), examples, ("ask", 0))
    rows = [ids[:length] for ids, length in zip(rollout.response_ids, rollout.lengths, strict=True)]
    return [repr(" " + run.tokenizer.decode(ids)) for ids in rows]


def test_one_run_is_shown_beside_its_start_with_its_temperature_prefix_and_stop(script, tiny, tmp_path, asked):
    settings = dict(temperature=0.4, stop_token="w9", prompt_prefix="w30 ", learning_rate=0.05, max_prompt_length=6)
    run = script.train(small(script, tiny(), output_dir=str(tmp_path), **settings), [toy_reward], PROMPTS)
    printed = asked(tmp_path, "--samples", 4, lines="w7 w8 w7 w8 w7 w8 w7\n\n")
    prompt_ids = [30, 7, 8, 7, 8, 7, 8, 7]  # longer than the run's prompts, and not cut
    before, after = (as_the_run_samples(script, run, model, prompt_ids) for model in (run.reference, run.policy))
    assert responses(printed, "before") == before and responses(printed, "after") == after and before != after
    assert responses(asked(tmp_path / "model", "--samples", 4, "--temperature", 9), "after") != after


@pytest.mark.parametrize("system", [None, [], [{"role": "system", "content": "w20"}]], ids=["flag", "chats", "system"])
def test_a_chat_runs_prompts_go_through_its_template(system, tiny, tmp_path, asked):
    chats = PROMPTS if system is None else [[*system, {"role": "user", "content": text}] for text in PROMPTS]
    cfg = small(ppo, tiny("llama"), output_dir=str(tmp_path), chat_template=system is None)
    run = ppo.train(cfg, [toy_reward], chats)
    chat = [*(system or []), {"role": "user", "content": "w7 w8"}]
    prompt_ids = run.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    expected = as_the_run_samples(ppo, run, run.policy, prompt_ids)
    for line in "w7 w8", json.dumps(chat), json.dumps({"prompt": chat}):
        assert responses(asked(tmp_path, "--samples", 4, lines=line), "after") == expected


def test_a_lora_run_loads(tiny, tmp_path, asked):
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")), peft.LoraConfig())
    cfg = small(grpo, tiny("llama"), output_dir=str(tmp_path), learning_rate=0.3)
    run = grpo.train(cfg, [toy_reward], PROMPTS, model=model)
    printed = asked(tmp_path, "--samples", 4)
    before, after = (as_the_run_samples(grpo, run, model, [1, 7, 8]) for model in (run.reference, run.policy))
    assert responses(printed, "before") == before and responses(printed, "after") == after and before != after


def test_an_environment_runs_only_if_the_user_names_it(tiny, tmp_path, asked):
    (tmp_path / "tool.py").write_text("def reply(turn):\n    return [' w31' for _ in turn]")
    named = f"{tmp_path}/tool.py:reply"
    cfg = small(grpo, tiny(), output_dir=str(tmp_path / "run"), environment=named, stop_text="w", max_turns=2)
    grpo.train(cfg, [toy_reward], PROMPTS)
    printed = asked(tmp_path / "run")
    assert "Its run had an environment" in printed and "environment: " not in printed
    assert asked(tmp_path / "run", "--environment", named).count("environment: ' w31'") == 2


def test_several_models_share_their_random_numbers(tiny, tmp_path, asked):
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    printed = asked(tiny(), copy, tiny("t5"), lines="w7\nw7\n")
    first, second = responses(printed, tiny())
    assert responses(printed, copy) == [first, second] and first != second and len(responses(printed, tiny("t5"))) == 2


def test_a_short_scripts_folder_has_its_own_settings(tiny, tmp_path, asked):
    folder = shutil.copytree(tiny(), tmp_path / "run")
    settings = {"model": "moved/away/model", "temperature": 0.3, "response_length": 5, "vf_coef": 0.1}
    (folder / "settings.json").write_text(json.dumps(settings | {"stop_token": ".", "stop_token_id": 9}))
    write_jsonl(folder / "metrics.jsonl", [{"update": 1}])
    printed = asked(folder)
    assert "temperature 0.3, up to 5 tokens, stops at w9\n" in printed and "starting model is left out" in printed


def test_a_short_dpo_run_is_asked_in_the_form_that_it_trained_on(tiny, tmp_path, asked, monkeypatch):
    write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": text, "chosen": " w8", "rejected": " w9"} for text in PROMPTS])
    folder = tmp_path / "run"
    words = flags(model=tiny("llama"), dataset=tmp_path / "pairs.jsonl", output_dir=folder, num_updates=1)
    monkeypatch.setattr("sys.argv", ["dpo.py", *words, "--device", "cpu"])
    dpo.main()
    assert asked(folder).count("in the chat template") == 2

    # An earlier release named no script, and trained on plain text as it was.
    settings = json.loads((folder / "settings.json").read_text())
    del settings["script"]
    (folder / "settings.json").write_text(json.dumps(settings))
    for prompt, count in ("user w6 assistant", 2), ("w6", 0):
        write_jsonl(folder / "eval.jsonl", [{"update": 0, "samples": [[prompt, " w8"]]}])
        assert asked(folder).count("in the chat template") == count


def test_an_earlier_releases_run_answers_and_says_that_its_model_is_not_the_last(asked, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/released")
    printed = asked("435035e/grpo_extended", lines="Day 1 was")
    assert (
        "has its model of an earlier update" in printed and responses(printed, "before") and responses(printed, "after")
    )


def retrain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    next(model.parameters()).data += 0.1
    model.save_pretrained(folder)


@pytest.mark.parametrize("has_checksums", [True, False], ids=["today's", "earlier"])
def test_a_starting_folder_that_was_retrained_is_left_out(has_checksums, tiny, tmp_path, asked):
    start, folder = shutil.copytree(tiny(), tmp_path / "start"), tmp_path / "run"
    grpo.train(small(grpo, start, output_dir=str(folder), num_updates=1), [toy_reward], PROMPTS)
    if not has_checksums:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"checksums"}}))
    os.utime(folder / "metrics.jsonl", (0, 0))  # A date counts for nothing against a checksum that matches.
    assert responses(asked(folder), "before")
    retrain(start)
    if has_checksums:
        os.utime(start / "model.safetensors", (0, 0))
    printed = asked(folder)
    assert "seems to have been retrained" in printed and responses(printed, "after") and "before:" not in printed


def test_a_short_scripts_start_is_judged_by_its_date(tiny, tmp_path, asked):
    start, folder = (shutil.copytree(tiny(), tmp_path / name) for name in ("start", "run"))
    settings = {"script": "minimal/sft.py", "model": str(start), "response_length": 4}
    (folder / "settings.json").write_text(json.dumps(settings))
    write_jsonl(folder / "metrics.jsonl", [{"update": 1}])
    printed = asked(folder)
    assert "only the dates" in printed and responses(printed, "before")
    os.utime(folder / "metrics.jsonl", (0, 0))
    assert not responses(asked(folder), "before")


def test_a_short_script_sends_a_files_prompts_as_chats_and_has_no_model_until_it_ends(tiny, tmp_path, asked):
    (tmp_path / "settings.json").write_text(json.dumps({"script": "minimal/sft.py", "dataset": "rows.jsonl"}))
    with pytest.raises(SystemExit, match="has no model yet"):
        asked(tmp_path)
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    write_jsonl(tmp_path / "metrics.jsonl", [{"update": 1}])
    assert "in the chat template" in asked(tmp_path, "--response_length", 4)


def test_temperature_0_takes_the_likeliest_token(tiny, asked):
    printed = asked(tiny(), "--temperature", 0, "--samples", 3, "--response_length", 5, "--stop_token", "none")
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny()), [7, 8]
    for _ in range(5):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    expected = repr(" " + transformers.AutoTokenizer.from_pretrained(tiny()).decode(ids[2:]))
    assert responses(printed, tiny()) == [expected] * 3 and "greedy" in printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_piped_file_is_decoded_as_a_dataset_is(encoding, tiny, asked):
    printed = asked(tiny(), "--response_length", 1, lines="café “w7”\r\n\r\nw8", encoding=encoding)
    assert [line for line in printed.split("\n") if line.startswith(">")] == ["> café “w7”", "> w8"]


def test_bad_input_is_refused(tiny, asked, capsys):
    for words, message in [
        ([tiny("reward")], "is a reward model"),
        ([ROOT / "tests/released/ppo_chats"], "has no model/ yet"),
        ([ROOT / "docs"], "Cannot load"),
        ([tiny(), "--temperature", -1], "--temperature must be"),
        ([tiny(), "--chat_template", "true"], "has no chat template"),
    ]:
        with pytest.raises(SystemExit, match=message):
            asked(*words)
    with pytest.raises(SystemExit, match="Some prompts got no response"):
        asked(tiny(), lines="w7 " * 99 + "\nw8\n")
    too_long, answered = responses(capsys.readouterr().out, tiny())
    assert "the model has 64" in too_long and answered.startswith("' ")
