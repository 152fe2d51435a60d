"""The commands that the README and the tutorial show, run in order with small budgets."""

import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, read_json

from commarl.cli import main
from commarl.configuration import config
from commarl.settings.yaml_file import ConfigLayer

COMMAND_PATTERN = re.compile(r"(?:\./run\.sh|commarl|python src/main\.py) (?!test\b)(.*)")
PPO_OVERRIDES = {"batch_size_run": 4, "rollout_length": 20, "epochs": 1, "minibatches": 1}
Q_OVERRIDES = {"batch_size_run": 4, "batch_size": 4, "buffer_size": 8, "updates_per_episode": 0.25}
OFFLINE_OVERRIDES = {"collect": {"episodes": 8}, "pretrain": {"steps": 2, "episodes": 2}}


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    """Validate every config as written, then reduce it. The reduction of `t_max` is monotonic."""
    validate_layers = config._validate_layers

    def validate_with_small_budgets(model, agent, layers, seed=None):
        t_max = validate_layers(model, agent, layers, seed).t_max
        small = {"t_max": min(200 + t_max // 1500, 600) if t_max > 600 else t_max, "test_nepisode": 2, "threads": 1}
        small |= {"ppo": PPO_OVERRIDES, "q": Q_OVERRIDES}.get(agent.LEARNER, {}) | (
            OFFLINE_OVERRIDES if "collect" in model.model_fields else {}
        )
        return validate_layers(model, agent, [*layers, ConfigLayer(small, {})], seed)

    monkeypatch.setattr(config, "_validate_layers", validate_with_small_budgets)


def expand_arguments(line):
    """Split and glob `line` as a shell does. RUN_DIRECTORY is replaced by the page's first run, which has finished."""
    arguments = shlex.split(line, comments=True)
    if "RUN_DIRECTORY" in arguments:
        runs = sorted(Path("results/sacred").glob("*/*/*/summary.json"), key=lambda path: path.stat().st_mtime)
        first_run = next(path.parent for path in runs if read_json(path)["kind"] == "training")
        arguments = [str(first_run) if argument == "RUN_DIRECTORY" else argument for argument in arguments]
        if arguments[0] == "resume":
            arguments += ["with", "t_max=600"]
    expanded = []
    for argument in arguments:
        matches = sorted(Path().glob(argument)) if "*" in argument else []
        expanded += map(str, matches or [argument])
    return expanded


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_work(page, capsys):
    command_count = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if filename_match := re.match(r"# (\S+\.yaml)\n", block):
            Path(filename_match[1]).write_text(block)
        if language not in ("bash", "sh"):
            continue
        for line in block.replace("\\\n", " ").splitlines():
            if command := COMMAND_PATTERN.match(line):
                assert main(expand_arguments(command[1])) == 0, f"{line}\n{capsys.readouterr().err}"
                command_count += 1
    assert command_count >= 3


def test_manual_links_point_to_existing_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())]
    assert links and not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
