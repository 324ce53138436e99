"""Loading and copying models, and refusing those that would be trained wrongly."""

import copy
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from rlhf_support.console import InputError, require, say, world_size
from rlhf_support.models.saving import model_folder, saved_when
from rlhf_support.protocols import AnyConfig, AnyRun, Model, Tokenizer


def load(auto_class: Any, name: str | Path, **kwargs: object) -> Any:
    """Call `from_pretrained`, with no remote code and a short error."""
    name = model_folder(name)
    needed = "tokenizer_config.json" if auto_class is transformers.AutoTokenizer else "config.json"
    if Path(name, "adapter_config.json").exists() and not Path(name, needed).exists():
        raise InputError(f"{name} holds only an adapter. Load it with peft, call merge_and_unload(), and save that.")
    try:
        return auto_class.from_pretrained(str(name), trust_remote_code=False, **kwargs)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        remedy = "Give the hub name or folder of a transformers model with safetensors weights, not of an adapter."
        raise InputError(f"Cannot load {name}: {str(error).strip().splitlines()[0]} {remedy}") from error


def load_model(auto_class: Any, name: str, device: torch.device, new_head: bool = False, **kwargs: Any) -> Model:
    """Load a model in eval mode. It is float32 whatever was stored."""
    quantised = getattr(load(transformers.AutoConfig, name), "quantization_config", None)
    require(not quantised, f"{name} has quantised weights, which are not supported. Give the original model.")
    if Path(name, "samples.jsonl").exists():
        say(f"{name} stands for its model of {saved_when(Path(name))}.")

    # The library would report unused weights, which are expected. We check for missing ones.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        kwargs |= {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True, "use_kernels": False}
        model, info = load(auto_class, name, **kwargs)
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = sorted(info["missing_keys"])[:3]
    require(new_head or not missing, f"{name} lacks the weights {missing}. Give a trained {type(model).__name__}.")
    # A loaded weight may be a view into the file, at any byte offset. A copy is aligned, as fast kernels expect.
    return place(copy.deepcopy(model) if device.type == "cpu" else model, device)


def place(model: Model, device: torch.device) -> Model:
    # On a GPU the library may swap layers for kernels from the hub, and some of those have no backward pass.
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False
    # Padding on the left attends to nothing. Apple's fused attention can give NaN there, and the plain form cannot.
    if device.type == "mps":
        model.set_attn_implementation("eager")
    return model.to(device).eval()


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cpu"
        if torch.accelerator.is_available():
            name = str(torch.accelerator.current_accelerator())
        if name == "mps" and world_size() > 1:  # Processes cannot share Apple's GPU.
            name = "cpu"
    numbered = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
    try:
        return torch.zeros(1, device=numbered).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--device {name} is not available here. Use auto or cpu.") from error


def load_policy(cfg: AnyConfig, device: torch.device) -> Model:
    seq2seq = load(transformers.AutoConfig, cfg.model).is_encoder_decoder
    auto_class = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return load_model(auto_class, cfg.model, device)


def check_object(model: Model) -> None:
    """Refuse a user's model or reward model if our passes and copies would silently compute something else."""
    for adapter in getattr(model, "peft_config", {}).values():
        # These put tokens of their own before the prompt, which our positions and caches know nothing of.
        require(not adapter.is_prompt_learning, "Prompt tuning and prefix tuning are not supported. Use LoRA.")
    plain_floats = all(weight.is_floating_point() and weight.element_size() > 1 for weight in model.parameters())
    packed = any(hasattr(module, "_packed_params") for module in model.modules())  # PyTorch's own quantisation
    quantised = getattr(model.config, "quantization_config", None) or packed or not plain_floats
    require(not quantised, "Quantised and FP8 weights are not supported. Load the model in bfloat16 or float32.")


def take_policy(cfg: AnyConfig, model: Model, device: torch.device) -> Model:
    """Make a user's model object ready to train, in place."""
    check_object(model)
    merged = any(getattr(module, "merged", False) for module in model.modules())
    require(not merged, "The model's adapters are merged, so they would get no gradient. Call unmerge_adapter().")
    require(any(w.requires_grad for w in model.parameters()), "The model is frozen. Unfreeze what should train.")
    model = place(model, device)
    for weight in model.parameters():
        if weight.requires_grad or not cfg.bf16:  # 16 bits would round small steps away.
            weight.data = weight.data.float()
    return model


def load_reference(run: AnyRun) -> Model:
    """Return a frozen copy of --reference_model, or else of the policy as it is now."""
    name = run.cfg.reference_model
    if not name:
        return frozen_copy(run.cfg, run.policy)
    same = load(transformers.AutoTokenizer, name).get_vocab().items() <= run.tokenizer.get_vocab().items()
    require(same, f"--reference_model {name} has another vocabulary. Give one with the policy's.")
    reference = load_policy(replace(run.cfg, model=name), run.policy.device)
    check_embeddings(reference, run.tokenizer, [example.prompt_ids for example in run.train_set + run.eval_set])
    return frozen_copy(run.cfg, reference)


def frozen_copy(cfg: AnyConfig, model: Model) -> Model:
    """Copy a model, in bfloat16 under --bf16. Weights that were frozen already share their memory if they can."""
    dtype = torch.bfloat16 if cfg.bf16 else torch.float32
    # `deepcopy` takes a table of what has been copied already, by id. We fill it with the weights that we want.
    copied = {}
    for weight in model.parameters():
        copied[id(weight)] = nn.Parameter(weight.data.to(dtype, copy=weight.requires_grad), requires_grad=False)
    return copy.deepcopy(model, copied).eval()


def context_length(model: Model) -> int:
    """Return the most tokens that a model can read."""
    # RoBERTa numbers its positions from just after its pad id, so it has fewer than its config says.
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return declared_context(model.config) - module.padding_idx - 1
    return declared_context(model.config)


def declared_context(config: transformers.PreTrainedConfig) -> int:
    # A model that can also see images, such as Gemma 3, keeps this in the config of its text part.
    limit = getattr(config, "max_position_embeddings", sys.maxsize)
    return getattr(config.get_text_config(), "max_position_embeddings", limit)


def is_copy(model: Model, other: Model) -> bool:
    """Say whether one model is a copy of another that has not been trained since, and has no dropout."""
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return not model.training and model.config == other.config and all(a.to(b.dtype).equal(b) for a, b in pairs)


def check_context(cfg: AnyConfig, model: Model, prompt_length: int) -> None:
    needed = prompt_length + cfg.response_length
    if model.config.is_encoder_decoder:
        needed = max(prompt_length, len(decoder_prefix(model)) + cfg.response_length - 1)
    limit = context_length(model)
    remedy = "Lower --max_prompt_length or --response_length."
    require(needed <= limit, f"Texts need {needed} positions, but the model has {limit}. {remedy}")


def check_embeddings(model: Model, tokenizer: Tokenizer, rows: Iterable[list[int]]) -> None:
    """Refuse texts with a token that was added to the tokenizer, and not to the model."""
    size = len(model.get_input_embeddings().weight)
    added = [i for i in {i for ids in rows for i in ids if i >= size} if i < len(tokenizer)]
    fault = f"The token {tokenizer.decode(added[:1])!r} has no embedding in {model.name_or_path or 'the model'}."
    require(not added, f"{fault} Call resize_token_embeddings(len(tokenizer)) on that model.")


def check_rotary_scaling(cfg: AnyConfig, model: Model, prompt_lengths: list[int]) -> None:
    """Phi-3 encodes all positions differently once a text passes a certain length. Its cache is then out of date."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        switch = rope["original_max_position_embeddings"]
        shortest_pass = min(prompt_lengths) - 1  # See `share_prompts`.
        longest_pass = max(prompt_lengths) + cfg.response_length - 1  # The last token is never fed in.
        crossed = shortest_pass <= switch < longest_pass
        remedy = "Keep --max_prompt_length plus --response_length within that."
        require(not crossed, f"The model's rotary scaling changes after {switch} tokens. {remedy}")


def decoder_prefix(model: Model) -> Tensor:
    """Return the ids that start an encoder-decoder's output. BART's are EOS then BOS: neither is response."""
    settings = model.generation_config
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    return torch.tensor([token for token in (start, settings.forced_bos_token_id) if token is not None])
