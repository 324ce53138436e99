"""Give your own feedback: python tools/label.py MODEL_OR_RUN --output label.html

It samples pairs of responses, and writes a page on which you choose the better of each. The page saves your labels as
rows of `prompt`, `chosen` and `rejected`, which minimal/reward_model.py, minimal/dpo.py and rewards.py take as
--dataset. A few pairs come twice, so that it can tell you how often you agree with yourself.
"""

import hashlib
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf_tools.command import check_output, new_parser
from rlhf_tools.page import write_page
from rlhf_tools.runs import Row
from rlhf_tools.sampling import (
    Sampler,
    add_sampling_flags,
    continuation,
    describe,
    encode_prompts,
    find_source,
    load_sampler,
    sample,
)
from tqdm import tqdm

import ppo
from rlhf_support.console import command_line, require, say, short_errors
from rlhf_support.data.prompt_ids import read_prompts
from rlhf_support.data.templates import special_tokens
from rlhf_support.protocols import DataSettings
from rlhf_support.rollouts import Example, as_chat, is_chat, went_as_chat

ATTEMPTS = 3  # A prompt whose two responses are alike is passed over, up to this many times --pairs.
PAIRS_AT_ONCE = 16


def builtin_prompts(sampler: Sampler) -> list[str]:
    """A base model continues ppo.py's sentences. A chat model gets requests that have no single right answer."""
    if not sampler.run.cfg.chat_template and sampler.opening is None:
        return ppo.builtin_dataset()
    requests = """Describe _ in one sentence.|Give me one short tip about _.|Write the first line of a story about _.
        |Explain _ to a child, in one sentence.|Write a slogan for _.|Ask me one question about _."""
    topics = """the sea, a library, winter, cooking, a long walk, friendship, the moon, cycling, a garden, sleep, music,
        a train journey, saving money, rain, a new job, chess, a market, learning a language, a mountain, tea"""
    return [line.strip().replace("_", topic.strip()) for line in requests.split("|") for topic in topics.split(",")]


def saved_prompt(sampler: Sampler, example: Example) -> Any:
    """Return a prompt as the saved file has it: as messages if the model read a chat, and otherwise as text."""
    if not went_as_chat(example):
        return example.prompt
    cfg = sampler.run.cfg
    text_or_chat = example.prompt if is_chat(example.prompt) else cfg.prompt_prefix + example.prompt + cfg.prompt_suffix
    return [{"role": message["role"], "content": message["content"]} for message in as_chat(text_or_chat)]


def saved_response(sampler: Sampler, example: Example, ids: list[int]) -> str:
    """Return a response's text. Special tokens are left out, since training adds its own EOS, but think tags stay."""
    hidden = {i for i, text in special_tokens(sampler.run.tokenizer).items() if "think" not in text.lower()}
    return continuation(sampler, example.prompt_ids, [i for i in ids if i not in hidden])


def check_prompts(rows: list[tuple[Any, Row]]) -> None:
    """Refuse prompts that the scripts could not train on, before anyone spends time on choosing."""
    chats = [prompt for prompt, _ in rows if is_chat(prompt)]
    texts = [prompt for prompt, _ in rows if isinstance(prompt, str) and prompt]
    require(not (chats and texts), "Some prompts are text and some are chats. Give only one kind.")
    has_tools = any(columns.get("tools") for _, columns in rows)
    has_tools |= any(message.get("tool_calls") or message["role"] == "tool" for chat in chats for message in chat)
    require(not has_tools, "The prompts have tools, which the saved file cannot hold. Remove them.")
    ends_with_user = all(chat[-1]["role"] == "user" for chat in chats)
    require(ends_with_user, "A chat must end with a message of the user's. Remove the answers from the prompts.")
    num_different = len(set(map(json.dumps, chats + texts)))
    require(num_different > 1, "Give at least two different prompts, since training holds one out.")


def sample_pairs(sampler: Sampler, examples: list[Example], count: int) -> list[Row]:
    """Return up to `count` pairs of different responses. No prompt comes again until all have been used."""
    pairs: dict[str, Row] = {}  # by their texts, so that no pair comes twice by chance
    drawn = 0
    with tqdm(total=count, unit="pair", disable=None) as progress:
        while len(pairs) < count and drawn < ATTEMPTS * count:
            size = min(PAIRS_AT_ONCE, count - len(pairs))
            batch = [examples[i % len(examples)] for i in range(drawn, drawn + size)]
            rollout = sample(sampler, [example for example in batch for _ in range(2)], ("label", drawn))
            drawn += size
            for i, example in enumerate(batch):
                rows = [2 * i, 2 * i + 1]
                ids = [rollout.response_ids[row, : rollout.lengths[row]].tolist() for row in rows]
                texts = [saved_response(sampler, example, row) for row in ids]
                pair = {"prompt": saved_prompt(sampler, example), "responses": texts}
                if texts[0].strip() != texts[1].strip():
                    key = json.dumps([pair["prompt"], sorted(texts)])
                    pairs[key] = pair | {"stopped": rollout.stopped[rows].tolist()}
            progress.update(len(pairs) - progress.n)
    return list(pairs.values())


def deal(num_pairs: int, generator: random.Random) -> list[Row]:
    """Return the screens in order. Each names its pair, and which of the two responses goes on the left."""
    screens = [{"pair": pair, "left": generator.randrange(2)} for pair in range(num_pairs)]
    # One pair in ten comes again, from the first half into the second. Its sides are swapped, so that a habit of
    # pressing one key shows as disagreement.
    half = (num_pairs + 1) // 2
    for screen in generator.sample(screens[:half], min(max(num_pairs // 10, 3), half)):
        earliest = min(max(half, screens.index(screen) + 5), len(screens))
        screens.insert(generator.randint(earliest, len(screens)), screen | {"left": 1 - screen["left"]})
    return screens


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", help="a run folder, a model's folder or a hub name")
    parser.add_argument("--output", type=Path, default="label.html", help="the page to write (default: label.html)")
    parser.add_argument("--pairs", type=int, default=100, help="how many pairs to choose between (default: 100)")
    parser.add_argument("--dataset", help="prompts: a file, a data set folder or a hub name (default: built in)")
    parser.add_argument("--dataset_config", help="the data set's configuration")
    parser.add_argument("--dataset_split", default="train", help="the data set's split (default: train)")
    parser.add_argument("--prompt_column", default="prompt", help="the column of text or chats (default: prompt)")
    parser.add_argument("--max_prompt_length", type=int, default=256, help="longer text is cut (default: 256)")
    add_sampling_flags(parser)
    args = parser.parse_args(argv)
    with short_errors():
        require(args.pairs > 1 and args.max_prompt_length > 0, "Give --pairs above 1, and --max_prompt_length above 0.")
        require(args.temperature != 0, "Greedy responses to a prompt are all alike. Give a --temperature above 0.")
        check_output(args.output)  # Even a page of ours is kept: choices so far can be reached only through it.
        rows = []
        if args.dataset:
            rows = [(entry.prompt, entry.columns) for entry in read_prompts(DataSettings.of(args), args.dataset, {})]
            check_prompts(rows)

        source = find_source(args.model)
        sampler = load_sampler(source, args)
        say(f"{args.model}: {describe(sampler)}")
        rows = rows or [(prompt, {}) for prompt in builtin_prompts(sampler)]
        rows = list({json.dumps(prompt): (prompt, columns) for prompt, columns in rows if prompt}.values())
        generator = random.Random(args.seed)
        generator.shuffle(rows)
        examples = encode_prompts(sampler, rows[: 20 * args.pairs], args.max_prompt_length)

        pairs = sample_pairs(sampler, examples, args.pairs)
        remedy = "Raise --temperature, or give more prompts."
        require(len(pairs) > 1, f"The model's responses to a prompt are nearly always alike. {remedy}")
        if len(pairs) < args.pairs:
            say(f"Warning: only {len(pairs)} pairs had two different responses. {remedy}")

        data: Row = {"pairs": pairs, "screens": deal(len(pairs), generator)}
        # The browser keeps the choices under this name, so those of another page cannot be mixed in.
        data["id"] = hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]
        data["stem"] = args.output.stem
        data["command"] = command_line("python", "minimal/dpo.py", "--model", source.weights)
        write_page(args.output, "label", data=data)
    say(f"Wrote {args.output}, with {len(pairs)} pairs. Open it in a browser.")


if __name__ == "__main__":
    main()
