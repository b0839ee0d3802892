"""Describes the machine that a benchmark runs on."""

import os
import platform
import re
import sys
from pathlib import Path


def machine() -> str:
    cpu, cores = platform.processor() or platform.machine(), os.cpu_count()
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = match[1]
    return (
        f"{cpu}, {cores} cores, load {os.getloadavg()[0]:.1f} at the start; "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )
