"""Every logged number, against a value worked out here without the scripts' help.

Short real runs are watched, and only facts are noted: the tokens sampled, the rows in each minibatch, and the weights
at each step. The figures are then derived from those, by the stock model on each row alone and by plain Python.
"""

import copy
import functools
import json
import math
import re
from statistics import fmean, pstdev, pvariance, stdev
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from helpers import EOS, FULL_STOP, PROMPTS, ROOT, draw_rollout, read_jsonl, small, start, toy_reward
from torch.optim.optimizer import register_optimizer_step_pre_hook

import grpo
import ppo
import rewards

STOPS = (EOS, FULL_STOP, 7, 20)  # so many that about half of the responses stop
WEIGHTS = {"graded": 1.0, "binary": 0.5}
COMMON = dict(batch_size=16, num_epochs=2, num_mini_batches=2, micro_batch_size=3, sample_batch_size=5, seed=3)
COMMON |= dict(response_length=6, temperature=0.8, stop_token="eos", learning_rate=1e-2, anneal_lr=True)
COMMON |= dict(reward_weights=list(WEIGHTS.values()), eval_every=1, save_every=1)
PPO = dict(normalize_samples=16, kl_horizon=20, cliprange_value=0.05, vf_coef=0.3, missing_stop_penalty=0.75)
CASES = {
    "openai2019": (ppo, PPO | dict(stop_after=2, num_updates=3, kl_target=0.4)),
    "trl": (ppo, PPO | dict(kl_estimator="k3", gamma=0.9, lam=0.8, max_grad_norm=0.1)),
    "grpo": (grpo, dict(kl_coef=0.3, max_grad_norm=0.1)),
    "dr_grpo": (grpo, dict(num_mini_batches=4, anneal_lr=False)),
    "dapo": (grpo, dict(overlong_buffer=3, kl_coef=0.1, kl_bias_correction=True)),
    "gspo": (grpo, dict(clip_low=0.03, clip_high=0.06, advantage_scale="batch")),
    "cispo": (grpo, dict(cispo_cap=1.1)),
    "rloo": (grpo, dict(kl_coef=0.3)),
}


def grade(prompt, ids):
    """Two rewards, with zeros and gaps. Some responses get neither, and a prompt of one word ties its group."""
    n = 7 * sum(ids) + len(ids)
    if " " not in prompt:
        return {"graded": 0.25, "binary": 0.0}
    return {"graded": None if n % 4 == 0 else n % 5 / 2 - 1, "binary": None if n % 6 == 0 else float(n % 3 == 1)}


def graded(prompts, completion_ids):
    return [grade(*row)["graded"] for row in zip(prompts, completion_ids, strict=True)]


def binary(prompts, completion_ids):
    return [grade(*row)["binary"] for row in zip(prompts, completion_ids, strict=True)]


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-5)


# ---- Watching a run --------------------------------------------------------------------------------------------------


def snapshot(run):
    return SimpleNamespace(**{k: copy.deepcopy(getattr(run, k, None)) for k in ("policy", "critic", "value_head")})


def watch(script, cfg):
    """Train, and note what happened. The clock gains 1 for each rollout and 1/8 for each optimiser step."""
    seen, clock = SimpleNamespace(drawn=[], steps={}), [100.0]
    real = SimpleNamespace(**vars(script))

    def sample(run, examples, key):
        rollout, clock[0] = real.sample(run, examples, key), clock[0] + 1
        ids = [row[:n].tolist() for row, n in zip(rollout.response_ids, rollout.sampled, strict=True)]
        rows = [(e.prompt, e.prompt_ids, row) for e, row in zip(examples, ids, strict=True)]
        seen.drawn.append(SimpleNamespace(key=key, rows=rows, models=snapshot(run)))
        return rollout

    def optimize(run, rollout, update):
        seen.steps[update] = []
        return real.optimize(run, rollout.with_columns(number=torch.arange(len(rollout))), update)

    def accumulate_gradients(run, minibatch, rows):
        seen.steps[len(seen.steps)].append(SimpleNamespace(rows=minibatch.number.tolist(), models=snapshot(run)))
        return real.accumulate_gradients(run, minibatch, rows)

    def on_step(optimizer, *_):
        seen.steps[len(seen.steps)][-1].rate, clock[0] = optimizer.param_groups[0]["lr"], clock[0] + 1 / 8

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_pre_hook(on_step):
        for spy in sample, optimize, accumulate_gradients:
            patch.setattr(script, spy.__name__, spy)
        patch.setattr(script, "time", SimpleNamespace(**vars(real.time) | {"perf_counter": lambda: clock[0]}))
        seen.cfg = script.train(cfg, [graded, binary], PROMPTS).cfg
    return seen


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    """watched(preset) is a finished run, with its logs and with what they should hold."""

    @functools.cache
    def build(preset):
        (script, settings), folder = CASES[preset], tmp_path_factory.mktemp(preset)
        # Were RLOO's reference the policy, its first KL would be rounding, and rounding would untie the tied groups.
        settings = COMMON | settings | dict(reference_model=tiny("neox") if preset == "rloo" else None)
        cfg = small(script, tiny(eos_token_id=STOPS), preset=preset, output_dir=str(folder), **settings)
        case = watch(script, cfg)
        case.is_ppo = script is ppo
        case.reference = hf.AutoModelForCausalLM.from_pretrained(cfg.reference_model or cfg.model)
        case.logs = {name: read_jsonl(folder / f"{name}.jsonl") for name in ("metrics", "eval", "samples")}
        case.expected = {"metrics": expected_metrics(case), "eval": expected_evaluations(case)}
        return case

    return build


@pytest.fixture(params=CASES)
def case(request, watched):
    return watched(request.param)


# ---- Working the figures out, a row at a time ------------------------------------------------------------------------


def read(policy, row):
    """The stock model's log-probabilities of a row's trained tokens, and the entropy at each."""
    logits = policy(torch.tensor([row.prompt_ids + row.ids])).logits[0, len(row.prompt_ids) - 1 :].double()
    choices = torch.distributions.Categorical(logits=logits[: row.trained] / row.temperature)
    return choices.log_prob(torch.tensor(row.ids[: row.trained])), choices.entropy()


def values_of(models, row):
    body = models.critic or models.policy.base_model
    hidden = body(torch.tensor([row.prompt_ids + row.ids])).last_hidden_state[0, len(row.prompt_ids) - 1 :]
    return models.value_head(hidden[: row.slot + 1])[:, 0].double()


def total(raw):
    given = [WEIGHTS[name] * value for name, value in raw.items() if value is not None]
    return sum(given) if given else None


def mean_of_given(values):
    return fmean(value for value in values if value is not None)


def drawn(case, key):
    return [rollout for rollout in case.drawn if rollout.key == key]


@torch.no_grad()
def describe(case, triples, models):
    """All that is known of each response before any step is taken."""
    cfg, rows = case.cfg, []
    for prompt, prompt_ids, ids in triples:
        row = SimpleNamespace(prompt=prompt, prompt_ids=prompt_ids, ids=ids, temperature=cfg.temperature)
        ends = [t + 1 for t, token in enumerate(ids) if token in STOPS and t >= cfg.stop_after]
        row.stopped, row.length = bool(ends), min(ends, default=len(ids))
        row.trained = len(ids) if cfg.preset == "openai2019" else row.length
        row.old, row.ref = read(models.policy, row)[0], read(case.reference, row)[0]
        row.kl = float((row.old - row.ref).sum())
        row.raw = grade(prompt, ids[: row.length])
        row.score = total(row.raw)
        if cfg.preset == "openai2019" and row.score is not None:
            usual = [total(grade(text, whole)) for text, _, whole in drawn(case, "normalize")[0].rows]
            usual = [value for value in usual if value is not None]
            row.score = (row.score - fmean(usual)) / pstdev(usual) if row.stopped else -cfg.missing_stop_penalty
        if cfg.preset == "trl" and row.score is not None and not row.stopped:
            row.score -= cfg.missing_stop_penalty
        rows.append(row)
    return rows


def response_figures(rows):
    figures = {
        "objective/entropy": fmean(-float(row.old.sum()) for row in rows),
        "response/length": fmean(row.length for row in rows),
        "response/stopped": fmean(row.stopped for row in rows),
    }
    for name in WEIGHTS:
        given = [row.raw[name] for row in rows if row.raw[name] is not None]
        figures |= {f"rewards/{name}/mean": fmean(given), f"rewards/{name}/positive": fmean(x > 0 for x in given)}
    return figures


def k3(log_ratio):
    return (-log_ratio).exp() - 1 + log_ratio


def clipped_loss(ratio, advantage, low, high):
    """PPO's loss for one token, case by case, and whether the clip removed its gradient."""
    if advantage > 0 and ratio > 1 + high:
        return -advantage * (1 + high), True
    if advantage < 0 and ratio < 1 - low:
        return -advantage * (1 - low), True
    return -advantage * ratio, False


def gradient_norm(loss, models):
    weights = torch.nn.ModuleList(vars(models).values()).parameters()
    gradients = torch.autograd.grad(loss, list(weights), allow_unused=True)
    return math.sqrt(sum(float(g.double().square().sum()) for g in gradients if g is not None))


def ppo_targets(cfg, rows):
    """Give these rows their advantages and returns, whitened together."""

    def whitened(lists, keep_mean):
        flat = [x for values in lists for x in values]
        mean, spread = fmean(flat), (stdev if cfg.whiten_ddof else pstdev)(flat)
        return [[(x - mean) / spread + keep_mean * mean for x in values] for values in lists]

    earned, advantages = [row.rewards for row in rows], []
    for row, r in zip(rows, whitened(earned, True) if cfg.whiten_rewards else earned, strict=True):
        v = [*row.values, 0.0]
        errors = [r[t] + cfg.gamma * v[t + 1] - v[t] for t in range(len(r))]
        ahead = [sum((cfg.gamma * cfg.lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(r))]
        row.returns = [a + value for a, value in zip(ahead, row.values, strict=True)]
        advantages.append(ahead[: row.trained])
    for row, white in zip(rows, whitened(advantages, False), strict=True):
        row.advantages = white


def ppo_step(cfg, rows, models):
    if cfg.whiten_per_minibatch:
        ppo_targets(cfg, rows)
    tokens, positions = [], []
    for row in rows:
        for new, entropy, old, advantage in zip(*read(models.policy, row), row.old, row.advantages, strict=True):
            loss, clipped = clipped_loss((new - old).exp(), advantage, cfg.cliprange, cfg.cliprange)
            tokens.append((loss, clipped, (new - old) ** 2 / 2, entropy))
        for new, old, target in zip(values_of(models, row), row.values, row.returns, strict=True):
            held = min(max(new, old - cfg.cliprange_value), old + cfg.cliprange_value)
            plain, limited = (new - target) ** 2, (held - target) ** 2
            positions.append((max(plain, limited) / 2, bool(limited > plain), plain))
    names = "loss/policy policy/clipfrac policy/approxkl policy/entropy loss/value val/clipfrac val/error".split()
    columns = [*zip(*tokens, strict=True), *zip(*positions, strict=True)]
    figures = {f"ppo/{name}": sum(column) / len(column) for name, column in zip(names, columns, strict=True)}
    variance = pvariance([target for row in rows for target in row.returns])
    norm = gradient_norm(figures["ppo/loss/policy"] + cfg.vf_coef * figures["ppo/loss/value"], models)
    return figures | {"ppo/val/var_explained": 1 - figures["ppo/val/error"] / variance, "optim/grad_norm": norm}


def ppo_update(case, update, rows, models, before):
    cfg, coef = case.cfg, case.cfg.kl_coef
    if before and cfg.kl_target:
        error = sorted([-0.2, before["objective/kl"] / cfg.kl_target - 1, 0.2])[1]
        coef = before["objective/kl_coef"] * (1 + error * cfg.batch_size / cfg.kl_horizon)
    kls, scored = [], [row for row in rows if row.score is not None]
    for row in rows:
        kl = (k3(row.old - row.ref) if cfg.kl_estimator == "k3" else row.old - row.ref).tolist()
        row.slot = min(row.length, cfg.response_length - 1) if cfg.preset == "trl" else row.trained - 1
        row.rewards = [-coef * x for x in [*kl, 0.0][: row.slot + 1]]
        row.rewards[-1] += row.score or 0
        row.values = values_of(models, row).tolist()
        kls.append(sum(kl))
    ppo_targets(cfg, scored)
    pairs = [pair for row in scored for pair in zip(row.values, row.returns, strict=True)]
    explained = 1 - fmean((value - target) ** 2 for value, target in pairs) / pvariance([t for _, t in pairs])
    steps = [
        ppo_step(cfg, [rows[i] for i in step.rows if rows[i].score is not None], step.models)
        for step in case.steps[update]
    ]
    score = fmean(row.score for row in scored)
    figures = {"objective/score": score, "objective/kl": fmean(kls), "objective/kl_coef": coef}
    figures |= {"objective/score_total": score - coef * fmean(kls), "ppo/val/rollout_var_explained": explained}
    return response_figures(rows) | figures | {"objective/entropy": fmean(-float(r.old.sum()) for r in scored)}, steps


def groups_of(cfg, rows):
    return [rows[i : i + cfg.num_generations] for i in range(0, len(rows), cfg.num_generations)]


def grpo_advantages(cfg, rows):
    scored = [row for row in rows if row.score is not None]
    for row in rows:
        row.advantage, row.taught = 0.0, row.score is not None and (row.stopped or not cfg.mask_truncated)
    for row in scored:
        over = max(0, row.length - cfg.response_length + cfg.overlong_buffer)
        row.reward = row.score - (over and over / cfg.overlong_buffer) - (cfg.kl_in == "reward") * cfg.kl_coef * row.kl
    for group in groups_of(cfg, rows):
        group = [row for row in group if row.score is not None]
        for row in group if len({row.reward for row in group}) > 1 else []:
            others = [other.reward for other in group if other is not row or cfg.baseline == "mean"]
            peers = [other.reward for other in (scored if cfg.advantage_scale == "batch" else group)]
            row.advantage = (row.reward - fmean(others)) / (1 if cfg.advantage_scale == "none" else stdev(peers) + 1e-4)


def grpo_step(cfg, rows, models):
    has_kl_loss, taught = cfg.kl_coef and cfg.kl_in == "loss", [row for row in rows if row.taught]
    policy_term, kl_term, moves, clips = 0.0, 0.0, [], []
    for row in (row for row in taught if row.advantage or has_kl_loss):
        new = read(models.policy, row)[0]
        moved = new - row.old
        divisor = {
            "sequence": len(rows) * row.length,
            "token": sum(other.length for other in taught),
            "constant": len(rows) * cfg.response_length,
        }[cfg.loss_average]
        for t in range(row.length):
            ratio = {"token": moved[t], "sequence": moved.mean(), "product": moved.sum()}[cfg.ratio_level].exp()
            loss, clipped = clipped_loss(ratio, row.advantage, cfg.clip_low, cfg.clip_high)
            if cfg.cispo_cap:
                loss, clipped = -min(ratio.item(), cfg.cispo_cap) * row.advantage * new[t], ratio.item() > cfg.cispo_cap
            policy_term = policy_term + loss / divisor
            kl_term = kl_term + k3(new[t] - row.ref[t]) * (moved[t].exp() if cfg.kl_bias_correction else 1) / divisor
            moves.append(moved[t].item() ** 2 / 2)
            clips.append(clipped)
    if not moves:
        return {"ppo/loss/policy": 0.0, "optim/grad_norm": 0.0}
    figures = {"ppo/loss/policy": policy_term, "ppo/policy/approxkl": fmean(moves), "ppo/policy/clipfrac": fmean(clips)}
    figures["optim/grad_norm"] = gradient_norm(policy_term + has_kl_loss * cfg.kl_coef * kl_term, models)
    return figures | ({"grpo/loss/kl": kl_term} if has_kl_loss else {})


def grpo_update(case, update, rows, models, before):
    cfg = case.cfg
    first = describe(case, drawn(case, update)[0].rows, models) if cfg.dynamic_sampling else rows
    figures = response_figures(first) | {"objective/score": mean_of_given(row.score for row in first)}
    figures["grpo/tied_groups"] = fmean(len({r.score for r in group} - {None}) < 2 for group in groups_of(cfg, first))
    if cfg.kl_coef:
        figures |= {"objective/kl": fmean(row.kl for row in rows), "objective/kl_coef": cfg.kl_coef}
    grpo_advantages(cfg, rows)
    return figures, [grpo_step(cfg, [rows[i] for i in step.rows], step.models) for step in case.steps[update]]


def expected_metrics(case):
    cfg, lines, case.rows = case.cfg, [], []
    for update in range(1, cfg.num_updates + 1):
        samples = [row for row in case.logs["samples"] if row["update"] == update]
        models = drawn(case, update)[0].models
        rows = describe(case, [(row["prompt"], row["prompt_ids"], row["response_ids"]) for row in samples], models)
        line, steps = (ppo_update if case.is_ppo else grpo_update)(case, update, rows, models, lines and lines[-1])
        for name in {name for step in steps for name in step}:
            line[name] = fmean(torch.as_tensor(step[name]).item() for step in steps if name in step)
        rollouts = sum(r.key == update or (type(r.key) is tuple and r.key[0] == update) for r in case.drawn)
        left = (cfg.num_updates - update + 1) / cfg.num_updates if cfg.anneal_lr else 1
        line |= {"update": update, "time/update": rollouts + len(steps) / 8}
        lines.append(line | {"optim/learning_rate": cfg.learning_rate * left})
        case.rows += rows
    return lines


def expected_evaluations(case):
    tokenizer, lines = hf.AutoTokenizer.from_pretrained(case.cfg.model), []
    for update, rollout in enumerate(drawn(case, "eval")):
        rows = describe(case, rollout.rows, rollout.models)
        line = {"update": update, "score": mean_of_given(r.score for r in rows), "kl": fmean(r.kl for r in rows)}
        scores = [row.score for row in rows if row.score is not None]
        line["score_error"] = stdev(scores) / len(scores) ** 0.5
        line["pass@1"] = fmean(row.raw["graded"] > 0 for row in rows if row.raw["graded"] is not None)
        texts = [[row.prompt, tokenizer.decode(row.ids[: row.length], skip_special_tokens=True)] for row in rows]
        lines.append(line | response_figures(rows) | {"samples": texts})
    return lines


# ---- ppo.py and grpo.py ----------------------------------------------------------------------------------------------


@pytest.mark.parametrize("log", ["metrics", "eval"])
def test_every_logged_number_is_right(case, log):
    assert len(case.logs[log]) == case.cfg.num_updates + (log == "eval")
    for line, expected in zip(case.logs[log], case.expected[log], strict=True):
        wanted = {name: value if name == "samples" else close(value) for name, value in expected.items()}
        assert {name: line.get(name) for name in wanted} == wanted


def test_no_logged_name_lacks_an_independent_value(case):
    """If you log something new, work it out above too."""
    for log, expected in case.expected.items():
        assert [set(line) for line in case.logs[log]] == [set(line) for line in expected]


def test_the_docs_define_exactly_the_logged_names(watched):
    table = (ROOT / "docs" / "metrics.md").read_text().split("\n## ")[0]
    names = {name for preset in CASES for line in watched(preset).logs["metrics"] for name in line}
    general = {re.sub("^rewards/.*/", "rewards/NAME/", name) for name in names}
    assert set(re.findall(r"^\| `(\S+)` \|", table, re.MULTILINE)) == general


def test_the_runs_are_varied_enough_to_show_a_wrong_figure(case):
    """A figure that is always 0 or 1, or rows that are all alike, would pass under many wrong formulas."""
    for log, lines in case.expected.items():
        for name in set(lines[-1]) - {"samples"}:
            assert any(abs(line[name]) > 1e-3 and line[name] != 1 for line in lines), (log, name)
    assert {row.stopped for row in case.rows} == {row.score is None for row in case.rows} == {True, False}
    assert {-1.0, 0.0, 1.0, None} <= {row.raw["graded"] for row in case.rows}
    assert any(row.raw["graded"] is None and row.score is not None for row in case.rows)


def test_samples_hold_their_scores(case):
    expected = [None if row.score is None else close(row.score) for row in case.rows]
    assert [row["score"] for row in case.logs["samples"]] == expected


def test_the_logged_rate_is_the_one_that_adam_used(case):
    for line in case.logs["metrics"]:
        assert {step.rate for step in case.steps[line["update"]]} == {line["optim/learning_rate"]}


def test_every_epoch_takes_each_row_once_in_a_new_order(script, tiny, tmp_path):
    settings = dict(batch_size=24, num_epochs=2, num_mini_batches=2, reward_weights=[1.0, 0.5], response_length=2)
    settings |= dict(eval_every=0, output_dir=str(tmp_path)) | (dict(num_generations=2) if script is grpo else {})
    seen = watch(script, small(script, tiny(), **settings))
    rows = [i for steps in seen.steps.values() for step in steps for i in step.rows]
    epochs = [tuple(rows[i : i + 24]) for i in range(0, len(rows), 24)]
    assert len(set(epochs)) == 4  # two for each of two updates
    assert {tuple(sorted(order)) for order in epochs} == {tuple(range(24))}


def test_evaluations_share_their_random_numbers_whatever_the_update_or_seed(script, tiny, tmp_path):
    lines, trained_on = [], []
    for seed in 1, 2:
        settings = dict(learning_rate=0.0, eval_every=1, seed=seed, output_dir=str(tmp_path / str(seed)))
        settings |= dict(normalize_scores=False) if script is ppo else {}  # The scale is fitted under the seed.
        script.train(small(script, tiny(), **settings), [toy_reward], PROMPTS)
        lines += [line | {"update": None} for line in read_jsonl(tmp_path / str(seed) / "eval.jsonl")]
        trained_on.append(read_jsonl(tmp_path / str(seed) / "samples.jsonl"))
    assert lines == lines[:1] * 6
    assert trained_on[0] != trained_on[1]


def test_the_closing_table_shows_the_first_and_the_last_evaluation(script, tiny, tmp_path, capsys):
    cfg = small(script, tiny(), learning_rate=3e-2, eval_every=1, output_dir=str(tmp_path))
    script.train(cfg, [toy_reward], PROMPTS)
    first, middle, last = read_jsonl(tmp_path / "eval.jsonl")
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len({round(line["kl"], 2) for line in (first, middle, last)}) == 3
    for name in set(first) - {"update", "samples"}:
        assert [f"{first[name]:.2f}", f"{last[name]:.2f}", name] in printed


def test_under_bf16_the_old_logprobs_are_those_of_a_whole_pass(script, tiny):
    prompts = [prompt for prompt in PROMPTS if prompt.count(" ") == 4]  # Padding would round differently.
    settings = dict(bf16=True, stop_token="none", response_length=40, temperature=1.0, share_prompts=False)
    rollout = draw_rollout(script, start(script, tiny("llama"), dataset=prompts, **settings))
    stock = hf.AutoModelForCausalLM.from_pretrained(tiny("llama"), dtype=torch.bfloat16)
    ids = torch.cat([torch.tensor([example.prompt_ids for example in rollout.examples]), rollout.response_ids], 1)
    logits = stock(ids[:, :-1]).logits[:, -40:].float()
    expected = torch.distributions.Categorical(logits=logits).log_prob(rollout.response_ids)
    torch.testing.assert_close(rollout.logprobs, expected, rtol=0, atol=1e-5)


# ---- rewards.py ------------------------------------------------------------------------------------------------------

# Some of these have more tokens than another, and yet fewer characters. Some are equally long.
REPLIES = ["w6", "w7", "w10 w11", ". . .", "w8 w9", "assistant", "w12 w13 w14", "w7 ."]
CHOICES = [
    {"prompt": prompt, "responses": [REPLIES[(i + j + k * k * (j + 1)) % 8] for k in range(2 + j)], "best": (i + j) % 2}
    for i, prompt in enumerate(PROMPTS)
    for j in range(3)
]
CHOICES += [{"prompt": prompt, "responses": ["w9", "w9", "w8"], "best": 0} for prompt in PROMPTS]  # a tie
SCHEDULES = {
    "linear": lambda optimizer, steps: torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps),
    "cosine": lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
    "constant": lambda optimizer, steps: torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0),
}


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    """fitted(schedule) is a finished run of rewards.py, with each step's comparisons, weights and rate."""

    @functools.cache
    def build(schedule):
        folder, steps, pending, real = tmp_path_factory.mktemp(schedule), [], [], rewards.score_comparisons
        settings = dict(batch_size=32, micro_batch_size=12, num_epochs=2, learning_rate=1e-2, normalize_samples=8)
        cfg = rewards.Config(model=tiny(), output_dir=str(folder), device="cpu", lr_schedule=schedule, **settings)

        def score_comparisons(run, rows):
            pending.append((run, rows))
            return real(run, rows)

        def on_step(optimizer, *_):
            run, rows = pending[0][0], [row for _, rows in pending for row in rows]
            step = SimpleNamespace(rows=rows, model=copy.deepcopy(run.model), gain=run.gain.item())
            step.rate = optimizer.param_groups[0]["lr"]
            steps.append(step)
            pending.clear()

        with pytest.MonkeyPatch.context() as patch, register_optimizer_step_pre_hook(on_step):
            patch.setattr(rewards, "score_comparisons", score_comparisons)
            run = rewards.train(cfg, CHOICES)
        return SimpleNamespace(run=run, folder=folder, steps=steps, lines=read_jsonl(folder / "metrics.jsonl"))

    return build


@torch.no_grad()
def stock_scores(model, row):
    return [model(torch.tensor([row.prompt + response])).logits.item() for response in row.responses]


def test_each_line_of_the_reward_trainers_log_is_right(fitted):
    case = fitted("constant")
    assert [len(step.rows) for step in case.steps] == [32, 32, 16] * 2
    for number, (line, step) in enumerate(zip(case.lines, case.steps, strict=True), 1):
        odds = [[math.exp(step.gain * score) for score in stock_scores(step.model, row)] for row in step.rows]
        loss = fmean(-math.log(each[row.best] / sum(each)) for each, row in zip(odds, step.rows, strict=True))
        assert line == {"step": number, "loss": close(loss), "learning_rate": 1e-2}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_reward_trainer_follows_torchs_own_schedules(fitted, schedule):
    case, optimizer = fitted(schedule), torch.optim.SGD([torch.zeros(1)], 1e-2)
    scheduler = SCHEDULES[schedule](optimizer, 6)
    for line, step in zip(case.lines, case.steps, strict=True):
        assert line["learning_rate"] == step.rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_the_reward_trainer_shuffles_anew_for_every_epoch(fitted):
    case = fitted("constant")
    first, second = ([id(row) for step in steps for row in step.rows] for steps in (case.steps[:3], case.steps[3:]))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(map(id, case.run.train_set))


def test_the_held_out_figures_are_right(fitted):
    case = fitted("constant")
    model = hf.AutoModelForSequenceClassification.from_pretrained(case.folder)
    encode = hf.AutoTokenizer.from_pretrained(case.folder).encode
    trained_on = [row.prompt for step in case.steps for row in step.rows]
    held_out = [row for row in CHOICES if encode(row["prompt"]) not in trained_on]
    right, longer = [], []
    for row in held_out:
        ids = SimpleNamespace(prompt=encode(row["prompt"]), responses=[[*encode(x), EOS] for x in row["responses"]])
        scores = stock_scores(model, ids)
        right.append(scores.pop(row["best"]) > max(scores))
        longest = [i for i, text in enumerate(row["responses"]) if len(text) == max(map(len, row["responses"]))]
        longer.append(fmean(i == row["best"] for i in longest))
    expected = {"accuracy": fmean(right), "chance": fmean(1 / len(row["responses"]) for row in held_out)}
    expected |= {"longer_wins": fmean(longer), "comparisons": len(held_out)}
    assert json.loads((case.folder / "training.json").read_text())["held_out"] == close(expected)
    assert len({0, 1, *expected.values()}) == 6
