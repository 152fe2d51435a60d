"""Thread counts and spin-waiting on a machine that is shared with other processes."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import load_small_config

from commarl.runtime import accelerator, openmp
from commarl.runtime.cores import count_usable_cores

# Prints, for an idle, a contended and an idle machine: a sum whose rounding depends on the thread count,
# and the median CPU time spent waiting.
THREE_PHASE_SCRIPT = """
import json, sys, threading, time, torch
from commarl.runtime import openmp

free_cores = 2
measurements = threading.Semaphore(0)

def measure_free_cores():
    time.sleep(0.05)
    measurements.release()
    return free_cores

openmp._measure_free_cores = measure_free_cores
torch.set_num_threads(2)
openmp.start_contention_monitor(2)
numbers = torch.randn(10**6)
phases = []
for free_cores in 2, 1, 2:
    while measurements.acquire(blocking=False):
        pass
    for _ in range(4):
        measurements.acquire()
    wait_times = []
    for _ in range(9):
        total = numbers.sum().item()
        start_time = time.process_time()
        time.sleep(0.03)
        wait_times.append(time.process_time() - start_time)
    phases.append((total, sorted(wait_times)[4]))
print(json.dumps(phases))
"""


@pytest.mark.skipif(sys.platform != "linux" or count_usable_cores() < 2, reason="needs GNU OpenMP and two cores")
def test_threads_stop_spinning_only_under_contention_and_results_stay_the_same():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    output = subprocess.run(
        [sys.executable, "-c", THREE_PHASE_SCRIPT], env=environment, stdout=subprocess.PIPE, check=True
    ).stdout
    totals, (idle, contended, idle_again) = zip(*json.loads(output), strict=True)
    assert len(set(totals)) == 1
    assert 3 * contended < min(idle, idle_again)


def test_free_cores_exclude_only_other_processes_load_within_the_affinity_mask(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def cpu_times(percpu):
        core_loads = [(1, 0, 0), (0.5, 0.25, 0.25), (0.5, 0, 0), (0, 0, 0)]
        return [SimpleNamespace(user=u * clock.now, nice=n * clock.now, system=s * clock.now) for u, n, s in core_loads]

    def sleep(seconds):
        clock.now += seconds

    time = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: 0.75 * clock.now, sleep=sleep)
    fakes = {"time": time, "psutil": SimpleNamespace(cpu_times=cpu_times)}
    fakes["os"] = SimpleNamespace(sched_getaffinity=lambda _: {1, 2, 3})
    # A copy with its own globals, since the monitor thread of an earlier test may be using the module's.
    measure_free_cores = type(openmp._measure_free_cores)(openmp._measure_free_cores.__code__, vars(openmp) | fakes)
    assert measure_free_cores() == 3 - (1.5 - 0.75)


@pytest.mark.parametrize(("quota", "requested", "threads"), [(1, "null", 1), (1, 2, 2), (64, "null", 8)])
def test_default_thread_count_respects_the_container_quota(quota, requested, threads, monkeypatch):
    monkeypatch.setattr(accelerator, "count_usable_cores", lambda: quota)
    created = accelerator.Accelerator(load_small_config("qmix", f"threads={requested}").run)
    assert created.threads == min(threads, accelerator.numba.config.NUMBA_NUM_THREADS)
