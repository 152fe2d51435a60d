"""One of JaxMARL's recurrent baselines on its 2s3z, with its own settings and no logging. speed.py runs this."""

import json
import resource
import sys
import time
from importlib import import_module
from pathlib import Path


def compile_baseline(checkout: Path, method: str):
    """The baseline's training as one compiled function, and how many steps a call takes."""
    directory = checkout / "baselines" / {"mappo": "MAPPO", "qmix": "QLearning"}[method]
    sys.path[:0] = [str(checkout), str(directory)]
    baseline = import_module({"mappo": "mappo_rnn_smax", "qmix": "qmix_rnn"}[method])
    jax, omega = baseline.jax, baseline.OmegaConf
    file = {"mappo": "mappo_homogenous_rnn_smax.yaml", "qmix": "alg/ql_rnn_smax.yaml"}[method]
    config = omega.to_container(omega.load(directory / "config" / file))
    iteration_count = {"cpu": 4, "gpu": 20}[jax.default_backend()] * (2 if method == "qmix" else 1)
    config |= {"MAP_NAME": "2s3z", "TOTAL_TIMESTEPS": iteration_count * config["NUM_ENVS"] * config["NUM_STEPS"]}
    if method == "mappo":
        import_module("jax.experimental").io_callback = lambda *_, **__: None
        train = baseline.make_train(config)
    else:
        config |= {"WANDB_MODE": "disabled", "TEST_DURING_TRAINING": False, "LEARNING_STARTS": 0}
        train = baseline.make_train(config, baseline.env_from_config(config)[0])
    key = jax.random.PRNGKey(0)
    function = jax.jit(train).lower(key).compile()
    return lambda: jax.block_until_ready(function(key)), config["TOTAL_TIMESTEPS"], jax


def main() -> None:
    start_time = time.perf_counter()
    train, steps, jax = compile_baseline(Path(sys.argv[1]), sys.argv[2])
    start_up = time.perf_counter() - start_time
    if jax.default_backend() == "gpu":
        train()  # its first run loads kernels
    print("ready", flush=True)
    input()
    start_time = time.perf_counter()
    train()
    result = {"training": steps / (time.perf_counter() - start_time), "start_up": start_up, "backend": "SMAX"}
    result["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(json.dumps(result | {"device": f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"}))


if __name__ == "__main__":
    main()
