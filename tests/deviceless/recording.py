"""What the CUDA library loads and launches, as the program of launches.cc records it."""

import dataclasses
import subprocess
from pathlib import Path
from typing import NamedTuple

from jzch._base._format import Operation, Policy
from jzch._storage import _geometry


class Event(NamedTuple):
    kind: str  # "load", "launch" or "memset".
    device: int
    kernel: str  # Its mangled name.


@dataclasses.dataclass(frozen=True)
class Call:
    """By default, the benchmark's: 2**20 ids with hints, on a float32 table that evicts by LRU."""

    name: str  # "probe", "initialize", "lookup", "locate", "merge", "move" or "write".
    device: int = 0
    capacity: int = 2**24
    width: int = 128
    bf16: bool = False
    bf16_values: bool = False
    on_host: bool = False
    unaligned: bool = False
    ids: int = 2**20
    length: int = 1
    jagged: bool = False
    hints: bool = True
    stacks: int = 1  # All alike, with one feature each.
    operation: Operation = Operation.UPDATE
    rule: int = 0
    eviction: Policy = Policy.LRU
    admission: int = 0
    timed: bool = False

    def line(self) -> str:
        settings = dataclasses.asdict(self)
        name, capacity = settings.pop("name"), settings.pop("capacity")
        segments = _geometry.default_segments(capacity)
        settings.update(segments=segments, rows=_geometry.segment_rows(capacity, segments))
        return " ".join([name, *(f"{key}={int(value)}" for key, value in settings.items())])


def record(build: Path, *calls: Call) -> list[list[Event]]:
    """The events of each call, when a new process makes them in this order."""
    program, lines = build / "tests/deviceless/launches", "\n".join(call.line() for call in calls)
    *outputs, _ = subprocess.check_output([program], input=lines, text=True).split("done\n")
    return [
        [Event(kind, int(at), kernel) for kind, at, kernel in map(str.split, output.splitlines())]
        for _, output in zip(calls, outputs, strict=True)
    ]
