"""The rows of runs.csv, which lists every run directory."""

from collections.abc import Sequence

import numpy as np

from commarl.studies.report.artifacts import Record
from commarl.studies.report.inputs.labels import format_settings
from commarl.studies.report.inputs.runs import RETURN, WIN_RATE, Run
from commarl.studies.report.inputs.suites import Method, Suite


def build_run_records(runs: Sequence[Run], suites: Sequence[Suite]) -> list[Record]:
    suite_by_run = {run: suite for suite in suites for run in suite.runs}
    method_by_run = {run: method for suite in suites for method in suite.methods for run in method.runs}
    return [_build_run_record(run, suite_by_run.get(run), method_by_run.get(run)) for run in runs]


def _build_run_record(run: Run, suite: Suite | None, method: Method | None) -> Record:
    record = {
        "path": str(run.path),
        "name": run.name,
        "kind": run.kind,
        "status": run.status,
        "backend": run.backend,
        "tasks": " ".join(run.tasks),
        "seed": run.seed,
        "t_env": run.t_env,
        "t_max": run.config.get("t_max") if run.kind == "training" else None,
        "final_win_rate": run.get_final_score(WIN_RATE),
        "final_return": run.get_final_score(RETURN),
        "wall_seconds": run.summary.get("wall_seconds", np.nan),
        "steps_per_second": run.summary.get("steps_per_second"),
        "device": run.summary.get("device"),
        "suite": suite.title if suite else None,
        "method": method.label if method else None,
        "settings": format_settings(method.variant) if method else None,
        "checkpoint": run.checkpoint,
        "problem": run.error,
    }
    if len(run.evaluations) > 1:
        record |= {f"{task}/final_win_rate": run.get_final_score(WIN_RATE, [task]) for task in run.evaluations}
    return record
