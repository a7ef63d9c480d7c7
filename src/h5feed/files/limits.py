"""How much of the machine this process may use."""

import contextlib
import functools
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from .fork import generation

# Memory bandwidth runs out before more threads would help.
_MOST_THREADS = 8
_MOST_PREFETCHED = 512 << 20
_CGROUPS = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both versions of the hierarchy."""
    for line in _words(Path("/proc/self/cgroup")):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def _cpu_quota() -> float:
    quotas = [math.inf]
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max")
        words = words or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def _ranks(*variables: str) -> int:
    values = [os.environ.get(name, "").partition("(")[0] for name in variables]  # Slurm: "4(x2)"
    return max([1, *(int(value) for value in values if value.isdecimal())])


def default_threads() -> int:
    """This rank's share of the cores that affinity and control groups allow."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = _ranks("LOCAL_WORLD_SIZE")
    if allowed == machine:  # otherwise Slurm or MPI has already given each rank its own cores
        ranks = max(
            ranks,
            _ranks("SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        )
    return max(1, min(math.ceil(min(allowed, _cpu_quota())) // ranks, _MOST_THREADS))


@functools.cache
def _helper_threads(process: int, workers: int) -> int:
    return max(default_threads() // workers - 1, 0)


def helper_threads() -> int:
    """How many threads may help the calling one with a large read. Workers share the cores."""
    find_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = find_worker() if find_worker else None
    return _helper_threads(generation(), worker.num_workers if worker else 1)


def available_memory() -> float:
    """The bytes that could be allocated now, as far as the system will say."""
    bounds = [math.inf]
    words = _words(Path("/proc/meminfo"))
    if "MemAvailable:" in words:
        bounds.append(int(words[words.index("MemAvailable:") + 1]) * 1024)
    else:
        with contextlib.suppress(ValueError, OSError):
            bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            # The page cache is not counted, because the kernel frees it on demand.
            held = ("anon", "shmem", "total_rss", "total_shmem")
            used = sum(int(words[i + 1]) for i in range(0, len(words) - 1, 2) if words[i] in held)
            bounds.append(int(limit[0]) - used)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        pages = _words(Path("/proc/self/statm")) or ["0"]
        bounds.append(address_space - int(pages[0]) * resource.getpagesize())
    return max(min(bounds), 0)


@functools.cache
def prefetch_budget() -> int:
    """The bytes that a loader's batches may hold before they are delivered."""
    return int(min(_MOST_PREFETCHED, available_memory() / 8))


def most_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit
