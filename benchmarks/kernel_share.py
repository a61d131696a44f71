"""Measure the share of the default audit's time that the network's own passes take, on a CPU."""

import tempfile
import time
from collections import Counter
from unittest.mock import patch

from common import create_parser, save_results, time_call

import foveate
from foveate.gradients.rectifiers import _RectifierRecorder
from foveate.models.classifier import Classifier


def measure_audit(options):
    """Return the audit's seconds, and those of the network's forward and backward passes."""
    seconds, forward, soften = Counter(), Classifier.forward, _RectifierRecorder._compute_derivative

    def run_timed_forward(network, images):
        pixels, backward_starts = foveate.Batch.wrap(images).pixels, []
        elapsed, logits = time_call(forward, network, images)
        seconds["forward"] += elapsed
        if logits.requires_grad and pixels.requires_grad:
            logits.register_hook(lambda _: backward_starts.append(time.perf_counter()))
            pixels.register_hook(
                lambda _: seconds.update(backward=time.perf_counter() - backward_starts.pop())
            )
        return logits

    def run_timed_softening(*arguments):  # it runs within the forward pass, but is the attack's
        elapsed, derivative = time_call(soften, *arguments)
        seconds["forward"] -= elapsed
        return derivative

    model = foveate.load_model(weights=options.weights)
    with (
        patch.object(Classifier, "forward", run_timed_forward),
        patch.object(_RectifierRecorder, "_compute_derivative", run_timed_softening),
        tempfile.TemporaryDirectory() as directory,
    ):
        total, _ = time_call(
            foveate.audit, options.data, model, limit=options.images, out=directory
        )
    return total, seconds


def main():
    options = create_parser(__doc__, image_count=40).parse_args()
    total, seconds = measure_audit(options)
    row = {"seconds": total, **{f"{name}_seconds": value for name, value in seconds.items()}}
    save_results("kernel-share", options, [row | {"share": seconds.total() / total}])


if __name__ == "__main__":
    main()
