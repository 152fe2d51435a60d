import pytest
import torch

from commarl.learners.returns import compute_lambda_returns


def test_truncation_bootstraps_and_termination_does_not():
    next_value = torch.tensor([[10.0, 10], [20, 20], [30, 30]])
    terminated = torch.tensor([[False, False], [True, False], [False, False]])

    targets = compute_lambda_returns(
        torch.ones(3, 2), next_value, terminated, terminated.flip(1), gamma=0.5, td_lambda=0.5
    )

    # Step 1 is 1, or 1 + 20/2. Step 0 is 1 + (10/2 + step 1/2)/2. Step 2 belongs to the next episode.
    assert targets.T.tolist() == [[3.75, 1, 16], [6.25, 11, 16]]


@pytest.mark.parametrize("td_lambda", [0, 0.6, 0.95, 1])
def test_no_value_leaks_past_a_termination(td_lambda):
    terminated = torch.tensor([False, True, False, False, True])[:, None]
    targets = compute_lambda_returns(
        torch.zeros(5, 1), torch.full((5, 1), 7.0), terminated, torch.zeros_like(terminated), 0.99, td_lambda
    )
    assert targets[terminated].tolist() == [0, 0]


def test_lambda_0_is_the_one_step_target_and_lambda_1_the_discounted_return():
    reward, next_value = torch.tensor([[1.0], [2], [4]]), torch.tensor([[10.0], [20], [30]])
    terminated = torch.tensor([[False], [False], [True]])
    one_step, discounted_return = (
        compute_lambda_returns(reward, next_value, terminated, torch.zeros_like(terminated), 0.5, td_lambda)
        for td_lambda in (0, 1)
    )
    assert one_step[:, 0].tolist() == [6, 12, 4]
    assert discounted_return[:, 0].tolist() == [3, 4, 4]
