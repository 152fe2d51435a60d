import pytest
import torch
from torch import nn
from torch.testing import assert_close

from commarl.learners import muon
from commarl.learners.optimizer import Optimizer
from commarl.learners.settings import OptimizerSettings

MATRIX_SHAPES = [(6, 32), (32, 19), (96, 32), (32, 32), (40, 70)]
OTHER_SHAPES = [(32,), (1, 32), (3, 1, 8)]


def create_optimizer(parameters):
    return Optimizer({"norm": parameters}, OptimizerSettings(optimizer="muon", lr=0.01, grad_norm_clip=1e9))


def apply_gradients(optimizer, gradients):
    optimizer.step({"loss": sum((p * g).sum() for p, g in zip(optimizer.parameters, gradients, strict=True))})


def test_matrices_match_pytorch_muon_and_other_parameters_match_adam(monkeypatch):
    monkeypatch.setattr(muon, "WARMUP_UPDATES", 1)
    actual, expected = ([nn.Parameter(torch.zeros(shape)) for shape in MATRIX_SHAPES + OTHER_SHAPES] for _ in range(2))
    optimizer = create_optimizer(actual)
    matrix_count = len(MATRIX_SHAPES)
    reference_optimizers = [
        torch.optim.Muon(expected[:matrix_count], 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(expected[matrix_count:], 0.01, (0.9, 0.99), 1e-5),
    ]
    for _ in range(5):
        for parameter in expected:
            parameter.grad = torch.randn_like(parameter)
        apply_gradients(optimizer, [parameter.grad for parameter in expected])
        for reference_optimizer in reference_optimizers:
            reference_optimizer.step()

    assert_close(actual[matrix_count:], expected[matrix_count:])
    for actual_matrix, expected_matrix in zip(actual[:matrix_count], expected, strict=False):
        assert (
            actual_matrix - expected_matrix
        ).norm() < 0.03 * expected_matrix.norm()  # PyTorch's Muon iterates in bfloat16


def test_learning_rate_warms_up_and_follows_its_schedule():
    weight = nn.Parameter(torch.zeros(3))
    optimizer = create_optimizer([weight])
    apply_gradients(optimizer, [torch.ones(3)])
    optimizer.scale_learning_rate(0.25)
    apply_gradients(optimizer, [torch.ones(3)])
    assert weight.tolist() == pytest.approx([-0.01 * (1 + 2 * 0.25) / muon.WARMUP_UPDATES] * 3, rel=1e-3)


def test_weights_without_a_gradient_are_unchanged():
    unused, padded = nn.Parameter(torch.zeros(8, 8)), nn.Parameter(torch.zeros(512, 8))
    apply_gradients(
        create_optimizer([unused, padded]), [torch.zeros(8, 8), nn.functional.pad(torch.randn(9, 8), (0, 0, 0, 503))]
    )
    assert not unused.any() and not padded[9:].any() and padded[:9].all()
