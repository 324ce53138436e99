r"""The smallest environment, with its reward. The data needs the columns `prompt` and `solution`.

python grpo.py --environment examples/reverser.py:reverser --stop_text '</call>' --max_turns 3 --response_length 48 \
    --dataset words.jsonl --reward_funcs examples/reverser.py:reward
"""

import re


def reverser(last_turn_text: list[str]) -> list[str | None]:
    """Answer <call>abc</call> with cba. A turn with no call ends its episode."""
    calls = [re.search(r"<call>(.*)</call>", text) for text in last_turn_text]
    return [f" {call[1][::-1]};" if call else None for call in calls]


def reward(last_turn_text: list[str], solution: list[str]) -> list[float]:
    return [float(text.strip() == answer) for text, answer in zip(last_turn_text, solution, strict=True)]
