"""The CPU and memory that this process may use, which in a container is less than the machine's."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from cachetools.func import ttl_cache

MIB = 1024 * 1024
CORE_SHARE = "_VINOTAP_CORE_SHARE"  # a replica's share of the cores
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def cpu_quota(root: Path = _CGROUP_ROOT, own: Path = _OWN_CGROUP) -> int | None:
    """The whole CPUs that the supervisor or a cgroup grants, if either sets a quota."""
    if share := os.environ.get(CORE_SHARE):
        return int(share)
    pairs = [_words(group / "cpu.max") for group in _groups(root, own)]
    pairs.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    quotas = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    # Rounded down: a throttled thread stalls all the others at each layer.
    return max(1, math.floor(min(quotas))) if quotas else None


def available_memory(root: Path = _CGROUP_ROOT, own: Path = _OWN_CGROUP) -> int:
    """Bytes that can be taken without swapping or being killed."""
    files = [(group / "memory.max", "anon") for group in _groups(root, own)]
    files.append((root / "memory/memory.limit_in_bytes", "total_rss"))
    room = [int(psutil.virtual_memory().available)]
    for limit_file, unreclaimable in files:
        if (limit := _words(limit_file)) and limit[0].isdigit():
            stat = _words(limit_file.with_name("memory.stat"))
            used = dict(zip(stat[::2], stat[1::2], strict=False)).get(unreclaimable, "0")
            room.append(int(limit[0]) - int(used))
    return min(room)


@ttl_cache(ttl=1)  # finding the children reads all of /proc, and each status call asks
def resident_bytes(pid: int | None = None) -> int:
    """Of a process, this one by default, and of all its children."""
    return int(_sum_over_tree(pid, lambda process: process.memory_info().rss))


def cpu_seconds(pid: int) -> float:
    """Of a process and all its children."""
    return _sum_over_tree(pid, lambda process: sum(process.cpu_times()[:2]))


def _sum_over_tree(pid: int | None, read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with suppress(psutil.NoSuchProcess):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += read(process)
    return total


def _groups(root: Path, own: Path) -> Iterator[Path]:
    """This process's cgroup (version 2) and those above it, since a limit on any of them applies."""
    path = Path(next((entry[3:] for entry in _words(own) if entry.startswith("0::/")), "/"))
    for group in (path, *path.parents):
        yield root / group.relative_to("/")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
