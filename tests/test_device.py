"""The paths that differ on a GPU, each compared with the CPU in float32. The variable DEVICE names the device."""

import json

import pytest
import torch
from helpers import DEVICE, PROMPTS, ROOT, distance, draw_rollout, gradient, prepare, small, start, toy_reward, weights
from replay import CASES, TOLERANCE, load_script, replay, weight_error

import grpo
import ppo
import rewards
from rlhf_support.console import command_line
from rlhf_support.models import processes


def test_padded_samples_have_the_log_probabilities_that_the_cpu_gives_each_row_alone(script, tiny, kind):
    run, plain = (start(script, tiny(kind), device=d, stop_token="eos") for d in (DEVICE, "cpu"))
    rollout = draw_rollout(script, run)
    assert run.policy.device.type == DEVICE and not rollout.prompt_mask.all()
    rows = [script.logprobs_under(plain, plain.policy, rollout[[i]]) for i in range(len(rollout))]
    torch.testing.assert_close(rollout.logprobs * rollout.mask, torch.cat(rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "switch, tolerance", [({}, 1e-3), ({"activation_checkpointing": True}, 1e-3), ({"bf16": True}, 0.1)], ids=str
)
def test_the_gradient_is_the_cpus(script, tiny, switch, tolerance):
    plain, run = start(script, tiny("llama")), start(script, tiny("llama"), device=DEVICE, micro_batch_size=3, **switch)
    rollout = prepare(script, plain, draw_rollout(script, plain))
    assert distance(gradient(script, run, rollout).cpu(), gradient(script, plain, rollout)) < tolerance


def test_under_bf16_the_reference_is_held_so_and_the_first_kl_is_0(script, tiny):
    run = start(script, tiny("llama"), device=DEVICE, bf16=True)
    assert (run.reference.dtype, run.policy.dtype) == (torch.bfloat16, torch.float32)
    assert prepare(script, run, draw_rollout(script, run)).kl.abs().max() < 1e-5


def test_a_run_goes_on_from_a_checkpoint_of_the_cpu(script, tiny, tmp_path):
    def train(name, num_updates, device):
        settings = dict(num_updates=num_updates, anneal_lr=False, output_dir=str(tmp_path / name), resume=True)
        run = script.train(small(script, tiny("llama"), device=device, **settings), [toy_reward], PROMPTS)
        return weights(run.policy).cpu()

    first = train("parts", 1, "cpu")
    assert distance(train("parts", 2, DEVICE) - first, train("whole", 2, "cpu") - first) < 1e-2


def test_a_reward_model_trains_and_scores_as_on_the_cpu(tiny, tmp_path):
    pairs = [{"prompt": prompt, "chosen": "w7 w8", "rejected": "w9"} for prompt in PROMPTS]
    cfg = rewards.Config(model=tiny(), device=DEVICE, learning_rate=1e-2, num_epochs=4, output_dir=str(tmp_path))
    rewards.train(cfg, pairs)
    assert json.loads((tmp_path / "training.json").read_text())["held_out"]["accuracy"] == 1
    plain, run = (start(ppo, tiny(), [str(tmp_path)], device=d, preset="trl") for d in ("cpu", DEVICE))
    rollout = draw_rollout(ppo, plain)
    ours, cpus = (prepare(ppo, r, rollout).returns for r in (run, plain))
    torch.testing.assert_close(ours, cpus, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name, case", [("ppo", "openai2019"), ("grpo", "grpo")])
def test_the_short_scripts_match_the_originals(name, case):
    reached = replay(load_script(ROOT / f"minimal/{name}.py"), CASES / case, device=DEVICE)
    assert weight_error({key: weight.cpu() for key, weight in reached.items()}, CASES / case) < TOLERANCE


# ---- Other machines, simulated ---------------------------------------------------------------------------------------


def test_a_model_is_not_refused_for_tf32s_rounding(tiny, monkeypatch):
    def rounded(inputs, weight, bias):
        """Keep 10 bits of each input. Which way a number rounds depends on the kernel, and so on the shape."""
        return torch.nn.functional.linear(inputs * (1 + 2**-10 * (inputs.numel() % 3 - 1)), weight, bias)

    monkeypatch.setattr("rlhf_support.models.speed.multiply", rounded)
    with pytest.raises(grpo.InputError, match="off by"):
        start(grpo, tiny("llama"))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert start(grpo, tiny("llama")).train_set
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_no_pass_may_use_cudnns_attention(tiny):
    run, allowed = start(grpo, tiny(), [tiny("reward")]), set()
    for model in run.policy, run.reference, *(reward.model.base_model for reward in run.rewards.values()):
        model.register_forward_hook(lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled()))
    grpo.one_update(run, 1)
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_gpus_without_nccl_use_gloo(monkeypatch):
    backends = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(processes, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(processes.dist, "init_process_group", lambda backend, **_: backends.append(backend))
    for available in False, True:
        monkeypatch.setattr(processes.dist, "is_nccl_available", lambda available=available: available)
        processes.start_processes(grpo.Config())
    assert backends == ["gloo", "nccl"]


@pytest.mark.parametrize("platform, quoted", [("win32", '"my run"'), ("linux", "'my run'")])
def test_a_printed_command_is_quoted_for_its_shell(platform, quoted, monkeypatch):
    monkeypatch.setattr("sys.platform", platform)
    assert command_line("view", "my run") == f"view {quoted}"
