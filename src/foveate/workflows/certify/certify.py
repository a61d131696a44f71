"""`foveate certify`: a lower bound on each image's robustness, cross-checked by an attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from foveate.attacks.ensemble import protocol
from foveate.certificates.patch.patch_proof import PatchProof
from foveate.certificates.patch.view_set import ViewKind, ViewSet
from foveate.certificates.smoothing import Smoothed
from foveate.core.errors import require, require_range, spell_option
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import BoxFrame, Data
from foveate.data.dataset import Dataset
from foveate.data.identity import compute_image_digest
from foveate.foveations import Foveated, Foveation, parse_foveation
from foveate.models.loading import DEFAULT_MODEL
from foveate.results.certification import Certification
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ProgressCallback, ignore_progress
from foveate.threats.budgets import Budgets
from foveate.workflows.certify.certifiers import Certifier, PatchCertifier, SmoothingCertifier
from foveate.workflows.fingerprints import verify_fingerprints
from foveate.workflows.model_under_test import InputSize, ModelSpec, resolve_model
from foveate.workflows.preparation import RunContext, RunOptions, prepare_run
from foveate.workflows.reporting import InterimCallback, run_and_report

_PATCH_ARGUMENTS = ("patch", "top_k", "views", "splits", "max_passes", "fit_on")
_SMOOTHING_ARGUMENTS = ("sigma", "radii", "alpha", "most")
_FIT_IMAGE_COUNT = 100


@use_default_autograd_mode()
def certify(
    data: Data = None,
    model: ModelSpec = DEFAULT_MODEL,
    *,
    patch: int | None = None,
    sigma: float | None = None,
    foveation: str | Foveation | None = None,
    top_k: int | None = None,
    views: ViewKind | None = None,
    splits: int | None = None,
    max_passes: int | None = None,
    fit_on: Data = None,
    radii: Budgets | None = None,
    alpha: float | None = None,
    most: int | None = None,
    attack_first: int = 100,
    effort: str = "standard",
    out: str | Path | None = None,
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
    interim: InterimCallback | None = None,
) -> Certification:
    """Certify `model` on `data` against a patch, or in L2 by smoothing, and write a report.

    Images are resized to the network's input unless `size` is set. Calling again resumes.
    Arguments that are not described here are those of `audit`.

    Args:
        model: As for `audit`; or a `PatchProof` or `Smoothed`, whose settings become the defaults.
        patch: The side in pixels of the square patch. Give this or `sigma`.
        sigma: The standard deviation of the Gaussian noise, on the [0, 1] pixel scale.
        foveation: Applied to the model's input, after the masks or the noise.
        views: As for `PatchProof`, as are `top_k`, `splits` and `max_passes`.
        fit_on: Fit the `PatchProof` to 100 of these images, excluding any that `data` selects.
        radii: The L2 radii to certify; by default 0.5, 1, 1.5 and 2 times `sigma`.
        alpha: The probability that an image's radius is wrong; by default 0.001.
        most: The maximum number of noise samples for an image; by default 100,000.
        attack_first: Also attack this many of the images, as a cross-check.

    Returns:
        The certified, attacked and clean accuracies, and the certified model.

    Raises:
        FoveateError: As for `audit`, or if the attack fools a certified image.
    """
    arguments = dict(locals())
    options = RunOptions.from_arguments(arguments)
    first_effort = protocol.get_effort_schedule(effort)[0]
    require_range("--attack-first", attack_first, 0)
    model, parameters = _resolve_parameters(model, arguments)
    certifier_class = PatchCertifier if "patch" in parameters else SmoothingCertifier

    dataset = options.open_dataset(data)
    loaded = resolve_model(model, dataset, input_size, size)
    foveation = parse_foveation(foveation or loaded.foveation)
    require(not foveation.needs_boxes, f"{foveation} needs boxes, which no certificate covers.")
    top_k = parameters.get("top_k", 1)
    context = prepare_run(dataset, loaded, options, top_k, resize_to_input=True)
    runner = context.model.create_runner(foveation)
    certifier = certifier_class(context, runner, first_effort, parameters)
    fit_dataset = None if fit_on is None else _open_fit_dataset(context, fit_on)

    with _open_run_directory(certifier, foveation, effort, fit_dataset, out) as run_directory:
        run_stages = partial(certifier.run_stages, run_directory, attack_first, progress)
        result = run_and_report(run_directory, run_stages, Certification, interim)
    return replace(result, model=certifier.model)


def _resolve_parameters(
    model: ModelSpec, arguments: dict[str, Any]
) -> tuple[ModelSpec, dict[str, Any]]:
    """Return the base classifier and the certificate's parameters, which must be of one kind."""
    defaults: dict[str, Any] = {}
    if isinstance(model, PatchProof):
        defaults = {"patch": model.patch, "top_k": model.top_k} | model.view_set.get_settings()
        model = model.model
    elif isinstance(model, Smoothed):
        defaults = {"sigma": model.sigma, "alpha": model.alpha}
        model = model.model
    names = _PATCH_ARGUMENTS + _SMOOTHING_ARGUMENTS
    explicit = {name: arguments[name] for name in names if arguments[name] is not None}
    parameters = defaults | explicit
    require(
        ("patch" in parameters) != ("sigma" in parameters),
        f"Give exactly one of {spell_option('--patch')} and {spell_option('--sigma')}.",
    )
    allowed = _PATCH_ARGUMENTS if "patch" in parameters else _SMOOTHING_ARGUMENTS
    for name, value in explicit.items():
        require(
            name in allowed or (name == "top_k" and value == 1),
            f"{spell_option(f'--{name}')} cannot be used with {spell_option(f'--{allowed[0]}')}.",
        )
    parameters.pop("fit_on", None)
    return model, parameters


@contextmanager
def _open_run_directory(
    certifier: Certifier,
    foveation: Foveation,
    effort: str,
    fit_dataset: Dataset | None,
    out: str | Path | None,
) -> Iterator[RunDirectory]:
    """Start or resume the run. Rank 0 fits a `PatchProof` once, and all ranks read the result."""
    context, runner = certifier.context, certifier.runner
    settings = {
        "foveations": ["none", certifier.name],
        "foveation": str(foveation),
        "eps": certifier.budgets,
        "norm": certifier.norm,
        "top_k": certifier.top_k,
        "certificate": certifier.settings,
        "fit_on": fit_dataset and fit_dataset.fingerprint(),
        "protocol": protocol.get_protocol_name(effort),
    }
    expression = _format_expression(runner.model)
    notes = {"fast_path": "none", "device": runner.device.type, "model_within": expression}

    def update_record(run_directory: RunDirectory) -> None:
        verify_fingerprints(run_directory, context, {"none": runner})
        record = run_directory.record
        if isinstance(certifier.model, PatchProof) and fit_dataset and "fitted" not in record:
            images, labels = context.unpack_chunk(fit_dataset.first_images(len(fit_dataset)))
            record["fitted"] = certifier.model.fitted(images, labels).view_set.get_settings()
            record["fitted_images"] = len(labels)

    with context.open_run_directory("certify", out, settings, notes, update=update_record) as run:
        if isinstance(certifier.model, PatchProof) and fit_dataset:
            certifier.model.view_set = ViewSet(**run.record["fitted"])
        yield run


def _open_fit_dataset(context: RunContext, data: Data) -> Dataset:
    """Return images of `data` that the run does not certify, with the run's preprocessing."""
    entries = context.dataset.read_entries()
    excluded = {compute_image_digest(entry.image) for entry in entries if not entry.fault}
    options = replace(context.options, first=None)
    shuffled = options.open_dataset(data).sample(None, options.seed)
    candidates = (
        entry.name
        for entry in shuffled.read_entries()
        if not entry.fault and compute_image_digest(entry.image) not in excluded
    )
    names = list(islice(candidates, _FIT_IMAGE_COUNT))
    require(
        names,
        f"Every image of {spell_option('--fit-on')} is among those to certify. Give other images, "
        f"or a {spell_option('--limit')}.",
    )
    return replace(context.dataset, source=shuffled.source, names=names, _marks={})


def _format_expression(model: nn.Module) -> str:
    """Return Python that builds `model`, with its framing, around a network called `model`."""
    while not isinstance(model, Foveated):
        model = next(model.children())
    return f"{type(model).__name__}(model, {model.foveation!r}, {model.framing!r})"
