"""Importing and calling what the user brings. Reward functions and the environment are told of each row alike."""

import asyncio
import copy
import importlib.util
import inspect
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rlhf_support.console import InputError, require
from rlhf_support.data.prompt_ids import NAMED_KEYWORDS
from rlhf_support.data.replay import turns_of
from rlhf_support.data.templates import has_chats, special_tokens
from rlhf_support.protocols import AnyRun
from rlhf_support.rollouts import Example, Rollout, Row, as_chat, policy_tokens, unpad
from rlhf_support.safe_writing import to_json


def name_of(thing: Any) -> str:
    """Return the name under which a function or a reward model is logged."""
    if isinstance(thing, str):
        return Path(thing).name or "model"
    if not callable(thing):  # (model, tokenizer)
        return name_of(thing[0].name_or_path)
    if not hasattr(thing, "__name__"):
        thing = getattr(thing, "func", thing)  # what is inside a partial
    return getattr(thing, "__name__", type(thing).__name__)


def titled_functions(rewards: Row, environment: Callable | None) -> dict[str, Callable]:
    """Return the user's functions, under titles such as "reward brevity"."""
    functions = {f"reward {name}": reward for name, reward in rewards.items() if callable(reward)}
    if environment is not None:
        functions[f"environment {name_of(environment)}"] = environment
    return functions


def import_function(spec: str, role: str, forms: str) -> Callable:
    """Import `module.function` or `file.py:function`."""
    in_file = ".py:" in spec
    source, _, name = spec.rpartition(":" if in_file else ".")
    folder = os.path.dirname(os.path.abspath(source)) if source else os.getcwd()
    if folder not in sys.path:  # The file may import its neighbours, and a process pool may import the file.
        sys.path.insert(0, folder)
    try:
        module = import_file(Path(os.path.abspath(source))) if in_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # A file that parses flags of its own may exit.
        raise InputError(f"Cannot import the {role} {spec}: {error!r}. Give {forms}.") from error
    require(callable(vars(module).get(name)), f"{source} has no function {name!r}. Check the name.")
    return vars(module)[name]


@cache
def import_file(path: Path) -> Any:
    """Run a file as a module that a process pool can import. It runs once, so its functions share their state."""
    path.stat()  # A missing file must leave no empty module behind.
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):  # Another module has it.
        name += f"_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@dataclass
class Episode:
    """One row, whole or as far as it has been written. It has a single turn unless an environment has replied."""

    example: Example
    episode_id: int  # See `first_episode_id`.
    row_number: int = 0  # its place in the rollout that was sampled
    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)  # for each id, 1 if the policy wrote it and 0 if the environment did
    token_turns: list[int] = field(default_factory=list)  # for each id, its turn, or the turn that it replies to
    last_turn: int = 0  # the position after the environment's last reply
    turns: int = 1
    stopped: bool = True
    has_environment: bool = True
    # What has been given to `log_metric` and `log_extra`.
    logged: dict[str, dict] = field(default_factory=lambda: {"metrics": {}, "extra": {}})

    # These are for the sampler.
    unwritten: list[int] = field(default_factory=list)  # what is left of the environment's reply
    messages: list[dict] = field(default_factory=list)  # the chat so far, if the environment replies with messages
    reply_cut: bool = False
    over: bool = False


def episodes_of(rollout: Rollout) -> list[Episode]:
    """Return each row of a rollout, as far as its `lengths`."""
    ids = unpad(rollout.response_ids, rollout.lengths)
    masks = unpad(policy_tokens(rollout, rollout.lengths).long(), rollout.lengths)
    episodes = []
    for row, example in enumerate(rollout.examples):
        columns = {name: column[row] for name, column in vars(rollout).items()}  # A rollout made by hand may lack some.
        episode = Episode(example, int(columns.get("episode_id", row)), int(columns.get("row_numbers", row)))
        episode.ids = ids[row]
        episode.mask = masks[row]
        episode.token_turns = turns_of({"last_turn": columns.get("last_turn")}, episode.mask)
        if "token_turns" in columns:
            episode.token_turns = columns["token_turns"][: len(episode.ids)].tolist()
        episode.turns = episode.token_turns[-1]
        episode.last_turn = int(columns.get("last_turn", 0))
        episode.stopped = bool(columns.get("stopped", True))
        episode.has_environment = "response_mask" in columns
        episode.logged = copy.deepcopy(columns.get("logged", episode.logged))
        episodes.append(episode)
    return episodes


def turn_text(run: AnyRun, episode: Episode, turn: int) -> str:
    """Return what the policy wrote in one turn of an episode."""
    places = [t for t, by_policy in enumerate(episode.mask) if by_policy and episode.token_turns[t] == turn]
    ids = [episode.ids[t] for t in places]
    if not episode.has_environment:
        return completion_texts(run, [episode.example], [ids])[0]
    # Many models mark a call with special tokens, so those stay. Only one that has ended the turn is left out.
    last = special_tokens(run.tokenizer).get(ids[-1]) if ids else None
    if last and ids[-1] in run.stop_ids and not run.cfg.stop_text.endswith(last):
        ids.pop()
    before = episode.example.prompt_ids + episode.ids[: min(places, default=0)]
    return opened_thought(run, episode.example, before) + run.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def turn_texts(run: AnyRun, rollout: Rollout) -> list[list[str]]:
    """Return, for each row of a rollout, what the policy wrote in each of its turns."""
    episodes = episodes_of(rollout)
    return [[turn_text(run, episode, turn) for turn in range(1, episode.turns + 1)] for episode in episodes]


def opened_thought(run: AnyRun, example: Example, before: list[int]) -> str:
    """Return the <think> with which a chat template has begun the policy's turn, if it has."""
    opened = has_chats(run, [example]) and re.search(r"<think>\s*$", run.tokenizer.decode(before[-8:]))
    return opened[0] if opened else ""


def completion_texts(run: AnyRun, examples: list[Example], ids: list[list[int]]) -> list[str]:
    """Decode responses without special tokens. Think tags stay, even one that the chat template wrote."""
    hidden = {i for i, text in special_tokens(run.tokenizer).items() if "think" not in text.lower()}
    texts = []
    for example, row in zip(examples, ids, strict=True):
        text = run.tokenizer.decode([i for i in row if i not in hidden])
        texts.append(opened_thought(run, example, example.prompt_ids) + text)
    return texts


def response_texts(run: AnyRun, rollout: Rollout) -> list[str]:
    return completion_texts(run, rollout.examples, unpad(rollout.response_ids, rollout.lengths))


# TRL passes three keywords that are not columns. Here they are lists as well, with an entry for each row, so that a
# function with **kwargs may treat all of its keywords alike.


class TrainerState(list):
    def __init__(self, run: AnyRun, episodes: list[Episode]) -> None:
        self.global_step = run.updates_done
        self.max_steps = run.cfg.num_updates
        super().__init__(dict(vars(self)) for _ in episodes)


class LogMetric(list):
    """log_metric(name, value) adds a metric to metrics.jsonl."""

    def __init__(self, episodes: list[Episode]) -> None:
        super().__init__(None for _ in episodes)
        self.tables = [episode.logged["metrics"] for episode in episodes]

    def __call__(self, name: str, value: float) -> None:
        for table in self.tables:
            table.setdefault(str(name), []).append(float(value))


class LogExtra(list):
    """log_extra(column, values) adds a value for each row to samples.jsonl."""

    def __init__(self, episodes: list[Episode]) -> None:
        super().__init__(None for _ in episodes)
        self.tables = [episode.logged["extra"] for episode in episodes]

    def __call__(self, column: str, values: list) -> None:
        for table, value in zip(self.tables, values, strict=True):
            table[column] = json.loads(to_json(value))  # If it cannot be logged, the error names the function.


def keywords_for(run: AnyRun, function: Callable, episodes: list[Episode]) -> Row:
    """Return the keywords that a function takes: those that it names, or all if it has **kwargs."""
    examples = [episode.example for episode in episodes]
    ids = [episode.ids for episode in episodes]
    prompts = [as_chat(e.prompt) if e.templated and run.cfg.reward_messages else e.prompt for e in examples]
    completions: list[Any] = []
    for prompt, text in zip(prompts, completion_texts(run, examples, ids), strict=True):
        completions.append(text if isinstance(prompt, str) else [{"role": "assistant", "content": text}])

    columns: dict[str, list] = {
        "response_mask": [episode.mask for episode in episodes],
        "last_turn_text": [turn_text(run, episode, episode.token_turns[-1]) for episode in episodes],
        "turn": [episode.turns for episode in episodes],
        "episode_id": [episode.episode_id for episode in episodes],
    }
    parameters = inspect.signature(function).parameters
    for name in parameters.keys() & NAMED_KEYWORDS:
        columns[name] = [getattr(episode, name) for episode in episodes]
    columns |= {name: [example.columns.get(name) for example in examples] for name in examples[0].columns}
    columns |= {"prompts": prompts, "completions": completions, "completion_ids": ids}

    keywords: Row = {
        "trainer_state": TrainerState(run, episodes),
        "log_metric": LogMetric(episodes),
        "log_extra": LogExtra(episodes),
    }
    for name, values in columns.items():  # The function gets copies of lists and dicts, which it may change.
        keywords[name] = [copy.deepcopy(value) if isinstance(value, Iterable) else value for value in values]
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop for async functions. It has its own thread, because a notebook already runs a loop."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        # A task that exits also ends the loop. It must start again, or whoever awaits that task would wait for ever.
        while not loop.is_closed():
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop


def call_function(run: AnyRun, function: Callable, episodes: list[Episode], duty: str) -> list:
    """Call a user's function, and return its result for each episode. If it fails, the error begins with `duty`."""
    try:
        results = function(**keywords_for(run, function, episodes))
        if inspect.iscoroutine(results):
            results = asyncio.run_coroutine_threadsafe(results, event_loop()).result()
        if hasattr(results, "tolist"):
            results = results.tolist()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # That includes SystemExit, which would end the run without a word.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{duty}, but it raised {error!r} at {frame.filename}, line {frame.lineno}, {for_rows(run, episodes)}"
        if episodes[0].example.templated and not run.cfg.reward_messages:
            message += " It was given strings. If it expects chat messages, set --reward_messages true."
        raise InputError(message) from error
    if not isinstance(results, (list, tuple)) or len(results) != len(episodes):
        raise InputError(f"{duty}, but it returned {results!r:.80} {for_rows(run, episodes)}")
    return list(results)


def for_rows(run: AnyRun, episodes: list[Episode]) -> str:
    """End an error message with the rows that it is about, and the text of the first."""
    (text,) = completion_texts(run, [episodes[0].example], [episodes[0].ids])
    others = f", or one of the {len(episodes) - 1} that came with it" if len(episodes) > 1 else ""
    return f"for {text!r:.300} (row {episodes[0].row_number}{others})."
