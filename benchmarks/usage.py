"""What other processes have used."""

import re
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

# A child's peak memory starts from its parent's, so a small process stands between them.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


def cost_of(command: Sequence[str], status: int = 0, **options: Any) -> Cost:
    """Run a command, which must end with this status."""
    began = time.perf_counter()
    words = [sys.executable, "-S", "-c", _MEASURE, *command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    seconds = time.perf_counter() - began
    ended, cpu, peak = map(float, done.stdout.split())
    if ended != status:
        sys.exit(f"{' '.join(command)}: exit status {ended:g}\n{done.stderr}")
    return Cost(seconds, cpu, peak / 1e6)


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def peak_bytes(processes: Iterable[psutil.Process]) -> int:
    """The sum of each one's greatest resident size, which counts shared libraries in each."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)
