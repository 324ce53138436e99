"""Judge the models of examples/three_steps.sh on prompts that no script uses, and that nothing was tuned on.

    python benchmarks/three_steps.py runs/sft runs/ppo

Each prompt gets 16 samples of up to 16 tokens, at temperature 0.7. A sample ends at EOS or at its first full stop.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import transformers

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from minimal import dpo  # noqa: E402

PROMPTS = [
    "The clock struck eleven.",
    "Once the guests had gone,",
    "A boat drifted past the pier.",
    "The road had been closed for days.",
    "Towards the end of the year",
    "She had been reading all afternoon.",
    "Across the narrow street,",
    "The keys were still in the door.",
]


def judge(folder: str, prompts: list[str], shown: int) -> None:
    cfg = dpo.Config(response_length=16, temperature=0.7)
    policy, tokenizer = dpo.load(cfg, folder), transformers.AutoTokenizer.from_pretrained(folder)
    transformers.set_seed(0)
    groups = [dpo.sentences(cfg, policy, tokenizer, prompt) for prompt in prompts]
    scores = [score for x, group in zip(prompts, groups, strict=True) for score in dpo.sentiment(x, group)]
    texts = [text for group in groups for text in group]
    last_words = Counter("".join(re.findall(r"\w+", text.lower())[-1:]) for text in texts)
    ((word, count),) = last_words.most_common(1)
    positive, whole = mean(score > 0 for score in scores), mean(map(dpo.is_sentence, texts))
    print(
        f"{folder}: positive {positive:.2f}, whole {whole:.2f}, distinct {len(set(texts)) / len(texts):.2f},", end=" "
    )
    print(f"commonest last word {word!r} {count / len(texts):.2f}")
    for prompt, group in zip(prompts, groups, strict=True):
        for text in group[:shown]:
            print(f"    {prompt!r} -> {text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--shown", type=int, default=1, help="print each prompt's first so many samples")
    args = parser.parse_args()
    for folder in args.folders:
        judge(folder, PROMPTS, args.shown)


if __name__ == "__main__":
    main()
