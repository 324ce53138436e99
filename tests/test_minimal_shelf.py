"""SFT, the reward model, DPO, tool use and distillation: their recordings, their tasks, and the chain of RLHF."""

import ast
import contextlib
import copy
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from helpers import PROMPTS, ROOT, code_of, definitions, distance, flags, read_jsonl, start, toy_reward, weights
from replay import CASES, TOLERANCE, as_sampled, load_script, replay, weight_error
from test_minimal import save_classifier
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ppo
import rewards
from rlhf_support.scoring.reward_models import reward_model_scores

NAMES = ["sft", "reward_model", "ppo", "dpo", "grpo", "tool_use", "distill"]
SHORT = {name: load_script(ROOT / f"minimal/{name}.py") for name in NAMES}
POLICY = hf.AutoModelForCausalLM


# ---- The recordings --------------------------------------------------------------------------------------------------


def recorded(case):
    """The case's settings, and its model with dropout on, since turning that off is the script's job."""
    return json.loads((CASES / case / "case.json").read_text()), POLICY.from_pretrained(CASES / case / "model").train()


def replay_sft(**changes):
    spec, policy = recorded("sft")
    rows = [(row["prompt_ids"], row["response_ids"]) for row in read_jsonl(CASES / "sft/data.jsonl")]
    SHORT["sft"].train(SHORT["sft"].Config(**spec["settings"] | changes), policy, rows)
    return policy.state_dict()


def replay_dpo(**changes):
    spec, policy = recorded("dpo")
    rows = [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in read_jsonl(CASES / "dpo/data.jsonl")]
    SHORT["dpo"].train(SHORT["dpo"].Config(**spec["settings"] | changes), policy, copy.deepcopy(policy), rows)
    return policy.state_dict()


def replay_distill(**changes):
    script, folder = SHORT["distill"], CASES / "distill"
    spec, policy = recorded("distill")
    direction = {1: "reverse", 0: "forward"}[spec["method"]["beta"]]
    cfg = script.Config(**spec["settings"] | {"kl_direction": direction} | changes)
    rows, batches = iter(read_jsonl(folder / "replay.jsonl")), []

    def sample(_cfg, _policy, _tokenizer, prompts):
        batches.append(as_sampled([next(rows) for _ in prompts]))
        return batches[-1]

    teacher = POLICY.from_pretrained(folder / spec["method"]["teacher"]).train()
    # The recorded teacher had no hint, so it reads the student's prompts.
    with patch.multiple(script, sample=sample, encode=lambda *_: batches[-1][:2]):
        script.train(cfg, policy, teacher, hf.AutoTokenizer.from_pretrained(folder / "model"))
    return policy.state_dict()


def replay_turns(**changes):
    return replay(SHORT["tool_use"], CASES / "turns", **changes)


REPLAYS = {"sft": replay_sft, "dpo": replay_dpo, "distill": replay_distill, "turns": replay_turns}


@pytest.mark.parametrize("case", REPLAYS)
def test_weights_and_losses_match_the_original(case, monkeypatch):
    losses, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss))
    error = weight_error(REPLAYS[case](), CASES / case)
    print(f"{case}: weight error {error:.1e}")
    assert error < TOLERANCE
    # Clipping hides the scale of a loss from the weights.
    assert losses == pytest.approx([row["loss"] for row in recorded(case)[0]["peer_metrics"]], abs=1e-4)


def test_a_wrong_setting_is_noticed():
    other = "forward" if recorded("distill")[0]["method"]["beta"] else "reverse"
    assert weight_error(replay_distill(kl_direction=other), CASES / "distill") > 10 * TOLERANCE
    assert weight_error(replay_dpo(beta=10 * recorded("dpo")[0]["settings"]["beta"]), CASES / "dpo") > 10 * TOLERANCE


def test_training_on_the_tools_tokens_is_noticed(monkeypatch):
    def all_trained(rows, device):
        return as_sampled([row | {"response_mask": [1] * len(row["response_ids"])} for row in rows], device)

    monkeypatch.setattr("replay.as_sampled", all_trained)
    assert weight_error(replay_turns(), CASES / "turns") > 10 * TOLERANCE


def test_the_reward_models_loss_and_gradient_are_those_of_rewards_py(tiny, monkeypatch):
    rows = [([6, 7, 8], [9, 0], [10, 11, 12, 0]), ([13], [14, 15, 16, 0], [0]), ([17, 0, 18], [19, 0], [20, 0])]
    model = hf.AutoModelForSequenceClassification.from_pretrained(tiny("reward"), pad_token_id=0)
    model.config.score_offset = 0.0
    run = rewards.Run(rewards.Config(), None, copy.deepcopy(model), torch.ones(()), [], [], [])
    scores = rewards.score_comparisons(run, [rewards.Comparison(prompt, pair, 0) for prompt, *pair in rows])
    expected = torch.stack([rewards.preference_loss(pair, 0) for pair in scores]).mean()
    expected.backward()

    script, losses, backward = SHORT["reward_model"], [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or backward(loss))
    script.train(script.Config(num_updates=1, batch_size=3, max_grad_norm=0), model.train(), rows)
    ours, theirs = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model, run.model))
    assert losses == pytest.approx([expected.item()]) and distance(ours, theirs) < 1e-5
    centred = script.score_pairs(script.Config(), model, rows) + model.config.score_offset
    assert abs(centred.mean()) < 1e-6


# ---- The shelf as a whole --------------------------------------------------------------------------------------------

# These share a name because they play one part, and differ because the methods do.
OWN = {
    name: set(NAMES) for name in ("Config", "train", "evaluate", "main", "reward", "task", "comparisons", "ABOVE_ZERO")
}
OWN |= {name: {"ppo"} for name in ("find_stops", "forward", "policy_loss", "classifier", "encode_prompt", "score")}
OWN |= {
    "sample": {"ppo", "tool_use", "distill"},
    "score": {"ppo", "tool_use"},
    "PROMPTS": {"grpo"},
    "TEST_PROMPTS": {"grpo"},
}


def test_a_helper_has_the_same_code_in_every_script_that_has_it():
    texts = defaultdict(list)
    for name in NAMES:
        for helper, text in definitions((ROOT / f"minimal/{name}.py").read_text()).items():
            if name not in OWN.get(helper, ()):
                texts[helper].append(code_of(text))
    differing = [helper for helper, copies in texts.items() if len(set(copies)) > 1]
    remedy = "Make the same edit in each script that has it. If they should differ from now on, add the name to OWN."
    assert not differing, f"{differing} differ between the short scripts. {remedy}"
    assert len(texts["make_folder"]) == 7 and len(texts["micro_batches"]) == 3


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """command(name, **flags) runs a copy of a script as the main program, in a folder with a tiny classifier."""
    save_classifier(tiny, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(name, *words, edit=None, **settings):
        text = (ROOT / f"minimal/{name}.py").read_text()
        if edit:  # One function is replaced, as a reader would replace it.
            text = text.replace(definitions(text)[re.match(r"def (\w+)", edit)[1]], edit + "\n")
        (tmp_path / "lone.py").write_text(text)
        monkeypatch.setattr(sys, "argv", ["lone.py", *words, *flags(**settings)])
        runpy.run_path("lone.py", run_name="__main__")

    return run


@pytest.mark.parametrize("name", NAMES)
def test_a_script_runs_its_own_task_and_saves_a_stock_model_in_float32(name, command, speller, tmp_path, capsys):
    command(name, model=speller, num_updates=2, seed=2)
    shown = capsys.readouterr()
    figure = {"reward_model": "accuracy .* chance 0.50", "dpo": "accuracy .* positive", "sft": "loss"}.get(
        name, "score"
    )
    assert re.search(f"Before: {figure}.*After: {figure}", shown.out, re.S) and "2/2" in shown.err
    (folder,) = tmp_path.glob("runs/*")
    auto = hf.AutoModelForSequenceClassification if name == "reward_model" else POLICY
    model, loading = auto.from_pretrained(folder, output_loading_info=True)
    assert model.dtype == torch.float32 and not any(loading.values())
    assert hf.AutoTokenizer.from_pretrained(folder).eos_token_id == 0

    figures = {"objective/score", "objective/kl"} if name in ("ppo", "grpo", "tool_use") else {"loss"}
    rows, evaluations = read_jsonl(folder / "metrics.jsonl"), read_jsonl(folder / "eval.jsonl")
    assert [row.pop("update") for row in rows] == [1, 2] and set(rows[0]) == figures
    assert [row["update"] for row in evaluations] == [0, 2] and all(row["samples"] for row in evaluations)
    assert (
        json.loads((folder / "settings.json").read_text()).items()
        >= {"seed": 2, "script": f"minimal/{name}.py"}.items()
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_script_needs_no_other_file_of_the_project(name):
    text = re.sub(
        r"if cfg.dataset:\n +from rlhf_support import data.*", "if 0:", (ROOT / f"minimal/{name}.py").read_text()
    )
    nodes = ast.walk(ast.parse(text))
    imported = {
        ast.unparse(node).split()[1].split(".")[0] for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))
    }
    assert imported - sys.stdlib_module_names == {"torch", "transformers", "tqdm"}


OWN_DATA = """def {}(*_):
    return [(f"w{{n}}", " w7"{}) for n in range(10, 30)]"""


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_an_edit_to_one_function_teaches_a_policy_the_users_data(name, command, tiny):
    edit = OWN_DATA.format("demonstrations", "") if name == "sft" else OWN_DATA.format("comparisons", ', " w8"')
    command(name, edit=edit, model=tiny(), num_updates=10, learning_rate=1e-2, output_dir="out")
    before, after = (POLICY.from_pretrained(f)(torch.tensor([[10]])).logits[0, -1].softmax(0) for f in (tiny(), "out"))
    assert after[7] > 3 * before[7] and after[8] < before[8]


def test_an_edit_to_one_function_teaches_the_reward_model_the_users_data(command, tiny, capsys):
    edit = OWN_DATA.format("comparisons", ', " w8"')
    command("reward_model", edit=edit, model=tiny(), num_updates=10, learning_rate=1e-2, output_dir="out")
    assert "After: accuracy 1.00" in capsys.readouterr().out
    learned = load_script(ROOT / "minimal/ppo.py").learned_scores
    good, bad = learned("out", ["w30"] * 2, [" w7", " w8"])
    assert good > bad + 2


def test_an_edit_to_one_function_gives_tool_use_the_users_problems(command, speller, capsys):
    edit = """def task():
    rows = [(f"Say {n}:", "7") for n in range(60)]
    return rows[20:], rows[:20]"""
    command("tool_use", edit=edit, model=speller, num_updates=12, batch_size=64, learning_rate=3e-2, response_length=4)
    shown = capsys.readouterr().out
    before, after = map(float, re.findall(r": score ([\d.]+)", shown))
    assert "'Say 10:'" in shown and after > before + 0.5


def test_an_edit_to_one_function_gives_distillation_the_users_task(command, tiny):
    edit = """def task():
    return [], ["w6", "w7"], {"w8": "8"}"""
    teacher = POLICY.from_pretrained(tiny("llama"))
    command(
        "distill", edit=edit, model=tiny(), teacher=tiny("llama"), num_updates=20, learning_rate=1e-2, output_dir="o"
    )
    ids = torch.tensor([[6], [7]])
    first, last, target = (
        m(ids).logits.log_softmax(-1) for m in (*map(POLICY.from_pretrained, (tiny(), "o")), teacher)
    )
    divergence = SHORT["distill"].divergence
    assert divergence(last, target, "reverse").mean() < 0.7 * divergence(first, target, "reverse").mean()


def test_the_three_steps_of_the_example_chain(command, speller, tmp_path, capsys):
    block = (ROOT / "examples/three_steps.sh").read_text("utf-8").split("set -e\n")[1]
    lines = [line.split("#")[0].split() for line in block.replace("\\\n", "").splitlines()]
    assert [words[1] for words in lines] == [f"minimal/{name}.py" for name in NAMES[:3]]
    command("sft", *lines[0][2:], model=speller, num_updates=2)
    command("reward_model", *lines[1][2:], num_updates=2)
    # A random model seldom writes EOS.
    command("ppo", *lines[2][2:], num_updates=2, missing_stop="ignore", output_dir="runs/last")
    assert capsys.readouterr().out.count("positive") == 2

    # It is the reward model that PPO follows: with its head negated, the policy moves the other way.
    judge = hf.AutoModelForSequenceClassification.from_pretrained("runs/rm")
    judge.score.weight.data.neg_()
    judge.save_pretrained(shutil.copytree("runs/rm", "runs/negated"))
    settings = dict(num_updates=2, missing_stop="ignore", reward_funcs="runs/negated", output_dir="runs/other")
    command("ppo", *lines[2][2:], **settings)
    first, last, other = (weights(POLICY.from_pretrained(f"runs/{name}")) for name in ("sft", "last", "other"))
    assert distance(other - first, last - first) > 0.3

    # The full script gives a response the score that the short one does.
    run = start(ppo, "runs/sft", ["runs/rm"], ["It rained."], normalize_scores=False, missing_stop="ignore")
    ids = run.tokenizer.encode(" Good.")
    full = reward_model_scores(run, run.rewards["rm"], run.train_set, [ids]).item()
    assert [full] == pytest.approx(SHORT["ppo"].learned_scores("runs/rm", ["It rained."], [" Good."]), abs=1e-5)


def test_a_new_script_runs_as_a_lone_copy_in_a_process_of_its_own(speller, tmp_path):
    shutil.copy(ROOT / "minimal/tool_use.py", tmp_path / "lone.py")
    words = [sys.executable, "-I", "lone.py", *flags(model=speller, num_updates=1)]
    run = subprocess.run(words, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert run.returncode == 0 and "After: score" in run.stdout, run.stderr


# ---- The calculator --------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "turn, reply",
    [
        (" [47*58]", "2726"),
        ("so [ -3 - 4 ]", "-7"),
        ("[1/4]", "0.25"),
        ("[999999*999999]", "999998000001"),
        ("[7/0]", "undefined"),
        ("[" + "9" * 5000 + "*2]", "too big"),
        ("[2**3]", "bad call"),
        ("[exit()]", "bad call"),
        ("]", "bad call"),
    ],
    ids=lambda text: text[:16],
)
def test_the_tool_has_a_short_reply_to_anything(turn, reply):
    assert SHORT["tool_use"].tool(turn) == f" {reply},"


def test_an_episode_has_the_tools_words_and_only_the_last_turn_is_graded(speller, monkeypatch):
    script, tokenizer = SHORT["tool_use"], hf.AutoTokenizer.from_pretrained(speller, pad_token="<eos>")
    # What the policy would draw at each step. The draws under the tool's words would end an episode, if they counted.
    plans = ["[6*7]\n\n\n\n 42\n", "[6*7]\n\n\n\n no\n", "42\n"]
    draws = torch.tensor([tokenizer.encode(plan.ljust(16, "x")) for plan in plans]).T[..., None].unbind()
    seen = []
    monkeypatch.setattr(torch, "multinomial", lambda probs, _: seen.append(probs) or draws[len(seen) - 1])
    cfg, policy = script.Config(temperature=0.7), POLICY.from_pretrained(speller, dtype=torch.float32)
    *batch, mask = script.sample(cfg, policy, tokenizer, ["Q", "Quick:", "Q:"])

    assert tokenizer.decode(batch[2][0]) == "[6*7] 42, 42\n"
    assert mask.int().tolist() == [[1] * 5 + [0] * 4 + [1] * 4] * 2 + [[1] * 3 + [0] * 10]
    assert script.score(tokenizer, ["42"] * 3, batch[2], mask).tolist() == [1, 0, 1]
    drawn_from = torch.stack(seen, 1).gather(2, batch[2][..., None])[..., 0].log()
    torch.testing.assert_close(drawn_from, script.forward(cfg, policy, *batch), atol=1e-5, rtol=0)


def test_held_out_problems_are_never_trained_on():
    for trained, held_out in SHORT["tool_use"].task(), SHORT["distill"].task()[1:]:
        assert len(held_out) > 50 and not set(trained) & set(held_out)
    assert list(SHORT["distill"].task()[2]) == SHORT["grpo"].TEST_PROMPTS


# ---- Edits and flags that would silently waste a run -----------------------------------------------------------------


@pytest.mark.parametrize("name", ["grpo", "tool_use", "distill"])
def test_a_long_prompt_is_refused_and_never_cut(name, command, speller):
    with pytest.raises(AssertionError, match=r"Raise --max_prompt_length to at least \d+"):
        command(name, model=speller, max_prompt_length=8)


@pytest.mark.parametrize("name", ["grpo", "tool_use"])
@pytest.mark.parametrize("size", [1, 5])
def test_groups_that_cannot_be_compared_are_refused(name, size, command, speller):
    with pytest.raises(AssertionError, match="--num_generations"):
        command(name, model=speller, num_generations=size)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", ["a file", "the model"])
def test_an_output_folder_that_would_lose_work_is_refused(name, target, command, tmp_path):
    (tmp_path / "a file").write_text("mine")
    (tmp_path / "the model").mkdir()
    (tmp_path / "the model/adapter_config.json").write_text("{}")
    with pytest.raises(AssertionError, match="--output_dir"):
        command(name, model="the model", output_dir=f"./{target}")
    assert (tmp_path / "a file").read_text() == "mine"


def train_on(name, folder, reward, **settings):
    """Train a fresh copy of short PPO or GRPO on the tiny prompts, and return its weights."""
    script = load_script(ROOT / f"minimal/{name}.py")
    script.PROMPTS, script.reward = PROMPTS, reward
    policy, tokenizer = POLICY.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder, pad_token="<eos>")
    hf.set_seed(0)
    script.train(script.Config(**{"num_updates": 3} | settings), policy, copy.deepcopy(policy), tokenizer)
    return weights(policy)


@pytest.mark.parametrize("settings", [{"response_length": 3}, {"stop_token_id": 9999}, {"stop_after": 12}])
def test_ppo_stops_if_its_reward_would_never_be_used(settings, tiny):
    with pytest.raises(AssertionError, match="No response stops"):
        train_on("ppo", tiny(), lambda _, __, ids: toy_reward(ids), **settings)


def test_ppo_does_not_divide_by_rounding_noise(tiny):
    def flat_at_first(level):
        return lambda _, __, ids: [level] * 128 if len(ids) == 128 else [level + x for x in toy_reward(ids)]

    first = weights(POLICY.from_pretrained(tiny()))
    noisy, exact = (train_on("ppo", tiny(), flat_at_first(level)) - first for level in (0.1, 0.0))
    assert distance(noisy, exact) < 1e-2


@pytest.mark.parametrize("name", ["ppo", "grpo", "tool_use"])
@pytest.mark.parametrize("wrong", [1.0, [1.0], [[1.0, 2.0]] * 2, [[1.0]] * 2, [1.0, math.nan]], ids=str)
def test_a_reward_of_the_wrong_shape_is_refused(name, wrong, tiny, monkeypatch):
    monkeypatch.setattr(SHORT[name], "reward", lambda *_: wrong)
    responses = torch.tensor([[6, 7], [8, 9]])
    with pytest.raises(AssertionError, match="one finite number"):
        SHORT[name].score(hf.AutoTokenizer.from_pretrained(tiny()), ["w6", "w7"], responses, responses > 0)


@pytest.mark.parametrize("name", ["grpo", "distill", "tool_use"])
def test_an_end_of_turn_that_only_the_generation_config_names_stops_a_response(name, tiny, monkeypatch):
    policy = POLICY.from_pretrained(tiny("llama", eos_token_id=(0, 9)))
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("llama"), pad_token="<eos>")
    draws = iter([7, 9, 8, 0])
    monkeypatch.setattr(torch, "multinomial", lambda *_: torch.tensor([[next(draws)]]))
    assert SHORT[name].sample(SHORT[name].Config(), policy, tokenizer, ["w6"])[2].tolist() == [[7, 9]]


def test_a_sentencepiece_response_keeps_its_space(monkeypatch):
    core = Tokenizer(models.WordLevel({"▁It": 0, "▁rained.": 1, "▁Good.": 2, "</s>": 3}))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    assert tokenizer.decode([2]) == "Good."
    assert SHORT["ppo"].continuation(tokenizer, "It rained.", [2]) == " Good."
    monkeypatch.setattr(SHORT["dpo"], "write", lambda *_: [[2, 0]])
    assert SHORT["dpo"].sentences(None, None, tokenizer, "It rained.") == [" Good."]


@pytest.mark.parametrize("kind, expected", [("llama", "<bos> user w6 <eos> assistant"), ("gpt2", "w6")])
def test_a_chat_model_is_given_its_turn_and_a_base_model_the_bare_text(kind, expected, tiny):
    script, tokenizer = SHORT["grpo"], hf.AutoTokenizer.from_pretrained(tiny(kind), pad_token="<eos>")
    prompt_ids, _, _ = script.sample(script.Config(), POLICY.from_pretrained(tiny(kind)), tokenizer, ["w6"])
    assert tokenizer.decode(prompt_ids[0]) == expected


def test_grpo_grades_by_the_tasks_own_solutions(monkeypatch):
    monkeypatch.setattr(SHORT["grpo"], "SOLUTIONS", {"Legs on 2 cats?": 8})
    assert SHORT["grpo"].reward(["Legs on 2 cats?"] * 2, ["8", "2"], []) == [1, 0]


@pytest.mark.parametrize(
    "name, setting",
    [(name, {"max_grad_norm": -1}) for name in NAMES if name != "ppo"]
    + [(name, {"adam_eps": 0}) for name in ("sft", "reward_model", "dpo", "distill")]
    + [(name, {"learning_rate": math.nan}) for name in NAMES]
    + [("ppo", {"temperature": 0}), ("dpo", {"beta": 0}), ("ppo", {"num_mini_batches": 33})],
)
def test_a_number_that_would_ruin_the_run_is_refused(name, setting, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", *flags(**setting)])
    with pytest.raises(AssertionError, match=f"--{next(iter(setting))}"):
        SHORT[name].parse_flags()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", ["a run", "a run/model"])
def test_a_full_scripts_run_folder_is_refused_before_any_work(name, folder, command):
    shutil.copytree(ROOT / "tests/released/ppo_chats", "a run")
    with pytest.raises(AssertionError, match="belongs to a run"):
        command(name, model="never loaded", output_dir=folder)


def test_two_runs_in_one_second_get_two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({SHORT["sft"].make_folder(SHORT["sft"].Config(), "sft") for _ in range(2)}) == 2


def test_a_sample_that_the_output_cannot_encode_ends_no_run(speller, tmp_path):
    rows = [{"prompt": f"{n} \N{RIGHTWARDS ARROW}", "completion": "\N{RIGHTWARDS ARROW}"} for n in range(5)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    words = [sys.executable, ROOT / "minimal/sft.py", *flags(model=speller, dataset="rows.json", num_updates=1)]
    run = subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert run.returncode == 0 and b"[[\\u2192<eos>]]" in run.stdout, run.stderr


@pytest.mark.parametrize("name", ["sft", "reward_model", "dpo"])
def test_micro_batches_add_up_to_the_batchs_gradient(name, tiny):
    rows = [([6] * n, [7] * (10 - n) + [0], [8, 0])[: 2 if name == "sft" else 3] for n in (1, 1, 9, 9, 4)]
    gradients = []
    for size in 5, 1, 2, 3:
        auto, kind = (hf.AutoModelForSequenceClassification, "reward") if name == "reward_model" else (POLICY, "gpt2")
        model = auto.from_pretrained(tiny(kind))
        cfg = SHORT[name].Config(num_updates=1, batch_size=5, micro_batch_size=size, max_grad_norm=0)
        SHORT[name].train(cfg, model, *[copy.deepcopy(model)] * (name == "dpo"), rows)
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert max(distance(other, gradients[0]) for other in gradients[1:]) < 1e-5
    long_rows = [([6] * 300, [7] * 100)] * 3
    assert [len(part) for part in SHORT[name].micro_batches(SHORT[name].Config(), long_rows)] == [1, 1, 1]


@pytest.mark.parametrize("name", NAMES)
def test_only_the_command_line_picks_a_gpu(name, monkeypatch, tiny):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    devices = [SHORT[name].Config().device]
    for words in [], ["--device", "cpu"]:
        monkeypatch.setattr(sys, "argv", ["script.py", *words])
        devices.append(SHORT[name].parse_flags().device)
    assert devices == ["cpu", "mps", "cpu"]
    monkeypatch.setattr(hf.GPT2LMHeadModel, "to", lambda model, device: model)
    policy = SHORT[name].load(SHORT[name].Config(device="mps"), tiny())
    assert policy.config._attn_implementation == "eager" and not policy.use_kernels


def test_after_an_empty_reply_only_the_last_turn_is_graded(speller, monkeypatch):
    script, tokenizer = SHORT["tool_use"], hf.AutoTokenizer.from_pretrained(speller, pad_token="<eos>")
    draws = iter(tokenizer.encode("[42]_no\n"))
    monkeypatch.setattr(torch, "multinomial", lambda *_: torch.tensor([[next(draws)]]))
    monkeypatch.setattr(script, "tool", lambda turn: "" if "]" in turn else None)
    _, _, responses, mask = script.sample(script.Config(), POLICY.from_pretrained(speller), tokenizer, ["Q"])
    assert script.score(tokenizer, ["42"], responses, mask).tolist() == [0]


def test_the_teacher_gets_its_hint_and_the_student_does_not(tiny, monkeypatch):
    script, read = SHORT["distill"], defaultdict(set)
    monkeypatch.setattr(script, "task", lambda: ([{"role": "user", "content": "w30"}], ["w6"], {}))
    pair = {who: POLICY.from_pretrained(tiny("llama")) for who in ("student", "teacher")}
    for who, model in pair.items():
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_pre_hook(
            lambda _, args, who=who: read[who].update(args[0][:, :4].flatten().tolist())
        )
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("llama"), pad_token="<eos>")
    script.train(script.Config(num_updates=1, response_length=1), *pair.values(), tokenizer)
    assert 30 in read["teacher"] and 30 not in read["student"]


@pytest.mark.parametrize("widths, refused", [((32, 160), False), ((96, 32), True)])
def test_a_teacher_of_another_width_trains_or_is_refused(widths, refused, command, tiny):
    for name, width in zip(("student", "teacher"), widths, strict=True):
        model = POLICY.from_pretrained(shutil.copytree(tiny(), name))
        model.resize_token_embeddings(width, mean_resizing=False)
        model.save_pretrained(name)
    with pytest.raises(AssertionError, match="96 logits.*--teacher") if refused else contextlib.nullcontext():
        command("distill", model="student", teacher="teacher", num_updates=1, output_dir="out")
    assert os.path.exists("out/model.safetensors") != refused


def test_a_teacher_that_stops_with_another_token_is_refused(command, tiny):
    with pytest.raises(AssertionError, match="--teacher stops at ids"):
        command("distill", model=tiny(), teacher=tiny(eos_token_id=(0, 9)))


def test_dpo_leaves_out_the_prompts_whose_best_response_is_gloomy_or_a_fragment(monkeypatch):
    script = SHORT["dpo"]
    liking = {" It was good.": 1, " It was bad.": -1, " Great": 9, " No": -5, " Not so": -6, " Never so": -7}
    samples = iter([best, " No", " Not so", " Never so"] for best in [" It was bad.", " Great", *[" It was good."] * 8])
    monkeypatch.setattr(script, "sentences", lambda *_: next(samples))
    monkeypatch.setattr(script, "sentiment", lambda _, asked, device: [liking[text] for text in asked])
    rows = script.comparisons(script.Config(), None, None, 40)
    assert [good for _, good, _ in rows] == [" It was good."] * 40


@pytest.mark.parametrize("name", ["reward_model", "dpo"])
def test_the_built_in_labels_mean_what_the_header_says(name, monkeypatch):
    script = SHORT[name]
    texts = (
        [" It was fine."] * 6 + [f" It was {'very ' * n}good." for n in range(4)] + ["\n"] * 3 + [" Great", " A", ""]
    )
    liking = {text: len(text) for text in texts} | {"\n": 99, " Great": 98}
    monkeypatch.setattr(script, "sentences", lambda *_: texts)
    monkeypatch.setattr(script, "sentiment", lambda _, asked, device: [liking[text] for text in asked])
    rows = script.comparisons(script.Config(), None, None, 10)
    assert len(rows) >= 10 and all(script.is_sentence(good) and good != bad for _, good, bad in rows)
    for _, good, bad in rows:
        assert liking[good] >= liking[bad] if script.is_sentence(bad) else name == "dpo"
