"""Matplotlib helpers: one style for all plots, and reproducible PNG, SVG and PDF output."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from foveate.report.markup import replace_control_characters

# After Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#444444", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933")
_AXIS_WIDTH = 38  # in characters of a tick label


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def create_figure(
    row_count: int, column_count: int, size: tuple[float, float] = (4.2, 3.2), **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of axes. `size` is that of one panel, in inches."""
    figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, **options)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def draw_accuracy_curve(
    axes: Axes,
    x: Sequence[float],
    rows: Iterable[Mapping[Any, Any]],
    show_intervals: bool = True,
    marker: str = "o",
    **style: Any,
) -> None:
    """Plot each row's `accuracy` in percent, with a bar from `low` to `high`."""
    points = ((100 * row["accuracy"], 100 * row["low"], 100 * row["high"]) for row in rows)
    accuracy, low, high = zip(*points, strict=True)
    (line,) = axes.plot(x, accuracy, marker=marker, markersize=4, clip_on=False, **style)
    if show_intervals:
        axes.vlines(x, low, high, color=line.get_color(), linewidth=1, alpha=0.6)
        # Caps tell apart the bars of several curves, which overlap at the same x.
        axes.scatter([*x, *x], [*low, *high], color=line.get_color(), marker="_", alpha=0.6)
    axes.set_ylim(0, 100)


def set_budget_axis(
    axes: Axes, budgets: Iterable[float], format_budget: Callable[[float], str]
) -> None:
    """Put a tick at 0 and at each budget on a linear x axis. Omit labels that would overlap."""
    ticks = sorted({0, *budgets})
    labels = {0.0: "0"}
    for eps in reversed(ticks[1:]):
        label = format_budget(eps)
        if all(
            _AXIS_WIDTH * abs(eps - other_eps) / ticks[-1] > (len(label) + len(other)) / 2 + 1
            for other_eps, other in labels.items()
        ):
            labels[eps] = label
    axes.set_xticks(ticks, [labels.get(eps, "") for eps in ticks])


def escape_matplotlib(text: str) -> str:
    """Escape a dollar sign, which starts a formula, and a leading underscore, which hides text."""
    lines = map(replace_control_characters, text.split("\n"))
    return " " * text.startswith("_") + "\n".join(lines).replace("$", r"\$")


@dataclass(frozen=True)
class Plot:
    """A figure that renders to the same bytes every time, in each format."""

    figure: Figure

    @cached_property
    def png(self) -> bytes:
        return self._render("png", Software=None)

    @cached_property
    def svg(self) -> bytes:
        return self._render("svg", Date=None, Creator=None)

    @cached_property
    def pdf(self) -> bytes:
        return self._render("pdf", CreationDate=None, Creator=None, Producer=None)

    def _render(self, file_format: str, **metadata: None) -> bytes:
        settings: Any = {"svg.hashsalt": "", "pdf.fonttype": 42}  # journals reject Type 3 fonts
        buffer = io.BytesIO()
        with rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script
            self.figure.savefig(buffer, format=file_format, dpi=110, metadata=metadata)
        # Freeze the layout. With any layout engine, even "none", savefig would draw twice.
        with rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            self.figure.set_layout_engine(None)
        return buffer.getvalue()
