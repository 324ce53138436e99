"""Small tools that the tests share."""

import ast
import json
import os
from pathlib import Path

import torch

from rlhf_support import data as reader
from rlhf_support.protocols import DataSettings

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("DEVICE", "cpu")  # for the recordings and test_device.py; benchmarks/on_device.py sets it
EOS, FULL_STOP = 0, 5
PROMPTS = [" ".join(f"w{6 + (i * 7 + j * j) % 25}" for j in range(1 + i % 5)) for i in range(25)]


def toy_reward(completion_ids, **kwargs):
    """The reward of the recorded cases. Any wrong cut changes it."""
    return [((7 * sum(ids) + len(ids)) % 11) / 5 - 1 for ids in completion_ids]


def small(script, model, **overrides):
    """Settings for a run of a fraction of a second."""
    settings = dict(model=str(model), num_updates=2, batch_size=8, response_length=8, learning_rate=1e-3, device="cpu")
    settings |= dict(chat_template=False, micro_batch_size=16)
    if script.__name__ == "ppo":  # Most tests are of the blog's details. test_defaults.py has what a user's task gets.
        settings |= dict(
            preset="openai2019", max_prompt_length=16, normalize_samples=8, num_epochs=2, num_mini_batches=1
        )
    return script.Config(**settings | overrides)


def start(script, model, reward_funcs=(toy_reward,), dataset=PROMPTS, **overrides):
    return script.setup(small(script, model, **overrides), list(reward_funcs), dataset)


def draw_rollout(script, run, key=1):
    examples = script.next_groups(run) if script.__name__ == "grpo" else script.next_prompts(run, run.cfg.batch_size)
    return script.sample(run, examples, key)


def prepare(script, run, rollout):
    return script.estimate_advantages(run.cfg, script.assign_rewards(run, script.score(run, rollout)))


def learn(script, run):
    """The hand-written loop. Returns each update's statistics."""
    updates = range(1, run.cfg.num_updates + 1)
    return [script.optimize(run, prepare(script, run, draw_rollout(script, run, u)), u) for u in updates]


def given(script, run, prompts, responses):
    """A rollout of exactly these ids."""
    examples = [script.Example("", p, p, {}, r) for p, r in zip(prompts, responses, strict=True)]
    before, run.cfg.replay = run.cfg.replay, "given"
    rollout = script.sample(run, examples, 0)
    run.cfg.replay = before
    return rollout


def read_pairs(tokenizer, rows, **settings):
    skipped = reader.Skipped()
    found, notes = reader.read_comparisons(DataSettings(**settings), tokenizer, rows, 512, skipped)
    skipped.report(found)
    return found, notes


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def gradient(script, run, rollout):
    """The gradient that the first optimiser step would be given."""
    seen = []
    params = run.optimizer.param_groups[0]["params"]
    run.optimizer.step = lambda: seen.append(torch.cat([weight.grad.flatten() for weight in params]))
    script.optimize(run, rollout, 1)
    del run.optimizer.step
    return seen[0]


def distance(a, b):
    """How far a is from b, as a share of b's size."""
    return float((a - b).norm() / b.norm())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def flags(**settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def definitions(text):
    """The source of each function, class and constant, by name."""
    found, lines = {}, text.splitlines(keepends=True)
    for node in ast.parse(text).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign)):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found[name] = "".join(lines[first - 1 : node.end_lineno])
    return found


def code_of(text):
    """What a definition does, without its comments, docstring and annotations."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            node.body.pop(0)
    return ast.dump(tree)


def train_or_resume(script, model, folder, reward=toy_reward, data=PROMPTS, **settings):
    """Train a model that is given by its folder or as an object."""
    name, model = (model, None) if isinstance(model, str) else (script.Config().model, model)
    settings = dict(output_dir=folder and str(folder), anneal_lr=False, resume=True, num_epochs=1) | settings
    return script.train(small(script, name, **settings), [reward], data, model)


def failing_after(folder, updates, error):
    def reward(completion_ids):
        metrics = list(folder.rglob("metrics.jsonl"))
        if metrics and len(read_jsonl(metrics[0])) == updates:
            raise error
        return toy_reward(completion_ids)

    reward.__name__ = "toy_reward"
    return reward
