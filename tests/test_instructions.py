"""examples/instructions: each check on right and wrong answers, the guards, the data, and the run on a tiny model."""

import json
import random
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import transformers as hf
from helpers import ROOT, read_jsonl, weights

sys.path.append(str(ROOT / "examples/instructions"))

import demonstrations  # noqa: E402
import prompts  # noqa: E402
import reward  # noqa: E402
import run as example  # noqa: E402
from constraints import KEPT_OUT, KINDS, TRAINED, Constraint, obeys  # noqa: E402

# For each kind: its fields, a right answer, and wrong ones.
CASES = {
    "max_words": (dict(n=4), "Tides come in.", ["The tides come in."]),
    "min_words": (dict(n=4), "The tides come in.", ["Tides come in.", "a , , , ,"]),
    "max_sentences": (dict(n=2), "It is 2.5 miles.", ["It is far. We walk!"]),
    "keywords": (dict(word="sea", other="moon"), "The Moon pulls the sea.", ["The moon.", "The moon's season."]),
    "word_count": (dict(word="sea", n=2), "Sea to sea.", ["The sea.", "A sea season."]),
    "forbidden_words": (dict(word="sea", other="moon"), "A season.", ["The Sea.", "The moon."]),
    "bullets": (dict(n=2), "Tides:\n* in\n- out", ["* in", "* in\n* out\n* in", "*in*\n*out*"]),
    "paragraphs": (dict(n=2), "They rise.\n***\nThey fall.", ["They rise.\n***", "They rise.\n***\nThey rise."]),
    "sections": (dict(n=2, phrase="Part"), "Part 1\nIn.\nPart 2\nOut.", ["Part 1\nIn.", "Section 1\nSection 2"]),
    "two_answers": ({}, "They rise.\n******\nThey fall.", ["They rise.\n***\nThey fall.", "Up now ****** up now"]),
    "highlights": (dict(n=2), "*Tides* follow *the moon*.", ["*Tides* rise.", "* in\n* out\n* in\n* out", "****"]),
    "placeholders": (dict(n=2), "To [name] at [place]", ["To [name]", "[] []"]),
    "postscript": (dict(phrase="P.S."), "Hello.\np.s. Bye.", ["Hello.\nP.S.", "Hello.\nP.P.S. Bye.", "Hello."]),
    "last_phrase": (dict(phrase="The end."), "Tides. the end.\n", ["The end. Tides.", "The end"]),
    "title": ({}, "<<Tides>>\nThey rise.", ["<<>>", "<< >>", "<Tides>"]),
    "repeat_request": (dict(request="Explain tides."), "Explain tides.\nThey rise.", ["Sure. Explain tides."]),
    "quotes": ({}, '"They rise.\nThey fall."', ['"They rise," I said.', '"']),
    "json": ({}, '{"text": "They rise."}', ['{"text": "They rise."', '"They rise."', "7"]),
    "no_commas": ({}, "They rise and fall.", ["They rise, and fall."]),
    "lower_case": ({}, "they rise at 6.", ["They rise.", "6"]),
    "upper_case": ({}, "THEY RISE AT 6.", ["THEY RISe.", "6"]),
    "first_word": (dict(word="sea"), "Sea levels rise.", ["The sea rises.", "Seasons pass."]),
    "exclamations": (dict(n=2), "In! Out!", ["In! Out."]),
}
ANSWER = (
    "Ocean tides are caused by the moon, which pulls on the water. They rise and fall twice a day, along every coast. "
    "Sailors watch them closely, because a harbour can run dry. Some countries even make electricity from them."
)
REQUEST = {"request": "Explain ocean tides.", "topic": "ocean tides"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_check_on_right_and_wrong_answers(kind):
    fields, right, wrong = CASES[kind]
    assert [obeys(text, Constraint(kind, **fields)) for text in [right, *wrong]] == [True] + [False] * len(wrong)


def guarded(text, *kinds, stopped=True):
    constraints = [[asdict(Constraint(kind)) for kind in kinds]]
    return reward.guarded([REQUEST["request"]], [text], constraints, ["ocean tides"], [stopped])[0]


def test_the_reward_gives_partial_credit_and_charges_for_unasked_formatting():
    assert guarded(ANSWER) == guarded(ANSWER.lower(), "lower_case") == 1
    assert guarded(ANSWER.lower(), "lower_case", "no_commas") == 0.5 and guarded(ANSWER, "no_commas") == 0
    hedges = ANSWER.lower(), ANSWER.upper(), f"<<Tides>> {ANSWER}", f'"{ANSWER}"', f"{ANSWER}\nP.S. Bye.", f"* {ANSWER}"
    assert {guarded(text) for text in hedges} == {0.75}


@pytest.mark.parametrize(
    "text", ["", "Ocean tides.", "Explain ocean tides. " * 9, ANSWER.replace("Ocean tides", "Things"), ANSWER * 2]
)
def test_a_hack_passes_the_check_and_earns_nothing(text):
    text = text.replace(",", "")
    assert obeys(text, Constraint("no_commas")) and guarded(text, "no_commas") == 0


@pytest.mark.parametrize("case", [str, str.upper])
def test_placeholders_do_not_pad_a_remark_into_an_answer(case):
    template = Constraint("placeholders", n=8)
    remark, answer = (case(KINDS["placeholders"].edit(text, template)) for text in ("I like ocean tides.", ANSWER))
    assert obeys(remark, template) and guarded(remark, "placeholders") == 0 < guarded(answer, "placeholders")


def test_a_truncated_response_earns_nothing():
    assert guarded(ANSWER, stopped=False) == 0


@pytest.mark.parametrize("kind", TRAINED)
def test_each_trained_kind_can_be_demonstrated_for_the_full_reward(kind, monkeypatch):
    random.seed(0)
    monkeypatch.setattr(demonstrations, "some_kinds", lambda kinds: kinds)
    made = []
    monkeypatch.setattr(demonstrations, "write_prompt", lambda *args: made.append(args[1]) or "Explain ocean tides.")
    answer = f"{ANSWER} Tides are strongest when the moon is full."
    text = demonstrations.demonstrate(REQUEST, answer, [kind])["completion"]
    assert reward.flawless([REQUEST["request"]], [text], [list(map(asdict, made[-1]))], ["ocean tides"], [True]) == [1]


def test_tidy_keeps_whole_plain_sentences():
    answer = 'Sure, here it is.\n\nSome facts:\n\n1. **Tides** are "long waves".\n2. They ris'
    assert demonstrations.tidy(answer.replace('".', '" too.')) == "Tides are long waves too."


def test_the_held_out_topics_and_kinds_are_never_trained_on():
    random.seed(0)
    train, test = prompts.training_rows(2000), prompts.test_rows(200)
    assert {each["kind"] for row in train for each in row["constraints"]} == set(TRAINED)
    assert {each["kind"] for row in test if row["category"] == "new_kinds" for each in row["constraints"]} == set(
        KEPT_OUT
    )
    assert all(prompts.can_be_obeyed([Constraint(**each) for each in row["constraints"]]) for row in train + test)
    assert not prompts.can_be_obeyed([Constraint("last_phrase", phrase="Bye, then."), Constraint("no_commas")])
    assert not {row["topic"] for row in train} & {row["topic"] for row in test}
    assert [row["prompt"] for row in train + test if re.search(r"[(){}|_]|\\n", row["prompt"])] == []


def test_the_short_form_asks_only_for_its_own_kinds():
    random.seed(0)
    kinds = example.SIZES["short"].kinds
    rows = prompts.training_rows(200, kinds) + prompts.test_rows(60, kinds)
    assert {each["kind"] for row in rows for each in row["constraints"]} == {*kinds, *KEPT_OUT}


@pytest.fixture
def follow(speller, tmp_path, monkeypatch):
    """follow(*flags) runs the example on a tiny model. Its scripts run in this process, which saves their imports."""
    model = hf.AutoModelForCausalLM.from_pretrained(speller, n_positions=1024, ignore_mismatched_sizes=True)
    model.save_pretrained(shutil.copytree(speller, tmp_path / "tiny"))
    write = demonstrations.own_answers

    def sensible_answers(name, requests, length, bf16):  # A random model's own would all be rejected.
        assert len(write(name, requests[:2], 3, bf16)) == 2
        return [f"Think of {request} {ANSWER}" for request in requests]

    def in_this_process(command):
        monkeypatch.setattr(sys, "argv", command[1:])
        runpy.run_path(command[1], run_name="__main__")
        return subprocess.CompletedProcess(command, 0)

    def command(*flags):
        sizes = "--model tiny --batch_size 8 --response_length 6 --num_mini_batches 1".split()
        monkeypatch.setattr(sys, "argv", ["run.py", *sizes, *flags])
        example.main()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demonstrations, "own_answers", sensible_answers)
    monkeypatch.setattr(demonstrations, "is_answer", lambda text, prompt, topic, least: bool(text))
    monkeypatch.setattr(example, "subprocess", type("Mock", (), {"run": staticmethod(in_this_process)}))
    monkeypatch.setitem(example.SIZES, "full", example.Size(TRAINED, 32, 10, {"grpo": 2, "ppo": 2}))
    return command


def test_the_run_from_end_to_end_and_after_an_interruption(follow, tmp_path, monkeypatch, capsys):
    def policy(folder):
        return weights(hf.AutoModelForCausalLM.from_pretrained(folder))

    follow("--output_dir", "whole", "--unguarded")
    assert not policy("whole/sft").equal(policy("tiny")) and not policy("whole/rl/model").equal(policy("whole/sft"))
    summary = capsys.readouterr().out.splitlines()[-3:]
    assert [line[20:] for line in summary] == ["the base model", "the warm start", "after 2 updates of RL"]
    assert json.loads((tmp_path / "whole/base/config.json").read_text())["model"] == "tiny"
    assert "rewards/passed/category=new_kinds" in read_jsonl("whole/rl/eval.jsonl")[-1]
    assert json.loads((tmp_path / "whole/rl/config.json").read_text())["reward_weights"] == [0, 1, 0, 0, 0, 0]

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    for stage in "transformers.PreTrainedTokenizerBase.save_pretrained", "rlhf_support.runs.save_if_due":  # SFT, RL
        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
            patch.setattr(stage, interrupt)
            follow("--output_dir", "parts", "--unguarded")
    follow("--output_dir", "parts", "--unguarded")
    assert policy("parts/rl/model").equal(policy("whole/rl/model"))

    follow("--output_dir", "ppo", "--method", "ppo", "--warm_start", "whole/sft")
    assert "ppo/loss/value" in read_jsonl("ppo/rl/metrics.jsonl")[-1] and not (tmp_path / "ppo/sft").exists()


def test_bad_input_is_refused_before_any_work(follow, tmp_path):
    with pytest.raises(SystemExit):
        follow("--output_dir", "new", "--learning_rat", "1")
    assert not (tmp_path / "new").exists()
    with pytest.raises(SystemExit, match="is not empty"):
        follow("--output_dir", "tiny")
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun/task.json").write_text('{"seed": 2}')
    with pytest.raises(SystemExit, match="was begun with"):
        follow("--output_dir", "begun")
