"""Reading a run folder of any script and release, whether its run has ended, is still going or was killed."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import safetensors

from rlhf_support.console import InputError, require
from rlhf_support.runs import upgrade_settings
from rlhf_support.runs.checkpoints import CHECKPOINT

Row = dict[str, Any]
METHODS = {
    "ppo.py": "PPO",
    "grpo.py": "GRPO",
    "rewards.py": "A reward model",
    "minimal/sft.py": "Supervised fine-tuning",
    "minimal/reward_model.py": "A reward model",
    "minimal/ppo.py": "PPO",
    "minimal/dpo.py": "DPO",
    "minimal/grpo.py": "GRPO",
    "minimal/tool_use.py": "GRPO with a tool",
    "minimal/distill.py": "Distillation",
}


@dataclass
class Run:
    folder: Path
    seed: int | None
    settings: Row  # as the folder records them
    metrics: list[Row]
    evaluations: list[Row]
    script: str | None = None  # such as "ppo.py" or "minimal/sft.py"; None if the folder holds only a model

    @property
    def is_full(self) -> bool:
        """Whether one of the two full trainers made it. Only they keep their rollouts."""
        return self.script in ("ppo.py", "grpo.py")

    @property
    def group_size(self) -> int:
        return self.settings.get("num_generations", 1)

    @property
    def has_environment(self) -> bool:
        return bool(self.settings.get("environment_name")) or self.script == "minimal/tool_use.py"

    @property
    def updates_done(self) -> int:
        return self.metrics[-1]["update"] if self.metrics else 0


def parse(text: str | bytes) -> Any:
    """Read JSON. A figure that is not finite becomes None, as the full trainers write it."""
    return json.loads(text, parse_constant=lambda _: None)


def read_json(path: Path) -> Row:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        found = parse(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or leave its folder out.") from error
    return found if isinstance(found, dict) else {}


def read_log(path: Path) -> list[Row]:
    """Return a log's rows. A run that is still going, or was killed, may have left half a line at the end."""
    rows = []
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = parse(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                rows.append(row)
            elif line.strip() and line.endswith(b"\n"):
                raise InputError(f"Line {number} of {path} is damaged. Mend or remove that line.")
    return rows


def read_folder(folder: Path) -> Run:
    """Read all of a folder but its models and its samples.jsonl, which can be large."""
    require(folder.is_dir(), f"There is no folder {folder}. Give a run folder, such as one under runs/.")
    logs = [folder / "metrics.jsonl", folder / "eval.jsonl"]
    metrics, evaluations = (read_log(path) if path.is_file() else [] for path in logs)
    for count, row in enumerate(metrics, 1):
        if "update" not in row:  # rewards.py counts its optimiser steps under another name.
            row["update"] = row.pop("step", count)

    config = read_json(folder / "config.json")  # a full trainer's settings, or else a model's own
    settings, script = read_json(folder / "settings.json"), None  # A short script writes this first.
    if "num_updates" in config:
        settings = upgrade_settings(config, folder)
        script = settings["script"]
    elif (folder / "training.json").is_file():
        settings, script = read_json(folder / "training.json"), "rewards.py"
    elif settings.get("script") in METHODS:
        script = settings["script"]
    elif "model_type" not in config:
        inside = [path.parent for path in sorted(folder.glob("*/metrics.jsonl"))]
        remedy = f"Did you mean {inside[0]}?" if inside else "Give the --output_dir of a script, or let it end."
        raise InputError(f"{folder} is not a run folder: it has no settings of a run or of a model. {remedy}")
    elif settings:
        script = f"minimal/{short_script(folder, settings, evaluations)}.py"
    return Run(folder, settings.get("seed"), settings, metrics, evaluations, script)


def run_folder_of(folder: Path) -> Path:
    """A full trainer's model/ stands for its run."""
    return folder.parent if folder.name == "model" and (folder.parent / "metrics.jsonl").is_file() else folder


def short_script(folder: Path, settings: Row, evaluations: list[Row]) -> str:
    """Tell an earlier release's short scripts apart, each by a name that no later one in this list has."""
    names = settings.keys() | (evaluations[0] if evaluations else {})
    signs = {"teacher": "distill", "beta": "dpo", "vf_coef": "ppo", "calls": "tool_use", "num_generations": "grpo"}
    for sign, script in signs.items():
        if sign in names:
            return script
    return "reward_model" if is_reward_model(folder) else "sft"


def checksums_of(run: Run) -> dict[str, int]:
    """Return the checksums of what a run was given. An earlier release has coarser ones, and only in its checkpoint."""
    state = {}
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(run.folder / CHECKPOINT, "np") as file:
        state = parse(file.metadata()["state"])
    coarse = {"fingerprint": "data_or_rewards", "held_out": "held_out", "starting_weights": "start_or_reward_model"}
    return {name: state[key] for key, name in coarse.items() if key in state} | run.settings.get("checksums", {})


def is_reward_model(folder: Path) -> bool:
    return "ForSequenceClassification" in str(read_json(folder / "config.json").get("architectures"))


def short_names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by its last part, or by its path if another has the same last part."""
    names = [folder.resolve().name for folder in folders]
    counts = Counter(names)
    return [name if counts[name] == 1 else str(folder) for name, folder in zip(names, folders, strict=True)]


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


def reward_weights(run: Run) -> dict[str, float]:
    """Return the weight of each of a full trainer's rewards, by name."""
    logged = [re.fullmatch("rewards/(.*)/mean", key) for row in run.metrics[:1] for key in row]
    names = run.settings.get("reward_names") or [match[1] for match in logged if match]
    return dict(zip(names, run.settings.get("reward_weights") or [1.0] * len(names), strict=False))


def reward_in(run: Run, row: Row) -> float | None:
    """Return the reward in a row of metrics.jsonl or eval.jsonl, in the rewards' own units. It may have none.

    The logged score will not do for comparing runs. PPO shifts and scales it, by numbers that each run fits to its own
    first samples, and then penalises a missing stop. So two equal policies can log scores that are far apart.
    """
    means = [(weight, row.get(f"rewards/{name}/mean")) for name, weight in reward_weights(run).items()]
    parts = [weight * mean for weight, mean in means if is_number(mean)]
    if parts:
        return sum(parts)
    if run.script == "minimal/ppo.py" and run.settings.get("normalize_scores"):  # It logs no reward beside its score.
        return None
    return row.get("score", row.get("objective/score"))
