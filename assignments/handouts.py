"""Write the hand-outs into a folder: the short scripts with key functions emptied, and the other assignments.

    python assignments/handouts.py homework

They are made afresh from minimal/ each time, so they cannot fall behind it.
"""

import argparse
import ast
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

from papers.methods import METHODS

HERE = Path(__file__).resolve().parent

INTRODUCTION = """\
# ASSIGNMENT: write your own {algorithm}.
#
# This is a whole trainer, but {count} of its functions are empty. Each has a TODO that says what to
# write, and needs fewer than 15 lines. Read the text below and `train` first, to see what each is
# for. Then write them, in any order, and change nothing else:
#
#     {names}
#
# Grade your work as often as you like, from the root of the repository. It needs no network, and
# checks each function that you have written, even while others are empty.
#
#     python assignments/grade.py path/to/my_{name}.py
#
# This assignment is for practice. Its solution is minimal/{name}.py, so try it before you look.

"""

PAPER_INTRODUCTION = """\
# ASSIGNMENT: implement {title} (arXiv {arxiv}).
#
# This is the short GRPO script, whole. Only `Config` is new: it ends with the paper's settings,
# which nothing reads yet. Change the script so that it trains by the paper's method.
# assignments/papers/README.md has the equation, and says what you may change.
# Grade your work as often as you like, from the root of the repository:
#
#     python assignments/papers/grade.py path/to/my_{name}.py

"""

FIND_STOPS = """\
`responses` [B, T] holds token ids. Return two boolean tensors. The first [B, T] is
true up to and including each row's first stop token, and all along a row that has none. The
second [B] is true if the row has a stop token. With S for a stop token that counts:

    response   a  b  S  c  S         a  b  c  a  b
    first      1  1  1  0  0         1  1  1  1  1
    second     1                     0
"""

FORWARD = """\
Call `model` once, on each prompt followed by its response. It takes the keywords
`input_ids`, `attention_mask` and `position_ids`, each [B, P + T], and its output has `logits`
[B, P + T, V]. Prompts are padded on the left, where `prompt_mask` is 0. Every response token
counts as real, and `positions` turns an attention mask into position ids.

The output at a position predicts the next token (x is the prompt, and y the response):

    input      x0  x1  x2  y0  y1  y2
    predicts   x1  x2  y0  y1  y2  -

Return the log-probability of each token of `responses`, even after a stop, and keep its gradient.
The policy is the distribution that `sample` draws from, so the logits are divided by `cfg.temperature`"""

POLICY_LOSS = """\
The importance ratio is pi(token) / pi_old(token): how much likelier a token has become
since it was sampled. `logprobs` is log pi and `old_logprobs` is log pi_old, both [B, T].

With A for the token's advantage, the policy gradient asks for A * grad log pi. The gradient of
ratio * A is that times the ratio, which is 1 at first. In later steps the ratio makes up for the
age of the samples: a token that is now twice as likely counts twice. To keep those steps from
going too far, the paper on PPO maximises

    min(ratio * A, clamp(ratio, 1 - {low}, 1 + {high}) * A)

So a token gains nothing from moving far in the direction that its advantage asks for, but one
that has moved the other way is always pulled back. Our optimiser minimises, so return that
objective as a loss. Do not average it: `train` does that, over the tokens that count.
"""

# For each script, the functions to empty and what the student is told in place of each.
TASKS = {
    "ppo": {
        "find_stops": FIND_STOPS
        + """
`stop_ids(cfg, tokenizer, policy)` lists the ids of the stop tokens, and may be empty. One in the
first `cfg.stop_after` columns does not count, so that "Mr." ends no response. T may be as small
as 1, because `sample` calls this while the responses grow.
""",
        "forward": FORWARD
        + """,
unless `cfg.temperature_in_logprobs` is false. For `--position_ids false` to act, take the positions
from `position_ids(cfg, mask, P)`, which otherwise calls `positions`.

Also return the last layer's hidden states, for the critic. Pass `output_hidden_states=True`,
and they are `output.hidden_states[-1]` [B, P + T, D]. Take each token's state from the same
position as its logits, because a baseline must not have seen the token that it judges.
""",
        "whiten": """\
`values` and the boolean `mask` are both [B, T], and so is the result. Take one mean and
one variance over all the entries where `mask` is true, whatever their row. The variance
divides by their number n minus `ddof`, which is 0 in OpenAI's code. Subtract the mean, and divide
by sqrt(variance + 1e-8). Leave the arguments unchanged.
""",
        "gae": """\
`rewards` and `values` are [B, T]. values[:, t] is the reward that the critic expected
from token t on. The temporal-difference (TD) error is what a token earned, plus how it changed
that prediction. A token's advantage is its own TD error and a fading part of the later ones:

    td_error[t]  = reward[t] + gamma * value[t+1] - value[t]
    advantage[t] = sum over k >= 0 of (gamma * lam)^k * td_error[t+k]

A gamma below 1 makes later rewards count less. lam says how far to trust the sampled rewards
over the critic. At 1 the gradient is right on average (unbiased), but noisy. At 0
it is less noisy, but biased while the critic is wrong.

No reward follows the last column, T - 1, so take value[T] to be 0. You need no mask: `train`
has set the rewards and values to 0 wherever its mask is false. One loop over t is enough, if you
find how advantage[t] follows from advantage[t+1].
""",
        "policy_loss": POLICY_LOSS.format(low="clip", high="clip"),
        "value_loss": """\
`values` are the critic's predictions now, `old_values` those from before this update, and
`returns` their targets. All are [B, T]. Make a clipped copy of `values`, which is never further
than `clip` from `old_values`. Work out half the squared distance from `returns`, for the values
and for the copy, and return the larger of the two for each token. As with the policy, the
critic then gains nothing from moving far towards its target on the evidence of one rollout.
""",
    },
    "grpo": {
        "find_stops": FIND_STOPS
        + """
`end_ids(tokenizer, policy)` lists the ids of the stop tokens. T may be as small as 1, because
`sample` calls this while the responses grow.
""",
        "forward": FORWARD + ".\n",
        "group_advantages": """\
Each row holds the scores of the G responses to one prompt. Subtract the row's mean. That
is the baseline, which removes much of the gradient's variance. Then divide by the row's standard
deviation plus 1e-4, which makes the reward's units irrelevant. This standard deviation
divides by G - 1, as PyTorch's does by default. Leave the argument unchanged.
""",
        "policy_loss": POLICY_LOSS.format(low="clip_low", high="clip_high")
        + """
`advantages` is [B, 1], because all the tokens of a response share one.
""",
        "k3": """\
`log_ratio` is [B, T], and so is the result. Over the policy's own samples, the log-ratio
averages to the KL. But as a loss its gradient averages to 0, so it would hold nothing back.
The estimator known as k3 is

    log(pi / pi_ref) + pi_ref / pi - 1

What it adds has an average of 0. The sum is never negative, and is least where the two models
agree, so its gradient pulls the policy towards the reference.
""",
    },
}


def as_comment(text: str) -> str:
    """Wrap text into a comment for a function's body. An indented paragraph is a figure, and is left as it is."""
    paragraphs = [part if part[0] == " " else textwrap.fill(part, 94) for part in text.strip().split("\n\n")]
    return "".join(f"    # {line}".rstrip() + "\n" for line in "\n\n".join(paragraphs).splitlines())


def handout(name: str) -> str:
    """Return the text of minimal/NAME.py, with a task in place of all that follows each key function's docstring."""
    source, tasks = (HERE.parent / f"minimal/{name}.py").read_text("utf-8"), TASKS[name]
    lines = source.splitlines(keepends=True)
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    for function in sorted((functions[key] for key in tasks), key=lambda node: -node.lineno):
        body = as_comment(f"TODO: {tasks[function.name]}") + f'    raise NotImplementedError("{function.name}")\n'
        lines[function.body[0].end_lineno : function.end_lineno] = [body]
    introduction = INTRODUCTION.format(algorithm=name.upper(), count=len(tasks), names=", ".join(tasks), name=name)
    return introduction + "".join(lines).replace(f"python minimal/{name}.py", f"python my_{name}.py")


def paper_handout(name: str) -> str:
    """Return the text of minimal/grpo.py, with a paper's settings added to its `Config`."""
    source, method = (HERE.parent / "minimal/grpo.py").read_text("utf-8"), METHODS[name]
    (config,) = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Config"]
    lines = source.splitlines(keepends=True)
    last_field = [node for node in config.body if isinstance(node, ast.AnnAssign)][-1]
    lines.insert(last_field.end_lineno or 0, "\n" + textwrap.indent(method.fields, "    "))
    introduction = PAPER_INTRODUCTION.format(title=method.title, arxiv=method.arxiv, name=name)
    return introduction + "".join(lines).replace("python minimal/grpo.py", f"python my_{name}.py")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args(argv).folder
    if folder.exists():
        parser.error(f"{folder} exists, and may hold someone's work. Name a new folder.")
    shutil.copytree(HERE / "diagnose", folder / "diagnose")
    for name in TASKS:
        (folder / f"my_{name}.py").write_text(handout(name), "utf-8")
    (folder / "preferences").mkdir()
    shutil.copy(HERE / "preferences/my_losses.py", folder / "preferences")
    (folder / "papers").mkdir()
    for name in METHODS:
        (folder / f"papers/my_{name}.py").write_text(paper_handout(name), "utf-8")
    print(f"Wrote my_ppo.py, my_grpo.py, diagnose/, preferences/ and papers/ in {folder}")


if __name__ == "__main__":
    main()
