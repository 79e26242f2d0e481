"""The command line."""

import argparse
import os
import platform
import re
import resource
import signal
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import uvloop

from benchmarks.checks import Wrong
from benchmarks.dialects import DIALECTS
from benchmarks.process import CACHE
from benchmarks.rig import Rig
from benchmarks.workloads import WORKLOADS

USUAL = [
    "peers",
    "streams",
    "scaling",
    "stores",
    "sources",
    "apis",
    "search",
    "caching",
    "recent",
    "admin",
    "routes",
]
SECTIONS = [*USUAL, "ledger", "finding", "soak", "one"]


def parse(words):
    parser = argparse.ArgumentParser("scripts/benchmark", description="See docs/benchmarks.md.")
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)}; by default all but the last four",
    )
    add("--smoke", action="store_true", help="tiny sizes: shows that it runs, and measures nothing")
    add("--repeats", type=int, default=7, help="samples of each case (default 7)")
    add("--chart", type=Path, default=CACHE / "chart.svg", help="peers: where the chart goes")
    add("--minutes", type=float, default=20, help="soak: how long it lasts (default 20)")
    add("--workload", choices=WORKLOADS, default="small", help="one: what to send (default small)")
    add("--api", choices=DIALECTS, default="chat", help="one: how to send it (default chat)")
    add("--profile", type=Path, help="one: run py-spy, and write a flame graph (.svg) or stacks (.txt) here")
    options = parser.parse_args(words)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    if options.repeats < 1 or not options.minutes > 0:
        parser.error("--repeats and --minutes must be above zero")
    return options


async def run(options):
    other, *_, measured = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {other})
    CACHE.mkdir(parents=True, exist_ok=True)
    # Not in /tmp, which may be memory: a store's syncs should reach a disk.
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="run-") as scratch:
        for name in options.sections or USUAL:
            started = time.monotonic()
            async with Rig(options, Path(scratch), measured, other) as rig:
                await import_module(f"benchmarks.sections.{name}").run(rig)
            print(f"\n({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr)


def main():
    options = parse(sys.argv[1:])
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("The benchmarks need Linux and two cores.")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # As Ctrl-C, which stops every child.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores"
    print(f"{hardware}, Python {platform.python_version()}.")
    if options.smoke:
        print("This is a smoke run: its figures mean nothing.")
    try:
        uvloop.run(run(options))
    except Wrong as wrong:
        sys.exit(f"Failed: {wrong}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
