"""Writing to a folder without losing what it holds."""

import errno
import importlib.metadata
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import safetensors
import torch

from rlhf_support.console import InputError, require, say


def new_folder_name(script: str) -> str:
    return f"runs/{script}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def check_unused(folder: Path, remedy: str) -> None:
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"Cannot write in {parent}. Choose another --output_dir.")
    used = {path.name for path in folder.glob("*")} - {"config.json.partial", "files.partial", "run.lock", "lost+found"}
    require(not used, f"{folder} is not empty. {remedy}")


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Create a folder if need be, and keep other runs out of it. The system frees the lock of a run that is killed."""
    with ExitStack() as release:
        try:
            release.enter_context(filelock.FileLock(folder / "run.lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(f"Another run is using {folder}. Change --output_dir.") from error
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say(f"This disk has no locks, so take care that no other run uses {folder}.")
        yield
    with suppress(OSError):
        (folder / "run.lock").unlink()


def write_then_rename(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file or folder under another name first, so that a kill or a full disk leaves the old one whole."""
    draft = path.with_name(path.name + ".partial")
    try:
        write(draft)
        for part in filter(Path.is_file, [draft, *draft.glob("*")]):
            with open(part, "ab") as file:
                os.fsync(file.fileno())
        if draft.is_dir() and path.is_dir():
            move_files(draft, path)
        else:
            draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot write {path}: {error}. Make room there and try again.") from error


def move_files(draft: Path, folder: Path) -> None:
    """Move a model's files into a folder that may hold an earlier model. Whatever else is there stays."""
    stale = [path for path in folder.iterdir() if re.fullmatch(WEIGHTS, path.name) and not (draft / path.name).exists()]
    for path in stale:
        path.unlink()
    # The file that says that all is there goes last. peft writes a README.md, which the user may have rewritten.
    for path in sorted(draft.rglob("*"), key=lambda path: path.name in ("update.txt", "training.json")):
        target = folder / path.relative_to(draft)
        if path.is_file() and not (path.name == "README.md" and target.exists()):
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    shutil.rmtree(draft)


WEIGHTS = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"  # the names that the library gives a model's weights


def fill_folder(folder: Path, write: Callable[[Path], object]) -> None:
    """Write a model into a folder, whole or not at all. The folder may be a mount point, which cannot be renamed."""
    draft = folder / "files.partial"
    shutil.rmtree(draft, ignore_errors=True)
    try:
        write(draft)
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise InputError(f"Cannot write in {folder}: {error}. Make room there and try again.") from error
    move_files(draft, folder)


def to_json(value: object, indent: int | None = None) -> str:
    """Write JSON that any reader accepts: NaN and infinity become null, and unknown objects become text."""
    with_nan = json.dumps(value, default=str)
    return json.dumps(json.loads(with_nan, parse_constant=lambda _: None), indent=indent)


def library_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "datasets")}
    return versions | {"torch": torch.__version__}
