"""The reward: obey the constraints, in a real answer, with no formatting that nobody asked for.

The checks alone are easy to hack. An empty response has no commas and no forbidden word, and a policy that puts a
title on everything never misses one. So two more tests, which we call guards, stand beside them. A reward function
takes a list of completions and the columns of their prompts, and returns one number for each.
"""

import re

from constraints import KINDS, PLACEHOLDER, Constraint, obeys, words

Rows = list[list[dict]]  # each prompt's constraints


def obeyed(completions: list[str], constraints: Rows) -> list[float]:
    """Return the fraction of its constraints that each response obeys."""
    # This is partial credit. If only a perfect response scored, all the responses to a hard prompt would score 0.
    # GRPO learns from the differences between them, so that prompt would teach nothing.
    fractions = []
    for text, asked in zip(completions, constraints, strict=True):
        checks = [obeys(text, Constraint(**fields)) for fields in asked]
        fractions.append(sum(checks) / len(checks) if checks else 1.0)
    return fractions


def is_answer(text: str, prompt: str, topic: str, least: int = 12) -> bool:
    """Say whether a text says something of its own, names its topic, and does not go round in circles."""
    # These rules stop the cheap hacks. They cannot tell whether an answer is true or good, so read the samples.
    said = words(text)
    triples = [" ".join(said[i : i + 3]) for i in range(len(said) - 2)]
    prompt_words = " ".join(words(prompt))
    new = {triple for triple in triples if triple not in prompt_words}
    is_long_enough = len(new) >= least  # 12 triples are 14 words, not counting what it copies from the prompt.
    # A word's first five letters stand for its other forms too, as "volca" does for "volcano" and "volcanic".
    stems = [word[:5] for word in words(topic) if len(word) > 3] or words(topic)
    named = sum(any(stem in triple for triple in new) for stem in stems)
    is_varied = len(set(triples)) >= 0.8 * len(triples)  # Ordinary prose seldom repeats three words in a row.
    return is_long_enough and named >= len(stems) / 2 and is_varied


def answered(prompts: list[str], completions: list[str], topic: list[str], stopped: list[bool]) -> list[float]:
    """The first guard: 1 for a real answer that ended within the limit on its length."""
    # The warm start learns a stock sentence for templates, "From [name] of [company]", and pads other answers with
    # it. That must earn nothing, so placeholders do not count, and nor do the words that link them.
    texts = [re.sub(rf"\w* ?{PLACEHOLDER}", "", text) for text in completions]
    rows = zip(texts, prompts, topic, stopped, strict=True)
    return [float(ended and is_answer(text, prompt, subject)) for text, prompt, subject, ended in rows]


def unasked(completions: list[str], constraints: Rows) -> list[float]:
    """The second guard, where 1 is bad: the response has the formatting of a constraint that was not asked for."""
    found = []
    for text, asked in zip(completions, constraints, strict=True):
        names = {fields["kind"] for fields in asked}
        marks = [kind.mark for name, kind in KINDS.items() if kind.mark and name not in names]
        found.append(float(any(re.search(mark, text.strip()) for mark in marks)))
    return found


def guarded(
    prompts: list[str], completions: list[str], constraints: Rows, topic: list[str], stopped: list[bool]
) -> list[float]:
    """The reward that we train on, from 0 to 1."""
    # A response earns the fraction that it obeys. Unasked formatting costs a quarter of that, and a non-answer all.
    # So the guards multiply. If they were added, plain prose that obeys nothing would earn their part of the reward,
    # and the policy would learn to write that.
    real = answered(prompts, completions, topic, stopped)
    parts = zip(real, obeyed(completions, constraints), unasked(completions, constraints), strict=True)
    return [answer * fraction * (1 - extra / 4) for answer, fraction, extra in parts]


def passed(completions: list[str], constraints: Rows) -> list[float]:
    """For evaluation: 1 if a response obeys all its constraints."""
    return [float(fraction == 1) for fraction in obeyed(completions, constraints)]


def flawless(
    prompts: list[str], completions: list[str], constraints: Rows, topic: list[str], stopped: list[bool]
) -> list[float]:
    """For evaluation: 1 if it is also a real answer, with no unasked formatting."""
    return [float(reward == 1) for reward in guarded(prompts, completions, constraints, topic, stopped)]
