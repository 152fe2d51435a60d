"""Comparing each policy with its controls: trained ones among the runs, or else itself under other settings."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from commarl.configuration.config import Config, load_run_config
from commarl.errors import UserError
from commarl.settings.layers import flatten_dict
from commarl.studies.communication_gain import MUTE_KEY, SHARED_VIEW_KEY, CommunicationGain
from commarl.studies.messages.impairments import (
    UNCHANGED,
    ChannelCondition,
    Row,
    evaluate_condition,
    get_score_interval,
    get_score_key,
)
from commarl.studies.report.inputs.content_names import name_inputs_by_content
from commarl.studies.report.inputs.controls import (
    CONTROL_KEYS,
    NO_CONTROL,
    ControlIndex,
    get_control_settings,
    select_one_run_per_seed,
    supports_shared_view,
)
from commarl.studies.report.inputs.differences import RunIndex, find_differing_keys, get_comparable_settings
from commarl.studies.report.inputs.runs import Run, read_run_settings
from commarl.studies.statistics import SampleMean, compute_sample_mean
from commarl.tracking.callback import Callback


class EvaluatedPolicy(NamedTuple):
    directory: Path
    label: str
    overrides: Sequence[str]  # that `config` was loaded with
    config: Config
    rows: list[Row]  # one per task and channel condition
    bits_per_sender: dict[str, int]  # by task

    def get_rows(self, impairment: str) -> dict[str, Row]:
        """Return the rows of one condition, by task."""
        return {row["task"]: row for row in self.rows if row["fault"] == impairment}


RowsByTask = dict[str, Row]


def compare_with_controls(policies: list[EvaluatedPolicy], callback: Callback) -> list[CommunicationGain]:
    """Return one comparison per method and task. Policies that differ only in their seed are one method."""
    policy_by_run = _read_training_runs(policies, callback)
    name_inputs_by_content(list(policy_by_run))
    control_index = ControlIndex({run: get_comparable_settings(run, RunIndex([])) for run in policy_by_run})
    runs_by_method: dict[Hashable, list[Run]] = defaultdict(list)
    for run in policy_by_run:
        if get_control_settings(run.config) == NO_CONTROL:
            runs_by_method[run.name, control_index.get_experiment_key(run)].append(run)
    _report_unpaired_controls(policy_by_run, control_index, callback)
    method_names = [runs[0].name for runs in runs_by_method.values()]

    def get_unchanged_rows(runs: list[Run]) -> list[RowsByTask]:
        return [policy_by_run[run].get_rows(UNCHANGED) for run in runs]

    gains: list[CommunicationGain] = []
    for runs in runs_by_method.values():
        seed_policies = [policy_by_run[run] for run in select_one_run_per_seed(runs)]
        label = runs[0].name
        if method_names.count(label) > 1:
            label = " + ".join(policy.label for policy in seed_policies)
        controls = control_index.find_controls(runs[0])
        has_shared_view = supports_shared_view(runs[0])
        if controls.muted or controls.shared_view:
            control_rows = get_unchanged_rows(controls.muted), get_unchanged_rows(controls.shared_view)
            task_gains = _compare_tasks(label, seed_policies, *control_rows, has_shared_view)
            gains += [replace(gain, is_shared_view_muted=controls.is_shared_view_muted) for gain in task_gains]
        else:
            muted_rows = [policy.get_rows("mute") for policy in seed_policies]
            shared_view_rows = _evaluate_shared_view(seed_policies, callback) if has_shared_view else []
            task_gains = _compare_tasks(label, seed_policies, muted_rows, shared_view_rows, bool(shared_view_rows))
            gains += [replace(gain, controls="evaluation only") for gain in task_gains]
    return gains


def _read_training_runs(policies: list[EvaluatedPolicy], callback: Callback) -> dict[Run, EvaluatedPolicy]:
    """Exclude a policy whose overrides make it a different control from the one that it was trained as."""
    policy_by_run = {}
    for policy in policies:
        run = read_run_settings(policy.directory)
        if get_control_settings(run.config) != get_control_settings(flatten_dict(policy.config.to_dict())):
            callback.on_message(
                f"skipped: comparing {policy.label} with controls, "
                f"because an override changes its {MUTE_KEY} or {SHARED_VIEW_KEY}"
            )
            continue
        if not run.finished:
            callback.on_message(f"warning: {policy.label} is compared at step {policy.config.first_step:,}, unfinished")
        policy_by_run[run] = policy
    return policy_by_run


def _report_unpaired_controls(
    policy_by_run: dict[Run, EvaluatedPolicy], control_index: ControlIndex, callback: Callback
) -> None:
    """Name the settings that separate a control from the most similar run that is not a control."""
    settings = {
        run: {"backend": run.backend, "tasks": frozenset(run.tasks), **control_index.settings[run]}
        for run in policy_by_run
    }
    method_runs = [run for run in policy_by_run if get_control_settings(run.config) == NO_CONTROL]
    for run, policy in policy_by_run.items():
        differences = [
            [key for key in find_differing_keys([settings[run], settings[other]]) if key not in CONTROL_KEYS]
            for other in method_runs
        ]
        if differences and all(differences):
            fewest_keys = min(differences, key=len)
            names = ", ".join(fewest_keys)
            callback.on_message(f"warning: {policy.label} is no run's control, because it also differs in {names}")


def _evaluate_shared_view(policies: list[EvaluatedPolicy], callback: Callback) -> list[RowsByTask]:
    """Evaluate each policy muted and with the shared view. Return no rows if the environment refuses that setting."""
    results = []
    for policy in policies:
        try:
            config = load_run_config(policy.directory, [*policy.overrides, f"{SHARED_VIEW_KEY}=True"])
        except UserError as error:
            callback.on_message(f"skipped: the shared view of {policy.label}: {error}")
            return []
        results.append({row["task"]: row for row in evaluate_condition(config, ChannelCondition("mute"))})
    return results


def _compare_tasks(
    label: str,
    policies: list[EvaluatedPolicy],
    muted_rows: list[RowsByTask],
    shared_view_rows: list[RowsByTask],
    has_shared_view: bool,
) -> Iterator[CommunicationGain]:
    """The intervals are over seeds if the method and each of its controls have several, otherwise over episodes."""
    method_rows = [policy.get_rows(UNCHANGED) for policy in policies]
    for task in dict.fromkeys(task for rows in method_rows for task in rows):
        samples = [
            [rows[task] for rows in seed_rows if task in rows]
            for seed_rows in (method_rows, muted_rows, shared_view_rows)
        ]
        is_over_seeds = all(len(rows) != 1 for rows in samples)
        score, muted, shared_view = (compute_mean_score(rows, is_over_seeds) if rows else None for rows in samples)
        assert score is not None
        task_rows = samples[0]
        yield CommunicationGain(
            method=label,
            task=task,
            backend=task_rows[0]["backend"],
            metric="win_rate" if get_score_key(task_rows[0]) == "win_rate" else "return",
            score=score,
            muted=muted,
            shared_view=shared_view,
            bits_per_sender=next(policy.bits_per_sender[task] for policy in policies if task in policy.bits_per_sender),
            bits_per_step=fmean(row["bits_per_step"] for row in task_rows),
            supports_shared_view=has_shared_view,
            interval_over="seeds" if is_over_seeds else "episodes",
        )


def compute_mean_score(rows: list[Row], is_over_seeds: bool) -> SampleMean:
    """Return the mean of the policies' scores. Over episodes, a policy's margin is the wider side of its interval."""
    scores = [get_score_interval(row) for row in rows]
    mean = compute_sample_mean([score.value for score in scores])
    if is_over_seeds:
        return mean
    margin = math.hypot(*(max(score.value - score.low, score.high - score.value) for score in scores)) / len(scores)
    return mean._replace(margin=margin)
