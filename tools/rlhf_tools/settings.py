"""A run's settings beside their defaults, and in words."""

import importlib
import json
import re
from dataclasses import asdict
from typing import Any

from rlhf_tools import IN_CLONE
from rlhf_tools.runs import Row, Run

from rlhf_support.settings import FREE_SETTINGS

# These are notes that a script keeps, and no choice of the user's.
NOTES = """requested format_version versions chat_template_date function_checksums held_out labels script command
    checksums held_out_prompts filled_from""".split()


def script_of(run: Run) -> Any:
    """Import the script that made a run, or return None. An install outside the clone lacks the short ones."""
    if run.script is None or (run.script.startswith("minimal/") and not IN_CLONE):
        return None
    return importlib.import_module(run.script.removesuffix(".py").replace("/", "."))


def default_settings(run: Run) -> Row:
    """Return what a run's settings would be if its user had chosen only the preset, in the form that JSON gives."""
    script = script_of(run)
    if script is None:
        return {}
    preset = run.settings.get("preset")
    cfg = script.Config(preset=preset) if preset in getattr(script, "PRESETS", {}) else script.Config()
    return json.loads(json.dumps(asdict(cfg)))


def settings_of(run: Run) -> Row:
    """Return the settings that decide what a run learns. One that its release did not have yet gets its default."""
    settings = run.settings
    if run.is_full:
        settings = default_settings(run) | {"environment_name": None} | settings
    return {name: value for name, value in settings.items() if name not in NOTES + FREE_SETTINGS}


def changed_settings(run: Run) -> list[tuple[str, str, str]]:
    """Return the name, the value and the default, in words, of each setting that differs from its default."""
    defaults = default_settings(run)
    # What the run chose for its task is that task's default.
    defaults |= {name: run.settings[name] for name, asked in run.settings.get("requested", {}).items() if asked is None}
    if "preset" in defaults and "preset" not in run.settings.get("requested", {}):
        defaults["preset"] = script_of(run).Config().preset
    return [
        (name, in_words(value), in_words(defaults[name]) if defaults.get(name) is not None else "")
        for name, value in settings_of(run).items()
        if name not in ("reward_names", "environment_name") and (name not in defaults or value != defaults[name])
    ]


def in_words(value: Any) -> str:
    """Write a setting's value on one line. Text that is more than a name is quoted, so that all of it can be seen."""
    if not isinstance(value, (str, list, dict)):
        return str(value)
    if isinstance(value, str) and re.fullmatch(r"[\w./:-]*\w", value) and value not in ("None", "True", "False"):
        return value
    return escaped(json.dumps(value, ensure_ascii=False, sort_keys=True))


def escaped(text: str) -> str:
    """Spell out line breaks, and every other character that would not show."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
