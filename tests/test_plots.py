"""The plotting module."""

import numpy as np
import plots
import pytest


def test_run_folders_are_drawn_even_while_they_are_written(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"objective/score": 1}\n{"objective/score": null}\n{"objec')
    plots.main([str(tmp_path), "--output", str(tmp_path / "a.png")])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        plots.main([str(tmp_path), "--metrics", "luck"])
    assert "Choose from objective/score" in capsys.readouterr().err


def test_the_running_mean_skips_gaps():
    assert plots.smooth(np.array([1, 3, np.nan, 7]), 2).tolist() == [1, 2, 3, 7]


def test_sampled_text_stays_text():
    markup = plots.coloured_tokens(["<script>", "\x1b[2J"], [1, -1], limit=1)
    assert "&lt;script&gt;" in markup and "<script>" not in markup and "\x1b" not in markup
