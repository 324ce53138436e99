"""Measure how many choices DPO needs: python benchmarks/label_by_rule.py runs/rule

A rule takes the place of a person at label.py's page, in Chromium. It prefers the response that speaks in the first
person, and calls a tie if both do or neither does. After each number of --choices the page's file is saved, and
minimal/dpo.py trains on it for 8 updates. Then we count how often the policy follows the rule, on new prompts.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))

import label  # noqa: E402
from playwright.sync_api import sync_playwright  # noqa: E402
from rlhf_tools import CLONE  # noqa: E402
from rlhf_tools.command import new_parser  # noqa: E402
from rlhf_tools.runs import read_log  # noqa: E402
from rlhf_tools.sampling import add_sampling_flags, continuation, encode_prompts, find_source, load_sampler, sample  # noqa: E402

from rlhf_support.console import require, short_errors  # noqa: E402

OPENINGS = """The bell rang twice.|It had been snowing since Monday.|A letter lay on the mat.|The meeting ended at four.
    |The shop was closed.|A dog barked in the yard.|The train was late again.|The lights went out.""".split("|")


def follows_rule(text: str) -> bool:
    return bool(re.search(r"\b(I|[Mm]e|[Mm]y|[Ww]e|[Uu]s|[Oo]ur)\b", text))


def press_keys(page_file: Path, counts: Sequence[int], opposite: bool) -> dict[int, Path]:
    """Choose by the rule, and return the file that the page saved after each of these numbers of choices."""
    files = {}
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root.
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), chromium_sandbox=not is_root)
        page = browser.new_page()
        page.goto(page_file.resolve().as_uri())
        page.fill("#name", "rule")
        page.keyboard.press("Enter")
        for done in range(1, max(counts) + 1):
            left, right = (follows_rule(page.inner_text(f"#{side}-response .text")) for side in ("left", "right"))
            page.keyboard.press("t" if left == right else "ArrowLeft" if left != opposite else "ArrowRight")
            if done in counts:
                with page.expect_download() as download:
                    page.keyboard.press("s")
                files[done] = page_file.with_name(f"rule-labelled-{done}.jsonl")
                download.value.save_as(files[done])
    return files


def judge(model: str) -> str:
    """Return three cells: the fraction of 128 responses that follow the rule, the fraction that differ, and one."""
    parser = argparse.ArgumentParser()
    add_sampling_flags(parser)
    sampler = load_sampler(find_source(model), parser.parse_args(["--response_length", "16", "--stop_token", "."]))
    examples = encode_prompts(sampler, [(opening.strip(), {}) for opening in OPENINGS] * 16, 32)
    rollout = sample(sampler, examples, "judge")
    texts = []
    for example, ids, length in zip(examples, rollout.response_ids, rollout.lengths, strict=True):
        text = continuation(sampler, example.prompt_ids, ids[:length].tolist())
        texts.append(text.split(sampler.run.tokenizer.eos_token)[0])
    return f"{fmean(map(follows_rule, texts)):.2f} | {len(set(texts)) / len(texts):.2f} | {texts[0]!r}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the page, the labels and the models")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--choices", nargs="+", type=int, default=[10, 25, 50, 100], help="ties count too")
    parser.add_argument("--opposite", action="store_true", help="as a control, choose against the rule")
    parser.add_argument("--seed", default="1")
    args = parser.parse_args()
    with short_errors():
        require(shutil.which("chromium"), "There is no chromium on the PATH. Install it.")
        args.folder.mkdir(parents=True)
    page = args.folder / "label.html"
    sizes = ["--pairs", str(max(args.choices)), "--response_length", "16"]
    label.main([args.model, "--output", str(page), "--seed", args.seed, *sizes])

    print("| choices | pairs with a winner | first person | distinct | a response |\n|--:|--:|--:|--:|---|")
    print(f"| 0 | 0 | {judge(args.model)} |", flush=True)
    for count, file in press_keys(page, args.choices, args.opposite).items():
        output = args.folder / f"dpo-{count}"
        flags = ["--model", args.model, "--dataset", file, "--output_dir", output, "--seed", args.seed]
        command = [sys.executable, CLONE / "minimal/dpo.py", *flags, "--num_updates", "8"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        decided = sum("chosen" in row for row in read_log(file))
        print(f"| {count} | {decided} | {judge(str(output))} |", flush=True)


if __name__ == "__main__":
    main()
