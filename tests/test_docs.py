"""The docs' examples run, their links lead somewhere, and no flag or metric is left out.

After changing a flag, `PYTHONPATH=.:notebooks python tests/test_docs.py` rewrites docs/flags.md.
"""

import json
import math
import re
import shlex
from dataclasses import asdict, fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from helpers import PROMPTS, ROOT, read_jsonl, small, toy_reward
from released import program_266c1ac as fourth

import grpo
import ppo
import rewards
from rlhf_support.models.processes import step_if_finite
from rlhf_support.settings import check_config, check_values

SCRIPTS = {script.__name__: script for script in (ppo, grpo, rewards)}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES)
FLAGS_INTRO = """# Every flag

These are the full scripts' flags. A short script lists its own in its `Config`. `--a_b` and `--a-b` both work, and
booleans take `true` or `false`. [Some are chosen by the task](data.md#what-a-run-chooses).
B is the batch, G the group size, P the prompt's tokens, T the response's tokens and D
the hidden size.
"""


def default_of(script, spec):
    def shown(value):
        text = " ".join(value) if isinstance(value, tuple) else str(value)
        return "unset" if value in (None, "", ()) else f"`{text.lower() if isinstance(value, bool) else text}`"

    groups = {shown(spec.metadata["default"]): []}
    for preset, values in script.PRESETS.items():
        groups.setdefault(shown(values.get(spec.name, spec.metadata["default"])), []).append(preset)
    (usual, _), *others = groups.items()
    return "; ".join([usual, *(f"{value} under {', '.join(presets)}" for value, presets in others)])


def meaning_of(spec):
    choices = ", ".join(f"`{x}`" for x in get_args(spec.type)) if get_origin(spec.type) is Literal else ""
    return re.sub(r"^\[.*?\] ", "", spec.metadata["help"]) + (f": {choices}" if choices else "")


def flags_page():
    specs = {name: {spec.name: spec for spec in fields(script.Config)} for name, script in SCRIPTS.items()}
    # A flag that means the same in both trainers stands once.
    both = [
        key
        for key, x in specs["ppo"].items()
        if key in specs["grpo"] and meaning_of(x) == meaning_of(specs["grpo"][key])
    ]
    page = FLAGS_INTRO + "\n## Both trainers\n\n| flag | default | meaning |\n|---|---|---|\n"
    for key in both:
        in_ppo, in_grpo = (default_of(SCRIPTS[name], specs[name][key]) for name in ("ppo", "grpo"))
        default = in_ppo if in_ppo == in_grpo else f"PPO: {in_ppo}. GRPO: {in_grpo}"
        page += f"| `--{key}` | {default} | {meaning_of(specs['ppo'][key])} |\n"
    for name, script in SCRIPTS.items():
        page += f"\n## {name}.py\n\n| flag | default | meaning |\n|---|---|---|\n"
        for key, spec in specs[name].items():
            if name == "rewards" or key not in both:
                page += f"| `--{key}` | {default_of(script, spec)} | {meaning_of(spec)} |\n"
    return page


def test_the_stable_names_exist():
    section = (ROOT / "docs/interface.md").read_text("utf-8").split("## Stable names")[1].split("\n## ")[0]
    rows = [
        [re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]]
        for line in re.findall(r"^\| `.*", section, re.M)
    ]
    assert len(rows) == 4
    assert [
        (m, name) for modules, names in rows for m in modules for name in names if not hasattr(SCRIPTS[m], name)
    ] == []


def test_the_environment_that_is_printed_runs(tiny_defaults):
    page = (ROOT / "docs/experiments.md").read_text("utf-8")
    Path("mine.py").write_text(re.search(r"```py\n(.*?)```", page, re.S)[1])
    Path("words.jsonl").write_text('{"prompt": "w7", "solution": "w8"}')
    words = shlex.split(re.search(r"```bash\n(.*?)```", page, re.S)[1].replace("\\\n", ""))[2:]
    run = grpo.train(grpo.parse_args([*words, "--num_updates", "1"]))
    assert run.environment(["So <call>abc</call>", "cba"]) == [" cba;", None] and run.updates_done == 1


def test_every_flag_is_documented():
    assert (ROOT / "docs/flags.md").read_text("utf-8") == flags_page()


def test_every_metric_is_documented(script, tiny, tmp_path):
    script.train(small(script, tiny(), output_dir=str(tmp_path)), [toy_reward], PROMPTS)
    page = (ROOT / "docs/metrics.md").read_text("utf-8")
    names = [name.replace("toy_reward", "NAME") for name in read_jsonl(tmp_path / "metrics.jsonl")[0]]
    assert [name for name in names if f"| `{name}` |" not in page] == []


EXAMPLES = [page.read_text("utf-8") for page in PAGES if page.name != "changing.md"]  # test_recipes.py has those.


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", "".join(EXAMPLES), re.S), ids=lambda x: x[:25])
def test_python_examples_train(code, tiny_defaults, monkeypatch):
    steps = []
    monkeypatch.setattr("rlhf_support.models.step_if_finite", lambda run: steps.append(step_if_finite(run)) or 0.0)
    exec(code, {})
    assert steps and all(map(math.isfinite, steps))


COMMANDS = re.findall(r"^(?:python|torchrun .*?) (ppo|grpo|rewards)\.py(.*)$", TEXT.replace("\\\n", " "), re.M)


@pytest.mark.parametrize("name, line", COMMANDS, ids=lambda text: text[:30])
def test_commands_have_valid_flags(name, line):
    words = shlex.split(line, comments=True)
    cfg = SCRIPTS[name].parse_args(words)
    assert {word[2:] for word in words if word.startswith("--")} <= set(vars(cfg))
    cfg.report_to, cfg.tracker_kwargs = (), {}  # The trackers may not be installed.
    check_values(cfg, "batch_size") if name == "rewards" else check_config(cfg)


def test_the_changelogs_flags_restore_the_old_defaults(tiny):
    table = (ROOT / "CHANGELOG.md").read_text("utf-8").split("| to restore")[1].split("| on chats")[0]
    for place, script in (2, ppo), (3, grpo):
        words = " ".join(line.split("|")[place].replace("`", "") for line in table.splitlines()[2:]).split()
        cfg = script.setup(script.parse_args([*words, "--model", tiny("llama")]), [toy_reward], PROMPTS).cfg
        old = json.loads((ROOT / f"tests/released/266c1ac/{script.__name__}_plain/config.json").read_text())
        now = json.loads(json.dumps(asdict(cfg)))
        given = {"model", "device", "output_dir", "chat_template_date", *fourth.SIZES, *fourth.PPO, *fourth.GRPO}
        assert [name for name in (now.keys() & old) - given if now[name] != old[name]] == []


def test_flags_in_prose_exist():
    known = {spec.name for script in SCRIPTS.values() for spec in fields(script.Config)} | {"help", "a_b", "a"}
    known |= {"output", "beside", "metric", "updates", "opposite", "samples"}  # These belong to tools and benchmarks.
    assert set(re.findall(r"`--(\w+)", TEXT)) <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    (ROOT / "docs/flags.md").write_text(flags_page(), "utf-8")
