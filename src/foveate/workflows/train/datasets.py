"""Training and validation sets, decoded once at the network's input size before training."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveate.core import rng
from foveate.core.errors import require, require_positive
from foveate.data.base import Data, Problem
from foveate.data.batch import Batch
from foveate.data.dataset import Dataset
from foveate.data.labels.classes import Classes
from foveate.data.labels.columns import ColumnNames
from foveate.data.sources.factory import find_splits
from foveate.foveations import Framing
from foveate.foveations.crops import preprocess_images

_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class DecodedDataset:
    pixels: np.ndarray  # (N, C, H, W) uint8, memory-mapped from a temporary file
    labels: Tensor
    ids: Tensor
    problems: list[Problem]  # the files that were skipped

    def __len__(self) -> int:
        return len(self.labels)

    def get_batch(self, indices: Tensor, device: torch.device) -> tuple[Batch, Tensor]:
        pixels = torch.from_numpy(self.pixels[indices.numpy()])
        pixels, labels, ids = (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
            for tensor in (pixels, self.labels[indices], self.ids[indices])
        )
        return replace(Batch.wrap(pixels / 255), ids=ids), labels


class CachedDataset:
    """A dataset that is hashed once and decoded once per `Framing`, for any number of runs."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.decode_images = cache(partial(_decode_dataset, dataset))

    @cached_property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint()


class DataSplit(NamedTuple):
    training: CachedDataset
    validation: CachedDataset

    def get_settings(self) -> dict[str, Any]:
        """Return the digests that identify this data in a study's run directory."""
        assert self.training.dataset.classes
        return {
            "data": [self.training.fingerprint, self.validation.fingerprint],
            "classes": rng.hash_to_key(self.training.dataset.classes.descriptions),
        }


def split_data(
    data: Data,
    limit: int | None = None,
    validation_limit: int | None = None,
    first: int | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
) -> DataSplit:
    """Return the training and validation splits, holding out 10% if `data` has no validation split.

    Neither the split nor the subsets depend on the run's seed, so that runs are comparable.
    """
    require_positive("--first", first)
    splits = find_splits(data, ColumnNames(file_column, label_column))
    open_dataset = partial(Dataset.open, file_column=file_column, label_column=label_column)
    training = open_dataset(splits["train"]() if "train" in splits else data, first=first)
    classes, training = _infer_classes(training), training.first(first).sample(None)
    if {"train", "validation"} <= splits.keys():
        validation = open_dataset(splits["validation"]())
    else:
        training, validation = hold_out_validation(training)
    training, validation = (
        replace(dataset, classes=classes, channels=3, needs_labels=True)
        for dataset in (training.sample(limit), validation.sample(validation_limit))
    )
    return DataSplit(CachedDataset(training), CachedDataset(validation))


def _infer_classes(dataset: Dataset) -> Classes:
    """Return the classes. Integer labels keep their values, so that output i means label i."""
    labels = dataset.labels
    require(
        len(labels) > 1,
        f"Training needs at least two classes, but the data has {len(labels)}. Provide one "
        "directory per class, or a label file.",
    )
    if dataset.source.classes:
        return Classes(tuple(dataset.source.classes))
    if isinstance(largest := labels[-1], int):
        require(largest < _MAX_CLASSES, f"Labels must be below {_MAX_CLASSES}, got {largest}.")
        return Classes(tuple(map(str, range(largest + 1))))
    return Classes(tuple(map(str, labels)))


def hold_out_validation(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split `dataset` into 90% for training and 10% for validation."""
    validation = replace(dataset, names=dataset.sample(None).names[: max(1, len(dataset) // 10)])
    return dataset.select_names(set(dataset.names) - set(validation.names)), validation


def _decode_dataset(dataset: Dataset, framing: Framing) -> DecodedDataset:
    labels, ids, problems = [], [], []
    with tempfile.TemporaryFile() as file:
        for chunk in dataset.in_order().chunks(16):
            problems += [problem for problem in chunk.problems if problem.skipped]
            if chunk.images is not None and chunk.labels is not None:
                levels = preprocess_images(chunk.images, framing).pixels.mul_(255).round_().byte()
                file.write(levels.numpy().data)
                labels.append(chunk.labels)
                ids.append(chunk.images.ids)
        first_problem = f" {problems[0].file}: {problems[0].reason}." if problems else ""
        require(labels, f"No labelled image can be used.{first_problem}")
        file.flush()
        pixels = np.memmap(file, np.uint8, "r").reshape(-1, 3, *framing.size)
    return DecodedDataset(pixels, torch.cat(labels), torch.cat(ids), problems)
