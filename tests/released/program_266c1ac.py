"""A user's program, written against release 266c1ac. test_released.py runs it on today's scripts.

With that release's root on the path, `python program_266c1ac.py` in this folder writes the fixtures in 266c1ac/.
"""

import json
import shutil
import sys
from pathlib import Path

import grpo
import ppo
import rewards
from minimal import ppo as short_ppo
from minimal import reward_model

HOME = Path("266c1ac")
TEXTS = [f"Day {n} was" for n in range(10)]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
ANSWERED = [{"messages": [*chat, {"role": "assistant", "content": "a joy."}]} for chat in CHATS]
SIZES = dict(num_updates=4, save_every=2, batch_size=4, eval_size=2, learning_rate=1e-3)
PPO = dict(normalize_samples=4, kl_horizon=10)
GRPO = dict(num_generations=2)
# Each run's script, settings and data. They leave the prompts' form, the lengths and the stop to that release.
RUNS = {
    "ppo_plain": (ppo, PPO, [text + " long" * 9 for text in TEXTS]),
    "ppo_chats": (ppo, PPO, CHATS),
    "grpo_plain": (grpo, GRPO, TEXTS),
    "grpo_chats": (grpo, GRPO | dict(preset="dapo"), CHATS),
    "ppo_verdicts": (ppo, PPO, None),  # It began with --builtin_prompts verdicts.
}
# Later releases make other prompts of these rows.
READ_OTHERWISE = {
    "grpo_answered": (grpo, GRPO | dict(prompt_column="messages"), ANSWERED),
    "ppo_system": (ppo, PPO, [{"prompt": chat, "system": "Hi"} for chat in CHATS]),
}
REWARD_MODELS = ["text_reward_model", "short_text_reward_model", "short_chat_reward_model"]


def toy_reward(completion_ids):
    return [((7 * sum(ids) + len(ids)) % 11) / 5 - 1 for ids in completion_ids]


def train(name, **changes):
    script, settings, data = (RUNS | READ_OTHERWISE)[name]
    cfg = script.Config(model="model", device="cpu", **{"output_dir": str(HOME / name)} | SIZES | settings | changes)
    return script.train(cfg, [toy_reward], data)


def numbers():
    """What the trainers make of the reward models that each script wrote."""
    found = {"short": short_ppo.learned_scores(str(HOME / REWARD_MODELS[1]), TEXTS[:2], [" a joy.", " a waste."])}
    for name in REWARD_MODELS:
        for chats in False, True:
            cfg = grpo.Config(model="model", device="cpu", chat_template=chats, response_length=14, **SIZES | GRPO)
            run = grpo.setup(cfg, [str(HOME / name)], TEXTS)
            rows = [{"response_ids": run.tokenizer.encode(text)} for text in (" a joy.", " a waste.<eos>")]
            found[f"{name} {chats}"] = grpo.score(run, grpo.make_rollout(run, run.train_set[:2], rows)).scores
    return {name: [float(score) for score in scores] for name, scores in found.items()}


def record():
    (HOME / "finished").mkdir(parents=True)
    for name, (script, _, data) in (RUNS | READ_OTHERWISE).items():
        flags = {} if data else {"builtin_prompts": "verdicts"}
        if name in RUNS:
            train(name, output_dir="whole", **flags)
            shutil.copy("whole/model/model.safetensors", HOME / f"finished/{name}.safetensors")
            shutil.copy("whole/metrics.jsonl", HOME / f"finished/{name}.jsonl")
            shutil.rmtree("whole")
        start_update = script.start_update
        script.start_update = lambda cfg, update, go=start_update: go(cfg, update) if update < 4 else exit()
        try:
            train(name, **flags)
        except SystemExit:  # It has logged three updates, and saved two.
            script.start_update = start_update
        (HOME / name / "script.py").write_text("# The copy of that release's script is left out, for its size.\n")

    pairs = [{"prompt": text, "chosen": " a joy.", "rejected": " a waste."} for text in TEXTS]
    rewards.train(rewards.Config(model="model", normalize_samples=8, output_dir=str(HOME / REWARD_MODELS[0])), pairs)
    for name, prompts in zip(REWARD_MODELS[1:], (TEXTS, CHATS), strict=True):
        rows = [row | {"prompt": prompt} for row, prompt in zip(pairs, prompts, strict=True)]
        (HOME / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        sys.argv = ["rm.py", "--model", "model", "--num_updates", "2", "--dataset", str(HOME / "pairs.jsonl")]
        sys.argv += ["--output_dir", str(HOME / name)]
        reward_model.main()
    (HOME / "pairs.jsonl").unlink()
    (HOME / "expected.json").write_text(json.dumps({"numbers": numbers()}) + "\n")


if __name__ == "__main__":
    record()
