"""What the viewer says of a run: what was trained, its held-out metrics, and what its folder lacks."""

from collections.abc import Sequence

from rlhf_tools.rollouts import Rollouts
from rlhf_tools.runs import METHODS, Row, Run, is_number, reward_in, reward_weights

from rlhf_support.runs.older_runs import VERDICTS

# The held-out figures that are shown first. A script that is not one of the full trainers has few, and shows them all.
HEADLINES = {
    "reward": "reward",
    "kl": "KL from the reference",
    "response/length": "length in tokens",
    "response/stopped": "fraction that stopped",
}


def facts_of(run: Run) -> dict[str, str]:
    """Say what was trained, on what, and how far."""
    settings = run.settings
    if run.script is None:
        return {}
    preset = f", preset {settings['preset']}" if "preset" in settings else ""
    facts = {"Method": f"{METHODS[run.script]} ({run.script}{preset})", "Starting model": settings.get("model")}
    # A run that was given its data from Python records no more than one that used the built-in data.
    unnamed = "built in" if run.script.startswith("minimal/") else "built in, or passed from Python"
    named = settings.get("replay") or settings.get("dataset")
    facts["Data"] = named if named and named != VERDICTS else unnamed
    facts["Labels"] = settings.get("labels")
    weights = reward_weights(run)
    facts["Reward"] = " + ".join(name if weight == 1 else f"{weight:g} × {name}" for name, weight in weights.items())
    facts["Environment"] = settings.get("environment_name")
    if run.is_full or run.metrics:  # A short script does not say how far it has come.
        facts["Updates"] = f"{run.updates_done:,} of {settings.get('num_updates', run.updates_done):,}"
    if "batch_size" in settings and run.metrics:
        facts["Updates"] = f"{facts['Updates']}, with {settings['batch_size']} rows in each"
    return {name: str(fact) for name, fact in facts.items() if fact}


def held_out_figures(run: Run) -> Row:
    """Return the titles of the first and the last evaluation, and rows of each figure's name and values."""
    if run.script == "rewards.py":
        return {"titles": ["after"], "main": [[*pair] for pair in run.settings.get("held_out", {}).items()], "rest": []}
    rows = first_and_last(run)
    if run.is_full:
        rows = [{"reward": reward_in(run, row)} | row for row in rows]
    names = dict.fromkeys(name for row in rows for name, value in row.items() if is_number(value) and name != "update")
    figures: Row = {"titles": [title_of(run, row.get("update", 0)) for row in rows], "main": [], "rest": []}
    for name in names:
        values = [row.get(name) for row in rows]
        if name == "kl":  # Two passes through one model round differently, which is no distance between models.
            values = [0 if is_number(value) and abs(value) < 1e-4 else value for value in values]
        is_main = name in HEADLINES or not run.is_full
        figures["main" if is_main else "rest"].append([HEADLINES.get(name, name), *values])
    return figures


def first_and_last(run: Run) -> list[Row]:
    return run.evaluations[:1] + run.evaluations[1:][-1:]


def title_of(run: Run, update: int) -> str:
    if update == 0:
        return "before"
    return "after" if update == run.settings.get("num_updates") else f"after update {update}"


def gaps_of(run: Run) -> list[str]:
    """Say what a folder lacks, and so what its page cannot show."""
    if run.script is None:
        return ["This folder holds only a model. The short scripts of early releases kept no settings or metrics."]
    gaps = []
    planned = run.settings.get("num_updates", 0)
    if run.script.startswith("minimal/") and not run.metrics:
        return ["The run is still going, or was stopped. A short script writes its metrics and samples when it ends."]
    if not (run.folder / "metrics.jsonl").is_file():
        gaps.append("The folder lacks metrics.jsonl, so there are no curves.")
    elif run.updates_done < planned:
        gaps.append(f"The run is still going, or was stopped: it has {run.updates_done} of its {planned} updates.")

    if run.script == "rewards.py":
        gaps.append("rewards.py keeps no samples, and evaluates only after training.")
    elif not run.evaluations:
        gaps.append("The folder has no evaluation, so there are no held-out metrics or responses.")
    elif run.evaluations[-1].get("update", planned) < planned:
        gaps.append("The run's last evaluation is missing, so no held-out metric describes the final model.")
    if run.is_full and run.metrics and "objective/kl" not in run.metrics[0]:
        gaps.append("There is no KL curve, since GRPO trains without a reference when --kl_coef is 0.")
    return gaps


def rollout_gaps(run: Run, rollouts: Rollouts) -> list[str]:
    if not run.is_full:
        return ["This folder has no rollouts. Only ppo.py and grpo.py keep them."]
    gaps = [] if rollouts.num_rows else ["There are no rollouts to show: samples.jsonl is missing, or lacks them."]
    lacking = {
        "trained_to": "each response's advantage in GRPO, or what came after its stop",
        "stopped": "each reward's part, whether a response stopped, which words are an environment's, or token values",
    }
    for key, what in lacking.items():
        if older := [update["update"] for update in rollouts.updates if key not in update["groups"][0]["rows"][0]]:
            gaps.append(f"The rollouts up to update {older[-1]} are from an earlier release. It did not store {what}.")
    if rollouts.num_damaged:
        gaps.append(f"Damaged lines of samples.jsonl were left out: {rollouts.num_damaged}.")
    return gaps


def how_chosen(rollouts: Rollouts, only: Sequence[int]) -> str:
    """Say which of a run's rollouts the page holds."""
    scope = f"the updates that --updates chose ({', '.join(map(str, only))})" if only else "the run"
    held = f"This page holds {rollouts.num_kept:,} of the {rollouts.num_rows:,} stored responses of {scope}."
    if rollouts.num_kept == rollouts.num_rows and not rollouts.num_tokens_left_out:
        return held
    return (
        f"{held} To stay small, each update kept its best and its worst response, then those with token values, then "
        "the rest of their groups, and then others in the order of sampling. So extremes are commoner here than in "
        "the run. To see more responses or token values, make the page again with --updates and a few numbers."
    )
