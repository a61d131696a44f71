"""Determine what the integer labels of a torch, torchvision, timm or Hugging Face data set mean."""

import os
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from foveate.core.errors import require
from foveate.data.base import Label
from foveate.data.labels.columns import find_fields
from foveate.data.values import parse_label, to_python


@dataclass(frozen=True)
class LabelScheme:
    names: list[str] | None = None  # None means that integer labels are the model's class indices
    remap: Callable[[int, Label], Label] | None = None

    def correct_label(self, index: int, label: Label) -> Label:
        """Return the intended label of item `index`, for which the data set returns `label`."""
        return self.remap(index, label) if self.remap else label


def read_label_scheme(data: Any) -> LabelScheme:
    """Return the scheme of `data`, unwrapping any `DataLoader`, `Subset` and `ConcatDataset`."""
    if isinstance(data, torch_data.DataLoader):
        return read_label_scheme(data.dataset)
    if isinstance(data, torch_data.Subset):
        inner = read_label_scheme(data.dataset)
        if not inner.remap:
            return inner
        return LabelScheme(
            inner.names, lambda index, label: inner.correct_label(int(data.indices[index]), label)
        )
    if isinstance(data, torch_data.ConcatDataset):
        return _merge_schemes(list(map(read_label_scheme, data.datasets)), data.cumulative_sizes)
    if isinstance(data, torch_data.ChainDataset):
        first, *others = map(read_label_scheme, data.datasets)
        require(
            all(other.names == first.names for other in others),
            "The parts of the ChainDataset have different class names. Use a ConcatDataset.",
        )
        return first
    if isinstance(features := getattr(data, "features", None), Mapping):
        feature = features.get(find_fields(features, "The data").get("label"))
        return LabelScheme(getattr(feature, "names", None))
    transform, names = getattr(data, "target_transform", None), _get_classes_attribute(data)
    if transform and not (names and _is_label_preserving(transform, len(names))):
        return LabelScheme()
    return _read_dataset_folder(data, names or []) or LabelScheme(_read_class_names(data, names))


def _merge_schemes(parts: Sequence[LabelScheme], ends: Sequence[int]) -> LabelScheme:
    """Renumber the labels of concatenated `parts` into the union of their class names."""
    if all(part.names == parts[0].names and not part.remap for part in parts):
        return parts[0]
    name_lists = sorted((part.names for part in parts if part.names), key=len, reverse=True)
    names = list(dict.fromkeys(name for name_list in name_lists for name in name_list))
    if all(name_list == sorted(name_list) for name_list in name_lists):
        names.sort()  # the order of a single ImageFolder with all parts
    indices = {name: index for index, name in enumerate(names)}

    def remap_label(index: int, label: Label) -> Label:
        part = parts[part_index := bisect_right(ends, index)]
        label = part.correct_label(index - (ends[part_index - 1] if part_index else 0), label)
        if not (names and isinstance(label, int)):
            return label
        if part.names and 0 <= label < len(part.names):
            return indices[part.names[label]]
        return str(label)  # as text, it indexes the model's classes and not `names`

    return LabelScheme(names or None, remap_label)


def _get_classes_attribute(data: Any) -> list[str] | None:
    names = to_python(getattr(data, "classes", None))
    if not isinstance(names, list | tuple):
        return None
    return [", ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in names]


def _read_class_names(data: Any, names: list[str] | None) -> list[str] | None:
    """Reconcile `names` with `class_to_idx`. Return None if the labels use another numbering."""
    mapping = getattr(getattr(data, "reader", data), "class_to_idx", None)  # timm has a reader
    if isinstance(mapping, Mapping) and (
        names is None or sorted(names) == sorted(map(str, mapping))
    ):
        if set(mapping.values()) != set(range(len(mapping))):
            return None
        mapped_names = list(map(str, sorted(mapping, key=mapping.__getitem__)))
        require(
            names in (None, mapped_names) or mapped_names != list(map(str, mapping)),
            "The data set's classes and class_to_idx give its classes different indices. "
            "Set both to the numbering that its labels use.",
        )
        names = mapped_names
    if names and isinstance(targets := to_python(getattr(data, "targets", None)), list):
        is_out_of_range = any(isinstance(t, int | np.integer) and t >= len(names) for t in targets)
        return None if is_out_of_range else names
    return names or None


def _read_dataset_folder(data: Any, names: list[str]) -> LabelScheme | None:
    """Return the scheme of a torchvision `DatasetFolder`, or None for any other data set.

    Its items come from `samples` alone, but users also edit `targets` and `class_to_idx`. The
    directories on disk show which was edited.
    """
    mapping = getattr(data, "wnid_to_idx", None) or getattr(data, "class_to_idx", None)
    if not (mapping and getattr(data, "samples", None) and hasattr(data, "find_classes")):
        return None
    root = getattr(data, "split_folder", data.root)
    prefix = os.path.join(root, "")  # noqa: PTH118
    directories = [str(s[0]).removeprefix(prefix).partition(os.sep)[0] for s in data.samples]
    on_disk = sorted(path.name for path in Path(root).glob("*/"))
    default_mapping = {name: index for index, name in enumerate(on_disk)}
    if not default_mapping.keys() >= set(directories):
        return None
    default = [default_mapping[directory] for directory in directories]
    mapped = list(map(mapping.get, directories))
    returned = [parse_label(sample[1]) for sample in data.samples]
    targets = list(map(parse_label, to_python(data.targets)))
    labels = _select_edited_labels(default, mapped, returned, targets)
    if _has_overridden_labels(data, returned, labels):
        return LabelScheme()
    if mapping == {name: index for index, name in enumerate(names)}:
        is_renumbered = labels != mapped and _is_one_to_one(mapped, labels)
    else:  # either `class_to_idx` was edited, or `classes` was and describes the labels
        is_renumbered = mapping != default_mapping
    has_names = not is_renumbered and set(labels) <= {None, *range(len(names))}
    remap = None if labels == returned else lambda index, label: labels[index]
    return LabelScheme(names if has_names else None, remap)


def _select_edited_labels(
    default: list[int], mapped: list[Label], returned: list[Label], targets: list[Label]
) -> list[Label]:
    """Select among labels by `class_to_idx` (`mapped`), `samples` (`returned`) and `targets`.

    `default` has the labels that torchvision assigns to the samples' directories.
    """
    initial = sorted(default)  # `targets` as torchvision creates it
    if len(targets) != len(returned) or (
        default != initial and (targets == initial or not _is_one_to_one(default, targets))
    ):
        targets = returned  # `samples` was filtered or shuffled, and `targets` was not
    unedited = default if default in (returned, targets) else mapped
    edited = [labels for labels in (returned, targets) if labels != unedited]
    require(
        len(edited) < 2 or returned == targets,
        "The data set's samples and targets give different labels, and neither follows its "
        "directories. Set both to the same labels.",
    )
    return edited[0] if edited else returned if None in mapped else mapped


def _is_one_to_one(first: Sequence[Label], second: Sequence[Label]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _has_overridden_labels(data: Any, returned: list[Label], labels: list[Label]) -> bool:
    """Return whether a subclass's `__getitem__` changes the label of any of eight classes."""
    if type(data).__getitem__.__module__.startswith("torchvision."):
        return False
    indices = list({label: index for index, label in enumerate(returned)}.values())[-8:]
    items = ((index, data[index]) for index in indices)
    return any(
        isinstance(item, tuple) and parse_label(item[1]) not in (returned[index], labels[index])
        for index, item in items
    )


def _is_label_preserving(transform: Callable[[int], Any], class_count: int) -> bool:
    """Return whether `transform` changes only the type of a label, as `torch.tensor` does."""
    try:
        return all(parse_label(transform(label)) == label for label in range(class_count))
    except Exception:  # the user's function need not accept labels that the data lacks
        return False
