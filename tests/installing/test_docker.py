"""The arguments that the scripts in docker/ pass to Docker, recorded by a fake client."""

import csv
import os
import subprocess
from pathlib import Path

import pytest
from support import ROOT

FAKE_DOCKER = """#!/bin/sh
case $1 in
  image) exit "${MISSING:-0}" ;;
  info) printf '%s\\n' "$ENGINE_INFO" ;;
  *) printf '%s\\n' "$@" ;;
esac
"""


@pytest.fixture
def run_script(tmp_path):
    client = tmp_path / "bin" / "docker"
    client.parent.mkdir()
    client.write_text(FAKE_DOCKER)
    client.chmod(0o755)

    def run(name, *arguments, **variables):
        env = {"PATH": f"{client.parent}:{os.environ['PATH']}", "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        result = subprocess.run(
            [ROOT / "docker" / name, *arguments], env=env | variables, capture_output=True, text=True
        )
        return result.stdout.splitlines() if result.returncode == 0 else result.stderr

    return run


def get_option_values(arguments, option):
    return [arguments[index + 1] for index, argument in enumerate(arguments) if argument == option]


def get_mounts(arguments):
    fields = [
        dict(field.split("=", 1) for field in line) for line in csv.reader(get_option_values(arguments, "--mount"))
    ]
    return {mount["target"]: mount["source"] for mount in fields}


def test_container_runs_as_the_user_and_receives_its_arguments_unchanged(run_script, tmp_path):
    arguments = run_script("run.sh", "--config=mcs", "with", "label=a b;$x")
    assert arguments[-4:] == ["commarl:small", "--config=mcs", "with", "label=a b;$x"]
    assert get_option_values(arguments, "--user") == [f"{os.getuid()}:{os.getgid()}"] and get_option_values(
        arguments, "--shm-size"
    ) == ["8g"]
    assert get_mounts(arguments)[f"{tmp_path}/results"] == f"{tmp_path}/results" and Path("results").is_dir()
    assert "--gpus" not in arguments and "/opt/StarCraftII" not in get_mounts(arguments)


def test_gpus_and_directories_are_configurable(run_script, tmp_path):
    (game := tmp_path / 'my "game", 4.10').mkdir()
    arguments = run_script("run.sh", "--gpus=0,2", "--game", game.name, "--results", "elsewhere", "doctor")
    assert arguments[-2:] == ["commarl:full", "doctor"] and get_option_values(arguments, "--gpus") == ['"device=0,2"']
    assert get_mounts(arguments)["/opt/StarCraftII"] == str(game)
    assert get_mounts(arguments)[f"{tmp_path}/results"] == f"{tmp_path}/elsewhere"
    assert get_option_values(run_script("run.sh", "doctor", CUDA_VISIBLE_DEVICES="3"), "--gpus") == ['"device=3"']


@pytest.mark.parametrize(
    ("engine_info", "expects_user_option"),
    [
        ('{"Name":"rootless","SecurityOptions":["name=seccomp,profile=builtin","name=cgroupns"]}', True),
        ('{"SecurityOptions":["name=seccomp,profile=builtin","name=rootless"]}', False),
        ('{\n  "host": {\n    "security": {\n      "rootless": false\n    }\n  }\n}', True),
        ('{\n  "host": {\n    "security": {\n      "rootless": true\n    }\n  }\n}', False),
        ('{"host":{"security":{"rootless":true}}}', False),
    ],
)
def test_user_option_is_omitted_for_rootless_engines(run_script, engine_info, expects_user_option):
    arguments = run_script("run.sh", "doctor", ENGINE_INFO=engine_info)

    assert arguments[-2:] == ["commarl:small", "doctor"]
    assert ("--user" in arguments) == expects_user_option


def test_wandb_variables_are_forwarded_by_name_except_host_paths(run_script):
    variables = {"WANDB_API_KEY": "fake-key", "WANDB_BASE_URL": "http://wandb.invalid", "WANDB_ENTITY": "fake-entity"}

    arguments = run_script("run.sh", "doctor", WANDB_CACHE_DIR="/scratch/cache", **variables)

    assert get_option_values(arguments, "--env") == list(variables)
    assert not any(value in " ".join(arguments) for value in variables.values())
    assert "--env" not in run_script("run.sh", "doctor")


def test_a_missing_image_or_game_is_an_error(run_script):
    assert "build.sh full" in run_script("run.sh", "--full", "doctor", MISSING="1")
    assert "no directory nowhere" in run_script("run.sh", "--game", "nowhere", "doctor")


def test_build_passes_its_target_and_tag(run_script):
    arguments = run_script("build.sh", "full", "--no-cache")
    assert (get_option_values(arguments, "--target"), get_option_values(arguments, "--tag")) == (
        ["full"],
        ["commarl:full"],
    )
    assert arguments[-2:] == ["--no-cache", str(ROOT)]
    assert "usage" in run_script("build.sh", "large")
