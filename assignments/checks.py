"""Check each function that a student writes, on examples small enough to work out by hand.

An example tests one thing. Beside the right answer it lists the answers that the usual mistakes give, each with a hint.
"""

import inspect
import math
import textwrap
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import exact
import torch
from torch import Tensor

NAN = math.nan


class Mistake(Exception):
    """What the student is told."""


def attempt(label: str, check: Callable[[], str | None], path: Path) -> bool:
    """Run one check on the file at `path`, print how it went, and say whether it passed."""
    try:
        remark = check()
    except NotImplementedError:
        print(f"  todo  {label}")
    except Mistake as mistake:
        print(f"  FAIL  {label}\n{textwrap.indent(str(mistake), ' ' * 8)}")
    except (Exception, SystemExit) as error:  # An `exit()` in the script would otherwise end the grading.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == path]
        place = f"\nat line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
        print(f"  FAIL  {label}\n{textwrap.indent(f'{type(error).__name__}: {error}{place}', ' ' * 8)}")
    else:
        print(f"  pass  {label}" + (f": {remark}" if remark else ""))
        return True
    return False


def shown(value: Tensor) -> str:
    return str((value.detach().double().round(decimals=4) + 0.0 if value.is_floating_point() else value.int()).tolist())


def tensors(*rows: Any) -> list[Tensor]:
    return [torch.tensor(row, dtype=torch.float32) for row in rows]


def expect(given: str, got: Any, right: Any, hint: str, known: Sequence[tuple[Any, str]] = ()) -> None:
    """Raise a `Mistake` unless `got` is `right`, with the hint of the `known` wrong answer that it is, if any."""
    right = torch.as_tensor(right)
    if not isinstance(got, Tensor):
        raise Mistake(f"The result should be a tensor, and is a {type(got).__name__}.")
    if got.shape != right.shape:
        raise Mistake(f"Given {given}, the result should have shape {list(right.shape)}, and has {list(got.shape)}.")

    def equals(answer: Any) -> bool:
        return torch.allclose(got.double(), torch.as_tensor(answer).double(), rtol=0, atol=5e-4, equal_nan=True)

    if not equals(right):
        hint = next((text for answer, text in known if equals(answer)), hint)
        figures = f"\n  expected  {shown(right)}\n  you gave  {shown(got)}" if right.numel() <= 12 else ""
        raise Mistake(f"{hint}\n  given     {given}{figures}")


def call(function: Callable, *arguments: Any) -> Any:
    """Call a function, and make sure that it leaves its tensors alone."""
    before = [(argument, argument.clone()) for argument in arguments if isinstance(argument, Tensor)]
    result = function(*arguments)
    if not all(torch.equal(*pair) for pair in before):
        raise Mistake("It changes an argument in place, and the caller still needs the original. Make a new tensor.")
    return result


def expect_gradient(given: str, result: Tensor, argument: Tensor, right: Any, known: Sequence = ()) -> None:
    hint = "The values are right but the gradient is not, so training would go wrong. Look for `detach` or `item`."
    gradient = torch.autograd.grad(result.sum(), argument, allow_unused=True)[0] if result.requires_grad else None
    expect(given, torch.zeros_like(argument) if gradient is None else gradient, right, hint, known)


def detached_copy(right: list[float]) -> tuple[list, str]:
    """Return the gradient [1, T] that a detached clipped term gives inside the clip range, and its hint."""
    hint = (
        "The clipped term is detached, which halves the gradient. Inside the clip range the two terms are equal,\n"
        "and `torch.maximum` passes half of the gradient through each, so neither may be detached."
    )
    return [[value / 2 for value in right]], hint


def pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise Mistake("It should return two tensors.")
    return result[0], result[1]


def check_find_stops(script: Any, name: str) -> None:
    tokenizer = exact.new_tokenizer()
    tokenizer.add_tokens(".")  # Its id is 4, and that of EOS is 3.

    def example(rows: list, kept: list, stopped: list, hint: str, known: Sequence = (), **settings: Any) -> None:
        settings = {"stop_token_id": 3, "stop_after": 0} | settings if name == "ppo" else {}
        cfg = [script.Config(**settings)] if settings else []
        first, second = pair(call(script.find_stops, *cfg, tokenizer, torch.tensor(rows)))
        given = f"responses {rows}, " + (", ".join(f"{k} {v}" for k, v in settings.items()) or "eos_token_id 3")
        expect(given, first, kept, hint, known)
        expect(given, second, stopped, "The second result says whether each row has a stop token that counts.")
        if first.dtype != torch.bool or second.dtype != torch.bool:
            raise Mistake("Both results must be boolean. As an index, a tensor of 0s and 1s picks entries 0 and 1.")

    left_out = [[1, 1, 0, 0]], "The stop token is left out, so the policy could never learn when to stop."
    example([[0, 1, 3, 2]], [[1, 1, 1, 0]], [1], "Keep each token through the stop, and none after it.", [left_out])
    example([[0, 3, 1, 3, 2]], [[1, 1, 0, 0, 0]], [1], "Only the first stop token ends a response.")
    example([[0, 1, 2], [1, 3, 2]], [[1, 1, 1], [1, 1, 0]], [0, 1], "A response that never stops is kept whole.")
    example([[3, 1, 2]], [[1, 0, 0]], [1], "Here a response can stop from its first token on.")
    if name == "ppo":
        hint = "A stop counts from column `stop_after` on, where the first column is 0."
        example([[0, 3, 3, 1], [3, 3, 0, 1]], [[1, 1, 1, 0], [1, 1, 1, 1]], [1, 0], hint, stop_after=2)
        example([[3]], [[1]], [0], hint, stop_after=2)
        hint = "If `stop_token_id` is None, the stop token is the full stop, whose id here is 4."
        example([[3, 4, 1]], [[1, 1, 0]], [1], hint, stop_token_id=None)
        example([[1, 0, 4]], [[1, 1, 0]], [1], "An id of 0 is not the same as None.", stop_token_id=0)
    # Hand-outs from before `find_stops` took the policy are still graded.
    elif "policy" in inspect.signature(script.find_stops).parameters:
        check_listed_stops(script, tokenizer)


def check_listed_stops(script: Any, tokenizer: Any) -> None:
    policy, rows = exact.new_model(), [[0, 1, 2], [0, 2, 1], [3, 0, 0]]
    hint = "The stop tokens are the tokenizer's EOS and any that the policy's generation config lists."
    for listed, kept, stopped in [
        (None, [[1, 1, 1], [1, 1, 1], [1, 0, 0]], [0, 0, 1]),
        (0, [[1, 0, 0], [1, 0, 0], [1, 0, 0]], [1, 1, 1]),
        ([1, 2], [[1, 1, 0], [1, 1, 0], [1, 0, 0]], [1, 1, 1]),
    ]:
        policy.generation_config.eos_token_id = listed
        first, second = pair(call(script.find_stops, tokenizer, torch.tensor(rows), policy))
        given = f"responses {rows}, eos_token_id 3, and {listed} in the generation config"
        expect(given, first, kept, hint)
        expect(given, second, stopped, hint)


def check_forward(script: Any, name: str) -> None:
    model, prompt, response = exact.new_model(), [2, 0], [1, 2, 0]
    model.lm_head.weight.data *= 5  # Strong preferences set the mistakes well apart.
    output = model(torch.tensor([prompt + response]), output_hidden_states=True)

    def read(logits: Tensor, places: Sequence[int] = (1, 2, 3)) -> list[list[float]]:
        return [[logits[0, place, token].item() for place, token in zip(places, response, strict=True)]]

    def run(padding: int = 0, **settings: Any) -> tuple[Any, Any]:
        batch = [3] * padding + prompt, [0] * padding + [1, 1], response
        result = call(script.forward, script.Config(**settings), model, *(torch.tensor([row]) for row in batch))
        return pair(result) if name == "ppo" else (result, None)

    given, plain = f"a tiny model, prompt {prompt}, response {response}", output.logits.log_softmax(-1)
    shift = "Each token is read off by one position. Its probability comes from the output just before it."
    known = [(read(plain, places), shift) for places in ((2, 3, 4), (0, 1, 2))]
    known += [(read(output.logits), "These are logits. They must be normalised over the vocabulary.")]
    known += [(read(plain.exp()), "These are probabilities, and not their logarithms.")]
    known += [(read(-plain), "The sign is wrong: a cross-entropy is minus the log-probability.")]
    logprobs, hidden = run(temperature=1.0)
    expect(given, logprobs, read(plain), "Normalise over the vocabulary, then pick each response token's entry.", known)

    hint = "The temperature must divide the logits before the softmax, or the loss describes a policy that never acted."
    expect(f"{given}, temperature 0.5", run(temperature=0.5)[0], read((2 * output.logits).log_softmax(-1)), hint)

    padded = torch.tensor([[3, 3, *prompt, *response]])
    counted = model(padded, attention_mask=(padded != 3).long()).logits[:, 2:].log_softmax(-1)
    known = [(read(counted), "Padding changes the result, because the model counts it. Pass `position_ids`.")]
    hint = "Padding changes the result. Pass `attention_mask` and `position_ids`, for the prompt and the response."
    expect(f"{given}, two pads on the left", run(padding=2, temperature=1.0)[0], read(plain), hint, known)

    if name == "ppo":
        hint = "If `temperature_in_logprobs` is false, the logits are not divided."
        expect(f"{given}, temperature 0.5", run(temperature=0.5, temperature_in_logprobs=False)[0], read(plain), hint)
        states = output.hidden_states[-1]
        known = [(states[:, 2:], "The critic has seen the token that it judges. Shift its states like the logits.")]
        expect(given, hidden, states[:, 1:4], "The hidden states are the last layer's, before each token.", known)
    if not logprobs.requires_grad or (name == "ppo" and not hidden.requires_grad):
        raise Mistake("A result has no gradient, so it would train nothing. Look for `detach` or `no_grad`.")

    # One logit is raised by 200, which leaves the response's tokens too little probability for a float32 to hold.
    boost = torch.tensor([0.0, 0.0, 0.0, 200.0])
    model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits + boost)
    hint = "An unlikely token's probability rounds to 0, and its logarithm is lost. Use `log_softmax`, in one step."
    right = read((output.logits + boost).log_softmax(-1))
    expect(f"{given}, 200 added to the logit of token 3", run(temperature=1.0)[0], right, hint)


def check_whiten(script: Any, _name: str) -> None:
    def example(values: list, mask: list, right: list, hint: str, known: Sequence = ()) -> None:
        got = call(script.whiten, *tensors(values), torch.tensor(mask).bool())
        expect(f"values {values}, mask {mask}", got, right, hint, known)

    together = "One mean and one variance serve the whole batch, or a good response would look like a bad one."
    known = [([[-0.7071, 0.7071]], "The variance divides by n - 1, which is PyTorch's default. It should divide by n.")]
    known += [([[-0.5, 0.5]], "You divide by the variance, and not by its square root."), ([[0, 0]], together)]
    example([[1, 5]], [[1, 1]], [[-1, 1]], "Subtract the mean, then divide by the standard deviation.", known)
    example([[1, 1], [5, 5]], [[1, 1], [1, 1]], [[-1, -1], [1, 1]], together)
    known = [([[-1, 1, 3]], "The masked entries must become 0, or `gae` would pass them on to the real tokens.")]
    hint = "Masked entries enter the mean or the variance, so padding would change the gradient. Zeros count too."
    example([[1, 5, 9]], [[1, 1, 0]], [[-1, 1, 0]], hint, known)
    example([[2, 2]], [[1, 1]], [[0, 0]], "Equal values have no variance. Without the 1e-8, the weights become NaN.")
    example([[0, 2e-4]], [[1, 1]], [[-0.7071, 0.7071]], "Add 1e-8 to the variance, before the square root.")


def check_gae(script: Any, _name: str) -> None:
    def example(rewards: list, values: list, gamma: float, lam: float, right: list, hint: str, *known: Any) -> None:
        got = call(script.gae, *tensors(rewards, values), gamma, lam)
        expect(f"rewards {rewards}, values {values}, gamma {gamma}, lam {lam}", got, right, hint, known)

    hint = "With no critic and nothing fading, a token's advantage is the sum of the rewards from it on."
    earlier = [[1, 3, 7]], "Credit runs the wrong way. A token can affect only the rewards from itself on."
    example([[1, 2, 4]], [[0, 0, 0]], 1.0, 1.0, [[7, 6, 4]], hint, earlier)
    ends = "The last token bootstraps from a value, so the critic would expect reward after the end. That value is 0."
    returns = [[2, 3]], "These are returns, which have no baseline. The advantage is the return minus the value."
    hint = "With lam = 0 the advantage is the TD error, which adds the next token's value and subtracts its own."
    example([[0, 3]], [[1, 2]], 1.0, 0.0, [[1, 1]], hint, ([[1, 3]], ends), ([[1, 2]], ends), returns)
    example([[0, 0]], [[0, 1]], 0.5, 0.0, [[0.5, -1]], "In the TD error, gamma discounts the next value.")
    example([[0, 0, 1]], [[0, 0, 0]], 1.0, 0.5, [[0.25, 0.5, 1]], "A later TD error fades by lam for each step back.")
    example([[0, 0, 1]], [[0, 0, 0]], 0.5, 1.0, [[0.25, 0.5, 1]], "A later TD error fades by gamma as well as by lam.")
    hint = "Each row is a response of its own, and each later TD error includes its values."
    example([[1, 0, 2], [0, 4, 0]], [[1, 2, 4], [0, 2, 0]], 0.5, 0.5, [[0.875, -0.5, -2], [1.5, 2, 0]], hint)


def check_policy_loss(script: Any, name: str) -> None:
    def losses(ratios: list, advantage: float, low: float, high: float, old: float = -2.0) -> tuple[str, Any, Tensor]:
        old_logprobs = torch.full((1, len(ratios)), old)
        logprobs = (old_logprobs + torch.tensor([ratios]).log()).requires_grad_()
        advantages = torch.full((1, len(ratios) if name == "ppo" else 1), float(advantage))
        clips = {"clip": low} if name == "ppo" else {"clip_low": low, "clip_high": high}
        given = f"ratios {ratios}, advantage {advantage}, " + ", ".join(f"{k} {v}" for k, v in clips.items())
        return given, call(script.policy_loss, logprobs, old_logprobs, advantages, *clips.values()), logprobs

    def example(ratios: list, advantage: float, right: list, hint: str, *known: Any, clips: Any = (0.2, 0.2)) -> None:
        given, got, _ = losses(ratios, advantage, *clips)
        expect(given, got, [right], hint, known)

    sign = [[2, 2.2]], "The sign is wrong, so the score would fall. A loss is minus the objective."
    inverted = [[-2, -1.8182]], "The ratio is upside down, so the score would fall. It is new over old."
    hint = "Inside the clip range the loss is -advantage * ratio, and the ratio is exp(logprobs - old_logprobs)."
    example([1.0, 1.1], 2, [-2, -2.2], hint, sign, inverted)
    smaller = [[-3, -1.6]], "You take the smaller loss, so nothing limits a step. Minus a minimum is a maximum."
    unclipped = [[-3, -1]], "Nothing is clipped, so a token would be moved without limit."
    always = [[-2.4, -1.6]], "You always use the clipped term, so a token that has moved the wrong way is stuck."
    example([1.5, 0.5], 2, [-2.4, -1], "Clamp the ratio itself, around 1.", smaller, unclipped, always)
    hint = "A negative advantage is clipped on the wrong side. Multiply by the advantage before you compare the terms."
    example([1.5, 0.5], -2, [3, 1.6], hint)
    low, high = (0.1, 0.1) if name == "ppo" else (0.1, 0.3)
    hint = "Use the argument `clip`." if name == "ppo" else "The range is from 1 - clip_low to 1 + clip_high."
    example([1.5], 2, [-2 * (1 + high)], hint, clips=(low, high))
    example([0.5], -2, [2 * (1 - low)], hint, clips=(low, high))
    given, got, _ = losses([1.0, 1.1], 2, 0.2, 0.2, old=-120.0)
    hint = (
        "The ratio is wrong for an unlikely token, whose probability rounds to 0 or is swamped by a constant\n"
        "that you add. Subtract the log-probabilities first, and then take one exponential."
    )
    expect(f"{given}, old_logprobs -120", got, [[-2, -2.2]], hint)
    given, got, logprobs = losses([1.0, 1.1], 2, 0.2, 0.2)
    expect_gradient(f"{given}; the gradient by logprobs", got, logprobs, [[-2, -2.2]], [detached_copy([-2, -2.2])])
    for advantage, right in (2, [-2, 0, -1]), (-2, [2, 3, 0]):
        given, got, logprobs = losses([1.0, 1.5, 0.5], advantage, 0.2, 0.2)
        expect_gradient(f"{given}; the gradient by logprobs", got, logprobs, [right])


def check_value_loss(script: Any, _name: str) -> None:
    def example(values: list, target: float, right: list, hint: str, *known: Any) -> tuple[str, Tensor, Tensor]:
        now, old, returns = tensors([values], [[1, 1]], [[target, target]])
        given = f"values {values}, old values 1, returns {target}, clip 0.5"
        got = call(script.value_loss, now.requires_grad_(), old, returns, 0.5)
        expect(given, got, [right], hint, known)
        return given, got, now

    half = [[9, 9]], "The factor of one half is missing, which would double the critic's weight in the loss."
    around = [[6.125, 6.125]], "The values are clipped around 0, so the critic would stall. Clip around the old ones."
    example([1, 1], 4, [4.5, 4.5], "A value that has not moved costs half its squared error.", half, around)
    smaller = [[6.125, 2]], "You take the smaller error, so nothing limits a step. Take the larger."
    unclipped = [[8, 2]], "Nothing is clipped, so the critic may move without limit on one rollout."
    always = [[6.125, 3.125]], "You always use the clipped copy, so a value that has moved the wrong way is stuck."
    hint = "The clipped copy stays between old_values - clip and old_values + clip."
    example([2, 0], -2, [8, 3.125], hint, smaller, unclipped, always)
    given, got, values = example([2, 0], 4, [3.125, 8], hint)
    expect_gradient(f"{given}; the gradient by values", got, values, [[0, -4]])
    given, got, values = example([1.25, 0.75], 4, [3.78125, 5.28125], hint)
    expect_gradient(f"{given}; the gradient by values", got, values, [[-2.75, -3.25]], [detached_copy([-2.75, -3.25])])


def check_group_advantages(script: Any, _name: str) -> None:
    def example(scores: list, right: list, hint: str, *known: Any) -> None:
        expect(f"scores {scores}", call(script.group_advantages, *tensors(scores)), right, hint, known)

    own = "Each row needs its own mean and standard deviation, or an easy prompt would look like a good response."
    known = [([[-1.2247, 0, 1.2247]], "The standard deviation divides by G. Here it should divide by G - 1.")]
    known += [([[-2, 0, 2]], "The scores are centred but not scaled, so the reward's units would set the step's size.")]
    known += [([[-0.5, 0, 0.5]], "You divide by the variance, and not by its square root."), ([[NAN] * 3], own)]
    known += [([[0.5, 1.5, 2.5]], "There is no baseline, so every response would be reinforced. Subtract the mean.")]
    example([[1, 3, 5]], [[-1, 0, 1]], "Subtract the mean, then divide by the standard deviation.", *known)
    example([[1, 3, 5], [30, 20, 10], [0, 2, 1]], [[-1, 0, 1], [1, 0, -1], [-1, 1, 0]], own)
    example([[1, 1, 1]], [[0, 0, 0]], "This group has zero variance. Without the 1e-4, the weights become NaN.")
    example([[0, 1e-4, 2e-4]], [[-0.5, 0, 0.5]], "Add 1e-4 to the standard deviation, after the square root.")


def check_k3(script: Any, _name: str) -> None:
    log_ratio = torch.tensor([[0.0, 1.0, -1.0]], requires_grad=True)
    given, got = f"log_ratio {shown(log_ratio)}", call(script.k3, log_ratio)
    known = [([[0, 1.0, -1.0]], "This is the log-ratio alone. As a loss it holds nothing back, so the KL would climb.")]
    known += [([[0, 0.7183, 0.3679]], "The two models are swapped. `log_ratio` is log pi - log pi_ref.")]
    known += [([[0, 2.7183, -1.6321]], "The two models are swapped in the exponential, which should be pi_ref / pi.")]
    expect(given, got, [[0, 0.3679, 0.7183]], "It is 0 where the models agree, and positive elsewhere.", known)
    expect_gradient(f"{given}; the gradient", got, log_ratio, [[0, 0.6321, -1.7183]])


CHECKS = {
    "find_stops": check_find_stops,
    "forward": check_forward,
    "whiten": check_whiten,
    "gae": check_gae,
    "group_advantages": check_group_advantages,
    "policy_loss": check_policy_loss,
    "value_loss": check_value_loss,
    "k3": check_k3,
}
