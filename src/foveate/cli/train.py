"""The command `train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import foveate
from foveate.cli import options
from foveate.cli.console import create_console, show_progress

TrainingData = Annotated[
    Path,
    Argument(
        help="Class directories, a label file, .npz or Parquet. Without train and val splits, a "
        "tenth is held out for validation."
    ),
]
_EPOCH_LINE = (
    "epoch {epoch}: training loss {train_loss:.3f}, accuracy {train_accuracy:.1%}; "
    "validation loss {validation_loss:.3f}, accuracy {validation_accuracy:.1%}"
)


def run_train(
    data: TrainingData,
    out: options.Out,
    preset: Annotated[
        str | None, Option(help="paper, small or small-foveated. [default: paper]")
    ] = None,
    model: Annotated[
        str | None, Option(help="gant-vgg11, small-resnet or a timm name. [default: gant-vgg11]")
    ] = None,
    width: Annotated[
        float | None, Option(help="Channel multiplier; not for timm models. [default: 1]")
    ] = None,
    input_size: Annotated[
        int | None, Option(help="Side of the network's input in pixels. [default: the model's]")
    ] = None,
    texture: Annotated[
        str | None, Option(help="Texture transform: none, ftt, random or fixed. [default: none]")
    ] = None,
    texture_layer: Annotated[
        str | None, Option(help="The layer that the transform follows; required for timm models.")
    ] = None,
    texture_scale: Annotated[
        float | None, Option(help="Growth of pooling fields with eccentricity. [default: 0.4]")
    ] = None,
    texture_strength: Annotated[
        float | None, Option(help="Multiplier of the paper's texture strength. [default: 1]")
    ] = None,
    foveation: Annotated[
        str | None, Option(help="A foveation to train through, such as retinal. [default: none]")
    ] = None,
    pretrained: Annotated[
        bool | None, Option("--pretrained", help="Fine-tune a timm model's published weights.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Number of epochs. [default: 30]")] = None,
    batch_size: Annotated[
        int | None, Option(help="Images per step, over all processes. [default: 16]")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="Peak SGD rate. [default: 0.001]")] = None,
    momentum: Annotated[float | None, Option(help="SGD momentum. [default: 0.9]")] = None,
    weight_decay: Annotated[float | None, Option(help="L2 penalty. [default: 0.0005]")] = None,
    schedule: Annotated[
        str | None, Option(help="cosine, or paper (halved at epochs 15 and 30). [default: paper]")
    ] = None,
    augment: Annotated[bool | None, Option(help="Random crops and flips. [default: off]")] = None,
    adversarial_eps: Annotated[
        str | None,
        Option(help="L-infinity budget of adversarial training, such as 4/255. [default: 0]"),
    ] = None,
    adversarial_steps: Annotated[
        int | None, Option(help="PGD steps per example. [default: 3]")
    ] = None,
    agreement: Annotated[
        float | None, Option(help="Weight of a consistency loss between two samples. [default: 0]")
    ] = None,
    sigma: Annotated[
        float | None, Option(help="Deviation of added noise, as in certify --sigma. [default: 0]")
    ] = None,
    seed: Annotated[
        int | None, Option(help="Seed of the initial weights and all random samples. [default: 0]")
    ] = None,
    keep: Annotated[
        list[int] | None, Option(help="Also keep this epoch's checkpoint; repeatable.")
    ] = None,
    limit: options.Limit = None,
    validation_limit: Annotated[
        int | None, Option(help="Use a sample of this many validation images. [default: all]")
    ] = None,
    first: options.First = None,
    file_column: options.FileColumn = None,
    label_column: options.LabelColumn = None,
    device: options.Device = "auto",
) -> None:
    """Train a network, with or without a foveation.

    The defaults shown are those of the preset paper. An option overrides its preset's value.
    """
    arguments = options.select_arguments(locals())
    console = create_console()
    with show_progress() as progress:
        result = foveate.train(
            progress=progress, log=lambda row: console.print(_EPOCH_LINE.format(**row)), **arguments
        )
    for problem in result.problems:
        console.print(f"Left out {problem['file']}: {problem['reason']}.")
    console.print(f"For accuracy under attack, run: foveate audit DATA --model {result.folder}")
