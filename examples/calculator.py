"""A tool: the calculator of minimal/tool_use.py, as an environment. Run it as `python -m examples.calculator`.

A turn ends with a call or with a new line, and the tool answers only calls. The prompts are a worked example to
continue, so they get no chat template.
"""

import grpo
from minimal.tool_use import task, tool


def calculator(last_turn_text: list[str]) -> list[str | None]:
    return [tool(text) for text in last_turn_text]


problems = [{"prompt": prompt, "solution": solution} for prompt, solution in task()[0]]
sizes: dict = dict(num_updates=7, batch_size=16, response_length=20, learning_rate=2e-5, eval_size=64)
cfg = grpo.Config(chat_template=False, stop_token="\n", stop_text="]", **sizes)
run = grpo.train(cfg, dataset=problems, environment=calculator)
