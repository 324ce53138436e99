"""Starting a command: its parser, and the check of its --output."""

import argparse
import os
from pathlib import Path

from rlhf_support.console import require


def new_parser(header: str | None) -> argparse.ArgumentParser:
    """Return a parser whose --help begins with a command's docstring, line for line."""
    return argparse.ArgumentParser(description=header, formatter_class=argparse.RawDescriptionHelpFormatter)


def check_output(path: Path, mark: str = "") -> None:
    """Refuse an --output before any slow work. A file is replaced only if the command's `mark` is near its start."""
    require(not path.is_dir(), f"{path} is a folder. Give --output a file's name.")
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(writable, f"Cannot write in {path.parent}. Make that folder, or give another --output.")
    if path.exists():
        with open(path, "rb") as file:
            is_ours = mark and mark.encode() in file.read(1000)
        require(is_ours, f"{path} exists, and this command will not replace it. Give another --output, or delete it.")
