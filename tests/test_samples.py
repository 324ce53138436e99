"""What samples.jsonl holds for a viewer."""

import pytest
import transformers as hf
from helpers import EOS, PROMPTS, ROOT, given, prepare, read_jsonl, small, start, toy_reward
from test_episodes import begin, writing

import ppo
from rlhf_support.runs.samples import sample_rows, token_texts


def test_every_row_has_its_rewards_and_a_few_have_their_tokens(script, tiny):
    def unsure(completion_ids):
        return [None if ids[0] % 2 else ids[0] for ids in completion_ids]

    run = start(script, tiny(), [toy_reward, unsure], batch_size=16)
    script.one_update(run, 1)
    rollout, _ = script.one_update(run, 2)
    rows = sample_rows(run, rollout, 2)
    for row, ids in ((row, row["response_ids"][: row["length"]]) for row in rows):
        assert row["rewards"]["toy_reward"] == pytest.approx(toy_reward([ids])[0], abs=1e-6)
        assert row["stopped"] == (ids[-1] in run.stop_ids and len(ids) > run.cfg.stop_after)
    with_tokens = [i for i, row in enumerate(rows) if "tokens" in row]
    assert {0, 1, int(rollout.scores.argmax()), int(rollout.scores.argmin())} == set(with_tokens)
    kl = (rollout.logprobs - script.logprobs_under(run, run.reference, rollout)) * rollout.mask
    for i in with_tokens:
        tokens, count = rows[i]["tokens"], len(rows[i]["response_ids"])
        assert "".join(tokens["text"]).split() == run.tokenizer.convert_ids_to_tokens(rows[i]["response_ids"])
        assert tokens["kl"] == pytest.approx(kl[i, :count].tolist(), rel=1e-3, abs=1e-5) and any(tokens["kl"])
        assert tokens["advantage"][0] == pytest.approx(rollout.advantages[i].flatten()[0].item(), rel=1e-3)
        assert ("value" in tokens) == (script is ppo) and {len(column) for column in tokens.values()} == {count}


@pytest.mark.parametrize("train_past_stop", [True, False])
def test_tokens_after_the_stop_say_whether_they_are_trained(tiny, monkeypatch, train_past_stop):
    run = start(ppo, tiny(), stop_token="eos", response_length=4, train_past_stop=train_past_stop)
    writing(ppo, monkeypatch, 7, EOS, 8, 9)
    row = sample_rows(run, ppo.one_update(run, 1)[0], 1)[0]
    assert row["length"] == 2 and row["tokens"]["trained"] == [1, 1, train_past_stop, train_past_stop]


def test_an_episode_is_stored_as_a_conversation(script, tiny, monkeypatch):
    run = begin(script, tiny(), lambda turn: [{1: "w20", 2: "", 3: None}[n] for n in turn])
    writing(script, monkeypatch, 7, EOS, 9, 8, EOS, EOS)
    row = sample_rows(run, script.one_update(run, 1)[0], 1)[0]
    said = [(part["by"], part["text"]) for part in row["conversation"]]
    assert said == [("policy", "w7 <eos>"), ("environment", "w20"), ("policy", "w8 <eos>"), ("policy", "<eos>")]


def test_a_character_of_several_tokens_stays_whole():
    tokenizer, text = hf.AutoTokenizer.from_pretrained(ROOT / "tests/released/model"), " שלום 🙂\n\n ok"
    ids = tokenizer.encode(text)
    texts = token_texts(tokenizer, tokenizer.encode("a"), ids)
    assert "".join(texts) == text and len(texts) == len(ids) > len(text)


def test_the_last_line_says_how_to_view_the_run(script, tiny, tmp_path, capsys):
    script.train(small(script, tiny(), output_dir=str(tmp_path / "a run")), [toy_reward], PROMPTS)
    last = capsys.readouterr().out.splitlines()[-1]
    assert "view" in last and f"'{tmp_path}/a run' --output" in last and read_jsonl(tmp_path / "a run/samples.jsonl")


def test_a_row_says_where_it_stands_and_what_was_trained_after_its_stop(script, tiny):
    run = start(script, tiny(), stop_token="eos", generate_past_stop=True)
    responses = [[7, 0, 8, 9]] * 4 + [[7, 8, 0, 9], [0, 7, 7, 7]] * 2
    rollout = prepare(script, run, given(script, run, [[6]] * 8, responses))
    row = sample_rows(run, rollout, 1)[4]
    assert (row["row"], row["length"], row["after_stop"]) == (4, 3, "w9")
    if script.__name__ == "ppo":
        assert row["trained_to"] == 4
    else:
        assert (row["trained_to"], row["group"], row["advantage"]) == (3, 1, rollout.advantages[4].item())
