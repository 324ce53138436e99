"""The tokens and the text that end a turn."""

import transformers as hf
from conftest import TEMPLATE
from helpers import EOS, small, start, toy_reward
from test_chats import CHATS
from test_episodes import SHORT_TURNS, begin, writing


def test_a_stop_text_is_found_however_it_is_spelled_and_only_in_the_policys_words(script, tmp_path, monkeypatch):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = ["<eos>", "▁", "\n", "<", "/", "call", ">", "</", ">!", "4", "▁a"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1, eos_token_id=0))
    cfg = small(script, "", **SHORT_TURNS, stop_text="</call>", max_turns=2)
    run = script.setup(cfg, [toy_reward], ["a"], model, tokenizer, lambda turn: ["4</call"] * len(turn))
    writing(script, monkeypatch, 3, 4, 5, 6, *[1] * 3, 6, 7, 5, 8)
    rollout = script.sample(run, run.train_set, 1)
    # The reply gains no space, and the ">" after it completes nothing.
    assert tokenizer.decode(rollout.response_ids[0, : rollout.lengths]) == "</call>4</call></call>!"
    assert rollout.response_ids[0, :4].tolist() == [3, 4, 5, 6] and rollout.stopped and rollout.turns == 2


def test_a_stop_text_needs_no_environment(script, tiny, monkeypatch):
    run = begin(script, tiny(), None, stop_token="none", stop_text="w7 w8")
    writing(script, monkeypatch, 8, 7, 7, 8)
    rollout = script.sample(run, run.train_set[:1], 1)
    assert (rollout.sampled, rollout.lengths, rollout.stopped) == (4, 4, True)


def test_an_undeclared_end_of_turn_is_a_stop(script, templated):
    folder = templated(TEMPLATE.replace("<eos>", "w31"), special=["w31"])
    assert start(script, folder, dataset=CHATS, stop_token="eos").stop_ids.tolist() == [EOS, 31]
    assert start(script, folder, stop_token="eos").stop_ids.tolist() == [EOS]
