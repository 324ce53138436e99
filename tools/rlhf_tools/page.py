"""Filling a template of pages/, and writing it as one file that needs no server and no network."""

import json
from pathlib import Path
from typing import Any

import jinja2
from rlhf_tools.runs import is_number

from rlhf_support.safe_writing import write_then_rename

PAGES = Path(__file__).parent / "pages"


def write_page(path: Path, template: str, **values: Any) -> None:
    # Every value is escaped. What the page's scripts need goes in through `tojson`, which escapes "</script>" too.
    loader = jinja2.FileSystemLoader(PAGES)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    pages.filters["figure"] = figure
    pages.globals["source"] = lambda name: (PAGES / name).read_text("utf-8")
    text = pages.get_template(f"{template}.html").render(template=template, **values)
    write_then_rename(path, lambda draft: draft.write_text(text, "utf-8", errors="backslashreplace"))


def size_in_page(value: Any) -> int:
    """Return the bytes that `tojson` takes for a value. It spells each of <, >, & and ' with six characters."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def rounded(value: Any) -> Any:
    """Keep five digits of a figure, which is more than a page shows."""
    return float(f"{value:.5g}") if is_number(value) else None


def figure(value: Any) -> str:
    if not is_number(value):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
