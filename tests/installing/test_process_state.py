"""The library's effects on the calling process, and its errors on unsupported machines."""

import random
import sys
import threading
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from support import load_small_config

import commarl
from commarl.cli import main
from commarl.errors import UserError
from commarl.runtime import gpu, jit
from commarl.runtime.accelerator import Accelerator
from commarl.runtime.openmp import stop_contention_monitor


def read_process_state():
    generators = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    threads = numba.get_num_threads(), torch.get_num_threads(), set(threading.enumerate())
    return generators, threads, torch.backends.cuda.matmul.fp32_precision


def test_api_restores_the_process_state():
    stop_contention_monitor()
    numba.set_num_threads(1)
    torch.set_num_threads(1)
    before = read_process_state()

    run = commarl.train("mappo", "signal", quiet=True, t_max=1, batch_size_run=2, threads=2)
    policy = commarl.load_policy(run)
    policy.act(*policy.make_env().view)

    assert read_process_state() == before


def test_kernel_compiles_without_a_writable_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file/cache").resolve()))
    monkeypatch.setattr(jit, "_get_cache_directory", jit._get_cache_directory.__wrapped__)
    compiled = jit.jit_kernel()(lambda value: value + 1)
    assert compiled(1) == 2 and compiled.stats.cache_path is None


@pytest.mark.parametrize("visible_devices", [None, "0", "", "-1"])
def test_gpu_that_torch_cannot_use_is_an_error_unless_hidden(visible_devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu, "_query_driver", lambda: "Tesla V100, driver 535.1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert not Accelerator(load_small_config("qmix").run).cuda
    settings = load_small_config("qmix", "use_cuda=True").run
    if visible_devices in ("", "-1"):
        assert not Accelerator(settings).cuda
    else:
        with pytest.raises(UserError, match=r"(?s)driver 535.1.*pip install.*use_cuda=False"):
            Accelerator(settings)


def test_windows_is_rejected_with_a_message(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main(["list"]) == 1
    assert "WSL 2" in capsys.readouterr().err
