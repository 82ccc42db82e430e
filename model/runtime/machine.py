"""How much of this machine the process may use, container limits included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_memory(root: Path = Path("/")) -> int:
    import psutil  # here, since a GPU needs neither of the functions that use it

    available = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        used = _words(group, "memory.current", "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            # The use includes the page cache, which the kernel gives up when asked.
            words = _words(group, "memory.stat")
            counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cache = sum(
                counts.get(f"total_{name}", counts.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            available.append(int(limit[0]) - int(used[0]) + cache)
    return max(0, min(available))


def return_freed_memory() -> None:
    """glibc keeps what was freed: about 100 MB after loading, or a few times a large body."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def compute_threads(root: Path = Path("/")) -> int:
    """OMP_NUM_THREADS if it is set; or else one for each core that the process may run on."""
    import psutil

    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked) > 0:
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Two threads of one core share its arithmetic, but two still read memory faster than one.
    limits = [allowed or 1, max(2, psutil.cpu_count(logical=False) or allowed or 1)]
    for group in _control_groups(root, "cpu"):
        share = _words(group, "cpu.max", "cpu.cfs_quota_us") + _words(group, "cpu.cfs_period_us")
        if len(share) == 2 and share[0].isdigit():
            limits.append(math.ceil(int(share[0]) / int(share[1])))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and those above it, under either version of cgroups."""
    for line in _words(root, "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    """Those of the first of these files that can be read."""
    for name in names:
        try:
            return (folder / name).read_text().split()
        except OSError:
            continue
    return []
