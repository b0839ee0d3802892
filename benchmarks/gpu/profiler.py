"""The time of each kernel in a call, from a trace of JAX's profiler."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax


def kernel_times(call: Callable[[int], Any], calls: int) -> dict[str, dict[str, float]]:
    """Each kernel's launches and seconds in one call, the slowest first.

    While it traces, XLA launches kernels one by one, and not from command buffers.
    """

    def run(first: int) -> None:
        for number in range(first, first + calls):
            result = call(number)
        jax.block_until_ready(result)

    run(0)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run(calls)
        (path,) = Path(folder).rglob("*.xplane.pb")
        return summarize(
            jax.profiler.ProfileData.from_file(str(path)), jax.default_backend(), calls
        )


def summarize(profile: Any, platform: str, calls: int) -> dict[str, dict[str, float]]:
    times = defaultdict(list)
    for event in launches(profile, platform):
        times[short_name(event.name)].append(event.duration_ns / 1e9)
    if not times:
        raise RuntimeError("The trace has no kernels. On a GPU, the profiler needs CUPTI.")
    return {
        name: {"launches": len(times[name]) / calls, "seconds": sum(times[name]) / calls}
        for name in sorted(times, key=lambda name: -sum(times[name]))
    }


def launches(profile: Any, platform: str) -> Iterator[Any]:
    """What ran on the GPU's streams. On the CPU, XLA's operations, custom calls among them."""
    for plane in profile.planes:
        for line in plane.lines:
            if platform == "cpu":
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events


def short_name(name: str) -> str:
    """A C++ function's name alone, without its namespace, template arguments and parameters."""
    head = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return head.removeprefix("void ").rpartition("::")[2].strip() or name
