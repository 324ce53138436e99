"""What the hand-outs and the grader know about each paper. The settings that are graded come from its reference run."""

from typing import NamedTuple


class Method(NamedTuple):
    title: str
    arxiv: str
    fields: str  # what the hand-out adds to `Config`, under the names that case.json uses
    checklist: str  # what to look at when no known mistake fits
    tolerance: float | None = None  # if unset, that of every other replay


METHODS = {
    "sapo": Method(
        "SAPO, a soft gate in place of the clip",
        "2511.20347",
        "temperature_pos: float = 1.0  # the gate's temperature for a positive advantage\n"
        "temperature_neg: float = 1.05  # and for any other\n",
        "Check what goes into the sigmoid, the factor before it, and what chooses between the two temperatures.",
    ),
    "top_entropy": Method(
        "training on the tokens of highest entropy",
        "2506.01939",
        "quantile: float = 0.2  # the fraction of tokens that the policy loss keeps\n",
        "Check which distribution the entropy is of, which tokens set the cut-off, and what the weight multiplies.",
        tolerance=5e-3,  # Rounding alone can move these weights by 1e-3.
    ),
    "off_policy_mask": Method(
        "off-policy sequence masking",
        "2512.02556",
        "threshold: float = 0.1  # the divergence above which a response can be masked\n",
        "Check the divergence's sign, which tokens it averages, which responses can be masked, and what is masked.",
    ),
}
