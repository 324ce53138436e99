"""What becomes of prompts: their columns, their cuts, and which are held out."""

import datasets
import pytest
import transformers as hf
from conftest import TEMPLATE
from helpers import EOS, PROMPTS, start
from test_chats import CHATS, W7, comparison_ids

import grpo


def test_a_solution_inside_a_column(script, tiny):
    row = {"prompt": [{"role": "user", "content": "w7"}], "reward_model": {"style": "rule", "ground_truth": "18"}}
    (example,) = start(script, tiny("llama"), dataset=[row], solution_column="reward_model.ground_truth").train_set
    assert example.columns == {"reward_model": {"style": "rule", "ground_truth": "18"}, "solution": "18"}
    assert (
        start(script, tiny(), dataset=[{"prompt": "w7", "a.b": 1}], solution_column="a.b")
        .train_set[0]
        .columns["solution"]
        == 1
    )
    with pytest.raises(script.InputError, match="no column 'answer' among .'style', 'ground_truth'"):
        start(script, tiny("llama"), dataset=[row], solution_column="reward_model.answer")


def test_a_test_split_of_ones_own(script, tiny, tmp_path, capsys):
    tests = [f"w7 w{i} w{j}" for i in range(10, 25) for j in range(10, 20)]
    (tmp_path / "test.txt").write_text("\n".join(tests))
    datasets.DatasetDict(test=datasets.Dataset.from_dict({"prompt": tests})).save_to_disk(tmp_path / "splits")
    for source in "test.txt", "splits":
        run = start(script, tiny(), eval_dataset=str(tmp_path / source))
        assert [[e.prompt for e in part] for part in (run.train_set, run.eval_set)] == [PROMPTS, tests]
    assert "also trained on" not in capsys.readouterr().out
    assert len(start(script, tiny(), eval_dataset=PROMPTS[:5], eval_size=3).eval_set) == 3
    assert "3 prompts of --eval_dataset are also trained on" in capsys.readouterr().out


@pytest.mark.parametrize("kind, ids", [("gpt2", [7, 8, 9, 10]), ("llama", [1, 7, 8, 9]), ("bart", [1, 7, 8, EOS])])
def test_G2_a_long_prompt_keeps_its_start_and_its_special_tokens(script, tiny, kind, ids, capsys):
    run = start(script, tiny(kind), dataset=["w7 w8 w9 w10 w11 w12", "", " "], max_prompt_length=4)
    assert [example.prompt_ids for example in run.train_set] == [ids]
    assert run.train_set[0].prompt == run.tokenizer.decode(ids, skip_special_tokens=True)
    said = capsys.readouterr().out
    assert "1 prompts were cut" in said and "Skipped 1 (dataset row 2)" in said and "Skipped 1 (dataset row 3)" in said


def test_chats_have_one_bos_and_are_never_cut(script, tiny, capsys):
    chats = [[{"role": "user", "content": text}] for text in ("w7", "w7 " * 9)]
    for data, flag in (chats, False), (["w7", "w7 " * 9], True):
        run = start(script, tiny("llama"), dataset=data, chat_template=flag, max_prompt_length=8)
        assert [example.prompt_ids for example in run.train_set] == [[1, 3, 7, EOS, 4]]
        assert "Skipped 1 " in capsys.readouterr().out


def test_three_prompts_cycle_through_a_batch_of_eight(script, tiny):
    run = start(script, tiny(), dataset=PROMPTS[:3])
    drawn = [example.prompt for _ in range(3) for example in script.next_prompts(run, 8)]
    assert all(sorted(drawn[i : i + 3]) == sorted(PROMPTS[:3]) for i in range(0, 24, 3))


def test_no_copy_of_a_held_out_prompt_is_trained_on(script, tiny):
    run = start(script, tiny(), dataset=PROMPTS * 3)
    assert (len(run.train_set), len(run.eval_set)) == (60, 5)
    assert not {example.prompt for example in run.train_set} & {example.prompt for example in run.eval_set}


def test_prefills_are_counted(script, tiny, capsys):
    start(script, tiny("llama"), dataset=[W7, *([*chat, {"role": "assistant", "content": "w8"}] for chat in CHATS[:2])])
    assert "2 chats end in a prefill" in capsys.readouterr().out


@pytest.mark.parametrize(
    "prompt, settings",
    [
        ("<bos> user w7 <eos> assistant", {}),
        ("<bos> user w7 <eos> assistant", {"chat_template": True}),
        ("user w7 <eos> assistant", {}),
        ("w7", {"prompt_prefix": "<bos> user ", "prompt_suffix": " <eos> assistant"}),
    ],
)
def test_text_that_holds_its_template_has_one_bos_and_stops(script, templated, prompt, settings):
    folder = templated(TEMPLATE.replace("<eos>", "w31"), special=["w31"])
    settings = {name: x.replace("<eos>", "w31") if isinstance(x, str) else x for name, x in settings.items()}
    run = start(script, folder, dataset=[prompt.replace("<eos>", "w31")], stop_token="eos", **settings)
    assert run.train_set[0].prompt_ids == [1, 3, 7, 31, 4] and run.stop_ids.tolist() == [EOS, 31]


def test_text_that_holds_its_template_is_never_cut(script, tiny):
    texts = [f"<bos> user {words} <eos> assistant" for words in ("w7", "w7 w8 w9")]
    assert len(start(script, tiny("llama"), dataset=texts, max_prompt_length=6).train_set) == 1


def test_only_a_little_of_a_huge_prompt_is_encoded(tiny, monkeypatch):
    huge, lengths = "w7 w8 " * 10**6, []
    encode = hf.PreTrainedTokenizerFast._encode_plus

    def spy(self, text, *args, **kwargs):
        lengths.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(hf.PreTrainedTokenizerFast, "_encode_plus", spy)
    run = start(grpo, tiny("llama"), dataset=[huge, [{"role": "user", "content": huge}]], max_prompt_length=4)
    assert [example.prompt_ids for example in run.train_set] == [[1, 7, 8, 7]]
    prompt, chosen = comparison_ids(
        tiny("llama"), {"prompt": huge, "chosen": huge, "rejected": "w9"}, chat_template=False
    )
    assert prompt[-2:] == [7, 8] and chosen[-3:] == [7, 8, EOS] and 10**5 < max(lengths) < 2 * 10**5
