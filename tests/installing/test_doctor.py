"""`doctor`, and a start without any optional package."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import torch
from support import ROOT, get_only_run, read_json

from commarl.cli import diagnostics, main
from commarl.runtime import gpu

OPTIONAL_PACKAGES = [
    *("gfootball", "gfootball_engine", "gym", "cv2", "absl", "smac", "smacv2", "pysc2", "s2clientprotocol"),
    *("lbforaging", "mpe2", "pygame", "pytest", "hypothesis"),
    *(package for packages in diagnostics.PACKAGES_BY_EXTRA.values() for package in packages),
]


@pytest.fixture
def run_doctor(monkeypatch, tmp_path, capsys):
    """A function that returns the exit status and check results, with no GPU, game or optional package installed."""
    monkeypatch.delenv("SC2PATH", raising=False)
    monkeypatch.setattr(diagnostics.installation, "DEFAULT_GAME_DIRECTORY", str(tmp_path / "StarCraftII"))
    monkeypatch.setattr(gpu, "_query_driver", lambda: None)
    for package in ("gfootball", "smac", "smacv2", "pettingzoo"):
        monkeypatch.setitem(sys.modules, package, None)

    def run():
        exit_status = main(["doctor"])
        lines = re.findall(r"^(\S.*?) +(ok|absent|broken) +(.*)$", capsys.readouterr().out, re.MULTILINE)
        return exit_status, {
            component: diagnostics.CheckResult(component, state, detail) for component, state, detail in lines
        }

    return run


def test_absent_component_shows_its_install_command_and_is_not_an_error(run_doctor):
    exit_status, results = run_doctor()
    assert exit_status == 0 and results["simulator"].status == "ok"
    commands = {
        "GPU": "--gpus",
        "StarCraft II": "./install_sc2.sh",
        "SMAC maps": "./install_sc2.sh",
        "smacv2 client": "./install_sc2_clients.sh",
        "football": "./install_football.sh",
        "gymma extra": 'pip install -e ".[gymma]"',
    }
    for component, command in commands.items():
        assert results[component].status == "absent" and command in results[component].detail


def test_requested_but_missing_game_is_an_error(run_doctor, monkeypatch):
    monkeypatch.setenv("SC2PATH", "/no/[bold]game")
    exit_status, results = run_doctor()
    assert (
        exit_status == 1
        and results["StarCraft II"].status == "broken"
        and "/no/[bold]game" in results["StarCraft II"].detail
    )


def test_gpu_driver_with_a_cpu_only_torch_is_an_error(run_doctor, monkeypatch):
    monkeypatch.setattr(gpu, "_query_driver", lambda: "NVIDIA H100, driver 580.1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    exit_status, results = run_doctor()
    assert exit_status == 1 and "pip install --force-reinstall torch==" in results["GPU"].detail


def test_doctor_checks_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras) == {*diagnostics.PACKAGES_BY_EXTRA, "dev"}


def test_the_readmes_first_command_needs_no_optional_package():
    command = re.search(r"^\./run\.sh (--config=.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    small_overrides = ["t_max=1", "batch_size_run=8", "test_nepisode=1", "threads=1"]
    names = {override.partition("=")[0] for override in small_overrides}
    readme_arguments = [
        argument for argument in shlex.split(command, comments=True) if argument.partition("=")[0] not in names
    ]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_PACKAGES}))\n{(ROOT / 'src/main.py').read_text()}"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    arguments = [*readme_arguments, "with", *small_overrides, "env_args.backend=sim"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert read_json(get_only_run() / "summary.json")["status"] == "COMPLETED"
