"""The two promises: a program written against an earlier release still works, and what it stored still opens."""

import inspect
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, distance, read_jsonl
from released import program
from released import program_6bdc29f as third
from released import program_266c1ac as fourth
from released import program_435035e as later
from safetensors.torch import load_file

import grpo
import ppo
import rewards
from rlhf_support import runs
from rlhf_support.data import prompt_ids

EXPECTED = json.loads((ROOT / "tests/released/expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released", tmp_path / "released"))


def flat(path):
    weights = load_file(path)
    # Attention ignores its keys' bias, so that gradient is pure rounding, which Adam magnifies. It differs between
    # two kinds of CPU under one release. The biases of the queries and the values are compared.
    if "transformer.h.0.attn.c_attn.bias" in weights:
        weights["transformer.h.0.attn.c_attn.bias"].view(3, -1)[1] = 0
    return torch.cat([weight.flatten() for _, weight in sorted(weights.items())])


def assert_ends_as_released(name):
    first = flat("model/model.safetensors")
    ours, theirs = flat(f"{name}/model/model.safetensors"), flat(f"finished/{name}.safetensors")
    assert distance(ours - first, theirs - first) < 1e-4
    assert_same_metrics(f"{name}/metrics.jsonl", f"finished/{name}.jsonl")


def assert_same_metrics(ours, theirs):
    for row, expected in zip(read_jsonl(ours), read_jsonl(theirs), strict=True):
        del expected["time/update"]  # Everything else that the release logged must be there, though we may log more.
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", program.RUNS)
def test_an_unfinished_run_resumes_to_the_released_weights(name):
    program.train(name, resume=True)
    assert_ends_as_released(name)
    program.train(name, resume=True, num_updates=5)  # Its config.json has been rewritten, and still fits.
    assert len(read_jsonl(f"{name}/metrics.jsonl")) == 5


@pytest.mark.parametrize("name", ["ppo_builtin", "grpo_builtin"])
def test_a_default_that_changes_does_not_alter_an_old_run(name, monkeypatch):
    monkeypatch.setitem(next(iter(program.RUNS[name][0].PRESETS.values())), "temperature", 0.1)
    program.train(name, resume=True)
    assert_ends_as_released(name)


def test_a_later_flag_cannot_be_turned_on_in_an_old_run():
    with pytest.raises(grpo.InputError, match="--kl_bias_correction was False"):
        program.train("grpo_builtin", resume=True, kl_bias_correction=True)


def test_the_released_calls_give_the_released_numbers():
    numbers = program.numbers()
    for name, expected in EXPECTED["numbers"].items():
        assert numbers[name] == pytest.approx(expected, rel=1e-3, abs=2e-5, nan_ok=True), name


@pytest.mark.parametrize("script", [ppo, grpo, rewards])
def test_the_built_in_task_keeps_its_settings_under_every_preset(script):
    task = SimpleNamespace(own_data=False, has_reward_function=False)
    for preset, expected in EXPECTED[script.__name__].items():
        cfg = script.Config(preset=preset)
        now = json.loads(json.dumps(vars(cfg if script is rewards else script.choose_settings(cfg, task))))
        assert {name: now[name] for name in expected} == expected


# ---- Release 435035e -------------------------------------------------------------------------------------------------

EXPECTED_LATER = json.loads((ROOT / "tests/released/435035e/expected.json").read_text())


@pytest.mark.parametrize("name", later.RUNS)
def test_an_unfinished_run_of_435035e_resumes_to_its_weights(name):
    later.train(name, resume=True)
    folder = later.HOME / name
    ours, theirs = flat(later.weights_file(folder)), flat(later.HOME / f"finished/{name}.safetensors")
    if "lora" in name:
        later.with_adapters().save_pretrained("first/model")
    first = flat(later.weights_file("first" if "lora" in name else "."))
    assert distance(ours - first, theirs - first) < 1e-4
    assert_same_metrics(folder / "metrics.jsonl", later.HOME / f"finished/{name}.jsonl")


def test_the_short_scripts_give_the_numbers_of_435035e():
    numbers = later.numbers()
    for name, expected in EXPECTED_LATER["numbers"].items():
        assert numbers[name] == pytest.approx(expected, rel=1e-3, abs=2e-5), name


@pytest.mark.parametrize("script", [ppo, grpo, rewards])
@pytest.mark.parametrize("release", ["435035e", "6bdc29f"])
def test_the_functions_that_the_manual_names_take_the_same_arguments(script, release):
    released = json.loads(Path(release, "expected.json").read_text())[script.__name__]
    stable = (ROOT / "docs/changing.md").read_text("utf-8").split("## Stable names")[1].split("\n## ")[0]
    names = [name for name in released if f"`{name}`" in stable]
    assert names
    for name in names:
        signature = inspect.signature(getattr(script, name))
        assert list(signature.parameters)[: len(released[name])] == released[name]
        signature.bind(*released[name])  # Any argument that was added is optional.


# ---- Release 6bdc29f -------------------------------------------------------------------------------------------------

EXPECTED_THIRD = json.loads((ROOT / "tests/released/6bdc29f/expected.json").read_text())


@pytest.mark.parametrize("name", third.RUNS)
def test_an_unfinished_run_of_6bdc29f_resumes_to_its_weights(name, monkeypatch, capsys):
    # Its episodes go on with today's ids. Given those of that release, nothing else differs.
    today = prompt_ids.first_episode_id

    def released_id(run, count, key):
        generator = ppo.random_for(run.cfg.seed, "episodes", run.updates_done, key)
        return today(run, count, key) if key == "eval" else int(generator.integers(10**12)) * 10**6

    monkeypatch.setattr(prompt_ids, "first_episode_id", released_id)
    third.train(name, resume=True)
    assert "numbers episodes differently" in capsys.readouterr().out
    folder, first = third.HOME / name, flat("model/model.safetensors")
    ours, theirs = flat(folder / "model/model.safetensors"), flat(third.HOME / f"finished/{name}.safetensors")
    assert distance(ours - first, theirs - first) < 1e-4
    assert_same_metrics(folder / "metrics.jsonl", third.HOME / f"finished/{name}.jsonl")
    third.train(name, resume=True, num_updates=5)  # Its config.json has been rewritten, and still fits.
    assert len(read_jsonl(folder / "metrics.jsonl")) == 5


def test_the_short_scripts_and_stored_reward_models_give_the_numbers_of_6bdc29f():
    numbers = third.numbers()
    for name, expected in EXPECTED_THIRD["numbers"].items():
        assert numbers[name] == pytest.approx(expected, rel=1e-3, abs=2e-5), name


@pytest.mark.parametrize("script", third.SHORT, ids=lambda script: script.__name__)
def test_the_short_scripts_keep_their_flags_and_the_arguments_of_train(script):
    released = EXPECTED_THIRD[script.__name__]
    assert list(vars(script.Config()))[: len(released["settings"])] == released["settings"]
    assert list(inspect.signature(script.train).parameters)[: len(released["train"])] == released["train"]


def test_runs_of_6bdc29f_are_compared_with_that_releases_flags(capsys):
    third.train("grpo_stale", resume=True)
    third.train("grpo_stale", output_dir="other", seed=2)
    third.compare.main([str(third.HOME / "grpo_stale"), "other", "--metric", "pass@2", "--output", "seeds.png"])
    assert "pass@2" in capsys.readouterr().out and Path("seeds.png").exists()


# ---- Release 266c1ac -------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", fourth.RUNS)
def test_an_unfinished_run_of_266c1ac_resumes_to_its_weights(name, capsys):
    fourth.train(name, resume=True)
    folder, first = fourth.HOME / name, flat("model/model.safetensors")
    ours, theirs = flat(folder / "model/model.safetensors"), flat(fourth.HOME / f"finished/{name}.safetensors")
    assert distance(ours - first, theirs - first) < 1e-4
    assert_same_metrics(folder / "metrics.jsonl", fourth.HOME / f"finished/{name}.jsonl")
    assert "today's way" not in capsys.readouterr().out
    fourth.train(name, resume=True, num_updates=5)  # Its config.json has been rewritten, and still fits.
    assert len(read_jsonl(folder / "metrics.jsonl")) == 5


@pytest.mark.parametrize("name, start", [("grpo_answered", "Day"), ("ppo_system", "Hi<eos>Day")])
def test_a_run_whose_prompts_are_now_read_otherwise_goes_on_and_says_so(name, start, capsys):
    run = fourth.train(name, resume=True)
    assert run.updates_done == 4 and "It goes on in today's way" in capsys.readouterr().out
    text = run.tokenizer.decode(run.train_set[0].prompt_ids)
    assert text.startswith(start) and "joy" not in text


def test_an_older_run_is_still_refused_for_other_data_or_rewards():
    cfg = grpo.Config(model="model", device="cpu", output_dir="266c1ac/grpo_plain", resume=True)
    with pytest.raises(grpo.InputError, match="other prompts"):
        grpo.train(cfg, [fourth.toy_reward], fourth.TEXTS[1:])
    cfg.output_dir = "266c1ac/grpo_answered"
    with pytest.raises(grpo.InputError, match="had the rewards"):
        grpo.train(cfg, [lambda prompts: [0] * len(prompts)], fourth.ANSWERED)


def test_the_stored_reward_models_give_the_scores_of_266c1ac():
    expected = json.loads((fourth.HOME / "expected.json").read_text())["numbers"]
    for name, scores in fourth.numbers().items():
        assert scores == pytest.approx(expected[name], rel=1e-3, abs=2e-5), name


def test_every_stored_config_is_brought_up_to_todays_settings():
    folders = [path.parent for path in Path().rglob("checkpoint.safetensors")]
    assert len(folders) == 22
    for folder in folders:
        config = runs.upgrade_settings(json.loads((folder / "config.json").read_text()), folder)
        script = grpo if "grpo" in folder.name else ppo
        notes = "script requested format_version versions reward_names environment_name function_checksums".split()
        assert config["script"] == f"{script.__name__}.py"
        script.Config(**{name: value for name, value in config.items() if name not in notes})
        assert runs.upgrade_settings(config, folder) == config
