"""Join a script and the modules that it needs into one file, which needs nothing else of the project.

    python -m rlhf_support.bundle ppo.py my_ppo.py

The file has a short importer, then the script as it was, and then the source of each module, as comments.
"""

import argparse
import ast
import sys
from pathlib import Path

from rlhf_support.console import InputError, require

PROJECT = Path(__file__).parent.parent
NEEDS = """# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.6,<3", "transformers>=5.27,<6", "datasets>=4.0", "numpy>=2.0", "tqdm>=4.66", "charset-normalizer>=3.4"
# ]
# ///
"""
IMPORTER = """# This is a bundle. The script follows this class, which imports the modules at the end of the file.
import importlib.abc
import importlib.util
import os
import sys


class CarriedModules(importlib.abc.SourceLoader):
    def __init__(self):
        with open(__file__, encoding="utf-8") as file:
            parts = [part.partition("\\n") for part in file.read().split("\\n#@ ")[1:]]
        self.sources = {path: ("\\n" + text).replace("\\n#|", "\\n")[1:] for path, _, text in parts}

    def get_filename(self, name):
        path = name.replace(".", "/")
        return "bundle:" + (f"{path}.py" if f"{path}.py" in self.sources else f"{path}/__init__.py")

    def get_data(self, filename):
        return self.sources[filename.removeprefix("bundle:")].encode()

    def find_spec(self, name, *_):
        is_carried = self.get_filename(name).removeprefix("bundle:") in self.sources
        if is_carried and not os.path.exists(f"{name}.py"):  # That would be your own, such as a rewards.py.
            return importlib.util.spec_from_loader(name, self)


sys.meta_path.insert(0, CarriedModules())

"""


def bundle(script: Path) -> str:
    """Return the text of a script with its support. A bundle is returned as it is."""
    source = script.read_text("utf-8-sig")
    if IMPORTER in source:
        return source
    require("\n#@ " not in source, f"Cannot bundle {script}: a comment begins with `#@ `. Change that.")
    files = {path.relative_to(PROJECT).as_posix(): path for path in sorted(PROJECT.glob("rlhf_support/**/*.py"))}
    add_neighbours(script, {"rewards", *imports_of(script)} - {script.stem}, files)  # A flag may name a rule there.

    # Only a docstring may stand before an import from __future__, and --help shows the docstring's first line.
    tree = ast.parse(source)
    futures = [node.end_lineno or 0 for node in tree.body if getattr(node, "module", "") == "__future__"]
    *first_lines, rest = source.split("\n", max(futures, default=0))
    opening = "\n".join(first_lines) or repr((ast.get_docstring(tree) or "").partition("\n")[0])
    text = ("" if "# /// script" in source else NEEDS) + f"{opening}\n\n{IMPORTER}{rest}\n"
    for name, path in files.items():
        text += f"\n#@ {name}\n" + "".join(f"#|{line}\n" for line in path.read_text("utf-8-sig").split("\n"))
    return text


def imports_of(path: Path) -> set[str]:
    """Name the top-level modules that a file imports."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names} - {"rlhf_support", ""}


def add_neighbours(script: Path, names: set[str], files: dict[str, Path]) -> None:
    """Add those modules that are files beside the script, or scripts of the project, and then what they import."""
    for name in sorted(names):
        is_folder = name == "minimal" or (script.parent / name / "__init__.py").exists()
        require(not is_folder, f"Cannot bundle {script}, which imports the folder {name}. Copy what it needs into it.")
        places = [script.parent, PROJECT] if name in ("ppo", "grpo", "rewards") else [script.parent]
        found = [place / f"{name}.py" for place in places if (place / f"{name}.py").is_file()]
        if found and f"{name}.py" not in files:
            files[f"{name}.py"] = found[0]
            add_neighbours(script, imports_of(found[0]), files)


def write_bundle() -> None:
    parser = argparse.ArgumentParser("python -m rlhf_support.bundle", description=__doc__.partition("\n")[0])
    parser.add_argument("script", type=Path, help="one of the project's scripts, or your edited copy of one")
    parser.add_argument("output", type=Path, help="a new file")
    args = parser.parse_args()
    try:
        text = bundle(args.script).encode()
        is_free = not args.output.exists() or args.output.read_bytes() == text
        require(is_free, f"{args.output} exists, and may hold your edits. Name a new file.")
        args.output.write_bytes(text)
    except (InputError, OSError, SyntaxError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {args.output}, which needs nothing else of the project.")


if __name__ == "__main__":
    write_bundle()
