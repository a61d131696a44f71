"""Plots of the views that a foveated network receives, for `foveate show`."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor, nn

from foveate.data.batch import Batch
from foveate.data.images import to_pillow
from foveate.foveations import Chain, Foveated
from foveate.foveations.saliency import compute_saliency_maps
from foveate.foveations.texture.transform import TextureTransform
from foveate.modules.logits import compute_logits
from foveate.report.plotting import Plot, create_figure, escape_matplotlib
from foveate.report.thumbnails import BOX_COLORS

ClassNamer = Callable[[int], str]


def render_views(
    model: Foveated, wrapped_model: nn.Module, image: Batch, get_class_name: ClassNamer
) -> bytes:
    """Return a PNG of `image` and each view. The image's keys fix one sample for all panels.

    `wrapped_model` is `model` with any wrapper that it needs in order to be called.
    """
    fixations, needs_saliency = model.draw(image), model.foveation.needs_saliency
    views, view_logits = model.views(image, fixations).pixels, model.votes(image, fixations)[0]
    layers = [layer for layer in model.modules() if isinstance(layer, TextureTransform)][:1]
    panel_count = 1 + needs_saliency + len(views) + len(layers)
    figure, panels = _create_panels(panel_count, 4, 4.2 if layers else 3.8)

    logits = compute_logits(wrapped_model, image.copied())[0]
    prediction = _format_prediction(logits, get_class_name)
    draw_image(source_axes := next(panels), image.get_image(0), f"{model.foveation}\n{prediction}")
    if needs_saliency:
        _draw_saliency(next(panels), model, image)
    boxes, min_distance = fixations.boxes[0].tolist(), float(image.sizes.max()) / 16
    for index, (view, logits, box) in enumerate(zip(views, view_logits, boxes, strict=False)):
        prediction = _format_prediction(logits, get_class_name)
        draw_image(axes := next(panels), view, f"view {index + 1}\n{prediction}")
        overlaps = sum(math.dist(box[:2], other[:2]) < min_distance for other in boxes[:index])
        draw_numbered_box(source_axes, box, index + 1, label_shift=overlaps)
        draw_numbered_box(axes, [0, 0, view.shape[2], view.shape[1]], index + 1)
    for layer in layers:
        _draw_texture_fields(next(panels), layer, views[0])
    return Plot(figure).png


def render_gallery(
    models: Mapping[str, Foveated], image: Batch, get_class_name: ClassNamer
) -> bytes:
    """Return a PNG of each model's first view, titled with its prediction from all views."""
    figure, panels = _create_panels(1 + len(models), 5, 3.6)
    draw_image(next(panels), image.get_image(0), "source image\n")
    for name, model in models.items():
        fixations = model.draw(image)
        views = model.views(image, fixations)
        prediction = _format_prediction(model(image, fixations)[0], get_class_name)
        count = f", 1 of {len(views)} views" if len(views) > 1 else ""
        draw_image(next(panels), views.pixels[0], f"{name}{count}\n{prediction}")
    return Plot(figure).png


def _create_panels(count: int, wrap_at: int, height: float) -> tuple[Figure, Iterator[Axes]]:
    column_count = count if count <= 5 else wrap_at
    figure, grid = create_figure(math.ceil(count / column_count), column_count, (3, height))
    for axes in grid.flat:
        axes.set_axis_off()
    return figure, iter(grid.flat)


def _format_prediction(logits: Tensor, get_class_name: ClassNamer) -> str:
    probability, index = logits.softmax(0).max(0)
    return f"{get_class_name(int(index))} {float(probability):.0%}"


def draw_image(axes: Axes, image: Tensor, title: str) -> None:
    """Draw a (C, H, W) image in the pixel coordinates that boxes use."""
    axes.imshow(to_pillow(image).convert("RGB"), extent=(0, image.shape[2], image.shape[1], 0))
    axes.set_title(escape_matplotlib(title), fontsize=10)


def draw_numbered_box(axes: Axes, box: list[float], number: int, label_shift: int = 0) -> None:
    """Outline `box` in the colour of `number`, which is on the right if the box is mirrored."""
    (left, top, right, bottom), color = box, BOX_COLORS[(number - 1) % len(BOX_COLORS)]
    frame = Rectangle((left, top), right - left, bottom - top, fill=False, color=color, linewidth=2)
    axes.add_artist(frame).set_clip_on(False)
    direction = 1 if left < right else -1
    axes.annotate(
        str(number),
        (left, top),
        (direction * (8 + 14 * label_shift), -9),
        textcoords="offset points",
        ha="center",
        va="center",
        fontsize=8,
        annotation_clip=False,
        bbox={"boxstyle": "square,pad=0.2", "color": color},
    )


def _draw_saliency(axes: Axes, model: Foveated, image: Batch) -> None:
    foveation = model.foveation
    while isinstance(foveation, Chain):
        foveation = foveation.first
    assert model.framing is not None
    method, pixels = getattr(foveation, "saliency", "features"), image.get_image(0)
    maps = compute_saliency_maps(image, model.framing, model.model, method)[:, None].cpu()
    maps = F.interpolate(maps / maps.max().clamp_min(1e-12), scale_factor=8, mode="bilinear")
    draw_image(axes, pixels.mean(0, keepdim=True), "saliency\nwhich selects the fixations")
    _draw_heatmap(axes, maps[0, 0].numpy(), "fraction of the maximum", "inferno", vmax=1)


def _draw_texture_fields(axes: Axes, layer: TextureTransform, view: Tensor) -> None:
    height, width = (round(384 * side / max(view.shape[1:])) for side in view.shape[1:])
    fields = layer.compute_fields((height, width))
    indices = fields.field_indices.numpy()
    strengths = (layer.strength * fields.alpha).clamp_max(1).numpy()
    is_edge = (indices != np.roll(indices, 1, 0)) | (indices != np.roll(indices, 1, 1))
    draw_image(axes, view, f"{len(strengths)} texture fields")
    label = "strength, which grows with a field's area\n(the border truncates the outer fields)"
    _draw_heatmap(axes, np.ma.masked_array(strengths[indices], is_edge), label, "plasma")


def _draw_heatmap(
    axes: Axes, values: np.ndarray, label: str, colormap: str, vmax: float | None = None
) -> None:
    """Overlay `values` on the image in `axes`, with a colour bar."""
    extent = axes.images[0].get_extent()
    heatmap = axes.imshow(values, colormap, alpha=0.7, vmin=0, vmax=vmax, extent=extent)
    bar_axes = axes.inset_axes((0, -0.08, 1, 0.05))
    axes.figure.colorbar(heatmap, bar_axes, orientation="horizontal").set_label(label, fontsize=8)
    bar_axes.tick_params(labelsize=8)
