"""The command line, and bad input: a short message with the remedy, and nothing written."""

import importlib.util
import shutil
import sys
from dataclasses import asdict

import pytest
import torch
from helpers import ROOT, flags
from safetensors.torch import load_file

import grpo
import ppo
import rewards


def fails(script, monkeypatch, tmp_path, *words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.__name__, *words])
    with pytest.raises(SystemExit) as exit:
        script.main()
    assert not (tmp_path / "runs").exists()
    assert len(exit.value.code) < 600
    return exit.value.code


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"num_updates": -1}, "--num_updates must be 0 or more"),
        ({"num_updates": 0}, "Give --eval_dataset"),
        ({"eval_dataset": "missing.csv"}, "There is no file missing.csv"),
        ({"preset": "nobody"}, "There is no preset"),
        ({"temperature": "nan"}, "--temperature must be above 0"),
        ({"learning_rate": -1}, "--learning_rate must be 0 or more"),
        ({"kl_coef": "inf"}, "must be finite"),
        ({"num_mini_batches": 5}, "--batch_size must be a multiple of 5"),
        ({"stop_after": 99}, "--stop_after must be less"),
        ({"stop_token": "w7 w8"}, "not one token"),
        ({"stop_token": "unknown"}, "not one token"),
        ({"stop_token_id": 32}, "from 0 to 31"),
        ({"stop_token": "eos", "stop_token_id": 3}, "not both"),
        ({"response_length": 64}, "room for 0 prompt tokens; lower --response_length"),
        ({"model": "./missing"}, "Cannot load ./missing"),
        ({"dataset": "missing.csv"}, "There is no file missing.csv"),
        ({"dataset": "empty.txt"}, "has no rows"),
        ({"dataset": "prompts.xlsx"}, "Save it as one of"),
        ({"dataset": "other.jsonl"}, "line 1: no column 'prompt' among ['text']"),
        ({"solution_column": "answer"}, "--solution_column"),
        ({"chat_template": "true"}, "no chat template"),
        ({"reward_funcs": "nowhere.reward"}, "Cannot import the reward nowhere.reward"),
        ({"reward_funcs": "rewards.nothing"}, "no function 'nothing'"),
        ({"reward_funcs": "nowhere.py:reward"}, "Cannot import the reward"),
        ({"device": "abacus"}, "--device abacus is not available"),
        ({"report_to": "fax"}, "--report_to takes"),
        ({"tracker_kwargs": '{"name": "my_run"}'}, '{"wandb": {"name": "my_run"}}'),
        ({"output_dir": "."}, "is not empty"),
        ({"output_dir": ".", "resume": "true"}, "is not empty"),
        ({"output_dir": "empty.txt/run"}, "Cannot write in"),
        ({"replay": "other.jsonl", "dataset": ""}, "line 1: prompt_ids must be"),
        ({"replay": ROOT / "README.md"}, "Leave out --dataset"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(script, tiny, settings, message, monkeypatch, tmp_path):
    for name, text in {"a.txt": "w7", "empty.txt": "", "prompts.xlsx": "", "other.jsonl": '{"text": "w7"}'}.items():
        (tmp_path / name).write_text(text)
    base = dict(model=tiny(), dataset="a.txt", reward_funcs=f"{ROOT}/tests/helpers.py:toy_reward")
    assert message in fails(script, monkeypatch, tmp_path, *flags(**base | settings))


@pytest.mark.parametrize("size, message", [(1, "at least 2"), (5, "multiple of --num_generations")])
def test_bad_groups(size, message, monkeypatch, tmp_path):
    assert message in fails(grpo, monkeypatch, tmp_path, *flags(num_generations=size))


def test_sizes_must_divide_among_processes(script, monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "7")
    assert "multiple of 7, the number of processes" in fails(script, monkeypatch, tmp_path)


def test_a_missing_tracker_is_named(script, monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install wandb" in fails(script, monkeypatch, tmp_path, "--report_to", "wandb")


def test_a_language_model_is_not_taken_for_a_reward_model(tiny, monkeypatch, tmp_path):
    assert "lacks the weights" in fails(ppo, monkeypatch, tmp_path, *flags(model=tiny(), reward_funcs=tiny()))


def test_pickled_weights_are_not_loaded(tiny, monkeypatch, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "old")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "safetensors" in fails(ppo, monkeypatch, tmp_path, *flags(model=folder, reward_funcs=tiny("reward")))


def test_the_reward_model_script_checks_too(tiny, monkeypatch, tmp_path):
    assert "--batch_size" in fails(rewards, monkeypatch, tmp_path, *flags(batch_size=0))
    assert "no file" in fails(rewards, monkeypatch, tmp_path, *flags(model=tiny(), dataset="a.csv"))
    assert "not a causal" in fails(rewards, monkeypatch, tmp_path, *flags(model=tiny("bert")))
    assert "not empty" in fails(rewards, monkeypatch, tmp_path, *flags(output_dir=tiny()))


def test_explicit_flags_beat_the_preset_in_any_order_and_spelling():
    expected = ppo.Config.from_preset("trl", kl_coef=0.15, generate_past_stop=True, reward_weights=[-1.0])
    words = "--kl-coef 0.15 --preset trl --generate_past_stop True --reward_weights -1".split()
    assert ppo.parse_args(words) == expected
    assert (expected.kl_coef, expected.whiten_ddof, expected.stop_token) == (0.15, 1, "eos")
    assert ppo.parse_args([]) == ppo.Config()


@pytest.mark.parametrize("script", [ppo, grpo, rewards])
def test_help_gives_every_default(script, capsys):
    with pytest.raises(SystemExit):
        script.parse_args(["--help"])
    assert capsys.readouterr().out.count("(default:") == len(asdict(script.Config()))
