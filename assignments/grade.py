"""Grade a PPO, a GRPO, a sheet of diagnoses, or a folder of them. The exit status is 0 only if everything passes.

    python assignments/grade.py homework/my_ppo.py
    python assignments/grade.py homework/diagnose/answers.txt
    python assignments/grade.py homework
    python assignments/grade.py handed_in/answers.txt --key ../exam/key.txt

The other two assignments have their own graders, in assignments/preferences and assignments/papers.
Grading a script runs it, with all the rights of whoever runs the grader.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent / folder) for folder in ("", "assignments/solutions", "notebooks", "tests")]

import exact  # noqa: E402
import optimum  # noqa: E402
import replay  # noqa: E402
from checks import CHECKS, Mistake, attempt  # noqa: E402
from handouts import TASKS  # noqa: E402

from rlhf_support.console import InputError, require  # noqa: E402
from rlhf_support.data.formats import read_text  # noqa: E402

KEY = HERE / "solutions/answers.txt"
RECORDINGS = {"ppo": ("openai2019", "OpenAI's trainer of 2019"), "grpo": ("grpo", "TRL's trainer")}


def check_replay(script: Any, name: str) -> str:
    case = replay.CASES / RECORDINGS[name][0]
    with exact.quietly():
        error = replay.weight_error(replay.replay(script, case), case)
    figure = f"your weights miss by {error:.1e} of the distance that they should move (limit {replay.TOLERANCE:.0e})"
    if not error < replay.TOLERANCE:
        raise Mistake(
            f"On the same samples, {figure}.\nThe small examples passed, so look for what differs in a real batch: "
            "many rows, each with its own padding\nand length. Check too that the rest of the file is as handed out."
        )
    return figure


def check_optimum(script: Any, name: str) -> str:
    with exact.quietly():
        policy = optimum.train(script, name)
    gap_closed, ours, best = optimum.compare(policy, name)
    figures = f"{gap_closed:.2f} of the gap is closed ({optimum.PASS_MARK} passes). "
    figures += f"Score {ours['reward']:.2f} and KL {ours['kl']:.2f}, "
    figures += f"where the target has {best['reward']:.2f} and {best['kl']:.2f}"
    if not gap_closed >= optimum.PASS_MARK:
        raise Mistake(
            f"{figures}.\nA low score means that the policy learns too little, and a high KL that nothing holds it "
            "back.\nThis is the only stage that uses `sample`, so check that it is as handed out."
        )
    return figures


def grade_script(path: Path) -> bool:
    name, loaded = "grpo" if "grpo" in path.stem.lower() else "ppo", []
    if not attempt("the file loads", lambda: loaded.append(replay.load_script(path)), path):
        return False
    (script,) = loaded
    print("1. Each function, on small examples")
    if not all([attempt(key, partial(CHECKS[key], script, name), path) for key in TASKS[name]]):
        print("Stages 2 and 3 run once every function passes.")
        return False
    print(f"2. The whole trainer, on samples recorded from {RECORDINGS[name][1]}")
    if not attempt("replay", partial(check_replay, script, name), path):
        print("Stage 3 runs once the replay passes.")
        return False
    print("3. Training a tiny model, towards the policy at which it should end", flush=True)
    return attempt("optimum", partial(check_optimum, script, name), path)


def read_answers(path: Path) -> dict[str, str]:
    """Read lines such as `A: no_clip` or `- Run b) No clip`. A reason may follow a #, a bracket, a comma or a dash."""
    from faulty_runs import FAULTS  # Only this assignment needs matplotlib.

    answers: dict[str, str] = {}
    for number, line in enumerate(read_text(path).lower().splitlines(), 1):
        found = re.match(r"[-*+•\d.)\s]*(?:run\s+)?([a-z])[*\s]*(?::|[.)]\B)(.*)", line)
        if not found:
            continue
        run = found[1].upper()
        name = "_".join(re.findall(r"[a-z]+", re.split(r"[#(,;]|\s[-–—]", found[2])[0]))
        earlier = answers.get(run, "")
        # Reasons may be listed as a) and b) too, so a line that names no fault never replaces one that does.
        if earlier in FAULTS:
            is_second = name in FAULTS and name != earlier
            require(not is_second, f"Line {number} gives run {run} a second fault, {name}. Keep only one.")
        else:
            answers[run] = name or earlier
    return answers


def read_set(path: Path) -> str | None:
    """Read the line such as `set: practice`, which names the pictures that a sheet or a key belongs to."""
    found = re.search(r"^[ \t]*set[ \t]*:[ \t]*([\w-]+)", read_text(path).lower(), re.M)
    return found[1] if found else None


def is_key(path: Path) -> bool:
    """Say whether a file names a fault for each of its runs, as a blank sheet does not."""
    faults = read_answers(path) if path.is_file() else {}
    return bool(faults) and all(faults.values())


def grade_diagnoses(path: Path, key_path: Path | None = None) -> bool:
    from faulty_runs import FAULTS, PRACTICE  # Only this assignment needs matplotlib.

    def check(answer: str | None, right: str) -> None:
        if not answer:
            raise NotImplementedError
        if answer not in FAULTS:
            raise Mistake(f"{answer!r} is not one of the faults: {', '.join(FAULTS)}. Put a reason after a #.")
        if answer != right:
            raise Mistake(f"With {answer}, {FAULTS[answer].symptom}. Is that what this run shows?")

    key_path = key_path or KEY
    sheet_set, key_set = read_set(path), read_set(key_path)
    if sheet_set and sheet_set != key_set:
        print(f"  Not graded: these answers are to the set {sheet_set!r}, and {key_path} is the key to another.")
        print("  Each set gives the letters other faults. Whoever has this set's key can grade it with --key.")
        return False
    if not sheet_set and key_set != PRACTICE:
        print("  This sheet has no line `set: NAME`, and the key is not the practice set's.")
        print("  If it answers other pictures than the key does, the marks below mean nothing.")

    answers, key = read_answers(path), read_answers(key_path)
    right = [attempt(f"run {run}", partial(check, answers.get(run), fault), path) for run, fault in key.items()]
    print(f"{sum(right)} of {len(right)} runs are diagnosed.")
    return all(right)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a script with ppo or grpo in its name, answers.txt, or their folder")
    parser.add_argument("--key", type=Path, help="the key.txt of a private set of runs; if unset, the practice set's")
    args = parser.parse_args(argv)
    given, key = args.path, args.key
    if key and not is_key(key):
        parser.error(f"{key} is not a key. Give the key.txt that faulty_runs.py --private wrote.")
    # A download or a student may add to a name, as in "my_ppo (1).py".
    paths = [path for path in sorted(given.glob("*")) if re.search(r"(ppo|grpo).*\.py$", path.name.lower())]
    paths += [path for path in sorted(given.rglob("*")) if re.search(r"answers.*\.txt$", path.name.lower())]
    paths = [given] if given.is_file() else paths
    if not paths or not all(re.search(r"(ppo|grpo).*\.py$|\.txt$", path.name.lower()) for path in paths):
        parser.error(
            f"Nothing to grade at {given}. Give my_ppo.py, my_grpo.py, answers.txt or their folder.\n"
            "A paper is graded by assignments/papers/grade.py, and my_losses.py by assignments/preferences/grade.py."
        )
    failed = 0
    for path in paths:
        print(path)
        try:
            is_sheet = path.suffix.lower() == ".txt"
            passed = grade_diagnoses(path.resolve(), key) if is_sheet else grade_script(path.resolve())
        except InputError as error:
            print(f"  Not graded: {error}")
            passed = False
        print("Passed.\n" if passed else "Not passed yet.\n")
        failed += not passed
    if (losses := given / "preferences/my_losses.py").is_file():
        print(f"The losses are graded apart: python assignments/preferences/grade.py {losses}")
    if (given / "papers").is_dir():
        print(f"The papers are graded apart: python assignments/papers/grade.py {given / 'papers'}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
