"""Setting a run's held-out responses side by side, before and after training."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence

from rlhf_tools.page import size_in_page
from rlhf_tools.rollouts import read_lines, shown_rows
from rlhf_tools.runs import Row, Run
from rlhf_tools.summary import first_and_last, title_of


def held_out_responses(run: Run, size: float, also: Sequence[int] = ()) -> Row:
    """Return at most `size` bytes of the first and the last evaluation, and of any after the updates in `also`."""
    wanted = {row.get("update", 0): row.get("samples", []) for row in first_and_last(run)}
    evaluations: dict[int, dict[int, Row]] = defaultdict(dict)
    lines = (line for line in read_lines(run.folder / "held_out.jsonl") if line)
    for update, batch in itertools.groupby(lines, lambda line: line.update):
        if update in wanted or update in also:
            evaluations[update] |= {line.row or 0: row for line, row in shown_rows(batch, in_training=False)}

    gaps = [] if wanted else ["The folder has no evaluation, so there are no held-out responses."]
    for update in sorted(wanted.keys() - evaluations.keys()):
        for place, (prompt, response) in enumerate(wanted[update]):
            row = {"prompt": prompt, "response" if isinstance(response, str) else "conversation": response}
            evaluations[update][place * run.settings.get("eval_samples", 1)] = row
            gaps.append("The folder kept only a few held-out responses of an evaluation here, and not their scores.")
            if run.has_environment and "response" in row:
                gaps.append("Those do not say which words are the environment's, so do not take all for the model's.")

    # Responses stand side by side only if they have the same row number and the same prompt.
    updates = sorted(evaluations)
    by_prompt: dict[tuple[int, str], list[Row | None]] = defaultdict(lambda: [None] * len(updates))
    for column, update in enumerate(updates):
        for number, row in evaluations[update].items():
            by_prompt[number, json.dumps(row["prompt"])][column] = row
    cases = [by_prompt[key] for key in sorted(by_prompt)]
    while cases and size_in_page(cases) > size:
        cases = cases[1::2]
    if len(cases) < len(by_prompt):
        gaps.append(f"To stay small, this page has {len(cases):,} of {len(by_prompt):,} rows of held_out.jsonl.")
    return {"titles": [title_of(run, update) for update in updates], "cases": cases, "gaps": list(dict.fromkeys(gaps))}
