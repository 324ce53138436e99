"""tools/compare.py, on folders whose right table can be worked out by hand."""

import json
import shutil
import warnings

import compare
import pytest
import transformers
from helpers import PROMPTS, ROOT, small, toy_reward
from markdown_it import MarkdownIt
from pages import write_jsonl
from scipy import stats

import grpo
import ppo


@pytest.fixture
def folder(tmp_path):
    def make(score, seed, updates=2, **settings):
        path = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        path.mkdir()
        config = {"seed": seed, "num_updates": 2, "kl_coef": 0.0, "output_dir": str(path)} | settings
        (path / "config.json").write_text(json.dumps(config))
        (path / "metrics.jsonl").write_text((json.dumps({"objective/score": score}) + "\n") * updates)
        (path / "eval.jsonl").write_text("".join(json.dumps({"score": x}) + "\n" for x in (0, score)))
        return str(path)

    return make


def test_groups_intervals_and_verdicts(folder, tmp_path, capsys):
    scores = {0.0: [1, 2, 3], 0.1: [2, 3, 4], 0.2: [11, 12, 13], 0.3: [50]}
    folders = [folder(x, seed, kl_coef=kl, device=seed) for kl, xs in scores.items() for seed, x in enumerate(xs)]
    compare.main([*folders, "--output", str(tmp_path / "a.png")])
    # Student's t is 4.303 with 2 degrees of freedom, and 2.776 with 4. Each standard deviation is 1.
    assert capsys.readouterr().out.splitlines()[2:6] == [
        "| kl_coef=0.0 | 3 | 2.000 ± 2.484 |  |",
        "| kl_coef=0.1 | 3 | 3.000 ± 2.484 | +1.000 ± 2.267, within the noise |",
        "| kl_coef=0.2 | 3 | 12.000 ± 2.484 | +10.000 ± 2.267, beyond the noise |",
        "| kl_coef=0.3 | 1 | 50.000 (no interval from one seed) | +48.000, but one seed cannot tell that from noise |",
    ]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_an_edited_script_is_another_setting(folder):
    runs = [compare.Path(folder(1, 1)) for _ in range(2)]
    for path, text in zip(runs, "ab", strict=True):
        (path / "script.py").write_text(text)
    assert [label[:7] for label in compare.group([compare.read_run(path) for path in runs])] == ["script="] * 2


def test_what_would_mislead_is_refused(folder, tmp_path):
    for words, message in [
        ([folder(1, 1), folder(2, 1)], "same settings and seed"),
        ([folder(1, 1, updates=1)], "has 1 of 2 updates"),
        ([folder(1, 1), "--metric", "pass@8"], "Choose a --metric from score, objective/score"),
        ([str(tmp_path)], "not a run folder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            compare.main(words)


@pytest.fixture
def compared(tmp_path, capsys):
    """Return the cells of the table's rows, as a Markdown reader sees them."""

    def run(*words):
        capsys.readouterr()
        with warnings.catch_warnings(action="error"):
            compare.main([*map(str, words), "--output", str(tmp_path / "a.png")])
        tokens = MarkdownIt().enable("table").parse(capsys.readouterr().out)
        cells = [tokens[i + 1].children for i, token in enumerate(tokens) if token.type == "td_open"]
        assert all(part.type in ("text", "code_inline") for cell in cells for part in cell)
        texts = ["".join(part.content for part in cell) for cell in cells]
        return [texts[i : i + 4] for i in range(0, len(texts), 4)]

    return run


def test_equal_policies_get_equal_figures_whatever_their_scores_scale(tiny, tmp_path, compared):
    def offset_reward(completion_ids):
        return [5 + score for score in toy_reward(completion_ids)]

    same = dict(learning_rate=0.0, num_updates=1, temperature=1.0, stop_token="eos", max_prompt_length=16)
    variants = [(ppo, {"normalize_scores": True}), (ppo, {"normalize_scores": False}), (grpo, {})]
    folders = []
    for script, settings in variants:
        for seed in 1, 2:
            folders.append(tmp_path / str(len(folders)))
            cfg = small(script, tiny(), output_dir=str(folders[-1]), seed=seed, **same, **settings)
            script.train(cfg, [offset_reward], PROMPTS)
    rows = compared(*folders)
    assert len(rows) == 3 and len({figure for _, _, figure, _ in rows}) == 1 and 4 < float(rows[0][2][:5]) < 6
    assert rows[1][3].startswith("+0.000") and rows[2][3].startswith("+0.000") and "trainer=grpo.py" in rows[2][0]

    curves, _ = compare.plot(compare.group([compare.read_run(folder) for folder in folders]), "score").axes
    normalised, plain, _ = (line.get_ydata() for line in curves.lines)
    assert normalised == plain and 4 < plain < 6
    with pytest.raises(SystemExit, match="a scale of its own"):
        compared(*folders, "--metric", "score_error")


def test_a_run_without_its_last_evaluation_is_refused(folder, compared):
    stopped, unevaluated, whole = (compare.Path(folder(1, seed)) for seed in (1, 2, 3))
    write_jsonl(stopped / "eval.jsonl", [{"update": 0, "score": 0}])
    with pytest.raises(SystemExit, match="last evaluated after 0 of its 2 updates"):
        compared(stopped)

    write_jsonl(unevaluated / "eval.jsonl", [])
    for path in unevaluated, whole:
        write_jsonl(path / "metrics.jsonl", [{"objective/score": 1, "response/length": 9}] * 2)
    write_jsonl(whole / "eval.jsonl", [{"update": 2, "score": 1, "response/length": 3}])
    for metric in "score", "response/length":
        with pytest.raises(SystemExit, match="--eval_every 0"):
            compared(whole, unevaluated, "--metric", metric)
    assert compared(whole, unevaluated, "--metric", "objective/score")[0][1:3] == ["2", "1.000 ± 0.000"]


def test_a_setting_that_an_older_run_lacks_has_its_default(tmp_path, compared):
    old = shutil.copytree(ROOT / "tests/released/435035e/grpo_extended", tmp_path / "old")
    config = json.loads((old / "config.json").read_text()) | {"num_updates": 2}
    (old / "config.json").write_text(json.dumps(config))
    added = json.loads(json.dumps(vars(grpo.Config()))) | config
    for name, settings in [("same", {"seed": 2}), ("bonus", {"seed": 3, "entropy_coef": 0.5})]:
        shutil.copytree(old, tmp_path / name)
        (tmp_path / name / "config.json").write_text(json.dumps(added | settings))
    rows = compared(old, tmp_path / "same", tmp_path / "bonus")
    assert [row[:2] for row in rows] == [["entropy_coef=0.0", "2"], ["entropy_coef=0.5", "1"]]


def test_an_edited_environment_is_another_group_and_other_rewards_are_not_compared(folder, compared):
    edits = [folder(1, seed, function_checksums={"environment game": text}) for seed, text in enumerate("aab")]
    assert [row[:2] for row in compared(*edits)] == [
        ["source of environment game=a", "2"],
        ["source of environment game=b", "1"],
    ]
    assert compared(*edits)[1][3].endswith("may be the cause: source of environment game")
    weighted = [folder(w * x, x, reward_names=["right"], reward_weights=[w]) for w in (1, 99) for x in (8, 9)]
    assert compared(*weighted)[1][3] == "not compared, since its rewards or their weights differ"


@pytest.mark.parametrize(
    "changed, reason, older_reason",
    [
        ("data", "may be the cause: held_out, data", "data_or_rewards"),
        ("start", "may be the cause: starting_weights", "start_or_reward_model"),
        ("reward", "not compared, since a reward model", "start_or_reward_model"),
    ],
)
def test_what_changed_under_one_path_makes_another_group(changed, reason, older_reason, tiny, tmp_path, compared):
    start, reward = shutil.copytree(tiny(), tmp_path / "start"), shutil.copytree(tiny("reward"), tmp_path / "reward")
    data, folders = tmp_path / "prompts.txt", [tmp_path / f"run{seed}" for seed in range(3)]
    data.write_text("\n".join(PROMPTS))
    for seed, folder in enumerate(folders):
        if seed == 2 and changed == "data":
            data.write_text("\n".join(PROMPTS[:-1]))
        elif seed == 2:
            kind = transformers.GPT2LMHeadModel if changed == "start" else transformers.GPT2ForSequenceClassification
            model = kind.from_pretrained(tmp_path / changed)
            next(model.parameters()).data += 0.1
            model.save_pretrained(tmp_path / changed)
        given = dict(dataset=str(data), reward_funcs=[str(reward)], num_updates=1, seed=seed, output_dir=str(folder))
        grpo.train(small(grpo, start, **given))
    first, second = compared(*folders)
    assert (first[1], second[1]) == ("2", "1") and reason in second[3] and "_or_" not in second[0]

    for folder in folders[::2]:  # An earlier release has its checksums only in the checkpoint.
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"checksums"}}))
    first, second = compared(*folders)
    assert (first[1], second[1]) == ("2", "1") and older_reason in second[3]


def test_any_text_in_a_setting_stays_text(folder, compared):
    values = ["<|end|>", "a\nb", "</call>", r"$\boxed{}$", "`_a_`", "None", "\u4e2d\\|"]
    rows = compared(*(folder(1, 1, stop_text=value) for value in values))
    assert [json.loads(label.removeprefix("stop_text=")) for label, *_ in rows] == values


def test_small_and_constant_figures_can_be_read(folder, compared):
    scores = {0: [1e-4, 2e-4, 3e-4], 1: [2e-4, 3e-4, 4e-4], 2: [1, 1, 1]}
    rows = compared(*(folder(x, seed, kl_coef=kl) for kl, xs in scores.items() for seed, x in enumerate(xs)))
    assert rows[1][2:] == ["0.00030 ± 0.00025", "+0.00010 ± 0.00023, within the noise"]
    assert rows[2][2] == "1.000 ± 0.000"
    assert compare.verdict([0.1] * 3, [0.7] * 3) == "-0.600, but no seed differs from another, so the noise is unknown"


def test_the_key_of_twenty_groups_with_nine_settings_covers_no_panel(folder):
    settings = [{f"a_rather_long_setting_{i}": number for i in range(9)} for number in range(20)]
    groups = compare.group([compare.read_run(compare.Path(folder(1, 1, **each))) for each in settings])
    figure = compare.plot(groups, "score")
    figure.draw_without_rendering()
    (key,) = figure.legends
    box = key.get_window_extent()
    assert all("setting_8" in text.get_text() for text in key.get_texts())
    assert box.y0 >= 0 and box.x1 <= figure.bbox.x1
    assert all(box.y1 <= axis.get_tightbbox().y0 and axis.bbox.height > 2 * figure.dpi for axis in figure.axes)
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 20


def test_the_interval_is_welchs_and_not_the_pooled_one():
    unsteady, steady = [1.0, 3.0, 5.0], [0.0, 0.1, -0.1] * 4
    assert stats.ttest_ind(unsteady, steady).pvalue < 0.001  # Pooling would find a difference.
    half_width = stats.ttest_ind(unsteady, steady, equal_var=False).confidence_interval().high - 3
    assert compare.verdict(unsteady, steady) == f"+3.000 ± {half_width:.3f}, within the noise"


def test_an_output_that_is_no_picture_is_refused(folder):
    run = compare.Path(folder(1, 1))
    with pytest.raises(SystemExit, match="does not name a picture"):
        compare.main([str(run), "--output", str(run / "config.json")])


@pytest.mark.parametrize("given, name", [("a.png", "a.png"), ("a", "a.png"), ("a.svg", "a.svg")])
def test_only_its_own_picture_is_replaced(given, name, folder, tmp_path):
    words = [folder(1, 1), "--output", str(tmp_path / given)]
    compare.main(words)
    compare.main(words)
    compare.Figure().savefig(tmp_path / name)
    other = (tmp_path / name).read_bytes()
    with pytest.raises(SystemExit, match="will not replace it"):
        compare.main(words)
    assert (tmp_path / name).read_bytes() == other


def test_what_else_could_explain_a_difference_is_said(folder):
    def cautions(*folders):
        return " ".join(compare.cautions(compare.group([compare.read_run(compare.Path(path)) for path in folders])))

    recorded = folder(1, 1, function_checksums={"reward right": "a"}, checksums={"data": 1})
    assert cautions(recorded, folder(1, 1, kl_coef=0.1, checksums={"data": 1})) == ""
    assert "not tested alike, since they differ in eval_size" in cautions(folder(1, 1), folder(1, 1, eval_size=2))
    assert "a changed input may not show" in cautions(recorded, folder(1, 2))
