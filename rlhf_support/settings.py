"""Filling in a `Config`, checking it, and making it from the command line."""

import argparse
import copy
import importlib.util
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field, fields
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

import transformers

from rlhf_support.console import require, say, world_size
from rlhf_support.protocols import AnyConfig
from rlhf_support.rollouts import Row

# These change nothing that a run learns, so a resumed run may change them.
FREE_SETTINGS = """output_dir resume save_every eval_every eval_by report_to tracker_kwargs device micro_batch_size
    sample_batch_size activation_checkpointing share_prompts""".split()


@dataclass(kw_only=True)
class Settings:
    """What each script's `Config` remembers besides its settings: which were given, and which preset gave the rest."""

    __slots__ = ("given", "__dict__")
    preset_used: InitVar[str | None] = None  # It is no field, but `dataclasses.replace` hands it on to a copy.

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> Self:
        return cls(**overrides | {"preset": name})


def flag(default: object, help: str) -> Any:
    """Declare a setting, which is also a command-line flag. Passing None is the same as leaving it out."""
    return field(default=None, metadata={"help": help, "default": default})


def defaults(config_class: Any, names: str = "") -> Row:
    """Return the declared defaults of some settings, or of all."""
    declared = {spec.name: spec.metadata.get("default", spec.default) for spec in fields(config_class)}
    return {name: declared[name] for name in names.split() or declared}


def apply_preset(cfg: Any, presets: dict[str, Row], preset_used: str | None) -> None:
    """Fill in each setting that was not given: with the preset's value if it has one, or else with the default."""
    values = copy.deepcopy(defaults(cfg))
    cfg.given = {name: getattr(cfg, name) for name in values if getattr(cfg, name) is not None}
    name = cfg.preset or values["preset"]
    if name is not None:
        require(name in presets, f"There is no preset {name!r}. Choose from {', '.join(presets)}.")
        unknown = presets[name].keys() - values
        require(not unknown, f"The preset {name} sets {unknown}, which Config lacks.")
        values |= presets[name]
    if "stop_token_id" in cfg.given:
        require(cfg.stop_token in (None, "none"), "Give --stop_token or --stop_token_id, not both.")
        values["stop_token"] = "none"
    if "eval_dataset" in cfg.given:
        values["eval_size"] = 0  # which there means all of it
    vars(cfg).update(values | cfg.given)
    cfg.preset_used = preset_used or name or next(iter(presets))  # The defaults are those of the first preset.
    check_preset(cfg)


def check_preset(cfg: Any) -> None:
    """A preset fills in only what is left out. A copy of a `Config` leaves out little, so it cannot take another."""
    fault = f"These settings were filled in from the preset {cfg.preset_used}, so {cfg.preset} would not act."
    require(cfg.preset in (None, cfg.preset_used), f"{fault} Make a new Config(preset={cfg.preset!r}, ...).")


Config = TypeVar("Config")


def fill(cfg: Config, **values: object) -> Config:
    """Return a copy in which each of these settings that was still None has this value."""
    filled = copy.copy(cfg)
    vars(filled).update({name: value for name, value in values.items() if getattr(cfg, name) is None})
    return filled


def check_values(cfg: Any, positive: str) -> None:
    """Check each setting alone. No number may be negative, nor 0 if it is named in `positive`."""
    check_preset(cfg)
    for spec in fields(cfg):
        name = spec.name
        value = getattr(cfg, name)
        if value is None:
            continue
        if get_origin(spec.type) is Literal:
            require(value in get_args(spec.type), f"--{name} must be one of {get_args(spec.type)}.")
        if spec.type is dict:
            require(isinstance(value, dict), f"--{name} needs a JSON object.")
        if spec.type in (int, float, bool):
            require(isinstance(value, (int, spec.type)), f"--{name} must be {spec.type.__name__}, not {value!r}.")
            require(value > 0 or name not in positive.split(), f"--{name} must be above 0, not {value}.")
            require(value >= 0, f"--{name} must be 0 or more, not {value}.")
            require(value < math.inf or "clip" in name, f"--{name} must be finite.")


def check_config(cfg: AnyConfig, positive: str = "") -> None:
    """Check the settings that both trainers have, alone and against each other."""
    positive += " batch_size num_epochs num_mini_batches micro_batch_size sample_batch_size eval_samples"
    check_values(cfg, f"{positive} max_prompt_length response_length temperature adam_eps")
    for parts, what in (cfg.num_mini_batches, "minibatches"), (world_size(), "processes"):
        require(cfg.batch_size % parts == 0, f"--batch_size must be a multiple of {parts}, the number of {what}.")
    can_end = (cfg.stop_after or 0) < (cfg.response_length or math.inf)
    require(can_end, "--stop_after must be less than --response_length.")
    require(isinstance(cfg.stop_text, str), f"--stop_text must be one text, not {cfg.stop_text!r}.")
    require(not (cfg.replay and cfg.dataset), "--replay has its own prompts. Leave out --dataset.")
    if cfg.eval_greedy:
        require(cfg.eval_samples == 1, "Greedy responses are all alike. Give --eval_greedy or --eval_samples.")

    for name in cfg.report_to:
        require(name in ("tensorboard", "wandb", "trackio"), "--report_to takes tensorboard, wandb and trackio.")
        require(importlib.util.find_spec(name), f"--report_to {name} needs: pip install {name}")
    for name, kwargs in cfg.tracker_kwargs.items():
        keyed = name in cfg.report_to and isinstance(kwargs, dict)
        require(keyed, """--tracker_kwargs must be keyed by --report_to, like '{"wandb": {"name": "my_run"}}'.""")


def can_stop(cfg: AnyConfig) -> bool:
    """Say whether anything but the limit on its length can end a response."""
    return cfg.stop_token != "none" or cfg.stop_token_id is not None or bool(cfg.stop_text)


def parse_flags(config_class: Any, presets: dict[str, dict], header: str | None, argv: Sequence[str] | None) -> Any:
    """Make a flag of each field of a `Config`. The first line of the script's `header` goes into --help."""
    about = {"usage": "%(prog)s [--flag value ...]", "description": (header or "").partition("\n")[0]}
    parser = transformers.HfArgumentParser(config_class, allow_abbrev=False, **about)
    parser.register("type", dict, json.loads)
    # The parser's defaults are only shown by --help. A flag that is left out stays None, for the preset to fill in.
    for setting, default in defaults(config_class).items():
        by_preset = [f"{name} {preset[setting]!r}" for name, preset in presets.items() if setting in preset]
        parser.set_defaults(**{setting: ", ".join(by_preset) or repr(default)})
    words = [word.partition("=")[0].replace("-", "_") for word in (sys.argv if argv is None else argv)]
    require(words.count("__stop_text") < 2, "--stop_text takes one text. Give it once; --stop_token can be another.")
    for name in "stop_token", "stop_token_id", "reward_funcs", "environment", "dataset":
        if words.count(f"__{name}") > 1:
            say(f"Warning: --{name} is given more than once, and only the last counts.")
    not_given = argparse.Namespace(**dict.fromkeys(defaults(config_class)))
    return config_class(**vars(parser.parse_args(argv, not_given)))
