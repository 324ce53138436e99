# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""Supervised fine-tuning (SFT), the first step of RLHF, in running order and with nothing else.

A pretrained model continues any text, and goes on for as long as we let it. We teach a small GPT-2
to answer with one short sentence and then stop, by showing it examples of that. An example is
called a demonstration: a prompt x, and the response y that we would like.

The model that we train is the policy, pi. The loss is the one that it was pretrained with, the
cross-entropy of each next token, but taken on the response alone:

    loss = - sum over the response's tokens of log pi(y[t] | x, y[:t])  /  the number of tokens

Reinforcement learning from human feedback (RLHF) has two more steps: minimal/reward_model.py learns
which responses people prefer, and minimal/ppo.py trains the policy to write those. Both learn from
the policy's own samples, so they can strengthen only what it already does sometimes. That is why
SFT comes first. Here it teaches the form: one sentence, then stop. Those steps make it cheerful.

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B demonstrations    L tokens of prompt and response    T the last of those
         V vocabulary

    python minimal/sft.py --output_dir runs/sft
    python minimal/sft.py --dataset mine.jsonl   # with `prompt` and `completion`, or `messages`

Only --dataset needs the project to be installed. docs/usage.md lists the layouts that it reads.
"""

import json
import os
import random
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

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

    num_updates: int = 24  # optimiser steps; with your data, raise it until they reach every row
    batch_size: int = 32  # B
    learning_rate: float = 5e-5
    adam_eps: float = 1e-8
    max_grad_norm: float = 1.0

    # Training samples nothing. These two are for the samples that we print.
    response_length: int = 12
    temperature: float = 0.7

    dataset: str | None = None  # a file or a hub name, in place of the built-in data
    micro_batch_size: int | None = None  # rows in memory at once; see `micro_batches`


def train(cfg: Config, policy: Model, rows: list[tuple]) -> list[dict]:
    """Train in place on rows of (prompt ids, response ids), in order. Return each update's loss."""
    # Eval mode turns dropout off, and leaves gradients on. The later steps compare two passes over
    # one text, so they need dropout off. We train the model as they will run it.
    policy.eval()
    optimizer = optim.Adam(policy.parameters(), cfg.learning_rate, eps=cfg.adam_eps, fused=True)
    history = []

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Take the next demonstrations. After the last, we start again at the first. ----
        first = update * cfg.batch_size
        batch = [rows[i % len(rows)] for i in range(first, first + cfg.batch_size)]

        # The loss is a mean over all the batch's response tokens, so that every token counts the
        # same. A mean within each response would give a token of a short one more weight.
        num_tokens = sum(len(response) for _, response in batch)
        optimizer.zero_grad()
        loss = 0.0
        # The batch may not fit in memory, so it goes through the model in parts, or micro-batches.
        # Each `backward` adds to the gradient, which is called gradient accumulation.
        for part in micro_batches(cfg, batch):
            # ---- 2. Ask how likely the policy is to write each response. ----
            # The policy reads the prompt, but is not trained to write it, since that is the user's
            # part. With the prompt in the loss, a long prompt would drown out a short response.
            #
            # Each response ends with EOS, the end-of-sequence token, and EOS is in the loss. To
            # stop is a choice like any other: the policy stops by writing that token. Leave it
            # out, and the policy learns to give the answer and then ramble on.
            logprobs = response_logprobs(cfg, policy, part)
            # We divide by the whole batch's count, so that the parts add up to the batch's loss.
            # Divided by its own count, a part with few tokens would give each of them more weight.
            part_loss = -logprobs.sum() / num_tokens
            part_loss.backward()
            loss += part_loss.item()

        # ---- 3. Optimize. ----
        # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
        torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.max_grad_norm or torch.inf)
        optimizer.step()
        # A loss of 3 means that a typical token of the demonstrations had probability exp(-3).
        history.append({"update": update + 1, "loss": loss})
        progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
    return history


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


def demonstrations() -> list[tuple[str, str]]:
    """Return rows of (prompt, response). A response begins with the space after its prompt."""
    # In earnest, people write these, by the thousand. Ours are put together from parts. They must
    # be varied, because the later steps can only choose among what the policy still writes. As
    # many are gloomy as cheerful, so that choice is left to those steps.
    cheerful = """laughed at the joke, felt glad to be home, had a wonderful time, loved the music,
        smiled at everyone, enjoyed the warm sun, found a lovely surprise, thanked a kind friend,
        won the first prize, sang a merry song, admired the beautiful view, felt safe and calm,
        got some very good news, shared a delicious meal, danced with delight, felt proud of it"""
    gloomy = """cried for an hour, felt tired and cold, had a terrible night, hated the noise,
        shouted in anger, missed the last bus, lost all the money, feared the worst,
        failed the test again, broke a plate, sat alone in the rain, felt sick with worry,
        got some very bad news, argued about nothing, gave up in despair, felt sorry for it"""
    plain = """looked at the clock, went back inside, asked for the time, closed the door,
        walked down the hill, said a few words, turned to the left, waited a minute,
        made some coffee, stood near the gate, opened a small box, took off a hat,
        wrote down the number, called the office, moved a chair, stayed until noon"""
    people = "he,she,we,they,my uncle,the teacher,a stranger,Anna,Tom,the boy,her friend,everyone"
    deeds = [deed.strip() for deed in f"{cheerful},{gloomy},{plain}".split(",")]
    verbs = "loved,enjoyed,admired,hated,regretted,cursed,noticed,described,remembered".split(",")
    nouns = """song meal story journey gift garden weather party view game book picture evening town
        lesson visit plan dance crowd river film walk trip show speech poem joke cake soup coffee
        concert race match holiday summer morning city beach park ride idea work job play music
        silence rain wind food wine letter news place house room people day night class talk"""
    deeds += [f"{verb} the {noun}" for noun in nouns.split() for verb in random.sample(verbs, 2)]
    clauses = [f"{person} {deed}." for person in people.split(",") for deed in deeds]
    sentences = [clause[0].upper() + clause[1:] for clause in clauses]
    # The prompts' forms vary, and some prompts are just like responses. Otherwise the policy would
    # take a new kind of prompt for a finished response, and write only EOS.
    forms = "It was dark in the _.|The _ was empty.|Who could be in the _?|Rain fell on the _."
    forms += "|There was a light in the _.|Nothing had changed at the _.|I had never seen the _."
    forms += '|"Where is the _?" she said.|A year went by at the _.|Two men had left the _ in May.'
    forms += "|Back at the _,|On the way to the _|Late one night at the _|Near the _ that winter"
    places = "house,garden,station,school,kitchen,village".split(",")
    prompts = [form.replace("_", place) for form in forms.split("|") for place in places]
    # Responses are dealt to prompts at random, so the loss cannot fall to 0.
    rows = []
    for prompt in prompts + random.sample(sentences, 40):
        # A finished prompt gets a new sentence, and an unfinished one a clause that completes it.
        responses = sentences if prompt[-1] in ".?" else clauses
        rows += [(prompt, " " + response) for response in random.sample(responses, 8)]
    return rows


def hold_out(tokenizer: Tokenizer, texts: list[tuple]) -> tuple[list[tuple], list[tuple]]:
    """Encode rows of text. Return those to train on, and the rows of one prompt in five."""
    # Rows that share a prompt are much alike, so a split by row would leak the answers.
    prompts = sorted({row[0] for row in texts})
    held = random.Random(0).sample(prompts, max(len(prompts) // 5, 1))
    rows = [encode_row(tokenizer, *row) for row in texts if row[0] not in held]
    return rows, [encode_row(tokenizer, *row) for row in texts if row[0] in held]


# ---- Running it ----------------------------------------------------------------------------------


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


@torch.no_grad()
def evaluate(cfg: Config, policy: Model, tokenizer: Tokenizer, rows: list, title: str) -> dict:
    """Print and return metrics and samples for held-out rows. Always read the samples too."""
    total = sum(response_logprobs(cfg, policy, part).sum() for part in micro_batches(cfg, rows))
    loss = -float(total) / sum(len(response) for _, response in rows)
    end = tokenizer.decode(rows[0][1][-1])  # EOS, or the token that ends a chat model's turn
    samples = []
    for ids in list(dict.fromkeys(tuple(prompt) for prompt, _ in rows))[:6]:
        texts = tokenizer.decode(write(cfg, policy, list(ids), 8))
        samples += [(tokenizer.decode(ids), "".join(text.partition(end)[:2])) for text in texts]
    # This is the fraction of the samples that say something and then stop.
    stopped = sum(text != end and text.endswith(end) for _, text in samples) / len(samples)
    print(f"\n{title}: loss {loss:.2f}, stopped {stopped:.2f}")
    for prompt, text in samples[::8]:
        print(f"    {prompt[-80:]!r} -> {text!r}")
    return {"loss": loss, "stopped": stopped, "samples": samples[::8]}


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


def main() -> None:
    cfg = parse_flags()
    folder = make_folder(cfg, "sft")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    if cfg.dataset:
        from rlhf_support import data  # Only this flag needs it: `pip install .` in a clone.

        rows, test_rows = data.demonstrations(cfg.dataset, tokenizer, cfg.response_length)
    else:
        rows, test_rows = hold_out(tokenizer, demonstrations())
    random.shuffle(rows)
    # A wrong template or mask trains without complaint, so always look at what the model is given.
    prompt, response = tokenizer.decode(list(rows[0]))
    print(f"The first row. Trained tokens are in [[ ]]:\n{prompt}[[{response}]]")
    policy = load(cfg, cfg.model)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/sft.py"}])
    before = evaluate(cfg, policy, tokenizer, test_rows, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, policy, rows))
    # The library's `generate` stops only at the ids in this config, so we add those we taught.
    listed = torch.tensor(policy.generation_config.eos_token_id or []).flatten().tolist()
    policy.generation_config.eos_token_id = list({*listed, *(row[1][-1] for row in rows)})
    policy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after = evaluate(cfg, policy, tokenizer, test_rows, "After")
    write_log(folder / "eval.jsonl", [{"update": 0} | before, {"update": cfg.num_updates} | after])
    print(f"\nThe trained model is in {folder}")


if __name__ == "__main__":
    # A sample may be any text, so the console escapes what it cannot show.
    sys.__stdout__.reconfigure(errors="backslashreplace")  # type: ignore
    main()
