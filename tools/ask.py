"""Ask models, and read their responses side by side: python tools/ask.py MODEL_OR_RUN [MODEL_OR_RUN ...]

Type a prompt on each line, or pipe some in. A line may also be JSON: a list of chat messages, or a row with a "prompt".
Given one run, it shows the starting model beside the trained one. A run's model is sampled as that run sampled it.
Every model gets the same random numbers for a prompt, so their responses differ only where the models do.
"""

import argparse
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf_tools.command import new_parser
from rlhf_tools.runs import Row, Run, checksums_of
from rlhf_tools.sampling import (
    Sampler,
    Source,
    add_sampling_flags,
    continuation,
    describe,
    encode_prompts,
    find_source,
    load_sampler,
    sample,
    starting_source,
)

from rlhf_support.console import InputError, require, say, short_errors
from rlhf_support.data import decode
from rlhf_support.rollouts import Rollout, is_chat
from rlhf_support.runs import weights_checksum

NO_LIMIT = 10**6  # A question is never cut. One that is too long for the model is refused.


def load_models(args: argparse.Namespace) -> dict[str, Sampler]:
    """Return the models to ask, by the titles that their responses get."""
    sources = {source.name: source for source in map(find_source, args.models)}
    first = sources[args.models[0]]
    if len(args.models) == 1 and (start := starting_source(first)):
        sources = {"before": start, "after": first}
    samplers = {}
    for title, source in sources.items():
        sampler = load_sampler(source, args)
        if title == "before" and source.run and has_changed(source, source.run, sampler):
            say(f"Warning: the starting model is left out, since {source.name} seems to have been retrained.")
            continue
        samplers[title] = sampler
        say(f"{title}: " + (f"{source.name}, " if title != source.name else "") + describe(sampler))
        if title != "before" and not args.environment and source.run and source.run.has_environment:
            say("Its run had an environment. Without --environment, a response is only the first turn.")
    return samplers


def has_changed(start: Source, run: Run, sampler: Sampler) -> bool:
    """Say whether the model under a run's starting name is another by now, as when its folder has been retrained."""
    checksums = checksums_of(run)
    if weights_checksum(sampler.run.policy) in checksums.values():
        return False
    if "starting_weights" in checksums:
        return True
    say("The run has no checksum of its starting model alone, so only the dates of its files can show a change.")
    ended = (run.folder / "metrics.jsonl").stat().st_mtime
    return any(path.stat().st_mtime > ended for path in Path(start.weights).glob("*.safetensors"))


def typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (Importing it lets the arrow keys edit a line.)
    say("Type a prompt and press Enter. Ctrl-D ends, or on Windows Ctrl-Z and Enter.")
    with suppress(EOFError):
        while True:
            yield input("\n> ")


def parse_line(line: str) -> tuple[Any, Row]:
    """Return a line's prompt, and any other columns, which the chat template or the environment may read."""
    with suppress(ValueError):
        value = json.loads(line)
        columns = dict(value) if isinstance(value, dict) else {"prompt": value if is_chat(value) else None}
        prompt = columns.pop("prompt", None)
        if is_chat(prompt) or isinstance(prompt, str):
            return prompt, columns
    return line, {}


def answer(sampler: Sampler, line: str, number: int, samples: int) -> list[str]:
    """Return a model's responses to a line, as they are printed."""
    (example,) = encode_prompts(sampler, [parse_line(line)], NO_LIMIT)
    rollout = sample(sampler, [example] * samples, ("ask", number))
    return [response_text(sampler, rollout, row) for row in range(samples)]


def response_text(sampler: Sampler, rollout: Rollout, row: int) -> str:
    """Quote a response, so that its spaces and line breaks show. An episode gets a line for each turn."""
    ids = rollout.response_ids[row, : rollout.lengths[row]].tolist()
    by_policy = rollout.response_mask[row].tolist() if hasattr(rollout, "response_mask") else [True] * len(ids)
    before = rollout.examples[row].prompt_ids
    lines = []
    for is_policy, places in itertools.groupby(range(len(ids)), by_policy.__getitem__):
        turn = [ids[t] for t in places]
        lines.append(("" if is_policy else "  environment: ") + repr(continuation(sampler, before, turn)))
        before = before + turn
    return "\n".join(lines) + ("" if rollout.stopped[row] else " (truncated)")


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("models", nargs="+", help="run folders, models' folders or hub names")
    parser.add_argument("--samples", type=int, default=1, help="responses from each model to a prompt (default: 1)")
    parser.add_argument("--environment", help="file.py:function or module.function, which replies between turns")
    add_sampling_flags(parser)
    args = parser.parse_args(argv)
    with short_errors():
        require(args.samples > 0, "--samples must be above 0.")
        is_piped = not sys.stdin.isatty() and hasattr(sys.stdin, "buffer")  # An editor's console has no bytes.
        # Left to itself, Python would decode a file as the system does, which on Windows garbles UTF-8.
        lines = decode(sys.stdin.buffer.read(), "The input").split("\n") if is_piped else typed_lines()
        samplers = load_models(args)

        width = max(map(len, samplers)) + 2
        failed = 0
        for number, line in enumerate(filter(str.strip, lines)):
            if not sys.stdin.isatty():
                say(f"\n> {line}")
            for title, sampler in samplers.items():
                try:
                    responses = answer(sampler, line, number, args.samples)
                except InputError as error:  # One bad prompt should not cost the loaded models.
                    responses = [f"Error: {error}"]
                    failed += 1
                for response in responses:
                    say(f"{title:>{width}}: " + textwrap.indent(response, " " * (width + 2)).lstrip())
            sys.stdout.flush()
        require(not failed or sys.stdin.isatty(), "Some prompts got no response. Their errors are above.")


if __name__ == "__main__":
    main()
