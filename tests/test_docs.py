"""The docs' examples run, their links lead somewhere, and no metric is left out."""

import json
import math
import re
import shlex
from dataclasses import asdict, fields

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


def test_the_stable_names_exist():
    section = (ROOT / "docs/changing.md").read_text("utf-8").split("## Stable names")[1].split("\n## ")[0]
    rows = [
        [re.findall(r"`(\w+)`", cell) for cell in line.split("|")[1:3]]
        for line in re.findall(r"^\| `.*", section, re.M)
    ]
    assert len(rows) == 4
    assert [
        (m, name) for modules, names in rows for m in modules for name in names if not hasattr(SCRIPTS[m], name)
    ] == []


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_has_every_flag_and_each_presets_default(name, capsys):
    with pytest.raises(SystemExit):
        SCRIPTS[name].parse_args(["--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert [spec.name for spec in fields(SCRIPTS[name].Config) if f"--{spec.name}" not in shown] == []
    for preset, values in SCRIPTS[name].PRESETS.items():
        assert [value for value in values.values() if f"{preset} {value!r}" not in shown] == []


def test_every_metric_is_documented(script, tiny, tmp_path):
    script.train(small(script, tiny(), output_dir=str(tmp_path)), [toy_reward], PROMPTS)
    page = (ROOT / "docs/metrics.md").read_text("utf-8")
    names = [name.replace("toy_reward", "NAME") for name in read_jsonl(tmp_path / "metrics.jsonl")[0]]
    assert [name for name in names if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.S), ids=lambda x: x[:25])
def test_python_examples_train(code, tiny_defaults, monkeypatch):
    steps = []
    monkeypatch.setattr("rlhf_support.models.step_if_finite", lambda run: steps.append(step_if_finite(run)) or 0.0)
    exec(code, {})
    assert steps and all(map(math.isfinite, steps))


LINES = (TEXT + (ROOT / "examples/paper_sizes.sh").read_text("utf-8")).replace("\\\n", " ")
COMMANDS = re.findall(r"^(?:python|torchrun .*?) (ppo|grpo|rewards)\.py(.*)$", LINES, re.M)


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
    known = {spec.name for script in SCRIPTS.values() for spec in fields(script.Config)} | {"help"}
    known |= set("output beside metric updates samples method short unguarded warm_start".split())  # other programs'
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
