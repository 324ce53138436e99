"""Join several people's labels: python tools/join_labels.py label-*.jsonl --output class.jsonl

A response wins a pair if more than half of those who judged the pair chose it. Any other pair is a tie, which training
skips. The command also prints how often two labellers agree, beside how often they would agree by chance.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from rlhf_tools.command import check_output, new_parser
from rlhf_tools.runs import Row, read_log

from rlhf_support.console import require, say, short_errors
from rlhf_support.safe_writing import write_then_rename

# A pair is the JSON of its prompt and of its two responses in sorted order. A label is 0 or 1 for its winner, or TIE.
Pair = tuple[str, ...]
Labels = dict[Pair, int]
TIE = -1


def read_labels(paths: list[Path]) -> dict[str, Labels]:
    """Return each labeller's labels. Someone who saved twice still has one vote."""
    people: dict[str, Labels] = defaultdict(dict)
    for path in paths:
        rows = read_log(path)
        require(rows, f"{path} has no labels. Leave it out.")
        if "labeller" not in rows[0]:
            say(f"Warning: {path} names no labeller and lacks its ties, which can make the agreement look too high.")
        for number, row in enumerate(rows, 1):
            place = f"Row {number} of {path}"
            two, name = row.get("tie", [row.get("chosen"), row.get("rejected")]), row.get("labeller", str(path))
            is_label = "prompt" in row and isinstance(two, list) and len(two) == 2 and None not in two
            require(is_label and isinstance(name, str), f"{place} is not one person's label. Leave that file out.")
            prompt, first, second = (json.dumps(part, sort_keys=True) for part in (row["prompt"], *two))
            label = TIE if "tie" in row else int(first > second)
            earlier = people[name.lower()].setdefault((prompt, *sorted([first, second])), label)
            require(earlier == label, f"{place} contradicts another label by {name}. Give only their last file.")
    return people


def majority(pair: Pair, people: dict[str, Labels]) -> Row:
    """Return a pair's row for the joined file. Its list of labellers keeps it from being joined again as a vote."""
    prompt, *two = map(json.loads, pair)
    votes = {name: labels[pair] for name, labels in people.items() if pair in labels}
    ((won, count),) = Counter(votes.values()).most_common(1)
    label = {"tie": two} if won == TIE or count <= len(votes) / 2 else {"chosen": two[won], "rejected": two[1 - won]}
    return {"prompt": prompt} | label | {"labeller": list(votes)}


def agreement(people: dict[str, Labels]) -> str:
    """Say how often two labellers gave a pair the same label, over every two of them and every pair they share."""
    judged: list[tuple[int, int]] = []
    by_chance = 0.0
    for ours, theirs in itertools.combinations(people.values(), 2):
        if shared := [(ours[pair], theirs[pair]) for pair in ours if pair in theirs]:
            # Two people who kept their own rates of ties, s and t, and otherwise tossed a coin, would agree with
            # probability s * t + (1 - s) * (1 - t) / 2.
            s, t = (fmean(label == TIE for label in labels) for labels in zip(*shared, strict=True))
            by_chance += len(shared) * (s * t + (1 - s) * (1 - t) / 2)
            judged += shared
    if not judged:
        return "No pair has two labellers, so there is no agreement to measure."
    decided = [labels for labels in judged if TIE not in labels]
    return (
        f"Two labellers agree in {rate(judged)}, counting a tie as a label. Chance gives {by_chance / len(judged):.0%}."
        f"\nWhere neither called a tie, they agree in {rate(decided)}. Chance gives 50%."
    )


def rate(judged: list[tuple[int, int]]) -> str:
    agreed = sum(ours == theirs for ours, theirs in judged)
    return f"{agreed} of {len(judged)} cases" + (f" ({agreed / len(judged):.0%})" if judged else "")


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="files that the labelling page saved")
    parser.add_argument("--output", type=Path, default="joined.jsonl", help="the new file (default: joined.jsonl)")
    args = parser.parse_args(argv)
    with short_errors():
        check_output(args.output)
        people = read_labels(args.files)
        rows = [majority(pair, people) for pair in dict.fromkeys(itertools.chain(*people.values()))]
        write_then_rename(args.output, lambda draft: draft.write_text("".join(json.dumps(row) + "\n" for row in rows)))
    for name, labels in people.items():
        say(f"{name}: {len(labels)} pairs, {list(labels.values()).count(TIE)} of them tied")
    say(agreement(people))
    say(f"Wrote {args.output}. Of its {len(rows)} pairs, {sum('chosen' in row for row in rows)} have a winner.")


if __name__ == "__main__":
    main()
