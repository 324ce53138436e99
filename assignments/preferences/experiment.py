"""Train the toy MDP's transformer on a few pairs with each of your losses, and watch the true reward.

    python assignments/preferences/experiment.py homework/preferences/my_losses.py --pairs 200

It prints a table and draws the runs, three seeds of each loss. It takes about half a minute.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preferences.grade import REFERENCE, REWARD, WORLD, exact, replay  # noqa: E402


def labelled_pairs(count: int, certain: bool) -> torch.Tensor:
    """Return pairs [count, 2] of the reference's responses, with the chosen one first."""
    pairs = torch.multinomial(REFERENCE.exp(), 2 * count, replacement=True).view(count, 2)
    lead = REWARD[pairs[:, 0]] - REWARD[pairs[:, 1]]
    first_wins = torch.rand(count) < ((lead.sign() + 1) / 2 if certain else lead.sigmoid())
    return torch.where(first_wins[:, None], pairs, pairs.flip(1))


def fit(loss: Callable, beta: float, pairs: torch.Tensor, steps: int) -> list[dict[str, float]]:
    """Train on all the pairs at each step, and return the exact metrics at every step."""
    policy, history, (chosen, rejected) = exact.new_model(), [], pairs.T
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for _ in range(steps + 1):
        logprobs = WORLD.logprobs(policy)
        history.append(WORLD.measure(logprobs))
        optimizer.zero_grad()
        loss(logprobs[0, chosen], logprobs[0, rejected], REFERENCE[chosen], REFERENCE[rejected], beta).mean().backward()
        optimizer.step()
    return history


def main(argv: Sequence[str] | None = None) -> None:
    import plots  # Only the experiment needs matplotlib.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="your my_losses.py, once it passes the grader")
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--dpo_beta", type=float, default=1.0)
    parser.add_argument("--ipo_beta", type=float, default=0.2)
    parser.add_argument("--certain", action="store_true", help="the judge never prefers the worse response")
    parser.add_argument("--output", type=Path, default="preferences.png")
    args = parser.parse_args(argv)
    if not args.path.is_file() or min(args.pairs, args.steps, args.dpo_beta, args.ipo_beta) <= 0:
        parser.error("Give the file my_losses.py, and numbers above 0.")
    script = replay.load_script(args.path)

    figure, (by_step, by_kl) = plots.panels(2)
    by_kl.plot(*WORLD.frontier(), color="grey", label="the frontier")
    for name, beta, colour in ("dpo", args.dpo_beta, "C0"), ("ipo", args.ipo_beta, "C1"):
        for seed in 1, 2, 3:
            torch.manual_seed(seed)
            try:
                history = fit(
                    getattr(script, f"{name}_loss"), beta, labelled_pairs(args.pairs, args.certain), args.steps
                )
            except NotImplementedError:
                parser.error(f"Write {name}_loss first.")
            kl, reward = (plots.column(history, key) for key in ("kl", "reward"))
            by_step.plot(kl, color=colour, linewidth=1)
            by_kl.plot(kl, reward, color=colour, linewidth=1, label=name.upper() if seed == 1 else None)
            best = f"at best {reward.max():.2f}, at step {reward.argmax()}"
            print(f"{name.upper()}, seed {seed}: reward {reward[0]:.2f} at first, {best}.", end=" ")
            print(f"It ends at {reward[-1]:.2f}, with a KL of {kl[-1]:.2f}.")
    by_step.set(xlabel="step", ylabel="KL from the reference")
    by_kl.set(xlabel="KL from the reference", ylabel="true reward")
    by_kl.legend()
    figure.savefig(args.output)
    print(f"The picture is in {args.output}")


if __name__ == "__main__":
    main()
