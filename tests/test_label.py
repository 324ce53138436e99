"""tools/label.py: the pairs that it samples and deals. test_pages.py chooses between them in a browser."""

import random
from collections import Counter

import label
import pytest
from helpers import PROMPTS
from pages import data_in, write_jsonl


@pytest.fixture
def labelled(tmp_path):
    def make(*words, rows=None):
        page = tmp_path / f"page{len(list(tmp_path.glob('*.html')))}.html"
        if rows is not None:
            write_jsonl(tmp_path / "prompts.jsonl", rows)
            words += ("--dataset", tmp_path / "prompts.jsonl")
        label.main(["--output", str(page), "--device", "cpu", *map(str, words)])
        return data_in(page)

    return make


def test_pairs_differ_and_a_seed_decides_them(tiny, labelled):
    rows = [{"question": prompt} for prompt in PROMPTS]
    words = [tiny(), "--pairs", 30, "--response_length", 1, "--prompt_column", "question"]
    data = labelled(*words, rows=rows)
    assert len(data["pairs"]) == 30 and {pair["prompt"] for pair in data["pairs"]} <= set(PROMPTS)
    for pair in data["pairs"]:
        first, second = pair["responses"]
        assert first != second and "<eos>" not in first and first[:1] in ("", " ")  # It goes on from its prompt.
    assert labelled(*words, rows=rows)["id"] == data["id"] != labelled(*words, "--seed", 2, rows=rows)["id"]


def test_a_chat_model_gets_requests_as_chats(tiny, labelled):
    (message,) = labelled(tiny("llama"), "--pairs", 2, "--response_length", 4)["pairs"][0]["prompt"]
    assert message["role"] == "user" and message["content"][-1] == "."


@pytest.mark.parametrize("count, repeats", [(2, 1), (7, 3), (100, 10)])
def test_a_few_pairs_come_again_later_with_their_sides_swapped(count, repeats):
    screens = label.deal(count, random.Random(1))
    times = Counter(screen["pair"] for screen in screens)
    assert sorted(times) == list(range(count)) and len(screens) == count + repeats
    for pair in (pair for pair in times if times[pair] == 2):
        (early, first), (late, second) = [(i, screen) for i, screen in enumerate(screens) if screen["pair"] == pair]
        assert first["left"] + second["left"] == 1 and late - early >= min(5, count)
    assert count < 100 or 35 < sum(screen["left"] for screen in screens) < 75


def test_bad_input_is_refused_and_loses_nothing(tiny, labelled, tmp_path):
    user, answer = {"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}
    for prompts, message in [
        (["w7", [user]], "only one kind"),
        ([[user], [user, answer]], "must end with a message of the user's"),
        (["w7", "w7"], "two different prompts"),
    ]:
        with pytest.raises(SystemExit, match=message):  # before the model is looked for
            labelled("no/such/model", rows=[{"prompt": prompt} for prompt in prompts])
    with pytest.raises(SystemExit, match="Greedy responses"):
        labelled("no/such/model", "--temperature", 0)
    with pytest.raises(SystemExit, match="nearly always alike"):
        labelled(tiny(), "--pairs", 4, "--temperature", 1e-5, "--response_length", 2)

    (tmp_path / "begun.html").write_text("my work")
    with pytest.raises(SystemExit, match="exists"):
        labelled(tiny(), "--output", tmp_path / "begun.html")
    assert (tmp_path / "begun.html").read_text() == "my work"
