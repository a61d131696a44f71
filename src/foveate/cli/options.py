"""Options that several commands share, and the forwarding of options to the library."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import foveate

Command = Callable[..., Any]
ModelLoader = Callable[[Any], Any]  # takes the data, from which a plain module's input size is read

DATA_HELP = "An image file or directory, a label file, .npz or Parquet."
MODEL_HELP = (
    "A timm name, torchvision:NAME, a Hugging Face OWNER/NAME, a run directory or checkpoint of "
    "foveate train, or module:factory."
)
DEFAULT_MODEL = "resnet18.a1_in1k"  # that of `load_model`, which cannot be imported without torch

Data = Annotated[Path | None, Argument(help=f"{DATA_HELP} [default: the bundled photos]")]
Out = Annotated[Path, Option(help="The run directory. Repeat the command to resume the run.")]
AsJson = Annotated[bool, Option("--json", help="Print summary.json instead of tables.")]
TopK = Annotated[int, Option(help="An image is correct if its label is in the top k classes.")]
Reject = Annotated[
    int | None, Option(help="Index of a detector's reject class, which is not an attack success.")
]
Effort = Annotated[str, Option(help="Effort of the adaptive attack: quick, standard or thorough.")]
Norm = Annotated[str, Option(help="Norm of the budget: linf or l2.")]
FoveationSpec = Annotated[
    str | None,
    Option(help="A foveation, such as random-crop:fixations=3. [default: the model's own, if any]"),
]
Limit = Annotated[
    int | None, Option(help="Use a seeded sample of this many images. [default: all]")
]
First = Annotated[int | None, Option(help="Use only the first N images, in the standard order.")]
Device = Annotated[str, Option(help="The device: auto, cpu, cuda, cuda:N or mps.")]
FileColumn = Annotated[
    str | None, Option(help="The label file's column of file names. [default: detected]")
]
LabelColumn = Annotated[
    str | None, Option(help="The label file's column of labels. [default: detected]")
]


def collect_loading_options(
    weights: Annotated[
        Path | None, Option(help="A local weights file; FILE:KEY selects one of its state dicts.")
    ] = None,
    input_size: Annotated[
        int | None, Option(help="Side of the network's input in pixels. [default: the model's]")
    ] = None,
    normalize: Annotated[
        str | None,
        Option(help="imagenet, none, or MEAN,STD as 2 or 6 numbers. [default: the model's]"),
    ] = None,
    classes: Annotated[
        Path | None, Option(help="A text or JSON file of class names, in the model's output order.")
    ] = None,
    channels: Annotated[
        int | None, Option(help="Input channels: 1 (grey) or 3. [default: the model's]")
    ] = None,
    device: Device = "auto",
) -> dict[str, Any]:
    return dict(locals())


def create_model_loader(
    *,
    model: Annotated[str, Option(help=MODEL_HELP)] = DEFAULT_MODEL,
    loading_options: dict[str, Any],
) -> ModelLoader:
    return lambda data: foveate.load_model(model, data=data, **loading_options)


def collect_run_options(
    limit: Limit = None,
    first: First = None,
    size: Annotated[
        int | None,
        Option(
            help="Resize and crop images to this side in pixels before the attack, as published "
            "benchmarks do. [default: the network's input for --patch or --sigma, otherwise off]"
        ),
    ] = None,
    seed: Annotated[int, Option(help="Seed of the image sample and of all random samples.")] = 0,
    longest_side: Annotated[
        int | None,
        Option(help="Downscale larger images to this many pixels. [default: at least 512]"),
    ] = None,
    box_frame: Annotated[
        str | None,
        Option(help="Coordinate frame of boxes on images that EXIF rotates: stored or upright."),
    ] = None,
    file_column: FileColumn = None,
    label_column: LabelColumn = None,
    restrict_classes: Annotated[
        bool, Option("--restrict-classes", help="Predict only among the classes in the data.")
    ] = False,
    allow_chance: Annotated[
        bool, Option("--allow-chance", help="Continue even if clean accuracy is at chance level.")
    ] = False,
    batch_size: Annotated[
        int | None, Option(help="Images per pass. [default: chosen for the model and device]")
    ] = None,
) -> dict[str, Any]:
    return dict(locals())


def parse_gate_options(
    fail_under: Annotated[
        str | None,
        Option(
            metavar="PERCENT",
            help="Exit with 3 if an adaptive or certified accuracy is below this, or unreliable.",
        ),
    ] = None,
    fail_under_clean: Annotated[
        str | None, Option(metavar="PERCENT", help="Exit with 3 if a clean accuracy is below this.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(help="Exit with 3 if an accuracy is lower than in this run directory.")
    ] = None,
    max_drop: Annotated[
        str | None, Option(metavar="POINTS", help="The drop that --baseline allows. [default: 0]")
    ] = None,
    max_skipped: Annotated[
        str | None,
        Option(metavar="PERCENT", help="Skipped files that a gate allows. [default: 10]"),
    ] = None,
) -> Any:
    """Return a `Gate`, or None if no limit is set. Invalid limits raise before the run starts."""
    limits = list(locals().values())  # in the order of the parameters of `Gate`
    if all(limit is None for limit in limits):
        return None
    from foveate.results.gate import Gate  # imports pandas

    return Gate(*limits)


# A parameter with one of these names stands for the function's options, and receives its result.
_OPTION_GROUPS: dict[str, Command] = {
    "gate": parse_gate_options,
    "load_model": create_model_loader,
    "loading_options": collect_loading_options,
    "run_options": collect_run_options,
}


def expand_option_groups(command: Command) -> Command:
    """Return `command` with each parameter in `_OPTION_GROUPS` replaced by that group's options."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if name in _OPTION_GROUPS:
            groups[name] = expand_option_groups(_OPTION_GROUPS[name])
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**options: Any) -> Any:
        for name, group in groups.items():
            group_options = {key: options.pop(key) for key in inspect.signature(group).parameters}
            options[name] = group(**group_options)
        return command(**options)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def select_arguments(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the library's keyword arguments from `parameters`, the `locals()` of a command.

    A command's parameters must have the library's names. None selects the library's default.
    """
    return {
        name: value
        for name, value in (parameters | parameters.get("run_options", {})).items()
        if name not in (*_OPTION_GROUPS, "as_json") and value is not None
    }


def open_dataset(arguments: dict[str, Any]) -> Any:
    """Open the data once for both the model and the run, before the slower loading of the model."""
    columns = {name: arguments.get(name) for name in ("file_column", "label_column")}
    return foveate.Dataset.open(arguments["data"], **columns) if "data" in arguments else None
