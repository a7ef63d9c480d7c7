"""Runs the benchmarks, prints a summary, and writes every figure as JSON. Linux only."""

import argparse
import importlib.metadata
import json
import os
import platform
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import h5py

import h5feed
import workloads
from augment import JOBS
from cluster import SLOW, SLOW_COSTS, restart_with_latency
from comparison import compare, in_child, kilobytes
from conventions import PACKED
from costs import COSTS
from layouts import LAYOUTS
from resampling import RESAMPLING
from shapes import SHAPES

WORKLOADS = workloads.WORKLOADS | LAYOUTS | SHAPES | PACKED | JOBS | RESAMPLING | SLOW
ALL_COSTS = COSTS | SLOW_COSTS


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    packages = ("numpy", "h5py", "torch", "deflate", "pyfive", "tensordict")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(kilobytes("/proc/meminfo", "MemTotal") / 2**20),
        "linux": platform.release().partition("-")[0],
        "python": platform.python_version(),
        "hdf5": h5py.version.hdf5_version,
        **{name: installed.get(name) for name in packages},
    }


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    if name in ALL_COSTS:
        result = ALL_COSTS[name](options.folder)
        print(f"{name}: {json.dumps(result)}", flush=True)
        return result
    result = compare(
        WORKLOADS[name](options.folder), options.rounds, options.seconds, options.reader
    )
    rates = {reader: each["samples_per_second"] for reader, each in result["readers"].items()}
    baseline = max((rates[each] for each in rates if each.startswith("h5py,")), default=None)
    print(name)
    for reader, each in result["readers"].items():
        each["times_h5py"] = baseline and rates[reader] / baseline
        spread = (each["fastest"] - each["slowest"]) / rates[reader]
        ratio = f"{each['times_h5py']:8.2f} x h5py" if baseline else ""
        print(f"  {reader:38}{rates[reader]:12,.0f}/s  spread {spread:4.0%}{ratio}", flush=True)
    return result


def main() -> None:
    known = [*WORKLOADS, *ALL_COSTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    folder = Path(tempfile.gettempdir(), "h5feed-benchmarks")
    parser.add_argument(
        "--folder", type=Path, default=folder, help="keeps 30 GB of files, on a disk"
    )
    parser.add_argument("--output", type=Path, help="a JSON file, in which to update these results")
    parser.add_argument(
        "--reader", help="only the readers whose names match this regular expression"
    )
    parser.add_argument("--slow", action="store_true", help="those on simulated cluster storage")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each reader in each round")
    options = parser.parse_args()
    known = [name for name in known if name.startswith("slow-") == options.slow]
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown names, or names for the other storage: {', '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.slow:
        restart_with_latency(options.folder)
        warnings.filterwarnings("ignore", "This DataLoader will create")
    warnings.simplefilter("ignore", h5feed.FallbackWarning)

    exists = options.output and options.output.exists()
    results = json.loads(options.output.read_text()) if exists else {}
    for name in options.names or known:
        if name in WORKLOADS:  # writing the files must not leave its mark on the memory figures
            in_child(lambda name=name: bool(WORKLOADS[name](options.folder)))
        results |= {"machine": machine(), name: in_child(partial(measure, name, options))}
        if options.output:
            rounded = json.loads(
                json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")
            )
            options.output.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
