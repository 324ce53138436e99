"""The example under each step of reading an answer."""

import doctest

from rlhf_support.scoring import answers, typography


def test_the_example_of_each_step():
    results = [doctest.testmod(module) for module in (answers, typography)]
    assert sum(result.attempted for result in results) > 20 and not any(result.failed for result in results)
