"""How much of the machine this process may use."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import resource
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .fork import generation

# Memory bandwidth runs out before more threads would help.
_MOST_THREADS = 8
_MOST_PREFETCHED = 512 << 20
_CGROUPS = Path("/sys/fs/cgroup")


class _ThisThread(threading.local):
    reads_alone = False


_THIS_THREAD = _ThisThread()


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


def _number(*variables: str) -> int:
    """The first of these that is set to a number, or else 0. Slurm writes 4 tasks as "4(x2),3"."""
    found = (re.match("[0-9]+", os.environ.get(name, "")) for name in variables)
    return next((int(match[0]) for match in found if match), 0)


def _launched_ranks() -> int:
    """The ranks that one launcher started on this machine. Lightning's does not say how many."""
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return ranks
    world, rank = _number("WORLD_SIZE"), _number("RANK")
    group: Any = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        world, rank = group.get_world_size(), group.get_rank()
    if world < 2:
        return 1
    if node := _number("NODE_RANK", "GROUP_RANK"):
        world = (rank - _number("LOCAL_RANK")) // node or world
    elif nodes := _number("SLURM_NNODES", "SLURM_JOB_NUM_NODES"):
        world = -(-world // nodes)
    elif (torch := sys.modules.get("torch")) and (devices := torch.cuda.device_count()) > 1:
        world = min(world, devices)
    return max(world, _number("LOCAL_RANK") + 1)


def _scheduled_ranks() -> int:
    """The tasks that Slurm or MPI started on this machine."""
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    slurm = _number(*names) or -(-_number("SLURM_NTASKS") // (_number("SLURM_NNODES") or 1))
    return max(slurm, _number("OMPI_COMM_WORLD_LOCAL_SIZE"), 1)


def default_threads() -> int:
    """This rank's share of the cores that affinity and control groups allow."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    tasks = _scheduled_ranks()
    if tasks > 1 and allowed < (_number("SLURM_CPUS_ON_NODE") or machine):
        ranks = _number("LOCAL_WORLD_SIZE") or 1  # each task has been given cores of its own
    else:
        ranks = max(tasks, _launched_ranks())
    return max(1, min(math.ceil(min(allowed, _cpu_quota())) // ranks, _MOST_THREADS))


def _switch(name: str, meaning: str) -> bool | None:
    text = os.environ.get(name, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{name} is {text!r}. Set it to 0, which turns {meaning} off, or to 1.")
    return text == "1" if text else None


def may_map() -> bool:
    return _switch("H5FEED_MMAP", "mapping") is not False


def retry_seconds() -> float:
    """For how long a request to a server is tried again."""
    text = os.environ.get("H5FEED_RETRY_SECONDS", "").strip() or "30"
    if not re.fullmatch(r"[0-9]{1,8}(\.[0-9]*)?", text) or not float(text):
        raise ValueError(
            f"H5FEED_RETRY_SECONDS is {text!r}. Set it to a number above 0, such as 30."
        )
    return float(text)


def forced_direct() -> bool | None:
    """None unless the user has turned direct reads on or off."""
    return _switch("H5FEED_DIRECT", "direct reads")


@functools.cache
def _helper_threads(process: int, workers: int) -> int:
    return max(default_threads() // workers - 1, 0)


def helper_threads() -> int:
    """How many threads may help the calling one with a large read. Workers share the cores."""
    if _THIS_THREAD.reads_alone:
        return 0
    find_worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = find_worker() if find_worker else None
    return _helper_threads(generation(), worker.num_workers if worker else 1)


@contextlib.contextmanager
def without_helpers() -> Iterator[None]:
    """The calling thread does its reads alone, for a job that already has a thread on each core."""
    before = _THIS_THREAD.reads_alone
    try:
        _THIS_THREAD.reads_alone = True
        yield
    finally:
        _THIS_THREAD.reads_alone = before


def memory_for_caching() -> float:
    """The bytes that the page cache could hold beside the programs that run now, such as other
    ranks, within the limit of this process's control group."""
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
            held = ("total_rss", "total_shmem") if "total_rss" in words else ("anon", "shmem")
            used = sum(int(words[i + 1]) for i in range(0, len(words) - 1, 2) if words[i] in held)
            bounds.append(int(limit[0]) - used)
    return max(min(bounds), 0)


def available_memory() -> float:
    """The bytes that could be allocated now, as far as the system will say."""
    bounds = [memory_for_caching()]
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
