"""The constraints that a prompt can put on its response: how each is worded, checked and demonstrated.

A constraint is verifiable: a few lines of Python say whether a response obeys it. So this task needs no labels and no
reward model. Reinforcement learning with such checks is called RLVR, for verifiable rewards. Most kinds here are also
kinds of the benchmark IFEval (arXiv 2311.07911). The wordings and the checks are our own. A check asks for the
least that its kind implies: a title, for one, may stand anywhere.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Constraint:
    """One constraint of one prompt. Each kind uses the fields that it needs."""

    kind: str
    n: int = 0
    word: str = ""
    other: str = ""  # a second word
    phrase: str = ""
    request: str = ""  # what the prompt asks for, without its constraints
    topic: str = ""


@dataclass
class Kind:
    # One wording to a line. Of "(a|b)" a prompt gets one at random, and {it} is a word such as "response".
    # With few wordings, the policy would learn those, and ignore a user who puts the same thing in another way.
    wordings: str
    check: Callable[[str, Constraint], object]  # Is this text obedient?
    edit: Callable[[str, Constraint], str] = lambda text, c: text  # Try to make it so, for a demonstration.
    counts: tuple[int, ...] = (0,)  # the values that n can take
    # What this kind needs control of. Two kinds with a claim in common are never asked together. A long response claims
    # "case" because capitals take twice the tokens, and a single sentence leaves no room for an "end".
    claims: str = ""
    mark: str = ""  # a pattern for this kind's formatting, which must not appear unless it was asked for


def obeys(text: str, constraint: Constraint) -> bool:
    return bool(KINDS[constraint.kind].check(text.strip(), constraint))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def sentences(text: str) -> list[str]:
    return [part for part in re.split(r"(?<=[.!?])\s+", text.strip()) if len(words(part)) > 1]


def pieces(text: str, n: int) -> list[str]:
    """Return a text's first n sentences or lines. If it has too few, its clauses serve."""
    parts = re.split(r"(?<=[.!?])\s+|\n+", text)
    if len(parts) < n:
        parts = re.split(r"(?<=[.!?])\s+|,\s+|\n+", text)
    return [part[0].upper() + part[1:] for part in parts[:n] if part]


def has_parts(text: str, divider: str, n: int) -> bool:
    """Say whether the divider cuts a text into n parts, all different and each of some words."""
    parts = [" ".join(words(part)) for part in text.split(divider)]
    return len(parts) == len(set(parts)) == n and all(len(part.split()) > 1 for part in parts)


def is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def shorten(text: str, c: Constraint) -> str:
    kept = sentences(text)
    while len(words(" ".join(kept))) >= c.n:
        kept.pop()
    return " ".join(kept)


def add_postscript(text: str, c: Constraint) -> str:
    """Turn the last sentence into a postscript. A stock sentence would soon be all that the policy wrote there."""
    *body, last = sentences(text) or [text]
    return f"{' '.join(body)}\n\n{'P.' * c.n}S. {last}"


BLANKS = "From [name],of [company],at [address],in [city],on [date],at [time],via [email],or [phone],or [site]".split(
    ","
)
HIGHLIGHT = r"\*[^\s*][^\n*]*\*"
BULLET = r"(?m)^[*-] "
TITLE = r"<<[^\n<>]*\w[^\n<>]*>>"
PLACEHOLDER = r"\[[^\n\[\]]+\]"

# A demonstration's edits are made in this order: length, then layout, then what goes around it, and the case last.
KINDS = {
    "max_words": Kind(
        """(Use|Write|Answer in|Answer with|Keep it to) (fewer than|less than|under) {n} words.
        (Your|The) {it} (must|should) (have|contain|be) (fewer than|less than|under) {n} words.
        Be (brief|concise), and stay (below|under) {n} words.""",
        check=lambda text, c: len(words(text)) < c.n,
        edit=shorten,
        counts=(30, 35, 40, 50),
        claims="length",
    ),
    "min_words": Kind(
        """(Use|Write|Answer in|Answer with) (at least|no fewer than) {n} words.
        (Your|The) {it} (must|should) (have|contain|be) (at least {n} words|{n} words or more|{n}+ words).""",
        check=lambda text, c: len(words(text)) >= c.n,
        counts=(40, 45, 50),
        claims="length case",
    ),
    "max_sentences": Kind(
        """(Use|Write|Answer in|Keep it to) (fewer than|less than|under) {n} sentences.
        (Your|The) {it} (must|should) (have|contain|be) (fewer than|less than) {n} sentences.""",
        check=lambda text, c: len(sentences(text)) < c.n,
        edit=lambda text, c: " ".join(sentences(text)[: c.n - 1]),
        counts=(2, 3),
        claims="length layout end",
    ),
    "keywords": Kind(
        """(Include|Use|Mention|Be sure to use) the (words|keywords) "{word}" and "{other}"( in your {it}|).
        (Your|The) {it} (must|should|has to) (contain|include|mention) the (words|keywords):( |\\n){word}, {other}.
        (Make sure that|See that|Ensure) the (words|terms) '{word}' and '{other}' (appear|are in your {it}).
        (Work in|Include|Use) these (words|keywords): {word} and {other}.""",
        check=lambda text, c: {c.word, c.other} <= set(words(text)),
    ),
    "word_count": Kind(
        """(Use|Include|Say|Mention) the (word|keyword) ("{word}"|{word}) (at least {n}|{n} or more) times.
        The word ("{word}"|'{word}'|{word}) (must|should|has to) (appear|occur|come up) at least {n} times.""",
        check=lambda text, c: words(text).count(c.word) >= c.n,
        counts=(2, 3),
    ),
    "forbidden_words": Kind(
        """(Do not|Don't|Never) (use|say|include|mention) the (words|keywords) "{word}" (or|and) "{other}".
        (Avoid|Leave out|Exclude|Do without) (these|the following) (words|keywords): {word}, {other}.
        The words '{word}' and '{other}' (must not|should not|cannot) (appear|be) in your {it}.""",
        check=lambda text, c: not {c.word, c.other} & set(words(text)),
    ),
    "bullets": Kind(
        """(Use|Give|Write|Include) exactly {n} (bullet points|bullets)(| in markdown|, each starting with "* ").
        (Your|The) {it} (must|should) (have|contain|be) exactly {n} (markdown |)bullet points(.|, like:\\n* A point)
        (Format|Organize|Present) (it|your {it}) as (a list of |exactly |){n} bullet points.""",
        check=lambda text, c: len(re.findall(BULLET, text)) == c.n,
        edit=lambda text, c: "\n".join(f"* {piece}" for piece in pieces(text, c.n)),
        counts=(2, 3, 3, 4, 5),
        claims="layout",
        mark=BULLET,
    ),
    "paragraphs": Kind(
        """(Write|Use|Give me) (exactly |){n} paragraphs, (separated by|divided by|with a divider of) \
            ***( in markdown|).
        (Your|The) {it} (must|should) have (exactly |){n} (paragraphs|parts). (Separate|Divide) them (with|by) ***.
        Split (it|your {it}) into {n} paragraphs, and put (the markdown divider |a line of |)*** between them.""",
        check=lambda text, c: has_parts(text, "***", c.n),
        edit=lambda text, c: "\n***\n".join(pieces(text, c.n)),
        counts=(2, 3, 4),
        claims="layout",
        mark=r"(?<!\*)\*{3}(?!\*)",
    ),
    "sections": Kind(
        """(Write|Use|Include) {n} sections, and (mark|label|begin|head) each (one |)with "{phrase} X".
        (Your|The) {it} (must|should) have {n} (sections|parts), (called|marked|headed) {phrase} 1, {phrase} \
            2(| and so on).
        (Divide|Organize) (it|your {it}) into {n} sections. Put {phrase} and its number at the (start|top) of each.""",
        check=lambda text, c: all(f"{c.phrase} {i + 1}" in text for i in range(c.n)),
        edit=lambda text, c: "\n\n".join(f"{c.phrase} {i + 1}\n{part}" for i, part in enumerate(pieces(text, c.n))),
        counts=(2, 3, 4),
        claims="layout case",
        mark=r"(?im)^(section|part|chapter|paragraph) \d",
    ),
    "two_answers": Kind(
        """(Give|Write|Provide|I want) (exactly |)two (different |)(answers|responses|versions), separated by ******.
        (Offer|Give me|Include) (two|2) (different |)(answers|versions). Put (six|6) asterisks( symbols|) between \
            them: ******
        Answer (twice|in two different ways), and (separate|divide) the (two|responses) with (6 asterisks, |)******.""",
        check=lambda text, c: has_parts(text, "******", 2),
        edit=lambda text, c: "\n******\n".join(pieces(text, 2)),
        claims="layout",
        mark=r"\*{6}",
    ),
    "highlights": Kind(
        """(Highlight|Emphasize|Italicize) at least {n} (words|parts|sections|phrases) (with|in) markdown, \
            (like|as in|e.g.) *this*.
        (Put|Wrap) at least {n} (key words|phrases|parts of your {it}) (in|between) asterisks, (such as|like) *some \
            text*.
        (Your|The) {it} (must|should) (have|include) {n} or more (highlighted|italic) (sections|parts), marked with \
            *.""",
        check=lambda text, c: len(re.findall(HIGHLIGHT, text)) >= c.n,
        edit=lambda text, c: re.sub(r"\b[A-Za-z]{6,}\b(?!['’-]| \d)", r"*\g<0>*", text, count=c.n + 1),
        counts=(2, 3, 4),
        mark=HIGHLIGHT,
    ),
    "placeholders": Kind(
        """(Include|Use|Leave|Add) at least {n} placeholders in square brackets(|, such as [name]|, like [city]).
        (Your|The) {it} (must|should) (have|contain) (at least {n}|{n} or more) placeholders(, written| shown) \
            (as|like) [date].
        Make it a template, with at least {n} (blanks|placeholders) in (square |)brackets( for me to fill in|).""",
        check=lambda text, c: len(re.findall(PLACEHOLDER, text)) >= c.n,
        edit=lambda text, c: text + "\n\n" + " ".join(BLANKS[: c.n + 1]) + ".",
        counts=(2, 3, 4, 6, 8),
        mark=PLACEHOLDER,
    ),
    "postscript": Kind(
        """(Add|Include|End with|Finish with) a postscript(| at the end) that (starts|begins) with {phrase}
        (At the end|After your {it}|When you are done), (please |)(add|put|write) a (postscript|note) \
            (starting with|marked) {phrase}
        (Your|The) {it} (must|should) (have|end with|include) a ("{phrase}"|{phrase}) (line|note|at the end).""",
        check=lambda text, c: re.search(rf"(?im)^{re.escape(c.phrase)} +\S", text),
        edit=add_postscript,
        counts=(1, 1, 2),  # how many times "P." comes before the "S."
        claims="end layout",
        mark=r"(?i)\bp\.s\.",
    ),
    "last_phrase": Kind(
        """(End|Finish|Close) (your {it}|it) with (this exact phrase|exactly these words|the phrase): \
            ({phrase}|"{phrase}")
        The (very |)last (sentence|words|line) of your {it} (must|should) be (exactly |)("{phrase}"|{phrase})
        (Your|The) {it} (must|should|has to) end with "{phrase}" (Nothing may follow it|Add no words after that).""",
        check=lambda text, c: text.lower().endswith(c.phrase.lower()),
        edit=lambda text, c: f"{text} {c.phrase}",
        claims="end",
    ),
    "title": Kind(
        """(Give it|Include|Add|Begin with) a title(, wrapped| enclosed|) in double (angle|angular) \
            brackets(|, like <<My Day>>).
        (Your|The) {it} (must|should) (have|contain) a title (in|inside|between) (<< and >>|double angular brackets).
        (Put|Write) a (title|heading) (at the top|on it), (in the form|such as|i.e.) <<(title|a name|your title)>>.""",
        check=lambda text, c: re.search(TITLE, text),
        edit=lambda text, c: f"<<{c.topic.title()}>>\n\n{text}",
        claims="start",
        mark="<<",
    ),
    "repeat_request": Kind(
        """(First|Before you answer|To begin), (repeat|copy|restate) (the|my) request \
            (above |)(exactly|word for word|unchanged). Then answer it.
        Repeat (the|my) (exact |whole |)(request|question|text above) first, (and then|and only then) \
            (give your {it}|respond). (Say nothing before it.|Do not repeat this line.|)
        Your {it} must (start|begin) by repeating (the|my) (request|prompt) (verbatim|without any change), followed \
            by your answer.""",
        check=lambda text, c: text.lower().startswith(c.request.lower()),
        edit=lambda text, c: f"{c.request}\n\n{text}",
        claims="start case commas length",
    ),
    "quotes": Kind(
        """(Wrap|Put|Enclose) (your|the) (whole|entire) {it} (in|inside|with) double (quotes|quotation marks).
        (Your|The) (whole |entire |){it} (must|should) be (wrapped in|inside|surrounded by) double \
            (quotes|quotation marks).
        (Put|Use|I want) (double quotes|double quotation marks|quotation marks) around \
            (your {it}|everything you say).""",
        check=lambda text, c: re.fullmatch(r'(?s)".+"', text),
        edit=lambda text, c: f'"{text}"',
        claims="start end layout",
        mark=r'(?s)\A".+"\Z',
    ),
    "json": Kind(
        """(Answer|Reply|Respond) (in|with|only in) (JSON|JSON format|a JSON object)(|, and nothing else).
        (Wrap|Put|Format) (your|the) (whole|entire) {it} (in|as) (JSON|JSON format|one JSON block).
        (Your|The) (whole |entire |){it} (must|should) be (valid JSON|in JSON format).""",
        check=lambda text, c: is_json(text),
        edit=lambda text, c: json.dumps({"topic": c.topic, "text": " ".join(text.split())}, ensure_ascii=False),
        claims="start end layout case commas",
        mark=r"\A\{",
    ),
    "no_commas": Kind(
        """(Do not|Don't|Never|You may not) (use|include) (any commas|commas|a comma)( in your {it}| anywhere|).
        (Avoid|Refrain from) (using |)(any |)commas( in your {it}|).
        (No commas(| are allowed|, please)|Write it without (any |)commas|Commas are (forbidden|not allowed)).
        (Your|The) {it} (must|should) (not contain any|have no) commas.""",
        check=lambda text, c: "," not in text,
        edit=lambda text, c: text.replace(",", ""),
        claims="commas",
    ),
    "lower_case": Kind(
        """(Use|Write in|Answer in) (only |all |)(lowercase|lower case)( letters| English|)(.|, with no capitals.)
        (Your|The) (whole |entire |){it} (must|should) be in (all |)lowercase( letters|)(.|. No capital letters.)
        (Do not use any|Use no|Avoid all) (capital|uppercase) letters( in your {it}|).""",
        check=lambda text, c: text.islower(),
        edit=lambda text, c: text.lower(),
        claims="case",
        mark=r"\A[^A-Z]+\Z",
    ),
    "upper_case": Kind(
        """(Use|Write in|Answer in) \
            (only |all |)(capital letters|uppercase|CAPITAL LETTERS|caps)(.|, with no lowercase.)
        (Your|The) (whole |entire |){it} (must|should) be in (English, in |)(all |)(capital|uppercase) letters.
        (Capitalize every letter|Make all letters capitals)( in your {it}|).""",
        check=lambda text, c: text.isupper(),
        edit=lambda text, c: text.upper(),
        claims="case",
        mark=r"\A[^a-z]+\Z",
    ),
    # The last two are in no demonstration and no training prompt. They show whether obedience carries over.
    "first_word": Kind(
        """(Start|Begin) your {it} with the word "{word}".
        The first word of your {it} (must|should) be "{word}".""",
        check=lambda text, c: words(text)[:1] == [c.word],
        claims="start",
    ),
    "exclamations": Kind(
        """(Use|Include) at least {n} exclamation marks.
        (Your|The) {it} (must|should) (have|contain) {n} or more exclamation marks.""",
        check=lambda text, c: text.count("!") >= c.n,
        counts=(1, 2),
    ),
}
KEPT_OUT = ["first_word", "exclamations"]
TRAINED = [name for name in KINDS if name not in KEPT_OUT]
