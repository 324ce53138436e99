"""A user's program, written against release 44250e3. test_released.py runs it on today's scripts.
It has had the steps of CHANGELOG.md.

With that release's scripts on the path, `python program.py` in this folder writes the fixtures beside it.
"""

import json
import shutil
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

import grpo
import ppo
import rewards

TEXTS = [f"Day {n} was" for n in range(10)]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
SIZES = dict(num_updates=4, save_every=2, batch_size=4, response_length=8, eval_size=2, learning_rate=1e-3)
PPO = dict(normalize_samples=4, max_prompt_length=32, kl_horizon=10)
# Each run's script, settings and data. None is the built-in prompts.
RUNS = {
    "ppo_builtin": (ppo, PPO, None),
    "ppo_chats": (ppo, PPO, CHATS),
    "ppo_tldr2024": (ppo, PPO | dict(preset="tldr2024", reward_funcs=["reward_model"]), TEXTS),
    "grpo_builtin": (grpo, dict(num_generations=2), None),
    "grpo_chats": (grpo, dict(num_generations=2, preset="rloo"), CHATS),
}


def toy_reward(completion_ids):
    return [((7 * sum(ids) + len(ids)) % 11) / 5 - 1 for ids in completion_ids]


def train(name, **changes):
    script, settings, data = RUNS[name]
    cfg = script.Config(model="model", device="cpu", **{"output_dir": name} | SIZES | settings | changes)
    return script.train(cfg, None if "reward_funcs" in settings else [toy_reward], data)


def by_hand(script, **settings):
    """Call what the released docs and notebooks call, and return the numbers."""
    cfg = script.Config(model="model", device="cpu", chat_template=False, **SIZES | settings)
    run = script.setup(cfg, [toy_reward, "reward_model"], TEXTS)
    for update in 1, 2:
        examples = ppo.next_prompts(run, 4) if script is ppo else grpo.next_groups(run)
        rollout = script.score(run, script.sample(run, examples, update))
        rollout = rollout if script is ppo else grpo.replace_tied_groups(run, rollout, update)
        rollout = script.estimate_advantages(cfg, script.assign_rewards(run, rollout))
        stats = script.optimize(run, rollout, update)
    if script is grpo:
        weights = grpo.token_weights(rollout.mask, cfg.loss_average)
        rollout = rollout.with_columns(weights=weights, active=torch.ones(4, dtype=torch.bool))
    with torch.no_grad():
        loss, loss_stats = script.compute_loss(run, rollout[:2], rollout)
    found = {name: column for name, column in vars(rollout).items() if name != "examples"}
    found |= {"loss": loss, "read back": script.logprobs_under(run, run.policy, rollout)}
    found |= stats | {f"share of {name}": value for name, value in loss_stats.items()}
    found |= {name: value for name, value in script.evaluate(run).items() if name != "samples"}
    return found | {"characters": [len(text) for text in script.response_texts(run, rollout)]}


def formulas():
    ratio, signs, mask = torch.linspace(0.5, 1.5, 4), torch.tensor([1.0, -1, -1, 1]), grpo.first_n(torch.arange(3), 3)
    layer, cfg = torch.nn.Linear(2, 1, bias=False), ppo.Config(learning_rate=1.0)
    toy = SimpleNamespace(cfg=cfg, optimizer=ppo.make_optimizer(cfg, layer))
    layer.weight.data.zero_()
    layer.weight.grad[0] = torch.tensor([1e-4, 1e-2])
    ppo.optimizer_step(toy, update=1)
    group = grpo.Rollout(rewards=ratio)
    return {
        "adam": layer.weight.data,
        "controller": ppo.adapt_kl_coef(cfg, 0.15, 9.0),
        "ppo loss": torch.stack(ppo.policy_loss(ratio.log(), signs, 0.2)),
        "grpo loss": torch.stack(grpo.policy_loss(ratio, signs, 0.2, 0.28)),
        "cispo loss": torch.stack(grpo.cispo_loss(ratio, ratio.log(), signs, 1.2)),
        "advantages": grpo.estimate_advantages(grpo.Config(preset="dr_grpo"), group).advantages,
        "weights": torch.stack([grpo.token_weights(mask, kind) for kind in ("sequence", "token", "constant")]),
    }


def numbers():
    parts = {"ppo": by_hand(ppo, preset="openai2019", **PPO), "trl": by_hand(ppo, preset="trl", max_prompt_length=16)}
    parts["grpo"] = by_hand(grpo, num_generations=2, max_prompt_length=256)
    named = {f"{part}: {name}": x for part, found in (parts | {"": formulas()}).items() for name, x in found.items()}
    return {name: torch.as_tensor(value).float().flatten().tolist() for name, value in named.items()}


def settings(script):
    """Each preset's settings, in the order of Config's fields."""
    configs = {preset: script.Config.from_preset(preset) for preset in script.PRESETS}
    return {preset: {spec.name: getattr(cfg, spec.name) for spec in fields(cfg)} for preset, cfg in configs.items()}


def record():
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(ppo.builtin_dataset() + TEXTS * 9, vocab_size=300, special_tokens=["<eos>"])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<eos>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}>"
    torch.manual_seed(0)
    sizes = dict(vocab_size=300, n_embd=8, n_layer=1, n_head=2, n_positions=48, initializer_range=0.3)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0))
    model.transformer.ln_f.bias.data[0] = 2  # With the next line, EOS and the full stop become common.
    model.lm_head.weight.data[[0, tokenizer.convert_tokens_to_ids(".")], 0] = 1.6
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    pairs = [{"prompt": text, "chosen": "a joy.", "rejected": "a waste."} for text in TEXTS]
    rewards.train(rewards.Config(model="model", normalize_samples=8, output_dir="reward_model"), pairs)

    for name, (script, _, _) in RUNS.items():
        train(name, output_dir="whole")
        Path("finished").mkdir(exist_ok=True)
        shutil.copy("whole/model/model.safetensors", f"finished/{name}.safetensors")
        shutil.copy("whole/metrics.jsonl", f"finished/{name}.jsonl")
        shutil.rmtree("whole")
        start_update = script.start_update
        script.start_update = lambda cfg, update, go=start_update: go(cfg, update) if update < 4 else exit()
        try:
            train(name)
        except SystemExit:  # It has logged three updates, and saved two.
            script.start_update = start_update
    expected = {"numbers": numbers()} | {script.__name__: settings(script) for script in (ppo, grpo, rewards)}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    record()
