"""Reading a response's final answer, and comparing it with a solution.

The policy learns whatever the checker really rewards. If any number in the text could match, it would learn to list
numbers. If "8,000" did not match 8000, it would be punished for right answers. So we find one final answer, as a
person would. A strict reader takes it if it is a plain number, and math-verify gets the rest. Nothing that a model
writes is ever run as code. The tests run the example under each step.
"""

import math
import re
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from rlhf_support.console import require
from rlhf_support.scoring.typography import UNIT, plain_signs, tidy


def grade(text: str, solution: Any) -> float | None:
    """Compare a response's final answer with a solution."""
    solution = solution_text(solution)
    wanted = marked_answer(solution) or tagged_answer(solution) or solution
    # The answer is what the response has marked as its answer. Without a mark, it is the last number of the text.
    tagged = tagged_answer(text)
    if tagged is not None:
        text = tagged
    answer = marked_answer(text)

    if is_sequence(wanted):
        return grade_sequence(text if answer is None else answer, wanted)
    expected = expected_number(wanted, marked=wanted != solution)
    if expected is None:
        return grade_symbols(answer or tagged, wanted) if looks_like_maths(wanted) else None
    number = last_number(text) if answer is None else plain_number(answer)
    if number is None and may_equal_a_number(answer or tagged or ""):
        with suppress(ImportError):
            return grade_symbols(answer or tagged, str(expected))
    return float(number is not None and same_number(number, expected))


def solution_text(solution: Any) -> str:
    """Return a solution as text. A list is one answer of several parts, and not a choice of answers.

    >>> solution_text([2, 3]), solution_text('["37"]')
    ('2, 3', '37')
    """
    require(not isinstance(solution, dict), f"A solution is {solution!r:.80}. Name one key: --solution_column a.b")
    if solution is None:
        return ""
    if isinstance(solution, (list, tuple, np.ndarray)):
        solution = ", ".join(map(str, solution))
    return re.sub(r"""^\[["'](.*)["']\]$""", r"\1", str(solution).strip())


# Step 1. Find the final answer.


def tagged_answer(text: str) -> str | None:
    """Return what is between the last pair of answer tags.

    >>> tagged_answer("<answer>31</answer> in 2 steps")
    '31'
    """
    found = re.findall(r"<((?:final[_ ])?answer)>((?:(?!<\1>).)*?)</\1>", text, re.DOTALL | re.IGNORECASE)
    return found[-1][1].strip() if found else None


def marked_answer(text: str) -> str | None:
    r"""Return what is in the last box, or else the number after the last ####, or else None.

    >>> marked_answer(r"\fbox{\frac{1}{2}}, after 2 checks"), marked_answer("#### 42, in 3 parts")
    ('\\frac{1}{2}', '42')
    """
    openings = list(re.finditer(r"\\(?:boxed|fbox|framebox) *\{", text))
    if openings:
        inside = text[openings[-1].end() :]
        depth = 1
        for i, char in enumerate(inside):
            depth += {"{": 1, "}": -1}.get(char, 0)
            if depth == 0:
                return inside[:i]
    # Whatever continues the number comes with it, so that "#### 3 + 2" is not taken for 3.
    found = re.findall(rf"\#{{4}} :? \s* ({NUMBER}) ({AFTER_PIECE} | [ ]*[-+*×][ ]*\d)?", tidy(text), re.VERBOSE)
    return "".join(found[-1]) if found else None


# Step 2. Read a number, once `tidy` has removed its typography.

NUMBER = r"""
    (?: (?<![a-zA-Z\d)\]}]) - )?                  # a minus sign, unless it subtracts, as in 10-3
    (?: \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)?     # 8,000.5
      | \d+ (?:\.\d+)? (?:[eE][-+]?\d\d?\b)?      # 18, 18.00, 1e3
      | (?<![\w.]) \.\d+ )                        # .5
    (?: /\d+ )?                                   # 1/3
"""
# A LaTeX command is taken to do something to the number beside it, unless it is one of these.
COMMAND = r"\\(?!text|math|q?quad|\w*arrow|approx|implies|to\b|there|under|f?box|bf|end|n\b)[a-z]+"
# What stands before a number that is only a piece of an expression. In each example, that number is 5.
BEFORE_PIECE = rf"""
    (?: [\^√∛±≠≤≥] | [!<>]=                        # 2^5, x >= 5
      | (?: \w[ ] | (?<![<\w])\w ) [<>]            # x > 5, but not the tag in <b>5
      | }}{{ | [a-z}}]_                            # the bottom of a fraction, x_5
      | \d:(?![ ])                                 # 3:5, but not "Step 3: 5"
      | (?: [\d)}}] | \b[a-z] ) [ ]* [-+*/×÷·]     # 10-5, x + 5
      | \d[ ]*x                                    # 3 x 5
      | {COMMAND} (?:\[\d\])?                     # a root, or any other command
      | \b(?:sqrt|log|ln|sin|cos|tan) )            # sqrt(5)
    [ ]* [{{(]? [ ]* \Z
"""
# What stands after one.
AFTER_PIECE = rf"""
    [)}}]?
    (?: [ ]* (?: [\^²³√π] | pi\b | {COMMAND} )    # 5^2, 5 pi
      | [ ]* [-+*/×] [ ]* [nxyz]\b                 # 5 - x
      | [abnxyz]\b )                               # 5x
"""


def last_number(text: str) -> Fraction | None:
    """Read the last number in a text, unless it is a piece of an expression.

    >>> last_number("5 + 3 is 8, so, yes"), last_number("She has 10-3")
    (Fraction(8, 1), None)
    """
    text = tidy(text)
    numbers = list(re.finditer(NUMBER, text, re.VERBOSE))
    if not numbers:
        return None
    last = numbers[-1]
    before = text[: last.start()][-30:]
    after = text[last.end() :]
    if re.search(BEFORE_PIECE, before, re.VERBOSE) or re.match(AFTER_PIECE, after, re.VERBOSE):
        return None
    top, _, bottom = last[0].replace(",", "").partition("/")
    try:
        return Fraction(top) / int(bottom or 1)
    except (ValueError, ZeroDivisionError):  # thousands of digits, or 1/0
        return None


def plain_number(text: str) -> Fraction | None:
    r"""Read text that is one number, perhaps with a name before it and a unit after.

    >>> plain_number(r"x = 18 \text{ eggs}"), plain_number("18 or more"), plain_number("2 x")
    (Fraction(18, 1), None, None)
    """
    form = rf"""
        (?: [^=,]* [^=,!<>] = \s* )?                          # x =
        ({NUMBER})
        (?: \s* {UNIT} )?                                    # cm
        (?: \s* \\(?:text|mathrm) \{{[^{{}}\d]*\}} (?:\^\d)?  # words in LaTeX
          | \s+ (?: a | [a-zA-Z/]{{2,}} ) )*                  # plain words; a lone letter would be a variable
        \s* \.?
    """
    match = re.fullmatch(form, tidy(text).strip(), re.VERBOSE)
    changes_meaning = re.search(r"\b(pi|or|not|hundred|thousand|[mb]illion)\b", text)
    return last_number(match[1]) if match and not changes_meaning else None


def expected_number(solution: str, marked: bool) -> Fraction | None:
    """Read a solution that is a number, or is a worked answer in words that ends in one.

    >>> expected_number("She makes 9 * 2 = 18 a day", marked=False), expected_number("x + y = 25", marked=False)
    (Fraction(18, 1), None)
    """
    is_equation = re.search(r"(?<![a-zA-Z])[a-z] *[-+^][^=]{0,99}=", solution)
    number = None if is_equation else plain_number(solution)
    if number is not None or marked:
        return number
    has_words = re.search(r"[^\W\d]{2,}\s|A:", solution)
    has_latex = re.search(r"[\\^]", tidy(solution))
    ends_in_a_list = re.search(r"\d\D{0,9}\b(and|or)\W+(\w *= *)?[-\d.,/]+\D*$", solution)  # 5, 11, and 30
    return last_number(solution) if has_words and not has_latex and not ends_in_a_list else None


# Step 3. Compare.


def same_number(number: Any, expected: Any) -> bool:
    """Whole numbers must match exactly, and others to six figures.

    >>> same_number(Fraction("0.3333333"), Fraction(1, 3)), same_number(0, Fraction("1.6e-19"))
    (True, False)
    """
    slack = 0 if expected.denominator == 1 else abs(expected) / 10**6
    return abs(number - expected) <= slack


SIMPLE_NUMBER = r"-?\d+(?:\.\d+)?"


def is_sequence(solution: str) -> bool:
    """Say whether a solution is numbers that are parted by spaces, or by one comma that parts no thousands.

    >>> [is_sequence(text) for text in ("3 5 8", "3,5", "8,000", "3, 5")]
    [True, True, False, False]
    """
    solution = plain_signs(solution).strip("$ ")
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", solution):
        return False
    return bool(re.fullmatch(rf"{SIMPLE_NUMBER}(\s+{SIMPLE_NUMBER})+|-?\d+,-?\d+", solution))


def grade_sequence(text: str, solution: str) -> float:
    """Ask for the same numbers in the same order, or for the one number that they also spell.

    >>> [grade_sequence(text, "3,5") for text in ("So 3, 5.", "5,3", "3.5", "8")]
    [1.0, 0.0, 1.0, 0.0]
    """
    # math-verify would add such numbers up, or take them in any order.
    solution = plain_signs(solution).strip("$ ")
    text = re.sub(r"\\[ ,;]|~", " ", plain_signs(text))
    runs = re.findall(rf"{SIMPLE_NUMBER}(?:[\s,]+{SIMPLE_NUMBER})*", text)
    if not runs:
        return 0.0
    if re.findall(SIMPLE_NUMBER, runs[-1]) == re.findall(SIMPLE_NUMBER, solution):
        return 1.0
    number = as_one_number(solution)
    return float(number is not None and number == as_one_number(runs[-1]))


def as_one_number(digits: str) -> Decimal | None:
    """Read a comma as a decimal point, and spaces as parting the thousands, if that makes one number.

    >>> [as_one_number(text) for text in ("3,05", "12 500", "3 5 8")]
    [Decimal('3.05'), Decimal('12500'), None]
    """
    if re.fullmatch(r"-?\d{1,3}( \d{3})+([.,]\d+)?", digits):
        digits = digits.replace(" ", "")
    digits = digits.replace(",", ".")
    return Decimal(digits) if re.fullmatch(SIMPLE_NUMBER, digits) else None


def looks_like_maths(solution: str) -> bool:
    """Say whether a solution has a digit or a symbol, or else only single letters.

    >>> [looks_like_maths(text) for text in ("x^2", "a - b", "B", "Paris")]
    [True, True, True, False]
    """
    return bool(re.search(r"[\d\\^+=]", solution) or re.fullmatch(r"(\W*\b[a-zA-Z]\b)+\W*", solution))


def may_equal_a_number(answer: str) -> bool:
    r"""A root or a power is worked out. A bare sum is not, or the question would be its own answer.

    >>> may_equal_a_number(r"\sqrt{25}"), may_equal_a_number("2 + 3")
    (True, False)
    """
    return bool(re.search(r"frac|sqrt|\^", answer)) and not re.search(r"text|[=<>]", answer)


def grade_symbols(answer: str | None, solution: str) -> float | None:
    """Let math-verify compare two expressions. Return None if it cannot parse the solution."""
    try:
        import math_verify
    except ImportError as error:
        raise ImportError(f"The solution {solution!r} is not a number. Run: pip install math-verify") from error
    # Only its LaTeX grammar is used, as its other parser calls eval. Its time limit works only in the main
    # thread, and not on Windows.
    seconds = 5 if threading.current_thread() is threading.main_thread() and sys.platform != "win32" else None
    parse = partial(math_verify.parse, extraction_config=[math_verify.LatexExtractionConfig()], parsing_timeout=seconds)
    solution = re.sub(r",? +(and|or) +", ", ", " ".join(solution.split()))
    if is_vast(solution):  # It can only be compared as text.
        return float((answer or "").strip("$").split() == solution.strip("$").split())
    expected = parse(solution if "$" in solution else f"${solution}$")
    if not expected or isinstance(expected[0], str):  # What it cannot parse comes back as text.
        return None
    if not answer or is_vast(answer):
        return 0.0
    found = parse(f"\\boxed{{{answer.strip('$')}}}")
    same = math_verify.verify(expected, found, timeout_seconds=seconds)
    return float(same and not differ_though_tiny(expected[0], found[0]))


def is_vast(expression: str) -> bool:
    r"""Say whether an expression has a power or factorial so large that no time limit could interrupt working it out.

    >>> [is_vast(text) for text in (r"\frac{1E999999}{2}", "9^{9^{99}}", "99999!", "2^{2024}", "e^{x^2}")]
    [True, True, True, False, False]
    """
    long_exponent = r"(\d[eE]|\^)[-+{( ]*\d{5}"
    tower = r"\d[})]*\^[{( ]*(\d+[})]*\^[{( ]*(\d\d|[6-9]|\d[})]*\^)|\d+!)"
    factorial = r"\d{5}[})]*!|\d![})]+!"
    return bool(re.search(f"{long_exponent}|{tower}|{factorial}", expression))


def differ_though_tiny(expected: Any, found: Any) -> bool:
    """math-verify rounds to six decimals, so to it all tiny numbers are 0.

    >>> differ_though_tiny(2**-40, 0.0), differ_though_tiny(2**-40, 2**-40)
    (True, False)
    """
    with suppress(TypeError, ValueError, OverflowError):  # These are not single numbers.
        values = [float(getattr(side, "rhs", side)) for side in (expected, found)]  # The right of "x = ..." counts.
        return max(map(abs, values)) < 0.01 and not math.isclose(*values, rel_tol=1e-4)
    return False
