"""The time of each kernel in a call, from JAX's profiler or from torch's."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

Launches = Iterable[tuple[str, float]]  # The name and the seconds of each.


def trace_jax(run: Callable[[], Any]) -> Launches:
    """While it traces, XLA launches kernels one by one, and not from command buffers."""
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
        return [*jax_launches(profile, jax.default_backend())]


def jax_launches(profile: Any, platform: str) -> Iterator[tuple[str, float]]:
    """What ran on the GPU's streams. On the CPU, XLA's operations, custom calls among them."""
    for plane in profile.planes:
        for line in plane.lines:
            on_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            if on_stream or platform == "cpu":
                for event in line.events:
                    if on_stream or "hlo_op" in dict(event.stats):
                        yield event.name, event.duration_ns / 1e9


def trace_torch(run: Callable[[], Any], device: str) -> Launches:
    """What ran on the GPU. On the CPU, torch's operations, each less the ones that it calls."""
    import torch

    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        run()
    return [
        (event.name, (event.device_time if device == "cuda" else event.self_cpu_time_total) / 1e6)
        for event in profile.events()
        if event.device_type == getattr(torch.autograd.DeviceType, device.upper())
    ]


def summarize(launches: Launches, calls: int) -> dict[str, dict[str, float]]:
    """Each kernel's launches and seconds in one call, the slowest first."""
    times = defaultdict(list)
    for name, seconds in launches:
        times[short_name(name)].append(seconds)
    if not times:
        raise RuntimeError("The trace has no kernels. On a GPU, the profiler needs CUPTI.")
    return {
        name: {"launches": len(times[name]) / calls, "seconds": sum(times[name]) / calls}
        for name in sorted(times, key=lambda name: -sum(times[name]))
    }


def total(kernels: dict[str, dict[str, float]], key: str) -> float:
    return sum(each[key] for each in kernels.values())


def short_name(name: str) -> str:
    """A C++ function's name alone, without its namespace, template arguments and parameters."""
    head = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return head.removeprefix("void ").rpartition("::")[2].strip() or name
