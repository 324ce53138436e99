"""Where rewards come from: rules that can be checked, and a model of what people prefer.

Part 1 is ready-made reward functions, under TRL's names. Import them, or name them to a trainer:

    python grpo.py --reward_funcs rewards.accuracy_reward rewards.think_format_reward

Those that begin with `get_` take settings and return a reward function, so they are for importing.

Part 2 is for qualities that no rule can check. People cannot put a steady number on a text, but they can
say which of a few texts is best. A reward model learns the numbers that would explain those preferences:

    1. build       Take a language model, and replace its output layer with a head that gives one number.
    2. normalize   Scale the numbers to mean 0 and standard deviation 1.
    3. fit         Treat the scores of a prompt's responses as logits, and the choice as the right class.
    4. normalize   Again, since preferences fix only the differences between scores.

Shapes:  B comparisons    K responses in a comparison    D hidden size

Tags such as [R3] follow "The N Implementation Details of RLHF with PPO" (Huang, Liu and von Werra).
[N+15] is detail 15 of its sequel, arXiv 2403.17031.

    python rewards.py --output_dir runs/rm   # learn the preferences of a sentiment classifier
    python ppo.py --reward_funcs runs/rm     # then train a policy against what was learned
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

from rlhf_support import console, data, models, rollouts, runs, safe_writing, settings  # Missing? `pip install .`
from rlhf_support.console import InputError, require  # noqa: F401  (InputError is for your programs.)
from rlhf_support.data import Comparison
from rlhf_support.protocols import DataSettings, Model, Tokenizer
from rlhf_support.rollouts import chunks, random_for
from rlhf_support.scoring import grade
from rlhf_support.settings import flag

# ======================================================================================================================
# Part 1. Rules
#
# A reward function is called with keywords: `prompts`, `completions`, `completion_ids`, and a list for each
# other column of the data. It takes those it needs, and returns a float for each completion, or None where
# it has no opinion. A completion is text, or a list of one chat message if the prompt was a chat.
#
# With an environment, a completion is a whole episode, and holds a tool's words too. The trainers then also pass
# `last_turn_text` and `response_mask`. The rules here use those, so that the policy is judged only by what it wrote.
# ======================================================================================================================


def accuracy_reward(
    completions: list, solution: list, log_extra: object = None, **kwargs: object
) -> list[float | None]:
    """1 if the final answer is right, 0 if it is not, and None if the solution cannot be read.

    A solution is a number, a worked answer that ends in one, or LaTeX, which needs math-verify.
    Only the final answer counts. If any number could match, the policy would learn to list numbers.
    `log_extra` is accepted because TRL passes it, and is not used.
    """
    return [grade(text, answer) for text, answer in zip(_last_turns(completions, kwargs), solution, strict=True)]


def reasoning_accuracy_reward(
    completions: list,
    solution: list,
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: object = None,
    **kwargs: object,
) -> list[float | None]:
    """As `accuracy_reward`, but only the text after the reasoning counts. Reasoning that never ends gets 0."""
    rewards = []
    for text, answer in zip(_last_turns(completions, kwargs), solution, strict=True):
        found = [delimiter for delimiter in reasoning_delimiters or ["</think>"] if delimiter in text]
        rewards.append(grade(text.rpartition(found[0])[2], answer) if found else 0.0)
    return rewards


def think_format_reward(completions: list, **kwargs: object) -> list[float]:
    """1 if the text opens with the only <think> and later closes it, otherwise 0."""
    texts = _last_turns(completions, kwargs)
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable:
    """Return a reward for accuracy that also depends on length (arXiv 2502.03373).

    A right answer earns more when it is short. A wrong one costs less when it is long: think on, if unsure.
    """
    short_and_long = {1.0: (max_value_correct, min_value_correct), 0.0: (min_value_wrong, max_value_wrong)}
    return _bind(_cosine_scaled_reward, max_len, short_and_long)


def _cosine_scaled_reward(
    max_len: int, short_and_long: dict, completions: list, solution: list, completion_ids: list, **kwargs: object
) -> list[float | None]:
    rewards = accuracy_reward(completions, solution, **kwargs)
    for i, (correct, ids) in enumerate(zip(rewards, _own_ids(completion_ids, kwargs), strict=True)):
        if correct is not None:
            short, long = short_and_long[correct]
            shortness = (1 + math.cos(math.pi * min(len(ids) / max_len, 1))) / 2  # 1 if empty, 0 at max_len
            rewards[i] = long + shortness * (short - long)
    return rewards


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable:
    """Return a penalty in proportion to the fraction of token n-grams that are repeats (arXiv 2502.03373).

    Wherever length is rewarded, saying the same thing again is the cheapest way to earn it.
    """
    require(max_penalty <= 0, f"max_penalty is added to the reward, so it must be 0 or less, not {max_penalty}.")
    return _bind(_repetition_penalty_reward, ngram_size, max_penalty)


def _repetition_penalty_reward(size: int, max_penalty: float, completion_ids: list, **kwargs: object) -> list[float]:
    rewards = []
    for ids in _own_ids(completion_ids, kwargs):
        ngrams = [tuple(ids[i : i + size]) for i in range(len(ids) - size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        rewards.append(max_penalty * repeats / len(ngrams) if repeats else 0.0)
    return rewards


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable:
    """Return DAPO's length penalty, which falls from 0 to -1 over the last `soft_punish_cache` tokens."""
    return _bind(_soft_overlong_punishment_reward, max_completion_len, soft_punish_cache)


def _soft_overlong_punishment_reward(limit: int, ramp: int, completion_ids: list, **kwargs: object) -> list[float]:
    rewards = []
    for ids in _own_ids(completion_ids, kwargs):
        excess = len(ids) - (limit - ramp)
        if excess <= 0:
            rewards.append(0.0)
        else:
            rewards.append(-excess / ramp if excess <= ramp else -1.0)
    return rewards


def _bind(function: Callable, *values: object) -> Callable:
    """Fix a reward's settings. Unlike a closure, the result can be pickled. Its name goes into the logs."""
    reward: Any = partial(function, *values)
    reward.__name__ = function.__name__.lstrip("_")
    return reward


def _has_replies(keywords: dict) -> bool:
    """Say whether an environment replied in any of these completions. An empty reply shows only in the turn."""
    if "last_turn_text" in keywords and any(type(turn) is int and turn > 1 for turn in keywords.get("turn", [])):
        return True
    return any(isinstance(mask, list) and 0 in mask for mask in keywords.get("response_mask", []))


def _last_turns(completions: list, keywords: dict) -> list[str]:
    """Return what the policy wrote last in each completion. Without an environment, that is all of it."""
    if _has_replies(keywords):
        return keywords["last_turn_text"]
    texts = []
    for completion in completions:
        if not isinstance(completion, str):
            turns = [message for message in completion if message.get("role", "assistant") == "assistant"]
            completion = rollouts.chat_text(turns[-1:] or completion[:1])
        texts.append(completion)
    return texts


def _own_ids(completion_ids: list, keywords: dict) -> list[list[int]]:
    """Return the ids that the policy wrote in each completion."""
    if not _has_replies(keywords) or "response_mask" not in keywords:
        return completion_ids
    return [list(compress(ids, mask)) for ids, mask in zip(completion_ids, keywords["response_mask"], strict=True)]


# ======================================================================================================================
# Part 2. A reward model
# ======================================================================================================================


@dataclass(kw_only=True)
class Config(settings.Settings):
    """Every setting of a run. A value that you give wins over the preset's, and that over the default here."""

    preset: str = flag("openai2019", "whose recipe to follow: openai2019 or tldr2024")
    model: str = flag("distilbert/distilgpt2", "the causal language model to start from, usually the policy")

    # Comparisons
    dataset: str | None = flag(None, "a file, a data set folder or a hub name; without one, model-labelled rows")
    dataset_config: str | None = flag(None, "the data set's configuration")
    dataset_split: str = flag("train", "the data set's split")
    prompt_column: str = flag("prompt", "the column that holds text or chat messages")
    chat_template: bool = flag(None, "send each plain prompt as a user's chat message; if unset, as the model has one")
    max_length: int = flag(512, "tokens of prompt and response; a longer text keeps its end")
    leading_space: bool = flag(True, "[N+3] put a space between a plain prompt and its response, if there is none")
    append_eos: bool = flag(True, "[N+3] end each response that is given as text with EOS")
    eval_size: int = flag(128, "prompts held out, at most a fifth of them")

    # Samples from the model, for normalising and for model-labelled comparisons
    response_length: int | None = flag(None, "tokens in a sample; if unset, the data's median, or 12 without data")
    temperature: float = flag(0.7, "the temperature that the policy will sample at")
    prompt_prefix: str = flag("", "[G1] text that the policy sees before the prompt, and the reward model does not")
    prompt_suffix: str = flag("", "[G1] the same, after the prompt")
    labeller: str = flag("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "chooses when there is no data")
    reward_label: str = flag("positive", "the label that the labeller prefers")

    # The model and its scale
    scaled_head_init: bool = flag(True, "[R2] the head's standard deviation is 1 / sqrt(D + 1)")
    normalize_before: bool = flag(True, "[R3] normalise before training")
    normalize_after: Literal["samples", "chosen", "none"] = flag("samples", "[R3, N+15] what gets mean 0 at the end")
    normalize_samples: int = flag(128, "[R3] texts that are scored to fix the scale")
    train_gain: bool = flag(True, "[R3] the gain is a weight like the others")
    dropout: bool = flag(False, "[P4, N+7] leave dropout on while training")

    # Optimisation
    num_epochs: int = flag(1, "[G5] passes over the comparisons")
    batch_size: int = flag(8, "B, the comparisons in one step")
    micro_batch_size: int = flag(4, "comparisons in memory at once")
    learning_rate: float = flag(1e-4, "Adam's learning rate at the first step")
    lr_schedule: Literal["linear", "cosine", "constant"] = flag("linear", "[G5, N+10] how the learning rate falls")
    adam: Literal["tensorflow", "pytorch"] = flag("tensorflow", "[Adam] where epsilon enters the step")
    adam_eps: float = flag(1e-5, "[Adam] epsilon")
    weight_decay: float = flag(0.0, "AdamW's weight decay")
    seed: int = flag(1, "decides the head, the order of comparisons and every sample")
    device: str = flag("auto", "cpu, cuda or mps; auto takes the best one present")
    output_dir: str | None = flag(None, "where the reward model goes; if unset, a new folder under runs/")

    def __post_init__(self, preset_used: str | None) -> None:
        settings.apply_preset(self, PRESETS, preset_used)


# The defaults above are OpenAI's of 2019. The N+ paper's summarisation code changes six of them.
PRESETS = {
    "openai2019": settings.defaults(
        Config, "normalize_before normalize_after train_gain lr_schedule adam weight_decay"
    ),
    "tldr2024": {
        "normalize_before": False,
        "normalize_after": "chosen",
        "train_gain": False,
        "lr_schedule": "cosine",
        "adam": "pytorch",
        "weight_decay": 0.01,
    },
}


@dataclass
class Run:
    """The model and data that the stages share. `setup` loads them."""

    cfg: Config
    tokenizer: Tokenizer
    model: Model
    gain: Tensor  # score = gain * head(hidden state) + model.config.score_offset
    train_set: list[Comparison]  # A Comparison has the ids of a `prompt` and its `responses`, and which was `best`.
    eval_set: list[Comparison]
    samples: list[list[int]]  # prompts with the untrained policy's responses, for normalising


def train(cfg: Config, dataset: object = None) -> Run:
    """Train a reward model and save it. `dataset` replaces the setting of that name."""
    folder = Path(cfg.output_dir or safe_writing.new_folder_name("rewards"))
    safe_writing.check_unused(folder, "Choose another --output_dir.")
    run = setup(cfg, dataset)  # 1
    with safe_writing.lock(folder):
        safe_writing.check_unused(folder, "Choose another --output_dir.")  # Another run may have come meanwhile.
        if cfg.normalize_before:
            normalize(run, run.samples)  # 2

        metrics = fit(run)  # 3

        if cfg.normalize_after == "samples":
            normalize(run, run.samples)  # 4
        elif cfg.normalize_after == "chosen":
            # [N+15] The N+ code only shifts, so that good human answers score 0. Its scale stays the one that
            # training gave it, where a lead of 1 means odds of e to 1 on being chosen.
            rows = run.train_set[: cfg.normalize_samples]
            normalize(run, [row.prompt + row.responses[row.best] for row in rows], shift_only=True)
        save(run, folder, metrics, evaluate(run), model_labelled=dataset is None and not cfg.dataset)
    return run


def init_head(model: Model) -> None:
    # [R2] The final layer norm leaves D numbers of about unit size. Weights with a standard deviation of
    # 1 / sqrt(D + 1) therefore give scores of about unit size. The 1 counts the bias. A bias cannot change which
    # response wins, so it gets no gradient, and the library's head has none. Ours is the offset that `normalize` sets.
    nn.init.normal_(model.score.weight, std=1 / math.sqrt(model.score.in_features + 1))


def score(run: Run, texts: list[list[int]]) -> Tensor:
    """Return one score for each list of ids, which holds a prompt and then its response."""
    # [G1] A response is good or bad only as an answer to its prompt, so the model reads both.
    # [R1] In a causal model only the last token has seen everything, so `classify` reads the score there.
    outputs = models.classify(run.model, [ids[-run.cfg.max_length :] for ids in texts])[:, 0]
    return run.gain.cpu() * outputs + run.model.config.score_offset


@torch.no_grad()
def normalize(run: Run, texts: list[list[int]], shift_only: bool = False) -> None:
    """Set the gain and offset so that these texts' scores have mean 0 and standard deviation 1."""
    # [R3] Before training, this keeps a random head from being sure of its random scores. After training,
    # it gives the score a known size, which the KL penalty is weighed against. Both times the texts come
    # from the untrained policy, since that is where PPO will start. The variance divides by n.
    #
    #     gain = 1 / std(outputs)      offset = -gain * mean(outputs)
    run.model.config.score_offset = 0.0
    if not shift_only:
        run.gain.fill_(1)
    scores = torch.cat([score(run, chunk) for chunk in chunks(texts, 2 * run.cfg.micro_batch_size)])
    scale = 1.0 if shift_only or scores.max() == scores.min() else 1 / float(scores.std(correction=0))
    run.gain.mul_(scale)
    run.model.config.score_offset = -scale * float(scores.mean())


def preference_loss(scores: Tensor, best: int) -> Tensor:
    """Return the loss of one comparison, given its responses' scores [K]."""
    # [R1, N+10] Suppose that the labeller picks response i with probability softmax(scores)[i]. The loss is
    # the cross-entropy of the pick, and starts near log K. For a pair this is the Bradley-Terry loss:
    #
    #     -log softmax([chosen, rejected])[0] = -log sigmoid(chosen - rejected)
    return -scores.log_softmax(0)[best]


def score_comparisons(run: Run, rows: list[Comparison]) -> Sequence[Tensor]:
    """Return the scores [K] of each comparison, from one forward pass."""
    scores = score(run, [row.prompt + response for row in rows for response in row.responses])
    return scores.split([len(row.responses) for row in rows])


def fit(run: Run) -> list[dict[str, float]]:
    """Train every weight, the language model's too, and return a row of metrics for each step."""
    cfg = run.cfg
    metrics = []
    weights = [*run.model.parameters(), run.gain.requires_grad_(cfg.train_gain)]
    optimizer = torch.optim.AdamW(weights, eps=cfg.adam_eps, weight_decay=cfg.weight_decay, fused=True)
    # [G5] One epoch. Labels are few and noisy, and on a second pass the model starts to learn them by heart.
    batches = []
    for epoch in range(cfg.num_epochs):
        order = random_for(cfg.seed, "epoch", epoch).permutation(len(run.train_set))
        batches += chunks([run.train_set[i] for i in order], cfg.batch_size)

    run.model.train(cfg.dropout)  # [P4, N+7] Neither original uses dropout at any stage.
    bar = tqdm(batches, unit="step")
    for step, batch in enumerate(bar, 1):
        loss = 0.0
        for rows in chunks(batch, cfg.micro_batch_size):
            pairs = zip(score_comparisons(run, rows), rows, strict=True)
            part = torch.stack([preference_loss(scores, row.best) for scores, row in pairs]).sum() / len(batch)
            part.backward()
            loss += part.item()
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        require(norm.isfinite(), f"The gradient is not finite at step {step}. Lower --learning_rate.")

        # [G5] The learning rate falls towards 0, so the last few batches cannot undo what all the others taught.
        group = optimizer.param_groups[0]
        done = (step - 1) / len(batches)
        decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[cfg.lr_schedule]
        group["lr"] = cfg.learning_rate * decay
        # [Adam] TensorFlow's Adam is PyTorch's with eps / sqrt(1 - beta2^step). That is 32 times larger at
        # first, which softens the early steps of weights with tiny gradients.
        if cfg.adam == "tensorflow":
            group["eps"] = cfg.adam_eps / math.sqrt(1 - group["betas"][1] ** step)
        optimizer.step()
        optimizer.zero_grad()
        metrics.append({"step": step, "loss": loss, "learning_rate": group["lr"]})
        bar.set_postfix_str(f"loss {np.mean([row['loss'] for row in metrics[-10:]]):.3f}", refresh=False)
    run.model.eval()
    return metrics


@torch.no_grad()
def evaluate(run: Run) -> dict[str, Any]:
    """Say how often the held-out labels are predicted, beside two ways of predicting them without reading."""
    right = []
    chance = []
    longer = []
    for rows in chunks(run.eval_set, run.cfg.micro_batch_size):
        for scores, row in zip(score_comparisons(run, rows), rows, strict=True):
            # [N+10] A tie counts as wrong.
            scores_highest = int((scores >= scores[row.best]).sum()) == 1
            # Responses that the model reads as the same tokens are a tie, even if rounding scores them apart.
            inputs = [(row.prompt + response)[-run.cfg.max_length :] for response in row.responses]
            is_unique = inputs.count(inputs[row.best]) == 1
            right.append(scores_highest and is_unique)
            chance.append(1 / len(scores))
            # People tend to prefer long answers. A model that cannot beat this rule may have learned only that.
            lengths = [len(text) for text in run.tokenizer.decode(row.responses, skip_special_tokens=True)]
            longer.append((lengths[row.best] == max(lengths)) / lengths.count(max(lengths)))
    return {"accuracy": np.mean(right), "chance": np.mean(chance), "longer_wins": np.mean(longer)} if right else {}


# ---- Samples from the policy -----------------------------------------------------------------------------------------


@torch.no_grad()
def sample_responses(
    cfg: Config, policy: Model, tokenizer: Tokenizer, prompts: list[list[int]], length: int
) -> list[list[int]]:
    """Sample exactly `length` tokens after each prompt. ppo.py's `generate` explains each step."""
    prefix = data.encode(tokenizer, cfg.prompt_prefix)
    suffix = data.encode(tokenizer, cfg.prompt_suffix)
    room = min(cfg.max_length, models.context_length(policy)) - length
    require(room > 0, f"A sample of {length} tokens leaves no room for its prompt. Lower --response_length.")
    generator = random_for(cfg.seed, "sample", len(prompts))

    def framed(ids: list[int]) -> list[int]:
        start = 1 if ids[:1] == [tokenizer.bos_token_id] else 0  # The prefix goes after any BOS.
        return ids[:start] + prefix + ids[start:] + suffix

    responses = []
    for chunk in tqdm(chunks(prompts, 64), desc="sampling", unit="batch"):
        ids, mask = rollouts.pad([framed(prompt)[-room:] for prompt in chunk], left=True)
        ids = ids.to(policy.device)
        mask = mask.long().to(policy.device)
        cache = None
        tokens = []
        for uniform in torch.from_numpy(1 - generator.random((length, len(chunk)), np.float32)):
            positions = (mask.cumsum(1) - mask)[:, -ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions, "cache": cache}
            output = policy(ids, **inputs, use_cache=True, logits_to_keep=1)
            ids = draw((output.logits[:, -1] / cfg.temperature).softmax(-1), uniform.to(policy.device))
            mask = nn.functional.pad(mask, (0, 1), value=1)
            cache = output.cache
            tokens.append(ids)
        responses += torch.cat(tokens, 1).tolist()
    return responses


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token [B, 1] from each row of probabilities [B, V], given random numbers in (0, 1] [B]."""
    # Lay the probabilities end to end and see which one the number falls in. torch.multinomial does the
    # same job with V random numbers a row. With it, a PPO update takes 15% longer on a CPU.
    edges = probs.cumsum(-1)
    return torch.searchsorted(edges, uniform[:, None] * edges[:, -1:]).clamp(max=probs.shape[1] - 1)


def sample_for_normalizing(
    cfg: Config, policy: Model, tokenizer: Tokenizer, rows: list[Comparison], end: int | None
) -> list:
    """Return training prompts joined to fresh responses from the untrained policy."""
    prompts = [rows[i].prompt for i in random_for(cfg.seed).integers(len(rows), size=cfg.normalize_samples)]
    typical = int(np.median([len(ids) for row in rows for ids in row.responses]))
    length = cfg.response_length or max(1, min(typical, cfg.max_length // 2))
    responses = sample_responses(cfg, policy, tokenizer, prompts, length)
    # [R3] OpenAI scored these raw, with no cut. But a model that is only trained at EOS must be read at one.
    if end is not None:
        responses = [ids + [end] for ids in responses]
        responses = [ids[: ids.index(end) + 1] for ids in responses]
    return [prompt + ids for prompt, ids in zip(prompts, responses, strict=True)]


@torch.no_grad()
def label_with_classifier(cfg: Config, policy: Model, tokenizer: Tokenizer) -> list[Comparison]:
    """Make best-of-4 comparisons as OpenAI did, with a classifier in place of people. They are model-labelled."""
    labeller = models.load_model(transformers.AutoModelForSequenceClassification, cfg.labeller, policy.device)
    reader = models.load(transformers.AutoTokenizer, cfg.labeller)
    reader.model_max_length = min(reader.model_max_length, models.context_length(labeller))
    labels = {name.lower(): index for index, name in labeller.config.id2label.items()}
    require(cfg.reward_label.lower() in labels, f"{cfg.labeller} has the labels {list(labels)}. Pick a --reward_label.")

    prompts = [tokenizer.encode(text) for text in builtin_dataset()]
    length = cfg.response_length or 12
    responses = sample_responses(cfg, policy, tokenizer, [prompt for prompt in prompts for _ in range(4)], length)
    # [P5] Cut at the full stop as ppo.py does, so that the model is trained on the kind of text it will score.
    stop = tokenizer.convert_tokens_to_ids(".")
    after = length // 4
    responses = [ids[: ids.index(stop, after) + 1] if stop in ids[after:] else ids for ids in responses]

    rows = [Comparison(prompt, four, 0) for prompt, four in zip(prompts, chunks(responses, 4), strict=True)]
    for chunk in tqdm(chunks(rows, 8), desc="labelling", unit="batch"):
        texts = tokenizer.decode([row.prompt + ids for row in chunk for ids in row.responses], skip_special_tokens=True)
        logprobs = models.classify(labeller, reader(texts, truncation=True)["input_ids"]).double().log_softmax(1)
        for row, liking in zip(chunk, logprobs[:, labels[cfg.reward_label.lower()]].view(-1, 4), strict=True):
            row.best = int(liking.argmax())
    return rows


def builtin_dataset() -> list[str]:
    """Plain sentences, neither good nor bad, for the policy to continue: 32 subjects with 20 actions."""
    people = """My uncle, My sister, Our neighbour, The teacher, The doctor, A stranger, The driver,
        He, She, They, We, I, Anna, Tom, Maria, David, My mother, His brother, Her friend, Peter,
        The manager, The old man, A student, The children, The nurse, Our guest, Sarah, A woman,
        The farmer, My cousin, The captain, James"""
    actions = """walked to the station, opened the window, picked up the phone, looked at the map,
        sat down at the table, read the letter, parked the car, went into the kitchen, ordered tea,
        waited for the bus, turned on the radio, crossed the street, came home at six,
        put on a coat, knocked on the door, took the early train, moved to another town,
        started a new job, wrote a short note, stood by the river"""
    return [f"{who.strip()} {did.strip()}." for did in actions.split(",") for who in people.split(",")]


# ---- Setting up, and saving ------------------------------------------------------------------------------------------


def setup(cfg: Config, dataset: object = None) -> Run:
    """Check the settings, then load the data and the models, cheapest first. Nothing is written."""
    sizes = "max_length normalize_samples num_epochs batch_size micro_batch_size"
    settings.check_values(cfg, positive=f"{sizes} temperature adam_eps")
    require(cfg.response_length is None or cfg.response_length > 0, "--response_length must be above 0.")
    require(console.world_size() == 1, "Start rewards.py with python, not torchrun.")
    device = models.pick_device(cfg.device)
    tokenizer = models.load(transformers.AutoTokenizer, cfg.model)
    config = models.load(transformers.AutoConfig, cfg.model)
    source = cfg.dataset if dataset is None else dataset
    rows: list[Comparison] = []
    notes = {"score_prompts": "text", "score_at_eos": False}
    skipped = data.Skipped()
    if source is not None:
        cfg = replace(cfg, max_length=min(cfg.max_length, models.declared_context(config)))
        found, notes = data.read_comparisons(DataSettings.of(cfg), tokenizer, source, cfg.max_length, skipped)
        for row in found:
            # Equal texts get equal scores, so their loss stays at log K whatever the model learns.
            if len({tuple(row.prompt + ids)[-cfg.max_length :] for ids in row.responses}) == 1:
                skipped.add(row.where, f"the texts are identical in their last --max_length {cfg.max_length} tokens")
            else:
                rows.append(row)
        skipped.report(rows)

    model = build_model(cfg, device, notes)
    models.check_embeddings(model, tokenizer, [ids for row in rows for ids in (row.prompt, *row.responses)])
    cfg = replace(cfg, max_length=min(cfg.max_length, models.context_length(model)))
    needs_samples = cfg.normalize_before or cfg.normalize_after == "samples"
    policy = models.load_policy(cfg, device) if needs_samples or not rows else None
    if not rows:
        cfg.response_length = cfg.response_length or 12
        rows = label_with_classifier(cfg, policy, tokenizer)
    train_set, eval_set = data.split_by_prompt(rows, cfg.eval_size)
    console.say(f"{len(train_set)} comparisons to train on, {len(eval_set)} held out.")
    num_cut = sum(len(row.prompt) + max(map(len, row.responses)) > cfg.max_length for row in rows)
    if num_cut:
        console.say(f"With --max_length {cfg.max_length}, {num_cut} comparisons lose the start of a text.")

    samples = []
    if needs_samples:
        samples = sample_for_normalizing(cfg, policy, tokenizer, train_set, end_token(model, tokenizer))
    return Run(cfg, tokenizer, model, torch.ones((), device=device), train_set, eval_set, samples)


def build_model(cfg: Config, device: torch.device, notes: dict) -> Model:
    """Put a new head on --model. Its config notes what it will learn from, so that the trainers give it the same."""
    transformers.set_seed(cfg.seed)
    head: dict[str, Any] = {"new_head": True, "num_labels": 1, "ignore_mismatched_sizes": True}
    model = models.load_model(transformers.AutoModelForSequenceClassification, cfg.model, device, **head)
    causal = hasattr(model, "score") and not model.config.is_encoder_decoder
    require(causal, f"{cfg.model} is not a causal language model. Give one as --model, such as the policy.")
    if cfg.scaled_head_init:
        init_head(model)
    model.config.update(notes | {"score_offset": 0.0, "score_leading_space": cfg.leading_space})
    return model


def end_token(model: Model, tokenizer: Tokenizer) -> int | None:
    """Return the token with which the responses end, if there is one: EOS, or the end of a chat's turn."""
    return getattr(model.config, "score_end_id", tokenizer.eos_token_id) if model.config.score_at_eos else None


REWARD_MODEL_FORMAT = 1


def save(run: Run, folder: Path, metrics: list[dict], results: dict[str, float], model_labelled: bool) -> None:
    """Save an ordinary classifier. The gain goes into its head, and the offset is already in its config."""
    run.model.score.weight.data.mul_(run.gain.data)
    run.gain.data.fill_(1)
    labels = f"model-labelled by {run.cfg.labeller}" if model_labelled else "from the data set"
    record = asdict(run.cfg) | {"labels": labels, "held_out": results | {"comparisons": len(run.eval_set)}}
    record |= {"versions": safe_writing.library_versions(), "format_version": REWARD_MODEL_FORMAT}

    ends = {run.tokenizer.eos_token_id, end_token(run.model, run.tokenizer)} if run.model.config.score_at_eos else set()
    models.give_own_padding(run.model, run.tokenizer, ends)

    def write(draft: Path) -> None:
        run.model.save_pretrained(draft)
        run.tokenizer.save_pretrained(draft)
        (draft / "metrics.jsonl").write_text("".join(safe_writing.to_json(row) + "\n" for row in metrics))
        (draft / "training.json").write_text(safe_writing.to_json(record, indent=2) + "\n")

    safe_writing.fill_folder(folder, write)
    if results:
        summary = "accuracy {accuracy:.3f}, chance {chance:.3f}, longer wins {longer_wins:.3f}".format(**results)
        console.say(f"On {len(run.eval_set)} held-out comparisons, {labels}: {summary}")
    words = ["python", "ppo.py", "--model", run.cfg.model, "--reward_funcs", folder]
    words += ["--preset", run.cfg.preset] if run.cfg.preset != "openai2019" else []  # That one stops at a full stop.
    words += ["--dataset", run.cfg.dataset] if run.cfg.dataset else []
    console.say(f"The reward model is in {folder}. To train against it:\n\n    {console.command_line(*words)}")


# ---- The command line ------------------------------------------------------------------------------------------------


def parse_args(argv: Sequence[str] | None = None) -> Config:
    return settings.parse_flags(Config, PRESETS, __doc__, argv)


def main() -> None:
    runs.run_command(train, parse_args, if_interrupted="Nothing was saved.")


if __name__ == "__main__":
    main()
