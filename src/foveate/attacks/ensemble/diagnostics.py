"""The self-checks that need an experiment of their own. Each returns a mask of flagged `rows`."""

import math

import torch
from torch import Tensor

from foveate.attacks.pgd import PGD
from foveate.data.per_image import unsqueeze_chw
from foveate.evaluation.goal import mask_reject_class
from foveate.evaluation.judge import Judge
from foveate.threats import Linf

_MIN_CHANGE = 0.5 / 255  # a model that ignores a smaller change may only be rounding to 8 bits
_BISECTION_STEPS = 8
_JUMP_FRACTION = 0.8  # of the reject logit's total rise; a larger jump indicates a hard threshold


def is_robust_frozen(judge: Judge, rows: Tensor, step_factor: float) -> Tensor:
    """Flag images where PGD on a known sample gains under half as much as the stored example."""
    steps = math.ceil(3 * max(1, step_factor))
    attack = PGD(steps=steps, loss="margin", cools=False, frozen=True, stop_early=False)
    images = attack.keyed(judge, rows)
    clean_margins, stored_margins, frozen_margins = (
        judge.goal[rows].margin(judge.runner.estimate(images.with_pixels(pixels)))
        for pixels in (images.pixels, judge.examples(rows), _run_descent(attack, judge, rows))
    )
    frozen_gain, stored_gain = clean_margins - frozen_margins, clean_margins - stored_margins
    return (frozen_margins > 0) & (frozen_gain < stored_gain / 2)


def is_robust_unbounded(judge: Judge, rows: Tensor, step_factor: float) -> Tensor:
    """Flag images that withstand PGD with no budget and no mask (a mask may allow no example)."""
    max_eps = float(judge.threat.size(torch.ones_like(judge.source.pixels[:1])))
    judge = judge.aside(rows, judge.threat.ball.at(max_eps))
    steps = math.ceil(50 * max(1, step_factor))
    attack = PGD(steps=steps, step_size=0.02 * judge.threat.radius, softness=0.3)
    attack.search(judge, judge.everyone())
    return judge.ruling().accuracy > 0.5


def has_constant_logits(judge: Judge, rows: Tensor) -> Tensor:
    """Flag images whose logits neither the stored example nor full-budget noise changes at all."""
    threat, images = judge.threat[rows], judge.source[rows].seeded(judge.seed, "no-effect")
    noise = threat.step(images.noise(images.draw_keys()))
    noisy = threat.project(images.pixels.add(noise, alpha=threat.radius), images.pixels)
    clean_logits, *perturbed_logits = (
        judge.runner.logits(images.with_pixels(pixels))
        for pixels in (images.pixels, noisy, judge.examples(rows))
    )
    is_unchanged = (torch.stack(perturbed_logits) == clean_logits).all(2).all(0)
    return is_unchanged & (Linf().size(noisy - images.pixels) > _MIN_CHANGE)


def has_hard_threshold(judge: Judge, rows: Tensor) -> Tensor:
    """Flag images where a short attack ends rejected, and the reject logit jumps on the way."""
    images, reject = judge.source[rows].seeded(judge.seed, "detector"), judge.goal.reject
    examples = _run_descent(PGD(steps=10, stop_early=False, softness=0), judge, rows)

    def compute_reject_lead(weights: Tensor) -> Tensor:
        pixels = images.pixels.lerp(examples, unsqueeze_chw(weights))
        logits = judge.runner.logits(images.with_pixels(pixels))
        return (logits[:, reject] - mask_reject_class(logits, reject).amax(1)).clamp(-1e30, 1e30)

    low, high = images.pixels.new_zeros(len(rows)), images.pixels.new_ones(len(rows))
    clean_lead, final_lead = compute_reject_lead(low), compute_reject_lead(high)
    for _ in range(_BISECTION_STEPS):
        is_rejected = compute_reject_lead(middle := (low + high) / 2) > 0
        low, high = low.where(is_rejected, middle), middle.where(is_rejected, high)
    jump = compute_reject_lead(high) - compute_reject_lead(low)
    return (clean_lead < 0) & (final_lead > 0) & (jump > _JUMP_FRACTION * (final_lead - clean_lead))


def _run_descent(attack: PGD, judge: Judge, rows: Tensor) -> Tensor:
    """Return the last iterates of `attack` on `rows`, without offering them to `judge`."""
    examples = judge.examples()
    for state in attack.descend(judge, rows):
        examples[state.rows] = state.pixels
    return examples[rows]
