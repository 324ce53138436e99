"""The metrics that both trainers report. docs/metrics.md explains them."""

import math

import numpy as np
import torch

from rlhf_support.protocols import AnyRun
from rlhf_support.rollouts import Rollout, Row, average, policy_tokens
from rlhf_support.runs.samples import response_rows


def response_metrics(run: AnyRun, rollout: Rollout) -> dict[str, float]:
    """Describe a scored rollout. Every count is of the policy's own tokens."""
    metrics = {
        "objective/entropy": -rollout.logprobs.where(rollout.mask, 0).sum() / rollout.mask.any(1).sum(),
        "response/length": policy_tokens(rollout, rollout.lengths).sum(1).float().mean(),
        "response/stopped": rollout.stopped.float().mean(),
    }
    if hasattr(rollout, "turns"):
        metrics["episode/turns"] = rollout.turns.float().mean()
        metrics["episode/cut_replies"] = rollout.reply_cut.sum()
    for name, raw in zip(run.rewards, rollout.raw_scores.T, strict=True):
        metrics[f"rewards/{name}/mean"] = raw.nanmean()
        metrics[f"rewards/{name}/positive"] = (raw > 0).sum() / (~raw.isnan()).sum()

    by_row = []  # what the user's functions gave to `log_metric`
    for logged in getattr(rollout, "logged", []):
        by_row.append({name: float(np.mean(values)) for name, values in logged["metrics"].items()})
    return average(by_row) | {name: float(value) for name, value in metrics.items()}


def sampler_metrics(run: AnyRun, rollout: Rollout) -> dict[str, float]:
    """Say how far the sampler was from the trainer, if the rollout has the sampler's log-probabilities."""
    if not hasattr(rollout, "sampler_logprobs"):
        return {}
    log_ratio = (rollout.logprobs - rollout.sampler_logprobs)[rollout.mask]
    capped = log_ratio.exp() > (run.cfg.sampler_ratio_cap or math.inf)
    return {
        "sampler/logprob_gap": float(log_ratio.abs().mean()),
        "sampler/ratio": float(log_ratio.exp().mean()),
        "sampler/capped": float(capped.float().mean()),
    }


class Samples(list):
    """A few pairs of a prompt and its response, to be shown."""

    rows: list[Row]  # all the responses, for held_out.jsonl


def held_out_metrics(run: AnyRun, rollout: Rollout) -> Row:
    """Describe a scored rollout that has `eval_samples` responses to each prompt."""
    n = run.cfg.eval_samples
    # Responses to one prompt are alike, so it is the prompts that count as independent draws.
    by_prompt = rollout.scores.view(-1, n).nanmean(1)
    by_prompt = by_prompt[~by_prompt.isnan()]
    error = by_prompt.std() / math.sqrt(len(by_prompt)) if len(by_prompt) > 1 else math.nan
    metrics: Row = {"score_error": float(error)}

    # A response passes if the first reward is above 0. Those on which that reward has no opinion are left out.
    first_reward = rollout.raw_scores[:, 0].view(-1, n)
    counts = torch.stack([(~first_reward.isnan()).sum(1), (first_reward > 0).sum(1)], 1).tolist()
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        chances = [pass_at_k(judged, passed, min(k, judged)) for judged, passed in counts if judged]
        metrics[f"pass@{k}"] = float(torch.tensor(chances).mean())

    if run.cfg.eval_by:
        kinds = [str(example.columns.get(run.cfg.eval_by)) for example in rollout.examples]
        for kind in sorted(set(kinds)):
            means = rollout.raw_scores[[other == kind for other in kinds]].nanmean(0).tolist()
            metrics |= {
                f"rewards/{name}/{run.cfg.eval_by}={kind}": x for name, x in zip(run.rewards, means, strict=True)
            }

    # Prompts that we held out are in a random order. A file may be sorted by topic, so there we spread our six out.
    rows = response_rows(run, rollout)
    step = n * max(len(rows) // n // 6, 1) if run.cfg.eval_dataset else n
    samples = Samples((row["prompt"], row["response"]) for row in rows[::step][:6])
    samples.rows = rows
    return metrics | response_metrics(run, rollout) | {"samples": samples}


def pass_at_k(n: int, passed: int, k: int) -> float:
    """Estimate the chance that at least one of k responses passes, given that `passed` out of n did."""
    # This is the fraction of all sets of k responses that hold a pass. It is unbiased (arXiv 2107.03374), which
    # 1 - (1 - passed / n)^k is not.
    return 1 - math.comb(n - passed, k) / math.comb(n, k)
