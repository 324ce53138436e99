"""PPO for language models, with each implementation detail explained where it acts. Read minimal/ppo.py first.

Reinforcement learning from human feedback (RLHF) tunes a model on its own writing, towards what scores well.
Proximal policy optimisation (PPO) is the classic way to do it. The model being trained is the policy, pi.
A frozen copy of it is the reference, pi_ref. Over prompts x and responses y sampled from pi, we maximise

    E[ score(x, y) - kl_coef * (log pi(y | x) - log pi_ref(y | x)) ]

Averaged over those samples, the difference of logarithms is the KL divergence KL(pi || pi_ref), or just the KL:
how far the policy is from the reference. Penalising it keeps the policy from gibberish that happens to score well.
We cannot backpropagate through sampling. But E[R] is the sum over y of pi(y) * R(y), and grad pi = pi * grad log pi,
so for any reward R

    grad E[R] = E[ R * grad log pi(y | x) ]

This is the policy gradient: next-token training on the model's own samples, each multiplied by its reward.
An update is one batch of samples and all the optimiser steps that are taken on it. It has five stages:

    1. sample     The policy writes one response to each of B prompts. Together they are called a rollout.
    2. score      Each response gets one number, its score, from a reward function or from a reward model:
                  a network that was trained on people's judgements of texts.
    3. reward     Each token gets its part of the objective: its own KL penalty, and for the last one the score.
    4. estimate   A critic predicts the reward still to come, which is called the value. A token's advantage
                  estimates how much more reward came than the critic predicted. It takes the place of R above.
    5. optimize   For a few steps, make tokens with a positive advantage likelier and the others less likely,
                  within a limit, and train the critic to predict better.

Shapes:  B responses    P prompt tokens    T response tokens    V vocabulary    D hidden size
         N the tokens that a mask selects from a batch, laid end to end

Tags such as [P9] follow the blog post "The N Implementation Details of RLHF with PPO" (Huang, Liu and
von Werra), which describes OpenAI's original code of 2019: there G means general, R reward and P policy.
[N+23] is detail 23 of its sequel, the "N+" paper (arXiv 2403.17031). TRL is Hugging Face's trainer library.

Start reading at `train`, and come back to `Config` as you meet each setting. All of PPO is in this file.
What it imports from rlhf_support does the chores: it loads, pads, runs the models and the optimiser, logs and saves.
docs/changing.md says which function to change for what.

    python ppo.py                                   # distilgpt2 learns to be positive
    python ppo.py --temperature_in_logprobs false   # the same run with one detail wrong
    python ppo.py --model MODEL --dataset mine.csv --reward_funcs mine.py:reward   # See `choose_settings`.
"""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from rlhf_support import console, data, models, rollouts, runs, scoring, settings  # Missing? `pip install .` in a clone
from rlhf_support.console import InputError, require  # noqa: F401  (Names that are unused here are for your programs.)
from rlhf_support.data import next_prompts
from rlhf_support.models import make_optimizer, map_rows
from rlhf_support.rollouts import Example, Rollout, first_n, last_true, random_for  # noqa: F401
from rlhf_support.scoring import response_texts, turn_texts  # noqa: F401
from rlhf_support.settings import flag


@dataclass(kw_only=True)
class Config(settings.Settings):
    """Every setting of a run. A value that you give wins over the preset's, and that over the default here.

    A setting "by the task" stays None until `choose_settings` has seen the data, the model and the rewards.
    """

    preset: str | None = flag(None, "whose PPO to follow, with its stop rule: openai2019, tldr2024 or trl")
    model: str = flag("distilbert/distilgpt2", "hub name or folder of a causal or encoder-decoder model")
    seed: int = flag(1, "[G6] decides the order of prompts and every training sample")

    # Prompts
    dataset: str | None = flag(None, "a file, a data set folder or a hub name; if unset, built in")
    dataset_config: str | None = flag(None, "the data set's configuration")
    dataset_split: str = flag("train", "the data set's split")
    prompt_column: str = flag("prompt", "the column that holds text or chat messages")
    solution_column: str | None = flag(None, "the column, or a.b, that rewards get as `solution`")
    chat_template: bool = flag(None, "send each plain prompt as a user's chat message; by the task")
    chat_template_kwargs: dict = flag({}, """JSON for the template: '{"enable_thinking": false}'""")
    chat_template_date: str = flag(None, "the date that a template sees; if unset, today's")
    max_prompt_length: int | None = flag(None, "[G2] cut longer text, and skip longer chats; by the task")
    prompt_prefix: str = flag("", "[G1] text before each plain prompt")
    prompt_suffix: str = flag("", "[G1] text after each plain prompt")
    prompt_start_token: str | None = flag(None, "[P3] begin each plain prompt after this token")
    prompt_end_token: str | None = flag(None, "[P3] end each plain prompt with this token")

    # 1. Sampling
    num_updates: int = flag(40, "rollouts in the run; 0 only evaluates")
    batch_size: int = flag(32, "B, the responses in a rollout, over all processes")
    response_length: int = flag(None, "[G4] T, the most tokens in a response; by the task")
    temperature: float = flag(0.7, "[G4] below 1, likely tokens get likelier")
    stop_token: str = flag(None, "[P5] `eos`, `none`, or text that is exactly one token; by the task")
    stop_token_id: int | None = flag(None, "[P5] stop at this id instead")
    stop_text: str = flag("", "a turn also ends when it has written this text, such as </call>")
    stop_after: int = flag(None, "[P5] ignore earlier stops; if unset, up to 3 for a full stop, else 0")
    generate_past_stop: bool = flag(None, "[G4] sample all T tokens, even after the stop; by the task")
    train_past_stop: bool = flag(True, "[P5] train on the tokens after the stop, if there are any")
    temperature_in_logprobs: bool = flag(True, "[P1] log-probabilities use it; false is a mistake")
    position_ids: bool = flag(True, "[G3] positions skip padding; false is a mistake")
    dropout: bool = flag(False, "[P4] leave dropout on; true is a mistake")
    environment: str | None = flag(None, "file.py:function or module.function, which replies between turns")
    max_turns: int = flag(0, "the most turns that the policy gets in an episode; 0 for as many as fit in T")
    replay: str | None = flag(None, "take rollouts from this samples.jsonl in place of the sampler")

    # 2. Scoring
    reward_funcs: list[str] = flag(
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english",),
        "each is module.function, file.py:function, or a reward model's hub name or folder",
    )
    reward_weights: list[float] = flag((), "one for each reward; if unset, all are 1")
    reward_label: str = flag("positive", "the label to reward, of a classifier that has several")
    reward_messages: bool = flag(False, "under --chat_template, reward functions get messages")
    reward_pair: bool = flag(False, "reward models read prompt and response as a pair of texts")
    score_bare_prompt: bool = flag(True, "[G1] rewards see the prompt without prefix and suffix")
    score_past_stop: bool = flag(False, "[P5] rewards see the tokens after the stop too")
    missing_stop: Literal["replace", "subtract", "ignore"] = flag(None, "[P5] the penalty for no stop; by the task")
    missing_stop_penalty: float = flag(1.0, "[P5] the size of that penalty")
    normalize_scores: bool = flag(True, "[R3] the reference's scores get mean 0 and variance 1")
    normalize_samples: int = flag(128, "[R3] responses sampled to fix that scale")

    # 3. Rewards
    reference_model: str | None = flag(None, "measure the KL from this model, not from --model")
    kl_coef: float = flag(0.15, "[P8] the KL coefficient: the weight of the KL penalty")
    kl_estimator: Literal["k1", "k3"] = flag("k1", "[P8] how one token's KL is estimated")
    kl_target: float = flag(6.0, "[P11] adapt the coefficient to reach this KL; 0 keeps it fixed")
    kl_horizon: int = flag(10_000, "[P11] responses over which the coefficient adapts")
    score_slot: Literal["last_token", "after_stop"] = flag("last_token", "[N+12] where the score is added")

    # 4. Advantages
    critic: Literal["shared", "policy", "reward_model"] = flag(
        "shared", "[P2, N+22] a head on the policy, or on a copy of the policy or the reward model"
    )
    zero_value_head: bool = flag(True, "[P2] a new value head starts at zero, not at random")
    train_critic_bias: bool = flag(True, "[N+22] train the bias of a copied reward model's head")
    gamma: float = flag(1.0, "[P6] the discount on later rewards; see `gae`")
    lam: float = flag(0.95, "0 trusts the critic, and 1 the sampled rewards; see `gae`")
    whiten_rewards: bool = flag(None, "[P9] scale rewards to variance 1; by the task")
    whiten_advantages: bool = flag(True, "[P9] scale advantages to mean 0 and variance 1")
    whiten_per_minibatch: bool = flag(True, "[P9] whiten each minibatch, not the whole rollout")
    whiten_ddof: Literal[0, 1] = flag(0, "[P9] the variance divides by n minus this")

    # 5. Optimisation
    num_epochs: int = flag(1, "[P7] passes over a rollout")
    num_mini_batches: int = flag(2, "[P7] optimiser steps in a pass")
    cliprange: float = flag(0.2, "a token has no gradient once its probability has changed by this fraction")
    cliprange_value: float = flag(0.2, "[P10] how far a value is trained to move in one update")
    vf_coef: float = flag(0.1, "the weight of the critic's loss")
    entropy_coef: float = flag(0.0, "the weight of the entropy bonus")
    sampler_ratio_cap: float = flag(0.0, "correct for another sampler, with weights up to this; 0 for no correction")
    learning_rate: float = flag(1e-4, "Adam's learning rate at the first update")
    anneal_lr: bool = flag(True, "[G5] lower the learning rate in a straight line towards 0")
    adam: Literal["tensorflow", "pytorch"] = flag("tensorflow", "[Adam] where epsilon is added")
    adam_eps: float = flag(1e-5, "[Adam] epsilon")
    weight_decay: float = flag(0.0, "AdamW's weight decay")
    max_grad_norm: float = flag(0.0, "[P7] clip the gradient to this norm; 0 for no clipping")

    # Evaluation
    eval_every: int = flag(40, "updates between evaluations; 0 for none at all")
    eval_size: int = flag(128, "prompts held out, at most a fifth; or taken from --eval_dataset")
    eval_dataset: str | None = flag(None, "evaluate on all of this, and hold no prompts out")
    eval_split: str = flag("test", "the split of --eval_dataset, if it has several")
    eval_samples: int = flag(1, "responses to each held-out prompt: the k of pass@k")
    eval_greedy: bool = flag(False, "evaluation takes the likeliest token")
    eval_by: str | None = flag(None, "a column; evaluation also gives each reward's mean for each of its values")

    # Speed and memory
    micro_batch_size: int = flag(None, "[P7] rows in one forward pass; by the task")
    sample_batch_size: int = flag(64, "rows sampled at once, which needs far less memory a row")
    share_prompts: bool = flag(False, "read a prompt once if neighbouring rows repeat it")
    device: str = flag("auto", "cpu, cuda or mps; auto takes the best one present")
    bf16: bool = flag(False, "compute in bfloat16; trained weights stay float32")
    activation_checkpointing: bool = flag(False, "save memory by recomputing activations")

    # The run folder
    output_dir: str | None = flag(None, "the run folder; if unset, a new one under runs/")
    resume: bool = flag(False, "continue the run in --output_dir, or the newest unfinished one")
    save_every: int = flag(20, "updates between checkpoints; 0 saves only at the end")
    report_to: list[str] = flag((), "any of tensorboard, wandb and trackio")
    tracker_kwargs: dict = flag({}, """JSON keyed by tracker: '{"wandb": {"name": "my_run"}}'""")

    def __post_init__(self, preset_used: str | None) -> None:
        settings.apply_preset(self, PRESETS, preset_used)


# A preset is a dict of settings that reproduces one code base. It may hold any setting, though ours leave out the
# sizes and the learning rate.
# The defaults above are OpenAI's lm-human-preferences (Ziegler et al. 2019), the code that the blog describes. These
# four of its details work well only together, and only for a response that is one sentence.
SENTENCE_RULE = {"stop_token": ".", "generate_past_stop": True, "missing_stop": "replace", "whiten_rewards": True}
OPENAI_2019 = SENTENCE_RULE | settings.defaults(
    Config,
    """train_past_stop score_bare_prompt normalize_scores kl_coef kl_target score_slot critic train_critic_bias
    whiten_per_minibatch whiten_ddof adam adam_eps weight_decay""",
)
# The N+ paper's summarisation code changes these...
TLDR_2024 = OPENAI_2019 | {
    "stop_token": "eos",
    "train_past_stop": False,
    "score_bare_prompt": False,
    "normalize_scores": False,
    "kl_coef": 0.05,
    "kl_target": 0.0,
    "score_slot": "after_stop",
    "critic": "reward_model",
    "whiten_rewards": False,
    "whiten_per_minibatch": False,
    "adam": "pytorch",
    "weight_decay": 0.01,
}
# ...and TRL 1.12, the last TRL with a PPO trainer, changes these in turn.
TRL = TLDR_2024 | {
    "generate_past_stop": False,
    "missing_stop": "subtract",
    "train_critic_bias": False,
    "whiten_ddof": 1,
    "adam_eps": 1e-8,
    "weight_decay": 0.0,
}
PRESETS = {"openai2019": OPENAI_2019, "tldr2024": TLDR_2024, "trl": TRL}


def choose_settings(cfg: Config, task: runs.Task) -> Config:
    """Choose the settings that depend on the task. `fill` leaves alone any that you gave, or that a preset did."""
    if task.own_data:
        # Your prompts stay whole, and a chat model gets its template, unless they are slices of a book [P3].
        are_slices = cfg.prompt_start_token or cfg.prompt_end_token
        cfg = settings.fill(cfg, chat_template=bool(task.tokenizer.chat_template) and not are_slices)
        cfg = settings.fill(cfg, response_length=task.room_for_response(cfg, 64), micro_batch_size=8)
    else:
        cfg = settings.fill(cfg, chat_template=False, max_prompt_length=16, response_length=12, micro_batch_size=16)

    if task.own_data or task.has_reward_function:
        # A response ends where the model ends it, and your reward counts whether it has ended or not. Responses then
        # differ in length, and whitened rewards would add a hidden bonus or penalty for that: see stage 4.
        cfg = settings.fill(
            cfg, stop_token="eos", generate_past_stop=False, missing_stop="ignore", whiten_rewards=False
        )
    else:  # The built-in task is OpenAI's: continue a text by one sentence, which a model then judges.
        cfg = settings.fill(cfg, preset="openai2019", **SENTENCE_RULE)
    return settings.fill(cfg, stop_after=min(3, cfg.response_length // 4) if cfg.stop_token == "." else 0)


def train(
    cfg: Config,
    reward_funcs: Sequence | None = None,
    dataset: object = None,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    environment: Callable | None = None,
) -> "Run":
    """Run PPO and fill a run folder. The other arguments are objects to use in place of the names in `cfg`."""
    cfg, folder = runs.choose_folder(cfg, "ppo")
    run = setup(cfg, reward_funcs, dataset, model, tokenizer, environment)
    if not (folder / "config.json").exists():  # It is a new run.
        check_stop_penalty(run)
    with runs.open_log(run, cfg, folder, "ppo", globals().get("__file__")) as log:
        if log.extended and cfg.anneal_lr:
            rate = learning_rate_at(cfg, run.updates_done + 1)
            console.say(f"The learning rate anneals over {cfg.num_updates} updates now, and goes up to {rate:.2g}.")
        if runs.evaluation_is_due(run, 0):
            runs.record_evaluation(log, 0, evaluate(run))

        for update in runs.updates_left(run, log):  # 1, 2, ..., num_updates
            rollout, metrics = one_update(run, update)
            runs.record(run, log, update, rollout, metrics)
            if runs.evaluation_is_due(run, update):
                runs.record_evaluation(log, update, evaluate(run))
            runs.save_if_due(run, log, update)
    return run


def one_update(run: "Run", update: int, rollout: Rollout | None = None) -> tuple[Rollout, dict[str, float]]:
    """Go through the five stages, and return the rollout and the metrics. You may pass in the result of stage 1."""
    started = time.perf_counter()
    models.start_update(run.cfg, update)
    if rollout is None:
        rollout = sample(run, next_prompts(run, run.cfg.batch_size), update)  # 1
    rollout = score(run, rollout)  # 2
    rollout = assign_rewards(run, rollout)  # 3
    rollout = estimate_advantages(run.cfg, rollout)  # 4; by default `optimize` repeats it for each minibatch
    metrics = optimize(run, rollout, update)  # 5

    metrics |= rollout_metrics(run, rollout) | runs.sampler_metrics(run, rollout)
    run.kl_coef = adapt_kl_coef(run.cfg, run.kl_coef, metrics["objective/kl"])
    return rollout, metrics | {"time/update": time.perf_counter() - started}


@dataclass
class Run:
    """The models and data that the stages share. `setup` loads them."""

    cfg: Config
    tokenizer: Tokenizer
    policy: Model
    rewards: dict[str, Any]  # functions and reward models, by name
    train_set: list[Example]  # An Example is a prompt, as text and as token ids.
    eval_set: list[Example]
    stop_ids: Tensor = field(default_factory=Tensor)  # the tokens that end a response
    reference: Model = None
    critic: Model | None = None  # the critic's own transformer, or None if it shares the policy's
    value_head: Any = None  # a linear layer from a hidden state to a value
    optimizer: Any = None
    kl_coef: float = 0.0  # the current KL coefficient; cfg.kl_coef is where it began
    score_gain: float = 1.0  # See `fit_score_scale`.
    score_bias: float = 0.0
    prompts_drawn: int = 0
    updates_done: int = 0
    warned: set[str] = field(default_factory=set)
    environment: Callable | None = None  # a function that replies between the policy's turns
    from_object: bool = False  # whether the policy was passed in, and not loaded by name
    greedy: bool = False  # true only in the copy of the run that a greedy evaluation makes
    show_progress: bool = False  # true only in the copy that any evaluation makes


# A `Rollout` is a table with a row for each response. `rollout[rows]` picks rows, and `rollout.with_columns(...)`
# returns a copy with more columns. Each stage adds these, and you may add your own:
#
#     stage 1   examples                 [B]      the prompts
#               prompt_ids, prompt_mask  [B, P]   the mask is true at real tokens, and false at padding
#               uniform                  [B, T]   the random numbers that pick the tokens
#               response_ids, logprobs   [B, T]   the tokens, and their log-probabilities when they were sampled
#               response_mask            [B, T]   only with an environment: true at the tokens that the policy wrote
#               token_turns              [B, T]   likewise: each token's turn, from 1; a reply has the turn it answers
#               sampled, lengths         [B]      how many tokens there are, and how many up to and with the stop token
#               stopped                  [B]      whether there was a stop token
#               mask, value_mask         [B, T]   the positions where the policy, and the critic, are trained
#               slots                    [B]      the position that receives the score
#     stage 2   scores                   [B]
#               raw_scores               [B, R]   what each of the R rewards gave
#     stage 3   kl, rewards, values      [B, T]   the values are the critic's predictions before this update
#     stage 4   advantages, returns      [B, T]   what the policy and the critic are trained on; but see `optimize`
#               estimated                [B, 2, T]  a copy of those two, which tells `optimize` if you change them
#
# The table is small, so it stays on the CPU, and with several processes each holds all of it. Only the passes
# through models are split up. `map_rows(run, f, rollout)` does that: read it as `f(rollout)` without gradient.


# ---- 1. Sample -------------------------------------------------------------------------------------------------------


def sample(run: Run, examples: list[Example], key: object) -> Rollout:
    """Sample one response to each prompt. `key`, such as the update's number, seeds the random numbers."""
    cfg = run.cfg
    if cfg.replay:
        return make_rollout(run, examples, data.recorded_rows(examples), key)
    # [G2] Prompts are padded on the left, so that every response starts in the same column. Much code finds the
    # padding again by its id. If that id is also EOS, the end-of-sequence token, a real EOS is then hidden from
    # the loss. Our masks come from lengths, so the padding's id does not matter.
    rollout = data.pad_prompts(run, examples, key)
    # [G6] Processes that share a seed would all make the same draws, so OpenAI gave each its own seed. We draw a
    # random number for every row and position in advance, so it does not matter which process samples a row.
    uniform = random_for(cfg.seed, "sample", key).random((len(examples), cfg.response_length), np.float32)
    rollout = rollout.with_columns(uniform=torch.from_numpy(1 - uniform))
    rollout = add_masks(run, map_rows(run, partial(generate, run), rollout, cfg.sample_batch_size))
    if cfg.sampler_ratio_cap:  # See `sampler_weights`.
        rollout = rollout.with_columns(sampler_logprobs=rollout.logprobs)
    # In bfloat16, a token-by-token pass and a whole pass round differently, by enough to look like a change of
    # policy. Training uses whole passes, so the log-probabilities are taken again from one.
    if cfg.bf16:
        rollout = rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))
    return rollout


def generate(run: Run, batch: Rollout) -> Rollout:
    """Write responses a token at a time, and note each token's log-probability on the way."""
    cfg = run.cfg
    run = replace(run, stop_ids=run.stop_ids.to(run.policy.device))
    nothing_written = batch.with_columns(response_ids=batch.prompt_ids[:, :0])
    # The reader feeds the policy, first the prompts and then each new token, and keeps what has been written.
    reader = models.Reader(run, batch, model_inputs(run, run.policy, nothing_written, width=1))
    turns = scoring.Turns(run, batch)
    for t in range(cfg.response_length):
        logits = reader.next_logits()  # [B, V]
        # [G4] Each token is a plain draw from softmax(logits / temperature), and the loss assumes so. The library's
        # `generate` would obey the checkpoint's top-k, minimum length or repetition penalty, and we would be
        # training one distribution on samples from another.
        tokens = draw((logits / cfg.temperature).softmax(-1), reader.uniform[:, t])  # [B, 1]
        if run.greedy:
            tokens = logits.argmax(-1, keepdim=True)
        # With an environment, such as a tool, a response is an episode of several turns. When the policy stops, the
        # environment may reply. Its tokens take the place of the next draws, so one cache serves the whole episode.
        tokens = turns.insert_replies(reader.rows, tokens)
        reader.append(tokens, logprobs=log_softmax(cfg, logits).gather(1, tokens))
        finished = turns.end_turns(reader.rows, is_stop(run, reader.ids)[reader.rows, t])
        # [G4] OpenAI's code always samples T tokens, even past the token that ends a response. If what follows that
        # stop token is not trained on, a finished row can leave the batch, which only saves time.
        if settings.can_stop(cfg) and not cfg.generate_past_stop and reader.drop_rows(finished) == 0:
            break
    return turns.add_columns(reader.result())


def is_stop(run: Run, response_ids: Tensor) -> Tensor:
    """Mark the stop tokens [B, T]. Those before `stop_after` do not count, so an early "Mr." ends no response."""
    stops = torch.isin(response_ids, run.stop_ids)
    stops[:, : run.cfg.stop_after] = False
    return stops


def find_stops(run: Run, rollout: Rollout) -> Rollout:
    """Find where each response ends: with the first stop of its last turn or, if it has none, where sampling ended."""
    stops = (is_stop(run, rollout.response_ids) | data.text_stops(run, rollout)) & rollouts.in_last_turn(rollout)
    stopped = stops.any(1)
    first_stop = stops.int().argmax(1)
    return rollout.with_columns(stopped=stopped, lengths=torch.where(stopped, first_stop + 1, rollout.sampled))


def add_masks(run: Run, rollout: Rollout) -> Rollout:
    """Decide which positions are trained, and which one receives the score."""
    cfg = run.cfg
    rollout = find_stops(run, rollout)
    # [P5] In 2019 a response was cut at its stop token only for the reward model. The tokens after the stop were
    # trained like the rest, although they cannot change the score. The later presets mask them.
    trained = rollout.sampled if cfg.train_past_stop and cfg.generate_past_stop else rollout.lengths
    # An environment's tokens were not drawn from pi, so they have no part in the policy gradient. They leave gaps.
    mask = rollouts.policy_tokens(rollout, trained)

    # The score normally goes to the last trained token, and the critic is trained wherever the policy is.
    # [N+12] The N+ code and TRL put the score one position after the stop token, if there is room. The critic predicts
    # a position's value before it sees that position's token. So it first sees the whole response, stop included,
    # one position later. It is trained there too, and stage 4 carries the score back to the tokens before it:
    #
    #                   last_token          after_stop
    #     response      a  b  EOS  -  -     a  b  EOS  -  -
    #     mask          1  1   1   0  0     1  1   1   0  0
    #     value_mask    1  1   1   0  0     1  1   1   1  0
    #     slot                 ^                       ^
    slots = last_true(mask)
    if cfg.score_slot == "after_stop":
        slots = (last_true(rollouts.policy_tokens(rollout, rollout.lengths)) + 1).clamp(max=cfg.response_length - 1)
    value_mask = mask.scatter(1, slots[:, None], True)
    return rollout.with_columns(mask=mask, value_mask=value_mask, slots=slots)


def make_rollout(run: Run, examples: list[Example], rows: list[dict[str, Any]], key: object = "given") -> Rollout:
    """Do stage 1 with responses that were sampled elsewhere, as by an inference engine, or that were recorded.

    Each row has a list of `response_ids`. It may have a `response_mask` and `sampler_logprobs` of the same length.
    """
    rollout = add_masks(run, data.pad_responses(run, examples, rows, key))
    return rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))


# ---- Reading a response back: its log-probabilities and values -------------------------------------------------------


def model_inputs(run: Run, model: Model, batch: Rollout, width: int) -> dict[str, Any]:
    """Arrange a batch so that the model's last `width` outputs predict the first `width` response tokens."""
    # The output at a position predicts the next token. So all that we read about response token y[t] comes from
    # the position before it, and the last token is never fed in:
    #
    #     input     x0  x1  x2  y0  y1
    #     predicts          y0  y1  y2
    fed = batch.response_ids[:, : width - 1]
    ids = torch.cat([batch.prompt_ids, fed], 1)
    # Padding after a response needs no mask, because no token can attend to a later one.
    mask = torch.cat([batch.prompt_mask, torch.ones_like(fed)], 1)
    # [G3] A token's position is the number of real tokens before it: [pad, pad, a, b] gives [0, 0, 0, 1].
    # Left to itself a model counts the padding too, and GPT-2 then reads the prompt as if it began mid-page.
    positions = mask.cumsum(1) - mask
    if not run.cfg.position_ids:
        positions = torch.arange(ids.shape[1]).expand_as(ids)
    return models.adapt_inputs(run, model, ids, mask, positions, fed)


def log_softmax(cfg: Config, logits: Tensor) -> Tensor:
    """Turn logits [N, V] into the log-probabilities of the policy that does the sampling."""
    # [P1] We sample at a temperature, so the policy is the model at that temperature. Every log-probability needs
    # the same division, the reference's too. Without it, the KL and the gradient describe a policy that wrote
    # none of the samples.
    return (logits / cfg.temperature if cfg.temperature_in_logprobs else logits).log_softmax(-1)


def policy_forward(run: Run, model: Model, batch: Rollout) -> tuple[Tensor, Tensor, Tensor]:
    """Return three things: log pi of the trained tokens [B, T], log pi of all choices there [N, V], hidden states."""
    width = rollouts.longest(batch.value_mask)  # Later columns are unused, and need not go through the model.
    inputs = model_inputs(run, model, batch, width)
    logits, hidden, _ = models.predict(model, inputs, batch.mask[:, :width])  # [N, V] and [B, width, D]
    vocabulary = log_softmax(run.cfg, logits)
    tokens = batch.response_ids[batch.mask].to(logits.device)  # [N]
    return rollouts.unflatten(vocabulary.gather(1, tokens[:, None]), batch.mask), vocabulary, hidden


def critic_forward(run: Run, batch: Rollout, hidden: Tensor | None = None) -> Tensor:
    """Return values [B, T]. Value t is the reward that the critic expects from token t on, before it sees token t."""
    # [G1] The critic reads prompt and response together, and a linear head turns each hidden state into a value.
    # In 2019 those are the policy's own hidden states, which the caller may already have. The critic's loss then
    # trains the policy's layers too. [N+22] A separate critic doubles the memory, but cannot disturb the policy.
    width = rollouts.longest(batch.value_mask)
    if run.critic is not None or hidden is None:
        model = run.critic or run.policy
        inputs = model_inputs(run, model, batch, width)
        _, hidden, _ = models.predict(model, inputs, models.NO_LOGITS.expand(len(batch), width))
    return rollouts.unflatten(run.value_head(hidden[batch.value_mask[:, :width]].float()), batch.value_mask)


def logprobs_under(run: Run, model: Model, rollout: Rollout) -> Tensor:
    """Return a model's log-probabilities of a rollout's trained tokens [B, T], without gradient."""
    return map_rows(run, lambda batch: policy_forward(run, model, batch)[0], rollout)


# ---- 2. Score --------------------------------------------------------------------------------------------------------


def score(run: Run, rollout: Rollout) -> Rollout:
    """Give each response one number. It is NaN if every reward function declined to score the response."""
    cfg = run.cfg
    # [P5] People judged whole sentences, so the reward model is shown the text only as far as the stop token.
    # [G1, R1] It reads the prompt too. A causal reward model gives its score at the last token, which has seen all
    # the others. If there are several rewards, the score is their weighted sum.
    scored = rollout.sampled if cfg.score_past_stop and cfg.generate_past_stop else rollout.lengths
    rollout = scoring.call_rewards(run, rollout, scored)
    scores = run.score_gain * rollout.scores + run.score_bias  # See the next function.

    # [P5, N+23] A response that never stops is unlike anything the reward model was trained on, so its score means
    # little. A fixed low score in its place teaches the policy to finish. TRL keeps the score and subtracts the
    # penalty. (The blog calls this rejection sampling, but nothing is thrown away or sampled again.)
    missing = ~rollout.stopped & ~scores.isnan() & settings.can_stop(cfg)
    if cfg.missing_stop == "replace":
        scores[missing] = -cfg.missing_stop_penalty
        if missing.all():
            console.warn(run, "No response in a rollout stopped, so the penalty replaced every score.")
    elif cfg.missing_stop == "subtract":
        scores[missing] -= cfg.missing_stop_penalty
    return rollout.with_columns(scores=scores)


def fit_score_scale(run: Run) -> tuple[float, float]:
    """Return the gain and bias that give the reference's scores mean 0 and variance 1. `setup` calls this once."""
    # [R3] The scale of the scores is arbitrary, but the KL coefficient and the missing-stop penalty are fixed numbers.
    # Once scores are normalised, -1 means "one standard deviation below the usual", whatever is being scored. The
    # 2019 code measured this on samples that it did not cut at the stop, and we follow it. So a reward that depends
    # on the length starts away from 0. Scores that never vary are only shifted.
    # Before training the policy equals the reference, unless --reference_model names another.
    # `replace` copies the run, so that drawing these prompts does not move its place in the data.
    run = replace(run, policy=run.reference if run.cfg.reference_model else run.policy)
    rollout = sample(run, next_prompts(run, run.cfg.normalize_samples), "normalize")
    generated = rollout.sampled if run.cfg.generate_past_stop else rollout.lengths
    scores = scoring.call_rewards(run, rollout, generated).scores
    mean, variance = masked_moments(scores, ~scores.isnan(), ddof=0)
    gain = float(variance) ** -0.5 if variance.sqrt() > 1e-6 * mean.abs() else 1.0
    return gain, -gain * float(mean)


# ---- 3. Reward each token --------------------------------------------------------------------------------------------


def assign_rewards(run: Run, rollout: Rollout) -> Rollout:
    """Turn one score for each response into one reward for each token, and record the critic's values."""
    if hasattr(rollout, "sampler_logprobs"):  # Whoever sampled, pi_old is the policy as it is now.
        rollout = rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))
    # [P8] A reward model can be trusted only near the text that it was trained on. Left alone, the policy finds
    # gibberish that scores well. So each token is penalised for being likelier under pi than under pi_ref:
    #
    #     reward[t] = -kl_coef * (log pi(y[t]) - log pi_ref(y[t]))      and the score is added at its slot
    #
    # A response's rewards add up to the objective at the top of this file. They are computed once for a rollout,
    # and no gradient flows through them: the penalty acts by lowering a token's advantage.
    log_ratio = rollout.logprobs - logprobs_under(run, run.reference, rollout)
    kl = estimate_kl(log_ratio.where(rollout.mask, 0), run.cfg.kl_estimator)
    rewards = -run.kl_coef * kl
    rewards[torch.arange(len(rollout)), rollout.slots] += rollout.scores

    # Having no score is not the same as scoring 0. Such a response is masked whole, and teaches nothing.
    scored = ~rollout.scores.isnan()[:, None]
    rollout = rollout.with_columns(mask=rollout.mask & scored, value_mask=rollout.value_mask & scored)
    values = map_rows(run, partial(critic_forward, run), rollout)
    return rollout.with_columns(kl=kl, rewards=rewards.where(scored, 0), values=values)


def adapt_kl_coef(cfg: Config, kl_coef: float, kl: float) -> float:
    """Return the next rollout's KL coefficient, given the mean KL of this rollout's responses."""
    # [P11] It is easier to choose a KL than a KL coefficient. So the coefficient rises while the KL is above its
    # target, and falls while it is below:
    #
    #     kl_coef *= 1 + clip(kl / target - 1, -0.2, 0.2) * batch_size / horizon
    #
    # This is made for long runs. In the default run the coefficient moves by under 3%.
    if cfg.kl_target == 0:
        return kl_coef
    error = min(max(kl / cfg.kl_target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * cfg.batch_size / cfg.kl_horizon)


# ---- 4. Estimate advantages ------------------------------------------------------------------------------------------


def estimate_advantages(cfg: Config, rollout: Rollout) -> Rollout:
    """Add each token's advantage, which trains the policy, and its return, which trains the critic."""
    # [P9, N+24] To whiten is to rescale to mean 0 and variance 1. OpenAI whitened the rewards and then added their
    # mean back, which keeps the critic's targets at one scale. Each reward r becomes
    #
    #     r / std + mean * (1 - 1 / std)
    #
    # The second term is added once for each token. If responses are trained to different lengths, it is a hidden
    # bonus or penalty for length. OpenAI trained all T tokens of every response, and so was not affected.
    rewards = rollout.rewards
    if cfg.whiten_rewards in (True, None):  # It is None if `cfg` is your own object, and not the run's.
        rewards = whiten(rewards, rollout.value_mask, cfg.whiten_ddof, keep_mean=True)
    # The advantage estimates the reward from a token on, minus a baseline: the critic's value. Probabilities sum to
    # 1, so E[grad log pi] = 0. Subtracting any number that was known before the token was drawn therefore leaves
    # the expected gradient unchanged. Subtracting a good prediction removes much of its variance.
    advantages = gae(rewards, rollout.values, cfg.gamma, cfg.lam, rollout.value_mask)

    # Adding the value back gives the return: the estimated reward from a token on, which is the critic's target.
    returns = advantages + rollout.values
    # [P9, N+25] Whitened advantages make about half of the tokens likelier and half rarer, and give the gradient a
    # steady size however large the rewards are.
    if cfg.whiten_advantages:
        advantages = whiten(advantages, rollout.mask, cfg.whiten_ddof)
    estimated = torch.stack([advantages, returns], 1)
    return rollout.with_columns(advantages=advantages, returns=returns, estimated=estimated)


# ---- 5. Optimize -----------------------------------------------------------------------------------------------------


def optimize(run: Run, rollout: Rollout, update: int) -> dict[str, float]:
    """Train on one rollout, and return the mean statistics of its steps. Updates count from 1."""
    cfg = run.cfg
    steps = []
    # [P9] OpenAI did stage 4 inside the loss, so each minibatch was whitened with its own mean and variance.
    # So we repeat that stage for each minibatch, unless your own code has changed the advantages or the returns.
    repeat_stage_4 = cfg.whiten_per_minibatch and not has_own_advantages(run, rollout)

    # [P7] Sampling is slow, so a rollout is used for several optimiser steps. An epoch is one pass over it in a new
    # order, and each minibatch of that pass makes one step. OpenAI used four epochs. On a CPU training costs as
    # much as sampling, so our default is one.
    for epoch in range(cfg.num_epochs):
        order = random_for(cfg.seed, "epoch", update, epoch).permutation(len(rollout))
        for rows in np.array_split(order, cfg.num_mini_batches):
            minibatch = estimate_advantages(cfg, rollout[rows]) if repeat_stage_4 else rollout[rows]
            if minibatch.mask.any():
                stats = accumulate_gradients(run, minibatch, minibatch.mask.any(1))
                steps.append(stats | optimizer_step(run, update))
    run.updates_done = update
    return rollouts.average(steps)


def accumulate_gradients(run: Run, minibatch: Rollout, rows: Tensor) -> dict[str, float]:
    """Add up the gradient of a minibatch's loss from the given `rows`, and return its statistics."""
    # [P7] A minibatch may not fit in memory, so it goes through the model in micro-batches, shared among the
    # processes. Their gradients add up to the minibatch's, so their size changes the result only by rounding.
    stats = []
    with models.speed_ups(run):
        for batch in models.my_share(minibatch[rows], run.cfg.micro_batch_size):
            loss, batch_stats = compute_loss(run, batch, minibatch)
            loss.backward()
            stats.append({name: value.item() for name, value in batch_stats.items()})
    return models.sum_over_processes(run, stats)  # It sums the gradients too.


def compute_loss(run: Run, batch: Rollout, minibatch: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a micro-batch's part of its minibatch's loss, and its part of the statistics."""
    cfg = run.cfg
    # This is the only pass with a gradient. `batch.logprobs` and `batch.values` were recorded before this update's
    # first step. The policy of that moment, which sampled the rollout, is called pi_old. It is not the reference.
    logprobs, vocabulary, hidden = policy_forward(run, run.policy, batch)
    values = critic_forward(run, batch, hidden)[batch.value_mask]  # [N]

    log_ratio = (logprobs - batch.logprobs)[batch.mask]  # [N] log pi - log pi_old
    policy_losses, policy_clipped = policy_loss(log_ratio, batch.advantages[batch.mask], cfg.cliprange)
    policy_losses = policy_losses * sampler_weights(cfg, batch)[batch.mask]
    returns = batch.returns[batch.value_mask]
    value_losses, value_clipped = value_loss(values, batch.values[batch.value_mask], returns, cfg.cliprange_value)

    # Each loss is a mean over the whole minibatch, so we divide by the minibatch's count. A mean within the
    # micro-batch would give a token more weight when the responses beside it happen to be short.
    policy_term = policy_losses.sum() / minibatch.mask.sum()
    value_term = value_losses.sum() / minibatch.value_mask.sum()
    loss = policy_term + cfg.vf_coef * value_term  # One loss and one optimiser train both.
    # A bonus for entropy keeps the policy varied, so that it goes on exploring. It is off by default, since the KL
    # penalty holds one already: each reward includes -kl_coef * log pi, and the average of -log pi is the entropy.
    if cfg.entropy_coef:
        loss = loss - cfg.entropy_coef * entropy(vocabulary).sum() / minibatch.mask.sum()

    stats = loss_statistics(minibatch, log_ratio, vocabulary, values - returns, policy_clipped, value_clipped)
    return loss, {"ppo/loss/policy": policy_term, "ppo/loss/value": value_term} | stats


def optimizer_step(run: Run, update: int) -> dict[str, float]:
    """Take one Adam step on the gradients that have been added up."""
    cfg = run.cfg
    group = run.optimizer.param_groups[0]
    group["lr"] = learning_rate_at(cfg, update)

    # [Adam] m_hat and v_hat are Adam's running means of the gradient and of its square. TensorFlow, which OpenAI
    # used, adds epsilon at another point than PyTorch. At step t, with c = sqrt(1 - beta2^t), a weight moves by:
    #
    #     PyTorch      lr * m_hat / (sqrt(v_hat) + eps)
    #     TensorFlow   lr * m_hat / (sqrt(v_hat) + eps / c)
    #
    # At first c is 0.03, so TensorFlow's epsilon is 32 times larger, and weights with tiny gradients hardly move.
    # That acts as a warm-up. Under PyTorch's form they all take a full step at once, and the policy jumps.
    # Setting epsilon before each step turns PyTorch's form into TensorFlow's.
    if cfg.adam == "tensorflow":
        t = 1 + int(run.optimizer.state[group["params"][0]].get("step", 0))
        group["eps"] = cfg.adam_eps / math.sqrt(1 - group["betas"][1] ** t)
    # `step_if_finite` clips the gradient to --max_grad_norm, if that is set, and then lets the optimiser step.
    return {"optim/grad_norm": models.step_if_finite(run), "optim/learning_rate": group["lr"]}


def sampler_weights(cfg: Config, batch: Rollout) -> Tensor:
    """Return a weight [B, T] for each token's policy loss, which corrects for a sampler that is not the policy."""
    if not cfg.sampler_ratio_cap:
        return torch.ones_like(batch.logprobs)
    # An inference engine rounds differently, and may be some updates behind. Its samples are off-policy: drawn from
    # another distribution than the one that we train. Counting each pi_old / pi_sampler times corrects for that.
    # Truncated importance sampling caps this ratio, which adds some bias, so that no rare token can swamp the rest.
    require(hasattr(batch, "sampler_logprobs"), "--sampler_ratio_cap needs a rollout with `sampler_logprobs`.")
    return (batch.logprobs - batch.sampler_logprobs).where(batch.mask, 0).exp().clamp(max=cfg.sampler_ratio_cap)


def learning_rate_at(cfg: Config, update: int) -> float:
    if not cfg.anneal_lr:
        return cfg.learning_rate
    # [G5] The learning rate falls linearly, so that the policy settles. At the last update it is small, but not 0.
    require(1 <= update <= cfg.num_updates, f"Update {update} needs a larger num_updates.")
    return cfg.learning_rate * (1 - (update - 1) / cfg.num_updates)


# ---- The maths, as pure functions of tensors -------------------------------------------------------------------------


def draw(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token [B, 1] from each row of probabilities [B, V], given random numbers in (0, 1] [B]."""
    # Lay the probabilities end to end and see which one the number falls in. torch.multinomial does the
    # same job with V random numbers a row. With it, a PPO update takes 15% longer on a CPU.
    edges = probs.cumsum(-1)
    return torch.searchsorted(edges, uniform[:, None] * edges[:, -1:]).clamp(max=probs.shape[1] - 1)


def entropy(vocabulary: Tensor) -> Tensor:
    """Return the entropy [N], -sum of pi * log pi, given log pi of every choice [N, V]. It is 0 if one is certain."""
    return -(vocabulary.exp() * vocabulary.clamp(min=-1e4)).sum(-1).cpu()  # An impossible token adds 0, not 0 * -inf.


def estimate_kl(log_ratio: Tensor, estimator: str) -> Tensor:
    """Estimate KL(pi || pi_ref) from log pi(y) - log pi_ref(y), at tokens y that the policy sampled."""
    # The estimator called k1 is the log-ratio itself. Its mean is the KL, though one token's term can be negative.
    # k3 adds pi_ref / pi - 1, whose mean is 0. Then no term is negative, so k3 is the steadier measurement while
    # the models are close. But it is a poor penalty in the reward. k1 penalises a token that has become likelier
    # and rewards one that has become rarer, so both move back. k3 penalises both, so the rarer one is driven
    # further away, and the policy drifts almost freely. Notebook 7 derives this.
    return log_ratio if estimator == "k1" else log_ratio + torch.expm1(-log_ratio)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float, mask: Tensor | None = None) -> Tensor:
    """Return advantages [B, T] by generalised advantage estimation, passing over places where `mask` is false."""
    # Before token t the critic expected value[t]. After it, we have reward[t] and expect value[t+1] more. The
    # difference is the temporal-difference (TD) error. A token's advantage is its own TD error, plus a fading part
    # of the later ones:
    #
    #     td_error[t]  = reward[t] + gamma * value[t+1] - value[t]
    #     advantage[t] = td_error[t] + gamma * lam * advantage[t+1]
    #
    # With lam = 1 the later values cancel, and leave the sum of the rewards from t on, minus value[t]: unbiased,
    # but with high variance. With lam = 0 only one TD error is left: low variance, but biased while the critic is
    # wrong. [P6] A gamma below 1 would make later rewards count less, and so change the objective. It is 1.
    mask = torch.ones_like(rewards, dtype=torch.bool) if mask is None else mask
    advantages = torch.zeros_like(values + rewards)
    next_value = torch.zeros_like(values[:, 0])  # Nothing follows the last token.
    next_advantage = torch.zeros_like(next_value)
    for t in reversed(range(rewards.shape[1])):
        td_error = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = td_error + gamma * lam * next_advantage
        # An environment's reply takes no time: "t+1" is the policy's next token, however far away that is.
        next_value = values[:, t].where(mask[:, t], next_value)
        next_advantage = advantages[:, t].where(mask[:, t], next_advantage)
    return advantages.where(mask, 0)


def policy_loss(log_ratio: Tensor, advantages: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return PPO's loss for each token [N], and whether it was clipped."""
    # The importance ratio pi(y) / pi_old(y) says how much likelier a token has become since it was sampled. At the
    # first step it is 1, and the gradient of A * ratio is A * grad log pi(y): the policy gradient, with the advantage
    # A as the reward. At later steps the samples are out of date. A token that is now twice as likely would be drawn
    # twice as often, so the ratio counts it twice. PPO adds a limit:
    #
    #     loss = max(-A * ratio, -A * clip(ratio, 1 - cliprange, 1 + cliprange))
    #
    # The first term alone would move a token without limit, on the evidence of one sample. The second has no
    # gradient once the ratio is far enough from 1. Taking the larger stops training a token that has moved far
    # in the direction of its advantage, while one that has moved against it is still pulled back.
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - cliprange, 1 + cliprange)
    return plain.maximum(clipped), clipped > plain


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return the critic's loss for each position [N], and whether it was clipped."""
    # [P10] Half the squared error, clipped in the same way. Once a value has moved `cliprange` towards its return,
    # it is trained no further in this update, so that one noisy rollout cannot drag the critic far.
    #
    #     loss = 1/2 * max((value - return)^2, (clip(value, old - cliprange, old + cliprange) - return)^2)
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - cliprange, old_values + cliprange) - returns).square()
    return 0.5 * plain.maximum(clipped), clipped > plain


def whiten(values: Tensor, mask: Tensor, ddof: int = 0, keep_mean: bool = False) -> Tensor:
    """Rescale the entries where `mask` is true, all rows together, to mean 0 and variance 1. The rest become 0."""
    # [P9] TensorFlow's variance divides by n, and PyTorch's by n - 1. `ddof` is the number that is taken from n.
    mean, variance = masked_moments(values, mask, ddof)
    white = (values - mean) * torch.rsqrt(variance + 1e-8)
    return (white + mean if keep_mean else white).where(mask, 0)


def masked_moments(values: Tensor, mask: Tensor, ddof: int) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of the entries where `mask` is true. Too few entries give 0, not NaN."""
    kept = values[mask]
    mean = kept.sum() / max(len(kept), 1)
    return mean, (kept - mean).square().sum() / max(len(kept) - ddof, 1)


# ---- PPO's own set-up: its critic, its prompts and its statistics ----------------------------------------------------


def setup(
    cfg: Config,
    reward_funcs: Sequence | None = None,
    dataset: object = None,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    environment: Callable | None = None,
) -> Run:
    """Check the settings, and load the data and the models. Nothing is written."""
    settings.check_config(cfg, positive="normalize_samples")
    # One update can cut the KL coefficient by a fraction 0.2 * batch_size / kl_horizon, which must be less than all.
    require(not cfg.kl_target or cfg.batch_size < 5 * cfg.kl_horizon, "--kl_horizon must exceed --batch_size / 5.")
    cfg, task = runs.read_task(cfg, builtin_dataset, reward_funcs, dataset, model, tokenizer, environment)
    cfg = choose_settings(cfg, task)
    run = runs.load_run(Run, cfg, task, select_query)
    runs.check_sampler(run, sample, logprobs_under, log_softmax)  # Our passes must agree with the model's own.
    if not cfg.position_ids:  # Then padding uses up positions too.
        models.check_context(cfg, run.policy, data.prompt_width(run))

    run.reference = models.load_reference(run)
    run.kl_coef = cfg.kl_coef
    copied = add_critic(run)
    # [P4] Models stay in eval mode while they train, which turns dropout off and leaves gradients on. Dropout would
    # make two passes over the same tokens disagree, and the importance ratio would take that noise for learning.
    trained = nn.ModuleList([run.policy, run.value_head, run.critic]).train(cfg.dropout)
    run.optimizer = make_optimizer(cfg, trained)

    if cfg.normalize_scores:
        run.score_gain, run.score_bias = fit_score_scale(run)
        if cfg.replay:
            console.warn(run, "The scores' scale is fitted to the first replayed rows, unlike the recorded run's.")
    if copied:  # A copy of the reward model should predict scores on the scale that `score` gives them.
        gain = run.score_gain * (cfg.reward_weights or [1])[0]
        run.value_head.weight.data.mul_(gain)
        run.value_head.bias.data.mul_(gain).add_(run.score_bias)
    return run


def check_stop_penalty(run: Run) -> None:
    """Score 64 responses before training, and refuse a penalty that would hide the reward, or would be a prize."""
    cfg = run.cfg
    if cfg.missing_stop != "replace" or not settings.can_stop(cfg) or cfg.num_updates * cfg.batch_size < 64:
        return
    run = replace(run)  # a copy, so that drawing these prompts does not move the run's place in the data
    rollout = score(run, sample(run, next_prompts(run, 64), "stop penalty"))
    scores = rollout.scores[rollout.stopped]
    fixed = -cfg.missing_stop_penalty
    remedy = "Give --missing_stop ignore or subtract"
    fault = f"Only {len(scores)} of 64 responses stop, so nearly every score would be replaced by {fixed}."
    require(len(scores) > 3, f"{fault} {remedy}, or change --stop_token or --response_length.")
    is_prize = len(scores) < 64 and (scores.nanmean() < fixed or scores.nanmedian() < fixed)
    fault = f"Responses that stop score less than the {fixed} of those that do not, so the policy would learn to go on."
    require(not is_prize, f"{fault} {remedy}, or raise --missing_stop_penalty.")


def add_critic(run: Run) -> bool:
    """Give the run its critic and value head. Return whether they are a copy of the reward model."""
    cfg = run.cfg
    policy = run.policy
    reward, *others = run.rewards.values()
    # [N+22] The reward model already knows what a good response looks like, so a copy of it is a good first critic.
    # It must be the only reward, give one number, and read the policy's own tokens.
    copied = cfg.critic == "reward_model" and not others and isinstance(reward, scoring.RewardModel)
    copied = copied and reward.reads_ids and reward.label is None and not policy.config.is_encoder_decoder
    if copied:
        run.critic = copy.deepcopy(reward.model.base_model).float().requires_grad_(True)
    elif cfg.critic != "shared" and run.from_object:  # Its frozen weights are shared, to save memory.
        run.critic = copy.deepcopy(policy, {id(w): w for w in policy.parameters() if not w.requires_grad})
    elif cfg.critic != "shared":
        run.critic = models.load_model(transformers.AutoModel, cfg.model, policy.device)
    if cfg.critic == "reward_model" and not copied:
        console.say("The reward cannot be copied, so the critic starts as a copy of the policy.")

    torch.manual_seed(cfg.seed)  # Every process must draw the same head.
    output_layer = reward.model.score if copied else policy.get_output_embeddings()
    hidden_size = output_layer.weight.shape[1]  # D
    head = nn.Linear(hidden_size, 1)
    if copied:
        # [N+15] The bias starts as the constant that the reward model adds to its scores. [N+22] The N+ code trains
        # the bias. TRL's head has no bias, which is the same as keeping it fixed.
        head.weight.data.copy_(reward.model.score.weight)
        head.bias.requires_grad_(cfg.train_critic_bias).data.fill_(reward.offset)
    elif cfg.zero_value_head:
        # [P2] A random head would predict random values, and the first advantages would be mostly that noise.
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    run.value_head = head.to(policy.device)
    return copied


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


def select_query(cfg: Config, token_id: Callable[[str], int], ids: list[int], room: int) -> list[int]:
    """Choose at most `room` tokens of a text as its prompt. If none are returned, the text is skipped."""
    # [P3] A slice of a book begins and ends mid-sentence. With the full stop as both markers the prompt is whole
    # sentences, so the response starts a fresh one. A text that lacks a marker is of no use.
    if cfg.prompt_start_token:
        start = token_id(cfg.prompt_start_token)
        ids = (ids[ids.index(start) + 1 :] or ids) if start in ids else []
    ids = ids[:room]
    while cfg.prompt_end_token and ids and ids[-1] != token_id(cfg.prompt_end_token):
        ids.pop()
    return ids


def has_own_advantages(run: Run, rollout: Rollout) -> bool:
    """Say whether a rollout's advantages or returns are other than `estimate_advantages` left them."""
    found = [vars(rollout)[name] for name in ("advantages", "returns") if name in vars(rollout)]
    own = bool(found) and not ("estimated" in vars(rollout) and torch.stack(found, 1).equal(rollout.estimated))
    if own:
        console.warn(run, "Your advantages and returns are used as they are, without --whiten_per_minibatch.")
    return own


@torch.no_grad()
def loss_statistics(
    minibatch: Rollout,
    log_ratio: Tensor,
    vocabulary: Tensor,
    errors: Tensor,
    policy_clipped: Tensor,
    value_clipped: Tensor,
) -> dict[str, Tensor]:
    """Return a micro-batch's part of its minibatch's statistics. docs/metrics.md explains them."""
    num_tokens = minibatch.mask.sum()
    num_values = minibatch.value_mask.sum()
    _, variance = masked_moments(minibatch.returns, minibatch.value_mask, ddof=0)
    return {
        "ppo/policy/entropy": -vocabulary.exp().mul_(vocabulary).nansum().cpu() / num_tokens,
        "ppo/policy/approxkl": 0.5 * log_ratio.square().sum() / num_tokens,
        "ppo/policy/clipfrac": policy_clipped.sum() / num_tokens,
        "ppo/val/clipfrac": value_clipped.sum() / num_values,
        "ppo/val/error": errors.square().sum() / num_values,
        "ppo/val/var_explained": (1 - errors.square() / variance).sum() / num_values,
    }


def rollout_metrics(run: Run, rollout: Rollout) -> dict[str, float]:
    """Describe a rollout, under OpenAI's names. The KL is summed over each response."""
    kl = float(rollout.kl.sum(1).mean())
    mean_score = float(rollout.scores.nanmean())
    # The critic's explained variance is 0 if it only knows the mean return, and 1 if it is perfect. These values were
    # predicted before it trained on this rollout, so it cannot do well here by memorising.
    errors = (rollout.values - rollout.returns)[rollout.value_mask]
    _, variance = masked_moments(rollout.returns, rollout.value_mask, ddof=0)
    return runs.response_metrics(run, rollout) | {
        "ppo/val/rollout_var_explained": float(1 - errors.square().mean() / variance),
        "objective/score": mean_score,
        "objective/kl": kl,
        "objective/kl_coef": run.kl_coef,
        "objective/score_total": mean_score - run.kl_coef * kl,
    }


def evaluate(run: Run) -> dict[str, Any]:
    """Score responses to the held-out prompts. Every evaluation of every run has the same random numbers."""
    run = runs.for_evaluation(run)
    examples = [example for example in run.eval_set for _ in range(run.cfg.eval_samples)]
    with models.same_random_numbers(run.policy.device):  # for dropout, and for a reward or environment that draws some
        rollout = score(run, sample(run, examples, "eval"))
    kl = 0.0
    if not models.is_copy(run.policy, run.reference):
        log_ratio = rollout.logprobs - logprobs_under(run, run.reference, rollout)
        kl = float(log_ratio.where(rollout.mask, 0).sum(1).mean())
    return {"score": float(rollout.scores.nanmean()), "kl": kl} | runs.held_out_metrics(run, rollout)


# ---- The command line ------------------------------------------------------------------------------------------------


def parse_args(argv: Sequence[str] | None = None) -> Config:
    return settings.parse_flags(Config, PRESETS, __doc__, argv)


def main() -> None:
    runs.run_command(train, parse_args, if_interrupted="To go on from the last checkpoint, add --resume true.")


if __name__ == "__main__":
    main()
