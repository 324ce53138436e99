"""What a run leaves and prints, and how it resumes."""

import errno
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import PROMPTS, ROOT, failing_after, flags, read_jsonl, small, start, toy_reward, train_or_resume, weights

import grpo
import ppo
from rlhf_support.bundle import bundle


def train(script, model, folder, reward=toy_reward, data=PROMPTS, **settings):
    special = dict(dropout=True, kl_horizon=10) if script is ppo else dict(dynamic_sampling=True)
    common = dict(output_dir=folder and str(folder), num_updates=4, save_every=2, eval_every=2)
    return script.train(small(script, model, **special | common | settings), [reward], data)


def contents(folder):
    metrics = [row | {"time/update": 0} for row in read_jsonl(folder / "metrics.jsonl")]
    return metrics, *(
        (folder / name).read_bytes() for name in ("samples.jsonl", "eval.jsonl", "model/model.safetensors")
    )


@pytest.mark.parametrize("updates, error", [(1, KeyboardInterrupt), (3, KeyboardInterrupt), (3, RuntimeError)])
def test_resume_is_bit_for_bit(script, tiny, tmp_path, updates, error):
    whole = train(script, tiny(), tmp_path / "whole")
    with pytest.raises((KeyboardInterrupt, script.InputError)):
        train(script, tiny(), tmp_path / "cut", failing_after(tmp_path / "cut", updates, error))
    with open(tmp_path / "cut/samples.jsonl", "a") as file:
        file.write('{"update": 4, "pro')
    for _ in range(2):  # The second time there is nothing left to do.
        resumed = train(script, tiny(), tmp_path / "cut", resume=True)
        assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
        assert torch.equal(weights(resumed.reference), weights(whole.reference))


def test_resume_finds_the_unfinished_run(script, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(script, tiny(), None, failing_after(tmp_path, 3, KeyboardInterrupt))
    (folder,) = (tmp_path / "runs").iterdir()
    folder = folder.rename(folder.with_name(f"{script.__name__}-2001"))
    train(script, tiny(), None, resume=True)
    assert list(tmp_path.glob("runs/*/model")) == [folder / "model"]


def test_a_run_is_never_overwritten_or_changed(script, tiny, tmp_path):
    train(script, tiny(), tmp_path)
    before = contents(tmp_path)
    for settings, message in [
        ({}, "not empty"),
        ({"resume": True, "seed": 2, "temperature": 0.5}, "--seed was 1, --temperature was"),
        ({"resume": True, "data": PROMPTS[1:]}, "other prompts or rewards"),
    ]:
        with pytest.raises(script.InputError, match=message):
            train(script, tiny(), tmp_path, **settings)
    assert contents(tmp_path) == before


def test_a_finished_run_is_extended_bit_for_bit(script, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(script, tiny(), tmp_path / "whole", anneal_lr=False)
    train(script, tiny(), None, anneal_lr=False, num_updates=2)
    train(script, tiny(), None, anneal_lr=False, resume=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert contents(folder) == contents(tmp_path / "whole") and "anneals" not in capsys.readouterr().out
    with pytest.raises(script.InputError, match="--num_updates was 4"):
        train(script, tiny(), folder, anneal_lr=False, resume=True, num_updates=3)


def test_an_extended_run_says_what_becomes_of_an_annealed_rate(script, tiny, tmp_path, capsys):
    train(script, tiny(), tmp_path, anneal_lr=True)
    train(script, tiny(), tmp_path, anneal_lr=True, resume=True, num_updates=8)
    assert "anneals over 8 updates now, and goes up to 0.0005" in capsys.readouterr().out
    rates = [row["optim/learning_rate"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    assert rates[3:5] == pytest.approx([0.00025, 0.0005])


def test_settings_that_are_left_out_are_the_runs_own(script, tiny, tmp_path):
    unclipped = {"cliprange" if script is ppo else "clip_high": math.inf, "anneal_lr": False, "seed": 3}
    train(script, tiny(), tmp_path / "whole", **unclipped)
    train(script, tiny(), tmp_path / "cut", num_updates=2, **unclipped)
    cfg = script.Config(output_dir=str(tmp_path / "cut"), resume=True, num_updates=4, device="cpu")
    script.train(cfg, [toy_reward], PROMPTS)
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
    cfg.seed = 2
    with pytest.raises(script.InputError, match="--seed was 3"):
        script.train(cfg, [toy_reward], PROMPTS)


def test_settings_that_may_change_are_also_the_runs_own_if_left_out(script, tiny, tmp_path):
    own = dict(activation_checkpointing=True, sample_batch_size=3, save_every=1, eval_every=0)
    train(script, tiny(), tmp_path, num_updates=1, **own)
    cfg = script.Config(output_dir=str(tmp_path), resume=True, num_updates=2, device="cpu", sample_batch_size=64)
    resumed = script.train(cfg, [toy_reward], PROMPTS).cfg
    assert {name: getattr(resumed, name) for name in own} == own | {"sample_batch_size": 64}


@pytest.mark.parametrize("replaced", ["model", "reference", "reward"])
def test_resume_refuses_other_starting_weights(script, tiny, tmp_path, replaced):
    for name in "model", "reference", "reward":
        shutil.copytree(tiny("reward" if name == "reward" else "gpt2"), tmp_path / name)
    settings = dict(reward=str(tmp_path / "reward"), reference_model=str(tmp_path / "reference"), resume=True)
    train(script, tmp_path / "model", tmp_path / "run", num_updates=1, **settings)
    path = tmp_path / replaced / "model.safetensors"
    path.write_bytes(
        safetensors.torch.save({k: v * 1.01 for k, v in safetensors.torch.load(path.read_bytes()).items()})
    )
    with pytest.raises(script.InputError, match="other starting weights"):
        train(script, tmp_path / "model", tmp_path / "run", **settings)


def test_a_killed_process_resumes(script, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    words = flags(model=tiny(), dataset=tmp_path / "prompts.txt", num_updates=20, save_every=2, device="cpu")
    words += flags(reward_funcs=f"{ROOT}/tests/helpers.py:toy_reward", batch_size=8, response_length=8)
    command = [sys.executable, ROOT / f"{script.__name__}.py", *words, "--output_dir", tmp_path / "cut"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "cut/checkpoint.safetensors").exists():
            time.sleep(0.01)
        time.sleep(0.05)
        process.kill()
    assert (tmp_path / "cut/checkpoint.safetensors").exists() and not (tmp_path / "cut/model").exists()
    script.train(script.parse_args(words + flags(output_dir=tmp_path / "cut", resume="true")))
    script.train(script.parse_args(words + flags(output_dir=tmp_path / "whole")))
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


@pytest.mark.parametrize("noted", [True, False], ids=["this release", "an earlier one"])
def test_an_extended_run_that_was_killed_is_unfinished(tiny, tmp_path, monkeypatch, capsys, noted):
    monkeypatch.chdir(tmp_path)
    train_or_resume(grpo, tiny(), None, save_every=2)
    (folder,) = Path("runs").iterdir()
    folder = folder.rename("runs/grpo-2001")
    with pytest.raises(KeyboardInterrupt):
        train_or_resume(grpo, tiny(), None, failing_after(tmp_path, 4, KeyboardInterrupt), num_updates=6, save_every=2)
    if not noted:
        (folder / "model/update.txt").unlink()
    start(grpo, folder)
    when = "update 2" if noted else "an earlier update"
    assert f"model of {when}. The run has not reached update 6" in capsys.readouterr().out

    assert grpo.train(grpo.Config(resume=True, device="cpu"), [toy_reward], PROMPTS).updates_done == 6
    assert list(Path("runs").iterdir()) == [folder]
    train_or_resume(grpo, tiny(), None, num_updates=6)  # Now that it is finished, it is not taken up again.
    assert len(list(Path("runs").iterdir())) == 2


def test_the_folder_keeps_each_version_of_the_script(tiny, tmp_path, monkeypatch, capsys):
    train_or_resume(grpo, tiny(), tmp_path / "run", num_updates=1)
    original = Path(grpo.__file__).read_bytes()
    (tmp_path / "grpo.py").write_bytes(original + b"# an edit\n")
    monkeypatch.setattr(grpo, "__file__", str(tmp_path / "grpo.py"))
    for num_updates, is_news in (2, True), (3, False):
        capsys.readouterr()
        train_or_resume(grpo, tiny(), tmp_path / "run", num_updates=num_updates)
        assert ("this script differs" in capsys.readouterr().out) == is_news
    versions = {bundle(path) for path in (ROOT / "grpo.py", tmp_path / "grpo.py")}
    assert {path.read_text("utf-8") for path in tmp_path.glob("run/*.py")} == versions and len(versions) == 2


@pytest.mark.parametrize("num_updates", [2, 3])
def test_a_resume_keeps_the_users_files_in_the_models_folder(script, num_updates, tiny, tmp_path):
    train_or_resume(script, tiny(), tmp_path)
    (tmp_path / "model/notes").mkdir()
    for name in "README.md", "notes/a.txt":
        (tmp_path / "model" / name).write_text("mine")
    train_or_resume(script, tiny(), tmp_path, num_updates=num_updates)
    assert [(tmp_path / "model" / name).read_text() for name in ("README.md", "notes/a.txt")] == ["mine"] * 2
    assert (tmp_path / "model/update.txt").read_text() == f"{num_updates}\n"


def test_a_disk_with_no_locks_still_trains(tiny, tmp_path, monkeypatch, capsys):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_locks)
    assert train_or_resume(grpo, tiny(), tmp_path).updates_done == 2 and "no locks" in capsys.readouterr().out


def test_a_run_is_resumed_only_by_its_own_script(tiny, tmp_path):
    train_or_resume(grpo, tiny(), tmp_path)
    with pytest.raises(ppo.InputError, match="is a run of grpo.py"):
        train_or_resume(ppo, tiny(), tmp_path)


def test_the_folder_says_what_ran_and_keeps_the_users_functions(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["grpo.py", "--seed", "1"])
    configs = []
    for name, model, data in ("a", tiny(), PROMPTS), ("b", tiny("neox"), PROMPTS), ("c", tiny(), PROMPTS[1:]):
        train_or_resume(grpo, model, tmp_path / name, data=data, num_updates=1)
        configs.append(json.loads((tmp_path / name / "config.json").read_text()))
    first, other_model, other_data = (config["checksums"] for config in configs)
    assert [name for name in first if first[name] != other_model[name]] == ["starting_weights"]
    assert first["data"] != other_data["data"] and first["starting_weights"] == other_data["starting_weights"]
    assert (configs[0]["script"], configs[0]["command"]) == ("grpo.py", ["grpo.py", "--seed", "1"])
    assert (tmp_path / "a/functions/helpers.py").read_bytes() == (ROOT / "tests/helpers.py").read_bytes()
