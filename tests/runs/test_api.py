import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import METHODS, ROOT, get_only_run, get_small_overrides, load_small_config, read_json, read_logged_metrics

import commarl
from commarl.cli import main
from commarl.experiment.agent_groups import AgentGroups
from commarl.experiment.evaluation import get_evaluation_selection
from commarl.experiment.policy import Policy
from commarl.runtime.seeding import create_generator
from commarl.storage import pretrained
from commarl.tracking.callback import Callback


def get_small_settings(algorithm):
    return dict(override.split("=") for override in get_small_overrides(algorithm)) | {"t_max": 300}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tasks = {"tasks": ("3m", "8m"), "test_tasks": ["4m"], "task_weights": [1, 2]}
    results = tmp_path_factory.mktemp("results")
    return commarl.train(
        "mcs", "sc2", **get_small_settings("mcs"), env_args=tasks, local_results_path=results, quiet=True
    )


class SingleEnvAdapter:
    """PyMARL's list-based environment interface, over a batch of size one."""

    def __init__(self, env):
        self.env = env

    def reset(self):
        self.env.reset(np.ones(1, bool))

    def get_obs(self):
        return list(self.env.view.obs[0])

    def get_state(self):
        return self.env.view.state[0]

    def get_avail_actions(self):
        return self.env.view.avail[0].astype(int).tolist()

    def step(self, actions):
        self.env.step(actions[None])
        return float(self.env.reward[0]), bool(self.env.terminated[0]), {}


def test_manual_examples_run(monkeypatch, capsys):
    train = commarl.train
    monkeypatch.setattr(
        commarl, "train", lambda *configs, **settings: train(*configs, **settings | get_small_settings("mcs"))
    )
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, namespace)
    assert "run directory: " in capsys.readouterr().out
    assert namespace["env"].terminated.all()
    assert 0 <= namespace["play"](namespace["policy"], SingleEnvAdapter(namespace["policy"].make_env())) <= 20.1
    assert commarl.load_policy(namespace["team"], "3m").config.first_step in namespace["curves"].index


@pytest.mark.parametrize("algorithm", METHODS)
def test_policy_matches_the_evaluation_runner_across_deaths_and_resets(algorithm):
    config = load_small_config(algorithm, "test_greedy=False")
    policy = Policy(config)
    agent_groups = AgentGroups(config, Callback())
    runner = agent_groups.create_runner(agent_groups.groups[0], agent_groups.groups[0].tasks[0], 2, "test")
    runner.generator = create_generator(1, "acting", "policy", "3m")
    env = runner.env

    def pass_if_read(name, array):
        return array if name in policy.agent.READS else None

    while len(runner.completed_episode_rows) < 2 or runner.totals[:, 1].min() < 3:
        actions = policy.act(
            env.view.obs,
            pass_if_read("state", env.view.state),
            env.view.avail,
            reward=pass_if_read("reward", env.reward),
        )
        _, transition = runner.step(get_evaluation_selection(config))
        assert actions.tolist() == transition.actions.tolist()
        actions[:] = 0  # the caller may modify the returned array
        policy.reset(runner.first)


def test_unbatched_lists_give_the_same_actions_as_a_batch():
    single, batched = (Policy(load_small_config("qmix", "env_args.map_name=2s3z")) for _ in range(2))
    env = SingleEnvAdapter(batched.make_env())
    while not env.env.terminated[0]:
        actions = single.act(env.get_obs(), None, env.get_avail_actions())
        assert [actions.tolist()] == batched.act(*env.env.view).tolist()
        env.step(actions)


def test_policy_reports_invalid_input(run):
    with pytest.raises(commarl.UserError, match="give task=NAME, such as 3m, 8m"):
        commarl.load_policy(run)
    with pytest.raises(commarl.UserError, match=r"arguments: unknown setting 'channel\.mut'"):
        commarl.load_policy(run, "3m", channel={"mut": True})
    policy = commarl.load_policy(run, "4m", channel={"range": 5})
    obs, state, avail, _ = policy.make_env(2).view
    policy.act(obs, state, avail)
    for arrays, message in [
        ((obs[..., 1:], state, avail), r"obs has the shape \(2, 4, 39\), and this policy needs \(2, 4, 40\)"),
        ((obs * np.nan, state, avail), "not finite"),
        ((obs, None, avail), "reads the state"),
        ((obs, state, avail & False), "at least one action"),
        ((obs[0], state[0], avail[0]), "hidden states for 2 environments"),
    ]:
        with pytest.raises(commarl.UserError, match=message):
            policy.act(*arrays)


def test_a_pymarl_checkpoint_loads_with_a_config():
    weights = Policy(load_small_config("qmix", "seed=7")).agent.state_dict()
    Path("token/50").mkdir(parents=True)
    torch.save(weights, "token/50/agent.th")
    policy = commarl.load_policy("token", "3m", config="qmix", env_args={"backend": "sim"})
    torch.testing.assert_close(policy.agent.state_dict(), weights)


def test_metrics_frame_has_every_logged_value_and_skips_an_incomplete_line(run):
    shutil.copytree(run, "live")
    with Path("live/metrics.jsonl").open("a") as log:
        log.write('{"t_env": 999, "sec')
    frame = commarl.metrics("live")
    values = {(step, name): value for step, metrics in read_logged_metrics(run) for name, value in metrics.items()}
    assert frame.drop(columns="seconds").stack().dropna().to_dict() == values
    assert (frame.index.name, frame["seconds"].is_monotonic_increasing) == ("t_env", True)


def test_exported_policy_loads_as_pretrained_and_reproduces_its_run(run, monkeypatch, capsys):
    monkeypatch.setattr(pretrained, "PRETRAINED_DIRECTORY", Path("teams").resolve())
    export_directory = commarl.export_team(run, "teams/mine")
    files = {path.name: path.read_bytes() for path in export_directory.rglob("*") if path.is_file()}
    assert files.keys() == {"config.json", "summary.json", "checkpoint.json", "agent.th", "value_norm.th"}
    assert not [name for name, content in files.items() if str(run.parents[3]).encode() in content]

    small_overrides = ["test_nepisode=3", "threads=1"]
    step = read_json(run / "summary.json")["t_env"]
    monkeypatch.setattr("commarl.experiment.evaluation.STANDALONE_STREAM", f"test {step}")
    assert main(["evaluate", "pretrained:mine", "with", *small_overrides]) == 0
    assert read_json(get_only_run() / "summary.json")["tasks"] == read_json(run / "summary.json")["tasks"]
    assert main(["render", "pretrained:mine", "with", "env_args.map_name=3m", *small_overrides]) == 0
    fine_tuning_settings = {"t_max": 400, "env_args.tasks": "3m,8m"}
    fine_tuned_run = commarl.train(
        "mcs", "sc2", **get_small_settings("mcs") | fine_tuning_settings, checkpoint_path="pretrained:mine"
    )
    assert commarl.metrics(fine_tuned_run).index[0] == read_json(run / "summary.json")["t_env"]
    capsys.readouterr()
    assert main(["list", "teams"]) == 0
    assert re.search(r"pretrained:mine +mcs +3m, 8m +320", capsys.readouterr().out)

    assert main(["evaluate", "pretrained:../teams/mine"]) == 1
    assert "Choices: mine." in capsys.readouterr().err
    assert main(["resume", str(export_directory), "with", "t_max=1000"]) == 1
    assert all(path.read_bytes() == files[path.name] for path in export_directory.rglob("*.*") if path.name != ".lock")
    assert commarl.load_policy(export_directory, "8m").spec.n_agents == 8
    with pytest.raises(commarl.UserError, match="already exists"):
        commarl.export_team(run, export_directory)


@pytest.mark.parametrize("name", pretrained.list_pretrained_names())
def test_pretrained_policy_evaluates_and_total_size_is_small(name):
    assert main(["evaluate", f"pretrained:{name}", "with", "test_nepisode=2", "threads=1"]) == 0
    assert sum(path.stat().st_size for path in pretrained.PRETRAINED_DIRECTORY.rglob("*")) < 5e6
