"""The commands `predict`, `show` and `export`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import foveate
from foveate.cli import options
from foveate.cli.console import create_console

Seed = Annotated[int | None, Option(help="Seed of the random samples. [default: unpredictable]")]


def run_predict(
    *,
    images: Annotated[list[Path], Argument(help=f"{options.DATA_HELP} One or more.")],
    foveation: options.FoveationSpec = None,
    top_k: Annotated[int, Option(help="Number of classes to list.")] = 5,
    seed: Seed = None,
    first: options.First = None,
    as_json: Annotated[bool, Option("--json", help="Print the predictions as JSON.")] = False,
    load_model: options.ModelLoader,
) -> None:
    """List each image's top classes and their probabilities.

    Also counts the fixations that agree with the top class. Exits with 1 if any image is unusable.
    """
    arguments = options.select_arguments(locals())
    predictions = foveate.predict(model=load_model(images[0]), **arguments)
    if as_json:
        print(json.dumps([asdict(prediction) for prediction in predictions], indent=2))
    for prediction in predictions:
        file, count = prediction.file, prediction.fixations
        if not prediction.top:
            create_console(stderr=True).print(f"Error: cannot use {file}: {prediction.problem}.")
        elif not as_json:
            agreement = f"{round(prediction.agreement * count)} of {count} fixations agree"
            print(f"{file} ({agreement})" if count > 1 else file)
            for score in prediction.top:
                print(f"  {score.probability:6.1%}  {score.name}")
    raise Exit(any(not prediction.top for prediction in predictions))


def run_show(
    *,
    image: Annotated[Path, Argument(help="An image file.")],
    foveation: Annotated[
        str | None,
        Option(help="A foveation, or all for a gallery. [default: the model's, or saliency-crop]"),
    ] = None,
    seed: Seed = None,
    texture_layer: Annotated[
        str | None, Option(help="Insert the texture transform after this layer, such as layer2.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The PNG file to write. [default: IMAGE-FOVEATION.png]")
    ] = None,
    load_model: options.ModelLoader,
) -> None:
    """Draw an image's fixations and the network's views of it."""
    print(foveate.show(model=load_model(image), **options.select_arguments(locals())))


def run_export(
    *,
    out: Annotated[Path, Option(help="The file to write, ending in .onnx or .pt2.")],
    foveation: options.FoveationSpec = None,
    size: Annotated[
        int | None, Option(help="Side of the input images in pixels. [default: the network's]")
    ] = None,
    load_model: options.ModelLoader,
) -> None:
    """Export a defended model that runs without foveate."""
    print(foveate.export(load_model(None), **options.select_arguments(locals())))
