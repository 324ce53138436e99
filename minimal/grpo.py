# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""GRPO for a language model, as DeepSeek described it, in running order and with nothing else.

We teach a small chat model to answer sums, without showing it one answer. It writes, a reward
function scores what it wrote, and we make the better responses likelier. Here the reward is a
rule that checks the answer. This file mirrors minimal/ppo.py, but can be read without it.

The model that we train is the policy, pi. A frozen copy of it is the reference, pi_ref. For a
prompt x and a response y that the policy samples, we want a high average score(x, y), and a low
KL divergence, or KL, which says how far the policy is from the reference.

Sampling a token has no gradient, so we cannot simply backpropagate. The average score E[score] is
the sum over y of pi(y | x) * score, and grad pi = pi * grad log pi. So its gradient is an average:

    grad E[score] = E[score * grad log pi(y | x)]

This is the policy gradient: ordinary next-token training on the model's own samples, with each
sample's loss multiplied by its score. To make that multiplier less noisy, PPO trains a second
model, the critic, to say what score to expect. Group relative policy optimisation (GRPO, arXiv
2402.03300) has no critic. It answers each prompt several times, and compares each response with the
rest of its group. An update is one batch of samples and the steps taken on it. It has five stages:

    1. sample    2. score    3. take log-probabilities    4. estimate advantages    5. optimize

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B responses    G responses to a prompt    P prompt tokens    T response tokens
         V vocabulary
Tags such as [G4] number the details in the blog post "The N Implementation Details of RLHF with
PPO". Their letters are not the shapes. You do not need the post to read this file.

    python minimal/grpo.py
    python minimal/grpo.py --kl_coef 0   # the same, with one detail changed
    python minimal/grpo.py --dataset mine.csv   # with `prompt`, and a number as `solution`

Only --dataset needs the project to be installed. docs/usage.md lists the layouts that it reads.
"""

import json
import random
import re
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import torch
import transformers
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel as Model, PreTrainedTokenizerBase as Tokenizer


@dataclass
class Config:
    """Every field is a flag, and the full script has the same names. Skip this at first."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str | None = None  # where the trained model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 28
    batch_size: int = 12  # B, a multiple of G
    num_generations: int = 4  # G
    max_prompt_length: int = 64  # the most that P can be
    response_length: int = 14  # T
    temperature: float = 1.0

    kl_coef: float = 0.04  # the weight of the KL in the loss

    num_epochs: int = 1  # passes over each batch of samples
    num_mini_batches: int = 1  # optimiser steps in a pass
    learning_rate: float = 1.2e-5
    clip_low: float = 0.2
    clip_high: float = 0.2  # separate, since DAPO, a later variant, raises it
    max_grad_norm: float = 1.0

    dataset: str | None = None  # a file or a hub name, in place of the built-in sums


def train(cfg: Config, policy: Model, reference: Model, tokenizer: Tokenizer) -> list[dict]:
    """Train the policy in place, and return each update's metrics."""
    # [P4] Eval mode turns dropout off, and leaves gradients on. We compare two passes over the
    # same tokens to see how far the policy has moved, and would take dropout's noise for a move.
    policy.eval()
    reference.eval()
    optimizer = torch.optim.Adam(policy.parameters(), cfg.learning_rate, fused=True)
    history = []
    whole_groups = cfg.num_generations > 1 and cfg.batch_size % cfg.num_generations == 0
    assert whole_groups, "--num_generations must be at least 2, and divide --batch_size."
    assert cfg.num_mini_batches <= cfg.batch_size, "Lower --num_mini_batches."

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Sample. A batch of responses from the current policy is called a rollout. ----
        # Each prompt stands G times in a row. The G responses to it are called a group.
        prompts = random.choices(PROMPTS, k=cfg.batch_size // cfg.num_generations)
        prompts = [prompt for prompt in prompts for _ in range(cfg.num_generations)]
        prompt_ids, prompt_mask, responses = sample(cfg, policy, tokenizer, prompts)
        # `mask` [B, T] is true at the tokens that we train on: up to and including the stop token,
        # with which the model ends its turn. That token is how the policy learns when to stop.
        mask, _ = find_stops(tokenizer, responses, policy)

        # ---- 2. Score. Each response gets one number. ----
        scores = score(tokenizer, prompts, responses, mask)

        # ---- 3. Take the log-probabilities of the sampled tokens. ----
        # "Old" means before this update's steps. Both are [B, T], and stay fixed from here.
        with torch.no_grad():
            old_logprobs = forward(cfg, policy, prompt_ids, prompt_mask, responses)
            ref_logprobs = forward(cfg, reference, prompt_ids, prompt_mask, responses)

        # ---- 4. Estimate advantages. ----
        # A response's advantage is how much better it scored than is usual for its prompt. It
        # replaces the score in the policy gradient, for all the response's tokens.
        advantages = group_advantages(scores.view(-1, cfg.num_generations)).view(-1, 1)  # [B, 1]

        # [P7] Sampling is slow, so one rollout can serve for several optimiser steps. An epoch is
        # one pass over its groups in a new order, and each minibatch of that pass makes one step.
        # The defaults make only one step, at which the clip in `policy_loss` does nothing.
        groups = torch.arange(cfg.batch_size).view(-1, cfg.num_generations)
        for _ in range(cfg.num_epochs):
            order = groups[torch.randperm(len(groups))].flatten()
            for rows in order.tensor_split(cfg.num_mini_batches):
                # ---- 5. Optimize. This is the only pass with a gradient. ----
                batch, real = (prompt_ids[rows], prompt_mask[rows], responses[rows]), mask[rows]
                logprobs = forward(cfg, policy, *batch)
                clip = cfg.clip_low, cfg.clip_high
                losses = policy_loss(logprobs, old_logprobs[rows], advantages[rows], *clip)
                # The KL penalty keeps the policy close to the reference, so that it does not lose
                # its English for the sake of the score. PPO takes it from the reward. GRPO adds it
                # to the loss, where it has a gradient of its own. Masking first keeps k3's
                # exponential from overflowing at the unused tokens.
                losses = losses + cfg.kl_coef * k3((logprobs - ref_logprobs[rows]) * real)
                # Average over each response's tokens, and then over the responses. Every response
                # counts the same, so a token of a long one counts less.
                loss = ((losses * real).sum(1) / real.sum(1)).mean()
                loss.backward()

                # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
                torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.max_grad_norm or torch.inf)
                optimizer.step()
                optimizer.zero_grad()  # That frees the gradients' memory before the next pass.

        # A response's log-probability is the sum of its tokens', and the KL is the average of
        # log pi - log pi_ref over the policy's own responses.
        mean_kl = ((old_logprobs - ref_logprobs) * mask).sum(1).mean().item()
        # Watch the score and the KL. The loss says little: at a rollout's first step every ratio
        # is 1 and each group's advantages cancel, so it is near 0 although its gradient is not.
        metrics = {"objective/score": scores.mean().item(), "objective/kl": mean_kl}
        history.append({"update": update + 1} | metrics)
        progress.set_postfix(score=f"{scores.mean():.2f}", kl=f"{mean_kl:.2f}", refresh=False)
    return history


@torch.no_grad()
def sample(cfg: Config, policy: Model, tokenizer: Tokenizer, prompts: list) -> tuple[Tensor, ...]:
    """Return the prompts' ids [B, P], their mask [B, P], and a sampled response to each [B, T]."""
    encoded = {"input_ids": [encode_prompt(tokenizer, prompt) for prompt in prompts]}
    # [G2] Prompts are padded on the left, so that every response starts in the same column. The
    # mask is 0 at the padding, which hides it from attention.
    padded = tokenizer.pad(encoded, padding_side="left", return_tensors="pt").to(cfg.device)
    prompt_ids, prompt_mask = padded["input_ids"], padded["attention_mask"]
    # To cut a long prompt would silently change the question, so we refuse it.
    longest = prompt_ids.shape[1]
    assert longest <= cfg.max_prompt_length, f"Raise --max_prompt_length to at least {longest}."

    # The cache keeps attention's keys and values, so after the prompt we feed one token at a time.
    # Here `mask` is attention's mask over all tokens so far, and `new` the positions of `new_ids`.
    new_ids, mask, cache = prompt_ids, prompt_mask, None
    responses = prompt_ids[:, :0]  # [B, 0]
    for _ in range(cfg.response_length):
        new = positions(mask)[:, -new_ids.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": new, "cache": cache}
        output = policy(new_ids, **inputs, use_cache=True, logits_to_keep=1)
        # [G4] A plain draw from the softmax, where a temperature below 1 favours likely tokens.
        # The loss assumes that the samples are on-policy: drawn from pi itself. The library's
        # `generate` could add a top-k or a repetition penalty, so we do not use it.
        new_ids = torch.multinomial((output.logits[:, -1] / cfg.temperature).softmax(-1), 1)
        responses = torch.cat([responses, new_ids], 1)
        mask = torch.cat([mask, torch.ones_like(new_ids)], 1)
        cache = output.cache
        # A row that has stopped goes on until all have. Its extra tokens are never used.
        if find_stops(tokenizer, responses, policy)[1].all():
            break
    return prompt_ids, prompt_mask, responses


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Return a prompt's ids. One from --dataset brings them with it."""
    # A chat model expects its template: the markers that say whose turn it is. A base model has
    # none, and simply continues the text.
    if hasattr(prompt, "ids") or not tokenizer.chat_template:
        return getattr(prompt, "ids", None) or tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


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


def score(tokenizer: Tokenizer, prompts: list, responses: Tensor, kept: Tensor) -> Tensor:
    """Turn the kept tokens of each response into text, and return what `reward` gives it [B]."""
    ids = [response[keep].tolist() for response, keep in zip(responses, kept, strict=True)]
    texts = tokenizer.decode(ids, skip_special_tokens=True)
    scores = torch.tensor(reward(prompts, texts, ids), dtype=torch.float32, device=responses.device)
    usable = scores.shape == (len(ids),) and scores.isfinite().all()
    assert usable, "`reward` must return one finite number for each response."
    return scores


def forward(
    cfg: Config, model: Model, prompt_ids: Tensor, prompt_mask: Tensor, responses: Tensor
) -> Tensor:
    """Return each response token's log-probability [B, T]."""
    ids = torch.cat([prompt_ids, responses], 1)
    mask = torch.cat([prompt_mask, torch.ones_like(responses)], 1)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}
    # Logits take most of the memory, so we ask only for those of the last T + 1 positions.
    output = model(**inputs, logits_to_keep=responses.shape[1] + 1, use_cache=False)
    # The output at a position predicts the next token, so all that we read about a token comes
    # from the position before it.
    #
    #     input      x0  x1  x2  y0  y1  y2
    #     we keep            y0  y1  y2      the predictions of the response's tokens
    before = slice(-responses.shape[1] - 1, -1)
    logits = output.logits[:, before]  # [B, T, V]
    # [P1] We sampled at a temperature, so pi is the model at that temperature. Without this
    # division, the gradient and the KL would describe a policy that wrote none of the samples.
    logits = logits / cfg.temperature
    return logits.log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)


def group_advantages(scores: Tensor) -> Tensor:
    """Compare each score with the others in its group. Both shapes are [B / G, G]."""
    # What we subtract is called a baseline. Probabilities sum to 1, so
    #
    #     E[grad log pi] = the sum of grad pi = grad 1 = 0
    #
    # A baseline that depends only on the prompt thus leaves the average gradient alone, and lowers
    # its variance. GRPO uses the group's mean. That includes the response's own score, which merely
    # shrinks the gradient by (G - 1) / G. A group whose scores are all equal teaches nothing: the
    # policy learns only from prompts that it gets right some of the time.
    centred = scores - scores.mean(1, keepdim=True)
    # Dividing by the standard deviation makes the reward's units irrelevant. The 1e-4 keeps a
    # group of equal scores from being divided by 0. PyTorch's `std` divides by G - 1.
    return centred / (scores.std(1, keepdim=True) + 1e-4)


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """Return the clipped loss of proximal policy optimisation (PPO), for each token [B, T]."""
    # After one step, the samples come from a policy that we no longer have. The importance ratio
    # pi / pi_old partly corrects for that: a token that is now twice as likely would be drawn twice
    # as often, so it counts twice. At the first step the ratio is 1 and its gradient is
    # grad log pi, so `plain` gives the policy gradient.
    ratio = (logprobs - old_logprobs).exp()
    plain = -advantages * ratio
    # Step after step, `plain` would move a token without limit, on the evidence of one sample.
    # `clipped` has no gradient once the ratio is outside its range. We take the larger loss:
    #
    #                          ratio below the range     ratio above the range
    #     positive advantage   made likelier             left alone
    #     negative advantage   left alone                made rarer
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(plain, clipped)


def k3(log_ratio: Tensor) -> Tensor:
    """Estimate the KL at each sampled token, from log pi - log pi_ref."""
    # The log-ratio itself averages to the KL. But as a loss its gradient is just grad log pi, which
    # averages to 0 and holds nothing back. The estimator known as k3 adds pi_ref / pi - 1. That
    # averages to 0, as both distributions sum to 1. The total is never negative, and is least where
    # the models agree, so its gradient pulls them together.
    return log_ratio + torch.exp(-log_ratio) - 1


# ---- The task. For a task of your own, change SOLUTIONS, and `reward` if need be. ----------------

# Every sum of two numbers under 30. Each pair comes in one order only, so that 5 + 3 cannot give
# away 3 + 5, and `% 2` varies which number is first. One in seven is never trained on.
SUMS = [(a, b) if (a + b) % 2 else (b, a) for a in range(30) for b in range(a + 1)]
SOLUTIONS = {f"What is {a} + {b}?": str(a + b) for a, b in SUMS}  # The policy never sees these.
TEST_PROMPTS: list = list(SOLUTIONS)[3::7]
PROMPTS: list = [prompt for prompt in SOLUTIONS if prompt not in TEST_PROMPTS]


def reward(prompts: list, completions: list[str], completion_ids: list[list[int]]) -> list[float]:
    """Return the score of each response, which is given as text and as ids."""
    # By custom this is called a reward function, though the KL penalty is not yet in its number.
    # It can be any Python code, since no gradient passes through it.
    # 1 if the response's last number is the solution, and otherwise 0. The policy learns whatever
    # is really rewarded: if any number in the response could match, it would learn to list numbers.
    solutions = [float(SOLUTIONS[prompt]) for prompt in prompts]
    return [float(last_number(text) == x) for text, x in zip(completions, solutions, strict=True)]


def last_number(text: str) -> float | None:
    """Return the last number in a text: "5 + 7 = 12." gives 12, and "8,000" gives 8000."""
    numbers = re.findall(r"-?\d+(?:,\d{3}\b)*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


# ---- Running it ----------------------------------------------------------------------------------


def evaluate(cfg: Config, policy: Model, tokenizer: Tokenizer, title: str) -> dict:
    """Print and return metrics and samples for the test prompts. Always read the samples too."""
    _, _, responses = sample(cfg, policy, tokenizer, TEST_PROMPTS)
    kept, stopped = find_stops(tokenizer, responses, policy)
    mean = score(tokenizer, TEST_PROMPTS, responses, kept).mean().item()
    print(f"\n{title}: score {mean:.2f}, truncated {int((~stopped).sum())} of {len(stopped)}")
    samples = [(x, tokenizer.decode(responses[i, kept[i]])) for i, x in enumerate(TEST_PROMPTS[:6])]
    for prompt, text in samples:
        print(f"    {prompt[-80:]!r} -> {text!r}")
    return {"score": mean, "samples": samples}


ABOVE_ZERO = "batch_size response_length temperature num_epochs num_mini_batches".split()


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
    # Your own questions need more room than our sums. A flag that you give still wins.
    own_task = {"max_prompt_length": 10**6, "response_length": 128} if parse_flags().dataset else {}
    cfg = parse_flags(**own_task)
    folder = make_folder(cfg, "grpo")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The mask hides it anyway.
    if cfg.dataset:
        from rlhf_support import data  # Only this flag needs it: `pip install .` in a clone.

        PROMPTS[:], TEST_PROMPTS[:] = data.problems(cfg.dataset, tokenizer, cfg.response_length)
        SOLUTIONS.update({prompt: prompt.solution for prompt in PROMPTS + TEST_PROMPTS})
    policy = load(cfg, cfg.model)
    reference = load(cfg, cfg.model).requires_grad_(False)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/grpo.py"}])
    before = evaluate(cfg, policy, tokenizer, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, policy, reference, tokenizer))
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
