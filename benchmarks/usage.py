"""What other processes have used."""

import re
from collections.abc import Iterable
from pathlib import Path

import psutil


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def peak_bytes(processes: Iterable[psutil.Process]) -> int:
    """The sum of each one's greatest resident size, which counts shared libraries in each."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)
