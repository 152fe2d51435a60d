"""Matplotlib helpers shared by a run's plots, the report and the message analysis.

Matplotlib is slow to import, so this module imports it for type checking only.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from commarl.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import QuadMesh
    from matplotlib.figure import Figure

SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"pil_kwargs": {"compress_level": 3}},
    ".pdf": {"metadata": {"CreationDate": None}},  # makes the file reproducible
}
LUMINANCE_WEIGHTS = (0.3, 0.59, 0.11)  # of red, green and blue


class HeatMapCell(NamedTuple):
    value: float  # determines the color
    label: str
    sublabel: str = ""  # a smaller second line, such as a confidence interval


def save_figure(figure: "Figure", *paths: Path, dpi: int | None = None) -> None:
    """Write `figure` atomically to each of `paths` (.png or .pdf). `dpi` defaults to that of the active style."""
    for path in paths:
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=dpi, **SAVE_OPTIONS[path.suffix])
        figure.set_layout_engine("none")  # the layout is half the cost of saving, so later formats reuse it


def draw_heat_map(
    axes: "Axes",
    cells: Sequence[Sequence[HeatMapCell | None]],
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    *,
    value_range: tuple[float, float] = (0, 1),
    colormap: str = "Blues",
    sublabel_font_size: float = 8,
    column_label_style: Mapping[str, Any] | None = None,
) -> "QuadMesh":
    """Draw `cells` [row][column] with their labels, leaving None blank. Return the mesh, for `figure.colorbar`."""
    values = np.array([[np.nan if cell is None else cell.value for cell in row] for row in cells])
    minimum, maximum = value_range
    mesh = axes.pcolormesh(values, cmap=colormap, vmin=minimum, vmax=maximum, edgecolors="white", linewidth=0.6)
    colors = np.asarray(mesh.cmap(mesh.norm(values)))  # [row,column,RGBA]
    for y, row in enumerate(cells):
        for x, cell in enumerate(row):
            if cell is None:
                continue
            background_rgb = colors[y, x, :3]
            text_color = "white" if np.dot(background_rgb, LUMINANCE_WEIGHTS) < 0.5 else "black"
            text_style: dict[str, Any] = {"color": text_color, "ha": "center", "va": "center", "in_layout": False}
            if cell.sublabel:
                axes.text(x + 0.5, y + 0.36, cell.label, **text_style)
                axes.text(x + 0.5, y + 0.72, cell.sublabel, fontsize=sublabel_font_size, **text_style)
            else:
                axes.text(x + 0.5, y + 0.52, cell.label, **text_style)
    axes.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels, parse_math=False, **(column_label_style or {}))
    axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels, parse_math=False)
    axes.set(ylim=(len(row_labels), 0), frame_on=False)
    axes.tick_params(length=0)
    return mesh
