"""A user's program, written against release 6bdc29f. test_released.py runs it on today's scripts.
It has had the steps of CHANGELOG.md.

With that release's root on the path, `python program_6bdc29f.py` in this folder writes the fixtures in 6bdc29f/.
"""

import copy
import inspect
import json
import random
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf

import grpo
import ppo
import rewards
from minimal import distill, dpo, reward_model, sft, tool_use
from minimal import grpo as short_grpo
from minimal import ppo as short_ppo
from tools import compare

HOME = Path("6bdc29f")
TEXTS = [f"Day {n} was" for n in range(10)]
SIZES = dict(num_updates=4, save_every=2, batch_size=4, response_length=12, eval_size=2, learning_rate=1e-3)
PPO = dict(normalize_samples=4, max_prompt_length=32, kl_horizon=10)
GRPO = dict(num_generations=2)
RUNS = {
    "ppo_episodes": (ppo, PPO | dict(preset="trl", critic="shared", chat_template=True, max_turns=3)),
    "ppo_stale": (ppo, PPO | dict(sampler_ratio_cap=2.0, entropy_coef=0.01)),
    "ppo_chats": (ppo, PPO | dict(chat_template=True, generate_past_stop=True)),  # That release ignored the last.
    "grpo_episodes": (grpo, GRPO | dict(stop_text=".", max_turns=3)),
    "grpo_stale": (grpo, GRPO | dict(sampler_ratio_cap=2.0, eval_samples=2)),
}
SHORT = [sft, reward_model, short_ppo, dpo, short_grpo, tool_use, distill]
# What that release's docs and notebooks call or name, beyond what the earlier programs hold.
CALLED = {
    ppo: "train setup one_update make_rollout sampler_weights last_true read_rows",
    grpo: "train setup one_update make_rollout sampler_weights last_true",
    rewards: "train setup score evaluate preference_loss",
    compare: "main",
}


def toy_reward(completion_ids):
    return [((7 * sum(ids) + len(ids)) % 11) / 5 - 1 for ids in completion_ids]


def dice(episode_id, turn, prompts):
    """Its replies are seeded from the episode's id, so a resumed run must keep those ids."""
    words = [
        random.Random(episode + t).choice(["Day", "was", "9"]) for episode, t in zip(episode_id, turn, strict=True)
    ]
    return [[{"role": "user", "content": word}] if word == "9" else f" {word}" for word in words]


def train(name, **changes):
    script, settings = RUNS[name]
    cfg = script.Config(model="model", device="cpu", **{"output_dir": str(HOME / name)} | SIZES | settings | changes)
    return script.train(cfg, [toy_reward], TEXTS, environment=dice if "episodes" in name else None)


def models():
    policy = hf.AutoModelForCausalLM.from_pretrained("model")
    hf.set_seed(1)
    return policy, copy.deepcopy(policy), hf.AutoTokenizer.from_pretrained("model", pad_token="<eos>")


def sizes(script, **more):
    """The short scripts' default sizes and rates may be tuned, so a program that wants its numbers gives them."""
    return script.Config(model="model", num_updates=2, batch_size=4, response_length=8, learning_rate=1e-3, **more)


def short_numbers():
    """Train each of the five new short scripts on a user's data, and call its helpers."""
    found = {}
    policy, _, tokenizer = models()
    rows = [sft.encode_row(tokenizer, text, " a joy.") for text in TEXTS]
    sft.train(sizes(sft), policy, rows)
    found["sft"] = sft.response_logprobs(sizes(sft), policy, rows[:3])
    hf.set_seed(1)
    found["written"] = sft.write(sizes(sft), policy, rows[0][0], 2)

    policy, reference, tokenizer = models()
    pairs = [dpo.encode_row(tokenizer, text, " a joy.", " a waste.") for text in TEXTS]
    dpo.train(sizes(dpo), policy, reference, pairs)
    found["dpo"] = dpo.log_ratio(sizes(dpo), policy, reference, [row[:2] for row in pairs[:3]])

    model = hf.AutoModelForSequenceClassification.from_pretrained("reward_model")
    reward_model.train(sizes(reward_model), model, pairs)
    reward_model.evaluate(sizes(reward_model), model, tokenizer, pairs, "After")
    chosen, rejected = reward_model.score_pairs(sizes(reward_model), model, pairs[:3])
    found["reward_model"] = chosen - rejected

    policy, reference, tokenizer = models()
    problems = [(text, "1") for text in TEXTS]
    with patch.multiple(tool_use, task=lambda: (problems, problems), reward=lambda _, __, ids: toy_reward(ids)):
        with patch.object(tool_use, "tool", lambda turn: " was" if "." in turn else None):
            tool_use.train(sizes(tool_use, num_generations=2), policy, reference, tokenizer)
            *batch, mask = tool_use.sample(sizes(tool_use), policy, tokenizer, TEXTS[:3])
            found["tool_use"] = tool_use.forward(sizes(tool_use), policy, *batch) * mask
            found["tool_use scores"] = tool_use.score(tokenizer, ["1"] * 3, batch[2], mask)
            tool_use.evaluate(sizes(tool_use), policy, tokenizer, "After")

    policy, teacher, tokenizer = models()
    hint = [{"role": "user", "content": "Day 1"}]
    with patch.object(distill, "task", lambda: (hint, TEXTS, {"Day 11 was": "11"})):
        distill.train(sizes(distill), policy, teacher, tokenizer)
        batch = distill.sample(sizes(distill), policy, tokenizer, TEXTS[:3])
        found["distill"] = distill.predict(sizes(distill), policy, *batch)[:, 0, :4]
        distill.evaluate(sizes(distill), policy, tokenizer, "After")
    return found


def stored_scores():
    """What the trainers make of the reward models that each script wrote."""
    found = {"short": short_ppo.learned_scores(str(HOME / "short_reward_model"), ["Day 3 was"], [" a joy."])}
    for name in "short_reward_model", "chat_reward_model":
        for chats in False, True:
            cfg = grpo.Config(model="model", device="cpu", chat_template=chats, **SIZES | GRPO)
            run = grpo.setup(cfg, [str(HOME / name)], TEXTS)
            rows = [{"response_ids": run.tokenizer.encode(text)} for text in (" a joy.", " a waste.<eos>")]
            found[f"{name} {chats}"] = grpo.score(run, grpo.make_rollout(run, run.train_set[:2], rows)).scores
    return found


def numbers():
    found = short_numbers() | stored_scores()
    return {name: torch.as_tensor(value).detach().float().flatten().tolist() for name, value in found.items()}


def interface(script, names):
    """The settings in their order, and the arguments of each function."""
    found = {name: list(inspect.signature(getattr(script, name)).parameters) for name in names}
    if hasattr(script, "Config"):
        found["settings"] = list(asdict(script.Config()))
    return found


def record():
    (HOME / "finished").mkdir(parents=True)
    for name, (script, _) in RUNS.items():
        train(name, output_dir="whole")
        shutil.copy("whole/model/model.safetensors", HOME / f"finished/{name}.safetensors")
        shutil.copy("whole/metrics.jsonl", HOME / f"finished/{name}.jsonl")
        shutil.rmtree("whole")
        start_update = script.start_update
        script.start_update = lambda cfg, update, go=start_update: go(cfg, update) if update < 4 else exit()
        try:
            train(name)
        except SystemExit:  # It has logged three updates, and saved two.
            script.start_update = start_update
        (HOME / name / "script.py").write_text("# The copy of that release's script is left out, for its size.\n")

    chats = [{"prompt": ppo.as_chat(text), "chosen": "a joy.", "rejected": "a waste."} for text in TEXTS]
    rewards.train(rewards.Config(model="model", normalize_samples=8, output_dir=str(HOME / "chat_reward_model")), chats)
    sys.argv = ["rm.py", "--model", "model", "--num_updates", "2", "--output_dir", str(HOME / "short_reward_model")]
    with patch.object(reward_model, "comparisons", lambda *_: [(text, " a joy.", " a waste.") for text in TEXTS]):
        reward_model.main()

    expected = {"numbers": numbers(), "names": {}}
    for script in [*CALLED, *SHORT]:
        own = [name for name, x in vars(script).items() if getattr(x, "__module__", "") == script.__name__]
        functions = [name for name in own if not inspect.isclass(vars(script)[name])]
        expected[script.__name__] = interface(script, CALLED[script].split() if script in CALLED else functions)
        if script in (ppo, grpo, rewards):
            expected["names"][script.__name__] = own
    (HOME / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    record()
