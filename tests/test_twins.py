"""Each script stands alone, so shared code is written out in each. This keeps the copies identical."""

import ast
import subprocess
import sys

import pytest
from helpers import ROOT, flags

# Everything else that has the same name as something in ppo.py must be the same text, comments included.
DIFFERENT = {
    "grpo.py": """Config PRESETS Run Rollout train add_masks model_inputs log_softmax policy_forward logprobs_under
        score assign_rewards estimate_advantages optimize compute_loss policy_loss setup builtin_dataset
        prompt_encoder FREE_SETTINGS""",
    "rewards.py": """Config OPENAI_2019 TLDR_2024 PRESETS Run train score evaluate sample setup apply_preset hold_out
        choose_folder main""",
}


def definitions(file):
    text, found = (ROOT / file).read_text(), {}
    for node in ast.parse(text).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign)):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            assert name not in found
            found[name] = text.splitlines()[first - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize("file", DIFFERENT)
def test_twins_are_identical(file):
    ours, theirs = definitions("ppo.py"), definitions(file)
    assert {name for name in ours.keys() & theirs if ours[name] != theirs[name]} == set(DIFFERENT[file].split())


@pytest.mark.parametrize("file", ["ppo.py", "grpo.py", "rewards.py"])
def test_a_script_declares_its_needs_and_imports_no_sibling(file):
    text = (ROOT / file).read_text()
    needs = next(line for line in (ROOT / "pyproject.toml").read_text().splitlines() if line.startswith("dependencies"))
    assert text.startswith("# /// script\n") and f"# {needs}\n" in text
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.Import, ast.ImportFrom))]
    assert not {getattr(node, "module", node.names[0].name) for node in nodes} & {"ppo", "grpo", "rewards"}


def test_a_script_copied_alone_runs_without_a_library_warning(tiny, tmp_path):
    (tmp_path / "grpo.py").write_text((ROOT / "grpo.py").read_text())
    (tmp_path / "mine.py").write_text(
        "def short(completions):\n    return [-len(c[0]['content']) for c in completions]"
    )
    words = flags(model=tiny("llama"), reward_funcs="mine.short", num_updates=1, device="cpu")
    run = subprocess.run([sys.executable, "grpo.py", *words], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Warning" not in run.stderr and "[transformers]" not in run.stderr
    assert len(list(tmp_path.glob("runs/grpo-*/model/model.safetensors"))) == 1
