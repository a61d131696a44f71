"""Draw the README's figure: random crops of a bundled photo, and their stored audit."""

import json
from pathlib import Path

import torch

import foveate
from foveate.data.dataset import BUNDLED_PHOTOS
from foveate.report.plotting import (
    Plot,
    create_figure,
    draw_accuracy_curve,
    get_color,
    set_budget_axis,
)
from foveate.report.view_plots import draw_image, draw_numbered_box
from foveate.results.formatting import format_budget

RESULTS = Path(__file__).parents[1] / "docs/results"
CURVE_LABELS = {
    ("random-crop", "oblivious"): "random crops, oblivious attacker",
    ("random-crop", "adaptive"): "random crops, adaptive attacker",
    ("none", "adaptive"): "no defence",
}


def main():
    figure, grid = create_figure(1, 3, (3.6, 3.1), width_ratios=[3, 0.72, 3.6])
    photo_axes, crop_axes, curve_axes = grid[0]
    image = foveate.Batch.of([foveate.read_image(BUNDLED_PHOTOS / "cat.jpg")]).seeded(0)
    model = foveate.Foveated(torch.nn.Flatten(), foveate.RandomCrop(), 224)
    fixations = model.draw(image)
    draw_image(photo_axes, image.get_image(0), "A foveation selects a few views")
    for number, view in enumerate(model.views(image, fixations).pixels, 1):
        view_axes = crop_axes.inset_axes((0, 1 - number / 3, 1, 0.31))
        draw_image(view_axes, view, "")
        draw_numbered_box(view_axes, [0, 0, 224, 224], number)
        draw_numbered_box(photo_axes, fixations.boxes[0, number - 1].tolist(), number)
        view_axes.set_axis_off()
    photo_axes.set_axis_off()
    crop_axes.set_axis_off()

    rows = json.loads((RESULTS / "audit/summary.json").read_text())["rows"]
    for index, ((foveation, attacker), label) in enumerate(CURVE_LABELS.items(), 1):
        points = [
            row
            for condition in ("clean", attacker)
            for row in rows
            if (row["foveation"], row["attacker"]) == (foveation, condition)
        ]
        budgets = [point["eps"] or 0 for point in points]
        draw_accuracy_curve(curve_axes, budgets, points, color=get_color(index % 3), label=label)
    set_budget_axis(curve_axes, budgets, format_budget)
    curve_axes.set_title("An audit measures its robustness", fontsize=10)
    curve_axes.set(xlabel="L-infinity budget (eps)", ylabel="top-5 accuracy (%)")
    curve_axes.legend(frameon=False, fontsize=8, loc=(0.36, 0.33))
    (RESULTS / "overview.png").write_bytes(Plot(figure).png)


if __name__ == "__main__":
    main()
