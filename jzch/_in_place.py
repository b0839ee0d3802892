"""Checks that a compiled step updates its tables in place, and explains each copy it makes.

Each large array of a table is followed through the compiled program, from its parameter to the
outputs. An instruction that fills a buffer of that size, and is not a kernel, is a finding.
"""

from __future__ import annotations

import collections
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jzch import _hlo
from jzch._table import ARRAYS
from jzch.optim._state import TableState

# A table or an optimizer state is known by the names of its arrays, as NNX holds them one by one.
_HOLDERS = ({*ARRAYS}, {*TableState._fields})
_LARGE_FIELDS = {"weights", "slots", "index", "free", "rows"}
_BOX = jax.tree_util.GetAttrKey("value")  # The last key of an array in a Flax variable.
_VIEWS = {"bitcast", "opt-barrier", "add-dependency", "copy-done", "async-done"}
_PARTIAL_WRITES = {"dynamic-update-slice", "scatter"}
_GATHERS = {"all-gather", "all-gather-start", "all-to-all", "collective-permute", "all-reduce"}
_MOVES = {"parameter", "copy", "copy-start", "bitcast", "tuple"}

_ADVICE = {
    "not donated": "The argument is not donated, so the step must leave it intact. List it in "
    "the step's donate_argnums or donate_argnames.",
    "old table kept": "The step needs the table both as it was and as updated: it returns both, "
    "or updates one version twice. Use only the result of each update from there on.",
    "unordered read": "Something reads the old table and the update does not depend on it, such "
    "as a lookup that only feeds a metric. Read the updated table, or do the lookup inside the "
    "function given to jzch.value_and_grad.",
    "select": "A where or select chooses between two versions of the table. To skip bad steps, "
    "wrap the optimizer in jzch.optim.skip_nonfinite.",
    "cond": "A cond or switch chooses between versions of the table. Branch on the gradient and "
    "always update, or wrap the optimizer in jzch.optim.skip_nonfinite.",
    "output order": "Donation pairs inputs with outputs of the same shape in order, and here it "
    "pairs different arrays. Return the tables in the order in which the step takes them.",
    "resharded": "The table moves between devices. Give the step's input and output the "
    "sharding that the table was created with.",
    "dense operation": "An operation computes over the whole array, as a tree_map, a cast or a "
    "moving average of the parameters does. Leave the tables out of it.",
}


@dataclasses.dataclass(frozen=True)
class TableCopy:
    """One table-sized buffer that a step fills.

    Attributes:
      path: The array's place among the step's arguments, such as ``params['users'].weights``.
      nbytes: The size of the buffer on one device.
      cause: The likely cause: "not donated", "old table kept", "unordered read", "select",
        "cond", "output order", "resharded" or "dense operation".
      instruction: The name of the instruction in the compiled program's text.
    """

    path: str
    nbytes: int
    cause: str
    instruction: str

    @property
    def advice(self) -> str:
        """What the cause means and how to remove it."""
        return _ADVICE[self.cause]


@dataclasses.dataclass(frozen=True, repr=False)
class InPlaceReport:
    """What `check_in_place` found. It is true when the step copies no table."""

    copies: tuple[TableCopy, ...]

    @property
    def ok(self) -> bool:
        """Whether the step makes no table-sized copy or temporary."""
        return not self.copies

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return "The step is in place: it makes no table-sized copy."
        total = sum(copy.nbytes for copy in self.copies)
        lines = [f"The step is not in place: it copies {total:,} bytes of tables."]
        for cause in dict.fromkeys(copy.cause for copy in self.copies):
            lines += ["", f"Likely cause: {cause}. {_ADVICE[cause]}"]
            same = collections.Counter((c.path, c.nbytes) for c in self.copies if c.cause == cause)
            for (path, nbytes), times in same.items():
                lines.append(f"  {path}: {times} x {nbytes:,} bytes")
        return "\n".join(lines)


class _Array(NamedTuple):
    """A large array among the arguments, with the shape that one device holds."""

    path: str
    shape: _hlo.Shape
    parameter: int
    donated: bool


class _Version(NamedTuple):
    """A value derived from a large array, and the kernel that last wrote it."""

    array: _Array
    writer: str = ""


class _Buffer(NamedTuple):
    """A table-sized result, and the operations that compute it."""

    array: _Array
    shape: _hlo.Shape
    instruction: str
    opcodes: frozenset[str]


# What is known of a value: its version, None if it is no table's array, or a list for a tuple.
_Value = Any


def _versions(value: _Value) -> Iterator[_Version]:
    if isinstance(value, list):
        for element in value:
            yield from _versions(element)
    elif value is not None:
        yield value


def _is_kernel(op: _hlo.Instruction) -> bool:
    return op.attribute("custom_call_target").startswith("jzch_")


class _Flow:
    """Follows the large arrays through a program and gathers what happens to them."""

    def __init__(self, module: _hlo.Module, arrays: Sequence[_Array]) -> None:
        self.module = module
        self.arrays = arrays
        self.buffers: list[_Buffer] = []
        self.writes: collections.Counter[_Version] = collections.Counter()
        self.branched: set[_Array] = set()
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
        if op.opcode in _VIEWS or self._writes_a_part(op):
            return operands[0]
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
            results = [self._fill(op, operands, shape) for shape in op.shapes]
        return results[0] if len(results) == 1 else results

    def _branch(self, op: _hlo.Instruction, operands: list[_Value]) -> _Value:
        """Runs every branch, and returns the result of the one with the most kernel writes."""
        names = op.callees("branch_computations", "true_computation", "false_computation")
        results = [self._run(name, {0: x}) for name, x in zip(names, operands[1:], strict=True)]
        versions = collections.Counter(version.array for version in set(_versions(results)))
        self.branched.update(array for array, count in versions.items() if count > 1)
        return max(results, key=lambda result: sum(bool(v.writer) for v in _versions(result)))

    def _write(self, op: _hlo.Instruction, operands: list[_Value], result: int) -> _Value:
        version = operands[op.aliases[result]] if result in op.aliases else None
        if version is None:
            return None
        self.writes[version] += 1
        return _Version(version.array, op.name)

    def _fused(self, op: _hlo.Instruction) -> _hlo.Computation | None:
        return self.module.computations[op.callees("calls")[0]] if op.opcode == "fusion" else None

    def _wraps_a_kernel(self, op: _hlo.Instruction) -> bool:
        """On a GPU, XLA fuses a kernel in a scan with the slices that it reads."""
        fused = self._fused(op)
        return fused is not None and any(map(_is_kernel, fused.instructions.values()))

    def _writes_a_part(self, op: _hlo.Instruction) -> bool:
        """Whether this overwrites a part of its first operand, which XLA does in place."""
        if (fused := self._fused(op)) is None:
            return op.opcode in _PARTIAL_WRITES
        root = fused.instructions[fused.root]
        if root.opcode not in _PARTIAL_WRITES:
            return False
        target = fused.instructions[root.operands[0]]
        return target.opcode == "parameter" and target.arguments == "0"

    def _fill(self, op: _hlo.Instruction, operands: list[_Value], shape: _hlo.Shape) -> _Value:
        """Records one result of an ordinary instruction if it is table-sized."""
        sources = [v for v in _versions(operands) if v.array.shape.size <= shape.size]
        # A buffer made from nothing, such as zeros_like, is known by its shape alone. Activations
        # often have two dimensions that match by chance, so that takes three.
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
        """The likeliest reason for a buffer. Where several apply, the one to fix first."""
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
        returned = [i for i, v in enumerate(self.outputs) if v is not None and v[0] == array]
        if len(returned) > 1 or any(n > 1 for v, n in self.writes.items() if v.array == array):
            return "old table kept"
        if any(self.module.aliases.get(i, array.parameter) != array.parameter for i in returned):
            return "output order"
        return "unordered read" if all(opcodes <= _MOVES for opcodes in own) else "dense operation"


def _named_leaves(step: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Every leaf of the arguments in JAX's order. Only a table's large arrays have a name."""
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    arguments = [(names[i] if i < len(names) else f"args[{i}]", x) for i, x in enumerate(args)]
    leaves = []
    fields = collections.defaultdict(set)
    for name, argument in arguments + sorted(kwargs.items()):
        for path, leaf in jax.tree.leaves_with_path(argument):
            keys = tuple(key for key in path if key != _BOX)
            holder = name + jax.tree_util.keystr(keys[:-1])
            field = jax.tree_util.keystr(keys[-1:], simple=True)
            fields[holder].add(field)
            leaves.append((holder, field, leaf))
    return [
        (f"{holder}.{field}" if field in _LARGE_FIELDS and fields[holder] in _HOLDERS else "", leaf)
        for holder, field, leaf in leaves
    ]


def _large_arrays(
    leaves: list[tuple[str, Any]], compiled: jax.stages.Compiled, module: _hlo.Module
) -> list[_Array]:
    """Finds the program's parameter for each large array that it uses.

    Static arguments are not parameters and nnx.jit regroups the rest, so the n-th leaf of a shape
    and dtype is matched with the n-th input of that shape and dtype.
    """
    paths = collections.defaultdict(list)
    for path, leaf in leaves:
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            paths[tuple(leaf.shape), leaf.dtype].append(path)
    inputs: list[tuple[Any, Any]] = []  # An input that the program does not use has no sharding.
    jax.tree.map(lambda *pair: inputs.append(pair), compiled.args_info, compiled.input_shardings)
    instructions = module.computations[module.entry].instructions.values()
    shapes = {int(op.arguments): op.shapes for op in instructions if op.opcode == "parameter"}
    arrays, parameter = [], 0
    for info, sharding in inputs:
        candidates = paths[tuple(info.shape), info.dtype]
        path = candidates.pop(0) if candidates else ""
        if sharding is None:
            continue
        if path and shapes[parameter][0].size:
            arrays.append(_Array(path, shapes[parameter][0], parameter, info.donated))
        parameter += 1
    return arrays


def check_in_place(step: Any, /, *args: Any, **kwargs: Any) -> InPlaceReport:
    """Reports every table-sized copy or temporary in a compiled step, with its likely cause.

    The step is compiled and not run, so nothing is donated, and the arguments may be abstract, as
    from `jax.eval_shape`. Tables and their optimizer states are found anywhere in the arguments.

        step = jax.jit(train_step, donate_argnums=(0, 1))
        report = jzch.check_in_place(step, params, opt_state, batch)
        assert report, report

    Args:
      step: A function wrapped by `jax.jit` or `nnx.jit`.
      *args: The arguments that the step is called with.
      **kwargs: Its keyword arguments.

    Returns:
      A report that is true if there is no copy, lists them in `copies`, and prints the fixes.
    """
    if not callable(step) or not hasattr(step, "lower"):
        raise TypeError(
            f"check_in_place needs a jitted step, and got {step!r}. Pass what jax.jit or nnx.jit "
            "returns, such as jax.jit(step, donate_argnums=(0, 1))."
        )
    leaves = _named_leaves(step, args, kwargs)
    if not any(path for path, _ in leaves):
        raise ValueError(
            "check_in_place found no jzch.Table among the step's arguments. Pass the arguments "
            "after the step; a table that the step closes over cannot be updated in place."
        )
    compiled = step.lower(*args, **kwargs).compile()
    compiled = getattr(compiled, "compiled", compiled)  # nnx.jit wraps JAX's object
    module = _hlo.parse(compiled.as_text())
    flow = _Flow(module, _large_arrays(leaves, compiled, module))
    return InPlaceReport(
        tuple(
            TableCopy(
                buffer.array.path, buffer.shape.nbytes, flow.cause(buffer), buffer.instruction
            )
            for buffer in flow.buffers
        )
    )
