"""The notebooks run from top to bottom, with a tiny model behind each name, and their exercises can be solved."""

import ast
import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import contest
import exercises
import nbformat
import plots
import pytest
import run_notebooks
import solutions
from helpers import PROMPTS, ROOT
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

import grpo
import ppo

PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))
NOTEBOOKS = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
KINDS = {ppo.Config().model: "gpt2", grpo.Config().model: "llama", ppo.Config().reward_funcs[0]: "bert"}
# A notebook names each of its sizes in a line of its own. The tests put these in the place of those lines.
SIZES = {"SEEDS": [1], "UPDATES": 5, "SHORT_RUN": 5, "LONG_RUN": 5, "STEPS": 4, "SAMPLES": 128, "HELD_OUT": 8}
SIZES |= {"LEARNING_RATES": [0.003], "BETAS": [1.0], "PAIRS": (32, 32, 32), "PAIRS_TO_LABEL": 4}
VOTES = "votes.json"
SHRINK = """
%reset -f
import sys
sys.path[:0] = {paths!r}
import torch, ppo, grpo, contest, exact_details
torch.set_num_threads(1)
contest.SEEDS = [1]
for sizes in exact_details.SHORT, exact_details.SOLVE, exact_details.GENTLE:
    sizes["num_updates"] = 2
ppo.builtin_dataset = lambda *_: {prompts!r}
grpo.builtin_dataset = lambda: [dict(prompt=[dict(role="user", content=text)], solution="1") for text in {prompts!r}]
"""


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


def first_code(path):
    return next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


def made_up_votes():
    """Rows in the layout of PandaLM's test set, with its ties, disputes, repeats, and empty and `true` responses."""
    responses = ["w7", "w8", "w7 w8 w9", "w9 w8", "w7 w8 w9 w7 w8 w9", "", True]
    votes = itertools.cycle([(1, 1, 1), (2, 2, 1), (0, 0, 1), (2, 2, 2), (0, 1, 2)])
    rows = []
    for number, (first, second) in itertools.product(range(10, 16), itertools.combinations(responses, 2)):
        row = {"instruction": f"w{number}", "input": "", "response1": first, "response2": second}
        rows.append(row | {f"annotator{i}": vote for i, vote in enumerate(next(votes), 1)})
    return rows + rows[:1]


@pytest.fixture(scope="module")
def kernel(tiny, tmp_path_factory):
    """One kernel serves all the notebooks, because importing the libraries takes longer than most small runs."""
    folder = tmp_path_factory.mktemp("course")
    for name, kind in KINDS.items():  # transformers looks for a folder of that name before it asks the hub.
        shutil.copytree(tiny(kind), folder / name)
    (folder / VOTES).write_text(json.dumps(made_up_votes()))
    pairs = [{"prompt": prompt, "chosen": " w7 w8", "rejected": " w9"} for prompt in PROMPTS]
    (folder / "label.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=str(folder), env=os.environ | {"HF_HUB_OFFLINE": "1", "PANDALM": VOTES})
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@NOTEBOOKS
def test_it_runs_and_its_exercises_are_unsolved(path, kernel):
    notebook = nbformat.read(path, 4)
    for cell, (name, size) in itertools.product(notebook.cells, SIZES.items()):
        cell.source = re.sub(f"(?m)^{name} = .*", f"{name} = {size}", cell.source)
    shrink = SHRINK.format(paths=[str(ROOT), str(ROOT / "notebooks")], prompts=PROMPTS)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(shrink))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    verdicts = [cell.outputs[0].text for cell in notebook.cells if "\ncheck(" in cell.source]
    assert has_plot(notebook) and 2 <= len(verdicts) <= 5
    assert all(verdict.startswith("Not ") for verdict in verdicts)
    if "label.jsonl" in path.read_text("utf-8"):  # `%run` shows a script's error, and does not raise it.
        printed = "".join(output.get("text", "") for output in outputs(notebook))
        assert "Wrote label.html" in printed and "The trained model is in" in printed


@NOTEBOOKS
def test_it_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and has_plot(notebook)
    assert not [output for output in outputs(notebook) if output.output_type == "error"]
    texts = [output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs(notebook)]
    assert not re.findall(r"(?<![\w.])/(?:home|Users|root|tmp|work|usr|opt)/\S*", "\n".join(texts))


@NOTEBOOKS
def test_its_title_has_its_number_and_its_links_lead_somewhere(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", text)
    assert text.startswith(f"# {int(path.name[:2])}. ")
    assert links and [link for link in links if not (path.parent / link).exists()] == []


@NOTEBOOKS
def test_its_pictures_are_stored_as_png(path):
    """GitHub strips the styles from HTML, and outside a clone a link to a picture's file leads nowhere."""
    notebook = nbformat.read(path, 4)
    kinds = {kind for output in outputs(notebook) for kind in output.get("data", {})}
    assert kinds <= {"image/png", "text/plain", "text/markdown"}
    assert not [cell.source for cell in notebook.cells if cell.cell_type == "markdown" and "![" in cell.source]


def test_a_contest_shows_each_way_at_its_own_best_rate(capsys):
    ways = {"slow": lambda seed, rate: [0, seed - abs(rate - 1)], "fast": lambda seed, rate: [0, -abs(rate - 3)]}
    contest.contest(plots.panels(1)[1][0], "a case", ways, [1, 2, 3])
    lines = capsys.readouterr().out.splitlines()
    assert re.search(r"slow +best learning rate 1 .* 1.00 2.00 3.00$", lines[1]) and "1.00 at 2, 0.00 at 3" in lines[2]
    assert re.search(r"fast +best learning rate 3 ", lines[3])


def test_the_syllabus_and_the_notebooks_have_one_order():
    names = [path.name for path in PATHS]
    syllabus = (ROOT / "docs/course.md").read_text("utf-8")
    assert list(dict.fromkeys(re.findall(r"\w+\.ipynb", syllabus))) == names
    for path, following in zip(PATHS, names[1:], strict=False):
        assert f"({following})" in nbformat.read(path, 4).cells[-1].source


@pytest.fixture
def repository(tmp_path):
    """A git repository that holds the project's code as it is now, committed or not."""
    folder = tmp_path / "origin"
    shutil.copytree(ROOT / "notebooks", folder / "notebooks", ignore=shutil.ignore_patterns("*.ipynb", "runs", "__*"))
    for name in "pyproject.toml", "ppo.py":
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*author, "commit", "-m", "The project"]:
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def run_first_cell(folder, url):
    """Run the cell in a new interpreter, and print where imports would come from. pip may use no network."""
    code = first_code(PATHS[0]).replace('GIT_URL = ""', f"GIT_URL = {url!r}")
    code += "\nimport json\nprint(json.dumps([importlib.util.find_spec(name).origin for name in ('exact', 'ppo')]))"
    settings = os.environ | {"PIP_NO_INDEX": "1"}
    return subprocess.run([sys.executable, "-I", "-c", code], cwd=folder, env=settings, capture_output=True, text=True)


def test_the_first_cell_sets_a_notebook_up_outside_a_clone(repository, tmp_path):
    assert len({first_code(path) for path in PATHS}) == 1
    assert "AssertionError: Set GIT_URL" in run_first_cell(tmp_path, "").stderr

    result = run_first_cell(tmp_path, repository.as_uri())
    assert result.returncode == 0, result.stderr
    clone = tmp_path.resolve() / "plain-rlhf"
    assert json.loads(result.stdout.splitlines()[-1]) == [str(clone / "notebooks/exact.py"), str(clone / "ppo.py")]

    # After a restart the clone is still there, so no address is needed. A library that cannot be had stops the cell.
    project = clone / "pyproject.toml"
    project.write_text(project.read_text().replace('"numpy>=2.0"', '"numpy>=2000"'))
    assert "pip could not install" in run_first_cell(tmp_path, "").stderr


def test_the_runner_stores_the_outputs_without_its_clock_or_progress_bars(tmp_path):
    path = tmp_path / "1_example.ipynb"
    code = "import tqdm\nprint(sum(tqdm.trange(7)) * 2)"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), path)
    assert run_notebooks.run_and_store(path) > 0
    assert [output.text for output in outputs(nbformat.read(path, 4))] == ["42\n"]


def test_every_exercise_is_in_a_notebook():
    cells = [cell for path in ROOT.glob("notebooks/*.ipynb") for cell in nbformat.read(path, 4).cells]
    names = [ast.parse(cell.source).body[0].name for cell in cells if "\ncheck(" in cell.source]
    assert sorted(names) == sorted(exercises.CASES)


@pytest.mark.parametrize("name", exercises.CASES)
def test_the_solution_passes(name, capsys):
    exercises.check(getattr(solutions, name))
    assert capsys.readouterr().out == "Correct.\n"
