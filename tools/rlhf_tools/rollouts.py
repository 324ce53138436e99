"""Choosing the rows of samples.jsonl that fit in a page, in one pass that holds only an update or two in memory."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from rlhf_tools.page import rounded, size_in_page
from rlhf_tools.runs import Row, Run, is_number, parse

TOKENS_SHARE = 0.35  # of the room; the rest is for the responses' texts
ENDS_SHARE = 0.05  # of the room, for each of the first and the last update, which are read the most
GROUP_BYTES = 70  # what a group takes in the page, apart from its rows


@dataclass(eq=False)
class Line:
    """A row of samples.jsonl or held_out.jsonl, of which only the start has been read."""

    text: bytes
    update: int
    score: float | None
    row: int | None  # its number in its update, which earlier releases did not store
    is_damaged: bool = False  # beyond its start


@dataclass
class Rollouts:
    """What the page gets of a run's rollouts, and the counts with which it says what was left out."""

    updates: list[Row] = field(default_factory=list)  # each has `update`, `count` and the kept rows in `groups`
    num_rows: int = 0
    num_kept: int = 0
    num_tokens_left_out: int = 0
    num_damaged: int = 0
    room_for_texts: float = 0  # in bytes; what an update does not use goes to the next
    room_for_tokens: float = 0


def choose_rollouts(run: Run, size: float, only: Sequence[int] = ()) -> Rollouts:
    """Keep about `size` bytes of a run's rollouts at most: those of every update, or `only` of some."""
    found = Rollouts()
    path = run.folder / "samples.jsonl"
    file_size = path.stat().st_size if path.is_file() else 0

    def whole_lines() -> Iterator[Line]:
        for line in read_lines(path):
            found.num_damaged += line is None
            if line and (not only or line.update in only):
                yield line

    updates = (list(lines) for _, lines in itertools.groupby(whole_lines(), lambda line: line.update))
    for lines, following in itertools.pairwise(itertools.chain(updates, [[]])):
        # An update gets the fraction of the page that it has of the file, and the first and the last get more.
        share = 1 / len(set(only)) if only else sum(len(line.text) for line in lines) / max(file_size, 1)
        share = share * (1 - 2 * ENDS_SHARE) + ENDS_SHARE * [found.num_rows == 0, not following].count(True)
        found.room_for_texts += size * share * (1 - TOKENS_SHARE)
        found.room_for_tokens += size * share * TOKENS_SHARE
        keep_update(run, lines, found)
    return found


def read_lines(path: Path) -> Iterator[Line | None]:
    """Yield a file's rows, and None for each damaged line."""
    if not path.is_file():
        return
    with open(path, "rb", buffering=2**20) as file:
        # A run that is still going, or was killed, may have left half a line at the end. That is no damage.
        for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
            try:
                yield skim(text)
            except (ValueError, KeyError, TypeError):
                yield None


def skim(text: bytes) -> Line:
    """Read a row's place and score. They come before its token ids, which would take most of the time to parse."""
    row = {}
    if text.rstrip().endswith(b"}"):
        with suppress(ValueError):
            row = json.loads(text.partition(b', "prompt_ids": ')[0] + b"}")
    if "score" not in row:
        row = json.loads(text)
    score = row["score"] if is_number(row["score"]) else None
    return Line(text, int(row["update"]), score, row.get("row"))


def groups_of(run: Run, lines: list[Line]) -> dict[int | str, list[Line]]:
    """Gather an update's rows into their groups, by their numbers. Outside GRPO, a group is a single row."""
    groups: dict[int | str, list[Line]] = defaultdict(list)
    for place, line in enumerate(lines):
        if line.row is not None:
            groups[line.row // run.group_size].append(line)
        elif len(lines) == run.settings.get("batch_size"):  # With no row missing, the order tells the numbers.
            groups[place // run.group_size].append(line)
        else:  # Only the prompt can tell which rows belong together.
            groups[str([row["prompt"] for _, row in shown_rows([line])] if run.group_size > 1 else place)].append(line)
    return groups


def keep_update(run: Run, lines: list[Line], found: Rollouts) -> None:
    """Keep the rows of an update for which there is room: the best, the worst, those with tokens, and their groups."""
    groups = groups_of(run, lines)
    scored = [line for line in lines if line.score is not None]
    first = [pick(scored, key=lambda line: line.score or 0) for pick in (max, min) if scored]
    first += [line for line in lines if b'"tokens": {"' in line.text]
    their_groups = [line for members in groups.values() if set(members) & set(first) for line in members]

    kept = {}
    # Prompts are drawn in a random order, so the first rows of the rest are a fair sample of it.
    for line, row in shown_rows(dict.fromkeys(first + their_groups + lines)):
        tokens = row.pop("tokens", None)
        size = size_in_page(row) + GROUP_BYTES
        if size > found.room_for_texts:
            break
        found.room_for_texts -= size
        kept[line] = row
        if tokens and size_in_page(tokens) <= found.room_for_tokens:
            found.room_for_tokens -= size_in_page(tokens)
            row["tokens"] = tokens
        elif tokens:
            found.num_tokens_left_out += 1

    shown = []
    for name, members in groups.items():
        rows = [kept[line] for line in members if line in kept]
        group: Row = {"number": name if isinstance(name, int) else None, "rows": rows}
        scores = [line.score for line in members if line.score is not None]
        if len(members) == run.group_size > 1:  # Part of a group says nothing of its mean, or of whether it was tied.
            group |= {"mean": rounded(fmean(scores)) if scores else None, "tied": len(set(scores)) == 1}
        if rows:
            shown.append(group)
    count = sum(not line.is_damaged for line in lines)
    if shown:
        found.updates.append({"update": lines[0].update, "count": count, "groups": shown})
    found.num_rows += count
    found.num_damaged += len(lines) - count
    found.num_kept += len(kept)


def shown_rows(lines: Iterable[Line], in_training: bool = True) -> Iterator[tuple[Line, Row]]:
    """Yield each line with what the page shows of it. The earliest releases stored only its texts and its score."""
    for line in lines:
        try:
            stored = parse(line.text)
            text = "conversation" if "conversation" in stored else "response"
            row = {"prompt": stored["prompt"], text: stored[text], "score": rounded(stored["score"])}
        except (ValueError, KeyError):
            line.is_damaged = True
            continue
        names = ["stopped", "length", "reply_cut", "extra"] + ["trained_to", "after_stop", "advantage"] * in_training
        row |= {name: stored[name] for name in names if name in stored}
        if "rewards" in stored:
            row["rewards"] = [rounded(value) for value in stored["rewards"].values()]
        if stored.get("columns", {}).get("solution") is not None:
            row["solution"] = stored["columns"]["solution"]
        if "tokens" in stored:
            row["tokens"] = stored["tokens"] | {"by_policy": stored.get("response_mask")}
        yield line, row
