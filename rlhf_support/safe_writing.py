"""Writing to a folder without losing what it holds, and telling how far its run has come."""

import importlib.metadata
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors
import torch

from rlhf_support.console import InputError, require


def new_folder_name(script: str) -> str:
    return f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def check_unused(folder: Path, remedy: str) -> None:
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"Cannot write in {parent}. Choose another --output_dir.")
    used = {path.name for path in folder.glob("*")} - {"config.json.partial", "run.lock", "lost+found"}
    require(not used, f"{folder} is not empty. {remedy}")


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Create a folder if need be, and keep other runs out of it. The system frees the lock of a run that is killed."""
    try:
        held = filelock.FileLock(folder / "run.lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise InputError(f"Another run is using {folder}. Change --output_dir.") from error
    with held:
        yield
    with suppress(OSError):
        (folder / "run.lock").unlink()


def write_then_rename(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file or folder under another name first, so that a kill or a full disk leaves the old one whole."""
    draft = path.with_name(path.name + ".partial")
    try:
        write(draft)
        for part in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with open(part, "ab") as file:
                os.fsync(file.fileno())
        if draft.is_dir() and path.is_dir():  # One folder cannot replace another in a single step.
            shutil.rmtree(path)
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Make room there and try again.") from error


def to_json(value: Any, indent: int | None = None) -> str:
    """Write JSON that any reader accepts: NaN and infinity become null, and unknown objects become text."""
    with_nan = json.dumps(value, default=str)
    return json.dumps(json.loads(with_nan, parse_constant=lambda _: None), indent=indent)


def library_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "datasets")}
    return versions | {"torch": torch.__version__}


def model_folder(name: Any) -> Any:
    """A run folder stands for its trained model."""
    return Path(name, "model") if Path(name, "samples.jsonl").exists() else name


def saved_update(folder: Path) -> int | None:
    """Return the update at which a run's model/ was saved, or None if that cannot be told."""
    note = folder / "model" / "update.txt"
    if note.exists():
        return int(note.read_text())
    # Without that note, the model is known to be the last update's only if the run reached its end.
    done = (folder / "metrics.jsonl").read_text().count("\n")
    finished = (folder / "model").exists() and done >= planned_updates(folder)
    return done if finished else None


def planned_updates(folder: Path) -> int:
    return json.loads((folder / "config.json").read_text())["num_updates"]


def saved_when(folder: Path) -> str:
    """Say in words which update a run's model/ is from. A run that was extended may not have replaced it yet."""
    with suppress(OSError):  # Some of the folder's files may not have been kept.
        update = saved_update(folder)
        when = "an earlier update" if update is None else f"update {update}"
        if update == planned_updates(folder):
            return when
        return f"{when}. The run has not reached update {planned_updates(folder)}; --resume true would finish it"
    return "an unknown update"
