"""Turning rows of preference data into comparisons, in the form that a reward model reads."""

import json
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from rlhf_support.console import require, say
from rlhf_support.data.formats import column_name, read_rows
from rlhf_support.data.prompt_ids import most_characters, pick_held_out
from rlhf_support.data.templates import (
    REASONING,
    apply_template,
    encode,
    holds_template,
    read_tools,
    render,
    template_markers,
)
from rlhf_support.rollouts import as_chat, chat_text, is_chat


@dataclass
class Comparison:
    """A prompt, K responses to it, and which of them was chosen. All are token ids."""

    prompt: list[int]
    responses: list[list[int]]
    best: int


OPENAI_PAD_ID = 50259  # [G2] outside GPT-2's vocabulary
RESPONSE_COLUMNS = ("chosen", "rejected", "responses", "best")


def read_comparisons(cfg: Any, tokenizer: Any, source: Any) -> tuple[list[Comparison], set[str]]:
    """Read rows of any kind. Also return the forms of their prompts, "text" or "chat"; OpenAI's ids have none."""
    markers = template_markers(tokenizer)
    rows = []
    forms = set()
    num_skipped = 0
    table = []
    for where, given in read_rows(cfg, source, ["chosen", "responses"]):
        table.append((where, {column_name(k): v for k, v in given.items()} if isinstance(given, dict) else {}))
    has_prompts = any(row.get(column_name(cfg.prompt_column)) for _, row in table)
    for where, row in table:
        if "sample0" in row and "query" in row:
            prompt_ids, *responses = openai_ids(tokenizer, where, row)
            best = row.get("best")
        else:
            candidates, best = responses_and_best(where, row)
            prompt, texts = split_off_prompt(find_prompt(cfg, where, row, candidates, has_prompts), candidates)
            if texts is None:
                num_skipped += 1
                continue
            prompt_ids, responses = encode_comparison(cfg, tokenizer, where, prompt, texts, row.get("tools"))
            forms.add("chat" if is_chat(prompt) or holds_template(markers, prompt) else "text")
        fits = len(responses) > 1 and str(best) in map(str, range(len(responses)))
        require(fits, f"{where}: best is {best!r} of {len(responses)} responses. Give 2 or more, and count from 0.")
        rows.append(Comparison(prompt_ids, responses, int(str(best))))
    if num_skipped:
        say(f"{num_skipped} comparisons were skipped, because their conversations part before the last turn.")
    require(rows, f"{cfg.dataset or 'The data set'} has no rows to use. Give at least one comparison.")
    used = rf"{re.escape(column_name(cfg.prompt_column))}|{'|'.join(RESPONSE_COLUMNS)}|tools|query|sample\d+"
    unused = [name for name in dict.fromkeys(name for _, row in table for name in row) if not re.fullmatch(used, name)]
    if unused:
        say(f"The columns {unused} are not used.")
    return rows, forms


def openai_ids(tokenizer: Any, where: str, row: dict) -> list[list[int]]:
    """Return the query and the samples of one of OpenAI's label records, without their padding."""
    lists = [row["query"]] + [row[f"sample{i}"] for i in range(len(row)) if f"sample{i}" in row]
    fault = f"{where}: these are not lists of this model's token ids. OpenAI's labels need GPT-2."
    require(all(isinstance(ids, list) for ids in lists), fault)
    lists = [[i for i in ids if i != OPENAI_PAD_ID] for ids in lists]
    require(all(isinstance(i, int) and 0 <= i < len(tokenizer) for ids in lists for i in ids), fault)
    return lists


def responses_and_best(where: str, row: dict) -> tuple[list, Any]:
    """Return a row's responses, as text or as messages, and which of them was chosen."""
    best: Any
    if "chosen" in row and "rejected" in row:
        responses = [row["chosen"], row["rejected"]]
        best = 0
    else:
        kinds = "prompt, chosen and rejected; or prompt, responses (a list) and best; or query, sample0... and best"
        require(isinstance(row.get("responses"), list), f"{where}: found {list(row)}. Give {kinds}.")
        responses = row["responses"]
        best = row.get("best")
    require(not row.get("system"), f"{where}: the column `system` would be lost. Put it into the prompt.")
    for key in "tool_calls", *REASONING:
        has_key = any(is_chat(response) and response[-1].get(key) for response in responses)
        require(not has_key, f"{where}: a response has `{key}`, which would be lost. Write that in its text.")
    return responses, best


def find_prompt(cfg: Any, where: str, row: dict, responses: list, others_have_one: bool = False) -> Any:
    """Return a row's prompt, or None if its responses hold it. Refuse a row whose prompt we may have overlooked."""
    name = column_name(cfg.prompt_column)
    are_plain = all(isinstance(text, str) and HH_TURN not in text for text in responses)
    if row.get(name) or not are_plain or not name:
        return row.get(name) or None
    # The words that these responses begin with will be taken as the prompt. They could share a few by chance.
    suspects = []
    for key, value in row.items():
        is_sentence = isinstance(value, str) and len(value.split()) > 1
        is_usual = key in ("prompt", "instruction", "input", "question", "query", "context", "problem")
        if key not in RESPONSE_COLUMNS and (is_sentence or is_chat(value) or is_usual):
            suspects.append(key)
    remedy = "Name its column with --prompt_column, or give '' if the responses begin with it."
    require(name == "prompt" and not suspects, f"{where}: no prompt in {name!r}. The columns are {list(row)}. {remedy}")
    require(not others_have_one, f"{where}: the prompt is None, but other rows have a {name!r}. Give this row one.")
    return None


HH_TURN = "\n\nAssistant:"  # In a transcript of hh-rlhf, the prompt ends with the last of these.


def split_off_prompt(prompt: Any, texts: list) -> tuple[Any, Any]:
    """Return the prompt and the responses, which may repeat it. The responses are None if they part too early."""
    if texts and all(map(is_chat, texts)):
        return split_chats(prompt, texts)
    if prompt or not texts or not all(isinstance(text, str) for text in texts):
        return prompt, texts
    if all(HH_TURN in text for text in texts):
        shared, *others = {text.rpartition(HH_TURN)[0] + HH_TURN for text in texts}
        if others:
            return shared, None
    else:  # The prompt is the whole words that all of them begin with.
        shared = re.sub(r"\s*\S*\Z", "", os.path.commonprefix(texts))
    return shared or None, [text[len(shared) :] for text in texts]


def split_chats(prompt: Any, chats: list[list[dict]]) -> tuple[Any, Any]:
    """The last message of each chat is its response. Any before it belong to the prompt."""
    earlier = chats[0][:-1]
    if any(chat[:-1] != earlier for chat in chats):
        return prompt, None
    if earlier:
        follows_prompt = is_chat(prompt) and earlier[: len(prompt)] != prompt
        prompt = prompt + earlier if follows_prompt else earlier
    return as_chat(prompt), [chat[-1]["content"] for chat in chats]


def encode_comparison(
    cfg: Any, tokenizer: Any, where: str, prompt: Any, texts: list, tools: Any = None
) -> tuple[list[int], list]:
    """Encode a prompt and its responses as a policy with this tokenizer would have written them."""
    usable = is_chat(prompt) or isinstance(prompt, str) and prompt.strip()
    require(usable, f"{where}: the prompt is {prompt!r:.80}. Give text or chat messages, or set --prompt_column.")
    require(tokenizer.eos_token or not cfg.append_eos, f"{cfg.model} has no EOS token. Set --append_eos false.")
    responses = []
    for text in texts:
        if isinstance(text, (int, float)) and not math.isnan(text):  # 42 or true may stand unquoted.
            text = json.dumps(text)
        require(isinstance(text, str), f"{where}: a response is missing. Each must be text or messages.")
        # [N+3] GPT-2's tokens carry their space with them: a policy writes " great", which is not "great".
        if cfg.leading_space and isinstance(prompt, str):
            text = with_leading_space(tokenizer, prompt, text)
        ids = encode_response(tokenizer, prompt, text[-most_characters(cfg.max_length) :])
        # [N+3, N+12] A policy's response ends with EOS and is scored there, so that is where to train the score.
        responses.append(end_with_one_eos(tokenizer, ids) if cfg.append_eos else ids)
    tools = read_tools(tools)
    has_calls = any(message.get("tool_calls") for message in as_chat(prompt))
    writes_tools = is_chat(prompt) and tokenizer.chat_template
    remedy = "Give chats and a model with a chat template, or write them in the text."
    require(writes_tools or not (tools or has_calls), f"{where}: `tools` or `tool_calls` would be lost. {remedy}")
    return encode_prompt(tokenizer, prompt, cfg.max_length, tools), responses


def encode_prompt(tokenizer: Any, prompt: Any, max_length: int, tools: Any = None) -> list[int]:
    """Encode a prompt for a model of rewards.py, in training and in use. A very long one keeps its end."""
    if isinstance(prompt, str):
        text = prompt
        add_special_tokens = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    elif tokenizer.chat_template:
        text = apply_template(tokenizer, prompt, tools=tools, add_generation_prompt=True)
        add_special_tokens = False
    else:
        text = chat_text(prompt) + "\n\n"
        add_special_tokens = True
    return tokenizer.encode(text[-most_characters(max_length) :], add_special_tokens=add_special_tokens, verbose=False)


def with_leading_space(tokenizer: Any, prompt: str, response: str) -> str:
    """Put a space between a prompt and its response, unless there is one."""
    if prompt[-1:].isspace() or not response[:1].strip():
        return response
    return " " + response


def encode_response(tokenizer: Any, prompt: Any, response: str) -> list[int]:
    """Return the ids that a response has after its prompt. Alone, some tokenizers would put a space before it."""
    if tokenizer.eos_token and response.rstrip().endswith(tokenizer.eos_token):  # A template may add a line break.
        response = response.rstrip()
    if is_chat(prompt) and tokenizer.chat_template:
        prompt = render(tokenizer, prompt, add_generation_prompt=True)
    before = (prompt if isinstance(prompt, str) else "\n\n")[-100:]
    start = encode(tokenizer, before)
    whole = encode(tokenizer, before + response)
    if whole[: len(start)] == start and len(whole) > len(start):
        return whole[len(start) :]
    return encode(tokenizer, response)  # One token spans both, and no policy could have written that.


def end_with_one_eos(tokenizer: Any, ids: list[int]) -> list[int]:
    return ids if ids[-1:] == [tokenizer.eos_token_id] else [*ids, tokenizer.eos_token_id]


def split_by_prompt(rows: list[Comparison], size: int) -> tuple[list[Comparison], list[Comparison]]:
    """Hold some prompts out. One prompt's comparisons share responses, so a split by row would leak the answers."""
    held = set(pick_held_out([row.prompt for row in rows], size))
    return [row for row in rows if tuple(row.prompt) not in held], [row for row in rows if tuple(row.prompt) in held]
