"""The script that runs variants over seeds."""

import ablations
from helpers import PROMPTS

import ppo


def test_results_are_stored_reported_and_not_redone(tiny, tmp_path, monkeypatch, capsys):
    base = dict(model=tiny(), reward_funcs=[tiny("reward")], num_updates=2, batch_size=4, normalize_samples=4)
    monkeypatch.setattr(ablations, "CURVES", {"ppo": {"default": base, "dropout": base | {"dropout": True}}})
    monkeypatch.setattr(ablations, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(ablations, "IMAGES", tmp_path / "images")
    monkeypatch.setattr(ppo, "builtin_dataset", lambda: PROMPTS)
    ablations.curves("ppo", [], [1, 2], tmp_path / "runs")
    ablations.curves("ppo", [], [1, 2], tmp_path / "again")
    assert not (tmp_path / "again").exists()
    ablations.report()
    assert "| dropout | 2 |" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["ppo-variants.png", "ppo.png"]


def test_every_variant_is_a_valid_run():
    for name, variants in ablations.CURVES.items():
        configs = [ablations.SCRIPTS[name].Config(**settings) for settings in variants.values()]
        for cfg in configs:
            ablations.SCRIPTS[name].check_config(cfg)
        assert len(set(map(repr, configs))) == len(variants)
