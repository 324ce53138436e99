"""A bundle is one file that needs nothing of the project, and does exactly what its script does."""

import os
import re
import subprocess
import sys
import tomllib
import types

import pytest
from helpers import PROMPTS, ROOT, flags, small, toy_reward, weights

import grpo
import ppo
import rewards
from rlhf_support.bundle import bundle, write_bundle
from rlhf_support.console import InputError

PAIRS = [{"prompt": prompt, "chosen": "w7", "rejected": "w8 w9"} for prompt in PROMPTS]
PROJECT = ["rlhf_support", "ppo", "grpo", "rewards"]


def source(name):
    return (ROOT / f"{name}.py").read_text("utf-8")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """imported(text) runs a text as a module. With `alone`, the project is forgotten until the test ends."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.chdir(tmp_path)

    def load(text, alone=False):
        path = tmp_path / f"copy{len(list(tmp_path.glob('copy*.py')))}.py"
        path.write_text(text, "utf-8")
        module = types.ModuleType(path.stem)
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, path.stem, module)
        for name in [name for name in sys.modules if alone and name.split(".")[0] in PROJECT]:
            monkeypatch.delitem(sys.modules, name)
        exec(compile(text, path, "exec"), vars(module))
        assert not alone or sys.modules["rlhf_support.console"].__spec__.origin.startswith("bundle:")
        return module

    yield load
    for name in [
        name for name, module in sys.modules.items() if "CarriedModules" in str(vars(module).get("__loader__"))
    ]:
        del sys.modules[name]


def trained(module, script, model, folder, **settings):
    if script is rewards:
        cfg = module.Config(model=model, normalize_samples=8, device="cpu", output_dir=str(folder))
        return weights(module.train(cfg, PAIRS).model)
    cfg = module.Config(**small(script, model, output_dir=str(folder), **settings).given)
    return weights(module.train(cfg, [toy_reward], PROMPTS).policy)


@pytest.mark.parametrize("script", [ppo, grpo, rewards])
def test_a_bundle_trains_to_the_same_weights_and_refuses_the_same_flags(script, imported, tiny, tmp_path):
    expected = trained(script, script, tiny(), tmp_path / "script")
    text = bundle(ROOT / f"{script.__name__}.py")
    module = imported(text, alone=True)
    assert trained(module, script, tiny(), tmp_path / "bundle").equal(expected)
    for wrong, message in ({"learning_rate": -1.0}, "0 or more"), ({"seed": "one"}, "must be int"):
        with pytest.raises(module.InputError, match=message):
            module.setup(module.Config(**wrong))
    with pytest.raises(SystemExit):
        module.parse_args(["--kl_in" if script is grpo else "--adam", "nothing"])
    if script is not rewards:
        kept = [(tmp_path / name / "script.py").read_text("utf-8") for name in ("script", "bundle")]
        assert kept == [text, text] and text.index(source(script.__name__)) < text.index("def read_rows(")


def test_a_bundled_grpo_has_its_default_reward(imported, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = imported(bundle(ROOT / "grpo.py"), alone=True)
    run = module.setup(module.Config(model=tiny("llama"), device="cpu"))
    assert run.rewards["accuracy_reward"](["So 8,000.", "3"], ["8000", "4"]) == [1, 0]


EDIT = """
from my_helper import SCALE
from rewards import think_format_reward
from rlhf_support.models import speed


def policy_loss(log_ratio, advantages, cliprange):
    assert think_format_reward(["<think></think>"]) == [1] and speed.LARGE_VOCABULARY
    return -SCALE * advantages * log_ratio, log_ratio > 1


if __name__ == "__main__":"""


def test_an_edited_copy_is_bundled_with_all_that_it_imports(imported, tiny, tmp_path, monkeypatch):
    text = source("ppo").replace('\nif __name__ == "__main__":', EDIT)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/my_helper.py").write_text("SCALE = 2")
    (tmp_path / "mine/my_ppo.py").write_text(text, "utf-8")
    plain = trained(ppo, ppo, tiny(), tmp_path / "plain")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "mine")
        edited = trained(imported(text), ppo, tiny(), tmp_path / "edited")
    del sys.modules["my_helper"]
    alone = trained(imported(bundle(tmp_path / "mine/my_ppo.py"), alone=True), ppo, tiny(), tmp_path / "alone")
    assert alone.equal(edited) and not edited.equal(plain)
    assert sys.modules["rewards"].__spec__.origin == "bundle:rewards.py"


def test_an_import_from_the_future_stays_first(imported, tmp_path):
    (tmp_path / "mine.py").write_text(
        '"""Mine."""\nfrom __future__ import annotations\nimport rlhf_support.console\nx: Y = 1'
    )
    module = imported(bundle(tmp_path / "mine.py"), alone=True)
    assert (module.__doc__, module.x) == ("Mine.", 1)


def test_an_import_that_cannot_be_bundled_is_named_and_the_run_goes_on(imported, tiny, tmp_path, capsys):
    text = source("grpo").replace("import time\n", "import time\nfrom minimal import tool_use\n")
    module = imported(text)
    with pytest.raises(InputError, match="imports the folder minimal"):
        bundle(tmp_path / "copy0.py")
    trained(module, grpo, tiny(), tmp_path / "run")
    assert "without its support" in capsys.readouterr().out and (tmp_path / "run/script.py").read_text("utf-8") == text


def test_the_command_never_overwrites_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bundle", str(ROOT / "ppo.py"), str(tmp_path / "mine.py")])
    write_bundle()
    write_bundle()
    (tmp_path / "mine.py").write_text("my edit")
    with pytest.raises(SystemExit, match="may hold your edits"):
        write_bundle()
    assert (tmp_path / "mine.py").read_text() == "my edit"


def test_a_bundle_declares_the_projects_dependencies():
    header = re.search(r"# /// script\n(.*?)# ///", bundle(ROOT / "ppo.py"), re.S)[1]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tomllib.loads(re.sub(r"(?m)^# ", "", header))["dependencies"] == project["dependencies"]


HIDE = f"""
import sys

class Hidden:
    def find_spec(self, name, *_):
        if name in {PROJECT}:
            raise ModuleNotFoundError(f"No module named {{name!r}}")

sys.meta_path.insert(0, Hidden())
"""


def without_the_project(folder):
    """An environment in which Python cannot find the project."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(HIDE)
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("name", ["ppo", "grpo", "rewards"])
def test_a_copy_on_a_machine_without_the_project_says_what_to_do(name, tmp_path):
    # Only the failing import matters, so the slow ones are left out.
    (tmp_path / "mine.py").write_text(re.sub(r"(?m)^(import|from) (torch|transformers|numpy)\b.*", "", source(name)))
    env = without_the_project(tmp_path / "hidden")
    run = subprocess.run([sys.executable, "mine.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 1 and "pip install ." in run.stderr


def test_under_torchrun_a_run_is_reproduced_from_its_folder_alone(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("def odd(completion_ids):\n    return [sum(ids) % 3 for ids in completion_ids]")
    words = flags(model=tiny("llama"), reward_funcs="mine.py:odd", num_updates=2, batch_size=8, device="cpu")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    runs = [(ROOT / "grpo.py", "first", os.environ), ("first/script.py", "again", without_the_project(tmp_path / "x"))]
    for script, folder, env in runs:
        command = [sys.executable, *launcher, script, *words, "--eval_every", "0", "--output_dir", folder]
        run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert run.returncode == 0, run.stderr
    first, again = ((tmp_path / f"{name}/model/model.safetensors").read_bytes() for name in ("first", "again"))
    assert first == again
