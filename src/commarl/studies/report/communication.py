"""Each communicating method against its muted and shared-view controls, over seeds."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from commarl.studies.communication_gain import CommunicationGain
from commarl.studies.report.artifacts import ReportArtifact, Table, format_seed_counts
from commarl.studies.report.inputs.controls import NO_CONTROL, ControlIndex, get_control_settings, supports_shared_view
from commarl.studies.report.inputs.labels import format_settings
from commarl.studies.report.inputs.runs import Run
from commarl.studies.report.inputs.suites import Method, Suite
from commarl.studies.statistics import SampleMean, compute_sample_mean

TABLE_HEADER = [
    "method",
    "task",
    "seeds",
    "helps",
    "gain over muted",
    "shared view's gain",
    "fraction recovered",
    "bits per sender",
    "bits on all links",
]


def build_communication_artifacts(suite: Suite, control_index: ControlIndex) -> list[ReportArtifact]:
    """`control_index` holds the finished training runs."""
    gains = [gain for method in suite.methods for gain in _compare_with_controls(suite, method, control_index)]
    if not gains:
        return []
    rows = [
        [
            gain.method,
            gain.task,
            format_seed_counts(gain.list_seed_counts()),
            gain.verdict,
            gain.gain,
            gain.shared_view_gain,
            gain.recovered_fraction,
            *(None if bits is None else f"{bits:,.0f}" for bits in (gain.bits_per_sender, gain.bits_per_step)),
        ]
        for gain in gains
    ]
    caption = (
        f"Final {suite.metric_name} against controls that were trained with otherwise equal settings. "
        "Bits are per step. Brackets are 95% intervals over seeds."
    )
    artifact = ReportArtifact(
        name="communication",
        title="Does communication help?",
        caption=caption,
        records=[gain.to_record() for gain in gains],
        table=Table(TABLE_HEADER, rows),
        findings=[gain.format_line(format_settings(suite.observability)) for gain in gains],
    )
    return [artifact]


def _compare_with_controls(suite: Suite, method: Method, control_index: ControlIndex) -> Iterator[CommunicationGain]:
    """Yield one comparison per task, including the tasks that the method was only evaluated on."""
    method_runs = [
        run for run in method.runs if run.finished and get_control_settings(control_index.settings[run]) == NO_CONTROL
    ]
    for task in dict.fromkeys([*suite.tasks, *(task for run in method_runs for task in run.evaluations)]):
        runs = [run for run in method_runs if task in run.evaluations]
        if (score := _compute_final_mean(suite, runs, task)) is None:
            continue
        controls = control_index.find_controls(runs[0])
        yield CommunicationGain(
            method=method.label,
            task=task,
            backend=method.backend,
            metric="win_rate" if suite.is_rate else "return",
            score=score,
            muted=_compute_final_mean(suite, controls.muted, task),
            shared_view=_compute_final_mean(suite, controls.shared_view, task),
            bits_per_sender=_average_recorded([run.bits_per_sender.get(task) for run in runs]),
            bits_per_step=_average_recorded([run.bits_per_step.get(task) for run in runs]),
            supports_shared_view=supports_shared_view(runs[0]),
            is_shared_view_muted=controls.is_shared_view_muted,
        )


def _compute_final_mean(suite: Suite, runs: Sequence[Run], task: str) -> SampleMean | None:
    scores = suite.get_final_scores(runs, [task])
    return compute_sample_mean(scores) if scores else None


def _average_recorded(values: Sequence[float | None]) -> float | None:
    recorded_values = [value for value in values if value is not None]
    return fmean(recorded_values) if recorded_values else None
