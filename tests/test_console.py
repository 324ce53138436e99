"""What a run prints reaches any terminal safely."""

import io
import sys

from helpers import PROMPTS
from test_run_folder import train

from rlhf_support.console import say


def test_a_terminal_that_lacks_a_character(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    train(script, tiny(), tmp_path, data=[f"é 😀 {prompt}" for prompt in PROMPTS])
    assert "é \\U0001f600" in sys.stdout.buffer.getvalue().decode("cp1252")


def test_control_characters_do_not_reach_the_terminal(script, tiny, tmp_path, capsys):
    train(script, tiny(), tmp_path, data=[f"\x1b[2J\x07\u202e {prompt}" for prompt in PROMPTS])
    say("\x1b[2J")
    printed = capsys.readouterr().out
    assert "\\x1b[2J" in printed and not set(printed) & set("\x1b\x07\u202e")
