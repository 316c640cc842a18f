"""CPU and memory limits that Linux control groups impose on this process."""

import math
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROC_SELF_CGROUP = Path("/proc/self/cgroup")


def read_cpu_limit() -> int | None:
    """Return the container's cgroup v2 CPU quota, rounded up to whole cores, or None if there is no quota."""
    with suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
        quota, period = (CGROUP_ROOT / "cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return None


def read_memory_limit() -> int | None:
    """Return the lowest memory limit that applies to this process, in bytes, or None if there is no limit."""
    paths = [CGROUP_ROOT / "memory" / "memory.limit_in_bytes", CGROUP_ROOT / "memory.max"]  # cgroup v1 and v2
    with suppress(OSError):
        # Outside a container, for example under systemd, the limit is set on the process's cgroup or on an ancestor.
        cgroup = Path(PROC_SELF_CGROUP.read_text().rpartition("0::/")[2].strip())
        paths += [CGROUP_ROOT / directory / "memory.max" for directory in (cgroup, *cgroup.parents)]
    limits = []
    for path in paths:
        with suppress(OSError, ValueError):  # the file is missing, or the limit is "max"
            limits.append(int(path.read_text()))
    return min(limits, default=None)
