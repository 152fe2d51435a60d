"""The figures that a run writes to its directory. Matplotlib is slow to import, so each function imports it."""

from commarl.storage.run_directory import RunDirectory
from commarl.storage.summary import Summary
from commarl.tracking.charts import HeatMapCell, draw_heat_map, save_figure

LEARNING_CURVE = "learning_curve.png"
SIGHT_HEAT_MAP = "sight_ratios.png"
DPI = 130
PANEL_LABELS = {"test_battle_won_mean": "test win rate", "test_return_mean": "test return"}  # by metric


def draw_learning_curve(run_directory: RunDirectory, tasks: list[str], summary: Summary) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    curves = run_directory.read_curves()
    metrics = [metric for metric in PANEL_LABELS if metric in curves]  # some environments define no win
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for task in tasks:
            curve = curves[f"{task}/{metric}"]
            axes.plot(curve["steps"], curve["values"], label=task, marker=".", linewidth=1.2)
        if len(tasks) > 1:
            axes.plot(curves[metric]["steps"], curves[metric]["values"], label="mean", color="black", linewidth=2.2)
        axes.set(xlabel="environment steps", ylabel=PANEL_LABELS[metric])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        if metric == "test_battle_won_mean":
            axes.set_ylim(-0.02, 1.02)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{summary['name']} on {summary['backend']}, seed {summary['seed']}", parse_math=False)
    save_figure(figure, run_directory.path / LEARNING_CURVE, dpi=DPI)


def draw_sight_heat_map(
    run_directory: RunDirectory,
    title: str,
    cells: list[list[HeatMapCell]],
    policy_labels: list[str],
    ratio_labels: list[str],
) -> None:
    """Draw the win rates in `cells` [policy][evaluation sight ratio]."""
    from matplotlib.figure import Figure

    width = 1.5 + 0.075 * max(map(len, policy_labels)) + 1.1 * len(ratio_labels)
    figure = Figure(figsize=(max(width, 6), 1.3 + 0.65 * len(policy_labels)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(draw_heat_map(axes, cells, policy_labels, ratio_labels))
    axes.set_xlabel("evaluation sight ratio")
    figure.suptitle(title)
    save_figure(figure, run_directory.path / SIGHT_HEAT_MAP, dpi=DPI)
