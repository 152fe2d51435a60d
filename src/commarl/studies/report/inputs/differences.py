"""Finding the settings that distinguish runs, and the run whose checkpoint another run loaded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from commarl.studies.report.inputs.labels import shorten_key
from commarl.studies.report.inputs.runs import Run, read_start_time
from commarl.studies.report.inputs.setting_roles import get_neutral_names

FlatSettings = Mapping[str, Any]  # with dotted keys
RUN_PATH_DEPTH = 3  # NAME/TASKS-BACKEND/ID
PRETRAINING_KEY_PREFIXES = ("pretrain.", "collect.", "dataset_path")


class RunIndex:
    """Finds the run whose checkpoint another run loaded, even after the results directory was moved."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs_by_id: dict[str | None, list[Run]] = defaultdict(list)
        self.runs_by_relative_path: dict[str, list[Run]] = defaultdict(list)
        for run in runs:
            if run.kind in ("training", "pretraining"):
                self.runs_by_id[run.summary.get("id")].append(run)
                self.runs_by_relative_path[get_relative_run_path(str(run.path.resolve()))].append(run)

    def find_source(self, evaluation: Run) -> Run | None:
        """Return the evaluated run: by id, or by path for the first release and the forks, which recorded no id."""
        if evaluation.source_run_id:
            return _get_only_original(self.runs_by_id[evaluation.source_run_id])
        return self.find_by_path(evaluation.checkpoint, evaluation)

    def find_by_path(self, recorded_path: str, referrer: Run) -> Run | None:
        """Return the run that `recorded_path` pointed into when the run `referrer` recorded it."""
        candidates = self.runs_by_relative_path.get(get_relative_run_path(recorded_path), [])
        candidates = [run for run in candidates if _may_precede(run.path, referrer.path)]
        run_directory = _get_run_directory(recorded_path)
        config_path = run_directory / "config.json"
        if run_directory.is_absolute() and config_path.is_file() and _may_precede(run_directory, referrer.path):
            # The recorded run still exists, so only it and its copies match.
            matches = [run for run in candidates if (run.path / "config.json").read_bytes() == config_path.read_bytes()]
        else:
            # Run numbers restart in each results directory, so an equal relative path is not sufficient.
            matches = [run for run in candidates if _get_results_root(run) == _get_results_root(referrer)]
            if not matches:
                matches = [run for run in candidates if run.seed == referrer.seed]
        return _get_only_original(matches)


def _get_only_original(runs: list[Run]) -> Run | None:
    originals = {run.duplicate_of or run for run in runs}
    return originals.pop() if len(originals) == 1 else None


def _may_precede(first_directory: Path, second_directory: Path) -> bool:
    """Return False only if both run directories record a start time, and the first is later."""
    first_time = read_start_time(first_directory)
    second_time = read_start_time(second_directory)
    return first_time is None or second_time is None or first_time <= second_time


def _get_results_root(run: Run) -> tuple[str, ...]:
    return run.path.resolve().parts[:-RUN_PATH_DEPTH]


def _get_run_directory(recorded_path: str) -> Path:
    """Strip a trailing models or models/STEP from a checkpoint path."""
    path = Path(recorded_path.replace("\\", "/"))
    for directory in (path, path.parent):
        if directory.name == "models":
            return directory.parent
    return path


def get_relative_run_path(recorded_path: str) -> str:
    """Return NAME/TASKS-BACKEND/ID, which does not change when the results directory is moved."""
    return "/".join(_get_run_directory(recorded_path).parts[-RUN_PATH_DEPTH:])


def get_relevant_settings(run: Run) -> dict[str, Any]:
    neutral_names = get_neutral_names(run.env)
    return {key: value for key, value in run.config.items() if key not in neutral_names}


def get_comparable_settings(run: Run, run_index: RunIndex, ignored_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Return the settings that can affect the run's results. A path is replaced by a description of its content."""
    settings = get_relevant_settings(run)
    if pretrained_path := settings.get("pretrained_path"):
        if pretraining_run := run_index.find_by_path(str(pretrained_path), run):
            settings["pretrained_path"] = "given"
            for key, value in pretraining_run.config.items():
                if key.startswith(PRETRAINING_KEY_PREFIXES):
                    settings[key] = value
        else:
            settings["pretrained_path"] = get_relative_run_path(str(pretrained_path))
    if run.kind == "training":
        settings["from"] = "scratch"
        if run.checkpoint:
            name_and_tasks, _, _run_number = get_relative_run_path(run.checkpoint).rpartition("/")
            settings["from"] = name_and_tasks or "checkpoint"
    return {
        key: value
        for key, value in settings.items()
        if key not in ignored_keys and shorten_key(key) not in ignored_keys
    }


def find_differing_keys(all_settings: Sequence[FlatSettings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({settings.get(key) for settings in all_settings}) > 1]


def find_distinguishing_keys(keys: Sequence[str], variants: Sequence[FlatSettings]) -> list[str]:
    """Return a minimal subset of `keys` that still distinguishes all `variants`, preferring earlier keys."""

    def count_distinct_variants(subset: Sequence[str]) -> int:
        return len({tuple(variant.get(key) for key in subset) for variant in variants})

    required_keys = list(keys)
    for key in reversed(keys):
        remaining_keys = [other for other in required_keys if other != key]
        if count_distinct_variants(remaining_keys) == count_distinct_variants(keys):
            required_keys = remaining_keys
    return required_keys
