"""Exporting a trained policy as a small run directory, to share or to ship as `pretrained:NAME`."""

from pathlib import Path
from typing import Any, Literal

from commarl.configuration.config import Config, load_run_config
from commarl.configuration.run_settings import OfflineSettings, RunSettings
from commarl.errors import UserError
from commarl.settings.layers import list_config_names
from commarl.settings.roles import SettingRole, get_names_with_role
from commarl.settings.trusted_code import trust_code
from commarl.settings.yaml_file import ConfigLayer
from commarl.storage.checkpoint_writer import save_checkpoint
from commarl.storage.checkpoints import STATE
from commarl.storage.identity import list_scenario_files
from commarl.storage.inputs import plan_source_copies
from commarl.storage.pretrained import resolve_run_path
from commarl.storage.run_directory import RunDirectory, replace_paths
from commarl.utils.files import write_atomically

EXPORTED_SUMMARY_KEYS = ("kind", "name", "seed", "version")


def export_team(run: str | Path, out: str | Path, load_step: int | Literal["best"] = 0) -> Path:
    """Copy one checkpoint's weights and the run's settings to the new directory `out`, without logs or state.th."""
    source = RunDirectory.open(resolve_run_path(run))
    out = Path(out).expanduser()
    if out.exists():
        raise UserError(f"{out} already exists. Remove it, or name another directory.")
    config = load_run_config(source.path, {"checkpoint_path": source.path, "load_step": load_step, "evaluate": True})
    checkpoint = config.checkpoint
    summary = source.read_summary()
    assert checkpoint is not None
    if summary["kind"] != "training":
        raise UserError(f"{source.path} is a run of {summary['kind']}, which holds no policy.")

    portable_config, input_entries, copies = _make_portable(config)
    file_names = [
        path.relative_to(checkpoint.directory).as_posix() for path in sorted(checkpoint.directory.rglob("*.th"))
    ]
    weights = {name: checkpoint.read(name) for name in file_names if name != STATE}
    metadata = {"backend": summary["backend"], "trained_on": config.task_names}
    exported_summary = {key: summary[key] for key in EXPORTED_SUMMARY_KEYS if key in summary}
    exported_summary |= {"status": "COMPLETED", "t_env": checkpoint.step} | metadata | input_entries
    out.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(out) as temporary_path:
        target = RunDirectory(temporary_path)
        target.models.mkdir(parents=True)
        target.copy_inputs(copies)
        target.write_config(portable_config)
        target.write_summary(exported_summary)
        save_checkpoint(target.models / str(checkpoint.step), weights, metadata | {"config": portable_config})
    trust_code(ConfigLayer(RunDirectory(out).read_config(), {}))  # these are copies of code that the user has named
    return out


def _make_portable(config: Config) -> tuple[dict[str, Any], dict[str, Any], dict[str, Path]]:
    """Return the settings without local paths, the summary's entries for their inputs, and the files to copy."""
    values: dict[str, Any] = config.to_dict() | {"checkpoint_path": "", "load_step": 0, "evaluate": False}
    for model in (RunSettings, OfflineSettings):
        for name in get_names_with_role(model, SettingRole.LOCAL):
            values.pop(name, None)
    for name in get_names_with_role(type(config.env), SettingRole.LOCAL):
        del values["env_args"][name]
    if "collect" in values and values["collect"]["config"] not in list_config_names("algs"):
        del values["collect"]

    code, copies = plan_source_copies(values)
    code_paths = {name: f"{entry['file']}:{name.rpartition(':')[2]}" for name, entry in code.items() if ".py:" in name}
    scenario_paths = {
        file: f"scenarios/{config.env.get_task_name(file)}.yaml" for file in list_scenario_files(values["env_args"])
    }
    copies |= {copy: Path(file) for file, copy in scenario_paths.items()}
    input_entries = {
        "code": {code_paths.get(name, name): entry for name, entry in code.items()},
        "scenarios": {copy: copy for copy in scenario_paths.values()},
    }
    return replace_paths(values, code_paths | scenario_paths), input_entries, copies
