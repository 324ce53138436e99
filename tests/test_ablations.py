"""The scripts that measure what each detail does."""

import json
import re

import ablations
import exact_details as study
import numpy as np
import pytest
from helpers import PROMPTS, ROOT, read_jsonl, small, toy_reward

import grpo
import ppo
import rewards


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ablations, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(ablations, "IMAGES", tmp_path / "images")
    for script in ppo, grpo:
        monkeypatch.setattr(script, "builtin_dataset", lambda: PROMPTS)
    return dict(model=tiny(), reward_funcs=[tiny("reward")], num_updates=3, batch_size=8, learning_rate=1e-3)


def test_its_update_is_the_trainers(script, tiny, tmp_path):
    cfg = small(script, tiny(), output_dir=str(tmp_path), num_updates=3)
    script.train(cfg, [toy_reward], PROMPTS)
    run = script.setup(cfg, [toy_reward], PROMPTS)
    rows = [ablations.one_update(script, run, update)[1] for update in (1, 2, 3)]
    assert ablations.columns(rows) == ablations.columns(read_jsonl(tmp_path / "metrics.jsonl"))


def test_curves_are_stored_extended_reported_and_not_redone(settings, tmp_path, monkeypatch, capsys):
    variants = {"ppo": {}, "grpo": {"grpo": settings, "dapo": settings | {"preset": "dapo"}}}
    monkeypatch.setattr(ablations, "VARIANTS", variants)
    ablations.curves("grpo", [], [1, 2], updates=2)
    ablations.curves("grpo", [], [1], updates=None)
    assert [len(run["kl"]) for run in ablations.seeds_of("grpo", "dapo")] == [3, 2]
    assert ablations.stored("grpo-dapo-1")["kl"][-1] != 0  # although the preset has no reference
    monkeypatch.delattr(grpo, "setup")
    ablations.curves("grpo", [], [1, 2], updates=2)
    ablations.report()
    assert "| dapo |" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "images").iterdir()] == ["grpo-variants.png"]


def test_a_replayed_update_changes_only_with_a_switch(script, settings):
    replay = ablations.Replay(script, **settings)
    assert replay.effect() == {"change": 0, "size": 1}
    assert replay.effect(learning_rate=0.0) == {"change": 1, "size": 0}
    assert replay.effect(kl_coef=5.0)["change"] > 0.01


def test_the_second_epoch_sees_pytorchs_adam_move_further(settings):
    del settings["learning_rate"]
    forms = [ablations.second_epoch(adam=form, adam_eps=1e-3, **settings) for form in ("tensorflow", "pytorch")]
    assert 0 < forms[0]["approxkl"] < forms[1]["approxkl"]


def test_every_variant_and_switch_is_valid_and_changes_a_setting(script, settings):
    name = script.__name__
    for changes in ablations.VARIANTS[name].values(), [{}, *ablations.SWITCHES[name]]:
        configs = [script.Config(**settings | change) for change in changes]
        for cfg in configs:
            script.setup(cfg)
        assert len(set(map(repr, configs))) == len(configs)


def test_every_switch_has_a_stored_effect(script):
    assert len(ablations.stored(f"{script.__name__}-switches")) == len(ablations.SWITCHES[script.__name__])


# ---- The study in the toy MDP ----


def test_the_stored_study_has_every_arm_on_every_seed_and_no_other():
    wanted = {str(arm) for d in study.MEASURED.values() for pair in study.arms(d).values() for arm in pair}
    assert set(study.stored()) == wanted
    assert {len(seeds) for row in study.stored().values() for seeds in row.values()} == {10}


@pytest.mark.parametrize("label", ["discount γ = 0.8", "positions count padding"])
def test_the_stored_study_is_what_the_trainer_does(label):
    detail = study.MEASURED[label]
    again = [arm(seed=1)[-1]["reward"] for arm in study.arms(detail)["short run"]]
    assert again == pytest.approx(study.outcomes(detail, "short run", "reward")[:, 0], abs=0.005)


def test_every_change_in_the_study_changes_a_setting():
    for detail in study.MEASURED.values():
        script = rewards if detail.setting == "reward model" else ppo
        for arms in study.arms(detail).values():
            base = {} if script is rewards else study.PLAIN | study.SHORT | study.problem(arms[0].problem).flags
            assert script.Config(**base | arms[0].flags) != script.Config(**base | arms[1].flags), detail.label


def test_the_study_lists_every_tag_in_the_scripts():
    source = "".join((ROOT / name).read_text("utf-8") for name in ("ppo.py", "rewards.py"))
    tags = {tag for group in re.findall(r"\[(.*?)\]", source) for tag in re.findall(r"\b(?:[GRP]|N\+)\d+\b", group)}
    assert tags == {tag for detail in study.DETAILS for tag in detail.tag.split(", ")} - {"Adam", "GAE", "PPO"}


@pytest.mark.parametrize(
    "short, settled, verdict",
    [
        ([0.0] * 10, [-0.1] * 10, "optimum"),
        ([0.1] * 10, [-0.01] * 10, "path"),  # A steady effect can be too small...
        ([0.5, -0.3] * 5, [0.0] * 10, "none found"),  # ...and a large one too noisy.
    ],
)
def test_a_verdict_needs_an_effect_that_is_clear_and_large(short, settled, verdict, monkeypatch):
    seeds, changes = np.linspace(0, 1, 10), {"short run": short, "optimum test": settled}
    monkeypatch.setattr(study, "outcomes", lambda _, name, metric: np.array([seeds, seeds + changes[name]]))
    assert study.verdict(study.MEASURED["dropout on"]) == verdict


def test_no_detail_is_part_of_the_measure():
    plain, must_stop = (study.problem(name).world for name in ("plain", "must stop"))
    assert must_stop.rewards.equal(plain.rewards) and set(study.SMALLEST_EFFECT) == {"reward", "kl"}


def test_the_notebook_shows_the_stored_study():
    cells = json.loads(next(ROOT.glob("notebooks/*_the_n_details.ipynb")).read_text("utf-8"))["cells"]
    page = "".join("".join(x.get("data", {}).get("text/markdown", "")) for c in cells for x in c.get("outputs", []))
    assert study.table(explained=True) in page and study.settings_table() in page
