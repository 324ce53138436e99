"""Checking that a script's sampler and passes agree with the model's own forward."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rlhf_support.console import InputError, require
from rlhf_support.models import decoder_prefix, speed_ups
from rlhf_support.protocols import AnyRun, Model
from rlhf_support.rollouts import Example
from rlhf_support.settings import fill


@torch.no_grad()
def check_sampler(run: AnyRun, sample: Callable, logprobs_under: Callable, log_softmax: Callable) -> None:
    """Sample a few tokens, and refuse a model unless its own forward, on each row alone, agrees with our passes."""
    model = run.policy
    half = model.dtype != torch.float32
    cfg = type(run.cfg)(response_length=min(4, run.cfg.response_length), temperature=1.0, bf16=half)
    cfg = fill(cfg, max_prompt_length=8, stop_after=0, micro_batch_size=3, generate_past_stop=True, stop_token="none")
    cfg.share_prompts = run.cfg.share_prompts
    run = replace(run, cfg=cfg, environment=None, stop_ids=torch.zeros(0, dtype=torch.long))
    # Two of these prompts are alike, and one is short, so that sharing and padding are both put to the test.
    examples = [Example("", run.train_set[0].prompt_ids[:length], [], {}) for length in (8, 8, 1)]
    name = type(model).__name__
    fault = "The trainer's passes through the model"
    causes = f"If you have edited the script, the edit may be the cause. If not, {name} is not supported."
    try:
        rollout = sample(run, examples, "check")
        passes = torch.stack([rollout.logprobs, logprobs_under(run, model, rollout)], 1)  # [3, 2, T]
    except Exception as error:
        if traceback.extract_tb(error.__traceback__)[-1].filename == inspect.getfile(sample):
            raise  # It is a bug in the script itself.
        traceback.print_exc()
        raise InputError(f"{fault} raised {error!r:.300}. {causes}") from error

    precision = 0.1 if half else 0.0125 if uses_tf32() else 1e-4  # TF32 has three bits more than bfloat16.
    for example, response, mask, ours in zip(examples, rollout.response_ids, rollout.mask, passes, strict=True):
        with speed_ups(run):
            logits = stock_logits(model, torch.tensor(example.prompt_ids), response)
        expected = log_softmax(cfg, logits)[range(len(response)), response]
        gap = (ours - expected).where(mask, 0).abs().max()
        rounding = 1e-3 + precision * logits.nan_to_num(0, 0, 0).abs().max()
        remedy = "To go on with a change that you meant, remove the call to `check_sampler` from `setup`."
        require(gap < rounding, f"{fault} give log-probabilities that are off by {gap:.2g}. {causes} {remedy}")


def uses_tf32() -> bool:
    """Some GPU images have float32 products round their inputs to 10 bits. PyTorch's name for that changed in 2.9."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def stock_logits(model: Model, prompt: Tensor, response: Tensor) -> Tensor:
    """Return the logits [T, V] of one response from the model's own forward, with no padding or cache."""
    inputs = {"input_ids": torch.cat([prompt, response[:-1]])}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": torch.cat([decoder_prefix(model), response[:-1]])}
    logits = model(**{name: ids[None].to(model.device) for name, ids in inputs.items()}).logits
    return logits[0, -len(response) :].float().cpu()
