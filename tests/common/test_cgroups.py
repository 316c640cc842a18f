"""Reading cgroup limits, and applying them to the core count and the host memory size."""

import psutil
import pytest

from jev_gguf.common import cgroups
from jev_gguf.llama.backend import count_physical_cores
from jev_gguf.placement.capacity import GIB, get_host_memory_bytes


@pytest.fixture(autouse=True)
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "PROC_SELF_CGROUP", tmp_path / "self")
    return tmp_path


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/", "memory.max": "2147483648"},
        {"self": "0::/a/b", "a/memory.max": "2147483648", "a/b/memory.max": "max"},
        {"self": "0::/a/b", "a/memory.max": "4294967296", "a/b/memory.max": "2147483648"},
        {"self": "4:memory:/", "memory/memory.limit_in_bytes": "2147483648"},
    ],
)
def test_memory_limit_is_lowest_in_hierarchy_and_caps_host_memory(cgroup_root, files):
    write_files(cgroup_root, files)
    assert cgroups.read_memory_limit() == get_host_memory_bytes() == 2 * GIB


@pytest.mark.parametrize(("cpu_max", "expected"), [("50000 100000", 1), ("200000 100000", 2), ("250000 100000", 3)])
def test_cpu_limit_rounds_quota_up(cgroup_root, cpu_max, expected):
    write_files(cgroup_root, {"cpu.max": cpu_max})
    assert cgroups.read_cpu_limit() == expected


def test_cpu_limit_only_lowers_core_count(cgroup_root):
    unlimited_count = count_physical_cores()
    write_files(cgroup_root, {"cpu.max": "100000 100000"})
    assert count_physical_cores() == 1
    write_files(cgroup_root, {"cpu.max": f"{(unlimited_count + 1) * 100000} 100000"})
    assert count_physical_cores() == unlimited_count


@pytest.mark.parametrize("files", [{}, {"self": "0::/", "cpu.max": "max 100000", "memory.max": "max"}])
def test_limits_are_none_when_missing_or_unlimited(cgroup_root, files):
    write_files(cgroup_root, files)
    assert (cgroups.read_cpu_limit(), cgroups.read_memory_limit()) == (None, None)
    assert get_host_memory_bytes() == psutil.virtual_memory().total
