"""Measure every detail that can be off, in the toy MDP of exact.py, where the right answer is known.

Each detail is changed in a setting where it can matter, and compared with that setting on the same ten seeds.
There are two experiments:

    short run      Train from the reference for a few updates. Does the change make a difference on the way?
    optimum test   Solve the problem first, then make the change and train on gently. Does the policy stay?

Both end by computing the task's own reward and the KL exactly. The trainer's objective would be no fair measure,
since many details are part of it: a run without the stop penalty would be judged by that very penalty.

A change that drives a solved policy away has changed the optimum. One that shows only in the short run has
changed the path. Three settings need an optimum test of their own, and `SETTINGS` says why.

python notebooks/exact_details.py run      # measure what notebooks/results/exact-details.json lacks
python notebooks/exact_details.py report   # print the table and draw docs/images/details.png
"""

import argparse
import functools
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import exact
import matplotlib.pyplot as plt
import numpy as np
import plots
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

import ppo
import rewards

HERE = Path(__file__).resolve().parent
RESULTS, PICTURE = HERE / "results/exact-details.json", HERE.parent / "docs/images/details.png"
SEEDS = range(1, 11)
T_95 = 2.262  # A 95% interval for the mean of ten seeds is this many standard errors to either side.
# A smaller change counts as none, however steady it is. At β = 0.2 these two are worth the same.
SMALLEST_EFFECT = {"reward": 0.02, "kl": 0.1}
KEPT = "reward", "kl", "length", "stop_rate"

# ---- The problems ----------------------------------------------------------------------------------------------------

PROMPT, BETA = "c", 0.2


def pairs(completions: list[str], **kwargs: Any) -> list[float]:
    """The reward of the study: 0.5 for each "a b" in the response."""
    return [0.5 * text.count("a b") for text in completions]


def pairs_plus_one(completions: list[str], **kwargs: Any) -> list[float]:
    return [score + 1 for score in pairs(completions)]


def pairs_times_ten(completions: list[str], **kwargs: Any) -> list[float]:
    return [score * 10 for score in pairs(completions)]


def pairs_in_whole_text(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float]:
    return pairs([f"{prompt} {text}" for prompt, text in zip(prompts, completions, strict=True)])


def letters(completions: list[str], **kwargs: Any) -> list[float]:
    """An easier reward, which a reward model can learn in a second: 0.2 for each "a"."""
    return [0.2 * text.count("a") for text in completions]


@dataclass
class Problem:
    """The toy MDP that measures a policy, and the reward and flags that the trainer is given."""

    world: exact.World
    reward: Any = pairs
    flags: dict[str, Any] = field(default_factory=dict)


def unit_beta(world: exact.World) -> float:
    """Return the KL coefficient that has this world's optimum once its reward has standard deviation 1."""
    centred = world.rewards - world.expect(world.reference, world.rewards)
    return world.beta / float(world.expect(world.reference, centred**2).sqrt())


@functools.cache
def problem(name: str) -> Problem:
    world = functools.partial(exact.World, beta=BETA, prompts=[PROMPT])
    plain = world(pairs)
    match name:
        case "plain":
            return Problem(plain)
        case "temperature":
            return Problem(world(pairs, temperature=0.7))
        case "must stop":
            return Problem(plain, flags={"missing_stop": "replace"})
        case "offset":
            return Problem(plain, pairs_plus_one)
        case "large scores":
            scaled = {"normalize_scores": True, "normalize_samples": 1024, "kl_coef": unit_beta(plain)}
            return Problem(plain, pairs_times_ten, scaled)
        case "KL target":
            target = plain.measure(plain.optimum())["kl"]
            return Problem(plain, flags={"kl_coef": 2 * BETA, "kl_target": target, "kl_horizon": 640})
        case "suffix":
            flags = {"prompt_suffix": " a", "score_bare_prompt": True}
            return Problem(world(pairs, prompts=[f"{PROMPT} a"]), pairs_in_whole_text, flags)
        case "letters":
            return Problem(world(letters), letters)
        case "learned reward":
            flags = {"critic": "reward_model", "score_slot": "after_stop", "kl_coef": unit_beta(world(letters))}
            return Problem(world(letters), train_reward_model(seed=0), flags)
    raise KeyError(name)


# ---- The settings ----------------------------------------------------------------------------------------------------

# A plain PPO that maximises E[reward] - beta * KL and nothing else, with a separate critic.
PLAIN: dict[str, Any] = exact.SIZES | exact.PLAIN["ppo"] | {"critic": "policy"}
PLAIN |= {"micro_batch_size": 1024, "sample_batch_size": 1024}
SHORT = {"num_updates": 25, "batch_size": 32}
SOLVE = {"num_updates": 200, "batch_size": 96, "seed": 0}
GENTLE = {"num_updates": 20, "batch_size": 64, "num_epochs": 1, "num_mini_batches": 2, "learning_rate": 5e-4}
GENTLE |= {"anneal_lr": True}
LONG = {"num_updates": 150, "batch_size": 64}
REUSE = {"num_updates": 10, "num_epochs": 8, "anneal_lr": False}
REWARD_MODEL: dict[str, Any] = {"batch_size": 16, "micro_batch_size": 16, "learning_rate": 3e-3, "eval_size": 0}
REWARD_MODEL |= {"normalize_samples": 512, "response_length": exact.T, "temperature": 1.0, "device": "cpu"}


@dataclass
class Setting:
    """A problem, and flags that give a detail the chance to matter."""

    words: str
    problem: str = "plain"
    flags: dict[str, Any] = field(default_factory=dict)
    test: Literal["from optimum", "long run", "closed form"] = "from optimum"  # the form of its optimum test


HIGH_RATE = {"num_updates": 10, "learning_rate": 1e-2, "adam": "tensorflow", "adam_eps": 1e-5}
SETTINGS = {
    "plain": Setting("25 updates of 32 responses, one step each, at a learning rate that falls from 0.003"),
    "temperature": Setting("plain, but sampled and judged at temperature 0.7", "temperature"),
    # A solved policy always stops, so it would never find out that the penalty had gone.
    "must stop": Setting("plain, but a response with no EOS should score −1", "must stop", test="long run"),
    "suffix": Setting('plain, but the policy sees the suffix "a", and the reward reads the prompt too', "suffix"),
    "large scores": Setting("plain, but the reward is ten times as large, and is normalised", "large scores"),
    # Solving this problem means finding β, so a solved run would leave the controller nothing to do.
    "KL target": Setting(
        "plain, but β starts twice too high, and adapts towards the optimum's KL", "KL target", test="long run"
    ),
    "offset": Setting("plain, but 1 is added to every score, which the critic has yet to learn", "offset"),
    "reuse": Setting("10 updates of 8 epochs each, at a constant learning rate", flags=REUSE),
    "offset, reuse": Setting("reuse, with the offset", "offset", REUSE),
    "tiny minibatches": Setting(
        "10 updates at a learning rate of 0.001, in 8 minibatches of 4 responses that are whitened alone",
        flags={"num_updates": 10, "num_mini_batches": 8, "learning_rate": 1e-3}
        | {"whiten_per_minibatch": True, "whiten_ddof": 0},
    ),
    "large steps": Setting("10 updates at a learning rate of 0.01, by TensorFlow's Adam, ε = 1e-5", flags=HIGH_RATE),
    # The two forms of Adam differ only for gradients that are not much larger than epsilon.
    "large ε": Setting("large steps, but ε = 1e-3", flags=HIGH_RATE | {"adam_eps": 1e-3}),
    "learned reward": Setting("plain, but the reward is a reward model, and the critic a copy of it", "learned reward"),
    # A reward model's details need no PPO, since the optimum for its scores has a closed form.
    "reward model": Setting(
        '`rewards.py` learns to count "a" from 1,024 noisy labels, in 64 steps', "letters", test="closed form"
    ),
}

# ---- The details -----------------------------------------------------------------------------------------------------


@dataclass
class Detail:
    """A detail, and the change by which it is measured. One with no `change` cannot be measured here."""

    tag: str
    what: str
    risk: str  # what can go wrong without it
    label: str  # the change in words, or why there is none
    change: dict[str, Any] = field(default_factory=dict)
    setting: str = "plain"
    start_only: bool = False  # It only sets initial weights, which a solved run has left behind.


DETAILS = [
    Detail("G1", "The reward reads the prompt with no prefix or suffix.", "It scores text that it was not made for.",
           "reward sees the suffix", {"score_bare_prompt": False}, "suffix"),
    Detail("G2", "Prompts are padded to one width, and padding is masked.", "Masking by pad id can hide a real EOS.",
           "no switch: masks come from lengths"),
    Detail("G3", "Position ids skip padding.", "The policy learns at positions where it will not be used.",
           "positions count padding", {"position_ids": False}),
    Detail("G4", "Every response is sampled to full length, past its stop.", "Nothing, once the tail is masked.",
           "sample past the stop", {"generate_past_stop": True}),
    Detail("G5", "The learning rate falls to 0.", "The last steps are as noisy as the first.",
           "constant learning rate", {"anneal_lr": False}),
    Detail("G5", "So does the reward model's.", "The last batches undo what the others taught.",
           "reward model: not annealed", {"lr_schedule": "constant"}, "reward model"),
    Detail("G6", "Each process has its own seed.", "Processes repeat each other's random numbers.",
           "no switch: each row has its own"),
    Detail("R1", "The score is read at the last token.", "The reward model has not seen the whole response.",
           "no switch"),
    Detail("R2", "The reward head starts with standard deviation 1/√(D+1).", "Initial scores are not of unit size.",
           "reward model: library's head", {"scaled_head_init": False}, "reward model"),
    Detail("R3", "PPO's scores have mean 0 and standard deviation 1.", "β means something else for every reward.",
           "scores not normalised", {"normalize_scores": False}, "large scores"),
    Detail("R3", "The reward model is normalised before training.", "A random head may be sure of its scores.",
           "reward model: not normalised first", {"normalize_before": False}, "reward model"),
    Detail("R3", "Its gain is trained.", "The head alone must find the scale.",
           "reward model: fixed gain", {"train_gain": False}, "reward model"),
    Detail("R3, N+15", "It is normalised again after training. N+ only shifts it.", "Its scale depends on the labels.",
           "reward model: shifted, not scaled", {"normalize_after": "chosen"}, "reward model"),
    Detail("P1", "Every log-probability uses the temperature.", "The KL is that of a policy that never acted.",
           "no temperature in log-probs", {"temperature_in_logprobs": False}, "temperature"),
    Detail("P2", "The value head starts at zero.", "Random values add noise to the first advantages.",
           "random value head", {"zero_value_head": False}, start_only=True),
    Detail("P2", "In 2019 the critic shares the policy's layers.", "Sharing saves memory, but the losses compete.",
           "shared critic", {"critic": "shared"}),
    Detail("P3", "Prompts are whole sentences.", "Responses start in mid-sentence.",
           "not measured: the toy MDP has no sentences"),
    Detail("P4", "Dropout is off.", "Two passes disagree, so the ratio and the KL are noisy.",
           "dropout on", {"dropout": True}),
    Detail("P4, N+7", "It is off in the reward model too.", "Its training is noisier.",
           "reward model: dropout on", {"dropout": True}, "reward model"),
    Detail("P5", "The reward reads a response only up to its stop.", "Text that nobody will see earns reward.",
           "reward reads past the stop", {"generate_past_stop": True, "score_past_stop": True}),
    Detail("P5", "A response that never stops scores −1.", "The policy does not learn to finish.",
           "no stop penalty", {"missing_stop": "ignore"}, "must stop"),
    Detail("P5", "The −1 replaces the score. TRL subtracts it.", "A good unfinished response keeps some reward.",
           "stop penalty subtracted", {"missing_stop": "subtract"}, "must stop"),
    Detail("P5", "A stop in the first few tokens does not count.", 'A response can end at "Mr."',
           "not measured: it changes which responses exist"),
    Detail("P6", "Rewards are not discounted: γ = 1.", "A late score counts less than an early KL penalty.",
           "discount γ = 0.8", {"gamma": 0.8}),
    Detail("GAE", "GAE's λ is 0.95, well above 0.", "Advantages inherit all the critic's errors.",
           "λ = 0", {"lam": 0.0}),
    Detail("GAE", "It is also below 1.", "Advantages have more variance.",
           "λ = 1", {"lam": 1.0}),
    Detail("P7", "A rollout is trained on for several epochs.", "More samples are needed.",
           "4 epochs, not 1", {"num_epochs": 4}),
    Detail("P7", "Micro-batches add up their gradients.", "A minibatch may not fit in memory.",
           "micro-batches of 16", {"micro_batch_size": 16}),
    Detail("P7", "The gradient's norm is not clipped.", "With a clip, a rare large gradient counts less.",
           "gradient norm clipped at 1", {"max_grad_norm": 1.0}, "reuse"),
    Detail("P8", "Each token's reward has a KL penalty.", "The policy collapses onto whatever scores best.",
           "no KL penalty", {"kl_coef": 0.0}),
    Detail("P8", "That penalty is the plain log-ratio, k1.", "As a reward, k3 hardly holds the policy back.",
           "k3 as the KL penalty", {"kl_estimator": "k3"}),
    Detail("P9, N+24", "In 2019 rewards are whitened, in N+ not.", "With masked tails, whitening adds a length term.",
           "rewards whitened", {"whiten_rewards": True}),
    Detail("P9, N+25", "Advantages are whitened.", "An error in the critic's level shifts every advantage.",
           "advantages not whitened", {"whiten_advantages": False}, "offset"),
    Detail("P9", "In 2019 each minibatch is whitened alone.", "Statistics of few rows are noisy.",
           "whole rollout whitened at once", {"whiten_per_minibatch": False}, "tiny minibatches"),
    Detail("P9", "The variance divides by n, not n − 1.", "Whitened values are a little smaller.",
           "variance divides by n − 1", {"whiten_ddof": 1}, "tiny minibatches"),
    Detail("PPO", "The importance ratio is clipped.", "Many steps on one rollout overfit it.",
           "no ratio clip", {"cliprange": math.inf}, "reuse"),
    Detail("PPO", "The critic is trained.", "There is no baseline, and λ acts as a discount.",
           "critic never trained", {"vf_coef": 0.0}),
    Detail("P10", "The value is clipped too.", "The critic can move far on one rollout.",
           "no value clip", {"cliprange_value": math.inf}, "offset, reuse"),
    Detail("P11", "β adapts to reach a target KL.", "A badly chosen β stays so.",
           "β fixed, twice too high", {"kl_target": 0.0}, "KL target"),
    Detail("Adam", "Adam adds ε as TensorFlow does.", "With PyTorch's form the first steps are larger.",
           "PyTorch's Adam", {"adam": "pytorch"}, "large steps"),
    Detail("Adam", "The same, with an ε that is large beside the gradients.", "The first steps are much larger.",
           "PyTorch's Adam, large ε", {"adam": "pytorch"}, "large ε"),
    Detail("Adam", "The reward model has TensorFlow's Adam too.", "Its first steps are larger.",
           "reward model: PyTorch's Adam", {"adam": "pytorch"}, "reward model"),
    Detail("Adam", "There is no weight decay. N+ has 0.01.", "Decay pulls towards 0, not towards the reference.",
           "weight decay 0.01", {"weight_decay": 0.01}, "reuse"),
    Detail("N+3", "The reward model's texts end in EOS.", "PPO reads its score at a token that it never trained on.",
           "reward model: no EOS", {"append_eos": False}, "reward model"),
    Detail("N+3", "They begin with a space.", "They are tokenised unlike the policy's.",
           "not measured: these tokens carry no spaces"),
    Detail("N+10", "The reward model's learning rate follows a cosine.", "Little: a straight line also falls to 0.",
           "reward model: cosine schedule", {"lr_schedule": "cosine"}, "reward model"),
    Detail("N+12", "The score is added one slot after EOS.", "Little: the critic has one slot more to learn.",
           "score added after the stop", {"score_slot": "after_stop"}),
    Detail("N+22", "The critic starts as a copy of the reward model.", "It must learn the scores from nothing.",
           "critic copies the policy", {"critic": "policy"}, "learned reward", start_only=True),
    Detail("N+22", "That copy's bias is trained. TRL's has none.", "Its other weights must correct its level.",
           "critic's bias trained", {"train_critic_bias": True}, "learned reward"),
    Detail("N+23", "Tokens after the stop are masked. In 2019 they are not.", "Tokens that cannot matter add noise.",
           "train past the stop", {"generate_past_stop": True, "train_past_stop": True}),
]  # fmt: skip
MEASURED = {detail.label: detail for detail in DETAILS if detail.change}

# ---- The experiments -------------------------------------------------------------------------------------------------


def start(name: str, **flags: Any) -> Any:
    """Set up the real ppo.py on a problem."""
    task = problem(name)
    world: dict[str, Any] = {"model": exact.folder(), "kl_coef": task.world.beta, "temperature": task.world.temperature}
    with exact.quietly():
        return ppo.setup(ppo.Config(**PLAIN | world | task.flags | flags), [task.reward], [PROMPT])


def learn(name: str, run: Any, watch: bool = False) -> list[dict[str, float]]:
    """Train a run, and return its exact metrics at the end. With `watch`, return those after every update."""
    measure, rows = problem(name).world.measure, []
    for update in range(1, run.cfg.num_updates + 1):
        torch.manual_seed(1000 * run.cfg.seed + update)  # for dropout
        exact.one_update(ppo, run, update)
        if watch or update == run.cfg.num_updates:
            rows.append(measure(run.policy))
    return rows


def short_run(name: str, seed: int, watch: bool = False, **flags: Any) -> list[dict[str, float]]:
    return learn(name, start(name, **SHORT | flags, seed=seed), watch)


def long_run(name: str, seed: int, watch: bool = False, **flags: Any) -> list[dict[str, float]]:
    return short_run(name, seed, watch, **LONG | flags)


@functools.cache
def solved(name: str, shared: bool) -> Any:
    """Return a long run on a problem, with every detail right. A shared critic needs a run of its own."""
    run = start(name, **SOLVE | ({"critic": "shared"} if shared else {}))
    learn(name, run)
    return run


def from_optimum(name: str, seed: int, watch: bool = False, **flags: Any) -> list[dict[str, float]]:
    run = start(name, **GENTLE | flags, seed=seed)
    source = solved(name, run.critic is None)
    # A critic that is never trained must not inherit a trained one's weights.
    for part in ("policy", "critic", "value_head") if run.cfg.vf_coef else ("policy",):
        if getattr(run, part) is not None:
            getattr(run, part).load_state_dict(getattr(source, part).state_dict())
    return learn(name, run, watch)


def train_reward_model(seed: int, **flags: Any) -> str:
    """Train the real rewards.py on choices between the reference's responses, and return the model's folder."""
    world, random = problem("letters").world, np.random.default_rng(seed)
    shown = random.choice(len(exact.TEXTS), (1024, 2), p=world.reference[0].exp().numpy())
    # Adding Gumbel noise and taking the larger is a Bradley-Terry choice. An extra "a" wins 88% of the time.
    best = (10 * world.rewards[0].numpy()[shown] + random.gumbel(size=shown.shape)).argmax(1)
    texts = [[exact.TEXTS[i] for i in pair] for pair in shown]
    rows = [{"prompt": PROMPT, "responses": pair, "best": int(i)} for pair, i in zip(texts, best, strict=True)]
    folder = str(Path(tempfile.mkdtemp(dir=exact.scratch().name)) / "reward")
    with exact.quietly():
        rewards.train(rewards.Config(**REWARD_MODEL | flags, model=exact.folder(), seed=seed, output_dir=folder), rows)
    return folder


def scores_under(folder: str) -> torch.Tensor:
    """Return the score [Y] that ppo.py would get from a reward model for each response."""
    run = problem("plain").world.setup(ppo, [folder])
    ends = {"lengths": exact.LENGTHS, "sampled": exact.LENGTHS, "stopped": (exact.IDS == exact.EOS).any(1)}
    return ppo.score(run, ppo.Rollout(examples=run.train_set * len(exact.IDS), response_ids=exact.IDS, **ends)).scores


def reward_model_optimum(name: str, seed: int, **flags: Any) -> list[dict[str, float]]:
    """Train a reward model, and judge the policy that a perfect trainer would make of it."""
    world, scores = problem(name).world, scores_under(train_reward_model(seed, **flags))
    return [world.measure((world.reference + scores / unit_beta(world)).log_softmax(1))]


def as_flags(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name} {value}".lower() for name, value in flags.items())


@dataclass
class Arm:
    """One side of a comparison. Details that have the same one share its runs."""

    experiment: Callable[..., list[dict[str, float]]]
    problem: str
    flags: dict[str, Any]

    def __call__(self, seed: int, **options: Any) -> list[dict[str, float]]:
        return self.experiment(self.problem, seed, **self.flags | options)

    def __str__(self) -> str:
        return f"{self.experiment.__name__}, {self.problem}: {as_flags(self.flags)}".strip()


def arms(detail: Detail) -> dict[str, tuple[Arm, Arm]]:
    """Return the experiments that apply to a detail. Each has an arm without the change, and one with it."""
    setting = SETTINGS[detail.setting]
    plans: dict[str, tuple[Callable, dict[str, Any]]] = {"short run": (short_run, setting.flags)}
    if setting.test == "closed form":
        plans = {"optimum test": (reward_model_optimum, setting.flags)}
    elif setting.test == "long run":
        plans["optimum test"] = long_run, setting.flags
    elif not detail.start_only:
        plans["optimum test"] = from_optimum, {k: v for k, v in setting.flags.items() if k not in GENTLE}
    return {
        name: (Arm(experiment, setting.problem, flags), Arm(experiment, setting.problem, flags | detail.change))
        for name, (experiment, flags) in plans.items()
    }


def stored() -> dict[str, dict[str, list[float]]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def run_study(details: Sequence[Detail]) -> None:
    results = stored()
    wanted = {str(arm): arm for detail in details for pair in arms(detail).values() for arm in pair}
    for key in tqdm([key for key in wanted if key not in results], unit="arm"):
        ends = [wanted[key](seed)[-1] for seed in SEEDS]
        results[key] = {name: [round(end[name], 3) for end in ends] for name in KEPT}
        lines = [f"{json.dumps(key)}: {json.dumps(row, separators=(',', ':'))}" for key, row in sorted(results.items())]
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


# ---- The table and the picture ---------------------------------------------------------------------------------------

VERDICTS = {"optimum": ("Changes the optimum", "C3"), "path": ("Changes only the path", "C0")}
VERDICTS |= {"none found": ("No effect found", "grey")}
PANELS = list(itertools.product(("short run", "optimum test"), SMALLEST_EFFECT))


def outcomes(detail: Detail, experiment: str, metric: str) -> np.ndarray:
    """Return the stored results [2, seeds], without the change and with it."""
    results = stored()
    return np.array([results[str(arm)][metric] for arm in arms(detail)[experiment]])


def effects(detail: Detail) -> dict[tuple[str, str], tuple[float, float]]:
    """Return the mean change, seed for seed, and half its 95% interval, for each experiment and metric."""
    keys = itertools.product(arms(detail), SMALLEST_EFFECT)
    changes = {key: np.diff(outcomes(detail, *key), axis=0)[0] for key in keys}
    return {key: (x.mean(), T_95 * x.std(ddof=1) / math.sqrt(len(x))) for key, x in changes.items()}


def verdict(detail: Detail) -> str:
    found = effects(detail).items()
    clear = {name for (name, metric), (mean, half) in found if abs(mean) > max(half, SMALLEST_EFFECT[metric])}
    return "optimum" if "optimum test" in clear else "path" if clear else "none found"


def signed(mean: float, half: float) -> str:
    return f"{mean:+z.2f} ± {half:.2f}".replace("-", "−")


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def settings_table() -> str:
    """Describe each setting, with the reward that it reaches when nothing is changed."""
    rows = []
    for name, setting in SETTINGS.items():
        detail = next(d for d in MEASURED.values() if d.setting == name and not d.start_only)
        ends = {experiment: f"{outcomes(detail, experiment, 'reward')[0].mean():.2f}" for experiment in arms(detail)}
        rows.append([name, setting.words, ends.get("short run", ""), ends["optimum test"], setting.test])
    return markdown(["setting", "what it is", "short run", "optimum test", "its form"], rows)


def table(explained: bool = False) -> str:
    """Return the measured effects as Markdown. With `explained`, list every detail and say what it is."""
    rows = []
    for detail in DETAILS if explained else MEASURED.values():
        words = [detail.tag, detail.what, detail.risk] if explained else [detail.tag]
        if not detail.change:
            rows.append([*words, detail.label, "", *[""] * len(PANELS), ""])
            continue
        found = effects(detail)
        figures = [signed(*found[key]) if key in found else "" for key in PANELS]
        change = f"{detail.label}<br>`{as_flags(detail.change)}`"
        rows.append([*words, change, detail.setting, *figures, verdict(detail)])
    header = ["tag", "the detail", "what is at stake"] if explained else ["tag"]
    return markdown([*header, "change", "setting", *(f"{name}: {metric}" for name, metric in PANELS), "effect"], rows)


def ranked(name: str) -> list[Detail]:
    """Return the details that have a verdict, with the one that loses most reward first."""
    experiment = "optimum test" if name == "optimum" else "short run"
    group = [detail for detail in MEASURED.values() if verdict(detail) == name]
    return sorted(group, key=lambda detail: effects(detail).get((experiment, "reward"), (math.inf,)))


def picture() -> Figure:
    """Draw every effect with its interval, grouped by verdict."""
    figure, axes = plt.subplots(1, len(PANELS), figsize=(11.5, 10), sharey=True, layout="constrained")
    labels: list[str] = []
    for name, (heading, colour) in VERDICTS.items():
        labels += ["", heading] if labels else [heading]
        for detail in ranked(name):
            for key, (mean, half) in effects(detail).items():
                axes[PANELS.index(key)].errorbar(mean, len(labels), xerr=half, fmt="o", markersize=4, color=colour)
            labels.append(f"{detail.label} [{detail.tag.split(',')[0]}]")
    axes[0].set_yticks(range(len(labels)), labels, fontsize="small")
    headings = dict(VERDICTS.values())
    for text in axes[0].get_yticklabels():
        if text.get_text() in headings:
            text.set(color=headings[text.get_text()], fontweight="bold", fontsize="medium")
    for axis, (experiment, metric) in zip(axes, PANELS, strict=True):
        axis.axvline(0, color="black", linewidth=0.6)
        axis.set(ylim=(len(labels), -1), xlabel="change in KL" if metric == "kl" else "change in the task's reward")
        axis.tick_params(axis="y", length=0)
        axis.grid(axis="y", color="0.93")
        plots.headline(axis, "After a short run" if experiment == "short run" else "Where training is headed")
    optimum, path, _ = (len(ranked(name)) for name in VERDICTS)
    point = f"Of {len(MEASURED)} changes to the details, {optimum} move the optimum and {path} only the path to it"
    figure.suptitle(f"{point}\n(a toy MDP; means of {len(SEEDS)} seeds with 95% intervals)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["run", "report"])
    if parser.parse_args().command == "run":
        torch.set_num_threads(1)  # Tensors this small only wait for a second thread.
        run_study(list(MEASURED.values()))
    else:
        print(settings_table(), table(), sep="\n\n")
        picture().savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
