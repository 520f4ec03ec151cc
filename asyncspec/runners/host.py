"""The memory and cores that this process may really use, cgroup limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

# The files that hold a cgroup's limit and usage, and the lines of memory.stat for what the kernel can reclaim.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def available_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    kilobytes = _table(root / "proc/meminfo").get("MemAvailable:")
    room = [kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit, usage = _numbers(folder / limit_file), _numbers(folder / usage_file)
            if limit and usage:
                counts = _table(folder / "memory.stat")
                room.append(limit[0] - usage[0] + sum(counts.get(line, 0) for line in reclaimable))
    return max(0, min(room))


def available_cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on one core only competes for its vector units."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = root / "sys/devices/system/cpu"
    cores = [len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})]
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            cores.append(math.ceil(quota[0] / quota[1]))
    return min(cores)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 2 or version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
