"""Run notebooks in full, each in a new kernel on one thread, and store them with their outputs.

python tools/run_notebooks.py        # all of them
python tools/run_notebooks.py 1 6    # those with these numbers

It prints the processor time of each, which is what docs/course.md gives. A notebook that fails is left as it was.
Afterwards, look at each plot and read the text beside it, because no test knows whether the two agree.
"""

import argparse
import os
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
CLOCK = "import time; print(time.process_time())"


def drop_progress_bars(notebook: nbformat.NotebookNode) -> None:
    """Remove each output that holds nothing but progress bars, whose times would differ at every run."""
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            lines = output.get("text", "").strip().splitlines()
            if output.get("name") == "stderr" and all("%|" in line for line in lines):
                cell.outputs.remove(output)


def run_and_store(path: Path) -> float:
    """Run a notebook in an empty folder, write its outputs into it, and return its processor time in seconds."""
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLOCK))
    settings = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "notebooks")]),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONWARNINGS": "ignore:IProgress not found",  # tqdm says so where ipywidgets is not installed.
    }
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True, store_widget_state=False)
        client.execute(cwd=folder, env=os.environ | settings)
    seconds = float(notebook.cells.pop().outputs[0].text)
    drop_progress_bars(notebook)
    nbformat.write(notebook, path)
    return seconds


def main() -> None:
    paths = {path.name.split("_")[0].lstrip("0"): path for path in sorted(ROOT.glob("notebooks/[0-9]*.ipynb"))}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("numbers", nargs="*", help="the notebooks to run (default: all)")
    numbers = [number.lstrip("0") for number in parser.parse_args().numbers] or list(paths)
    if unknown := [number for number in numbers if number not in paths]:
        parser.error(f"There is no notebook {unknown[0]}. Choose from {', '.join(paths)}.")
    for number in numbers:
        print(f"{paths[number].name}: {run_and_store(paths[number]):.0f} s of processor time", flush=True)


if __name__ == "__main__":
    main()
