"""Stopping at the first non-finite value, before it is used in an update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from commarl.envs.interface import BatchedEnv
from commarl.errors import UserError


class NonFiniteError(UserError):
    """A quantity is NaN or infinite. The message names it, and `annotate_non_finite_errors` adds the step."""


@contextmanager
def annotate_non_finite_errors(get_step: Callable[[], int]) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        raise UserError(f"{error} at step {get_step()}. Earlier checkpoints are kept.") from None


def check_environment(env: BatchedEnv) -> None:
    """Raise NonFiniteError if an output of `env` is not finite.

    The fast path checks the frame, from which the view is computed and which is much smaller.
    """
    if np.isfinite(env.frame).all() and np.isfinite(env.reward).all():
        return
    quantities = {"reward": env.reward, "observation": env.view.obs, "state": env.view.state, "frame": env.frame}
    for name, values in quantities.items():
        indices = np.argwhere(~np.isfinite(values))
        if len(indices):
            index = tuple(indices[0])
            raise NonFiniteError(f"the {name} of {env.spec.name}, environment {index[0]}, is {values[index]}")
