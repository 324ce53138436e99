"""Two real processes under torchrun, on the cases that could leave one of them waiting."""

import json
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import PROMPTS, ROOT, distance, flags, read_jsonl, weights
from replay import CASES, TOLERANCE
from test_reference import FULL_CASES
from transformers import AutoModelForCausalLM

REWARDS = """
import os

def mostly_tied(completion_ids):
    return [float(ids[0] % 8 == 1) for ids in completion_ids]

def fails_in_one_process(completion_ids):
    return [1 / (1 - int(os.environ["RANK"]))] * len(completion_ids)
"""


@pytest.fixture
def words(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:5]))  # One is held out, so one process evaluates none.
    sizes = flags(num_updates=6, batch_size=8, response_length=4, num_mini_batches=8, learning_rate=1e-3)
    return sizes + flags(model=tiny("llama"), dataset=tmp_path / "prompts.txt", device="cpu")


def torchrun(script, words):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, *launcher, ROOT / f"{script}.py", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_two_processes_sample_and_learn_as_one_does(script, words, tmp_path):
    """Minibatches of one row leave a process with nothing to do at every step."""
    words += flags(reward_funcs=f"{tmp_path}/mine.py:mostly_tied", adam_eps=1e-4)
    words += flags(preset="cispo", num_generations=4, dynamic_sampling=True) if script.__name__ == "grpo" else []
    two = torchrun(script.__name__, words + flags(output_dir=tmp_path / "two"))
    assert two.returncode == 0, two.stderr
    one = script.train(script.parse_args(words + flags(output_dir=tmp_path / "one")))
    ids = [[row["response_ids"] for row in read_jsonl(tmp_path / name / "samples.jsonl")] for name in ("one", "two")]
    assert ids[0] == ids[1]
    first, last = (
        weights(AutoModelForCausalLM.from_pretrained(path)) for path in (one.cfg.model, tmp_path / "two/model")
    )
    assert distance(last - first, weights(one.policy) - first) < 1e-3


PROGRAM = """
import json, sys
import peft, torch, transformers
import grpo, ppo
from helpers import PROMPTS, small, toy_reward
from test_reference import FULL_CASES, command, error
from pathlib import Path
from rlhf_support.console import rank, world_size

model, folder = sys.argv[1], Path(sys.argv[2])
found, kept = {"groups": []}, {}

def tool(episode_id, last_turn_text):
    kept.update({name: kept.get(name, 0) + 1 for name in episode_id})
    return [f"w{6 + len(text) % 20}" for text in last_turn_text]

def judge(prompts, episode_id, turn, completion_ids):
    found["groups"].append([prompts.count(prompt) for prompt in prompts])
    assert all(kept.get(name, 0) >= n - 1 for name, n in zip(episode_id, turn))  # It was played in this process.
    return toy_reward(completion_ids)

torch.manual_seed(rank())  # Each process draws other adapters.
policy = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), peft.LoraConfig(r=2))
sizes = dict(batch_size=12, response_length=16, eval_samples=4)
cfg = small(grpo, model, **sizes, adam_eps=1e-4, output_dir=str(folder / "lora"))
run = grpo.train(cfg, [judge], PROMPTS, policy, environment=tool)
found["weights"] = torch.cat([w.flatten() for w in policy.parameters() if w.requires_grad]).tolist()

if world_size() > 1:
    try:
        grpo.setup(cfg, [toy_reward], PROMPTS[rank():])
    except grpo.InputError as refusal:
        found["refusal"] = str(refusal)
    for case in FULL_CASES:
        spec, words = command(case, folder / case, micro_batch_size=3, device="cpu")
        script = {"ppo.py": ppo, "grpo.py": grpo}[spec["script"]]
        script.train(script.parse_args(words))
        if rank() == 0:
            found[case] = error(case, folder / case)
(folder / f"{rank()}.json").write_text(json.dumps(found))
"""


@pytest.fixture(scope="module")
def program(tiny, tmp_path_factory):
    """What one program finds when it runs alone, and in each of two processes. To start those is slow."""
    path, model = tmp_path_factory.mktemp("program") / "program.py", tiny("llama", eos_token_id=(0, 29, 30, 31))
    path.write_text(PROGRAM)
    alone, together = path.with_name("alone"), path.with_name("together")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{ROOT / 'tests'}")
        run = torchrun(path.with_suffix(""), [model, together])
        assert run.returncode == 0, run.stderr
        patch.setattr(sys, "argv", ["program.py", model, str(alone)])
        runpy.run_path(str(path))
    found = [json.loads(file.read_text()) for file in (alone / "0.json", together / "0.json", together / "1.json")]
    return SimpleNamespace(alone=found[0], first=found[1], second=found[2], folders=(alone, together), out=run.stdout)


def test_two_processes_train_the_first_ones_adapters_on_the_same_episodes(program):
    assert program.first["weights"] == program.second["weights"] == pytest.approx(program.alone["weights"], abs=1e-5)
    alone, together = (read_jsonl(folder / "lora/samples.jsonl") for folder in program.folders)
    for one, other in zip(alone, together, strict=True):  # The tokens' figures come from passes, which round apart.
        figures, other_figures = one.pop("tokens", {}), other.pop("tokens", {})
        assert other_figures == {name: pytest.approx(values, abs=1e-4) for name, values in figures.items()}
    assert alone == together and any(0 in row["response_mask"] for row in alone)


def test_a_reward_function_gets_whole_groups(program):
    counts = [count for found in (program.first, program.second) for call in found["groups"] for count in call]
    assert program.second["groups"] and {count % 4 for count in counts} == {0}


def test_processes_with_different_data_are_refused(program):
    assert "different data" in program.first["refusal"] and "different data" in program.second["refusal"]


@pytest.mark.parametrize("case", FULL_CASES)
def test_two_processes_match_the_original(program, case):
    assert program.first[case] < TOLERANCE
    assert program.out.count(f"Run folder: {program.folders[1] / case}\n") == 1
    assert len(read_jsonl(program.folders[1] / case / "samples.jsonl")) == len(
        read_jsonl(CASES / case / "replay.jsonl")
    )


def test_an_error_in_one_process_ends_both(words, tmp_path):
    run = torchrun(
        "grpo", words + flags(reward_funcs=f"{tmp_path}/mine.py:fails_in_one_process", output_dir=tmp_path / "r")
    )
    assert run.returncode != 0 and "The reward fails_in_one_process" in run.stderr
