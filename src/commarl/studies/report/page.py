"""Writing index.html, a self-contained page that makes no network requests."""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from commarl import __version__
from commarl.studies.report.artifacts import CurveChart, Line, Record, ReportArtifact, Section, format_estimate
from commarl.studies.report.figures import LineStyle, LineStyles
from commarl.studies.statistics import Float64Array

PLOTLY_DASHES = {"dashed": "dash", "dotted": "dot"}


def write_page(
    directory: Path, sections: Sequence[Section], run_records: Sequence[Record], line_styles: LineStyles
) -> None:
    """The figures must already be in `directory`. Curves are redrawn with Plotly, to support hovering and zooming."""
    curves = {
        artifact.name: _serialize_chart(artifact.chart, line_styles)
        for section in sections
        for artifact in section.artifacts
        if isinstance(artifact.chart, CurveChart)
    }

    def encode_png(artifact: ReportArtifact) -> str:
        return base64.b64encode((directory / "figures" / f"{artifact.name}.png").read_bytes()).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"encode_png": encode_png, "format_estimate": format_estimate, "format_cell": _format_cell}
    page = environment.get_template("page.html").render(
        sections=sections,
        runs=run_records,
        status_counts=Counter(record["status"] for record in run_records),
        curves=curves,
        plotly=get_plotlyjs() if curves else "",
        version=__version__,
    )
    (directory / "index.html").write_text(page, encoding="utf-8", errors="replace")


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}"
    return "" if value is None else value


def _serialize_chart(chart: CurveChart, line_styles: LineStyles) -> dict[str, Any]:
    """Return the JSON data that page.js plots."""
    panels = [
        {"title": title, "lines": [_serialize_line(line, line_styles[line.label]) for line in lines]}
        for title, lines in chart.panels.items()
    ]
    return {
        "panels": panels,
        "hasTimeAxis": chart.x_label.startswith("wall-clock"),
        "xLabel": chart.x_label,
        "yLabel": chart.y_label,
        "isRate": chart.is_rate,
    }


def _serialize_line(line: Line, line_style: LineStyle) -> dict[str, Any]:
    return {
        "label": line.label,
        "escapedLabel": escape(line.label, quote=False),  # Plotly interprets HTML tags in its text
        "color": line_style.color,
        "dash": PLOTLY_DASHES.get(line_style.dash, line_style.dash),
        "x": [float(f"{x:.6g}") for x in line.x],
        "seeds": line.band.seed_counts.tolist(),
        "value": _round_scores(line.band.value),
        "low": _round_scores(line.band.low),
        "high": _round_scores(line.band.high),
    }


def _round_scores(scores: Float64Array) -> list[float | None]:
    return [None if math.isnan(score) else float(f"{score:.4g}") for score in scores.tolist()]
