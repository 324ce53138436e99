"""The viewer's plots: which come first, how to read each, and their points."""

import math
from statistics import fmean

from rlhf_tools.page import rounded
from rlhf_tools.runs import Row, Run, is_number, reward_in, reward_weights

MOST_POINTS = 250_000  # in all the plots of a page, which is about 2 MB
MOST_UPDATES = 1000  # in one plot, which has fewer pixels than that

REWARD = "reward"
NORMALISED = "normalised score"
# Each of the plots that come first has a title, and a sentence on how to read it.
MAIN = {
    REWARD: (
        "Reward",
        "The mean reward of a response, in the rewards' own units. It should rise, noisily. It also rises when the "
        "policy has found a hole in the reward, so read the samples.",
    ),
    NORMALISED: (
        "Normalised score",
        "The mean reward, shifted and scaled so that the starting model's is near 0. It should rise. Each run fits a "
        "scale of its own, so compare only the shapes of such lines.",
    ),
    "objective/kl": (
        "KL from the reference",
        "How far the policy has moved from the reference, in nats a response. It should start at 0 and level off. "
        "If it climbs without end, the text is usually decaying.",
    ),
    "objective/entropy": (
        "Entropy",
        "How varied the responses are, in nats a response. It falls as the policy makes up its mind. Near 0, the "
        "policy always writes the same, and has stopped exploring.",
    ),
    "response/length": (
        "Length",
        "The policy's tokens in a response, through its stop. A steady drift suggests that the reward favours "
        "length, or brevity, whatever is said.",
    ),
    "response/stopped": (
        "Fraction that stopped",
        "The fraction of responses that ended by themselves. The others were truncated at the limit. It should come "
        "near 1; at 0, check the stop token.",
    ),
    "loss": (
        "Loss",
        "The loss on each batch of training data. It should fall. Only the held-out metrics can tell whether the "
        "model has learned more than those batches.",
    ),
}
OWN_SCALE = "PPO may normalise its score, and then each run has a scale of its own. Compare runs by their reward."
READINGS = {"objective/score": OWN_SCALE, "objective/score_total": OWN_SCALE}


def charts_of(runs: list[Run]) -> list[Row]:
    """Return a chart for each metric that any run has, with a line for each run. The main ones come first."""
    tables = [{row["update"]: with_reward(run, row) for row in run.metrics} for run in runs]
    logged = {name for table in tables for row in table.values() for name, value in row.items() if is_number(value)}
    main = {name: words for name, words in MAIN.items() if name in logged}
    names = [*main, *sorted(logged - {*main, "update"})]

    # In a long run, each point is the mean of a span of updates.
    updates = sorted({update for table in tables for update in table})
    width = math.ceil(len(updates) * max(1 / MOST_UPDATES, len(runs) * len(names) / MOST_POINTS)) or 1
    spans = [updates[start : start + width] for start in range(0, len(updates), width)]

    charts = []
    for name in names:
        title, reading = main.get(name, (name, READINGS.get(name, "")))
        if name == REWARD and len({str(reward_weights(run)) for run in runs if run.is_full}) > 1:
            reading += " These runs have different rewards, so the heights of their lines cannot be compared."
        lines = [[mean_over(table, span, name) for span in spans] for table in tables]
        chart = {"title": title, "reading": reading, "is_main": name in main, "updates_a_point": width}
        charts.append(chart | {"updates": [span[-1] for span in spans], "lines": lines})
    return charts


def with_reward(run: Run, row: Row) -> Row:
    """Add the reward to a row of metrics. minimal/ppo.py logs only a normalised score, which gets a plot of its own."""
    reward = reward_in(run, row)
    if reward is None and not run.is_full:
        return row | {NORMALISED: row.get("objective/score")}
    return row | {REWARD: reward}


def mean_over(table: dict[int, Row], updates: list[int], name: str) -> float | None:
    values = [table[update][name] for update in updates if is_number(table.get(update, {}).get(name))]
    return rounded(fmean(values)) if values else None
