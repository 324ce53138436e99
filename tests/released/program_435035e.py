"""A user's program, written against release 435035e. test_released.py runs it on today's scripts.
It has had the steps of CHANGELOG.md.

With that release's root on the path, `python program_435035e.py` in this folder writes the fixtures in 435035e/.
"""

import copy
import inspect
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import grpo
import ppo
import rewards
from minimal import grpo as short_grpo
from minimal import ppo as short_ppo

HOME = Path("435035e")
TEXTS = [f"Day {n} was" for n in range(10)]
SIZES = dict(num_updates=4, save_every=2, batch_size=4, response_length=8, eval_size=2, learning_rate=1e-3)
PPO = dict(normalize_samples=4, max_prompt_length=32, kl_horizon=10)
GRPO = dict(num_generations=2)
RUNS = {
    "ppo_template": (ppo, PPO | dict(chat_template=True, eval_dataset="435035e/held_out.txt")),
    "ppo_lora": (ppo, PPO | dict(critic="policy")),
    "grpo_dapo": (grpo, GRPO | dict(preset="dapo", reference_model="model")),
    "grpo_lora": (grpo, GRPO),
    "grpo_extended": (grpo, GRPO | dict(num_updates=6, anneal_lr=True)),  # It first finished with 2 updates.
}
# What that release's docs and notebooks call or name.
CALLED = {
    ppo: """train setup sample next_prompts score assign_rewards estimate_advantages optimize adapt_kl_coef evaluate
        generate log_softmax is_stop add_masks estimate_kl gae critic_forward add_critic whiten compute_loss
        policy_loss value_loss optimizer_step learning_rate_at speed_ups logprobs_under response_texts map_rows
        make_optimizer builtin_dataset draw first_n random_for parse_args Run Example""",
    grpo: """train setup sample next_groups score replace_tied_groups assign_rewards estimate_advantages optimize
        evaluate generate log_softmax is_stop add_masks k3 compute_loss has_gradient importance_ratio policy_loss
        cispo_loss token_weights learning_rate_at deviation as_chat builtin_dataset Run Example""",
    rewards: """train setup score fit normalize evaluate preference_loss accuracy_reward reasoning_accuracy_reward
        think_format_reward get_cosine_scaled_reward get_repetition_penalty_reward get_soft_overlong_punishment""",
    short_ppo: "train sample positions find_stops score forward whiten gae policy_loss value_loss reward evaluate",
    short_grpo: "train sample positions find_stops score forward group_advantages policy_loss k3 reward evaluate",
}


def toy_reward(completion_ids):
    return [((7 * sum(ids) + len(ids)) % 11) / 5 - 1 for ids in completion_ids]


def with_adapters():
    torch.manual_seed(0)
    settings = LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True)
    return get_peft_model(hf.AutoModelForCausalLM.from_pretrained("model"), settings)


def train(name, **changes):
    script, settings = RUNS[name]
    cfg = script.Config(model="model", device="cpu", **{"output_dir": str(HOME / name)} | SIZES | settings | changes)
    return script.train(cfg, [toy_reward], TEXTS, model=with_adapters() if "lora" in name else None)


def weights_file(folder):
    return next(Path(folder, "model").glob("*.safetensors"))


def short_numbers(script, **settings):
    """Train a short script on a task of the user's own, and call its helpers."""
    cfg = script.Config("model", None, "cpu", 1, 2, 8, response_length=8, learning_rate=1e-3, **settings)
    tokenizer = hf.AutoTokenizer.from_pretrained("model", pad_token="<eos>")
    policy = hf.AutoModelForCausalLM.from_pretrained("model")
    reference, before = copy.deepcopy(policy), (script.PROMPTS, script.reward)
    script.PROMPTS, script.reward = TEXTS, lambda prompts, completions, ids: toy_reward(ids)
    hf.set_seed(1)
    script.train(cfg, policy, reference, tokenizer)
    batch = script.sample(cfg, policy, tokenizer, TEXTS[:3])
    kept, stopped = script.find_stops(*[cfg][: script is short_ppo], tokenizer, batch[2])
    found = {"responses": batch[2], "kept": kept, "stopped": stopped, "positions": script.positions(batch[1])}
    found["scores"] = script.score(tokenizer, TEXTS[:3], batch[2], kept)
    found["logprobs"] = script.forward(cfg, policy, *batch)[0].detach()
    script.PROMPTS, script.reward = before
    return found


def numbers():
    sums = {"What is 5 + 7?": 12, "What is 7 + 5?": 12, "What is 120 + 3?": 123, "What is 2 + 2?": 4}
    parts = {"ppo": short_numbers(short_ppo), "grpo": short_numbers(short_grpo)}
    with patch.dict(short_grpo.SOLUTIONS, sums):
        parts["grpo"]["sums"] = short_grpo.reward(list(sums), ["12", "It is 12.", "123", "5"], [])
    named = {f"{part}: {name}": x for part, found in parts.items() for name, x in found.items()}
    return {name: torch.as_tensor(value).float().flatten().tolist() for name, value in named.items()}


def interface(script):
    """The settings in their order, the arguments of each function, and a short script's prompts."""
    configs = [script.Config(preset) for preset in script.PRESETS] if hasattr(script, "PRESETS") else [script.Config()]
    found = {f"settings {i}": list(asdict(cfg).items()) for i, cfg in enumerate(configs)}
    for name, items in found.items():
        found[name] = [(key, None if key == "chat_template_date" else value) for key, value in items]
    found |= {name: list(inspect.signature(getattr(script, name)).parameters) for name in CALLED[script].split()}
    found |= {name: getattr(script, name)[:4] for name in ("PROMPTS", "TEST_PROMPTS") if hasattr(script, name)}
    return json.loads(json.dumps(found))


def record():
    (HOME / "finished").mkdir(parents=True)
    (HOME / "held_out.txt").write_text("Day 11 was\nDay 12 was\n")
    for name, (script, settings) in RUNS.items():
        for folder in ("whole", str(HOME / name)) if "extended" in name else ():
            train(name, output_dir=folder, num_updates=2)
        train(name, output_dir="whole", resume=True)
        shutil.copy(weights_file("whole"), HOME / f"finished/{name}.safetensors")
        shutil.copy("whole/metrics.jsonl", HOME / f"finished/{name}.jsonl")
        shutil.rmtree("whole")
        start_update, last = script.start_update, (SIZES | settings)["num_updates"]
        script.start_update = lambda cfg, update, go=start_update, last=last: (
            go(cfg, update) if update < last else exit()
        )
        try:
            train(name, resume=True)
        except SystemExit:  # It has logged one update more than it has saved.
            script.start_update = start_update
    expected = {"numbers": numbers()} | {script.__name__: interface(script) for script in CALLED}
    (HOME / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    record()
