# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""A reward model, the second step of RLHF, in running order and with nothing else.

Reinforcement learning from human feedback (RLHF) needs a score for every response that the policy
writes. The policy is the language model that we want to improve. People are too slow to score them
all, and they cannot put a steady number on a text. But they can say which of two responses is
better. A reward model r(x, y) learns the scores that would explain those preference labels.

A comparison is a prompt x, a chosen response and a rejected one. The Bradley-Terry model says that
the further one score is above the other, the more surely its response is chosen:

    P(the chosen one wins) = sigmoid(r(x, chosen) - r(x, rejected))

The loss is minus the logarithm of that. So this is logistic regression on a difference of scores.
A lead of 1 means odds of e to 1, so that response is expected to win 73 times in 100.

Here the policy is a small GPT-2, and of two responses the more cheerful is chosen. The step before
this is minimal/sft.py. The step after is minimal/ppo.py, where proximal policy optimisation (PPO)
trains the policy to get high scores from the model that we save.

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B comparisons    L tokens of prompt and response    D hidden size

    python minimal/reward_model.py --output_dir runs/rm
    python minimal/reward_model.py --dataset mine.jsonl   # with `prompt`, `chosen` and `rejected`
    python minimal/ppo.py --reward_funcs runs/rm

Only --dataset needs the project to be installed. docs/usage.md lists the layouts that it reads.
"""

import functools
import json
import os
import random
import re
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import mean

import torch
import transformers
from torch import Tensor, optim
from tqdm import tqdm
from transformers import PreTrainedModel as Model, PreTrainedTokenizerBase as Tokenizer


@dataclass
class Config:
    """Every field is a flag. Skip this at first."""

    model: str = "distilbert/distilgpt2"  # the policy, which the reward model also starts from
    output_dir: str | None = None  # where the reward model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 24  # optimiser steps; with your data, raise it until they reach every row
    batch_size: int = 8  # B
    learning_rate: float = 5e-5
    adam_eps: float = 1e-8
    max_grad_norm: float = 1.0

    # These two are for sampling the responses that are compared.
    response_length: int = 12
    temperature: float = 0.7

    dataset: str | None = None  # a file or a hub name, in place of the built-in data
    micro_batch_size: int | None = None  # rows in memory at once; see `micro_batches`


def train(cfg: Config, model: Model, rows: list[tuple]) -> list[dict]:
    """Train in place on rows of (prompt, chosen, rejected) ids. Return each update's loss."""
    # Eval mode turns dropout off, and leaves gradients on. We compare two scores, and dropout
    # would add noise to their difference.
    model.eval()
    # The reward model is a language model whose output layer is replaced by a head: one linear
    # layer that gives one number. All the weights are trained, and not only the head's.
    optimizer = optim.Adam(model.parameters(), cfg.learning_rate, eps=cfg.adam_eps, fused=True)
    history = []

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Take the next comparisons. After the last, we start again at the first. ----
        # One pass is usual. On a second, the model starts to learn the labels by heart.
        first = update * cfg.batch_size
        batch = [rows[i % len(rows)] for i in range(first, first + cfg.batch_size)]

        optimizer.zero_grad()
        loss = 0.0
        # The batch may not fit in memory, so it goes through the model in parts, or micro-batches.
        # Each `backward` adds to the gradient, which is called gradient accumulation.
        for part in micro_batches(cfg, batch):
            # ---- 2. Score both responses. ----
            # Each is scored alone, as it will be in PPO. It comes with its prompt, since a
            # response is good or bad only as an answer to that.
            chosen, rejected = score_pairs(cfg, model, part)
            # Equal scores give a loss of log 2 = 0.69. The gradient raises the chosen score and
            # lowers the other, by sigmoid(rejected - chosen): much for a pair that is ranked the
            # wrong way, and hardly at all for one that is already far apart.
            # We divide by the whole batch's count, so that the parts add up to the batch's mean.
            # Divided by its own count, a smaller part would give each of its pairs more weight.
            part_loss = -torch.nn.functional.logsigmoid(chosen - rejected).sum() / len(batch)
            part_loss.backward()
            loss += part_loss.item()

        # ---- 3. Optimize. ----
        # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm or torch.inf)
        optimizer.step()
        history.append({"update": update + 1, "loss": loss})
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)

    # ---- 4. Choose the constant. ----
    # The loss sees only differences. Add 100 to every score and it is the same, so the data fixes
    # the scores only up to a constant, and a score of 3 means nothing by itself. We choose the
    # constant that gives some of our responses a mean of 0, so that above 0 means better than
    # average. The library's head has no bias to hold it, so it goes into the model's config.
    # (PPO by default shifts all scores to a mean of 0 itself, which cancels our constant.)
    model.config.score_offset = -all_scores(cfg, model, rows[:32]).mean().item()
    return history


def score_pairs(cfg: Config, model: Model, rows: list[tuple]) -> Tensor:
    """Return the scores [2, B] of the chosen responses, and then of the rejected ones."""
    texts = [x + chosen for x, chosen, _ in rows] + [x + rejected for x, _, rejected in rows]
    hidden = model.base_model(pad(cfg, texts)).last_hidden_state  # [2 * B, L, D]
    # The head could give a number at every position. But a token sees only those before it, so
    # only the last one has read the whole response. We read the score there, at EOS, the
    # end-of-sequence token:
    #
    #     input      x0  x1  y0  y1  EOS  pad  pad
    #     score                      ^
    #
    # We find it by the text's length. The library's own forward looks for the padding's id, which
    # is often the id of EOS too. It would then read the score one token early: see `save`.
    last = [len(text) - 1 for text in texts]
    return model.score(hidden[range(len(texts)), last]).view(2, -1)


@torch.no_grad()
def all_scores(cfg: Config, model: Model, rows: list[tuple]) -> Tensor:
    """Return the same for any number of rows, with no gradient."""
    return torch.cat([score_pairs(cfg, model, part) for part in micro_batches(cfg, rows)], 1).cpu()


def micro_batches(cfg: Config, batch: list[tuple]) -> list[list[tuple]]:
    """Split a batch into parts that fit in memory. Unless told, we take about 512 tokens a part."""
    longest = max(sum(map(len, row)) for row in batch)
    size = cfg.micro_batch_size or max(512 // longest, 1)
    return [batch[start : start + size] for start in range(0, len(batch), size)]


def pad(cfg: Config, rows: list[list]) -> Tensor:
    """Stack lists of unequal length into a tensor, with zeros after the shorter ones."""
    # A token sees only those before it, so padding on the right needs no attention mask.
    tensors = [torch.tensor(row, device=cfg.device) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)


def encode_row(tokenizer: Tokenizer, prompt: str, *responses: str) -> tuple[list[int], ...]:
    """Return the ids of a prompt, and the ids of each response with EOS after them."""
    # We encode them as one text. Some tokenizers would give a lone response a space of its own.
    texts = [tokenizer.encode(prompt + text) + [tokenizer.eos_token_id] for text in responses]
    # A token that spans the prompt's end, as a space and the next word may, goes to the response.
    start = len(os.path.commonprefix([tokenizer.encode(prompt), *texts]))
    return texts[0][:start], *(ids[start:] for ids in texts)


# ---- The built-in data. It is used if there is no --dataset. -------------------------------------

# The prompts are those of minimal/ppo.py: plain sentences, neither good nor bad.
PEOPLE = """My uncle, My sister, Our neighbour, The teacher, The doctor, A stranger, The driver, He,
    She, They, We, I, Anna, Tom, Maria, David"""
ACTIONS = """walked to the station, opened the window, picked up the phone, sat down at the table,
    looked at the map, read the letter, parked the car, went into the kitchen, waited for the bus,
    turned on the radio, crossed the street, came home at six, put on a coat, ordered some tea,
    knocked on the door, took the early train, moved to another town, started a new job,
    wrote a short note, stood by the river"""
PROMPTS = [f"{a.strip()} {b.strip()}." for a in PEOPLE.split(",") for b in ACTIONS.split(",")]


def comparisons(
    cfg: Config, policy: Model, tokenizer: Tokenizer, count: int
) -> list[tuple[str, str, str]]:
    """Return about `count` rows of (prompt, chosen response, rejected response), as text."""
    # The responses are the policy's own, since those are the ones that must be told apart. A
    # sentiment classifier chooses between them in place of people, so they are model-labelled.
    # A response begins with the space that follows its prompt, if there is one.
    rows: list[tuple[str, str, str]] = []
    for prompt in tqdm(iter(random.choices(PROMPTS, k=count)), "labelling", unit=" prompts"):
        # We compare like with like: whole sentences, or else fragments. If sentences were set
        # against fragments, the model could be right by looking for the full stop alone.
        texts = sorted(set(sentences(cfg, policy, tokenizer, prompt)))
        whole = [text for text in texts if is_sentence(text)]
        texts = whole if len(whole) > 1 else [text for text in texts if text not in whole]
        # The most cheerful is chosen over the gloomiest, and so on inwards, for up to 4 pairs.
        ranked = sorted(zip(sentiment(prompt, texts, cfg.device), texts, strict=True))
        rows += [(prompt, ranked[-1 - i][1], ranked[i][1]) for i in range(min(4, len(ranked) // 2))]
        if len(rows) >= count:
            break
    return rows


def sentences(cfg: Config, policy: Model, tokenizer: Tokenizer, prompt: str) -> list[str]:
    """Sample 16 responses to a prompt, as text, and cut each at its first ending."""
    ids = tokenizer.encode(prompt)
    # Some tokenizers drop the space before a text's first word, so we decode after the prompt.
    start = len(tokenizer.decode(ids))
    texts = [tokenizer.decode(ids + row)[start:] for row in write(cfg, policy, ids, 16)]
    # A response ends with a full stop or a line break. We train on the text, encoded afresh, and
    # a run of line breaks would come back as other tokens than those that the policy wrote.
    return [re.split(r"(?<=[.\n])", text.split(tokenizer.eos_token)[0])[0] for text in texts]


def is_sentence(text: str) -> bool:
    """Say whether a text has at least three words, and ends in a full stop."""
    return text.endswith(".") and len(re.findall(r"\w+", text)) >= 3


def sentiment(prompt: str, texts: list[str], device: str = "cpu") -> list[float]:
    """Return the classifier's log-odds that each text is positive: above 0 if it thinks so."""
    results = classifier(device)([prompt + text for text in texts])
    logits = [{entry["label"]: entry["score"] for entry in result} for result in results]
    return [row["POSITIVE"] - row["NEGATIVE"] for row in logits]


@functools.cache
def classifier(device: str) -> transformers.Pipeline:
    """Load the sentiment classifier once. It learned from film reviews, and is not trained here."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    all_logits = {"top_k": None, "function_to_apply": "none", "batch_size": 32, "truncation": True}
    return transformers.pipeline("text-classification", name, device=device, **all_logits)


@torch.no_grad()
def write(cfg: Config, policy: Model, prompt: list[int], count: int) -> list[list[int]]:
    """Sample `count` responses to one prompt. Each has `response_length` ids, and is not cut."""
    # The cache keeps attention's keys and values, so after the prompt we feed one token at a time.
    ids, cache = [torch.tensor([prompt] * count, device=cfg.device)], None
    for _ in range(cfg.response_length):
        output = policy(ids[-1], cache=cache, use_cache=True, logits_to_keep=1)
        # A plain draw from the softmax, where a temperature below 1 favours likely tokens.
        ids.append(torch.multinomial((output.logits[:, -1] / cfg.temperature).softmax(-1), 1))
        cache = output.cache
    return torch.cat(ids[1:], 1).tolist()


def hold_out(tokenizer: Tokenizer, texts: list[tuple]) -> tuple[list[tuple], list[tuple]]:
    """Encode rows of text. Return those to train on, and the rows of one prompt in five."""
    # Rows that share a prompt are much alike, so a split by row would leak the answers.
    prompts = sorted({row[0] for row in texts})
    held = random.Random(0).sample(prompts, max(len(prompts) // 5, 1))
    rows = [encode_row(tokenizer, *row) for row in texts if row[0] not in held]
    return rows, [encode_row(tokenizer, *row) for row in texts if row[0] in held]


# ---- Running it ----------------------------------------------------------------------------------


def evaluate(cfg: Config, model: Model, tokenizer: Tokenizer, rows: list, title: str) -> dict:
    """Print and return how often held-out labels are predicted, and some scored examples."""
    # These are the policy's responses before PPO. It will go on to others, and seek out any that
    # the model scores too highly. That is called reward hacking, and no accuracy rules it out.
    chosen, rejected = all_scores(cfg, model, rows) + getattr(model.config, "score_offset", 0.0)
    accuracy = (chosen > rejected).float().mean().item()  # A tie counts as wrong.
    print(f"\n{title}: accuracy {accuracy:.2f}, chance 0.50, longer {longer_wins(rows):.2f}")
    samples = []
    for i in range(0, len(rows), len(rows) // 4 + 1):
        prompt, good, bad = tokenizer.decode(list(rows[i]), skip_special_tokens=True)
        shown = f"chosen   {chosen[i]:+.2f} {good!r:.200}\nrejected {rejected[i]:+.2f} {bad!r:.200}"
        print(f"\n{prompt[-80:]!r}\n{shown}")
        samples.append((prompt, shown))
    return {"accuracy": accuracy, "longer": longer_wins(rows), "samples": samples}


def longer_wins(rows: list[tuple]) -> float:
    """Return how often the chosen response has more tokens. Equal lengths count as half."""
    # People tend to choose long answers. A model that only matches this rule may know no more.
    return mean(0.5 if len(good) == len(bad) else len(good) > len(bad) for _, good, bad in rows)


ABOVE_ZERO = "batch_size response_length temperature adam_eps".split()


def parse_flags(**defaults: object) -> Config:
    """Read the command line. Unless it names a device, we take a GPU if there is one."""
    parser = transformers.HfArgumentParser(Config)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    parser.set_defaults(device=str(device), **defaults)
    (cfg,) = parser.parse_args_into_dataclasses()
    # A negative number would train backwards. Some that are 0 would divide by 0, or train nothing.
    for name, value in vars(cfg).items():
        if isinstance(value, (int, float)) and not value > 0:
            assert value == 0 and name not in ABOVE_ZERO, f"--{name} cannot be {value}. Raise it."
    return cfg


def load(cfg: Config, name: str) -> Model:
    """Load a language model. It is float32, because 16 bits would round small steps away."""
    # We want plain layers: Apple's fused attention can give NaN, and a hub kernel no gradient.
    attention = "eager" if cfg.device.startswith("mps") else None
    settings = {"dtype": torch.float32, "attn_implementation": attention, "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **settings).to(cfg.device)


def make_folder(cfg: Config, script: str) -> Path:
    """Make the output folder now, so that a bad name cannot lose a finished run."""
    folder = Path(cfg.output_dir or f"runs/minimal-{script}-{datetime.now():%Y%m%d-%H%M%S-%f}")
    is_used = folder.is_file() or any(folder.glob("*")) or any(folder.parent.glob("samples.jsonl"))
    assert not is_used, f"{folder} is not empty, or belongs to a run. Choose another --output_dir."
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_log(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def save(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    """Save an ordinary classifier with one output. Our notes go with it, in its config."""
    # The library reads the score at the last token that is not padding, so padding must not be EOS.
    tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    model.config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    cfg = parse_flags()
    folder = make_folder(cfg, "reward_model")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model, padding_side="right")
    # Notes for the PPO scripts, on the form of the texts that this model learns from.
    notes = {"score_at_eos": True, "score_prompts": "text"}
    if cfg.dataset:
        from rlhf_support import data  # Only this flag needs it: `pip install .` in a clone.

        rows, test_rows, notes = data.comparisons(cfg.dataset, tokenizer)
    else:  # One prompt in five is held out, so we ask for a quarter more than we train on.
        count = max(cfg.num_updates * cfg.batch_size * 5 // 4, 16)
        texts = comparisons(cfg, load(cfg, cfg.model), tokenizer, count)
        rows, test_rows = hold_out(tokenizer, texts)
    random.shuffle(rows)
    # The policy's weights, under a new head. The library reports that the head is random.
    with_head = transformers.AutoModelForSequenceClassification
    settings = {"num_labels": 1, "dtype": torch.float32, "use_kernels": False}
    model = with_head.from_pretrained(cfg.model, **settings).to(cfg.device)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/reward_model.py"}])
    before = evaluate(cfg, model, tokenizer, test_rows, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, model, rows))
    model.config.update(notes)
    save(folder, model, tokenizer)
    after = evaluate(cfg, model, tokenizer, test_rows, "After")
    write_log(folder / "eval.jsonl", [{"update": 0} | before, {"update": cfg.num_updates} | after])
    print(f"\nThe trained model is in {folder}")


if __name__ == "__main__":
    # A sample may be any text, so the console escapes what it cannot show.
    sys.__stdout__.reconfigure(errors="backslashreplace")  # type: ignore
    main()
