"""What the tests of the viewer and of the labelling page share."""

import json
import re
from collections import Counter
from pathlib import Path

from rlhf_tools.page import write_page

HOSTILE = "</script><b>bold</b><!-- <img src=x onerror=alert(1)> {{ 7 * 7 }}"
AWKWARD = " a\n\n  b<|endoftext|>\u202e\x00 שלום"


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sample_row(update, score, response="text", **more):
    row = {"update": update, "prompt": "a prompt", "response": response, "score": score, "prompt_ids": [1]}
    return row | {"columns": {}, "length": 1, "trained_to": 1, "stopped": True, "rewards": {"right": score}} | more


def numbered(rows, group_size=1):
    """Give rows their places in their updates, as the trainers do."""
    counts = Counter()
    for row in rows:
        place = {"update": row["update"], "row": counts[row["update"]]}
        counts[row["update"]] += 1
        yield place | ({"group": place["row"] // group_size} if group_size > 1 else {}) | row


def write_run(folder, samples, evaluations=(), held_out=(), **settings):
    """Write a finished run with these samples. It is GRPO's if `settings` has `num_generations`."""
    folder.mkdir()
    updates = range(1, samples[-1]["update"] + 1)
    config = {"seed": 1, "num_updates": updates[-1], "reward_names": list(samples[0]["rewards"])}
    (folder / "config.json").write_text(json.dumps(config | settings))
    figures = {f"rewards/{name}/mean": 0.5 for name in config["reward_names"]}
    write_jsonl(
        folder / "metrics.jsonl", [{"update": n, "objective/kl": n / 10, "other": 1} | figures for n in updates]
    )
    write_jsonl(folder / "samples.jsonl", numbered(samples, settings.get("num_generations", 1)))
    write_jsonl(folder / "held_out.jsonl", numbered(held_out))
    write_jsonl(folder / "eval.jsonl", evaluations)
    return folder


def rows_in(run):
    """The rollouts' rows that a page has of a run."""
    return [row for update in run["updates"] for group in update["groups"] for row in group["rows"]]


def write_label_page(path):
    """Write a page of three pairs, two of which come twice, and return its address."""
    responses = [[AWKWARD, HOSTILE], ["short", "much longer"], ["x" * 300, "b"]]
    pairs = [{"prompt": f"{HOSTILE}{n}", "responses": two, "stopped": [True, True]} for n, two in enumerate(responses)]
    screens = [{"pair": pair, "left": left} for pair, left in [(0, 0), (1, 1), (2, 0), (1, 0), (2, 1)]]
    data = {"pairs": pairs, "screens": screens, "id": "three", "stem": path.stem, "command": HOSTILE}
    write_page(path, "label", data=data)
    return path.as_uri()


def data_in(page):
    """What a page gives its scripts."""
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', Path(page).read_text("utf-8"), re.S)[1])
