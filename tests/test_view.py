"""tools/view.py: what goes into its page. test_pages.py opens the page in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
import view
from helpers import PROMPTS, ROOT, read_jsonl, small, toy_reward
from pages import HOSTILE, data_in, rows_in, sample_row, write_jsonl, write_run
from rlhf_tools.runs import read_folder
from rlhf_tools.settings import changed_settings

RELEASED = ROOT / "tests/released"


@pytest.fixture
def viewed(tmp_path):
    def make(*words):
        page = tmp_path / "page.html"
        view.main([*map(str, words), "--output", str(page)])
        return html.unescape(page.read_text("utf-8").partition('<script id="data"')[0]), data_in(page)

    return make


def test_a_trainers_rows_and_figures_reach_the_page(script, tiny, tmp_path, viewed):
    folder = tmp_path / "run"
    script.train(small(script, tiny(), output_dir=str(folder), reward_weights=[2.0]), [toy_reward], PROMPTS)
    text, data = viewed(folder)
    (run,) = data["runs"]
    for shown, stored in zip(rows_in(run), read_jsonl(folder / "samples.jsonl"), strict=True):
        assert (shown["response"], shown["stopped"]) == (stored["response"], stored["stopped"])
        assert [shown["score"], *shown["rewards"]] == pytest.approx(
            [stored["score"], *stored["rewards"].values()], 1e-4
        )
        assert all(shown.get(name) == stored.get(name) for name in ("advantage", "trained_to", "after_stop"))
        assert shown.get("tokens", {}).get("advantage") == stored.get("tokens", {}).get("advantage")

    main = [chart for chart in data["charts"] if chart["is_main"]]
    assert [chart["title"].split()[0] for chart in main] == ["Reward", "KL", "Entropy", "Length", "Fraction"]
    rewards = [2 * row["rewards/toy_reward/mean"] for row in read_jsonl(folder / "metrics.jsonl")]
    assert main[0]["lines"] == [pytest.approx(rewards, 1e-4)] and all(chart["reading"] for chart in main)
    before, after = zip(*run["held_out"]["cases"], strict=True)
    held_out = read_jsonl(folder / "held_out.jsonl")
    assert [row["response"] for row in before + after] == [row["response"] for row in held_out]
    assert f"held-out prompts ({len(before)})" in text and not any("trained_to" in row for row in before)
    assert "2 × toy_reward" in text and 'class="gap">The' not in text

    changed = {name: (value, default) for name, value, default in changed_settings(read_folder(folder))}
    assert changed["num_updates"] == ("2", str(script.Config().num_updates))
    assert not changed.keys() & {"temperature", "kl_coef", "output_dir", "filled_from", "versions"}


def test_a_preset_is_one_change_of_setting():
    changed = [name for name, _, _ in changed_settings(read_folder(RELEASED / "grpo_chats"))]
    assert "preset" in changed and "baseline" not in changed and "legacy_episode_ids" not in changed


def test_every_released_folder_opens_and_says_what_it_lacks(viewed):
    folders = [path.parent for path in sorted(RELEASED.rglob("config.json")) if path.parent.name != "model"]
    text, data = viewed(*folders, RELEASED / "model")
    assert len(data["runs"]) == len(folders) + 1 > 15
    for folder, run in zip(folders, data["runs"], strict=False):
        stored = read_jsonl(folder / "samples.jsonl") if (folder / "samples.jsonl").exists() else []
        assert [row["prompt"] for row in rows_in(run)] == [row["prompt"] for row in stored]
        groups = [group for update in run["updates"] for group in update["groups"]]
        assert all(len(group["rows"]) == run["group_size"] and group["number"] is not None for group in groups)
    for words in "from an earlier release", "it has 3 of its 4 updates", "only a model", "rewards.py keeps no samples":
        assert words in text


@pytest.mark.parametrize("name", ["sft", "reward_model", "ppo", "dpo", "grpo", "tool_use", "distill"])
def test_a_short_scripts_folder_is_known_by_its_settings(name, tiny, tmp_path, viewed):
    short = getattr(__import__(f"minimal.{name}"), name)
    folder = shutil.copytree(tiny("reward" if name == "reward_model" else "gpt2"), tmp_path / "run")
    (folder / "settings.json").write_text(json.dumps(vars(short.Config(num_updates=1))))
    write_jsonl(folder / "metrics.jsonl", [{"update": 1, "loss": float("nan"), "objective/score": 3}])
    figures = {"calls": 1} if name == "tool_use" else {"score": 1}
    write_jsonl(folder / "eval.jsonl", [{"update": n, "samples": [["a", f"b{n}"]]} | figures for n in (0, 1)])
    text, data = viewed(folder)
    assert f"(minimal/{name}.py)" in text and "no rollouts" in text
    assert [setting for setting, _, _ in changed_settings(read_folder(folder))] == ["num_updates"]
    assert data["runs"][0]["held_out"]["cases"] == [[{"prompt": "a", "response": text} for text in ("b0", "b1")]]
    assert ("environment's" in " ".join(data["runs"][0]["held_out"]["gaps"])) == (name == "tool_use")
    assert data["charts"][0]["title"] == ("Normalised score" if name == "ppo" else "Reward")


def test_a_run_that_was_killed_in_mid_line_opens(tmp_path, viewed):
    samples = [sample_row(n, 1.0, "é") for n in (1, 2)]
    folder = write_run(tmp_path / "run", samples, [{"update": 0, "score": 1}], num_updates=9)
    for name in "metrics.jsonl", "eval.jsonl":
        with open(folder / name, "ab") as file:
            file.write(b'{"update": 3, "a": "\xc3')
    with open(folder / "samples.jsonl", "a") as file:
        file.write("not a row\n" + json.dumps(sample_row(3, 1.0))[:-20])
    text, data = viewed(folder)
    assert [update["update"] for update in data["runs"][0]["updates"]] == [1, 2]
    assert "it has 2 of its 9 updates" in text and "last evaluation is missing" in text and "left out: 1." in text

    for name in "metrics.jsonl", "samples.jsonl", "eval.jsonl":
        (folder / name).unlink()
    text, _ = viewed(folder)
    assert "lacks metrics.jsonl" in text and "no rollouts to show" in text and "no evaluation" in text


def test_a_large_run_is_cut_to_size_and_keeps_each_updates_extremes(tmp_path, viewed, monkeypatch):
    def row(update, i):
        tokens = {"tokens": {"text": ["<"] * 9, "trained": [1] * 9}} if i == 0 else {}
        return sample_row(update, {21: 9.0, 42: -9.0}.get(i, 1.0), "<é>" * 10, extra={"row": i}, **tokens)

    folder = write_run(tmp_path / "run", [row(n, i) for n in range(1, 51) for i in range(64)], num_generations=4)
    monkeypatch.setattr(view, "PAGE_SIZE", 300_000)
    _, data = viewed(folder)
    (run,) = data["runs"]
    assert (tmp_path / "page.html").stat().st_size < 300_000 + 100_000  # The rest is the page's own code.
    assert len(run["updates"]) == 50 and "of the 3,200 stored" in run["how_chosen"] and "its best" in run["how_chosen"]
    for update in run["updates"]:
        groups = {group["number"]: group for group in update["groups"]}
        rows = {row["extra"]["row"]: row for group in groups.values() for row in group["rows"]}
        assert len(rows) < 64 and rows.keys() >= {0, 20, 21, 22, 23, 42} and "tokens" in rows[0]
        assert groups[5]["mean"] == 3 and groups[0]["tied"] and not groups[5]["tied"]

    _, data = viewed(folder, "--updates", "7", "30")
    (run,) = data["runs"]
    assert [update["update"] for update in run["updates"]] == [7, 30] and len(rows_in(run)) == 128
    assert run["how_chosen"].endswith("128 stored responses of the updates that --updates chose (7, 30).")


def test_held_out_responses_are_paired_by_their_rows_and_share_the_limit_on_size(tmp_path, viewed, monkeypatch):
    held_out = [sample_row(n, 1.0, f"{i} at {n}", prompt="the same") for n in (0, 1, 2) for i in range(400)]
    folder = write_run(tmp_path / "run", [sample_row(2, 1.0)], [{"update": n} for n in (0, 1, 2)], held_out)
    lines = (folder / "held_out.jsonl").read_text().splitlines(keepends=True)
    (folder / "held_out.jsonl").write_text("".join(["damaged\n", *lines[1:]]))

    def held(*words):
        found = viewed(folder, *words)[1]["runs"][0]["held_out"]
        return found, [[row and row["response"] for row in case] for case in found["cases"]]

    found, texts = held()
    assert found["titles"] == ["before", "after"] and found["gaps"] == []
    assert texts == [[None, "0 at 2"]] + [[f"{i} at 0", f"{i} at 2"] for i in range(1, 400)]
    assert held("--updates", 1)[1][7] == ["7 at 0", "7 at 1", "7 at 2"]
    monkeypatch.setattr(view, "PAGE_SIZE", 30_000)
    found, texts = held()
    assert len(texts) == 50 and "has 50 of 400 rows" in found["gaps"][0]


def test_an_older_run_that_was_resumed_has_its_few_samples_beside_the_new_rows(tmp_path, viewed):
    evaluations = [{"update": n, "samples": [[f"p{i}", "old"] for i in range(2)]} for n in (0, 1)]
    held_out = [sample_row(1, 1.0, "new", prompt=f"p{i // 2}") for i in range(6)]
    _, data = viewed(write_run(tmp_path / "run", [sample_row(1, 1.0)], evaluations, held_out, eval_samples=2))
    found = data["runs"][0]["held_out"]
    assert [before and before["prompt"] for before, _ in found["cases"]] == ["p0", None, "p1", None, None, None]
    assert "only a few" in found["gaps"][0]


def test_a_sample_that_is_given_as_turns_keeps_them(tmp_path, viewed):
    turns = [{"by": "policy", "text": "[2*3]"}, {"by": "environment", "text": " 6"}]
    folder = write_run(tmp_path / "run", [sample_row(1, 1.0)], [{"samples": [["p", turns]]}], environment_name="tool")
    found = viewed(folder)[1]["runs"][0]["held_out"]
    assert found["cases"] == [[{"prompt": "p", "conversation": turns}]] and "environment" not in str(found["gaps"])


def test_the_summary_counts_the_held_out_prompts_or_says_that_it_cannot(tmp_path, viewed):
    assert "held-out prompts (1)" in viewed(write_run(tmp_path / "run", [sample_row(1, 1.0)], held_out_prompts=1))[0]
    assert "not recorded" in viewed(RELEASED / "ppo_chats")[0]


def test_a_short_script_that_is_still_going_opens(tmp_path, viewed):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/settings.json").write_text(json.dumps({"script": "minimal/sft.py", "num_updates": 9}))
    text, _ = viewed(tmp_path / "run")
    assert "(minimal/sft.py)" in text and "still going" in text and "0 of 9" not in text


def test_the_pages_use_nothing_that_stops_safari_before_16_4():
    for script in (ROOT / "tools/rlhf_tools/pages").rglob("*.js"):
        assert not re.search(r"\(\?<[=!]|:dir\(", script.read_text("utf-8")), script


def test_a_long_runs_curves_are_averaged(tmp_path, viewed):
    _, data = viewed(write_run(tmp_path / "run", [sample_row(2000, 1.0)]))
    kl = data["charts"][1]
    assert kl["updates"][:2] == [2, 4] and kl["lines"][0][:2] == [0.15, 0.35]


def test_text_stays_text(tmp_path, viewed):
    samples = [sample_row(1, 1.0, HOSTILE + "\ud800", rewards={HOSTILE: 1.0})]
    text, data = viewed(write_run(tmp_path / "<b>", samples, stop_text=HOSTILE, model=HOSTILE + "\ud800"))
    assert "<b>" not in (tmp_path / "page.html").read_text("utf-8") and HOSTILE in text
    assert rows_in(data["runs"][0])[0]["response"] == HOSTILE + "\ud800"


def test_bad_input_is_refused_and_loses_nothing(tmp_path):
    folder = write_run(tmp_path / "run", [sample_row(1, 1.0)])
    damaged = write_run(tmp_path / "damaged", [sample_row(1, 1.0)])
    (damaged / "metrics.jsonl").write_text("{}\nnot a row\n{}\n")
    (tmp_path / "mine.html").write_text("my work")
    for words, message in [
        ([tmp_path / "absent"], "There is no folder"),
        ([tmp_path], "not a run folder.*Did you mean"),
        ([damaged], "Line 2 of .* is damaged"),
        ([folder, "--updates", "2"], "from 1 to 1"),
        ([folder, "--output", tmp_path / "mine.html"], "will not replace it"),
        ([folder, "--output", tmp_path], "is a folder"),
        ([folder, "--output", tmp_path / "absent/page.html"], "Cannot write in"),
    ]:
        with pytest.raises(SystemExit, match=message):
            view.main(["--output", str(tmp_path / "page.html"), *map(str, words)])
    assert (tmp_path / "mine.html").read_text() == "my work" and not (tmp_path / "page.html").exists()


def without_the_install(*words, path=(), cwd):
    """Run Python with the libraries, but without whatever an install of the project has added to its start."""
    libraries = [entry for entry in sys.path if entry.endswith("-packages")] or [sysconfig.get_path("purelib")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, path), *libraries])}
    done = subprocess.run([sys.executable, "-S", *words], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_viewer_runs_in_a_clone_that_is_not_installed(tmp_path):
    without_the_install(ROOT / "tools/view.py", RELEASED / "ppo_chats", cwd=tmp_path)
    assert data_in(tmp_path / "run.html")["runs"][0]["name"] == "ppo_chats"


ALL_COMMANDS = """
import importlib.metadata, io, sys
model, run = sys.argv[1:]
(ours,) = importlib.metadata.distributions(name="plain-rlhf", path=sys.path[1:2])
commands = {entry.name: entry.load() for entry in ours.entry_points}
sys.stdin = io.StringIO("w7")
commands["rlhf-view"]([run])
commands["rlhf-compare"]([run])
commands["rlhf-ask"]([model])
commands["rlhf-label"]([model, "--pairs", "2"])
open("first.jsonl", "w").write('{"prompt": "p", "chosen": "a", "rejected": "b"}')
commands["rlhf-join-labels"](["first.jsonl"])
print(sys.modules["rlhf_tools"].__file__)
"""


def test_a_wheel_has_the_commands_and_no_package_named_tools(tiny, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in "rlhf_support", "tools":
        shutil.copytree(ROOT / name, source / name)
    for name in "pyproject.toml", "README.md", "ppo.py", "grpo.py", "rewards.py":
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    assert not (site / "tools").exists()

    run = write_run(tmp_path / "run", [sample_row(1, 1.0)], [{"update": 1, "score": 1}])
    printed = without_the_install("-c", ALL_COMMANDS, tiny(), run, path=[site], cwd=tmp_path)
    assert str(site / "rlhf_tools") in printed and "> w7" in printed and (tmp_path / "comparison.png").exists()
    assert read_jsonl(tmp_path / "joined.jsonl")[0]["chosen"] == "a"
    assert "uPlot=function" in (tmp_path / "run.html").read_text("utf-8") and data_in(tmp_path / "label.html")["pairs"]


def test_a_run_that_only_evaluates_opens(script, tiny, tmp_path, viewed):
    script.train(small(script, tiny(), output_dir=str(tmp_path / "run"), num_updates=0), [toy_reward], PROMPTS)
    text, data = viewed(tmp_path / "run")
    assert data["charts"] == [] and data["runs"][0]["held_out"]["titles"] == ["before"]
    assert "still going" not in text
