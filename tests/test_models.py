"""Every kind of model: padding, precision, memory flags, saving."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from conftest import BODY, make_tokenizer
from helpers import (
    EOS,
    PROMPTS,
    distance,
    draw_rollout,
    given,
    gradient,
    learn,
    prepare,
    small,
    start,
    toy_reward,
    train_or_resume,
)
from helpers import weights as flat
from test_loading import stock, with_lora

import grpo
import ppo
import rewards
from rlhf_support.models.forward_passes import can_share_prompts
from rlhf_support.models.loading import context_length

SHORT, LONG, RESPONSES = [7], list(range(6, 26)), [[9, 10, EOS], [11, 12, 13, 14, 15]]


def test_G3_padded_logprobs_equal_the_models_own_forward_on_each_row(script, tiny, kind):
    run = start(script, tiny(kind), temperature=0.5, max_prompt_length=24)
    rollout = given(script, run, [SHORT, LONG], RESPONSES)
    auto_class = hf.AutoModelForSeq2SeqLM if kind in ("t5", "bart") else hf.AutoModelForCausalLM
    model = auto_class.from_pretrained(tiny(kind))
    for ours, prompt, ids in zip(rollout.logprobs, [SHORT, LONG], RESPONSES, strict=True):
        if kind in ("t5", "bart"):
            prefix = {"t5": [2], "bart": [EOS, 1]}[kind]
            logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([prefix + ids])).logits
        else:
            logits = model(torch.tensor([prompt + ids])).logits
        expected = (logits[0, -len(ids) - 1 : -1] / 0.5).log_softmax(-1)[range(len(ids)), ids]
        assert torch.allclose(ours[: len(ids)], expected, atol=1e-4)


@pytest.mark.parametrize("critic", ["shared", "policy"])
def test_G3_padding_changes_no_value_or_score(tiny, kind, critic):
    run = start(ppo, tiny(kind), [tiny("reward"), tiny("bert")], preset="trl", critic=critic, zero_value_head=False)
    together = prepare(ppo, run, given(ppo, run, [SHORT, LONG], RESPONSES))
    for i, prompt in enumerate([SHORT, LONG]):
        alone = prepare(ppo, run, given(ppo, run, [prompt], [RESPONSES[i]]))
        assert torch.allclose(alone.values[0], together.values[i], atol=1e-5)
        assert torch.allclose(alone.raw_scores[0], together.raw_scores[i], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_checkpoint_trains_in_float32(script, tiny, dtype):
    run = start(script, tiny("neox", dtype), learning_rate=1e-6)
    before = flat(run.policy.base_model.layers)
    learn(script, run)
    assert before.dtype == torch.float32
    assert (flat(run.policy.base_model.layers) != before).float().mean() > 0.9


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bart"])
def test_bf16_and_activation_checkpointing(script, tiny, kind):
    settings = dict(preset="trl") if script is ppo else {}
    plain = start(script, tiny(kind), **settings)
    rollout = prepare(script, plain, draw_rollout(script, plain))

    def gradient_and_saved_bytes(run):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            return gradient(script, run, rollout), sum(sizes)

    expected, memory = gradient_and_saved_bytes(plain)
    ours, less = gradient_and_saved_bytes(start(script, tiny(kind), activation_checkpointing=True, **settings))
    assert distance(ours, expected) < 1e-5 and less < memory / 2

    half = start(script, tiny(kind), bf16=True, **settings)
    assert 1e-4 < distance(gradient(script, half, rollout), expected) < 0.2
    learn(script, half)
    assert flat(half.policy).dtype == torch.float32


def test_the_saved_model_loads_with_the_stock_class(script, tiny, kind, tmp_path):
    cfg = small(script, tiny(kind, top_k=1, temperature=0.3), output_dir=str(tmp_path))
    run = script.train(cfg, [toy_reward], PROMPTS)
    auto_class = hf.AutoModelForSeq2SeqLM if kind in ("t5", "bart") else hf.AutoModelForCausalLM
    model, info = auto_class.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert model.generation_config.top_k == 1
    ids = hf.AutoTokenizer.from_pretrained(tmp_path / "model")("w7 w8", return_tensors="pt")["input_ids"]
    inputs = {"decoder_input_ids": ids} if kind in ("t5", "bart") else {}
    assert torch.allclose(model(ids, **inputs).logits, run.policy(ids, **inputs).logits, atol=1e-5)
    assert not torch.allclose(model(ids, **inputs).logits, run.reference(ids, **inputs).logits, atol=1e-3)


def test_logits_exist_only_for_a_micro_batchs_live_tokens(script, tiny):
    run, rows = start(script, tiny(), micro_batch_size=2, sample_batch_size=4), []
    for model in run.policy, run.reference:
        model.lm_head.register_forward_hook(lambda layer, args, logits: rows.append(logits.numel() // 32))
    draw_rollout(script, run)
    assert max(rows) == 4
    rows.clear()
    script.optimize(run, prepare(script, run, given(script, run, [LONG] * 8, RESPONSES * 4)), 1)
    assert max(rows) <= 2 * 5 and 3 + 5 in rows


def test_it_learns(script, tiny):
    def evens(completion_ids):
        return [sum(token % 2 == 0 for token in ids) / 8 for ids in completion_ids]

    run = start(
        script, tiny(), [evens], stop_token="none", num_updates=30, batch_size=16, kl_coef=0, learning_rate=1e-2
    )
    before = script.evaluate(run)["rewards/evens/mean"]
    learn(script, run)
    assert before < 0.65 and script.evaluate(run)["rewards/evens/mean"] > 0.9


def test_no_trained_model_uses_kernels_from_the_hub(script, tiny):
    given_model = hf.AutoModelForCausalLM.from_pretrained(tiny("llama"), use_kernels=True)
    for model in None, given_model:
        run = script.setup(small(script, tiny("llama")), [toy_reward], PROMPTS, model)
        assert not run.policy.use_kernels and not run.reference.use_kernels


def test_an_adapter_folder_is_named_as_one(tiny, tmp_path):
    train_or_resume(grpo, with_lora(tiny("llama")), tmp_path / "run", num_updates=1)
    with_lora(tiny("llama")).save_pretrained(tmp_path / "bare")
    for folder in str(tmp_path / "run"), str(tmp_path / "bare"):
        for settings in {"model": folder}, {"reference_model": folder}, {"reward_funcs": [folder]}:
            with pytest.raises(grpo.InputError, match="only an adapter"):
                start(grpo, **{"model": tiny("llama")} | settings)
        with pytest.raises(rewards.InputError, match="only an adapter"):
            rewards.setup(rewards.Config(model=folder))


def prompt_tuned(model, task):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type=task, num_virtual_tokens=2))


def in_fp8(model):
    weight = model.get_input_embeddings().weight.requires_grad_(False)
    weight.data = weight.data.to(torch.float8_e4m3fn)
    return model


def test_unsupported_objects_are_refused_by_name(tiny):
    def setup(model=None, reward=None):
        reward_funcs = [toy_reward if reward is None else (reward, make_tokenizer("gpt2"))]
        grpo.setup(small(grpo, tiny(), bf16=True), reward_funcs, PROMPTS, model)

    def judge():
        return hf.AutoModelForSequenceClassification.from_pretrained(tiny("reward"))

    merged = with_lora(tiny("llama"))
    merged.merge_adapter()
    for arguments, name in [
        ({"model": prompt_tuned(stock(tiny()), "CAUSAL_LM")}, "Prompt tuning"),
        ({"reward": prompt_tuned(judge(), "SEQ_CLS")}, "Prompt tuning"),
        ({"model": in_fp8(stock(tiny("llama")))}, "FP8"),
        ({"reward": in_fp8(judge())}, "FP8"),
        ({"model": merged}, "merged"),
    ]:
        with pytest.raises(grpo.InputError, match=name):
            setup(**arguments)


def test_a_quantised_folder_is_refused_by_name(tiny, tmp_path):
    path = shutil.copytree(tiny(), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(grpo.InputError, match="quantised"):
        start(grpo, path.parent)


def test_rotary_scaling_may_not_switch_within_a_response(script):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[9.0] * 4)
    model = hf.Phi3ForCausalLM(hf.Phi3Config(**BODY, original_max_position_embeddings=12, rope_parameters=rope))

    def setup(length):
        cfg = small(script, "", response_length=length, stop_token="none")
        return script.setup(cfg, [toy_reward], PROMPTS, model, make_tokenizer("gpt2"))

    with pytest.raises(script.InputError, match="rotary scaling changes after 12"):
        setup(9)
    rollout = draw_rollout(script, run := setup(8))  # The longest prompt has 5 tokens, and the last token is never fed.
    torch.testing.assert_close(rollout.logprobs, script.logprobs_under(run, model, rollout))


def test_a_text_config_inside_another_is_read():
    text = dict(max_position_embeddings=10, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    model = torch.nn.Module()
    model.config = hf.Qwen3_5Config(text_config=text)
    assert context_length(model) == 10 and not can_share_prompts(grpo.Config(), model)
