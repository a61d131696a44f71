"""Conversion of a user's model, images and labels to a `Judge`, and of its result back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foveate.core.errors import FoveateError, require, require_range
from foveate.core.precision import use_default_autograd_mode
from foveate.data.arrays import (
    add_batch_axis,
    convert_to_batch,
    is_array,
    is_image_label_pair,
    is_single_example,
)
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.data.values import get_column_classes, parse_label, to_python
from foveate.evaluation.class_order import resolve_class_order
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.evaluation.result import Result
from foveate.evaluation.sample_scores import DEFAULT_SCORING_SAMPLES
from foveate.execution.runner import Runner
from foveate.models.classifier import find_classifier
from foveate.modules.adapters import Model, convert_to_module
from foveate.threats import Masked, Norm, Threat, create_threat

Labels = Any  # integers or names in a list, an array or a column, shaped (N,) or (N, 1)


def score(
    model: Model | Runner,
    images: Data,
    labels: Labels = None,
    *,
    examples: Data,
    eps: float | None = None,
    norm: Norm = "linf",
    top_k: int = 1,
    targeted: bool = False,
    reject: int | None = None,
    mask: Tensor | None = None,
    seed: int = 0,
    scoring_draws: int = DEFAULT_SCORING_SAMPLES,
) -> Result:
    """Evaluate adversarial examples that were made elsewhere.

    With one `seed`, every set of examples for these images is scored on the same random samples.
    The arguments not listed here are those of `Attack` and of calling it.

    Args:
        examples: One example in [0, 1] for each image, as a tensor, an array or a `Batch`.
        eps: The budget that the examples must respect, if any.

    Raises:
        FoveateError: If an argument is invalid.
        RuntimeError: If an example has the wrong shape or is outside the threat.
    """
    with use_default_autograd_mode():
        threat = create_threat(norm, eps)
        judge = create_judge(
            model, images, labels, threat, top_k, targeted, reject, mask, seed, scoring_draws
        )
        if is_array(examples) and is_single_example(examples, judge.goal.labels):
            examples = [examples]
        if (batch := convert_to_batch(examples)) is None:
            raise FoveateError(f"examples must be a tensor, array or Batch, got {type(examples)}.")
        return convert_result(judge.score(batch.pixels), images)


def create_judge(
    model: Model | Runner,
    images: Data,
    labels: Labels,
    threat: Threat,
    top_k: int,
    targeted: bool,
    reject: int | None,
    mask: Tensor | None,
    seed: int,
    scoring_draws: int,
) -> Judge:
    """Validate an attack's inputs and return their judge. Call in `use_default_autograd_mode`."""
    check_scoring_settings(top_k, scoring_draws)
    runner, source, labels = resolve_inputs(model, images, labels)
    require(labels is not None, "An attack needs labels. Pass labels, or images that have them.")
    goal = Goal(labels, top_k, targeted, reject=reject).check_classes(runner.class_count)
    threat = threat if mask is None else Masked(threat, mask)
    return Judge(runner, source, goal, threat, seed, scoring_draws)


def resolve_inputs(
    model: Model | Runner, images: Data, labels: Labels
) -> tuple[Runner, Batch, Tensor | None]:
    """Return the model's runner, the images as one batch, and any labels as (N,) class indices."""
    if isinstance(model, Runner):
        model.refresh()
    if is_image_label_pair(images) and len(images) == 2:
        images, labels = images[0], images[1] if labels is None else labels
    images, labels = add_batch_axis(images, labels)
    if (source := convert_to_batch(images)) is None:
        runner, source, dataset_labels = _read_dataset(model, Dataset.open(images), labels is None)
        labels = dataset_labels if labels is None else labels
    else:
        runner = model if isinstance(model, Runner) else Runner(model, source)
    if _has_class_names(labels):
        dataset = _apply_model_classes(Dataset.open((source, labels)), runner)
        names = (entry.label for entry in dataset.read_entries())
        labels = [None if name is None else dataset.resolve_label(name) for name in names]
    if labels is not None:
        labels = _parse_labels(labels, len(source), runner.class_count)
    return runner, source, labels


def check_scoring_settings(top_k: int, scoring_draws: int) -> None:
    """Raise FoveateError if `top_k` or `scoring_draws` is out of range."""
    require_range("top_k", top_k, 1)
    require_range("scoring_draws", scoring_draws, 1, 10_000)


def convert_result(result: Result, images: Data) -> Result:
    """Move `result` to the device of `images`, with its examples as a tensor where possible."""
    images = images[0] if is_image_label_pair(images) else images
    result = result.to(images.device if isinstance(images, Tensor | Batch) else torch.device("cpu"))
    needs_batch = isinstance(images, Batch) or not result.images.uniform
    return result if needs_batch else replace(result, images=result.images.pixels)


def _read_dataset(
    model: Model | Runner, dataset: Dataset, needs_labels: bool
) -> tuple[Runner, Batch, Tensor | None]:
    """Return the model's runner, all of `dataset` as one batch, and its labels as class indices."""
    module = model.model if isinstance(model, Runner) else convert_to_module(model)
    if (classifier := find_classifier(module)) is None:
        dataset = replace(dataset, channels=dataset.detect_channels())
    else:
        dataset = replace(
            dataset, channels=classifier.channels, longest_side=classifier.longest_side
        )
    runner = model if isinstance(model, Runner) else Runner(model, dataset.first_images(2).images)
    if needs_labels and dataset.has_labels():
        dataset = replace(_apply_model_classes(dataset, runner), needs_labels=True)
    else:
        dataset = replace(dataset, classes=None)
    chunk = next(dataset.chunks(len(dataset)))
    for problem in chunk.problems:  # a result has a row for every image, so none may be skipped
        require(not problem.skipped, f"Cannot use {problem.file}: {problem.reason}.")
    assert chunk.images is not None
    return runner, chunk.images, chunk.labels


def _apply_model_classes(dataset: Dataset, runner: Runner) -> Dataset:
    classifier = find_classifier(runner.model)
    classes = (classifier and classifier.classes) or dataset.classes
    return resolve_class_order(dataset, classes, runner)


def _has_class_names(labels: Labels) -> bool:
    values = to_python(labels)
    has_text = isinstance(values, Sequence) and any(isinstance(value, str) for value in values)
    return bool(get_column_classes(labels)) or has_text


def _parse_labels(labels: Labels, image_count: int, class_count: int) -> Tensor:
    try:
        values = [parse_label(label) for label in to_python(labels)]
        if None in values:
            raise ValueError(f"the label of image {values.index(None)} is missing")
        indices = torch.tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FoveateError(f"Expected {image_count} integer labels ({error}).") from error
    require(
        len(indices) == image_count,
        f"Expected {image_count} integer labels, one for each index of the images' first axis, "
        f"got {len(indices)}.",
    )
    low, high = indices.aminmax()
    if low < 0 or high >= class_count:
        raise FoveateError(f"Labels must be from 0 to {class_count - 1}, got {low} to {high}.")
    return indices
