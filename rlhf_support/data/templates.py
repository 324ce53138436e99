"""Writing messages in a model's chat template, and telling whether a text holds one already."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from rlhf_support.console import InputError, require
from rlhf_support.protocols import AnyRun, DataSettings, Tokenizer
from rlhf_support.rollouts import Example, Message, Row, as_chat, went_as_chat


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of a text, with no special tokens added."""
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {i: str(token) for i, token in tokenizer.added_tokens_decoder.items() if token.special}


def has_chats(run: AnyRun, examples: Sequence[Example] = ()) -> bool:
    """Say whether the policy reads any of these prompts, or of the training prompts, in its chat template."""
    return any(went_as_chat(example) or example.preformatted for example in examples or run.train_set)


def write_chat(
    cfg: DataSettings, tokenizer: Tokenizer, messages: list[Message], columns: Row, num_replies: int = 0, **ending: bool
) -> str:
    """Return a chat as the policy reads it, up to its next words. Unless `ending` says otherwise, a prefill goes on."""
    remedy = "Use plain prompts or an instruct model."
    require(tokenizer.chat_template, f"{tokenizer.name_or_path} has no chat template. {remedy}")
    begun = cfg.chat_template_kwargs.get("continue_final_message", messages[-1]["role"] == "assistant")
    kwargs = {"add_generation_prompt": not begun, "continue_final_message": begun} | cfg.chat_template_kwargs | ending
    kwargs["tools"] = read_tools(columns.get("tools")) or kwargs.get("tools")
    template = tokenizer.get_chat_template(kwargs.pop("chat_template", None), kwargs["tools"])
    kwargs["chat_template"] = with_fixed_date(cfg, template)
    return apply_template(tokenizer, messages, num_replies, **kwargs)


def with_fixed_date(cfg: DataSettings, template: str) -> str:
    """Some templates write the date. It is fixed for the run, so that the prompts are the same on another day."""

    def the_date(call: re.Match) -> str:
        return repr(date.fromisoformat(cfg.chat_template_date).strftime(call["format"]))

    return re.sub(r"""strftime_now\( *(['"])(?P<format>.*?)\1 *\)""", the_date, template)


def read_tools(tools: object) -> list[dict] | None:
    """Return the tools in a row's `tools` column."""
    with suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools  # Many data sets store them as JSON text.
    if not tools:
        return None
    if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        return tools
    raise InputError(f"The column `tools` holds {tools!r:.80}. Give a list of JSON schemas, or rename the column.")


class TemplateError(InputError):
    """A chat template refuses some messages, or leaves a part of them out."""

    def __init__(self, fault: str, kind: str) -> None:
        super().__init__(f"{fault}. Change the messages, or the model.")
        self.fault = fault
        self.kind = kind  # the fault without its details, for counting the rows that share it


def render(tokenizer: Tokenizer, messages: list[dict], **kwargs: Any) -> str:
    # A template would print a missing content as "None", and take `tool_calls: null` for a call.
    filled = [{"content": ""} | {k: v for k, v in message.items() if v is not None} for message in messages]
    try:
        return tokenizer.apply_chat_template(filled, tokenize=False, **kwargs)
    except Exception as error:
        fault = f"The chat template of {tokenizer.name_or_path} refuses {messages!r:.200}"
        raise TemplateError(f"{fault}: {error!s:.200}", f"refuses it ({error!s:.200})") from error


def apply_template(tokenizer: Tokenizer, messages: list[dict], num_replies: int = 0, **kwargs: Any) -> str:
    """Return messages as text, with the chat template's markers. All that goes in must come out.

    The last `num_replies` messages are an environment's. They must come out after the turn that they answer.
    """
    text = render(tokenizer, messages, **kwargs)
    # Templates pass over what they do not know, without a word. They also trim and escape text, so we cannot look
    # for the text itself. We write the chat again with a tag in each of its parts, and look for the tags.
    parts: dict[str, tuple] = {}
    tagged = [with_tags(message, place, len(messages), parts) for place, message in enumerate(messages)]
    if kwargs.get("tools"):
        kwargs["tools"] = [with_tagged_name(tool, "the `tools`", -1, parts) for tool in kwargs["tools"]]
    written = render(tokenizer, tagged, **kwargs)
    answered = len(messages) - num_replies - 1
    after_answered = written.rpartition(f"TAG{answered}_")[2]
    for tag, (place, part) in parts.items():
        if tag not in (after_answered if place > answered else written):
            raise TemplateError(
                f"The chat template of {tokenizer.name_or_path} leaves out {part}", "drops a part of it"
            )
    return text


REASONING = ("thinking", "reasoning_content", "reasoning")  # where a message may hold its reasoning


def new_tag(part: str, place: int, parts: dict[str, tuple]) -> str:
    """Note a part of the message at `place`, and return the tag that stands for it."""
    tag = f"TAG{place}_{len(parts)}X"
    parts[tag] = (place, part)
    return tag


def with_tags(message: dict, place: int, count: int, parts: dict[str, tuple]) -> dict:
    """Return a message with a tag in its content, in each of its calls, and, if it is the last, in its reasoning."""
    message = dict(message)
    whose = f"the {message['role']!r} message {message.get('content') or ''!r:.60}"
    if message.get("content"):
        message["content"] += new_tag(whose, place, parts)
    if message.get("tool_calls"):
        part = f"the `tool_calls` of {whose}"
        message["tool_calls"] = [with_tagged_name(call, part, place, parts) for call in message["tool_calls"]]
    # Templates drop the reasoning of earlier turns on purpose. The last one's is being judged, or continued.
    if place == count - 1 and message["role"] == "assistant":
        thought, end, answer = (message.get("content") or "").partition("</think>")
        if end and thought.replace("<think>", "").strip():
            message["content"] = thought + new_tag(f"the reasoning of {whose}", place, parts) + end + answer
        for key in REASONING:
            if isinstance(message.get(key), str) and message[key]:
                message[key] += new_tag(f"the `{key}` of {whose}", place, parts)
    return message


def with_tagged_name(entry: Any, part: str, place: int, parts: dict[str, tuple]) -> Any:
    """Return a tool or a call with a tag in its name, which may stand under the key "function"."""
    if not isinstance(entry, dict):
        return entry
    if isinstance(entry.get("function"), dict):
        return entry | {"function": with_tagged_name(entry["function"], part, place, parts)}
    return entry | {"name": f"{entry.get('name', '')}{new_tag(part, place, parts)}"}


class Markers:
    """The signs that a chat template leaves in a text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special = list(special_tokens(tokenizer).values())
        self.hand_over = ""  # what the template writes between the user's words and the assistant's
        with suppress(InputError):  # There may be no template.
            text = render(tokenizer, as_chat("Hello"), add_generation_prompt=True)
            self.hand_over = text.rpartition("Hello")[2].strip()

    def are_in(self, text: str) -> bool:
        """Say whether the chat template has been applied to a text already."""
        return self.hand_over != "" and self.hand_over in text and any(token in text for token in self.special)


def wants_template(cfg: DataSettings, tokenizer: Tokenizer, markers: Markers, text: str) -> bool:
    """Say whether a plain prompt is to be sent as a chat. One that begins with BOS has been given its form already."""
    asked = bool(tokenizer.chat_template) if cfg.chat_template is None else cfg.chat_template
    has_bos = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
    return asked and not has_bos and not markers.are_in(text)


def end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """Return the special token, if any, that the template writes after an answer. Some models do not declare it."""
    with suppress(Exception):
        text = render(tokenizer, [*as_chat("Hello"), {"role": "assistant", "content": "Goodbye"}])
        special = special_tokens(tokenizer).keys() - {tokenizer.unk_token_id}
        return [token for token in encode(tokenizer, text.split("Goodbye")[1]) if token in special][:1]
    return []
