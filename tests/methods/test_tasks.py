"""Multi-task training: task weights and shares, unseen tasks, and discarded episodes."""

from functools import partial

import numpy as np
import pytest
from support import (
    METHODS,
    ON_POLICY,
    AgentHarness,
    compute_gradients,
    get_method_agent_class,
    load_small_config,
    read_logged_metrics,
    sample_replay,
)
from torch.testing import assert_close

from commarl.controllers.controller import ActionSelection
from commarl.errors import UserError
from commarl.experiment.agent_groups import AgentGroups
from commarl.experiment.evaluation import evaluate_agents
from commarl.modules.agents import REGISTRY
from commarl.tracking.callback import Callback

MULTI_TASK_METHODS = [name for name in METHODS if get_method_agent_class(name).MULTI_TASK]
TWO_TASKS = "env_args.tasks=3m,2s3z"


def test_every_registered_agent_is_in_the_suite():
    assert {get_method_agent_class(name) for name in [*METHODS, "random"]} == set(REGISTRY.values())


@pytest.mark.parametrize("method", ["mcs", "updet"])
@pytest.mark.parametrize(("overrides", "weights"), [([], [0.5, 0.5]), (["env_args.task_weights=3,1"], [0.75, 0.25])])
def test_update_minimizes_the_weighted_mean_of_task_losses(method, overrides, weights, monkeypatch):
    harness = AgentHarness(method, TWO_TASKS, "grad_norm_clip=1e9", *overrides, length=0)
    learner, tasks = harness.learner, harness.learner.tasks
    if method in ON_POLICY:
        loss_fns = [
            partial(learner.compute_losses, task, chunks)
            for task, chunks in zip(tasks, harness.collect_batches(), strict=True)
        ]
        total_loss = sum(loss_fn()["loss"] for loss_fn in loss_fns)
    else:
        while not all(buffer.episodes for buffer in learner.replay_buffers):
            harness.multitask_runner.collect_rollout()
        batch = [sample_replay(buffer, 1) for buffer in learner.replay_buffers], [[{}, {}]] * 2
        loss_fns = [
            lambda index=index: learner.compute_losses(*([column[index]] for column in batch), [tasks[index]])
            for index in range(2)
        ]
        total_loss = learner.compute_losses(*batch, tasks)["loss"]
    gradient = compute_gradients(total_loss, getattr(learner, "online", harness.agent))
    assert [task.weight for task in tasks] == weights
    with monkeypatch.context() as patch:
        for task in tasks:
            patch.setattr(task, "weight", 1.0)
        expected = sum(weight * loss_fn()["loss"] for weight, loss_fn in zip(weights, loss_fns, strict=True))

    stats = learner.optimizer.step_on_sum(*([loss_fn] for loss_fn in loss_fns))

    assert_close([total_loss, stats["loss"]], [expected, expected])
    assert_close(learner.optimizer.gradient.sort().values, gradient.sort().values)


@pytest.mark.parametrize(("overrides", "counts"), [([], [4, 4]), (["env_args.task_shares=3,1"], [6, 2])])
def test_tasks_share_the_environments(overrides, counts):
    assert [env.n_envs for env in AgentHarness("mcs", TWO_TASKS, *overrides, length=0).learner.envs] == counts


@pytest.mark.parametrize("method", MULTI_TASK_METHODS)
def test_unseen_tasks_are_logged_separately_and_can_be_evaluated_later(method):
    harness = AgentHarness(method, "t_max=400", "env_args.test_tasks=4m_vs_2m", length=0)
    run_directory = harness.trainer.run()
    summary = run_directory.read_summary()
    metrics = read_logged_metrics(run_directory.path)[-1][1]

    assert [task.name for task in harness.learner.tasks] == list(summary["tasks"]) == ["3m"]
    assert summary["unseen_tasks"]["4m_vs_2m"]["ep_length_mean"] == metrics["4m_vs_2m/test_ep_length_mean"]
    assert (
        metrics["test_ep_length_mean"] == metrics["3m/test_ep_length_mean"] != metrics["4m_vs_2m/test_ep_length_mean"]
    )
    config = load_small_config(method, "env_args.tasks=4m_vs_2m,2s3z", f"checkpoint_path={run_directory.path}")
    episodes_by_task = evaluate_agents(AgentGroups(config, Callback()), f"test {summary['t_env']}")
    assert episodes_by_task["4m_vs_2m"]["ep_length"].mean() == metrics["4m_vs_2m/test_ep_length_mean"]
    assert len(episodes_by_task["2s3z"]["return"]) == 3


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("qmix", ["env_args.test_tasks=8m"], "fit one task each. Remove it, or use --config=mcs"),
        ("mat", [TWO_TASKS, "env_args.task_weights=1,2"], "task_weights needs one policy for all tasks"),
        ("mcs", [TWO_TASKS, "env_args.task_shares=1,2,3"], "has 3 numbers, but needs one for each of: 3m, 2s3z"),
        ("mcs", [TWO_TASKS, "env_args.test_tasks=3m"], "'3m' is in test_tasks, but is also"),
        ("updet", [TWO_TASKS, "mixer=qmix"], "For several tasks, set mixer=vdn"),
    ],
)
def test_unsupported_task_list_is_rejected_with_advice(method, overrides, message):
    with pytest.raises(UserError, match=message):
        AgentHarness(method, *overrides, length=0)


def test_discarded_episode_is_neither_scored_nor_stored_and_evaluation_replaces_it(monkeypatch):
    harness = AgentHarness("qmix", length=0)
    agent_groups = harness.trainer.agent_groups
    (buffer,) = harness.learner.replay_buffers
    runner = agent_groups.create_runner(agent_groups.groups[0], harness.task, 8, "test", episode_quota=8)
    env = runner.env
    original_step = runner.env.step
    runner.step(ActionSelection())

    def step_and_discard_first_env(actions):
        original_step(actions)
        env.truncated[0] = env.discarded[0] = True

    with monkeypatch.context() as patch:
        patch.setattr(env, "step", step_and_discard_first_env)
        assert buffer.add(runner.step(ActionSelection())[1]) == 0
    env.discarded[0] = False
    while not runner.done:
        buffer.add(runner.step(ActionSelection())[1])

    lengths = runner.pop_episode_stats()["ep_length"]
    assert (runner.discarded_count, len(lengths), len(buffer.episodes)) == (1, 8, 8)
    assert np.all(lengths > 2)
