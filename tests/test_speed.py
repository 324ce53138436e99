"""Each optimisation against the plain computation. Logits, padding and the sampler are covered with the models."""

import copy

import pytest
import torch
import transformers as hf
from helpers import distance, draw_rollout, given, gradient, prepare, start, weights

import grpo
import ppo
from rlhf_support.models import Reader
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
    grad[1, 2:] = 0  # as at padding
    grad[0, :2] = grad[0, :2].relu() * torch.tensor([[1], [-1]])[:rows]  # Rows that are only partly 0 still count.
    ours, stock = (torch.autograd.grad(result, [inputs, *layer.parameters()], grad) for result in results)
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("finished", ["100000", "000001", "101010", "110011", "011111"])
def test_rows_that_leave_the_sampler_take_their_own_cache_with_them(tiny, finished):
    run = start(grpo, tiny("llama"))
    batch = given(grpo, run, [[7 + i] * (1 + i % 3) for i in range(6)], [[11, 12, 13]] * 6)
    batch = batch.with_columns(uniform=torch.rand(6, 3), response_ids=batch.response_ids[:, :0])
    dropping, whole = (Reader(run, batch, grpo.model_inputs(run, run.policy, batch, 1)) for _ in range(2))
    leaving = torch.tensor([flag == "1" for flag in finished])
    with torch.no_grad():
        for t in range(3):
            expected = whole.next_logits()
            assert torch.allclose(dropping.next_logits(), expected[dropping.rows], atol=1e-5)
            for reader in dropping, whole:
                reader.append(20 + reader.rows[:, None], torch.zeros(len(reader.rows), 1))
            dropping.drop_rows(leaving[dropping.rows] & (t == 1))
    assert sorted(dropping.rows.tolist()) == (~leaving).nonzero()[:, 0].tolist()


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
