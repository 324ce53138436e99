"""The work that against_trl.py times: the same update, written for our full scripts, our short ones and TRL.

All use the CPU, no activation checkpointing, and the same prompts in the same order. Micro-batches hold 8 rows,
except in the short PPO and GRPO, which have none, and in the instruction task, which has its own settings.
"""

import copy
import importlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers as hf

import grpo
import ppo
from rlhf_support.data import read_rows
from rlhf_support.protocols import DataSettings

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES, MICRO = 1000, 8  # The driver ends a worker long before its last update.
PPO_SIZES: dict[str, Any] = dict(batch_size=32, max_prompt_length=64, response_length=24, num_epochs=4)
PPO_SIZES |= dict(num_updates=UPDATES, num_mini_batches=1, learning_rate=3e-6, device="cpu")
GRPO_SIZES: dict[str, Any] = dict(batch_size=32, num_generations=8, max_prompt_length=256, response_length=32)
GRPO_SIZES |= dict(num_updates=UPDATES, num_epochs=1, kl_coef=0.04, learning_rate=3e-6, device="cpu")


class Turns:
    """Report each update, then wait for the driver to ask for the next."""

    steps_in_an_update = 1  # TRL reports each optimiser step.

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()
        self.steps = 0

    def on_step_end(self, *args: Any, operations: float = 0, **kwargs: Any) -> None:
        self.steps += 1
        if self.steps < self.steps_in_an_update:
            return
        row = {"seconds": time.perf_counter() - self.started, "peak_gb": peak_gb(), "operations": operations}
        print("RESULT", json.dumps(row), flush=True)
        input()
        self.on_train_begin()


def callbacks(steps: int = 1) -> list[Any]:
    return [type("TurnsCallback", (Turns, hf.TrainerCallback), {"steps_in_an_update": steps})()]


def peak_gb() -> float:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def read_questions(source: str, shortest: int, longest: int) -> list[str]:
    rows = read_rows(DataSettings(dataset_config="main", dataset_split="test"), source, ["question"])
    return [row["question"] for _, row in rows if shortest <= len(row["question"]) <= longest]


def long_prompts(questions: list[str]) -> list[list[int]]:
    """32 prompts of exactly 64 tokens. Every PPO update uses all of them."""
    return [ids[:64] for ids in hf.AutoTokenizer.from_pretrained(GPT2)(questions)["input_ids"] if ids[64:]][:32]


def chats(questions: list[str]) -> list[dict[str, Any]]:
    """Each GRPO update takes the next 4."""
    return [{"prompt": [{"role": "user", "content": question}]} for question in questions]


def length_reward(completions: list, **kwargs: Any) -> list[float]:
    """Cheap, and rarely tied."""
    return [len(text if isinstance(text, str) else text[0]["content"]) / 100 for text in completions]


def reward_model(scratch: str) -> str:
    """distilgpt2 with a random head: it costs what a trained one would."""
    hf.set_seed(0)
    hf.AutoModelForSequenceClassification.from_pretrained(GPT2, num_labels=1).save_pretrained(f"{scratch}/reward")
    hf.AutoTokenizer.from_pretrained(GPT2).save_pretrained(f"{scratch}/reward")
    return f"{scratch}/reward"


def forward_cost(model: Any) -> tuple[int, int]:
    """Operations for one token to pass the matrices of the layers, and those of the output layer."""
    matrices = [w for name, w in model.base_model.named_parameters() if w.dim() == 2 and name.count(".") > 1]
    return 2 * sum(w.numel() for w in matrices), 2 * model.get_output_embeddings().weight.numel()


def ours_ppo(questions: list[str], scratch: str) -> None:
    # A backward pass costs two forward passes. The policy and the critic each make 1 + 4 * 3, and the
    # reference and the reward model 1.
    cfg = ppo.Config(preset="trl", model=GPT2, micro_batch_size=MICRO, **PPO_SIZES)
    time_ppo(cfg, reward_model(scratch), questions, passes=28)


def ours_ppo2019(questions: list[str], scratch: str) -> None:
    cfg = ppo.Config(preset="openai2019", model=GPT2, micro_batch_size=MICRO, normalize_scores=False, **PPO_SIZES)
    time_ppo(cfg, length_reward, questions, passes=14)  # The critic is a head on the policy, and the reward a rule.


def time_ppo(cfg: ppo.Config, reward: Any, questions: list[str], passes: int) -> None:
    run = ppo.setup(cfg, [reward], ["replaced below"])
    run.train_set = [ppo.Example("", ids, ids, {}) for ids in long_prompts(questions)]
    turns, (layers, head) = Turns(), forward_cost(run.policy)
    turns.on_train_begin()
    for update in range(1, UPDATES):
        rollout = ppo.score(run, ppo.sample(run, ppo.next_prompts(run, 32), update))
        ppo.optimize(run, ppo.estimate_advantages(run.cfg, ppo.assign_rewards(run, rollout)), update)
        live = int(rollout.mask.sum())  # Only the policy and the reference need logits, and only here.
        turns.on_step_end(operations=passes * layers * (32 * 63 + live) + 14 * head * live)


def trl_ppo(questions: list[str], scratch: str) -> None:
    import datasets
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer, folder = hf.AutoTokenizer.from_pretrained(GPT2, padding_side="left"), reward_model(scratch + "/trl")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    args = PPOConfig(
        **trl_settings(scratch),
        total_episodes=32 * UPDATES,
        response_length=24,
        num_ppo_epochs=4,
        local_rollout_forward_batch_size=32,
        stop_token="eos",
        missing_eos_penalty=1.0,
        num_sample_generations=0,
    )
    policy, reference = (hf.AutoModelForCausalLM.from_pretrained(GPT2) for _ in range(2))
    for model in policy, reference:  # Its sampler feeds the pad id to rows that have stopped.
        model.resize_token_embeddings(len(tokenizer))
    reward, critic = (hf.AutoModelForSequenceClassification.from_pretrained(folder) for _ in range(2))
    data = datasets.Dataset.from_dict({"input_ids": long_prompts(questions)})
    models = dict(model=policy, ref_model=reference, reward_model=reward, value_model=critic)
    PPOTrainer(args=args, processing_class=tokenizer, train_dataset=data, callbacks=callbacks(), **models).train()


def ours_grpo(questions: list[str], scratch: str) -> None:
    cfg = grpo.Config(model=SMOL, eval_size=0, micro_batch_size=MICRO, **GRPO_SIZES)
    run = grpo.setup(cfg, [length_reward], chats(questions))
    turns, (layers, head) = Turns(), forward_cost(run.policy)
    turns.on_train_begin()
    for update in range(1, UPDATES):
        examples = [example for example in run.train_set[4 * update - 4 : 4 * update] for _ in range(8)]
        rollout = grpo.score(run, grpo.sample(run, examples, update))
        grpo.optimize(run, grpo.estimate_advantages(cfg, grpo.assign_rewards(run, rollout)), update)
        # Sampling, the reference, and a forward and backward pass, with each prompt counted once.
        live, prompts = int(rollout.lengths.sum()), int(rollout.prompt_mask[::8].sum()) - 4
        turns.on_step_end(operations=5 * (layers * (prompts + live) + head * live))


def trl_grpo(questions: list[str], scratch: str) -> None:
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    recipe = dict(num_generations=8, max_completion_length=32, beta=0.04, loss_type="grpo", disable_dropout=True)
    recipe |= dict(shuffle_dataset=False)
    args = GRPOConfig(**trl_settings(scratch), **recipe, max_steps=UPDATES, model_init_kwargs={"dtype": "float32"})
    data = datasets.Dataset.from_list(chats(questions))
    GRPOTrainer(SMOL, reward_funcs=length_reward, args=args, train_dataset=data, callbacks=callbacks()).train()


def instruction_rows(folder: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, "train.jsonl").read_text().splitlines()]


def instruction_reward(prompts: list, completions: list, **columns: Any) -> list[float]:
    """The example's reward, for chats. TRL does not say which responses stopped, so all count as if they had."""
    reward = importlib.import_module("reward")
    prompts, completions = ([chat[-1]["content"] for chat in chats] for chats in (prompts, completions))
    return reward.guarded(prompts, completions, columns["constraints"], columns["topic"], [True] * len(prompts))


def ours_instructions(folder: str, scratch: str, bf16: bool) -> None:
    """An update of examples/instructions, from the warm start and with the prompts in one of its folders."""
    example: Any = importlib.import_module("run")
    flags = f"{example.BOTH} {example.METHODS['grpo']} --bf16 {bf16} --device cpu --eval_size 0 --reward_messages true"
    cfg = grpo.parse_args([*flags.split(), "--model", f"{folder}/sft", "--learning_rate", "1e-9"])
    run = grpo.setup(cfg, [instruction_reward], instruction_rows(folder))
    turns, (layers, head) = Turns(), forward_cost(run.policy)
    turns.on_train_begin()
    for update in range(1, UPDATES):
        examples = [example for example in run.train_set[16 * update - 16 : 16 * update] for _ in range(4)]
        rollout, _ = grpo.one_update(run, update, grpo.sample(run, examples, update))
        costs = layers * (rollout.prompt_mask.sum(1) / 4 + rollout.lengths) + head * rollout.lengths  # [B]
        turns.on_step_end(operations=float(costs.sum() + 3 * costs[grpo.has_gradient(run.cfg, rollout)].sum()))


def trl_instructions(folder: str, scratch: str, bf16: bool) -> None:
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    recipe = dict(num_generations=4, max_completion_length=112, temperature=0.8, beta=0.0, loss_type="dr_grpo")
    recipe |= dict(scale_rewards="none", disable_dropout=True, shuffle_dataset=False, learning_rate=1e-9, bf16=bf16)
    recipe |= dict(per_device_train_batch_size=4, gradient_accumulation_steps=4, steps_per_generation=16)
    args = GRPOConfig(**trl_settings(scratch) | recipe, max_steps=UPDATES, model_init_kwargs={"dtype": "float32"})
    data = datasets.Dataset.from_list([row | chats([row["prompt"]])[0] for row in instruction_rows(folder)])
    GRPOTrainer(f"{folder}/sft", instruction_reward, args=args, train_dataset=data, callbacks=callbacks(4)).train()


def short_ppo2019(questions: list[str], scratch: str) -> None:
    prompts = hf.AutoTokenizer.from_pretrained(GPT2).decode(long_prompts(questions))
    time_short("ppo", prompts * UPDATES, model=GPT2, normalize_scores=False, **PPO_SIZES)


def short_grpo(questions: list[str], scratch: str) -> None:
    time_short("grpo", questions, model=SMOL, **GRPO_SIZES)


def time_short(name: str, prompts: list[str], **settings: Any) -> None:
    """Run a short script's own `train`, with our prompts and reward, and with the turns as its progress bar."""
    script: Any = importlib.import_module(f"minimal.{name}")
    turns, unread = Turns(), iter(prompts)

    class Bar(list):
        def __iter__(self) -> Iterator[int]:
            turns.on_train_begin()
            return super().__iter__()

        set_postfix = turns.on_step_end

    script.tqdm = lambda updates, **_: Bar(updates)
    script.random = SimpleNamespace(choices=lambda _, k: [next(unread) for _ in range(k)])
    script.reward = lambda prompts, completions, ids: length_reward(completions)
    cfg = script.Config(**settings)
    tokenizer = hf.AutoTokenizer.from_pretrained(cfg.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    policy = hf.AutoModelForCausalLM.from_pretrained(cfg.model, dtype="float32")
    script.train(cfg, policy, copy.deepcopy(policy).requires_grad_(False), tokenizer)


def trl_settings(scratch: str) -> dict[str, Any]:
    quiet = dict(output_dir=scratch, report_to="none", save_strategy="no", disable_tqdm=True)
    sizes = dict(per_device_train_batch_size=MICRO, gradient_accumulation_steps=32 // MICRO, learning_rate=3e-6)
    return {**quiet, **sizes, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}


if __name__ == "__main__":
    input()
    hf.logging.set_verbosity_error()
    work, source, scratch, shortest, longest, bf16 = sys.argv[1:]
    if work.endswith("instructions"):
        sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/instructions"))
        globals()[work](source, scratch, bf16 == "1")
    else:
        globals()[work](read_questions(source, int(shortest), int(longest)), scratch)
