"""Follows the large arrays of tables through a compiled program, from parameters to outputs.

Any instruction other than a jzch kernel that fills a buffer of such an array's size is reported.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jzch._in_place import _hlo
from jzch.ffi._library import is_target

_VIEWS = {"bitcast", "opt-barrier", "add-dependency", "copy-done", "async-done"}
_PARTIAL_WRITES = {"dynamic-update-slice", "scatter"}
_GATHERS = {"all-gather", "all-gather-start", "all-to-all", "collective-permute", "all-reduce"}
_MOVES = {"parameter", "copy", "copy-start", "bitcast", "tuple"}


class LargeArray(NamedTuple):
    """A large array among the arguments, with the shape that one device holds."""

    path: str
    shape: _hlo.Shape
    parameter: int
    donated: bool


class _Version(NamedTuple):
    """A value derived from a large array, and the kernel that last wrote it."""

    array: LargeArray
    writer: str = ""


class _Buffer(NamedTuple):
    """A table-sized result, and the operations that compute it."""

    array: LargeArray
    shape: _hlo.Shape
    instruction: str
    opcodes: frozenset[str]


# A value in the program is a _Version if it derives from a large array, and otherwise None. A tuple
# is a list of such values.
_Value = Any


def _versions(value: _Value) -> Iterator[_Version]:
    if isinstance(value, list):
        for element in value:
            yield from _versions(element)
    elif value is not None:
        yield value


def _is_kernel(op: _hlo.Instruction) -> bool:
    return is_target(op.attribute("custom_call_target"))


def _unviewed(computation: _hlo.Computation, name: str) -> _hlo.Instruction:
    op = computation.instructions[name]
    return _unviewed(computation, op.operands[0]) if op.opcode == "bitcast" else op


class Flow:
    """Follows the large arrays through a program and gathers what happens to them."""

    def __init__(self, module: _hlo.Module, arrays: Sequence[LargeArray]) -> None:
        self.module = module
        self.arrays = arrays
        self.buffers: list[_Buffer] = []
        self.writes: collections.Counter[_Version] = collections.Counter()
        self.branched: set[LargeArray] = set()
        outputs = self._run(module.entry, {array.parameter: _Version(array) for array in arrays})
        self.outputs: list[_Value] = outputs if isinstance(outputs, list) else [outputs]

    def _run(self, name: str, parameters: dict[int, _Value]) -> _Value:
        computation = self.module.computations[name]
        values: dict[str, _Value] = {}
        for op in computation.instructions.values():
            if op.opcode == "parameter":
                values[op.name] = parameters.get(int(op.arguments))
            else:
                values[op.name] = self._apply(op, [values.get(name) for name in op.operands])
        return values[computation.root]

    def _apply(self, op: _hlo.Instruction, operands: list[_Value]) -> _Value:
        if op.opcode == "tuple":
            return operands
        if op.opcode == "get-tuple-element":
            source = operands[0]
            return source[int(op.attribute("index"))] if isinstance(source, list) else source
        if op.opcode in _VIEWS:
            return operands[0]
        if (target := self._partly_written(op)) is not None:
            return self._written(op, operands[target])
        if op.opcode == "call":
            return self._run(op.callees("to_apply")[0], dict(enumerate(operands)))
        if self._wraps_a_kernel(op):
            return self._run(op.callees("calls")[0], dict(enumerate(operands)))
        if op.opcode == "while":
            self._run(op.callees("condition")[0], {0: operands[0]})
            return self._run(op.callees("body")[0], {0: operands[0]})
        if op.opcode == "conditional":
            return self._branch(op, operands)
        if _is_kernel(op):
            results = [self._write(op, operands, result) for result in range(len(op.shapes))]
        else:
            ungathered = [each for i, each in enumerate(operands) if not self._gathers(op, i)]
            results = [self._fill(op, ungathered, shape) for shape in op.shapes]
        return results[0] if len(results) == 1 else results

    def _branch(self, op: _hlo.Instruction, operands: list[_Value]) -> _Value:
        """Runs every branch, and returns the result of the one with the most kernel writes."""
        names = op.callees("branch_computations", "true_computation", "false_computation")
        results = [self._run(name, {0: x}) for name, x in zip(names, operands[1:], strict=True)]
        versions = collections.Counter(version.array for version in set(_versions(results)))
        self.branched.update(array for array, count in versions.items() if count > 1)
        return max(results, key=lambda result: sum(bool(v.writer) for v in _versions(result)))

    def _write(self, op: _hlo.Instruction, operands: list[_Value], result: int) -> _Value:
        return self._written(op, operands[op.aliases[result]] if result in op.aliases else None)

    def _written(self, op: _hlo.Instruction, version: _Value) -> _Value:
        if version is None:
            return None
        self.writes[version] += 1
        return _Version(version.array, op.name)

    def _fused(self, op: _hlo.Instruction) -> _hlo.Computation | None:
        return self.module.computations[op.callees("calls")[0]] if op.opcode == "fusion" else None

    def _wraps_a_kernel(self, op: _hlo.Instruction) -> bool:
        """Whether this fusion has a kernel. On a GPU, XLA fuses one in a scan with its slices."""
        fused = self._fused(op)
        return fused is not None and any(map(_is_kernel, fused.instructions.values()))

    def _partly_written(self, op: _hlo.Instruction) -> int | None:
        """Returns the index of the operand that `op` partly overwrites in place, or None."""
        if (fused := self._fused(op)) is None:
            return 0 if op.opcode in _PARTIAL_WRITES else None
        root = _unviewed(fused, fused.root)
        if root.opcode not in _PARTIAL_WRITES:
            return None
        target = _unviewed(fused, root.operands[0])
        return int(target.arguments) if target.opcode == "parameter" else None

    def _gathers(self, op: _hlo.Instruction, operand: int) -> bool:
        """Whether `op` only gathers rows of an operand, so that its result is batch-sized."""
        if (fused := self._fused(op)) is None:
            return op.opcode == "gather" and operand == 0
        return all(
            user.opcode == "bitcast" or (user.opcode, place) == ("gather", 0)
            for user in fused.instructions.values()
            for place, name in enumerate(user.operands)
            if (source := _unviewed(fused, name)).opcode == "parameter"
            and int(source.arguments) == operand
        ) and any(part.opcode == "gather" for part in fused.instructions.values())

    def _fill(self, op: _hlo.Instruction, operands: list[_Value], shape: _hlo.Shape) -> _Value:
        """Records one result of an ordinary instruction if it is table-sized."""
        sources = [v for v in _versions(operands) if v.array.shape.size <= shape.size]
        # A buffer with no large operand, as from zeros_like, can be recognized only by its shape.
        # Two dimensions of an activation often match by chance, so this needs at least three.
        sources += [
            _Version(array)
            for array in self.arrays
            if len(dims := array.shape.dims) > 2
            and shape.dims[-len(dims) :] == dims
            and shape.dtype == array.shape.dtype
        ]
        if not sources:
            return None
        source = max(sources, key=lambda v: (v.array.shape == shape, v.array.shape.size))
        fused = self._fused(op)
        opcodes = frozenset(
            part.opcode for part in (fused.instructions.values() if fused else [op])
        )
        self.buffers.append(_Buffer(source.array, shape, op.name, opcodes))
        return source

    def cause(self, buffer: _Buffer) -> str:
        """Returns the likeliest cause of a buffer. If several apply, it is the one to fix first."""
        array = buffer.array
        own = [other.opcodes for other in self.buffers if other.array == array]
        if any(opcodes & _GATHERS for opcodes in own):
            return "resharded"
        if any("select" in opcodes for opcodes in own):
            return "select"
        if not buffer.opcodes <= _MOVES:
            return "dense operation"
        if not array.donated:
            return "not donated"
        if array in self.branched:
            return "cond"
        returned = [i for i, v in enumerate(self.outputs) if v is not None and v.array == array]
        if len(returned) > 1 or any(n > 1 for v, n in self.writes.items() if v.array == array):
            return "old table kept"
        if any(self.module.aliases.get(i, array.parameter) != array.parameter for i in returned):
            return "output order"
        return "unordered read" if all(opcodes <= _MOVES for opcodes in own) else "dense operation"
