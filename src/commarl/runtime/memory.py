"""Memory checks, which reject a run at startup instead of letting the system kill it hours later."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from commarl.errors import UserError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
STATM_FILE = Path("/proc/self/statm")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
VIEW_COPIES = 3  # the environment's, and the controller's for this step and the one before


class MemoryEstimate(NamedTuple):
    """Upper bounds in bytes."""

    host: int
    device: int
    transient: int  # on the device, and freed before another part of the run allocates its own


def get_host_limit() -> tuple[int, str]:
    """Return the host memory limit in bytes, and a phrase that names its source.

    Docker and Slurm set the limit on the process's control group or on one of its ancestors.
    """
    limits = [(os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES, "this machine has")]
    lines = CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        group_path = Path(group.lstrip("/"))
        for level in (group_path, *group_path.parents):
            with suppress(OSError, ValueError):  # not mounted in a container, or "max"
                limits.append(
                    (int((CGROUP_ROOT / controllers / level / file_name).read_text()), "its container or job allows")
                )
    return min(limits)


def get_resident_bytes() -> int:
    return int(STATM_FILE.read_text().split()[1]) * PAGE_BYTES if STATM_FILE.exists() else 0


def release_freed_memory() -> None:
    """Return free heap pages to the system. Otherwise glibc retains those of a freed copy of a replay buffer."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def require_memory(baseline_bytes: int, estimates: Sequence[MemoryEstimate], device: torch.device, hint: str) -> int:
    """Raise UserError unless `baseline_bytes` and all `estimates` fit in memory. Return the host's total in bytes."""
    host_bytes = baseline_bytes + sum(estimate.host for estimate in estimates)
    device_bytes = sum(estimate.device for estimate in estimates) + max(estimate.transient for estimate in estimates)
    if device.type == "cpu":
        host_bytes += device_bytes
    requirements = [(host_bytes, *get_host_limit())]
    if device.type == "cuda":
        requirements.append((device_bytes, torch.cuda.get_device_properties(device).total_memory, "the GPU has"))
    for required_bytes, limit_bytes, source in requirements:
        if required_bytes > limit_bytes:
            raise UserError(
                f"this run needs up to {required_bytes / 1e9:,.1f} GB of memory, "
                f"and {source} {limit_bytes / 1e9:,.1f} GB. {hint}"
            )
    return host_bytes
