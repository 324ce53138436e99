"""A toy MDP, small enough to solve, in which the real trainers can be compared with the exact answer.

The language has three words, a, b and c, and EOS, the token that ends a text. A response has at most five
tokens, so there are only 364 responses. One forward pass of a tiny transformer gives the probability of each,
and every expectation that RLHF must estimate from samples becomes a sum that we can simply add up:

    objective     J(pi) = E[reward] - beta * KL(pi || pi_ref)           averaged over the prompts
    optimum       pi*(y) = pi_ref(y) * exp(reward(y) / beta) / Z        Z makes the probabilities sum to 1
    gap closed    (J(pi) - J(pi_ref)) / (J(pi*) - J(pi_ref))            0 before training, and 1 at the optimum

Shapes:  X prompts    Y responses, all 364    T response tokens    V vocabulary    B sampled responses

    world = exact.World()
    run, history = world.train(ppo, gamma=0.8)   # the real ppo.py, with any of its settings
    print(history["gap_closed"][-1], world.measure(run.policy))
"""

import contextlib
import functools
import io
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

transformers.logging.disable_progress_bar()

# ---- The language and its task ---------------------------------------------------------------------------------------

WORDS, EOS, T = ["a", "b", "c", "<eos>"], 3, 5

# A response is up to four words and EOS, or five words that were truncated before any EOS came.
RESPONSES = [[*words, EOS][:T] for n in range(T + 1) for words in itertools.product(range(EOS), repeat=n)]
TEXTS = [" ".join(WORDS[token] for token in ids if token != EOS) for ids in RESPONSES]
IDS = torch.tensor([ids + [EOS] * (T - len(ids)) for ids in RESPONSES])  # [Y, T]
LENGTHS = torch.tensor([len(ids) for ids in RESPONSES])  # [Y] EOS included
MASK = torch.arange(T) < LENGTHS[:, None]  # [Y, T] true at real tokens

# The task is to repeat the prompt, so a longer prompt is harder. No prompt may be the start of another: the
# model sees one run of tokens, and could not tell where the prompt ended.
PROMPTS = ["a", "b c", "c a b"]


def repeats_prompt(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float]:
    """The toy MDP's usual reward: 1 if the response begins with the words of the prompt, and 0 if not."""
    return [float(completion.startswith(prompt)) for prompt, completion in zip(prompts, completions, strict=True)]


def index_of(response_ids: Tensor) -> Tensor:
    """Find sampled responses [B, T] among all responses, and return their places [B]. Tokens after EOS are ignored."""
    ended = (response_ids == EOS).cumsum(1) > 0
    return (response_ids.masked_fill(ended, EOS)[:, None] == IDS).all(-1).int().argmax(1)


# ---- The model -------------------------------------------------------------------------------------------------------


def new_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<eos>")


def new_model(like: Any = None) -> Any:
    """Return a two-layer GPT-2 with the weights of `like`, or else those of the reference, which never vary."""
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 64}
    config = transformers.GPT2Config(**sizes, bos_token_id=EOS, eos_token_id=EOS, tie_word_embeddings=False)
    with torch.random.fork_rng(devices=[]):  # Building a model should not use up the caller's random numbers.
        model = transformers.GPT2LMHeadModel(config)
    # The output layer starts small, so that the reference has preferences but rules nothing out.
    random, deviations = np.random.default_rng(0), {"lm_head": 0.04, "wte": 0.3, "wpe": 0.3}
    for name, weight in sorted(model.named_parameters()):
        if weight.dim() == 2:
            deviation = deviations.get(name.split(".")[-2], 0.1)
            weight.data.copy_(torch.from_numpy(random.normal(0, deviation, tuple(weight.shape))))
    if like is not None:
        model.load_state_dict(like.state_dict())
    return model.eval()


def flat_gradient(number: Tensor, model: Any) -> Tensor:
    """Return the gradient of a number with respect to all of a model's weights, as one vector."""
    return torch.cat([part.flatten() for part in torch.autograd.grad(number, [*model.parameters()])])


def save(folder: str | Path) -> str:
    """Write the untrained model, its tokenizer and prompts.txt to a folder, for a script's --model and --dataset."""
    new_model().save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    (Path(folder) / "prompts.txt").write_text("\n".join(PROMPTS) + "\n")
    return str(folder)


@functools.cache
def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()  # The cache keeps it alive until Python exits.


@functools.cache
def folder() -> str:
    """Return a temporary folder that `save` has filled."""
    return save(scratch().name)


# A prefix is what has been written when a token is chosen. There are 121, and each is the start of one of the
# 81 texts of four words. A causal model predicts after every position at once, so those 81 are all it must read.
FED, FED_ROW = IDS[:, :-1].masked_fill(IDS[:, :-1] == EOS, 0).unique(dim=0, return_inverse=True)  # [81, T - 1], [Y]
PREFIX = torch.stack([(IDS[:, :t] + 1) @ len(WORDS) ** torch.arange(t) for t in range(T)], 1)  # [Y, T] a number each

# ---- Settings for the real trainers ----------------------------------------------------------------------------------

SIZES: dict[str, Any] = {"num_updates": 200, "batch_size": 96, "num_mini_batches": 1}
SIZES |= {"learning_rate": 3e-3, "anneal_lr": True}
SIZES |= {"response_length": T, "max_prompt_length": 4, "stop_token": "eos", "eval_size": 0, "device": "cpu"}
# Without a preset, each script runs in a form that optimises J and nothing else.
PLAIN: dict[str, dict[str, Any]] = {
    "ppo": {"preset": "trl", "missing_stop": "ignore", "score_slot": "last_token", "critic": "policy"},
    "grpo": {"preset": "rloo"},
}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def one_update(script: Any, run: Any, update: int) -> tuple[Any, dict[str, float]]:
    """Take a run of ppo.py or grpo.py through its five stages. Return the rollout and the optimiser's statistics."""
    cfg, groups = run.cfg, hasattr(script, "next_groups")
    examples = script.next_groups(run) if groups else script.next_prompts(run, cfg.batch_size)
    rollout = script.score(run, script.sample(run, examples, update))
    if groups:
        rollout = script.replace_tied_groups(run, rollout, update)
    rollout = script.estimate_advantages(cfg, script.assign_rewards(run, rollout))
    stats = script.optimize(run, rollout, update)
    if not groups:
        run.kl_coef = script.adapt_kl_coef(cfg, run.kl_coef, rollout.kl.sum(1).mean().item())
    return rollout, stats


# ---- The exact answers -----------------------------------------------------------------------------------------------


class World:
    """One problem: a reward function, a KL coefficient beta, a temperature and some prompts.

    A `policy` is a model, a model's folder, or a table [X, Y] of every response's log-probability.
    """

    def __init__(
        self,
        reward: Callable = repeats_prompt,
        beta: float = 0.2,
        temperature: float = 1.0,
        prompts: Sequence[str] = PROMPTS,
    ) -> None:
        self.reward, self.beta, self.temperature, self.prompts = reward, beta, temperature, list(prompts)
        self.prompt_ids = [torch.tensor([WORDS.index(word) for word in prompt.split()]) for prompt in prompts]
        # The reward is called as the trainers call it, so it should accept **kwargs.
        scores = [reward(prompts=[x] * len(TEXTS), completions=TEXTS, completion_ids=RESPONSES) for x in prompts]
        self.rewards = torch.tensor(np.array(scores), dtype=torch.float64)  # [X, Y]
        with torch.no_grad():
            self.ref_token_logprobs = self.token_logprobs(new_model())  # [X, Y, T]
        self.reference = self.ref_token_logprobs.sum(-1)  # [X, Y]

    def vocabulary_logprobs(self, model: Any) -> Tensor:
        """Return the log-probabilities [X, Y, T, V] of all that could stand at each place, with gradient."""
        was_training, tables = model.training, []
        model.eval()
        for prompt in self.prompt_ids:
            ids = torch.cat([prompt.expand(len(FED), -1), FED], 1)
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[:, -T:]
            tables.append((logits.double() / self.temperature).log_softmax(-1)[FED_ROW])  # [Y, T, V]
        model.train(was_training)
        return torch.stack(tables)

    def token_logprobs(self, model: Any) -> Tensor:
        """Return the log-probability of each token of each response [X, Y, T], with gradient. Padding has 0."""
        tokens = IDS.expand(len(self.prompts), -1, -1)[..., None]
        return self.vocabulary_logprobs(model).gather(3, tokens)[..., 0].where(MASK, 0)

    def logprobs(self, policy: Any) -> Tensor:
        """Return the log-probability of each response [X, Y]. It is the sum over the response's tokens."""
        if isinstance(policy, (str, Path)):
            policy = transformers.AutoModelForCausalLM.from_pretrained(policy)
        return policy if isinstance(policy, Tensor) else self.token_logprobs(policy).sum(-1)

    def expect(self, policy: Any, quantity: Tensor) -> Tensor:
        """Return each prompt's expectation [X] of a quantity [X, Y] or [Y], over the policy's responses."""
        return (self.logprobs(policy).exp() * quantity).nansum(1)  # NaN is 0 * log 0, which counts as 0.

    def objective(self, policy: Any) -> Tensor:
        """Return J, with gradient."""
        logprobs = self.logprobs(policy)
        return self.expect(logprobs, self.rewards - self.beta * (logprobs - self.reference)).mean()

    def optimum(self, beta: float | None = None) -> Tensor:
        """Return the log-probabilities [X, Y] of the best of all policies, for this beta or another."""
        beta = self.beta if beta is None else beta
        # Without a penalty many policies tie. A tiny beta picks the one that is nearest to the reference.
        return (self.reference + self.rewards / max(beta, 1e-9)).log_softmax(1)

    @torch.no_grad()
    def measure(self, policy: Any) -> dict[str, float]:
        """Return a policy's exact metrics. Each is a mean over the prompts, and `reward/PROMPT` is one prompt's."""
        logprobs = self.logprobs(policy)
        start, now, best = map(self.objective, (self.reference, logprobs, self.optimum()))
        rewards = self.expect(logprobs, self.rewards)
        metrics = {
            "reward": rewards,
            "kl": self.expect(logprobs, logprobs - self.reference),
            "objective": now,
            "gap_closed": (now - start) / (best - start),
            "entropy": self.expect(logprobs, -logprobs),
            "length": self.expect(logprobs, LENGTHS),
            "stop_rate": self.expect(logprobs, (IDS == EOS).any(1)),
        }
        metrics |= {f"reward/{prompt}": reward for prompt, reward in zip(self.prompts, rewards, strict=True)}
        return {name: float(value.mean()) for name, value in metrics.items()}

    def frontier(self) -> tuple[np.ndarray, np.ndarray]:
        """Return KLs, and the highest reward that any policy can have at each. Each point is one beta's optimum."""
        points = [self.measure(self.optimum(beta)) for beta in np.geomspace(100, 0.01, 100) * float(self.rewards.std())]
        return np.array([point["kl"] for point in points]), np.array([point["reward"] for point in points])

    def gradient(self, model: Any) -> Tensor:
        """Return the gradient of J as one vector, in the order of `model.parameters()`. The model is left alone."""
        model = new_model(like=model)
        return flat_gradient(self.objective(model), model)

    def token_gradients(self, model: Any) -> Tensor:
        """Return the gradient of each token's log-probability [X, Y, T, weights]. It takes seconds for each prompt."""
        model = new_model(like=model)

        @functools.cache  # Many responses begin alike.
        def of_last(*ids: int) -> Tensor:
            logits = model(input_ids=torch.tensor([ids[:-1]]), use_cache=False).logits[0, -1]
            return flat_gradient((logits / self.temperature).log_softmax(0)[ids[-1]], model)

        table = torch.zeros(len(self.prompts), *IDS.shape, model.num_parameters())
        for (x, prompt), (y, t) in itertools.product(enumerate(self.prompt_ids), MASK.nonzero().tolist()):
            table[x, y, t] = of_last(*prompt.tolist(), *RESPONSES[y][: t + 1])
        return table

    @torch.no_grad()
    def values(self, model: Any) -> Tensor:
        """Return a perfect critic's values [X, Y, T]: the reward, less KL penalties, expected from token t on."""
        logprobs = self.token_logprobs(model)
        penalties = self.beta * (logprobs - self.ref_token_logprobs)
        to_come = self.rewards[..., None] - penalties.flip(2).cumsum(2).flip(2)
        # Average that over all the responses that share the tokens before t, weighting each by its probability.
        weights = logprobs.sum(2, keepdim=True).exp() * MASK
        zeros = torch.zeros(len(self.prompts), int(PREFIX.max()) + 1, dtype=torch.float64)
        total, mass = (zeros.index_add(1, PREFIX.flatten(), x.flatten(1)) for x in (weights * to_come, weights))
        return (total / mass)[:, PREFIX].where(MASK, 0)

    def setup(self, script: ModuleType, reward_funcs: Sequence[Any] | None = None, **overrides: Any) -> Any:
        """Set up ppo.py or grpo.py on this problem. Any field of its `Config` may be given, and so may other rewards.

        A `preset` brings its own algorithm, but the KL coefficient and the stop token stay those of the world.
        """
        settings = SIZES | {"model": folder(), "kl_coef": self.beta, "temperature": self.temperature}
        settings |= ({} if "preset" in overrides else PLAIN[script.__name__]) | overrides
        whole = {"micro_batch_size": settings["batch_size"], "sample_batch_size": settings["batch_size"]}
        with quietly():
            return script.setup(script.Config(**whole | settings), list(reward_funcs or [self.reward]), self.prompts)

    def scores(self, script: ModuleType, reward: Any) -> Tensor:
        """Return the score [X, Y] that a script would get for each response from a reward, such as a model's folder."""
        run = self.setup(script, [reward])
        examples = {example.prompt: example for example in run.train_set}
        columns = {"response_ids": IDS, "lengths": LENGTHS, "sampled": LENGTHS, "stopped": (IDS == EOS).any(1)}
        rollouts = [script.Rollout(examples=[examples[x]] * len(IDS), **columns) for x in self.prompts]
        return torch.stack([script.score(run, rollout).scores for rollout in rollouts]).double()

    def train(self, script: ModuleType, every: int = 10, **overrides: Any) -> tuple[Any, dict[str, np.ndarray]]:
        """Train as `setup` arranges, and return the run and its history. Nothing is printed or written.

        The history has the exact metrics before training, after every `every` updates and at the end, along with
        `update` and the optimiser's statistics for that update. It always judges by this world's reward and beta.
        """
        run = self.setup(script, **overrides)
        rows = [{"update": 0} | self.measure(self.reference)]
        for update in range(1, run.cfg.num_updates + 1):
            with quietly():
                _, stats = one_update(script, run, update)
            if update % every == 0 or update == run.cfg.num_updates:
                rows.append({"update": update} | self.measure(run.policy) | stats)
        names = dict.fromkeys(name for row in rows for name in row)
        return run, {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
