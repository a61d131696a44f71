"""Plot the crops study's stored rows, with one row of panels for each model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foveate.report.plotting import (
    Plot,
    create_figure,
    draw_accuracy_curve,
    escape_matplotlib,
    get_color,
)
from foveate.results.statistics import estimate_accuracy
from foveate.studies.crops.published import VISIBILITY_THRESHOLDS


def _create_facets(
    rows: pd.DataFrame, keys: list[str], size: tuple[float, float] = (4.6, 3.2)
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Return a figure, and the axes and rows for each model and combination of `keys`."""
    groups = rows.groupby(["model", *keys], sort=False)
    model_count = rows.model.nunique()
    figure, grid = create_figure(model_count, groups.ngroups // model_count, size)
    facets = []
    for axes, ((model, *names), group) in zip(grid.flat, groups, strict=True):
        axes.set_title(escape_matplotlib(f"{model}\n{', '.join(map(str, names))}"), fontsize=10)
        facets.append((axes, group))
    return figure, facets


def plot_accuracy(
    rows: pd.DataFrame, x_column: str, line_column: str, x_label: str, is_log: bool = False
) -> Plot:
    """Plot accuracy against `x_column`, with one line for each value of `line_column`."""
    figure, facets = _create_facets(rows, ["attack"])
    for axes, facet in facets:
        show_intervals = facet[line_column].nunique() <= 3
        for index, (name, line) in enumerate(facet.groupby(line_column, sort=False)):
            points = {x: estimate_accuracy(group.correct) for x, group in line.groupby(x_column)}
            style = {"color": get_color(index), "label": name}
            draw_accuracy_curve(axes, list(points), points.values(), show_intervals, **style)
        axes.set(xlabel=x_label, ylabel="accuracy (%)", xscale="log" if is_log else "linear")
        if is_log:
            axes.set_xticks(ticks := [0.25, 1, 4, 15], map(str, ticks))
            axes.minorticks_off()
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False)
    return Plot(figure)


def plot_held_out_accuracy(rows: pd.DataFrame) -> Plot:
    rows = rows[rows.attack != "none"]
    median_l1 = rows.groupby(["model", "attack", "size"]).l1.transform("median").round(3)
    x_label = "median L1 per pixel (0-255; visible from 15)"
    return plot_accuracy(rows.assign(l1=median_l1), "l1", "condition", x_label, is_log=True)


def plot_score_terms(rows: pd.DataFrame) -> Plot:
    figure, facets = _create_facets(rows.dropna(), ["attack", "condition"], (3, 2.8))
    for axes, facet in facets:
        for index, term in enumerate(("image_term", "perturbation_term"), 1):
            axes.ecdf(facet[term].abs(), color=get_color(index), label=term.replace("_", " "))
        axes.set(xlabel="change in class score", ylabel="cumulative fraction of images")
    figure.axes[0].legend(frameon=False, loc="lower right", fontsize=8)
    return Plot(figure)


def plot_norm_histograms(rows: pd.DataFrame) -> Plot:
    rows = rows[rows.l1 > 0].melt(["model", "attack", "target"], ["l1", "linf"], "norm")
    rows = rows.sort_values(["model", "attack"], kind="stable")
    figure, facets = _create_facets(rows, ["attack", "norm"], (3, 2.8))
    bins = np.geomspace(1e-3, 300, 30).tolist()
    for axes, facet in facets:
        for index, (target, group) in enumerate(facet.groupby("target"), 1):
            norms = group.value.clip(bins[0], bins[-1])
            axes.hist(norms, bins, histtype="step", color=get_color(index), label=target)
        threshold = VISIBILITY_THRESHOLDS[facet.attack.iloc[0]][facet.norm.iloc[0]]
        axes.axvline(threshold, color=get_color(0), linestyle=":", label="visibility threshold")
        axes.set(xscale="log", xlabel="norm (0-255)", ylabel="images")
    figure.axes[0].legend(frameon=False, fontsize=8)
    return Plot(figure)


def plot_success_maps(rows: pd.DataFrame) -> Plot:
    figure, facets = _create_facets(rows, ["attack"], (2.9, 3))
    for axes, facet in facets:
        success = 100 * facet.pivot_table("fooled", "shrunk", "shifted")
        heatmap = axes.imshow(success, vmin=0, vmax=100, origin="lower", cmap="magma")
        axes.set_xticks(range(success.shape[1]), map(str, success.columns))
        axes.set_yticks(range(success.shape[0]), map(str, success.index))
        axes.set(xlabel="pixels shifted", ylabel="pixels shrunk")
    figure.colorbar(heatmap, ax=figure.axes, label="attack success (%)", shrink=0.7)
    return Plot(figure)
