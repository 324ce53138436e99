"""What a reader meets on editing a full script, or on replacing one of its functions."""

import re
import sys
import types
from dataclasses import replace

import pytest
import torch
import transformers as hf
from helpers import EOS, FULL_STOP, PROMPTS, ROOT, draw_rollout, gradient, prepare, small, start, toy_reward

import grpo
import ppo
import rewards
from rlhf_support.scoring.reward_models import without_stop

CHATS = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]


@pytest.fixture
def edited(monkeypatch):
    def load(script, old, new):
        text = (ROOT / f"{script.__name__}.py").read_text("utf-8")
        assert text.count(old) == 1
        module = types.ModuleType(script.__name__)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, script.__name__, module)
            exec(compile(text.replace(old, new), "edited.py", "exec"), vars(module))
        return module

    return load


def test_a_typo_in_generate_gives_its_own_traceback(script, edited, tiny):
    with pytest.raises(NameError, match="logitz") as caught:
        start(edited(script, "draw((logits /", "draw((logitz /"), tiny())
    assert caught.traceback[-1].name == "generate"


def test_a_wrong_call_in_generate_shows_the_traceback_and_names_the_edit(script, edited, tiny, capsys):
    with pytest.raises(ppo.InputError, match="the edit may be the cause"):
        start(edited(script, "reader.append(tokens, ", "reader.append(tokens[:, 0], "), tiny())
    assert "in generate" in capsys.readouterr().err


def test_removing_a_detail_by_hand_says_how_to_go_on(script, edited, tiny, monkeypatch):
    module = edited(
        script,
        "positions = mask.cumsum(1) - mask",
        "positions = mask.any(0).cumsum(0).sub(1).clamp(min=0).expand_as(ids)",
    )
    with pytest.raises(ppo.InputError, match="the edit may be the cause.*remove the call to `check_sampler`"):
        start(module, tiny(), dataset=["w7 w8 w9"], max_prompt_length=16)
    monkeypatch.setattr(module.runs, "check_sampler", lambda *_: None)
    assert len(draw_rollout(module, start(module, tiny(), max_prompt_length=16))) == 8


def test_an_edit_to_which_tokens_are_trained_passes_the_check(script, edited, tiny):
    returned = "    rollout = add_masks(run, map_rows(run, partial(generate, run), rollout, cfg.sample_batch_size))\n"
    module = edited(script, returned, returned + "    rollout.mask[:, 0] = False\n")
    assert not draw_rollout(module, start(module, tiny())).mask[:, 0].any()


@pytest.mark.parametrize("large", [30, 30_000], ids=["a large vocabulary", "a small one"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_looking_at_a_gradient_gives_it_and_leaves_the_step_alone(script, kind, large, tiny, monkeypatch):
    monkeypatch.setattr("rlhf_support.models.speed.LARGE_VOCABULARY", large)
    run = start(script, tiny(kind), num_epochs=1, max_grad_norm=0.0)
    rollout = prepare(script, run, draw_rollout(script, run))
    expected, compute_loss, seen = gradient(script, run, rollout), script.compute_loss, []

    def looking(run, batch, minibatch):
        loss, stats = compute_loss(run, batch, minibatch)
        seen.extend(torch.autograd.grad(loss, run.optimizer.param_groups[0]["params"], retain_graph=True))
        return loss, stats

    monkeypatch.setattr(script, "compute_loss", looking)
    assert gradient(script, run, rollout).equal(expected)
    torch.testing.assert_close(torch.cat([grad.to_dense().flatten() for grad in seen]), expected)


@pytest.mark.parametrize("script, preset", [(ppo, "trl"), (grpo, "dapo"), (rewards, "tldr2024")])
def test_a_preset_that_would_not_act_is_refused(script, preset):
    with pytest.raises(script.InputError, match=f"Make a new Config.preset='{preset}'"):
        replace(script.Config(learning_rate=0.1), preset=preset)
    cfg = script.Config()
    cfg.preset = preset
    with pytest.raises(script.InputError, match="would not act"):
        script.setup(cfg)
    assert replace(script.Config(preset=preset), seed=2).preset == preset


def with_a_new_token(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    return tokenizer


@pytest.mark.parametrize("place", ["prompt", "stop", "reply"])
def test_a_token_with_no_embedding_is_refused(script, place, tiny):
    cfg = small(script, tiny(), stop_token="<new>" if place == "stop" else "eos", batch_size=32)
    data = ["w7 <new>" if place == "prompt" else "w7"]
    with pytest.raises(script.InputError, match="'<new>' has no embedding.*resize_token_embeddings"):
        run = script.setup(cfg, [toy_reward], data, None, with_a_new_token(tiny()), lambda turn: ["<new>"] * len(turn))
        draw_rollout(script, run)


def test_a_new_token_that_is_never_used_does_no_harm(script, tiny):
    run = script.setup(small(script, tiny()), [toy_reward], PROMPTS, tokenizer=with_a_new_token(tiny()))
    assert len(draw_rollout(script, run)) == 8


def test_a_reward_model_is_not_trained_on_a_token_with_no_embedding(tiny, tmp_path):
    hf.AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(tmp_path)
    with_a_new_token(tiny()).save_pretrained(tmp_path)
    with pytest.raises(rewards.InputError, match="'<new>' has no embedding"):
        rewards.setup(rewards.Config(model=str(tmp_path)), [{"prompt": "w6", "chosen": "<new>", "rejected": "w7"}])


def test_a_full_stop_after_eos_is_text(tiny):
    run = start(ppo, tiny())
    assert without_stop(run, [20, EOS, FULL_STOP]) == [20, EOS, FULL_STOP]
    assert without_stop(run, [20, FULL_STOP, EOS]) == [20, FULL_STOP]


def test_importing_a_reward_again_does_not_grow_the_path(script, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("def zero(completions):\n    return [0] * len(completions)")
    for _ in range(3):
        start(script, tiny(), [f"{tmp_path}/mine.py:zero"])
    assert sys.path.count(str(tmp_path)) == 1


def in_the_map(script):
    """Each function that docs/changing.md names for a script, and those that the notebooks replace."""
    names = {"builtin_dataset", "choose_settings", "evaluate", "model_inputs", "one_update", "setup"}
    names |= {"select_query"} if script is ppo else set()
    page = (ROOT / "docs/changing.md").read_text("utf-8").split("## A map")[1].split("\n\n- ")[0]
    for stage, _, in_ppo, in_grpo in (line.split("|")[1:5] for line in re.findall(r"^\|.*", page, re.M)):
        cells = in_ppo if script is ppo else in_grpo + in_ppo * ("the same" in in_grpo)
        names |= set(re.findall(r"`(\w+)`", stage + cells))
    return names


def test_each_function_that_the_docs_say_to_change_takes_effect_when_replaced(script, tiny, tmp_path, monkeypatch):
    called = set()
    monkeypatch.setattr(script, "builtin_dataset", lambda: PROMPTS)
    for name in in_the_map(script):
        real = getattr(script, name)
        monkeypatch.setattr(script, name, lambda *a, name=name, real=real, **k: called.add(name) or real(*a, **k))
    script.train(small(script, tiny(), output_dir=str(tmp_path)), [toy_reward])
    assert called == in_the_map(script) and len(called) > 20
