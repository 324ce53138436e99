"""Two real processes under torchrun, on the cases that could leave one of them waiting."""

import subprocess
import sys

import pytest
from helpers import PROMPTS, ROOT, distance, flags, read_jsonl, weights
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


def test_an_error_in_one_process_ends_both(words, tmp_path):
    run = torchrun(
        "grpo", words + flags(reward_funcs=f"{tmp_path}/mine.py:fails_in_one_process", output_dir=tmp_path / "r")
    )
    assert run.returncode != 0 and "The reward fails_in_one_process" in run.stderr
