"""The preparation that every run over a data set shares. A command reads:

dataset = options.open_dataset(data)
loaded = resolve_model(model, dataset, options.input_size, options.size)
context = prepare_run(dataset, loaded, options, top_k)
with context.open_run_directory(...) as run_directory:
    run_stage(run_directory, stage, context.dataset, ...)
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from scipy.special import bdtrc as binomial_survival
from torch import Tensor

from foveate.core import rng
from foveate.core.errors import (
    require,
    require_choice,
    require_positive,
    require_range,
    spell_option,
)
from foveate.data.base import BoxFrame, Data
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk
from foveate.data.dataset import BUNDLED_PHOTOS, CHUNK_PIXELS, Dataset
from foveate.data.images import MAX_INPUT_SIDE
from foveate.data.labels.classes import Classes
from foveate.data.sources.files import FileSource
from foveate.evaluation.class_order import resolve_class_order, sample_predictions
from foveate.evaluation.goal import mask_reject_class
from foveate.execution.runner import Runner
from foveate.foveations import CenterCrop
from foveate.models.classifier import Classifier, configure_preprocessing
from foveate.results.statistics import compute_wilson_interval
from foveate.runs.directory import RunDirectory
from foveate.workflows.model_under_test import InputSize, LoadedModel, ModelUnderTest

_PROBE_IMAGE_COUNT = 2
_NOTED_CLASS_COUNT = 12
_UNHASHED_SETTINGS = ("attacks", "save_examples")  # a default directory's name ignores these


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a run reads its data and runs its model. `foveate.audit` documents each field."""

    limit: int | None = None
    first: int | None = None
    size: int | None = None
    input_size: InputSize = None
    seed: int = 0
    longest_side: int | None = None
    box_frame: BoxFrame | None = None
    file_column: str | None = None
    label_column: str | None = None
    restrict_classes: bool = False
    allow_chance: bool = False
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_range("--size", self.size, 1, MAX_INPUT_SIDE)
        for name in ("limit", "first", "longest_side", "batch_size"):
            require_positive(f"--{name}", getattr(self, name))
        require_choice("--box-frame", self.box_frame, (None, "stored", "upright"))
        require(
            self.limit is None or self.first is None,
            f"Give {spell_option('--first')} for the standard order or {spell_option('--limit')} "
            "for a seeded sample, not both.",
        )

    @staticmethod
    def from_arguments(arguments: Mapping[str, Any]) -> "RunOptions":
        """Take each field from `arguments`, the `locals()` of a command."""
        return RunOptions(**{field.name: arguments[field.name] for field in fields(RunOptions)})

    def open_dataset(self, data: Data) -> Dataset:
        """Open `data`, or the bundled photos if it is None."""
        data = BUNDLED_PHOTOS if data is None else data
        return Dataset.open(
            data, first=self.first, file_column=self.file_column, label_column=self.label_column
        )

    def select_images(self, dataset: Dataset) -> Dataset:
        """Apply `first`, or else shuffle by `seed` and apply `limit`."""
        return dataset.first(self.first) if self.first else dataset.sample(self.limit, self.seed)


@dataclass(frozen=True)
class RunContext:
    """The validated inputs of a run, which `prepare_run` returns."""

    model: ModelUnderTest
    dataset: Dataset  # the selected images, with the model's classes and preprocessing
    options: RunOptions

    def unpack_chunk(self, chunk: Chunk, reject: int | None = None) -> tuple[Batch, Tensor]:
        """Return the images and labels of `chunk` on the model's device.

        Without labels, they are the undefended model's top classes other than `reject`.
        """
        assert chunk.images is not None
        runner = self.model.runner
        images = chunk.images.to(runner.device)
        if chunk.labels is not None and self.dataset.needs_labels:
            return images, chunk.labels.to(runner.device)
        logits = runner.logits(images.seeded(self.options.seed, "label"))
        return images, mask_reject_class(logits, reject).argmax(1)

    def open_run_directory(
        self,
        kind: str,
        out: str | Path | None,
        settings: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        *,
        update: Callable[[RunDirectory], None],
        extendable_keys: Collection[str] = (),
    ) -> AbstractContextManager[RunDirectory]:
        """Call `RunDirectory.open`, adding the model and the data to `settings` and `notes`.

        The data may be extended, so `update` must call `verify_fingerprints`. Without `out`, the
        directory is named by a hash of the settings.
        """
        settings = {
            **self.model.fingerprint,
            "data": self.dataset.fingerprint(),
            "labelled": self.dataset.needs_labels,
            "seed": self.options.seed,
            "size": self.options.size,
            "longest_side": self.dataset.longest_side,
            "box_frame": self.options.box_frame,
            **(settings or {}),
        }
        hashed = {key: settings[key] for key in settings if key not in _UNHASHED_SETTINGS}
        classes = self.model.classes
        class_names = map(classes.get_name, range(min(_NOTED_CLASS_COUNT, len(classes))))
        loading_notes = self.model.classifier.notes | {"first_classes": ", ".join(class_names)}
        return RunDirectory.open(
            out or f"foveate-{kind}-{rng.hash_to_key(hashed) % 16**6:06x}",
            kind,
            settings,
            {"loaded": loading_notes, "data_name": self.dataset.title, **(notes or {})},
            extendable_keys=["data", *extendable_keys],
            update=update,
            is_default_path=not out,
        )


def prepare_run(
    dataset: Dataset,
    loaded: LoadedModel,
    options: RunOptions,
    top_k: int,
    boxes_needed_by: str = "",
    *,
    resize_to_input: bool = False,
) -> RunContext:
    """Validate the model and the data against each other, before any long computation.

    Args:
        boxes_needed_by: What needs bounding boxes, if anything does, for the error message.
        resize_to_input: Default `options.size` to the model's input size, for a budget such as a
            patch's side, which means little unless all images have one size.
    """
    require(
        not boxes_needed_by or any(entry.boxes for entry in dataset.read_entries()),
        f"{boxes_needed_by} needs boxes, and the data has none. Give a CSV with xmin, ymin, xmax "
        "and ymax, VOC XML files, or (images, labels, boxes).",
    )
    classifier = loaded.classifier
    known_classes = classifier.classes or dataset.classes

    # Configure the data set with the model's preprocessing.
    height, width = classifier.framing.size
    needs_size = resize_to_input and not options.size and height == width
    if needs_size and (dataset.ready_shape() or ())[1:] != (height, width):
        options = replace(options, size=height)
    loaded = replace(loaded, is_precropped=bool(options.size))
    dataset = _configure_dataset(dataset, classifier, options, bool(boxes_needed_by))
    probe_images = options.select_images(dataset).first_images(_PROBE_IMAGE_COUNT).images
    assert probe_images is not None

    # Validate the model, and let a chunk hold a batch of photos of about twice its input size.
    runner = _create_undefended_runner(loaded, probe_images, options)
    chunk_pixels = max(CHUNK_PIXELS, 6 * runner.input_pixels * runner.batch_size)
    dataset = replace(dataset, chunk_pixels=chunk_pixels)

    # Map the labels to the model's classes, and validate the mapping.
    dataset = resolve_class_order(dataset, known_classes, runner, verify=not options.allow_chance)
    if options.restrict_classes:
        dataset, class_indices = _restrict_classes(dataset)
        loaded = loaded.with_class_subset(class_indices)
        runner = _create_undefended_runner(loaded, probe_images, options)
    require_range("--top-k", top_k, 1, runner.class_count - 1)
    if not options.allow_chance:
        _check_labels(dataset, runner, options.seed)
    dataset = options.select_images(dataset)
    dataset.first_images(_PROBE_IMAGE_COUNT)  # raises if no label is one of the classes

    assert dataset.classes is not None
    model = ModelUnderTest(
        **vars(loaded),
        runner=runner,
        classes=dataset.classes,
        fingerprint={
            "model": loaded.classifier.describe_settings(),
            "classes": rng.hash_to_key(dataset.classes.descriptions),
        },
        probe_images=probe_images,
        requested_batch_size=options.batch_size,
    )
    return RunContext(model, dataset, options)


def _configure_dataset(
    dataset: Dataset, classifier: Classifier, options: RunOptions, needs_boxes: bool
) -> Dataset:
    longest_side = options.longest_side or max(classifier.longest_side, 4 * (options.size or 0))
    dataset = configure_preprocessing(
        dataset, classifier.framing, classifier.channels, longest_side, options.size
    )
    has_labels = dataset.has_labels()
    return replace(
        dataset, needs_labels=has_labels, needs_boxes=needs_boxes, box_frame=options.box_frame
    )


def _create_undefended_runner(loaded: LoadedModel, images: Batch, options: RunOptions) -> Runner:
    return Runner(loaded.with_foveation(CenterCrop()), images, batch_size=options.batch_size)


def _restrict_classes(dataset: Dataset) -> tuple[Dataset, list[int]]:
    """Return `dataset` with only the classes that it has labels for, and their former indices."""
    classes = dataset.classes
    assert classes is not None
    labels = {
        index: label
        for label in dataset.labels
        if (index := dataset.find_class_index(label)) is not None
    }
    require(
        len(labels) > 1,
        f"{spell_option('--restrict-classes')} needs data with at least two known labels.",
    )
    indices = sorted(labels)
    format_label = dataset.get_label_name if dataset.class_matches else str
    names = (f"{classes.get_name(index)}, {format_label(labels[index])}" for index in indices)
    return replace(dataset, classes=Classes(tuple(names)), restriction=(classes, indices)), indices


def _check_labels(dataset: Dataset, runner: Runner, seed: int) -> None:
    """Raise FoveateError if a label file went unread, or labels are off by one or at chance."""
    if not dataset.needs_labels:
        unread = dataset.source.unread_label_files if isinstance(dataset.source, FileSource) else ()
        require(
            not unread,
            f"The images have no labels, but {', '.join(map(str, unread[:3]))} may hold some. "
            "Pass the label file as the data: CSV, text, .jsonl or .xlsx, with columns file and "
            f"label. {spell_option('--allow-chance')} continues without labels.",
        )
        return
    pairs = sample_predictions(
        dataset, runner, seed, lambda label: dataset.find_class_index(label) is not None
    )
    if not pairs:
        return
    offsets = [dataset.resolve_label(label) - prediction for label, prediction in pairs]
    total, correct_count, chance = len(offsets), offsets.count(0), 1 / runner.class_count
    for offset, direction in ((1, "higher"), (-1, "lower")):
        shifted_count = offsets.count(offset)
        require(
            shifted_count <= max(total / 2, 2 * correct_count)
            or binomial_survival(shifted_count - 1, total, chance) > 1e-3,
            f"The labels are off by one: {shifted_count} of {total} are one {direction} than the "
            f"model's prediction, and {correct_count} equal it. Class indices start at 0.",
        )
    is_above_chance = binomial_survival(correct_count - 1, total, chance) <= 0.05
    _, upper_bound = compute_wilson_interval(correct_count / total, total)
    require(
        is_above_chance or upper_bound >= (1 + 2 * chance) / 3,  # 1/3 from chance to 100%
        f"Clean accuracy is at chance ({correct_count} of {total}). The likely cause is label "
        f"order: name the model's classes with {spell_option('--classes FILE')}, or check "
        f"{spell_option('--normalize')}. {spell_option('--allow-chance')} skips this check.",
    )
