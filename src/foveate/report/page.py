"""A self-contained HTML page, rendered from sections of text, tables and images."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import jinja2
import pandas as pd

from foveate.report.plotting import Plot

_PHONE_WIDTH = 56  # characters
_ESTIMATE_CELL = re.compile(r"([-+]?[\d.]+) (\([-+\d][^()]*\))(.*)")  # value, interval, remark


@dataclass(frozen=True)
class ImageRow:
    title: str
    images: Sequence[tuple[bytes, str]]  # each a JPEG and its caption


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    tables: Sequence[pd.DataFrame] = ()
    plots: dict[str, Plot] = field(default_factory=dict)  # by file name
    image_rows: Sequence[ImageRow] = ()
    is_collapsed: bool = False  # opens on a click
    is_private: bool = False  # can hold local paths, so is excluded from `paper/`


def render_page(title: str, headline: str, sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("foveate.report"), autoescape=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.filters |= {"split_cell": _split_cell, "is_wide": _is_wide}
    template = templates.get_template("page.html")
    return template.render(title=title, headline=headline, sections=sections)


def _split_cell(cell: object) -> tuple[str, ...]:
    return match.groups() if (match := _ESTIMATE_CELL.fullmatch(str(cell))) else ("", "", str(cell))


def _is_wide(table: pd.DataFrame) -> bool:
    """Return whether `table` overflows a phone even when wrapped; its rows then show as lists."""

    def compute_min_width(cell: object) -> float:
        value, interval, remark = _split_cell(cell)
        word_widths = (min(len(word), 10) for word in re.split(r"[\s-]", remark))
        return 1 + max(len(value), 0.8 * len(interval), *word_widths)

    columns = [table.index, *([heading, *cells] for heading, cells in table.items())]
    return sum(max(map(compute_min_width, cells), default=0) for cells in columns) > _PHONE_WIDTH
