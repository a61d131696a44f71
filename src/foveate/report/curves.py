"""Plots of accuracy against the perturbation budget."""

from collections.abc import Mapping

from foveate.report import plotting
from foveate.report.plotting import Plot
from foveate.results.audit import Audit
from foveate.results.certification import Certification
from foveate.results.formatting import format_count, get_defence_labels

_TITLES = {"adaptive": "Adaptive attack (upper bound)", "oblivious": "Oblivious attack"}
_MARKERS = "osD^vP"


def plot_accuracy_curves(audit: Audit) -> dict[str, Plot]:
    """Return the plots of an audit or a certification, by file name."""
    if isinstance(audit, Certification):
        curves = {(audit.name, "certified"): "certified (lower bound)"}
        if audit.attacked:
            images = format_count(len(audit.attacked), "attacked image")
            curves[audit.name, "adaptive"] = f"{images} (upper bound)"
        return {"certified": _plot_curves(audit, "", curves, first_color=1)}
    labels = get_defence_labels(audit.settings["foveations"])
    return {
        attacker: _plot_curves(audit, title, {(name, attacker): labels[name] for name in labels})
        for attacker, title in _TITLES.items()
    }


def _plot_curves(
    audit: Audit, title: str, curves: Mapping[tuple[str, str], str], first_color: int = 0
) -> Plot:
    """Draw a labelled curve for each (defence, attacker), with clean accuracy at eps 0."""
    figure, grid = plotting.create_figure(1, 1, (4.6, 3.3 + 0.2 * len(curves)))
    axes = grid[0, 0]
    for index, ((defence, attacker), label) in enumerate(curves.items()):
        rows = [*audit.get_rows(defence, "clean"), *audit.get_rows(defence, attacker)]
        mark = " (unreliable)" if rows[-1]["failed_checks"] else ""
        plotting.draw_accuracy_curve(
            axes,
            [row["eps"] or 0 for row in rows],
            rows,
            color=plotting.get_color(first_color + index),
            marker=_MARKERS[index % len(_MARKERS)],
            label=plotting.escape_matplotlib(label + mark),
        )
    plotting.set_budget_axis(axes, (row["eps"] or 0 for row in audit.rows), audit.budget)
    xlabel = "patch side" if audit.settings["norm"] == "patch" else "perturbation budget (eps)"
    axes.set(title=title, xlabel=xlabel, ylabel=f"{audit.metric} (%)")
    figure.legend(loc="outside lower center", frameon=False)
    return Plot(figure)
