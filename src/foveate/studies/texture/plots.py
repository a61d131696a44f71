"""Plot the texture study's stored rows."""

import numpy as np
import pandas as pd

from foveate.report.plotting import Plot, create_figure, escape_matplotlib, get_color
from foveate.results.statistics import estimate_mean
from foveate.studies.texture.claims import format_warning


def plot_accuracy(rows: pd.DataFrame) -> Plot:
    """Plot mean accuracy against eps, with a panel per epoch and a band for adaptive intervals."""
    figure, grid = create_figure(1, rows["epoch"].nunique(), (3.6, 3.2), sharey=True)
    budgets = sorted(set(rows.eps))
    for index, (variant, variant_rows) in enumerate(rows.groupby("variant", observed=True)):
        color = get_color(index)
        for attack, attack_rows in variant_rows.groupby("attack"):
            label = f"{variant}, {attack}{format_warning(attack_rows)}"
            for axes, (_, curve) in zip(grid.flat, attack_rows.groupby("epoch"), strict=True):
                estimates = [estimate_mean(values) for _, values in curve.groupby("eps").value]
                mean, low, high = np.array(estimates).T
                style = "o-" if attack == "adaptive" else "--"
                axes.plot(budgets, mean, style, color=color, markersize=3, label=label)
                if attack == "adaptive":
                    bounds = np.clip([low, high], 0, 100)
                    axes.fill_between(budgets, *bounds, color=color, alpha=0.15, linewidth=0)
    for axes, epoch in zip(grid.flat, sorted(set(rows["epoch"])), strict=True):
        axes.set_xscale("symlog", linthresh=budgets[1], linscale=0.5)
        axes.set_xticks(budgets, [f"{eps:g}" for eps in budgets], fontsize=8, rotation=45)
        axes.set(title=f"epoch {epoch}", xlabel=f"eps (log scale above {budgets[1]:g})")
    grid[0, 0].set_ylabel("accuracy (%)")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False, fontsize=8)
    return Plot(figure)


def plot_training(history: pd.DataFrame) -> Plot:
    figure, grid = create_figure(1, 2)
    for axes, metric in zip(grid.flat, ("loss", "accuracy"), strict=True):
        for index, (variant, rows) in enumerate(history.groupby("variant", observed=True)):
            means = rows.groupby("epoch").mean(numeric_only=True)
            axes.plot(means[f"validation_{metric}"], color=get_color(index), label=variant)
            axes.plot(means[f"train_{metric}"], ":", color=get_color(index))
        axes.set(xlabel="epoch", title=f"validation {metric} (dotted: training)")
        axes.locator_params("x", integer=True)
    grid[0, 0].legend(frameon=False)
    return Plot(figure)


def plot_similarity(features: pd.DataFrame) -> Plot:
    """Plot cosine similarity of classes, within each network and from the first to each other."""
    networks = dict(iter(features.sort_values("label").groupby("variant", observed=True)))
    first, *others = networks
    pairs = [(name, name) for name in networks] + [(first, name) for name in others]
    row_count = 2 if others else 1
    figure, grid = create_figure(row_count, len(networks), (3.1, 3.1), sharex=True, sharey=True)
    for axes, (left, right) in zip(grid.flat, pairs, strict=False):
        matrix = np.stack(networks[left]["mean"]) @ np.stack(networks[right]["mean"]).T
        if left == right:  # exclude each image's similarity to itself
            counts = networks[left].images.to_numpy()
            np.fill_diagonal(matrix, (counts * matrix.diagonal() - 1) / np.maximum(counts - 1, 1))
        heatmap = axes.imshow(matrix, vmin=0, vmax=1, cmap="magma")
        axes.set_title(f"{left} with {right}\nmean {matrix.mean():.2f}", fontsize=9)
        axes.set_xticks([])
        axes.set_yticks(range(len(matrix)), map(escape_matplotlib, networks[left].name), fontsize=6)
    for axes in grid.flat[len(pairs) :]:
        axes.set_axis_off()
    figure.colorbar(heatmap, ax=figure.axes, label="mean cosine similarity", shrink=0.7)
    return Plot(figure)
