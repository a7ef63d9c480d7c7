"""Shares the files of a long scan among processes, because h5py runs on one thread at a time.

It starts one fresh interpreter, which imports neither torch nor the user's script, and which forks
the others. So it needs no `__main__` guard, and works in a notebook or a daemonic worker. The
processes only save time: any file that one of them fails on is looked at again here.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from typing import IO

from ..storage import limits
from ..storage.handles import is_any_written
from .finder import Absence, Finder, Finding, Opened

_WORTH_SECONDS = 1.5  # starting the processes takes about a quarter of this
_MOST_PROCESSES = 48
_TIMED_FILES = 5
# It takes the parent's module path first, so that it imports the same packages.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"import {__name__} as module; module.serve()"
)


def serve() -> None:
    """Each process takes every nth file, and writes what it finds to a pipe of its own."""
    finder, numbers, pipes = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # this one stays, to wait for the others
    for nth, pipe in enumerate(pipes):
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                for other in pipes[nth + 1 :]:
                    os.close(other)
                _work(finder, numbers[nth :: len(pipes)], pipe)
            finally:
                os._exit(0)
        os.close(pipe)
    for _ in pipes:
        os.wait()
    os._exit(0)


def _work(finder: Finder, numbers: range, pipe: int) -> None:
    with open(pipe, "wb") as stream:
        for number in finder.looking_ahead(numbers):
            try:
                findings = list(finder.find(number))
            except Exception:
                findings = None
            pickle.dump(findings, stream)
            stream.flush()


def _receive(stream: IO[bytes]) -> list[Finding] | None:
    try:
        findings: list[Finding] | None = pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):  # the process has died
        return None
    for finding in findings or ():
        # The parent may be able to read more, such as with a filter that the user has registered.
        arrays = () if isinstance(finding, Opened | Absence) else finding[1]
        if any(layout.encoding.problem for _, _, layout in arrays):
            return None
    return findings


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one may be stuck in the file system
        process.wait(5)


@contextlib.contextmanager
def _processes(finder: Finder, numbers: range, count: int) -> Iterator[list[IO[bytes]]]:
    """Gives the pipes to read from. There are none if the processes cannot be started."""
    with contextlib.ExitStack() as stack:
        streams: list[IO[bytes]] = []
        try:
            with contextlib.ExitStack() as writers:
                pipes = []
                for _ in range(count):
                    reading, writing = os.pipe()
                    writers.callback(os.close, writing)
                    streams.append(open(reading, "rb"))  # noqa: SIM115
                    stack.push(streams[-1])
                    pipes.append(writing)
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=pipes,
                    start_new_session=True,
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                )
            stack.callback(_stop, process)
            assert process.stdin is not None
            with process.stdin as stream:
                pickle.dump(sys.path, stream)
                pickle.dump((finder, numbers, pipes), stream)
        except OSError:
            streams = []
        yield streams


def _processes_wanted(times: list[tuple[float, float]], remaining: int) -> int:
    """`times` has the seconds that the latest files took, and how many of those were computing."""
    seconds, computing = (statistics.median(each) for each in zip(*times, strict=True))
    # The first file also pays for imports, so it does not count alone unless it took long.
    if seconds * remaining < _WORTH_SECONDS or (len(times) < _TIMED_FILES and seconds < 0.5):
        return 0
    if not sys.executable or getattr(sys, "frozen", False):
        return 0
    # No other process would see what this one has written, and not yet flushed.
    if is_any_written():
        return 0
    # So many keep the cores busy, even if they wait twice as long when they compete.
    busy = limits.default_threads() * (2 * seconds / max(computing, 1e-6) - 1)
    return min(math.floor(busy), remaining, _MOST_PROCESSES, limits.most_descriptors() // 16)


def find_in_all(finder: Finder, count: int) -> Generator[Iterable[Finding], None, None]:
    """The findings of each file in turn. Each must be used up before the next is asked for."""
    times: list[tuple[float, float]] = []
    number = wanted = 0
    for number in finder.looking_ahead(range(count)):
        start = time.perf_counter(), time.thread_time()
        with contextlib.closing(finder.find(number)) as findings:
            yield findings
        times.append((time.perf_counter() - start[0], time.thread_time() - start[1]))
        times = times[-_TIMED_FILES:]
        if (wanted := _processes_wanted(times, count - number - 1)) > 1:
            break
    if numbers := range(number + 1, count):
        with _processes(finder, numbers, wanted) as streams:
            for nth, number in enumerate(numbers):
                with contextlib.closing(finder.find(number)) as own:
                    yield (streams and _receive(streams[nth % len(streams)])) or own
