"""Running a model: over whole responses, a token at a time, or as a classifier."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from rlhf_support.console import require
from rlhf_support.models.loading import decoder_prefix
from rlhf_support.models.speed import make_room
from rlhf_support.protocols import AnyConfig, AnyRun, Model
from rlhf_support.rollouts import Rollout, Row, pad

NO_LOGITS = torch.zeros(1, 1, dtype=torch.bool)


def predict(model: Model, inputs: Row, wanted: Tensor | None = None) -> tuple[Any, Tensor, Any]:
    """Run a model. `wanted` [B, W] picks among its last W positions; without it, each row's last one is taken.

    Returns the logits there [N, V], the hidden states of all W [B, W, D], and the model's whole output.
    """
    width = 1 if wanted is None else wanted.shape[1]
    if model.get_output_embeddings() is None:  # a critic, which has no output layer
        output = model(**inputs)
        return None, output.last_hidden_state[:, -width:], output

    # Logits are the largest tensor in training, V numbers a position, and those of prompts and padding are
    # never read. This hook hands the output layer only the wanted positions. We still take the logits from
    # the model's own forward, because some models go on to scale, cap or shift them.
    # Without the hook, ppo.py takes 25% longer.
    seen = []

    def keep_wanted(_layer: nn.Module, args: tuple[Tensor]) -> Tensor:
        hidden = args[0][:, -width:]
        seen.append(hidden)
        picked = hidden[:, 0] if wanted is None else hidden[wanted]  # [N, D]
        return picked[None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        output = model(**inputs)
    return output.logits[0].float(), seen[0], output


def adapt_inputs(run: AnyRun, model: Model, ids: Tensor, mask: Tensor, positions: Tensor, fed: Tensor) -> Row:
    """Turn rows of prompt and response, which end in the response tokens `fed`, into this model's keywords."""
    # A critic or reference may have a shorter table of embeddings than the policy, whose last ids are unused.
    ids = ids.clamp(max=len(model.get_input_embeddings().weight) - 1)
    # Padding that every row has is cut. Without that, grpo.py takes 90% longer if its prompts are far below P.
    used = mask.any(0)
    inputs = {"input_ids": ids[:, used], "attention_mask": mask[:, used]}
    prompt_width = int(used.sum()) - fed.shape[1]
    if model.config.is_encoder_decoder:
        inputs = {name: tensor[:, :prompt_width] for name, tensor in inputs.items()}
        inputs["decoder_input_ids"] = torch.cat([decoder_prefix(run.policy).expand(len(fed), -1), fed], 1)
        inputs["decoder_attention_mask"] = torch.ones_like(inputs["decoder_input_ids"])  # A sampled pad id is real.
    else:
        inputs["position_ids"] = positions[:, used]
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    if prompt_width > 1 and can_share_prompts(run.cfg, model):
        inputs = share_prompts(model, inputs, prompt_width - 1)
    return {"use_cache": False} | inputs


def can_share_prompts(cfg: AnyConfig, model: Model) -> bool:
    # A cache cannot carry the gradient if checkpointing would write to it a second time, or if it holds a
    # recurrent state that is overwritten in place. An encoder-decoder keeps its prompt in the encoder.
    if not cfg.share_prompts or cfg.activation_checkpointing or model.config.is_encoder_decoder:
        return False
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    return set(layer_types) <= {"full_attention", "sliding_attention"}


def share_prompts(model: Model, inputs: Row, shared: int) -> Row:
    """Return inputs with the same result, in which neighbouring rows compute their first `shared` columns once."""
    # Prompt tokens cannot see the response, so their keys and values are the same for every response. We compute
    # them for one row and repeat them. Autograd treats that like any indexing, and adds the gradients up.
    # Without it, grpo.py takes 42% longer.
    rows = torch.cat([inputs["input_ids"][:, :shared], inputs["attention_mask"][:, :shared]], 1)
    differs_from_above = (rows[1:] != rows[:-1]).any(1)
    starts_group = nn.functional.pad(differs_from_above, (1, 0), value=True)  # [B]
    if starts_group.all():
        return inputs
    prompts = {name: tensor[starts_group, :shared] for name, tensor in inputs.items()}
    _, _, output = predict(model, prompts | {"use_cache": True}, NO_LOGITS.expand(int(starts_group.sum()), 1))
    output.cache.reorder_cache(starts_group.cumsum(0) - 1)
    rest = {name: inputs[name][:, shared:] for name in ("input_ids", "position_ids")}
    return inputs | rest | {"cache": output.cache, "use_cache": True}


class Reader:
    """Feeds the policy its own tokens, one at a time. Its state stays on the policy's device until `result`."""

    def __init__(self, run: AnyRun, batch: Rollout, inputs: Row) -> None:
        """`inputs` are the model's keywords for the prompts."""
        self.batch = batch
        self.model = run.policy
        self.t = 0  # the position that is written next
        self.rows = torch.arange(len(batch), device=run.policy.device)  # those that are still being written
        self.uniform = batch.uniform.to(run.policy.device)  # their random numbers

        # What has been written, for all rows.
        self.ids = torch.zeros_like(self.uniform, dtype=torch.long)
        self.logprobs = torch.zeros_like(self.uniform)
        self.sampled = torch.zeros_like(self.rows)

        # The cache holds each layer's keys and values for all earlier tokens, so only new ones are fed in.
        self.inputs = inputs
        self.cache = self.inputs.pop("cache", None)

    def next_logits(self) -> Tensor:
        """Return the logits of the next token, for each row that is still being written."""
        inputs = self.inputs | {"cache": self.cache, "use_cache": True}
        if "encoder_outputs" in inputs:
            inputs["encoder_outputs"] = BaseModelOutput(inputs["encoder_outputs"])
        logits, _, self.output = predict(self.model, inputs)
        self.cache = self.output["cache"]
        if self.t == 0:
            make_room(self.cache)
        return logits

    def append(self, tokens: Tensor, logprobs: Tensor) -> None:
        """Write a token [rows, 1] to each row, and make it the next input."""
        self.ids[self.rows, self.t] = tokens[:, 0]
        self.logprobs[self.rows, self.t] = logprobs[:, 0]
        self.t += 1
        self.sampled.index_fill_(0, self.rows, self.t)

        mask = self.inputs["attention_mask"]
        if self.model.config.is_encoder_decoder:
            step = {"decoder_input_ids": tokens, "encoder_outputs": self.output.encoder_last_hidden_state}
        else:
            step = {"input_ids": tokens, "position_ids": self.inputs["position_ids"][:, -1:] + 1}
            mask = nn.functional.pad(mask, (0, 1), value=1)
        if "mamba" in self.model.config.model_type:  # It has no attention, and takes a mask for the new token alone.
            mask = mask[:, -1:]
        self.inputs = step | {"attention_mask": mask}

    def drop_rows(self, finished: Tensor) -> int:
        """Take out the rows that are `finished` [rows], and return how many are left. This waits for the device."""
        keep = (~finished).nonzero()[:, 0]
        if len(keep) < len(self.rows):
            # The last rows fill the gaps, so that the others can stay where they are in the cache.
            gaps = finished[: len(keep)]
            gap_numbers = gaps.cumsum(0) - 1
            fillers = keep.flip(0)[gap_numbers]
            keep = fillers.where(gaps, torch.arange(len(keep), device=keep.device))
            self.cache.reorder_cache(keep)
            self.rows = self.rows[keep]
            self.uniform = self.uniform[keep]
            self.inputs = {name: tensor[keep] for name, tensor in self.inputs.items()}
        return len(self.rows)

    def result(self) -> Rollout:
        logprobs = self.logprobs.cpu()
        remedy = "Check its weights, or lower --learning_rate."
        require(not logprobs.isnan().any(), f"The policy's logits are NaN or infinite. {remedy}")
        return self.batch.with_columns(response_ids=self.ids.cpu(), sampled=self.sampled.cpu(), logprobs=logprobs)


def classify(model: Model, rows: list[list[int]], **more: list[list[int]]) -> Tensor:
    """Return a sequence classifier's logits [B, labels] for lists of ids."""
    ids, mask = pad(rows)
    ids = ids.clamp(max=len(model.get_input_embeddings().weight) - 1)  # A policy's table may have unused ids.
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
    if not hasattr(model, "score"):  # An encoder such as BERT sees the whole text at once, and pools it itself.
        inputs |= {name: pad(lists)[0].to(model.device) for name, lists in more.items()}
        return model(**inputs).logits.float().cpu()
    # In a causal model only the last token has seen everything, so the score is read there. The stock forward
    # finds that token by looking for the pad id, and so misses a final EOS when the two are the same.
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    return model.score(hidden[torch.arange(len(rows)), mask.sum(1) - 1]).float().cpu()
