"""Each optimisation against the plain computation. Logits, padding and the sampler are covered with the models."""

import copy

import pytest
import torch
import transformers as hf
from helpers import distance, draw_rollout, given, gradient, prepare, start, weights

import grpo
import ppo
from rlhf_support.models.speed import LeanLinear, speed_ups


@pytest.mark.parametrize("micro_batch_size", [16, 6])
def test_shared_prompts_give_the_same_samples_and_gradient(tiny, kind, micro_batch_size):
    results = []
    for share in True, False:
        run = start(grpo, tiny(kind), share_prompts=share, batch_size=16, micro_batch_size=micro_batch_size)
        tokens = []
        run.policy.get_input_embeddings().register_forward_hook(lambda _, args, out, t=tokens: t.append(out.numel()))
        rollout = prepare(grpo, run, draw_rollout(grpo, run))
        results.append((rollout, gradient(grpo, run, rollout), sum(tokens)))
    (shared, ours, work), (plain, expected, plain_work) = results
    assert torch.equal(shared.response_ids, plain.response_ids)
    assert torch.allclose(shared.ref_logprobs, plain.ref_logprobs, atol=1e-5)
    assert distance(ours, expected) < 1e-5
    assert work == plain_work if kind in ("t5", "bart") else work < plain_work


def test_sharing_copes_with_a_one_token_prompt_beside_a_long_one(tiny):
    prompts, responses = [[7]] * 4 + [[8, 9, 10]] * 4, [[11 + i, 12] for i in range(8)]
    runs = [start(grpo, tiny("llama"), share_prompts=share) for share in (True, False)]
    gradients = [gradient(grpo, run, prepare(grpo, run, given(grpo, run, prompts, responses))) for run in runs]
    assert distance(*gradients) < 1e-5


@pytest.mark.parametrize("average", ["sequence", "token", "constant"])
def test_skipping_tied_groups_leaves_the_gradient(tiny, average):
    run = start(grpo, tiny(), [lambda completions: [1, 1, 1, 1, 0, 1, 0, 0]], kl_coef=0, loss_average=average)
    run.cfg.max_grad_norm = 0
    rollout = prepare(grpo, run, draw_rollout(grpo, run))
    ours = gradient(grpo, run, rollout)
    whole = rollout.with_columns(weights=grpo.token_weights(rollout.mask, average))
    grpo.compute_loss(run, whole, whole)[0].backward()
    assert distance(ours, torch.cat([weight.grad.flatten() for weight in run.policy.parameters()])) < 1e-5


def test_lean_layers_sparse_embeddings_and_the_fused_gelu_give_the_stock_gradient(tiny, kind, monkeypatch):
    monkeypatch.setattr("rlhf_support.models.speed.LARGE_VOCABULARY", 30)
    monkeypatch.setattr("rlhf_support.models.speed.MKL_IS_SLOW", True)
    seq2seq, ids = kind in ("t5", "bart"), torch.arange(30).view(3, 10) % 7
    run = start(grpo, tiny(kind))
    ours = run.policy
    stock = (hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM).from_pretrained(tiny(kind))
    with speed_ups(run):
        changed = {type(module).__name__ for module in ours.modules() if "forward" in vars(module)}
        assert kind != "gpt2" or changed == {"Linear", "Embedding", "NewGELUActivation", "Conv1D"}
        for model in ours, stock, ours, stock:  # twice, so that gradients add up
            model(ids, **{"decoder_input_ids": ids} if seq2seq else {}).logits.sin().sum().backward()
    assert distance(*(torch.cat([w.grad.flatten() for w in model.parameters()]) for model in (ours, stock))) < 1e-5


@pytest.mark.parametrize("mkl_is_slow", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows, outputs", [(5, 40_000), (5, 7), (100, 7), (1, 7), (0, 7), (5, 1)])
def test_each_way_to_multiply_gives_the_stock_result_and_gradient(rows, outputs, bias, mkl_is_slow, monkeypatch):
    monkeypatch.setattr("rlhf_support.models.speed.MKL_IS_SLOW", mkl_is_slow)
    layer, inputs = torch.nn.Linear(8, outputs, bias=bias), torch.randn(2, rows, 8, requires_grad=True)
    results = LeanLinear.apply(inputs, layer.weight, layer.bias), layer(inputs)
    assert torch.allclose(*results, atol=1e-5)
    grad = torch.randn(2, rows, outputs) / outputs**0.5
    ours, stock = (torch.autograd.grad(result, [inputs, *layer.parameters()], grad) for result in results)
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)


def test_fused_adam_is_adam():
    torch.manual_seed(0)
    cfg, ours = ppo.Config(preset="tldr2024", learning_rate=0.1), torch.nn.Linear(5, 3)
    plain, inputs = copy.deepcopy(ours), torch.randn(4, 5)
    slow = torch.optim.AdamW(plain.parameters(), 0.1, eps=1e-5, weight_decay=0.01, foreach=False)
    for model, optimizer in (ours, ppo.make_optimizer(cfg, ours)), (plain, slow):
        for _ in range(3):
            model(inputs).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert torch.allclose(weights(ours), weights(plain), atol=1e-6)
