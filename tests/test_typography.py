"""An example of each step of reading an answer."""

import doctest

import pytest

from rlhf_support.scoring import answers
from rlhf_support.scoring.typography import tidy

TIDIED = {
    "\u22123": "-3",
    r"8{,}000 and 47\,210": "8,000 and 47,210",
    "0,125 but 10,125 and 0,1,2": "0.125 but 10,125 and 0,1,2",
    r"\textbf{18}": "18",
    "18 cm^2": "18 cm",
    r"\frac{1}{3} or 2\frac12": "1/3 or 5/2",
    r"\$18, 50\%, 90^\circ": "18, 50, 90",
    r"1.6 \times 10^{-19}": "1.6e-19",
    "**18** is 2 * 9": "18 is 2×9",
    "#### 1. Add them": "Add them",
    "#### 42. I hope that helps": "#### 42. I hope that helps",
}


@pytest.mark.parametrize(("text", "plain"), TIDIED.items())
def test_typography_is_removed(text, plain):
    assert tidy(text) == plain


def test_the_examples_in_the_docstrings():
    result = doctest.testmod(answers)
    assert result.attempted > 10 and not result.failed
