"""Tricks that change no result.

Here and elsewhere, "without it" is measured by benchmarks/tricks.py. docs/results.md has the method.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlhf_support.protocols import AnyConfig, AnyRun

LARGE_VOCABULARY = 30_000
# MKL, PyTorch's usual matrix library on x86, runs at half speed on AMD's processors with AVX-512. Only AMD has SSE4a.
CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
MKL_IS_SLOW = bool(CPU.get("sse4a") and CPU.get("avx512_f"))


@contextmanager
def swapped(table: dict, **values: object) -> Iterator[None]:
    """Put some values into a dict, such as an object's attributes, inside this block only."""
    before = {name: table[name] for name in values if name in table}
    table.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before:
            del table[name]
        table.update(before)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On an H100 PyTorch prefers cuDNN's attention, which makes a plan for each new shape. Sampling has many shapes."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def speed_ups(run: AnyRun) -> Iterator[None]:
    """Make the run's models faster and leaner, inside this block only."""
    models = [value for value in vars(run).values() if isinstance(value, nn.Module) and hasattr(value, "config")]
    with without_cudnn_attention(), ExitStack() as undo:
        for module in nn.ModuleList(models).modules():
            # Under --bf16 a pass uses rounded copies of the weights, so it is exactly that of a frozen bfloat16
            # model, and the first KL is 0. The gradient flows back through the rounding to the float32 weights.
            if run.cfg.bf16:
                rounded = {name: weight.bfloat16() for name, weight in module.named_parameters(recurse=False)}
                undo.enter_context(swapped(module._parameters, **rounded))
            forward = faster_forward(run.cfg, module)
            if forward:
                undo.enter_context(swapped(vars(module), forward=forward))
        yield


def faster_forward(cfg: AnyConfig, module: Any) -> Callable | None:
    """Return a replacement for a module's forward that gives the same result, if there is one."""
    if cfg.activation_checkpointing and isinstance(module, transformers.GradientCheckpointingLayer):
        return partial(checkpoint, module.forward, use_reentrant=False)  # The library's own needs dropout on.
    # GPT-2 spells its activation out in eight operations. Without the fused one, ppo.py takes 17% longer.
    if type(module) is transformers.activations.NewGELUActivation:
        return partial(nn.functional.gelu, approximate="tanh")
    if type(module) is nn.Linear and not cfg.bf16:
        return lambda inputs: LeanLinear.apply(inputs, module.weight, module.bias)
    if type(module) is transformers.Conv1D and not cfg.bf16:  # GPT-2's linear layer
        return lambda inputs: LeanLinear.apply(inputs, module.weight.T, module.bias)
    # A batch uses few rows of an embedding table. A sparse gradient adds just those to the dense one that is there.
    # Without it, ppo.py takes 9% longer.
    is_large_table = type(module) is nn.Embedding and len(module.weight) > LARGE_VOCABULARY
    if is_large_table and not cfg.bf16 and module.weight.is_cpu and module.weight.grad is not None:
        return partial(nn.functional.embedding, weight=module.weight, padding_idx=module.padding_idx, sparse=True)
    return None


class LeanLinear(torch.autograd.Function):
    """A linear layer whose products are done by `multiply`, and whose backward pass leaves out rows of zeros."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return multiply(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        used = rows_with_gradient(rows)
        rows = rows[used]
        inputs_grad = None
        if wants_inputs:
            inputs_grad = multiply(rows, weight.T, None)
            if isinstance(used, Tensor):  # The rows that were left out get zeros.
                inputs_grad = grad.new_zeros(grad.shape[:-1].numel(), weight.shape[1]).index_copy_(0, used, inputs_grad)
            inputs_grad = inputs_grad.unflatten(0, grad.shape[:-1])
        weight_grad = None
        if wants_weight:  # It is laid out as the weight is, so that adding it up is fast. GPT-2's is transposed.
            fed = inputs.flatten(0, -2)[used]
            weight_grad = multiply(rows.T, fed.T, None) if weight.is_contiguous() else multiply(fed.T, rows.T, None).T
        return inputs_grad, weight_grad, rows.sum(0) if wants_bias else None


def rows_with_gradient(rows: Tensor) -> Tensor | slice:
    """Pick the rows of a gradient [N, D] that are not all 0. On a GPU, where to ask is to wait, pick them all."""
    # Padding has no gradient, and nor has a prompt in most of the last layer.
    if not rows.is_cpu:
        return slice(None)
    used = (rows.amin(1).ne(0) | rows.amax(1).ne(0)).nonzero()[:, 0]
    return used if len(used) < len(rows) else slice(None)


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer, avoiding the cases in which MKL is slow."""
    rows = inputs.flatten(0, -2)
    mkl = inputs.is_cpu and torch.backends.mkl.is_available()
    # PyTorch has another library, oneDNN, whose products are about twice as fast on an AMD Zen 5.
    if mkl and MKL_IS_SLOW and rows.dtype == torch.float32 and min(rows.shape) >= 4:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    # A whole vocabulary goes to oneDNN on any processor. Without that, ppo.py takes 11% longer.
    if mkl and len(rows) and len(weight) > LARGE_VOCABULARY:
        return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
    # The sampler's few rows are multiplied transposed. Without that, grpo.py's sampling takes 6% longer.
    if mkl and 8 <= len(rows) <= 48 and bias is None:
        return (weight @ rows.T).T.unflatten(0, inputs.shape[:-1]).contiguous()
    return nn.functional.linear(inputs, weight, bias)


class RoomyLayer(transformers.DynamicLayer):
    """One layer's key-value cache, with room for more tokens. The library's own is copied whole to add each token."""

    # Without it, sampling 256 tokens takes 9% longer.

    keys: Tensor  # [B, heads, tokens, size], as are the values
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        super().update(keys, values)
        self.key_room = self.keys
        self.value_room = self.values

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if self.key_room.shape[2] < end:
            self.key_room = nn.functional.pad(self.keys, (0, 0, 0, 64))
            self.value_room = nn.functional.pad(self.values, (0, 0, 0, 64))
        self.key_room[:, :, start:end] = keys
        self.value_room[:, :, start:end] = values
        self.keys = self.key_room[:, :, :end]
        self.values = self.value_room[:, :, :end]
        return self.keys, self.values

    def reorder_cache(self, keep: Tensor) -> None:
        """Keep the rows that `Reader.drop_rows` has picked. Only those that fill a gap are copied."""
        most_gaps = min(len(self.keys) - len(keep), len(keep))  # To count the gaps would be to wait for a GPU.
        moved = (keep != torch.arange(len(keep), device=keep.device)).int().topk(most_gaps).indices
        self.keys[moved] = self.keys[keep[moved]]
        self.values[moved] = self.values[keep[moved]]
        for name in "keys", "values", "key_room", "value_room":
            setattr(self, name, getattr(self, name)[: len(keep)])


def make_room(key_values: transformers.Cache) -> None:
    """Prepare the cache of some prompts for adding one token at a time."""
    for i, layer in enumerate(getattr(key_values, "layers", [])):
        if type(layer) is transformers.DynamicLayer and layer.is_initialized:
            key_values.layers[i] = RoomyLayer(layer.keys, layer.values)
        # Without this the library reads the attention mask back at every token, and so waits for a GPU. The
        # tests count those waits, but what they cost has not been measured.
        vars(key_values.layers[i])["is_compileable"] = True


def keep_freed_memory() -> None:
    """Ask Linux's allocator to keep freed memory for the next tensor, as PyTorch does on a GPU."""
    # It would return each large tensor to the system, and then pay a page fault for every 4 KB of the next one.
    # Without this, ppo.py takes 20% longer.
    M_TRIM_THRESHOLD = -1  # These two numbers name settings in malloc.h.
    M_MMAP_MAX = -4
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "mallopt"):
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)  # No tensor gets a mapping of its own,
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)  # and the heap never shrinks.
