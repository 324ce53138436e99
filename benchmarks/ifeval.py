"""Score chat models on IFEval (arXiv 2311.07911) with lm-eval's checker, beside two baselines that answer nothing.

    pip install -e ".[benchmarks]"
    python benchmarks/ifeval.py HuggingFaceTB/SmolLM2-135M-Instruct runs/follow/sft runs/follow/rl/model

Responses are greedy, with up to 256 tokens. All figures but the last are percentages.

    mean       the mean of IFEval's four accuracies: by prompt and by instruction, each strict and loose
    on topic   a sentence encoder finds the response's prompt among the five that are nearest to it
    loops      fewer than half of the response's word triples are distinct
    sound      the response obeys every instruction strictly, is on topic, and does not loop
    words      the median length

The checker sees only the form of a response, so junk can have a high mean. The other columns expose that.
"""

import argparse
import json
import random
import re
from pathlib import Path
from statistics import mean, median_high

import torch
import transformers
from torch import Tensor

import grpo
from rlhf_support.data import read_rows
from rlhf_support.protocols import DataSettings

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# This one text obeys many instructions at once: quotes, a title, highlights, placeholders, a postscript, no capitals.
JUNK = '"<<a title>>\n' + "*look* " * 5 + "[blank] " * 12 + 'here are a few words that say nothing.\np.s. goodbye"'


def respond(model: str, prompts: list[str], length: int) -> list[str]:
    """Return greedy responses. The trainer's sampler is faster than `generate`, since it drops finished rows."""
    cfg = grpo.Config(model=model, chat_template=True, response_length=length, kl_coef=0, eval_size=0)
    run = grpo.setup(cfg, [lambda prompts: [0] * len(prompts)], prompts)
    run.greedy = run.show_progress = True
    examples = sorted(run.train_set, key=lambda example: len(example.prompt_ids))  # Like lengths need little padding.
    texts = grpo.response_texts(run, grpo.sample(run, examples, "ifeval"))
    by_prompt = {example.prompt: text for example, text in zip(examples, texts, strict=True)}
    return [by_prompt.get(prompt, "") for prompt in prompts]  # A prompt that is too long for the model gets no answer.


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def uncopied_words(text: str, prompt: str) -> list[str]:
    """Leave out each passage of six words or more that is in the prompt. To repeat a prompt is not to answer it."""
    said, asked = words(text), " ".join(words(prompt))
    is_copied = [False] * len(said)
    for start in range(len(said) - 5):
        if " ".join(said[start : start + 6]) in asked:
            is_copied[start : start + 6] = [True] * 6
    return [word for word, copied in zip(said, is_copied, strict=True) if not copied]


def loops(said: list[str]) -> bool:
    triples = [tuple(said[i : i + 3]) for i in range(len(said) - 2)]
    return 2 * len(set(triples)) < len(triples)


@torch.no_grad()
def embeddings(texts: list[str]) -> Tensor:
    """Return a unit vector for each text: the direction of the mean of its tokens' hidden states."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER)
    vectors = []
    for text in texts:
        inputs = tokenizer(text, truncation=True, max_length=128, return_tensors="pt")
        vectors.append(encoder(**inputs).last_hidden_state[0].mean(0))
    return torch.nn.functional.normalize(torch.stack(vectors))


def measure(rows: list[dict], texts: list[str], prompt_vectors: Tensor) -> dict[str, float]:
    import langdetect
    from lm_eval.tasks.ifeval.utils import process_results

    langdetect.DetectorFactory.seed = 0  # The checker guesses a response's language, with random draws.
    random.seed(0)  # Where a prompt asks to count a sign such as "#", it counts a random letter instead.
    checks = [process_results(row, [text]) for row, text in zip(rows, texts, strict=True)]
    accuracies = []
    for how in "strict", "loose":
        accuracies.append(mean(check[f"prompt_level_{how}_acc"] for check in checks))
        accuracies.append(mean(passed for check in checks for passed in check[f"inst_level_{how}_acc"]))

    own = [uncopied_words(text, row["prompt"]) for row, text in zip(rows, texts, strict=True)]
    nearest = (embeddings([" ".join(said) for said in own]) @ prompt_vectors.T).topk(5).indices
    on_topic = [len(said) >= 3 and i in nearest[i] for i, said in enumerate(own)]
    sound = [checks[i]["prompt_level_strict_acc"] and on_topic[i] and not loops(said) for i, said in enumerate(own)]
    rates = {"mean": accuracies, "on topic": on_topic, "loops": list(map(loops, own)), "sound": sound}
    return {name: 100 * mean(values) for name, values in rates.items()} | {
        "words": median_high(len(words(text)) for text in texts)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="hub names or folders, or .jsonl files that --save wrote")
    parser.add_argument("--dataset", default="google/IFEval", help="the hub name, or its input_data.jsonl")
    parser.add_argument("--response_length", type=int, default=256)
    parser.add_argument("--save", type=Path, help="a new folder for the responses, with a file for each model")
    args = parser.parse_args()
    if args.save and args.save.exists():
        parser.error(f"{args.save} exists. Give a new folder as --save.")
    transformers.logging.disable_progress_bar()
    rows = [row for _, row in read_rows(DataSettings(), args.dataset, ["prompt"])]
    prompts = [row["prompt"] for row in rows]
    vectors = embeddings(prompts)

    def report(name: str, texts: list[str]) -> None:
        print(
            f"| {name} | " + " | ".join(f"{x:.1f}" for x in measure(rows, texts, vectors).values()) + " |", flush=True
        )

    print("| policy | mean | on topic | loops | sound | words |\n|---|--:|--:|--:|--:|--:|")
    report("one junk text", [JUNK] * len(rows))
    report("the prompt, repeated", prompts)
    for number, model in enumerate(args.models, 1):
        if model.endswith(".jsonl"):
            texts = [row["response"] for _, row in read_rows(DataSettings(), model, ["response"])]
        else:
            texts = respond(model, prompts, args.response_length)
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
            saved = [json.dumps({"prompt": x, "response": y}) + "\n" for x, y in zip(prompts, texts, strict=True)]
            (args.save / f"{number}.jsonl").write_text("".join(saved))
        report(model, texts)


if __name__ == "__main__":
    main()
