"""`foveate reproduce crops`: run the experiments on each model, then write one report."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from foveate.attacks.ensemble.protocol import get_protocol_name
from foveate.core.errors import require_choice
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import BoxFrame, Data
from foveate.data.chunks import Chunk
from foveate.foveations import WholeImage
from foveate.models.loading import DEFAULT_MODEL
from foveate.modules.modes import use_eval_mode
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ProgressCallback, Tables, ignore_progress, run_stage
from foveate.studies.crops.experiment_batch import ExperimentBatch
from foveate.studies.crops.experiments import EXPERIMENTS
from foveate.studies.crops.report import write_crops_report
from foveate.workflows.fingerprints import verify_fingerprints
from foveate.workflows.model_under_test import InputSize, ModelSpec, resolve_model
from foveate.workflows.preparation import RunContext, RunOptions, prepare_run


def reproduce_crops(
    data: Data,
    models: ModelSpec | Sequence[ModelSpec] = DEFAULT_MODEL,
    *,
    out: str | Path,
    only: Sequence[str] | None = None,
    top_k: int = 5,
    limit: int | None = None,
    first: int | None = None,
    size: int | None = None,
    input_size: InputSize = None,
    seed: int = 0,
    longest_side: int | None = None,
    box_frame: BoxFrame | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    restrict_classes: bool = False,
    allow_chance: bool = False,
    batch_size: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Path:
    """Run the experiments of Luo et al. (2015) and test their claims.

    The arguments from `limit` onwards are those of `audit`.

    Args:
        data: Labelled images with object boxes.
        models: One model or several, each as `audit` takes it.
        out: The run directory. Calling again resumes, and can add models, experiments or images.
        only: The experiments to run; by default, all of `minimum`, `fixed-norm`, `growth`,
            `shrink`, `scores`, `masks`, `saliency`, `norms`, `gallery`, `many-foveations` and
            `success-map`.
        top_k: An image is correct if its label is among this many top classes.

    Returns:
        The path of the HTML report, which covers all results in `out`.

    Raises:
        FoveateError: If an argument is invalid, `data` has no boxes, or `out` holds another run.
    """
    options = RunOptions.from_arguments(locals())
    for name in only or ():
        require_choice("--only", name, EXPERIMENTS)
    if isinstance(models, str) or not isinstance(models, Sequence):
        models = [models]
    dataset = options.open_dataset(data)
    settings = {"top_k": top_k, "seed": seed, "protocol": get_protocol_name("standard")}
    for model in models:
        with use_default_autograd_mode():
            loaded = resolve_model(model, dataset, input_size, size)
            context = prepare_run(dataset, loaded, options, top_k, "The crops study")
            with RunDirectory.open(out, "crops", settings) as study_directory:
                _run_experiments(context, only or list(EXPERIMENTS), top_k, Path(out), progress)
                if distributed.get_rank() == 0:
                    write_crops_report(study_directory)
    return RunDirectory(out).locate_report()


def _run_experiments(
    context: RunContext, names: Sequence[str], top_k: int, out: Path, progress: ProgressCallback
) -> None:
    """Run the named experiments on one model, in its own run directory under `out/models`."""
    model = context.model
    get_runner = cache(model.create_runner)
    runners = {"none": model.runner, "whole-image": get_runner(WholeImage())}
    path = out / "models" / re.sub(r"[^\w.-]+", "-", model.classifier.name).strip(".-")
    verify = partial(verify_fingerprints, context=context, runners=runners)

    def run_experiment(name: str, chunk: Chunk) -> Iterator[tuple[float, Tables]]:
        batch = ExperimentBatch(context, get_runner, chunk, top_k, run_directory.files)
        return ((1, {"rows": rows}) for rows in EXPERIMENTS[name](batch))

    with (
        context.open_run_directory("crops of one model", path, update=verify) as run_directory,
        use_eval_mode(model.classifier),
    ):
        for name in names:
            work = partial(run_experiment, name)
            run_stage(run_directory, name, context.dataset, work, model.runner.batch_size, progress)
