"""Models passed as objects, and the policy as a stock model in the user's hands."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers as hf
from conftest import MODELS, make_tokenizer
from helpers import EOS, PROMPTS, distance, draw_rollout, given, learn, prepare, small, start, toy_reward, weights

import grpo
import ppo
from rlhf_support.settings import check_config

IDS = torch.arange(12).view(2, 6) + 6


def stock(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def with_lora(folder, seed=0, **settings):
    torch.manual_seed(seed)
    return peft.get_peft_model(stock(folder), peft.LoraConfig(r=2, target_modules="all-linear", **settings))


def train(script, folder, model, **settings):
    settings = dict(output_dir=str(folder), anneal_lr=False, learning_rate=1e-2) | settings
    return script.train(small(script, script.Config().model, **settings), [toy_reward], PROMPTS, model=model)


@pytest.mark.parametrize("script, preset", [(ppo, "openai2019"), (ppo, "trl"), (grpo, "grpo"), (grpo, "dr_grpo")])
def test_an_object_trains_as_its_name_does(script, preset, tiny, tmp_path):
    model, settings = stock(tiny("llama")), dict(preset=preset, anneal_lr=False, learning_rate=1e-2)
    by_object = train(script, tmp_path / "a", model, **settings)
    by_name = script.train(
        small(script, tiny("llama"), output_dir=str(tmp_path / "b"), **settings), [toy_reward], PROMPTS
    )
    assert by_object.policy is model and distance(weights(model), weights(by_name.policy)) < 1e-5
    assert script.evaluate(by_object)["kl"] == pytest.approx(script.evaluate(by_name)["kl"], abs=1e-4)
    assert json.loads((tmp_path / "a/config.json").read_text())["model"] == tiny("llama")


def test_a_model_with_no_name_needs_its_tokenizer(script):
    cfg, model = small(script, script.Config().model), MODELS["gpt2"]()
    with pytest.raises(script.InputError, match="tokenizer="):
        script.setup(cfg, [toy_reward], PROMPTS, model=model)
    before = weights(model)
    learn(script, script.setup(cfg, [toy_reward], PROMPTS, model=model, tokenizer=make_tokenizer("gpt2")))
    assert not torch.equal(weights(model), before)
    with pytest.raises(script.InputError, match="frozen"):
        script.setup(cfg, [toy_reward], PROMPTS, model.requires_grad_(False), make_tokenizer("gpt2"))


@pytest.mark.parametrize("script, preset", [(ppo, "openai2019"), (ppo, "trl"), (grpo, "grpo"), (grpo, "dr_grpo")])
def test_lora_trains_saves_and_resumes(script, preset, tiny, tmp_path):
    folder, model = tiny("llama"), with_lora(tiny("llama"), init_lora_weights=False)
    first = model.eval()(IDS).logits
    whole = train(script, tmp_path / "whole", model, preset=preset, num_updates=4)
    assert torch.equal(whole.reference(IDS).logits, first)  # The reference has the adapters that were passed in.
    assert not torch.allclose(model(IDS).logits, first, atol=1e-3)
    assert whole.reference.lm_head.weight.data_ptr() == model.lm_head.weight.data_ptr()
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, stock(folder)(IDS).logits)
    saved = peft.PeftModel.from_pretrained(stock(folder), tmp_path / "whole/model")
    assert torch.equal(saved(IDS).logits, model(IDS).logits)

    train(script, tmp_path / "cut", with_lora(folder, init_lora_weights=False), preset=preset)
    again = with_lora(folder, seed=5)  # A new process draws other adapters.
    resumed = train(script, tmp_path / "cut", again, preset=preset, num_updates=4, resume=True)
    assert torch.equal(weights(again), weights(model)) and torch.equal(resumed.reference(IDS).logits, first)
    other = peft.get_peft_model(stock(folder), peft.LoraConfig(r=4, target_modules="all-linear"))
    with pytest.raises(script.InputError, match="trained other weights"):
        train(script, tmp_path / "cut", other, preset=preset, num_updates=5, resume=True)


def test_lora_on_a_bfloat16_base_with_checkpointing(script, tiny, tmp_path):
    model = with_lora(tiny("llama")).bfloat16()
    run = train(script, tmp_path, model, bf16=True, activation_checkpointing=True)
    assert {(w.requires_grad, w.dtype) for w in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    assert all(w.abs().sum() > 0 for name, w in run.policy.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("kind", ["reward", "bert"])
def test_a_reward_model_as_an_object(script, tiny, kind):
    model = hf.AutoModelForSequenceClassification.from_pretrained(tiny(kind)).train()
    settings, results = dict(preset="trl") if script is ppo else {}, []
    for reward in (model, hf.AutoTokenizer.from_pretrained(tiny(kind))), tiny(kind):
        run = start(script, tiny(), [reward], **settings)
        learn(script, run)
        results.append(weights(run.policy))
    assert torch.equal(*results) and model.training
    with pytest.raises(script.InputError, match=r"\(model, tokenizer\)"):
        start(script, tiny(), [model])


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"bf16": True}], ids=str)
def test_the_policy_is_a_stock_model(script, tiny, settings):
    run = start(script, tiny("llama"), **settings)
    learn(script, run)
    policy, plain = run.policy, stock(tiny("llama"))
    plain.load_state_dict(policy.state_dict())

    ours, expected = (torch.autograd.grad(m(IDS, labels=IDS).loss, [*m.parameters()]) for m in (policy, plain))
    assert all(map(torch.equal, ours, expected))
    assert torch.equal(pickle.loads(pickle.dumps(policy))(IDS).logits, plain(IDS).logits)
    twin = copy.deepcopy(policy)
    twin.lm_head.weight.data.zero_()
    assert not twin(IDS).logits.any()

    for model in policy, plain:
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert torch.equal(weights(policy), weights(plain))
    learn(script, run)
    assert weights(policy).isfinite().all() and not torch.equal(weights(policy), weights(plain))


def test_an_error_in_a_pass_leaves_a_stock_model(script, tiny, monkeypatch):
    run = start(script, tiny(), bf16=True, activation_checkpointing=True)
    monkeypatch.setattr(script, "compute_loss", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learn(script, run)
    assert not any("forward" in vars(module) for module in run.policy.modules())
    assert {(type(w), w.dtype) for w in run.policy.parameters()} == {(torch.nn.Parameter, torch.float32)}


def test_under_bf16_frozen_models_are_bfloat16_and_the_first_kl_is_0(script, tiny, kind):
    run = start(script, tiny(kind), [tiny("reward")], bf16=True, **dict(preset="trl") if script is ppo else {})
    (reward,) = run.rewards.values()
    assert {w.dtype for model in (run.reference, reward.model) for w in model.parameters()} == {torch.bfloat16}
    rollout = prepare(script, run, draw_rollout(script, run))
    assert not rollout.kl.any() and rollout.scores.dtype == torch.float32


def test_the_kl_is_measured_from_the_reference_model(script, tiny, tmp_path):
    first = script.train(small(script, tiny(), output_dir=str(tmp_path), learning_rate=1e-2), [toy_reward], PROMPTS)
    run = start(script, tmp_path, reference_model=tiny())  # A run folder stands for its model.
    assert torch.equal(weights(run.policy), weights(first.policy))
    assert torch.equal(weights(run.reference), weights(stock(tiny())))
    assert script.evaluate(run)["kl"] == pytest.approx(script.evaluate(first)["kl"]) != 0
    if script is ppo:
        assert (run.score_gain, run.score_bias) == pytest.approx((first.score_gain, first.score_bias))
    with pytest.raises(script.InputError, match="another vocabulary"):
        start(script, tiny(), reference_model=tiny("bert"))


def test_a_users_advantages_are_trained_on(script, tiny, capsys):
    for preset in script.PRESETS:
        run = start(script, tiny(), preset=preset, kl_coef=0, weight_decay=0, **{"vf_coef": 0} if script is ppo else {})
        rollout, before = prepare(script, run, draw_rollout(script, run)), weights(run.policy)
        script.optimize(run, rollout.with_columns(advantages=0 * rollout.advantages), 1)
        assert torch.equal(weights(run.policy), before)
        assert ("whiten_per_minibatch" in capsys.readouterr().out) == (preset == "openai2019")


def test_advantages_and_returns_that_were_changed_in_place_are_noticed(tiny):
    run = start(ppo, tiny())
    for column in "advantages", "returns":
        rollout = prepare(ppo, run, given(ppo, run, [[7]] * 2, [[9, 10, EOS], [11]]))
        assert not ppo.has_own_advantages(run, rollout.with_columns(rewards=2 * rollout.rewards))
        getattr(rollout, column)[0, 0] += 1
        assert ppo.has_own_advantages(run, rollout)


def test_any_key_of_a_preset_acts(script, monkeypatch):
    monkeypatch.setitem(script.PRESETS, "mine", {"temperature": 0.3, "num_epochs": 7})
    cfg = script.parse_args(["--preset", "mine", "--num_epochs", "1"])
    check_config(cfg)
    assert (cfg.temperature, cfg.num_epochs, cfg.kl_coef) == (0.3, 1, script.Config().kl_coef)
    script.PRESETS["mine"]["temprature"] = 1
    with pytest.raises(script.InputError, match="temprature"):
        script.Config(preset="mine")
