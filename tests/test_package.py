"""The layout: the package's modules in their order, the names that the scripts keep, and the functions they repeat."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, code_of, definitions, flags

PARTS = ["models", "data", "scoring", "runs"]
FULL_SCRIPTS = ["ppo.py", "grpo.py", "rewards.py"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ["", *PARTS])
def test_a_part_imports_only_those_before_it_and_never_a_script(part):
    later = PARTS[PARTS.index(part) + 1 :] if part else PARTS
    for path in (ROOT / "rlhf_support" / part).glob("*.py"):
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            assert top not in ("ppo", "grpo", "rewards", "minimal", "tools"), f"{path} imports {name}."
            assert top != "rlhf_support" or rest.split(".")[0] not in later, f"{path} imports {name}."


@pytest.mark.parametrize("name", FULL_SCRIPTS)
def test_a_script_takes_few_names_from_the_package(name):
    assert len([name for name in imports_of(ROOT / name) if name.startswith("rlhf_support")]) <= 20
    assert "__getattr__" not in definitions((ROOT / name).read_text("utf-8"))


TWINS = """sample generate is_stop find_stops make_rollout accumulate_gradients sampler_weights learning_rate_at draw
    entropy evaluate"""


@pytest.mark.parametrize("other, names", [("grpo.py", TWINS), ("rewards.py", "draw builtin_dataset")])
def test_the_functions_that_the_scripts_repeat_are_alike(other, names):
    ours, theirs = (definitions((ROOT / name).read_text("utf-8")) for name in ("ppo.py", other))
    differing = [name for name in names.split() if code_of(ours[name]) != code_of(theirs[name])]
    remedy = "Make the same edit in both. If they should differ from now on, take the name off this test's list."
    assert not differing, f"{differing} differ between ppo.py and {other}. {remedy}"


def test_an_installed_wheel_serves_a_copy_of_a_script_in_any_folder(tiny, tmp_path):
    source = tmp_path / "source"
    for name in "rlhf_support", "tools":
        shutil.copytree(ROOT / name, source / name)
    for name in "pyproject.toml", "README.md", "LICENSE", *FULL_SCRIPTS:
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([*pip, source], check=True, capture_output=True)
    installed = {path.name for path in (tmp_path / "site").iterdir()}
    assert {"rlhf_support", "ppo.py", "grpo.py", "rewards.py"} <= installed and "tools" not in installed

    (tmp_path / "work").mkdir()
    shutil.copy(ROOT / "grpo.py", tmp_path / "work/mine.py")
    (tmp_path / "work/judge.py").write_text(
        "import rlhf_support\nprint(rlhf_support.__file__)\ndef short(completions):\n"
        "    return [-len(chat[0]['content']) for chat in completions]"
    )
    words = flags(model=tiny("llama"), reward_funcs="judge.short", num_updates=1, device="cpu")
    place = dict(cwd=tmp_path / "work", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    run = subprocess.run([sys.executable, "mine.py", *words], **place, capture_output=True, text=True)
    assert run.returncode == 0 and str(tmp_path / "site") in run.stdout, run.stderr
    assert "Warning" not in run.stderr and "[transformers]" not in run.stderr
    (folder,) = tmp_path.glob("work/runs/grpo-*")
    assert (folder / "model/model.safetensors").exists() and "#|def accuracy_reward" in (
        folder / "script.py"
    ).read_text()
