"""Reads the text of a compiled program: its computations, instructions and shapes."""

import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(, [\w-]+=.*)?$")
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{")


class Shape(NamedTuple):
    """An array's type, such as ``f32[8,128,64]``."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # "pred" has no digits and takes a byte
        return self.size * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation. A tuple result has a shape for each array in it."""

    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    def attribute(self, key: str) -> str:
        """The text of an attribute without its quotes or braces; empty if there is none."""
        match = re.search(rf'\b{key}=(?:"([^"]*)"|\{{([^}}]*)\}}|([^,\s]+))', self.attributes)
        return (match[1] or match[2] or match[3] or "") if match else ""

    def callees(self, *keys: str) -> list[str]:
        """The computations that these attributes name."""
        return [name for key in keys for name in _NAME.findall(self.attribute(key))]

    @property
    def aliases(self) -> dict[int, int]:
        """For each result that is written in place, the operand that it overwrites."""
        return _aliases(self.attributes)


@dataclasses.dataclass
class Computation:
    """A computation's instructions, in dependency order, and the name of its result."""

    instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict)
    root: str = ""


class Module(NamedTuple):
    """A program. ``aliases`` gives, for an output, the donated parameter whose memory it takes."""

    computations: dict[str, Computation]
    entry: str
    aliases: dict[int, int]


def _aliases(text: str) -> dict[int, int]:
    return {int(result or 0): int(operand) for result, operand in _ALIAS.findall(text)}


def parse(text: str) -> Module:
    """Parses what ``Compiled.as_text()`` returns."""
    header, *lines = text.splitlines()
    computations: dict[str, Computation] = {}
    current, entry = Computation(), ""
    for line in lines:
        if match := _COMPUTATION.match(line):
            current = computations[match[2]] = Computation()
            entry = match[2] if match[1] else entry
        elif match := _INSTRUCTION.match(line):
            is_root, name, result, opcode, arguments, attributes = match.groups("")
            shapes = tuple(
                Shape(dtype, tuple(int(dim) for dim in dims.split(",") if dim))
                for dtype, dims in _SHAPE.findall(result)
            )
            current.instructions[name] = Instruction(name, opcode, shapes, arguments, attributes)
            current.root = name if is_root else current.root
        elif line.startswith(("  %", "  ROOT ")):  # Skipping it could hide a copy.
            raise ValueError(f"jzch cannot read this line of the compiled program: {line[:200]}")
    if not entry or not computations[entry].root:
        raise ValueError(f"jzch cannot read this compiled program, which starts {header[:80]!r}.")
    return Module(computations, entry, _aliases(header))
