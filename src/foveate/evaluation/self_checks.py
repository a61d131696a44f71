"""The self-checks for gradient masking (Carlini et al. 2019) and their failure thresholds."""

from collections.abc import Mapping

# What each failure means. Runs store the keys.
CHECK_DESCRIPTIONS = {
    "one-step": "a one-step attack outperformed the iterative attacks",
    "transfer": "examples transferred from the undefended model outperformed white-box attacks",
    "gradient-free": "a gradient-free attack outperformed the gradient-based attacks",
    "more-effort": "more attack steps still lowered the accuracy",
    "skipped": "a stage fooled an image that its margin threshold would have excluded",
    "unbounded": "accuracy did not fall to zero with an unbounded budget",
    "frozen": "the attack failed even with the model's randomness fixed",
    "no-gradient": "no gradient reached the image",
    "no-effect": "no perturbation changed the model's logits, as if they were cached",
    "hard-detector": "a hard threshold rejected examples, and its score had no usable gradient",
}
RANDOM_MODEL_CHECKS = ("frozen",)  # never run on a deterministic model
_TOLERANCES = {  # the count and the fraction of the images that a check may flag without failing
    "more-effort": (2, 1 / 30),  # more steps always fool a few borderline images
    "skipped": (0, 0),  # it runs on only a small subset of the excluded images
}


def get_failed_checks(flag_counts: Mapping[str, int], image_count: int) -> tuple[str, ...]:
    """Return the checks that flagged too many images: by default at least two, and over 2%."""
    failed_checks = []
    for check in CHECK_DESCRIPTIONS:
        count, fraction = _TOLERANCES.get(check, (1, 1 / 50))
        if flag_counts.get(check, 0) > max(min(count, image_count - 1), fraction * image_count):
            failed_checks.append(check)
    return tuple(failed_checks)
