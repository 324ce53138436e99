"""Opening what earlier releases stored. Nothing else in the trainers knows that there were any."""

import json
import re
from datetime import date
from pathlib import Path

from rlhf_support.data import layouts, special_tokens
from rlhf_support.protocols import AnyRun
from rlhf_support.rollouts import Row

VERDICTS = "builtin:verdicts"  # As --dataset, this names the prompts that ppo.py once had built in.
REMOVED = """legacy_prompts legacy_episode_ids keep_null_keys filled_from chat_defaults stop_at_turn_end
    builtin_prompts""".split()
# For each setting that a run may lack: the value with which it goes on, and the default that its command now gets.
OLDER_RUNS: dict[str, dict[str, tuple]] = {
    "ppo.py": {"train_critic_bias": (False, True)},
    "grpo.py": {"kl_bias_correction": (False, False), "score_bare_prompt": (False, False)},
}


def upgrade_settings(config: Row, folder: Path) -> Row:
    """Bring the contents of a folder's config.json up to today's settings. Any that it still lacks has its default."""
    if "script" in config:
        return config
    script = "grpo.py" if "num_generations" in config else "ppo.py"
    upgraded = {name: value for name, value in config.items() if name not in REMOVED} | {"script": script}
    # A stop token that was asked for was always used, so the one that is noted here was only a default.
    requested = {name: value for name, value in config.get("requested", {}).items() if name != "stop_token"}
    lacking: dict[str, tuple] = OLDER_RUNS[script] | {"chat_template_kwargs": ({"continue_final_message": False}, {})}
    for name, (value, default) in lacking.items():
        if name not in config:
            upgraded[name], requested[name] = value, default
    upgraded.setdefault("chat_template_date", str(date.fromtimestamp((folder / "config.json").stat().st_mtime)))
    had_verdicts = script == "ppo.py" and config.get("builtin_prompts", "verdicts") == "verdicts"
    if had_verdicts and not config.get("dataset") and not config.get("replay"):
        upgraded["dataset"] = VERDICTS
    return upgraded | {"requested": requested}


def had_other_episode_ids(config: Row) -> bool:
    """Say whether a config.json is from a run whose episodes had ids, and other ones than today's."""
    return "script" not in config and "max_turns" in config and config.get("legacy_episode_ids", True)


def may_be_read_otherwise(run: AnyRun) -> bool:
    """Say whether a run's data has anything of which an earlier release made other prompts than today's does."""
    examples = run.train_set + run.eval_set
    text = json.dumps([[example.prompt, example.columns] for example in examples], default=str).lower()
    keys = ["tools", "tool_calls", *layouts.SYSTEM, *layouts.ADDED_TEXT]
    signs = [f'"{key}": ' for key in keys] + [token.lower() for token in special_tokens(run.tokenizer).values()]
    signs += ["\\u", "\\n\\nhuman:"]  # Characters that are not ASCII could be decoded otherwise.
    has_folder = any(Path(name).is_dir() for name in (run.cfg.dataset, run.cfg.eval_dataset) if name)
    is_framed = re.search(r"[<\[]|Human:", run.cfg.prompt_prefix + run.cfg.prompt_suffix)  # perhaps with a marker
    return bool(
        has_folder or is_framed or run.cfg.prompt_column.lower() in layouts.CHATS or any(s in text for s in signs)
    )


def verdict_prompts() -> list[str]:
    """Prompts that lead up to a verdict. They are easier, but what is learned on them hardly carries over."""
    subjects = """movie, book, hotel, meal, concert, game, trip, party, show, album, lecture, meeting, weekend, museum,
        play, course, flight, new phone, old house, restaurant, interview, festival, story, match, wedding, city,
        service, ending, first day, new job, sequel, holiday"""
    frames = """The _ was|I thought the _ was|After the _, I felt|My sister said the _ was|Honestly, the _ is
        |About the _: it|We agreed that the _ was|Critics say the _ is|Looking back, the _|As for the _, it
        |I found the _ to be|The _ made me|Everyone says the _ is|The _ turned out|Frankly, the _ seemed
        |In the end the _ was|He told me the _ was|To be fair, the _ is|She wrote that the _ was|I admit the _ was"""
    return [frame.strip().replace("_", noun.strip()) for frame in frames.split("|") for noun in subjects.split(",")]
