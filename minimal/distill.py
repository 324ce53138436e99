# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""On-policy distillation (arXiv 2306.13649), in running order and with nothing else.

We teach a small chat model to answer sums, as minimal/grpo.py does, but with no reward. The model
that we train is the policy, pi, here also called the student. It writes a response. A frozen model,
the teacher, reads that response, and says at every position what it would have written next. The
loss is the KL divergence, or KL, between their two distributions over the whole vocabulary:

    KL(student || teacher) = sum over tokens v of pi(v) * (log pi(v) - log teacher(v))

A reward gives one number for a whole response, and leaves the policy to find out which token earned
it. The teacher corrects every token, and says what would have been better. That is meant to save
samples, though our task is too easy to show it. And the student learns to be like the teacher,
mistakes included.

"On-policy" means that the samples are the student's own. Trained on the teacher's texts, it would
never see its own mistakes, and would not learn how to go on after one.

A teacher is usually a larger model. Ours is the same model with a hint: it is shown two worked sums
that the student never sees. They teach it no arithmetic, but they make it answer at once, where the
student chatters until it runs out of tokens. An update has three stages:

    1. sample    2. ask the teacher    3. optimize

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B responses    P prompt tokens    T response tokens    V vocabulary
Tags such as [G4] number the details in the blog post "The N Implementation Details of RLHF with
PPO". Their letters are not the shapes. You do not need the post to read this file.

    python minimal/distill.py
    python minimal/distill.py --kl_direction forward   # the same, with the KL the other way round
"""

import json
import random
import re
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

import torch
import transformers
from torch import Tensor, optim
from tqdm import tqdm
from transformers import PreTrainedModel as Model, PreTrainedTokenizerBase as Tokenizer


@dataclass
class Config:
    """Every field is a flag. Skip this at first."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    teacher: str | None = None  # a model with the same vocabulary; if unset, a copy of --model
    output_dir: str | None = None  # where the trained model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 12
    batch_size: int = 8  # B
    max_prompt_length: int = 128  # the most that P can be, for the teacher too
    response_length: int = 14  # T
    temperature: float = 1.0

    kl_direction: Literal["reverse", "forward"] = "reverse"  # see `divergence`
    learning_rate: float = 2e-5
    adam_eps: float = 1e-8
    max_grad_norm: float = 1.0


def train(cfg: Config, policy: Model, teacher: Model, tokenizer: Tokenizer) -> list[dict]:
    """Train the policy in place, and return each update's loss."""
    # Eval mode turns dropout off, and leaves gradients on. With dropout, even two copies of one
    # model would disagree.
    policy.eval()
    teacher.eval()
    optimizer = optim.Adam(policy.parameters(), cfg.learning_rate, eps=cfg.adam_eps, fused=True)
    history = []
    hint, train_prompts, _ = task()

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Sample. The student answers alone, and is not shown the hint. ----
        prompts = random.choices(train_prompts, k=cfg.batch_size)
        prompt_ids, prompt_mask, responses = sample(cfg, policy, tokenizer, prompts)
        # `mask` [B, T] is true at the tokens that we train on: up to and including the stop token,
        # with which the model ends its turn. That token is how the policy learns when to stop.
        mask, _ = find_stops(tokenizer, responses, policy)

        # ---- 2. Ask the teacher. ----
        # It reads the hint, the prompt and then the student's response. It writes nothing, so one
        # pass is enough. Its prompts are longer, but the response's columns line up.
        chats = [[*hint, {"role": "user", "content": prompt}] for prompt in prompts]
        teacher_ids, teacher_mask = encode(cfg, tokenizer, chats)
        with torch.no_grad():
            targets = predict(cfg, teacher, teacher_ids, teacher_mask, responses)  # [B, T, V]

        # ---- 3. Optimize. ----
        # We know both whole distributions, so the KL at each position is exact, and we can simply
        # backpropagate through it. A reward would only let us estimate a gradient. We treat the
        # sampled tokens as fixed, and take one step on them, so they are never out of date.
        logprobs = predict(cfg, policy, prompt_ids, prompt_mask, responses)  # [B, T, V]
        loss = divergence(logprobs, targets, cfg.kl_direction)[mask].mean()
        optimizer.zero_grad()
        loss.backward()
        # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
        torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.max_grad_norm or torch.inf)
        optimizer.step()
        # The loss is worth watching: at 0 the two models agree.
        history.append({"update": update + 1, "loss": loss.item()})
        progress.set_postfix(kl=f"{loss.item():.2f}", refresh=False)
    return history


def divergence(student: Tensor, teacher: Tensor, direction: str) -> Tensor:
    """Return the KL at each position [B, T], given two sets of log-probabilities [B, T, V]."""
    # The KL is not symmetric, and its direction matters when the student cannot copy the teacher.
    # The reverse KL, KL(student || teacher), weighs each token by the student's probability. It
    # is large if the student says what the teacher would not, and small if it merely leaves out
    # some of what the teacher might say. So the student settles on a few answers that the teacher
    # likes, which is called mode-seeking. That suits a task where one good answer is enough.
    if direction == "reverse":
        return (student.exp() * (student - teacher)).sum(-1)
    # The forward KL, KL(teacher || student), weighs by the teacher's. It is large if the student
    # leaves out anything that the teacher might say. So the student spreads itself over all of
    # that, even at the cost of saying things in between, which is called mass-covering.
    return (teacher.exp() * (teacher - student)).sum(-1)


def predict(
    cfg: Config, model: Model, prompt_ids: Tensor, prompt_mask: Tensor, responses: Tensor
) -> Tensor:
    """Return the log-probability of every token that could stand at each position [B, T, V]."""
    ids = torch.cat([prompt_ids, responses], 1)
    mask = torch.cat([prompt_mask, torch.ones_like(responses)], 1)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}
    # Logits take most of the memory, so we ask only for those of the last T + 1 positions.
    logits = model(**inputs, logits_to_keep=responses.shape[1] + 1, use_cache=False).logits
    # The output at a position predicts the next token, so we start at the prompt's last position.
    #
    #     input      x0  x1  x2  y0  y1  y2
    #     we keep            y0  y1  y2      the predictions of the response's tokens
    #
    # [P1] We sampled at a temperature, so we compare the models at that temperature.
    return (logits[:, -responses.shape[1] - 1 : -1] / cfg.temperature).log_softmax(-1)


@torch.no_grad()
def sample(cfg: Config, policy: Model, tokenizer: Tokenizer, prompts: list) -> tuple[Tensor, ...]:
    """Return the prompts' ids [B, P], their mask [B, P], and a sampled response to each [B, T]."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    prompt_ids, prompt_mask = encode(cfg, tokenizer, chats)

    # The cache keeps attention's keys and values, so after the prompt we feed one token at a time.
    # Here `mask` is attention's mask over all tokens so far, and `new` the positions of `new_ids`.
    new_ids, mask, cache = prompt_ids, prompt_mask, None
    responses = prompt_ids[:, :0]  # [B, 0]
    for _ in range(cfg.response_length):
        new = positions(mask)[:, -new_ids.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": new, "cache": cache}
        output = policy(new_ids, **inputs, use_cache=True, logits_to_keep=1)
        # [G4] A plain draw from the softmax, where a temperature below 1 favours likely tokens.
        # The loss would be right on any text, but we want it on what the student really writes.
        # The library's `generate` could add a top-k or a repetition penalty, so we do not use it.
        new_ids = torch.multinomial((output.logits[:, -1] / cfg.temperature).softmax(-1), 1)
        responses = torch.cat([responses, new_ids], 1)
        mask = torch.cat([mask, torch.ones_like(new_ids)], 1)
        cache = output.cache
        # A row that has stopped goes on until all have. Its extra tokens are never used.
        if find_stops(tokenizer, responses, policy)[1].all():
            break
    return prompt_ids, prompt_mask, responses


def encode(cfg: Config, tokenizer: Tokenizer, chats: list) -> tuple[Tensor, Tensor]:
    """Return the ids [B, P] of some lists of messages, and their mask [B, P]."""
    # A chat model expects its template: the markers that say whose turn it is. A base model has
    # none, and simply continues the text.
    if tokenizer.chat_template:
        encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    else:
        encoded = tokenizer(["\n".join(message["content"] for message in chat) for chat in chats])
    # [G2] Prompts are padded on the left, so that every response starts in the same column. The
    # mask is 0 at the padding, which hides it from attention.
    padded = tokenizer.pad(encoded, padding_side="left", return_tensors="pt").to(cfg.device)
    prompt_ids, prompt_mask = padded["input_ids"], padded["attention_mask"]
    # To cut a long prompt would silently change the question, so we refuse it.
    longest = prompt_ids.shape[1]
    assert longest <= cfg.max_prompt_length, f"Raise --max_prompt_length to at least {longest}."
    return prompt_ids, prompt_mask


def positions(mask: Tensor) -> Tensor:
    """Number each token by the real tokens before it: [0, 0, 1, 1, 1] gives [0, 0, 0, 1, 2]."""
    # [G3] Left to itself the model counts the padding too, so padding would change its output.
    return mask.cumsum(1) - mask


def find_stops(tokenizer: Tokenizer, responses: Tensor, policy: Model | None = None) -> tuple:
    """Mark each response through its first stop token [B, T], and say if it has one [B]."""
    is_stop = torch.isin(responses, responses.new_tensor(end_ids(tokenizer, policy)))
    # Count the stops before each token: stops [0, 1, 0, 1] give [0, 0, 1, 1], so two are kept.
    stops_before = is_stop.cumsum(1) - is_stop.long()
    return stops_before == 0, is_stop.any(1)


def end_ids(tokenizer: Tokenizer, policy: Model | None) -> list[int]:
    """Return the tokens with which a model ends its text, or its turn in a chat."""
    # Most end with the end-of-sequence token, EOS. Some chat models, such as Gemma, have another
    # token for the end of a turn, and list it in their generation config.
    listed = None if policy is None else policy.generation_config.eos_token_id  # one, or a list
    return list({tokenizer.eos_token_id, *(listed if type(listed) is list else [listed])} - {None})


# ---- The task. For a task of your own, change `task`. --------------------------------------------


def task() -> tuple[list[dict], list[str], dict[str, str]]:
    """Return the teacher's hint, the prompts to train on, and test prompts with their solutions."""
    # The hint is the start of a chat. For a --teacher that knows more, leave it empty.
    hint = []
    for question, answer in ("31 + 4", 35), ("12 + 45", 57):
        hint.append({"role": "user", "content": f"What is {question}?"})
        hint.append({"role": "assistant", "content": f"{question} = {answer}"})
    # The sums of minimal/grpo.py: two numbers under 30, in one order only, and `% 2` varies which
    # is first. One in seven is held out. Training checks no answer, so the rest need no solutions.
    sums = [(a, b) if (a + b) % 2 else (b, a) for a in range(30) for b in range(a + 1)]
    tests = {f"What is {a} + {b}?": str(a + b) for a, b in sums[3::7]}
    prompts = [f"What is {a} + {b}?" for a, b in sums]
    return hint, [prompt for prompt in prompts if prompt not in tests], tests


def last_number(text: str) -> float | None:
    """Return the last number in a text: "5 + 7 = 12." gives 12, and "8,000" gives 8000."""
    numbers = re.findall(r"-?\d+(?:,\d{3}\b)*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


# ---- Running it ----------------------------------------------------------------------------------


def evaluate(cfg: Config, policy: Model, tokenizer: Tokenizer, title: str) -> dict:
    """Print and return metrics and samples for the test prompts. Always read the samples too."""
    _, _, tests = task()
    _, _, responses = sample(cfg, policy, tokenizer, list(tests))
    kept, _ = find_stops(tokenizer, responses, policy)
    texts = [tokenizer.decode(ids[keep]) for ids, keep in zip(responses, kept, strict=True)]
    # A response scores 1 if its last number is the solution, and otherwise 0.
    right = [last_number(text) == float(tests[x]) for x, text in zip(tests, texts, strict=True)]
    print(f"\n{title}: score {sum(right) / len(right):.2f}")
    samples = list(zip(tests, texts[:6], strict=False))
    for prompt, text in samples:
        print(f"    {prompt!r} -> {text!r}")
    return {"score": sum(right) / len(right), "samples": samples}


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
    teacher_name = cfg.teacher or cfg.model
    folder = make_folder(cfg, "distill")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The mask hides it anyway.
    policy = load(cfg, cfg.model)
    teacher = load(cfg, teacher_name)
    # The two models are compared id by id, so an id must mean the same token to both.
    theirs = transformers.AutoTokenizer.from_pretrained(teacher_name)
    assert theirs.get_vocab() == tokenizer.get_vocab(), "--teacher needs the vocabulary of --model."
    ends = set(end_ids(theirs, teacher))
    assert ends <= set(end_ids(tokenizer, policy)), (
        f"--teacher stops at ids {ends}, as --model must."
    )
    # An output layer often has spare rows, which stand for no token. We cut a teacher's extra ones.
    width = len(policy.get_output_embeddings().weight)
    assert width <= teacher.config.vocab_size, f"--model has {width} logits; --teacher has fewer."
    teacher.resize_token_embeddings(width)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/distill.py"}])
    before = evaluate(cfg, policy, tokenizer, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, policy, teacher, tokenizer))
    # The library's `generate` stops only at the ids in this config, so we make sure of ours.
    policy.generation_config.eos_token_id = end_ids(tokenizer, policy)
    policy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after = evaluate(cfg, policy, tokenizer, "After")
    write_log(folder / "eval.jsonl", [{"update": 0} | before, {"update": cfg.num_updates} | after])
    print(f"\nThe trained model is in {folder}")


if __name__ == "__main__":
    # A sample may be any text, so the console escapes what it cannot show.
    sys.__stdout__.reconfigure(errors="backslashreplace")  # type: ignore
    main()
