"""`foveate show`: a figure of an image's fixations, and of the views that the network receives."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import torch

from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.foveations import CenterCrop, Foveated, Foveation, SaliencyCrop, parse_foveation
from foveate.foveations.parsing import get_foveation_classes
from foveate.models.architecture import with_texture
from foveate.models.loading import DEFAULT_MODEL
from foveate.modules.modes import use_eval_mode
from foveate.report.view_plots import render_gallery, render_views
from foveate.runs.written_files import write_output_file
from foveate.workflows import predict
from foveate.workflows.model_under_test import InputSize, LoadedModel, ModelSpec, resolve_model


def show(
    image: Data,
    model: ModelSpec = DEFAULT_MODEL,
    *,
    foveation: str | Foveation | None = None,
    seed: int | None = None,
    texture_layer: str | None = None,
    out: str | Path | None = None,
    input_size: InputSize = None,
) -> Path:
    """Plot an image's fixations and views. `model`, `seed` and `input_size` are as for `predict`.

    Args:
        image: A path, or any data, whose first image is used.
        foveation: By default the model's own, or else saliency-crop. "all" gives a gallery with one
            view of each foveation.
        texture_layer: The name of a layer after which to insert a `TextureTransform`.
        out: A `.png` path. By default `IMAGE-FOVEATION.png`, with a number added if that is taken.

    Returns:
        The path of the PNG file.

    Raises:
        FoveateError: If the image or the model cannot be used, or `out` is a file of the user's.
    """
    dataset = predict.open_images(image, 1)
    loaded = resolve_model(model, dataset, input_size)
    classifier = loaded.classifier
    if is_gallery := foveation == "all":
        foveation, dataset = CenterCrop(), predict.attach_nearby_boxes(dataset)
    default = SaliencyCrop() if loaded.foveation == CenterCrop() else loaded.foveation
    foveation = parse_foveation(foveation or default)
    defended = loaded.with_foveation(foveation)
    if texture_layer:
        defended = defended.around(with_texture(defended.model, texture_layer))
    chunk = next(predict.configure_reading(dataset, classifier, foveation.needs_boxes).chunks(1))
    errors = (f"Cannot use {problem.file}: {problem.reason}." for problem in chunk.problems)
    require(chunk.names, "".join(errors))
    assert chunk.images is not None
    if out:
        is_png = Path(out).suffix.lower() == ".png"
        require(is_png, f"{spell_option('--out')} must be a PNG file's name, got {out}.")
        source = next(dataset.read_entries()).image
        is_source = isinstance(source, Path) and Path(out).resolve() == source.resolve()
        require(not is_source, f"{out} is the image itself.")
    batch = predict.prepare_batch(chunk.images, classifier, seed)
    validated, _ = predict.validate_unless_trusted(defended, classifier, batch)
    with predict.validate_on_error(defended, batch), torch.no_grad(), use_eval_mode(defended):
        if is_gallery:
            png = render_gallery(_create_gallery(loaded, batch), batch, classifier.get_class_name)
        else:
            png = render_views(defended, validated, batch, classifier.get_class_name)
    stem = f"{Path(chunk.names[0]).stem}-{'all' if is_gallery else foveation.get_name()}"
    path = Path(out) if out else _find_default_path(stem, png)
    write_output_file(path, png)
    return path


def _create_gallery(loaded: LoadedModel, image: Batch) -> dict[str, Foveated]:
    """Return the model behind each foveation that needs no parameter, nor a box that is absent."""
    models = {}
    for name in get_foveation_classes():
        with suppress(FoveateError, TypeError):
            (model := loaded.with_foveation(parse_foveation(name))).draw(image)
            models[name] = model
    return models


def _find_default_path(stem: str, png: bytes) -> Path:
    """Return the first of `stem.png`, `stem-2.png` and so on that is free or holds `png`."""
    paths = (Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in count(1))
    return next(
        path
        for path in paths
        if not path.is_symlink()
        and (not path.exists() or (path.is_file() and path.read_bytes() == png))
    )
