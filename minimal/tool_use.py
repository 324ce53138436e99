# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""GRPO with a tool, over several turns, in running order and with nothing else.

A small language model cannot multiply 47 by 58. We teach it to ask a calculator, and to read the
reply. The model that we train is the policy, pi. When it writes a call in square brackets, our code
takes over and writes the result. Then the policy goes on:

    prompt    Q: 47*58  A:
    policy                 [47*58]
    tool                           2726,
    policy                               so 2726        and then a new line, which ends it

All that follows the prompt is one episode, and each stretch that the policy writes is a turn. The
score is 1 if the last turn gives the right answer. Nothing rewards calling the tool as such.

The method is group relative policy optimisation (GRPO), which minimal/grpo.py explains at more
length. We sample several episodes for each prompt, and call them a group. An episode's advantage A
is how far it scores above its group's mean. We raise its log-probability in proportion to A. With E
as the average over episodes, that is the policy gradient:

    gradient = E[A * the sum over the policy's tokens of grad log pi(token | all before it)]

With a tool, who wrote a token decides whether it is trained. The tool's tokens were not drawn
from pi, so they have no place in that sum. The policy reads them, and the loss leaves them out.

    1. sample    2. score    3. take log-probabilities    4. estimate advantages    5. optimize

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B episodes    G episodes for a prompt    P prompt tokens    T episode tokens
         V vocabulary
Tags such as [G4] number the details in the blog post "The N Implementation Details of RLHF with
PPO". Their letters are not the shapes. You do not need the post to read this file.

    python minimal/tool_use.py
"""

import json
import operator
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
    """Every field is a flag, and the full grpo.py has the same names. Skip this at first."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output_dir: str | None = None  # where the trained model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 7
    batch_size: int = 16  # B, a multiple of G
    num_generations: int = 4  # G
    max_prompt_length: int = 128  # the most that P can be
    response_length: int = 20  # T, which counts the tool's tokens too
    temperature: float = 1.0

    kl_coef: float = 0.04  # the weight of the KL in the loss

    num_epochs: int = 1  # passes over each batch of samples
    num_mini_batches: int = 1  # optimiser steps in a pass
    learning_rate: float = 2e-5
    clip_low: float = 0.2
    clip_high: float = 0.2
    max_grad_norm: float = 1.0


def train(cfg: Config, policy: Model, reference: Model, tokenizer: Tokenizer) -> list[dict]:
    """Train in place, and return each update's metrics. The reference is a frozen copy."""
    # [P4] Eval mode turns dropout off, and leaves gradients on. We compare two passes over the
    # same tokens to see how far the policy has moved, and would take dropout's noise for a move.
    policy.eval()
    reference.eval()
    optimizer = torch.optim.Adam(policy.parameters(), cfg.learning_rate, fused=True)
    history = []
    problems, _ = task()
    whole_groups = cfg.num_generations > 1 and cfg.batch_size % cfg.num_generations == 0
    assert whole_groups, "--num_generations must be at least 2, and divide --batch_size."
    assert cfg.num_mini_batches <= cfg.batch_size, "Lower --num_mini_batches."

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Sample. Each prompt stands G times in a row, and its episodes are a group. ----
        drawn = random.choices(problems, k=cfg.batch_size // cfg.num_generations)
        prompts = [prompt for prompt, _ in drawn for _ in range(cfg.num_generations)]
        solutions = [solution for _, solution in drawn for _ in range(cfg.num_generations)]
        # `mask` [B, T] is true at the tokens that the policy wrote, so it has gaps:
        #
        #     episode   [  47  *  58  ]  2726  ,  so  2726  end  pad
        #     mask      1  1   1  1   1  0     0  1   1     1    0
        prompt_ids, prompt_mask, responses, mask = sample(cfg, policy, tokenizer, prompts)

        # ---- 2. Score. Each episode gets one number. ----
        scores = score(tokenizer, solutions, responses, mask)

        # ---- 3. Take the log-probabilities of the episodes' tokens. ----
        # "Old" means before this update's steps. Both are [B, T], and stay fixed from here. The
        # models read the tool's tokens like any others: `mask` is not attention's mask.
        with torch.no_grad():
            old_logprobs = forward(cfg, policy, prompt_ids, prompt_mask, responses)
            ref_logprobs = forward(cfg, reference, prompt_ids, prompt_mask, responses)

        # ---- 4. Estimate advantages. ----
        # An episode's advantage is how much better it scored than is usual for its prompt. Every
        # turn shares it. That is how a call gets credit for an answer that comes a turn later.
        advantages = group_advantages(scores.view(-1, cfg.num_generations)).view(-1, 1)  # [B, 1]

        # [P7] Sampling is slow, so one batch can serve for several optimiser steps. An epoch is
        # one pass over its groups in a new order, and each minibatch of that pass makes one step.
        # The defaults make only one step, at which the clip in `policy_loss` does nothing.
        groups = torch.arange(cfg.batch_size).view(-1, cfg.num_generations)
        for _ in range(cfg.num_epochs):
            order = groups[torch.randperm(len(groups))].flatten()
            for rows in order.tensor_split(cfg.num_mini_batches):
                # ---- 5. Optimize. This is the only pass with a gradient. ----
                batch, real = (prompt_ids[rows], prompt_mask[rows], responses[rows]), mask[rows]
                logprobs = forward(cfg, policy, *batch)
                # `policy_loss` and `k3` take exponentials, so we mask their inputs too. The policy
                # may find a tool's token very unlikely, and an overflow times 0 would give NaN.
                new, old = logprobs * real, old_logprobs[rows] * real
                losses = policy_loss(new, old, advantages[rows], cfg.clip_low, cfg.clip_high)
                # The KL divergence, or KL, says how far the policy is from the reference. A
                # penalty for it keeps the policy from losing its English for the sake of the score.
                losses = losses + cfg.kl_coef * k3((logprobs - ref_logprobs[rows]) * real)
                # GRPO averages over an episode's tokens where the formula sums, so that long and
                # short episodes count the same. Only the policy's own tokens are in that average.
                # With the tool's tokens in the loss, we would train the policy to guess what the
                # tool will say whenever an episode went well. With them in the count, a long reply
                # from the tool would make an episode count less.
                loss = ((losses * real).sum(1) / real.sum(1)).mean()
                loss.backward()

                # One odd batch can give a huge gradient, so its norm is limited. 0 means no limit.
                torch.nn.utils.clip_grad_norm_(policy.parameters(), cfg.max_grad_norm or torch.inf)
                optimizer.step()
                optimizer.zero_grad()  # That frees the gradients' memory before the next pass.

        # Watch the score and the KL. The loss says little, since each group's advantages cancel.
        mean_kl = ((old_logprobs - ref_logprobs) * mask).sum(1).mean().item()
        metrics = {"objective/score": scores.mean().item(), "objective/kl": mean_kl}
        history.append({"update": update + 1} | metrics)
        progress.set_postfix(score=f"{scores.mean():.2f}", kl=f"{mean_kl:.2f}", refresh=False)
    return history


@torch.no_grad()
def sample(cfg: Config, policy: Model, tokenizer: Tokenizer, prompts: list) -> tuple[Tensor, ...]:
    """Return the prompts' ids and mask [B, P], their episodes [B, T], and the policy's part."""
    # [G2] Prompts are padded on the left, so that every episode starts in the same column. The
    # mask is 0 at the padding, which hides it from attention.
    padded = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    prompt_ids, prompt_mask = padded.input_ids.to(cfg.device), padded.attention_mask.to(cfg.device)
    # To cut a long prompt would silently change the question, so we refuse it.
    longest = prompt_ids.shape[1]
    assert longest <= cfg.max_prompt_length, f"Raise --max_prompt_length to at least {longest}."

    # Every row gets one token at every step, from the policy or from the tool. So the rows stay
    # level, and one cache of attention's keys and values serves all turns.
    episodes = [Episode() for _ in prompts]
    new_ids, seen, cache = prompt_ids, prompt_mask, None  # `seen` is attention's mask so far.
    for _ in range(cfg.response_length):
        new = positions(seen)[:, -new_ids.shape[1] :]
        inputs = {"attention_mask": seen, "position_ids": new, "cache": cache}
        output = policy(new_ids, **inputs, use_cache=True, logits_to_keep=1)
        # [G4] A plain draw from the softmax, where a temperature below 1 favours likely tokens.
        # The policy gradient is right only if the samples come from pi itself.
        drawn = torch.multinomial((output.logits[:, -1] / cfg.temperature).softmax(-1), 1)
        for episode, token in zip(episodes, drawn[:, 0].tolist(), strict=True):
            advance(policy, tokenizer, episode, token)
        new_ids = torch.tensor([episode.ids[-1:] for episode in episodes], device=cfg.device)
        seen = torch.cat([seen, torch.ones_like(new_ids)], 1)
        cache = output.cache
        if all(episode.done for episode in episodes):
            break
    responses = torch.tensor([episode.ids for episode in episodes], device=cfg.device)
    mask = torch.tensor([episode.by_policy for episode in episodes], device=cfg.device)
    return prompt_ids, prompt_mask, responses, mask


class Episode:
    """One row, while it is being written. `advance` adds to it."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.by_policy: list[bool] = []  # for each id, whether the policy wrote it
        self.turn: list[int] = []  # what the policy has written since the tool last spoke
        self.reply: list[int] = []  # what the tool has yet to write
        self.done = False


def advance(policy: Model, tokenizer: Tokenizer, episode: Episode, drawn: int) -> None:
    """Add one token to an episode: the tool's next, or else the one that the policy has drawn."""
    # While the tool is speaking, the policy's draw is thrown away. After the end it is padding.
    by_policy = not episode.reply and not episode.done
    episode.ids.append(episode.reply.pop(0) if episode.reply else drawn)
    episode.by_policy.append(by_policy)
    # Only the policy's own tokens can end an episode or call the tool.
    if not by_policy:
        return
    episode.turn.append(drawn)
    text = tokenizer.decode(episode.turn)
    # A new line ends the episode, and so does any token with which the model ends its texts.
    if "\n" in text or drawn in end_ids(tokenizer, policy):
        episode.done = True
    elif (reply := tool(text)) is not None:
        # Ids are only ever appended. If we joined the texts and encoded them afresh, they might
        # split into other tokens, and we would train on tokens that the policy never drew.
        episode.reply = tokenizer.encode(reply, add_special_tokens=False)
        # Only a gap in the mask shows where a turn ends, so an empty reply becomes one pad token.
        episode.reply = episode.reply or [tokenizer.pad_token_id]
        episode.turn = []


def end_ids(tokenizer: Tokenizer, policy: Model | None) -> list[int]:
    """Return the tokens with which a model ends its text, or its turn in a chat."""
    # Most end with the end-of-sequence token, EOS. Some chat models, such as Gemma, have another
    # token for the end of a turn, and list it in their generation config.
    listed = None if policy is None else policy.generation_config.eos_token_id  # one, or a list
    return list({tokenizer.eos_token_id, *(listed if type(listed) is list else [listed])} - {None})


def score(tokenizer: Tokenizer, solutions: list, responses: Tensor, mask: Tensor) -> Tensor:
    """Return what `reward` gives each episode [B]. The only text that it sees is the last turn."""
    # The tool's reply holds the right number. If that were graded, the policy would be rewarded for
    # calling the tool, whatever it said afterwards.
    #
    #     mask      1  1  1  0  0  1  1  0  0
    #                              ^     ^
    #                              start end
    ids, last_turns = [], []
    for response, by_policy in zip(responses.tolist(), mask.tolist(), strict=True):
        # The mask has gaps, so its sum is not the place where it ends.
        end = max(t for t, own in enumerate(by_policy) if own) + 1
        start = max((t + 1 for t in range(end) if not by_policy[t]), default=0)
        ids.append(response[:end])
        last_turns.append(tokenizer.decode(response[start:end], skip_special_tokens=True))
    scores = torch.tensor(reward(solutions, last_turns, ids), dtype=torch.float32)
    usable = scores.shape == (len(ids),) and scores.isfinite().all()
    assert usable, "`reward` must return one finite number for each episode."
    return scores.to(responses.device)


def positions(mask: Tensor) -> Tensor:
    """Number each token by the real tokens before it: [0, 0, 1, 1, 1] gives [0, 0, 0, 1, 2]."""
    # [G3] Left to itself the model counts the padding too, so padding would change its output.
    return mask.cumsum(1) - mask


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


# ---- The task. For problems of your own, change `task`. For another tool, change `tool`. ---------


def task() -> tuple[list, list]:
    """Return rows of (prompt, solution): those to train on, and those that are held out."""
    # A group teaches nothing unless some of its episodes beat the others, so the policy must call
    # the tool by itself now and then. For that, the prompt begins with a worked example.
    example = "Q: 64*37\nA: [64*37] 2368, so 2368\n"
    # Each pair comes in one order only, so that 47*58 cannot give away 58*47.
    pairs = [(a, b) for a in range(12, 100) for b in range(12, a) if (a, b) != (64, 37)]
    rows = [(f"{example}Q: {a}*{b}\nA:", str(a * b)) for a, b in pairs]
    held_out = rows[::60]
    return [row for row in rows if row not in held_out], held_out


def tool(turn: str) -> str | None:
    """Return the reply to a turn that has finished a call, or None to let the policy go on."""
    if "]" not in turn:
        return None
    # A model in training writes anything at all. So we never run its text as code, and a bad call
    # gets a short reply, not an exception. The comma shows where the reply ends. Without it,
    # the policy tends to add digits to the result.
    call = re.search(r"\[ *(-?\d+) *([-+*/]) *(-?\d+) *\]", turn)
    if call is None:
        return " bad call,"
    a, sign, b = call.groups()
    if max(len(a), len(b)) > 6:
        return " too big,"
    if sign == "/" and int(b) == 0:
        return " undefined,"
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
    return f" {operations[sign](int(a), int(b)):.12g},"


def reward(solutions: list, last_turns: list[str], episode_ids: list[list[int]]) -> list[float]:
    """Return 1 for each episode whose last turn has the solution as its last number, else 0."""
    # `episode_ids` has all of each episode's tokens, in case your reward needs more than the end.
    pairs = zip(last_turns, solutions, strict=True)
    return [float(last_number(text) == float(solution)) for text, solution in pairs]


def last_number(text: str) -> float | None:
    """Return the last number in a text: "5 + 7 = 12." gives 12, and "8,000" gives 8000."""
    numbers = re.findall(r"-?\d+(?:,\d{3}\b)*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


# ---- Running it ----------------------------------------------------------------------------------


def evaluate(cfg: Config, policy: Model, tokenizer: Tokenizer, title: str) -> dict:
    """Print and return metrics and samples for held-out problems. Always read the samples too."""
    _, held_out = task()
    prompts = [prompt for prompt, _ in held_out]
    _, _, responses, mask = sample(cfg, policy, tokenizer, prompts)
    scores = score(tokenizer, [solution for _, solution in held_out], responses, mask)
    # A gap in the mask, with a token of the policy's after it, is a reply from the tool.
    calls = (~mask[:, :-1] & mask[:, 1:]).any(1).float().mean().item()
    print(f"\n{title}: score {scores.mean():.2f}, calls {calls:.2f}")
    samples = []
    for i in range(0, len(prompts), 10):
        # Each run of equal values in the mask is a turn, and the two writers take turns.
        _, sizes = mask[i, : mask[i].nonzero().max() + 1].unique_consecutive(return_counts=True)
        texts = [tokenizer.decode(ids) for ids in responses[i, : sizes.sum()].split(sizes.tolist())]
        turns = [{"by": ["policy", "environment"][n % 2], "text": t} for n, t in enumerate(texts)]
        samples.append((prompts[i], turns))
        print(f"    {prompts[i][-11:]!r} -> {texts!r}")
    return {"score": scores.mean().item(), "calls": calls, "samples": samples}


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
    cfg = parse_flags()
    folder = make_folder(cfg, "tool_use")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The mask hides it anyway.
    policy = load(cfg, cfg.model)
    reference = load(cfg, cfg.model).requires_grad_(False)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/tool_use.py"}])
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
