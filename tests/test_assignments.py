"""The grader passes the solutions and explains the usual mistakes, and each faulty run shows its own symptom."""

import ast
import functools
import random
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

sys.path[:0] = [str(ROOT / "assignments"), str(ROOT / "assignments/solutions")]

import faulty_runs  # noqa: E402
import grade  # noqa: E402
import handouts  # noqa: E402
import optimum  # noqa: E402
from faulty_runs import symptoms  # noqa: E402

each_script = pytest.mark.parametrize("name", ["ppo", "grpo"])


def solution(name):
    return (ROOT / f"minimal/{name}.py").read_text("utf-8")


@pytest.fixture
def submit(tmp_path, capsys):
    """submit(file_name, text) grades a file, and returns the exit status and what was printed."""

    def run(file_name, text, *flags):
        (tmp_path / file_name).write_text(text, "utf-8")
        return grade.main([str(tmp_path / file_name), *map(str, flags)]), capsys.readouterr().out

    return run


# ---- Write your own PPO and GRPO -------------------------------------------------------------------------------------


@each_script
def test_a_handout_is_the_short_script_with_only_its_key_functions_emptied(name):
    text, emptied = handouts.handout(name), []
    for given, whole in zip(ast.parse(text).body[1:], ast.parse(solution(name)).body[1:], strict=True):
        if ast.dump(given) != ast.dump(whole):
            emptied.append(given.name)
            assert ast.dump(given.args) == ast.dump(whole.args) and ast.get_docstring(given) == ast.get_docstring(whole)
            assert [type(statement) for statement in given.body] == [ast.Expr, ast.Raise]
    assert emptied == list(handouts.TASKS[name]) and max(map(len, text.splitlines())) <= 100


def test_the_commands_work_from_any_folder_and_untouched_handouts_are_all_to_do(tmp_path):
    def run(command):
        words = [sys.executable, ROOT / f"assignments/{command}.py", "homework"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert run("handouts").returncode == 0
    graded = run("grade")
    assert graded.returncode == 1 and graded.stdout.count("  todo  ") == 6 + 5 + 7, graded.stdout + graded.stderr
    (tmp_path / "homework/my_ppo.py").write_text("my work")
    assert run("handouts").returncode == 2 and (tmp_path / "homework/my_ppo.py").read_text() == "my work"


@each_script
def test_the_solution_passes_every_stage(name, submit):
    status, said = submit(f"my_{name}.py", solution(name))
    assert status == 0 and "pass  replay" in said and "pass  optimum" in said, said


def changed(name, right, wrong):
    assert solution(name).count(right) == 1
    return solution(name).replace(right, wrong)


# The function, its right code, the mistake, and words that the hint must have.
IN_BOTH = [
    ("find_stops", "is_stop.cumsum(1) - is_stop.long()", "is_stop.cumsum(1)", "never learn when to stop"),
    ("find_stops", "return stops_before == 0,", "return (stops_before == 0).long(),", "must be boolean"),
    ("forward", "slice(-responses.shape[1] - 1, -1)", "slice(-responses.shape[1], None)", "off by one"),
    ("forward", "logits = logits / cfg.temperature", "pass", "temperature must divide"),
    ("forward", 'ids, "attention_mask": mask, ', 'ids, "attention_mask": mask * 0 + 1, ', "Pass `attention_mask`"),
    ("forward", "logits.log_softmax(-1)", "logits", "These are logits"),
    ("forward", "logits.log_softmax(-1)", "logits.detach().log_softmax(-1)", "no gradient"),
    ("policy_loss", "return torch.maximum(plain, clipped)", "return -torch.maximum(plain, clipped)", "sign is wrong"),
    ("policy_loss", "torch.maximum(plain, clipped)", "torch.minimum(plain, clipped)", "the smaller loss"),
    ("policy_loss", "torch.maximum(plain, clipped)", "plain", "Nothing is clipped"),
    ("policy_loss", "torch.maximum(plain, clipped)", "clipped", "wrong way is stuck"),
    ("policy_loss", "torch.maximum(plain, clipped)", "-advantages * ratio.clamp(max=1.2)", "negative advantage"),
    ("policy_loss", "torch.maximum(plain, clipped)", "torch.maximum(plain, clipped).mean()", "should have shape"),
    ("policy_loss", "(logprobs - old_logprobs).exp()", "(old_logprobs - logprobs).exp()", "upside down"),
    ("policy_loss", "(logprobs - old_logprobs).exp()", "(logprobs - old_logprobs).exp().detach()", "gradient is not"),
    ("policy_loss", "(logprobs - old_logprobs).exp()", "logprobs.exp() / (old_logprobs.exp() + 1e-8)", "unlikely"),
    ("policy_loss", "(logprobs - old_logprobs).exp()", "logprobs.exp() / old_logprobs.exp()", "unlikely"),
    ("policy_loss", "torch.maximum(plain, clipped)", "torch.maximum(plain, clipped.detach())", "term is detached"),
    ("forward", "logits.log_softmax(-1)", "logits.softmax(-1).log()", "rounds to 0"),
    ("forward", "logits.log_softmax(-1)", "(logits.softmax(-1) + 1e-12).log()", "rounds to 0"),
]
IN_PPO = [
    ("forward", ', "position_ids": places}', "}", "the model counts it"),
    ("find_stops", "is_stop[:, : cfg.stop_after]", "is_stop[:, : cfg.stop_after + 1]", "from its first token on"),
    ("find_stops", "is_stop[:, : cfg.stop_after] = False", "pass", "from column `stop_after`"),
    ("forward", "hidden_states[-1][:, before]", "hidden_states[-1][:, prompt_ids.shape[1] :]", "has seen the token"),
    ("whiten", "var(correction=ddof)", "var()", "divides by n - 1"),
    ("whiten", "values[mask].mean(), values[mask].var", "values.mean(), values.var", "Masked entries enter"),
    ("whiten", "1e-8) * mask", "1e-8)", "must become 0"),
    ("whiten", "variance + 1e-8", "variance", "become NaN"),
    ("whiten", "return (values - mean)", "return values.sub_(mean)", "in place"),
    ("gae", "reversed(range(rewards.shape[1]))", "range(rewards.shape[1])", "the wrong way"),
    ("gae", "next_value = next_advantage =", "next_value, next_advantage = values[:, -1],", "bootstraps"),
    ("gae", "gamma * next_value", "next_value", "gamma discounts the next value"),
    ("gae", "gamma * lam * next_advantage", "lam * next_advantage", "by gamma as well"),
    ("gae", "    return advantages\n", "    return advantages + values\n", "These are returns"),
    ("value_loss", "0.5 * torch.maximum", "torch.maximum", "one half"),
    ("value_loss", "0.5 * torch.maximum", "0.5 * torch.minimum", "the smaller error"),
    ("value_loss", "old_values - clip, old_values + clip", "-clip, clip", "around 0"),
    ("value_loss", "old_values + clip)", "old_values + clip).detach()", "term is detached"),
    ("whiten", "variance + 1e-8", "variance + 1e-16", "before the square root"),
]
IN_GRPO = [
    ("forward", ', "position_ids": positions(mask)}', "}", "the model counts it"),
    ("find_stops", "end_ids(tokenizer, policy)))", "end_ids(tokenizer, None)))", "generation config lists"),
    ("find_stops", "{tokenizer.eos_token_id, *", "{None if listed else tokenizer.eos_token_id, *", "config lists"),
    ("group_advantages", "scores.std(1, keepdim=True)", "scores.std(1, keepdim=True, correction=0)", "divides by G."),
    ("group_advantages", "scores.mean(1, keepdim=True)", "scores.mean()", "its own mean"),
    ("group_advantages", "scores.mean(1, keepdim=True)", "scores.mean(1)", "its own mean"),
    ("group_advantages", "scores.mean(1, keepdim=True)", "0", "no baseline"),
    ("group_advantages", "keepdim=True) + 1e-4", "keepdim=True)", "become NaN"),
    ("policy_loss", "1 - clip_low, 1 + clip_high", "1 - clip_high, 1 + clip_low", "from 1 - clip_low"),
    ("k3", "log_ratio + torch.exp(-log_ratio) - 1", "log_ratio", "holds nothing back"),
    ("k3", "log_ratio + torch.exp(-log_ratio) - 1", "torch.exp(log_ratio) - log_ratio - 1", "swapped"),
]
MISTAKES = [("ppo", *row) for row in IN_BOTH + IN_PPO] + [("grpo", *row) for row in IN_BOTH + IN_GRPO]


@pytest.mark.parametrize("name, function, right, wrong, hint", MISTAKES)
def test_a_usual_mistake_fails_its_own_function_with_a_hint(name, function, right, wrong, hint, submit):
    status, said = submit(f"my_{name}.py", changed(name, right, wrong))
    assert status == 1 and re.findall(r"FAIL  (\w+)", said) == [function] and hint in said, said


@pytest.mark.parametrize(
    "name, function, ours, theirs",
    [
        ("grpo", "forward", "logits.log_softmax(-1)", "(logits - logits.logsumexp(-1, keepdim=True))"),
        ("grpo", "policy_loss", "torch.maximum(plain, clipped)", "torch.where(plain >= clipped, plain, clipped.data)"),
        (
            "ppo",
            "value_loss",
            "values.clamp(old_values - clip, old_values + clip)",
            "old_values + (values - old_values).clamp(-clip, clip)",
        ),
    ],
)
def test_another_right_way_passes(name, function, ours, theirs, tmp_path):
    (tmp_path / "mine.py").write_text(changed(name, ours, theirs), "utf-8")
    grade.CHECKS[function](grade.replay.load_script(tmp_path / "mine.py"), name)


def test_a_handout_whose_find_stops_takes_no_policy_is_still_graded(tmp_path):
    text = changed("grpo", ", policy: Model | None = None) -> tuple:", "):")
    text = text.replace("end_ids(tokenizer, policy)))", "end_ids(tokenizer, None)))")
    (tmp_path / "mine.py").write_text(text, "utf-8")
    grade.CHECKS["find_stops"](grade.replay.load_script(tmp_path / "mine.py"), "grpo")


@each_script
def test_a_mistake_outside_the_functions_fails_the_replay(name, submit):
    status, said = submit(f"my_{name}.py", changed(name, "optimizer.zero_grad()", "pass"))
    assert status == 1 and re.findall(r"FAIL  (\w+)", said) == ["replay"], said


def test_a_sampler_that_does_not_follow_the_policy_fails_to_reach_the_optimum(submit):
    status, said = submit("my_ppo.py", changed("ppo", "output.logits[:, -1] /", "output.logits[:, -1] * 4 /"))
    assert status == 1 and re.findall(r"FAIL  (\w+)", said) == ["optimum"], said


def test_the_gap_closed_is_0_for_the_reference_and_1_for_the_target():
    world, target = optimum.ppo_target()
    assert [optimum.compare(policy, "ppo")[0] for policy in (world.reference, target)] == pytest.approx([0, 1])


def test_a_crash_is_shown_with_the_students_line(submit):
    status, said = submit("my_grpo.py", changed("grpo", "torch.exp(-log_ratio)", "exp(-log_ratio)"))
    assert status == 1 and "NameError" in said and re.search(r"at line \d+: return log_ratio \+ exp", said)
    status, said = submit("my_ppo.py", "def train(:\n")
    assert status == 1 and "SyntaxError" in said


@pytest.mark.parametrize("path", ["nowhere", "docs", "rewards.py"])
def test_nothing_to_grade_is_not_a_pass(path, capsys):
    with pytest.raises(SystemExit, match="2"):
        grade.main([str(ROOT / path)])
    assert "Nothing to grade" in capsys.readouterr().err


# ---- Diagnose this run -----------------------------------------------------------------------------------------------


@functools.cache
def curves(fault):
    return faulty_runs.train(faulty_runs.FAULTS.get(fault), seed=1)


@pytest.mark.parametrize("fault", [None, *faulty_runs.FAULTS])
def test_each_run_shows_its_own_symptom_and_no_other(fault):
    assert symptoms(curves(fault), curves(None)) == ([fault] if fault else [])


def test_the_command_draws_each_letters_fault_and_the_stored_answers_are_its_own(tmp_path, monkeypatch):
    stored, drawn, draw = grade.KEY.read_text("utf-8"), {}, faulty_runs.draw
    names = {id(fault): name for name, fault in faulty_runs.FAULTS.items()}
    runs = {name: curves(name) for name in [None, *faulty_runs.FAULTS]}

    def note(letter, faulty, healthy):
        drawn[letter] = symptoms(faulty, healthy)
        return draw(letter, faulty, healthy) if letter == "A" else faulty_runs.Figure()  # Drawing is slow.

    for folder in "diagnose", "solutions":
        (tmp_path / folder).mkdir()
    monkeypatch.setattr(faulty_runs, "HERE", tmp_path / "solutions")
    monkeypatch.setattr(faulty_runs, "train", lambda fault, seed: runs[names.get(id(fault))])
    monkeypatch.setattr(faulty_runs, "draw", note)
    faulty_runs.main([])

    assert (tmp_path / "solutions/answers.txt").read_text() == stored
    assert (tmp_path / "diagnose/answers.txt").read_text() == (ROOT / "assignments/diagnose/answers.txt").read_text()
    assert drawn == {letter: [fault] for letter, fault in grade.read_answers(grade.KEY).items()}
    pictures = [sorted(path.name for path in root.glob("diagnose/*.png")) for root in (tmp_path, ROOT / "assignments")]
    page = (ROOT / "assignments/diagnose/README.md").read_text("utf-8")
    assert pictures[0] == pictures[1] == re.findall(r"\((\w\.png)\)", page)
    assert [name for name in [*faulty_runs.FAULTS, *faulty_runs.PANELS] if f"| `{name}` |" not in page] == []


def test_the_answers_pass_and_a_wrong_one_gets_the_symptom_that_it_would_need(submit):
    assert submit("answers.txt", grade.KEY.read_text("utf-8"))[0] == 0
    key = grade.read_answers(grade.KEY)
    status, said = submit("answers.txt", f"A: {key['B']}\nb : {key['B'].upper()}  # why\nC: gremlins\nD:\n")
    assert status == 1 and "1 of 7" in said and "'gremlins' is not one of" in said and said.count("todo") == 4
    assert faulty_runs.FAULTS[key["B"]].symptom in said and faulty_runs.FAULTS[key["A"]].symptom not in said


@pytest.mark.parametrize(
    "text",
    [
        "E: no_clip (clipfrac is 0)",
        "e) No clip, since clipfrac is 0",
        "E. `no-clip` - see clipfrac\ne.g. at update 3",
        "\ufeff  E :no_clip.\r\n\r\nE:\r\n",
    ],
)
def test_an_answer_is_read_as_students_write_it(text, tmp_path):
    (tmp_path / "answers.txt").write_text(text, "utf-8")
    assert grade.read_answers(tmp_path / "answers.txt") == {"E": "no_clip"}


def test_a_folder_of_sheets_is_graded_whatever_else_their_names_say(tmp_path, capsys):
    for name in "answers_first.txt", "second-answers.txt":
        shutil.copy(grade.KEY, tmp_path / name)
    assert grade.main([str(tmp_path)]) == 0 and capsys.readouterr().out.count("7 of 7") == 2


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """Point the command and the grader at a copy of assignments/. Each run is just its fault's name."""
    folder = shutil.copytree(ROOT / "assignments", tmp_path / "clone/assignments")
    names = {id(fault): name for name, fault in faulty_runs.FAULTS.items()}
    monkeypatch.setattr(faulty_runs, "HERE", folder / "solutions")
    monkeypatch.setattr(grade, "KEY", folder / "solutions/answers.txt")
    monkeypatch.setattr(faulty_runs, "train", lambda fault, seed: names.get(id(fault)))
    monkeypatch.setattr(faulty_runs, "symptoms", lambda run, healthy: [run] if run else [])
    monkeypatch.setattr(faulty_runs, "draw", lambda *_: faulty_runs.Figure(figsize=(1, 1)))
    return folder


def filled(sheet, faults):
    return re.sub(r"^([A-G]):$", lambda found: f"{found[1]}: {faults[found[1]]}", sheet.read_text(), flags=re.M)


def test_answers_to_one_set_are_not_marked_with_the_key_to_another(clone, submit):
    to_the_stored_set = filled(clone / "diagnose/answers.txt", faulty_runs.deal(1))
    faulty_runs.main(["--seed", "7"])
    status, said = submit("answers.txt", to_the_stored_set)
    assert status == 1 and "are to the set 'practice'" in said and "of 7" not in said
    assert "the marks below mean nothing" in submit("answers.txt", to_the_stored_set.replace("set: practice", ""))[1]
    assert submit("answers.txt", filled(clone / "diagnose/answers.txt", faulty_runs.deal(7)))[0] == 0


def test_a_new_practice_set_does_not_overwrite_a_sheet_with_answers_in_it(clone, capsys):
    sheet = clone / "diagnose/answers.txt"
    work = filled(sheet, faulty_runs.deal(1))
    sheet.write_text(work)
    faulty_runs.main(["--seed", "7"])
    assert sheet.read_text() == work and "so it is kept" in capsys.readouterr().out


def test_a_private_set_follows_from_no_seed_and_is_graded_only_with_its_key(clone, submit, tmp_path, monkeypatch):
    drawn, draw, stored = {}, faulty_runs.draw, grade.KEY.read_text()

    def note(letter, faulty, healthy):
        drawn[letter] = faulty
        return draw()

    monkeypatch.setattr(faulty_runs, "draw", note)
    deals = set()
    for name in "first", "second", "exam":
        random.seed(0)
        faulty_runs.main(["--private", str(tmp_path / name)])
        assert grade.read_answers(tmp_path / name / "key.txt") == drawn
        deals.add(tuple(drawn.values()))
    assert len(deals) > 1 and grade.KEY.read_text() == stored  # Three deals agree by chance once in 3e10.

    sheet, key = tmp_path / "exam/diagnose/answers.txt", tmp_path / "exam/key.txt"
    assert {path.stem for path in sheet.parent.iterdir()} == {*faulty_runs.LETTERS, "README", "answers"}
    assert "for credit" in sheet.read_text() and not any(grade.read_answers(sheet).values())
    assert submit("answers.txt", filled(sheet, drawn), "--key", key)[0] == 0
    for text, flags in (filled(sheet, drawn), []), (stored, ["--key", key]):
        status, said = submit("answers.txt", text, *flags)
        assert status == 1 and "Not graded" in said
    with pytest.raises(SystemExit, match="2"):
        submit("answers.txt", stored, "--key", sheet)


def test_no_private_set_is_made_of_runs_that_do_not_show_their_faults(clone, tmp_path, monkeypatch):
    monkeypatch.setattr(faulty_runs, "symptoms", lambda run, healthy: [])
    with pytest.raises(SystemExit, match="nothing was written"):
        faulty_runs.main(["--private", str(tmp_path / "exam")])
    assert not (tmp_path / "exam").exists()


@pytest.mark.parametrize("folder, cause", [("clone/exam", "would publish the key"), (".", "Name a new folder")])
def test_a_private_key_goes_neither_into_the_repository_nor_over_another(folder, cause, clone, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        faulty_runs.main(["--private", str(tmp_path / folder)])
    assert cause in capsys.readouterr().err


# ---- Hand-ins as students leave them ---------------------------------------------------------------------------------


def right_sheet(form="{}: {}\n"):
    return "set: practice\n" + "".join(form.format(*answer) for answer in grade.read_answers(grade.KEY).items())


@pytest.mark.parametrize("place", ["import json\n", "    ratio = (logprobs - old_logprobs).exp()\n"])
def test_an_exit_in_a_script_fails(place, submit):
    status, said = submit(
        "my_grpo.py", changed("grpo", place, place + place[: place.index(place.strip())] + "raise SystemExit\n")
    )
    assert status == 1 and "SystemExit" in said


@pytest.mark.parametrize("name", ["my_ppo (1).py", "my_grpo_final.py", "My_PPO.py"])
def test_a_blank_script_under_another_name_fails_its_folder(name, tmp_path):
    (tmp_path / "answers.txt").write_text(right_sheet())
    assert grade.main([str(tmp_path)]) == 0
    (tmp_path / name).write_text(handouts.handout("grpo" if "grpo" in name else "ppo"), "utf-8")
    assert grade.main([str(tmp_path)]) == 1


@pytest.mark.parametrize(
    "form, encoding",
    [
        ("{}: {}\r\n", "utf-16"),
        ("{}: {} – café\n", "cp1252"),
        ("- {}: {}\n", "utf-8"),
        ("Run {}: {}\n", "utf-8"),
        ("1. **{}**: {}\n", "utf-8"),
        ("{}: {}\n  a) the score is flat\n  b) so is the KL\n", "utf-8"),
    ],
)
def test_right_answers_pass_however_they_are_saved(form, encoding, tmp_path, capsys):
    (tmp_path / "answers.txt").write_bytes(right_sheet(form).encode(encoding))
    assert grade.main([str(tmp_path / "answers.txt")]) == 0 and "7 of 7" in capsys.readouterr().out


def test_two_faults_for_one_run_are_named(submit):
    status, said = submit("answers.txt", right_sheet() + "A: no_clip\n")
    assert status == 1 and "Line 9 gives run A a second fault" in said
