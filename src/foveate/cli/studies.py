"""The commands `reproduce crops`, `reproduce texture` and `leaderboard`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import foveate
from foveate.cli import options
from foveate.cli.console import create_console, show_progress
from foveate.cli.train import TrainingData


def _run_study(study: Callable[..., Path], arguments: dict[str, Any]) -> None:
    with show_progress() as progress:
        page = study(progress=progress, **arguments)
    create_console().print(f"Report: {page}")


def run_crops_study(
    *,
    data: Annotated[Path, Argument(help="Labelled images with object boxes.")],
    out: options.Out,
    models: Annotated[
        list[str] | None,
        Option(
            "--model", help=f"{options.MODEL_HELP} Repeatable. [default: {options.DEFAULT_MODEL}]"
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            help="An experiment to run: minimum, fixed-norm, growth, shrink, scores, masks, "
            "saliency, norms, gallery, many-foveations or success-map; repeatable. [default: all]"
        ),
    ] = None,
    top_k: options.TopK = 5,
    loading_options: dict[str, Any],
    run_options: dict[str, Any],
) -> None:
    """Run the crop experiments of Luo and colleagues (2015)."""
    arguments = options.select_arguments(locals())
    arguments["data"] = dataset = options.open_dataset(arguments)
    names = models or [options.DEFAULT_MODEL]
    networks = [foveate.load_model(name, data=dataset, **loading_options) for name in names]
    _run_study(foveate.reproduce_crops, arguments | {"models": networks})


def run_texture_study(
    data: TrainingData,
    out: options.Out,
    preset: Annotated[
        str, Option(help="small (quarter width, 128 px) or paper (full width, 256 px).")
    ] = "small",
    variants: Annotated[
        list[str] | None,
        Option("--variant", help="control, ftt, random or fixed; repeatable. [default: all]"),
    ] = None,
    seeds: Annotated[
        int | None, Option(help="Networks per variant. [default: 3; with --preset paper, 10]")
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Run the texture transform study of Gant and colleagues (2021)."""
    _run_study(foveate.reproduce_texture, options.select_arguments(locals()))


def run_leaderboard(
    data: TrainingData,
    out: options.Out,
    search: Annotated[
        bool, Option("--search", help="Rank candidate settings on held-out training images.")
    ] = False,
    entries: Annotated[
        list[str] | None,
        Option(
            "--foveation",
            help="A foveation to rank beside the controls; repeatable. [default: built-in list]",
        ),
    ] = None,
    limit: Annotated[
        int | None, Option(help="Number of images to attack. [default: 500; with --search, 200]")
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Train, audit and rank one network for each defence."""
    arguments = options.select_arguments(locals())
    arguments["entries"] = [{"foveation": name} for name in entries] if entries else None
    _run_study(foveate.leaderboard, arguments)
