"""What a run writes to its folder, and says."""

import json
import os

import pytest
import torch
from helpers import (
    given,
    read_jsonl,
    small,
    start,
    train_or_resume,
)
from test_run_folder import train

import grpo


def test_the_folders_layout(script, tiny, tmp_path):
    train(script, tiny(), tmp_path)
    names = "checkpoint.safetensors config.json eval.jsonl functions held_out.jsonl metrics.jsonl model"
    names += " samples.jsonl script.py"
    assert sorted(os.listdir(tmp_path)) == names.split()
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["num_updates"], config["versions"]["torch"]) == (1, 4, torch.__version__)
    assert [row["update"] for row in read_jsonl(tmp_path / "metrics.jsonl") if row["time/update"] > 0] == [1, 2, 3, 4]
    samples, evaluations = read_jsonl(tmp_path / "samples.jsonl"), read_jsonl(tmp_path / "eval.jsonl")
    assert len(samples) == 32
    assert set(samples[0]) >= {"update", "prompt", "response", "prompt_ids", "response_ids", "score"}
    assert [row["update"] for row in evaluations] == [0, 2, 4]
    assert set(evaluations[0]) >= {"score", "kl", "rewards/toy_reward/mean"}


def test_no_updates_only_evaluates(script, tiny, tmp_path, capsys):
    train(script, tiny(), tmp_path / "trained")
    train(script, tiny(), tmp_path / "not", num_updates=0, eval_every=0)
    assert read_jsonl(tmp_path / "not/eval.jsonl") == read_jsonl(tmp_path / "trained/eval.jsonl")[:1]
    assert not read_jsonl(tmp_path / "not/metrics.jsonl") and not list(tmp_path.glob("not/**/*.safetensors"))
    assert "rewards/toy_reward/mean" in capsys.readouterr().out.rpartition("Run folder")[2]


def test_a_warning_when_no_response_stops_and_that_has_a_cost(script, tiny, capsys):
    run = start(script, tiny(), **{"missing_stop": "replace"} if script.__name__ == "ppo" else {"mask_truncated": True})
    script.one_update(run, 1, given(script, run, [[6]] * 8, [[7] * 8] * 8))
    assert "No response in a rollout stopped" in capsys.readouterr().out


def test_the_model_is_saved_before_the_closing_table_is_printed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf_support.runs.logs.show_evaluations", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_or_resume(grpo, tiny(), tmp_path)
    assert (tmp_path / "model/model.safetensors").exists()


def test_every_held_out_response_is_kept_and_each_kind_gets_its_mean(script, tiny, tmp_path, monkeypatch):
    rows = [{"prompt": f"w{n} w7", "kind": "low" if n < 18 else "high", "n": n} for n in range(6, 30)]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    cfg = small(
        script, tiny(), eval_dataset=str(tmp_path / "test.json"), eval_by="kind", output_dir=str(tmp_path / "a")
    )
    run = script.train(cfg, [lambda n: n], rows)
    kept, evaluations = read_jsonl(tmp_path / "a/held_out.jsonl"), read_jsonl(tmp_path / "a/eval.jsonl")
    assert [(row["update"], row["rewards"]["<lambda>"], row["columns"]["n"]) for row in kept] == [
        (update, n, n) for update in (0, 2) for n in range(6, 30)
    ]
    assert [evaluations[0][f"rewards/<lambda>/kind={kind}"] for kind in ("low", "high")] == [11.5, 23.5]
    assert [prompt for prompt, _ in evaluations[0]["samples"]] == [row["prompt"] for row in rows[::4]]
    assert evaluations[0]["kl"] == 0 and script.evaluate(run)["kl"] != 0

    untrained = script.setup(cfg, [lambda n: n], rows)
    monkeypatch.setattr(script, "logprobs_under", None)  # The policy is the reference, so no pass is needed.
    assert script.evaluate(untrained)["kl"] == 0
