"""Checks that a compiled step updates its tables in place, and explains each copy it makes."""

import collections
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jzch import _trees
from jzch._in_place import _hlo
from jzch._in_place._flow import Flow, LargeArray

_LARGE_FIELDS = {"weights", "slots", "index", "free", "rows"}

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


def _named_leaves(step: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns (name, leaf) for every leaf of the arguments, in JAX's order.

    The name is empty except for the large arrays of tables and of their optimizer states.
    """
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    arguments = [(names[i] if i < len(names) else f"args[{i}]", x) for i, x in enumerate(args)]
    found = [
        (name, keys, leaf)
        for name, argument in arguments + sorted(kwargs.items())
        for keys, leaf in jax.tree.leaves_with_path(argument)
    ]
    paths = [(name, *_trees.path_of(keys)) for name, keys, _ in found]
    parts = _trees.Outline({at: leaf for at, (*_, leaf) in zip(paths, found, strict=True)}).parts
    named = []
    for at, (name, keys, leaf) in zip(paths, found, strict=True):
        holder = name + jax.tree_util.keystr(_trees.unboxed_keys(keys)[:-1])
        large = at in parts and _is_large(parts[at], leaf)
        named.append((f"{holder}.{parts[at]}" if large else "", leaf))
    return named


def _is_large(field: str, leaf: Any) -> bool:
    """Whether this field is table-sized.

    A sketch has only one line for each segment, unless the admission policy counts ids in it.
    """
    return field in _LARGE_FIELDS or (field == "sketch" and np.shape(leaf)[1:2] != (1,))


def _large_arrays(
    leaves: list[tuple[str, Any]], args_info: Any, shardings: Any, module: _hlo.Module
) -> list[LargeArray]:
    """Finds the program's parameter for each large array that it uses.

    Static arguments are not parameters and nnx.jit regroups the rest, so the n-th leaf of a shape
    and dtype is matched with the n-th input of that shape and dtype.
    """
    paths = collections.defaultdict(list)
    for path, leaf in leaves:
        if _trees.is_array(leaf):
            paths[tuple(leaf.shape), leaf.dtype].append(path)
    inputs: list[tuple[Any, Any]] = []  # An input that the program does not use has no sharding.
    jax.tree.map(lambda *pair: inputs.append(pair), args_info, shardings)
    instructions = module.computations[module.entry].instructions.values()
    shapes = {int(op.arguments): op.shapes for op in instructions if op.opcode == "parameter"}
    # Newer versions of JAX put the arrays that a step closes over before its arguments.
    arrays, parameter = [], len(shapes) - sum(sharding is not None for _, sharding in inputs)
    for info, sharding in inputs:
        candidates = paths[tuple(info.shape), info.dtype]
        path = candidates.pop(0) if candidates else ""
        if sharding is None:
            continue
        if path and shapes[parameter][0].size:
            arrays.append(LargeArray(path, shapes[parameter][0], parameter, info.donated))
        parameter += 1
    return arrays


def check_in_place(step: Any, /, *args: Any, **kwargs: Any) -> InPlaceReport:
    """Reports every table-sized copy or temporary in a compiled step, with its likely cause.

    The step is compiled and not run, so nothing is donated, and the arguments may be abstract, as
    from `jax.eval_shape`. Tables and their optimizer states are found anywhere in the arguments.

    Args:
        step: A function wrapped by `jax.jit`, `nnx.jit` or `equinox.filter_jit`.
        *args: The arguments that the step is called with.
        **kwargs: Its keyword arguments.

    Returns:
        A report, which prints the fixes. It is true, as is its `ok`, if there is no copy. Each of
        its `copies` has the array's `path` among the arguments, its `nbytes` on one device, the
        likely `cause`, `advice` on it, and the name of the `instruction` in the compiled program.

    Examples:
        >>> args = jzch.Table.create(100_000, 2), jzch.ids([7, 8]), np.ones((2, 2))
        >>> jzch.check_in_place(jax.jit(jzch.insert, donate_argnums=0), *args).ok
        True
        >>> report = jzch.check_in_place(jax.jit(jzch.insert), *args)
        >>> report.ok, report.copies[0].cause
        (False, 'not donated')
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
    lowered = step.lower(*args, **kwargs)
    if type(lowered).__module__.startswith("equinox"):
        lowered = lowered.lowered
    compiled = lowered.compile()
    module = _hlo.parse(compiled.as_text())
    flow = Flow(module, _large_arrays(leaves, lowered.args_info, compiled.input_shardings, module))
    return InPlaceReport(
        tuple(
            TableCopy(
                buffer.array.path, buffer.shape.nbytes, flow.cause(buffer), buffer.instruction
            )
            for buffer in flow.buffers
        )
    )
