"""rewards.py: its ready-made rules, and training a reward model."""

import json
import math
import pickle
import shlex
import shutil

import pytest
import safetensors
import torch
import transformers as hf
from helpers import EOS, PROMPTS, distance, given, read_jsonl, read_pairs, start, weights

import ppo
import rewards
from rlhf_support.safe_writing import lock
from rlhf_support.scoring.reward_models import reward_model_scores

PAIRS = [
    {"prompt": prompt, "chosen": f"w{10 + i} w7", "rejected": f"w{10 + i} w8 w8"}
    for prompt in PROMPTS
    for i in range(3)
]
USER, REPLY = {"role": "user", "content": "w7"}, lambda text: {"role": "assistant", "content": text}


def config(model, **settings):
    return rewards.Config(**dict(model=model, normalize_samples=16, learning_rate=1e-2, device="cpu") | settings)


def test_R1_the_loss_of_a_pair_is_bradley_terry():
    assert rewards.preference_loss(torch.tensor([2.0, 0.5]), 0) == pytest.approx(math.log(1 + math.exp(-1.5)))
    assert rewards.preference_loss(torch.zeros(4), 3) == pytest.approx(math.log(4))


def test_R2_the_head_has_the_originals_deviation():
    model = torch.nn.ModuleDict({"score": torch.nn.Linear(768, 500, bias=False)})
    rewards.init_head(model)
    assert model.score.weight.std().item() == pytest.approx(0.036061, rel=0.01)


@pytest.mark.parametrize("rejected, accuracy", [("w9", 0), ("w8", 1)])
def test_equal_texts_tie_however_their_scores_round(rejected, accuracy, tiny, monkeypatch):
    run = rewards.setup(
        config(tiny()), [{"prompt": p, "responses": ["w9", rejected, "w7"], "best": 0} for p in PROMPTS]
    )
    monkeypatch.setattr(rewards, "score", lambda run, texts: -1e-7 * torch.arange(len(texts)))
    assert rewards.evaluate(run)["accuracy"] == accuracy


def test_it_learns_and_reports_baselines_on_unseen_prompts(tiny, tmp_path):
    run = rewards.train(config(tiny(), output_dir=str(tmp_path)), PAIRS)
    assert not {tuple(row.prompt) for row in run.train_set} & {tuple(row.prompt) for row in run.eval_set}
    held_out = json.loads((tmp_path / "training.json").read_text())["held_out"]
    assert held_out == {"accuracy": 1, "chance": 0.5, "longer_wins": 0, "comparisons": 15}
    rates = [row["learning_rate"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    assert rates == pytest.approx([1e-2 * (1 - step / 8) for step in range(8)])  # G5

    scores = rewards.score(run, run.samples).detach()  # R3
    assert (float(scores.mean()), float(scores.std(correction=0))) == pytest.approx((0, 1), abs=1e-4)


def test_Nplus15_only_shifts(tiny, tmp_path):
    settings = dict(preset="tldr2024", normalize_samples=100)
    run = rewards.train(config(tiny(), output_dir=str(tmp_path / "a"), **settings), PAIRS)
    plain = rewards.train(config(tiny(), output_dir=str(tmp_path / "b"), normalize_after="none", **settings), PAIRS)
    assert torch.equal(weights(run.model), weights(plain.model))
    chosen = [row.prompt + row.responses[0] for row in run.train_set]
    assert rewards.score(run, chosen).mean().item() == pytest.approx(0, abs=1e-5)


def test_the_saved_model_gives_the_same_scores_everywhere(script, tiny, tmp_path):
    run = rewards.train(config(tiny(), output_dir=str(tmp_path)), PAIRS)
    expected = rewards.score(run, [[7, 9, EOS]]).item()
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert abs(model.config.score_offset) > 0.01
    assert model(torch.tensor([[7, 9, EOS]])).logits.item() + model.config.score_offset == pytest.approx(expected)

    trainer = start(script, tiny(), [str(tmp_path)], **{"preset": "trl"} if script is ppo else {})
    rollout = script.score(trainer, given(script, trainer, [[7]], [[9, EOS]]))
    assert rollout.scores.item() == pytest.approx(expected, abs=1e-5)
    if script is ppo:
        assert ppo.critic_forward(trainer, rollout)[0, 2].item() == pytest.approx(expected, abs=1e-5)
    cut_off = script.score(trainer, given(script, trainer, [[7]], [[9]]))
    assert cut_off.raw_scores.item() == pytest.approx(expected, abs=1e-5)  # It is read at EOS, where it was trained.
    trainer.rewards[tmp_path.name].reads_ids = False  # as for a policy with another tokenizer
    assert script.score(trainer, rollout).scores.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "row, prompt, responses, best",
    [
        ({"prompt": "w7", "chosen": "w8", "rejected": ""}, [1, 7], [[8, EOS], [EOS]], 0),
        ({"Prompt ": "w7", "responses": ["w8", "w9", True], "best": 1}, [1, 7], [[8, EOS], [9, EOS], [2, EOS]], 1),
        ({"query": [7, 50259], "sample0": [8, 50259], "sample1": [9, 9], "best": 1}, [7], [[8], [9, 9]], 1),
        ({"prompt": [USER], "chosen": [REPLY("w8")], "rejected": [REPLY("w9")]}, None, None, 0),
        ({"prompt": "w7", "chosen": [USER, REPLY("w8")], "rejected": [USER, REPLY("w9")]}, None, None, 0),
        ({"chosen": [USER, REPLY("w8")], "rejected": [USER, REPLY("w9")]}, None, None, 0),
    ],
)
def test_row_formats(tiny, row, prompt, responses, best):
    rows, _ = read_pairs(hf.AutoTokenizer.from_pretrained(tiny("llama")), [row], chat_template=False)
    assert rows == [rewards.Comparison(prompt or [1, 3, 7, EOS, 4], responses or [[8, EOS], [9, EOS]], best)]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"prompt": "w7", "chosen": "w8"}, "found.*rejected"),
        ({"prompt": "w7", "responses": ["w8", "w9"], "best": 2}, "count from 0"),
        ({"prompt": "w7", "chosen": "w8", "rejected": None}, "a response is missing"),
        ({"prompt": "w7", "chosen": math.nan, "rejected": "w8"}, "a response is missing"),
        ({"chosen": "w8", "rejected": "w9"}, "the prompt is None"),
        ({"query": [700], "sample0": [8], "sample1": [9], "best": 0}, "need GPT-2"),
    ],
)
def test_bad_rows_are_named(tiny, row, message):
    with pytest.raises(rewards.InputError, match=f"row 2: .*{message}"):
        rewards.setup(config(tiny()), [PAIRS[0], row])


@pytest.mark.parametrize(
    "change",
    [
        {"scaled_head_init": False}, {"normalize_before": False}, {"normalize_after": "none"}, {"train_gain": False},
        {"dropout": True}, {"num_epochs": 2}, {"lr_schedule": "cosine"}, {"lr_schedule": "constant"},
        {"adam": "pytorch"}, {"weight_decay": 0.1}, {"append_eos": False}, {"temperature": 2}, {"max_length": 4},
        {"prompt_suffix": "w9"}, {"micro_batch_size": 3},
    ],
    ids=str,
)  # fmt: skip
def test_each_switch_changes_the_model_but_the_micro_batch_does_not(tiny, tmp_path, change):
    runs = [rewards.train(config(tiny(), output_dir=str(tmp_path / str(len(c))), **c), PAIRS) for c in (change, {})]
    assert (distance(weights(runs[0].model), weights(runs[1].model)) < 1e-5) == ("micro_batch_size" in change)


def test_without_data_the_classifier_chooses_and_the_labels_say_so(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rewards, "builtin_dataset", lambda: PROMPTS)
    run = rewards.train(config(tiny(), labeller=tiny("bert"), output_dir=str(tmp_path)))
    assert "model-labelled" in capsys.readouterr().out
    trainer = start(ppo, tiny(), [tiny("bert")])
    (judge,) = trainer.rewards.values()
    for row in run.train_set:
        example = ppo.Example("", row.prompt, row.prompt, {})
        assert reward_model_scores(trainer, judge, [example] * 4, row.responses).argmax() == row.best


def test_whole_transcripts_share_their_beginning(tiny, capsys):
    asked = "\n\nHuman: w7\n\nAssistant: w8\n\nHuman: w9\n\nAssistant:"
    data = [
        {"chosen": asked + " w10 w11", "rejected": asked + " w10 w12"},
        {"chosen": asked + " w10", "rejected": asked.replace("w8", "w20") + " w11"},
        {"chosen": [USER, REPLY("w8"), USER, REPLY("w9")], "rejected": [USER, REPLY("w9"), USER, REPLY("w9")]},
        {"chosen": "w7 w8 w10", "rejected": "w7 w8 w11"},
    ]
    rows, _ = read_pairs(hf.AutoTokenizer.from_pretrained(tiny()), data)
    assert rows == [
        rewards.Comparison([2, 7, 2, 8, 2, 9, 2], [[10, 11, EOS], [10, 12, EOS]], 0),
        rewards.Comparison([7, 8], [[10, EOS], [11, EOS]], 0),
    ]
    assert "Skipped 2 (dataset row 2, 3)" in capsys.readouterr().out


def test_it_saves_inside_its_folder_and_its_hint_fits(tiny, tmp_path, capsys):
    folder = tmp_path / "a mount"
    folder.mkdir()
    inode = folder.stat().st_ino
    rewards.train(config(tiny(), preset="tldr2024", output_dir=str(folder)), PAIRS)
    assert folder.stat().st_ino == inode and list(tmp_path.iterdir()) == [folder]
    cfg = ppo.parse_args(shlex.split(capsys.readouterr().out.rpartition("python ppo.py")[2]))
    assert (cfg.model, cfg.preset, cfg.reward_funcs) == (tiny(), "tldr2024", [str(folder)])
    assert start(ppo, cfg.model, cfg.reward_funcs).rewards["a mount"].reads_ids


def test_a_folder_in_use_is_refused(tiny, tmp_path):
    with lock(tmp_path), pytest.raises(rewards.InputError, match="Another run"):
        rewards.train(config(tiny(), output_dir=str(tmp_path)), PAIRS)


def test_the_sampler_follows_each_row_alone(tiny):
    policy, tokenizer = hf.AutoModelForCausalLM.from_pretrained(tiny()), hf.AutoTokenizer.from_pretrained(tiny())
    prompts = [[7], list(range(6, 20))]
    responses = rewards.sample_responses(config(tiny(), temperature=1e-4), policy, tokenizer, prompts, 6)
    for prompt, ids in zip(prompts, responses, strict=True):
        assert policy(torch.tensor([prompt + ids])).logits[0, -7:-1].argmax(-1).tolist() == ids


def test_the_shift_follows_the_winner_wherever_it_stands(tiny, tmp_path):
    rows = [{"prompt": row["prompt"], "responses": [row["rejected"], row["chosen"]], "best": 1} for row in PAIRS]
    run = rewards.train(config(tiny(), output_dir=str(tmp_path), preset="tldr2024", normalize_samples=100), rows)
    winners = [row.prompt + row.responses[1] for row in run.train_set]
    assert rewards.score(run, winners).mean().item() == pytest.approx(0, abs=1e-5)


def test_a_text_over_max_length_keeps_its_end(tiny, tmp_path):
    run = rewards.train(config(tiny(), output_dir=str(tmp_path), max_length=6), PAIRS)
    text = list(range(6, 16))
    whole, end, beginning = rewards.score(run, [text, text[-6:], text[:6]]).tolist()
    assert whole == pytest.approx(end, abs=1e-5) and whole != pytest.approx(beginning, abs=1e-2)


@pytest.fixture(params=["plain", "chat"])
def wrap(request):
    return lambda *texts: [t if request.param == "plain" else [{"role": "assistant", "content": t}] for t in texts]


def test_accuracy_rewards_documented_values(wrap):
    third, half, gold = r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}", r"\frac{1}{3}"
    assert rewards.accuracy_reward(wrap(third, half), [gold] * 2) == [1, 0]
    texts = wrap(f"<think>{half}</think>{third}", f"<think>{third}</think>{half}", f"<think>{third}")
    assert rewards.reasoning_accuracy_reward(texts, [gold] * 3) == [1, 0, 0]
    assert rewards.reasoning_accuracy_reward(wrap("a 1 END 2"), [2], reasoning_delimiters=["</x>", "END"]) == [1]
    with pytest.raises(ValueError):
        rewards.accuracy_reward(wrap("1", "2"), [1])


def test_think_format(wrap):
    good = wrap("<think>\na\n</think>\nb", "<think></think>", "<think>a</think></think>")
    bad = wrap("<think>a", " <think>a</think>", "<think><think></think>", "a</think>")
    assert rewards.think_format_reward(good + bad) == [1, 1, 1, 0, 0, 0, 0]


def test_the_factories_documented_values(wrap):
    def through_pickle(reward):
        return pickle.loads(pickle.dumps(reward))

    cosine = through_pickle(rewards.get_cosine_scaled_reward(max_len=100))
    ids = [[1] * 50, [1] * 50, [], [1] * 200, [1]]
    values = cosine(completions=wrap("1", "2", "1", "2", "1"), solution=[1, 1, 1, 1, ""], completion_ids=ids)
    assert values == pytest.approx([0.75, -0.75, 1, -0.5, None])
    repetition = through_pickle(rewards.get_repetition_penalty_reward(ngram_size=2))
    assert str(repetition(completion_ids=[[1, 2, 3, 4], [5] * 5, [1]])) == "[0.0, -0.75, 0.0]"
    overlong = through_pickle(rewards.get_soft_overlong_punishment(max_completion_len=100, soft_punish_cache=20))
    assert overlong(completion_ids=[[1] * n for n in (80, 90, 100, 101)]) == [0, -0.5, -1, -1]
    assert rewards.get_soft_overlong_punishment(2, 0)([[1, 1], [1, 1, 1]]) == [0, -1]
    names = "cosine_scaled_reward", "repetition_penalty_reward", "soft_overlong_punishment_reward"
    assert (cosine.__name__, repetition.__name__, overlong.__name__) == names
    with pytest.raises(ValueError, match="max_penalty"):
        rewards.get_repetition_penalty_reward(max_penalty=1)


def test_pairs_that_the_cut_makes_equal_are_counted_and_left_out(tiny, capsys):
    equal = [{"prompt": "w6", "chosen": "w7" + " w9" * 8, "rejected": "w8" + " w9" * 8}]
    run = rewards.setup(config(tiny(), max_length=8, eval_size=0), equal + PAIRS)
    assert (
        len(run.train_set) == len(PAIRS)
        and "Skipped 1 (dataset row 1): the texts are identical" in capsys.readouterr().out
    )


def test_after_a_failed_write_the_same_command_works(tiny, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise safetensors.SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(rewards.InputError, match="No space left.*try again"):
        patch.setattr(hf.PreTrainedTokenizerBase, "save_pretrained", full_disk)
        rewards.train(config(tiny(), output_dir=str(tmp_path)), PAIRS)
    rewards.train(config(tiny(), output_dir=str(tmp_path)), PAIRS)
    assert (tmp_path / "training.json").exists()


@pytest.mark.parametrize("padding", [None, "<eos>"])
def test_plain_transformers_gives_the_trained_scores_singly_and_in_a_batch(padding, speller, tmp_path):
    base = shutil.copytree(speller, tmp_path / "base")
    hf.AutoTokenizer.from_pretrained(base, pad_token=padding, padding_side="left").save_pretrained(base)
    run = rewards.train(config(str(base), output_dir=str(tmp_path / "rm"), preset="tldr2024"), PAIRS)
    texts = ["w6<eos>>w7 w8<eos>", "w6<eos>>w9<eos>"]
    trained = rewards.score(run, run.tokenizer(texts)["input_ids"]) - run.model.config.score_offset
    pipeline = hf.pipeline("text-classification", str(tmp_path / "rm"), function_to_apply="none", device="cpu")
    for size in 1, 2:
        assert [row["score"] for row in pipeline(texts, batch_size=size)] == pytest.approx(trained.tolist(), abs=1e-5)
