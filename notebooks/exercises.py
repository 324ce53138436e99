"""Checks for the notebooks' exercises. Each is a few cases worked by hand. The answers are in solutions.py."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import tensor

# For each function's name: its arguments, what it should return, and a hint for when it does not.
CASES: dict[str, list[tuple[tuple, Any, str]]] = {
    "reinforce_loss": [
        ((tensor([[-1.0, -2], [-3, -4]]), torch.ones(2, 2, dtype=torch.bool), tensor([1.0, 0])), -1,
         "The loss is minus the mean, over responses, of (reward - mean reward) times the log-probability."),
        ((tensor([[-1.0, -2], [-3, -4]]), tensor([[True, False], [True, True]]), tensor([1.0, 0])), -1.5,
         "A response's log-probability is the sum over its real tokens only."),
    ],
    "returns_of": [
        ((tensor([[0.0, 0, 1]]),), [[1, 1, 1]], "A reward counts for its own token and for those before it."),
        ((tensor([[-0.1, -0.2, 1], [0.5, 0, 0]]),), [[0.7, 0.8, 1], [0.5, 0, 0]],
         "A token cannot change the rewards that came before it."),
    ],
    "optimal_policy": [
        ((tensor([0.8, 0.2]), tensor([0.0, 0]), 0.5), [0.8, 0.2], "With equal rewards, the reference is the optimum."),
        ((tensor([0.8, 0.2]), tensor([0.0, 0.6931]), 0.5), [0.5, 0.5],
         "Multiply by exp(reward / beta), then make the probabilities sum to 1."),
        ((tensor([0.8, 0.2]), tensor([0.0, 1]), 0.001), [0, 1], "exp(1000) overflows. Use logarithms and a softmax."),
    ],
    "token_rewards": [
        ((tensor([0.0]), tensor([[-1.0, -2]]), tensor([[-3.0, -1]]), 0.5), [[-1, 0.5]],
         "A token that the policy likes more than the reference does should be penalised."),
        ((tensor([2.0, -1]), torch.zeros(2, 2), torch.zeros(2, 2), 0.5), [[0, 2], [0, -1]],
         "Only the last token collects the score."),
    ],
    "advantages_of": [
        ((tensor([0.0, 0, 1]), tensor([0.0, 0, 0]), 0.5), [0.25, 0.5, 1], "In which direction does credit flow?"),
        ((tensor([0.0, 0, 1]), tensor([0.2, 0.6, 0.8]), 0.5), [0.55, 0.3, 0.2], "Nothing follows the last token."),
    ],
    "clipped_loss": [
        ((tensor([1.0, 1.5, 0.5]), tensor([2.0, 2, -2])), [-2, -2.4, 1.6], "A large move gains no more."),
        ((tensor([0.5, 1.5]), tensor([2.0, -2])), [-1, 3], "A move against the advantage is never clipped."),
    ],
    "positions": [
        ((tensor([[1, 1, 1, 1], [0, 0, 1, 1]]),), [[0, 1, 2, 3], [0, 0, 0, 1]], "Count the real tokens before each."),
    ],
    "whiten_masked": [
        ((tensor([[1.0, 3]]), tensor([[True, True]])), [[-1, 1]], "Divide the variance by n, as OpenAI did."),
        ((tensor([[1.0, 3, 0]]), tensor([[True, True, False]])), [[-1, 1, 0]], "Padding should have no vote."),
    ],
    "first_adam_step": [
        ((tensor([1000.0, -1000]), 0.1, 1e-5), [-0.1, 0.1], "A large gradient moves its weight downhill by lr."),
        ((tensor([3.1623e-4]), 0.1, 1e-5), [-0.05], "At step 1, epsilon is divided by sqrt(1 - 0.999)."),
    ],
    "pair_loss": [
        ((tensor([3.0, 1, 0]), tensor([3.0, 0, 1])), [0.6931, 0.3133, 1.3133], "Only the difference matters."),
        ((tensor([0.0]), tensor([200.0])), [200], "sigmoid(-200) rounds to 0. PyTorch has a function for this."),
    ],
    "read_scores": [
        ((tensor([[0.1, 0.2, 0.3]]), tensor([[5, 6, 7]]), tensor([3])), [0.3], "Read the last real token."),
        ((tensor([[0.1, 0.2, 0.3]]), tensor([[5, 0, 0]]), tensor([2])), [0.2], "This response ends in a real EOS."),
    ],
    "gain_and_offset": [
        ((tensor([1.0, 5]),), [0.5, -1.5], "The offset is added after the gain, and the variance divides by n."),
    ],
    "pick_best": [
        ((tensor([[10, 11, 12], [20, 21, 22]]), tensor([[0.0, 2, 1], [5, 3, 4]])), [11, 20],
         "Each prompt has its own winner."),
    ],
    "dpo_pair_loss": [
        ((tensor([-2.0]), tensor([-2.0]), tensor([-3.0]), tensor([-1.0]), 0.5), [0.3133],
         "A response's implicit reward is beta times its log-ratio to the reference."),
        ((tensor([-9.0]), tensor([-1.0]), tensor([-9.0]), tensor([-1.0]), 0.5), [0.6931],
         "While the policy equals the reference, every pair's loss is log 2."),
    ],
    "best_accuracy": [
        ((0.5,), 0.5, "People who agree only by chance cannot be predicted."),
        ((0.82,), 0.9, "Two people agree if both give the usual answer, and also if neither does."),
    ],
    "split_by_prompt": [
        (([("x", 1), ("x", 2), ("y", 3), ("y", 4)], 1), [[["y", 3], ["y", 4]], [["x", 1], ["x", 2]]],
         "All the rows of a prompt belong on one side."),
    ],
    "k3_gradient": [
        ((tensor([1.0, 2]), tensor([1.0, 2])), [0, 0], "A policy that equals the reference feels no pull."),
        ((tensor([0.5, 0.5]).log(), tensor([0.9, 0.1]).log()), [-0.4, 0.4],
         "Token v has probability pi(v), and its gradient is (1 - pi_ref(v) / pi(v)) * grad log pi(v)."),
    ],
    "group_advantages": [
        ((tensor([[1.0, 0, 0, 0], [1, 1, 1, 0]]),), [[1.5, -0.5, -0.5, -0.5], [0.5, 0.5, 0.5, -1.5]],
         "Each row has its own mean and deviation, and the variance divides by n - 1."),
        ((tensor([[1.0, 1]]),), [[0, 0]], "This group has standard deviation 0. Add 1e-4 to it."),
    ],
    "leave_one_out": [
        ((tensor([[1.0, 0, 0]]),), [[1, -0.5, -0.5]], "How many others are there?"),
    ],
    "gspo_ratio": [
        ((tensor([[4.0, 1]]).log(), tensor([[True, True]])), [2], "Average the logarithms, not the ratios."),
        ((tensor([[4.0, 9]]).log(), tensor([[True, False]])), [4], "Leave padding out of the sum and the count."),
    ],
    "tied_share": [
        ((0.5, 4), 0.125, "A group has zero variance if all are right, and also if all are wrong."),
        ((0.01, 8), 0.9227, "The responses are independent."),
    ],
    "updates_to_grow": [
        ((0.01, 0.5, 0.2), 22, "An update multiplies the probability by at most 1 + clip_high. Round up."),
        ((0.01, 0.5, 0.28), 16, "Take logarithms."),
    ],
    "mean_advantages": [
        ((0.0,), [0.5, 0], "A response that thinks gets 1, and a guess gets one half on average."),
        ((0.2,), [0.4, -0.1], "The baseline is (1 + p) / 2."),
    ],
    "gain_from_thinking": [
        ((21, 4), -0.25, "A guess is right half of the time. How far into the buffer does a chain reach?"),
        ((28, 5), 0.5, "A response that ends before the buffer has no penalty, and earns no bonus either."),
    ],
    "entropy_of_logits": [
        ((tensor([[0.0, 0], [5, 5]]),), [0.6931, 0.6931], "Logits are not yet log-probabilities."),
        ((tensor([[0.0, -torch.inf]]),), [0], "An impossible token adds 0, but 0 * -inf is NaN."),
    ],
    "pass_at_k": [
        ((8, 2, 1), 0.25, "With one try it is the fraction that is right."),
        ((4, 1, 2), 0.5, "That is the obvious estimate. The k samples are picked without putting any back."),
    ],
    "mask_of": [
        (([("policy", [7, 8]), ("tool", [8]), ("policy", [9])],), [True, True, False, True],
         "Only who wrote a token counts. The policy and the tool may write the same one."),
    ],
    "mean_policy_loss": [
        ((tensor([[1.0, 9, 3, 9]]), tensor([[True, True, True, False]]), tensor([[False, True, False, False]])), 2,
         "Which tokens does the divisor count?"),
    ],
    "sampler_weights": [
        ((tensor([0.3, 0.01]).log(), tensor([0.2, 0.5]).log(), 2.0), [1.5, 0.02],
         "Divide the trainer's probability by the sampler's. A small ratio is left as it is."),
        ((tensor([0.9]).log(), tensor([0.1]).log(), 2.0), [2], "The cap is on the ratio, not on its logarithm."),
    ],
    "distillation_loss": [
        ((tensor([[0.5, 0.5]]).log(), tensor([[0.9, 0.1]]).log()), [0.5108],
         "Weight each token's log-ratio by the student's probability, not by the teacher's."),
        ((tensor([[1.0, 2]]), tensor([[6.0, 7]])), [0], "Logits are not yet log-probabilities."),
    ],
    "word_limit": [
        ((["one two three", "one two three four"], [3, 3]), [1, 0], "The limit itself is allowed."),
        ((["one", "one"], [None, 0]), [None, 0], "No limit means no opinion, but 0 is a limit."),
    ],
    "names_the_day": [
        ((["It is on Friday.", "It is on Monday."], ["Friday"] * 2), [1, 0], "The right day should still be rewarded."),
        ((["Monday Tuesday Wednesday Thursday Friday"], ["Friday"]), [0], "A policy would find this answer soon."),
    ],
}  # fmt: skip


def agrees(result: Any, expected: Any) -> bool:
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(expected, list):
        alike = isinstance(result, (list, tuple)) and len(result) == len(expected)
        return alike and all(map(agrees, result, expected))
    if expected is None or isinstance(expected, str):
        return result == expected
    return isinstance(result, (int, float)) and abs(result - expected) < 1e-3


def check(function: Callable) -> None:
    """Try an exercise's function on its cases, and say how it did."""
    for arguments, expected, hint in CASES[function.__name__]:
        result = function(*copy.deepcopy(arguments))
        if not agrees(result, expected):
            call = f"{function.__name__}({', '.join(map(repr, arguments))})"
            print("Not written yet." if result is None else f"Not yet: {call}\ngave {result}, not {expected}.\n{hint}")
            return
    print("Correct.")
