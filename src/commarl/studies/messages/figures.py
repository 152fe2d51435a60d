"""The figures of a message analysis, each saved as PNG and PDF in the report's style."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from commarl.studies.messages.impairments import BOOLEAN_IMPAIRMENTS, UNCHANGED, Row, get_score_interval, get_score_key
from commarl.studies.report.figures import (
    CHARACTER_WIDTH,
    COLORS,
    PAGE_WIDTH,
    STYLE,
    assign_line_styles,
    save_png_and_pdf,
)
from commarl.utils.arrays import BoolArray

LEVEL_AXIS_LABELS = {
    "drop": "drop probability",
    "delay": "delay (steps)",
    "quantise": "bits per dimension",
    "range": "range (map units)",
}
# The unchanged channel, and the impairments that reduce the number of bits.
BANDWIDTH_MARKERS = {UNCHANGED: "*", "quantise": "o", "drop": "v", "range": "s", "mute": "X"}
SNAPSHOT_COUNT = 5


def format_score_label(row: Row) -> str:
    return get_score_key(row).removesuffix("_mean").replace("_", " ")


def draw_impairment_scores(rows: list[Row], path_stem: Path) -> None:
    """Draw a row of panels per task: the boolean impairments, then each numeric impairment by level."""
    rows_by_task = _group_rows(rows, _format_task_label)
    line_styles = assign_line_styles(list(_group_rows(rows, itemgetter("team"))))
    categories = [UNCHANGED, *BOOLEAN_IMPAIRMENTS]
    impairments = [name for name in LEVEL_AXIS_LABELS if any(row["fault"] == name for row in rows)]
    with _create_and_save_figure(path_stem, PAGE_WIDTH, 0.8 + 1.45 * len(rows_by_task)) as figure:
        widths = [1.5] + [1] * len(impairments)
        grid = figure.subplots(
            len(rows_by_task), len(widths), sharex="col", sharey="row", squeeze=False, width_ratios=widths
        )
        for (category_axes, *level_panels), (task, task_rows) in zip(grid, rows_by_task.items(), strict=True):
            rows_by_policy = _group_rows(task_rows, itemgetter("team"))
            for index, (policy, policy_rows) in enumerate(rows_by_policy.items()):
                color, dash = line_styles[policy]
                rows_by_impairment = _group_rows(policy_rows, itemgetter("fault"))
                x_offset = 0.3 * ((index + 0.5) / len(rows_by_policy) - 0.5)  # so that equal scores do not overlap
                category_x = np.arange(len(categories)) + x_offset
                category_rows = [rows_by_impairment[name][0] for name in categories]
                _draw_error_bars(category_axes, category_x, category_rows, color=color, linestyle="", marker="o")
                baseline = get_score_interval(rows_by_impairment[UNCHANGED][0]).value
                for axes, impairment in zip(level_panels, impairments, strict=True):
                    levels = sorted({row["level"] for row in rows if row["fault"] == impairment})
                    level_rows = rows_by_impairment.get(impairment, [])
                    level_x = [levels.index(row["level"]) + x_offset for row in level_rows]
                    _draw_error_bars(axes, level_x, level_rows, color=color, linestyle=dash, marker="o")
                    axes.axhline(baseline, color=color, linewidth=0.6, alpha=0.5)
                    axes.set_xticks(range(len(levels)), [f"{level:g}" for level in levels])
            category_axes.set_xticks(range(len(categories)), categories)
            category_axes.set_xlim(-0.5, len(categories) - 0.5)
            _label_score_axes(category_axes, task, task_rows[0])
        for axes, impairment in zip(grid[-1, 1:], impairments, strict=True):
            axes.set_xlabel(LEVEL_AXIS_LABELS[impairment])
        figure.suptitle("Each channel impairment, with 95% intervals. Thin lines mark the unchanged channel.")
        entries = {policy: {"color": color, "linestyle": dash} for policy, (color, dash) in line_styles.items()}
        _add_legend(figure, entries)


def draw_bandwidth_scores(rows: list[Row], path_stem: Path) -> None:
    """Draw a panel per task, with the score against the bits delivered per step."""
    rows_by_task = _group_rows(rows, _format_task_label)
    line_styles = assign_line_styles(list(_group_rows(rows, itemgetter("team"))))
    with _create_and_save_figure(path_stem, PAGE_WIDTH, 1.0 + 2.2 * math.ceil(len(rows_by_task) / 2)) as figure:
        panels = _add_panels(figure, len(rows_by_task), max_columns=2)
        for axes, (task, task_rows) in zip(panels, rows_by_task.items(), strict=True):
            for (policy, impairment), line_rows in _group_rows(task_rows, itemgetter("team", "fault")).items():
                if impairment in BANDWIDTH_MARKERS:
                    _draw_error_bars(
                        axes,
                        [row["bits_per_step"] for row in line_rows],
                        line_rows,
                        color=line_styles[policy].color,
                        marker=BANDWIDTH_MARKERS[impairment],
                        markersize=9 if impairment == UNCHANGED else 4,
                        alpha=0.8,
                    )
            # The symlog scale is logarithmic, with a linear segment for the muted channel's zero.
            bit_counts = [row["bits_per_step"] for row in task_rows]
            linear_threshold = 10 ** math.floor(math.log10(min(filter(None, bit_counts), default=1)))
            axes.set_xscale("symlog", linthresh=linear_threshold, linscale=0.3)
            axes.set_xlim(-0.3 * linear_threshold, 1.5 * max(linear_threshold, *bit_counts))
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.set_xlabel("bits delivered per step, all agents")
            _label_score_axes(axes, task, task_rows[0])
        figure.suptitle("Score against bits, handshakes included, with 95% intervals")
        entries = {policy: {"color": line_style.color} for policy, line_style in line_styles.items()}
        for impairment, marker in BANDWIDTH_MARKERS.items():
            if any(row["fault"] == impairment for row in rows):
                entries[impairment] = {"color": "gray", "marker": marker, "linestyle": ""}
        _add_legend(figure, entries)


def draw_link_graph(links: BoolArray, alive: BoolArray, title: str, path_stem: Path) -> None:
    """Draw one episode's `links` [T,receiver,sender]: snapshots at a few steps, the mean, and a timeline."""
    step_count, n_agents = alive.shape
    snapshot_steps = np.unique(np.linspace(0, step_count - 1, SNAPSHOT_COUNT).round().astype(int))
    off_diagonal = ~np.eye(n_agents, dtype=np.bool_)
    with _create_and_save_figure(path_stem, PAGE_WIDTH, 4.6) as figure:
        grid = figure.add_gridspec(2, 1, height_ratios=[1, 1.5])
        top = figure.add_subfigure(grid[0])
        bottom = figure.add_subfigure(grid[1])
        for axes, step in zip(_add_panels(top, len(snapshot_steps), SNAPSHOT_COUNT), snapshot_steps, strict=True):
            _draw_snapshot(axes, links[step], alive[step])
            axes.set_title(f"step {step}")

        mean_axes, timeline_axes = bottom.subplots(1, 2, width_ratios=[1, 1.8])
        image_style = {"cmap": "Blues", "vmin": 0, "aspect": "auto", "interpolation": "none"}
        link_rates = np.ma.masked_array(links.mean(0).T, ~off_diagonal)  # [sender,receiver]
        bottom.colorbar(mean_axes.imshow(link_rates, vmax=1, **image_style))
        mean_axes.set(title="fraction of steps", xlabel="receiver", ylabel="sender", facecolor="#dddddd")

        if n_agents > 1:
            timeline_axes.imshow(links.transpose(2, 1, 0)[off_diagonal], vmax=1.3, **image_style)  # [pairs,T]
        timeline_axes.set(title="open links", xlabel="step")
        if n_agents <= 4:
            labels = [f"{sender} \N{RIGHTWARDS ARROW} {receiver}" for sender, receiver in np.argwhere(off_diagonal)]
            timeline_axes.set_yticks(range(len(labels)), labels)
            timeline_axes.set_ylabel("sender, receiver")
        else:
            senders = range(0, n_agents, math.ceil(n_agents / 12))
            timeline_axes.set_yticks([(sender + 0.5) * (n_agents - 1) - 0.5 for sender in senders], map(str, senders))
            timeline_axes.set_ylabel("sender")
        for axis in (mean_axes.xaxis, mean_axes.yaxis, timeline_axes.xaxis):
            axis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
        figure.suptitle(f"Communication links in one episode: {title}. Dead agents are gray.", wrap=True)


def _draw_snapshot(axes: Axes, links: BoolArray, alive: BoolArray) -> None:
    """Draw the agents on a circle, with an arrow per link. Points are complex numbers, so that 1j rotates by 90°."""
    n_agents = len(alive)
    positions = 1j * np.exp(-2j * np.pi * np.arange(n_agents) / n_agents)
    radius = min(0.2, 2.6 / n_agents)
    receivers, senders = (positions[indices] for indices in np.nonzero(links))
    directions = (receivers - senders) / np.abs(receivers - senders)
    tails = senders + directions * radius * (1 + 0.3j)  # offset sideways, so that opposite arrows do not overlap
    vectors = receivers - senders - 2 * radius * directions
    if links.any():
        arrow_style: dict[str, Any] = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "width": 0.045 * radius,
            "headwidth": 6,
            "headlength": 7,
        }
        axes.quiver(tails.real, tails.imag, vectors.real, vectors.imag, color=COLORS[0], **arrow_style)
    axes.scatter(positions.real, positions.imag, s=(65 * radius) ** 2, c=np.where(alive, "#333333", "#bbbbbb"))
    text_style: dict[str, Any] = {"color": "white", "ha": "center", "va": "center_baseline", "size": 40 * radius}
    for agent, position in enumerate(positions):
        axes.text(position.real, position.imag, str(agent), **text_style)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    axes.axis("off")


def draw_projections(projections: dict[str, list[Row]], path_stem: Path) -> None:
    """Draw a panel per projection, with a point for each agent and step, colored by task."""
    tasks = list(dict.fromkeys(row["task"] for rows in projections.values() for row in rows))
    colors = {task: line_style.color for task, line_style in assign_line_styles(tasks).items()}
    width = PAGE_WIDTH if len(projections) > 1 else 4.5
    with _create_and_save_figure(path_stem, width, 0.7 + 3 * math.ceil(len(projections) / 2)) as figure:
        panels = _add_panels(figure, len(projections), max_columns=2)
        for axes, (title, rows) in zip(panels, projections.items(), strict=True):
            # A random drawing order keeps one task from hiding the others.
            points = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
            x = [point["x"] for point in points]
            y = [point["y"] for point in points]
            axes.scatter(x, y, s=5, c=[colors[point["task"]] for point in points], alpha=0.7, linewidths=0)
            axes.set(title=title, xticks=[], yticks=[])
        figure.suptitle("UMAP of messages or latents, fitted separately to each network")
        _add_legend(figure, {task: {"color": color, "marker": "o", "linestyle": ""} for task, color in colors.items()})


@contextmanager
def _create_and_save_figure(path_stem: Path, width: float, height: float) -> Iterator[Figure]:
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        save_png_and_pdf(figure, path_stem)


def _add_panels(figure: Figure | SubFigure, panel_count: int, max_columns: int) -> list[Axes]:
    column_count = min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def _draw_error_bars(axes: Axes, x: Any, rows: list[Row], markersize: float = 3, **line_options: Any) -> None:
    value, low, high = np.array([get_score_interval(row) for row in rows]).reshape(-1, 3).T
    axes.errorbar(x, value, np.abs([value - low, high - value]), linewidth=0.9, markersize=markersize, **line_options)
    axes.grid(visible=True, axis="y")


def _label_score_axes(axes: Axes, task: str, row: Row) -> None:
    axes.set_title(task, loc="left")
    axes.set_ylabel(format_score_label(row))
    if get_score_key(row) == "win_rate":
        axes.set_ylim(-0.04, 1.04)


def _add_legend(figure: Figure, line_options_by_label: dict[str, Any]) -> None:
    labels = list(line_options_by_label)
    handles = [Line2D([], [], **line_options) for line_options in line_options_by_label.values()]
    entry_width = 0.55 + CHARACTER_WIDTH * max(map(len, labels))
    figure.legend(handles, labels, loc="outside lower center", ncols=max(1, int(figure.get_figwidth() / entry_width)))


def _group_rows(rows: list[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _format_task_label(row: Row) -> str:
    return f"{row['task']} on {row['backend']}"  # different backends never share a panel
