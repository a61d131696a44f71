"""Mapping a dataset's labels to a model's outputs, using its predictions as evidence."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from foveate.core.errors import require, spell_option
from foveate.data.dataset import Dataset
from foveate.data.labels.classes import WORDNET_ID, Classes, parse_index
from foveate.data.sources.files import FileSource
from foveate.execution.runner import Runner

_PREDICTION_COUNT, _MAX_SCANNED_ENTRIES = 64, 2000
_MAX_CONFUSIONS, _IMAGES_PER_LABEL = 4, 8
# Image counts below which predictions of one wrong class may be chance: per label, and in total.
_MIN_LABEL_ERRORS, _MIN_TOTAL_ERRORS = 3, 5
_log = logging.getLogger("foveate")


def resolve_class_order(
    dataset: Dataset, model_classes: Classes | None, runner: Runner, verify: bool = True
) -> Dataset:
    """Return `dataset` with `model_classes`, or else with the classes that its labels imply.

    If names do not determine the order, the order that best matches the predictions is assumed.
    With `verify`, raise FoveateError if the predictions contradict an assumed order.
    """
    resolved = dataset.for_model(model_classes, runner.class_count)
    names = list(dataset.source.classes or ([] if model_classes else dataset.text_labels))
    if not model_classes:
        resolved = _choose_order(resolved, names, runner)
    assert resolved.classes is not None
    has_unmatched_names = bool(dataset.source.classes) and resolved.class_matches is None
    is_data_order = not model_classes and set(resolved.classes.descriptions) == set(names)
    is_index_order = names == [str(index) for index in range(len(names))]
    is_standard_order = is_index_order or all(WORDNET_ID.match(name) for name in names)
    if verify and (has_unmatched_names or (is_data_order and not is_standard_order)):
        _verify_order(resolved, runner)
    return resolved


def _choose_order(dataset: Dataset, names: list[str], runner: Runner) -> Dataset:
    """Return `dataset` with the plausible order of its class `names` that is most accurate."""
    assert dataset.classes is not None
    orders, class_count, source = [dataset.classes], runner.class_count, dataset.source
    if names and source.classes:
        orders += Classes.list_numeric_orders(names, class_count)
    elif names and isinstance(source, FileSource) and source.has_class_directories:
        orders = Classes.list_numeric_orders(names, class_count) + orders
    numeric_count = sum(parse_index(name) is not None for name in names)
    if len(names) == class_count and 2 * numeric_count >= class_count:
        orders.append(Classes.from_count(class_count))
        if numeric_count < class_count:
            orders.append(Classes(tuple(sorted(names))))
    if len(names) == class_count and class_count in (1000, 1001):
        orders.append(Classes.from_imagenet(background=class_count == 1001))
    candidates = {order: replace(dataset, classes=order) for order in orders}
    if len(candidates) == 1:
        return dataset
    pairs = sample_predictions(dataset, runner, 0, lambda label: True)
    scores = {
        order: sum(candidate.find_class_index(label) == prediction for label, prediction in pairs)
        for order, candidate in candidates.items()
    }
    # A lead of one image is no evidence: a stray label may take the index of an absent class.
    best = next(order for order, score in scores.items() if score >= max(scores.values()) - 1)
    if best and best != dataset.classes:
        preview = ", ".join(map(best.get_name, range(min(class_count, 12))))
        ellipsis = ", ..." if class_count > 12 else ""
        _log.warning("Assuming that the model's class order is %s%s.", preview, ellipsis)
    return candidates[best]


def _verify_order(dataset: Dataset, runner: Runner) -> None:
    """Raise FoveateError if a label's images are consistently predicted as another class.

    A weak model may also never predict a class. The class that it predicts instead then has
    correctly classified images, which distinguishes this case from a wrong order.
    """
    find_index = dataset.find_class_index
    hint = f"List the model's classes in order, one per line, in {spell_option('--classes FILE')}."
    pairs = sample_predictions(dataset, runner, 0, lambda label: find_index(label) is not None)
    name_count = len(dataset.source.classes or ())
    unnamed_count = sum(prediction >= name_count for _, prediction in pairs)
    require(
        not name_count or 2 * unnamed_count <= len(pairs),
        f"The data names {name_count} classes, which match the model's {runner.class_count} "
        f"outputs neither by name nor by label order. {hint}",
    )
    correct_labels = {label for label, prediction in pairs if find_index(label) == prediction}
    errors = Counter(pair for pair in pairs if pair[0] not in correct_labels)
    confusions = [pair for pair, _ in errors.most_common(_MAX_CONFUSIONS)]
    confused_indices = {
        index for label, other in confusions for index in (find_index(label), other)
    }
    label_counts: Counter[str | int] = Counter()

    def is_needed(label: str | int) -> bool:
        label_counts[label] += 1
        return find_index(label) in confused_indices and label_counts[label] <= _IMAGES_PER_LABEL

    extra_pairs = sample_predictions(dataset, runner, 0, is_needed) if confusions else []
    correct_indices = {index for label, index in pairs + extra_pairs if find_index(label) == index}
    mismatches: dict[str, int] = {}
    for label, index in confusions:
        predictions = [prediction for other, prediction in extra_pairs if other == label]
        error_count, expected = predictions.count(index), find_index(label)
        is_consistent = error_count >= max(_MIN_LABEL_ERRORS, 0.75 * len(predictions))
        if is_consistent and index not in correct_indices and expected not in predictions:
            name = dataset.get_label_name(label)
            mismatches[f"{name!r} as class {index} instead of {expected}"] = error_count
    require(
        sum(mismatches.values()) < _MIN_TOTAL_ERRORS,
        f"The data's label order does not match the model, which predicts {', '.join(mismatches)}. "
        f"{hint}",
    )


def sample_predictions(
    dataset: Dataset, runner: Runner, seed: int, label_filter: Callable[[str | int], bool]
) -> list[tuple[str | int, int]]:
    """Return (raw label, predicted index) for up to 64 readable images that pass `label_filter`."""
    candidates = (
        (entry.name, entry.label)
        for entry in dataset.sample(_MAX_SCANNED_ENTRIES, seed).read_entries()
        if entry.fault is None and entry.label is not None and label_filter(entry.label)
    )
    pairs: list[tuple[str | int, int]] = []
    while labels := dict(islice(candidates, _PREDICTION_COUNT - len(pairs))):
        subset = replace(dataset, names=list(labels), classes=None, needs_boxes=False)
        for chunk in subset.alike(16):
            if chunk.images is not None:
                predictions = runner.logits(chunk.images.seeded(0, "label")).argmax(1).tolist()
                pairs += zip((labels[name] for name in chunk.names), predictions, strict=True)
    return pairs
