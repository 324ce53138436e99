"""Reading and grading a final answer."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rewards


def grade(text, solution):
    return rewards.accuracy_reward([text], [solution])[0]


@pytest.mark.parametrize(
    "text, solution",
    [
        ("#### 42\nI hope that helps with all 3 parts.", "42"),
        ("8,000", "8000"),
        ("72, so, yes", "72"),
        ("18.00", 18),
        ("It costs $5.", 5.0),
        ("The answer is **\u22123**.", "-3"),
        ("a loss of -$1,250.50", -1250.5),
        ("- 7", "7"),
        ("__12__", "12"),
        ("#### **1,000**", "1,000"),
        ("#### 1. Add them up\nThat makes 9", "9"),
        ("#### Step 1\nThat makes 9", "9"),
        (r"\boxed{1} no, \boxed{8{,}000} in 2 days", "8000"),
        (r"$\boxed{\$18 \text{ a day}}$", "18"),
        (r"\boxed{x = -\dfrac{1}{2}}", "-0.5"),
        (r"\boxed{50\%}", "50"),
        ("about .5", "1/2"),
        (r"\boxed{-2.5}", r"-2\frac{1}{2}"),
        ("She needs 2 1/2 cups", 2.5),
        ("It is 5", "2 + 3 = 5"),
        ("#### 1) Add the eggs\nTotal 5", 5),
        (r"\boxed{18\text{ cm}^2}", 18),
        (r"\boxed{\textbf{18}}", "18 km/h"),
        (r"\boxed{\frac12}", 0.5),
        (r"\boxed{2+3=5}", 5),
        ("5", "It is 5."),
        ("0.3333333", r"\frac{1}{3}"),
        ("1e3", 1000),
        ("7", "007"),
        ("0", 0),
        ("So 18", "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes $18.\n#### 18"),
        ("A: 18", "She makes 9 * 2 = 18 a day.\nA: 18"),
        ("18 cm^2", 18),
        (r"The area is $18\text{ m}^{2}$.", 18),
        ("It holds 18 m³", 18),
        (r"\boxed{18cm}", 18),
        (r"\boxed{\text{18 dollars}}", 18),
        (r"\boxed{47,\! 210}", 47210),
        (r"\boxed{\displaystyle \frac{1}{2}}", 0.5),
        (r"\boxed{\frac 12}", 0.5),
        (r"\boxed{\frac1{2}}", 0.5),
        ("#### 1. Find the cost.\nIt is 18.", 18),
        ("#### 1. **Find it.**\n3 + 4\n#### 2. Add.\n#### 18", 18),
        ("#### 42. I hope that helps with all 3 parts.", 42),
        ("答案是-18", -18),
        ("答案是18。", 18),
        ("37", ["37"]),
        ("37", '["37"]'),
        ("<answer>18</answer>", 18),
        ("<b>18</b>", 18),
        ("9 * 2 -> 18", 18),
        ("Step 2: 18 (eggs)", 18),
        (r"\[ x \approx \mathbf{18} \text{ eggs} \]", 18),
        (r"\begin{align} x &= 18 \end{align}", 18),
        ('{"answer": 18}', 18),
        ("She earns $18/h!", 18),
        ("5", r"Adding gives $\boxed{5}$ in 2 steps."),
    ],
)
def test_right_answers(text, solution, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert grade(text, solution) == 1


@pytest.mark.parametrize(
    "text, solution",
    [
        ("-3", 3), ("3", -3), ("1, 2, 3, 4, 5", 3), ("1,2,3", 123), ("", 0), ("no idea", 1), ("1/0", 1), ("180", 18),
        (r"\boxed{2\sqrt{3}}", 3), (r"\boxed{2^3}", 3), (r"\boxed{3, 4}", 4), (r"\boxed{}, 4", 4), ("1/2", 2),
        ("9" * 5000, 9), ("10000000000000001", 10**16), ("#### 41 and not 42", 42), (r"\boxed{5 million}", 5),
        (r"\boxed{2 x}", 2), (r"\boxed{2\frac{1}{2}}", 10.5), ("2 1/2", 0.5),
        (r"$\sqrt{5}$", 5), ("$3^{2}$", 2), ("$3^{2}$", 3), ("3²", 3), ("sqrt(5)", 5), ("√5", 5), (r"$2\pi$", 2),
        (r"$\frac{x}{5}$", 5), (r"$\frac{5}{x}$", 5), (r"$\sqrt[3]{8}$", 8), ("It is 2x", 2), ("x + 5", 5),
        ("5 - x", 5), ("She has 10-3", 3), ("2*3", 3), ("2 * 3", 3), ("2**3", 3), (r"2 \times 3", 3), ("x > 18", 18),
        (r"$\log_2$", 2), ("at 3:30", 30), ("#### 3^2", 3), ("#### 3 + 2", 3), (r"\boxed{12 + 5}", 17),
        (r"\boxed{18 \text{ or 19}}", 18), (r"\boxed{18 \text{ or more}}", 18), (r"\boxed{x != 18}", 18),
        (r"\boxed{x >= 18}", 18), (r"\boxed{x \neq 18}", 18), ("答案是-18", 18), ("#### 1. Cost of 2.5 kg", 1),
        ("#### 1. Find the cost.", 1), ("#### 1. Count\nWe count.\n#### 2. Add", 2), (r"\boxed{2xy}", 2),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_wrong_answers(text, solution):
    assert grade(text, solution) == 0


@pytest.mark.parametrize(
    "solution, right, wrong",
    [
        (31, ["<answer>31</answer> in 2 steps", r"\fbox{31}, after 2 checks"], []),
        (31, [r"<ANSWER>It is \boxed {31}</ANSWER> 2"], []),
        (2, [], ["<answer>31</answer> in 2 steps", r"\fbox{31}, after 2 checks", "<answer></answer> 2"]),
        ("3 5 8", [r"\boxed{3 5 8}", r"\boxed{3\ 5\ 8}", "So: 3, 5, 8."], [r"\boxed{8 5 3}", r"\boxed{16}", "8"]),
        ("0,125", ["0.125", r"\boxed{0{,}125}", "It is 0,125."], ["125", r"\boxed{125}"]),
        (125, [], ["0,125"]),
        ("3,5", [r"\boxed{3,5}", "3.5"], [r"\boxed{5,3}", "35", "5"]),
        ("3,05", ["3.05", "3,050"], ["3,5", "3.5"]),
        ("1 000", ["1000"], ["1 0"]),
        ("12 500", ["12500", "12,500"], ["512"]),
        (r"1.6 \times 10^{-19}", ["1.6e-19", r"\boxed{16 \cdot 10^{-20}}"], [r"\boxed{0.0}", "1.7e-19"]),
        ("2^{-40}", [r"\boxed{4^{-20}}"], [r"\boxed{0.0}", r"\boxed{0.000000001}"]),
        (r"\sqrt{2}", [r"<answer>\sqrt{2}</answer>"], [r"<answer>\sqrt{3}</answer>"]),
        ([2, 3], [r"\boxed{3, 2}"], [r"\boxed{2}", "3"]),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_tags_boxes_sequences_and_tiny_numbers(solution, right, wrong):
    pytest.importorskip("math_verify")
    assert [grade(text, solution) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_a_wrapper_may_clean_its_texts_and_pass_its_keywords_on():
    keywords = dict(last_turn_text=["7 or so, 2"], response_mask=[[1, 1, 1]])
    assert rewards.accuracy_reward(["7"], [7], **keywords) == [1]


def test_a_solution_that_cannot_be_parsed_gives_none():
    pytest.importorskip("math_verify")
    assert grade(r"\boxed{1}", r"\frac{1}{") is None


def test_grading_starts_after_the_last_end_of_reasoning():
    text = r"<think>a</think>\boxed{1}</think>2"
    assert rewards.reasoning_accuracy_reward([text] * 2, [1, 2]) == [0, 1]


@pytest.mark.parametrize("solution", ["", None, "Paris", "no number here"])
def test_an_unreadable_solution_gives_none(solution):
    assert grade("4", solution) is None


FORMS = ["{}", "So it is {}.", "**{}**", "${}", "#### {}\nAll 3 done", "\\boxed{{{}}} after 2 tries", "{}, so, yes"]


@given(st.integers(-(10**12), 10**12), st.sampled_from(FORMS), st.sampled_from(["{}", "{:,}", "{}.00"]))
def test_any_integer_in_any_form(number, form, style):
    text = "First 12 + 5 = 17. " + form.format(style.format(number))
    assert (grade(text, number), grade(text, number + 1)) == (1, 0)


@given(st.text() | st.lists(st.sampled_from([*"0129-.,/e#{}$* \n", "####", "\\boxed{", "\\frac{"])).map("".join))
def test_no_text_raises_or_matches_two_numbers(text):
    assert grade(text, 1) + grade(text, 2) <= 1


def test_symbolic_answers(tmp_path):
    pytest.importorskip("math_verify")
    assert grade(r"so \boxed{1 + x^2}", "x^2+1") == grade(r"\boxed{\sqrt{8}}", r"2\sqrt{2}") == 1
    circle = "x^2 + y^2 = 25"
    assert (grade(r"\boxed{y^2 + x^2 = 25}", circle), grade(r"\boxed{x + y = 25}", circle)) == (1, 0)
    assert grade(r"\boxed{2}", r"\sqrt{2}") == grade("no box", r"\sqrt{2}") == 0
    assert grade("It is 5.", r"The answer is $\frac{\pi}{5}$ here") == grade("2", "2 x^3") == 0
    assert grade(rf"\boxed{{open('{tmp_path}/ran', 'w')}}", r"\sqrt{2}") == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "right, wrong, solution",
    [
        ("5, 11, 30", "30", "5, 11, and 30"),
        ("2, 3", "3", "x = 2 or x = 3"),
        ("2, 3", "3", ["2", "3"]),
        ("B", "C", "B"),
        (r"\text{(B)}", r"\text{(A)}", "B"),
        ("-b + a", "b - a", "a - b"),
        (r"\frac{\pi}{2}", r"\pi", "\\frac{\\pi}{2}\n"),
        (r"\sqrt{25}", r"\sqrt{5}", 5),
        ("2^3", "3^2", 8),
    ],
)
def test_what_is_no_plain_number_goes_to_math_verify(right, wrong, solution):
    pytest.importorskip("math_verify")
    assert (grade(rf"\boxed{{{right}}}", solution), grade(rf"\boxed{{{wrong}}}", solution)) == (1, 0)


def test_a_solution_that_is_a_dict_is_refused():
    with pytest.raises(rewards.InputError, match="--solution_column a.b"):
        grade("18", {"ground_truth": "18"})


@pytest.mark.parametrize("platform, seconds", [("linux", 5), ("win32", None)])
def test_windows_has_no_time_limit(platform, seconds, monkeypatch):
    math_verify, limits = pytest.importorskip("math_verify"), []
    monkeypatch.setattr(math_verify, "parse", lambda text, **kwargs: limits.append(kwargs["parsing_timeout"]) or [1])
    monkeypatch.setattr(math_verify, "verify", lambda *_, timeout_seconds: limits.append(timeout_seconds) or True)
    monkeypatch.setattr(sys, "platform", platform)
    grade(r"\boxed{x}", "x^2")
    assert limits == [seconds] * 3


def test_symbolic_answers_name_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ImportError, match="pip install math-verify"):
        grade(r"\boxed{x}", r"\sqrt{2}")


@pytest.mark.parametrize("answer", [r"\frac{1E999999}{2}", "10^{99999999}", r"\sqrt{9^{9^{99}}}", r"\frac{999999!}{2}"])
def test_a_vast_number_is_wrong_without_being_worked_out(answer, monkeypatch):
    math_verify = pytest.importorskip("math_verify")
    monkeypatch.setattr(math_verify, "verify", None)
    assert rewards.accuracy_reward([f"\\boxed{{{answer}}}"] * 2, ["5", r"\sqrt{2}"]) == [0, 0]
