"""GRPO and its variants for language models, laid out like ppo.py. Read minimal/grpo.py first.

We tune a model on its own writing, towards what scores well. The model being trained is the policy, pi. A frozen
copy of it is the reference, pi_ref. Over prompts x and responses y sampled from pi, the aim is to maximise

    E[ score(x, y) - kl_coef * (log pi(y | x) - log pi_ref(y | x)) ]

Averaged over those samples, the difference of logarithms is the KL divergence KL(pi || pi_ref), or just the KL:
how far the policy is from the reference. The rloo preset maximises exactly this, and the others something close.
We cannot backpropagate through sampling. But E[R] is the sum over y of pi(y) * R(y), and grad pi = pi * grad log pi,
so for any reward R

    grad E[R] = E[ R * grad log pi(y | x) ]

This is the policy gradient: next-token training on the model's own samples, each multiplied by its reward.
Its variance is far lower if we first subtract the reward that is usual for the prompt.
PPO trains a second model, the critic, to say what reward to expect. Group relative policy optimisation (GRPO) has
none. It answers each prompt several times, and compares every response with the rest of its group. Each update:

    1. sample     The policy writes G responses to each of B / G prompts. Together they are called a rollout.
    2. score      A Python function, often a check of the answer, gives each response one number.
    3. reward     The reward is the score, less any penalty for length or for KL that the variant puts here.
    4. estimate   A response's advantage is its reward minus its group's mean. It takes the place of R.
    5. optimize   Make the responses with a positive advantage likelier, and the others less likely.

Shapes:  B responses    G group size    P prompt tokens    T response tokens    V vocabulary
         N the tokens that a mask selects from a batch, laid end to end

Each variant changes a line or two, tagged with its name:

    [GRPO]       arXiv 2402.03300   the original
    [Dr. GRPO]   arXiv 2503.20783   removes two biases, by length and by difficulty
    [DAPO]       arXiv 2503.14476   replaces groups that teach nothing, and lets rare tokens grow
    [GSPO]       arXiv 2507.18071   limits the change in a whole response, not in each token
    [CISPO]      arXiv 2506.13585   limits a token's weight, and never its gradient
    [RLOO]       arXiv 2402.14740   compares a response with the others only, and keeps PPO's objective

[TRL] is Hugging Face's trainer library. Tags such as [G4] are the numbers of details in the blog post "The N
Implementation Details of RLHF with PPO". There G means general and P policy; they are not the shapes above.

Start reading at `train`, and come back to `Config` as you meet each setting. All of GRPO is in this file.
What it imports from rlhf_support does the chores: it loads, pads, runs the models and the optimiser, logs and saves.
docs/changing.md says which function to change for what.

    python grpo.py                                # SmolLM2 learns to answer sums
    python grpo.py --preset dapo --num_epochs 2   # another variant, with steps enough for clipping to act
    python grpo.py --dataset problems.csv         # your own, with `prompt` and `solution`; see `choose_settings`
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel as Model
from transformers import PreTrainedTokenizerBase as Tokenizer

from rlhf_support import console, data, models, rollouts, runs, scoring, settings  # Missing? `pip install .` in a clone
from rlhf_support.console import InputError, require  # noqa: F401  (Names that are unused here are for your programs.)
from rlhf_support.data import next_prompts
from rlhf_support.models import map_rows
from rlhf_support.rollouts import Example, Rollout, first_n, last_true, random_for  # noqa: F401
from rlhf_support.scoring import response_texts, turn_texts  # noqa: F401
from rlhf_support.settings import flag


@dataclass(kw_only=True)
class Config(settings.Settings):
    """Every setting of a run. A value that you give wins over the preset's, and that over the default here.

    A setting "by the task" stays None until `choose_settings` has seen the data, the model and the rewards.
    """

    preset: str = flag("grpo", "the variant: grpo, dr_grpo, dapo, gspo, cispo or rloo")
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "hub name or folder of a causal or encoder-decoder model")
    seed: int = flag(1, "decides the order of prompts and every training sample")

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
    prompt_prefix: str = flag("", "text before each plain prompt")
    prompt_suffix: str = flag("", "text after each plain prompt")

    # 1. Sampling
    num_updates: int = flag(20, "rollouts in the run; 0 only evaluates")
    batch_size: int = flag(32, "B, the responses in a rollout, over all processes")
    num_generations: int = flag(4, "G, the responses to each prompt")
    response_length: int = flag(None, "T, the most tokens in a response; by the task")
    temperature: float = flag(1.0, "below 1, likely tokens get likelier")
    stop_token: str = flag("eos", "`eos`, `none`, or text that is exactly one token")
    stop_token_id: int | None = flag(None, "stop at this id instead")
    stop_text: str = flag("", "a turn also ends when it has written this text, such as </call>")
    stop_after: int = flag(0, "ignore stop tokens before this position")
    generate_past_stop: bool = flag(False, "sample all T tokens; this changes only the time")
    environment: str | None = flag(None, "file.py:function or module.function, which replies between turns")
    max_turns: int = flag(0, "the most turns that the policy gets in an episode; 0 for as many as fit in T")
    replay: str | None = flag(None, "take rollouts from this samples.jsonl in place of the sampler")

    # 2. Scoring
    reward_funcs: list[str] = flag(
        ("rewards.accuracy_reward",),
        "each is module.function, file.py:function, or a reward model's hub name or folder",
    )
    reward_weights: list[float] = flag((), "one for each reward; if unset, all are 1")
    reward_label: str = flag("positive", "the label to reward, of a classifier that has several")
    reward_messages: bool = flag(False, "under --chat_template, reward functions get messages")
    reward_pair: bool = flag(False, "reward models read prompt and response as a pair of texts")
    score_bare_prompt: bool = flag(False, "rewards see the prompt without prefix and suffix")
    dynamic_sampling: bool = flag(False, "[DAPO] replace zero-variance groups with groups for new prompts")
    max_sampling_rounds: int = flag(3, "[DAPO] the most rollouts sampled for one update")

    # 3. Rewards
    reference_model: str | None = flag(None, "measure the KL from this model, not from --model")
    kl_coef: float = flag(0.04, "the weight of the KL penalty; at 0, training needs no reference")
    kl_in: Literal["loss", "reward"] = flag("loss", "[GRPO, RLOO] where the KL is penalised")
    overlong_buffer: int = flag(None, "[DAPO] tokens with a length penalty; if unset, T/5 under dapo, else 0")
    mask_truncated: bool = flag(False, "[DAPO] do not train on truncated responses")

    # 4. Advantages
    baseline: Literal["mean", "leave_one_out", "none"] = flag("mean", "[GRPO, RLOO] what a reward is compared with")
    advantage_scale: Literal["group", "batch", "none"] = flag("group", "[Dr. GRPO] whose standard deviation divides")

    # 5. Optimisation
    num_epochs: int = flag(1, "passes over a rollout")
    num_mini_batches: int = flag(1, "optimiser steps in a pass")
    loss_average: Literal["sequence", "token", "constant"] = flag("sequence", "[Dr. GRPO, DAPO] how tokens are weighed")
    ratio_level: Literal["token", "sequence", "product"] = flag(
        "token", "[GSPO, RLOO] a ratio for each token, or their geometric mean, or their product"
    )
    clip_low: float = flag(0.2, "the importance ratio is clipped this far below 1")
    clip_high: float = flag(0.2, "[DAPO] and this far above 1")
    cispo_cap: float = flag(0.0, "[CISPO] cap the ratio here; 0 clips the loss as PPO does")
    kl_bias_correction: bool = flag(False, "[TRL] correct the gradient of the KL in the loss")
    entropy_coef: float = flag(0.0, "the weight of the entropy bonus")
    sampler_ratio_cap: float = flag(0.0, "correct for another sampler, with weights up to this; 0 for no correction")
    learning_rate: float = flag(1e-5, "Adam's learning rate at the first update")
    anneal_lr: bool = flag(False, "lower the learning rate in a straight line towards 0")
    adam_eps: float = flag(1e-8, "Adam's epsilon")
    weight_decay: float = flag(0.0, "AdamW's weight decay")
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 for no clipping")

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
    share_prompts: bool = flag(True, "read a group's prompt once, not once for each response")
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


# A preset is a dict of settings that reproduces one paper. It may hold any setting, though ours leave out the
# sizes and the learning rate.
GRPO = settings.defaults(
    Config,
    """stop_token dynamic_sampling kl_coef kl_in mask_truncated baseline advantage_scale
    loss_average ratio_level clip_low clip_high cispo_cap""",
)
# The later papers drop the reference. A learned scorer, or reward model, can be fooled by unfamiliar text, so it needs
# the KL penalty. A check of the answer needs it less, although the policy will still exploit any hole in the check.
NO_KL = GRPO | {"kl_coef": 0.0}
RLOO = {"kl_coef": 0.05, "kl_in": "reward", "baseline": "leave_one_out", "advantage_scale": "none"}
PRESETS = {
    "grpo": GRPO,
    "dr_grpo": NO_KL | {"advantage_scale": "none", "loss_average": "constant"},
    "dapo": NO_KL | {"loss_average": "token", "clip_high": 0.28, "mask_truncated": True, "dynamic_sampling": True},
    "gspo": NO_KL | {"ratio_level": "sequence", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": NO_KL | {"loss_average": "token", "cispo_cap": 5.0},
    "rloo": GRPO | RLOO | {"ratio_level": "product"},
}


def choose_settings(cfg: Config, task: runs.Task) -> Config:
    """Choose the settings that depend on the task. `fill` leaves alone any that you gave, or that a preset did."""
    if task.own_data:  # Your prompts stay whole, a chat model gets its template, and an answer has room for its steps.
        cfg = settings.fill(cfg, chat_template=bool(task.tokenizer.chat_template))
        cfg = settings.fill(cfg, response_length=task.room_for_response(cfg, 256), micro_batch_size=4)
    else:  # The built-in sums are chats already, and have short answers.
        cfg = settings.fill(cfg, chat_template=False, max_prompt_length=256, response_length=14, micro_batch_size=16)
    return settings.fill(cfg, overlong_buffer=cfg.response_length // 5 if cfg.preset == "dapo" else 0)


def train(
    cfg: Config,
    reward_funcs: Sequence | None = None,
    dataset: object = None,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    environment: Callable | None = None,
) -> "Run":
    """Run GRPO and fill a run folder. The other arguments are objects to use in place of the names in `cfg`."""
    cfg, folder = runs.choose_folder(cfg, "grpo")
    run = setup(cfg, reward_funcs, dataset, model, tokenizer, environment)
    with runs.open_log(run, cfg, folder, "grpo", globals().get("__file__")) as log:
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
        rollout = sample(run, next_groups(run), update)  # 1
    rollout = score(run, rollout)  # 2
    metrics = score_metrics(run, rollout)  # now, before the next line picks among the groups
    rollout = replace_tied_groups(run, rollout, update)
    rollout = assign_rewards(run, rollout)  # 3
    rollout = estimate_advantages(run.cfg, rollout)  # 4
    metrics |= optimize(run, rollout, update)  # 5

    metrics |= kl_metrics(run, rollout) | runs.sampler_metrics(run, rollout)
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
    reference: Model = None  # None if training has no use for one
    optimizer: Any = None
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
#               mask                     [B, T]   the tokens that are trained
#     stage 2   scores                   [B]
#               raw_scores               [B, R]   what each of the R rewards gave
#     stage 3   rewards, kl              [B]
#               ref_logprobs             [B, T]   under the reference, if there is one
#     stage 4   advantages               [B]      you may also give [B, T], one for each token
#     stage 5   weights                  [B, T]   each token's weight in its minibatch's loss; yours multiply it
#
# The table is small, so it stays on the CPU, and with several processes each holds all of it. Only the passes
# through models are split up. `map_rows(run, f, rollout)` does that: read it as `f(rollout)` without gradient.


# ---- 1. Sample -------------------------------------------------------------------------------------------------------


def next_groups(run: Run) -> list[Example]:
    """Take B / G prompts and repeat each G times. A group's rows stay next to each other throughout."""
    cfg = run.cfg
    if cfg.replay:  # Stored samples already have every row.
        return next_prompts(run, cfg.batch_size)
    prompts = next_prompts(run, cfg.batch_size // cfg.num_generations)
    return [example for example in prompts for _ in range(cfg.num_generations)]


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
    """Train each response's tokens, including its stop token: otherwise the policy would never learn to stop."""
    rollout = find_stops(run, rollout)
    # An environment's tokens were not drawn from pi, so they have no part in the policy gradient. They leave gaps.
    return rollout.with_columns(mask=rollouts.policy_tokens(rollout, rollout.lengths))


def make_rollout(run: Run, examples: list[Example], rows: list[dict[str, Any]], key: object = "given") -> Rollout:
    """Do stage 1 with responses that were sampled elsewhere, as by an inference engine, or that were recorded.

    Each row has a list of `response_ids`. It may have a `response_mask` and `sampler_logprobs` of the same length.
    """
    rollout = add_masks(run, data.pad_responses(run, examples, rows, key))
    return rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))


# ---- Reading a response back: its log-probabilities ------------------------------------------------------------------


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
    return models.adapt_inputs(run, model, ids, mask, positions, fed)


def log_softmax(cfg: Config, logits: Tensor) -> Tensor:
    """Turn logits [N, V] into the log-probabilities of the policy that does the sampling."""
    # [P1] We sample at a temperature, so the policy is the model at that temperature. Every log-probability needs
    # the same division, the reference's too. Without it, the KL and the gradient describe a policy that wrote
    # none of the samples.
    return (logits / cfg.temperature).log_softmax(-1)


def policy_forward(run: Run, model: Model, batch: Rollout) -> tuple[Tensor, Tensor]:
    """Return log pi of the trained tokens [B, T], and log pi of the whole vocabulary at each of them [N, V]."""
    width = rollouts.longest(batch.mask)  # Later columns are unused, and need not go through the model.
    inputs = model_inputs(run, model, batch, width)
    logits, _, _ = models.predict(model, inputs, batch.mask[:, :width])  # [N, V]
    vocabulary = log_softmax(run.cfg, logits)
    tokens = batch.response_ids[batch.mask].to(logits.device)  # [N]
    return rollouts.unflatten(vocabulary.gather(1, tokens[:, None]), batch.mask), vocabulary


def logprobs_under(run: Run, model: Model, rollout: Rollout) -> Tensor:
    """Return a model's log-probabilities of a rollout's trained tokens [B, T], without gradient."""
    return map_rows(run, lambda batch: policy_forward(run, model, batch)[0], rollout)


# ---- 2. Score --------------------------------------------------------------------------------------------------------


def score(run: Run, rollout: Rollout) -> Rollout:
    """Give each response one number. It is NaN if every reward function declined to score the response."""
    return scoring.call_rewards(run, rollout, rollout.lengths)  # Several rewards are added up.


def replace_tied_groups(run: Run, rollout: Rollout, update: int) -> Rollout:
    """Under dynamic sampling, replace the zero-variance groups: those whose scores are all equal, or tied."""
    # [DAPO] If a group's answers are all correct or all wrong, no score beats another, so the scores teach nothing.
    # That happens more often as the policy improves. Dynamic sampling tries new prompts until the batch is full of
    # groups that differ. The rounds are limited, because on a solved or hopeless task they would never end.
    cfg = run.cfg
    size = cfg.num_generations
    if not cfg.dynamic_sampling or cfg.replay:
        return rollout
    for attempt in range(1, cfg.max_sampling_rounds):
        if not is_tied(rollout.scores.view(-1, size)).any():
            break
        pool = rollouts.concatenate([rollout, score(run, sample(run, next_groups(run), (update, attempt)))])
        tied = is_tied(pool.scores.view(-1, size)).repeat_interleave(size)  # [2 * B]
        rollout = pool[tied.argsort(stable=True)[: cfg.batch_size]]  # Groups whose rewards differ sort first.
    return rollout


# ---- 3. Reward each response -----------------------------------------------------------------------------------------


def assign_rewards(run: Run, rollout: Rollout) -> Rollout:
    """Take the penalties for length and KL from each score, and mask the responses that should teach nothing."""
    cfg = run.cfg
    rewards = rollout.scores
    if hasattr(rollout, "sampler_logprobs"):  # Whoever sampled, pi_old is the policy as it is now.
        rollout = rollout.with_columns(logprobs=logprobs_under(run, run.policy, rollout))
    if is_tied(rewards.view(-1, cfg.num_generations)).all():
        console.warn(run, "A rollout had only zero-variance groups, which teach nothing. Is the task too hard or easy?")
    # [DAPO] A response that is truncated at the limit is simply marked wrong, and the policy cannot tell why. A penalty
    # that grows from 0 to 1 over the last `overlong_buffer` tokens teaches it to finish in time.
    if cfg.overlong_buffer:
        written = rollouts.policy_tokens(rollout, rollout.lengths).sum(1)
        excess = written - (cfg.response_length - cfg.overlong_buffer)
        rewards = rewards - excess.clamp(min=0) / cfg.overlong_buffer

    if cfg.kl_coef:
        # The KL penalty keeps the policy close to the reference, so that it does not lose its English for the sake
        # of the score. A response's log pi - log pi_ref is an estimate of the KL, known as k1.
        ref_logprobs = logprobs_under(run, run.reference, rollout)
        kl = (rollout.logprobs - ref_logprobs).where(rollout.mask, 0).sum(1)
        rollout = rollout.with_columns(ref_logprobs=ref_logprobs, kl=kl)
        # [RLOO] As in PPO, k1 comes out of the reward, which gives exactly the objective at the top of this file.
        # GRPO uses a different penalty, in `compute_loss`, which leads to a somewhat different policy.
        if cfg.kl_in == "reward":
            rewards = rewards - cfg.kl_coef * kl

    # Having no score is not the same as scoring 0, so such a response is masked whole.
    # [DAPO] One that was truncated may be masked too, as its reasoning could be sound. Its reward still lowers its
    # group's mean, and so raises the advantages of the responses that finished.
    trained = ~rewards.isnan()
    if cfg.mask_truncated:
        trained &= rollout.stopped
        if not rollout.stopped.any():
            console.warn(run, "No response in a rollout stopped, so all were masked. Raise --response_length.")
    return rollout.with_columns(rewards=rewards, mask=rollout.mask & trained[:, None])


# ---- 4. Estimate advantages ------------------------------------------------------------------------------------------


def estimate_advantages(cfg: Config, rollout: Rollout) -> Rollout:
    """Add each response's advantage: how much better it did than is usual for its prompt."""
    rewards = rollout.rewards.view(-1, cfg.num_generations)  # [B / G, G]
    # Probabilities sum to 1, so E[grad log pi] = 0. Subtracting a baseline b from the reward therefore leaves the
    # expected gradient unchanged, provided that b does not depend on the response. It usually lowers the variance.
    # [GRPO] PPO learns b with its critic. GRPO estimates it by the group's mean. That bends the rule, since the mean
    # includes the response itself, but subtracting it only shrinks the expected gradient by (G - 1) / G.
    advantages = rewards
    if cfg.baseline != "none":
        advantages = rewards - rewards.nanmean(1, keepdim=True)
        # The mean of [0.1, 0.1, 0.1] can round to another number, and the division below would magnify that error.
        advantages[is_tied(rewards)] = 0
    # [RLOO] Comparing a response with the mean of the n - 1 others avoids that shrinking. It works out as the same
    # number times n / (n - 1).
    if cfg.baseline == "leave_one_out":
        count = (~rewards.isnan()).sum(1, keepdim=True)
        advantages = advantages * count / (count - 1).clamp(min=1)

    # [GRPO] Dividing by the group's standard deviation makes the reward's units irrelevant.
    # [Dr. GRPO] But that deviation is small for a prompt that is nearly always right or nearly always wrong. Such
    # prompts gain weight relative to the others, which changes the objective. So Dr. GRPO does not divide.
    if cfg.advantage_scale != "none":
        compared = rewards if cfg.advantage_scale == "group" else rewards.view(1, -1)
        advantages = advantages / (deviation(compared) + 1e-4)
    return rollout.with_columns(advantages=advantages.nan_to_num(0).flatten())


# ---- 5. Optimize -----------------------------------------------------------------------------------------------------


def optimize(run: Run, rollout: Rollout, update: int) -> dict[str, float]:
    """Train on one rollout, and return the mean statistics of its steps. Updates count from 1."""
    cfg = run.cfg
    steps = []
    rate = learning_rate_at(cfg, update)
    run.optimizer.param_groups[0]["lr"] = rate
    # [P7] Sampling is slow, so a rollout can be used for several optimiser steps. An epoch is one pass over its
    # groups in a new order, and each minibatch of that pass makes one step.
    groups = torch.arange(len(rollout)).view(-1, cfg.num_generations)
    for epoch in range(cfg.num_epochs):
        order = random_for(cfg.seed, "epoch", update, epoch).permutation(len(groups))
        for rows in groups[order].flatten().tensor_split(cfg.num_mini_batches):
            minibatch = rollout[rows]
            weights = token_weights(minibatch.mask, cfg.loss_average)
            if hasattr(minibatch, "weights"):  # your own, for each response [B] or each token [B, T]
                weights = weights * minibatch.weights.view(len(minibatch), -1)
            minibatch = minibatch.with_columns(weights=weights)
            if minibatch.mask.any():
                stats = accumulate_gradients(run, minibatch, has_gradient(cfg, minibatch))
                # `step_if_finite` clips the gradient to --max_grad_norm, and then lets the optimiser step.
                steps.append({"ppo/loss/policy": 0.0} | stats | {"optim/grad_norm": models.step_if_finite(run)})
    run.updates_done = update
    return rollouts.average(steps) | {"optim/learning_rate": rate}


def has_gradient(cfg: Config, batch: Rollout) -> Tensor:
    """Say which rows [B] can have a gradient. The others need not go through the model, which only saves time."""
    # The policy's loss is multiplied by the advantage, which is 0 in a zero-variance group. The terms for the KL and
    # the entropy are not. If you add another such term, change this function to return `trained`.
    # If half of the groups are such, an update takes 31% longer without this function.
    trained = batch.mask.any(1)
    if cfg.entropy_coef or (cfg.kl_coef and cfg.kl_in == "loss"):
        return trained
    return trained & batch.advantages.view(len(batch), -1).any(1)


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
    mask = batch.mask
    advantages = batch.advantages.view(len(batch), -1)  # [B, 1], or [B, T]
    # This is the only pass with a gradient. The rollout's `logprobs` are the old ones, from when it was sampled.
    logprobs, vocabulary = policy_forward(run, run.policy, batch)
    log_ratio = (logprobs - batch.logprobs).where(mask, 0)  # [B, T] log pi - log pi_old

    # `importance_ratio` and `policy_loss` explain the ratio and its clipping. Both matter only when a rollout makes
    # several steps. By default it makes one, which is on-policy: taken by the very policy that sampled it. Then every
    # ratio is 1. Under the grpo preset each group's advantages then cancel, and the loss is near 0. Its gradient is
    # still the policy gradient.
    ratio = importance_ratio(log_ratio, mask, cfg.ratio_level)
    if cfg.cispo_cap:
        losses, clipped = cispo_loss(ratio, logprobs, advantages, cfg.cispo_cap)
    else:
        losses, clipped = policy_loss(ratio, advantages, cfg.clip_low, cfg.clip_high)
    loss = (losses * sampler_weights(cfg, batch) * batch.weights).sum()
    stats = {"ppo/loss/policy": loss} | loss_statistics(cfg, minibatch, log_ratio, clipped & mask)

    # [GRPO] The KL penalty is a term of the loss, with a gradient of its own, and stays out of the advantages.
    # `k3`, below, estimates the KL at each token.
    if cfg.kl_coef and cfg.kl_in == "loss":
        kl = k3((logprobs - batch.ref_logprobs).where(mask, 0))
        # [TRL] The average of k3 depends on the weights in two ways: through k3's value, and through which tokens
        # are sampled. Backpropagation sees only the first. pi / pi_old is 1 at the first step, but its gradient is
        # grad log pi, which supplies the second. A token's gradient is then that of KL(pi || pi_ref).
        if cfg.kl_bias_correction:
            kl = kl * log_ratio.exp()
        stats["grpo/loss/kl"] = (kl * batch.weights).sum()
        loss = loss + cfg.kl_coef * stats["grpo/loss/kl"]

    # As the policy grows sure of itself, a group's responses become alike, and it stops finding anything new. A bonus
    # for entropy holds that off. [TRL] It is a mean over the minibatch's tokens, whatever `loss_average` is.
    if cfg.entropy_coef:
        stats["ppo/policy/entropy"] = entropy(vocabulary).sum() / minibatch.mask.sum()
        loss = loss - cfg.entropy_coef * stats["ppo/policy/entropy"]
    return loss, stats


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


def is_tied(groups: Tensor) -> Tensor:
    """Say which groups [B / G, G] have no reward above another. NaN is neither above nor below anything."""
    return ~(groups[:, :, None] > groups[:, None, :]).flatten(1).any(1)


def deviation(groups: Tensor) -> Tensor:
    """Return each row's standard deviation, as a column. It skips NaN and divides by n - 1, as TRL does."""
    squares = (groups - groups.nanmean(1, keepdim=True)).square()
    return (squares.nansum(1, keepdim=True) / ((~groups.isnan()).sum(1, keepdim=True) - 1)).sqrt()


def importance_ratio(log_ratio: Tensor, mask: Tensor, level: str) -> Tensor:
    """Say how much likelier each token [B, T], or each response [B, 1], has become since it was sampled."""
    # After one step, the samples come from a policy that we no longer have. The importance ratio pi / pi_old
    # partly corrects for that: what is now twice as likely would be drawn twice as often, so it counts twice.
    # [GRPO] Each token has its own ratio.
    if level == "token":
        return log_ratio.exp()
    # [RLOO] The reward is for the whole response, so the response has one ratio: the product of its tokens'.
    total = log_ratio.sum(1, keepdim=True)
    if level == "product":
        return total.exp()
    # [GSPO] A product of many ratios soon leaves any clip range. Their geometric mean does not grow with the
    # length. It also stays much closer to 1 than a token's ratio, so GSPO clips at about 1 +/- 0.0004.
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).exp()


def policy_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """Return PPO's loss for each ratio, and whether it was clipped."""
    # At a ratio of 1, the gradient of -A * ratio is -A * grad log pi(y). That is the policy gradient: ordinary
    # next-token training on the sample, weighted by its advantage A. PPO adds a limit:
    #
    #     loss = max(-A * ratio, -A * clip(ratio, 1 - clip_low, 1 + clip_high))
    #
    # The first term alone would move a token without limit, on the evidence of one sample. The second has no
    # gradient once the ratio is far enough from 1. Taking the larger stops training a token that has moved far
    # in the direction of its advantage, while one that has moved against it is still pulled back.
    # [DAPO] A limit of 1.2 stops a token of probability 0.01 at 0.012. It never stops one at 0.9, which cannot reach
    # 1.08. So the upper limit mostly holds back rare tokens. DAPO raises it to 1.28, to keep the samples varied.
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return plain.maximum(clipped), clipped > plain


def cispo_loss(ratio: Tensor, logprobs: Tensor, advantages: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Return CISPO's loss for each token [B, T], and whether its weight was capped."""
    # [CISPO] A clipped token has no gradient, and rare tokens are clipped first, since a small probability can easily
    # double. Here the ratio is capped and detached, and log pi supplies the gradient, so every token goes on learning:
    #
    #     loss = -min(ratio, cap) * A * log pi(y[t])
    return -ratio.detach().clamp(max=cap) * advantages * logprobs, ratio > cap


def k3(log_ratio: Tensor) -> Tensor:
    """Return GRPO's KL penalty, given log pi(y) - log pi_ref(y) at tokens y that the policy sampled."""
    # The log-ratio averages to the KL, and works as a penalty in the reward. As a loss it would do nothing: its
    # gradient is grad log pi, which averages to 0. So GRPO uses the estimator called k3:
    #
    #     k3 = log pi - log pi_ref + pi_ref / pi - 1
    #
    # The added terms average to 0, so k3 also averages to the KL. It is smallest where pi = pi_ref, so its gradient
    # pulls the models together. There is one catch. For a token, that gradient is that of the forward KL,
    # KL(pi_ref || pi), which mainly keeps the reference's likely tokens from falling to probability 0.
    return log_ratio + torch.expm1(-log_ratio)


def token_weights(mask: Tensor, average: str) -> Tensor:
    """Return each token's weight [B, T] in a minibatch's loss, which is the weighted sum of the tokens' losses."""
    # [GRPO] Every response counts the same, so a token of a long one counts less. The longer a bad response is,
    # the less each of its tokens is penalised. That favours long wrong answers, and short right ones.
    if average == "sequence":
        return mask / mask.sum(1, keepdim=True).clamp(min=1) / len(mask)
    # [DAPO] Every token counts the same.
    if average == "token":
        return mask / mask.sum().clamp(min=1)
    # [Dr. GRPO] The same, but divided by the minibatch's rows times T, so no weight depends on what was sampled.
    return mask / mask.numel()


# ---- GRPO's own set-up: its checks, its prompts and its statistics ---------------------------------------------------


def setup(
    cfg: Config,
    reward_funcs: Sequence | None = None,
    dataset: object = None,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    environment: Callable | None = None,
) -> Run:
    """Check the settings, and load the data and the models. Nothing is written."""
    settings.check_config(cfg)
    size = cfg.num_generations
    require(size >= 2, "--num_generations must be at least 2, so that responses can be compared.")
    require(cfg.batch_size % size == 0, f"--batch_size must be a multiple of --num_generations, {size}.")
    divides_by_0 = cfg.baseline == "none" and cfg.advantage_scale != "none"
    require(not divides_by_0, "With no baseline, a zero-variance group is divided by 0. Set --advantage_scale none.")
    require(settings.can_stop(cfg) or not cfg.mask_truncated, "With no stop token, set --mask_truncated false.")
    require(cfg.kl_in == "loss" or not cfg.kl_bias_correction, "--kl_bias_correction needs --kl_in loss.")

    cfg, task = runs.read_task(cfg, builtin_dataset, reward_funcs, dataset, model, tokenizer, environment)
    cfg = choose_settings(cfg, task)
    require(cfg.overlong_buffer <= cfg.response_length, "--overlong_buffer must be at most --response_length.")
    # [P4] `load_run` puts models in eval mode for good, which turns dropout off and leaves gradients on. Dropout would
    # make two passes over the same tokens disagree, and the importance ratio would take that noise for learning.
    run = runs.load_run(Run, cfg, task)
    runs.check_sampler(run, sample, logprobs_under, log_softmax)  # Our passes must agree with the model's own.
    if cfg.replay:
        ids = [example.prompt_ids for example in run.train_set]
        grouped = all(row == ids[i - i % size] for i, row in enumerate(ids))
        require(grouped, f"{cfg.replay} does not hold groups of {size}. Give its run's --num_generations.")
    if cfg.kl_coef or cfg.reference_model or model is not None:  # Otherwise `evaluate` loads one for a moment.
        run.reference = models.load_reference(run)
    run.optimizer = models.make_optimizer(cfg, run.policy)
    return run


def builtin_dataset() -> list[dict[str, Any]]:
    """Every sum of two numbers under 30, in one order only, so that a held-out sum is new either way round."""
    pairs = [(a, b) if (a + b) % 2 else (b, a) for a in range(30) for b in range(a + 1)]
    return [{"prompt": rollouts.as_chat(f"What is {a} + {b}?"), "solution": str(a + b)} for a, b in pairs]


def loss_statistics(cfg: Config, minibatch: Rollout, log_ratio: Tensor, clipped: Tensor) -> dict[str, Tensor]:
    """Return a micro-batch's part of its minibatch's statistics. docs/metrics.md explains them."""
    tokens = minibatch.mask[has_gradient(cfg, minibatch)].sum()
    approxkl = 0.5 * log_ratio.square().sum() / tokens
    return {"ppo/policy/approxkl": approxkl, "ppo/policy/clipfrac": clipped.sum() / tokens}


def score_metrics(run: Run, rollout: Rollout) -> dict[str, float]:
    tied = float(is_tied(rollout.scores.view(-1, run.cfg.num_generations)).float().mean())
    metrics = {"objective/score": float(rollout.scores.nanmean()), "grpo/tied_groups": tied}
    return runs.response_metrics(run, rollout) | metrics


def kl_metrics(run: Run, rollout: Rollout) -> dict[str, float]:
    coef = run.cfg.kl_coef
    return {"objective/kl": float(rollout.kl.mean()), "objective/kl_coef": coef} if coef else {}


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
