"""Each method's first losses under one seed, as the first release with that method computed them.

Rounding differs between CPUs, so the comparison has a tolerance. To show that a change alters no bit, run this file on
one machine with `-n0` and COMMARL_FINGERPRINTS=FILE: before the change, which writes FILE, and again after it.
"""

import json
import os
from pathlib import Path

import pytest
from runs.interruptions import disable_clock_and_figures  # noqa: F401
from support import METHODS, ON_POLICY, get_small_overrides, read_json, read_logged_metrics

from commarl.cli import main

RELEASED_FINGERPRINTS = read_json(Path(__file__).with_name("fingerprints.json"))
EXACT_PATH = os.environ.get("COMMARL_FINGERPRINTS") and Path(os.environ["COMMARL_FINGERPRINTS"]).resolve()
STAGES = "collect.config=random", "collect.episodes=20", "pretrain.steps=2", "pretrain.check_interval=1"


def compute_fingerprint(method):
    """Return the losses and gradient norms of the first two logged updates of each of the method's runs."""
    overrides = [*get_small_overrides(method), "env_args.map_name=2s3z", "log_interval=1", "test_nepisode=1"]
    overrides.append("t_max=320" if method in ON_POLICY else "t_max=900")
    if method == "tactic":
        overrides += STAGES
    assert main([f"--config={method}", "--env-config=sc2", "with", *overrides]) == 0
    fingerprint = {}
    for run in Path("results/sacred").glob("*/*/1"):
        updates = [metrics for _, metrics in read_logged_metrics(run) if "loss" in metrics][:2]
        for index, metrics in enumerate(updates):
            names = [name for name in metrics if "loss" in name or "grad_norm" in name]
            fingerprint |= {f"{run.parts[2]}/{index}/{name}": metrics[name] for name in names}
    return fingerprint


@pytest.mark.parametrize("method", RELEASED_FINGERPRINTS)
def test_first_losses_equal_the_fingerprint(method):
    fingerprint = compute_fingerprint(method)
    assert fingerprint == pytest.approx(RELEASED_FINGERPRINTS[method], rel=5e-3, abs=1e-4)
    if EXACT_PATH:
        exact = read_json(EXACT_PATH) if EXACT_PATH.exists() else {}
        assert exact.setdefault(method, fingerprint) == fingerprint
        EXACT_PATH.write_text(json.dumps(exact))


def test_every_method_has_a_fingerprint():
    assert set(METHODS) == set(RELEASED_FINGERPRINTS)
