"""Each patch and small program in examples/ has the effect that it claims."""

import asyncio
import math
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    EOS,
    PROMPTS,
    ROOT,
    draw_rollout,
    given,
    learn,
    prepare,
    read_jsonl,
    small,
    start,
    toy_reward,
    weights,
)
from replay import load_script
from test_episodes import writing
from tokenizers import Tokenizer, models, pre_tokenizers

import grpo
import ppo
from rlhf_support.models.processes import step_if_finite

PAGE = (ROOT / "docs/changing.md").read_text("utf-8")


def example(name):
    return (ROOT / "examples" / name).read_text("utf-8")


@pytest.fixture
def edited(monkeypatch, tmp_path):
    """edited(title) is the script after `git apply` of that patch."""

    def apply(title):
        diff = example(f"{title}.patch")
        name = re.search(r"--- a/(.*)", diff)[1]
        path = Path(shutil.copy(ROOT / name, tmp_path))
        subprocess.run(["git", "apply"], input=diff.encode(), cwd=tmp_path, check=True)
        module = types.ModuleType(path.stem)
        with monkeypatch.context() as patch:  # A dataclass looks its module up while it is being made.
            patch.setitem(sys.modules, path.stem, module)
            exec(compile(path.read_text("utf-8"), f"edited {name}", "exec"), vars(module))
        return module

    return apply


def run_recipe(title, *changes):
    """Run a recipe, with each (old, new) changed to suit a tiny model, and return its variables."""
    code = example(f"{title}.py")
    for old, new in changes:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    exec(code, names := {})
    return names


def test_the_manual_lists_every_example():
    names = [path.name for path in ROOT.glob("examples/[a-z]*")]
    assert len(names) > 20 and [name for name in names if f"(../examples/{name})" not in PAGE] == []


@pytest.mark.parametrize("title", ["own_loop", "own_sampler", "own_reward_model"])
def test_the_plain_programs_train(title, tiny_defaults, monkeypatch):
    steps = []
    monkeypatch.setattr("rlhf_support.models.step_if_finite", lambda run: steps.append(step_if_finite(run)) or 0.0)
    run_recipe(title)
    assert steps and all(map(math.isfinite, steps))


def test_the_smallest_environment_runs_by_its_own_command(tiny_defaults):
    shutil.copytree(ROOT / "examples", "examples")
    Path("words.jsonl").write_text('{"prompt": "w7", "solution": "w8"}')
    words = shlex.split(re.search(r'python grpo.py(.*?)"""', example("reverser.py"), re.S)[1].replace("\\\n", ""))
    run = grpo.train(grpo.parse_args([*words, "--num_updates", "1"]))
    assert run.environment(["So <call>abc</call>", "cba"]) == [" cba;", None] and run.updates_done == 1


def test_the_map_names_functions_that_exist():
    rows = [line.split("|") for line in PAGE.split("## Examples")[0].splitlines() if line.startswith("| ")][1:]
    assert len(rows) > 10
    for _, _, _, in_ppo, in_grpo, _ in rows:
        for script, cell in (ppo, in_ppo), (grpo, in_grpo.replace("the same", in_ppo)):
            assert [name for name in re.findall(r"`(\w+)`", cell) if not hasattr(script, name)] == []


def test_a_new_grpo_variant(edited):
    script = edited("median_baseline")
    rollout = script.Rollout(rewards=torch.tensor([0.0, 1, 3, 100]))
    advantages = script.estimate_advantages(script.parse_args(["--preset", "median"]), rollout).advantages
    assert advantages.tolist() == [-2, -1, 1, 98]


def test_rewards_for_single_tokens(edited, tiny):
    script, rollouts = edited("token_rewards"), []
    for module in script, ppo:
        run = start(module, tiny(), whiten_rewards=False, whiten_advantages=False, lam=1.0)
        rollouts.append(prepare(module, run, given(module, run, [[6]], [[7, 8, 7, 7, 9, 8]])))
    ours, plain = rollouts
    assert (ours.rewards - plain.rewards)[0].tolist() == pytest.approx([0, 0, -0.5, -0.5, 0, -0.5, 0, 0])
    assert float((ours.advantages - plain.advantages)[0, 0]) == pytest.approx(-1.5)


def test_top_p_sampling(edited, tiny):
    script = edited("top_p")
    run = start(script, tiny(), top_p=0.5, temperature=0.8, batch_size=32, num_epochs=2, learning_rate=1e-2)
    rollout = draw_rollout(script, run)
    for example, ids, logprobs, n in zip(*map(vars(rollout).get, ["examples", "response_ids", "logprobs", "lengths"])):  # noqa: B905
        logits = run.policy(torch.tensor([example.prompt_ids + ids[: n - 1].tolist()])).logits[0, -n:]
        top_p = transformers.TopPLogitsWarper(0.5)(None, logits / 0.8).log_softmax(-1)
        torch.testing.assert_close(logprobs[:n], top_p[range(n), ids[:n]], atol=1e-5, rtol=0)
    torch.testing.assert_close(script.logprobs_under(run, run.policy, rollout), rollout.logprobs * rollout.mask)
    assert all(0 < stats["optim/grad_norm"] < math.inf for stats in learn(script, run))


def test_scaling_each_reward_on_its_own(edited, tiny):
    def advantages(module, units):
        def first_token(completion_ids):
            return [units * ids[0] for ids in completion_ids]

        run = start(module, tiny(), [toy_reward, first_token])
        return prepare(module, run, draw_rollout(module, run)).advantages

    script = edited("scale_each_reward")
    torch.testing.assert_close(advantages(script, 1), advantages(script, 1000), atol=1e-3, rtol=0)
    assert (advantages(script, 1000) - advantages(grpo, 1000)).abs().max() > 0.3


def test_a_reference_that_follows_the_policy(edited, tiny, tmp_path):
    script = edited("moving_reference")

    def train(folder, num_updates):
        cfg = small(script, tiny(), num_updates=num_updates, anneal_lr=False, output_dir=str(folder), resume=True)
        return script.train(cfg, [toy_reward], PROMPTS)

    before, run = weights(start(ppo, tiny()).policy), train(tmp_path / "parts", 1)
    assert not before.equal(weights(run.policy))
    torch.testing.assert_close(weights(run.reference), 0.9 * before + 0.1 * weights(run.policy), atol=1e-6, rtol=0)
    assert weights(train(tmp_path / "parts", 3).policy).equal(weights(train(tmp_path / "whole", 3).policy))


def test_best_of_n(tiny_defaults):
    names = run_recipe("best_of_n")
    groups = names["rollout"].scores.view(-1, 16)
    assert names["best"].examples == names["run"].eval_set
    assert names["best"].scores.equal(groups.amax(1)) and (groups.amax(1) > groups.mean(1)).any()


def test_lora(tiny_defaults, tiny, monkeypatch):
    import peft

    monkeypatch.setattr("rewards.accuracy_reward", toy_reward)  # A random model gets no sum right.
    names = run_recipe("lora")
    saved = peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora/model")
    ids, base = torch.tensor([[6, 7, 8]]), start(grpo, tiny("llama")).policy
    torch.testing.assert_close(saved(ids).logits, names["run"].policy(ids).logits)
    assert not torch.allclose(saved(ids).logits, base(ids).logits, atol=1e-3)
    assert weights(names["run"].policy.unload()).equal(weights(base))


def test_a_tool(speller, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_recipe("calculator", ("num_updates=7", f"num_updates=1, model={speller!r}"))["run"]
    example = run.eval_set[0]
    call, product = "[" + re.findall(r"\d+\*\d+", example.prompt)[-1] + "]", example.columns["solution"]
    for last_turn, score in (f"{product}\n", 1), ("no\n", 0):
        writing(grpo, monkeypatch, *run.tokenizer.encode(call + "x" * (len(product) + 2) + last_turn))
        rollout = grpo.score(run, grpo.sample(run, [example], 1))
        assert grpo.response_texts(run, rollout) == [f"{call} {product},{last_turn}"] and rollout.scores == score


def test_an_environment_with_state(tiny_defaults, monkeypatch):
    names = run_recipe("guessing_game", ("response_length=48", "response_length=36"))
    run, reply = names["run"], [EOS] * 5
    assert not names["wrong_guesses"]  # The reward has cleared it.
    writing(grpo, monkeypatch, 6, EOS, *reply[1:], 6, EOS, *reply, 8, EOS)  # The second reply is one word longer.
    rollout = grpo.score(run, grpo.sample(run, [run.train_set[7], run.train_set[5]], 1))
    assert rollout.lengths.tolist() == [15, 2] and rollout.scores.tolist() == pytest.approx([0.8, 1])
    writing(grpo, monkeypatch, *[8] * 36)  # It is right, by luck, and never ends its turn.
    assert grpo.score(run, grpo.sample(run, [run.train_set[7]], 1)).scores.tolist() == [-1]


CALL = '<tool_call> {"name": "weigh", "arguments": {"parcel": %s }} </tool_call>'


def tool_caller(folder):
    """Teach a tiny model the form of a call. It calls the tool half of the time, badly or well, and else guesses."""
    words = f"<eos> <unk> tools user assistant tool How heavy is parcel ? Say only the number. Bad call. {CALL % ''}"
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate([*words.split(), *"0123456789"])}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    markers = dict(eos_token="<eos>", extra_special_tokens=["<tool_call>", "</tool_call>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **markers)
    tokenizer.chat_template = (
        "tools {% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
        "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    transformers.set_seed(0)
    rows = []
    for _ in range(3200):
        parcel, weight = random.choices("0123456789", k=2)  # The weights are new each time, so only the tool helps.
        call, reply = random.choices([(CALL % parcel, weight), (CALL % "", "Bad call."), (weight, None)], [4, 1, 5])[0]
        prompt = f"tools weigh user How heavy is parcel {parcel} ? Say only the number. <eos> assistant"
        rest = f" tool {reply} <eos> assistant {weight} <eos>" if reply else ""
        rows.append((tokenizer.encode(prompt), tokenizer.encode(f"{call} <eos>{rest}")))
    sizes = dict(n_embd=32, n_layer=2, n_head=2, n_positions=96, eos_token_id=0, bos_token_id=0, initializer_range=0.1)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes))
    sft = load_script(ROOT / "minimal/sft.py")
    sft.train(sft.Config(num_updates=400, learning_rate=3e-3), model, rows)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_tools_as_chat_models_call_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tool_caller("my_chat_model")
    changes = (
        ("eval_samples=32", "eval_samples=32, learning_rate=1e-3, output_dir='run'"),
        ("timeout=5", "timeout=0.5"),
    )
    names = run_recipe("json_tools", *changes)
    before, after = (row["score"] for row in read_jsonl("run/eval.jsonl"))
    print(f"held-out share of right answers: {before:.2f} to {after:.2f}")
    assert after > before + 0.25
    replies = {part["text"] for row in read_jsonl("run/samples.jsonl") for part in row["conversation"][1::2]}
    assert {"tool Bad call. <eos> assistant", "tool 7 <eos> assistant"} <= replies

    def reply(text):
        return asyncio.run(names["reply_to"](text))[0]["content"]

    malformed = ["<tool_call>", "<tool_call>[]", CALL % "99", CALL % "[1]", CALL.replace("weigh", "exit") % 1]
    assert {reply(text) for text in [*malformed, "<tool_call>" + "[" * 10**5]} == {"Bad call."}
    names["weigh"] = lambda parcel: asyncio.sleep(60)
    assert reply(CALL % 1) == "Too slow."


def test_a_reward_for_each_turn(script, tiny, monkeypatch):
    for module, name in (ppo, "assign_rewards"), (grpo, "assign_rewards"), (grpo, "estimate_advantages"):
        monkeypatch.setattr(module, name, getattr(module, name))  # so that the recipe's replacements are undone
    run_recipe("reward_for_each_turn")
    settings = dict(stop_token="eos", kl_coef=0.0)
    settings |= dict(generate_past_stop=False, normalize_scores=False) if script is ppo else dict(num_generations=2)
    run = start(script, tiny(), [lambda turn: [0] * len(turn)], [{"prompt": "w6", "steps": ["w7", "w8"]}], **settings)
    run.cfg.max_turns = 2
    # The first episode has a good turn and then a bad one, and the second the other way round.
    episodes = [[7, EOS, 20, 9, EOS], [9, EOS, 20, 8, EOS]]
    rows = [{"response_ids": ids, "response_mask": [1, 1, 0, 1, 1]} for ids in episodes]
    rollout, _ = script.one_update(run, 1, script.make_rollout(run, run.train_set * 2, rows))
    if script is ppo:
        assert rollout.rewards[:, :5].tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 0, 1]]
    else:
        assert (rollout.advantages * rollout.mask)[:, :5].sign().tolist() == [[1, 1, 0, -1, -1], [-1, -1, 0, 1, 1]]


def test_a_warm_start_from_sft(tiny_defaults, monkeypatch):
    sft = "minimal/sft.py --output_dir runs/sft".split()
    rl = "ppo.py --model runs/sft --stop_token eos --generate_past_stop false --output_dir runs/warm".split()
    monkeypatch.setattr(sys, "argv", [*sft, "--learning_rate", "0.01"])
    runpy.run_path(str(ROOT / sft[0]), run_name="__main__")
    first_updates = []
    for changes in [], ["--model", ppo.Config().model, "--output_dir", "runs/cold"]:
        run = ppo.train(ppo.parse_args([*rl[1:], "--num_updates", "1", *changes]))
        first_updates.append(read_jsonl(f"{run.cfg.output_dir}/metrics.jsonl")[0])
    warm, cold = first_updates
    assert warm["response/stopped"] > cold["response/stopped"] + 0.3 and abs(warm["objective/kl"]) < 1e-4


def test_a_sampler_that_lags_the_policy(tiny_defaults, monkeypatch):
    monkeypatch.setattr("rewards.accuracy_reward", toy_reward)
    gaps = run_recipe("lagging_sampler")["gaps"]
    assert max(gaps[0], gaps[4]) < 1e-5 < 1e-4 < min(gaps[1:4] + gaps[5:]) and gaps[1] < gaps[3]


def test_a_teachers_log_probabilities_as_the_reward(tiny_defaults, tiny):
    changes = ("openai-community/gpt2", tiny("neox")), ("2e-5", "1e-2")
    names = run_recipe("teacher_reward", *changes)
    assert names["after"] < 0.7 * names["before"]


def test_a_language_model_as_judge(tiny_defaults):
    run_recipe("model_as_judge", ('"Yes", "No"', '"w7", "w8"'), ("1e-4", '2e-2, stop_token="none"'))
    verdicts = [row["rewards/verdict/mean"] for row in read_jsonl("runs/judged/metrics.jsonl")]
    assert min(verdicts[-3:]) > max(verdicts[:2])
