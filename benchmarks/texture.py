"""Time the texture layer and a training step against a reference loop over the pooling fields."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import create_parser, load_sample, measure_median_seconds, save_results

import foveate
from foveate.core.memory import retain_freed_memory
from foveate.models.architecture import Architecture
from foveate.workflows.train.config import TrainingConfig
from foveate.workflows.train.trainer import Trainer

sys.path.append(str(Path(__file__).parents[1] / "tests/foveations"))
from texture_reference import apply_reference_transform


def time_after_warm_up(function, repeats):
    function()
    return measure_median_seconds(function, repeats=repeats)


def build_row(task, loop_seconds, seconds):
    times = {"loop_ms": 1000 * loop_seconds, "foveate_ms": 1000 * seconds}
    return {"task": task, **times, "speed_up": loop_seconds / seconds}


def run_forward_backward(transform, inputs):
    return torch.autograd.grad(transform(*inputs), inputs, inputs[0])


def main():
    options = create_parser(__doc__, image_count=16).parse_args()
    retain_freed_memory()
    layer, rows = foveate.TextureTransform(), []
    fields = layer.compute_fields((34, 34))

    def apply_loop(features, noise_features, keys=None):
        return apply_reference_transform(features, noise_features, fields)

    for count in (1, 4):
        shape = count, 512, 34, 34
        inputs = [torch.rand(shape, device=options.device, requires_grad=True) for _ in range(2)]
        loop_seconds, seconds = (
            time_after_warm_up(partial(run_forward_backward, transform, inputs), 5)
            for transform in (apply_loop, layer)
        )
        rows.append(build_row(f"layer, batch {count}", loop_seconds, seconds))

    classes = tuple(foveate.Dataset.open(options.data).labels)
    model = Architecture(texture="ftt").create_classifier(classes).to(options.device)
    images, labels = load_sample(options.data, model, options.images, options.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=5e-4)

    def run_reference_step():
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    repeats = 2 if options.device == "cpu" else 5
    model.network.transform.forward = apply_loop
    loop_seconds = time_after_warm_up(run_reference_step, repeats)
    del model.network.transform.forward
    optimizer.state.clear()
    trainer, losses = Trainer(model, foveate.CenterCrop(), TrainingConfig()), []

    def run_trainer_step():
        losses.append(trainer.train_step(foveate.Batch.of(images), labels)[0])

    for dtype in ("bfloat16", "float32"):
        trainer.low_precision = dtype == "bfloat16"
        seconds = time_after_warm_up(run_trainer_step, repeats)
        rows.append(build_row(f"training step, {dtype}", loop_seconds, seconds))
    print(
        "Loss on the batch at each step:", [round(float(loss) / len(labels), 3) for loss in losses]
    )
    save_results("texture", options, rows)


if __name__ == "__main__":
    main()
