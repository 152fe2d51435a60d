"""Analyzing the messages of trained runs, and writing the tables and figures."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from commarl.configuration.config import Config, load_run_config
from commarl.errors import UserError
from commarl.experiment.agent_groups import AgentGroups
from commarl.modules.agents.talker import Talker
from commarl.storage.pretrained import resolve_run_path
from commarl.studies.defaults import EVALUATION_EPISODE_COUNT
from commarl.studies.messages import figures
from commarl.studies.messages.contents import analyze_contents
from commarl.studies.messages.controls import EvaluatedPolicy, compare_with_controls
from commarl.studies.messages.impairments import (
    ChannelCondition,
    Row,
    evaluate_condition,
    get_score_interval,
    list_conditions,
)
from commarl.studies.messages.traces import EpisodeTrace, project_embeddings, record_traces, sample_embeddings
from commarl.tracking.callback import Callback
from commarl.utils.csv_files import write_csv
from commarl.utils.optional_dependencies import format_install_command

MAX_FILE_STEM_LENGTH = 120


@dataclass(frozen=True)
class TracedRun:
    """A trained run, with a few recorded episodes on each task."""

    directory: Path
    overrides: Sequence[str]  # that `config` was loaded with
    config: Config
    metadata: Row  # the leading columns of its CSV rows
    traces: dict[str, list[EpisodeTrace]]  # by task
    has_positions: bool
    bits_per_sender: dict[str, int]  # by task

    @property
    def has_links(self) -> bool:
        return self._first_trace.links is not None

    @property
    def has_embeddings(self) -> bool:
        return self._first_trace.embedding is not None

    @property
    def title(self) -> str:
        return f"{self.metadata['team']} on {self.metadata['backend']}"

    @property
    def _first_trace(self) -> EpisodeTrace:
        return next(iter(self.traces.values()))[0]


def analyze_messages(
    run_paths: Sequence[Path],
    overrides: Sequence[str],
    levels: Mapping[str, Sequence[Any]],
    output_directory: Path,
    callback: Callback,
) -> None:
    """`overrides` apply to every run, and `levels` lists the values to evaluate for each numeric impairment."""
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} exists and is not an empty directory. Remove it, or choose another --out.")
    conditions = list_conditions(levels)
    runs = _trace_runs(run_paths, overrides, callback)
    runs_with_links = [run for run in runs if run.has_links]
    runs_with_embeddings = [run for run in runs if run.has_embeddings]
    if skipped_runs := [run for run in runs if not run.has_links and not run.has_embeddings]:
        names = ", ".join(f"{run.metadata['run']} ({run.config.run.name})" for run in skipped_runs)
        reason = f"neither messages nor latents to analyze in {names}."
        if len(skipped_runs) == len(runs):
            raise UserError(f"there are {reason} Pass a run of a method such as mcs, tactic, maic or dt2gs.")
        callback.on_message(f"skipped: {reason}")
    if runs_with_embeddings and not find_spec("umap"):
        install_command = format_install_command("umap")
        reason = f"the UMAP figure needs umap-learn. In commarl's source directory, run: {install_command}"
        if not runs_with_links:
            raise UserError(reason)
        callback.on_message(f"skipped: {reason}")
        runs_with_embeddings = []

    output_directory.mkdir(parents=True, exist_ok=True)
    if runs_with_links:
        _write_link_graphs(runs_with_links, output_directory)
        rows_by_run = [_evaluate_conditions(run, conditions, callback) for run in runs_with_links]
        rows = [row for run_rows in rows_by_run for row in run_rows]
        write_csv(output_directory / "faults.csv", rows)
        figures.draw_impairment_scores(rows, output_directory / "faults")
        figures.draw_bandwidth_scores(rows, output_directory / "bits")
        _write_contents(runs_with_links, output_directory, callback)
        _write_communication_gains(runs_with_links, rows_by_run, output_directory, callback)
    if runs_with_embeddings:
        callback.on_message("fitting UMAP")
        _write_projections(runs_with_embeddings, output_directory)
    filenames = sorted(path.name for path in output_directory.iterdir() if path.suffix != ".pdf")
    callback.on_message(f"wrote {output_directory}: {', '.join(filenames)}")


def _trace_runs(run_paths: Sequence[Path], overrides: Sequence[str], callback: Callback) -> list[TracedRun]:
    directories = list(dict.fromkeys(resolve_run_path(path).resolve() for path in run_paths))
    shared_overrides = ["evaluate=True", f"test_nepisode={EVALUATION_EPISODE_COUNT}", *overrides]
    run_overrides = {path: [f"checkpoint_path={path}", *shared_overrides] for path in directories}
    configs = [load_run_config(path, run_overrides[path]) for path in directories]
    return [
        _trace_run(directory, run_overrides[directory], config, label, callback)
        for directory, config, label in zip(directories, configs, _create_labels(configs), strict=True)
    ]


def _create_labels(configs: list[Config]) -> list[str]:
    """Return each run's name, followed by its seed and then its position where the label would be ambiguous."""
    labels = [config.run.name for config in configs]
    labels = _append_to_duplicates(labels, [f"seed {config.run.seed}" for config in configs])
    return _append_to_duplicates(labels, [f"run {index + 1}" for index in range(len(configs))])


def _append_to_duplicates(labels: list[str], suffixes: list[str]) -> list[str]:
    counts = Counter(labels)
    return [
        f"{label}, {suffix}" if counts[label] > 1 else label for label, suffix in zip(labels, suffixes, strict=True)
    ]


def _trace_run(
    run_directory: Path, overrides: Sequence[str], config: Config, label: str, callback: Callback
) -> TracedRun:
    agent_groups = AgentGroups(config, callback)
    group_tasks = [(group, task) for group in agent_groups.groups for task in (*group.tasks, *group.unseen_tasks)]
    metadata = {
        "team": label,
        "run": str(run_directory),
        "t_env": config.first_step,
        "backend": config.env.get_backend_label(),
    }
    traces = {task.name: record_traces(agent_groups, group, task) for group, task in group_tasks}
    has_positions = all(task.spec.entities.position_scale is not None for _, task in group_tasks)
    bits_per_sender = agent_groups.measure_message_bits()
    return TracedRun(run_directory, overrides, config, metadata, traces, has_positions, bits_per_sender)


def _evaluate_conditions(run: TracedRun, conditions: list[ChannelCondition], callback: Callback) -> list[Row]:
    """Return one CSV row per condition and task, and show the scores as a table."""
    if not run.has_positions:
        callback.on_message(f"skipped: range, because the agents of {run.title} have no positions")
        conditions = [condition for condition in conditions if condition.impairment != "range"]
    rows = []
    table_rows = []
    for index, condition in enumerate(conditions):
        callback.on_progress(index, len(conditions), "conditions", 0, {})
        task_rows = [run.metadata | row for row in evaluate_condition(run.config, condition)]
        label = condition.impairment if condition.level is None else f"{condition.impairment}={condition.level:g}"
        scores = map(get_score_interval, task_rows)
        table_rows.append([label, *(f"{score.value:.2f} [{score.low:.2f}, {score.high:.2f}]" for score in scores)])
        rows += task_rows
    callback.on_progress_end()
    title = f"{run.title}: {figures.format_score_label(rows[0])} [95% interval] in {rows[0]['episodes']} episodes"
    callback.on_table(title, ["channel", *run.traces], table_rows)
    return rows


def _write_contents(runs: list[TracedRun], output_directory: Path, callback: Callback) -> None:
    """Write each run's raw messages, its positive listening and its probes."""
    listening_rows = []
    probe_rows = []
    for run_number, run in enumerate(runs, 1):
        if not issubclass(run.config.agent_class, Talker):
            continue
        agent_groups = AgentGroups(run.config, Callback())
        for group in agent_groups.groups:
            for task in (*group.tasks, *group.unseen_tasks):
                path = output_directory / f"messages-{_format_file_stem(run_number, run, task.name)}.npz"
                results = analyze_contents(agent_groups, group, task, path)
                metadata = run.metadata | {"task": task.name}
                listening_rows += [metadata | row for row in results.listening_rows]
                probe_rows += [metadata | row for row in results.probe_rows]
                callback.on_message(f"{run.title}, {task.name}")
                callback.on_message(f"  positive listening: {results.format_listening()}")
                callback.on_message(f"  linear probes: {results.format_probes()}")
    for filename, rows in {"listening.csv": listening_rows, "probes.csv": probe_rows}.items():
        if rows:
            write_csv(output_directory / filename, rows)


def _write_communication_gains(
    runs: list[TracedRun], rows_by_run: list[list[Row]], output_directory: Path, callback: Callback
) -> None:
    policies = [
        EvaluatedPolicy(run.directory, run.metadata["team"], run.overrides, run.config, rows, run.bits_per_sender)
        for run, rows in zip(runs, rows_by_run, strict=True)
        if run.bits_per_sender
    ]
    if gains := compare_with_controls(policies, callback):
        write_csv(output_directory / "communication.csv", [gain.to_record() for gain in gains])
        callback.on_message("\n" + "\n".join(gain.format_line() for gain in gains) + "\n")


def _format_file_stem(run_number: int, run: TracedRun, task: str) -> str:
    name = re.sub(r"[^\w-]", "_", f"{run.config.run.name}-{task}", flags=re.ASCII)[:MAX_FILE_STEM_LENGTH]
    return f"{run_number}-{name}"


def _write_link_graphs(runs: list[TracedRun], output_directory: Path) -> None:
    rows = []
    for run_number, run in enumerate(runs, 1):
        for task, traces in run.traces.items():
            trace = traces[0]
            assert trace.links is not None
            rows += [
                run.metadata | {"task": task, "step": step, "sender": sender, "receiver": receiver}
                for step, receiver, sender in np.argwhere(trace.links).tolist()
            ]
            path_stem = output_directory / f"graph-{_format_file_stem(run_number, run, task)}"
            figures.draw_link_graph(trace.links, trace.alive, f"{run.title}, {task}", path_stem)
    write_csv(output_directory / "links.csv", rows)


def _write_projections(runs: list[TracedRun], output_directory: Path) -> None:
    """Fit one projection per network, because separately trained networks have unrelated embedding spaces."""
    projections: dict[str, list[Row]] = {}
    for run in runs:
        if run.config.agent_class.MULTI_TASK or len(run.traces) == 1:
            projections[run.title] = _project_tasks(run, list(run.traces))
        else:
            projections |= {f"{run.title}, {task}": _project_tasks(run, [task]) for task in run.traces}
    csv_rows = [row | {"projection": title} for title, rows in projections.items() for row in rows]
    write_csv(output_directory / "umap.csv", csv_rows)
    figures.draw_projections(projections, output_directory / "umap")


def _project_tasks(run: TracedRun, tasks: list[str]) -> list[Row]:
    rows = []
    task_embeddings = []
    for task in tasks:
        indices, embeddings = sample_embeddings(run.traces[task])
        task_embeddings.append(embeddings)
        rows += [
            run.metadata | {"task": task, "episode": episode, "step": step, "agent": agent}
            for episode, step, agent in indices.tolist()
        ]
    coordinates = project_embeddings(np.concatenate(task_embeddings)).tolist()
    return [row | {"x": x, "y": y} for row, (x, y) in zip(rows, coordinates, strict=True)]
