import re

import pytest
from support import ROOT

from commarl.cli import main
from commarl.configuration import catalog
from commarl.settings.layers import list_config_names


def run_list(capsys, *arguments):
    assert main(["list", *arguments]) == 0
    return capsys.readouterr().out


def test_list_shows_every_config_with_its_requirements_and_tasks(capsys):
    text = run_list(capsys)
    assert not [name for name in list_config_names("algs") + list_config_names("envs") if f"\n  {name} " not in text]
    assert re.search(r"mcs +PPO, multi-task +messages ", text)
    assert re.search(r"qmix +Q-learning +- ", text)
    assert re.search(r"series=marine +3m, 5m_vs_6m", text)
    assert all(task in text for task in ("MMM2", "zerg_10_vs_11", "233-0"))


def test_settings_are_shown_with_their_range_value_and_description(capsys):
    text = run_list(capsys, "settings", "SIGHT_RATIO")
    assert re.search(r"env_args.sight_ratio +number >= 0.001 and <= 1,000 +1 +Multiplier", text)
    assert "gamma" not in text
    text = run_list(capsys, "settings", "--config=mcs", "--env-config=sc2_multitask")
    assert re.search(r"gate.threshold +number >= 0 and <= 1 +0.9 ", text)
    assert "epsilon_start" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("setings", "Did you mean 'settings'"), ("methods zzz", "mentions 'zzz'"), ("--env-config=sc2", "--config=ALG")],
)
def test_invalid_arguments_are_reported(arguments, message, capsys):
    assert main(["list", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_every_setting_has_a_description():
    assert not [
        (table.title, row.name)
        for table in catalog.describe_all_settings()
        for row in table.rows
        if not row.description
    ]


def test_the_settings_page_is_current(capsys):
    page = (ROOT / "docs/settings.md").read_text()
    assert run_list(capsys, "settings", "--markdown") == page, (
        "run: commarl list settings --markdown > docs/settings.md"
    )
