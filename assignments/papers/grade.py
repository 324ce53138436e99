"""Grade a paper's method, written into a copy of the short GRPO. The exit status is 0 only if everything passes.

    python assignments/papers/grade.py homework/papers/my_sapo.py
    python assignments/papers/grade.py homework/papers
    python assignments/papers/grade.py attempt.py --paper sapo

The script trains on the samples that TRL's trainer once trained on, and must end at the same weights.
Grading a script runs it, with all the rights of whoever runs the grader.
"""

import argparse
import json
import math
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "assignments", "notebooks", "tests")]

import exact  # noqa: E402
import replay  # noqa: E402
from checks import Mistake, attempt  # noqa: E402

from papers.methods import METHODS  # noqa: E402

RECORDINGS = replay.CASES / "papers"
MISTAKES = HERE / "mistakes.json"

# A script is also run on this probe, and compared with what known mistakes gave there. The probe is the same
# whichever reference run is graded, so the hints outlive a change of that run. A script that acts like one fails.
# Its minibatches, heavy KL term and low temperature set the mistakes well apart.
PROBE = replay.CASES / "grpo"
PROBE_FLAGS = {"num_updates": 2, "num_epochs": 2, "num_mini_batches": 2, "kl_coef": 0.5, "temperature": 0.5}
SAME = 5e-3  # Fingerprints this close, as a fraction of their length, are taken for the same mistake.


class Run(NamedTuple):
    weights: dict[str, Tensor]
    unread: list[str]  # the method's settings that the script never looked at
    gradient_norms: list[float]  # one for each optimiser step, before clipping


def read_case(case: Path) -> dict[str, Any]:
    return json.loads((case / "case.json").read_text("utf-8"))


def method_settings(case: Path) -> dict[str, Any]:
    return {name: value for name, value in read_case(case)["method"].items() if name != "name"}


def run_script(script: Any, case: Path, settings: dict[str, Any], **flags: Any) -> Run:
    """Replay a reference run through the script's `train`, with the method's `settings` added to its `Config`."""
    read, gradient_norms = set(), []
    train, clip = script.train, torch.nn.utils.clip_grad_norm_

    class WatchedConfig(script.Config):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    def train_with_settings(plain_cfg: Any, *arguments: Any) -> None:
        declared = {field.name: settings[field.name] for field in fields(WatchedConfig) if field.name in settings}
        cfg = WatchedConfig(**asdict(plain_cfg), **declared)
        for name in settings.keys() - declared.keys():  # A plain copy of the short script declares none of them.
            setattr(cfg, name, settings[name])
        train(cfg, *arguments)

    def watched_clip(*arguments: Any, **keywords: Any) -> Tensor:
        norm = clip(*arguments, **keywords)
        gradient_norms.append(float(norm))
        return norm

    # `replay` can fill in only the fields of plain GRPO, so it is shown that script's `Config`.
    plain = replay.load_script(ROOT / "minimal/grpo.py")
    swapped = patch.multiple(script, Config=plain.Config, train=train_with_settings)
    with swapped, patch("torch.nn.utils.clip_grad_norm_", watched_clip), exact.quietly():
        weights = replay.replay(script, case, **flags)
    return Run(weights, [name for name in settings if name not in read], gradient_norms)


def fingerprint(script: Any, settings: dict[str, Any]) -> np.ndarray:
    """Return how the script moves the weights on the probe, projected on 12 fixed random directions."""
    # A random projection roughly keeps distances, so a dozen numbers tell two runs apart. They hold no code.
    weights = run_script(script, PROBE, settings, **PROBE_FLAGS).weights
    first = load_file(PROBE / "model/model.safetensors")
    moves = torch.cat([(weights[name] - first[name]).flatten() for name in sorted(first)])
    return np.random.RandomState(0).standard_normal((12, len(moves))) @ moves.double().numpy()


def known_mistake(script: Any, name: str) -> str | None:
    """Return the hint of the stored mistake that the script behaves like, if any."""
    stored = json.loads(MISTAKES.read_text("utf-8")).get(name)
    if not stored or not stored["hints"]:
        return None
    try:
        ours = fingerprint(script, stored["settings"])
    except (Exception, SystemExit) as error:
        return f"With two minibatches it crashes. Is a tensor of the whole batch missing its `[rows]`? ({error})"
    gaps = {hint: math.dist(ours, map(float, theirs.split())) for hint, theirs in stored["hints"].items()}
    nearest = min(gaps, key=lambda hint: gaps[hint])
    return nearest if gaps[nearest] <= SAME * np.linalg.norm(ours) else None


def remember(script: Any, case: Path, hint: str) -> None:
    """Store a wrong script's fingerprint, so that any script that behaves like it is given `hint`."""
    papers = json.loads(MISTAKES.read_text("utf-8"))
    stored = papers.setdefault(case.name, {"settings": method_settings(case), "hints": {}})
    # A mistake has one hint, so this one replaces any that it had.
    stored["hints"].pop(known_mistake(script, case.name), None)
    stored["hints"][hint] = " ".join(f"{number:.4f}" for number in fingerprint(script, stored["settings"]))
    MISTAKES.write_text(json.dumps(papers, indent=1) + "\n", "utf-8")


def first_wrong_step(run: Run, case: Path) -> str:
    """Say where the gradient's norm first leaves the recorded one, if both are known for every step."""
    spec = read_case(case)
    recorded = [step["grad_norm"] for step in spec.get("peer_metrics", []) if "grad_norm" in step]
    if len(recorded) != len(run.gradient_norms):
        return ""
    for step, (ours, theirs) in enumerate(zip(run.gradient_norms, recorded, strict=True), 1):
        if not math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-6):
            figures = f"The gradient's norm first differs at step {step}: yours is {ours:.4f}, and TRL's {theirs:.4f}."
            if step == 1:
                return f"{figures} At that step every ratio is 1 and the KL is 0, so look at what matters even then."
            return f"{figures} Step 1 agrees, so look at what matters only once the policy has moved."
    return ""


def is_finite(run: Run) -> bool:
    return all(weight.isfinite().all() for weight in run.weights.values())


def hints(script: Any, case: Path, run: Run) -> list[str]:
    if not is_finite(run):
        return ["The weights are not finite. Look for a division by 0, as when a response has no token left."]
    if hint := known_mistake(script, case.name):
        return [f"Likely mistake: {hint}"]
    checklist = METHODS[case.name].checklist if case.name in METHODS else ""
    return ["This is none of the single mistakes that the grader knows.", first_wrong_step(run, case), checklist]


def check_weights(script: Any, case: Path, run: Run) -> str:
    method = METHODS.get(case.name)
    limit = method.tolerance if method and method.tolerance else replay.TOLERANCE
    error = replay.weight_error(run.weights, case)
    figure = f"your weights miss by {error:.1e} of the distance that they should move (limit {limit:.0e})"
    if not error < limit:
        lines = [f"On the same samples, {figure}.", *hints(script, case, run)]
        raise Mistake("\n".join(textwrap.fill(line, 110) for line in lines if line))
    return figure


def check_settings(run: Run) -> None:
    if run.unread:
        names = " or ".join(f"`cfg.{name}`" for name in run.unread)
        raise Mistake(f"Training never reads {names}. Take each setting from `cfg`, under that name.")


def grade_paper(path: Path, case: Path, hint: str | None = None) -> bool:
    """Grade the script at `path` on the reference run in `case`. If it trains, remember any `hint` for it."""
    scripts, runs = [], []
    if not attempt("the file loads", lambda: scripts.append(replay.load_script(path)), path):
        return False
    (script,) = scripts
    if not attempt("it trains", lambda: runs.append(run_script(script, case, method_settings(case))), path):
        return False
    (run,) = runs
    reads = attempt("settings", lambda: check_settings(run), path)
    matches = attempt("replay", lambda: check_weights(script, case, run), path)
    hidden = known_mistake(script, case.name) if matches else None
    if hidden:
        fault = f"The reference run does not show it, but elsewhere your script acts like this mistake: {hidden}"
        print("  FAIL  other samples\n" + textwrap.indent(textwrap.fill(fault, 110), " " * 8))
    if hint and not is_finite(run):
        print("The hint is not stored, since weights that are not finite cannot be compared.")
    elif hint:
        remember(script, case, hint)
        print(f"The hint is stored in {MISTAKES}.")
        if matches:
            print("This script passes the replay. Unless it is wrong in some other way, undo that change.")
    return reads and matches and not hidden


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a script with its paper in its name, or a folder of them")
    parser.add_argument("--paper", help="the paper, for a script whose name does not say")
    parser.add_argument("--recordings", type=Path, default=RECORDINGS, help="a folder with each paper's reference run")
    parser.add_argument("--remember", metavar="HINT", help="give this hint to any script that fails as this one does")
    args = parser.parse_args(argv)

    cases = [path.parent for path in sorted(args.recordings.glob("*/case.json")) if "method" in read_case(path.parent)]
    names = ", ".join(case.name for case in cases)
    if not cases:
        parser.error(f"{args.recordings} has no reference run. Give a folder with a NAME/case.json with a `method`.")
    if args.paper and args.paper not in [case.name for case in cases]:
        parser.error(f"There is no reference run of {args.paper}. Choose from {names}.")
    if (args.paper or args.remember) and args.path.is_dir():
        parser.error("--paper and --remember are for one script. Give a file, and not a folder.")
    paths = sorted(args.path.glob("*.py")) if args.path.is_dir() else [args.path]
    if not paths or not all(path.is_file() and path.suffix == ".py" for path in paths):
        parser.error(f"Nothing to grade at {args.path}. Give a script such as my_sapo.py, or its folder.")

    work = {}
    for path in paths:
        named = [case for case in cases if case.name in path.stem.lower()]
        found = [case for case in cases if case.name == args.paper] if args.paper else named
        if len(found) != 1:
            parser.error(f"Which paper is {path}? Put one of {names} in its name, or give it with --paper.")
        work[path] = found[0]

    failed = 0
    for path, case in work.items():
        print(f"{path}, on the reference run of {case.name}")
        passed = grade_paper(path.resolve(), case, args.remember)
        print("Passed.\n" if passed else "Not passed yet.\n")
        failed += not passed
    missing = [case.name for case in cases if args.path.is_dir() and case not in work.values()]
    if missing:
        print(f"Not passed yet: {args.path} has no script for {' or '.join(missing)}. One file can be graded alone.")
    return int(failed > 0 or bool(missing))


if __name__ == "__main__":
    sys.exit(main())
