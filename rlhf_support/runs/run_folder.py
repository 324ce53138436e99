"""Choosing a run folder, and keeping in it the settings and the script that its run must go on with."""

import inspect
import json
import math
import zlib
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from rlhf_support.bundle import bundle
from rlhf_support.runs.checkpoints import CHECKPOINT
from rlhf_support.console import InputError, require, say
from rlhf_support.safe_writing import (
    check_unused,
    library_versions,
    new_folder_name,
    planned_updates,
    saved_update,
    to_json,
    write_then_rename,
)
from rlhf_support.scoring.user_functions import name_of, titled_functions
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.settings import defaults

FORMAT_VERSION = 1


# A resumed run may change these settings, and raise --num_updates.
FREE_SETTINGS = """output_dir resume save_every eval_every report_to tracker_kwargs device
    micro_batch_size sample_batch_size activation_checkpointing share_prompts"""


def choose_folder(cfg: Any, script: str, older_runs: dict[str, Any]) -> tuple[Any, Path]:
    """Return the settings to run with and the run folder, or refuse a folder that holds other work.

    `older_runs` has the values with which a run goes on if its config.json lacks those settings.
    """
    if cfg.num_updates == 0:
        script += "-eval"
    folder = Path(cfg.output_dir or new_folder_name(script))
    if cfg.resume and not cfg.output_dir:
        earlier = [log.parent for log in Path("runs").glob(f"{script}-[0-9]*/metrics.jsonl")]
        unfinished = [run for run in earlier if is_unfinished(run, cfg.given.get("num_updates", 0))]
        folder = max(unfinished, default=folder)  # The names sort by date.
    if cfg.resume and (folder / "config.json").exists():
        older = OLDER_PROMPTS | older_runs
        saved = read_settings(folder, defaults(cfg) | older)
        chosen = chosen_by_user(cfg, older)
        refuse_changes(saved, cfg, chosen, folder)
        return inherit(saved, cfg, chosen), folder
    check_unused(folder, "Choose another --output_dir, or continue its run with --resume true.")
    return cfg, folder


def is_unfinished(folder: Path, wanted: int) -> bool:
    """Say whether a run's model/ is from before its planned end, or from before update `wanted`."""
    update = saved_update(folder)
    return update is None or update < max(planned_updates(folder), wanted)


# Both trainers' older runs go on with these.
OLDER_PROMPTS = {
    "chat_template_kwargs": {"continue_final_message": False},
    "legacy_prompts": True,
    "legacy_episode_ids": True,
    "keep_null_keys": True,
}


def read_settings(folder: Path, if_lacking: dict[str, Any]) -> dict[str, Any]:
    """Return every setting of an earlier run, as it was asked for."""
    path = folder / "config.json"
    saved = json.loads(path.read_text())
    require(saved.get("format_version") == FORMAT_VERSION, f"This version cannot resume {folder}. Update it.")
    resumable = (folder / CHECKPOINT).exists() or not (folder / "model").exists()
    require(resumable, f"{folder} is finished and has no checkpoint. Choose another --output_dir.")

    began = str(date.fromtimestamp(path.stat().st_mtime))
    settings = if_lacking | {"chat_template_date": began, "filled_from": saved["preset"]}
    return settings | saved | saved.get("requested", {})


def differences(saved: dict[str, Any], cfg: AnyConfig) -> list[str]:
    """Name the settings that are not as a run saved them, apart from those that are free to change."""
    now = json.loads(to_json(asdict(cfg)))
    return [name for name in now if now[name] != saved[name] and name not in FREE_SETTINGS.split()]


def chosen_by_user(cfg: Any, older: dict[str, Any]) -> set[str]:
    """Name the settings that were given when `cfg` was made, or were changed afterwards."""
    # A copy made by `replace` counts every setting as given. So those that an older run lacks count only if they
    # are not the default, and the date never does.
    given = {name: value for name, value in cfg.given.items() if name not in older}
    untouched = type(cfg)(**given)
    changed = {name for name in asdict(cfg) if getattr(cfg, name) != getattr(untouched, name)}
    return (given.keys() | changed) - {"chat_template_date", "filled_from"}


def refuse_changes(saved: dict[str, Any], cfg: AnyConfig, chosen: set[str], folder: Path) -> None:
    changed = [name for name in differences(saved, cfg) if name in chosen]
    if "num_updates" in changed and cfg.num_updates > saved["num_updates"]:
        changed.remove("num_updates")
    listed = ", ".join(f"--{name} was {saved[name]!r}" for name in changed)
    require(not changed, f"Cannot resume {folder}: {listed}. Restore that.")


def inherit(saved: dict[str, Any], cfg: AnyConfig, chosen: set[str]) -> AnyConfig:
    """Give each setting that was left out the run's own value, which may not be today's default."""
    inherited = {name: saved[name] for name in differences(saved, cfg) if name not in chosen}
    for name, value in inherited.items():
        if value is None and "clip" in name:  # JSON has no infinity.
            inherited[name] = math.inf
    return replace(cfg, **inherited)


def write_settings(run: AnyRun, requested: AnyConfig, folder: Path) -> None:
    """Write config.json. Where `setup` changed a setting, `requested` keeps what was asked for."""
    used = json.loads(to_json(asdict(run.cfg)))
    asked = json.loads(to_json(asdict(requested)))
    notes = {
        "requested": {name: value for name, value in asked.items() if value != used[name]},
        "reward_names": list(run.rewards),
        "environment_name": None if run.environment is None else name_of(run.environment),
        "function_checksums": function_checksums(run),
        "format_version": FORMAT_VERSION,
        "versions": library_versions(),
    }
    if (folder / "config.json").exists():
        earlier = json.loads((folder / "config.json").read_text()).get("function_checksums", {})
        for title, checksum in function_checksums(run).items():
            if earlier.get(title, checksum) != checksum:
                say(f"Warning: the source of the {title} differs from what the run used before.")
    text = to_json(used | notes, indent=2) + "\n"
    write_then_rename(folder / "config.json", lambda path: path.write_text(text))


def function_checksums(run: AnyRun) -> dict[str, str]:
    """Summarise the file of each reward function and of the environment."""
    checksums = {}
    for title, function in titled_functions(run.rewards, run.environment).items():
        function = inspect.unwrap(getattr(function, "func", function))  # what is inside a partial or a decorator
        defined = function if inspect.isroutine(function) else type(function)
        # The program that calls `train` also holds settings, such as the seed. Of that we take only the function.
        module = inspect.getmodule(defined)
        with suppress(OSError, TypeError):  # It may have no source.
            if module is None or module.__name__ == "__main__":
                source = inspect.getsource(defined).encode()
            else:
                source = Path(inspect.getfile(defined)).read_bytes()
            checksums[title] = f"{zlib.crc32(source):08x}"
    return checksums


def keep_script(script: str | None, folder: Path, done: int) -> None:
    """Keep the script as a bundle, since an edit to it or to this package changes a run as surely as a flag does."""
    if script is None or not Path(script).is_file():  # It was pasted into a notebook.
        return
    text = Path(script).read_text("utf-8-sig")
    try:
        text = bundle(Path(script))
    except (InputError, SyntaxError) as error:
        say(f"Warning: the run folder gets the script without its support. {error}")
    source = text.encode()
    copies = sorted(folder.glob("script*.py"), key=lambda path: (len(path.name), path.name))
    if copies and copies[-1].read_bytes() == source:
        return
    name = "script.py"
    if copies or done:
        name = f"script-{len(copies) + 1:03}-after-update-{done:06}.py"
    if copies:
        say(f"Warning: this script differs from {copies[-1]}, which the run used before. It is kept as {name}.")
    elif done:
        say("Warning: the run began under an earlier release. Faults that it had are mended from this update on.")
    write_then_rename(folder / name, lambda path: path.write_bytes(source))
