"""Naming the input files of runs by content, so that different inputs never share a name and no path is shown."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from commarl.errors import UserError
from commarl.storage.identity import compute_scenario_digest
from commarl.studies.report.inputs.runs import Run

DIGEST_LENGTH = 6


def name_inputs_by_content(runs: Sequence[Run]) -> None:
    """Replace paths by short names. Where one name stands for several contents, each gets a digest as its suffix."""
    task_digests = {run: _read_task_digests(run) for run in runs}
    task_names = _disambiguate_names([item for digests in task_digests.values() for item in digests.items()])
    settings = {run: _read_path_settings(run) for run in runs}
    setting_names = _disambiguate_names([item for items in settings.values() for item in items.values()])
    for run in runs:
        new_names = {task: task_names[task, digest] for task, digest in task_digests[run].items()}
        for target in (run, *run.sub_runs):
            target.tasks = [new_names.get(task, task) for task in target.tasks]
            target.evaluations = {new_names.get(task, task): rows for task, rows in target.evaluations.items()}
            target.step_shares = {new_names.get(task, task): share for task, share in target.step_shares.items()}
            target.bits_per_sender = {new_names.get(task, task): bits for task, bits in target.bits_per_sender.items()}
            target.bits_per_step = {new_names.get(task, task): bits for task, bits in target.bits_per_step.items()}
            target.config |= {key: setting_names[named_digest] for key, named_digest in settings[run].items()}


def _disambiguate_names(named_digests: list[tuple[str, str]]) -> dict[tuple[str, str], str]:
    """Return a unique name for each (name, digest) pair. An empty digest is unknown, and gets no suffix."""
    digests = defaultdict(set)
    for name, digest in named_digests:
        digests[name].add(digest)
    return {
        (name, digest): f"{name}#{digest[:DIGEST_LENGTH]}" if digest and len(digests[name]) > 1 else name
        for name, digest in named_digests
    }


def _read_task_digests(run: Run) -> dict[str, str]:
    digests = {}
    for scenario_path in run.summary.get("scenarios", {}).values():
        try:
            digests[PurePath(scenario_path).stem] = compute_scenario_digest(run.path / scenario_path)
        except UserError:  # the run was copied without its scenarios
            digests[PurePath(scenario_path).stem] = ""
    for name, entry in run.summary.get("code", {}).items():
        if name != run.config.get("agent"):  # an environment, which is one task or serves them all
            class_name = name.rpartition(":")[2]
            digests |= dict.fromkeys(
                [class_name] if class_name in run.evaluations else run.evaluations, entry["digest"]
            )
    return digests


def _read_path_settings(run: Run) -> dict[str, tuple[str, str]]:
    """Return a short name and a digest for each setting that names a file."""
    agent = str(run.config.get("agent"))
    digests = {
        "agent": run.summary.get("code", {}).get(agent, {}).get("digest", ""),
        "dataset_path": run.summary.get("data", {}).get("dataset_path", ""),
        "collect.config": "",
    }
    return {key: (PurePath(str(run.config[key])).name, digests[key]) for key in digests if run.config.get(key)}
