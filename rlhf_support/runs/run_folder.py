"""Choosing a run folder, and keeping in it the settings and the script that its run must go on with."""

import inspect
import json
import math
import sys
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rlhf_support import models, safe_writing, scoring
from rlhf_support.bundle import bundle
from rlhf_support.console import InputError, require, say
from rlhf_support.protocols import AnyConfig, AnyRun
from rlhf_support.rollouts import Row
from rlhf_support.runs.checkpoints import CHECKPOINT, data_checksum, judges, weights_checksum
from rlhf_support.runs.older_runs import had_other_episode_ids, upgrade_settings
from rlhf_support.safe_writing import to_json, write_then_rename
from rlhf_support.settings import FREE_SETTINGS, defaults

FORMAT_VERSION = 1


def choose_folder(cfg: AnyConfig, name: str) -> tuple[AnyConfig, Path]:
    """Return the settings to run with and the run folder, or refuse a folder that holds other work."""
    script = f"{name}.py"
    if cfg.num_updates == 0:
        name += "-eval"
    folder = Path(cfg.output_dir or safe_writing.new_folder_name(name))
    if cfg.resume and not cfg.output_dir:
        earlier = [log.parent for log in Path("runs").glob(f"{name}-[0-9]*/metrics.jsonl")]
        unfinished = [run for run in earlier if is_unfinished(run, cfg.given.get("num_updates", 0))]
        folder = max(unfinished, default=folder)  # The names sort by date.
    if cfg.resume and (folder / "config.json").exists():
        return resumed_settings(cfg, script, folder), folder
    safe_writing.check_unused(folder, "Choose another --output_dir, or continue its run with --resume true.")
    return cfg, folder


def is_unfinished(folder: Path, wanted: int) -> bool:
    """Say whether a run's model/ is from before its planned end, or from before update `wanted`."""
    update = models.saved_update(folder)
    return update is None or update < max(models.planned_updates(folder), wanted)


def resumed_settings(cfg: AnyConfig, script: str, folder: Path) -> AnyConfig:
    """Give each setting the run's own value, which may not be today's default. Refuse one that is given otherwise."""
    config = json.loads((folder / "config.json").read_text())
    require(config.get("format_version") == FORMAT_VERSION, f"This version cannot resume {folder}. Update it.")
    resumable = (folder / CHECKPOINT).exists() or not (folder / "model").exists()
    require(resumable, f"{folder} is finished and has no checkpoint. Choose another --output_dir.")
    saved = as_json(defaults(cfg)) | upgrade_settings(config, folder)
    require(saved["script"] == script, f"{folder} is a run of {saved['script']}. Resume it with that script.")
    asked = saved | saved["requested"]
    saved["model"] = asked["model"]  # For a model object, `setup` finds the name again.

    now = as_json(asdict(cfg))
    untouched = as_json(asdict(type(cfg)(**cfg.given)))  # A setting may have been assigned since `cfg` was made.
    chosen = {name for name in now if name in cfg.given or now[name] != untouched[name]}
    free = chosen.intersection(FREE_SETTINGS)
    # The run may have moved to another folder or machine, so these are never taken from it.
    free |= {"output_dir", "device", "report_to", "tracker_kwargs"}
    differing = [name for name in now if now[name] != saved[name] and name not in free]
    given = [name for name in differing if name in chosen]
    if "num_updates" in given and cfg.num_updates > saved["num_updates"]:
        saved["num_updates"] = asked["num_updates"] = cfg.num_updates
    listed = ", ".join(f"--{name} was {saved[name]!r}" for name in given if now[name] != asked[name])
    require(not listed, f"Cannot resume {folder}: {listed}. Restore that.")

    # JSON has no infinity, so a clip that is switched off was saved as null.
    inherited = {name: math.inf if saved[name] is None and "clip" in name else saved[name] for name in differing}
    return type(cfg)(**{name: getattr(cfg, name) for name in now} | inherited)


def as_json(values: Row) -> Row:
    return json.loads(to_json(values))


def write_settings(run: AnyRun, requested: AnyConfig, script: str, folder: Path, notes: Row) -> None:
    """Write config.json. Where `setup` chose a setting, `requested` keeps what was asked for, which may be nothing."""
    used = as_json(asdict(run.cfg))
    sources = function_sources(run)
    notes = notes | {
        "requested": {name: value for name, value in as_json(asdict(requested)).items() if value != used[name]},
        "script": script,
        "command": sys.argv,
        "reward_names": list(run.rewards),
        "environment_name": None if run.environment is None else scoring.name_of(run.environment),
        "function_checksums": {title: f"{zlib.crc32(source):08x}" for title, (_, source) in sources.items()},
        "format_version": FORMAT_VERSION,
        "versions": safe_writing.library_versions(),
    }
    if (folder / "config.json").exists():
        earlier = json.loads((folder / "config.json").read_text())
        notes["requested"] |= upgrade_settings(earlier, folder)["requested"]
        notes["command"] = earlier.get("command", sys.argv)
        if had_other_episode_ids(earlier):
            say("This release numbers episodes differently, so `episode_id` goes on in today's way.")
        for title, checksum in notes["function_checksums"].items():
            if earlier.get("function_checksums", {}).get(title, checksum) != checksum:
                say(f"Warning: the source of the {title} differs from what the run used before.")
    for name, source in sources.values():
        path = folder / "functions" / name
        if path.exists() and path.read_bytes() != source:  # Every version is kept.
            path = path.with_stem(f"{path.stem}-{zlib.crc32(source):08x}")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(source)
    text = to_json(used | notes, indent=2) + "\n"
    write_then_rename(folder / "config.json", lambda path: path.write_text(text))


def contents(run: AnyRun) -> Row:
    """Summarise the data and the weights, so that runs can be told apart by content. Call this before training."""
    checksums = {"data": data_checksum(run.train_set), "held_out": data_checksum(run.eval_set)}
    checksums |= {"starting_weights": weights_checksum(run.policy), "reward_models": weights_checksum(*judges(run))}
    return {"checksums": checksums, "held_out_prompts": len(run.eval_set)}


def function_sources(run: AnyRun) -> dict[str, tuple[str, bytes]]:
    """Return the name and the content of the file of each reward function, and of the environment."""
    sources = {}
    for title, function in scoring.titled_functions(run.rewards, run.environment).items():
        function = inspect.unwrap(getattr(function, "func", function))  # what is inside a partial or a decorator
        defined = function if inspect.isroutine(function) else type(function)
        # The program that calls `train` also holds settings, such as the seed. Of that we take only the function.
        module = inspect.getmodule(defined)
        with suppress(OSError, TypeError):  # It may have no source.
            if module is None or module.__name__ == "__main__":
                sources[title] = ("main.py", inspect.getsource(defined).encode())
            else:
                path = Path(inspect.getfile(defined))
                sources[title] = (path.name, path.read_bytes())
    return sources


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
