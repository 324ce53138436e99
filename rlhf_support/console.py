"""Errors that the user can mend, and printing from one process only."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class InputError(ValueError):
    """A fault that the user can mend. The command line shows its message and no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def short_errors(if_interrupted: str = "") -> Iterator[None]:
    """End a command with one line, if the fault is one that the user can mend."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(printable(f"Error: {error}"))
    except KeyboardInterrupt:
        sys.exit(f"Interrupted. {if_interrupted}".strip())


def rank() -> int:
    """Return this process's number under torchrun, from 0."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def say(*words: str) -> None:
    """Print from the first process only."""
    if rank() == 0:
        tqdm.write(printable(" ".join(words)))


def printable(text: str) -> str:
    """Escape control characters, and any that the terminal cannot show, since a model can write anything."""
    text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def warn(run: Any, message: str) -> None:
    """Print a warning, once in a run."""
    if message not in run.warned:
        run.warned.add(message)
        say("Warning:", message)


def command_line(*words: object) -> str:
    """Write a command so that it can be pasted into this system's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([str(word) for word in words])
