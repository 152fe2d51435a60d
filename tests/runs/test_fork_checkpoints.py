"""Checkpoints as PyMARL, PyMARL2 and EPyMARL write them."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from support import load_small_config
from torch import nn
from torch.testing import assert_close

from commarl.errors import UserError
from commarl.experiment.agent_groups import AgentGroups
from commarl.experiment.trainer import Trainer
from commarl.modules.probing import _make_inputs
from commarl.storage.checkpoints import Checkpoint, find_checkpoint
from commarl.tracking.callback import Callback

AGENTS, ACTIONS, OBS, STATE = 3, 9, 30, 48  # of 3m


def save_legacy(content, path):
    Path(path).parent.mkdir(exist_ok=True)
    torch.save(content, path, _use_new_zipfile_serialization=False)


def build_rnn_agent(input_size=OBS + ACTIONS + AGENTS, width=64):
    return nn.ModuleDict(
        {"fc1": nn.Linear(input_size, width), "rnn": nn.GRUCell(width, width), "fc2": nn.Linear(width, ACTIONS)}
    )


def build_hypernet(width, output_size):
    return nn.Sequential(nn.Linear(STATE, width), nn.ReLU(), nn.Linear(width, output_size))


class CreatesFile:
    def __reduce__(self):
        return Path.touch, (Path("executed"),)


@pytest.mark.parametrize("path", ["final", "final/agent.th"])
def test_legacy_file_loads_from_a_directory_of_any_name(path):
    weights = build_rnn_agent().state_dict()
    save_legacy(weights, "final/agent.th")
    (team,) = AgentGroups(load_small_config("qmix", f"checkpoint_path={path}", "evaluate=True"), Callback()).groups
    assert_close(team.agent.state_dict(), weights, rtol=0, atol=0)
    assert find_checkpoint(Path(path), 0).step == 0


@pytest.mark.parametrize("location", ["zip", "legacy", "first header", "last header"])
def test_file_that_holds_code_is_refused_without_running_it(location):
    buffer = io.BytesIO()
    torch.save(
        {} if "header" in location else {"w": CreatesFile()}, buffer, _use_new_zipfile_serialization=location == "zip"
    )
    content = buffer.getvalue()
    if location == "first header":
        content = pickle.dumps(CreatesFile(), 2)
    elif location == "last header":  # the list of storage keys
        content = content[: content.rindex(b"\x80\x02]")] + pickle.dumps(CreatesFile(), 2)
    Path("agent.th").write_bytes(content)
    with pytest.raises(UserError, match=r"holds more than tensors \(UnpicklingError"):
        Checkpoint(Path()).read("agent.th")
    assert not Path("executed").exists()


@pytest.mark.parametrize(("fork", "layer_count"), [("pymarl", 1), ("pymarl", 2), ("pymarl2", 2)])
def test_training_starts_from_a_forks_mixer(fork, layer_count):
    w1, w2 = (nn.Linear(STATE, size) if layer_count == 1 else build_hypernet(64, size) for size in (AGENTS * 32, 32))
    b1, b2 = nn.Linear(STATE, 32), build_hypernet(32, 1)
    layers = {"hyper_w_1": w1, "hyper_b_1": b1, "hyper_w_final": w2, "V": b2}
    if fork == "pymarl2":
        layers = {"hyper_w1": w1, "hyper_b1": nn.Sequential(b1), "hyper_w2": w2, "hyper_b2": b2}
    save_legacy(build_rnn_agent().state_dict(), "7/agent.th")
    save_legacy(nn.ModuleDict(layers).state_dict(), "7/mixer.th")

    trainer = Trainer(load_small_config("qmix", "checkpoint_path=7", f"hypernet_layers={layer_count}"), Callback())

    values, state = torch.randn(AGENTS), torch.randn(STATE)
    expected = nn.functional.elu(values @ w1(state).abs().view(AGENTS, 32) + b1(state)) @ w2(state).abs() + b2(state)
    assert_close(trainer.group_runners[0].learner.target.mixer.mix(values, state), expected)


def compute_scores(method, layers, *overrides):
    torch.save(layers.state_dict(), "agent.th")
    (team,) = AgentGroups(
        load_small_config(method, "checkpoint_path=.", "evaluate=True", *overrides), Callback()
    ).groups
    steps, hidden_state, noise = _make_inputs(team.agent, team.tasks[0], batch_size=1)
    return steps.obs[0, 0], team.agent(team.tasks[0], steps, hidden_state, noise).scores[0, 0]


@pytest.mark.parametrize("use_rnn", [True, False])
def test_epymarl_actor_gives_its_logits(use_rnn):
    actor = build_rnn_agent(OBS + AGENTS, 128)
    if not use_rnn:
        actor["rnn"] = nn.Linear(128, 128)
    obs, scores = compute_scores("mappo_epymarl", actor, f"use_rnn={use_rnn}", f"layers={1 if use_rnn else 2}")
    features = actor.rnn(actor.fc1(torch.cat([obs, torch.eye(AGENTS)], 1)).relu())
    assert_close(scores, actor.fc2(features if use_rnn else features.relu()))


def test_pymarl2_attention_agent_gives_its_values():
    agent = build_rnn_agent(OBS)
    agent["att"] = nn.ModuleDict(
        {name: nn.Linear(OBS, 128, bias=False) for name in ("tokeys", "toqueries", "tovalues")}
    )
    agent["fc2"] = nn.Linear(128, 64)
    agent["fc3"] = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, ACTIONS))
    obs, scores = compute_scores("qmix_att", agent, "obs_agent_id=False", "obs_last_action=False")
    heads = (agent.att[name](obs).view(AGENTS, 4, 32).transpose(0, 1) for name in ("toqueries", "tokeys", "tovalues"))
    attended = nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
    assert_close(scores, agent.fc3(torch.cat([agent.rnn(agent.fc1(obs).relu()), agent.fc2(attended).relu()], 1)))
