"""tools/join_labels.py, on labels whose majority and agreement can be worked out on paper."""

import random
import re

import join_labels
import pytest
from helpers import read_jsonl
from pages import write_jsonl

LABELS = {
    "a": {"chosen": "a", "rejected": "b"},
    "b": {"chosen": "b", "rejected": "a"},
    "t": {"tie": ["b", "a"]},
}


@pytest.fixture
def saved(tmp_path):
    def write(name, letters):
        """Each letter labels one pair, and a dash skips one. With no name, the file is as an older page saved it."""
        rows = [{"prompt": f"p{n}"} | LABELS[letter] for n, letter in enumerate(letters) if letter != "-"]
        path = tmp_path / f"label{len(list(tmp_path.iterdir()))}.jsonl"
        write_jsonl(path, [row | {"labeller": name} for row in rows] if name else rows)
        return path

    return write


@pytest.fixture
def joined(tmp_path, capsys):
    def join(*files):
        join_labels.main([*map(str, files), "--output", str(tmp_path / "class.jsonl")])
        return "".join(row.get("chosen", "t") for row in read_jsonl(tmp_path / "class.jsonl")), capsys.readouterr().out

    return join


def test_a_winner_needs_more_than_half_of_the_votes(saved, joined):
    winners, _ = joined(saved("first", "aaaatab"), saved("second", "abbttb-"), saved("third", "abttb--"))
    assert winners == "abttttb"


def test_ties_count_in_the_agreement_and_in_chance(saved, joined):
    # They tie 2 and 4 of the 8 pairs that they share, so chance is 1/4 * 1/2 + 3/4 * 1/2 / 2 = 0.3125.
    _, printed = joined(saved("first", "aaabaattt"), saved("second", "aabbtttt"))
    assert "5 of 8 cases (62%), counting a tie as a label. Chance gives 31%." in printed
    assert "3 of 4 cases (75%). Chance gives 50%." in printed and "first: 9 pairs, 3 of them tied" in printed


def test_labellers_who_guess_agree_as_often_as_chance_says(saved, joined):
    generator = random.Random(1)
    files = [saved(str(ties), generator.choices("abt", [1, 1, ties], k=3000)) for ties in (0.2, 2, 8)]
    agreed, chance = map(int, re.findall(r"(\d+)%", joined(*files)[1])[:2])
    assert abs(agreed - chance) <= 2


def test_two_saves_by_one_labeller_are_one_vote(saved, joined):
    winners, printed = joined(saved("first", "a"), saved("First", "aa"), saved("second", "ba"))
    assert winners == "ta" and "1 of 2 cases" in printed


def test_a_file_from_an_older_page_is_joined_with_a_warning(saved, joined):
    winners, printed = joined(saved(None, "a-b"), saved("second", "atb"))
    assert winners == "abt" and "lacks its ties" in printed


def test_one_file_of_chats_comes_through_as_it_was(tmp_path):
    chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("é", "a"))
    row = {"prompt": [{"role": "user", "content": "p"}], "chosen": chosen, "rejected": rejected}
    write_jsonl(tmp_path / "one.jsonl", [row | {"labeller": "first"}])
    join_labels.main([str(tmp_path / "one.jsonl"), "--output", str(tmp_path / "class.jsonl")])
    assert read_jsonl(tmp_path / "class.jsonl") == [row | {"labeller": ["first"]}]


def test_bad_input_is_refused_and_loses_nothing(saved, joined, tmp_path):
    first = saved("first", "ab")
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "p"}])
    for other, message in [
        (saved("first", "aa"), "Row 2 of .* contradicts another label by first"),
        (saved(["first", "second"], "a"), "not one person's label"),
        (tmp_path / "prompts.jsonl", "not one person's label"),
        (saved("second", ""), "has no labels"),
        (tmp_path / "absent.jsonl", "absent.jsonl"),
    ]:
        with pytest.raises(SystemExit, match=message):
            joined(first, other)
    with pytest.raises(SystemExit, match="will not replace it"):
        join_labels.main([str(first), "--output", str(first)])
    assert len(read_jsonl(first)) == 2 and not (tmp_path / "class.jsonl").exists()
