# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""Direct preference optimisation (DPO, arXiv 2305.18290), in running order and with nothing else.

We teach a small GPT-2 to continue any text with a whole, cheerful sentence, from comparisons. A
comparison is a prompt x, a response that was chosen, and one that was rejected. The model that we
train is the policy, pi. A frozen copy of it is the reference, pi_ref.

Reinforcement learning from human feedback (RLHF) would do this in two steps. First it fits a reward
model r(x, y) to these preference labels, by supposing that

    P(the chosen one wins) = sigmoid(r(x, chosen) - r(x, rejected))                          (1)

Then it samples responses y from the policy, again and again, and trains it to maximise

    E[ r(x, y) - beta * (log pi(y | x) - log pi_ref(y | x)) ]                                (2)

E is the average over those responses. Chasing r alone would end in nonsense that fools the reward
model, so beta charges for moving away. The average of the log-ratio is the KL divergence, or KL:
how far the policy is from the reference.

DPO needs neither the reward model nor the sampling, because we know which policy maximises (2):

    pi*(y | x) = pi_ref(y | x) * exp(r(x, y) / beta) / Z(x)                                  (3)

Z(x) is whatever makes these sum to 1. To see why (3) is the best, solve it for the reward:

    r(x, y) = beta * (log pi*(y | x) - log pi_ref(y | x))  +  beta * log Z(x)                (4)

Put (4) into (2), and what is left is beta * log Z(x), minus beta times the KL from pi to pi*. A KL
is never negative, and is 0 only between equal distributions, so the best pi is pi*.

Z(x) is a sum over all possible responses, which nobody can compute. But (1) needs only a difference
of two rewards for one prompt, and there it cancels.

Now the key step: every policy is the best one for some reward, and (4) says which. So we let our
policy stand for its reward, put that into (1), and make the observed labels likely:

    loss = -log sigmoid(beta * (log-ratio of the chosen one - log-ratio of the rejected one))

That fits a reward and finds its best policy at once.

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B comparisons    L tokens of prompt and response    T the last of those
         V vocabulary

    python minimal/dpo.py
    python minimal/dpo.py --beta 1               # the same, held closer to the reference
    python minimal/dpo.py --dataset mine.jsonl   # with `prompt`, `chosen` and `rejected`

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

    model: str = "distilbert/distilgpt2"
    output_dir: str | None = None  # where the trained model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 32  # optimiser steps; with your data, raise it until they reach every row
    batch_size: int = 8  # B
    beta: float = 0.1  # the weight of the KL in (2)
    learning_rate: float = 7e-5
    adam_eps: float = 1e-8
    max_grad_norm: float = 1.0

    # Training samples nothing. These two are for making the comparisons, and for evaluation.
    response_length: int = 12
    temperature: float = 0.7

    dataset: str | None = None  # a file or a hub name, in place of the built-in data
    micro_batch_size: int | None = None  # rows in memory at once; see `micro_batches`


def train(cfg: Config, policy: Model, reference: Model, rows: list[tuple]) -> list[dict]:
    """Train in place on rows of (prompt, chosen, rejected) ids. Return each update's loss."""
    # The policy starts as the reference. In earnest both come from minimal/sft.py.
    # Eval mode turns dropout off, and leaves gradients on. We compare the policy with the
    # reference on the same tokens, and would take dropout's noise for a difference.
    policy.eval()
    reference.eval()
    optimizer = optim.Adam(policy.parameters(), cfg.learning_rate, eps=cfg.adam_eps, fused=True)
    history = []

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Take the next comparisons. After the last, we start again at the first. ----
        # They were all made before training. That is called offline learning. It is cheap, but
        # nobody ever judges what the policy comes to write, as a reward model would in RLHF.
        first = update * cfg.batch_size
        batch = [rows[i % len(rows)] for i in range(first, first + cfg.batch_size)]

        optimizer.zero_grad()
        loss = chosen_reward = 0.0
        # The batch may not fit in memory, so it goes through the model in parts, or micro-batches.
        # Each `backward` adds to the gradient, which is called gradient accumulation.
        for part in micro_batches(cfg, batch):
            # ---- 2. Read each response's reward off the policy. ----
            # This is (4), without the term that cancels. It is called the implicit reward. It is
            # high for a response that the policy has made likelier than the reference does.
            chosen = cfg.beta * log_ratio(cfg, policy, reference, [(x, y) for x, y, _ in part])
            rejected = cfg.beta * log_ratio(cfg, policy, reference, [(x, y) for x, _, y in part])
            # The loss is minus the logarithm of (1), as for a reward model. At first every reward
            # is 0, and the loss is log 2 = 0.69. The gradient widens the margin between the chosen
            # response's reward and the other's, and fades as that margin grows. A larger beta
            # reaches a given margin with a smaller move, so it keeps the policy closer.
            # We divide by the whole batch's count, so that the parts add up to the batch's mean.
            # Divided by its own count, a smaller part would give each of its pairs more weight.
            part_loss = -torch.nn.functional.logsigmoid(chosen - rejected).sum() / len(batch)
            part_loss.backward()
            loss += part_loss.item()
            chosen_reward += chosen.sum().item() / len(batch)

        # ---- 3. Optimize. ----
        # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
        torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.max_grad_norm or torch.inf)
        optimizer.step()
        history.append({"update": update + 1, "loss": loss})
        # The loss asks only for a margin, so both responses may become less likely. If the progress
        # bar's `chosen` is far below 0, the probability is going to texts that nobody has judged.
        progress.set_postfix(loss=f"{loss:.2f}", chosen=f"{chosen_reward:.2f}", refresh=False)
    return history


def log_ratio(cfg: Config, policy: Model, reference: Model, rows: list[tuple]) -> Tensor:
    """Return log pi - log pi_ref [B], for rows of (prompt ids, response ids)."""
    # It is a sum over the tokens and not a mean, because (4) is about whole responses. In the
    # comparisons those end with EOS, the end-of-sequence token, since to stop is a choice too.
    with torch.no_grad():
        ref_logprobs = response_logprobs(cfg, reference, rows)
    return response_logprobs(cfg, policy, rows) - ref_logprobs


def response_logprobs(cfg: Config, model: Model, rows: list[tuple]) -> Tensor:
    """Return log pi(response | prompt) [B], for rows of (prompt ids, response ids)."""
    ids = pad(cfg, [prompt + response for prompt, response in rows])  # [B, L]
    # The mask is 1 at the response's tokens. It is made from the lengths. If we looked for the
    # padding by its id, which is often the id of EOS, we would hide the real EOS as well.
    mask = pad(cfg, [[0] * len(prompt) + [1] * len(response) for prompt, response in rows])
    # The output at a position predicts the next token, so inputs and targets are one place apart.
    #
    #     input      x0  x1  x2  y0  y1
    #     target     x1  x2  y0  y1  EOS
    #     mask       0   0   1   1   1
    #
    # Logits take much memory, so we ask only for the last T, from where the first response begins.
    start = min(len(prompt) for prompt, _ in rows)
    logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - start).logits  # [B, T, V]
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, start:, None]).squeeze(-1)
    # A response's probability is the product of its tokens', so its logarithm is their sum.
    return (logprobs * mask[:, start:]).sum(1)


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
# These are never trained on, and have other forms, so they show whether the lesson carries over.
TEST_PROMPTS = """Once upon a time|It was a Tuesday in March.|When the ship reached the harbour,|\
There were three keys in the drawer.|The next morning|Nobody had been there for years.|\
At the end of the road there was|"Is that you?" someone asked.""".split("|")


def comparisons(cfg: Config, policy: Model, tokenizer: Tokenizer, count: int) -> list[tuple]:
    """Return about `count` rows of (prompt, chosen response, rejected response), as text."""
    # The responses are the policy's own, since those are the ones that must be told apart. A rule
    # chooses between them in place of people, with a sentiment classifier to judge what is
    # cheerful. So the rows are model-labelled.
    # A response begins with the space that follows its prompt, if there is one.
    ranked = []
    # A prompt gives five rows, so this makes a quarter more than `count`. The worst are dropped.
    for prompt in tqdm(random.choices(PROMPTS, k=count // 4), "labelling"):
        texts = sentences(cfg, policy, tokenizer, prompt)
        liking = dict(zip(texts, sentiment(prompt, texts, cfg.device), strict=True))
        # We choose the best text. Tuples compare from the left, so a whole sentence beats any
        # fragment, and among sentences the most cheerful wins.
        merit = {text: (is_sentence(text), liking[text]) for text in texts}
        good = max(texts, key=lambda text: merit[text])
        # We reject the three gloomiest, and the one with the fewest words. The classifier often
        # likes blank lines, so without that one nothing would teach that they are bad.
        gloomiest = sorted(texts, key=lambda text: liking[text])[:3]
        shortest = min(texts, key=lambda text: len(text.split()))
        # The chosen ones end with a full stop and EOS, so the policy could learn to stop after any
        # full stop, even the prompt's, and write nothing. A reward model would punish that at once,
        # but DPO knows only the texts that it is given. So a fifth row rejects the empty response.
        rejected = [text for text in (*gloomiest, shortest, "") if text != good]
        ranked += [(merit[good], (prompt, good, bad)) for bad in rejected]
    # For about one prompt in five, even the best text is gloomy or a fragment. DPO would favour
    # that text too, so we keep only the rows whose chosen response has the most merit.
    ranked.sort(reverse=True)
    return [row for _, row in ranked[:count]]


def cheerfulness(cfg: Config, policy: Model, tokenizer: Tokenizer) -> tuple[dict, list]:
    """Return metrics and samples that show whether the built-in task was learned."""
    scores, samples = [], []
    for prompt in TEST_PROMPTS:
        texts = sentences(cfg, policy, tokenizer, prompt)
        scores += sentiment(prompt, texts, cfg.device)
        samples += [(prompt, text) for text in texts]
    metrics = {"score": mean(scores), "positive": mean(score > 0 for score in scores)}
    return metrics | {"whole": mean(is_sentence(text) for _, text in samples)}, samples[::16]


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


@torch.no_grad()
def evaluate(
    cfg: Config, policy: Model, reference: Model, tokenizer: Tokenizer, rows: list, title: str
) -> dict:
    """Print and return metrics and samples for held-out rows. Always read the samples too."""
    # The policy predicts a label if its implicit reward is higher for the chosen response.
    # A tie counts as half. Before training all are ties, so the accuracy starts at 0.50.
    wins = []
    for prompt, good, bad in rows:
        chosen, rejected = log_ratio(cfg, policy, reference, [(prompt, good), (prompt, bad)])
        wins.append(0.5 if abs(chosen - rejected) < 1e-4 else float(chosen > rejected))
    metrics = {"accuracy": mean(wins), "longer": longer_wins(rows)}
    if cfg.dataset:
        end = tokenizer.decode(rows[0][1][-1])  # EOS, or the token that ends a chat model's turn
        texts = [(row[0], tokenizer.decode(write(cfg, policy, row[0], 1)[0])) for row in rows[:8]]
        samples = [(tokenizer.decode(ids), text.split(end)[0]) for ids, text in texts]
    else:
        task_metrics, samples = cheerfulness(cfg, policy, tokenizer)
        metrics |= task_metrics
    print(f"\n{title}:", ", ".join(f"{name} {value:.2f}" for name, value in metrics.items()))
    for prompt, text in samples:
        print(f"    {prompt[-80:]!r} -> {text!r}")
    return metrics | {"samples": samples}


def longer_wins(rows: list[tuple]) -> float:
    """Return how often the chosen response has more tokens. Equal lengths count as half."""
    # People tend to choose long answers. A model that only matches this rule may know no more.
    return mean(0.5 if len(good) == len(bad) else len(good) > len(bad) for _, good, bad in rows)


ABOVE_ZERO = "batch_size response_length temperature adam_eps beta".split()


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


def main() -> None:
    cfg = parse_flags()
    folder = make_folder(cfg, "dpo")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    if cfg.dataset:
        from rlhf_support import data  # Only this flag needs it: `pip install .` in a clone.

        rows, test_rows, _ = data.comparisons(cfg.dataset, tokenizer, cfg.response_length)
    else:
        # We make just enough comparisons to see each once, and a quarter more to hold out. On a
        # second pass the policy starts to learn them by heart.
        count = max(cfg.num_updates * cfg.batch_size * 5 // 4, 16)
        texts = comparisons(cfg, load(cfg, cfg.model), tokenizer, count)
        rows, test_rows = hold_out(tokenizer, texts)
    random.shuffle(rows)
    # A wrong template or mask trains without complaint, so always look at what the model is given.
    prompt, good, bad = tokenizer.decode(list(rows[0]))
    print(f"The first row. Trained tokens are in [[ ]]:\n{prompt}[[{good}]]\nrejected: [[{bad}]]")
    policy = load(cfg, cfg.model)
    reference = load(cfg, cfg.model).requires_grad_(False)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/dpo.py"}])
    before = evaluate(cfg, policy, reference, tokenizer, test_rows, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, policy, reference, rows))
    # The library's `generate` stops only at the ids in this config, so we add those we taught.
    listed = torch.tensor(policy.generation_config.eos_token_id or []).flatten().tolist()
    policy.generation_config.eos_token_id = list({*listed, *(row[1][-1] for row in rows)})
    policy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after = evaluate(cfg, policy, reference, tokenizer, test_rows, "After")
    write_log(folder / "eval.jsonl", [{"update": 0} | before, {"update": cfg.num_updates} | after])
    print(f"\nThe trained model is in {folder}")


if __name__ == "__main__":
    # A sample may be any text, so the console escapes what it cannot show.
    sys.__stdout__.reconfigure(errors="backslashreplace")  # type: ignore
    main()
