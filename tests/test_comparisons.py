"""Preference data is read whole, or refused by name."""

import pytest
import transformers as hf
from helpers import EOS, read_pairs
from test_chats import CALL, W7, comparison_ids
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rewards

PAIR = {"prompt": "w6", "chosen": "w7 w8", "rejected": "w7 w9"}


def answer(**more):
    return [{"role": "assistant", "content": "w7"} | more]


def comparisons(tokenizer, *rows, **settings):
    return read_pairs(tokenizer, rows, **settings)[0]


@pytest.mark.parametrize(
    "row, named",
    [
        (PAIR | {"tools": [{"name": "w10"}]}, "`tools`"),
        (PAIR | {"chosen": answer(thinking="w8"), "rejected": answer(thinking="w9")}, "`thinking`"),
        (PAIR | {"chosen": answer(), "rejected": answer(reasoning_content="w9")}, "`reasoning_content`"),
        ({"chosen": "w7 w8", "rejected": "w7 w9"}, "other rows have one"),
    ],
)
def test_a_part_that_would_be_lost_is_refused(tiny, row, named):
    with pytest.raises(rewards.InputError, match=f"row 1: .*{named}"):
        comparisons(hf.AutoTokenizer.from_pretrained(tiny("llama")), row, PAIR)


def test_the_user_is_told_of_unused_columns(tiny, capsys):
    comparisons(hf.AutoTokenizer.from_pretrained(tiny()), PAIR | {"source": "w10", "score": None})
    assert "The columns ['source', 'score'] are not used" in capsys.readouterr().out


def like_llama():
    """A tokenizer that puts a space before any text, and has no space after a line break."""
    pieces = ["</s>", "▁", "\n", "▁Ready?", "▁Yes", "Yes", "▁No", "No"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("ending", ["", "</s>", "</s>\n"])
@pytest.mark.parametrize("prompt, token", [("Ready?\n", "Yes"), ("Ready?", "▁Yes")])
def test_a_response_has_the_ids_of_the_whole_text_and_one_eos(prompt, token, ending):
    tokenizer = like_llama()
    (row,) = comparisons(tokenizer, {"prompt": prompt, "chosen": "Yes" + ending, "rejected": "No"})
    assert tokenizer.convert_ids_to_tokens(row.responses[0]) == [token, "</s>"]


def test_a_comparison_that_holds_its_template_has_one_bos_and_one_eos(tiny):
    row = {"prompt": "<bos> user w7 <eos> assistant", "chosen": "w8 <eos>", "rejected": "w9"}
    assert comparison_ids(tiny("llama"), row) == ([1, 3, 7, EOS, 4], [8, EOS])


def test_a_preferred_tool_call_is_refused_by_name(tiny):
    with pytest.raises(rewards.InputError, match="`tool_calls`"):
        comparison_ids(tiny("llama"), {"prompt": W7, "chosen": [CALL | {"content": "w8"}], "rejected": [CALL]})


@pytest.mark.parametrize(
    "columns, settings",
    [
        ({"query": "w6"}, {}),
        ({"task": "w6 w7"}, {}),
        ({"prompt": ""}, {}),
        ({"ask": "w6"}, {"prompt_column": "aks"}),
    ],
)
def test_a_shared_first_word_is_no_prompt(tiny, columns, settings):
    row = columns | {"chosen": "w7 w8", "rejected": "w7 w9"}
    with pytest.raises(rewards.InputError, match="no prompt in .*--prompt_column"):
        comparison_ids(tiny(), row, **settings)
    assert comparison_ids(tiny(), row, prompt_column="") == ([7], [8, EOS])
