"""Compare run folders: python tools/compare.py runs/*

Runs form a group if their settings, data, starting weights and rewards are the same. Each group gets the mean of its
runs' last evaluations, with a 95% interval over the seeds, and is compared with the first group.
A score is given in the rewards' own units, before any normalisation or penalty, so that it means the same in every run.
"""

import math
import re
import sys
import textwrap
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

if __package__ == "tools":  # `from tools import compare` works in a clone that is not installed.
    sys.path.append(str(Path(__file__).parent))

import numpy as np
from rlhf_tools.command import check_output, new_parser
from rlhf_tools.runs import Row, Run, checksums_of, is_number, read_folder, reward_in, reward_weights
from rlhf_tools.runs import read_log as read_log
from rlhf_tools.settings import escaped, in_words, settings_of

from rlhf_support.console import InputError, require, short_errors

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from scipy import stats
except ModuleNotFoundError as error:
    raise SystemExit(f"Error: comparing runs needs {error.name}. Run: pip install matplotlib scipy") from error

Groups = dict[str, list[Run]]
CREATOR = "plain-rlhf compare"  # A picture that has this in its metadata may be replaced.
CONTENTS = ("checksum of ", "source of ")  # how the names of the checksums among the settings begin
SCORES = ("score", "objective/score")  # on held-out prompts, and in training
# These settings decide which prompts are held out, and how they are answered and judged.
EVALUATION = """dataset dataset_config dataset_split eval_dataset eval_split eval_size eval_greedy
    temperature response_length reward_label""".split()


# ---- Reading and grouping --------------------------------------------------------------------------------------------


def read_run(folder: Path) -> Run:
    """Read a finished run. Its `settings` are all that could make it differ from another, apart from the seed."""
    run = read_folder(folder)
    require(run.is_full, f"{folder} is not a run folder of ppo.py or grpo.py. Leave it out.")
    done, planned = len(run.metrics), run.settings["num_updates"]
    require(done >= planned, f"{folder} has {done} of {planned} updates. Resume it, or leave it out.")

    settings = {"trainer": run.script} | settings_of(run)
    del settings["seed"]
    # An edit to the script, to a reward or to the environment is a change of setting too.
    copies = sorted(folder.glob("script*.py"))
    if copies:
        settings["script"] = f"{zlib.crc32(b''.join(path.read_bytes() for path in copies)):08x}"
    for title, checksum in run.settings.get("function_checksums", {}).items():
        settings[f"source of {title}"] = checksum
    # A path can stay the same while the data or the model at that path changes.
    settings |= {f"checksum of {name}": f"{checksum:08x}" for name, checksum in checksums_of(run).items()}
    return replace(run, settings=settings)


def differing_settings(runs: list[Run]) -> list[str]:
    """Name the settings that differ. One that only PPO has, or a checksum, counts only among the runs that have it."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    if all("checksum of data" in run.settings for run in runs):  # Then the coarser checksums would add nothing.
        names = {name: None for name in names if not name.endswith(("_or_rewards", "_or_reward_model"))}
    values = {name: [run.settings[name] for run in runs if name in run.settings] for name in names}
    return [name for name, (first, *others) in values.items() if any(other != first for other in others)]


def group(runs: list[Run]) -> Groups:
    """Gather the runs that have the same settings, under a label made of the settings that differ."""
    differing = differing_settings(runs)
    labels: list[tuple[Row, str]] = []
    groups: Groups = {}
    for run in runs:
        own = {name: run.settings[name] for name in differing if name in run.settings}
        labels.append((own, ", ".join(f"{name}={in_words(value)}" for name, value in own.items())))
        # The first label for these values serves, since 0 and 0.0 are one value and two texts.
        label = next(text for values, text in labels if values == own)
        label = label or ("no checksums" if differing else "all runs")
        for other in groups.setdefault(label, []):
            if other.seed == run.seed:
                cause = f"{other.folder} and {run.folder} have the same settings and seed, so they are one sample."
                raise InputError(f"{cause} Leave one out.")
        groups[label].append(run)
    return groups


# ---- The figure of each run ------------------------------------------------------------------------------------------


def is_held_out(run: Run, metric: str) -> bool:
    return any(metric in row for row in run.evaluations)


def last_value(run: Run, metric: str) -> float:
    """Return a figure of the last evaluation, or else of the last update."""
    rows = run.evaluations if is_held_out(run, metric) else run.metrics
    if not rows or metric not in rows[-1]:
        logged = [name for row in run.evaluations[-1:] + run.metrics[-1:] for name in row]
        names = ", ".join(dict.fromkeys(name for name in logged if name not in ("update", "samples")))
        raise InputError(f"{run.folder} has no {metric!r}. Choose a --metric from {names}.")

    planned = run.settings["num_updates"]
    update = rows[-1].get("update", planned)
    fault = f"{run.folder} was last evaluated after {update} of its {planned} updates."
    require(update >= planned, f"{fault} Resume it, or leave it out.")
    is_scaled = metric in ("score_error", "objective/score_total") and run.settings.get("normalize_scores")
    require(not is_scaled, f"{run.folder} has {metric} on a scale of its own. Choose --metric score.")

    value: Any = reward_in(run, rows[-1]) if metric in SCORES else rows[-1][metric]
    require(is_number(value), f"{run.folder} has no number for {metric!r} at its end. Choose another --metric.")
    return value


def title_of(groups: Groups, metric: str) -> str:
    """Say what is compared. A figure from training is never set beside one from held-out prompts."""
    runs = [run for runs in groups.values() for run in runs]
    held_out = [run for run in runs if is_held_out(run, metric)]
    others = [run for run in runs if not is_held_out(run, metric)]
    if held_out and others:
        fault = f"{held_out[0].folder} has {metric!r} on held-out prompts, and {others[0].folder} does not."
        raise InputError(f"{fault} Was that run with --eval_every 0? Leave it out, or choose another --metric.")
    title = f"held-out {metric}" if held_out else f"{metric} in the last update"
    return title + (", in the rewards' own units" if metric in SCORES else "")


# ---- Statistics ------------------------------------------------------------------------------------------------------


def margin(values: Any) -> Any:
    """Return half the width of the 95% interval for a mean over the first axis, by Student's t. One seed gives NaN."""
    count = len(values)
    if count < 2:
        return np.mean(values, axis=0) * math.nan
    return stats.t.ppf(0.975, count - 1) * np.sqrt(variance(values) / count)


def variance(values: Any) -> Any:
    """Return the sample variance. Measured from the first value, it is exactly 0 if all are equal."""
    return np.var(np.subtract(values, values[0]), axis=0, ddof=1)


def verdict(values: list[float], baseline: list[float]) -> str:
    """Say how a group differs from the first, by Welch's interval, which lets their spreads differ."""
    ours, theirs = float(np.mean(values)), float(np.mean(baseline))
    difference = 0.0 if math.isclose(ours, theirs) else ours - theirs
    if min(len(values), len(baseline)) < 2:
        return f"{written(difference, sign='+')}, but one seed cannot tell that from noise"

    # Each mean has the variance s^2 / n, and the difference has their sum. Student's test would pool the two s^2
    # instead. Then many steady seeds in one group would hide the noise of a few unsteady ones in the other.
    ours, theirs = variance(values) / len(values), variance(baseline) / len(baseline)
    if ours + theirs == 0:
        return f"{written(difference, sign='+')}, but no seed differs from another, so the noise is unknown"
    freedom = (ours + theirs) ** 2 / (ours**2 / (len(values) - 1) + theirs**2 / (len(baseline) - 1))
    half_width = stats.t.ppf(0.975, freedom) * math.sqrt(ours + theirs)
    reading = "within the noise" if abs(difference) <= half_width else "beyond the noise"
    return f"{written(difference, half_width, sign='+')}, {reading}"


# ---- The table and the picture ---------------------------------------------------------------------------------------


def written(value: float, half_width: float | None = None, sign: str = "") -> str:
    """Write a figure and its interval to three decimals, or to as many more as show two digits of the interval."""
    size = half_width or abs(value) or 1
    decimals = max(3, 1 - math.floor(math.log10(size)))
    form = f".{decimals}f" if decimals <= 8 else ".3e"
    return f"{value:{sign}{form}}" + ("" if half_width is None else f" ± {half_width:{form}}")


def cell(text: str) -> str:
    """Keep text as text in a Markdown table. If Markdown could read anything into it, it is set as code."""
    if not re.search(r"[^\w ,.'=/:@+-]|\b_|_\b", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {escaped(text)} {fence}".replace("|", r"\|")


def table(groups: Groups, metric: str) -> str:
    title = cell(title_of(groups, metric))
    lines = [f"| settings | seeds | {title}, with its 95% interval | beside the first row |", "|---|--:|---|---|"]
    first = next(iter(groups.values()))
    baseline = [last_value(run, metric) for run in first]
    for label, runs in groups.items():
        values = [last_value(run, metric) for run in runs]
        figure = f"{written(values[0])} (no interval from one seed)"
        if len(values) > 1:
            figure = written(float(np.mean(values)), margin(values))
        comparison = "" if runs is first else qualified(verdict(values, baseline), runs[0], first[0], metric)
        lines.append(f"| {cell(label)} | {len(values)} | {figure} | {comparison} |")
    return "\n".join(lines)


def qualified(comparison: str, run: Run, first: Run, metric: str) -> str:
    """Keep a flag from being credited with the effect of other data, other starting weights or other rewards."""
    differing = differing_settings([first, run])
    contents = [name.removeprefix("checksum of ") for name in differing if name.startswith(CONTENTS)]
    if metric in SCORES and counted_rewards(run) != counted_rewards(first):
        return "not compared, since its rewards or their weights differ"
    if metric in SCORES and "reward_models" in contents and not {"reward_names", "reference_model"} & set(differing):
        return "not compared, since a reward model or --reference_model has other weights under the same name"
    return comparison + (f"; but other inputs may be the cause: {cell(', '.join(contents))}" if contents else "")


def counted_rewards(run: Run) -> dict[str, float]:
    return {name: weight for name, weight in reward_weights(run).items() if weight}


def cautions(groups: Groups) -> list[str]:
    """Say what could explain a difference in the table, other than a better policy."""
    runs = [run for runs in groups.values() for run in runs]
    differing = differing_settings(runs)
    notes = []
    if changed := [name for name in differing if name in EVALUATION]:
        notes.append(f"The groups are not tested alike, since they differ in {', '.join(changed)}.")
    if older := [run for run in runs if "checksum of data" not in run.settings]:
        notes.append(f"{cell(str(older[0].folder))} lacks some checksums, so a changed input may not show.")
    if len(groups) > 2:
        notes.append("Each row is compared on its own. Of 20 that do not differ, expect one to be beyond the noise.")
    return notes


def plot(groups: Groups, metric: str) -> Figure:
    # The key goes under the panels, and the picture grows to hold it. A number ties each group to its place in both.
    labels = [textwrap.fill(f"{n}: {drawable(label)}", 115) for n, label in enumerate(groups, 1)]
    key_height = 0.2 + sum(0.05 + 0.15 * len(label.splitlines()) for label in labels)
    figure = Figure(figsize=(10, 3.8 + key_height), layout="constrained")
    curves, results = figure.subplots(1, 2, width_ratios=[3, 2])
    for i, (label, runs) in enumerate(zip(labels, groups.values(), strict=True)):
        colour, dashes = f"C{i}", ["-", "--", ":", "-."][(i + i // 10) % 4]
        scores = np.array([[reward_in(run, row) for row in run.metrics] for run in runs], dtype=float)
        updates = np.arange(scores.shape[1]) + 1
        mean = scores.mean(0)
        curves.plot(updates, mean, dashes, color=colour, label=label)
        if len(groups) <= 6:  # More bands than that hide one another, and the lines.
            curves.fill_between(updates, mean - margin(scores), mean + margin(scores), color=colour, alpha=0.2, lw=0)

        values = [last_value(run, metric) for run in runs]
        results.errorbar(i + 1, np.mean(values), margin(values), color=colour, marker="o", capsize=4)
        results.plot([i + 1.2] * len(values), values, ".", color=colour)

    curves.set_title("In training: the mean" + (" and its 95% interval" if len(groups) <= 6 else " over seeds"))
    curves.set(xlabel="update", ylabel="score, in the rewards' own units")
    curves.locator_params(axis="x", integer=True)
    results.set(xlabel="group", xlim=(0.5, len(groups) + 0.5), title="At the end; a dot is one seed")
    results.set_xticks(range(1, len(groups) + 1, 1 + len(groups) // 25))
    results.tick_params(axis="x", labelsize="small")
    results.set_ylabel(drawable(title_of(groups, metric)).replace(", ", ",\n"), parse_math=False)
    for text in figure.legend(loc="outside lower left", frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)  # Otherwise a "$" would start a formula.
    return figure


def drawable(text: str) -> str:
    """Spell out the characters that the font may lack."""
    return escaped(text).encode("ascii", "backslashreplace").decode()


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders; the first one's group is the baseline")
    parser.add_argument("--metric", default="score", help="a key of eval.jsonl, such as pass@8, or of metrics.jsonl")
    parser.add_argument("--output", type=Path, default="comparison.png", help="the picture (default: comparison.png)")
    args = parser.parse_args(argv)
    with short_errors():
        output = args.output if args.output.suffix else Path(f"{args.output}.png")
        is_picture = output.suffix.lower()[1:] in FigureCanvasBase.get_supported_filetypes()
        require(is_picture, f"{output} does not name a picture. Give an --output that ends in .png, .svg or .pdf.")
        check_output(output, mark=CREATOR)

        groups = group([read_run(folder) for folder in args.folders])
        print(table(groups, args.metric), *cautions(groups), sep="\n\n")
        metadata = {"Creator": CREATOR} if output.suffix.lower() in (".png", ".svg") else None
        plot(groups, args.metric).savefig(output, dpi=120, metadata=metadata)
    print(f"\nWrote {output}")


if __name__ == "__main__":
    main()
