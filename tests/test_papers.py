"""The papers' grader fails the untouched script, and passes a method whose answer is public.

No solution to the three papers may be in this repository, so the passing case is CISPO, which grpo.py implements.
"""

import ast
import json
import re
import shutil
import sys

import pytest
from helpers import ROOT
from replay import CASES, load_script

sys.path.insert(0, str(ROOT / "assignments"))

import handouts  # noqa: E402
from papers import experiment, grade  # noqa: E402
from papers.methods import METHODS  # noqa: E402

PLAIN = (ROOT / "minimal/grpo.py").read_text("utf-8")
each_paper = pytest.mark.parametrize("name", METHODS)


def edited(text, *changes):
    for old, new in changes:
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


def cispo(*changes):
    """The short script with CISPO's loss, averaged over all tokens, and then any other changes."""
    loss = "policy_loss(logprobs, old_logprobs[rows], advantages[rows], *clip)"
    weight = "(logprobs - old_logprobs[rows]).exp().clamp(max=cfg.cap).detach()"
    average = "((losses * real).sum(1) / real.sum(1)).mean()", "(losses * real).sum() / real.sum()"
    return edited(PLAIN, (loss, f"-advantages[rows] * {weight} * logprobs"), average, *changes)


def rewrite(case, change):
    spec = grade.read_case(case)
    change(spec)
    (case / "case.json").write_text(json.dumps(spec))


@pytest.fixture
def case(tmp_path, monkeypatch):
    """TRL's recording of CISPO, laid out as a paper. Hints are stored in a file of the test's own."""

    def as_a_paper(spec):
        spec["method"] = {"name": "cispo", "cap": spec["flags"].pop("cispo_cap")}
        spec["flags"]["preset"] = "grpo"

    folder = shutil.copytree(CASES / "cispo", tmp_path / "recordings/cispo")
    rewrite(folder, as_a_paper)
    monkeypatch.setattr(grade, "MISTAKES", shutil.copy(grade.MISTAKES, tmp_path / "mistakes.json"))
    return folder


@pytest.fixture
def submit(case, tmp_path, capsys):
    """submit(text, *flags) grades a script on that recording, and returns the exit status and what was printed."""

    def run(text, *flags):
        (tmp_path / "my_cispo.py").write_text(text, "utf-8")
        status = grade.main([str(tmp_path / "my_cispo.py"), "--recordings", str(case.parent), *flags])
        return status, " ".join(capsys.readouterr().out.split())

    return run


@each_paper
def test_a_handout_is_the_short_script_with_only_its_recordings_settings_added(name, tmp_path):
    text = handouts.paper_handout(name)
    pairs = zip(ast.parse(text).body[1:], ast.parse(PLAIN).body[1:], strict=True)
    assert [given.name for given, whole in pairs if ast.dump(given) != ast.dump(whole)] == ["Config"]
    (tmp_path / "mine.py").write_text(text, "utf-8")
    ours, plain = (vars(load_script(path).Config()) for path in (tmp_path / "mine.py", ROOT / "minimal/grpo.py"))
    assert ours.keys() - plain.keys() == grade.method_settings(grade.RECORDINGS / name).keys()
    assert max(map(len, text.splitlines())) <= 100


@each_paper
def test_the_unedited_script_fails_and_is_told_that_it_is_plain_grpo(name, capsys):
    assert grade.main([str(ROOT / "minimal/grpo.py"), "--paper", name]) == 1
    said = capsys.readouterr().out
    assert "FAIL  replay" in said and "still trains as plain GRPO" in said, said


def test_a_folder_of_untouched_handouts_is_graded_by_their_names(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handouts.main(["homework"])
    assert grade.main(["homework/papers"]) == 1
    said = capsys.readouterr().out
    assert all(f"my_{name}.py, on the reference run of {name}" in said for name in METHODS), said
    assert said.count("FAIL  settings") == said.count("FAIL  replay") == len(METHODS), said


def test_a_public_answer_passes(submit):
    status, said = submit(cispo())
    assert status == 0 and "pass replay" in said, said


def test_a_folder_passes_only_if_it_has_every_paper(case, tmp_path, capsys):
    (tmp_path / "my_cispo.py").write_text(cispo(), "utf-8")
    command = [str(tmp_path), "--recordings", str(case.parent)]
    assert grade.main(command) == 0
    shutil.copytree(grade.RECORDINGS / "sapo", case.parent / "sapo")
    assert grade.main(command) == 1 and "has no script for sapo" in capsys.readouterr().out


@pytest.mark.parametrize("part, setting", [("method", {"cap": 5.0}), ("flags", {"temperature": 1.0})])
def test_the_settings_are_those_of_case_json(part, setting, case, submit):
    rewrite(case, lambda spec: spec[part].update(setting))
    status, said = submit(cispo())
    assert status == 1 and "FAIL replay" in said, said


def test_a_setting_that_is_written_into_the_code_fails(case, submit):
    status, said = submit(cispo(("cfg.cap", str(grade.method_settings(case)["cap"]))))
    assert status == 1 and "never reads `cfg.cap`" in said and "pass replay" in said, said


def test_a_remembered_mistake_is_named_however_it_is_written_and_whatever_the_recording(case, submit):
    assert "is not stored" in submit(cispo(("/ real.sum()", "/ 0")), "--remember", "It divides by 0.")[1]
    submit(cispo(("max=cfg.cap", "min=cfg.cap")), "--remember", "The first wording.")
    submit(cispo(("max=cfg.cap", "min=cfg.cap")), "--remember", "The cap is a floor.")
    rewrite(case, lambda spec: spec["method"].update(cap=2.0))
    assert "Likely mistake: The cap is a floor." in submit(cispo(("clamp(max=cfg.cap)", "clamp_min(cfg.cap)")))[1]
    assert "none of the single mistakes" in submit(cispo(("-advantages[rows]", "advantages[rows]")))[1]
    assert "missing its `[rows]`" in submit(cispo(("-advantages[rows]", "-advantages")))[1]


def test_a_known_mistake_that_the_recording_cannot_show_fails(case, submit):
    temperature = grade.read_case(case)["flags"]["temperature"]
    right_only_here = cispo(("logits = logits / cfg.temperature", f"logits = logits / {temperature}"))
    assert "undo that change" in submit(right_only_here, "--remember", "The temperature is fixed.")[1]
    status, said = submit(right_only_here)
    assert status == 1 and "acts like this mistake: The temperature is fixed." in said, said
    assert "acts like" not in submit(cispo())[1]


def test_a_declared_setting_reaches_what_the_config_derives_from_it(submit):
    last = "    max_grad_norm: float = 1.0\n"
    derived = "    cap: float = 9.0\n\n    def __post_init__(self):\n        self.ceiling = self.cap\n\n"
    status, said = submit(cispo(("cfg.cap", "cfg.ceiling"), (last, last + derived)))
    assert status == 0, said


@pytest.mark.parametrize(
    "right, wrong, hint",
    [
        ("-advantages[rows]", "-2 * advantages[rows]", "first differs at step 1"),
        ("max=cfg.cap", "max=2 * cfg.cap", "first differs at step 2"),
        ("/ real.sum()", "/ 0", "not finite"),
        ("cfg.cap", "cfg.limit", "'limit' at line"),
    ],
)
def test_an_unknown_mistake_is_told_where_to_look(right, wrong, hint, submit):
    status, said = submit(cispo((right, wrong)))
    assert status == 1 and hint in said, said


@pytest.mark.parametrize(
    "line, cause",
    [
        ("my_sapo.py", "Nothing to grade"),
        ("docs", "Nothing to grade"),
        ("minimal/grpo.py", "Which paper"),
        ("minimal/grpo.py --paper gremlins", "no reference run of gremlins"),
        ("minimal --paper sapo", "for one script"),
        ("minimal/grpo.py --recordings docs", "has no reference run"),
    ],
)
def test_bad_input_is_refused_with_its_cause(line, cause, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="2"):
        grade.main(line.split())
    assert cause in capsys.readouterr().err


def test_each_paper_has_an_experiment_that_runs_the_students_script(tmp_path, capsys, monkeypatch):
    assert list(experiment.CASES) == list(METHODS)
    short = {case: (pay, flags | {"num_updates": 4}) for case, (pay, flags) in experiment.CASES["top_entropy"].items()}
    monkeypatch.setitem(experiment.CASES, "top_entropy", short)
    monkeypatch.setattr(experiment, "RATES", [0.01])
    path = tmp_path / "my_top_entropy.py"
    path.write_text(edited(handouts.paper_handout("top_entropy"), ("loss.backward()", "(-loss).backward()")))
    experiment.main([str(path)])
    means = [float(mean) for mean in re.findall(r"mean ([\d.]+)", capsys.readouterr().out)]
    assert means[0] > means[1] and means[2] > means[3] and path.with_suffix(".png").exists()
