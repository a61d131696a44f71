"""`foveate predict`: the top classes of a foveated model for each image.

`show` shares the functions that read images and validate the model without a run directory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor, nn

from foveate.core.devices import get_device
from foveate.core.errors import require, require_positive, require_range
from foveate.core.memory import retain_freed_memory
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.data.labels.classes import Classes
from foveate.data.sources.files import FileSource, find_nearby_annotations
from foveate.execution.randomness import Randomness
from foveate.execution.validation import validate_model
from foveate.foveations import Foveated, Foveation, parse_foveation
from foveate.models.classifier import Classifier
from foveate.models.loading import DEFAULT_MODEL
from foveate.modules.modes import use_eval_mode
from foveate.modules.pooled import ensure_pooled
from foveate.workflows.model_under_test import InputSize, ModelSpec, resolve_model


@dataclass(frozen=True)
class ClassScore:
    index: int
    name: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    file: str
    top: list[ClassScore]  # empty if the file could not be used
    fixations: int = 0
    agreement: float = 0.0  # the fraction of fixations whose top class is the pooled one
    problem: str | None = None


def predict(
    images: Data,
    model: ModelSpec = DEFAULT_MODEL,
    *,
    foveation: str | Foveation | None = None,
    top_k: int = 5,
    seed: int | None = None,
    first: int | None = None,
    input_size: InputSize = None,
) -> list[Prediction]:
    """Classify `images`. `model`, `first` and `input_size` are as for `audit`.

    Args:
        images: A list of paths, or data in any form that `audit` takes.
        foveation: Applied to the model's input. By default the model's own, if any.
        top_k: The number of classes to return for each image.
        seed: Fixes a random foveation's samples, which are otherwise unpredictable.

    Returns:
        For each image in order, its `file`, its `top` classes (`index`, `name`, `probability`),
            its `fixations` and their `agreement`; or its `problem`, if it cannot be used.

    Raises:
        FoveateError: If an argument or the model is invalid.
    """
    require_range("--top-k", top_k, 1)
    dataset = open_images(images, first)
    loaded = resolve_model(model, dataset, input_size)
    classifier = loaded.classifier
    defended = loaded.with_foveation(parse_foveation(foveation or loaded.foveation))
    classes = classifier.classes or (images.classes if isinstance(images, Dataset) else None)
    dataset = configure_reading(dataset, classifier, defended.foveation.needs_boxes)
    retain_freed_memory()
    views_per_batch = 128 if get_device(classifier).type == "cuda" else 9
    predictions: dict[str, Prediction] = {}
    validated = None
    for chunk in dataset.alike(max(1, views_per_batch // defended.view_count)):
        for problem in chunk.problems:
            predictions[problem.file] = Prediction(problem.file, [], problem=problem.reason)
        if chunk.images is not None:
            batch = prepare_batch(chunk.images, classifier, seed)
            validated = validated or validate_unless_trusted(defended, classifier, batch)
            with validate_on_error(defended, batch):
                probabilities, view_logits = _run_model(*validated, batch)
            classes = classes or _infer_classes(dataset, probabilities.shape[1])
            for index, name in enumerate(chunk.names):
                outputs = probabilities[index], view_logits[index]
                predictions[name] = _create_prediction(name, *outputs, top_k, classes)
    return [predictions[name] for name in dataset.names]


def open_images(images: Data, first: int | None) -> Dataset:
    """Open one data set, or a list of paths. Each file is named by its full path."""
    require_positive("--first", first)
    paths = images if isinstance(images, list | tuple) else [images]
    are_paths = len(paths) and all(isinstance(path, str | PathLike) for path in paths)
    datasets = [Dataset.open(data, first=first) for data in (paths if are_paths else [images])]
    if not all(isinstance(dataset.source, FileSource) for dataset in datasets):
        require(len(datasets) == 1, "Give image files and directories, or else one data set.")
        return datasets[0].first(first)
    entries = [
        replace(entry, name=str(entry.image), fault=None)  # a faulty label does not matter here
        for dataset in datasets
        for entry in dataset.read_entries()
        if isinstance(entry.image, Path)
    ]
    return Dataset(FileSource(entries), [entry.name for entry in entries]).first(first)


def attach_nearby_boxes(dataset: Dataset) -> Dataset:
    """Give each image file that has no boxes those of an annotation file near it."""
    if not isinstance(dataset.source, FileSource):
        return dataset
    entries = list(dataset.read_entries())
    nearby = find_nearby_annotations([entry.image for entry in entries if not entry.boxes])
    entries = [replace(nearby.get(entry.image, entry), name=entry.name) for entry in entries]
    return replace(dataset, source=FileSource(entries))


def configure_reading(dataset: Dataset, classifier: Classifier, needs_boxes: bool) -> Dataset:
    return replace(
        attach_nearby_boxes(dataset) if needs_boxes else dataset,
        classes=None,
        longest_side=classifier.longest_side,
        channels=classifier.channels,
        needs_boxes=needs_boxes,
    )


def prepare_batch(images: Batch, classifier: Classifier, seed: int | None) -> Batch:
    """Move `images` to the model's device, with random keys that `seed` fixes unless it is None."""
    images = images.to(get_device(classifier))
    return images.with_keys(images.draw_keys()) if seed is None else images.seeded(seed, "predict")


def validate_unless_trusted(
    model: Foveated, classifier: Classifier, images: Batch
) -> tuple[nn.Module, Randomness]:
    """Skip validation for a library's own model, since it takes longer than a few predictions."""
    if classifier.is_library_model and model.only_pools():
        return model, Randomness.KEYS
    properties = validate_model(model, images)
    return properties.model, properties.randomness


@contextmanager
def validate_on_error(model: Foveated, images: Batch) -> Iterator[None]:
    """If the block raises, validate `model`, which may raise an error that names the cause."""
    try:
        yield
    except Exception:
        validate_model(model, images)
        raise


def _run_model(model: nn.Module, randomness: Randomness, images: Batch) -> tuple[Tensor, Tensor]:
    """Return the (N, classes) probabilities and the (N, views, classes) per-view logits."""
    pooled, outputs = ensure_pooled(model), []
    batch_size = 1 if randomness.may_be_shared else len(images)
    with torch.no_grad(), use_eval_mode(model):
        for start in range(0, len(images), batch_size):
            with randomness.use_image_keys(batch := images[start : start + batch_size]):
                outputs.append(pooled.votes(batch).cpu())
    return pooled.pool(torch.cat(outputs)).softmax(1), torch.cat(outputs)


def _infer_classes(dataset: Dataset, class_count: int) -> Classes:
    names = dataset.source.classes or ()
    return Classes(tuple(names)) if len(names) == class_count else Classes.from_count(class_count)


def _create_prediction(
    name: str, probabilities: Tensor, view_logits: Tensor, top_k: int, classes: Classes
) -> Prediction:
    values, indices = probabilities.topk(min(top_k, len(probabilities)))
    pairs = zip(indices.tolist(), values.tolist(), strict=True)
    scores = [ClassScore(index, classes.get_name(index), value) for index, value in pairs]
    view_classes = view_logits[~view_logits[:, 0].isnan()].argmax(1)  # an absent view has NaN
    agreement = float((view_classes == indices[0]).float().mean())
    return Prediction(name, scores, len(view_classes), agreement)
