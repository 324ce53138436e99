# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.6,<3", "transformers>=5.27,<6", "tqdm>=4.66"]
# ///
"""PPO for a language model, as OpenAI ran it in 2019, in running order and with nothing else.

We teach a small GPT-2 to continue any text cheerfully, without showing it one cheerful example.
It writes, a reward function scores what it wrote, and we make the better responses likelier.
When the reward is a model of people's preferences, this is called reinforcement learning from
human feedback (RLHF). Here a sentiment classifier takes the place of that model, unless
--reward_funcs names one. The steps before this are minimal/sft.py and minimal/reward_model.py.

The model that we train is the policy, pi. A frozen copy of it is the reference, pi_ref. For a
prompt x and a response y that the policy samples, we want to maximise the average of

    score(x, y)  -  kl_coef * (log pi(y | x) - log pi_ref(y | x))

Averaged over the samples, log pi - log pi_ref is the KL divergence, or KL: how far the policy is
from the reference. We call the classifier's number the score, and this whole line the reward.

Sampling a token has no gradient, so we cannot simply backpropagate. The average reward E[reward] is
the sum over y of pi(y | x) * reward, and grad pi = pi * grad log pi. So its gradient is an average:

    grad E[reward] = E[reward * grad log pi(y | x)]

This is the policy gradient: ordinary next-token training on the model's own samples, with each
sample's loss multiplied by its reward. Proximal policy optimisation (PPO) adds two things. A critic
lowers that gradient's variance, and a clip limits how far several steps on one batch move a token.
An update is one batch of samples and the steps that are taken on it. It has five stages:

    1. sample    2. score    3. reward each token    4. estimate advantages    5. optimize

Start reading at `train`, and look at each helper below it when `train` calls it. The script is for
causal transformers, such as GPT-2 and Llama, and not for recurrent models such as Mamba.

Shapes:  B responses    P prompt tokens    T response tokens    V vocabulary    D hidden size
Tags such as [P9] and [Adam] name details in the blog post "The N Implementation Details of RLHF
with PPO". Their letters are not the shapes. You do not need the post to read this file.

    python minimal/ppo.py
    python minimal/ppo.py --generate_past_stop false   # the same, with one detail changed
    python minimal/ppo.py --dataset mine.jsonl --reward_funcs runs/rm   # with a `prompt` column

Only --dataset needs the project to be installed. docs/usage.md lists the layouts that it reads.
"""

import functools
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel as Model, PreTrainedTokenizerBase as Tokenizer


@dataclass
class Config:
    """Every field is a flag, and the full script has the same names. Skip this at first."""

    model: str = "distilbert/distilgpt2"
    output_dir: str | None = None  # where the trained model goes; if unset, under runs/
    device: str = "cpu"  # on the command line, a GPU if there is one
    seed: int = 1

    num_updates: int = 40
    batch_size: int = 32  # B
    max_prompt_length: int = 16  # OpenAI's P; see `position_ids`. We never cut a prompt
    response_length: int = 12  # T
    temperature: float = 0.7
    stop_token_id: int | None = None  # the token that ends a response, in place of `stop_token`
    stop_after: int | None = None  # earlier stops do not count; if unset, 3 for "." and else 0

    kl_coef: float = 0.15  # the KL coefficient at the first update
    kl_target: float = 6.0  # it adapts to reach this KL; 0 keeps it fixed
    kl_horizon: int = 10_000  # the larger, the more slowly it adapts
    gamma: float = 1.0  # the discount: below 1, later rewards count less; see `gae`
    lam: float = 0.95  # lambda: the lower, the more we rely on the critic; see `gae`

    num_epochs: int = 1  # passes over each batch of samples; OpenAI made 4
    num_mini_batches: int = 2  # optimiser steps in a pass
    learning_rate: float = 1e-4
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1  # the weight of the critic's loss

    # The blog's details. Each default is what OpenAI did. Change one and see what happens.
    generate_past_stop: bool = True  # [G4]
    temperature_in_logprobs: bool = True  # [P1]
    normalize_scores: bool = True  # [R3]
    whiten_rewards: bool = True  # [P9]
    adam: Literal["tensorflow", "pytorch"] = "tensorflow"  # [Adam]

    # A folder from minimal/reward_model.py, whose model then scores in place of `reward`.
    reward_funcs: str | None = None
    dataset: str | None = None  # a file or a hub name, in place of the built-in prompts

    # More of the blog's details.
    position_ids: bool = True  # [G3]
    dropout: bool = False  # [P4]
    zero_value_head: bool = True  # [P2]
    anneal_lr: bool = True  # [G5]
    whiten_advantages: bool = True  # [P9]
    whiten_ddof: Literal[0, 1] = 0  # [P9]
    stop_token: str = "."  # [P5] `eos`, `none`, or text that is one token
    score_past_stop: bool = False  # [P5]
    train_past_stop: bool = True  # [P5]
    missing_stop: Literal["replace", "subtract", "ignore"] = "replace"  # [P5]

    def __post_init__(self) -> None:
        assert self.num_mini_batches <= self.batch_size, "Lower --num_mini_batches."
        if self.stop_after is None:
            # An early full stop is often an abbreviation, as in "Mr.". Other stops always count.
            self.stop_after = 3 if self.stop_token == "." and self.stop_token_id is None else 0


def train(
    cfg: Config, policy: Model, reference: Model, tokenizer: Tokenizer, train_prompts: Sequence = ()
) -> list[dict]:
    """Train the policy in place, and return each update's metrics."""
    train_prompts = train_prompts or PROMPTS
    # [P4] Eval mode turns dropout off, and leaves gradients on. PPO compares two passes over the
    # same tokens to see how far the policy has moved, and would take dropout's noise for a move.
    policy.train(cfg.dropout)
    reference.eval()
    # The critic predicts how much reward is still to come, part-way through a response. Its
    # prediction is called the value. It is one linear layer on the policy's last hidden state.
    critic = nn.Linear(policy.config.hidden_size, 1, device=cfg.device)
    # [P2] It starts at zero. Random values would be noise that the first updates would chase.
    if cfg.zero_value_head:
        nn.init.zeros_(critic.weight)
        nn.init.zeros_(critic.bias)
    # One optimiser trains both. `fused` only makes it faster.
    weights = [*policy.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, cfg.learning_rate, eps=1e-5, fused=True)
    kl_coef = cfg.kl_coef
    history = []

    # [R3] The score's units are arbitrary, but it is weighed against kl_coef. So we measure the
    # mean and standard deviation of the untrained policy's scores once, and standardise every
    # later score with them. If the scores differ only by rounding, we divide by 1.
    # Any constant that a reward model adds to its scores cancels here.
    mean, std = 0.0, 1.0
    if cfg.normalize_scores:
        prompts = random.choices(train_prompts, k=128)
        _, _, responses = sample(cfg, policy, tokenizer, prompts)
        # As OpenAI did, we score all that was generated, although training cuts it at the stop.
        generated = find_stops(cfg, tokenizer, responses, policy)[0] | cfg.generate_past_stop
        scores = score(tokenizer, prompts, responses, generated, cfg.reward_funcs)
        mean, std = scores.mean().item(), scores.std(correction=0).item()
        std = std if std > 1e-6 * abs(mean) else 1.0

    for update in (progress := tqdm(range(cfg.num_updates), unit="update")):
        # ---- 1. Sample. A batch of responses from the current policy is called a rollout. ----
        prompts = random.choices(train_prompts, k=cfg.batch_size)
        prompt_ids, prompt_mask, responses = sample(cfg, policy, tokenizer, prompts)
        # A response ends with its stop token, which by default is the full stop. `kept` [B, T] is
        # true up to and including that token, and `stopped` [B] says whether there was one.
        kept, stopped = find_stops(cfg, tokenizer, responses, policy)
        # [G4] OpenAI always generated T tokens. Newer trainers end each response at its stop.
        generated = torch.ones_like(kept) if cfg.generate_past_stop else kept
        # `mask` [B, T] is true at the tokens that we train on. [P5] OpenAI trained on all T, even
        # those after the stop, which cannot change the score. Newer trainers leave them out.
        mask = (generated if cfg.train_past_stop else kept).clone()

        # ---- 2. Score. Each response gets one number. ----
        # [P5] Only the kept tokens are scored, because OpenAI's reward model had learned from
        # people's judgements of whole sentences.
        scored = generated if cfg.score_past_stop else kept
        scores = (score(tokenizer, prompts, responses, scored, cfg.reward_funcs) - mean) / std
        # [P5] A response that never stops gets -1, one standard deviation below the mean that
        # we measured. That teaches the policy to finish. TRL subtracts 1 from its score instead.
        missing = ~stopped & bool(stop_ids(cfg, tokenizer))  # --stop_token none misses no stop.
        if cfg.missing_stop == "replace":
            scores[missing] = -1.0
            # If the whole first rollout gets -1, the reward would hardly ever be used.
            is_hopeless = update == 0 and len(missing) >= 32 and missing.all()
            assert not is_hopeless, "No response stops. Change --stop_token or --missing_stop."
        elif cfg.missing_stop == "subtract":
            scores[missing] -= 1.0

        # ---- 3. Reward each token. ----
        # "Old" means before this update's steps. All three are [B, T], and stay fixed from here.
        # The values are masked to 0 after the last trained token, where no reward is left to come.
        with torch.no_grad():
            old_logprobs, hidden = forward(cfg, policy, prompt_ids, prompt_mask, responses)
            old_values = critic(hidden).squeeze(-1) * mask
            ref_logprobs, _ = forward(cfg, reference, prompt_ids, prompt_mask, responses)
        # [P8] With the score alone, the policy would soon write "great great great." The KL
        # penalty keeps it close to the reference's English. A response's log-probability is the
        # sum of its tokens', so each token gets its own part of the penalty, and the last trained
        # token gets the score as well. A sample's `kl` can be negative, though its expectation
        # cannot. No gradient flows through the penalty. It acts as any reward does, in stage 4.
        kl = (old_logprobs - ref_logprobs) * mask
        rewards = -kl_coef * kl
        last = mask.cumsum(1).argmax(1)  # where the count of trained tokens is first complete
        rewards[range(cfg.batch_size), last] += scores

        # [P7] Sampling is slow, so one rollout serves for several optimiser steps. An epoch is one
        # pass over it in a new order, and each minibatch of that pass makes one step.
        for _ in range(cfg.num_epochs):
            for rows in torch.randperm(cfg.batch_size).tensor_split(cfg.num_mini_batches):
                # ---- 4. Estimate advantages. OpenAI did this for each minibatch alone. ----
                # A token cannot change earlier rewards, so we credit it only with those from it on.
                # From their sum we subtract a baseline, which is the critic's value. The result is
                # the token's advantage: how much better things went than expected. It replaces the
                # reward in the policy gradient, and lowers its variance. The average gradient stays
                # the same for any baseline b that is fixed before the token is drawn, because the
                # probabilities of all the tokens that could be drawn sum to 1:
                #
                #     E[b * grad log pi] = b * the sum of grad pi = b * grad 1 = 0
                real, token_rewards = mask[rows], rewards[rows]
                # [P9] To whiten is to rescale to mean 0 and standard deviation 1. For the rewards,
                # OpenAI changed only the spread, so that the critic's targets keep one scale. So we
                # whiten them, and then add their mean back.
                if cfg.whiten_rewards:
                    centre = token_rewards[real].mean()
                    token_rewards = whiten(token_rewards, real, cfg.whiten_ddof) + centre * real
                advantages = gae(token_rewards, old_values[rows], cfg.gamma, cfg.lam)
                # Adding the value back gives the return: the estimated reward from this token on.
                # That is what the critic is trained to predict.
                returns = advantages + old_values[rows]
                # [P9] Whitened advantages make about half of the tokens likelier and half rarer.
                # They give the gradient a steady size however well the policy is doing.
                if cfg.whiten_advantages:
                    advantages = whiten(advantages, real, cfg.whiten_ddof)

                # ---- 5. Optimize. This is the only pass with a gradient. ----
                batch = prompt_ids[rows], prompt_mask[rows], responses[rows]
                logprobs, hidden = forward(cfg, policy, *batch)
                values = critic(hidden).squeeze(-1)
                policy_losses = policy_loss(logprobs, old_logprobs[rows], advantages, cfg.cliprange)
                value_losses = value_loss(values, old_values[rows], returns, cfg.cliprange_value)
                # One loss trains both. The critic's gradient reaches the policy's layers too.
                loss = (policy_losses + cfg.vf_coef * value_losses)[real].mean()
                optimizer.zero_grad()
                loss.backward()

                settings = optimizer.param_groups[0]
                # [G5] The learning rate falls in a straight line, so that the policy settles.
                if cfg.anneal_lr:
                    settings["lr"] = cfg.learning_rate * (1 - update / cfg.num_updates)
                # [Adam] Adam divides each gradient by its typical size plus a small epsilon. OpenAI
                # used TensorFlow's Adam. PyTorch's equals it if epsilon starts 32 times larger, and
                # falls towards 1e-5 by this formula. Weights with tiny gradients then start gently,
                # as in a warm-up. Without it they all take a full step, and the policy jumps.
                if cfg.adam == "tensorflow":
                    step = 1 + int(optimizer.state[critic.weight].get("step", 0))
                    settings["eps"] = 1e-5 / (1 - 0.999**step) ** 0.5
                optimizer.step()

        # [P11] One coefficient gives different KLs on different tasks. So OpenAI set a target KL,
        # and let the coefficient adapt: it rises while the KL is above the target, and falls while
        # it is below. It moves slowly, so this matters only in long runs.
        mean_kl = kl.sum(1).mean().item()
        if cfg.kl_target:
            error = min(max(mean_kl / cfg.kl_target - 1, -0.2), 0.2)
            kl_coef *= 1 + error * cfg.batch_size / cfg.kl_horizon
        # Watch the score and the KL. The loss says little, as its targets change with each rollout.
        metrics = {"objective/score": scores.mean().item(), "objective/kl": mean_kl}
        history.append({"update": update + 1} | metrics)
        progress.set_postfix(score=f"{scores.mean():.2f}", kl=f"{mean_kl:.2f}", refresh=False)
    policy.eval()
    return history


@torch.no_grad()
def sample(cfg: Config, policy: Model, tokenizer: Tokenizer, prompts: list) -> tuple[Tensor, ...]:
    """Return the prompts' ids [B, P], their mask [B, P], and a sampled response to each [B, T]."""
    encoded = {"input_ids": [encode_prompt(tokenizer, prompt) for prompt in prompts]}
    # [G2] Prompts are padded on the left, so that every response starts in the same column. The
    # mask is 0 at the padding, which hides it from attention.
    padded = tokenizer.pad(encoded, padding_side="left", return_tensors="pt").to(cfg.device)
    prompt_ids, prompt_mask = padded["input_ids"], padded["attention_mask"]

    # The cache keeps attention's keys and values, so after the prompt we feed one token at a time.
    # Here `mask` is attention's mask over all tokens so far, and `new` the positions of `new_ids`.
    new_ids, mask, cache = prompt_ids, prompt_mask, None
    responses = prompt_ids[:, :0]  # [B, 0]
    for _ in range(cfg.response_length):
        new = position_ids(cfg, mask, prompt_ids.shape[1])[:, -new_ids.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": new, "cache": cache}
        output = policy(new_ids, **inputs, use_cache=True, logits_to_keep=1)
        # [G4] A plain draw from the softmax, where a temperature below 1 favours likely tokens.
        # The policy gradient is right only if the samples come from pi itself. The library's
        # `generate` could add a top-k or a repetition penalty, so we do not use it.
        new_ids = torch.multinomial((output.logits[:, -1] / cfg.temperature).softmax(-1), 1)
        responses = torch.cat([responses, new_ids], 1)
        mask = torch.cat([mask, torch.ones_like(new_ids)], 1)
        cache = output.cache
        # [G4] Unless we generate past the stop, we can end once every row has stopped.
        if not cfg.generate_past_stop and find_stops(cfg, tokenizer, responses, policy)[1].all():
            break
    return prompt_ids, prompt_mask, responses


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A prompt from --dataset brings its ids, which are in the chat template if there is one."""
    return getattr(prompt, "ids", None) or tokenizer.encode(prompt)


def position_ids(cfg: Config, mask: Tensor, prompt_width: int) -> Tensor:
    """Return the position that the model is told for each column of attention's mask."""
    if cfg.position_ids:
        return positions(mask)
    # The mistake: padding counts, and OpenAI padded every prompt to `max_prompt_length`.
    return torch.ones_like(mask).cumsum(1) - 1 + max(cfg.max_prompt_length - prompt_width, 0)


def positions(mask: Tensor) -> Tensor:
    """Number each token by the real tokens before it: [0, 0, 1, 1, 1] gives [0, 0, 0, 1, 2]."""
    # [G3] Left to itself the model counts the padding too, so padding would change its output.
    return mask.cumsum(1) - mask


def find_stops(
    cfg: Config, tokenizer: Tokenizer, responses: Tensor, policy: Model | None = None
) -> tuple[Tensor, Tensor]:
    """Mark each response through its first stop token [B, T], and say if it has one [B]."""
    is_stop = torch.isin(responses, responses.new_tensor(stop_ids(cfg, tokenizer, policy)))
    is_stop[:, : cfg.stop_after] = False  # [P5] So "Mr." does not end a response.
    # Count the stops before each token: stops [0, 1, 0, 1] give [0, 0, 1, 1], so two are kept.
    stops_before = is_stop.cumsum(1) - is_stop.long()
    return stops_before == 0, is_stop.any(1)


def stop_ids(cfg: Config, tokenizer: Tokenizer, policy: Model | None = None) -> list[int]:
    """Return the tokens that end a response."""
    if cfg.stop_token_id is not None:
        return [cfg.stop_token_id]
    if cfg.stop_token == "none":
        return []
    # EOS is the end-of-sequence token. Some chat models list another, which ends their turn.
    if cfg.stop_token == "eos":
        listed = [] if policy is None else policy.generation_config.eos_token_id or []
        return list({tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])})
    # We look in the vocabulary first, as some tokenizers put a space before what they encode.
    ids = [tokenizer.convert_tokens_to_ids(cfg.stop_token)]
    if ids[0] is None or tokenizer.convert_ids_to_tokens(ids) != [cfg.stop_token]:
        ids = tokenizer.encode(cfg.stop_token, add_special_tokens=False)
        assert len(ids) == 1 and ids != [tokenizer.unk_token_id], "--stop_token must be one token."
    return ids


def score(
    tokenizer: Tokenizer, prompts: list, responses: Tensor, kept: Tensor, folder: str | None = None
) -> Tensor:
    """Score each response's kept tokens [B], by the reward model in `folder` or by `reward`."""
    ids = [response[keep].tolist() for response, keep in zip(responses, kept, strict=True)]
    texts = [continuation(tokenizer, prompts[i], row) for i, row in enumerate(ids)]
    numbers = learned_scores(folder, prompts, texts) if folder else reward(prompts, texts, ids)
    scores = torch.tensor(numbers, dtype=torch.float32, device=responses.device)
    usable = scores.shape == (len(ids),) and scores.isfinite().all()
    assert usable, "`reward` must return one finite number for each response."
    return scores


def continuation(tokenizer: Tokenizer, prompt: str, ids: list[int]) -> str:
    """Return the text that some ids add to a prompt."""
    # Decoded alone, they could lose the space before their first word: "It rained.Good."
    before = encode_prompt(tokenizer, prompt)
    start, whole = tokenizer.decode([before, before + ids], skip_special_tokens=True)
    return whole[len(start) :]


def forward(
    cfg: Config, model: Model, prompt_ids: Tensor, prompt_mask: Tensor, responses: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each response token's log-probability [B, T] and hidden state [B, T, D]."""
    ids = torch.cat([prompt_ids, responses], 1)
    mask = torch.cat([prompt_mask, torch.ones_like(responses)], 1)
    places = position_ids(cfg, mask, prompt_ids.shape[1])
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": places}
    # Logits take most of the memory, so we ask only for those of the last T + 1 positions.
    output = model(**inputs, output_hidden_states=True, logits_to_keep=responses.shape[1] + 1)
    # The output at a position predicts the next token, so all that we read about a token comes
    # from the position before it. In particular, the critic's value has not seen the token.
    #
    #     input      x0  x1  x2  y0  y1  y2
    #     we keep            y0  y1  y2      the predictions of the response's tokens
    before = slice(-responses.shape[1] - 1, -1)
    logits = output.logits[:, before]  # [B, T, V]
    # [P1] We sampled at a temperature, so pi is the model at that temperature. Without this
    # division, the gradient and the KL would describe a policy that wrote none of the samples.
    if cfg.temperature_in_logprobs:
        logits = logits / cfg.temperature
    logprobs = logits.log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)
    return logprobs, output.hidden_states[-1][:, before]


def whiten(values: Tensor, mask: Tensor, ddof: int = 0) -> Tensor:
    """Rescale the entries where `mask` is true to mean 0 and variance 1, and set the rest to 0."""
    # [P9] The statistics span all rows. The variance divides by n - ddof: by n in OpenAI's code,
    # and by n - 1 in TRL's. A single entry has no variance.
    mean, variance = values[mask].mean(), values[mask].var(correction=ddof).nan_to_num(0)
    return (values - mean) / torch.sqrt(variance + 1e-8) * mask


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Return advantages [B, T] by generalised advantage estimation (GAE)."""
    # Before token t the critic expected value[t]. After it, we have reward[t] and expect value[t+1]
    # more. The difference is the temporal-difference (TD) error. A token's advantage is its own TD
    # error, plus a fading part of the later ones:
    #
    #     td_error[t]  = reward[t] + gamma * value[t+1] - value[t]
    #     advantage[t] = td_error[t] + gamma * lam * advantage[t+1]
    #
    # [P6] A gamma below 1 would make later rewards count less. It is 1, because the score is worth
    # no less for coming last.
    #
    # lam says how far to trust the sampled rewards over the critic. At 1 the later values cancel,
    # and leave the sum of the rewards from t on, minus value[t]: unbiased, but with high variance.
    # At 0 only one TD error is left: low variance, but biased while the critic is wrong. The
    # default of 0.95 accepts a little bias for less variance.
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = torch.zeros_like(rewards[:, 0])  # Nothing follows the last token.
    for t in reversed(range(rewards.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = td_error + gamma * lam * next_advantage
        next_value, next_advantage = values[:, t], advantages[:, t]
    return advantages


def policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return PPO's clipped loss for each token [B, T]."""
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
    #
    # This is minus the paper's clipped surrogate objective. Staying near pi_old, the policy that
    # wrote the samples, is what "proximal" means. The clip discourages a large move, and does not
    # prevent one: with too high a learning rate, a run still collapses.
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.maximum(plain, clipped)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return the critic's loss for each token [B, T]."""
    # [P10] Half the squared error, clipped in the same way. A value that has moved `clip` towards
    # its target is trained no further, so that one noisy rollout cannot drag the critic far.
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


# ---- The task. For your own, give --dataset, and --reward_funcs or a new `reward`. ---------------

# On this task a response is one sentence, and one with no full stop scores -1, whatever `reward`
# says. That suits few other tasks, so --dataset brings these defaults. Use them for your own too.
# Whitening is off because it would favour long or short responses, once their lengths differ.
OWN_TASK = {"stop_token": "eos", "missing_stop": "ignore", "response_length": 64}
OWN_TASK |= {"generate_past_stop": False, "whiten_rewards": False}

# [P3] As in OpenAI's task, prompts are whole sentences, so each response starts a fresh one.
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


def reward(prompts: list, completions: list[str], completion_ids: list[list[int]]) -> list[float]:
    """Return the score of each response, which is given as text and as ids."""
    # By custom this is called a reward function, though the KL penalty is not yet in its number.
    # It can be any Python code, since no gradient passes through it.
    # [G1] The classifier reads prompt and response together. The score is its log-odds that the
    # text is positive: above 0 if it thinks so. A probability would flatten near 1, where good and
    # better look alike.
    results = classifier()([x + y for x, y in zip(prompts, completions, strict=True)])
    logits = [{entry["label"]: entry["score"] for entry in result} for result in results]
    return [row["POSITIVE"] - row["NEGATIVE"] for row in logits]


@functools.cache
def classifier() -> transformers.Pipeline:
    """Load the sentiment classifier once. It learned from film reviews, and is not trained here."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    # It is small enough for the CPU. A long text keeps its end, where the response is.
    reader = transformers.AutoTokenizer.from_pretrained(name, truncation_side="left")
    options = {"top_k": None, "function_to_apply": "none", "batch_size": 32, "truncation": True}
    return transformers.pipeline("sentiment-analysis", name, tokenizer=reader, device=-1, **options)


# ---- Your own reward model -----------------------------------------------------------------------


def learned_scores(folder: str, prompts: list, completions: list) -> list[float]:
    """Return the score that a model from minimal/reward_model.py gives each response."""
    model, tokenizer = reward_model(folder)
    # A score can be trusted only on texts of the form that the model learned from: plain text or
    # chats, with EOS or the end of a turn as their last token. Its config has notes on that.
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        if hasattr(prompt, "for_judge"):  # It is from --dataset, and may be a chat.
            ids = prompt.for_judge(model.config, tokenizer, completion)
        else:
            assert getattr(model.config, "score_prompts", "") != "chat", "Give it chats: --dataset."
            ids = tokenizer.encode(prompt + completion)
            ids += [tokenizer.eos_token_id] if model.config.score_at_eos else []
        scores.append(model(torch.tensor([ids])).logits.item() + model.config.score_offset)
    return scores


@functools.cache
def reward_model(name: str) -> tuple[Model, Tokenizer]:
    """Load a reward model once. With no pad id, it gives its score at a text's last token."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, pad_token_id=None)
    assert hasattr(model.config, "score_at_eos"), "--reward_funcs must be from reward_model.py."
    return model, transformers.AutoTokenizer.from_pretrained(name)


# ---- Running it ----------------------------------------------------------------------------------


def evaluate(cfg: Config, policy: Model, tokenizer: Tokenizer, title: str) -> dict:
    """Print and return metrics and samples for held-out prompts. Always read the samples too."""
    prompts = TEST_PROMPTS * min(16, max(128 // len(TEST_PROMPTS), 1))
    _, _, responses = sample(cfg, policy, tokenizer, prompts)
    kept, _ = find_stops(cfg, tokenizer, responses, policy)
    texts = [tokenizer.decode(ids[keep]) for ids, keep in zip(responses, kept, strict=True)]
    # These scores are raw, unlike the progress bar's. The classifier's are above 0 for "positive".
    scores = score(tokenizer, prompts, responses, kept, cfg.reward_funcs)
    metrics = {"score": scores.mean().item(), "distinct": len(set(texts)) / len(texts)}
    # On the built-in task a reward model only imitates the classifier. So the test of that model
    # is whether the classifier's verdicts improve with its scores.
    if not cfg.dataset:
        metrics["positive"] = (score(tokenizer, prompts, responses, kept) > 0).float().mean().item()
    print(f"\n{title}:", ", ".join(f"{name} {value:.2f}" for name, value in metrics.items()))
    samples = list(zip(TEST_PROMPTS[:6], texts, strict=False))
    for prompt, text in samples:
        print(f"    {prompt[-80:]!r} -> {text!r}")
    return metrics | {"samples": samples}


ABOVE_ZERO = "batch_size response_length temperature kl_horizon num_epochs num_mini_batches".split()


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
    # Your own data brings other defaults. We read the flags again, so that they win over those too.
    cfg = parse_flags(**OWN_TASK) if parse_flags().dataset else parse_flags()
    folder = make_folder(cfg, "ppo")
    transformers.set_seed(cfg.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # The mask hides it anyway.
    if cfg.dataset:
        from rlhf_support import data  # Only this flag needs it: `pip install .` in a clone.

        PROMPTS[:], TEST_PROMPTS[:] = data.prompts(cfg.dataset, tokenizer, cfg.response_length)
    policy = load(cfg, cfg.model)
    reference = load(cfg, cfg.model).requires_grad_(False)

    write_log(folder / "settings.json", [vars(cfg) | {"script": "minimal/ppo.py"}])
    before = evaluate(cfg, policy, tokenizer, "Before")
    write_log(folder / "metrics.jsonl", train(cfg, policy, reference, tokenizer, PROMPTS))
    # The library's `generate` stops only at the ids in this config, so we make sure of ours.
    policy.generation_config.eos_token_id = stop_ids(Config(stop_token="eos"), tokenizer, policy)
    policy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after = evaluate(cfg, policy, tokenizer, "After")
    write_log(folder / "eval.jsonl", [{"update": 0} | before, {"update": cfg.num_updates} | after])
    print(f"\nThe trained model is in {folder}")


if __name__ == "__main__":
    # A sample may be any text, so the console escapes what it cannot show.
    sys.__stdout__.reconfigure(errors="backslashreplace")  # type: ignore
    main()
