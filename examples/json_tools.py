"""Tools as chat models call them. Put your model's name in the last lines.

The `tools` column declares the tool, the policy writes a JSON call between markers, and a `tool` message replies. Any
call that cannot be carried out gets a short reply. The calls of a turn run side by side, and `wait_for` gives each a
time limit. It can interrupt only an `async` tool, so run code that may never return in a subprocess.

The model needs a template that writes tools and `tool` messages, and must already call a tool now and then. Our test
first teaches a tiny model that form by SFT.
"""

import asyncio
import json

import grpo

WEIGHTS = {parcel: 7 * parcel % 10 for parcel in range(10)}
PARAMETERS = {"type": "object", "properties": {"parcel": {"type": "integer"}}, "required": ["parcel"]}
TOOLS = [
    {"type": "function", "function": {"name": "weigh", "description": "Weigh a parcel.", "parameters": PARAMETERS}}
]


async def weigh(parcel: int) -> object:
    return WEIGHTS[parcel]


async def reply_to(text: str) -> list[dict] | None:
    if "<tool_call>" not in text:
        return None  # It has given its answer.
    try:
        call = json.loads(text.partition("<tool_call>")[2].partition("</tool_call>")[0])
        result = await asyncio.wait_for({"weigh": weigh}[call["name"]](**call["arguments"]), timeout=5)
    except TimeoutError:
        result = "Too slow."
    except Exception:
        result = "Bad call."
    return [{"role": "tool", "content": str(result)}]


async def scales(last_turn_text: list[str]) -> list:
    return await asyncio.gather(*map(reply_to, last_turn_text))


def reward(last_turn_text: list[str], solution: list[int]) -> list[float]:
    return [float(text.strip() == str(weight)) for text, weight in zip(last_turn_text, solution, strict=True)]


rows = [
    {"prompt": f"How heavy is parcel {n} ? Say only the number.", "tools": TOOLS, "solution": WEIGHTS[n]}
    for n in WEIGHTS
]
cfg = grpo.Config(model="my_chat_model", max_turns=3, response_length=64, eval_samples=32)
run = grpo.train(cfg, [reward], rows, environment=scales)
