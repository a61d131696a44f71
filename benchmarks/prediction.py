"""Time a prediction with each foveation, against plain passes over the same views."""

import torch
from common import create_parser, save_results, time_call

import foveate
from foveate.core.memory import retain_freed_memory
from foveate.foveations.parsing import get_foveation_classes

REPEAT_COUNT = 3


@torch.no_grad()
def time_foveation(model, foveation, images):
    """Return the time, and its ratio to that of as many plain passes in equally large batches."""
    defended = foveate.Foveated(model, foveation)
    batch_size = max(1, (128 if images.pixels.is_cuda else 9) // foveation.views)
    batches = [images[indices] for indices in torch.arange(len(images)).split(batch_size)]
    passes = [defended.views(batch).pixels for batch in batches]
    if foveation.needs_saliency:
        passes += [views[: len(batch)] for views, batch in zip(passes, batches, strict=True)]
    timings = [
        (time_call(list, map(defended, batches))[0], time_call(list, map(model, passes))[0])
        for _ in range(REPEAT_COUNT)
    ]
    seconds, plain_seconds = map(min, zip(*timings, strict=True))
    return {"seconds": seconds, "over_plain_passes": seconds / plain_seconds}


def main():
    options = create_parser(__doc__, image_count=6).parse_args()
    retain_freed_memory()
    model = foveate.load_model(weights=options.weights, device=options.device)
    dataset = foveate.Dataset.open(options.data, model.classes).sample(options.images)
    images = next(dataset.chunks(options.images)).images.to(options.device)
    rows = [
        {"foveation": name} | time_foveation(model, foveation_class(), images)
        for name, foveation_class in get_foveation_classes().items()
    ]
    save_results("prediction", options, rows)


if __name__ == "__main__":
    main()
