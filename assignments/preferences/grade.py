"""Grade the two losses for preferences. The exit status is 0 only if both pass.

    python assignments/preferences/grade.py homework/preferences/my_losses.py

Each loss is minimised over every pair of the toy MDP's 364 responses, and must end at its method's known optimum.
Grading a file runs it, with all the rights of whoever runs the grader.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "assignments", "notebooks", "tests")]

import exact  # noqa: E402
import replay  # noqa: E402
from checks import Mistake, attempt, call  # noqa: E402

BETAS = 2.0, 0.5
LIMIT = 1e-4  # for KL(policy, optimum) / KL(reference, optimum)


def matches(completions: list[str], **kwargs: Any) -> list[float]:
    """Notebook 6's reward: a point for each word that matches `c a b c a` in its place."""
    return [float(sum(a == b for a, b in zip(text.split(), "cabca", strict=False))) for text in completions]


WORLD = exact.World(matches, prompts=["c a b"])
REWARD, REFERENCE = WORLD.rewards[0], WORLD.reference[0]  # [364] each
WINS = (REWARD[:, None] - REWARD).sigmoid()  # [364, 364] the chance that a row's response is chosen over a column's
# Each optimum is pi_ref * exp(score / beta) / Z. IPO's score is the chance of beating a response picked at random.
SCORES = {"dpo_loss": REWARD, "ipo_loss": WINS.mean(1)}


def losses_of(loss: Callable, logprobs: Tensor, chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Call a student's loss on pairs of responses, and check the form of its result."""
    losses = call(loss, logprobs[chosen], logprobs[rejected], REFERENCE[chosen], REFERENCE[rejected], beta)
    if not isinstance(losses, Tensor) or losses.shape != chosen.shape:
        raise Mistake("It should return a tensor [B], with one loss for each pair. Do not take their mean.")
    if not losses.requires_grad:
        raise Mistake("The result has no gradient. Look for `detach` or `item`.")
    return losses


def minimise(loss: Callable, beta: float) -> Tensor:
    """Return the log-probabilities [364] that minimise the expected loss, when every pair is equally common."""
    chosen, rejected = torch.cartesian_prod(*[torch.arange(len(REWARD))] * 2).T
    logits = REFERENCE.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logits], max_iter=40, line_search_fn="strong_wolfe")

    def expected_loss() -> Tensor:
        optimizer.zero_grad()
        value = WINS.flatten() @ losses_of(loss, logits.log_softmax(0), chosen, rejected, beta).double() / len(REWARD)
        if not value.isfinite() or logits.abs().max() > 1e4:
            raise Mistake("Training ran away, so this loss has no minimum. Check its sign, and any square.")
        value.backward()
        return value

    optimizer.step(expected_loss)
    return logits.detach().log_softmax(0)


def check_loss(script: Any, name: str) -> str:
    loss, worst = getattr(script, name), 0.0
    for beta in BETAS:
        ours, best = minimise(loss, beta), (REFERENCE + SCORES[name] / beta).log_softmax(0)
        left, at_first = (float(x.exp() @ (x - best)) for x in (ours, REFERENCE))
        worst = max(worst, left / at_first)
        if not left / at_first < LIMIT:
            parts = torch.stack([REFERENCE, SCORES[name] / beta, torch.ones_like(REFERENCE)], 1)
            power, factor, _ = torch.linalg.lstsq(parts, ours).solution
            raise Mistake(
                f"At beta = {beta}, your loss leads near to pi_ref^{power:z.2f} * exp({factor:z.2f} * score / beta).\n"
                "Both numbers should be 1. If the first is not, look at how the reference enters your loss.\n"
                "If the second is not, look at beta, at any constant, and at the shape of the loss."
            )
    far = torch.tensor([-1000.0], requires_grad=True), *torch.tensor([[-1.0], [-1.0], [-1.0]])
    if not loss(*far, 1.0).isfinite().all():
        raise Mistake("It is not finite for a pair that the policy ranks very wrongly. PyTorch has `logsigmoid`.")
    return f"{worst:.0e} of the KL to the optimum is left (limit {LIMIT:.0e})"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="your my_losses.py")
    path, scripts = parser.parse_args(argv).path.resolve(), []
    if not (path.is_file() and path.suffix == ".py"):
        parser.error(f"Nothing to grade at {path}. Give the file my_losses.py.")
    passed = attempt("the file loads", lambda: scripts.append(replay.load_script(path)), path)
    passed = passed and all([attempt(name, partial(check_loss, scripts[0], name), path) for name in SCORES])
    print("Passed." if passed else "Not passed yet.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
