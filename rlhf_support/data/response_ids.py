"""Turning demonstrations and comparisons into token ids, as a policy with this tokenizer would have written them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from rlhf_support.console import InputError, require, say
from rlhf_support.data import layouts, templates
from rlhf_support.data.formats import column_name, read_rows
from rlhf_support.data.layouts import Entry, Skipped
from rlhf_support.data.prompt_ids import most_characters, pick_held_out
from rlhf_support.data.templates import TemplateError, apply_template, encode, render, write_chat
from rlhf_support.protocols import DataSettings, Tokenizer
from rlhf_support.rollouts import Message, Prompt, Row, as_chat, chat_text, is_chat

OPENAI_PAD_ID = 50259  # [G2] outside GPT-2's vocabulary


@dataclass
class Comparison:
    """A prompt, K responses to it, and which of them was chosen. All are token ids. A demonstration has K = 1."""

    prompt: list[int]
    responses: list[list[int]]
    best: int
    where: str = field(default="", compare=False)  # its file and line


def read_table(cfg: DataSettings, source: object, wanted: list[str], skipped: Skipped) -> list[tuple[str, Row]]:
    """Return the rows, with plain names for their columns, less the ties that the labelling page saves."""
    table = []
    for where, given in read_rows(cfg, source, wanted):
        row = {column_name(str(key)): value for key, value in given.items()} if isinstance(given, dict) else {}
        tie = row.pop("tie", None)  # a verdict, or the two responses that tied
        says_no = layouts.VERDICTS.get(str(tie).lower()) is False  # A CSV file has "false" as text.
        if tie and not says_no:
            skipped.add(where, "it is a tie")
        else:
            table.append((where, row))
    return table


def name_unused(table: list[tuple[str, Row]], obeyed: list[str]) -> None:
    """Name the columns that are left, now that the prompts and responses have been taken out of the rows."""
    known = {"tools", "labeller", *obeyed, *layouts.SYSTEM, *layouts.ADDED_TEXT}
    unused = [name for name in dict.fromkeys(name for _, row in table for name in row) if name not in known]
    if unused:
        say(f"The columns {unused} are not used.")


def read_demonstrations(
    cfg: DataSettings, tokenizer: Tokenizer, source: object, max_length: int, skipped: Skipped
) -> list[tuple[Entry, Comparison]]:
    """Return each answer that is to be imitated, as it was read and as ids."""
    table = read_table(cfg, source, [*layouts.PROMPTS, "chosen"], skipped)
    encoder = Encoder(cfg, tokenizer, max_length)
    rows = []
    for where, row in table:
        entries = layouts.demonstration_entries(cfg, where, row)
        if not layouts.is_wanted(where, row, ["label", "weight"]):
            skipped.add(where, "its `label` or `weight` marks it as bad")
            continue
        if not entries:
            skipped.add(where, "it has no answer to a prompt")
        for entry in entries:
            (answer,) = entry.responses
            if not layouts.is_wanted(where, answer, ["weight", "loss"]):
                skipped.add(where, "the turn's `weight` or `loss` is 0")
            elif not entry.prompt or not (answer.get("content") or answer.get("tool_calls")):
                skipped.add(where, "the prompt or the answer is empty")
            else:
                remedy = "Give text, or a chat model."
                has_template = tokenizer.chat_template or not is_chat(entry.prompt)
                require(has_template, f"{where} is a chat, and {tokenizer.name_or_path} has no chat template. {remedy}")
                try:
                    rows.append((entry, encoder.encode(entry)))
                except TemplateError as error:  # Many refuse a chat in which the assistant speaks first, or twice.
                    skipped.add(where, f"the chat template {error.kind}")
    name_unused(table, ["label", "weight"])
    return rows


def read_comparisons(
    cfg: DataSettings, tokenizer: Tokenizer, source: object, max_length: int, skipped: Skipped
) -> tuple[list[Comparison], Row]:
    """Read comparisons of any kind. Also return notes for a reward model's config, on the form of what it will read."""
    table = read_table(cfg, source, ["chosen", "responses"], skipped)
    has_prompts = any(row.get(column_name(cfg.prompt_column)) for _, row in table)
    # Beside a pair, a `label` may be a topic or a category. It is obeyed only if it holds verdicts.
    labels = {str(row.get("label")).lower() for _, row in table}
    marks = ["weight", "label"] if labels <= {*layouts.VERDICTS, *layouts.NO_VERDICT} else ["weight"]
    encoder = Encoder(cfg, tokenizer, max_length)
    rows = []
    for where, row in table:
        if not layouts.is_wanted(where, row, marks):
            skipped.add(where, "its `label` or `weight` marks it as bad")
            row.clear()
        elif "sample0" in row and "query" in row:
            prompt, *responses = openai_ids(tokenizer, where, row)
            rows.append(
                Comparison(prompt, responses, layouts.best_of(where, row.pop("best", None), len(responses)), where)
            )
        elif entry := layouts.comparison_entry(cfg, where, row, has_prompts):
            try:
                rows.append(encoder.encode(entry))
            except TemplateError as error:
                raise InputError(f"{where}: {error}") from error
        else:
            skipped.add(where, "the conversations part before the last turn")
    name_unused(table, marks)
    notes: Row = {"score_prompts": " and ".join(sorted(encoder.forms)) or "text"}
    notes["score_at_eos"] = bool(encoder.forms) and cfg.append_eos  # OpenAI's ids come with no EOS.
    if "chat" in encoder.forms:
        notes["score_end_id"] = encoder.end_of_turn
    return rows, notes


def openai_ids(tokenizer: Tokenizer, where: str, row: Row) -> list[list[int]]:
    """Return the query and the samples of one of OpenAI's label records, without their padding."""
    lists = [row.pop("query")] + [row.pop(f"sample{i}") for i in range(len(row)) if f"sample{i}" in row]
    fault = f"{where}: these are not lists of this model's token ids. OpenAI's labels need GPT-2."
    require(all(isinstance(ids, list) for ids in lists), fault)
    lists = [[i for i in ids if i != OPENAI_PAD_ID] for ids in lists]
    require(all(isinstance(i, int) and 0 <= i < len(tokenizer) for ids in lists for i in ids), fault)
    return lists


class Encoder:
    """Encodes prompts with their responses, and notes in `forms` whether they were "text" or "chat"."""

    def __init__(self, cfg: DataSettings, tokenizer: Tokenizer, max_length: int) -> None:
        remedy = "Give another model, or rewards.py's --append_eos false."
        require(tokenizer.eos_token or not cfg.append_eos, f"{tokenizer.name_or_path} has no EOS token. {remedy}")
        self.cfg = cfg
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.markers = templates.Markers(tokenizer)
        self.end_of_turn = (templates.end_of_turn(tokenizer) or [tokenizer.eos_token_id])[0]
        self.forms: set[str] = set()

    def encode(self, entry: Entry) -> Comparison:
        cfg, tokenizer, prompt = self.cfg, self.tokenizer, entry.prompt
        if isinstance(prompt, str):
            as_messages = not entry.is_opening and templates.wants_template(cfg, tokenizer, self.markers, prompt)
            prompt = (layouts.conversation if as_messages else layouts.plain_text)(prompt, entry.columns)
        has_template = is_chat(prompt) or self.markers.are_in(str(prompt))
        self.forms.add("chat" if has_template else "text")

        if is_chat(prompt) and (tokenizer.chat_template or cfg.chat_template):
            ending = {"add_generation_prompt": not entry.has_prefill, "continue_final_message": entry.has_prefill}
            before: Prompt = write_chat(cfg, tokenizer, prompt, entry.columns, 0, **ending)
            prompt_ids = encode(tokenizer, str(before)[-most_characters(self.max_length) :])
            texts = [turn_text(cfg, tokenizer, prompt, answer, entry, str(before)) for answer in entry.responses]
        else:
            has_calls = any(message.get("tool_calls") for message in as_chat(prompt))
            fault = (
                f"{entry.where}: `tools` or `tool_calls` would be lost. Give chats and a model with a chat template."
            )
            require(not has_calls and not templates.read_tools(entry.columns.get("tools")), fault)
            before = prompt
            prompt_ids = encode_prompt(tokenizer, prompt, self.max_length)
            texts = [only_words(entry, answer) for answer in entry.responses]
            # [N+3] GPT-2's tokens carry their space with them: a policy writes " great", which is not "great".
            if cfg.leading_space and isinstance(prompt, str):
                texts = [with_leading_space(prompt, text) for text in texts]

        # [N+3, N+12] A policy ends its response with EOS, or with the token that ends its turn. So we train it to
        # write that token, and train a reward model to give its score there.
        end = self.end_of_turn if has_template else tokenizer.eos_token_id
        responses = [encode_response(tokenizer, before, text[-most_characters(self.max_length) :]) for text in texts]
        if cfg.append_eos:
            responses = [ending_once(ids, end) for ids in responses]
        return Comparison(prompt_ids, responses, entry.best, entry.where)


def turn_text(cfg: DataSettings, tokenizer: Tokenizer, chat: list, answer: Message, entry: Entry, before: str) -> str:
    """Return what the template writes for an answer after the prompt `before`, up to the token that ends the turn."""
    if isinstance(entry.prompt, str) and entry.prompt.endswith(layouts.HH_TURN):
        answer = answer | {"content": answer["content"].strip()}  # The space was the transcript's.
    with suppress(TemplateError):
        ending = {"add_generation_prompt": False, "continue_final_message": False}
        whole = write_chat(cfg, tokenizer, [*chat, answer], entry.columns, 0, **ending)
        turn = whole.removeprefix(before)
        if turn != whole and not entry.has_prefill and (answer.get("content") or "").strip() in turn:
            for end in tokenizer.convert_ids_to_tokens(templates.end_of_turn(tokenizer)):
                turn = turn.rpartition(end)[0] if end in turn else turn
            return turn
    # Some templates write a finished turn otherwise than one that is about to be sampled, which may open a thought.
    # We keep the prompt that sampling will see.
    text = only_words(entry, answer)
    return re.sub(r"^\s*<think>\n?", "", text) if before.rstrip().endswith("<think>") else text


def only_words(entry: Entry, answer: Message) -> str:
    for key in "tool_calls", *templates.REASONING:
        require(
            not answer.get(key), f"{entry.where}: a response has `{key}`, which would be lost. Write it in its text."
        )
    return answer["content"]


def ending_once(ids: list[int], end: int) -> list[int]:
    return ids if ids[-1:] == [end] else [*ids, end]


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, max_length: int, tools: list | None = None) -> list[int]:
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


def with_leading_space(prompt: str, response: str) -> str:
    """Put a space between a prompt and its response, unless there is one."""
    if prompt[-1:].isspace() or not response[:1].strip():
        return response
    return " " + response


def encode_response(tokenizer: Tokenizer, prompt: Prompt, response: str) -> list[int]:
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


def split_by_prompt(rows: list[Comparison], size: int) -> tuple[list[Comparison], list[Comparison]]:
    """Hold some prompts out. One prompt's comparisons share responses, so a split by row would leak the answers."""
    held = set(pick_held_out([row.prompt for row in rows], size))
    return [row for row in rows if tuple(row.prompt) not in held], [row for row in rows if tuple(row.prompt) in held]
