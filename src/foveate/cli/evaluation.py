"""The commands that evaluate a model's robustness: `audit`, `certify`, `attack` and `report`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import foveate
from foveate.cli import options
from foveate.cli.console import create_console, print_result, print_table, show_progress
from foveate.core.errors import require
from foveate.runs.written_files import WrittenFiles

_GATE_EXIT_STATUS = 3
_PATCH_HELP = "Attack with a square patch of this side in pixels, instead of --eps and --norm."


def run_audit(
    *,
    data: options.Data = None,
    foveations: Annotated[
        list[str] | None,
        Option(
            "--foveation",
            help="A foveation to audit, such as random-crop:fixations=3; repeatable. [default: "
            "the model's own; or, without --defence, none, random-crop and saliency-crop]",
        ),
    ] = None,
    defences: Annotated[
        list[str] | None,
        Option(
            "--defence",
            metavar="NAME=module:function",
            help="A function that takes the model and returns a defended one; repeatable.",
        ),
    ] = None,
    eps: Annotated[
        list[str] | None,
        Option(
            help="A budget for pixels in [0, 1]; repeatable. [default: 1/255, 2/255, 4/255; "
            "for l2, 0.25, 0.5, 1; on the bundled photos, 0.25/255, 1/255, 2/255]"
        ),
    ] = None,
    norm: options.Norm = "linf",
    patch: Annotated[list[int] | None, Option(help=f"{_PATCH_HELP} Repeatable.")] = None,
    top_k: options.TopK = 1,
    reject: options.Reject = None,
    effort: options.Effort = "standard",
    out: Annotated[
        Path | None, Option(help="The run directory. [default: foveate-audit-ID]")
    ] = None,
    scoring_draws: Annotated[int, Option(help="Samples on which a random model is scored.")] = 4,
    minimal: Annotated[bool, Option(help="Also run Luo et al.'s minimum-norm attack.")] = True,
    save_examples: Annotated[
        bool, Option("--save-examples", help="Store every adversarial example without rounding.")
    ] = False,
    as_json: options.AsJson = False,
    gate: Any,
    load_model: options.ModelLoader,
    run_options: dict[str, Any],
) -> None:
    """Measure each defence's accuracy under adaptive attack.

    Also measures clean accuracy, and accuracy under attacks that ignore the defence. The adaptive
    figure is an upper bound on robust accuracy. Repeat the command to resume or extend a run.
    """
    arguments = options.select_arguments(locals()) | {"defences": _parse_defences(defences or [])}
    _run_and_print(foveate.audit, arguments, load_model, gate, as_json)


def _parse_defences(specs: list[str]) -> dict[str, str]:
    defences = {}
    for spec in specs:
        name, _, function = spec.rpartition("=")
        require(name and ":" in function, f"--defence must be NAME=module:function, got {spec!r}.")
        require(name not in defences, f"Two defences are named {name!r}. Rename one.")
        defences[name] = function
    return defences


def run_certify(
    *,
    data: options.Data = None,
    patch: Annotated[
        int | None, Option(help="Certify against a square patch of this side in pixels.")
    ] = None,
    sigma: Annotated[
        float | None,
        Option(help="Certify in L2 with Gaussian noise of this deviation, for pixels in [0, 1]."),
    ] = None,
    foveation: options.FoveationSpec = None,
    top_k: options.TopK = 1,
    views: Annotated[
        str | None, Option(help="With --patch: crops, masks or both. [default: both]")
    ] = None,
    splits: Annotated[
        int | None, Option(help="With --patch: times a mask may be quartered. [default: 2]")
    ] = None,
    max_passes: Annotated[
        int | None, Option(help="With --patch: forward passes per prediction. [default: 1000]")
    ] = None,
    fit_on: Annotated[
        Path | None, Option(help="With --patch: fit the views to 100 other images of this data.")
    ] = None,
    radii: Annotated[
        list[str] | None,
        Option(
            "--radius",
            help="With --sigma: an L2 radius; repeatable. [default: 0.5, 1, 1.5, 2 sigmas]",
        ),
    ] = None,
    alpha: Annotated[
        float | None, Option(help="With --sigma: probability of a wrong radius. [default: 0.001]")
    ] = None,
    most: Annotated[
        int | None, Option(help="With --sigma: maximum noise samples per image. [default: 100000]")
    ] = None,
    attack_first: Annotated[int, Option(help="Also attack the first N images.")] = 100,
    effort: options.Effort = "standard",
    out: Annotated[
        Path | None, Option(help="The run directory. [default: foveate-certify-ID]")
    ] = None,
    as_json: options.AsJson = False,
    gate: Any,
    load_model: options.ModelLoader,
    run_options: dict[str, Any],
) -> None:
    """Certify accuracy against a patch or in L2.

    Requires one of --patch and --sigma. Certified accuracy is a lower bound on robust accuracy,
    and is reported beside the adaptive attack's upper bound. Repeat the command to resume a run.
    """
    _run_and_print(foveate.certify, options.select_arguments(locals()), load_model, gate, as_json)


def _run_and_print(
    workflow: Callable[..., Any],
    arguments: dict[str, Any],
    load_model: options.ModelLoader,
    gate: Any,
    as_json: bool,
) -> None:
    """Run `audit` or `certify`, print its interim and final results, and apply the gate."""
    stderr = create_console(stderr=True)

    def print_interim(interim: Any) -> None:
        print_table(f"So far: {interim.title}", interim.table(), stderr)
        stderr.print(f"Report so far: {interim.locate_report()}\n")

    arguments["data"] = dataset = options.open_dataset(arguments)
    model = load_model(dataset)
    with show_progress(stderr) as progress:
        result = workflow(model=model, progress=progress, interim=print_interim, **arguments)
    if as_json:
        create_console().out(json.dumps(result.summary(), indent=2))
    else:
        print_result(result)
    if gate is not None and (failures := gate.find_failures(result)):
        stderr.print(f"The gate failed ({gate}):", *failures, sep="\n  ")
        raise Exit(_GATE_EXIT_STATUS)


def run_attack(
    *,
    data: Annotated[Path, Argument(help=options.DATA_HELP)],
    out: options.Out,
    foveation: options.FoveationSpec = None,
    eps: Annotated[
        str | None, Option(help="The budget for pixels in [0, 1]. [default: 4/255; for l2, 1]")
    ] = None,
    norm: options.Norm = "linf",
    patch: Annotated[int | None, Option(help=_PATCH_HELP)] = None,
    top_k: options.TopK = 1,
    reject: options.Reject = None,
    effort: options.Effort = "standard",
    load_model: options.ModelLoader,
    run_options: dict[str, Any],
) -> None:
    """Write adversarial examples as PNG files, with a manifest."""
    arguments = options.select_arguments(locals())
    arguments["data"] = dataset = options.open_dataset(arguments)
    model = load_model(dataset)
    with show_progress() as progress:
        manifest = foveate.attack(model=model, progress=progress, **arguments)
    counts = manifest.status.str.partition(":")[0].value_counts()
    outcomes = ", ".join(f"{count} {status}" for status, count in counts.items())
    create_console().print(f"{outcomes}. Manifest: {WrittenFiles(out).locate('manifest.csv')}")


def run_report(
    runs: Annotated[list[Path], Argument(help="One run directory, or those of several audits.")],
    out: Annotated[
        Path | None, Option(help="The HTML file for a comparison. [default: comparison.html]")
    ] = None,
) -> None:
    """Rebuild a stored run's report, or compare several audits."""
    print(f"Report: {foveate.write_report(*runs, out=out)}")
