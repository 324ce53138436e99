"""Loading a model, and sampling from it as its run did: with the trainer's own sampler, and that run's settings."""

import argparse
import importlib.util
import itertools
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from rlhf_tools.runs import Row, Run, is_reward_model, parse, read_folder, read_json, run_folder_of
from rlhf_tools.settings import in_words

import grpo
import ppo
from rlhf_support.console import InputError, require, say
from rlhf_support.data import Entry
from rlhf_support.data.prompt_ids import check_columns, make_examples
from rlhf_support.data.stop_tokens import declared_eos_ids, find_stop_ids
from rlhf_support.data.templates import Markers, encode
from rlhf_support.models.loading import check_context, check_embeddings, load, load_policy, pick_device
from rlhf_support.models.saving import saved_when
from rlhf_support.protocols import DataSettings
from rlhf_support.rollouts import Example, Rollout, as_chat, is_chat
from rlhf_support.scoring.episodes import find_environment
from rlhf_support.settings import check_config

# A run's other settings say how it trained, or how it cut prompts out of its data.
SAMPLING = """temperature response_length stop_token stop_token_id stop_after stop_text max_turns position_ids bf16
    chat_template chat_template_kwargs chat_template_date prompt_prefix prompt_suffix"""
UNLESS_RECORDED = {"stop_after": 0, "chat_template": False, "micro_batch_size": 16, "response_length": 64}
# How a model with no run is sampled. A base model seldom writes EOS, so it also stops at the end of a sentence.
BASE_MODEL = {"temperature": 0.7, "response_length": 24, "stop_token": ".", "stop_after": 3}
CHAT_MODEL = {"temperature": 0.7, "response_length": 64, "stop_token": "eos", "chat_template": True}


@dataclass
class Source:
    """Where a model is, and what is known of how it was sampled."""

    name: str  # as the user gave it
    weights: str  # a hub name or a folder
    run: Run | None = None
    # If the run's prompts were chats, the system messages that they began with. There may be none.
    opening: list[Row] | None = None


@dataclass
class Sampler:
    """A loaded model, inside as much of a trainer's `Run` as `sample` reads."""

    script: Any
    run: Any
    opening: list[Row] | None = None


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """These have the trainers' names. Each that is left out has the run's own value."""
    as_run = "(default: as in the run)"
    parser.add_argument("--temperature", type=float, help=f"below 1, likely tokens get likelier; 0 is greedy {as_run}")
    parser.add_argument("--response_length", type=int, help=f"the most tokens in a response {as_run}")
    parser.add_argument("--stop_token", help=f"`eos`, `none`, or text that is exactly one token {as_run}")
    parser.add_argument("--chat_template", choices=["true", "false"], help=f"send text as a user's message {as_run}")
    parser.add_argument("--seed", type=int, default=1, help="decides every sample (default: 1)")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps (default: the best one present)")


# ---- Finding a model -------------------------------------------------------------------------------------------------


def find_source(name: str) -> Source:
    """Look at a hub name, a model's folder or a run folder. No weights are loaded, so a wrong name fails at once."""
    folder = run_folder_of(Path(name))
    if not (folder / "metrics.jsonl").is_file():
        has_model = (folder / "config.json").exists() or is_adapter(name)
        require(has_model or not (folder / "settings.json").exists(), f"{name} has no model yet. Let its run end.")
        check_language_model(name)
        return Source(name, name)

    run = read_folder(folder)
    weights = folder / "model" if run.is_full else folder
    remedy = "Wait for its run to end, or finish it with --resume true."
    require(weights.is_dir(), f"{folder} has no model/ yet. {remedy}")
    check_language_model(str(weights))
    if run.is_full and (when := saved_when(folder)) != f"update {run.settings['num_updates']}":
        say(f"Warning: {folder} has its model of {when}.")
    return Source(name, str(weights), run, chat_opening(run))


def check_language_model(name: str) -> None:
    if is_adapter(name):
        require(importlib.util.find_spec("peft"), f"{name} holds LoRA adapters, which need: pip install peft")
        return
    require(not is_reward_model(Path(name)), f"{name} is a reward model, which writes no text. Give a policy.")
    load(transformers.AutoConfig, name)


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").is_file()


def starting_source(source: Source) -> Source | None:
    """Return the model that a run began with, to be sampled as the run's own is."""
    if source.run is None or not source.run.settings.get("model"):
        return None
    name = source.run.settings["model"]
    try:
        return replace(source, name=name, weights=find_source(name).weights)
    except InputError as error:
        say(f"Warning: the starting model is left out. A relative path works only where the run began. {error}")
        return None


def chat_opening(run: Run) -> list[Row] | None:
    """If a run's prompts were chats, return the system message that they share, in a list that may be empty."""
    prompts = [prompt for row in run.evaluations[:1] for prompt, _ in row.get("samples", [])]
    if not prompts and (run.folder / "samples.jsonl").is_file():
        with open(run.folder / "samples.jsonl", "rb") as file:
            prompts = [parse(line)["prompt"] for line in itertools.islice(file, 64) if line.endswith(b"\n")]
    if not prompts or not all(map(is_chat, prompts)):
        return None
    first = prompts[0][0]
    return [first] if first["role"] == "system" and all(chat[0] == first for chat in prompts) else []


# ---- Its settings ----------------------------------------------------------------------------------------------------


def recorded_settings(source: Source, tokenizer: Any) -> Row:
    """Return the settings with which a source was sampled."""
    run = source.run
    has_template = bool(tokenizer.chat_template)
    if run is None or run.script is None:
        return dict(CHAT_MODEL if has_template else BASE_MODEL)
    settings = {name: run.settings[name] for name in SAMPLING.split() if name in run.settings}
    if run.is_full:
        return settings

    # A short script has fewer flags. The rest is written into its code.
    implied: Row = {"stop_token": "eos"}
    always_chats = "script" in run.settings and run.settings.get("dataset")  # Earlier releases named no script.
    if always_chats or run.script in ("minimal/grpo.py", "minimal/distill.py"):
        implied["chat_template"] = has_template
    elif run.script == "minimal/dpo.py":
        implied["chat_template"] = ends_in_template(run, tokenizer)
    if run.script == "minimal/tool_use.py":
        implied |= {"stop_token": "\n", "stop_text": "]"}
    if settings.get("stop_token_id") is not None:
        settings["stop_token"] = "none"
    return implied | settings


def ends_in_template(run: Run, tokenizer: Any) -> bool:
    """Say whether an older DPO run had chats. It recorded a prompt as the model read it, less special tokens."""
    markers = Markers(tokenizer)
    samples = run.evaluations[0].get("samples") if run.evaluations else None
    if not (markers.hand_over and samples and run.settings.get("dataset")):
        return False
    hand_over = tokenizer.decode(encode(tokenizer, markers.hand_over), skip_special_tokens=True)
    return all(str(prompt).strip().endswith(hand_over.strip()) for prompt, _ in samples)


def sampling_config(script: Any, source: Source, args: argparse.Namespace, tokenizer: Any) -> Any:
    settings = recorded_settings(source, tokenizer)
    # The sampler cannot divide by a temperature of 0. It has a switch for greedy decoding, which `load_sampler` sets.
    given = dict(temperature=args.temperature or None, response_length=args.response_length, stop_token=args.stop_token)
    settings |= {name: value for name, value in given.items() if value is not None}
    if args.stop_token is not None:
        settings |= {"stop_token_id": None, "stop_after": 0, "stop_text": ""}
    if args.chat_template is not None:
        settings["chat_template"] = args.chat_template == "true"
    if settings.get("stop_after", 0) >= settings.get("response_length", 1):
        settings["stop_after"] = 0
    # A run's environment is code. We run it only if the user names it, and never because a folder does.
    settings["environment"] = vars(args).get("environment")
    if settings["environment"] is None:
        settings["max_turns"] = 0

    settings |= {"model": source.weights, "seed": args.seed, "device": args.device, "generate_past_stop": False}
    known = {spec.name for spec in fields(script.Config)}
    cfg = script.Config(**UNLESS_RECORDED | {name: value for name, value in settings.items() if name in known})
    check_config(cfg)
    remedy = "Give --chat_template false."
    require(tokenizer.chat_template or not cfg.chat_template, f"{source.name} has no chat template. {remedy}")
    return cfg


# ---- Loading and sampling --------------------------------------------------------------------------------------------


def load_sampler(source: Source, args: argparse.Namespace) -> Sampler:
    transformers.logging.disable_progress_bar()
    script: Any = grpo if source.run and source.run.script == "grpo.py" else ppo
    has_own = not is_adapter(source.weights) or Path(source.weights, "tokenizer_config.json").exists()
    tokenizer = load(transformers.AutoTokenizer, source.weights if has_own else base_of(source))
    cfg = sampling_config(script, source, args, tokenizer)
    environment = find_environment(cfg, None)
    opening = None if args.chat_template == "false" else source.opening

    device = pick_device(cfg.device)
    if is_adapter(source.weights):
        import peft

        base = load_policy(replace(cfg, model=base_of(source)), device)
        policy = peft.PeftModel.from_pretrained(base, source.weights).merge_and_unload().eval()
    else:
        policy = load_policy(cfg, device)

    run = script.Run(cfg, tokenizer, policy, {}, [], [], environment=environment, greedy=args.temperature == 0)
    # `eos` includes the token that ends a turn if the prompts are chats, which is told from an example.
    run.train_set = [Example("", [], [], {}, templated=cfg.chat_template or opening is not None)]
    run.stop_ids = find_stop_ids(run)
    if source.run is None and args.stop_token is None:  # See BASE_MODEL.
        run.stop_ids = torch.tensor([*run.stop_ids.tolist(), *declared_eos_ids(run)])
    return Sampler(script, run, opening)


def base_of(source: Source) -> str:
    """Return the model on which some adapters were trained."""
    name = read_json(Path(source.weights, "adapter_config.json")).get("base_model_name_or_path")
    require(name, f"{source.weights} does not say which model its adapters belong to. Merge them into it with peft.")
    return str(name)


def encode_prompts(sampler: Sampler, rows: list[tuple], max_prompt_length: int) -> list[Example]:
    """Encode rows of a prompt and its other columns. Text becomes a user's message if the run's prompts were chats."""
    run = sampler.run
    if run.environment is not None:
        check_columns([columns for _, columns in rows], {"environment": run.environment})
    if sampler.opening is not None:
        rows = [(sampler.opening + as_chat(text) if isinstance(text, str) else text, rest) for text, rest in rows]
    cfg = replace(DataSettings.of(run.cfg), max_prompt_length=max_prompt_length, score_bare_prompt=False)
    return make_examples(cfg, run.tokenizer, [Entry(*row) for row in rows], max_prompt_length)


def sample(sampler: Sampler, examples: list[Example], key: object) -> Rollout:
    """Sample a response to each example. Models that are given one `key` draw the same random numbers."""
    run = sampler.run
    longest = max(len(example.prompt_ids) for example in examples)
    check_context(run.cfg, run.policy, longest)
    check_embeddings(run.policy, run.tokenizer, [example.prompt_ids for example in examples])
    return sampler.script.sample(replace(run, cfg=replace(run.cfg, max_prompt_length=longest)), examples, key)


def continuation(sampler: Sampler, before: list[int], ids: list[int]) -> str:
    """Return the text that `ids` add to `before`. Decoded alone, they could lose a leading space."""
    if sampler.run.policy.config.is_encoder_decoder:
        before = []
    start, whole = (sampler.run.tokenizer.decode(row) for row in (before, before + ids))
    return whole[len(start) :]


def describe(sampler: Sampler) -> str:
    """Say how a model is sampled."""
    cfg = sampler.run.cfg
    stops = [sampler.run.tokenizer.decode([token]) for token in dict.fromkeys(sampler.run.stop_ids.tolist())]
    stops += [cfg.stop_text] if cfg.stop_text else []
    parts = [
        "greedy" if sampler.run.greedy else f"temperature {cfg.temperature}",
        f"up to {cfg.response_length} tokens",
    ]
    parts.append(f"stops at {' or '.join(map(in_words, stops))}" if stops else "no stop")
    if cfg.chat_template or sampler.opening is not None:
        parts.append("in the chat template" + (", after the run's system message" if sampler.opening else ""))
    return ", ".join(parts)
